"""Which checkpoints an average is taken over."""

from collections.abc import Iterator
from itertools import dropwhile, islice

from ckptio.errors import CorruptError, NotFoundError, listed
from ckptio.format.records import Commit
from ckptio.log import log
from ckptio.store.catalog import branch, find
from ckptio.store.run import Run


def last_commits(run: Run, count: int, step: int | None) -> list[Commit]:
    """The last `count` commits of the current branch, newest first. With `step`, they end at that one."""
    usable = _usable_commits(run)
    if step is not None:
        usable = dropwhile(lambda commit: commit.step > step, usable)
    commits = list(islice(usable, count))
    if not commits or step not in (None, commits[0].step):
        refused = find(run, step)  # It has the error for a run or a step that is not there.
        reason = "has diverged" if refused.diverged else "is on a branch that a rollback abandoned"
        raise NotFoundError(
            f"Step {refused.step} of {run.url} {reason}, so it cannot be part of an average. Choose another "
            "--step, or export it without --average-last."
        )
    if len(commits) < count:
        raise NotFoundError(
            f"--average-last asks for {count} checkpoints, but up to step {commits[0].step} the current branch of "
            f"{run.url} has {len(commits)}: step {listed(commit.step for commit in reversed(commits))}. Ask for "
            "fewer, or have the job keep more with `keep_last`."
        )
    return commits


def _usable_commits(run: Run) -> Iterator[Commit]:
    """The current branch, newest first, with each step once. Damaged, diverged and deleted ones are left out."""
    sequences = run.sequences()
    folders = {item.name for item in run.items()}
    later_step = None
    for candidate in branch(run, sequences):
        if isinstance(candidate, CorruptError):
            log.warning("%s", candidate)
        elif candidate.diverged:
            continue
        elif candidate.attempt in folders and (later_step is None or candidate.step < later_step):
            later_step = candidate.step
            yield candidate
