"""One pass over a loader: hands out tasks, and moves the position as batches are delivered."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import torch
from msgspec.structs import replace
from rich.console import Console
from rich.markup import escape
from rich.progress import track

from ckptio.errors import StateMismatchError
from ckptio.format.position import Position, Worker
from ckptio.resume import updates
from ckptio.resume.data.order import Order, Step
from ckptio.resume.data.reader import FETCH, PASS, SKIP, Begin, Reader, Reply, Report, Task, thaw
from ckptio.resume.data.tape import Tape
from ckptio.resume.data.workers import Workers


def next_turn(workers: list[Worker]) -> int:
    """The worker whose batch comes next: the first that is a round behind, or else the first."""
    most = max(worker.batches for worker in workers)
    last = max(number for number, worker in enumerate(workers) if worker.batches == most)
    return (last + 1) % len(workers)


def _tasks(
    steps: Iterator[Step], lead: list[int], size: int | None, begins: list[Any], sent: deque[tuple[int, Step]]
) -> Iterator[Task]:
    # Not a method: the workers would hold their pass in a cycle, and outlive it until a collection.
    numbers = count()
    for asked in lead:
        number = next(numbers)
        yield number, asked, size, begins[number] if number < len(begins) else None
    for number, step in zip(numbers, steps, strict=False):
        sent.append((number, step))
        yield number, FETCH, step[0], begins[number] if number < len(begins) else None


class Pass:
    """Owns an open position, and changes it only when a batch reaches the user."""

    def __init__(self, at: Position, order: Order, reader: Reader) -> None:
        self.at, self._order, self._reader = at, order, reader
        self._local = not at.layout.workers
        self._continued = at.batches > 0
        self.before = [Worker()] * len(at.workers) if self._continued else self._frozen(at.workers)
        """The workers as the pass found them."""
        self._reports = [replace(worker, random=dict(worker.random)) for worker in at.workers]
        self._sent: deque[tuple[int, Step]] = deque()
        self._last: Step | None = None
        self._live = set(range(len(at.workers)))
        self._replies: Iterator[Reply] = iter(())
        self._workers: Workers | None = None
        self.running, self.finished = True, False
        self.with_gradients = torch.is_grad_enabled()
        self._updates, self._stepped = updates.count(), False

    @property
    def stepped(self) -> bool:
        """Whether the model was trained during this pass."""
        if self.running:
            self._stepped = self.with_gradients and updates.count() != self._updates
        return self._stepped

    def start(
        self,
        steps: Iterator[Step],
        tape: Tape,
        begins: list[Begin],
        workers: Callable[[], Workers | None],
        name: str,
    ) -> None:
        """Start the readers, and bring them to the position."""
        at, reader = self.at, self._reader
        rounds = max(worker.replay for worker in at.workers)
        lead = [SKIP if done < worker.replay else PASS for done in range(rounds) for worker in at.workers]
        lead += [PASS] * next_turn(at.workers)
        if self._local:
            with tape.step("begin"):
                reader.begin(begins.pop())
        tasks = _tasks(steps, lead, at.layout.batch_size, begins, self._sent)
        self._workers = workers()
        self._replies = self._workers.run(tasks) if self._workers else map(reader.__getitem__, tasks)
        if self._local and at.kind == "replayed":
            replies = self._replies
            self._replies = iter(lambda: tape.pull(next, replies), None)
        title = f"Replaying {at.batches} batches of {escape(repr(name))}"
        for asked in (
            track(lead, title, console=Console(stderr=True)) if at.kind == "replayed" and lead else lead
        ):
            reply = next(self._replies)
            if asked == SKIP:
                self._check_replayed(reply, name)

    def _check_replayed(self, reply: Reply, name: str) -> None:
        number, samples, _, _, report = reply
        index = number % len(self._reports)
        checks = self.at.workers[index].checks
        if samples is None or (checks and report and report.check not in checks):
            fault = "ended early" if samples is None else "gave other samples"
            raise StateMismatchError(
                f"Loader {name!r} cannot continue its epoch: its dataset {fault} when it was replayed, so "
                "samples would be repeated or skipped. Build it with the same data and seed, give it "
                f"state_dict and load_state_dict, or start the loader afresh with resume(skip=[{name!r}])."
            )
        if report and self.at.kind == "replayed":
            self._take(index, report)

    def _take(self, index: int, report: Report) -> None:
        latest = self._reports[index]
        latest.random.update(report.random)
        if not self._local:
            latest.state = report.state
        if self.at.kind != "replayed":
            # A replay starts from the beginning of the pass; its reports matter only to the next pass.
            worker = self.at.workers[index]
            worker.random, worker.state = latest.random, latest.state

    def __next__(self) -> Any:
        at = self.at
        while self._live:
            number, samples, ended, batch, report = next(self._replies)
            while (sent := self._sent.popleft())[0] != number:
                pass  # The user caught that batch's exception and went on.
            index = number % len(at.workers)
            worker = at.workers[index]
            if samples is not None:
                worker.batches += 1
                worker.replay += at.kind in ("replayed", "stateful")
            if report:
                self._take(index, report)
                if at.kind != "replayed":
                    worker.replay = 0
                elif report.check is not None:
                    worker.checks += (report.check,)
            if ended:
                self._live.discard(index)
                worker.ended = at.kind == "stateful"
            if samples is not None:
                at.batches += 1
                self._last = sent[1]
                self._order.count(at, samples, sent[1])
                return batch
        raise StopIteration

    def _frozen(self, workers: list[Worker]) -> list[Worker]:
        return [replace(w, random=dict(w.random), state=thaw(w.state)) for w in workers]

    def _look(self) -> None:
        """Without workers nothing is prefetched, so the user's objects are read only when it matters."""
        at, reader = self.at, self._reader
        if self._local and self.running and at.kind != "replayed":
            worker = at.workers[0]
            if reader.stateful and (self._last is not None or worker.ended):
                if (state := reader.state()) is None:
                    return  # The last good state stays, and the batches since then are read again.
                worker.state = self._reports[0].state = copy.deepcopy(state)
                worker.replay = 0
            if not worker.replay:
                at.attributes = reader.attributes.capture()

    def snapshot(self) -> Position:
        """The position from which this pass would continue."""
        self._look()
        at = self._order.snapshot(self.at, self._last)
        at.trains |= self.stepped
        at.workers, at.draws = self._frozen(at.workers), dict(at.draws)
        return at

    def carried(self) -> list[Worker]:
        """What readers that outlive this pass take into the next."""
        self._look()
        return self._frozen([Worker(random=w.random, state=w.state) for w in self._reports])

    def stop(self, *, keep_workers: bool) -> None:
        if self.running:
            self._look()
            self.at, self._last = self._order.snapshot(self.at, self._last), None
            self._stepped, self.running = self.stepped, False
            self._replies = iter(())
            if self._local:
                self._reader.close()
            if self._workers and not keep_workers:
                self._workers.stop()
            self._workers = None
