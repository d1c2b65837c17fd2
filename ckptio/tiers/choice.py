"""Which of a dead job's saves are whole, and newer than the storage's checkpoints. A restart and a rescue both ask."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ckptio.errors import CheckpointError
from ckptio.format import names
from ckptio.format.names import Attempt
from ckptio.format.records import Commit
from ckptio.store.commit import Lineage, saved_as
from ckptio.store.run import Run
from ckptio.tiers.parts import PartSummary

Commits = Mapping[int, Commit | CheckpointError]
"""As from `Run.commits`."""


class Holding(NamedTuple):
    """A copy of a part that a node has."""

    summary: PartSummary
    tier: str


class FoundPart(Struct, array_like=True):
    """A part, and where its copies are. It has what differs between the summaries of one save."""

    node: int
    node_size: int
    size: int
    record_digest: str
    record_size: int
    copies: list[tuple[int, str]]
    """Each one's holder, which is a node, and its tier there."""


class FoundSave(Struct):
    """What some nodes have of one save."""

    summary: PartSummary
    """That of its lowest rank, since rank 0 knows the lineage best. It has `diverged` set if any part has."""
    parts: dict[int, FoundPart]
    """By rank."""

    @property
    def attempt(self) -> Attempt:
        return self.summary.attempt

    @property
    def is_whole(self) -> bool:
        """Whether it can be loaded with no help from the storage."""
        sealed = [part for part in self.parts.values() if part.record_digest]
        return len(sealed) == self.summary.world_size

    def summary_of(self, rank: int) -> PartSummary:
        part = self.parts[rank]
        return replace(
            self.summary,
            rank=rank,
            node=part.node,
            node_size=part.node_size,
            size=part.size,
            record_digest=part.record_digest,
            record_size=part.record_size,
        )

    def ranks_by_node(self) -> dict[int, list[int]]:
        """The ranks of each node of the dead job whose parts are all here."""
        ranks_of: dict[int, list[int]] = {}
        for rank, part in sorted(self.parts.items()):
            ranks_of.setdefault(part.node, []).append(rank)
        return {
            node: ranks for node, ranks in ranks_of.items() if len(ranks) == self.parts[ranks[0]].node_size
        }

    def holders_of(self, ranks: Sequence[int]) -> Counter[int]:
        """How many of these ranks' parts each holder has."""
        return Counter(
            holder for rank in ranks for holder in {holder for holder, _ in self.parts[rank].copies}
        )

    def sole_holders(self) -> set[int]:
        """The holders that have a part which no other has."""
        holders_by_part = [{holder for holder, _ in part.copies} for part in self.parts.values()]
        return {holder for holders in holders_by_part if len(holders) == 1 for holder in holders}


def find_saves(holdings_by_holder: Mapping[int, Iterable[Holding]]) -> list[FoundSave]:
    """Put together what the nodes hold. Each job's saves come in the order in which it made them."""
    saves: dict[Attempt, FoundSave] = {}
    for holder, holdings in holdings_by_holder.items():
        for summary, tier in holdings:
            save = saves.setdefault(summary.attempt, FoundSave(summary, {}))
            lowest = min(save.summary, summary, key=lambda each: each.rank)
            save.summary = replace(lowest, diverged=save.summary.diverged or summary.diverged)
            part = FoundPart(
                summary.node, summary.node_size, summary.size, summary.record_digest, summary.record_size, []
            )
            copies = save.parts.setdefault(summary.rank, part).copies
            if (holder, tier) not in copies:
                copies.append((holder, tier))
    return sorted(saves.values(), key=lambda save: save.attempt.number)


def worth_committing(saves: Sequence[FoundSave]) -> list[FoundSave]:
    """Of one job's whole saves, oldest first: those to storage, the newest, and the newest that is finite."""
    finite = [save for save in saves if not save.summary.diverged]
    newest = {save.attempt for save in [*saves[-1:], *finite[-1:]]}
    return [save for save in saves if save.summary.durable or save.attempt in newest]


def commits_since(run: Run, head: int) -> Commits:
    """The commits after `head`. If there are none, the newest one: it shows whether `head` is still there."""
    sequences = run.sequences()
    return run.commits([sequence for sequence in sequences if sequence > head] or sequences[-1:])


def lineage_of(summary: PartSummary, commits: Commits) -> Lineage | None:
    """What a commit of this save would follow. `None` if it is committed, or the run has gone on without it."""
    job, number = summary.attempt.job, summary.attempt.number
    head = max(commits, default=0)
    if head < summary.lineage.head:
        return None  # Somebody has deleted the newest commits, to go back.
    abandoned = set(summary.lineage.abandoned)
    for sequence, commit in commits.items():
        if sequence <= summary.lineage.head:
            continue
        if not isinstance(commit, Commit):
            abandoned.add(sequence)
        elif commit.rollback:
            return None
        elif saved_as(commit).job == job:
            if saved_as(commit).number >= number:
                return None
        elif commit.rescued and saved_as(commit).job in summary.earlier_jobs:
            written_as = names.parse_attempt(commit.attempt)
            if written_as and written_as.job != job:  # Else this job has resumed that save, and committed it.
                abandoned.add(sequence)
        else:
            return None
    return Lineage(head, tuple(sorted(abandoned)))


def lineage_now(run: Run, summary: PartSummary) -> Lineage | None:
    """`lineage_of`, by the commits that the storage has at this moment."""
    return lineage_of(summary, commits_since(run, summary.lineage.head))


def commit_of(run: Run, summary: PartSummary) -> Commit | None:
    """The commit that holds this save, under whatever name."""
    commits = (
        commit for commit in commits_since(run, summary.lineage.head).values() if isinstance(commit, Commit)
    )
    return next((commit for commit in commits if saved_as(commit) == summary.attempt), None)
