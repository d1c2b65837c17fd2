"""A job's own retention: after each commit it prunes, and sweeps up after failed saves and dead jobs."""

from contextlib import suppress

from ckptio.errors import StorageError
from ckptio.format import names
from ckptio.format.names import Attempt
from ckptio.format.records import Commit, Note
from ckptio.log import log
from ckptio.retention.cleanup import Cleanup, carry_out
from ckptio.retention.planner import INCREMENTAL, RetentionPlanner
from ckptio.retention.policy import Policy
from ckptio.store import attempts
from ckptio.store.inventory import Inventory, Listing
from ckptio.store.locks import sweeping
from ckptio.store.notes import NoteFile
from ckptio.store.run import STARTED, Run


class GarbageCollector:
    """Prunes a run for the job that writes to it. It belongs to one thread of rank 0, apart from `renew_marks`.

    No job or agent commits a save that it began before another living job's commit. So whatever others had
    written before this job's last commit is dead, whether they are or not: the commit has *fenced* it off.
    """

    def __init__(self, run: Run, job: str, incremental: bool = False) -> None:
        self._run = run
        self._job = job
        self._marks = [STARTED, INCREMENTAL] if incremental else [STARTED]
        self._planner = RetentionPlanner(run, job)
        self._commits: dict[int, Commit] = {}
        """Those read so far. A commit never changes, and neither does a note."""
        self._notes: dict[NoteFile, Note] = {}
        self._first_seen: dict[str, int] = {}
        """For attempts, other jobs and temporary files: the newest commit's number when each was first seen."""
        self._may_have_orphans = True
        self._last_prune: tuple[Policy, Commit] | None = None
        self._warned: set[str] = set()
        if incremental:
            with suppress(StorageError):  # `renew_marks` tries again.
                run.mark(job, INCREMENTAL)

    def note_orphans(self) -> None:
        """Note what other jobs have left, so that the next commit fences it off.

        Call it before the first commit, and before the first after a resume.
        """
        self._may_have_orphans = True
        with suppress(StorageError):  # The save is about to meet the same failure.
            self._note_first_seen(Listing.of(self._run))

    def prune(self, policy: Policy, newest: Commit) -> list[int]:
        """Delete what `policy` does not keep, after this job has committed `newest`. Returns the deleted steps.

        With no rule and nothing to sweep, it makes no request.
        """
        run = self._run
        self._last_prune = (policy, newest)
        self._commits[newest.sequence] = newest
        if policy.keeps_all and not self._may_have_orphans:
            return []
        self._may_have_orphans = True  # It stays so if this prune fails.
        with sweeping(run, self._job) as lease:
            inventory = self._take_inventory()
            fenced = {name for name, head in self._first_seen.items() if head < newest.sequence}
            plan = self._planner.plan(inventory, policy, known_good=newest.sequence, fenced=fenced)
            cleanup = carry_out(run, plan, lease)
        self._warn_once(cleanup.warnings)
        for job in inventory.listing.jobs & fenced:
            run.unmark(job)
        self._may_have_orphans = self._others_left_something(inventory.listing, cleanup, fenced)
        return [commit.step for commit in cleanup.expired]

    def failed(self, attempt: Attempt, hopeless: bool) -> None:
        """Clean up after a failed save: now if it is `hopeless`, so that nobody can commit it, or else later."""
        self._may_have_orphans = True
        if hopeless and str(attempt) in self._take_inventory().unreferenced:
            attempts.remove(self._run, attempts.contents(self._run, str(attempt)))

    def finish(self) -> list[int]:
        """Prune once more after the job has ended well, and return the deleted steps.

        An incremental job keeps the checkpoint before its newest for saves to build on, and there are no more.
        """
        if INCREMENTAL not in self._marks or self._last_prune is None:
            return []
        self._marks.remove(INCREMENTAL)
        attempts.delete(self._run, [f"{names.JOBS}/{self._job}/{INCREMENTAL}"])
        return self.prune(*self._last_prune)

    def renew_marks(self) -> None:
        """Put back this job's marks, which `ckptio gc` and the rescue go by.

        Another job may have taken this one for dead, or the folder was emptied. Call this only inside a resume or
        a save. Any later, it could undo a deletion of the folder, and the rescue would put a snapshot of the
        deleted run there.
        """
        try:
            for mark in sorted(set(self._marks).difference(self._run.marks(self._job))):
                self._run.mark(self._job, mark)
        except Exception as error:  # It must not fail a save that has landed.
            log.warning("Could not renew this job's marks; the next commit tries again. %s", error)

    def _warn_once(self, warnings: list[str]) -> None:
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning("%s", warning)

    def _others_left_something(self, listing: Listing, cleanup: Cleanup, fenced: set[str]) -> bool:
        """Whether marks, temporary files or attempts of other jobs remain, which the next commit fences off."""
        return bool(
            listing.jobs - fenced - {self._job}
            or listing.temporaries.keys() - set(cleanup.temporaries)
            or any(listing.attempts[folder].job != self._job for folder in cleanup.spared)
        )

    def _take_inventory(self) -> Inventory:
        inventory = Inventory.of(self._run, self._commits, self._notes)
        self._commits = inventory.repeated | inventory.commits
        self._notes = inventory.notes
        self._note_first_seen(inventory.listing)
        return inventory

    def _note_first_seen(self, listing: Listing) -> None:
        present = (*listing.attempts, *(listing.jobs - {self._job}), *listing.temporaries)
        self._first_seen = {name: self._first_seen.get(name, listing.head) for name in present}
