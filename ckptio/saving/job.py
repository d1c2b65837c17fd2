"""The life cycle of a job that writes to a run: start, save any number of times, and end.

`Checkpointer`, the DCP writer and `ckptio import` each are one such job.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, NamedTuple, Self

from ckptio.distributed.channel import Channel
from ckptio.distributed.world import World
from ckptio.errors import CheckpointError, CoordinationError
from ckptio.listeners import Listeners
from ckptio.log import log
from ckptio.retention.collector import GarbageCollector
from ckptio.retention.policy import Policy
from ckptio.saving import stalls, start
from ckptio.saving.background import BackgroundOptions, BackgroundPath
from ckptio.saving.blocking import BlockingPath
from ckptio.saving.committer import Committer
from ckptio.saving.failures import Failure, oldest
from ckptio.saving.in_flight import SaveFuture
from ckptio.saving.nearby import NearbySaves, UncommittedSave
from ckptio.saving.node_agent import NodeAgent
from ckptio.saving.outage import DEFAULT_LIMIT, LostSave, Outage
from ckptio.saving.pruner import Pruner
from ckptio.saving.recovery import Recovery
from ckptio.saving.saver import Saver
from ckptio.saving.search import own_saves
from ckptio.saving.write_path import WritePath
from ckptio.store.commit import Lineage
from ckptio.store.run import Run
from ckptio.store.writers import Writer
from ckptio.threads import giving_up_after


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """What a job takes from the user's options. The defaults give blocking saves, and keep every checkpoint."""

    writer: Writer
    policy: Policy = field(default_factory=Policy)
    incremental: bool = False
    autoresume: bool = True
    background: bool = False
    snapshots: bool = False
    replicas: int | None = None
    local_dir: str | None = None
    late_copy: bool = True
    outage_limit: float = DEFAULT_LIMIT
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """For the agents."""
    metadata: dict[str, Any] = field(default_factory=dict)


class _Unraised(NamedTuple):
    """What a rank has yet to raise."""

    failure: Failure | None
    lost: LostSave | None


class Job:
    """One rank's part of a job. All ranks make the same calls, on the training thread."""

    def __init__(self, run: Run, world: World, what: str, options: JobOptions, listeners: Listeners) -> None:
        """Start the job. `what` names the user's call, for messages."""
        self._run = run
        self._world = world
        self._listeners = listeners
        self._has_drained = False
        self._has_finished = False
        self._own_saves: NearbySaves | None = None
        self._mark = start.JobMark(run, world)

        try:
            self._recovery = Recovery(run, world, what, options.local_dir)
            opened, agent = self._start(what, options)
        except BaseException:
            listeners.close()
            raise
        self.is_new_run = self._is_new(opened)
        self._agent = agent
        self.has_agent = agent is not None

        self.pruner = None
        if world.rank == 0:
            self.pruner = Pruner(
                GarbageCollector(run, world.job, options.incremental), options.policy, listeners, run.timeout
            )
        self.outage = Outage(options.outage_limit)
        self.committer = Committer(run, world, opened.inherited, self.pruner, self.outage, listeners)
        self.committer.metadata = options.metadata
        self.blocking_path = BlockingPath(run, world, self.committer)
        self.write_path: WritePath = self.blocking_path
        if agent:
            background = BackgroundOptions(
                snapshots=options.snapshots,
                replicas=options.replicas,
                has_local_dir=bool(options.local_dir),
                late_copy=options.late_copy,
                # Another job may have committed the saves that were found, and removed their marks, since the search.
                earlier_jobs=tuple(sorted({*opened.earlier_jobs, *self._recovery.jobs_with_saves})),
            )
            self.write_path = BackgroundPath(
                world, agent, self.committer, listeners, self.blocking_path, background
            )
        self.saver = Saver(world, options.writer, self.write_path, self.committer, listeners)
        self._recovery.on_freed_memory = self.saver.note_freed_memory
        self._recovery.nearby.commit_first = self._commit_recovered

    def _start(self, what: str, options: JobOptions) -> tuple[start.OpenedRun, NodeAgent | None]:
        run, world = self._run, self._world
        wishes = start.Wishes(
            autoresume=options.autoresume,
            agent_options=options.storage_options if options.background else None,
            replicas=options.replicas,
            local_dir=options.local_dir,
        )
        dead_job = next((found.save.attempt.job for found in self._recovery.nearby.uncommitted), None)
        try:
            opened = start.open_run(run, world, what, wishes, self._mark, dead_job)
        except BaseException:
            self._recovery.close()
            raise
        try:
            with world.main.exchange(what):
                if opened.marked_job == world.job:
                    start.check_shared(run, world)
            if options.background and opened.may_use_agents:
                will_resume = not self._is_new(opened)
                agent = NodeAgent(
                    run,
                    world,
                    what,
                    options.storage_options,
                    options.local_dir,
                    opened.marked_job,
                    will_resume=will_resume,
                )
                return opened, agent
            return opened, None
        except BaseException:
            self._recovery.close()
            if world.rank == 0:
                run.unmark(world.job)
            raise

    def _is_new(self, opened: start.OpenedRun) -> bool:
        return not (opened.inherited or self._recovery.nearby.uncommitted)

    # Saving

    def before_save(self) -> None:
        """A job that saves without a resume first commits the last job's saves, as its agents would have."""
        self._mark.leave()  # Without it, no restart would take this job's snapshots.
        try:
            if self._recovery.is_pending:
                self._commit_recovered()
        except CheckpointError as error:
            if not self.outage.may_pass(error):
                raise
            log.warning("The last job's saves could not be committed. %s", error)
        self._recovery.before_save()

    def after_save(self, future: SaveFuture | None) -> None:
        if future:
            self._recovery.after_save(future)

    def _commit_recovered(self, step: int | None = None) -> None:
        if self._recovery.is_pending and self._recovery.nearby.uncommitted:
            self._mark_together(self._world.main)
        self._recovery.commit_now(self.committer, self.saver.next_attempt, step)

    def _mark_together(self, channel: Channel) -> None:
        """Before any rank writes, or `ckptio gc` would take its files for orphans."""
        channel.ask_leader("the job's mark", self._mark.leave)

    def wait(self) -> None:
        """Wait for this rank's saves and for the pruning, and raise a failure. A rank may call this alone."""
        self._drain()
        self._listeners.drain()
        self.committer.failures.raise_once(self.committer.failures.oldest_unraised())
        lost = self.outage.lost
        if lost and not lost.was_put_off:  # Else it has not begun, and the next `maybe_save` makes up for it.
            self.outage.raise_once(lost)

    def wait_together(self, what: str, save_again: Callable[[], object] | None = None) -> None:
        """Wait for the saves and for the other ranks. If a save has failed on any of them, all raise.

        If the last due save has not been committed, a later snapshot is committed in its place. Failing that,
        `save_again` is called.
        """
        unraised = self._meet(what)
        if lost := unraised.lost:
            self.write_path.commit_newest_snapshot(lambda snapshot: snapshot.number > lost.number)
            unraised = self._meet(what)
        if unraised.lost and save_again:
            save_again()
            unraised = self._meet(what)
        self._raise(unraised)

    def _meet(self, what: str) -> _Unraised:
        """Wait for the saves and for the other ranks. All get the same answer."""
        with self._world.main.exchange(what) as exchange:
            self.write_path.pause()
            self._drain()
            own = _Unraised(self.committer.failures.oldest_unraised(), self.outage.lost)
            by_rank = exchange.gather(own, _Unraised)
            lost_saves = [each.lost for each in by_rank if each.lost]
            lost = min(lost_saves, key=lambda lost: lost.was_raised, default=None)
            return exchange.broadcast(_Unraised(oldest(each.failure for each in by_rank), lost), _Unraised)

    def _raise(self, unraised: _Unraised) -> None:
        self.committer.failures.raise_once(unraised.failure)
        self.outage.raise_once(unraised.lost)

    def _drain(self) -> None:
        self.write_path.drain()
        if self.pruner:
            self.pruner.drain()

    # Resuming

    def before_resume(self, what: str, step: int | None) -> NearbySaves:
        """Bring the saves to an end, and give those that the resume may read from memory or from the disks."""
        self.write_path.pause()
        found = self._recovery.begin_resume(what)
        # The choice of a step, or among diverged saves, is the catalog's. For that they are committed first.
        if found and step is None and not any(each.save.summary.diverged for each in found.uncommitted):
            return found
        self._meet(what)
        self.write_path.commit_newest_snapshot(lambda snapshot: step in (None, snapshot.step))
        self.write_path.forget_snapshots()
        self._raise(self._meet(what))
        self._commit_recovered(step)
        if found:
            return found
        address = self.write_path.agent_with_saves()
        self._own_saves = own_saves(self._world, what, address) if address else NearbySaves(self._world)
        return self._own_saves

    def after_resume(self, lineage: Lineage, snapshot: UncommittedSave | None = None) -> None:
        """`lineage` says which commits the restored state descends from. It may be that of a dead job's `snapshot`."""
        recovery = self._recovery
        if snapshot is None:
            self._mark.leave()
            self.committer.follow(lineage)
            self.outage.forget()
            recovery.pass_over()
        elif recovery.is_pending:
            self.committer.follow(lineage, renews_marks=False)
            commit = recovery.commit_behind(snapshot, self.committer, self.saver.next_attempt)

            def mark_and_commit() -> None:
                with suppress(CoordinationError):  # The commit meets that too, and reports it.
                    self._mark_together(self.committer.channel)
                commit()

            self.write_path.run_in_turn(mark_and_commit)

    def end_resume(self) -> None:
        """Whether it has succeeded or not."""
        self._recovery.end_resume()
        if self._agent:
            self._agent.client.hurry()
        if self._own_saves:
            self._own_saves.close()
            self._own_saves = None

    # The end

    def finish(self, cause: BaseException | None) -> None:
        """The first half of the end: wait for the saves, and unless `cause` ends the job, for the other ranks.

        A job that does not get that far counts as crashed: its agents commit the newest snapshot, and stay for
        a restart. So does one whose last due save is lost.
        """
        if isinstance(cause, SystemExit) and not cause.code:
            cause = None
        self.write_path.before_end()
        try:
            if cause is not None:
                self._has_drained = self._drain_while_moving()
                return
            self._drain()
            self._has_drained = True
            self.wait_together("close()")
            self._has_finished = self.outage.lost is None
        except BaseException as error:
            # A failed save, which all ranks raise together, is no crash.
            is_shared = isinstance(error, CheckpointError) and not isinstance(error, CoordinationError)
            self._has_finished = self._has_drained and is_shared and self.outage.lost is None
            cause = error
            raise
        finally:
            if not self._has_finished and cause is not None:
                reason = f"Rank {self._world.rank} has stopped with {type(cause).__name__}."
                self._world.main.abort(reason)
                if not self._has_drained:
                    self._world.end_waits(reason)

    def _drain_while_moving(self) -> bool:
        """A node may be lost, or the storage away. Waiting for them would hide the exception that ends the job."""
        return self.write_path.drain_while_moving() and (
            not self.pruner or self.pruner.drain(stalls.PATIENCE)
        )

    def release(self) -> None:
        """The second half, which must follow even if `finish` has raised: stop the threads and the agent."""
        world = self._world
        self.committer.flush()
        if self.pruner:
            self.pruner.close(finished=self._has_finished, wait=self._has_drained)
        if world.rank == 0 and (self._has_finished or not self.has_agent):  # A rescue needs the mark.
            with nullcontext() if self._has_finished else giving_up_after(stalls.PATIENCE):
                self._run.unmark(world.job)
        self._recovery.close(finished=self._has_finished)
        self.write_path.close(finished=self._has_finished, wait=self._has_drained)
        world.main.flush()
        self._listeners.close()

    def __enter__(self) -> Self:
        """For a job that does not resume."""
        try:
            self.before_save()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self.finish(error)
        finally:
            self.release()
