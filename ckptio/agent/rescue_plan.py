"""What the agents of a dead job offer each other, and the plan that says who commits which of its saves."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from msgspec import Struct

from ckptio.agent.rescue_marks import RescueMarks, offer_path
from ckptio.errors import NotFoundError
from ckptio.format import names, records
from ckptio.format.names import Attempt
from ckptio.store.commit import published_manifests
from ckptio.store.read.nearer import MEMORY
from ckptio.store.run import Run
from ckptio.threads import in_parallel
from ckptio.tiers.choice import FoundSave, Holding, commits_since, find_saves, lineage_of, worth_committing
from ckptio.tiers.parts import PartSummary


class Offer(Struct):
    """What a node has of the saves that it does not know to be committed."""

    parts: list[PartSummary]
    failed: list[int] = []
    """The numbers of the saves whose write may have failed. Their folders may be half swept."""


class PlannedSave(Struct):
    """Who does what to commit one save."""

    summary: PartSummary
    """That of its rank 0."""
    attempt: Attempt
    """What it is written as."""
    writers: dict[int, int]
    """For each node whose files are not in the storage for certain, the node that writes them."""
    committer: int

    @property
    def is_renamed(self) -> bool:
        return self.attempt != self.summary.attempt


class RescuePlan(Struct):
    """What to commit, oldest first, given the offers of some nodes."""

    nodes: list[int]
    saves: list[PlannedSave]


def read_offers(run: Run, job: str, round_number: int, nodes: Collection[int]) -> dict[int, Offer]:
    def read(node: int) -> Offer:
        return records.decode(run.get(offer_path(job, round_number, node), records.COMMIT_LIMIT), Offer)

    offers = in_parallel(
        read, list(nodes), run.backend.threads, run.timeout, f"Reading {run.where(names.JOBS)}"
    )
    return dict(zip(nodes, offers, strict=True))


def plan_rescue(run: Run, offers: Mapping[int, Offer]) -> RescuePlan:
    """Plan to commit the saves that these nodes can complete, as far as they are worth it."""
    saves = _offered_saves(offers)
    failed = {number for offer in offers.values() for number in offer.failed}
    commits = commits_since(run, min(save.summary.lineage.head for save in saves)) if saves else {}
    planned = {}
    for save in saves:
        if 0 in save.parts and lineage_of(save.summary, commits):
            planned[save.attempt] = _assign(run, save, has_failed=save.attempt.number in failed)
    chosen = worth_committing([save for save in saves if planned.get(save.attempt)])
    return RescuePlan(sorted(offers), [each for save in chosen if (each := planned[save.attempt])])


def _assign(run: Run, save: FoundSave, *, has_failed: bool) -> PlannedSave | None:
    """`None` if nobody has some node's parts."""
    holders_of = {
        node: [holder for holder, count in save.holders_of(ranks).items() if count == len(ranks)]
        for node, ranks in save.ranks_by_node().items()
    }
    nodes = range(save.summary.nodes)
    present = {node: node for node in nodes if node in holders_of.get(node, ())}
    absent = [node for node in nodes if node not in present]
    committer = min(save.holders_of([0]))

    if not has_failed and (not absent or published_manifests(run, str(save.attempt)).keys() >= set(absent)):
        return PlannedSave(save.summary_of(0), save.attempt, present, committer)
    if not all(holders_of.get(node) for node in absent):
        return None
    writers = present | {node: min(holders_of[node]) for node in absent}
    return PlannedSave(save.summary_of(0), _new_name(save.attempt, writers), writers, committer)


def _new_name(attempt: Attempt, writers: Mapping[int, int]) -> Attempt:
    """A silent node may be alive, and still writing. So its partner must not stand in for it in the same folder.

    Plans with the same writers give the same name, and a later round goes on with what an earlier one has written.
    """
    job = records.digest(f"{attempt} {sorted(writers.items())}".encode())[: len(attempt.job)]
    return attempt._replace(job=job)


def may_be_rescued(run: Run, save: FoundSave) -> bool:
    """Whether the agents that hold a part of a save could complete it, with other nodes' offers and manifests."""
    if not any(tier == MEMORY for part in save.parts.values() for _, tier in part.copies):
        return False
    job = save.attempt.job
    offers: dict[int, Offer] = {}
    with suppress(NotFoundError):  # The rescue has ended, and its marks are being removed.
        for round_number, offering in sorted(RescueMarks(run.marks(job)).offers.items()):
            offers |= read_offers(run, job, round_number, offering)
    views = [save, *(offered for offered in _offered_saves(offers) if offered.attempt == save.attempt)]
    nodes = set(published_manifests(run, str(save.attempt))).union(*(view.ranks_by_node() for view in views))
    return len(nodes) == save.summary.nodes and any(0 in view.parts for view in views)


def _offered_saves(offers: Mapping[int, Offer]) -> list[FoundSave]:
    return find_saves(
        {node: [Holding(part, MEMORY) for part in offers[node].parts] for node in sorted(offers)}
    )
