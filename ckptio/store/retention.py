"""Work out what can be deleted from a run, and delete it. docs/reliability.md gives the rules.

Nothing here goes by a clock: an attempt is dead only once it is certain that nobody can commit it.
"""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ckptio.errors import CorruptError, NotFoundError, StorageError
from ckptio.format import names
from ckptio.format.names import Attempt
from ckptio.format.records import Commit
from ckptio.store import attempts
from ckptio.store.attempts import Contents
from ckptio.store.checkpoint import Checkpoint
from ckptio.store.holds import sweeping
from ckptio.store.policy import Best, Policy, keep, line, unranked
from ckptio.store.run import Run
from ckptio.store.stock import Stock
from ckptio.store.threads import within

__all__ = [
    "Best",
    "Cleanup",
    "Policy",
    "Sweep",
    "Unfinished",
    "apply_cleanup",
    "plan_cleanup",
    "unfinished",
]

INCREMENTAL = "incremental"
"""The mark of a job whose saves refer to the files of earlier checkpoints."""


class Sweep(NamedTuple):
    """What goes from one attempt's folder."""

    attempt: str
    reason: str
    contents: Contents
    forced: bool = False
    """Its job may still be writing it."""


@dataclass
class Cleanup:
    """What would be deleted and what would stay, with the reasons."""

    policy: Policy
    force: bool = False
    kept: list[tuple[Commit, str]] = field(default_factory=list)
    expired: list[Commit] = field(default_factory=list)
    """The checkpoints that no rule keeps."""
    sweeps: list[Sweep] = field(default_factory=list)
    """The files of the expired checkpoints, and of dead attempts."""
    spared: dict[str, str] = field(default_factory=dict)
    """The attempts that stay though they have no commit, and why."""
    strays: list[str] = field(default_factory=list)
    """Temporary files that a killed job left beside the commits."""
    warnings: list[str] = field(default_factory=list)
    sound: int | None = None
    """The number of a kept checkpoint that is known to be good."""

    def __bool__(self) -> bool:
        return bool(self.expired or self.sweeps or self.strays)


class Unfinished(NamedTuple):
    attempt: Attempt
    dead: bool
    """If not, its job may be writing it now, or may have crashed."""


def unfinished(run: Run, stock: Stock | None = None) -> list[Unfinished]:
    """The attempts that are no checkpoint, by step. Beyond the commits, it looks only at these."""
    stock = stock or Stock.of(run)
    planner, found = Planner(run), []
    for folder, attempt in stock.unnamed.items():
        files = [] if folder in stock.listing.links else attempts.contents(run, folder).files
        if files and not (stock.damaged and attempts.index_path(folder) in files):
            found.append(Unfinished(attempt, planner.is_dead(stock, attempt, ())))
    return sorted(found)


def plan_cleanup(run: Run, policy: Policy, force: bool = False) -> Cleanup:
    """Changes nothing. If a checkpoint is to go, it first reads the newest in full to see that it is good.

    `force` adds the attempts of jobs that may be running. If one is, that save fails with an error.
    """
    return Planner(run).plan(Stock.of(run), policy, force=force)


def apply_cleanup(run: Run, cleanup: Cleanup) -> Cleanup:
    """Delete what the plan names, as far as a plan made now agrees. Returns what was done."""
    if not cleanup:
        return cleanup
    expired, swept = {c.attempt for c in cleanup.expired}, {sweep.attempt for sweep in cleanup.sweeps}
    job = os.urandom(6).hex()
    try:
        with sweeping(run, job):
            stock = Stock.of(run)
            others = [commit.sequence for commit in stock.commits.values() if commit.attempt not in expired]
            now = Planner(run).plan(
                stock, cleanup.policy, force=cleanup.force, sound=cleanup.sound, also_keep=others
            )
            now.sweeps = [sweep for sweep in now.sweeps if sweep.attempt in swept]
            now.strays = list(cleanup.strays)
            return carry_out(run, now)
    finally:
        run.unmark(job)


def carry_out(run: Run, cleanup: Cleanup) -> Cleanup:
    """Apply a plan that has just been made. It may be interrupted anywhere: the next one finishes the work."""
    attempts.delete(run, [names.commit_path(commit.sequence) for commit in cleanup.expired] + cleanup.strays)
    if cleanup.sweeps and cleanup.kept:
        # Or a power loss could bring back a commit without its files, also one that a killed prune deleted.
        within(run.timeout, f"Syncing {run.where(names.COMMITS)}", lambda: run.backend.sync([names.COMMITS]))
    done = replace(cleanup, sweeps=[], spared=dict(cleanup.spared))
    failure = None
    for sweep in cleanup.sweeps:
        try:
            if sweep.forced and not attempts.close(run, sweep.attempt):
                done.spared[sweep.attempt] = "its job may be committing it"
            else:
                attempts.remove(run, sweep.contents)
                done.sweeps.append(sweep)
        except StorageError as error:  # One folder that cannot go must not keep the others for ever.
            failure = failure or error
    if failure:
        raise failure
    return done


class Planner:
    """Remembers what cannot change, so that a job's later plans cost the same however much the run holds.

    `job` is given if a running job asks. That one goes by the commits alone, and trusts no missing mark.
    """

    def __init__(self, run: Run, job: str | None = None) -> None:
        self._run, self._job = run, job
        self._borrowed: dict[str, dict[str, set[str] | None]] = {}
        self._settled: dict[str, set[str]] = {}
        """The folders with nothing left to delete, for as long as just these files of theirs are needed."""

    def plan(
        self,
        stock: Stock,
        policy: Policy,
        *,
        force: bool = False,
        sound: int | None = None,
        also_keep: Iterable[int] = (),
        fenced: Collection[str] = (),
    ) -> Cleanup:
        """`fenced` has the attempts, jobs and temporary files that were there before this job's last commit."""
        cleanup = Cleanup(policy, force, warnings=[f"{error} It stays." for error in stock.damaged.values()])
        reasons = dict.fromkeys(also_keep, "not in the plan") | self._bases(stock, fenced)
        reasons |= self._choose(stock, cleanup, sound, reasons)
        for sequence, commit in stock.commits.items():
            if sequence in reasons:
                cleanup.kept.append((commit, reasons[sequence]))
            else:
                cleanup.expired.append(commit)
        self._sweep(stock, cleanup, fenced)
        cleanup.strays = [
            path
            for path, sequence in stock.listing.temporaries.items()
            if not stock.listing.held
            and (path in fenced or sequence < stock.listing.head or not stock.listing.jobs)
        ]
        return cleanup

    def is_dead(self, stock: Stock, attempt: Attempt, fenced: Collection[str]) -> bool:
        if str(attempt) in stock.listing.held:
            return False
        if stock.is_overtaken(attempt):
            return True
        if self._job:
            return attempt.job != self._job and str(attempt) in fenced
        return attempt.job not in stock.listing.jobs

    def _choose(
        self, stock: Stock, cleanup: Cleanup, sound: int | None, held: Collection[int]
    ) -> dict[int, str]:
        """Apply the policy, up to the newest checkpoint that is known to be good."""
        commits = list(stock.commits.values())
        present = [commit for commit in commits if stock.is_present(commit)]
        if warning := unranked(commits, cleanup.policy):
            cleanup.warnings.append(warning)
        # The record of a folder that was moved away counts for nothing, but stays as long as it would have.
        reasons = keep(commits, cleanup.policy) | keep(present, cleanup.policy)
        if all(commit.sequence in reasons or commit.sequence in held for commit in commits):
            return reasons
        if self._job:
            good = next((commit for commit in present if commit.sequence == sound), None)
        else:
            descent = (commit for commit in reversed(line(commits)) if stock.is_present(commit))
            good = next((c for c in descent if c.sequence == sound or self._is_good(c, cleanup)), None)
        if good is None:
            cleanup.warnings.append(f"No checkpoint of {self._run.url} is known to be good, so all stay.")
            return dict.fromkeys(stock.commits, "none is known to be good")
        cleanup.sound = good.sequence
        reasons = {s: "newer than the last good one" for s in stock.commits if s > good.sequence}
        for among in (commits, present):
            reasons |= keep([commit for commit in among if commit.sequence <= good.sequence], cleanup.policy)
        return reasons

    def _is_good(self, commit: Commit, cleanup: Cleanup) -> bool:
        from ckptio.store.verify import Verifier  # It brings NumPy, which `ckptio ls` has no time for.

        try:
            problems = Verifier().check(Checkpoint(self._run, commit))
        except NotFoundError:  # A running job has pruned it meanwhile.
            return False
        cleanup.warnings += [f"Step {commit.step} is damaged: {problem.message}" for problem in problems[:1]]
        return not problems

    def _bases(self, stock: Stock, fenced: Collection[str]) -> dict[int, str]:
        """The checkpoints whose files a save in flight may refer to. Two can be in flight."""
        commits = list(stock.commits.values())
        newest = names.parse_attempt(commits[-1].attempt) if commits else None
        reasons: dict[int, str] = {}
        for job in stock.listing.jobs:
            if job not in fenced and INCREMENTAL in self._run.marks(job):
                # Until it has committed, nothing shows which checkpoint the job has resumed from.
                for commit in line(commits)[-2:] if newest and newest.job == job else commits:
                    reasons[commit.sequence] = f"a save of {names.JOBS}/{job} may build on it"
        return reasons

    def _sweep(self, stock: Stock, cleanup: Cleanup, fenced: Collection[str]) -> None:
        run = self._run
        kept = {commit.attempt: commit for commit, _ in cleanup.kept}
        expired = {commit.attempt for commit in cleanup.expired}
        lenders = {folder for commit in cleanup.expired for folder in commit.needs}
        needed = self._needed(kept)
        sweeps = []
        for folder, attempt in stock.listing.attempts.items():
            wanted = needed.get(folder, set())
            if folder in kept or wanted is None:
                continue
            if folder in stock.listing.links:
                continue
            if mark := stock.listing.held.get(folder):
                cleanup.spared[folder] = f"`ckptio cp` may be writing it; if not, delete {mark}"
                continue
            was_committed = folder in expired or folder in lenders or folder in needed
            if self._settled.get(folder) == wanted and folder not in expired:
                continue
            forced = not (was_committed or self.is_dead(stock, attempt, fenced))
            if forced and not cleanup.force:
                if self._job or attempts.contents(run, folder).files:
                    cleanup.spared[folder] = "its job may be running"
                continue
            reason = "pruned" if was_committed else "unfinished"
            sweeps.append(Sweep(folder, reason, attempts.contents(run, folder), forced))

        for sweep in sweeps:
            folder = sweep.attempt
            if attempts.index_path(folder) not in sweep.contents.files or folder in expired:
                continue
            if stock.damaged:
                cleanup.spared[folder] = "it may belong to a damaged commit"
                for path in attempts.named_files(run, folder):
                    if (wanted := needed.setdefault(path.partition("/")[0], set())) is not None:
                        wanted.add(path)
            elif sweep.forced and not attempts.is_closed(run, folder):
                cleanup.spared[folder] = "its job may be committing it"

        for sweep in sweeps:
            folder, wanted = sweep.attempt, needed.get(sweep.attempt) or set()
            if folder in cleanup.spared:
                continue
            stay = wanted | {attempts.index_path(folder)} if sweep.forced else wanted
            files = [path for path in sweep.contents.files if path not in stay]
            if files or not (sweep.forced or wanted or self._holds_a_users_file(sweep.contents)):
                reason = "pruned, but for the files that others need" if wanted else sweep.reason
                cleanup.sweeps.append(
                    Sweep(folder, reason, Contents(files, sweep.contents.folders), sweep.forced)
                )
            elif not sweep.forced:
                self._settled[folder] = wanted

    def _holds_a_users_file(self, found: Contents) -> bool:
        """For folders in which ckptio has no file. If there is none at all, a killed job or prune left them."""
        folders = set(found.folders)
        return any(f"{f}/{item.name}" not in folders for f in found.folders for item in self._run.items(f))

    def _needed(self, kept: dict[str, Commit]) -> dict[str, set[str] | None]:
        """The files that the kept checkpoints use in other attempts, by attempt. `None` stands for all."""
        self._borrowed = {
            folder: self._borrowed.get(folder) or self._borrowings(commit)
            for folder, commit in kept.items()
            if folder in self._borrowed or not kept.keys() >= set(commit.needs)
        }
        needed: dict[str, set[str] | None] = {}
        for borrowings in self._borrowed.values():
            for folder, paths in borrowings.items():
                so_far = needed.setdefault(folder, set())
                if paths is None:
                    needed[folder] = None
                elif so_far is not None:
                    so_far.update(paths)
        return needed

    def _borrowings(self, commit: Commit) -> dict[str, set[str] | None]:
        checkpoint = Checkpoint(self._run, commit)
        found: dict[str, set[str]] = {folder: set() for folder in commit.needs}
        try:
            checkpoint.prefetch(range(commit.world_size))
        except (CorruptError, NotFoundError):
            return dict.fromkeys(commit.needs)
        for rank in range(commit.world_size):
            for file in checkpoint.rank(rank).section.files:
                found.get(file.path.partition("/")[0], set()).add(file.path)
        return {**found}
