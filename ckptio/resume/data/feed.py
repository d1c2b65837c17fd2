"""Starts passes over one loader, and carries its position from each to the next."""

import copy
import inspect
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from ckptio.errors import ConfigError
from ckptio.format.position import Kind, Position, Worker
from ckptio.resume import randomness
from ckptio.resume.data import isolation, sampling, streams
from ckptio.resume.data.attributes import is_stateful
from ckptio.resume.data.hugging_face import has_shuffle_buffer
from ckptio.resume.data.order import Order
from ckptio.resume.data.passes import Pass, next_turn
from ckptio.resume.data.reader import Begin, Reader
from ckptio.resume.data.tape import Tape
from ckptio.resume.data.workers import Workers


def _iterable_kind(dataset: Any) -> Kind:
    if streams.is_streaming(dataset):
        return "streaming" if streams.yields_each_sample(dataset) else "replayed"
    if has_shuffle_buffer(dataset):
        return "replayed"
    if is_stateful(dataset):
        return "stateful"
    # An iterator's state is found without calling `iter`, which may read or draw: by the class it returns.
    method = type(dataset).__iter__
    code, names = getattr(method, "__code__", None), getattr(method, "__globals__", {})
    made = [getattr(type(dataset), name, names.get(name)) for name in code.co_names] if code else []
    generator = bool(code and code.co_flags & inspect.CO_GENERATOR)
    found = any(isinstance(cls, type) and hasattr(cls, "__next__") and is_stateful(cls) for cls in made)
    return "stateful" if found and not generator else "replayed"


def _order_of(loader: DataLoader[Any]) -> Order:
    if isinstance(loader.dataset, IterDataPipe):
        raise ConfigError(
            "resumable() does not take DataPipes, which torch has retired. Use an IterableDataset."
        )
    if loader.num_workers > 1 and not loader.in_order:
        raise ConfigError(
            "resumable() needs in_order=True: batches in the order that workers happen to finish them "
            "cannot be repeated after a restart."
        )
    for dataset in streams.within(loader.dataset):
        isolation.isolate(dataset)
    if not isinstance(loader.dataset, IterableDataset):
        return sampling.order_of(loader)
    kind = _iterable_kind(loader.dataset)
    return streams.Streams(loader) if kind == "streaming" else Order(loader, kind)


def _epoch_of(value: object) -> int | None:
    epoch = getattr(value, "epoch", getattr(value, "_epoch", None))
    return epoch if type(epoch) is int else None


class Feed:
    def __init__(self, loader: DataLoader[Any], order: Order | None = None) -> None:
        self.loader = loader
        self.order = order or _order_of(loader)
        self.reader = Reader(loader, self.order.kind)
        self._pool: Workers | None = None  # Persistent workers.
        self._in_step = True  # Whether readers that outlive a pass are where the position says.
        source = getattr(self.order, "source", None)
        takers = {"sampler": source, "inner": getattr(source, "sampler", None), "dataset": loader.dataset}
        self._epoch_takers: dict[str, Any] = {k: v for k, v in takers.items() if hasattr(v, "set_epoch")}

    @property
    def lasting(self) -> bool:
        """Whether the same copies of the dataset serve every pass."""
        return self.loader.persistent_workers or not self.loader.num_workers

    @property
    def one_at_a_time(self) -> bool:
        """Whether a new pass ends the one before, because they would share workers or a dataset's place."""
        if self.loader.num_workers:
            return self.loader.persistent_workers
        return self.order.kind == "stateful" or bool(streams.within(self.loader.dataset))

    def between(
        self, epoch: int, after: Position | None = None, workers: list[Worker] | None = None
    ) -> Position:
        """The position before `epoch` begins. `describe` completes it."""
        at = Position(self.order.kind, {}, self.order.layout(), epoch=epoch)
        if after is not None:
            at.trains, at.restarts = after.trains, after.restarts
            at.seed = after.seed if self.loader.persistent_workers else None
            at.workers = workers if workers and self.lasting else []
        return at

    def describe(self, at: Position) -> Position:
        """A copy of a position between epochs, with what the user's objects hold now."""
        at = copy.copy(at)
        at.sampler = copy.copy(at.sampler)
        at.fingerprint, at.layout, at.total = (
            self.order.fingerprint(),
            self.order.layout(),
            self.order.total(),
        )
        at.epochs = {k: e for k, v in self._epoch_takers.items() if (e := _epoch_of(v)) is not None}
        at.attributes = self.reader.attributes.capture()
        self.order.note(at)
        return at

    def restore(self, at: Position) -> None:
        """Put the user's objects where `at` has them, and have the next pass load the readers."""
        for key, taker in self._epoch_takers.items():
            if key in at.epochs:
                taker.set_epoch(at.epochs[key])
        self.reader.attributes.restore(at.attributes)
        self.order.restore(at)
        self._in_step = False

    def stop_workers(self) -> None:
        if self._pool is not None:
            self._pool.stop()
            self._pool = None

    def start(self, at: Position, name: str) -> Pass:
        """Begin the epoch that `at` stands before, or continue the one that it stands in."""
        if not at.open:
            for key, taker in self._epoch_takers.items():
                # Any other number was chosen by the user's own call.
                if key != "dataset" and _epoch_of(taker) in (None, at.epoch - 1):
                    taker.set_epoch(at.epoch)
            at = self.describe(at)
            at.open, at.seeded, at.draws = True, at.seed is None, {}
            return self._open(at, name)
        # Replaying draws numbers that the saved run drew long before its checkpoint.
        now = randomness.get_all()
        self.restore(at)
        try:
            started = self._open(copy.deepcopy(at), name)
        finally:
            randomness.set_all(now)
        self.order.own.set_generators(at.sampler.generators or {})
        return started

    def _open(self, at: Position, name: str) -> Pass:
        loader, order, local = self.loader, self.order, not self.loader.num_workers
        readers = max(loader.num_workers, 1)
        known = at.workers if len(at.workers) == readers else [Worker()] * readers
        at.workers = [copy.copy(worker) for worker in known]

        def draw_seed() -> bool:
            if at.seeded:
                seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
                at.seed = seed if at.seed is None else at.seed
            return at.seeded

        def workers() -> Workers | None:
            if local and not loader.pin_memory:
                return None
            pool = self._pool or Workers(loader, reader, at.seed or 0)
            self._pool = pool if loader.persistent_workers else None
            return pool

        reader = copy.copy(self.reader)
        reader.collate = loader.collate_fn
        tape = Tape(at.draws, order.own, private=order.private or (local and at.kind == "replayed"))
        steps = order.open(at, tape, draw_seed, name)
        # A worker of a map-style loader may have had no task since the restore, so it is always told.
        load = not self._in_step or (not local and at.kind in ("map", "distributed"))
        begins = [
            Begin(copy.copy(worker) if load else None, self._seek(at, number))
            for number, worker in enumerate(at.workers)
        ]
        started = Pass(at, order, reader)
        self._in_step = False
        try:
            started.start(steps, tape, begins, workers, name)
        except BaseException:
            started.stop(keep_workers=False)
            self.stop_workers()
            raise
        return started

    def _seek(self, at: Position, worker: int) -> streams.Seek | None:
        if isinstance(self.order, streams.Streams):
            return self.order.seek(at, worker, next_turn(at.workers))
        return streams.Seek(at.epoch) if at.kind == "replayed" else None

    def stop(self, running: Pass) -> None:
        if running.running:
            running.stop(keep_workers=self.loader.persistent_workers)
            self._in_step = running.finished
