"""When `maybe_save` saves: by steps, by time or on a signal, and at the same step on every rank."""

import os
import signal
import threading
import time
from datetime import timedelta
from enum import IntEnum
from types import FrameType
from typing import Any

from ckptio.errors import CoordinationError
from ckptio.log import log
from ckptio.tensors.channel import Channel

Interval = int | timedelta | None
_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class Due(IntEnum):
    NOTHING = 0
    SNAPSHOT = 1
    SAVE = 2
    STOP = 3


class Schedule:
    """Step intervals need no talk. For the rest, a thread on each rank listens for a call.

    A signalled rank calls, and so does rank 0 by its own clock. Every thread then holds its rank's next
    `maybe_save` and reports the last step that got through. The save is at the first step after the highest.
    Only these threads take part, so it does not matter where training is waiting meanwhile.
    """

    def __init__(self, channel: Channel, save: Interval, memory: Interval) -> None:
        self.signal = 0
        """The signal that the ranks agreed to stop for."""
        self._channel = channel
        intervals = {Due.SAVE: save, Due.SNAPSHOT: memory}
        self._steps = [(due, every) for due, every in intervals.items() if isinstance(every, int)]
        self._times = {
            due: every.total_seconds() for due, every in intervals.items() if isinstance(every, timedelta)
        }
        self._since = dict.fromkeys(self._times, time.monotonic())
        self._passed: int | None = None
        self._agreed: list[tuple[int, Due]] = []
        self._changed = threading.Condition(threading.Lock())
        self._holding = False
        self._received = 0
        self._error: CoordinationError | None = None
        self._wake, self._closed = threading.Event(), False
        self._pid = os.getpid()
        self._previous: dict[int, Any] = {}
        self._thread = None
        if save or memory:
            self._install()
            channel.watch = self._watch
            self._thread = threading.Thread(target=self._listen, name="ckptio-schedule", daemon=True)
            self._thread.start()

    def due(self, step: int) -> Due:
        with self._changed:
            if self._holding or self._received or (self._times and self._wish()):
                self._wake.set()
                self._changed.wait_for(lambda: self._error or not (self._holding or self._wish()))
            if self._error:
                raise self._error
            passed, self._passed = step - 1 if self._passed is None else self._passed, step
            due = Due.NOTHING
            for kind, every in self._steps:
                if step // every > passed // every and step > 0:
                    due = kind
                    break
            while self._agreed and step > self._agreed[0][0]:
                due = max(due, self._agreed.pop(0)[1])
            return due

    def restart_clocks(self, durable: bool) -> None:
        for due in self._times:
            if durable or due is Due.SNAPSHOT:
                self._since[due] = time.monotonic()

    def resumed(self, step: int) -> None:
        with self._changed:
            self._passed = step
            self._agreed = [(step, due) for _, due in self._agreed]
        self.restart_clocks(durable=True)

    def _wish(self) -> Due:
        if self._received:
            return Due.STOP
        if self._channel.leads:
            now = time.monotonic()
            for due, every in self._times.items():
                if now - self._since[due] >= every:
                    return due
        return Due.NOTHING

    def _listen(self) -> None:
        channel = self._channel
        try:
            while not self._closed:
                self._wake.wait(max(0.02, len(channel.members) / 10_000))
                self._wake.clear()
                if self._wish():
                    channel.call()
                elif not channel.called():
                    continue
                self._agree()
        except CoordinationError as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _agree(self) -> None:
        with self._changed:
            self._holding = True
            report = [-1 if self._passed is None else self._passed, int(self._wish()), self._received]
        passed, due, received = self._channel.round(
            "maybe_save()",
            lambda: report,
            lambda reports: [max(column) for column in zip(*reports, strict=True)],
        )
        with self._changed:
            self._agreed.append((passed, Due(due)))
            if due == Due.STOP:
                self.signal, self._received = self.signal or received, 0
            for kind in self._times:
                if kind <= due:
                    self._since[kind] = float("inf")  # Until that save has been made.
            self._holding = False
            self._changed.notify_all()

    def _watch(self) -> None:
        if self._closed:
            raise CoordinationError("The checkpointer is closed.")
        self._channel.check_alarm()

    def _install(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            log.warning("The Checkpointer was not made on the main thread, so it cannot save on a signal.")
            return
        for number in _SIGNALS:
            self._previous[number] = signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        """Runs between any two lines of the main thread, so it takes no lock."""
        previous = self._previous[number]
        ours = os.getpid() == self._pid and not self._closed
        if ours and not self.signal:
            self._received = number
        if callable(previous):
            previous(number, frame)
        elif not ours and previous == signal.SIG_DFL:  # A forked child dies of it, as it would have.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        if self._thread:
            self._thread.join(5)
        if threading.current_thread() is threading.main_thread():
            for number, previous in self._previous.items():
                if signal.getsignal(number) == self._on_signal:  # A later handler may be calling ours.
                    signal.signal(number, signal.SIG_DFL if previous is None else previous)
