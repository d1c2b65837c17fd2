"""When `maybe_save` saves: by steps, by time or on a signal, and at the same step on every rank."""

import os
import signal
import time
from collections.abc import Callable
from datetime import timedelta

from ckptio import events
from ckptio.distributed.world import World
from ckptio.listeners import Listeners
from ckptio.log import log
from ckptio.saving.signals import SignalHandler
from ckptio.saving.triggers import Due, Triggers
from ckptio.state.gradients.window import AccumulationWindow

Interval = int | timedelta | None

_PATIENCE_ON_A_SIGNAL = 10.0
"""Seconds to wait for the end of an accumulation window. torchrun kills its workers after 30."""

_open_schedules: list["Schedule"] = []
"""Those of this process that have an interval. On a signal, each saves before the last one exits."""
os.register_at_fork(after_in_child=_open_schedules.clear)


class Schedule:
    """Only the training thread uses this. Intervals of steps need no talk; the others go through `Triggers`."""

    def __init__(
        self,
        world: World,
        listeners: Listeners,
        wants_save: Callable[[], bool],
        *,
        save: Interval,
        snapshot: Interval,
    ) -> None:
        """`wants_save` says whether a failed save asks for another, whatever the intervals say."""
        self.has_interval = bool(save or snapshot)
        self._world = world
        self._listeners = listeners
        intervals = {Due.SAVE: save, Due.SNAPSHOT: snapshot}
        self._steps = {due: every for due, every in intervals.items() if isinstance(every, int)}
        seconds = {
            due: every.total_seconds() for due, every in intervals.items() if isinstance(every, timedelta)
        }
        self.triggers = Triggers(world, seconds, wants_save if self.has_interval else lambda: False)

        self._owed = Due.NOTHING
        """What a clock or a signal has asked for, or was put off, and has not been done yet."""
        self._owed_since = 0.0
        self._is_put_off = False

        self._calls = 0
        self._stopped_at: int | None = None
        """The last step that was saved for a signal, while other checkpointers have yet to save."""
        self._others_calls: list[int] | None = None
        """How often each other schedule had been called by then."""

        self._signals: SignalHandler | None = None
        if self.has_interval:
            _open_schedules.append(self)
            self._signals = SignalHandler(self.triggers.on_signal)
            self.triggers.start()

    def due(self, step: int, window: Callable[[], AccumulationWindow]) -> Due:
        """What to do at this step. `window` is asked only if a save would be due."""
        self._calls += 1
        previous_step, triggered = self.triggers.reach(step)
        if triggered > self._owed:
            self._owe(triggered)
        due = self._owed
        for kind, every in self._steps.items():
            if step > 0 and step // every > previous_step // every:
                due = max(due, kind)
        if not due:
            return due

        if self._must_wait_for_window(step, window):
            self._put_off(step, due)
            return Due.NOTHING
        self._is_put_off = False
        if due is not Due.STOP:  # From a signal on every step is saved, until the process ends.
            self._owed = Due.NOTHING
        return due

    def _owe(self, due: Due) -> None:
        self._owed = due
        self._owed_since = time.monotonic()

    def _must_wait_for_window(self, step: int, window: Callable[[], AccumulationWindow]) -> bool:
        if not self._owed:  # The user's own interval of steps.
            return window() is AccumulationWindow.UNSTORABLE
        # A save by the clock or a signal may come at any micro-batch. It waits for the optimizer's step, since
        # many loops tell their windows by a count that begins again at a restart.
        patience = _PATIENCE_ON_A_SIGNAL if self._owed is Due.STOP else self._world.timeout
        with self._world.main.exchange(f"maybe_save({step})") as exchange:
            windows = exchange.gather(window(), AccumulationWindow)
            is_patient = time.monotonic() - self._owed_since < patience
            waits = AccumulationWindow.UNSTORABLE in windows or (
                AccumulationWindow.OPEN in windows and is_patient
            )
            return exchange.broadcast(waits, bool)

    def _put_off(self, step: int, due: Due) -> None:
        if self._owed:
            self._owed = due  # The patience that it has used up still counts.
        else:
            self._owe(due)
        if not self._is_put_off:
            self._is_put_off = True
            self._listeners.emit(events.SavePutOff(step, "Gradients are being accumulated."))

    def exit_if_last(self, step: int) -> None:
        """After the save for a signal: exit, unless another checkpointer has yet to save for the same signal."""
        if not self._others_have_saved(step):
            return
        number = self.triggers.signal
        if self._world.rank == 0:
            log.warning("Stopping after step %d, because of %s.", step, signal.Signals(number).name)
        self._world.main.flush()
        raise SystemExit(128 + number)

    def _others_have_saved(self, step: int) -> bool:
        """Also true if the others have had their turn, and not taken it."""
        others = [other for other in _open_schedules if other is not self]
        calls_before = self._others_calls
        self._others_calls = [other._calls for other in others]
        self._stopped_at = step
        if all(other._stopped_at == step for other in others):
            return True
        if calls_before is None or len(calls_before) != len(others):
            return False

        # The loop has gone round once. The others count their steps differently, or are not being called.
        unsaved = [
            (other, calls)
            for other, calls in zip(others, calls_before, strict=True)
            if other._stopped_at is None
        ]
        if any(other._calls != calls for other, calls in unsaved):
            return False
        if unsaved and self._world.rank == 0:
            log.warning(
                "Another Checkpointer has not saved for this signal: the loop does not call its maybe_save."
            )
        return True

    def close(self) -> None:
        self.triggers.close()
        if self in _open_schedules:
            _open_schedules.remove(self)
        if self._signals:
            self._signals.close()
