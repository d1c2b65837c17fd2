"""Which checkpoints descend from which, and which to keep: pure functions of the commits."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import isnan
from typing import NamedTuple

from ckptio.errors import listed
from ckptio.format.records import Commit
from ckptio.store.inventory import current_branch

_MOST_PRUNED = 100_000  # A stray file under `commits/` may have any number, and a commit's size is limited.


class Best(NamedTuple):
    """The rule `keep_best`: the `count` checkpoints with the `min` or `max` of a metric."""

    metric: str
    mode: str
    count: int = 1  # type: ignore[assignment]


@dataclass(frozen=True)
class Policy:
    """The user's retention rules. A checkpoint stays if any rule keeps it, and with no rule all do.

    The newest always stays, and so does the newest that has not diverged.
    """

    last: int | None = None
    every: int | None = None
    best: Best | None = None
    floor: int = 0
    """Commits up to this number stay: the job that prunes did not continue from them."""

    @property
    def keeps_all(self) -> bool:
        return not (self.last or self.every or self.best)


def keep(commits: Sequence[Commit], policy: Policy) -> dict[int, str]:
    """The numbers to keep, each with a reason. `commits` are given oldest first."""
    kept: dict[int, str] = {}
    if not commits:
        return kept
    for reason, chosen in _rules(commits, policy):
        for commit in chosen:
            kept.setdefault(commit.sequence, reason)
    return kept


def resume_order(commits: Sequence[Commit]) -> list[Commit]:
    """The newest commit's branch as a resume tries it: newest first, but those that have diverged last."""
    return sorted(current_branch(commits), key=lambda commit: (commit.diverged, -commit.sequence))


def abandoning(parent: int, abandoned: Iterable[int]) -> tuple[int, ...]:
    """What a job abandons when it continues from `parent`: these numbers, and the pruned ones in between.

    A copy of the run may still hold a pruned commit, and would take it for an ancestor.
    """
    known = set(abandoned)
    pruned = range(parent + 1, max(known, default=0))[:_MOST_PRUNED]
    return tuple(sorted(known.union(pruned)))


def abandoning_steps(commits: Sequence[Commit], first: int) -> tuple[int, ...]:
    """What a job that has not resumed abandons, if it cannot descend from step `first` or any later one."""
    abandoned = {commit.sequence for commit in commits if commit.step >= first}
    abandoned.update(commits[-1].abandoned if commits else ())
    parent = max((commit.sequence for commit in commits if commit.sequence not in abandoned), default=0)
    return abandoning(parent, abandoned)


def unranked(commits: Sequence[Commit], policy: Policy) -> str | None:
    """What to tell the user if `keep_best` has nothing to go by."""
    if not commits or not policy.best or any(policy.best.metric in commit.metrics for commit in commits):
        return None
    given = sorted({name for commit in commits for name in commit.metrics})
    return f"No checkpoint has the metric {policy.best.metric!r} that `keep_best` names. " + (
        f"They have {listed(map(repr, given))}, and those with metrics stay until one has it."
        if given
        else "Pass it as save(step, metrics={...}), or add it later with ckptio.annotate."
    )


def _rules(commits: Sequence[Commit], policy: Policy) -> Iterator[tuple[str, Sequence[Commit]]]:
    """Each reason to keep checkpoints, with those that it keeps. The first reason for one is the one shown."""
    newest = commits[-1]
    branch = current_branch(commits)
    finite = [commit for commit in branch if not commit.diverged]
    yield "the newest", [newest]
    yield "the last before training diverged", finite[-1:]
    if policy.keeps_all:
        yield "no rule is set", commits
    if policy.last:
        yield "keep_last", branch[-policy.last :]
    # A rollback must neither cost the new branch a checkpoint, nor take a milestone or the best model away.
    # Nor must a diverged checkpoint, whose metrics may have been measured before its last step.
    for among in (branch, commits, finite):
        if policy.every:
            yield "keep_every", _milestones(among, policy.every)
        if policy.best:
            yield "keep_best", _best(among, policy.best)
    if unranked(commits, policy):
        # The name may be misspelt, and a deletion cannot be taken back.
        has_other_rules = policy.last or policy.every
        yield (
            "keep_best has no metric yet",
            [commit for commit in commits if commit.metrics or not has_other_rules],
        )
    furthest = max(reversed(commits), key=lambda commit: commit.step)
    if furthest.step > newest.step and furthest.sequence in newest.abandoned:
        yield "the furthest before a rollback", [furthest]
    yield "this job did not resume from it", [commit for commit in commits if commit.sequence <= policy.floor]


def _milestones(commits: Sequence[Commit], every: int) -> list[Commit]:
    """The first step at or after each multiple: saves by time seldom land on one."""
    first: dict[int, Commit] = {}
    for commit in commits:
        stretch = commit.step // every
        if (stretch or not commit.step) and commit.step <= first.get(stretch, commit).step:
            first[stretch] = commit
    return list(first.values())


def _best(commits: Sequence[Commit], best: Best) -> list[Commit]:
    def score(commit: Commit) -> float:
        return float(commit.metrics.get(best.metric, "nan"))

    scored = [commit for commit in commits if not isnan(score(commit))]
    return sorted(scored, key=score, reverse=best.mode == "max")[: best.count]
