"""How ranks tell each other that slow work is moving on, so that nobody gives up on it."""

import threading
import time
from contextlib import suppress
from typing import Any

from ckptio.distributed.mailbox import using_store
from ckptio.threads import start_thread

_SECONDS_BETWEEN_BEATS = 0.5
_BEATS_PER_SECOND = 5000
"""The most that all ranks of a job send together, unless `timeout` is too short for that."""


class Pulse:
    """A counter in the c10d store that changes while any rank's work is moving on. Any thread may use it.

    A world of one has no store, and counts in memory.
    """

    def __init__(self, store: Any, name: str, world_size: int, timeout: float) -> None:
        self._store = store
        self._key = f"pulse/{name}"
        self._interval = min(max(_SECONDS_BETWEEN_BEATS, world_size / _BEATS_PER_SECOND), timeout / 4)
        self._lock = threading.Lock()
        """Guards the next two attributes."""
        self._own_beats = 0
        self._is_sending = False

    def beat(self) -> None:
        """Note some progress. This is cheap, never raises, and leaves the store to another thread."""
        with self._lock:
            self._own_beats += 1
            if self._store is not None and not self._is_sending:
                with suppress(RuntimeError):  # No thread can start now. The next beat tries again.
                    start_thread("ckptio-pulse", self._send_beats)
                    self._is_sending = True

    def count(self) -> int:
        """A number that changes soon after any rank's beat. Only the change has a meaning."""
        if self._store is None:
            return self._own_beats
        with using_store("a look at the other ranks' progress"):
            return int(self._store.add(self._key, 0))

    def _send_beats(self) -> None:
        """Send the first beat at once, and then one for all those of each interval, until one has none."""
        sent = 0
        while True:
            with self._lock:
                if self._own_beats == sent:
                    self._is_sending = False
                    return
                sent = self._own_beats
            with suppress(RuntimeError):  # Whoever waits for the store reports its loss.
                self._store.add(self._key, 1)
            time.sleep(self._interval)
