"""Write an attempt's data files and manifests. The agent and a blocking save both come here."""

import threading
from collections.abc import Iterator, Sequence
from functools import partial
from posixpath import dirname
from typing import Protocol

from fastcrc import crc32
from msgspec import Raw, Struct

from ckptio.backends.buffers import aligned
from ckptio.errors import AlreadyExistsError
from ckptio.format import names, records
from ckptio.format.records import BLOCK, File, Section
from ckptio.store.run import Run
from ckptio.store.threads import in_parallel, within
from ckptio.store.writers import Outline, Placement

_CHUNK = 4 * BLOCK


class Source(Protocol):
    """A rank's stream of bytes."""

    def view(self, start: int, stop: int, room: memoryview) -> memoryview:
        """A range of the stream: either `room`, filled, or memory that already holds it."""


class Cargo(Struct):
    """All that one rank adds to an attempt, but for the bytes of its stream."""

    rank: int
    placement: Placement
    values: dict[str, bytes]


def write_sections(run: Run, attempt: str, loads: Sequence[tuple[Cargo, Source]]) -> list[bytes]:
    """Make these ranks' data files durable, and give each one's section of the manifest."""
    per_thread = threading.local()

    def write(task: tuple[Outline, Source]) -> File:
        outline, source = task
        if not hasattr(per_thread, "room"):
            per_thread.room = aligned(_CHUNK)
        file = File(f"{attempt}/{outline.path}", outline.size, [])
        run.backend.write(file.path, file.size, partial(_chunks, outline, source, per_thread.room, file.crcs))
        return file

    tasks = [(outline, source) for cargo, source in loads for outline in cargo.placement.files]
    files = in_parallel(write, tasks, run.backend.threads, run.timeout, f"Writing {run.where(attempt)}")
    # The attempt's own folder is synced with the manifest.
    if folders := {dirname(file.path) for file in files} - {attempt}:
        within(run.timeout, f"Syncing {run.where(attempt)}", lambda: run.backend.sync(folders))
    written = iter(files)
    return [
        records.encode(
            Section(
                cargo.rank,
                [next(written) for _ in cargo.placement.files],
                cargo.placement.pieces,
                {name: Raw(value) for name, value in cargo.values.items()},
            )
        )
        for cargo, _ in loads
    ]


def _chunks(outline: Outline, source: Source, room: memoryview, crcs: list[int]) -> Iterator[memoryview]:
    crcs.clear()  # The backend may start over.
    for chunk in _assemble(outline, source, room):
        crcs.extend(crc32.iscsi(chunk[at : at + BLOCK]) for at in range(0, len(chunk), BLOCK))
        yield chunk


def _assemble(outline: Outline, source: Source, room: memoryview) -> Iterator[memoryview]:
    """A file's bytes in chunks of the size of `room`; only the last is shorter."""
    used, left = 0, outline.size
    for part in outline.parts:
        start, stop = (0, len(part)) if isinstance(part, bytes) else part
        while start < stop:
            count = min(stop - start, len(room) - used)
            into = room[used : used + count]
            if isinstance(part, bytes):
                data = memoryview(part)[start : start + count]
            else:
                data = source.view(start, start + count, into)
            start += count
            left -= count
            if not used and (count == len(room) or not left):
                yield data
                continue
            if data is not into:
                into[:] = data
            used += count
            if used == len(room) or not left:
                yield room[:used]
                used = 0


def publish_manifest(run: Run, attempt: str, node: int, sections: Sequence[bytes]) -> str:
    """Announce that a node's files are durable. Takes the sections by rank, and returns the digest."""
    data = records.encode({"sections": [Raw(section) for section in sections]})
    digest = records.digest(data)
    path = names.manifest_path(attempt, node, digest)
    if not run.create(path, data):
        raise AlreadyExistsError(f"{run.where(path)} already exists, with other content.")
    return digest
