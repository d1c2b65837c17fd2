"""Take over dead jobs' last saves: let the resume read them, commit them behind training, and then free them."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from enum import Enum, auto
from typing import Any, NamedTuple

from ckptio.distributed.world import World
from ckptio.errors import AccessDeniedError, CorruptError
from ckptio.format.names import Attempt
from ckptio.log import log
from ckptio.saving.committer import Committer
from ckptio.saving.found_commit import commit_found_save
from ckptio.saving.nearby import NearbySaves, UncommittedSave
from ckptio.saving.search import OrphanedAgents, newer_than_commits, search
from ckptio.store.commit import Lineage
from ckptio.store.run import Run
from ckptio.threads import start_thread
from ckptio.tiers.choice import worth_committing
from ckptio.tiers.disk import remove_dead_jobs

NewAttempt = Callable[[int], Attempt]
"""Gives the job's next attempt, for a step."""


class RecoveryStatus(Enum):
    """Where a rank stands with what the dead jobs have left.

        FOUND -+-> COMMITTING -+-----------------------------+-> FREED
               |               '-> HOLDING -+----------------+
               '----------------------------+-> PASSED_OVER -'

    The dead jobs' agents and files keep the saves until FREED. So nothing is lost if this job dies too.
    """

    FOUND = auto()
    """The job has neither resumed nor saved."""
    COMMITTING = auto()
    """It has resumed one of the saves, and the commit thread is writing that."""
    HOLDING = auto()
    """That has failed, so the job's state rests on these copies until it has a save of its own."""
    PASSED_OVER = auto()
    """It goes on from an older state. Until it has a save of its own, a job with other nodes may want them."""
    FREED = auto()
    """The storage has all that is of use, or the job has a save of its own."""
    CLOSED = auto()
    """The job has ended, which it may in any status."""


_AT_REST = (RecoveryStatus.FOUND, RecoveryStatus.HOLDING)
_READABLE = (*_AT_REST, RecoveryStatus.COMMITTING)


class _Refreshed(NamedTuple):
    """What rank 0 tells all."""

    have_status: bool
    uncommitted: list[tuple[Attempt, Lineage]]


class Recovery:
    """All ranks make the same calls on the training thread, but for the work that `commit_behind` gives.

    Other threads change the status too. So it may differ between ranks for a moment, and they ask each other.
    """

    def __init__(self, run: Run, world: World, what: str, local_dir: str | None) -> None:
        self.on_freed_memory: Callable[[], None] = lambda: None
        """Called on another thread."""
        self._run = run
        self._world = world
        self._local_dir = local_dir
        self._orphans = OrphanedAgents(run, world.job)
        self._has_saved = False
        """Whether the job has begun a save of its own."""
        self._is_superseded = False
        """Whether one has ended well."""
        self._status = RecoveryStatus.FOUND
        self._changing = threading.Lock()
        """Held to change the status."""
        self._reading = threading.RLock()
        """Held throughout a resume, so that `nearby` is not closed under it."""
        self._freeing: threading.Thread | None = None
        try:
            self._findings, self.nearby = search(run, world, what, self._orphans, local_dir)
        except BaseException:
            self._orphans.give_back()
            raise

    @property
    def is_pending(self) -> bool:
        """Whether the job has neither resumed nor saved. This is the same on all ranks."""
        return self._status is RecoveryStatus.FOUND

    @property
    def jobs_with_saves(self) -> set[str]:
        """The dead jobs that the search has found anything of."""
        return {save.attempt.job for save in self._findings.saves}

    # A resume

    def begin_resume(self, what: str) -> NearbySaves | None:
        """Gives the saves, if the resume may read them. They then stay open until `end_resume`."""
        self._reading.acquire()
        return self.nearby if not self._has_saved and self._refresh(what, _READABLE) else None

    def end_resume(self) -> None:
        with suppress(RuntimeError):  # It has failed before `begin_resume`.
            self._reading.release()

    def _refresh(self, what: str, statuses: Collection[RecoveryStatus]) -> bool:
        """Drop the saves that the storage has overtaken since the search. False if any rank has another status."""
        if not self._findings.saves:  # Then only the training thread has changed the status.
            return self._status in statuses
        saves = [found.save for found in self.nearby.uncommitted]
        with self._world.main.exchange(what) as exchange:
            have_status = all(exchange.gather(self._status in statuses, bool))
            uncommitted = newer_than_commits(self._run, saves) if exchange.leads else []
            refreshed = exchange.broadcast(_Refreshed(have_status, uncommitted), _Refreshed)
        self.nearby.set_uncommitted(refreshed.uncommitted)
        return refreshed.have_status

    # Committing behind training

    def commit_behind(
        self, resumed: UncommittedSave, committer: Committer, new_attempt: NewAttempt
    ) -> Callable[[], None]:
        """Gives the work that commits the resumed save, after the saves to storage that came before it."""
        from_resumed = self.nearby.uncommitted[self.nearby.uncommitted.index(resumed) :]
        wanted = _worth_committing(from_resumed)
        self.nearby.uncommitted = wanted[::-1]
        self._keep_only({found.save.attempt for found in wanted} | _fallbacks(from_resumed))
        self._move_to(RecoveryStatus.COMMITTING, [RecoveryStatus.FOUND])
        attempts = [new_attempt(found.save.attempt.step) for found in wanted]
        committer.outage.last_write = ended = Future[None]()

        def work() -> None:
            try:
                self._commit_in_turn(wanted, attempts, committer)
            finally:
                self._move_to(RecoveryStatus.HOLDING, [RecoveryStatus.COMMITTING])
                self._free_if_superseded()
                ended.set_result(None)

        return work

    def _commit_in_turn(
        self, wanted: list[UncommittedSave], attempts: list[Attempt], committer: Committer
    ) -> None:
        for found, attempt in zip(wanted, attempts, strict=True):
            try:
                commit = commit_found_save(
                    self._run, self._world, committer.channel, self.nearby, found, attempt
                )
            except AccessDeniedError as error:
                self._leave_to_agents(attempt.step, error)
                return
            except Exception as error:
                committer.report(attempt, error, durable=True, is_scheduled=True)
                continue
            committer.adopt(commit, attempt.number)
            if found is wanted[-1]:
                self._remove_marks(wanted)
                self._free([RecoveryStatus.COMMITTING])

    def _leave_to_agents(self, step: int, denial: AccessDeniedError) -> None:
        """This job may only be reading the run, so a denial is no failure of its own."""
        if self._world.rank == 0:
            log.warning("Step %d is left to the last job's agents, or a restart, to commit. %s", step, denial)
        self._orphans.give_back()

    # Committing first

    def commit_now(self, committer: Committer, new_attempt: NewAttempt, step: int | None = None) -> None:
        """Commit what the rescue would, and the save of `step`. A damaged save gives way to the one before.

        If all are damaged they stay in `nearby.uncommitted`, so that a resume does not take the run for new.
        """
        if not self._refresh("the commit of the last job's saves", _AT_REST):
            return
        left = self.nearby.uncommitted
        has_committed = False
        while wanted := _worth_committing(left, step):
            found = wanted[0]
            attempt = new_attempt(found.save.attempt.step)
            try:
                commit = commit_found_save(
                    self._run, self._world, self._world.main, self.nearby, found, attempt
                )
            except CorruptError as error:
                if self._world.rank == 0:
                    log.warning("%s", error)
                left = [other for other in left if other is not found]
            except AccessDeniedError as error:
                if step is None:
                    raise
                self._leave_to_agents(attempt.step, error)
                return
            else:
                if commit:
                    committer.inherit(commit)
                has_committed = True
                left = left[: left.index(found)]
        if has_committed:
            self._remove_marks(self.nearby.uncommitted)
            self.nearby.uncommitted = []

    def _remove_marks(self, committed: list[UncommittedSave]) -> None:
        """That calls off the dead jobs' rescue on the nodes that this job does not have."""
        if self._world.rank == 0:
            for job in {found.save.attempt.job for found in committed}:
                self._run.unmark(job)

    # Going on without them

    def pass_over(self) -> None:
        """The job goes on from a commit, or from none."""
        of_use = {found.save.attempt for found in self.nearby.uncommitted} | set(
            self._findings.whole_elsewhere
        )
        if not of_use:
            self._free(_AT_REST)
        elif self._move_to(RecoveryStatus.PASSED_OVER, _AT_REST):
            self._keep_only(of_use)
            self.nearby.close()
            self._orphans.give_back()

    def before_save(self) -> None:
        self._has_saved = True
        if self.is_pending:
            self.pass_over()

    def after_save(self, future: Future[Any]) -> None:
        """Once a save of this job has ended well, the dead jobs' are of no more use."""

        def note_end(future: Future[Any]) -> None:
            if not future.exception():
                self._is_superseded = True
                self._free_if_superseded()

        if not self._is_superseded:
            future.add_done_callback(note_end)

    def _free_if_superseded(self) -> None:
        if self._is_superseded:
            self._free([RecoveryStatus.HOLDING, RecoveryStatus.PASSED_OVER])

    # Freeing

    def _move_to(self, status: RecoveryStatus, allowed_from: Collection[RecoveryStatus]) -> bool:
        with self._changing:
            is_allowed = self._status in allowed_from
            if is_allowed:
                self._status = status
            return is_allowed

    def _keep_only(self, attempts: Collection[Attempt]) -> None:
        """Free the memory of all other saves, which the job needs for its own buffers."""
        self.nearby.keep_only(attempts)
        for lease in self._orphans.leases:
            lease.narrow(attempts)

    def _free(self, allowed_from: Collection[RecoveryStatus]) -> None:
        """Have a thread do it, since the agents take a moment to exit, and the disk to delete."""
        has_work = self._findings.saves or self._orphans.addresses
        if self._move_to(RecoveryStatus.FREED, allowed_from) and has_work:
            self._freeing = start_thread("ckptio-freeing", self._free_memory_and_disk)

    def _free_memory_and_disk(self) -> None:
        with self._reading:
            self.nearby.close()
        if self._orphans.addresses:
            self._orphans.dismiss()
            self.on_freed_memory()
        self._clear_disk(self.jobs_with_saves)

    def _clear_disk(self, jobs: Collection[str] | None) -> None:
        """`None` stands for all dead jobs."""
        world = self._world
        if self._local_dir and world.rank == world.node_ranks[0]:
            remove_dead_jobs(self._local_dir, self._run.url, world.job, self._run.timeout, only=jobs)

    def close(self, *, finished: bool = False) -> None:
        """What has not been freed stays with the dead jobs' agents, who take up their rescue again."""
        self._move_to(RecoveryStatus.CLOSED, list(RecoveryStatus))
        if self._freeing:
            self._freeing.join(None if finished else 1)
        self.nearby.close()
        self._orphans.give_back()
        if finished:
            # A script that only reads must spare the job that has died since the search.
            self._clear_disk(None if self._is_superseded else ())


def _fallbacks(best_first: list[UncommittedSave]) -> set[Attempt]:
    """The saves that would outlast the loss of a node which costs all better ones.

    The crash may have come before the best had its replicas. The acknowledged save must then stay.
    """
    fallbacks = set()
    fatal_nodes = best_first[0].save.sole_holders()
    for found in best_first[1:]:
        if not fatal_nodes <= found.save.sole_holders():
            fallbacks.add(found.save.attempt)
            fatal_nodes &= found.save.sole_holders()
    return fallbacks


def _worth_committing(best_first: list[UncommittedSave], step: int | None = None) -> list[UncommittedSave]:
    """Oldest first: what the rescue would commit, and the best save of `step`."""
    oldest_first = best_first[::-1]
    saves = [found.save for found in oldest_first]
    of_step = [save for save in saves if save.attempt.step == step]
    attempts = {save.attempt for save in [*worth_committing(saves), *of_step[-1:]]}
    return [found for found in oldest_first if found.save.attempt in attempts]
