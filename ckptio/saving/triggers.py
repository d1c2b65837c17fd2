"""Saves that a clock, a signal or an outage asks for. The ranks must agree on the step, wherever each of them is."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

from ckptio.distributed.world import World
from ckptio.errors import CoordinationError, MissedDeadlineError
from ckptio.threads import start_thread


class Due(IntEnum):
    """What `maybe_save` is to do. Each includes those before it."""

    NOTHING = 0
    SNAPSHOT = 1
    SAVE = 2
    STOP = 3


class _Vote(NamedTuple):
    """A rank's view. The highest of each field, over all ranks, is what they agree on."""

    last_step: int
    due: Due
    signal: int


class _Agreement(NamedTuple):
    due: Due
    after_step: int
    """It is for the first step beyond this one."""


class Triggers:
    """Each rank has a schedule thread, which polls for a request to vote.

    A signalled rank asks for a vote, and so does rank 0 by its own clock. Every thread then holds its rank's next
    `maybe_save`, and reports the last step that got through. The save is at the first step after the highest.
    Only these threads take part, so it does not matter where training is waiting meanwhile.
    """

    def __init__(self, world: World, seconds: Mapping[Due, float], wants_save: Callable[[], bool]) -> None:
        """`seconds` has the intervals that are times. `wants_save` says whether a failed save is to be tried again."""
        self.signal = 0
        """The signal that the ranks have agreed to stop for."""
        self._seconds = seconds
        self._wants_save = wants_save
        self._channel = world.channel("schedule")
        self._channel.watch = self._raise_if_over
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._is_closed = False

        # The training thread and the schedule thread share these.
        self._changed = threading.Condition(threading.Lock())
        self._clock_started = dict.fromkeys(seconds, time.monotonic())
        self._last_step: int | None = None
        self._agreements: list[_Agreement] = []
        self._is_voting = False
        self._is_save_agreed = False
        """Whether a save to storage has been agreed on, and not yet been tried."""
        self._misses: list[MissedDeadlineError] = []
        """The last two votes that a rank has missed, since training began to wait."""
        self._received_signal = 0
        self._error: CoordinationError | None = None

    # On the training thread

    def start(self) -> None:
        self._thread = start_thread("ckptio-schedule", self._listen)

    def reach(self, step: int) -> tuple[int, Due]:
        """Note that training is at `step`. Returns the step before, and what the ranks have agreed on for this one."""
        with self._changed:
            if self._is_voting or self._wish():
                self._wait_for_vote()
            if self._error:
                raise self._error
            previous = step - 1 if self._last_step is None else self._last_step
            self._last_step = step
            due = Due.NOTHING
            while self._agreements and step > self._agreements[0].after_step:
                due = max(due, self._agreements.pop(0).due)
            return previous, due

    def _wait_for_vote(self) -> None:
        """Under the lock. A rank that misses one vote may just be late, so this raises only at the second."""
        self._misses.clear()
        self._wake.set()
        self._changed.wait_for(
            lambda: self._error or len(self._misses) > 1 or not (self._is_voting or self._wish())
        )
        if len(self._misses) > 1:
            raise self._misses[-1]

    @contextmanager
    def saving(self, *, durable: bool) -> Iterator[None]:
        """Stands around a save, or with `durable=False` a snapshot. An outage must not ask for another meanwhile."""
        self._restart_clocks(durable=durable)
        self._is_save_agreed |= durable
        try:
            yield
        finally:
            if durable:
                self._is_save_agreed = False

    def _restart_clocks(self, *, durable: bool) -> None:
        for due in self._seconds:
            if durable or due is Due.SNAPSHOT:
                self._clock_started[due] = time.monotonic()

    def resumed(self, step: int) -> None:
        with self._changed:
            self._last_step = step
            self._agreements = [_Agreement(agreement.due, step) for agreement in self._agreements]
        self._restart_clocks(durable=True)

    def on_signal(self, number: int) -> None:
        """Called from a signal handler, so it takes no lock."""
        if not self.signal:
            self._received_signal = number

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        if self._thread:
            self._thread.join(5)

    # On the schedule thread

    def _listen(self) -> None:
        channel = self._channel
        try:
            while not self._is_closed:
                self._wake.wait(max(0.02, len(channel.members) / 10_000))
                self._wake.clear()
                if self._wish():
                    channel.request_exchange()
                    self._vote_or_miss()
                elif channel.is_exchange_requested():
                    self._vote_or_miss()
        except CoordinationError as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _wish(self) -> Due:
        """What this rank would ask the others for."""
        if self._received_signal:
            return Due.STOP
        if self._channel.leads:
            if not self._is_save_agreed and self._wants_save():
                return Due.SAVE
            for due, interval in self._seconds.items():
                if time.monotonic() - self._clock_started[due] >= interval:
                    return due
        return Due.NOTHING

    def _vote_or_miss(self) -> None:
        started = time.monotonic()
        try:
            self._vote()
        except MissedDeadlineError as error:  # The wish stays, so there will be another vote.
            with self._changed:
                # The late rank itself learns at once of all the votes that it has missed.
                if time.monotonic() - started > self._channel.timeout / 2:
                    self._misses = [*self._misses[-1:], error]
                self._is_voting = False
                self._changed.notify_all()

    def _vote(self) -> None:
        with self._changed:
            self._is_voting = True
            own = _Vote(
                -1 if self._last_step is None else self._last_step, self._wish(), self._received_signal
            )
        with self._channel.exchange("maybe_save()") as exchange:
            votes = exchange.gather(own, _Vote)
            agreed = exchange.broadcast(_highest(votes) if exchange.leads else None, _Vote)
        with self._changed:
            self._agreements.append(_Agreement(agreed.due, after_step=agreed.last_step))
            if agreed.due is Due.STOP:
                self.signal = self.signal or agreed.signal
                self._received_signal = 0
            for due in self._seconds:
                if due <= agreed.due:
                    self._clock_started[due] = float("inf")  # Until that save has been made.
            self._is_save_agreed |= agreed.due >= Due.SAVE
            self._is_voting = False
            self._changed.notify_all()

    def _raise_if_over(self) -> None:
        if self._is_closed:
            raise CoordinationError("The checkpointer is closed.")
        self._channel.raise_if_aborted()


def _highest(votes: list[_Vote]) -> _Vote:
    return _Vote(
        last_step=max(vote.last_step for vote in votes),
        due=max(vote.due for vote in votes),
        signal=max(vote.signal for vote in votes),
    )
