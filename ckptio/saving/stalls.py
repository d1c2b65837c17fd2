"""Tell slow work from work that has stalled. Training waits for the first, and not for the second."""

import time
from collections.abc import Callable
from contextlib import suppress

from ckptio.distributed.pulse import Pulse
from ckptio.errors import StorageError
from ckptio.threads import Watch, within

PATIENCE = 5.0
"""Work has stalled once no rank has made progress for this many seconds."""
PATIENCE_IN_AN_OUTAGE = 1.0
"""Each try during an outage may cost training this much."""
_SECONDS_BETWEEN_LOOKS = 0.1


class StallWatch:
    """Waits for work in the background, for as long as the job's pulse beats. For the training thread."""

    def __init__(self, pulse: Pulse) -> None:
        self._pulse = pulse
        self._count = -1
        self._waited = 0.0
        """Since the count last changed. It lasts from one call to the next, so a stall is waited for only once."""

    def wait(self, has_ended: Callable[[float], bool], patience: float) -> bool:
        """False if the work has stalled. `has_ended` waits for the work, for at most the given seconds."""
        if has_ended(0):
            return True
        while True:
            started = time.monotonic()
            self._look_at_pulse()
            if self._waited >= patience:
                return False
            if has_ended(_SECONDS_BETWEEN_LOOKS):
                self._waited = 0
                return True
            self._waited += time.monotonic() - started

    def _look_at_pulse(self) -> None:
        with suppress(StorageError):  # The store's host may be the node that is lost.
            count = within(_SECONDS_BETWEEN_LOOKS, "Asking the store", self._pulse.count)
            if count != self._count:
                self._count = count
                self._waited = 0


class BlockingPatience:
    """How long `maybe_save` waits in its own calls to a storage that makes no progress.

    A blocking save cannot be left to go on, since it reads the live tensors. So it is given up, and the patience grows
    if the storage turns out to have been merely slow.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last: Watch | None = None

    @property
    def is_stalled(self) -> bool:
        """Whether the storage has yet to answer a call that was given up."""
        return self._last is not None and self._last.is_running

    def next_try(self) -> Watch:
        self._last = Watch(self._next_seconds())
        return self._last

    def _next_seconds(self) -> float:
        last = self._last
        if last and last.has_given_up and not last.was_answered:
            return PATIENCE_IN_AN_OUTAGE
        if last and not last.has_given_up:
            self._seconds = last.longest_gap
        self._seconds = max(2 * self._seconds, PATIENCE)
        return self._seconds
