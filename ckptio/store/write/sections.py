"""Write an attempt's data files. The agent and a blocking save both come here."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from operator import call
from posixpath import dirname

from msgspec import Raw, Struct

from ckptio.format import records
from ckptio.format.records import File, Pieces, Section
from ckptio.store.commit import Lineage
from ckptio.store.run import Run
from ckptio.store.write.divergence import FloatSpan, ScannedSource
from ckptio.store.write.files import ByteSource, FileWriter
from ckptio.store.write.incremental import IncrementalWrite, find_base
from ckptio.store.write.placement import Placement

_FILES_PER_SYNC = 128


class WritePlan(Struct):
    """All that one rank adds to an attempt, but for the bytes of its stream."""

    rank: int
    placement: Placement
    values: dict[str, bytes]
    lineage: Lineage = Lineage()
    """An incremental save builds on its newest commit."""
    trained: list[FloatSpan] = []
    """Where the stream has the parameters that must be finite."""


class _FullWrite:
    """One rank's part of a save that shares nothing. It has the same steps as an `IncrementalWrite`."""

    def __init__(self, writer: FileWriter, placement: Placement, source: ByteSource) -> None:
        self._writer = writer
        self._placement = placement
        self._source = source
        self._files: dict[int, File] = {}
        self.damaged: list[str] = []

    def tasks(self) -> list[Callable[[], None]]:
        # By path, small files lie between large ones, and their round trips hide behind the transfers.
        files = self._placement.files
        order = sorted(range(len(files)), key=lambda number: files[number].path)
        tasks: list[Callable[[], None]] = []
        for first in range(0, len(order), _FILES_PER_SYNC):
            group = order[first : first + _FILES_PER_SYNC]
            done = count(1)
            tasks += [partial(self._write, number, group, done) for number in group]
        return tasks

    def _write(self, number: int, group: list[int], done: Iterator[int]) -> None:
        """Write one file. Whoever writes a group's last file syncs the group's folders."""
        writer = self._writer
        placement = self._placement
        self._files[number] = writer.write(placement.files[number], self._source, placement.compressed)
        if next(done) < len(group):
            return
        # The attempt's own folder is synced with the manifest.
        if folders := {dirname(self._files[each].path) for each in group} - {writer.attempt}:
            writer.run.backend.sync(folders)

    def later_tasks(self) -> list[Callable[[], None]]:
        return []

    def result(self) -> tuple[list[File], Pieces]:
        return [self._files[number] for number in sorted(self._files)], self._placement.pieces


def write_sections(run: Run, attempt: str, parts: Sequence[tuple[WritePlan, ByteSource]]) -> list[bytes]:
    """Make these ranks' data files durable, and give each one's section of the manifest."""
    writer = FileWriter(run, attempt)
    # The ranks may have heard of different commits. Each one's is safe to build on, and so is the newest.
    lineage = max((write_plan.lineage for write_plan, _ in parts), key=lambda known: known.head)
    incremental = any(write_plan.placement.incremental for write_plan, _ in parts)
    base = find_base(run, lineage.head, lineage.abandoned) if incremental else None
    sources = [ScannedSource(source, write_plan.trained) for write_plan, source in parts]
    writes = [
        IncrementalWrite(writer, write_plan.rank, write_plan.placement, source, base)
        if write_plan.placement.incremental
        else _FullWrite(writer, write_plan.placement, source)
        for (write_plan, _), source in zip(parts, sources, strict=True)
    ]
    writer.each(call, [task for write in writes for task in write.tasks()])
    writer.each(call, [task for write in writes for task in write.later_tasks()])

    sections = []
    for (write_plan, _), source, write in zip(parts, sources, writes, strict=True):
        files, pieces = write.result()
        values = {name: Raw(value) for name, value in write_plan.values.items()}
        section = Section(write_plan.rank, files, pieces, values, write.damaged, source.diverged)
        sections.append(records.encode(section))
    return sections
