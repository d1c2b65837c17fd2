"""Read ranges of a foreign source's pieces into given memory."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from math import prod
from operator import attrgetter, call
from typing import NamedTuple

import torch
from fastcrc import crc32
from torch import Tensor

from ckptio.backends.buffers import aligned
from ckptio.backends.contract import Stream
from ckptio.convert.foreign.running_crc import RunningCrc
from ckptio.convert.foreign.source import Extent, SourceFolder
from ckptio.errors import CorruptError
from ckptio.format.dtypes import ITEM_SIZE
from ckptio.format.records import BLOCK
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.read.reader import CheckpointReader, Range, ReadRequest, copy_bytes
from ckptio.tensors.flatten import DTYPES
from ckptio.tensors.stream import TensorStream, as_tensor
from ckptio.threads import in_parallel, note_progress

_GAP = 64 << 10
"""Reading through this many unwanted bytes is cheaper than another request."""
_PAGE = 4096


class _FileRead(NamedTuple):
    """A range of a file, within one piece, and the memory that it goes to."""

    path: str
    start: int
    piece: int
    into: memoryview

    @property
    def stop(self) -> int:
        return self.start + len(self.into)


class PieceReader(CheckpointReader):
    """The reader of a foreign source. In its ranges, the "rank" is the number of a piece.

    Where the format has a checksum for a piece, it is checked once all of that piece has been read.
    """

    def __init__(
        self, checkpoint: Checkpoint, source: SourceFolder, progress: Callable[[int], None] | None
    ) -> None:
        super().__init__(checkpoint)
        self.sources.add("storage")
        self._source = source
        self._advance = progress or _ignore_progress
        self._places: dict[int, Extent | Tensor] = {}
        """Where each piece lies, or the piece itself if only torch could read it."""
        self._crcs: dict[int, RunningCrc] = {}
        self._strided_lock = threading.Lock()
        """Keeps threads that want the same strided piece from each reading it whole."""
        self._last_strided = lru_cache(1)(self._read_strided)

    def prefetch(self, ranks: Iterable[int]) -> None:
        self._in_parallel(self._find, sorted({piece for piece in ranks if piece not in self._places}))

    def borders(self, rank: int, most: int) -> Sequence[int]:
        dtype, shape, _ = self._source.pieces[rank]
        return range(0, prod(shape) * ITEM_SIZE[dtype], most)

    def requests(self, ranges: Sequence[Range]) -> list[ReadRequest]:
        """Ranges of pieces that are not stored row by row are filled at once, and in order, so each is read once."""
        self.prefetch(piece for piece, _, _ in ranges)
        row_major = []
        for piece, offset, into in ranges:
            place = self._places[piece]
            if isinstance(place, Extent) and place.strides is None:
                row_major.append((piece, offset, into))
                continue
            with self._strided_lock:
                tensor = place if isinstance(place, Tensor) else self._last_strided(piece)
            TensorStream([tensor]).view(offset, offset + len(into), into)
            self._advance(len(into))
        return self._byte_requests(row_major, self._advance)

    def _find(self, piece: int) -> None:
        place = self._source.pieces[piece].find()
        if isinstance(place, Extent) and place.crc is not None:
            self._crcs.setdefault(piece, RunningCrc(place.size))
        self._places[piece] = place  # Last, so that another thread that sees it also sums what it reads.

    def _extent(self, piece: int) -> Extent:
        place = self._places[piece]
        assert isinstance(place, Extent)
        return place

    def _read_strided(self, piece: int) -> Tensor:
        """Read a piece whole, since any row of a transposed tensor is spread over all its bytes."""
        extent = self._extent(piece)
        dtype, shape, _ = self._source.pieces[piece]
        buffer = aligned(extent.size)
        self._in_parallel(call, self._byte_requests([(piece, 0, buffer)], _ignore_progress))
        return torch.as_strided(as_tensor(buffer, DTYPES[dtype]), shape, extent.strides or ())

    def _byte_requests(self, ranges: Sequence[Range], advance: Callable[[int], None]) -> list[ReadRequest]:
        """Requests that fill ranges of pieces with their bytes as they are stored."""
        step = self._source.run.backend.read_size
        reads = []
        for piece, offset, into in ranges:
            extent = self._extent(piece)
            for done in range(0, len(into), step):
                reads.append(
                    _FileRead(extent.path, extent.offset + offset + done, piece, into[done : done + step])
                )
        reads.sort(key=attrgetter("path", "start"))
        return [partial(self._send, request, advance) for request in _group_into_requests(reads, step)]

    def _send(self, request: list[_FileRead], advance: Callable[[int], None]) -> None:
        """Make neighbouring reads with one request. Runs on an I/O thread."""
        first = request[0]
        position = first.start - first.start % _PAGE  # Only then can a local file be read around the cache.
        with self._source.run.backend.open(first.path, position, request[-1].stop) as stream:
            for read in request:
                if read.start > position:
                    stream.take(read.start - position)
                self._take(stream, read)
                position = read.stop
        advance(sum(len(read.into) for read in request))

    def _take(self, stream: Stream, read: _FileRead) -> None:
        """Fill one read, and check its piece if that completes it."""
        running_crc = self._crcs.get(read.piece)
        crc = 0
        for done in range(0, len(read.into), BLOCK):  # A block is still in the CPU's cache when it is summed.
            block = read.into[done : done + BLOCK]
            data = stream.take(len(block), block)
            if len(data) != len(block):
                raise self._source.cut_short(read.path)
            note_progress()
            if data is not block:
                copy_bytes(block, data)
            if running_crc:
                crc = crc32.iso_hdlc(block, crc)
        if running_crc:
            extent = self._extent(read.piece)
            whole_crc = running_crc.add(read.start - extent.offset, len(read.into), crc)
            if whole_crc is not None and whole_crc != extent.crc:
                raise CorruptError(
                    f"{self._source.run.where(read.path)} fails its checksum in the tensor at byte {extent.offset}."
                )

    def _in_parallel(self, work: Callable[..., object], tasks: Sequence[object]) -> None:
        run = self._source.run
        in_parallel(work, tasks, run.backend.threads, run.timeout, f"Reading {self._source.url}")


def _group_into_requests(reads: list[_FileRead], most: int) -> Iterator[list[_FileRead]]:
    """Group sorted reads that lie close together in one file, up to a span of `most` bytes."""
    request: list[_FileRead] = []
    for read in reads:
        if request:
            is_near = read.path == request[0].path and 0 <= read.start - request[-1].stop <= _GAP
            if not is_near or read.stop - request[0].start > most:
                yield request
                request = []
        request.append(read)
    if request:
        yield request


def _ignore_progress(count: int) -> None:
    pass
