"""A save that is read from copies of its parts: as a checkpoint to load, or to write it to the storage."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property

from msgspec import Raw
from msgspec.structs import replace

from ckptio.backends.contract import Stream
from ckptio.errors import AlreadyExistsError, CheckpointError, CorruptError
from ckptio.format import records
from ckptio.format.names import Attempt
from ckptio.format.records import BLOCK, Commit, File, Index, Section
from ckptio.log import log
from ckptio.store.commit import Lineage, commit_nodes
from ckptio.store.read.checkpoint import Checkpoint, RankData
from ckptio.store.read.reader import copy_bytes
from ckptio.store.run import Run
from ckptio.store.write.files import checksums
from ckptio.store.write.manifests import Published, publish_node
from ckptio.store.write.sections import write_sections
from ckptio.threads import in_parallel
from ckptio.tiers.choice import lineage_now
from ckptio.tiers.parts import PartCopy, PartRecord, PartSummary

CopiesOf = Callable[[int], Sequence[PartCopy]]
"""Gives the copies of a rank's part of one save, nearest first."""

_MOST_RACES = 3


def first_intact_record(copies: Sequence[PartCopy], summary: PartSummary) -> PartRecord:
    return _first_intact(copies, summary)[1]


def first_intact_copy(copies: Sequence[PartCopy], summary: PartSummary) -> PartCopy:
    """The nearest copy whose record is intact."""
    return _first_intact(copies, summary)[0]


def _first_intact(copies: Sequence[PartCopy], summary: PartSummary) -> tuple[PartCopy, PartRecord]:
    for copy in copies:
        try:
            return copy, copy.record()
        except CheckpointError as error:
            log.warning("Passing over %s. %s", copy, error)
    raise _no_intact_copy(summary.attempt, f"the record of rank {summary.rank}")


def _no_intact_copy(attempt: Attempt, what: str) -> CorruptError:
    return CorruptError(f"The snapshot of step {attempt.step} has no intact copy of {what}.")


class SnapshotCheckpoint(Checkpoint):
    """A whole save as a checkpoint in which each rank has one file: its stream. None of it is in the storage."""

    def __init__(
        self, run: Run, first: PartRecord, summary_of: Callable[[int], PartSummary], copies_of: CopiesOf
    ) -> None:
        """`first` is the record of rank 0."""
        assert first.pending_commit is not None
        self._pending = first.pending_commit
        self._summary_of = summary_of
        self._copies_of = copies_of
        commit = self._pending.as_commit(manifests=[""] * summary_of(0).nodes, rescued=False)
        super().__init__(run, commit, copies_of)
        self._add(0, first)

    def __str__(self) -> str:
        return f"the snapshot of step {self.commit.step} of {self.run.url}"

    @cached_property
    def index(self) -> Index:
        return records.parse_index(self._pending.index, self.commit)

    def rank(self, rank: int) -> RankData:
        if rank not in self._ranks:
            self._add(rank, first_intact_record(self._copies_of(rank), self._summary_of(rank)))
        return self._ranks[rank]

    def prefetch(self, ranks: Iterable[int]) -> None:
        unread = sorted(set(ranks) - self._ranks.keys())
        in_parallel(self.rank, unread, self.run.backend.threads, self.run.timeout, f"Reading {self}")

    def open(self, path: str, start: int, stop: int) -> AbstractContextManager[Stream]:
        raise _no_intact_copy(self._pending.attempt, f"{path.rpartition('/')[2]} at byte {start}")

    def _add(self, rank: int, record: PartRecord) -> None:
        summary = self._summary_of(rank)
        plan = record.write_plan
        section = Section(
            rank,
            files=[File(f"{summary.attempt}/rank {rank}'s part", summary.size, record.crcs)],
            pieces=record.pieces or plan.placement.pieces,
            values={name: Raw(value) for name, value in plan.values.items()},
        )
        self._ranks[rank] = RankData(section, summary.node)


class _CheckedStream:
    """A part's stream for the writer. Each range comes from the nearest copy in which it is intact."""

    def __init__(
        self, summary: PartSummary, crcs: list[int], copies: Sequence[PartCopy], watch: Callable[[], None]
    ) -> None:
        self._summary = summary
        self._crcs = crcs
        self._copies = copies
        self._watch = watch

    def view(self, start: int, stop: int, room: memoryview) -> memoryview:
        self._watch()
        position = start
        while position < stop:
            block = position // BLOCK
            end = min((block + 1) * BLOCK, stop)
            self._read(block, position - block * BLOCK, room[position - start : end - start])
            position = end
        return room

    def _read(self, block: int, offset: int, into: memoryview) -> None:
        """Fill `into` from an offset in a block on."""
        start = block * BLOCK
        size = min(BLOCK, self._summary.size - start)
        for copy in self._copies:
            try:
                with copy.open(start, start + size) as stream:
                    data = stream.take(size)
                    if len(data) == size and next(checksums(data)) == self._crcs[block]:
                        copy_bytes(into, data[offset : offset + len(into)])
                        return
            except CheckpointError:
                continue
        raise _no_intact_copy(self._summary.attempt, f"rank {self._summary.rank}'s part at byte {start}")


def write_node(
    run: Run,
    attempt: Attempt,
    summaries: Sequence[PartSummary],
    copies_of: CopiesOf,
    lineage: Lineage,
    watch: Callable[[], None] = lambda: None,
) -> Published:
    """Write the parts of one node's ranks, and its manifest, to `attempt`. `watch` may raise to end that early."""
    parts = []
    for summary in summaries:
        copies = copies_of(summary.rank)
        record = first_intact_record(copies, summary)
        # What the dead job would have built on may have been pruned since.
        write_plan = replace(record.write_plan, lineage=lineage)
        parts.append((write_plan, _CheckedStream(summary, record.crcs, copies, watch)))
    return publish_node(run, str(attempt), summaries[0].node, write_sections(run, str(attempt), parts))


def commit_snapshot(
    run: Run, attempt: Attempt, first: PartSummary, copies_of: CopiesOf, manifests: Sequence[Published]
) -> Commit | None:
    """Commit what `write_node` has written for every node. `first` is the summary of rank 0.

    Gives `None` if somebody else was quicker, with this save or a later one.
    """
    pending = first_intact_record(copies_of(0), first).pending_commit
    assert pending is not None
    if attempt != first.attempt:
        pending = replace(pending, attempt=attempt, origin=str(first.attempt))
    races = 0
    while lineage := lineage_now(run, first):
        try:
            return commit_nodes(run, pending, manifests, lineage, rescued=True)
        except AlreadyExistsError:  # Another commit has taken the number. It may be that of an older save.
            races += 1
            if races == _MOST_RACES:
                raise
    return None
