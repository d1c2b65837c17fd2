"""Private gloo groups: how their members meet, and what a forked child does with their sockets."""

import os
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any
from weakref import WeakSet

import torch.distributed as dist

from ckptio._compat.gloo import new_gloo_backend
from ckptio.distributed.exit_guard import raise_if_exiting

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
        """Meet the other members under keys of `store`, which are deleted afterwards."""
        self._meeting = _MeetingStore(store, timeout.total_seconds(), cancel or threading.Event())
        _groups.add(self)
        try:
            self.backend = new_gloo_backend(self._meeting, rank, size, timeout, address)
            """torch's `ProcessGroupGloo`. Its threads and sockets go with the last reference to it."""
            is_last = store.add(_FINISHED_KEY, 1) == size
        except RuntimeError:
            self._meeting.delete_keys()
            raise
        if is_last:
            self._meeting.delete_keys()

    def listens_on(self, address: bytes) -> bool:
        """Whether some member listens on this address, given as the port and the host of a `sockaddr`."""
        return any(address in value for value in self._meeting.values.values())


class _MeetingStore(_Store):  # type: ignore[misc]
    """What gloo gets as its store. It waits by polling, since a blocking call would hold the shared client."""

    def __init__(self, store: Any, timeout: float, cancel: threading.Event) -> None:
        super().__init__()
        self.values: dict[str, bytes] = {}
        """What this member has written and read: the addresses of all."""
        self._store = store
        self._seconds = timeout
        self._cancel = cancel
        self._started = time.monotonic()

    def set(self, key: str, value: Any) -> None:
        self.values[key] = bytes(value)
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        while key not in self.values:
            # A read that does not block: for a key that is not there, the answer is the expected value.
            value = self._store.compare_set(key, _ABSENT, "")
            if value and value != _ABSENT:
                self.values[key] = value
            else:
                self._nap()
        return self.values[key]

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def delete_keys(self) -> None:
        with suppress(RuntimeError):
            for key in [*self.values, _FINISHED_KEY]:
                self._store.delete_key(key)

    def _nap(self) -> None:
        raise_if_exiting()
        waited = time.monotonic() - self._started
        if waited > self._seconds:
            raise RuntimeError(f"the other side did not come within {self._seconds:g} s")
        if self._cancel.wait(min(max(waited / 10, 0.0005), _LONGEST_NAP)):
            raise RuntimeError("the attempt was cancelled")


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
