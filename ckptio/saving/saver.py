"""The phases of a save. `Saver._save` lists them, and docs/architecture.md draws them."""

import time
from collections.abc import Callable, Set
from concurrent import futures
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from ckptio import events
from ckptio.device.waits import device_timeout, wait_for_pinned
from ckptio.distributed.channel import Channel, Exchange
from ckptio.distributed.world import World
from ckptio.errors import CheckpointError, MissedDeadlineError, StorageError
from ckptio.format import records
from ckptio.format.names import Attempt
from ckptio.format.records import Entry
from ckptio.listeners import Listeners
from ckptio.log import log
from ckptio.saving.arguments import Metrics, check_metrics
from ckptio.saving.committer import Committer
from ckptio.saving.failures import Failure
from ckptio.saving.in_flight import InFlightSave, SaveFuture
from ckptio.saving.late_proofs import LateProofs, Standby
from ckptio.saving.local_plan import LocalPlan, StateSignature
from ckptio.saving.outage import OutageReport
from ckptio.saving.plan_agreement import agree_on_plan
from ckptio.saving.proofs import differ_on_devices
from ckptio.saving.request import (
    Obstacles,
    SaveCall,
    SaveDecision,
    SaveRequest,
    decide,
    index_entries,
    summarize_entries,
)
from ckptio.saving.write_path import WritePath
from ckptio.store.commit import PendingCommit
from ckptio.store.write.sections import WritePlan
from ckptio.store.writers import Writer
from ckptio.tensors.fingerprint import Digests
from ckptio.tensors.flatten import FlatState, python_gc_paused
from ckptio.tensors.stream import TensorStream


@dataclass
class _Captured:
    """This rank's state at the call. Its tensors are the live ones: nothing has been copied."""

    flat: FlatState
    signature: StateSignature
    metrics: dict[str, float]
    proofs: Digests | None
    """`None` if the last plan does not fit."""


class _Agreed(NamedTuple):
    """What the ranks have agreed on."""

    decision: SaveDecision
    entries: list[Entry]
    """Those of the checkpoint's index. Only rank 0 has them."""


class _Outcome(NamedTuple):
    future: SaveFuture | None
    """`None` if the save was put off."""
    failure: Failure | None
    """What the call is to raise. Like `outage`, it is the same on all ranks."""
    outage: OutageReport


class Saver:
    """Begins each save of a job, on the training thread."""

    def __init__(
        self, world: World, writer: Writer, write_path: WritePath, committer: Committer, listeners: Listeners
    ) -> None:
        self._world = world
        self._writer = writer
        self._write_path = write_path
        self._committer = committer
        self._listeners = listeners
        self._late_channel = world.channel("proofs")
        """The staging thread's."""
        self._plan: LocalPlan | None = None
        """The last one. It serves for as long as the tensors keep their names, shapes and sharding."""
        self._standby: Standby | None = None
        """That of `_plan`, once a save has needed it."""
        self._saves = 0
        self._may_miss_deadline = False
        """Not at the first save, and not twice in a row: a rank that is absent then is not just late."""
        self._has_freed_memory = False

    def save(
        self, step: int, capture: Callable[[int], FlatState], metrics: Metrics | None, *, durable: bool = True
    ) -> SaveFuture:
        """Save what `capture(step)` gives. Every rank calls this, and all return or all raise.

        An earlier save's failure is raised only once this save has ended, since it will probably end the job.
        """
        future, failure, _ = self._save(SaveCall(step, capture, metrics, durable, is_scheduled=False))
        assert future is not None
        if failure:
            futures.wait([future])
            self._committer.failures.raise_once(failure)
        return future

    def save_on_schedule(
        self, step: int, capture: Callable[[int], FlatState], metrics: Metrics | None, *, durable: bool
    ) -> SaveFuture | None:
        """`save` for `maybe_save`: it neither waits for a stall nor raises what may pass. `None` if it is put off."""
        call = SaveCall(step, capture, metrics, durable, is_scheduled=True)
        try:
            outcome = self._save(call)
        except (MissedDeadlineError, StorageError) as error:
            return self._fail_or_raise(call, error)
        self._committer.failures.raise_once(outcome.failure)
        self._committer.outage.raise_if_past_limit(outcome.outage)
        return outcome.future

    def _save(self, call: SaveCall) -> _Outcome:
        started = time.time()
        write_path = self._write_path
        with python_gc_paused(), device_timeout(self._world.timeout):
            with self._world.main.exchange(call.what) as exchange:
                # 1. Capture: take the state apart into plain values and named tensors.
                obstacles = write_path.before_capture(call)
                captured = self._examine(call.capture(call.step), call.metrics)

                # 2. Agree: each rank sends rank 0 a small request, and all get its decision.
                agreed = self._agree(exchange, call, self._request(captured, obstacles))
            late_proofs = self._prove_on_devices(call.what, captured, agreed)

            # 3. Plan: which rank writes which bytes to which files.
            if agreed.decision.needs_plan or self._plan is None:
                self._plan = self._make_plan(self._world.main, call.what, captured.flat, captured.signature)
            plan = self._plan
            stream = plan.stream(captured.flat)

            # 4. Stage: find a buffer, and copy the bytes to it. A blocking save skips the copy.
            if not self._make_room(call, plan, stream, captured.flat, agreed.decision):
                return self._outcome(None, agreed.decision)
            save = self._accept_call(call, plan, captured, agreed, started)
            future = save.future  # A snapshot gets another if it is committed after all.
            write_path.stage(save, stream, captured.flat, late_proofs)
            del captured  # Its signature is many small objects, which Python's collector would now walk.

        # 5. Write: each node writes its data files, and publishes its manifest.
        # 6. Commit: rank 0 makes the attempt a checkpoint (committer.py).
        # blocking.py does both now. background.py has left them to the agent and a thread.
        write_path.write_and_commit(save, stream)
        return self._outcome(future, agreed.decision)

    def _outcome(self, future: SaveFuture | None, decision: SaveDecision) -> _Outcome:
        failure = decision.earlier_failure
        if future and not self._write_path.can_stage:  # It has blocked, so all ranks know how it has ended.
            failure = failure or self._committer.failures.oldest_unraised()
        return _Outcome(None if decision.obstacles.is_stalled else future, failure, decision.outage)

    # What keeps `maybe_save` from saving

    def _fail_or_raise(self, call: SaveCall, error: CheckpointError) -> SaveFuture:
        """The ranks could not even agree on the save. Gives its failed future, if a later one may succeed."""
        outage = self._committer.outage
        if isinstance(error, MissedDeadlineError):
            if not self._may_miss_deadline:
                raise error
            self._may_miss_deadline = False
        elif not outage.may_pass(error):
            raise error
        attempt = Attempt(call.step, self._world.job, self._saves)
        future = SaveFuture()
        future.set_exception(self._committer.report(attempt, error, durable=call.durable, is_scheduled=True))
        if isinstance(error, StorageError):  # All ranks are here, so they can follow rank 0's clock.
            outage.raise_if_past_limit(self._world.main.ask_leader(call.what, outage.report, OutageReport))
        return future

    def _make_room(
        self, call: SaveCall, plan: LocalPlan, stream: TensorStream, flat: FlatState, decision: SaveDecision
    ) -> bool:
        """Whether there is room for the save. Even so it may be put off, and kept as a snapshot."""
        has_room = self._write_path.make_room(call, stream, plan.float_spans(flat.trained), decision)
        if decision.obstacles.is_stalled:
            self._put_off(call.step, "The last save to the storage has stalled.")
        elif not has_room and call.durable:
            self._put_off(
                call.step, "Every buffer is in use by a save, a replica or a file that has stalled."
            )
        elif not has_room:
            reason = "This snapshot is left out, since it has no buffer or no agent."
            self._listeners.emit(events.SavePutOff(call.step, reason))
        return has_room

    def _put_off(self, step: int, reason: str) -> None:
        is_news = self._committer.outage.note_put_off(step, self._saves, reason)
        if is_news and self._world.rank == 0:
            log.warning("The save of step %d is put off, and training goes on. %s", step, reason)
        self._listeners.emit(events.SavePutOff(step, reason))

    # The agreement

    def note_freed_memory(self) -> None:
        """A dead job's buffers are gone. Any thread may call it."""
        self._has_freed_memory = True

    def _examine(self, flat: FlatState, metrics: Metrics | None) -> _Captured:
        wait_for_pinned(flat.leaves.on_host())
        signature = StateSignature(flat)
        proofs = self._plan.prover.proofs(flat) if self._plan and self._plan.signature == signature else None
        return _Captured(flat, signature, check_metrics(metrics), proofs)

    def _request(self, captured: _Captured, obstacles: Obstacles) -> SaveRequest:
        proofs = captured.proofs
        has_freed_memory, self._has_freed_memory = self._has_freed_memory, False
        return SaveRequest(
            entries=summarize_entries(captured.flat),
            needs_plan=proofs is None,
            proofs=proofs.on_host if proofs else {},
            earlier_failure=self._committer.failures.oldest_unraised(),
            agent_problem=self._write_path.agent_problem(),
            has_trained=bool(captured.flat.trained),
            overwrites_snapshot=self._write_path.would_overwrite_snapshot(),
            has_device_proofs=bool(proofs and proofs.devices),
            can_prove_late=self._can_prove_late(captured),
            obstacles=obstacles,
            must_count_buffers=has_freed_memory and self._write_path.is_short_of_memory,
            outage=self._committer.outage.report(),
        )

    def _agree(self, exchange: Exchange, call: SaveCall, request: SaveRequest) -> _Agreed:
        requests = exchange.gather(request, SaveRequest)
        entries = index_entries(requests)
        if exchange.leads:
            self._committer.before_save(call.step, is_scheduled=call.is_scheduled)
        decision = exchange.broadcast(decide(requests, entries), SaveDecision)
        self._may_miss_deadline = True
        return _Agreed(decision, entries)

    # Replicas on devices. See late_proofs.py.

    def _can_prove_late(self, captured: _Captured) -> bool:
        plan = self._plan
        if plan is None or captured.proofs is None or not captured.proofs.devices:
            return False
        if self._standby is None:
            self._standby = Standby(plan, captured.flat.leaves)
        return self._write_path.has_room_for_standby(plan.size, self._standby.size, captured.proofs.devices)

    def _prove_on_devices(self, what: str, captured: _Captured, agreed: _Agreed) -> LateProofs | None:
        """Compare them now, and note in the decision if they differ. Or give what compares them later."""
        decision, entries = agreed
        if decision.needs_plan or not decision.has_device_proofs:
            return None
        assert captured.proofs is not None
        if decision.can_prove_late:
            assert self._standby is not None
            plan_again = partial(self._plan_again, what, entries, captured.flat.trained)
            return LateProofs(self._late_channel, captured.proofs, self._standby, plan_again)
        with self._world.main.exchange(what) as exchange:
            decision.needs_plan = differ_on_devices(exchange, captured.proofs)
        return None

    def _plan_again(
        self, what: str, entries: list[Entry], trained: Set[str], save: InFlightSave, staged: FlatState
    ) -> TensorStream:
        """On the staging thread, which the next save waits for. That save makes a plan of its own."""
        plan = self._make_plan(self._late_channel, what, staged, StateSignature(staged))
        save.size = plan.total_size
        save.write_plan = replace(
            save.write_plan, placement=plan.placement, trained=plan.float_spans(trained)
        )
        if save.pending_commit:
            save.pending_commit = replace(
                save.pending_commit, index=self._index(plan, entries), size=save.size
            )
            save.pending_commit.take_placement(plan.placement)
        return plan.stream(staged)

    # The plan

    def _make_plan(
        self, channel: Channel, what: str, flat: FlatState, signature: StateSignature
    ) -> LocalPlan:
        self._plan = self._standby = None  # If this fails, the next save must not use the old plan.
        global_plan = agree_on_plan(channel, what, flat, signature)
        with channel.exchange(what):  # A writer may refuse its share on one rank only.
            return LocalPlan(global_plan, signature, self._world.rank, self._writer)

    def _write_plan(self, plan: LocalPlan, flat: FlatState, decision: SaveDecision) -> WritePlan:
        """After `make_room`, which may wait for a commit: an incremental save must build on a recent one."""
        rank = self._world.rank
        return WritePlan(
            rank=rank,
            placement=plan.placement,
            values={name: value for name, value in flat.values.items() if rank in decision.keepers[name]},
            lineage=self._committer.lineage,
            trained=plan.float_spans(flat.trained),
        )

    def _index(self, plan: LocalPlan, entries: list[Entry]) -> bytes:
        return records.encode(
            {"nodes": self._world.nodes, "entries": entries, "tensors": Raw(plan.encoded_table)}
        )

    # The record

    def _accept_call(
        self, call: SaveCall, plan: LocalPlan, captured: _Captured, agreed: _Agreed, started: float
    ) -> InFlightSave:
        decision, entries = agreed
        save = self.accept(
            call.step,
            self._write_plan(plan, captured.flat, decision),
            index=self._index(plan, entries) if self._world.rank == 0 else None,
            size=plan.total_size,
            metrics=captured.metrics,
            started=started,
            durable=decision.is_durable(call) or not self._write_path.can_stage,
        )
        save.pieces = plan.share.pieces
        save.is_scheduled = call.is_scheduled
        save.has_trained = decision.has_trained
        save.overwrites_snapshot = decision.overwrites_snapshot
        return save

    def accept(
        self,
        step: int,
        write_plan: WritePlan,
        *,
        index: bytes | None,
        size: int,
        metrics: dict[str, float],
        started: float,
        durable: bool = True,
        imported: bool = False,
    ) -> InFlightSave:
        """Give a planned save its number and its record. Only rank 0 has the `index`."""
        attempt = self.next_attempt(step)
        pending_commit = None
        if index is not None:
            pending_commit = PendingCommit(
                attempt,
                index,
                self._world.size,
                size,
                metrics,
                started,
                blocked=0.0,
                imported=imported,
                metadata=self._committer.metadata,
                parent=self._committer.parent,
            )
            pending_commit.take_placement(write_plan.placement)
        self._listeners.emit(events.SaveStarted(step, durable, size))
        return InFlightSave(attempt, durable, size, metrics, started, write_plan, pending_commit)

    def next_attempt(self, step: int) -> Attempt:
        self._saves += 1
        return Attempt(step, self._world.job, self._saves)
