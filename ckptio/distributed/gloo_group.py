"""Private gloo groups: how their members meet, and what a forked child does with their sockets."""

import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any
from weakref import WeakSet

import torch.distributed as dist

from ckptio._compat.gloo import new_gloo_backend
from ckptio.distributed.exit_guard import guarded_from_exit, raise_if_exiting
from ckptio.threads import start_thread

_FINISHED_KEY = "finished"
_ABSENT = b"absent"
_LONGEST_NAP = 0.05
_Store: Any = getattr(dist, "Store", object)  # A torch that was built without torch.distributed has none.


class GlooGroup:
    """A connected process group that training knows nothing of. Failures are RuntimeErrors, as in torch."""

    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        *,
        timeout: timedelta,
        address: str | None,
        cancel: threading.Event | None,
    ) -> None:
        """Meet the other members under keys of `store`, which are deleted afterwards.

        That runs on another thread, which this one can give up on: gloo tries an unreachable member for five times
        the timeout, and a call to a store whose host has vanished blocks for minutes.
        """
        connected: Future[Any] = Future()
        self._meeting = _MeetingStore(store, size)
        _groups.add(self)
        connect = partial(new_gloo_backend, self._meeting, rank, size, timeout, address)
        start_thread("ckptio-connect", partial(_connect, connect, self._meeting, connected))
        try:
            self._wait_for(connected, timeout.total_seconds(), cancel)
        finally:
            self._meeting.is_abandoned = connected.cancel()  # False if it is done.
        self.backend = connected.result()
        """torch's `ProcessGroupGloo`. Its threads and sockets go with the last reference to it."""

    def _wait_for(self, connected: Future[Any], seconds: float, cancel: threading.Event | None) -> None:
        deadline = time.monotonic() + seconds
        while not futures.wait([connected], _LONGEST_NAP).done:
            raise_if_exiting()
            if cancel is not None and cancel.is_set():
                raise RuntimeError("the attempt was cancelled")
            if time.monotonic() < deadline:
                continue
            if self._meeting.awaits_a_member:
                raise RuntimeError(f"the other side did not come within {seconds:g} s")
            raise RuntimeError(f"no connection came about within {seconds:g} s")

    def listens_on(self, address: bytes) -> bool:
        """Whether some member listens on this address, given as the port and the host of a `sockaddr`."""
        return any(address in value for value in self._meeting.values.values())


class _MeetingStore(_Store):  # type: ignore[misc]
    """What gloo gets as its store. It waits by polling, since a blocking call would hold the shared client."""

    def __init__(self, store: Any, size: int) -> None:
        super().__init__()
        self.values: dict[str, bytes] = {}
        """What this member has written and read: the addresses of all."""
        self.awaits_a_member = False
        self.is_abandoned = False
        self._store = store
        self._size = size

    def set(self, key: str, value: Any) -> None:
        self.values[key] = bytes(value)
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self.values[key]

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        started = time.monotonic()
        for key in keys:
            while key not in self.values and not self._fetch(key):
                raise_if_exiting()
                if self.is_abandoned:
                    raise RuntimeError("the attempt was abandoned")
                time.sleep(min(max((time.monotonic() - started) / 10, 0.0005), _LONGEST_NAP))

    def leave(self, *, is_connected: bool) -> None:
        """Delete the keys once no member needs them: when all are connected, or one has failed."""
        with suppress(RuntimeError):
            if not is_connected or self._store.add(_FINISHED_KEY, 1) == self._size:
                for key in [*self.values, _FINISHED_KEY]:
                    self._store.delete_key(key)

    def _fetch(self, key: str) -> bool:
        # A read that does not block: for a key that is not there, the answer is the expected value.
        value = self._store.compare_set(key, _ABSENT, "")
        self.awaits_a_member = value in (_ABSENT, b"")
        if not self.awaits_a_member:
            self.values[key] = value
        return not self.awaits_a_member


def _connect(new_backend: Callable[[], Any], meeting: _MeetingStore, connected: Future[Any]) -> None:
    """Give `connected` the backend or the failure. If the caller has given up, the backend is dropped."""
    try:
        with guarded_from_exit():
            backend = None
            try:
                backend = new_backend()
            finally:
                meeting.leave(is_connected=backend is not None)
            with suppress(InvalidStateError):
                connected.set_result(backend)
            del backend
    except Exception as error:
        with suppress(InvalidStateError):
            connected.set_exception(RuntimeError(str(error)))


_groups: WeakSet[GlooGroup] = WeakSet()


def _drop_inherited_sockets() -> None:
    """In a forked child. While it held the sockets, a peer would not learn that the parent has closed them or died."""
    if not _groups:
        return
    with suppress(OSError), open(os.devnull) as nothing:
        for descriptor in map(int, os.listdir("/dev/fd")):
            if any(group.listens_on(end) for end in _ends_of(descriptor) for group in _groups):
                os.dup2(nothing.fileno(), descriptor, inheritable=False)  # gloo still holds the number.
    _groups.clear()


def _ends_of(descriptor: int) -> list[bytes]:
    """The local and the remote address of an IP socket, each as the port and the host of a `sockaddr`."""
    ends = []
    with suppress(OSError):
        # Told that it does not block, Python leaves alone the flags that the parent shares.
        wrapper = socket.socket(
            type=socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0), fileno=descriptor
        )
        try:
            if wrapper.family in (socket.AF_INET, socket.AF_INET6):
                flow_label = bytes(4 if wrapper.family == socket.AF_INET6 else 0)
                for get_end in (wrapper.getsockname, wrapper.getpeername):
                    host, port, *_ = get_end()
                    packed_host = socket.inet_pton(wrapper.family, host)
                    if port and any(packed_host):  # Zeros would match the padding of any address.
                        ends.append(port.to_bytes(2) + flow_label + packed_host)
        finally:
            wrapper.detach()
    return ends


os.register_at_fork(after_in_child=_drop_inherited_sockets)
