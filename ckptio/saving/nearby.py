"""The saves that the job's nodes have in memory or on their disks, as every rank can read them."""

import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

from msgspec import msgpack

from ckptio.backends.buffers import aligned
from ckptio.backends.contract import Stream
from ckptio.distributed.remote_reads import RemoteReads
from ckptio.distributed.world import World
from ckptio.errors import NotFoundError
from ckptio.format.names import Attempt
from ckptio.format.records import Commit
from ckptio.store.commit import Lineage, saved_as
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.read.nearer import ANOTHER_NODE, LOCAL_DISK, MEMORY, TIERS
from ckptio.store.read.reader import copy_bytes
from ckptio.store.run import Run
from ckptio.tiers.choice import FoundSave, Holding
from ckptio.tiers.parts import PartCopy, PartRecord, PartSummary
from ckptio.tiers.snapshot import SnapshotCheckpoint, first_intact_record

_WINDOW = 8 << 20
"""The bytes that one request fetches from another node."""
_LINK_PATIENCE = 15.0
_HELD_TIERS = (MEMORY, LOCAL_DISK)


class UncommittedSave(NamedTuple):
    """A whole save that is newer than the storage's checkpoints."""

    save: FoundSave
    lineage: Lineage
    """What its commit follows."""


def holdings_of(world: World, copies: Iterable[PartCopy]) -> list[Holding]:
    """What a rank tells rank 0. All ranks of a node see the same copies, so the first speaks for them."""
    return [Holding(copy.summary, copy.tier) for copy in copies] if world.rank == world.node_ranks[0] else []


class _Wanted(NamedTuple):
    """What one rank asks another for. It travels as one number."""

    save: int
    """A position in the list of saves, which all ranks have."""
    rank: int
    tier: str
    is_record: bool

    def key(self) -> int:
        return self.save << 32 | self.rank << 2 | _HELD_TIERS.index(self.tier) << 1 | self.is_record

    @classmethod
    def of(cls, key: int) -> "_Wanted":
        return cls(key >> 32, key % (1 << 32) >> 2, _HELD_TIERS[key >> 1 & 1], bool(key & 1))


class _ThreadsRoom(threading.local):
    """Each thread's memory for bytes on their way between nodes."""

    memory = memoryview(b"")

    def of_size(self, size: int) -> memoryview:
        if len(self.memory) < size:
            self.memory = aligned(max(size, _WINDOW))
        return self.memory[:size]


class _RemoteCopy(PartCopy):
    """A part that a rank of another node serves."""

    tier = ANOTHER_NODE

    def __init__(
        self, summary: PartSummary, reads: RemoteReads, holder: int, wanted: _Wanted, room: _ThreadsRoom
    ) -> None:
        super().__init__(summary)
        self._reads = reads
        self._holder = holder
        self._wanted = wanted
        self._room = room

    def encoded_record(self) -> bytes:
        record = bytearray(self.summary.record_size)
        self._reads.read(self._holder, self._wanted._replace(is_record=True).key(), 0, memoryview(record))
        return bytes(record)

    def open(self, start: int, stop: int) -> AbstractContextManager[Stream]:
        return nullcontext(_RemoteRange(self, start, stop))

    def fetch(self, start: int, size: int) -> memoryview:
        """Valid until this thread's next call."""
        room = self._room.of_size(size)
        return room[: self._reads.read(self._holder, self._wanted.key(), start, room)]


class _RemoteRange:
    """A backend's `Stream` that fetches a window at a time, however little is taken."""

    def __init__(self, copy: _RemoteCopy, start: int, stop: int) -> None:
        self._copy = copy
        self._position = start
        self._stop = stop
        self._fetched = memoryview(b"")

    def take(self, count: int, into: memoryview | None = None) -> memoryview:
        if count > len(self._fetched):
            size = min(max(count, _WINDOW), self._stop - self._position)
            self._fetched = self._copy.fetch(self._position, size)
        taken, self._fetched = self._fetched[:count], self._fetched[count:]
        self._position += len(taken)
        return taken


class NearbySaves:
    """All ranks make one with the same `saves`, and close it once all have finished reading."""

    def __init__(
        self, world: World, name: str = "", saves: Sequence[FoundSave] = (), copies: Iterable[PartCopy] = ()
    ) -> None:
        """`copies` are those on this rank's node. A job uses each `name` once."""
        self.uncommitted: list[UncommittedSave] = []
        """Those of the saves that a resume tries before any commit, best first."""
        self.commit_first: Callable[[], None] = lambda: None
        """Commits them, if it can, and then empties `uncommitted`. All ranks call it. The job sets it."""
        self._world = world
        self._saves = saves
        self._positions = {save.attempt: position for position, save in enumerate(saves)}
        self._local: dict[tuple[Attempt, int], list[PartCopy]] = {}
        for copy in sorted(copies, key=lambda copy: TIERS.index(copy.tier)):
            self._local.setdefault((copy.summary.attempt, copy.summary.rank), []).append(copy)
        self._all_copies: dict[tuple[Attempt, int], list[PartCopy]] = {}
        self._room = _ThreadsRoom()
        self._reads: RemoteReads | None = None
        if saves and len(world.nodes) > 1:
            self._reads = RemoteReads(world, name, self._serve, min(world.timeout, _LINK_PATIENCE))

    def set_uncommitted(self, best_first: Iterable[tuple[Attempt, Lineage]]) -> None:
        self.uncommitted = [
            UncommittedSave(self._saves[self._positions[attempt]], lineage) for attempt, lineage in best_first
        ]

    # A checkpoint's data

    def stored(self, run: Run, commit: Commit) -> Checkpoint:
        """A committed checkpoint, which reads whatever data is nearby from there."""
        save = self._save_of(commit)
        if save and save.summary.files_are_stream:
            return Checkpoint(run, commit, partial(self.copies_of, save))
        return Checkpoint(run, commit)

    def in_place_of(self, commit: Commit) -> FoundSave | None:
        """The save to read as a snapshot, if it is whole and the stored files are laid out otherwise."""
        save = self._save_of(commit)
        return save if save and save.is_whole and not save.summary.files_are_stream else None

    def snapshot(self, run: Run, what: str, save: FoundSave) -> Checkpoint:
        """All ranks call this. They all need the record of rank 0, so it comes through the store."""

        def first_record() -> bytes:
            return msgpack.encode(first_intact_record(self.copies_of(save, 0), save.summary_of(0)))

        first = msgpack.decode(self._world.main.ask_leader(what, first_record, bytes), type=PartRecord)
        return SnapshotCheckpoint(run, first, save.summary_of, partial(self.copies_of, save))

    def is_cut_off(self, what: str) -> bool:
        """Whether any rank has failed to reach another node. All ranks call this."""
        with self._world.main.exchange(what) as exchange:
            has_failed = bool(self._reads and self._reads.has_failures)
            return exchange.broadcast(any(exchange.gather(has_failed, bool)), bool)

    def _save_of(self, commit: Commit) -> FoundSave | None:
        position = self._positions.get(saved_as(commit))
        return None if position is None else self._saves[position]

    def copies_of(self, save: FoundSave, rank: int) -> list[PartCopy]:
        """The copies of a rank's part, nearest first. Any thread may call it."""
        key = (save.attempt, rank)
        if key not in self._all_copies:
            self._all_copies.setdefault(key, [*self._local.get(key, ()), *self._remote_copies(save, rank)])
        return self._all_copies[key]

    def _remote_copies(self, save: FoundSave, rank: int) -> list[PartCopy]:
        if self._reads is None or rank not in save.parts:
            return []
        copies: list[PartCopy] = []
        for node, tier in sorted(save.parts[rank].copies, key=lambda copy: TIERS.index(copy[1])):
            if node != self._world.node:
                ranks = self._world.nodes[node]
                wanted = _Wanted(self._positions[save.attempt], rank, tier, is_record=False)
                holder = ranks[rank % len(ranks)]
                copies.append(_RemoteCopy(save.summary_of(rank), self._reads, holder, wanted, self._room))
        return copies

    def _serve(self, key: int, start: int, stop: int) -> memoryview | bytes:
        """Answer another node's rank, on a thread of `RemoteReads`."""
        wanted = _Wanted.of(key)
        copies = self._local.get((self._saves[wanted.save].attempt, wanted.rank), [])
        copy = next((copy for copy in copies if copy.tier == wanted.tier), None)
        if copy is None:
            raise NotFoundError(f"Rank {self._world.rank} no longer has it.")
        if wanted.is_record:
            return copy.encoded_record()
        with copy.open(start, stop) as stream:
            if copy.tier == MEMORY:
                return stream.take(stop - start)
            room = self._room.of_size(stop - start)
            data = stream.take(len(room), room)
            if data is not room:  # The stream's own memory ends with the block.
                copy_bytes(room[: len(data)], data)
            return room[: len(data)]

    # The end

    def keep_only(self, attempts: Collection[Attempt]) -> None:
        """Let go of the memory of all other saves."""
        self._local = {key: copies for key, copies in self._local.items() if key[0] in attempts}
        self._all_copies = {}

    def close(self) -> None:
        if self._reads:
            self._reads.close()
        self.uncommitted = []
        self.keep_only(())
