"""The marks through which the agents of a dead job talk to each other. docs/format.md lists them."""

import re
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from ckptio.errors import CheckpointError
from ckptio.format import names
from ckptio.store import attempts
from ckptio.store.run import STARTED, Run
from ckptio.threads import start_thread

_OFFER = re.compile(r"offer-([0-9]+)-([0-9]+)")
_PLAN = re.compile(r"plan-([0-9]+)")
_BUSY = re.compile(r"busy-([0-9]+)-([0-9]+)")
_SECONDS_BETWEEN_BUSY_MARKS = 2.0


def offer_path(job: str, round_number: int, node: int) -> str:
    return f"{names.JOBS}/{job}/offer-{round_number}-{node}"


def plan_path(job: str, round_number: int) -> str:
    return f"{names.JOBS}/{job}/plan-{round_number}"


class RescueMarks:
    """What one listing of a job's marks shows."""

    def __init__(self, marks: Iterable[str] = ()) -> None:
        self.has_started = False
        self.offers: dict[int, set[int]] = {}
        """For each round, the nodes that have made an offer."""
        self.plans: set[int] = set()
        """The rounds that have a plan."""
        self.busy: dict[int, int] = {}
        """For each node, how often it has said that it is writing."""
        for mark in marks:
            if mark == STARTED:
                self.has_started = True
            elif offer := _OFFER.fullmatch(mark):
                self.offers.setdefault(int(offer[1]), set()).add(int(offer[2]))
            elif plan := _PLAN.fullmatch(mark):
                self.plans.add(int(plan[1]))
            elif busy := _BUSY.fullmatch(mark):
                node = int(busy[1])
                self.busy[node] = max(self.busy.get(node, 0), int(busy[2]))

    @property
    def latest_round(self) -> int:
        return max(self.offers, default=0)


class BusyMark:
    """A mark that a node renews while its bytes flow, so that the others go on waiting for it."""

    def __init__(self, run: Run, job: str, node: int) -> None:
        self._run = run
        self._job = job
        self._node = node
        self._count = 0
        self._renewed_at = time.monotonic()
        self._renewing = threading.Lock()

    def note_progress(self) -> None:
        """Any thread may call it, and does not wait for the storage."""
        is_due = time.monotonic() - self._renewed_at > _SECONDS_BETWEEN_BUSY_MARKS
        if is_due and self._renewing.acquire(blocking=False):
            self._renewed_at = time.monotonic()
            start_thread("ckptio-busy", self._renew)

    def await_renewal(self) -> None:
        """Wait for one that is under way."""
        with self._renewing:
            pass

    def _renew(self) -> None:
        run, job = self._run, self._job
        try:
            with suppress(CheckpointError):
                if run.shows_job(job):  # Or this would bring a deleted run's folder back.
                    self._count += 1
                    run.mark(job, f"busy-{self._node}-{self._count}")
                    attempts.delete(run, [f"{names.JOBS}/{job}/busy-{self._node}-{self._count - 1}"])
        finally:
            self._renewing.release()
