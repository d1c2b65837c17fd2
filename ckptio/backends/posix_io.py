"""Move the bytes of an open file: around the page cache where that is quicker, and in steps that show progress."""

import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterable

from ckptio.backends.buffers import aligned
from ckptio.backends.contract import Stream
from ckptio.backends.pace import Pace

SMALLEST_DIRECT = 1 << 20
_DIRECT = getattr(os, "O_DIRECT", 0)
_PAGE = 4096
_READ_AHEAD = 4 << 20
_LONGEST_UNFLUSHED = 1.0
"""Seconds, for chunks that come slowly."""
_per_thread = threading.local()


def write_chunks(fd: int, chunks: Iterable[memoryview], pace: Pace, *, direct: bool) -> None:
    """Write all the chunks, with direct I/O if that is asked for and possible. The caller syncs the file."""
    direct = direct and _set_direct(fd, on=True)
    cached = _CachedWriter(fd, pace)
    for chunk in chunks:
        if direct:
            chunk = _write_directly(fd, chunk, pace)
            if (
                chunk
            ):  # The file's tail, or memory that is not aligned: the page cache takes all that follows.
                _set_direct(fd, on=False)
                direct = False
        cached.write(chunk)


def _write_directly(fd: int, chunk: memoryview, pace: Pace) -> memoryview:
    """Write the whole pages that direct I/O takes, and return the rest."""
    while count := min(len(chunk) - len(chunk) % _PAGE, pace.step()):
        started = time.monotonic()
        try:
            count = os.write(fd, chunk[:count])
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            break
        pace.note_step(count, time.monotonic() - started)
        chunk = chunk[count:]
    return chunk


class _CachedWriter:
    """Writes through the page cache, and syncs after each step.

    Bytes in the cache are no progress, and one `fsync` of a large file could take minutes with none to show.
    """

    def __init__(self, fd: int, pace: Pace) -> None:
        self._fd = fd
        self._pace = pace
        self._begin_step()

    def _begin_step(self) -> None:
        self._size = self._pace.step()
        self._written = 0
        self._seconds = 0.0
        """The time spent in the storage, without that of waiting for chunks."""
        self._ends_by = time.monotonic() + _LONGEST_UNFLUSHED

    def write(self, chunk: memoryview) -> None:
        while chunk:
            started = time.monotonic()
            if self._written == self._size or (self._written and started > self._ends_by):
                os.fsync(self._fd)
                self._pace.note_step(self._written, self._seconds + time.monotonic() - started)
                self._begin_step()
                continue
            count = os.write(self._fd, chunk[: self._size - self._written])
            self._written += count
            self._seconds += time.monotonic() - started
            chunk = chunk[count:]


def open_stream(fd: int, start: int, stop: int, pace: Pace) -> Stream:
    """A `Stream` over a range of the file."""
    is_cold = stop - start >= SMALLEST_DIRECT and start % _PAGE == 0 and _is_cold(fd, start, stop)
    if is_cold and _set_direct(fd, on=True):
        return _DirectStream(fd, start, stop, pace)
    return _CachedStream(fd, start, stop, pace)


def read_into(fd: int, room: memoryview, position: int, pace: Pace) -> int:
    """Fill `room` from a position in the file. Returns how many bytes came: fewer only at the file's end."""
    done = 0
    while done < len(room):
        started = time.monotonic()
        try:
            count = os.preadv(fd, [room[done : done + pace.step()]], position + done)
        except OSError as error:
            if not done or error.errno != errno.EINVAL:
                raise
            break  # Direct I/O may refuse to go on from the file's end, which is not aligned.
        if not count:
            break
        pace.note_step(count, time.monotonic() - started)
        done += count
    return done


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


class _CachedStream:
    """Reads through the page cache, straight into the caller's memory."""

    def __init__(self, fd: int, start: int, stop: int, pace: Pace) -> None:
        self._fd = fd
        self._pace = pace
        self._position = start
        self._stop = stop

    def take(self, count: int, into: memoryview | None = None) -> memoryview:
        room = _room(count)[:count] if into is None else into
        wanted = min(count, self._stop - self._position)
        done = read_into(self._fd, room[:wanted], self._position, self._pace)
        self._position += done
        return room if done == count else room[:done]


class _DirectStream:
    """Reads around the page cache, which is several times cheaper for data that is read once."""

    def __init__(self, fd: int, start: int, stop: int, pace: Pace) -> None:
        self._fd = fd
        self._pace = pace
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
                self._ahead = room[skip : read_into(self._fd, room, self._position - skip, self._pace)]
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
            if len(self._ahead) < count:  # The end of the file, a short read, or a stricter alignment.
                _set_direct(self._fd, on=False)
                self._ahead = _CachedStream(self._fd, self._position, self._stop, self._pace).take(count)
        taken, self._ahead = self._ahead[:count], self._ahead[count:]
        self._position += len(taken)
        return taken
