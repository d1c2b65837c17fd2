"""Local disks and NFS.

This goes to the system calls, not through fsspec's local file system, which never calls fsync, has no
atomic create, and reports an unreadable folder as empty.
"""

import errno
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import PurePath
from typing import Any, TypeVar

from ckptio.backends import mounts, nfs
from ckptio.backends.contract import Backend, Chunks, Item, Stream, storage_error_class
from ckptio.backends.pace import Pace
from ckptio.backends.posix_io import SMALLEST_DIRECT, open_stream, read_into, write_chunks
from ckptio.errors import ConfigError, NotFoundError, StorageError
from ckptio.threads import note_progress

T = TypeVar("T")

_LARGEST_STEP = 64 << 20
_DIRECT_WRITES = Pace(_LARGEST_STEP)
# What a network or FUSE mount says while its server restarts. A new handle may work.
_TRANSIENT = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN)
_PAUSES = (0, 0.05, 0.25, 1)
"""Seconds before each further try of a read."""


class PosixBackend(Backend):
    """A folder on a local disk or a network mount. It takes no options."""

    notes_progress = True

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        if "\0" in url:
            raise ConfigError(f"The path {url!r} contains a NUL character.")
        try:
            os.fsencode(url)
        except UnicodeEncodeError as error:
            raise ConfigError(
                f"The path {url!a} cannot be written in this locale's {error.encoding}. Set PYTHONUTF8=1."
            ) from None
        self._as_given = os.path.expanduser(url)
        if not os.path.isabs(self._as_given):
            self._as_given = os.path.join(os.getcwd(), self._as_given)
        self.url = os.path.realpath(self._as_given)
        self._reading = Pace(_LARGEST_STEP)
        self._writing = Pace(_LARGEST_STEP)

    def list(self, folder: str = "") -> Sequence[Item]:
        with self._errors("list", folder):
            try:
                return _retrying(lambda: nfs.insisting(nfs.fresh_listing, self._path(folder)))
            except FileNotFoundError:
                self._refuse_broken_links(folder)
                return []

    def get(self, path: str, limit: int) -> bytes:
        def read() -> bytes:
            with open(_open(self._path(path)), "rb") as file:
                room = memoryview(bytearray(min(limit, os.fstat(file.fileno()).st_size)))
                return bytes(room[: read_into(file.fileno(), room, 0, self._reading)])

        with self._errors("read", path, reading=True):
            return _retrying(read)

    @contextmanager
    def open(self, path: str, start: int, stop: int) -> Iterator[Stream]:
        with (
            self._errors("read", path, reading=True),
            closing(_ReopeningStream(self._path(path), start, stop, self._reading)) as stream,
        ):
            _retrying(stream.opened)
            yield stream

    def write(self, path: str, size: int, chunks: Chunks) -> None:
        with self._errors("write", path):
            # Not O_TRUNC: of two `ckptio cp` at once, the slower would empty a file that the other has committed.
            self._write(path, size, chunks(), flags=0)

    def _write(self, path: str, size: int, chunks: Iterable[memoryview], flags: int) -> None:
        """Write a file and sync it. A large one goes around the page cache."""
        flags |= os.O_WRONLY | os.O_CREAT
        try:
            fd = os.open(self._path(path), flags, 0o666)
        except FileNotFoundError:
            self._refuse_broken_links(path)
            os.makedirs(os.path.dirname(self._path(path)), exist_ok=True)
            fd = os.open(self._path(path), flags, 0o666)
        try:
            write_chunks(fd, chunks, self._writing, direct=size >= SMALLEST_DIRECT)
            end = os.lseek(fd, 0, os.SEEK_CUR)
            if os.fstat(fd).st_size > end:
                os.ftruncate(fd, end)
            os.fsync(fd)
        finally:
            os.close(fd)
        note_progress()

    def size(self, path: str) -> int:
        def measure() -> int:
            with open(_open(self._path(path)), "rb") as file:
                return os.fstat(file.fileno()).st_size

        with self._errors("read", path, reading=True):
            return _retrying(measure)

    def create(self, path: str, data: bytes) -> bool:
        return self._link(
            path, size=0, chunks=[memoryview(data)], is_ours=lambda _: self.get(path, len(data) + 1) == data
        )

    def publish(self, path: str, size: int, chunks: Chunks) -> bool:
        return self._link(
            path, size, chunks(), is_ours=lambda temporary: os.path.samefile(temporary, self._path(path))
        )

    def _link(
        self, path: str, size: int, chunks: Iterable[memoryview], is_ours: Callable[[str], bool]
    ) -> bool:
        """Write a temporary file and link it to `path`, which fails if that is taken. Returns whether it is ours.

        `size` only decides on direct I/O. `is_ours` is given the temporary file's path if the link is refused.
        """
        folder, name = os.path.split(path)
        staged = os.path.join(folder, f".{name}.{os.urandom(6).hex()}.tmp")
        temporary = self._path(staged)
        with self._errors("write", path):
            try:
                self._write(staged, size, chunks, os.O_EXCL)
                os.link(temporary, self._path(path))
            except FileExistsError:
                # NFS can report this for our own link, when it had to send the request twice.
                if not is_ours(temporary):
                    return False
            finally:
                with suppress(OSError):
                    os.unlink(temporary)
        self.sync([folder])
        return True

    def sync(self, folders: Iterable[str]) -> None:
        # A folder's own name is an entry of its parent, and any of the parents may be new.
        paths: set[str] = set()
        for path in map(self._path, folders):
            while path not in paths:
                paths.add(path)
                # Asking for a mount point is slow, and there is none to stop at inside the run.
                if len(path) > len(self.url) or not os.path.ismount(path):
                    path = os.path.dirname(path)
        for path in sorted(paths, key=len, reverse=True):
            with self._errors("sync", path):
                try:
                    fd = os.open(path, os.O_RDONLY)
                    try:
                        os.fsync(fd)
                    finally:
                        os.close(fd)
                except OSError as error:
                    # A folder above the run may not be ours, and some file systems cannot sync a folder.
                    foreign = len(path) < len(self.url) and error.errno in (errno.EACCES, errno.EROFS)
                    if not foreign and error.errno not in (errno.EINVAL, errno.ENOTSUP):
                        raise
            note_progress()

    def delete(self, paths: Sequence[str]) -> None:
        # Insisting costs a listing, so a folder whose files are all gone pays it once.
        refreshed: set[str] = set()
        for path in paths:
            with self._errors("delete", path):
                try:
                    if os.path.dirname(path) in refreshed:
                        os.unlink(self._path(path))
                    else:
                        nfs.insisting(os.unlink, self._path(path))
                except FileNotFoundError:
                    refreshed.add(os.path.dirname(path))
            note_progress()

    def delete_folder(self, folder: str) -> None:
        with self._errors("delete", folder):
            try:
                nfs.insisting(os.rmdir, self._path(folder))
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
                    raise

    def is_remote(self) -> bool:
        return mounts.is_on_network(self.url)

    def _path(self, path: str) -> str:
        return os.path.join(self.url, path) if path else self.url

    def _refuse_broken_links(self, path: str) -> None:
        """Raise if a missing path lies behind a link with no target. It may be there, once a disk is mounted."""
        given = PurePath(self._as_given, path)
        for link in (*reversed(given.parents), given):
            if os.path.islink(link) and not os.path.exists(link):
                raise StorageError(
                    f"{link} is a link to {os.path.realpath(link)}, which does not exist. Mount that storage, "
                    "or create the folder if it is meant to be new."
                )

    @contextmanager
    def _errors(self, verb: str, path: str, reading: bool = False) -> Iterator[None]:
        """Turn an `OSError` into a `StorageError`, or when `reading` a missing file, into a `NotFoundError`."""
        try:
            yield
        except OSError as error:
            if reading and error.errno == errno.ENOENT:
                self._refuse_broken_links(path)
                raise NotFoundError(f"{self._path(path)} does not exist.") from error
            message = f"Cannot {verb} {self._path(path)}: {error.strerror or error}."
            raise storage_error_class(error)(message) from error


def write_direct(fd: int, data: memoryview) -> None:
    """Write at a file's position, around the page cache as far as the memory and the file system allow."""
    write_chunks(fd, [data], _DIRECT_WRITES, direct=True)


def _open(path: str) -> int:
    return nfs.insisting(_open_unless_stale, path)


def _open_unless_stale(path: str) -> int:
    # A regular file ignores O_NONBLOCK. A named pipe in its place would block until the deadline.
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        os.fstat(fd)  # An NFS 4 client may open a deleted file from its cache, and fail only here.
    except OSError:
        os.close(fd)
        raise
    return fd


def _retrying(read: Callable[[], T]) -> T:
    """Repeat a read that opens its file anew. Only that tells a deleted file from a handle gone stale."""
    for pause in _PAUSES:
        try:
            return read()
        except OSError as error:
            if error.errno not in _TRANSIENT:
                raise
        time.sleep(pause)
    return read()


class _ReopeningStream:
    """A `Stream` over a file. After a transient error it opens the file again, and goes on where it was."""

    def __init__(self, path: str, start: int, stop: int, pace: Pace) -> None:
        self._path = path
        self._pace = pace
        self._position = start
        self._stop = stop
        self._fd: int | None = None
        self._stream: Stream | None = None
        self._version: tuple[int, int] | None = None
        """The file's size and time when it was first opened."""

    def take(self, count: int, into: memoryview | None = None) -> memoryview:
        def read() -> memoryview:
            stream = self.opened()
            self._stream = None  # A stream that has failed is not used again.
            taken = stream.take(count, into)
            self._stream = stream
            return taken

        taken = _retrying(read)
        self._position += len(taken)
        return taken

    def opened(self) -> Stream:
        """The stream to read from, opened at the current position if need be."""
        if self._stream is None:
            self.close()
            fd = self._fd = _open(self._path)
            status = os.fstat(fd)
            version = (status.st_size, status.st_mtime_ns)
            if self._version not in (None, version):
                raise StorageError(f"{self._path} was replaced while it was being read.")
            self._version = version
            self._stream = open_stream(fd, self._position, self._stop, self._pace)
        return self._stream

    def close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            with suppress(OSError):  # Nothing was written, and a stale handle may fail here too.
                os.close(fd)
