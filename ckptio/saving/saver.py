"""The phases of a save. `Saver._save` lists them, and docs/architecture.md draws them."""

import time
from collections.abc import Callable, Set
from concurrent import futures
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from ckptio import errors, events
from ckptio.device.waits import device_timeout, wait_for_pinned
from ckptio.distributed.channel import Channel
from ckptio.distributed.world import World
from ckptio.errors import MissedDeadlineError, StorageError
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
from ckptio.saving.plan_agreement import agree_on_plan
from ckptio.saving.proofs import differ_on_devices
from ckptio.saving.request import (
    Obstacles,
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


class _Call(NamedTuple):
    """What the user has asked for."""

    step: int
    capture: Callable[[int], FlatState]
    metrics: Metrics | None
    durable: bool
    is_scheduled: bool
    """Whether it comes from `maybe_save`."""

    def __str__(self) -> str:
        return f"save({self.step})" if self.durable else f"save({self.step}, durable=False)"


class _Outcome(NamedTuple):
    """What the call gives, and what it raises instead. The latter is the same on all ranks."""

    future: SaveFuture | None
    failure: Failure | None
    past_limit: tuple[str, str] | None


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
        future, failure, _ = self._save(_Call(step, capture, metrics, durable, is_scheduled=False))
        assert future is not None
        if failure:
            futures.wait([future])
            self._committer.failures.raise_once(failure)
        return future

    def save_on_schedule(
        self, step: int, capture: Callable[[int], FlatState], metrics: Metrics | None, *, durable: bool
    ) -> SaveFuture | None:
        """`save` for `maybe_save`: it neither waits for a stall nor raises what may pass. `None` if it is put off."""
        outage = self._committer.outage
        try:
            future, failure, past_limit = self._save(
                _Call(step, capture, metrics, durable, is_scheduled=True)
            )
        except (MissedDeadlineError, StorageError) as error:
            is_absent = isinstance(error, MissedDeadlineError) and not self._may_miss_deadline
            if is_absent or not outage.may_pass(error):
                raise
            self._may_miss_deadline = False
            future = SaveFuture()
            attempt = Attempt(step, self._world.job, self._saves)
            future.set_exception(self._committer.report(attempt, error, durable=durable, is_scheduled=True))
            return future
        self._committer.failures.raise_once(failure)
        if past_limit:
            outage.note_raised()
            raise errors.rebuild(*past_limit)
        return future

    def _save(self, call: _Call) -> _Outcome:
        started = time.time()
        what = str(call)
        write_path = self._write_path
        with python_gc_paused(), device_timeout(self._world.timeout):
            with self._world.main.exchange(what) as exchange:
                # 1. Capture: take the state apart into plain values and named tensors.
                obstacles = write_path.before_capture(durable=call.durable, is_scheduled=call.is_scheduled)
                captured = self._examine(call.capture(call.step), call.metrics)
                flat = captured.flat

                # 2. Agree: each rank sends rank 0 a small request, and all get its decision.
                requests = exchange.gather(self._request(captured, obstacles), SaveRequest)
                entries = index_entries(requests)
                if exchange.leads:
                    self._committer.before_save(call.step)
                decision = exchange.broadcast(decide(requests, entries), SaveDecision)
            self._may_miss_deadline = True
            late_proofs = self._prove_on_devices(what, captured, decision, entries)

            # 3. Plan: which rank writes which bytes to which files.
            if decision.needs_plan or self._plan is None:
                self._plan = self._make_plan(self._world.main, what, flat, captured.signature)
            stream = self._plan.stream(flat)
            durable = call.durable and not decision.obstacles.is_stalled
            has_room = write_path.make_room(
                what,
                stream,
                self._plan.float_spans(flat.trained),
                decision,
                may_block=durable or not call.is_scheduled,
            )
            is_put_off = durable != call.durable or not has_room
            if is_put_off:
                self._put_off(call, decision.obstacles)
            if not has_room:
                return _Outcome(None, decision.earlier_failure, decision.past_limit)
            save = self.accept(
                call.step,
                self._write_plan(self._plan, flat, decision),
                index=self._index(self._plan, entries) if exchange.leads else None,
                size=self._plan.total_size,
                metrics=captured.metrics,
                started=started,
                durable=durable or not write_path.can_stage,
            )
            save.pieces = self._plan.share.pieces
            save.is_scheduled = call.is_scheduled
            save.has_trained = decision.has_trained
            save.overwrites_snapshot = decision.overwrites_snapshot
            future = save.future

            # 4. Stage: copy the bytes to a buffer. A blocking save skips this.
            write_path.stage(save, stream, flat, late_proofs)
            del captured  # Its signature is many small objects, which Python's collector would now walk.

        # 5. Write: each node writes its data files, and publishes its manifest.
        # 6. Commit: rank 0 makes the attempt a checkpoint (committer.py).
        # blocking.py does both now. background.py has left them to the agent and a thread.
        write_path.write_and_commit(save, stream)
        own_failure = None if write_path.can_stage else self._committer.failures.oldest_unraised()
        return _Outcome(
            None if is_put_off else future, decision.earlier_failure or own_failure, decision.past_limit
        )

    def _put_off(self, call: _Call, obstacles: Obstacles) -> None:
        if not call.durable:
            if obstacles.lacks_buffer:
                self._listeners.emit(
                    events.SavePutOff(call.step, "Every buffer is in use, so this snapshot is left out.")
                )
            return
        if obstacles.is_stalled:
            reason = "The last save to the storage has stalled."
        else:
            reason = "Every buffer is in use, since replicas or writes to `local_dir` have stalled."
        is_news = self._committer.outage.note_put_off(call.step, self._saves, reason)
        if is_news and self._world.rank == 0:
            log.warning("The save of step %d is put off, and training goes on. %s", call.step, reason)
        self._listeners.emit(events.SavePutOff(call.step, reason))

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
            past_limit=self._committer.outage.error_past_limit() if self._world.rank == 0 else None,
        )

    # Replicas on devices. See late_proofs.py.

    def _can_prove_late(self, captured: _Captured) -> bool:
        plan = self._plan
        if plan is None or captured.proofs is None or not captured.proofs.devices:
            return False
        if self._standby is None:
            self._standby = Standby(plan, captured.flat.leaves)
        return self._write_path.has_room_for_standby(plan.size, self._standby.size, captured.proofs.devices)

    def _prove_on_devices(
        self, what: str, captured: _Captured, decision: SaveDecision, entries: list[Entry]
    ) -> LateProofs | None:
        """Compare them now, and note in `decision` if they differ. Or give what compares them later."""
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
                attempt, index, self._world.size, size, metrics, started, blocked=0.0, imported=imported
            )
            pending_commit.take_placement(write_plan.placement)
        self._listeners.emit(events.SaveStarted(step, durable, size))
        save = InFlightSave(attempt, durable, size, metrics, started, write_plan, pending_commit)
        if durable:
            self._committer.outage.last_write = save.future
        return save

    def next_attempt(self, step: int) -> Attempt:
        self._saves += 1
        return Attempt(step, self._world.job, self._saves)
