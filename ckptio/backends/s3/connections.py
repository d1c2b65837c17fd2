"""botocore's connection pool, with sockets whose timeout goes by the bytes that move.

A plain socket's timeout covers a whole send, and the wait for a reply starts while the kernel may still hold megabytes
of the request. On a slow link both would expire in the middle of a healthy transfer.
"""

import fcntl
import io
import socket
import sys
import termios
import time
from collections.abc import Callable
from typing import Any

from botocore import awsrequest
from botocore.httpsession import URLLib3Session

from ckptio.backends.s3.flow import LOOK_EVERY, Flow


def new_session(**settings: Any) -> Any:
    """A `URLLib3Session`, whose requests must be sent and read inside a `Flow`."""
    session = URLLib3Session(**settings)
    session._pool_classes_by_scheme.update(http=_HttpPool, https=_HttpsPool)
    return session


class _WatchedSocket:
    """A connected socket that reports to the calling thread's `Flow`, and waits for as long as that allows."""

    def __init__(self, plain: Any) -> None:
        self._plain = plain
        self._can_resume = isinstance(plain, socket.socket)
        """Whether a call that has timed out can be made again. It cannot with TLS inside a proxy's TLS."""
        plain.settimeout(LOOK_EVERY)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def settimeout(self, seconds: float | None) -> None:
        """Ignore urllib3's timeout."""

    def sendall(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._move(self._plain.send, rest) :]

    def recv_into(self, room: memoryview) -> int:
        return self._move(self._plain.recv_into, room)

    def makefile(self, mode: str, buffering: int = -1) -> io.IOBase:
        reader = _SocketReader(self, self._plain.makefile(mode, buffering=0))
        return io.BufferedReader(reader) if buffering else reader

    def _move(self, call: Callable[[memoryview], int], memory: memoryview) -> int:
        """Send or receive some bytes, and return how many."""
        flow = Flow.current()
        if self._can_resume:
            count = self._until_done(flow, call, memory)
        else:
            self._plain.settimeout(flow.silence())
            count = call(memory)
        flow.moved += count
        if time.monotonic() >= flow.next_look:
            flow.look(self._unacknowledged())
        return count

    def _until_done(self, flow: Flow, call: Callable[[memoryview], int], memory: memoryview) -> int:
        silent_since = time.monotonic()
        before = 0
        while True:
            try:
                return call(memory)
            except TimeoutError as error:
                if error.errno:  # The kernel has given the connection up.
                    raise
            unacknowledged = self._unacknowledged()
            if unacknowledged != before:
                silent_since = time.monotonic()
                before = unacknowledged
            flow.look(unacknowledged)
            flow.check_silence(silent_since)

    def _unacknowledged(self) -> int:
        """How many of the bytes that were sent the peer has not confirmed yet, or 0 if the system does not say."""
        try:
            count = fcntl.ioctl(self._plain.fileno(), termios.TIOCOUTQ, bytes(4))  # For a socket, SIOCOUTQ.
        except OSError:
            return 0
        return int.from_bytes(count, sys.byteorder)


class _SocketReader(io.RawIOBase):
    """What a response is read from. `keeper` is the socket's own file, which keeps it open for as long."""

    def __init__(self, watched: _WatchedSocket, keeper: io.IOBase) -> None:
        self._watched = watched
        self._keeper = keeper

    def readable(self) -> bool:
        return True

    def readinto(self, room: Any) -> int:
        return self._watched.recv_into(room)

    def fileno(self) -> int:
        return self._keeper.fileno()

    def close(self) -> None:
        self._keeper.close()
        super().close()


class _WatchedConnection:
    """A mixin for a connection, which takes over its socket once that is connected."""

    sock: Any

    def connect(self) -> None:
        super().connect()  # type: ignore[misc]
        self.sock = _WatchedSocket(self.sock)


class _HttpConnection(_WatchedConnection, awsrequest.AWSHTTPConnection):  # type: ignore[misc]
    pass


class _HttpsConnection(_WatchedConnection, awsrequest.AWSHTTPSConnection):  # type: ignore[misc]
    pass


class _HttpPool(awsrequest.AWSHTTPConnectionPool):  # type: ignore[misc]
    ConnectionCls = _HttpConnection


class _HttpsPool(awsrequest.AWSHTTPSConnectionPool):  # type: ignore[misc]
    ConnectionCls = _HttpsConnection
