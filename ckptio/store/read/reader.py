"""Read ranges of a checkpoint's data into given memory, checking every block on the way."""

import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from math import prod
from operator import itemgetter
from typing import NamedTuple

from fastcrc import crc32

from ckptio.backends.contract import Stream
from ckptio.errors import CheckpointError, CorruptError, NotFoundError, listed
from ckptio.format.dtypes import ITEM_SIZE
from ckptio.format.records import BLOCK, File
from ckptio.log import log
from ckptio.store.read.checkpoint import Checkpoint, RankData
from ckptio.store.read.nearer import MEMORY, STORAGE, NearerCopy
from ckptio.store.run import reading_twice
from ckptio.threads import in_parallel, note_progress

Range = tuple[int, int, memoryview]
"""A rank, an offset in its files, and the memory to fill from there."""

ReadRequest = Callable[[], None]
"""Fills some ranges, or parts of them. Any thread may call it."""

_BlockParts = list[tuple[int, memoryview]]
"""What is wanted of one block: offsets in it, each with the memory to fill from there."""

_STRAIGHT_PARTS = 12  # Up to this many parts of a block, a read for each beats one more copy.


def copy_bytes(into: memoryview, data: memoryview) -> None:
    """Copy `data` to memory of the same size."""
    if len(data) < 128 << 10:
        into[:] = data
    else:  # NumPy lets other threads run meanwhile, which only pays for a large copy.
        import numpy as np  # Only here, since it would be a third of an agent's start.

        np.frombuffer(into, np.uint8)[:] = np.frombuffer(data, np.uint8)


def _sort_and_cover(parts: _BlockParts, size: int) -> bool:
    """Put the wanted parts of a block in order, and say whether they make up the block."""
    parts.sort(key=itemgetter(0))
    end = 0
    for offset, into in parts:
        if offset != end:
            return False
        end += len(into)
    return end == size


def _stored_offset(file: File, number: int) -> int:
    """Where a block starts in a file as it is stored. After the last block, that is the file's end."""
    if file.zstd:
        return sum(length for length, _ in file.zstd[:number])
    return min(number * BLOCK, file.size)


class ReadTask(NamedTuple):
    """Consecutive blocks of one file, each with the parts of it that are wanted."""

    data: RankData
    file: File
    first: int
    """The first block's position among all of the rank's."""
    blocks: list[_BlockParts]

    def number_in_file(self, block: int) -> int:
        """A block's number in the file, from its position among all of the rank's."""
        return self.data.blocks[block][1]


class MemoryRange:
    """A backend's `Stream`, over bytes in memory."""

    def __init__(self, memory: memoryview) -> None:
        self._left = memory

    def take(self, count: int, into: memoryview | None = None) -> memoryview:
        taken, self._left = self._left[:count], self._left[count:]
        return taken


class CheckpointReader:
    """Reads a checkpoint's data from its nearest copy that is intact, and in the end from the storage.

    All copies have the same checksums. `progress` is given numbers of bytes, from any thread.
    """

    def __init__(self, checkpoint: Checkpoint, progress: Callable[[int], None] | None = None) -> None:
        self.checkpoint = checkpoint
        self.sources: set[str] = set()
        """The tiers that it has read from."""
        self._progress = progress
        self._faulty: set[NearerCopy] = set()
        """The copies that it has warned of. Their other blocks may still be of use."""

    def read(self, ranges: Sequence[Range], owner: object = None) -> None:
        """Fill the ranges. `owner` is kept alive for as long as a thread may write to them."""

        def work(request: ReadRequest, owner: object = owner) -> None:  # A thread may outlast a timeout.
            request()

        threads = self.threads_for(rank for rank, _, _ in ranges)
        timeout = self.checkpoint.run.timeout
        in_parallel(work, self.requests(ranges), threads, timeout, f"Reading {self.checkpoint}")

    def requests(self, ranges: Sequence[Range]) -> list[ReadRequest]:
        """What `read` runs, for a caller with threads of its own. The ranges are filled once all have returned."""
        return [
            partial(self._run, task)
            for rank, blocks in self._by_block(ranges).items()
            for task in self._tasks(rank, blocks)
        ]

    def threads_for(self, ranks: Iterable[int]) -> int:
        """How many requests for these ranks' data are worth running at once."""
        threads = self.checkpoint.run.backend.threads
        copies_by_rank = map(self.checkpoint.nearer_copies, set(ranks))
        if all(copies and copies[0].tier == MEMORY for copies in copies_by_rank):
            # Memory has no waiting to overlap, and more threads than cores only crowd each other's caches.
            return min(threads, os.cpu_count() or 1)
        return threads

    def prefetch(self, ranks: Iterable[int]) -> None:
        """Find out, side by side, all that `requests` needs to know of these ranks."""
        self.checkpoint.prefetch(ranks)

    def borders(self, rank: int, most: int) -> Sequence[int]:
        """Offsets that cut a rank's files into parts of at most `most` bytes, or one block. None cuts a block."""
        edges = self.checkpoint.rank(rank).edges
        borders = []
        block = 0
        while block < len(edges) - 1:
            borders.append(edges[block])
            block = max(bisect_right(edges, edges[block] + most) - 1, block + 1)
        return borders

    def _by_block(self, ranges: Sequence[Range]) -> dict[int, dict[int, _BlockParts]]:
        """Cut the ranges at the edges of blocks, and sort the parts by rank and block."""
        by_rank: dict[int, dict[int, _BlockParts]] = {}
        last_rank = -1
        for rank, offset, into in ranges:
            if rank != last_rank:
                last_rank = rank
                edges = self.checkpoint.rank(rank).edges
                blocks = by_rank.setdefault(rank, defaultdict(list))
            block = bisect_right(edges, offset) - 1
            while len(into) > (left_in_block := edges[block + 1] - offset):
                blocks[block].append((offset - edges[block], into[:left_in_block]))
                into = into[left_in_block:]
                offset += left_in_block
                block += 1
            blocks[block].append((offset - edges[block], into))
        return by_rank

    def _tasks(self, rank: int, blocks: Mapping[int, _BlockParts]) -> list[ReadTask]:
        """Join a rank's wanted blocks into runs, each of which takes one request."""
        data = self.checkpoint.rank(rank)
        most_blocks = max(self.checkpoint.run.backend.read_size // BLOCK, 1)
        tasks = []
        task = None
        for block in sorted(blocks):
            position, _ = data.blocks[block]
            file = data.section.files[position]
            if (
                task is None
                or task.file is not file
                or task.first + len(task.blocks) != block
                or len(task.blocks) == most_blocks
            ):
                task = ReadTask(data, file, block, [])
                tasks.append(task)
            task.blocks.append(blocks[block])
        return tasks

    def _run(self, task: ReadTask, to_the_end: bool = False) -> None:
        """Do one task. With `to_the_end`, also see that a stored file is no longer than it should be."""
        copies = self.checkpoint.nearer_copies(task.data.section.rank)
        for copy in copies:
            if self._run_from_copy(task, copy):
                return
        try:
            self._run_from_storage(task, to_the_end)
        except CorruptError:
            if not copies or len(task.blocks) == 1:
                raise
            # Every copy is damaged somewhere in these blocks, but perhaps each in another.
            for block, parts in enumerate(task.blocks, task.first):
                self._run(task._replace(first=block, blocks=[parts]), to_the_end)

    def _run_from_copy(self, task: ReadTask, copy: NearerCopy) -> bool:
        """False if the copy is damaged there, or cannot be read."""
        edges = task.data.edges
        try:
            with copy.open(edges[task.first], edges[task.first + len(task.blocks)]) as stream:
                self._deliver(task, stream)
        except CheckpointError as error:
            if copy not in self._faulty:
                self._faulty.add(copy)
                fault = "It is damaged." if isinstance(error, CorruptError) else error
                log.warning("Passing over %s. %s", copy, fault)
            return False
        self.sources.add(copy.tier)
        return True

    def _run_from_storage(self, task: ReadTask, to_the_end: bool) -> None:
        run = self.checkpoint.run
        file = task.file
        first = task.number_in_file(task.first)
        end = first + len(task.blocks)
        start, stop = _stored_offset(file, first), _stored_offset(file, end)
        extra_bytes = 1 if to_the_end and end == len(file.crcs) else 0

        def read() -> None:
            with self.checkpoint.open(file.path, start, stop + extra_bytes) as stream:
                self._deliver(task, stream, compressed=bool(file.zstd))
                if extra_bytes and stream.take(1):
                    raise CorruptError(f"{run.where(file.path)} is longer than was written.")

        try:
            reading_twice(read)
        except NotFoundError:
            raise self.checkpoint.missing(file.path) from None
        self.sources.add(STORAGE)

    def _deliver(self, task: ReadTask, source: Stream, compressed: bool = False) -> None:
        """Take a task's blocks from `source`, put the wanted parts in their places, and check each block."""
        edges = task.data.edges
        for block, parts in enumerate(task.blocks, task.first):
            size = edges[block + 1] - edges[block]
            stream = self._decompress(task, block, size, source) if compressed else source
            if len(parts) <= _STRAIGHT_PARTS and _sort_and_cover(parts, size):
                crc = count = 0  # All of the block is wanted, so it can go straight to its places.
                for _, into in parts:
                    data = stream.take(len(into), into)
                    crc = crc32.iscsi(data, crc)
                    count += len(data)
                    if data is not into:
                        copy_bytes(into[: len(data)], data)
            else:
                data = stream.take(size)
                crc = crc32.iscsi(data)
                count = len(data)
                if count == size:
                    for offset, into in parts:
                        copy_bytes(into, data[offset : offset + len(into)])
            if count != size:
                raise self._damage(task, block, "is cut short")
            if crc != task.file.crcs[task.number_in_file(block)]:
                raise self._damage(task, block, "fails its checksum")
            note_progress()
        if self._progress:
            self._progress(edges[task.first + len(task.blocks)] - edges[task.first])

    def _decompress(self, task: ReadTask, block: int, size: int, stream: Stream) -> Stream:
        """Take the next frame from `stream`, and give the block that it holds."""
        from ckptio.store.compression import decompress

        length, crc = task.file.zstd[task.number_in_file(block)]
        stored = stream.take(length)
        if len(stored) != length:
            raise self._damage(task, block, "is cut short")
        if crc32.iscsi(stored) != crc:  # A frame has bits whose flip changes nothing that comes out of it.
            raise self._damage(task, block, "fails its checksum")
        try:
            return MemoryRange(decompress(stored, size))
        except CorruptError as error:
            raise self._damage(task, block, str(error)) from None

    def _tensors_in(self, data: RankData, blocks: Sequence[int]) -> list[str]:
        """The tensors with bytes in any of these blocks, which are in order."""
        table = self.checkpoint.index.tensors
        stops = [data.edges[block + 1] for block in blocks]

        def touches(offset: int, size: int) -> bool:
            position = bisect_right(stops, offset)
            return position < len(blocks) and offset + size > data.edges[blocks[position]]

        return [
            table.names[tensor]
            for tensor, pieces in data.pieces.items()
            if any(
                touches(offset, prod(shape) * ITEM_SIZE[table.layouts[table.layout[tensor]][0].dtype])
                for offset, (_, shape) in pieces
            )
        ]

    def _damage(self, task: ReadTask, block: int, complaint: str) -> CorruptError:
        """The error for a bad block, which says who wrote it and what it holds."""
        data = task.data
        tensors = self._tensors_in(data, [block])
        start = _stored_offset(task.file, task.number_in_file(block))
        return CorruptError(
            f"{self.checkpoint.run.where(task.file.path)} {complaint} in the block at byte "
            f"{start}, which rank {data.section.rank} on node {data.node} wrote"
            + (f" and which holds {listed(map(repr, tensors))}." if tensors else ".")
        )
