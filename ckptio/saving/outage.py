"""Let training go on while the saves of `maybe_save` fail, and see that another is tried soon."""

import threading
import time
from concurrent.futures import Future
from typing import Any, NamedTuple

from ckptio import errors
from ckptio.errors import (
    AccessDeniedError,
    CheckpointError,
    CoordinationError,
    CorruptError,
    NotFoundError,
    StorageError,
)

DEFAULT_LIMIT = 3600.0
_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 30.0
"""Seconds from a failure to the next try. Each failure in a row doubles it."""


class LostSave(NamedTuple):
    """The newest save that has failed or was put off, in a form that can go to another rank."""

    step: int
    number: int
    """The commit of any later save makes up for it."""
    error_class: str
    message: str
    was_put_off: bool
    was_raised: bool = False


class OutageReport(NamedTuple):
    """How things stand at the start of a save."""

    is_ongoing: bool = False
    past_limit: tuple[str, str] | None = None
    """What `maybe_save` is to raise if it has lasted too long, as from `errors.describe`."""


class Outage:
    """What each rank knows of its job's failed saves. Any thread may use it.

    All ranks note the same events, though not at the same moment. Only rank 0's clock decides anything.
    """

    def __init__(self, limit: float) -> None:
        self.last_write: Future[Any] = Future()
        """Ends with the newest save that is written to the storage in the background."""
        self.last_write.set_result(None)
        self.lost: LostSave | None = None
        self._limit = limit
        self._lock = threading.Lock()
        self._since: float | None = None
        """When the first failure or stall since the last commit came."""
        self._pause = _FIRST_PAUSE
        self._retry_at = 0.0
        self._has_committed = False

    @property
    def is_ongoing(self) -> bool:
        return self._since is not None

    def may_pass(self, error: BaseException) -> bool:
        """Whether a later save may succeed where this error has ended one."""
        if isinstance(error, AccessDeniedError):
            return self._has_committed  # Keys that have worked can be renewed.
        return isinstance(error, StorageError | CoordinationError | NotFoundError | CorruptError)

    def note_failure(self, step: int, number: int, error: CheckpointError) -> None:
        with self._lock:
            self._lose(LostSave(step, number, *errors.describe(error), was_put_off=False), self._pause)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def note_put_off(self, step: int, number: int, reason: str) -> bool:
        """`number` is that of the last save before it. Returns whether this is news."""
        with self._lock:
            is_news = not (self.lost and self.lost.was_put_off and self.is_ongoing)
            self._lose(LostSave(step, number, StorageError.__name__, reason, was_put_off=True), _FIRST_PAUSE)
            return is_news

    def _lose(self, lost: LostSave, pause: float) -> None:
        now = time.monotonic()
        if self.lost:
            lost = lost._replace(
                step=max(lost.step, self.lost.step), number=max(lost.number, self.lost.number)
            )
        self.lost = lost
        self._since = self._since or now
        self._retry_at = now + pause

    def note_commit(self, number: int) -> float | None:
        """Returns how many seconds the outage has lasted, if this ends one."""
        with self._lock:
            since, self._since = self._since, None
            self._has_committed = True
            self._pause = _FIRST_PAUSE
            self._retry_at = 0
            if self.lost and number > self.lost.number:
                self.lost = None
            return since and time.monotonic() - since

    def forget(self) -> None:
        """The job has gone back to a checkpoint."""
        with self._lock:
            self.lost = self._since = None

    def wants_save(self) -> bool:
        """Whether it is time for another try, or for the error that gives up."""
        is_time = self.lost is not None and time.monotonic() >= self._retry_at and self.last_write.done()
        return is_time or self._is_past_limit()

    def _is_past_limit(self) -> bool:
        since = self._since
        return since is not None and time.monotonic() - since >= self._limit

    def report(self) -> OutageReport:
        with self._lock:
            if not (self.lost and self._is_past_limit()):
                return OutageReport(self.is_ongoing)
            message = f"No save has succeeded within `outage_limit` ({self._limit:g} s). {self.lost.message}"
            return OutageReport(is_ongoing=True, past_limit=(self.lost.error_class, message))

    def raise_if_past_limit(self, report: OutageReport) -> None:
        if report.past_limit:
            self._note_raised()
            raise errors.rebuild(*report.past_limit)

    def raise_once(self, lost: LostSave | None) -> None:
        """For a call that waits for the saves. `lost` may be another rank's."""
        if lost and not lost.was_raised:
            self._note_raised()
            raise errors.rebuild(lost.error_class, f"Step {lost.step} has not been saved. {lost.message}")

    def _note_raised(self) -> None:
        """If the script goes on all the same, the limit counts from the next failure."""
        with self._lock:
            self._since = None
            self.lost = self.lost and self.lost._replace(was_raised=True)
