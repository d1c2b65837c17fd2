"""Take over a dead job's last saves: let the resume read them, and commit them behind training."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from ckptio.distributed.channel import Channel
from ckptio.distributed.world import World
from ckptio.errors import AccessDeniedError, CorruptError
from ckptio.format.names import Attempt
from ckptio.format.records import Commit
from ckptio.log import log
from ckptio.saving.committer import Committer
from ckptio.saving.nearby import Uncommitted
from ckptio.saving.search import OrphanedAgents, search
from ckptio.store.run import Run
from ckptio.store.write.manifests import Published
from ckptio.threads import on_progress
from ckptio.tiers.choice import FoundSave, commit_of, worth_committing
from ckptio.tiers.disk import remove_dead_jobs
from ckptio.tiers.snapshot import commit_snapshot, write_node


class Recovery:
    """The dead job's agents and files keep its saves until this job has committed them, or has a newer one.

    So nothing is lost if this job dies too. All ranks make the same calls on the training thread, but for
    `after_save`, and for the work that `commit_behind` gives.
    """

    def __init__(self, run: Run, world: World, what: str, local_dir: str | None) -> None:
        self.is_pending = True
        """Whether the job has yet to resume or save."""
        self.on_let_go: Callable[[], None] = lambda: None
        """Called, on any thread, once memory has been freed."""
        self._run = run
        self._world = world
        self._local_dir = local_dir
        self._orphans = OrphanedAgents(run, world.job)
        self._is_behind = False
        """Whether the job has resumed one of the saves, and has made none of its own since."""

        self._lock = threading.Lock()
        """Guards the attributes below."""
        self._has_resumed_snapshot = False
        self._is_superseded = False
        """Whether the storage has that snapshot, or this job has a save of its own."""
        self._is_committing = False
        self._is_being_read = False
        self._has_let_go = False
        self._has_cleared_disk = False
        try:
            self.nearby = search(run, world, what, self._orphans, local_dir)
        except BaseException:
            self._orphans.give_back()
            raise
        self._lineages = {each.save.attempt: each.lineage for each in self.nearby.uncommitted}

    # A resume

    def can_serve_resume(self, what: str) -> bool:
        """Whether a resume of the newest step can read `nearby` as it is, with no commit first."""
        if self.is_pending:  # The choice among diverged saves is the catalog's, so they are committed first.
            return not any(each.save.summary.diverged for each in self.nearby.uncommitted)
        if not self._is_behind:
            return False
        with self._lock:  # A trainer may resume twice, and must not wait for the upload either.
            self._is_being_read = not self._has_let_go
        with self._world.main.exchange(what) as exchange:
            return exchange.broadcast(all(exchange.gather(self._is_being_read, bool)), bool)

    def commit_behind(
        self, resumed: Uncommitted, committer: Committer, new_attempt: Callable[[int], Attempt]
    ) -> Callable[[], None]:
        """Gives the work that commits the resumed save, and the dead job's saves to storage before it."""
        saves = worth_committing(self._saves_up_to(resumed))
        attempts = [new_attempt(save.attempt.step) for save in saves]
        self.is_pending = False
        self._is_behind = self._has_resumed_snapshot = self._is_committing = True
        self.nearby.uncommitted = [resumed]
        self.nearby.keep_only({save.attempt for save in saves})
        for lease in self._orphans.leases:
            lease.narrow({save.attempt for save in saves})
        committer.outage.last_write = ended = Future[None]()
        return partial(self._commit_behind, saves, attempts, committer, ended)

    def _commit_behind(
        self,
        saves: Sequence[FoundSave],
        attempts: Sequence[Attempt],
        committer: Committer,
        ended: Future[None],
    ) -> None:
        is_safe = False
        try:
            for save, attempt in zip(saves, attempts, strict=True):
                try:
                    committer.adopt(self._commit(committer.channel, save, attempt), attempt.number)
                    is_safe = save is saves[-1]
                except AccessDeniedError as error:  # This job may only be reading the run.
                    log.warning("Step %d is left to the last job's agents to commit. %s", attempt.step, error)
                    self._has_let_go = self._has_cleared_disk = True
                    self._orphans.give_back()
                    return
                except Exception as error:
                    committer.report(attempt, error, durable=True, is_scheduled=True)
            if is_safe:
                self._retire(saves[-1])
        finally:
            self._is_superseded |= is_safe
            self._is_committing = False
            self.let_go()
            ended.set_result(None)

    def end_resume(self) -> None:
        self._is_being_read = False
        if not self.is_pending:
            self.let_go()

    # Any other start

    def commit_now(self, new_attempt: Callable[[int], Attempt]) -> Commit | None:
        """Commit what the rescue would, and return the last commit. A damaged save gives way to the one before."""
        self._is_behind = self._is_being_read = False
        if not self.is_pending or not self.nearby.uncommitted:
            return None
        saves = self._saves_up_to(self.nearby.uncommitted[0])
        newest = saves[-1]
        commit = None
        while wanted := worth_committing(saves):
            save = wanted[0]
            try:
                commit = self._commit(self._world.main, save, new_attempt(save.attempt.step)) or commit
                saves = [later for later in saves if later.attempt.number > save.attempt.number]
            except CorruptError as error:
                log.warning("%s", error)
                saves = [other for other in saves if other is not save]
        self._retire(newest)
        self.nearby.uncommitted = []
        return commit

    def _saves_up_to(self, newest: Uncommitted) -> list[FoundSave]:
        """The whole saves of its job, oldest first."""
        last = newest.save.attempt
        saves = (each.save for each in reversed(self.nearby.uncommitted))
        return [save for save in saves if save.attempt.job == last.job and save.attempt.number <= last.number]

    def _commit(self, channel: Channel, save: FoundSave, attempt: Attempt) -> Commit | None:
        """Write a save under a name of this job's, since the dead job's agents may have begun to write it."""
        run, world = self._run, self._world
        copies_of = partial(self.nearby.copies_of, save)
        what = f"the commit of step {attempt.step}"
        lineage = self._lineages[save.attempt]
        with on_progress(world.storage_pulse.beat), channel.exchange(what) as exchange:
            written = {
                node: write_node(run, attempt, list(map(save.summary_of, ranks)), copies_of, lineage)
                for node, ranks in save.ranks_by_node().items()
                if self._writer_of(save, node, ranks) == world.rank
            }
            by_node: dict[int, Published] = {}
            for of_one_rank in exchange.gather(written, dict[int, Published]):
                by_node |= of_one_rank
            commit = None
            if exchange.leads:
                manifests = [by_node[node] for node in sorted(by_node)]
                commit = commit_snapshot(run, attempt, save.summary_of(0), copies_of, manifests)
                commit = commit or commit_of(run, save.summary)
            return exchange.broadcast(commit, Commit | None)

    def _writer_of(self, save: FoundSave, node: int, ranks: list[int]) -> int:
        """The rank that writes the files of one of the dead job's nodes. It is on a node that holds most of them."""
        counts = save.holders_of(ranks)
        holders = sorted(holder for holder, count in counts.items() if count == max(counts.values()))
        holder = node if node in holders else holders[node % len(holders)]
        its_ranks = self._world.nodes[holder]
        return its_ranks[node % len(its_ranks)]

    def _retire(self, save: FoundSave) -> None:
        """Remove the dead job's marks. That calls off the rescue on the nodes that this job does not have."""
        if self._world.rank == 0:
            self._run.unmark(save.attempt.job)

    # Letting go

    @property
    def has_more_to_free(self) -> bool:
        return not self._has_cleared_disk

    def after_save(self, future: Future[Any]) -> None:
        """Once a save of this job has ended well, the dead job's are of no more use. Any thread may call it."""
        if not future.exception():
            self.let_go(is_superseded=True)

    def let_go(self, *, is_superseded: bool = False) -> None:
        """Free the dead jobs' memory, unless it is still needed. Their files stay until they are superseded."""
        self.is_pending = False
        with self._lock:
            self._is_superseded |= is_superseded
            is_needed = self._has_resumed_snapshot and not self._is_superseded
            if is_needed or self._is_committing or self._is_being_read:
                return
            must_free = not self._has_let_go
            must_clear = self._is_superseded and not self._has_cleared_disk
            self._has_let_go = True
            self._has_cleared_disk |= must_clear
        if must_free:
            held_memory = bool(self._orphans.leases)
            self.nearby.close()
            self._orphans.dismiss()
            if held_memory:
                self.on_let_go()
        if must_clear and self._local_dir and self._world.rank == self._world.node_ranks[0]:
            remove_dead_jobs(self._local_dir, self._run.url, self._world.job, self._run.timeout)

    def close(self) -> None:
        """Whatever has not been let go of stays with the dead job's agents, who take up their rescue again."""
        self._has_let_go = self._has_cleared_disk = True
        self.nearby.close()
        self._orphans.give_back()
