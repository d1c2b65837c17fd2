"""Starts iterations over one loader, and carries its position from each to the next."""

import copy
import inspect
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from ckptio.errors import ConfigError, StateMismatchError
from ckptio.format.position import SEEKABLE_KINDS, LoaderKind, Position, WorkerPosition
from ckptio.log import log
from ckptio.resume import samplers, streaming, subclasses
from ckptio.resume.epoch import EpochIterator, ReaderLaunch
from ckptio.resume.introspection import subsets
from ckptio.resume.introspection.reach import attributes_of, is_stateful
from ckptio.resume.libraries import hugging_face, streaming_memory
from ckptio.resume.libraries.streaming_iteration import StreamingSeek, streaming_datasets_within
from ckptio.resume.order import SampleOrder
from ckptio.resume.readers.batch_reader import BatchReader
from ckptio.resume.readers.messages import ReaderStart
from ckptio.resume.readers.turns import next_turn
from ckptio.resume.readers.workers import LoaderWorkers
from ckptio.resume.rng.record import RngRecord
from ckptio.state.rng import randomness
from ckptio.state.rng.generators import derive_seed


class LoaderDriver:
    """Does the work of the user's `DataLoader`, whose own iterator is never made.

    It holds what outlives an iteration: the order, the reader that each iteration copies, and any persistent
    workers. It does not hold the position; `LoopTracker` decides which one to start from.

    An open position holds the user's objects twice: as the epoch began, and what had changed by the save. To
    continue it, the driver *rewinds* them to the first, replays, and *catches up* with the second.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        _check_supported(loader)
        for dataset in streaming_datasets_within(loader.dataset):
            streaming_memory.isolate(dataset)
        self.loader = loader
        self.order = _order_of(loader)
        self.reader = BatchReader(loader, self.order.kind)
        for path in self.reader.attributes.opaque_iterators:
            log.warning(
                "%s is an iterator, whose place cannot be saved, so it starts again after a restart. If batches "
                "depend on it, keep a number or a list instead.",
                ".".join(map(str, path)),
            )
        sampler = self.order.sampler
        self.subsets_digest = subsets.identify(loader.dataset, sampler)
        """As the loader was built."""
        self._persistent_workers: LoaderWorkers | None = None
        self._readers_in_place = True
        """Whether the readers that outlive an iteration are where the position says."""
        parts = {"sampler": sampler, "inner": getattr(sampler, "sampler", None), "dataset": loader.dataset}
        self._with_set_epoch: dict[str, Any] = {
            key: part for key, part in parts.items() if hasattr(part, "set_epoch")
        }

    @property
    def allows_only_one_iteration(self) -> bool:
        """Whether a new iteration ends the one before, because they would share workers or a dataset's place."""
        if self.loader.num_workers:
            return self.loader.persistent_workers
        keeps_place = self.order.kind == "stateful" and is_stateful(self.loader.dataset)
        return keeps_place or bool(streaming_datasets_within(self.loader.dataset))

    # Positions between epochs.

    def position_before(self, epoch: int, previous: EpochIterator | None = None) -> Position:
        """The position before `epoch` begins, with what `previous` hands on. `with_current_state` completes it."""
        position = Position(self.order.kind, fingerprint={}, layout=self.order.layout(), epoch=epoch)
        if previous is None:
            return position
        ended = previous.position
        position.trains = ended.trains
        position.restarts = ended.restarts
        was_no_epoch = epoch == ended.epoch and ended.batches > 0
        position.looks = ended.looks + 1 if was_no_epoch else ended.looks
        if self.loader.persistent_workers:
            position.seed = ended.seed
            position.workers = previous.workers_for_next_iteration()
        return position

    def with_current_state(self, position: Position) -> Position:
        """A copy of a position between epochs, with what the user's objects hold now."""
        position = position.shallow_copy()
        position.fingerprint = self.order.fingerprint()
        position.layout = self.order.layout()
        position.total = self.order.total()
        epochs = {key: _epoch_of(part) for key, part in self._with_set_epoch.items()}
        position.epochs = {key: epoch for key, epoch in epochs.items() if epoch is not None}
        position.attributes = self.reader.attributes.capture()
        if not self.loader.num_workers:
            position.workers = [WorkerPosition(state=copy.deepcopy(self.reader.idle_dataset.capture()))]
        self.order.capture(position)
        position.fingerprint = self.with_subsets(position.fingerprint)
        return position

    def with_subsets(self, fingerprint: dict[str, Any]) -> dict[str, Any]:
        """An order's fingerprint, with the digest of the dataset's subsets if it has any."""
        if self.subsets_digest is None:
            return fingerprint
        return fingerprint | {subsets.FINGERPRINT_KEY: self.subsets_digest}

    # Restoring.

    def restore(self, position: Position) -> None:
        """Put the user's objects where they were at the save, and have the next iteration load the readers."""
        self._rewind(position)
        if position.open:
            self._catch_up(position)
        elif not self.loader.num_workers:
            # At once, so that what the script does to its dataset before the next epoch stays done.
            state = position.workers[0].state if position.workers else None
            self.reader.idle_dataset.restore(state or {})
            self._readers_in_place = True

    def _rewind(self, position: Position) -> None:
        """Put the user's objects where a replay starts from."""
        for key, part in self._with_set_epoch.items():
            if key in position.epochs:
                part.set_epoch(position.epochs[key])
        self.reader.attributes.restore(position.attributes)
        self.order.restore(position)
        self._readers_in_place = False

    def _catch_up(self, position: Position) -> None:
        """The reverse of `_rewind`, for what the rest of the program shares with the loader."""
        self._catch_up_reader(position)
        self.order.catch_up(position)
        self.order.attributes.set_generators(position.sampler.generators or {})

    def _catch_up_reader(self, position: Position) -> None:
        if position.changes:
            self.reader.attributes.restore(position.attributes, position.changes)

    # Starting and stopping iterations.

    def start(
        self, position: Position, name: str, *, reset_generators: bool, will_skip: bool
    ) -> EpochIterator:
        """Begin the epoch that `position` stands before, or continue the one that it stands in.

        `name` is the loader's, for messages. `reset_generators` takes back what has been drawn from the
        objects' own generators since `restore`. `will_skip` says that it will first pass over some batches.
        """
        if not position.open:
            return self._begin_epoch(position, name, will_skip)
        if reset_generators:
            self._catch_up(position)
        return self._continue_epoch(position, name, will_skip)

    def _begin_epoch(self, position: Position, name: str, will_skip: bool) -> EpochIterator:
        for key, part in self._with_set_epoch.items():
            if key != "dataset" and not _was_given_another_epoch(part, position.epoch):
                part.set_epoch(position.epoch)
        position = self.with_current_state(position)
        position.open = True
        position.seeded = position.seed is None
        position.draws = {}
        position.subsets = self._current_subsets()
        return self._open(position, name, will_skip)

    def _continue_epoch(self, position: Position, name: str, will_skip: bool) -> EpochIterator:
        # Replaying draws numbers that the saved run drew long before its checkpoint, so these are set again.
        global_states = randomness.get_all()
        order_states = self.order.attributes.generator_states()
        reader_states = self.reader.attributes.generator_states()

        self._rewind(position)
        if position.subsets not in (None, self._current_subsets()):
            raise StateMismatchError(
                f"Loader {name!r} cannot continue its epoch: the indices of its subset are not those that the "
                f"epoch began with. Choose them by a seed, or start the loader afresh with resume(skip=[{name!r}])."
            )
        try:
            iteration = self._open(copy.deepcopy(position), name, will_skip)
        finally:
            randomness.set_all(global_states)

        if position.sampler.generators is not None:
            self.order.attributes.set_generators(order_states)
        if self._reader_needs_catching_up(position):
            self._catch_up_reader(position)
            self.reader.attributes.set_generators(reader_states)
        return iteration

    def _reader_needs_catching_up(self, position: Position) -> bool:
        was_replayed = not position.layout.workers and (
            position.kind == "replayed" or position.workers[0].replay
        )
        if not was_replayed:
            return True
        # After a replay, only what others have changed is still to be set. Threads may be using the rest.
        return bool(position.changes) and not hugging_face.reads_in_threads(self.loader.dataset)

    def _current_subsets(self) -> int | None:
        """An iterable dataset may choose its subset as it is iterated, so only its first one is compared."""
        if self.subsets_digest is None or isinstance(self.loader.dataset, IterableDataset):
            return None
        return subsets.identify(self.loader.dataset)

    def _open(self, position: Position, name: str, will_skip: bool) -> EpochIterator:
        """Start an iteration that owns `position`, and bring its readers there."""
        reader_count = max(self.loader.num_workers, 1)
        if len(position.workers) != reader_count:
            position.workers = [WorkerPosition()] * reader_count
        position.workers = [replace(worker, digests=dict(worker.digests)) for worker in position.workers]
        reader = copy.copy(self.reader)
        reader.collate = self.loader.collate_fn

        rng_record = RngRecord(position.draws, self.order.attributes, watching=self.order.draws_mid_epoch)
        plans = self.order.open(position, rng_record, partial(self._draw_seed, position), name)
        # A worker that can seek may have had no task since the restore, or have read past a skip.
        has_seeking_workers = self.loader.num_workers > 0 and position.kind in SEEKABLE_KINDS
        must_load = has_seeking_workers or not self._readers_in_place
        launch = ReaderLaunch(
            get_starts=partial(self._reader_starts, position, must_load),
            get_workers=partial(self._workers_for, reader, position),
            name=name,
        )
        iteration = EpochIterator(position, self.order, reader, plans, rng_record, launch)
        self._readers_in_place = False
        try:
            iteration.start(will_skip=will_skip)
        except BaseException:
            iteration.finished = True
            iteration.stop(keep_workers=False)
            self.stop_persistent_workers()
            raise
        self._readers_in_place = True
        return iteration

    def _draw_seed(self, position: Position) -> bool:
        """Draw the workers' base seed as torch does, if one is due. Returns whether it was."""
        if position.seeded:
            generator = self.loader.generator
            device = None if generator is None else generator.device  # None is the default device.
            seed = int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))
            if position.seed is None:
                position.seed = seed
        return position.seeded

    def _reader_starts(self, position: Position, must_load: bool) -> list[ReaderStart]:
        rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
        return [
            ReaderStart(
                saved=copy.deepcopy(worker) if must_load else None,
                seek=self._streaming_seek(position, number),
                seed=derive_seed(position.seed, position.iterations, rank, number),
            )
            for number, worker in enumerate(position.workers)
        ]

    def _streaming_seek(self, position: Position, worker: int) -> StreamingSeek | None:
        if isinstance(self.order, streaming.StreamingOrder):
            return self.order.seek(position, worker, next_turn(position.workers))
        # A replayed dataset may read a `StreamingDataset`, which must then be in the same epoch again.
        return StreamingSeek(position.iterations) if position.kind == "replayed" else None

    def _workers_for(self, reader: BatchReader, position: Position) -> LoaderWorkers | None:
        """What runs the reader: None if it can simply be called. Pinning needs torch's loader even so."""
        if not self.loader.num_workers and not self.loader.pin_memory:
            return None
        workers = self._persistent_workers or LoaderWorkers(self.loader, reader, position.seed or 0)
        self._persistent_workers = workers if self.loader.persistent_workers else None
        return workers

    def stop(self, iteration: EpochIterator) -> None:
        iteration.stop(keep_workers=self.loader.persistent_workers)

    def stop_persistent_workers(self) -> None:
        if self._persistent_workers is not None:
            self._persistent_workers.stop()
            self._persistent_workers = None


def _check_supported(loader: DataLoader[Any]) -> None:
    if isinstance(loader.dataset, IterDataPipe):
        raise ConfigError(
            "resumable() does not take DataPipes, which torch has retired. Use an IterableDataset."
        )
    if loader.num_workers > 1 and not loader.in_order:
        raise ConfigError(
            "resumable() needs in_order=True: batches in the order that workers happen to finish them "
            "cannot be repeated after a restart."
        )
    subclasses.check_supported(loader)


def _order_of(loader: DataLoader[Any]) -> SampleOrder:
    if not isinstance(loader.dataset, IterableDataset):
        return samplers.order_of(loader)
    kind = _kind_of_iterable(loader.dataset)
    return streaming.StreamingOrder(loader) if kind == "streaming" else SampleOrder(loader, kind)


def _kind_of_iterable(dataset: Any) -> LoaderKind:
    if streaming.is_streaming(dataset):
        return "streaming" if streaming.yields_each_sample(dataset) else "replayed"
    if not all(map(hugging_face.has_whole_state, hugging_face.pipelines_within(dataset))):
        return "replayed"
    return "stateful" if is_stateful(dataset) or _names_a_stateful_iterator(dataset) else "replayed"


def _names_a_stateful_iterator(dataset: Any) -> bool:
    """Whether `__iter__` names an iterator class with a `state_dict`. Calling it to see might read or draw.

    If the iterator turns out to have no state after all, the reader replays.
    """
    method = type(dataset).__iter__
    code = getattr(method, "__code__", None)
    if code is None or code.co_flags & inspect.CO_GENERATOR:
        return False
    module_globals = getattr(method, "__globals__", {})
    named = [getattr(type(dataset), name, module_globals.get(name)) for name in code.co_names]
    return any(isinstance(cls, type) and hasattr(cls, "__next__") and is_stateful(cls) for cls in named)


def _epoch_of(value: object) -> int | None:
    """What `set_epoch` has given a sampler or a dataset, if it keeps that under a usual name."""
    epoch = getattr(value, "epoch", getattr(value, "_epoch", None))
    return epoch if type(epoch) is int else None


def _was_given_another_epoch(sampler: Any, epoch: int) -> bool:
    """Whether the user's own call of `set_epoch` has chosen a number, other than that of the epoch before."""
    given = _epoch_of(sampler)
    if given is None:  # It may keep the number under another name.
        names = getattr(getattr(sampler.set_epoch, "__code__", None), "co_names", ())
        numbers = [
            value for name, value in attributes_of(sampler).items() if name in names and type(value) is int
        ]
        given = numbers[0] if len(numbers) == 1 else None
    return given not in (None, epoch - 1)
