"""Local disks and NFS.

This goes to the system calls, not through fsspec's local file system, which never calls fsync, has no
atomic create, and reports an unreadable folder as empty.
"""

import errno
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import PurePath
from typing import Any, TypeVar

from ckptio.backends import mounts, nfs
from ckptio.backends.buffers import aligned
from ckptio.backends.contract import Backend, Chunks, Item, Stream
from ckptio.errors import ConfigError, NotFoundError, StorageError

T = TypeVar("T")

_DIRECT = getattr(os, "O_DIRECT", 0)
_PAGE = 4096
_SMALLEST_DIRECT = 1 << 20
_READ_AHEAD = 4 << 20
# What a network or FUSE mount says while its server restarts. A new handle may work.
_TRANSIENT = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN)
_PAUSES = (0, 0.05, 0.25, 1)
"""Seconds before each further try of a read."""
_per_thread = threading.local()


class PosixBackend(Backend):
    """A folder on a local disk or a network mount. It takes no options."""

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
                return file.read(min(limit, os.fstat(file.fileno()).st_size))

        with self._errors("read", path, reading=True):
            return _retrying(read)

    @contextmanager
    def open(self, path: str, start: int, stop: int) -> Iterator[Stream]:
        with (
            self._errors("read", path, reading=True),
            closing(_ReopeningStream(self._path(path), start, stop)) as stream,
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
            _write_chunks(fd, chunks, direct=size >= _SMALLEST_DIRECT and _set_direct(fd, on=True))
            end = os.lseek(fd, 0, os.SEEK_CUR)
            if os.fstat(fd).st_size > end:
                os.ftruncate(fd, end)
            os.fsync(fd)
        finally:
            os.close(fd)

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
            raise StorageError(f"Cannot {verb} {self._path(path)}: {error.strerror or error}.") from error


def write_direct(fd: int, data: memoryview) -> None:
    """Write at a file's position, around the page cache as far as the memory and the file system allow."""
    _write_chunks(fd, [data], direct=_set_direct(fd, on=True))


def _write_chunks(fd: int, chunks: Iterable[memoryview], direct: bool) -> None:
    """Write all the chunks. Direct I/O takes only whole pages, and is turned off at the first that it cannot."""
    for chunk in chunks:
        while chunk:
            count = len(chunk) - len(chunk) % _PAGE if direct else len(chunk)
            try:
                if count:
                    chunk = chunk[os.write(fd, chunk[:count]) :]
                    continue
            except OSError as error:
                if not direct or error.errno != errno.EINVAL:
                    raise
            # The file's tail, or memory that is not aligned: the page cache takes the rest.
            _set_direct(fd, on=False)
            direct = False


def _open(path: str) -> int:
    # A regular file ignores O_NONBLOCK. A named pipe in its place would block until the deadline.
    return nfs.insisting(lambda name: os.open(name, os.O_RDONLY | os.O_NONBLOCK), path)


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


def _set_direct(fd: int, on: bool) -> bool:
    """Turn direct I/O on or off, and say whether the file system went along."""
    try:
        flags = fcntl.fcntl(fd, fcntl.F_GETFL)
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | _DIRECT if on else flags & ~_DIRECT)
    except OSError:
        return False
    return bool(_DIRECT)


def _is_cold(fd: int, start: int, stop: int) -> bool:
    """Whether a range is known to be outside the page cache, judged by one page.

    The look brings that page in, so each look takes another one.
    """
    if not hasattr(os, "RWF_NOWAIT"):
        return False
    try:
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        os.preadv(fd, [bytearray(1)], start + int.from_bytes(os.urandom(4)) % (stop - start), os.RWF_NOWAIT)
    except BlockingIOError:
        return True
    except OSError:
        pass
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_SEQUENTIAL)
    return False


def _room(size: int) -> memoryview:
    """The calling thread's aligned memory for reads, of at least this size."""
    room: memoryview | None = getattr(_per_thread, "room", None)
    if room is None or len(room) < size:
        room = _per_thread.room = aligned(max(size, _READ_AHEAD))
    return room


class _ReopeningStream:
    """A `Stream` over a file. After a transient error it opens the file again, and goes on where it was."""

    def __init__(self, path: str, start: int, stop: int) -> None:
        self._path = path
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
            start, stop = self._position, self._stop
            cold = stop - start >= _SMALLEST_DIRECT and start % _PAGE == 0 and _is_cold(fd, start, stop)
            direct = cold and _set_direct(fd, on=True)
            self._stream = _DirectStream(fd, start, stop) if direct else _CachedStream(fd, start, stop)
        return self._stream

    def close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            with suppress(OSError):  # Nothing was written, and a stale handle may fail here too.
                os.close(fd)


class _CachedStream:
    """Reads through the page cache, straight into the caller's memory."""

    def __init__(self, fd: int, start: int, stop: int) -> None:
        self._fd = fd
        self._position = start
        self._stop = stop

    def take(self, count: int, into: memoryview | None = None) -> memoryview:
        room = _room(count)[:count] if into is None else into
        wanted = min(count, self._stop - self._position)
        done = 0
        while done < wanted and (got := os.preadv(self._fd, [room[done:wanted]], self._position)):
            done += got
            self._position += got
        return room if done == count else room[:done]


class _DirectStream:
    """Reads around the page cache, which is several times cheaper for data that is read once."""

    def __init__(self, fd: int, start: int, stop: int) -> None:
        self._fd = fd
        self._position = start
        self._stop = stop
        self._ahead = memoryview(b"")

    def take(self, count: int, into: memoryview | None = None) -> memoryview:
        count = min(count, self._stop - self._position)
        if len(self._ahead) < count:
            skip = self._position % _PAGE
            size = skip + max(count, min(_READ_AHEAD - skip, self._stop - self._position))
            size += -size % _PAGE
            room = _room(size)[:size]
            try:
                self._ahead = room[skip : os.preadv(self._fd, [room], self._position - skip)]
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
            if len(self._ahead) < count:  # The end of the file, a short read, or a stricter alignment.
                _set_direct(self._fd, on=False)
                self._ahead = _CachedStream(self._fd, self._position, self._stop).take(count)
        taken, self._ahead = self._ahead[:count], self._ahead[count:]
        self._position += len(taken)
        return taken
