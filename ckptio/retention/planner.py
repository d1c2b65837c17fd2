"""Which checkpoints of a run may go, for a job and for `ckptio gc`. docs/reliability.md gives the rules."""

from collections.abc import Collection, Iterable

from ckptio.errors import NotFoundError
from ckptio.format import names
from ckptio.format.records import Commit
from ckptio.retention.cleanup import Cleanup, carry_out
from ckptio.retention.orphans import OrphanFinder
from ckptio.retention.policy import Policy, keep, resume_order, unranked
from ckptio.store.inventory import Inventory, Listing, current_branch
from ckptio.store.locks import sweeping
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.run import Run

INCREMENTAL = "incremental"
"""The mark of a job whose saves refer to the files of earlier checkpoints."""


def plan_cleanup(run: Run, policy: Policy, force: bool = False) -> Cleanup:
    """Plan what `ckptio gc` would delete, and change nothing.

    If a checkpoint is to go, this first reads the newest in full to see that it is good. `force` adds the attempts
    of jobs that may be running. If one is, that save fails with an error.
    """
    return RetentionPlanner(run).plan(Inventory.of(run), policy, force=force)


def apply_cleanup(run: Run, cleanup: Cleanup) -> Cleanup:
    """Delete what the plan names, as far as a plan made now agrees. Returns what was done.

    The user may have taken a while to confirm it, and the run may have changed.
    """
    if not cleanup:
        return cleanup
    expired = cleanup.expired_folders
    swept = {sweep.attempt for sweep in cleanup.sweeps}
    with sweeping(run) as lease:
        inventory = Inventory.of(run)
        others = [commit.sequence for commit in inventory.commits.values() if commit.attempt not in expired]
        current = RetentionPlanner(run).plan(
            inventory, cleanup.policy, force=cleanup.force, known_good=cleanup.known_good, also_keep=others
        )
        current.sweeps = [sweep for sweep in current.sweeps if sweep.attempt in swept]
        current.temporaries = list(cleanup.temporaries)
        return carry_out(run, current, lease)


def _keep(inventory: Inventory, commits: list[Commit], policy: Policy) -> dict[int, str]:
    """Apply the policy with and without the checkpoints whose folder was moved away.

    Such a commit counts for nothing, but stays as long as it would have, so that the folder can be moved back.
    """
    present = [commit for commit in commits if inventory.is_present(commit)]
    return keep(commits, policy) | keep(present, policy)


def _dead_temporaries(listing: Listing, fenced: Collection[str]) -> list[str]:
    """The temporary files beside the commits that can no longer become one."""
    if listing.locked:  # `ckptio cp` makes commits under old numbers, and has no job's mark.
        return []
    return [
        path
        for path, sequence in listing.temporaries.items()
        if path in fenced or sequence < listing.head or not listing.jobs
    ]


def _wanted_by_users(inventory: Inventory) -> dict[int, str]:
    """The checkpoints that are pinned, or that a reader has in hand."""
    in_hand = {claim.attempt for claim in inventory.listing.claims}
    reasons = {}
    for sequence, commit in inventory.commits.items():
        if inventory.note_on(commit).pinned:
            reasons[sequence] = "it is pinned"
        elif commit.attempt in in_hand:
            reasons[sequence] = "a follower has it in hand"
    return reasons


def _followed_up_to(inventory: Inventory) -> int | None:
    """The last commit that every living follower is done with. `None` if there is no follower."""
    return min((claim.after for claim in inventory.listing.claims if claim.after is not None), default=None)


def _still_to_score(inventory: Inventory, policy: Policy) -> dict[int, str]:
    """The checkpoints that may yet turn out the best."""
    after = _followed_up_to(inventory)
    if after is None or not policy.best:
        return {}
    return {
        commit.sequence: "a follower has still to score it"
        for commit in current_branch(inventory.annotated)
        if commit.sequence > after and policy.best.metric not in commit.metrics
    }


class RetentionPlanner:
    """Decides which checkpoints stay, and makes a `Cleanup` of the rest.

    `job` is given if a running job asks. That one keeps its planner, which reads nothing twice.
    """

    def __init__(self, run: Run, job: str | None = None) -> None:
        self._run = run
        self._job = job
        self._orphans = OrphanFinder(run, job)

    def plan(
        self,
        inventory: Inventory,
        policy: Policy,
        *,
        force: bool = False,
        known_good: int | None = None,
        also_keep: Iterable[int] = (),
        fenced: Collection[str] = (),
    ) -> Cleanup:
        """Make a plan, and change nothing.

        Args:
            inventory: What the run holds.
            policy: The user's rules.
            force: Also delete the attempts of jobs that may be running.
            known_good: The number of a commit that has just been written or checked.
            also_keep: The numbers of commits that stay whatever the rules say.
            fenced: The attempts, jobs and temporary files that were there before this job's last commit.
        """
        warnings = [f"{error} It stays." for error in inventory.damaged.values()]
        cleanup = Cleanup(inventory.listing, policy, force, warnings=warnings)
        reasons = dict.fromkeys(also_keep, "not in the plan") | self._bases_of_saves(inventory, fenced)
        wanted = _still_to_score(inventory, policy) | _wanted_by_users(inventory)
        reasons |= self._apply_policy(inventory, cleanup, known_good, already_kept={*reasons, *wanted})
        self._fill_in(inventory, cleanup, reasons | wanted, fenced)
        cleanup.temporaries = _dead_temporaries(inventory.listing, fenced)
        cleanup.temporaries += [lease.path for lease in inventory.listing.leases if lease.has_run_out]
        return cleanup

    def indispensable(self, inventory: Inventory) -> dict[int, str]:
        """The checkpoints that not even a user may delete, with the reasons."""
        commits = list(inventory.commits.values())
        reasons = self._bases_of_saves(inventory, fenced=()) | _wanted_by_users(inventory)
        advice = "To drop it, first roll back to an earlier step"
        for commit in commits[-1:]:
            reasons[commit.sequence] = f"it is the newest. {advice}"
        if resumed := next(filter(inventory.is_present, resume_order(commits)), None):
            reasons[resumed.sequence] = f"a restart takes it. {advice}"
        return reasons

    def plan_removal(self, inventory: Inventory, doomed: Collection[Commit]) -> Cleanup:
        """Plan to delete these checkpoints and nothing else."""
        cleanup = Cleanup(inventory.listing, Policy())
        others = inventory.commits.keys() - {commit.sequence for commit in doomed}
        self._fill_in(inventory, cleanup, dict.fromkeys(others, "not named"), fenced=())
        folders = {folder for commit in doomed for folder in (commit.attempt, *commit.needs)}
        cleanup.sweeps = [sweep for sweep in cleanup.sweeps if sweep.attempt in folders]
        return cleanup

    def _fill_in(
        self, inventory: Inventory, cleanup: Cleanup, reasons: dict[int, str], fenced: Collection[str]
    ) -> None:
        """Add all that goes if only the commits with a reason stay."""
        for sequence, commit in inventory.commits.items():
            if sequence in reasons:
                cleanup.kept.append((commit, reasons[sequence]))
            else:
                cleanup.expired.append(commit)
        self._orphans.add_sweeps(inventory, cleanup, fenced)
        kept = {commit.attempt for commit, _ in cleanup.kept}
        cleanup.repeated = [each for each in inventory.repeated.values() if each.attempt not in kept]
        # A spared folder may belong to a damaged commit, and have a pin.
        staying = kept.union(cleanup.spared)
        cleanup.notes = [note for note in inventory.listing.notes if note.attempt not in staying]

    def _apply_policy(
        self, inventory: Inventory, cleanup: Cleanup, known_good: int | None, already_kept: Collection[int]
    ) -> dict[int, str]:
        """The commits that the policy keeps, with the reasons. It counts from the newest one that is good."""
        commits = inventory.annotated
        if _followed_up_to(inventory) is None and (warning := unranked(commits, cleanup.policy)):
            cleanup.warnings.append(warning)
        reasons = _keep(inventory, commits, cleanup.policy)
        if all(commit.sequence in reasons or commit.sequence in already_kept for commit in commits):
            return reasons  # Nothing goes, so nothing needs to be checked.

        good = self._newest_good(inventory, cleanup, known_good)
        if good is None:
            cleanup.warnings.append(f"No checkpoint of {self._run.url} is known to be good, so all stay.")
            return dict.fromkeys(inventory.commits, "none is known to be good")
        cleanup.known_good = good.sequence
        newer = [commit.sequence for commit in commits if commit.sequence > good.sequence]
        up_to_good = [commit for commit in commits if commit.sequence <= good.sequence]
        reasons = dict.fromkeys(newer, "newer than the last good one")
        reasons |= _keep(inventory, up_to_good, cleanup.policy)
        if good.diverged and not self._job:
            reasons = self._fallbacks(inventory, cleanup, already_kept) | reasons
        return reasons

    def _newest_good(self, inventory: Inventory, cleanup: Cleanup, known_good: int | None) -> Commit | None:
        """A job trusts the commit that it has just made. `ckptio gc` reads checkpoints until one is valid."""
        commits = list(inventory.commits.values())
        for commit in reversed(commits if self._job else current_branch(commits)):
            if not inventory.is_present(commit):
                continue
            if commit.sequence == known_good or (not self._job and self._is_good(commit, cleanup)):
                return commit
        return None

    def _fallbacks(
        self, inventory: Inventory, cleanup: Cleanup, already_kept: Collection[int]
    ) -> dict[int, str]:
        """The checkpoints from before training diverged, back to the first that is good."""
        reasons = {}
        for commit in reversed(current_branch(list(inventory.commits.values()))):
            if not commit.diverged and inventory.is_present(commit):
                reasons[commit.sequence] = "the last good one before training diverged"
                if commit.sequence in already_kept or self._is_good(commit, cleanup):
                    break
        return reasons

    def _is_good(self, commit: Commit, cleanup: Cleanup) -> bool:
        """Read a checkpoint in full. If it is damaged, the plan gets a warning."""
        from ckptio.store.read.verify import Verifier  # It brings NumPy, which `ckptio ls` has no time for.

        try:
            problems = Verifier().check(Checkpoint(self._run, commit))
        except NotFoundError:  # A running job has pruned it meanwhile.
            return False
        if problems:
            cleanup.warnings.append(f"Step {commit.step} is damaged: {problems[0].message}")
        return not problems

    def _bases_of_saves(self, inventory: Inventory, fenced: Collection[str]) -> dict[int, str]:
        """The checkpoints whose files a save in flight may refer to. Two can be in flight."""
        commits = list(inventory.commits.values())
        newest = names.parse_attempt(commits[-1].attempt) if commits else None
        reasons: dict[int, str] = {}
        for job in inventory.listing.jobs:
            if job not in fenced and INCREMENTAL in self._run.marks(job):
                # Until it has committed, nothing shows which checkpoint the job has resumed from.
                bases = current_branch(commits)[-2:] if newest and newest.job == job else commits
                for commit in bases:
                    reasons[commit.sequence] = f"a save of {names.JOBS}/{job} may build on it"
        return reasons
