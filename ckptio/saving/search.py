"""A restart's search for what dead jobs have left in its nodes' memory and on their disks."""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from ckptio.agent import admin, protocol
from ckptio.agent.rescue_plan import may_be_rescued
from ckptio.distributed.world import World
from ckptio.errors import listed
from ckptio.format.names import Attempt
from ckptio.log import log
from ckptio.saving.nearby import NearbySaves, holdings_of
from ckptio.store.commit import Lineage
from ckptio.store.run import Run
from ckptio.tiers.choice import FoundSave, Holding, commits_since, find_saves, lineage_of
from ckptio.tiers.disk import check_local_dir, find_parts
from ckptio.tiers.parts import PartCopy

_PATIENCE_FOR_AN_AGENT = 15.0
_PATIENCE_FOR_A_RESCUE = 8.0
"""Both in seconds without progress."""
_PATIENCE_FOR_AN_EXIT = 5.0


class Findings(NamedTuple):
    """What rank 0 makes of the nodes' holdings."""

    name: str
    saves: list[FoundSave]
    uncommitted: list[tuple[Attempt, Lineage]]
    """The whole saves that are newer than the storage's checkpoints, best first."""
    whole_elsewhere: list[Attempt]
    """Those that are newer yet, and whose missing parts may be on nodes that are not in this job."""
    awaits_rescue: bool = False
    """Whether the agents may commit one of those, and are worth waiting for."""


class OrphanedAgents:
    """This host's agents that have outlived a job of the run. While they are leased, none of them rescues."""

    def __init__(self, run: Run, job: str) -> None:
        self._run = run
        self._job = job
        self.addresses: set[str] = set()
        self.leases: list[admin.AgentLease] = []

    def lease(self) -> list[PartCopy]:
        """Lease those that are not leased yet, and give the parts of all."""
        self._lease(protocol.addresses(self._run.url))
        return [copy for lease in self.leases for copy in lease.copies]

    def _lease(self, addresses: Iterable[str]) -> None:
        for address in sorted(set(addresses) - {lease.address for lease in self.leases}):
            try:
                self.leases.append(admin.AgentLease(address, self._job, _PATIENCE_FOR_AN_AGENT))
                self.addresses.add(address)
            except TimeoutError:
                log.warning("An earlier job's agent does not answer, so its snapshots are passed over.")
            except OSError:
                self._await_refusing_agent(address)

    def _await_refusing_agent(self, address: str) -> None:
        """Usually its job is alive. If not, it is of an older release, and commits its saves by itself."""
        status = admin.inquire(address, self._run.timeout / 2, settle=True)
        if status and status.orphaned:
            self.addresses.add(address)

    def give_back(self) -> None:
        """They take up their rescue again."""
        leases, self.leases = self.leases, []
        for lease in leases:
            lease.close()

    def await_rescue(self) -> None:
        self.give_back()
        for address in self.addresses:
            admin.await_rescue(address, _PATIENCE_FOR_A_RESCUE, self._run.timeout / 2)

    def dismiss(self) -> None:
        """Have them exit, and wait for that: only then does their memory show as free."""
        self._lease(self.addresses)  # One that is not leased would first finish its rescue.
        for address in self.addresses:
            admin.dismiss(address)
        self.give_back()
        deadline = time.monotonic() + _PATIENCE_FOR_AN_EXIT
        while self.addresses.intersection(protocol.addresses(self._run.url)) and time.monotonic() < deadline:
            time.sleep(0.02)


def search(
    run: Run, world: World, what: str, orphans: OrphanedAgents, local_dir: str | None
) -> tuple[Findings, NearbySaves]:
    """All ranks call this, before the job lists the run's commits."""
    findings, copies = _look(run, world, what, orphans, local_dir, may_wait=True)
    if findings.awaits_rescue:
        with world.main.exchange(what):
            orphans.await_rescue()
        findings, copies = _look(run, world, what, orphans, local_dir, may_wait=False)
    if _lacks_copies(world, findings.saves, copies):
        # The last job's ranks have died between this rank's look and that of the node's first, which speaks for it.
        copies = _copies_on_host(run, orphans, local_dir)
    nearby = NearbySaves(world, findings.name, findings.saves, copies)
    nearby.set_uncommitted(findings.uncommitted)
    return findings, nearby


def own_saves(world: World, what: str, address: str) -> NearbySaves:
    """What the job's own agents hold, for a resume in mid-run. All ranks call this."""
    with world.main.exchange(what) as exchange:
        copies: list[PartCopy] = []
        with suppress(OSError):
            lease = admin.AgentLease(address, world.job, _PATIENCE_FOR_AN_AGENT)
            copies = lease.copies
            lease.close()
        saves = _put_together(world, exchange.gather(holdings_of(world, copies), list[Holding]))
        findings = exchange.broadcast(Findings(os.urandom(6).hex(), saves, [], []), Findings)
    return NearbySaves(world, findings.name, findings.saves, copies)


def _look(
    run: Run, world: World, what: str, orphans: OrphanedAgents, local_dir: str | None, *, may_wait: bool
) -> tuple[Findings, list[PartCopy]]:
    with world.main.exchange(what) as exchange:
        if local_dir:
            check_local_dir(local_dir, run.url, run.timeout)
        copies = _copies_on_host(run, orphans, local_dir)
        saves = _put_together(world, exchange.gather(holdings_of(world, copies), list[Holding]))
        findings = _judge(run, saves, may_wait=may_wait) if exchange.leads else None
        return exchange.broadcast(findings, Findings), copies


def _copies_on_host(run: Run, orphans: OrphanedAgents, local_dir: str | None) -> list[PartCopy]:
    copies = orphans.lease()  # First: a dead job's agent unlocks its folder before it lends.
    if local_dir:
        copies += find_parts(local_dir, run.url, run.timeout)
    return copies


def _lacks_copies(world: World, saves: list[FoundSave], copies: list[PartCopy]) -> bool:
    """Whether this rank has not found all that its node is said to hold."""
    found = {(copy.summary.attempt, copy.summary.rank, copy.tier) for copy in copies}
    return any(
        holder == world.node and (save.attempt, rank, tier) not in found
        for save in saves
        for rank, part in save.parts.items()
        for holder, tier in part.copies
    )


def _put_together(world: World, holdings_by_rank: Sequence[list[Holding]]) -> list[FoundSave]:
    """On rank 0. The other ranks have gathered nothing, and get nothing."""
    if not holdings_by_rank:
        return []
    return find_saves({node: holdings_by_rank[ranks[0]] for node, ranks in enumerate(world.nodes)})


def newer_than_commits(run: Run, saves: Sequence[FoundSave]) -> list[tuple[Attempt, Lineage]]:
    """Those of the saves that the run has not gone beyond, each with what its commit would follow.

    A job's mark proves that its saves belong to this run, and not to an earlier one at this URL.
    """
    marked = set(filter(run.shows_job, {save.attempt.job for save in saves}))
    eligible = [save for save in saves if save.attempt.job in marked]
    commits = commits_since(run, min(save.summary.lineage.head for save in eligible)) if eligible else {}
    return [(save.attempt, lineage) for save in eligible if (lineage := lineage_of(save.summary, commits))]


def _judge(run: Run, saves: list[FoundSave], *, may_wait: bool) -> Findings:
    """On rank 0."""
    lineages = dict(newer_than_commits(run, saves))
    jobs = {attempt.job for attempt in lineages}

    def age(save: FoundSave) -> tuple[int, str, int]:
        """A later job's save is the better one, even at a lower step: its script may have been changed."""
        return len(jobs.intersection(save.summary.earlier_jobs)), save.attempt.job, save.attempt.number

    uncommitted = []
    not_whole = []
    for save in sorted((save for save in saves if save.attempt in lineages), key=age, reverse=True):
        if save.is_whole:
            uncommitted.append((save.attempt, lineages[save.attempt]))
        elif not uncommitted:
            not_whole.append(save)

    # With replicas, every save that was acknowledged is whole without any one node. Nobody is waited for then.
    unreplicated = [save for save in not_whole if not save.summary.is_replicated]
    awaits_rescue = may_wait and any(may_be_rescued(run, save) for save in unreplicated)
    if not_whole and not awaits_rescue:
        _tell_of_loss(not_whole[-1])
    whole_elsewhere = [save.attempt for save in not_whole if not _has_heard_all_nodes(save, saves)]
    return Findings(os.urandom(6).hex(), saves, uncommitted, whole_elsewhere, awaits_rescue)


def _has_heard_all_nodes(save: FoundSave, saves: list[FoundSave]) -> bool:
    """Whether as many nodes hold something of the save's job as that job had."""
    holders = {
        holder
        for other in saves
        if other.attempt.job == save.attempt.job
        for part in other.parts.values()
        for holder, _ in part.copies
    }
    return len(holders) >= save.summary.nodes


def _tell_of_loss(save: FoundSave) -> None:
    missing = sorted(set(range(save.summary.world_size)) - save.parts.keys())
    log.warning(
        "The last job's save of step %d cannot be resumed: no node of this job has the part of rank %s.",
        save.attempt.step,
        listed(missing),
    )
