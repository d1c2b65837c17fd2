"""Commit a dead job's last saves. With the ranks gone, the agents agree through marks in the storage.

1. Each agent leaves an *offer*: the parts that it holds, its replicas included.
2. Once all have, or the others have been silent for a while, one of them leaves a *plan*. Only one plan can take
   its name, so all follow the same.
3. For each save in the plan, the writers write. A lost node's partner stands in for it. The committer commits.
4. If a silent node turns up after all, there is another plan.

A rescue can be run again from the start, after a failure or an interruption.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol

from ckptio.agent.protocol import Setup
from ckptio.agent.rescue_plan import (
    OFFER,
    PLAN,
    Offer,
    PlannedSave,
    RescuePlan,
    mark_path,
    nodes_with_offers,
    plan_rescue,
    read_offers,
)
from ckptio.agent.shelf import Shelf
from ckptio.errors import CoordinationError, StorageError, listed
from ckptio.format import records
from ckptio.store import attempts
from ckptio.store.commit import published_manifests
from ckptio.store.run import STARTED, Run
from ckptio.store.write.manifests import Published, read_published
from ckptio.threads import in_parallel, on_progress
from ckptio.tiers.choice import lineage_now
from ckptio.tiers.parts import PartCopy
from ckptio.tiers.snapshot import commit_snapshot, write_node

_SILENCE = 5.0
"""Seconds after which a node that has made no offer is planned without."""
_BUSY = "busy-"
"""The start of the name of a mark that a node renews while it writes, so that the others go on waiting."""
_SECONDS_BETWEEN_BUSY_MARKS = 3.0


class RescueWatcher(Protocol):
    """Whoever runs the rescue. Any thread may call it."""

    def note_progress(self) -> None:
        """Bytes have gone to the storage, from this node or another."""

    def raise_if_interrupted(self) -> None:
        """Raises to end the rescue early."""

    def settle(self, problem: str | None) -> None:
        """All is done that can be done without the silent nodes."""


class _CalledOff(Exception):
    """The job's first mark is gone: its saves are committed, or the folder was deleted and may hold a new run."""


class Rescue:
    """One node's part in the rescue."""

    def __init__(self, run: Run, setup: Setup, shelf: Shelf, watcher: RescueWatcher) -> None:
        self._run = run
        self._setup = setup
        self._shelf = shelf
        self._watcher = watcher
        self._copies: Sequence[PartCopy] = ()
        self._busy_marks = 0
        self._marked_busy_at = 0.0
        self._marking_busy = threading.Lock()

    def run(self, copies: Sequence[PartCopy]) -> None:
        """Rescue what this node has `copies` of. They are sealed, and the nearest come first."""
        self._copies = copies
        try:
            self._read_marks()  # Before any write: this is what notices a deleted run.
            self._follow_plans()
        except _CalledOff:
            self._watcher.settle(None)
        finally:
            self._copies = ()  # A restart may be waiting for their memory.

    def _follow_plans(self) -> None:
        setup = self._setup
        failed = [save.attempt.number for save in self._shelf.saves() if save.has_failed]
        offer = Offer([copy.summary for copy in self._copies], failed)
        if setup.nodes > 1:
            self._run.create(mark_path(setup.job, f"{OFFER}{setup.node}"), records.encode(offer))

        planned_with: list[int] = []
        number = 0
        while plan := self._await_plan(number, offer, planned_with):
            for save in plan.saves:
                self._carry_out(save)
            if len(plan.nodes) == setup.nodes:
                # Only now. While the mark is there, a restart may take a snapshot from a silent node's disk.
                if setup.node == 0:
                    self._run.unmark(setup.job)
                self._watcher.settle(None)
                return
            self._watcher.settle(self._what_silence_has_cost(plan))
            planned_with = plan.nodes
            number += 1

    def _what_silence_has_cost(self, plan: RescuePlan) -> str | None:
        newest = max(
            (copy.summary for copy in self._copies), key=lambda part: part.attempt.number, default=None
        )
        if newest is None or lineage_now(self._run, newest) is None:
            return None
        silent = sorted(set(range(self._setup.nodes)).difference(plan.nodes))
        return f"nothing was heard from the agent of node {listed(silent)}"

    def _await_plan(self, number: int, own_offer: Offer, planned_with: list[int]) -> RescuePlan | None:
        """Read or make the next plan. `None` if no further node has turned up within the grace period."""
        run, setup = self._run, self._setup
        if setup.nodes == 1:
            return plan_rescue(run, {0: own_offer}, number)
        path = mark_path(setup.job, f"{PLAN}{number}")
        started = last_without_news = time.monotonic()
        while f"{PLAN}{number}" not in (marks := self._read_marks()):
            now = time.monotonic()
            offering = nodes_with_offers(marks) | {setup.node}
            if offering.issubset(planned_with):
                last_without_news = now
                if now - started > setup.grace:
                    return None
            elif now - last_without_news >= self._delay_before_planning(offering):
                run.create(
                    path, records.encode(plan_rescue(run, read_offers(run, setup.job, offering), number))
                )
                break
            _nap(now - started)
        return records.decode(run.get(path, records.COMMIT_LIMIT), RescuePlan)

    def _delay_before_planning(self, offering: set[int]) -> float:
        """The first node that has offered makes the plan. The others step in only if it has died since."""
        for_silent_nodes = 0 if len(offering) == self._setup.nodes else _SILENCE
        return for_silent_nodes if self._setup.node == min(offering) else for_silent_nodes + _SILENCE

    def _carry_out(self, save: PlannedSave) -> None:
        """Do this node's share, and return once the save is committed, or the run has gone on without it."""
        run, own_node = self._run, self._setup.node
        lineage = lineage_now(run, save.summary)
        if lineage is None:
            return
        copies_of = partial(self._copies_of, save)
        is_renamed = save.attempt != save.summary.attempt
        nodes = [node for node, writer in save.writers.items() if writer == own_node]
        if self._has_written(save):
            nodes.remove(own_node)
        if nodes and is_renamed:
            run.mark(save.attempt.job)  # Or `ckptio gc` would take the files for orphans.
        with on_progress(self._note_progress):
            for node in nodes:
                ranks = sorted(
                    {copy.summary.rank for copy in self._parts_of(save) if copy.summary.node == node}
                )
                if not ranks:
                    raise CoordinationError(f"this agent no longer has step {save.attempt.step}")
                summaries = [copies_of(rank)[0].summary for rank in ranks]
                write_node(
                    run, save.attempt, summaries, copies_of, lineage, self._watcher.raise_if_interrupted
                )

        if save.committer != own_node:
            self._await(lambda: lineage_now(run, save.summary) is None)
            return
        self._await(lambda: len(published_manifests(run, str(save.attempt))) == save.summary.nodes)
        with on_progress(self._watcher.note_progress):
            commit_snapshot(run, save.attempt, save.summary, copies_of, self._read_manifests(save))
        if is_renamed:
            run.unmark(save.attempt.job)

    def _has_written(self, save: PlannedSave) -> bool:
        """Whether this node's files are in the storage. A write that is under way is waited for, or else ended."""
        own = self._shelf.save(save.summary.attempt.number)
        node = self._setup.node
        if own and own.attempt != save.attempt:
            own.stop_writing("The save is being written under another name.")
        elif own:
            own.await_write()
        return save.writers.get(node) == node and node in published_manifests(self._run, str(save.attempt))

    def _parts_of(self, save: PlannedSave) -> list[PartCopy]:
        return [copy for copy in self._copies if copy.summary.attempt == save.summary.attempt]

    def _copies_of(self, save: PlannedSave, rank: int) -> list[PartCopy]:
        return [copy for copy in self._parts_of(save) if copy.summary.rank == rank]

    def _read_manifests(self, save: PlannedSave) -> list[Published]:
        run = self._run
        attempt = str(save.attempt)
        digests = published_manifests(run, attempt)
        return in_parallel(
            lambda node: read_published(run, attempt, node, digests[node]),
            range(save.summary.nodes),
            run.backend.threads,
            run.timeout,
            f"Reading {run.where(attempt)}",
        )

    def _note_progress(self) -> None:
        """On a thread that writes."""
        self._watcher.note_progress()
        is_due = time.monotonic() - self._marked_busy_at > _SECONDS_BETWEEN_BUSY_MARKS
        if not (is_due and self._setup.nodes > 1 and self._marking_busy.acquire(blocking=False)):
            return
        try:
            if self._marked_busy_at:  # A short write needs none.
                self._renew_busy_mark()
            self._marked_busy_at = time.monotonic()
        finally:
            self._marking_busy.release()

    def _renew_busy_mark(self) -> None:
        job = self._setup.job
        name = f"{_BUSY}{self._setup.node}-"
        self._busy_marks += 1
        with suppress(StorageError):
            self._run.mark(job, f"{name}{self._busy_marks}")
            attempts.delete(self._run, [mark_path(job, f"{name}{self._busy_marks - 1}")])

    def _await(self, is_ready: Callable[[], bool]) -> None:
        """Wait for the other nodes, for as long as their marks show that they are at work."""
        timeout = self._setup.timeout
        started = changed_at = time.monotonic()
        marks = self._read_marks()
        while not is_ready():
            now = time.monotonic()
            if now - changed_at > timeout:
                raise CoordinationError(f"the other nodes made no progress for {timeout:g} s")
            _nap(now - started)
            earlier, marks = marks, self._read_marks()
            if marks != earlier:
                changed_at = time.monotonic()
                self._watcher.note_progress()

    def _read_marks(self) -> set[str]:
        self._watcher.raise_if_interrupted()
        marks = set(self._run.marks(self._setup.job))
        if STARTED not in marks:
            raise _CalledOff
        return marks


def _nap(waited: float) -> None:
    time.sleep(min(0.01 + waited / 10, 1))
