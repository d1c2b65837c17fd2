"""A restart's search for what dead jobs have left in its nodes' memory and on their disks."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ckptio.agent import admin, protocol
from ckptio.agent.rescue_plan import may_be_rescued
from ckptio.distributed.world import World
from ckptio.errors import listed
from ckptio.format.names import Attempt
from ckptio.log import log
from ckptio.saving.nearby import NearbySaves, Uncommitted, holdings_of
from ckptio.store.commit import Lineage
from ckptio.store.run import Run
from ckptio.tiers.choice import FoundSave, Holding, commits_since, find_saves, lineage_of
from ckptio.tiers.disk import check_local_dir, find_parts
from ckptio.tiers.parts import PartCopy

_PATIENCE_FOR_AN_AGENT = 15.0
_PATIENCE_FOR_A_RESCUE = 8.0
"""Both in seconds without progress."""


class _Findings(NamedTuple):
    """What rank 0 makes of the nodes' holdings."""

    name: str
    saves: list[FoundSave]
    uncommitted: list[tuple[Attempt, Lineage]]
    """The whole saves that are newer than the storage's checkpoints, best first."""
    awaits_rescue: bool = False
    """Whether there is a newer one yet, which only the agents can commit, with nodes that are not in this job."""


class OrphanedAgents:
    """This host's agents that have outlived a job of the run. While they are leased, none of them rescues."""

    def __init__(self, run: Run, job: str) -> None:
        self._run = run
        self._job = job
        self._addresses: set[str] = set()
        self.leases: list[admin.Lease] = []

    def lease(self) -> list[PartCopy]:
        for address in protocol.addresses(self._run.url):
            try:
                self.leases.append(admin.Lease(address, self._job, _PATIENCE_FOR_AN_AGENT))
                self._addresses.add(address)
            except TimeoutError:
                log.warning("An earlier job's agent does not answer, so its snapshots are passed over.")
            except OSError:
                self._await_refusing_agent(address)
        return [copy for lease in self.leases for copy in lease.copies]

    def _await_refusing_agent(self, address: str) -> None:
        """Usually its job is alive. If not, it is of an older release, and commits its saves by itself."""
        status = admin.inquire(address, self._run.timeout / 2, settle=True)
        if status and status.orphaned:
            self._addresses.add(address)

    def give_back(self) -> None:
        """They take up their rescue again."""
        while self.leases:
            self.leases.pop().close()

    def await_rescue(self) -> None:
        self.give_back()
        for address in self._addresses:
            admin.await_rescue(address, _PATIENCE_FOR_A_RESCUE, self._run.timeout / 2)

    def dismiss(self) -> None:
        """They exit, and their memory is freed."""
        with suppress(KeyError):
            while True:
                admin.dismiss(self._addresses.pop())
        self.give_back()


def search(run: Run, world: World, what: str, orphans: OrphanedAgents, local_dir: str | None) -> NearbySaves:
    """All ranks call this, before the job lists the run's commits."""
    findings, copies = _look(run, world, what, orphans, local_dir, may_wait=True)
    if findings.awaits_rescue:
        with world.main.exchange(what):
            orphans.await_rescue()
        findings, copies = _look(run, world, what, orphans, local_dir, may_wait=False)
    nearby = NearbySaves(world, findings.name, findings.saves, copies)
    by_attempt = {save.attempt: save for save in findings.saves}
    nearby.uncommitted = [
        Uncommitted(by_attempt[attempt], lineage) for attempt, lineage in findings.uncommitted
    ]
    return nearby


def own_saves(world: World, what: str, address: str) -> NearbySaves:
    """What the job's own agents hold, for a resume in mid-run. All ranks call this."""
    with world.main.exchange(what) as exchange:
        copies: list[PartCopy] = []
        with suppress(OSError):
            lease = admin.Lease(address, world.job, _PATIENCE_FOR_AN_AGENT)
            copies = lease.copies
            lease.close()
        saves = _put_together(world, exchange.gather(holdings_of(world, copies), list[Holding]))
        findings = exchange.broadcast(_Findings(os.urandom(6).hex(), saves, []), _Findings)
    return NearbySaves(world, findings.name, findings.saves, copies)


def _look(
    run: Run, world: World, what: str, orphans: OrphanedAgents, local_dir: str | None, *, may_wait: bool
) -> tuple[_Findings, list[PartCopy]]:
    with world.main.exchange(what) as exchange:
        copies = orphans.lease()  # First: a dead job's agent unlocks its folder before it lends.
        if local_dir:
            check_local_dir(local_dir, run.url, run.timeout)
            copies += find_parts(local_dir, run.url, run.timeout)
        saves = _put_together(world, exchange.gather(holdings_of(world, copies), list[Holding]))
        findings = _judge(run, saves, may_wait=may_wait) if exchange.leads else None
        return exchange.broadcast(findings, _Findings), copies


def _put_together(world: World, holdings_by_rank: Sequence[list[Holding]]) -> list[FoundSave]:
    """On rank 0. The other ranks have gathered nothing, and get nothing."""
    if not holdings_by_rank:
        return []
    return find_saves({node: holdings_by_rank[ranks[0]] for node, ranks in enumerate(world.nodes)})


def _judge(run: Run, saves: list[FoundSave], *, may_wait: bool) -> _Findings:
    """On rank 0. A job's mark proves that its saves belong to this run, and not to an earlier one at this URL."""
    marked = set(filter(run.shows_job, {save.attempt.job for save in saves}))
    eligible = [save for save in saves if save.attempt.job in marked]
    commits = commits_since(run, min(save.summary.lineage.head for save in eligible)) if eligible else {}

    def age(save: FoundSave) -> tuple[int, str, int]:
        """A later job's save is the better one, even at a lower step: its script may have been changed."""
        return len(marked.intersection(save.summary.earlier_jobs)), save.attempt.job, save.attempt.number

    uncommitted = []
    not_whole = []
    for save in sorted(eligible, key=age, reverse=True):
        lineage = lineage_of(save.summary, commits)
        if lineage and save.is_whole:
            uncommitted.append((save.attempt, lineage))
        elif lineage and not uncommitted:
            not_whole.append(save)

    # With replicas, every save that was acknowledged is whole without any one node. Nobody is waited for then.
    unreplicated = [save for save in not_whole if not save.summary.is_replicated]
    awaits_rescue = may_wait and any(may_be_rescued(run, save) for save in unreplicated)
    if not_whole and not awaits_rescue:
        _tell_of_loss(not_whole[-1])
    return _Findings(os.urandom(6).hex(), saves, uncommitted, awaits_rescue)


def _tell_of_loss(save: FoundSave) -> None:
    missing = sorted(set(range(save.summary.world_size)) - save.parts.keys())
    log.warning(
        "The last job's save of step %d cannot be resumed: no node of this job has the part of rank %s.",
        save.attempt.step,
        listed(missing),
    )
