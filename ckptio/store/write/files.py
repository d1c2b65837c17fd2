"""Turn an outline and a rank's stream into a stored file with its checksums."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol, TypeVar

from fastcrc import crc32

from ckptio.backends.buffers import aligned
from ckptio.format.records import BLOCK, File
from ckptio.store.run import Run
from ckptio.store.write.placement import Outline, Rows
from ckptio.threads import in_parallel

T = TypeVar("T")
R = TypeVar("R")

PAGE = 4096
_CHUNK = 4 * BLOCK
_WIDEST = 16  # A multiple of this never lies inside an element of the stream.


class ByteSource(Protocol):
    """A rank's stream of bytes."""

    def view(self, start: int, stop: int, room: memoryview) -> memoryview:
        """A range of the stream, which cuts no element: either `room`, filled, or memory that holds it."""


class FileWriter:
    """Writes the files of one attempt, from any thread."""

    def __init__(self, run: Run, attempt: str) -> None:
        self.run = run
        self.attempt = attempt
        self._rooms = threading.local()

    def each(self, work: Callable[[T], R], tasks: Sequence[T]) -> list[R]:
        """Do `work` on each task, on as many threads as suit the storage."""
        run = self.run
        return in_parallel(
            work, tasks, run.backend.threads, run.timeout, f"Writing {run.where(self.attempt)}"
        )

    def room(self, use: str, size: int) -> memoryview:
        """The calling thread's memory for one use. It costs only what is touched."""
        rooms: dict[str, memoryview] = vars(self._rooms)
        if len(rooms.get(use, b"")) < size or use not in rooms:
            rooms[use] = aligned(size + -size % _CHUNK or _CHUNK)
        return rooms[use][:size]

    def write(self, outline: Outline, source: ByteSource, compressed: bool) -> File:
        """Store one file, and give its entry for the manifest."""
        file = File(f"{self.attempt}/{outline.path}", outline.size, crcs=[])
        chunks = partial(self._checksummed, outline, source, file.crcs)
        if compressed:
            stored = self._compress(file, chunks())
            pieces = [stored[start : start + _CHUNK] for start in range(0, len(stored), _CHUNK)]
            self.run.write(file.path, len(stored), lambda: pieces)
        else:
            self.run.write(file.path, file.size, chunks)
        return file

    def _compress(self, file: File, chunks: Iterator[memoryview]) -> memoryview:
        """A whole file, compressed block by block. It notes each block in `file.zstd`.

        A backend needs the size first, so the file waits in memory. Compressed files are kept small for that.
        """
        from ckptio.store.compression import compress

        room = self.room("compressed", file.size)
        used = 0
        for chunk in chunks:
            for start in range(0, len(chunk), BLOCK):
                stored = compress(chunk[start : start + BLOCK])
                room[used : used + len(stored)] = stored
                used += len(stored)
                file.zstd.append((len(stored), crc32.iscsi(stored)))
        return room[:used]

    def _checksummed(self, outline: Outline, source: ByteSource, crcs: list[int]) -> Iterator[memoryview]:
        """A file's chunks. Their checksums go to `crcs` on the way."""
        crcs.clear()  # The backend may start over.
        for chunk in self._assemble(outline, source):
            crcs.extend(checksums(chunk))
            yield chunk

    def _assemble(self, outline: Outline, source: ByteSource) -> Iterator[memoryview]:
        """A file's bytes in chunks of one size, but for the last. Each starts at a page, for direct I/O."""
        room = self.room("chunk", _CHUNK)
        used = 0
        left = outline.size
        for part in self._flatten(outline, source):
            start, stop = (0, len(part)) if isinstance(part, memoryview) else part
            while start < stop:
                count = min(stop - start, len(room) - used)
                into = room[used : used + count]
                if isinstance(part, memoryview):
                    data = part[start : start + count]
                else:
                    data = source.view(start, start + count, into)
                left -= count
                if not used and (count == len(room) or not left) and not start % PAGE:
                    yield data  # A whole chunk, and aligned: it needs no copy.
                else:
                    if data is not into:
                        into[:] = data
                    used += count
                    if used == len(room) or not left:
                        yield room[:used]
                        used = 0
                start += count

    def _flatten(self, outline: Outline, source: ByteSource) -> Iterator[tuple[int, int] | memoryview]:
        """The parts as bytes, or as ranges that the end of a chunk cuts only between elements."""
        position = 0
        for part in outline.parts:
            runs = self._rows(part, source) if isinstance(part, Rows) else [part]
            for run in runs:
                if not isinstance(run, tuple):
                    position += len(run)
                    yield memoryview(run)
                    continue
                start, stop = run
                # A range that is shifted against the chunks, and crosses the end of one, is read as bytes.
                if (start - position) % _WIDEST and position % _CHUNK + stop - start > _CHUNK:
                    for first in range(start, stop, _CHUNK):
                        last = min(first + _CHUNK, stop)
                        yield source.view(first, last, self.room("span", last - first))
                else:
                    yield run
                position += stop - start

    def _rows(self, rows: Rows, source: ByteSource) -> Iterator[tuple[int, int] | memoryview]:
        """Rows with their padding. Short ones are gathered many at a time, and a long one stays a range."""
        import numpy as np

        width = rows.length + rows.padding
        batch = _CHUNK // max(rows.step, width, 1)
        for row in range(0, rows.count, batch or 1):
            start = rows.start + row * rows.step
            count = min(batch, rows.count - row)
            if count > 1:
                size = (count - 1) * rows.step + rows.length
                span = source.view(start, start + size, self.room("span", size))
                padded = np.zeros((count, width), np.uint8)
                padded[:, : rows.length] = np.ndarray((count, rows.length), np.uint8, span, 0, (rows.step, 1))
                yield padded.reshape(-1).data
                continue
            yield start, start + rows.length
            for done in range(0, rows.padding, _CHUNK):
                yield memoryview(bytes(min(_CHUNK, rows.padding - done)))


def checksums(data: memoryview) -> Iterator[int]:
    """The CRC-32C of each block."""
    return (crc32.iscsi(data[start : start + BLOCK]) for start in range(0, len(data), BLOCK))
