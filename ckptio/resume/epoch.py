"""One iteration over a loader: hands out tasks, and moves the position as batches are delivered."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from ckptio.errors import StateMismatchError
from ckptio.format.position import MAP_STYLE_KINDS, SEEKABLE_KINDS, Position, WorkerPosition
from ckptio.log import python_random_kept
from ckptio.resume.order import BatchPlan, SampleOrder
from ckptio.resume.readers.batch_reader import BatchReader
from ckptio.resume.readers.messages import (
    FETCH,
    PASS_TURN,
    REPORT,
    SKIP,
    ReaderReply,
    ReaderReport,
    ReaderStart,
    ReaderTask,
    unpickled,
)
from ckptio.resume.readers.turns import next_turn
from ckptio.resume.readers.workers import LoaderWorkers
from ckptio.resume.rng.record import RngRecord
from ckptio.state import optimizer_steps


class ReaderLaunch(NamedTuple):
    """What an iteration needs to start its readers from its position, as it begins and after a skip."""

    get_starts: Callable[[], list[ReaderStart]]
    get_workers: Callable[[], LoaderWorkers | None]
    name: str
    """The loader's, for messages."""


class _TaskSource(Iterator[ReaderTask]):
    """Numbers the tasks of an iteration: first some queued actions, then a fetch for each batch of the order.

    The workers hold this object, so it must not refer to its `EpochIterator`. In such a cycle they would
    outlive their loop until the next garbage collection.
    """

    def __init__(
        self,
        plans: Iterator[BatchPlan],
        actions: list[int],
        batch_size: int | None,
        starts: list[ReaderStart],
    ) -> None:
        self._plans = plans
        self._actions = deque(actions)
        self._batch_size = batch_size
        self._starts = starts
        self._next_number = 0
        self.in_flight: deque[tuple[int, BatchPlan]] = deque()
        """The number and the plan of each fetch whose batch has not been delivered."""

    def __next__(self) -> ReaderTask:
        number = self._next_number
        if self._actions:
            action = self._actions.popleft()
            request = self._batch_size
        else:
            plan = next(self._plans)
            self.in_flight.append((number, plan))
            action = FETCH
            request = plan.request
        self._next_number += 1
        start = self._starts[number] if number < len(self._starts) else None
        return ReaderTask(number, action, request, start)

    def pop_plan(self, task_number: int) -> BatchPlan:
        """The plan of an answered task. Any before it raised an exception, which the user caught."""
        while True:
            number, plan = self.in_flight.popleft()
            if number == task_number:
                return plan

    def end_with(self, actions: list[int]) -> None:
        """Fetch nothing more."""
        self._plans = iter(())
        self._actions = deque(actions)


class EpochIterator:
    """Owns an open position, and changes it only when a batch reaches the user, however far workers prefetch."""

    def __init__(
        self,
        position: Position,
        order: SampleOrder,
        reader: BatchReader,
        plans: Iterator[BatchPlan],
        rng_record: RngRecord,
        launch: ReaderLaunch,
    ) -> None:
        self.position = position
        self.running = True
        """Until `stop`."""
        self.finished = False
        """Set by its owner, once it has run out of batches or has failed to start."""
        self.began_midway = position.batches > 0
        self.with_gradients = torch.is_grad_enabled()
        self.is_next_of_iter = False
        """Set by its owner, if it is that of a `next(iter(loader))`."""
        self.takes_skips = True
        """Cleared by its owner, if the batches that the script has asked to skip are those of a later loop."""
        self.skipped_at_start = 0
        """Set by its owner: the batches that it has passed over before its first."""
        self.draws_in_threads = False
        """Whether a reader has reported draws that no replay could repeat."""

        self._order = order
        self._reader = reader
        self._plans = plans
        self._rng_record = rng_record
        self._launch = launch
        self._readers_started = False
        self._planned_ahead: deque[BatchPlan] = deque()
        """While the readers are not started, the batches that they would be prefetching."""
        self._reads_in_process = not position.layout.workers
        self._records_reads = False
        """Whether the dataset draws from this process's generators, and may have to be replayed."""
        self._tasks = _TaskSource(plans, actions=[], batch_size=None, starts=[])
        self._workers: LoaderWorkers | None = None
        self._replies: Iterator[ReaderReply] = iter(())
        self._unfinished_readers = set(range(len(position.workers)))
        self._last_delivered: BatchPlan | None = None
        self._reported = [
            WorkerPosition(random=dict(worker.random), state=worker.state) for worker in position.workers
        ]
        """The latest that each worker has reported. The position may hold less: what a replay starts from."""
        self._steps_at_start = optimizer_steps.count()
        self._stepped = False

    @property
    def stepped(self) -> bool:
        """Whether an optimizer has stepped during this iteration."""
        if self.running:
            self._stepped = self.with_gradients and optimizer_steps.count() != self._steps_at_start
        return self._stepped

    @property
    def was_trained_on(self) -> bool:
        """Whether this epoch's batches have been used for training, in this process or before a restart."""
        position = self.position
        return position.batches > 0 and (self.stepped or (self.began_midway and position.trains))

    # Starting.

    def start(self, *, will_skip: bool) -> None:
        """Get ready for the first batch. If a skip comes first, readers that can seek wait for it."""
        layout = self.position.layout
        if will_skip and self.position.kind in SEEKABLE_KINDS:
            # The sampler runs ahead all the same, since it may draw random numbers.
            self._planned_ahead.extend(islice(self._plans, layout.workers * layout.prefetch))
        else:
            self._start_readers()

    def _start_readers(self) -> None:
        """Start the readers, and bring them to the position."""
        starts = self._launch.get_starts()
        if self._reads_in_process:
            with self._rng_record.phase("begin"):
                self._reader.begin(starts[0])
            starts = []
            self._records_reads = self._reader.may_replay
            self._rng_record.watching |= self._records_reads
        actions = _actions_up_to(self.position.workers)
        plans = chain(list(self._planned_ahead), self._plans)
        self._tasks = _TaskSource(plans, actions, self.position.layout.batch_size, starts)
        self._workers = self._launch.get_workers()
        if self._workers:
            self._replies = self._workers.run(self._tasks)
        else:
            self._replies = map(self._reader.__getitem__, self._tasks)
        self._replay(actions, self._launch.name)
        self._planned_ahead.clear()
        self._readers_started = True

    def _replay(self, actions: list[int], name: str) -> None:
        """Take the replies to the tasks that lead up to the position."""
        to_replay = sum(worker.replay for worker in self.position.workers)
        first_batch = self.position.batches - to_replay
        shown: Iterable[int] = actions
        if to_replay and first_batch == 0:
            shown = _with_progress_bar(actions, f"Replaying {to_replay} batches of {name!r}")
        for batch_number, action in enumerate(shown, first_batch):
            if self._records_reads:
                reply = self._rng_record.replay(batch_number, next, self._replies)
            else:
                reply = next(self._replies)
            if action == SKIP:
                _check_replayed(reply, name)
                self._note_state(reply)

    # Delivering batches.

    def __iter__(self) -> "EpochIterator":
        return self

    def __next__(self) -> Any:
        position = self.position
        while self._unfinished_readers:
            if not self._readers_started:
                self._start_readers()
            if self._records_reads:
                reply = self._rng_record.record(position.batches, next, self._replies)
            else:
                reply = next(self._replies)
            task_number, samples, ended, batch, report = reply
            plan = self._tasks.pop_plan(task_number)
            worker_number = task_number % len(position.workers)
            worker = position.workers[worker_number]
            if samples is not None:
                worker.batches += 1
                if position.kind in ("replayed", "stateful"):
                    worker.replay += 1
            if report:
                self._apply_report(reply, report, worker)
            if ended:
                self._unfinished_readers.discard(worker_number)
                worker.ended = position.kind == "stateful"
            if samples is not None:
                position.batches += 1
                self._last_delivered = plan
                self._order.advance(position, samples, plan)
                return batch
        raise StopIteration

    def _apply_report(self, reply: ReaderReply, report: ReaderReport, worker: WorkerPosition) -> None:
        self.draws_in_threads |= report.draws_in_threads
        if report.digest is not None:
            worker.digests[worker.batches] = report.digest
        reported = self._note_state(reply)
        if reported and self.position.kind != "replayed":
            worker.random = reported.random
            worker.state = reported.state
            worker.replay = 0

    def _note_state(self, reply: ReaderReply) -> WorkerPosition | None:
        """If a reply reports its worker's state, keep that, and return all that is known of the worker."""
        report = reply.report
        if not (report and report.has_state):
            return None
        reported = self._reported[reply.task_number % len(self._reported)]
        reported.random.update(report.random)
        reported.state = report.state
        return reported

    # Skipping.

    def pass_over(self, count: int) -> None:
        """Move the position past `count` batches, or to the end of the epoch, and deliver none of them."""
        position = self.position
        if position.kind not in SEEKABLE_KINDS:
            deque(islice(self, count), maxlen=0)
            return
        self._stop_readers()
        wanted = position.batches + count
        last = self._order.pass_over(position, count, self._planned_ahead, self._plans)
        self._last_delivered = last or self._last_delivered
        has_ended = position.batches < wanted
        self._unfinished_readers = set() if has_ended else set(range(len(position.workers)))

    def _stop_readers(self) -> None:
        """Drop what has been prefetched. The readers start again from the position, as after a restart."""
        if not self._readers_started:
            return
        # They finish their tasks first, since those of a streaming dataset may be waiting for each other.
        self._tasks.end_with([])
        in_flight = self._tasks.in_flight
        for _ in range(len(in_flight)):
            with suppress(Exception):  # Nobody needs these batches. A dead worker fails the next start.
                if next(self._replies, None) is None:
                    break  # The other tasks had raised exceptions, which the user caught.
            self._planned_ahead.appendleft(in_flight.pop()[1])
        self._replies = iter(())
        self._workers = None
        self._readers_started = False

    # Saving.

    def snapshot(self) -> Position:
        """A copy of the position from which this iteration would continue."""
        position = self._complete_position() if self.running else self._position_with_todays_generators()
        position.trains |= self.stepped
        position.workers = _detached(position.workers)
        position.draws = self._rng_record.stored()
        return position

    def _complete_position(self) -> Position:
        """A copy of the position, with what is too slow to keep up after each batch."""
        self._capture_reader()
        return self._order.snapshot(self.position, self._last_delivered, self._plans)

    def _capture_reader(self) -> None:
        """Read the user's objects in this process. Without workers nothing is prefetched, so it can wait until now."""
        position, reader = self.position, self._reader
        worker = position.workers[0]
        has_moved = self._last_delivered is not None or worker.ended
        if self._reads_in_process and position.kind == "stateful" and has_moved:
            state = reader.state()
            if (
                state is not None
            ):  # Otherwise the last good one stays, and the batches since then are replayed.
                worker.state = copy.deepcopy(state)
                worker.replay = 0
                self._rng_record.forget()
        if self._reads_in_process and position.kind != "replayed" and not worker.replay:
            position.attributes = reader.attributes.capture()
            position.changes = None
        else:
            position.changes = reader.attributes.capture(since=position.attributes)

    def _position_with_todays_generators(self) -> Position:
        """Others may share the objects' generators, and have drawn from them since the loop was left."""
        position = self.position.shallow_copy()
        position.sampler.generators = self._order.attributes.generator_states()
        today = {"generators": self._reader.attributes.generator_states()}
        if position.changes:
            position.changes = position.changes | today
        else:
            position.attributes = position.attributes | today
        return position

    # Stopping.

    def stop(self, *, keep_workers: bool) -> None:
        """Deliver nothing more. An unfinished iteration can still give its `snapshot`."""
        if not self.running:
            return
        if not self.finished:
            self.position = self._complete_position()
        self._stepped = self.stepped  # Later steps belong to other loops.
        self.running = False
        if self._reads_in_process:
            self._reader.close()
        if self._workers and not keep_workers:
            self._workers.stop()
        self._plans = iter(())
        self._tasks.end_with([])
        if self.finished or not keep_workers:
            self._replies = iter(())
            self._workers = None

    def workers_for_next_iteration(self) -> list[WorkerPosition]:
        """What persistent workers take into the next iteration."""
        if not self.running:
            self._drain()
        return _detached(self._reported)

    def _drain(self) -> None:
        """The workers of a loop that was left early have read ahead. As with torch's own, that stays done."""
        replies, self._replies = self._replies, iter(())
        is_map_style = self.position.kind in MAP_STYLE_KINDS
        self._tasks.end_with([] if is_map_style else [REPORT] * len(self._reported))
        if self._workers is None or self.finished:
            return
        for _ in range(len(self._tasks.in_flight) + len(self._reported)):
            with suppress(Exception):  # Nobody needs these batches. A dead worker fails the next iteration.
                self._note_state(next(replies))
        self._workers = None


def _actions_up_to(workers: list[WorkerPosition]) -> list[int]:
    """The actions that make each worker replay its batches, and then give the turn to the one that is next."""
    rounds = max(worker.replay for worker in workers)
    replays = [SKIP if done < worker.replay else PASS_TURN for done in range(rounds) for worker in workers]
    return replays + [PASS_TURN] * next_turn(workers)


def _check_replayed(reply: ReaderReply, name: str) -> None:
    if reply.samples is None or (reply.report and reply.report.differs):
        fault = "ended early" if reply.samples is None else "gave other samples"
        raise StateMismatchError(
            f"Loader {name!r} cannot continue its epoch: its dataset {fault} when it was replayed, so "
            "samples would be repeated or skipped. Build it with the same data, and seed all that it draws; "
            f"give it state_dict and load_state_dict; or start the loader afresh with resume(skip=[{name!r}])."
        )


def _with_progress_bar(actions: list[int], title: str) -> Iterable[int]:
    with python_random_kept():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import track
    return track(actions, escape(title), console=Console(stderr=True))


def _detached(workers: list[WorkerPosition]) -> list[WorkerPosition]:
    """Copies that later batches do not change, with their states as plain data."""
    return [
        replace(
            worker, random=dict(worker.random), digests=dict(worker.digests), state=unpickled(worker.state)
        )
        for worker in workers
    ]
