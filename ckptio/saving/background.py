"""Saves that go through a staging buffer to the node's agent, which writes them while training goes on.

    training thread   `stage`              copies the state, but for what can safely wait
    staging thread    `_finish_staging`    copies that or waits for the devices, and hands the buffer to the agent
    check thread      snapshot_guard.py    looks for NaN, if a snapshot is at stake
    securing thread   securer.py           has it copied to a partner node and to the disks, if the job has those
    the agent         agent/server.py      writes the node's files and its manifest
    commit thread     agent_writes.py      waits for the agent, and commits with the other ranks

With nothing to copy late, the training thread does the staging thread's part too. backlog.py has its waits for
the earlier saves.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from msgspec.structs import replace

from ckptio import events
from ckptio.agent import protocol
from ckptio.device import accelerator
from ckptio.device.waits import device_timeout
from ckptio.distributed.world import World
from ckptio.errors import CheckpointError, CoordinationError, TornSnapshotError
from ckptio.listeners import Listeners
from ckptio.saving.agent_writes import AgentWrites
from ckptio.saving.backlog import Backlog
from ckptio.saving.blocking import BlockingPath
from ckptio.saving.buffer_pool import BufferPool
from ckptio.saving.committer import Committer
from ckptio.saving.in_flight import InFlightSave, SaveStatus
from ckptio.saving.late_proofs import LateProofs
from ckptio.saving.late_staging import LateStaging
from ckptio.saving.node_agent import NodeAgent, launcher_will_restart
from ckptio.saving.request import Obstacles, SaveCall, SaveDecision
from ckptio.saving.securer import Securer
from ckptio.saving.snapshot_guard import SnapshotGuard
from ckptio.saving.step_guard import StepGuard
from ckptio.saving.write_path import WritePath
from ckptio.store.write.divergence import FloatSpan
from ckptio.tensors.flatten import FlatState
from ckptio.tensors.stream import TensorStream
from ckptio.threads import ThreadPool

_PATIENCE_FOR_A_COPY = 10.0
"""Seconds that a job which has failed gives its late copy. The GPU may be what is stuck."""


@dataclass(frozen=True, kw_only=True)
class BackgroundOptions:
    snapshots: bool
    replicas: int | None
    has_local_dir: bool
    late_copy: bool
    earlier_jobs: tuple[str, ...]
    """Those that had marks in the run when this job began."""


class BackgroundPath(WritePath):
    """Its attributes are the training thread's. The other threads change only the `InFlightSave` that they are given.

    With no memory for a buffer, or while it has no agent, it passes saves on to `fallback`, which blocks.
    """

    def __init__(
        self,
        world: World,
        agent: NodeAgent,
        committer: Committer,
        listeners: Listeners,
        fallback: BlockingPath,
        options: BackgroundOptions,
    ) -> None:
        self._world = world
        self._agent = agent
        self._committer = committer
        self._listeners = listeners
        self._fallback = fallback
        self._has_local_dir = options.has_local_dir
        self._agents_can_serve = True

        self._securer = Securer(world, listeners, committer.describe_snapshot, insists=bool(options.replicas))
        self._pool = BufferPool(
            world,
            self._securer,
            snapshots=options.snapshots,
            replicas=options.replicas,
            late_copy=options.late_copy,
        )
        self._staging = self._pool.staging
        self._slots = self._pool.slots
        self._stop_preparing = threading.Event()

        self._staging_thread = ThreadPool("ckptio-staging")
        self._writes = AgentWrites(world, committer, options.earlier_jobs)
        self._snapshot_guard = SnapshotGuard(world, self._writes.persist)
        self._backlog = Backlog(world, self._pool, committer.outage, fallback)

        self._latest: InFlightSave | None = None
        self._step_guard = StepGuard()
        agent.look_out(finish_copy=partial(self._staging_thread.drain, _PATIENCE_FOR_A_COPY))

    @property
    def can_stage(self) -> bool:
        return self._slots.count > 0 and self._agents_can_serve

    @property
    def is_short_of_memory(self) -> bool:
        return self._pool.is_short

    # Before the copy

    def before_capture(self, call: SaveCall) -> Obstacles:
        self.pause()
        if not call.durable:
            self._pool.want_snapshots()
        if call.is_scheduled:
            return self._backlog.wait_while_moving(durable=call.durable)
        # Now, so that a failure of the save that it waits for is raised by this call.
        self._backlog.wait(durable=call.durable)
        return Obstacles()

    def agent_problem(self) -> str | None:
        return self._agent.client.problem()

    def would_overwrite_snapshot(self) -> bool:
        """That happens with one buffer, or while the other is being written out."""
        snapshot = self._snapshot_guard.finite
        slot = self._slots.free()
        return snapshot is not None and slot is not None and self._slots.saves.get(slot) is snapshot

    def has_room_for_standby(self, size: int, standby_size: int, devices: Sequence[torch.device]) -> bool:
        return self.can_stage and self._pool.has_room_for_standby(size, standby_size, devices)

    def make_room(
        self, call: SaveCall, stream: TensorStream, trained: list[FloatSpan], decision: SaveDecision
    ) -> bool:
        durable = decision.is_durable(call)
        self._agents_can_serve = self._agent.mend(
            call.what, decision.agent_problem, durable=durable, in_outage=decision.outage.is_ongoing
        )
        if decision.obstacles.is_stalled:
            self._pool.want_second_buffer()
        count_before = self._slots.count
        if decision.needs_plan or decision.must_count_buffers or self._pool.must_count:
            self._count_slots(call.what, stream)

        if not self.can_stage:
            may_block = self._fallback.make_room(call, stream, trained, decision)
            if may_block:
                self.drain()  # A blocking save commits on this thread, so the commit thread must be done.
            return may_block
        if self._slots.count <= count_before:  # Else there is a new buffer, which is free.
            if decision.obstacles.lacks_buffer:
                return False
            if decision.overwrites_snapshot and not self._spare_snapshot(call, stream, trained):
                return False
        self._slots.wait_for_free()
        return True

    def _spare_snapshot(self, call: SaveCall, stream: TensorStream, trained: list[FloatSpan]) -> bool:
        """If training has diverged, commit the snapshot in the only free buffer. False if that stalls."""
        snapshot = self._snapshot_guard.finite
        self._snapshot_guard.check_before_overwriting(call.what, stream, trained)
        if call.is_scheduled and snapshot and snapshot.durable:
            return self._backlog.wait_for_buffer_together(call.what)
        return True

    def _count_slots(self, what: str, stream: TensorStream) -> None:
        """Keep as many buffers and replicas as every node has the memory for."""
        count, self._slots.replicas = self._pool.agree_on_budget(what, stream)
        if count < self._slots.count:
            self._snapshot_guard.commit_finite()  # Its buffer may be the one to go.
        self._slots.count = count
        if count < len(self._staging.buffers):
            self.drain()
            for slot in range(count, len(self._staging.buffers)):
                self._slots.saves.pop(slot, None)
                with suppress(CoordinationError):
                    self._agent.client.send(protocol.Reuse(self._world.rank, slot, gone=True))
            self._staging.keep(count)

    # Phase 4: stage

    def stage(
        self, save: InFlightSave, stream: TensorStream, flat: FlatState, late_proofs: LateProofs | None
    ) -> None:
        if not self.can_stage:
            return
        slot = self._slots.wait_for_free()
        self._slots.saves[slot] = self._latest = save
        if save.durable:
            self._committer.outage.last_write = save.future
        save.agent = self._agent.client
        save.replicas = self._slots.replicas
        save.goes_to_tiers = bool(save.replicas) or self._has_local_dir
        is_first = len(self._slots.saves) == 1 and self._slots.count > 1
        prepare_next = (
            partial(self._staging.prepare_one, 1, stream.size, stream.devices()) if is_first else None
        )
        step_guard = self._step_guard
        step_guard.begin(save, may_be_dropped=not (save.durable or late_proofs))
        late = LateStaging(stream.size, on_host=None, on_devices=[])
        try:
            with save.recording_failure():
                save.agent.send(protocol.Reuse(self._world.rank, slot))
                late = self._staging.copy(
                    late_proofs.standby.behind_stream(flat) if late_proofs else stream,
                    slot,
                    flat.deferrable,
                    step_guard.copy_on_write,
                    partial(step_guard.find_quiet, flat.optimizers),
                )
        finally:  # The other ranks count on this save, so it runs its course whatever has happened to the copy.
            save.blocked = max(time.time() - save.started, 0)
            self._queue_later_phases(save, lambda: self._staging.buffers[slot].memory)
            finish = partial(self._finish_staging, save, slot, stream.size, late, late_proofs)
            step_guard.hold_steps(late, flat.optimizers)
            if late or late_proofs:
                self._staging_thread.submit(finish)
            else:
                finish()
        if prepare_next:  # This save may have called the preparation off.
            self._prepare(prepare_next, delay=0)

    def _queue_later_phases(self, save: InFlightSave, buffer: Callable[[], memoryview]) -> None:
        """All wait for the end of the staging. The check may commit an older snapshot, which must come first."""
        if save.goes_to_tiers:
            self._securer.secure(save, buffer)
        queue_commit = partial(self._writes.commit_when_staged, save, durable=save.durable)
        # The agent checks what it writes. The ranks check only to learn which snapshot to keep.
        if self._snapshot_guard.finite or (save.has_trained and not save.durable):
            self._snapshot_guard.check_behind(save, buffer, then=queue_commit)
        else:
            queue_commit()

    def _finish_staging(
        self, save: InFlightSave, slot: int, size: int, late: LateStaging, late_proofs: LateProofs | None
    ) -> None:
        """`size` is that of the rank's stream."""
        try:
            with save.recording_failure(), device_timeout(self._world.timeout):
                if late_proofs and late_proofs.replicas_differ(save):
                    self._write_with_new_plan(save, slot, late, late_proofs)
                elif not save.error:
                    self._hand_over_and_fill(save, slot, size, late)
            if isinstance(save.error, TornSnapshotError):
                self._step_guard.quiet_moments.distrust()
            elif save.is_with_agent:
                self._listeners.emit(events.SaveStaged(save.step, save.durable, save.size, save.blocked))
        finally:  # Even after a Ctrl-C, since other threads wait for the status.
            late.release()
            self._leave_staging(save)

    def _hand_over_and_fill(self, save: InFlightSave, slot: int, size: int, late: LateStaging) -> None:
        """The agent writes behind the late copy, as far as that has come."""

        def advance(ready: int) -> None:
            assert save.agent is not None
            save.agent.send(protocol.Advance(save.number, ready if ready < size else None))

        ready = late.start if late.start < size else None
        self._writes.hand_over(save, slot, self._staging.buffers[slot], size, ready)
        late.run(self._world.timeout, advance)
        save.is_with_agent = True

    def _write_with_new_plan(
        self, save: InFlightSave, slot: int, late: LateStaging, late_proofs: LateProofs
    ) -> None:
        """The buffer is not laid out as the new plan's stream. So this thread writes it, even if it is a snapshot."""
        save.durable = save.bypasses_agent = True
        with late_proofs.channel.exchange(f"the copy of step {save.step}"):
            late.run(self._world.timeout, advance=lambda ready: None)
        stream = late_proofs.plan_again(save, late_proofs.standby.rebuild(self._staging.buffers[slot].memory))
        save.manifest = self._fallback.write(save, stream, self._fallback.patience_for(save))

    def _leave_staging(self, save: InFlightSave) -> None:
        save.write_plan = replace(save.write_plan, values={})  # The agent has them, and they may be large.
        if save.error:
            self._writes.tell_agent(save)  # The node's other ranks are waiting for this one.
        if save.durable:
            save.move_to(SaveStatus.WRITING)
        elif save.error:
            self._committer.fail(save)
        elif save.goes_to_tiers:
            save.move_to(SaveStatus.IN_MEMORY)  # The securing thread completes its future.
        else:
            save.succeed(self._committer.describe_snapshot(save))

    def _finish_late_copy(self, timeout: float | None = None) -> bool:
        """Wait for the staging thread, and leave the state as if nothing had been copied late."""
        self._stop_preparing.set()
        self._step_guard.hurry()
        has_ended = self._staging_thread.drain(timeout)
        if has_ended:
            self._step_guard.copy_on_write.remove()
        return has_ended

    # Phases 5 and 6: write and commit

    def write_and_commit(self, save: InFlightSave, stream: TensorStream) -> None:
        if not self.can_stage:
            self._fallback.write_and_commit(save, stream)

    def run_in_turn(self, work: Callable[[], None]) -> None:
        self._writes.run_in_turn(work)

    # Between saves

    def prepare_buffers(self, size: int, delay: float) -> None:
        """A save or a resume that comes first calls it off."""
        self.pause()
        self._prepare(partial(self._pool.prepare, size, accelerator.devices_in_use()), delay)

    def _prepare(self, work: Callable[[threading.Event], None], delay: float) -> None:
        self._stop_preparing = stop = threading.Event()

        def prepare() -> None:
            # The next save meets a failure again, and reports it.
            with suppress(CheckpointError, RuntimeError), device_timeout(self._world.timeout):
                if not stop.wait(delay):
                    work(stop)

        self._staging_thread.submit(prepare)

    def agent_with_saves(self) -> str | None:
        return self._agent.client.address if self._slots.saves else None

    def commit_newest_snapshot(self, is_wanted: Callable[[InFlightSave], bool]) -> None:
        latest = self._latest
        newest = self._snapshot_guard.finite if latest and latest.is_torn else latest
        if newest and not newest.durable and is_wanted(newest):
            self._writes.persist(newest)
            self._writes.commit_thread.drain()

    def forget_snapshots(self) -> None:
        if self._latest:
            with suppress(CoordinationError):
                self._agent.client.send(protocol.Forget(self._latest.number))
        self._latest = self._snapshot_guard.finite = self._securer.acknowledged = None

    def pause(self) -> None:
        self._finish_late_copy()
        self._snapshot_guard.drain()

    def drain(self) -> None:
        if self._slots.saves:
            self._finish_late_copy()
        self._snapshot_guard.drain()
        self._securer.drain()
        self._writes.commit_thread.drain()

    # The end

    def before_end(self) -> None:
        self._agent.stop_looking()
        self._stop_preparing.set()

    def drain_while_moving(self) -> bool:
        """The agents can do all that is left after the copy. So a launcher that keeps them alive need not wait."""

        def commits_have_ended(timeout: float) -> bool:
            return self._snapshot_guard.drain(timeout) and self._writes.commit_thread.drain(timeout)

        if not self._finish_late_copy(_PATIENCE_FOR_A_COPY):
            return False
        if launcher_will_restart():
            return self._securer.drain(0) and commits_have_ended(0)
        return self._backlog.drain_while_moving(self._securer.drain, commits_have_ended)

    def close(self, *, finished: bool, wait: bool) -> None:
        self._step_guard.remove_hooks()
        self._staging_thread.stop(wait=self._finish_late_copy(None if wait else 1))
        is_all_committed = self._latest is None or self._latest.status is SaveStatus.COMMITTED
        awaits_rescue = not (finished or is_all_committed or launcher_will_restart())
        self._agent.leave(finished=finished, awaits_rescue=awaits_rescue)
        self._snapshot_guard.close(wait)
        self._securer.close(finished=finished)
        self._writes.commit_thread.stop(wait)
        self._staging.keep(0, discard=finished)
