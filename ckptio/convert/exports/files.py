"""Stream a checkpoint's tensors into files, so that an export is whole or plainly is not.

Each file in progress has two threads and two buffers of one window each. Its I/O thread writes one buffer while
its read-ahead thread fills the other.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import copy_context
from functools import partial
from posixpath import dirname
from queue import Empty, LifoQueue
from threading import Event
from typing import TYPE_CHECKING, NamedTuple

from fastcrc import crc32

from ckptio.backends.buffers import aligned
from ckptio.convert.exports.layout import (
    Crc32Field,
    ExportFile,
    ExportLayout,
    FilePart,
    TensorRange,
    WantedBytes,
    size_of,
)
from ckptio.errors import AlreadyExistsError, StorageError
from ckptio.format.dtypes import ITEM_SIZE
from ckptio.progress import progress
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.read.reader import copy_bytes
from ckptio.store.read.shared_blocks import SharedBlocks, SharingReader
from ckptio.store.read.whole import fill
from ckptio.store.run import Run
from ckptio.threads import ThreadPool, in_parallel, within

if TYPE_CHECKING:
    from ckptio.convert.exports.conversion import TensorConverter

WINDOW = 16 << 20
"""How many bytes of a file are read, and written, at a time."""
_FILES_AT_ONCE = 4


class _ExportStopped(Exception):
    """Another file of the export has failed."""


class _TensorSource:
    """Gives the bytes of exported tensors, to any thread."""

    def __init__(self, checkpoints: Sequence[Checkpoint]) -> None:
        self._checkpoints = checkpoints
        self._reader = SharingReader(checkpoints[0], SharedBlocks())
        self._converter: TensorConverter | None = None

    def prepare(self, layout: ExportLayout) -> None:
        """Only an export that casts or averages needs torch. It is imported here, where no deadline runs."""
        if self._converter is None and any(part.tensor.is_converted for part in layout.tensor_ranges):
            from ckptio.convert.exports import conversion

            self._converter = conversion.TensorConverter(self._checkpoints)

    def fill(self, wanted: Sequence[WantedBytes]) -> None:
        stored = [
            (tensor.sources[0], start, into) for tensor, start, into in wanted if not tensor.is_converted
        ]
        fill(self._reader, stored)
        if self._converter:
            self._converter.fill([each for each in wanted if each.tensor.is_converted])


class ExportWriter:
    """Writes the files of one export. After a failure, none of them stays."""

    def __init__(self, checkpoints: Sequence[Checkpoint], target: Run, shows_progress: bool) -> None:
        self._source = _TensorSource(checkpoints)
        self._target = target
        self._shows_progress = shows_progress
        self._written: list[list[str]] = []
        """For each stage so far, the paths that a failure must delete."""
        self._stopping = Event()
        self._free_buffers: LifoQueue[list[memoryview]] = LifoQueue()
        for _ in range(_FILES_AT_ONCE):
            # They cost nothing until they are touched.
            self._free_buffers.put([aligned(WINDOW), aligned(WINDOW)])

    def try_casts(self, layout: ExportLayout) -> None:
        """Raise if a number is too large for its new dtype. This reads the tensors in question, and writes nothing."""
        self._source.prepare(layout)
        risky = [part for part in layout.tensor_ranges if part.tensor.may_overflow]
        risky.sort(
            key=lambda part: -ITEM_SIZE[part.tensor.dtype]
        )  # So that no window ends within an element.
        with self._progress("Checking", sum(part.size for part in risky)) as advance:
            for window in _fill_windows(self._source, risky, [aligned(WINDOW)] * 2):
                advance(len(window))

    def write(self, layout: ExportLayout) -> None:
        self._source.prepare(layout)
        target = self._target
        what = f"Writing {target.url}"
        sizes = [file.size for file in layout.files]
        threads = min(_FILES_AT_ONCE, target.backend.threads)
        try:
            with self._progress("Exporting", sum(sizes)) as advance:
                for stage in layout.stages:
                    self._written.append([])
                    in_parallel(
                        partial(self._write_file, advance=advance), stage, threads, target.timeout, what
                    )
                    folders = {dirname(file.path) for file in stage if not file.atomic}
                    within(target.timeout, what, partial(target.backend.sync, folders))
        except BaseException:
            self._undo()
            raise

    def _progress(self, what: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
        return progress(what, total) if self._shows_progress else nullcontext(lambda count: None)

    def _undo(self) -> None:
        self._stopping.set()
        with suppress(Empty, StorageError):
            # After Ctrl-C the I/O threads are still at work. Each gives its buffers back once it has tidied up.
            for _ in range(_FILES_AT_ONCE):
                self._free_buffers.get(timeout=10)
            delete(self._target, self._written[::-1])

    def _write_file(self, file: ExportFile, advance: Callable[[int], None]) -> None:
        """Runs on an I/O thread."""
        size = file.size
        buffers = self._free_buffers.get()

        def chunks() -> Iterator[memoryview]:
            windows = _fill_windows(self._source, file.parts, buffers)
            if size > WINDOW:
                windows = _read_ahead(windows)
            for window in windows:
                if self._stopping.is_set():
                    raise _ExportStopped
                yield window
                advance(len(window))

        try:
            if not file.atomic:
                self._written[-1].append(file.path)
                self._target.write(file.path, size, chunks)
            elif self._target.publish(file.path, size, chunks):
                self._written[-1].append(file.path)
            else:
                raise AlreadyExistsError(f"{self._target.where(file.path)} appeared during the export.")
        except _ExportStopped:
            return
        except BaseException:
            self._stopping.set()
            raise
        finally:
            self._free_buffers.put(buffers)


def delete(target: Run, stages: Sequence[Sequence[str]]) -> None:
    """Delete files, each stage for good before the next, and then the folders that they leave empty."""
    backend = target.backend
    what = f"Deleting from {target.url}"
    for paths in filter(None, stages):
        within(target.timeout, what, partial(backend.delete, paths))
        within(target.timeout, what, partial(backend.sync, set(map(dirname, paths))))
    folders = {folder for paths in stages for path in paths for folder in _folders_above(path)}
    deepest_first = sorted(folders, reverse=True)
    in_parallel(backend.delete_folder, deepest_first, threads=1, timeout=target.timeout, what=what)


def _folders_above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _read_ahead(windows: Iterator[memoryview]) -> Iterator[memoryview]:
    """The same windows, each filled on another thread while the caller has the one before."""
    pool = ThreadPool("ckptio-export")

    def fill_next() -> Future[memoryview | None]:
        # In this thread's context, so that a slow read counts as its progress.
        return pool.submit(partial(copy_context().run, lambda: next(windows, None)), log_failure=False)

    try:
        coming = fill_next()
        while (window := coming.result()) is not None:
            coming = fill_next()
            yield window
    finally:
        pool.stop(wait=True)  # The buffers are about to serve a retry, or another file.


class _PartSlice(NamedTuple):
    """As much of one part as lies in one window."""

    part_index: int
    start: int
    """Within the part."""
    into: memoryview


def _fill_windows(
    source: _TensorSource, parts: Sequence[FilePart], buffers: list[memoryview]
) -> Iterator[memoryview]:
    """A file's bytes, a window at a time. Each but the last fills an aligned buffer, as direct I/O needs."""
    crcs = {part.part_index: 0 for part in parts if isinstance(part, Crc32Field)}
    for window, slices in _cut_into_windows(parts, buffers):
        wanted = [
            WantedBytes(part.tensor, part.start + start, into)
            for index, start, into in slices
            if isinstance(part := parts[index], TensorRange)
        ]
        source.fill(wanted)
        for index, start, into in slices:
            part = parts[index]
            if isinstance(part, Crc32Field):
                part = crcs[part.part_index].to_bytes(part.size, "little")
            if isinstance(part, bytes):
                copy_bytes(into, memoryview(part)[start : start + len(into)])
            if index in crcs:
                crcs[index] = crc32.iso_hdlc(into, crcs[index])
        yield window


def _cut_into_windows(
    parts: Sequence[FilePart], buffers: list[memoryview]
) -> Iterator[tuple[memoryview, list[_PartSlice]]]:
    """Give each window of a file, in the two buffers by turns, with the slices of parts that make it up."""
    buffer, other_buffer = buffers
    slices: list[_PartSlice] = []
    used = 0
    for index, part in enumerate(parts):
        size = size_of(part)
        start = 0
        while start < size:
            if used == len(buffer):
                yield buffer, slices
                buffer, other_buffer = other_buffer, buffer
                slices = []
                used = 0
            count = min(size - start, len(buffer) - used)
            slices.append(_PartSlice(index, start, buffer[used : used + count]))
            start += count
            used += count
    yield buffer[:used], slices
