"""Write an attempt's data files and manifests. The agent and a blocking save both come here."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import call
from posixpath import dirname

from msgspec import Raw, Struct

from ckptio.format import records
from ckptio.format.records import File, Pieces, Section
from ckptio.store.commit import Lineage
from ckptio.store.files import FileWriter, Source
from ckptio.store.incremental import Increment, find_base
from ckptio.store.manifests import publish_manifest
from ckptio.store.placement import Placement
from ckptio.store.run import Run
from ckptio.store.threads import in_parallel

__all__ = ["Cargo", "Lendable", "Source", "publish_manifest", "write_sections"]

Lendable = dict[int, Callable[[], dict[str, tuple[int, int]]]]
"""For each rank of an incremental save: what gives the range of its stream that has each digest."""


class Cargo(Struct):
    """All that one rank adds to an attempt, but for the bytes of its stream."""

    rank: int
    placement: Placement
    values: dict[str, bytes]
    lineage: Lineage = Lineage()
    """An incremental save builds on its newest commit."""


class _AsPlaced:
    """One rank's part of a save that shares nothing."""

    def __init__(self, writer: FileWriter, placement: Placement, source: Source) -> None:
        self._writer, self._placement, self._source = writer, placement, source
        self._files: dict[int, File] = {}
        self.damaged: list[str] = []

    def tasks(self) -> list[Callable[[], None]]:
        # By path, small files lie between large ones, and their round trips hide behind the transfers.
        paths = sorted((file.path, number) for number, file in enumerate(self._placement.files))
        return [partial(self._write, number) for _, number in paths]

    def _write(self, number: int) -> None:
        placement = self._placement
        self._files[number] = self._writer.write(placement.files[number], self._source, placement.compressed)

    def later_tasks(self) -> list[Callable[[], None]]:
        return []

    def result(self) -> tuple[list[File], Pieces]:
        return [self._files[number] for number in sorted(self._files)], self._placement.pieces


def write_sections(
    run: Run, attempt: str, loads: Sequence[tuple[Cargo, Source]], lendable: Lendable | None = None
) -> list[bytes]:
    """Make these ranks' data files durable, and give each one's section of the manifest."""
    writer = FileWriter(run, attempt)
    # The ranks may have heard of different commits. Each one's is safe to build on, and so is the newest.
    lineage = max((cargo.lineage for cargo, _ in loads), key=lambda found: found.head)
    incremental = any(cargo.placement.incremental for cargo, _ in loads)
    base = find_base(run, lineage.head, lineage.abandoned) if incremental else None
    jobs = [
        Increment(writer, cargo.rank, cargo.placement, source, base)
        if cargo.placement.incremental
        else _AsPlaced(writer, cargo.placement, source)
        for cargo, source in loads
    ]
    writer.each(call, [task for job in jobs for task in job.tasks()])
    writer.each(call, [task for job in jobs for task in job.later_tasks()])

    sections, folders = [], set[str]()
    for (cargo, _), job in zip(loads, jobs, strict=True):
        files, pieces = job.result()
        folders.update(dirname(file.path) for file in files)
        values = {name: Raw(value) for name, value in cargo.values.items()}
        sections.append(records.encode(Section(cargo.rank, files, pieces, values, job.damaged)))
        if lendable is not None and isinstance(job, Increment):
            lendable[cargo.rank] = job.ranges
    # The attempt's own folder is synced with the manifest.
    below = sorted(folder for folder in folders if folder.startswith(f"{attempt}/"))
    batches = [below[at : at + 64] for at in range(0, len(below), 64)]
    in_parallel(run.backend.sync, batches, run.backend.threads, run.timeout, f"Syncing {run.where(attempt)}")
    return sections
