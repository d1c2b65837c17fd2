"""The last phase of a save: all ranks report, rank 0 commits, and all learn how it went."""

import time
from contextlib import AbstractContextManager, nullcontext
from datetime import UTC, datetime
from typing import Any

from ckptio import errors, events
from ckptio.distributed.world import World
from ckptio.errors import (
    AlreadyExistsError,
    CheckpointError,
    CoordinationError,
    StorageError,
    TornSnapshotError,
)
from ckptio.format.names import Attempt
from ckptio.format.records import Commit, Parent
from ckptio.listeners import Listeners
from ckptio.log import log
from ckptio.retention.policy import abandoning_steps
from ckptio.saving.failures import Failures
from ckptio.saving.in_flight import InFlightSave, SaveStatus
from ckptio.saving.outage import Outage
from ckptio.saving.pruner import Pruner
from ckptio.saving.stalls import BlockingPatience
from ckptio.store.catalog import CheckpointInfo
from ckptio.store.commit import Lineage, blaming_concurrent_writers, commit_nodes
from ckptio.store.inventory import Inventory
from ckptio.store.run import Run
from ckptio.store.write.manifests import Published
from ckptio.threads import on_progress


class Committer:
    """Commits a job's saves, one at a time and in order.

    `commit` and `finalize` run on the commit thread, or on the training thread for a blocking save. The training
    thread calls `follow` only while no save is in flight.
    """

    def __init__(
        self,
        run: Run,
        world: World,
        inherited: list[int],
        pruner: Pruner | None,
        outage: Outage,
        listeners: Listeners,
    ) -> None:
        """`inherited` are the commits that were there before this job. Only rank 0 has a `pruner`."""
        self.lineage = Lineage(head=max(inherited, default=0))
        """What the next commit follows."""
        self.metadata: dict[str, Any] = {}
        """What each commit records, like `parent`."""
        self.parent: Parent | None = None
        self.failures = Failures()
        self.outage = outage
        self.channel = world.channel("commit")
        self._run = run
        self._world = world
        self._pruner = pruner
        self._listeners = listeners
        self._has_ignored_commits = bool(inherited)
        """Whether the run has checkpoints, and the job has not said which of them it goes on from."""
        self._patience = BlockingPatience()

    def follow(self, lineage: Lineage, *, renews_marks: bool = True) -> None:
        """The state now is that of a commit, of a snapshot, or of neither. The run's folder may have been emptied."""
        self.lineage = lineage
        self._has_ignored_commits = False
        if self._pruner and renews_marks:
            self._pruner.after_resume()

    def inherit(self, commit: Commit) -> None:
        """A dead job's save has been committed, before this job has resumed or saved."""
        self.lineage = Lineage(head=commit.sequence)
        self._has_ignored_commits = True

    def before_save(self, step: int, *, is_scheduled: bool) -> None:
        """On rank 0, on the training thread."""
        assert self._pruner is not None
        if self._has_ignored_commits:
            if is_scheduled and self._patience.is_stalled:
                raise StorageError(f"{self._run.url} has not been listed yet: the storage does not answer.")
            with self._patience.next_try().in_force() if is_scheduled else nullcontext():
                self._go_on_without_resume(step)
        self._pruner.before_save()

    def _go_on_without_resume(self, step: int) -> None:
        assert self._pruner is not None
        commits = Inventory.of(self._run).present
        ahead = [commit for commit in commits if commit.step >= step]
        if ahead:  # A job that forgot to resume must not prune the real run.
            log.warning(
                "Saving step %d, though %s holds step %d and resume() was not called. The earlier "
                "checkpoints stay, but the next resume() continues from this job's.",
                step,
                self._run.url,
                ahead[-1].step,
            )
            self._pruner.spare_up_to(self.lineage.head)
        self.follow(Lineage(self.lineage.head, abandoning_steps(commits, step)))

    def commit(self, save: InFlightSave) -> None:
        """Once this rank's node has written, or failed to. Sets `save.commit` or `save.error`, on all ranks alike."""
        try:
            with self.channel.exchange(f"the commit of step {save.step}") as exchange:
                with self._blaming_concurrent_writers(save):
                    if save.error:
                        raise save.error
                assert save.manifest is not None
                manifests = exchange.gather(save.manifest, Published)
                commit = self._write_commit(save, manifests) if exchange.leads else None
                save.commit = exchange.broadcast(commit, Commit)
        except Exception as error:
            save.error = error
        else:
            self.lineage = Lineage.after(save.commit)

    def _write_commit(self, save: InFlightSave, manifests_by_rank: list[Published]) -> Commit:
        assert self._pruner is not None and save.pending_commit is not None
        with on_progress(self._world.storage_pulse.beat):
            self._pruner.before_commit()
        save.move_to(SaveStatus.COMMITTING)
        if not save.pending_commit.imported:  # An import holds up no training.
            save.pending_commit.blocked = save.blocked
        manifests = [manifests_by_rank[ranks[0]] for ranks in self._world.nodes]
        with self._blaming_concurrent_writers(save), on_progress(self._world.storage_pulse.beat):
            return commit_nodes(self._run, save.pending_commit, manifests, self.lineage)

    def _blaming_concurrent_writers(self, save: InFlightSave) -> AbstractContextManager[None]:
        """One rank of each node looks. The others would only wait a second time for a storage that is away."""
        if self._world.rank != self._world.node_ranks[0]:
            return nullcontext()
        return blaming_concurrent_writers(self._run, save.attempt, self.lineage, save.started)

    def finalize(self, save: InFlightSave) -> None:
        """After `commit`: tell the listeners, start the pruning, and complete the future."""
        if save.commit is None:
            if self._pruner:
                self._pruner.after_failure(save.attempt, hopeless=_is_hopeless(save))
            self.fail(save)
            return
        info = self._announce(save.commit, save.number)
        if self._pruner:
            with on_progress(self._world.storage_pulse.beat):
                self._pruner.after_commit(save.commit)
        save.succeed(info)

    def _announce(self, commit: Commit, number: int) -> CheckpointInfo:
        info = CheckpointInfo.of(self._run.url, commit)
        outage_seconds = self.outage.note_commit(number)
        if outage_seconds and self._world.rank == 0:
            log.warning("Saves succeed again, after %.0f s.", outage_seconds)
        self._listeners.emit(events.SaveCommitted(commit.step, info))
        return info

    def describe_snapshot(self, save: InFlightSave) -> CheckpointInfo:
        return CheckpointInfo(
            step=save.step,
            url=self._run.url,
            sequence=None,
            time=datetime.now(UTC),
            size=save.size,
            world_size=self._world.size,
            blocked=save.blocked,
            elapsed=time.time() - save.started,
            metrics=save.metrics,
            source="memory",
            metadata=self.metadata,
            parent=self.parent,
        )

    def fail(self, save: InFlightSave) -> None:
        """End a save with its error. A snapshot's failure comes here from the thread that staged it."""
        assert save.error is not None
        save.fail(self.report(save.attempt, save.error, durable=save.durable, is_scheduled=save.is_scheduled))

    def report(
        self, attempt: Attempt, cause: Exception, *, durable: bool, is_scheduled: bool
    ) -> CheckpointError:
        """Tell of a failed save. Either the next call raises its error, or training goes on and tries again."""
        error = cause
        if not isinstance(error, CheckpointError):
            error = errors.rebuild(*errors.describe(cause))
            error.__cause__ = cause
        may_pass = is_scheduled and self.outage.may_pass(error)
        # A torn snapshot is ckptio's own doing, and must not end the job.
        will_raise = not (may_pass or isinstance(error, TornSnapshotError))
        self._listeners.emit(events.SaveFailed(attempt.step, error, will_raise))
        if will_raise:
            self.failures.add(attempt.number, error, is_urgent=is_scheduled)
        elif durable:
            self.outage.note_failure(attempt.step, attempt.number, error)
        return error

    def wants_save(self) -> bool:
        """Whether `maybe_save` should not wait until a save is due: to try again, or to raise. For any thread."""
        return self.outage.wants_save() or self.failures.has_urgent

    def adopt(self, commit: Commit | None, number: int) -> None:
        """The save that the job has resumed is committed, or an earlier one of the dead job's."""
        if commit:
            self.lineage = Lineage.after(commit)
            self._announce(commit, number)

    def discard(self, save: InFlightSave) -> None:
        """Delete the files of a blocking save whose write was interrupted. Without this rank, it cannot commit.

        The interrupt itself is what the user gets, so the next save does not raise this one's error.
        """
        assert isinstance(save.error, CheckpointError)
        self._listeners.emit(events.SaveFailed(save.step, save.error))
        if self._pruner:
            self._pruner.after_failure(save.attempt, hopeless=True)

    def flush(self) -> None:
        self.channel.flush()


def _is_hopeless(save: InFlightSave) -> bool:
    """Whether nobody can commit a failed save any more."""
    if isinstance(save.error, CoordinationError):  # After a lost rank, the agents may yet commit it.
        return False
    may_have_landed = save.status is SaveStatus.COMMITTING and not isinstance(save.error, AlreadyExistsError)
    return not may_have_landed
