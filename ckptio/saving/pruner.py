"""Rank 0's retention thread, which deletes old checkpoints and the files of failed saves behind training."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ckptio import events
from ckptio.format.names import Attempt
from ckptio.format.records import Commit
from ckptio.listeners import Listeners
from ckptio.log import log
from ckptio.retention.collector import GarbageCollector
from ckptio.retention.policy import Policy
from ckptio.threads import ThreadPool, note_progress, on_progress, within

_SECONDS_BETWEEN_LOOKS = 0.1


class Pruner:
    """Tells the garbage collector what the job does. Its thread alone uses the collector, but for `renew_marks`."""

    def __init__(
        self, collector: GarbageCollector, policy: Policy, listeners: Listeners, timeout: float
    ) -> None:
        self._timeout = timeout
        self._collector = collector
        self._policy = policy
        self._listeners = listeners
        self._thread = ThreadPool("ckptio-retention")
        self._must_note_orphans = True
        """Whether the collector has yet to see what other jobs have left, since the start or the last resume."""
        self._is_noting_orphans = False
        self._has_moved = threading.Event()
        """Set at each progress of the thread's work."""

    def spare_up_to(self, sequence: int) -> None:
        """Never prune the commits up to this one."""
        self._policy = replace(self._policy, floor=sequence)

    def after_resume(self) -> None:
        self._must_note_orphans = True
        self._collector.renew_marks()

    def before_save(self) -> None:
        if self._must_note_orphans:
            self._must_note_orphans = False
            self._is_noting_orphans = True
            self._in_background(self._collector.note_orphans)

    def before_commit(self) -> None:
        """A commit proves dead only what the collector had seen before it."""
        if self._is_noting_orphans:
            within(self._timeout, "Listing the run", self._drain_with_progress)
            self._is_noting_orphans = False

    def _drain_with_progress(self) -> None:
        """A large run takes long to list, and that is no stall."""
        while not self.drain(_SECONDS_BETWEEN_LOOKS):
            if self._has_moved.is_set():
                self._has_moved.clear()
                note_progress()

    def after_commit(self, commit: Commit) -> None:
        self._collector.renew_marks()
        self._in_background(lambda: self._announce(self._collector.prune(self._policy, commit)))

    def after_failure(self, attempt: Attempt, *, hopeless: bool) -> None:
        self._in_background(partial(self._collector.failed, attempt, hopeless))

    def drain(self, timeout: float | None = None) -> bool:
        return self._thread.drain(timeout)

    def close(self, *, finished: bool, wait: bool) -> None:
        if finished:
            self._in_background(lambda: self._announce(self._collector.finish()))
        self._thread.stop(wait)

    def _announce(self, deleted_steps: list[int]) -> None:
        for step in deleted_steps:
            self._listeners.emit(events.Pruned(step))

    def _in_background(self, work: Callable[[], None]) -> None:
        def work_or_warn() -> None:
            try:
                with on_progress(self._has_moved.set):
                    work()
            except Exception as error:
                log.warning("Could not delete old files; the next save tries again. %s", error)

        self._thread.submit(work_or_warn)
