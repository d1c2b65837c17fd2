"""The file that holds one part under `local_dir`.

| Bytes | Content |
|---|---|
| 48 | `ckptpart`, the version, the header's size, and the header's digest |
| | The header: the run, the part's summary, and the record's size |
| | The record, which the summary has the digest of |
| | Zeros, up to a multiple of 64 KiB |
| | The stream, which the record has the checksums of |
"""

import os
import stat
import struct
from contextlib import AbstractContextManager
from pathlib import Path

from msgspec import MsgspecError, Struct, msgpack

from ckptio.backends.contract import Stream
from ckptio.backends.posix import PosixBackend, write_direct
from ckptio.errors import CorruptError
from ckptio.format.records import COMMIT_LIMIT, MAX_RANKS, METADATA_LIMIT, digest
from ckptio.store.read.nearer import LOCAL_DISK
from ckptio.threads import in_parallel, within
from ckptio.tiers.parts import PartCopy, PartSummary

_MAGIC = b"ckptpart"
_VERSION = 1
"""Raise it when this layout, `PartSummary` or `PartRecord` changes its meaning."""
_PREFIX = struct.Struct("<8sII32s")
_ALIGNMENT = 64 << 10
"""The largest page of any machine, so that no page holds both direct and cached writes."""
_REQUEST_SIZE = 16 << 20
_REQUESTS_IN_FLIGHT = 4


class _PartHeader(Struct):
    run: bytes
    """The run's URL, as bytes since a path need not be Unicode."""
    summary: PartSummary
    record_size: int


def encode_head(url: str, summary: PartSummary, record: bytes) -> bytes:
    """All that comes before the stream."""
    header = msgpack.encode(_PartHeader(os.fsencode(url), summary, len(record)))
    head = _PREFIX.pack(_MAGIC, _VERSION, len(header), digest(header).encode()) + header + record
    return head.ljust(_aligned(len(head)), b"\0")


def fill(path: Path, head: bytes, stream: memoryview, timeout: float) -> None:
    """Write a part over a file that already has its size, and sync it. Raises `OSError` or `StorageError`."""

    def write_request(start: int) -> None:
        # A descriptor for each request: this thread may outlast the deadline, and with it the caller's.
        with open(path, "r+b", buffering=0) as file:
            file.seek(len(head) + start)
            write_direct(file.fileno(), stream[start : start + _REQUEST_SIZE])

    # Opened first, since fsync reports only what has failed since the descriptor was opened.
    with open(path, "r+b") as file:
        starts = range(0, len(stream), _REQUEST_SIZE)
        in_parallel(write_request, starts, _REQUESTS_IN_FLIGHT, timeout, f"Writing {path}")
        file.write(head)
        file.flush()
        os.fsync(file.fileno())


class DiskCopy(PartCopy):
    """A part in a file of this node. Making one reads only the header.

    Raises:
        CorruptError: The file is not a whole part of the run at `url`. The text is a phrase that follows its path.
        OSError: It cannot be read.
    """

    tier = LOCAL_DISK

    def __init__(self, path: Path, url: str, timeout: float) -> None:
        encoded, file_size = _read_header(path)
        header = _decode_header(encoded)
        if header.run != os.fsencode(url):
            raise CorruptError("belongs to another run")
        super().__init__(header.summary)
        self.path = path
        self._backend = PosixBackend(str(path.parent), {}, timeout)
        self._timeout = timeout
        self._record_start = _PREFIX.size + len(encoded)
        self._record_size = header.record_size
        self._stream_start = _aligned(self._record_start + header.record_size)
        written = self._stream_start + self.summary.size
        if file_size != written:
            raise CorruptError(f"has {file_size} bytes, but {written} were written")

    def encoded_record(self) -> bytes:
        def read() -> bytes:
            stop = self._record_start + self._record_size
            with self._backend.open(self.path.name, self._record_start, stop) as stream:
                return bytes(stream.take(self._record_size))

        return within(self._timeout, f"Reading {self.path}", read)

    def open(self, start: int, stop: int) -> AbstractContextManager[Stream]:
        return self._backend.open(self.path.name, self._stream_start + start, self._stream_start + stop)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _read_header(path: Path) -> tuple[bytes, int]:
    """A file's header, checked against its digest, and the file's size."""
    with open(path, "rb", opener=_open_without_following) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid():
            raise CorruptError("is not a regular file of this user")
        prefix = file.read(_PREFIX.size)
        if len(prefix) < _PREFIX.size or not prefix.startswith(_MAGIC):
            raise CorruptError("does not begin as a part does")
        _, version, header_size, header_digest = _PREFIX.unpack(prefix)
        if version != _VERSION:
            raise CorruptError(f"is of version {version}, and this ckptio reads version {_VERSION}")
        header = file.read(min(header_size, COMMIT_LIMIT))
    if len(header) != header_size or digest(header).encode() != header_digest:
        raise CorruptError("has a damaged header")
    return header, status.st_size


def _open_without_following(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)  # A named pipe would block.


def _decode_header(encoded: bytes) -> _PartHeader:
    try:
        header = msgpack.decode(encoded, type=_PartHeader)
    except (MsgspecError, ValueError, RecursionError) as error:
        raise CorruptError(f"has a malformed header ({error})") from None
    summary = header.summary
    has_rank = 0 <= summary.rank < summary.world_size <= MAX_RANKS
    if not has_rank or summary.size < 0 or not 0 <= header.record_size <= METADATA_LIMIT:
        raise CorruptError("has a header with an impossible rank or size")
    return header
