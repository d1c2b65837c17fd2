"""Hand staged saves to the agent, and commit them on the commit thread once it has written them."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ckptio import errors
from ckptio.agent import protocol
from ckptio.agent.buffers import Buffer
from ckptio.distributed.world import World
from ckptio.errors import CoordinationError
from ckptio.saving.committer import Committer
from ckptio.saving.in_flight import InFlightSave
from ckptio.threads import ThreadPool
from ckptio.tiers.parts import PartRecord, PartSummary


class AgentWrites:
    """Phases 5 and 6 of a background save. Any thread may call it, but the saves must come in their order."""

    def __init__(self, world: World, committer: Committer, earlier_jobs: tuple[str, ...]) -> None:
        """`earlier_jobs` had marks in the run when this one began."""
        self.commit_thread = ThreadPool("ckptio-commit")
        self._world = world
        self._committer = committer
        self._earlier_jobs = earlier_jobs

    def hand_over(self, save: InFlightSave, slot: int, buffer: Buffer, size: int, ready: int | None) -> None:
        """The buffer has the rank's stream of `size` bytes, or so far only up to `ready`."""
        assert save.agent is not None
        world = self._world
        buffer.shared = True
        if save.pending_commit:
            save.pending_commit.blocked = save.blocked
        placement = save.write_plan.placement
        summary = PartSummary(
            attempt=save.attempt,
            rank=world.rank,
            node=world.node,
            node_size=len(world.node_ranks),
            nodes=len(world.nodes),
            world_size=world.size,
            size=size,
            durable=save.durable,
            is_replicated=bool(save.replicas),
            lineage=self._committer.lineage,
            earlier_jobs=self._earlier_jobs,
            files_are_stream=placement.files_are_stream,
        )
        pieces = None if placement.pieces is save.pieces else save.pieces
        record = PartRecord(save.write_plan, save.pending_commit, pieces)
        save.agent.share_environment()
        save.agent.send(protocol.Handover(summary, record, slot, len(buffer.memory), ready), [buffer.fd])

    def commit_when_staged(self, save: InFlightSave, *, durable: bool) -> None:
        """`durable` is as at the call. A snapshot is committed only if it has had to bypass the agent."""

        def commit_if_due() -> None:
            save.wait_until_staged()
            if durable or save.bypasses_agent:
                self._commit(save)

        if durable:  # Again, since the check for NaN may just have queued an older snapshot.
            self._committer.outage.last_write = save.future
        if self.commit_thread.submit(commit_if_due).cancelled() and durable:
            save.fail(CoordinationError("The job has ended, and left its saves to the agents."))

    def persist(self, snapshot: InFlightSave) -> None:
        """Commit a snapshot after all. Its buffer is taken until that is done."""
        snapshot.make_durable()
        self._committer.outage.last_write = snapshot.future
        self.commit_thread.submit(partial(self._commit, snapshot, was_snapshot=True))

    def run_in_turn(self, work: Callable[[], None]) -> None:
        """Do `work` on the commit thread, before any later save's commit."""
        self.commit_thread.submit(work)

    def _commit(self, save: InFlightSave, *, was_snapshot: bool = False) -> None:
        """On the commit thread, once the save is staged."""
        assert save.agent is not None
        if not (save.error or save.bypasses_agent):
            with save.recording_failure():
                if was_snapshot:
                    save.agent.send(protocol.Persist(save.number))
                save.manifest = save.agent.written(save.number)
        self._committer.commit(save)
        self.tell_agent(save)
        self._committer.finalize(save)

    def tell_agent(self, save: InFlightSave) -> None:
        """Tell the agent how a save has ended, unless all that it lacks is a rank or an agent.

        A save that training goes on from, and that the storage has refused, stays as a snapshot.
        """
        assert save.agent is not None
        with suppress(CoordinationError):
            if save.error is None:
                save.agent.send(protocol.Done(save.number))
            elif not isinstance(save.error, CoordinationError):
                stays = save.is_with_agent and (save.is_scheduled or save.goes_to_tiers)
                save.agent.send(protocol.Drop(save.number, errors.describe(save.error), stays))
