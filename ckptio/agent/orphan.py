"""An agent's life after its job has crashed: it lends its parts to a restart, or else commits them itself."""

import os
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from ckptio import errors
from ckptio.agent.protocol import Setup
from ckptio.agent.rescue import Rescue
from ckptio.agent.shelf import Shelf
from ckptio.errors import CheckpointError
from ckptio.store.run import Run
from ckptio.threads import on_progress, start_thread
from ckptio.tiers.disk import find_parts
from ckptio.tiers.parts import PartCopy, PartSummary

_LEAST_PATIENCE = 15.0
"""Seconds that a rescue may stand still, however short the grace period. It takes most of that to replace a node."""
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 10.0
"""Seconds between two tries at the rescue."""
_SECONDS_BETWEEN_REPORTS = 0.5


class _Interrupted(Exception):
    """A restart has borrowed the parts, or the agent is about to exit."""


class Orphan:
    """The main thread calls `live`, and admin clients' threads the rest. The rescue has a thread of its own.

    So the agent exits when its grace period is over, even if the storage holds the rescue for ever.
    """

    def __init__(self, run: Run | None, setup: Setup, shelf: Shelf) -> None:
        self.problem: str | None = None
        """Why the rescue has not committed all that it should."""
        self._run = run
        self._setup = setup
        self._shelf = shelf
        self._rescue: Rescue | None = None
        self._active_at = 0.0
        """When the rescue last moved on, or a restart gave the parts back. The grace period counts from then."""

        self._changed = threading.Condition()
        """Guards the attributes below."""
        self._is_sealed = False
        self._is_settled = False
        """Whether the rescue has done what it can for now."""
        self._is_unwanted = False
        """Whether no restart can want the parts, so that the agent stays only for its rescue."""
        self._leases = 0
        self._is_over = False

    # The main thread

    def live(self) -> None:
        """Return when the process may exit."""
        self.note_progress()
        if self._run:
            self._rescue = Rescue(self._run, self._setup, self._shelf, self)
        self._seal_parts()
        if self._rescue is None:
            return
        start_thread("ckptio-rescuer", self._rescue_until_done)
        with self._changed:
            while not self._is_over and (seconds := self._seconds_left()) > 0:
                self._changed.wait(seconds)
            self._is_over = True
            self._changed.notify_all()

    def _seal_parts(self) -> None:
        for part in self._shelf.complete_parts():
            is_committed = part.summary.attempt.number <= self._shelf.done_up_to
            if not (is_committed and part.summary.files_are_stream):  # Else the storage has its checksums.
                with on_progress(self.note_progress), suppress(CheckpointError):
                    part.seal(self._setup.timeout)
        with self._changed:
            self._is_sealed = True
            self._changed.notify_all()

    def _seconds_left(self) -> float:
        grace = self._setup.grace
        if self._leases:
            return _LEAST_PATIENCE
        if not self._is_settled:
            grace = max(grace, _LEAST_PATIENCE)
        elif self._is_unwanted:
            return 0
        return self._active_at + grace - time.monotonic()

    # The rescuer

    def _rescue_until_done(self) -> None:
        """An outage may pass, so a rescue that fails is tried again, within the grace period."""
        assert self._run is not None and self._rescue is not None
        pause = _FIRST_PAUSE
        failing_since: float | None = None
        while self._await_turn():
            achievements = self._rescue.achievements
            try:
                self._rescue.run(self._copies(self._run))
                if not self._shelf.complete_parts():
                    self._stay_only_for_rescue()
                return
            except _Interrupted:
                failing_since = None
                continue
            except Exception as error:
                problem = _describe(error)
            if failing_since is None or self._rescue.achievements > achievements:
                failing_since, pause = time.monotonic(), _FIRST_PAUSE
            self._active_at = failing_since  # What a failed try has written does not count.
            self.settle(problem)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _stay_only_for_rescue(self) -> None:
        with self._changed:
            self._is_unwanted = True
            self._changed.notify_all()

    def _await_turn(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._is_over or not self._leases)
            return not self._is_over

    def _copies(self, run: Run) -> list[PartCopy]:
        """The sealed ones, of the job's saves that are not known to be committed."""
        setup = self._setup
        copies: list[PartCopy] = [part.as_copy() for part in self._shelf.complete_parts()]
        if setup.local_dir:
            copies += find_parts(os.fsdecode(setup.local_dir), run.url, setup.timeout)
        return [copy for copy in copies if self._is_wanted(copy.summary)]

    def _is_wanted(self, part: PartSummary) -> bool:
        is_sealed = bool(part.record_digest)
        return (
            is_sealed and part.attempt.job == self._setup.job and part.attempt.number > self._shelf.done_up_to
        )

    # The writer

    def note_write_progress(self) -> None:
        """The write that is under way at a crash goes on, and is part of the rescue."""
        if self._rescue:
            self._rescue.note_progress()

    # The rescue tells of itself through these four.

    def note_progress(self) -> None:
        self._active_at = time.monotonic()

    def raise_if_interrupted(self) -> None:
        if self._leases or self._is_over:
            raise _Interrupted

    def settle(self, problem: str | None) -> None:
        with self._changed:
            self.problem = problem
            self._is_settled = True
            self._changed.notify_all()

    def unsettle(self) -> None:
        with self._changed:
            self._is_settled = False
            self.note_progress()

    # Admin clients' threads

    def await_rescue(self, report: Callable[[], None]) -> None:
        """Wait until the rescue has done what it can. `report` is called now and then while it moves on."""
        self._await(lambda: self._is_settled or self._is_over, report)

    @contextmanager
    def lending(self, report: Callable[[], None]) -> Iterator[None]:
        """Hold the rescue up, since the restart will commit what it takes. The parts are sealed in the block."""
        with self._changed:
            self._leases += 1
        try:
            self._await(lambda: self._is_sealed, report)
            for save in self._shelf.saves():
                save.stop_writing("A restart has taken the save over.")
            yield
        finally:
            with self._changed:
                self._leases -= 1
                self.note_progress()
                self._changed.notify_all()

    def narrow(self, numbers: Collection[int]) -> None:
        """Free the memory of all other saves."""
        self._shelf.keep_only(numbers)

    def dismiss(self) -> None:
        """A restart that has the lease has taken the saves over. For anyone else, the rescue first does what it can."""
        with self._changed:
            if self._leases:
                self._is_over = True
            self._stay_only_for_rescue()

    def _await(self, is_ready: Callable[[], bool], report: Callable[[], None]) -> None:
        reported = self._active_at
        while True:
            with self._changed:
                if self._changed.wait_for(is_ready, _SECONDS_BETWEEN_REPORTS):
                    return
            if self._active_at > reported:
                reported = self._active_at
                report()


def _describe(error: Exception) -> str:
    """The agent has no log, so a bug's traceback goes to whoever asks for its status."""
    if isinstance(error, CheckpointError):
        return errors.describe(error)[1]
    return errors.sendable("".join(traceback.format_exception(error)).rstrip())
