"""Which checkpoints to keep, and deleting the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isnan
from typing import NamedTuple

from ckptio.format import names
from ckptio.format.records import Commit
from ckptio.store.catalog import survey
from ckptio.store.run import Run
from ckptio.store.threads import within


class Best(NamedTuple):
    metric: str
    mode: str
    count: int = 1  # type: ignore[assignment]


@dataclass(frozen=True)
class Policy:
    """A checkpoint stays if any rule keeps it. With no rule, all stay."""

    last: int | None = None
    every: int | None = None
    best: Best | None = None
    floor: int = 0
    """Commits up to this number stay: the job that prunes did not continue from them."""

    @property
    def keeps_all(self) -> bool:
        return not (self.last or self.every or self.best)


def keep(commits: Sequence[Commit], policy: Policy) -> set[int]:
    """The numbers to keep, of commits that are given oldest first."""
    if policy.keeps_all or not commits:
        return {commit.sequence for commit in commits}
    line = [commit for commit in commits if commit.sequence not in commits[-1].abandoned]
    kept = line[-(policy.last or 1) :] + [commit for commit in commits if commit.sequence <= policy.floor]
    if policy.every:
        kept += [commit for commit in line if commit.step % policy.every == 0]
    if best := policy.best:
        scored = [commit for commit in commits if not isnan(float(commit.metrics.get(best.metric, "nan")))]
        scored.sort(key=lambda commit: float(commit.metrics[best.metric]), reverse=best.mode == "max")
        kept += scored[: best.count]
    return {commit.sequence for commit in kept}


def prune(run: Run, policy: Policy, newest: Commit) -> None:
    """Apply the policy, after `newest` has been committed."""
    if policy.keeps_all:
        return
    commits = [commit for commit in survey(run)[0] if commit.sequence <= newest.sequence]
    kept = keep(commits, policy)
    for commit in commits:
        if commit.sequence not in kept:
            run.backend.delete([names.commit_path(commit.sequence)])
            run.backend.sync([names.COMMITS])
            discard(run, commit.attempt)


def discard(run: Run, attempt: str) -> None:
    """Delete an attempt that no commit names."""

    def remove() -> None:
        run.backend.delete([f"{attempt}/{item.name}" for item in run.backend.list(attempt)])
        run.backend.delete_folder(attempt)

    within(run.timeout, f"Deleting {run.where(attempt)}", remove)
