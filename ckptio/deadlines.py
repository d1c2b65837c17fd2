"""Deadlines that go by progress: work may take any time, as long as it keeps moving.

A thread that waits for workers has a `Deadline`. A worker calls `note_progress` as it goes, which resets the deadline
of the thread that waits for it, of the thread that waits for that one, and so on. Use these through `ckptio.threads`.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from ckptio.errors import StorageError


class WorkerLeftBehind(BaseException):
    """Unwinds a worker that nobody waits for any more. Like a cancellation, it passes every handler of errors."""


class _Audience(NamedTuple):
    """Who hears of a thread's progress. A worker inherits it from the thread that waits for the worker."""

    deadlines: tuple["Deadline", ...] = ()
    callbacks: tuple[Callable[[], object], ...] = ()


_NOBODY = _Audience()
_audience: ContextVar[_Audience] = ContextVar("audience", default=_NOBODY)
_watches: ContextVar[tuple["Watch", ...]] = ContextVar("watches", default=())
"""The `giving_up_after` blocks that a thread is in. Its workers do not inherit them."""


def note_progress() -> None:
    """Say that the calling thread's work has moved on. In a worker that was left behind, this raises to end it."""
    audience = _audience.get()
    expired = [deadline for deadline in audience.deadlines if deadline.has_expired]
    for deadline in expired:
        deadline.was_answered = True
    if expired:
        raise WorkerLeftBehind
    for deadline in audience.deadlines:
        deadline.hear_progress()
    for callback in audience.callbacks:
        callback()


@contextmanager
def on_progress(callback: Callable[[], object]) -> Iterator[None]:
    """Call `callback` at each progress of the work that this thread does or starts in the block.

    It is called on whichever thread made the progress, so it must be quick and safe for threads.
    """
    audience = _audience.get()
    with _heard_by(audience._replace(callbacks=(*audience.callbacks, callback))):
        yield


def not_as_progress() -> AbstractContextManager[None]:
    """Keep the work in the block from counting as progress, since it only repeats what a failed try has done."""
    return _heard_by(_NOBODY)


@contextmanager
def _heard_by(audience: _Audience) -> Iterator[None]:
    token = _audience.set(audience)
    try:
        yield
    finally:
        _audience.reset(token)


class Watch:
    """What became of the waits in a `giving_up_after` block. It stays up to date after the block has ended."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.longest_gap = 0.0
        """The longest time that a wait went without progress."""
        self.expired: list[Deadline] = []

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Stands around the waits that it is for. There may be several such blocks, with other waits between."""
        token = _watches.set((*_watches.get(), self))
        try:
            yield
        finally:
            _watches.reset(token)

    @property
    def has_given_up(self) -> bool:
        return bool(self.expired)

    @property
    def is_running(self) -> bool:
        """Whether a worker that was left behind has not ended yet."""
        return any(deadline.running for deadline in self.expired)

    @property
    def was_answered(self) -> bool:
        """Whether a worker has made progress since it was left behind: the storage was slow, or has come back."""
        return any(deadline.was_answered for deadline in self.expired)


@contextmanager
def giving_up_after(seconds: float) -> Iterator[Watch]:
    """Let this thread's waits give up after `seconds` without progress. Once one has, the later ones fail at once."""
    watch = Watch(seconds)
    with watch.in_force():
        yield watch


class Deadline:
    """How long the thread that makes it goes on waiting for some workers: `timeout + grace` from their last progress.

    `what` names their work in the error.
    """

    def __init__(self, what: str, timeout: float, grace: float) -> None:
        self.has_expired = False
        self.was_answered = False
        """Whether a worker has made progress since the deadline expired."""
        self.running: set[object] = set()
        """A token for each task in progress, those of the workers' own workers too."""
        self._what = what
        self._watches = _watches.get()
        self._timeout = min([timeout, *(watch.seconds for watch in self._watches)])
        self._patience = min([timeout + grace, *(watch.seconds for watch in self._watches)])
        self._own_timeout = timeout
        self._outer = _audience.get()
        self._last_progress = time.monotonic()
        if any(watch.has_given_up for watch in self._watches):
            raise self._stalled()

    @contextmanager
    def task(self) -> Iterator[None]:
        """Stands around each task, on its worker. A task that ends without an error is progress."""
        deadlines = (*self._outer.deadlines, self)
        token = object()
        for deadline in deadlines:
            deadline.running.add(token)
        try:
            # After the token is in place: a task either counts as running, or does not begin.
            if any(deadline.has_expired for deadline in deadlines):
                raise WorkerLeftBehind
            with _heard_by(self._outer._replace(deadlines=deadlines)):
                yield
                note_progress()
        finally:
            for deadline in deadlines:
                deadline.running.discard(token)

    def hear_progress(self) -> None:
        self._measure_gap()
        self.restart()

    def restart(self) -> None:
        """Count from now."""
        self._last_progress = time.monotonic()

    def seconds_left(self) -> float:
        """How long to wait before asking again. If no time is left, leaves the workers behind and raises."""
        seconds = self._patience - self._measure_gap()
        if seconds > 0:
            return seconds
        self.has_expired = True
        for watch in self._watches:
            if min(watch.seconds, self._own_timeout) == self._timeout:  # Else a stricter watch gave up.
                watch.expired.append(self)
        raise self._stalled()

    def _measure_gap(self) -> float:
        gap = time.monotonic() - self._last_progress
        for watch in self._watches:
            watch.longest_gap = max(watch.longest_gap, gap)
        return gap

    def _stalled(self) -> StorageError:
        return StorageError(f"{self._what} made no progress for {self._timeout:g} s.")
