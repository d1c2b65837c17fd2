"""Commit a dead job's last saves. With the ranks gone, the agents agree through marks in the storage.

They do so in *rounds*, and one is usually enough.

1. Each agent leaves an *offer*: the parts that it holds, its replicas included.
2. Once all have, or the others have been silent for a while, one of them leaves a *plan*. Only one plan can take
   the round's name, so all follow the same.
3. For each save in the plan, the writers write, and the committer commits. A silent node's partner stands in for it.

An agent begins the next round if the plan was made without it, if the others have stopped moving, or if its copy
turns out to be damaged. One whose storage fails or stalls keeps to its plan, and so is silent in the later rounds.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol

from ckptio.agent.protocol import Setup
from ckptio.agent.rescue_marks import BusyMark, RescueMarks, offer_path, plan_path
from ckptio.agent.rescue_plan import Offer, PlannedSave, RescuePlan, plan_rescue, read_offers
from ckptio.agent.shelf import Shelf
from ckptio.errors import AlreadyExistsError, CheckpointError, CorruptError, listed
from ckptio.format import records
from ckptio.format.names import Attempt
from ckptio.store.commit import Lineage, published_manifests
from ckptio.store.run import Run
from ckptio.store.write.manifests import Published, read_published
from ckptio.threads import giving_up_after, in_parallel, on_progress
from ckptio.tiers.choice import lineage_now
from ckptio.tiers.parts import PartCopy
from ckptio.tiers.snapshot import commit_snapshot, write_node

_SILENCE = 5.0
"""Seconds after which a node that has made no offer is planned without."""
_STANDSTILL = 8.0
"""Seconds with no sign of work, after which a plan is given up. This doubles each time, for a slow storage's sake."""


class RescueWatcher(Protocol):
    """Whoever runs the rescue. Any thread may call it."""

    def note_progress(self) -> None:
        """Bytes have gone to the storage, from this node or another."""

    def raise_if_interrupted(self) -> None:
        """Raises to end the rescue early."""

    def settle(self, problem: str | None) -> None:
        """All is done that can be done without the silent nodes."""

    def unsettle(self) -> None:
        """One of them has turned up."""


class _CalledOff(Exception):
    """The job's first mark is gone: its saves are committed, or the folder was deleted and may hold a new run."""


class _PlanFailed(Exception):
    """It takes another round."""


class Rescue:
    """One node's part in the rescue. After a failure or an interruption, `run` takes it up where it was."""

    def __init__(self, run: Run, setup: Setup, shelf: Shelf, watcher: RescueWatcher) -> None:
        self.achievements = 0
        """How many manifests and commits this node has made."""
        self._run = run
        self._setup = setup
        self._shelf = shelf
        self._watcher = watcher
        self._busy_mark = BusyMark(run, setup.job, setup.node)
        self._copies: Sequence[PartCopy] = ()
        self._marks = RescueMarks()
        """As last read."""
        self._round: int | None = None
        self._patience = _STANDSTILL
        self._unusable: dict[tuple[Attempt, int], str] = {}
        """By save and node, why this agent no longer offers that node's parts."""
        self._new_names: set[Attempt] = set()
        """Those that this node has left a job's mark for, so that `ckptio gc` does not take them for orphans."""

    def run(self, copies: Sequence[PartCopy]) -> None:
        """Rescue what this node has `copies` of. They are sealed, and the nearest come first."""
        self._copies = copies
        try:
            problem = None
            with suppress(_CalledOff):
                self._take_part()
                if self._unusable and self._is_unfinished():
                    problem = next(iter(self._unusable.values()))
            self._remove_marks()
            self._watcher.settle(problem)
        finally:
            self._copies = ()  # A restart may be waiting for their memory.

    def note_progress(self) -> None:
        """This node's bytes have gone to the storage. Any thread may call it."""
        self._watcher.note_progress()
        if self._setup.nodes > 1:
            self._busy_mark.note_progress()

    # Rounds

    def _take_part(self) -> None:
        """Return once a plan with all nodes in it has been carried out."""
        self._read_marks()  # Before any write: this is what notices a deleted run.
        if self._round is None:
            self._round = self._marks.latest_round
        try:
            while not self._play_round(self._round):
                self._round = max(self._round + 1, self._read_marks().latest_round)
        except CheckpointError:
            with suppress(CheckpointError), giving_up_after(_SILENCE):
                self._read_marks()  # The cause may be that another node has finished, and is removing them.
            raise

    def _play_round(self, round_number: int) -> bool:
        """Returns whether it was the last."""
        setup = self._setup
        plan = self._agree_on_plan(round_number)
        try:
            for save in plan.saves:
                self._carry_out(save, round_number)
        except _PlanFailed:
            return False
        silent = sorted(set(range(setup.nodes)).difference(plan.nodes))
        if silent and setup.node not in silent:
            problem = f"nothing was heard from the agent of node {listed(silent)}"
            self._watcher.settle(problem if self._is_unfinished() else None)
            started = time.monotonic()
            while self._read_marks().latest_round == round_number:
                _nap(since=started)
            self._watcher.unsettle()
        return not silent

    def _is_unfinished(self) -> bool:
        """Whether the newest save that this node has a part of could still be committed."""
        summaries = (copy.summary for copy in self._copies)
        newest = max(summaries, key=lambda summary: summary.attempt.number, default=None)
        return newest is not None and lineage_now(self._run, newest) is not None

    def _remove_marks(self) -> None:
        """Only at the end. While the job's mark is there, a restart may take a save from a silent node's disk."""
        self._busy_mark.await_renewal()
        self._release_new_names(up_to=float("inf"))
        # On every node: another may have left a mark since, or begun a round.
        self._run.unmark(self._setup.job)

    # Agreeing on a plan

    def _agree_on_plan(self, round_number: int) -> RescuePlan:
        run, setup = self._run, self._setup
        if setup.nodes == 1:
            return plan_rescue(run, {0: self._offer()})
        path = plan_path(setup.job, round_number)
        if round_number not in self._marks.plans:
            run.create(offer_path(setup.job, round_number, setup.node), records.encode(self._offer()))
            if nodes := self._await_offers(round_number):
                offers = read_offers(run, setup.job, round_number, nodes)
                run.create(path, records.encode(plan_rescue(run, offers)))
        return records.decode(run.get(path, records.COMMIT_LIMIT), RescuePlan)

    def _offer(self) -> Offer:
        summaries = [copy.summary for copy in self._copies]
        own = {summary.attempt.number for summary in summaries if summary.node == self._setup.node}
        return Offer(
            parts=[part for part in summaries if (part.attempt, part.node) not in self._unusable],
            failed=sorted(number for number in own if self._shelf.may_have_failed(number)),
        )

    def _await_offers(self, round_number: int) -> set[int] | None:
        """Wait until it falls to this node to plan, and give the nodes to plan with. `None` if another has."""
        started = news_at = time.monotonic()
        last_news = None
        while round_number not in (marks := self._read_marks()).plans:
            offering = marks.offers.get(round_number, set()) | {self._setup.node}
            # A node that is still writing for an earlier round will make its offer afterwards.
            news = (offering, {node: count for node, count in marks.busy.items() if node not in offering})
            if news != last_news:
                last_news, news_at = news, time.monotonic()
            if time.monotonic() - news_at >= self._delay_before_planning(offering):
                return offering
            _nap(since=started)
        return None

    def _delay_before_planning(self, offering: set[int]) -> float:
        """The lowest node that has offered makes the plan. The others step in only if it has died since."""
        for_silent_nodes = 0 if len(offering) == self._setup.nodes else _SILENCE
        return for_silent_nodes if self._setup.node == min(offering) else for_silent_nodes + _SILENCE

    # Carrying it out

    def _carry_out(self, save: PlannedSave, round_number: int) -> None:
        """Do this node's share, and return once the save is committed, or the run has gone on without it."""
        run, own_node = self._run, self._setup.node

        def is_over() -> bool:
            return lineage_now(run, save.summary) is None

        def is_written() -> bool:
            return len(published_manifests(run, str(save.attempt))) == save.summary.nodes

        if lineage := lineage_now(run, save.summary):
            self._end_own_write(save)
            for node in sorted(node for node, writer in save.writers.items() if writer == own_node):
                if node not in published_manifests(run, str(save.attempt)):
                    self._use_copies(save, node, partial(self._write, save, node, lineage))
            if save.committer == own_node:
                self._await(lambda: is_written() or is_over(), round_number)
                if is_written():
                    self._use_copies(save, save.summary.node, partial(self._commit, save))
            else:
                self._await(is_over, round_number)
        self._release_new_names(up_to=save.attempt.number)

    def _end_own_write(self, save: PlannedSave) -> None:
        """The write that was under way at the crash is waited for, unless the save has got a new name."""
        own = self._shelf.save(save.attempt.number)
        if own and save.is_renamed:
            own.stop_writing("The save is being written under another name.")
        elif own:
            own.await_write()

    def _use_copies(self, save: PlannedSave, node: int, work: Callable[[], None]) -> None:
        """Do some work with a node's parts. If another try with them would be in vain, others may have better."""
        self._read_marks()
        try:
            with on_progress(self.note_progress):
                work()
        except (CorruptError, AlreadyExistsError) as error:
            self._unusable[save.summary.attempt, node] = str(error)
            raise _PlanFailed from None
        self.achievements += 1

    def _write(self, save: PlannedSave, node: int, lineage: Lineage) -> None:
        by_rank = {
            copy.summary.rank: copy.summary for copy in self._parts_of(save) if copy.summary.node == node
        }
        summaries = [by_rank[rank] for rank in sorted(by_rank)]
        if not summaries or len(summaries) < summaries[0].node_size:
            raise _PlanFailed  # A restart has freed some since the offer.
        if save.is_renamed:
            self._new_names.add(save.attempt)
            self._run.mark(save.attempt.job)
        copies_of = partial(self._copies_of, save)
        write_node(self._run, save.attempt, summaries, copies_of, lineage, self._watcher.raise_if_interrupted)

    def _commit(self, save: PlannedSave) -> None:
        manifests = self._read_manifests(save)
        commit_snapshot(self._run, save.attempt, save.summary, partial(self._copies_of, save), manifests)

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

    def _release_new_names(self, *, up_to: float) -> None:
        """Once a save is committed, nobody commits an earlier one, under any name."""
        for attempt in sorted(self._new_names):
            if attempt.number <= up_to:
                self._run.unmark(attempt.job)
                self._new_names.remove(attempt)

    def _parts_of(self, save: PlannedSave) -> list[PartCopy]:
        return [copy for copy in self._copies if copy.summary.attempt == save.summary.attempt]

    def _copies_of(self, save: PlannedSave, rank: int) -> list[PartCopy]:
        return [copy for copy in self._parts_of(save) if copy.summary.rank == rank]

    # Waiting

    def _await(self, is_ready: Callable[[], bool], round_number: int) -> None:
        """Wait for the other nodes, for as long as they keep to the plan and show that they are at work."""
        started = moved_at = time.monotonic()
        while True:
            busy_before = self._marks.busy
            marks = self._read_marks()
            if is_ready():
                return
            if marks.latest_round > round_number:
                raise _PlanFailed
            if marks.busy != busy_before:
                moved_at = time.monotonic()
            elif time.monotonic() - moved_at > self._patience:
                self._patience *= 2
                raise _PlanFailed
            _nap(since=started)

    def _read_marks(self) -> RescueMarks:
        self._watcher.raise_if_interrupted()
        marks = RescueMarks(self._run.marks(self._setup.job))
        if not marks.has_started:
            raise _CalledOff
        if marks.busy != self._marks.busy:
            self._watcher.note_progress()
        self._marks = marks
        return marks


def _nap(*, since: float) -> None:
    """The longer a wait has lasted, the less often it asks the storage."""
    time.sleep(min(0.01 + (time.monotonic() - since) / 10, 1))
