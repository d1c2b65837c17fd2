"""Cut a transfer into steps that end often enough to show its progress, and no more often."""

import time

from ckptio.threads import note_progress

_SMALLEST_STEP = 16 << 10
_AIM = 0.5
"""Seconds for one step."""
_TOO_LONG = 4.0
_FORGET_AFTER = 5.0


class Pace:
    """How many bytes to give one call of a storage, inside which no progress can be seen.

    Steps start small, and grow as long as they end quickly. A backend's threads share one, as they share the link;
    a race between them costs no more than one step of a stale size.
    """

    def __init__(self, largest: int) -> None:
        self._largest = largest
        self._size = _SMALLEST_STEP
        self._quickest = float("inf")
        self._last_used = float("-inf")

    def step(self) -> int:
        """The size of the next step: a multiple of `_SMALLEST_STEP`, so it keeps memory aligned."""
        if time.monotonic() - self._last_used > _FORGET_AFTER:  # The storage may have become slower since.
            self._size = _SMALLEST_STEP
            self._quickest = float("inf")
        return self._size

    def note_step(self, count: int, seconds: float) -> None:
        """Note the progress of a step that has moved `count` bytes, and learn from its time."""
        self._last_used = time.monotonic()
        self._quickest = min(self._quickest, seconds)
        # Where even the quickest call takes long, smaller steps would cost speed and gain nothing.
        if seconds < max(2 * _AIM, 1.25 * self._quickest):
            growth = 16 if 16 * seconds < _AIM else max(_AIM / seconds, 2)
            self._resize(max(self._size, count * growth))
        elif seconds > max(_TOO_LONG, 2 * self._quickest):
            self._resize(min(self._size, count * 2 * _AIM / seconds))
        note_progress()

    def _resize(self, size: float) -> None:
        self._size = max(int(min(size, self._largest)) // _SMALLEST_STEP, 1) * _SMALLEST_STEP
