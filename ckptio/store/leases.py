"""Leases: marks that count only while their process lives.

A lease is an empty file whose name says what is claimed, and until when. A thread writes the next one in good time.
So one listing shows all claims, and those of a process that was killed run out by themselves.
"""

import os
import re
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from ckptio.errors import CheckpointError
from ckptio.store.attempts import delete, final_name
from ckptio.store.run import Run
from ckptio.threads import start_thread

DURATION = 60.0
"""Seconds for which one file counts. The hosts' clocks may differ by a third of this."""

_NAME = re.compile(
    r"(?P<kind>sweep|reader)\.(?P<owner>[0-9a-f]{12})\.until-(?P<until>[0-9]{1,19})"
    r"(\.after-(?P<after>[0-9]{1,19}))?(\.(?P<attempt>step-[0-9a-f-]+))?"
)


class LeaseClaim(NamedTuple):
    """What a lease is for."""

    is_sweep: bool = False
    """Its owner is deleting checkpoints. Otherwise it is a reader."""
    attempt: str = ""
    """The checkpoint that the reader has in hand."""
    after: int | None = None
    """If the reader follows the run: the number of the last commit that it is done with."""


class LeaseFile(NamedTuple):
    """A lease as a listing shows it."""

    path: str
    owner: str
    claim: LeaseClaim
    has_run_out: bool


def parse_lease(folder: str, name: str, listed_at: float) -> LeaseFile | None:
    """What a file's name stands for, if it is a lease, or one that is still being written.

    `listed_at` is when the listing began. By any later time, the lease may have been renewed.
    """
    match = _NAME.fullmatch(final_name(name))
    if not match:
        return None
    after = int(match["after"]) if match["after"] else None
    claim = LeaseClaim(match["kind"] == "sweep", match["attempt"] or "", after)
    return LeaseFile(f"{folder}/{name}", match["owner"], claim, int(match["until"]) / 1000 < listed_at)


def _name(claim: LeaseClaim, owner: str, until: float) -> str:
    parts = ["sweep" if claim.is_sweep else "reader", owner, f"until-{int(until * 1000)}"]
    if claim.after is not None:
        parts.append(f"after-{claim.after}")
    if claim.attempt:
        parts.append(claim.attempt)
    return ".".join(parts)


class Lease:
    """One process's lease in a folder of a run. Call `close` in the end, even if `claim` has failed."""

    def __init__(self, run: Run, folder: str) -> None:
        self._run = run
        self._folder = folder
        self._owner = os.urandom(6).hex()
        self._pid = os.getpid()
        self._lock = threading.Lock()
        """Guards the next four attributes, and is held while a file is written."""
        self._claim: LeaseClaim | None = None
        self._paths: list[str] = []
        """The files that may exist, oldest first."""
        self._safe_until = float("inf")
        self._has_lapsed = False
        self._is_closed = threading.Event()
        self._thread = start_thread("ckptio-lease", self._renew_until_closed)

    def claim(self, claim: LeaseClaim) -> None:
        """Make a claim in place of the last one."""
        with self._lock:
            self._claim = claim
            self._write()
            self._has_lapsed = False
            self._delete_all_but(1)

    @property
    def has_lapsed(self) -> bool:
        """Whether another host may have taken this claim for run out, at any time since it was made."""
        return self._has_lapsed or time.time() > self._safe_until

    @property
    def is_held(self) -> bool:
        """Whether the claim has been written, and has not lapsed."""
        return self._safe_until < float("inf") and not self.has_lapsed

    def close(self) -> None:
        """End the lease. If the storage fails, it runs out instead."""
        if self._is_closed.is_set() or os.getpid() != self._pid:  # A forked child must leave it alone.
            return
        self._is_closed.set()
        self._thread.join(DURATION)

    def _renew_until_closed(self) -> None:
        while not self._is_closed.wait(DURATION / 6):
            with self._lock, suppress(CheckpointError):
                if self._claim:
                    self._write()
                    # A listing is no snapshot: it could miss both a file that comes and one that goes.
                    self._delete_all_but(2)
        # An exit handler may start no thread for a deadline. So this one deletes, and `close` has the deadline.
        with self._lock, suppress(CheckpointError):
            self._run.backend.delete(self._paths)

    def _write(self) -> None:
        assert self._claim is not None
        until = time.time() + DURATION
        path = f"{self._folder}/{_name(self._claim, self._owner, until)}"
        if path not in self._paths:
            self._paths.append(path)  # First, since a write that fails may have landed.
        self._run.create(path, b"\n")
        self._has_lapsed = self.has_lapsed
        self._safe_until = until - DURATION / 3

    def _delete_all_but(self, newest: int) -> None:
        delete(self._run, self._paths[:-newest])
        del self._paths[:-newest]
