"""Tell a slow connection from a dead one, and new bytes from those that a retry sends again."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ckptio.threads import note_progress, start_thread

LOOK_EVERY = 0.25
"""Seconds between two looks at how far a transfer has come."""
_LEAST_PROGRESS = 4096
"""Fewer bytes may be no more than a request's headers and an error reply."""
_SETTLING = 0.75
"""Seconds for which a try's first bytes prove nothing: the kernel of a server that hangs takes them too."""

_PING_AFTER = 1.0
"""Seconds of silence after which the server is pinged, and between two pings."""
_MISS_IS_RECENT = 5.0

_current: ContextVar["Flow"] = ContextVar("flow")


class Flow:
    """The bytes that one operation moves, over all its tries. Its thread's sockets report to it.

    Args:
        silence: Gives the seconds for which a connection may be silent now.
        pinger: Says whether to drop a silent connection earlier than that.
    """

    def __init__(self, silence: Callable[[], float], pinger: "Pinger | None" = None) -> None:
        self.silence = silence
        self._pinger = pinger
        self.retries = 0
        self.progressed_at = 0.0
        self._furthest = 0
        """The most bytes that any try is known to have moved."""
        self._begin_try()

    @staticmethod
    def current() -> "Flow":
        """That of the operation which the calling thread is in."""
        return _current.get()

    @contextmanager
    def as_current(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def begin_retry(self) -> None:
        self.retries += 1
        self._furthest = max(self._furthest, self.moved - self._unacknowledged)
        self._begin_try()

    def _begin_try(self) -> None:
        self.moved = 0
        """The bytes that this try has given to its sockets, or taken from them."""
        self.next_look = time.monotonic() + LOOK_EVERY
        self._unacknowledged = 0
        self._counts_from = float("inf")

    def look(self, unacknowledged: int) -> None:
        """Note progress if this try has come further than any before. `unacknowledged` bytes are still on their way."""
        now = time.monotonic()
        self.next_look = now + LOOK_EVERY
        self._unacknowledged = unacknowledged
        position = self.moved - unacknowledged
        if position >= _LEAST_PROGRESS:
            self._counts_from = min(self._counts_from, now + _SETTLING)
        if now < self._counts_from:
            self._furthest = max(self._furthest, position)
        elif position >= self._furthest + _LEAST_PROGRESS:
            self._furthest = position
            self.progressed_at = now
            if self._pinger:
                self._pinger.note_life()
            note_progress()

    def check_silence(self, since: float) -> None:
        """Raise if a connection on which nothing has moved since this time should be dropped."""
        seconds = time.monotonic() - since
        if seconds >= self.silence() or (self._pinger and self._pinger.is_lost(since)):
            raise TimeoutError(f"the connection was silent for {seconds:.0f} s")


class Pinger:
    """Finds out whether a silent connection waits for a slow server, or was lost in an outage that is over.

    While any connection is silent, it pings the server in the background. A server that misses a ping, with no
    other sign of life, and then answers one was away, and has most likely forgotten its connections. A slow server
    answers every ping, or none in time, and a crowded link shows life on other connections.

    Args:
        ping: Sends a request on a new connection, and says whether any answer came soon.
    """

    def __init__(self, ping: Callable[[], bool]) -> None:
        self._ping = ping
        self._pinging = threading.Lock()
        self._next_ping = 0.0
        self._alive_at = self._missed_at = self._returned_at = float("-inf")

    def note_life(self) -> None:
        """Note that the server has answered a request, or moved bytes."""
        self._alive_at = time.monotonic()

    def is_lost(self, silent_since: float) -> bool:
        """Whether the server has come back from an outage since a connection fell silent. It does not wait."""
        now = time.monotonic()
        if now - silent_since < _PING_AFTER:
            return False
        if self._returned_at > silent_since:
            return True
        is_in_doubt = now - self._alive_at > _PING_AFTER or now - self._missed_at < _MISS_IS_RECENT
        if is_in_doubt and now >= self._next_ping and self._pinging.acquire(blocking=False):
            try:
                start_thread("ckptio-s3-ping", self._ping_once)
            except RuntimeError:  # No thread starts once the program exits.
                self._pinging.release()
        return False

    def _ping_once(self) -> None:
        started = time.monotonic()
        self._next_ping = started + _PING_AFTER
        try:
            if not self._ping():
                if self._alive_at < started:
                    self._missed_at = time.monotonic()
            elif started - self._missed_at < _MISS_IS_RECENT:
                self._missed_at = float("-inf")
                self._returned_at = time.monotonic()
        finally:
            self._pinging.release()
