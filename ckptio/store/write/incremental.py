"""Incremental saves: refer to the pieces that an earlier checkpoint holds, and write the others.

Nothing is remembered between saves. All is learnt from the base's manifest, so an agent, a blocking save, a
rescue and a restarted job all do the same.
"""

import threading
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, count, pairwise, repeat
from math import prod
from operator import itemgetter

from msgspec.structs import replace

from ckptio.errors import CorruptError, NotFoundError
from ckptio.format import names
from ckptio.format.records import BLOCK, File, Pieces, piece_digest
from ckptio.format.regions import Region, split
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.run import Run
from ckptio.store.write.files import PAGE, ByteSource, FileWriter
from ckptio.store.write.placement import Outline, Part, Placement, Share, data_file, pieces_of

FILE_SIZE = 16 << 20
"""The most in a piece or a file. It bounds what a change rewrites, and what a shared piece keeps alive."""

# A save reads back an eighth of the bytes that it shares, and no less than this many.
REREAD_SHARE = 8
REREAD_AT_LEAST = 64 << 20

_MOST_SMALL_FILES = 16

_Place = tuple[int, int]
"""A file's number, and an offset in it."""


def in_batches(share: Share) -> Placement:
    """The writer of incremental saves. It plans the files of a save in which everything has changed."""
    placed = []
    stops = {}
    for tensor, region, start, stop in share.each():
        for part, first, last in _cut(region, start, stop):
            placed.append((tensor, part, first))
            stops[first] = last
    batches = _batches(sorted(stops), lambda start: stops[start] - start)
    files = [Outline("", [(batch[0], stops[batch[-1]])]) for batch in batches]
    return Placement(files, pieces_of(placed), incremental=True)


def _cut(region: Region, start: int, stop: int) -> Iterator[tuple[Region, int, int]]:
    """Cut a piece into pieces of at most `FILE_SIZE`, each with its start and stop in the stream."""
    if stop - start <= FILE_SIZE:
        yield region, start, stop
        return
    _, shape = region
    rows = next(size for size in shape if size > 1)
    item = (stop - start) // prod(shape)
    rows_that_fit = FILE_SIZE * rows // (stop - start)
    for part in split(region, -(-rows // max(rows_that_fit, 1))):
        part_stop = start + prod(part[1]) * item
        yield from _cut(part, start, part_stop)
        start = part_stop


def _batches(items: Iterable[int], size_of: Callable[[int], int]) -> list[list[int]]:
    """Group items, in order, into batches that each fit a file."""
    batches: list[list[int]] = []
    room = 0
    for item in items:
        if (size := size_of(item)) > room:
            batches.append([])
            room = FILE_SIZE
        batches[-1].append(item)
        room -= size
    return batches


def find_base(run: Run, head: int, abandoned: Sequence[int]) -> Checkpoint | None:
    """The newest checkpoint that the job's state descends from. Retention keeps it while the save runs."""
    branch = set(run.sequences()).difference(abandoned) if head else set()
    if sequence := max((sequence for sequence in branch if sequence <= head), default=0):
        with suppress(CorruptError, NotFoundError):
            return Checkpoint(run, run.commit(sequence))
    return None


class _RangeInMemory:
    """A range of a stream, from memory."""

    def __init__(self, start: int, memory: memoryview) -> None:
        self._start = start
        self._memory = memory

    def view(self, start: int, stop: int, room: memoryview) -> memoryview:
        return self._memory[start - self._start : stop - self._start]


class IncrementalWrite:
    """One rank's part of an incremental save.

    A *unit* is a piece of the stream, however many tied tensors it serves. The caller runs all `tasks` side by
    side, then all `later_tasks`, and then takes the `result`. Each task has units of its own, so only the
    base's unclaimed pieces need a lock.
    """

    def __init__(
        self, writer: FileWriter, rank: int, placement: Placement, source: ByteSource, base: Checkpoint | None
    ) -> None:
        self._writer = writer
        self._rank = rank
        self._placement = placement
        self._source = source
        self._edges = [*sorted(set(placement.pieces.offset)), sum(file.size for file in placement.files)]
        """Where each unit starts in the stream, and where the last one ends."""
        units = len(self._edges) - 1
        self._digests = [""] * units
        self._places: list[_Place | None] = [None] * units
        self._base = base
        self._base_digests: set[str] = set()
        self._unclaimed: dict[str, list[_Place]] = {}
        """The base's pieces that no unit refers to yet, by digest. It is filled at the first match."""
        self._lock = threading.Lock()
        self._files: dict[int, File] = {}
        """The base's files by their positions, and then the new ones."""
        with suppress(CorruptError, NotFoundError):  # With nothing to build on, everything is written.
            if base and rank < base.commit.world_size:
                section = base.rank(rank).section
                self._files = dict(enumerate(section.files))
                self._base_digests = set(section.pieces.digest)
        self._first_new = len(self._files)
        self._numbers = count(len(placement.files))
        """For the files that `later_tasks` write."""
        self._reread: set[int] = set()
        """The base's files that this save reads back."""
        self.damaged: list[str] = []
        """Files of the base that this save would have shared, had they been valid."""

    def _places_in_base(self) -> dict[str, list[_Place]]:
        """Where the base has each digest. A save in which everything has changed never asks."""
        assert self._base is not None
        section = self._base.rank(self._rank).section
        places: dict[str, list[_Place]] = {}
        starts = [0, *accumulate(file.size for file in section.files)]
        stored = dict(zip(section.pieces.offset, section.pieces.digest, strict=True))
        for offset, digest in sorted(stored.items(), reverse=True):
            if offset < starts[-1]:
                number = bisect_right(starts, offset) - 1
                places.setdefault(digest, []).append((number, offset - starts[number]))
        return places

    def tasks(self) -> list[Callable[[], None]]:
        """Digest every unit. A batch that is all new is written at once, so digesting hides behind writing."""
        return [partial(self._digest_batch, number) for number in range(len(self._placement.files))]

    def _digest_batch(self, number: int) -> None:
        (part,) = self._placement.files[number].parts
        assert isinstance(part, tuple)
        start, stop = part
        edges = self._edges
        units = range(bisect_left(edges, start), bisect_left(edges, stop))
        if stop - start >= BLOCK:
            start -= start % PAGE  # That costs a few spare bytes, and saves a copy for direct I/O.
        memory = self._source.view(start, stop, self._writer.room("batch", stop - start))
        cuts = [edge - start for edge in edges[units.start : units.stop + 1]]
        digests = [piece_digest(memory[first:last]) for first, last in pairwise(cuts)]
        self._digests[units.start : units.stop] = digests
        if not self._base_digests.isdisjoint(digests):
            with self._lock:
                self._unclaimed = self._unclaimed or self._places_in_base()
                if sum(map(self._claim, units)):
                    return  # `later_tasks` write the batch's other units.
        file = self._write(number, [(start, stop)], _RangeInMemory(start, memory))
        self._places[units.start : units.stop] = zip(repeat(file), cuts[:-1])

    def _claim(self, unit: int) -> bool:
        """Point a unit at an equal piece of the base, and say whether there was one.

        A stored piece serves one unit only: two tensors at one offset would come back tied.
        """
        if not (places := self._unclaimed.get(self._digests[unit])):
            return False
        number, offset = places.pop()
        if fits := offset + self._size(unit) <= self._files[number].size:
            self._places[unit] = (number, offset)
        return fits

    def _size(self, unit: int) -> int:
        return self._edges[unit + 1] - self._edges[unit]

    def _write(self, number: int, parts: list[Part], source: ByteSource) -> int:
        """Write a new file, and return its key in `_files`."""
        outline = Outline(data_file(self._rank, number), parts)
        self._files[self._first_new + number] = self._writer.write(
            outline, source, self._placement.compressed
        )
        return self._first_new + number

    def later_tasks(self) -> list[Callable[[], None]]:
        """Once `tasks` are done: write the other new units, and those whose old file is not to be shared."""
        if not self._unclaimed:
            return []
        used: Counter[int] = Counter()
        changed = []
        for unit, place in enumerate(self._places):
            if place is None:
                changed.append(unit)
                continue
            number, _ = place
            if number < self._first_new:
                used[number] += self._size(unit)
        given_up = used.keys() - self._files_to_share(used)
        # What has not changed goes in files of its own, which later saves can probably share whole.
        moved = [unit for unit, place in enumerate(self._places) if place and place[0] in given_up]
        batches = _batches(changed, self._size) + _batches(moved, self._size)
        return [partial(self._write_units, next(self._numbers), batch) for batch in batches]

    def _files_to_share(self, used: Counter[int]) -> set[int]:
        """The old files to share, given how many bytes of each are of use."""
        chosen = {number for number, size in used.items() if 2 * size > self._files[number].size}
        # Many small files are merged, or a state that grows a little at every step would come to need every
        # attempt there ever was.
        small = {number for number in chosen if used[number] < FILE_SIZE // 16}
        if len(small) > _MOST_SMALL_FILES:
            chosen -= small
        if chosen:
            self.damaged = sorted(self._find_damage(sorted(chosen)))
        return {number for number in chosen if self._files[number].path not in self.damaged}

    def _find_damage(self, numbers: list[int]) -> set[str]:
        """See that these files of the base are there, and read some back. Gives the paths of the bad ones."""
        from ckptio.store.read.audit import Auditor

        base = self._base
        assert base is not None
        self._reread = self._due_for_reread(numbers, base)
        paths = {self._files[number].path for number in numbers}
        missing = paths - base.run.existing(paths)
        due = {self._files[number].path for number in self._reread} - missing
        try:
            damaged = Auditor(base).check([self._rank], lambda file: file.path in due)
        except NotFoundError:  # The base has been deleted.
            return paths
        return missing | {damage.path for damage in damaged}

    def _due_for_reread(self, numbers: list[int], base: Checkpoint) -> set[int]:
        """The first few of these files. `result` lists those last, so that all take their turn."""
        attempts = [names.parse_attempt(folder) for folder in (base.commit.attempt, self._writer.attempt)]
        same_job = len({attempt.job for attempt in attempts if attempt}) == 1
        budget = sum(self._files[number].size for number in numbers)
        # A new job reads all: it may have resumed from memory, or not at all, and knows nothing of the storage.
        if same_job:
            budget = max(-(-budget // REREAD_SHARE), REREAD_AT_LEAST)
        due = set()
        for number in numbers:
            if budget > 0:
                due.add(number)
                budget -= self._files[number].size
        return due

    def _write_units(self, number: int, units: list[int]) -> None:
        """Write these units to one new file. Neighbours are read from the stream as one range."""
        ranges: list[tuple[int, int]] = []
        for unit in units:
            start = ranges.pop()[0] if ranges and ranges[-1][1] == self._edges[unit] else self._edges[unit]
            ranges.append((start, self._edges[unit + 1]))
        file = self._write(number, [*ranges], self._source)
        offset = 0
        for unit in units:
            self._places[unit] = (file, offset)
            offset += self._size(unit)

    def result(self) -> tuple[list[File], Pieces]:
        """The manifest's files and pieces. The files that were just written or read back come last."""
        places = [place for place in self._places if place]
        order = sorted(
            set(map(itemgetter(0), places)),
            key=lambda number: (number in self._reread or number >= self._first_new, number),
        )
        files = [self._files[number] for number in order]
        starts = dict(zip(order, accumulate((file.size for file in files), initial=0), strict=False))
        offsets = [starts[number] + offset for number, offset in places]
        pieces = self._placement.pieces
        if pieces.offset == self._edges[:-1]:  # Nothing is tied.
            return files, replace(pieces, offset=offsets, digest=self._digests)
        unit_at = dict(zip(self._edges, count()))
        units = [unit_at[start] for start in pieces.offset]
        return files, replace(
            pieces, offset=[offsets[unit] for unit in units], digest=[self._digests[unit] for unit in units]
        )
