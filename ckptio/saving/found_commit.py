"""Commit a dead job's save from the copies that this job's nodes have."""

from functools import partial
from typing import NamedTuple

from ckptio.distributed.channel import Channel
from ckptio.distributed.world import World
from ckptio.errors import CorruptError
from ckptio.format.names import Attempt
from ckptio.format.records import Commit
from ckptio.saving.nearby import NearbySaves, UncommittedSave
from ckptio.store.run import Run
from ckptio.store.write.manifests import Published
from ckptio.threads import on_progress
from ckptio.tiers.choice import FoundSave, commit_of
from ckptio.tiers.parts import MemoryCopy
from ckptio.tiers.snapshot import commit_snapshot, first_intact_copy, write_node


class _WriterReport(NamedTuple):
    """What a rank tells rank 0."""

    manifests: dict[int, Published]
    """By the dead job's node."""
    first_record: bytes
    """That of the dead job's rank 0, from the rank that has written its part. So the commit needs no link."""


def commit_found_save(
    run: Run, world: World, channel: Channel, nearby: NearbySaves, found: UncommittedSave, attempt: Attempt
) -> Commit | None:
    """All ranks call this. Gives `None` if the run has gone on without the save.

    `attempt` is a name of this job's, since the dead job's agents may have begun to write under theirs.
    """
    save = found.save
    what = f"the commit of step {attempt.step}"
    try:
        with on_progress(world.storage_pulse.beat), channel.exchange(what) as exchange:
            reports = exchange.gather(_write_own_share(run, world, nearby, found, attempt), _WriterReport)
            commit = _commit(run, save, attempt, reports) if exchange.leads else None
            return exchange.broadcast(commit, Commit | None)
    except CorruptError:
        # Another job may have committed it, and deleted the files under `local_dir` that were being read.
        if commit := channel.ask_leader(what, partial(commit_of, run, save.summary), Commit | None):
            return commit
        raise


def _write_own_share(
    run: Run, world: World, nearby: NearbySaves, found: UncommittedSave, attempt: Attempt
) -> _WriterReport:
    save = found.save
    copies_of = partial(nearby.copies_of, save)
    manifests = {}
    first_record = b""
    for node, ranks in save.ranks_by_node().items():
        if _writer_of(world, save, node, ranks) != world.rank:
            continue
        summaries = [save.summary_of(rank) for rank in ranks]
        manifests[node] = write_node(run, attempt, summaries, copies_of, found.lineage)
        if 0 in ranks:
            first_record = first_intact_copy(copies_of(0), save.summary_of(0)).encoded_record()
    return _WriterReport(manifests, first_record)


def _writer_of(world: World, save: FoundSave, node: int, ranks: list[int]) -> int:
    """The rank that writes the files of one of the dead job's nodes. It is on a node that holds most of them."""
    counts = save.holders_of(ranks)
    holders = sorted(holder for holder, count in counts.items() if count == max(counts.values()))
    holder = node if node in holders else holders[node % len(holders)]
    its_ranks = world.nodes[holder]
    return its_ranks[node % len(its_ranks)]


def _commit(run: Run, save: FoundSave, attempt: Attempt, reports: list[_WriterReport]) -> Commit | None:
    """On rank 0."""
    by_node = {node: manifest for report in reports for node, manifest in report.manifests.items()}
    manifests = [by_node[node] for node in sorted(by_node)]
    first = save.summary_of(0)
    (record,) = (report.first_record for report in reports if report.first_record)
    record_alone = MemoryCopy(first, record, memoryview(b""))
    commit = commit_snapshot(run, attempt, first, lambda rank: [record_alone], manifests)
    return commit or commit_of(run, first)
