"""Stream a checkpoint's tensors into files, so that an export is whole or plainly is not."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from posixpath import dirname
from queue import SimpleQueue
from threading import Event
from typing import NamedTuple

from fastcrc import crc32

from ckptio.backends.buffers import aligned
from ckptio.errors import AlreadyExistsError
from ckptio.log import progress
from ckptio.store.checkpoint import Checkpoint
from ckptio.store.read import Reader, copy_bytes
from ckptio.store.run import Run
from ckptio.store.threads import in_parallel, within
from ckptio.store.whole import Whole, fill

WINDOW = 16 << 20
"""A file in progress has two: one is read while the other is written."""
_FILES_AT_ONCE = 4
_SLOWEST = 1 << 20
"""Bytes a second, below which a write that reports nothing counts as hung."""


class _Stopped(Exception):
    """Another file of the export has failed."""


class Summed(NamedTuple):
    """A tensor whose CRC-32 the format needs."""

    tensor: Whole


class Late(NamedTuple):
    """Bytes that depend on the CRC-32s of the `Summed` parts before them."""

    size: int
    make: Callable[[list[int]], bytes]


Part = bytes | Whole | Summed | Late


class Output(NamedTuple):
    """A file to write. Each tensor in it must start at a multiple of its element's size."""

    path: str
    parts: Sequence[Part]

    @property
    def size(self) -> int:
        return sum(map(size_of, self.parts))


class Layout(NamedTuple):
    files: list[Output]
    """The last one is what makes readers take the export for whole."""
    tensors: int
    tied: dict[str, str]
    """For each name that has no bytes of its own, the name that has them."""


def size_of(part: Part) -> int:
    if isinstance(part, bytes):
        return len(part)
    return part.tensor.size if isinstance(part, Summed) else part.size


def write_files(checkpoint: Checkpoint, target: Run, files: Sequence[Output]) -> None:
    """The last file is written once the others are durable. After a failure, none of them stays."""
    written: list[str] = []
    rooms: SimpleQueue[list[memoryview]] = SimpleQueue()
    for _ in range(_FILES_AT_ONCE):
        rooms.put([aligned(WINDOW), aligned(WINDOW)])  # Memory costs nothing until it is touched.
    stopping = Event()

    def write(file: Output, advance: Callable[[int], None]) -> None:
        def chunks() -> Iterator[memoryview]:
            for chunk in _read_ahead(_windows(reader, file, windows), file.size):
                if stopping.is_set():
                    raise _Stopped
                yield chunk
                advance(len(chunk))

        reader, windows = Reader(checkpoint), rooms.get()
        try:
            if not target.backend.publish(file.path, file.size, chunks):
                raise AlreadyExistsError(f"{target.where(file.path)} appeared during the export.")
            written.append(file.path)
        except _Stopped:
            return
        except BaseException:
            stopping.set()
            raise
        finally:
            rooms.put(windows)

    patience = target.timeout + max(file.size for file in files) / _SLOWEST
    threads = min(_FILES_AT_ONCE, target.backend.threads)
    try:
        with progress("Exporting", sum(file.size for file in files)) as advance:
            for group in (files[:-1], files[-1:]):
                in_parallel(
                    partial(write, advance=advance), group, threads, patience, f"Writing {target.url}"
                )
    except BaseException:
        stopping.set()
        with suppress(Exception):
            # After Ctrl-C the writers are still at work. Each gives its rooms back once it has tidied up.
            for _ in range(_FILES_AT_ONCE):
                rooms.get(timeout=10)
            delete(target, written)
        raise


def delete(target: Run, paths: Sequence[str]) -> None:
    """Delete files in this order, and the folders that they leave empty. The first is gone for good first."""
    folders = {"/".join(path.split("/")[:depth]) for path in paths for depth in range(1, path.count("/") + 1)}

    def work() -> None:
        target.backend.delete(paths[:1])
        target.backend.sync({dirname(path) for path in paths[:1]})
        target.backend.delete(paths[1:])
        for folder in sorted(folders, reverse=True):
            target.backend.delete_folder(folder)

    within(target.timeout, f"Deleting from {target.url}", work)


def _read_ahead(chunks: Iterator[memoryview], size: int) -> Iterator[memoryview]:
    if size <= WINDOW:
        yield from chunks
        return
    with ThreadPoolExecutor(1, "ckptio-export") as thread:
        coming = thread.submit(next, chunks, None)
        while (chunk := coming.result()) is not None:
            coming = thread.submit(next, chunks, None)
            yield chunk


def _windows(reader: Reader, file: Output, rooms: list[memoryview]) -> Iterator[memoryview]:
    """The file's bytes. Every chunk but the last fills an aligned room, as direct I/O needs."""
    crcs: list[int] = []
    for number, cuts in enumerate(_cuts(file.parts)):
        room, used, placed = rooms[number % 2], 0, []
        for part, start, count in cuts:
            placed.append((part, start, room[used : used + count]))
            used += count
        fill(
            reader,
            [
                (part.tensor if isinstance(part, Summed) else part, start, into)
                for part, start, into in placed
                if isinstance(part, Whole | Summed) and into
            ],
        )
        for part, start, into in placed:
            if isinstance(part, Summed):
                crcs.append(crc32.iso_hdlc(into, crcs.pop() if start else 0))
            elif not isinstance(part, Whole):
                data = part.make(crcs) if isinstance(part, Late) else part
                copy_bytes(into, memoryview(data)[start : start + len(into)])
        yield room[:used]


def _cuts(parts: Sequence[Part]) -> Iterator[list[tuple[Part, int, int]]]:
    """For each window: the parts in it, each with where in it the window starts and how many bytes it gives."""
    cuts: list[tuple[Part, int, int]] = []
    free = WINDOW
    for part in parts:
        start, size = 0, size_of(part)
        while size - start > free:
            if free:
                cuts.append((part, start, free))
            yield cuts
            start, free, cuts = start + free, WINDOW, []
        cuts.append((part, start, size - start))
        free -= size - start
    yield cuts
