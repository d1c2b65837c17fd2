"""How ranks tell each other that slow work is moving on, so that nobody gives up on it."""

import math
import threading
import time
from collections.abc import Sequence

from ckptio.distributed.store_client import StoreClient

_SECONDS_BETWEEN_BEATS = 0.5
_BEATS_PER_SECOND = 5000
"""The most that all ranks of a job send together, unless `timeout` is too short for that."""


class Pulse:
    """A counter in the c10d store that changes while any rank's work is moving on. Any thread may use it.

    A world of one has no store, and counts in memory.
    """

    def __init__(self, client: StoreClient, name: str, world_size: int, timeout: float) -> None:
        self._client = client
        self._key = f"pulse/{name}"
        self._timeout = timeout
        self._interval = min(max(_SECONDS_BETWEEN_BEATS, world_size / _BEATS_PER_SECOND), timeout / 4)
        self._lock = threading.Lock()
        """Guards the next two attributes."""
        self._own_beats = 0
        self._sending_at = -math.inf
        """When the last request went out, or will. It stands for all beats until then."""

    def beat(self) -> None:
        """Note some progress. This is cheap, never raises, and does not wait for the store."""
        with self._lock:
            self._own_beats += 1
            now = time.monotonic()
            if self._client.store is not None and now >= self._sending_at:
                self._sending_at = max(now, self._sending_at + self._interval)
                self._client.post(lambda: self._add(1), delay=self._sending_at - now)

    def count(self) -> int:
        """A number that changes soon after any rank's beat. Only the change has a meaning."""
        if self._client.store is None:
            return self._own_beats
        return self._client.ask("a look at the other ranks' progress", lambda: self._add(0), self._timeout)

    def _add(self, amount: int) -> int:
        return int(self._client.store.add(self._key, amount))


class Standstill:
    """Measures for how long none of some pulses has changed."""

    def __init__(self, pulses: Sequence[Pulse]) -> None:
        self._pulses = pulses
        self._counts: list[int] = []
        """Empty at first, so that the first look counts as a change: any rank may have beaten just before it."""
        self._since = time.monotonic()

    def seconds(self) -> float:
        """Each call costs a request for each pulse."""
        counts = [pulse.count() for pulse in self._pulses]
        now = time.monotonic()
        if counts != self._counts:
            self._counts = counts
            self._since = now
        return now - self._since
