"""The order of a map-style dataset. A resumed epoch skips indices, so no sample is read again."""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from msgspec.structs import replace
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ckptio.errors import StateMismatchError
from ckptio.format.position import Position, SampleLayout, SamplerPosition
from ckptio.resume.introspection.attributes import AttributeTracker
from ckptio.resume.introspection.digests import digest_integers
from ckptio.resume.introspection.reach import is_stateful, only_next, package_of
from ckptio.resume.introspection.rules import TrackedRoot
from ckptio.resume.introspection.values import same
from ckptio.resume.order import BatchPlan, SampleOrder, length, loader_roots
from ckptio.resume.readers.turns import count_batches
from ckptio.resume.repartition import Repartition
from ckptio.resume.rng.record import RngRecord
from ckptio.resume.sampler_cursor import LazySamplerIterator, SamplerCursor
from ckptio.state.rng import generators

_KNOWN_PACKAGES = ("torch", "torchdata", "builtins", "numpy")
_BATCH_SAMPLERS = (("torch", "BatchSampler"), ("torchdata", "BatchSampler"))
_DISTRIBUTED_SAMPLERS = (("torch", "DistributedSampler"), ("torchdata", "StatefulDistributedSampler"))
_BATCHES_PER_READ = 256
"""How many a skip takes from the sampler at a time."""
_NO_BATCH = BatchPlan(None)


def order_of(loader: DataLoader[Any]) -> "SamplerOrder":
    """The order of a loader with a map-style dataset."""
    order = SamplerOrder(loader)
    return DistributedSamplerOrder(loader) if _iterated_by(order.sampler) in _DISTRIBUTED_SAMPLERS else order


class SamplerOrder(SampleOrder):
    """Any sampler. It is replayed from the state in which it began the epoch."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader, "map")
        batch_sampler: Any = loader.batch_sampler
        self._batcher: Any = None
        """The plain `BatchSampler` whose work is done here. None if each item of `sampler` is a batch."""
        self._drop_last = False
        self._opens_lazily = False
        """torch's `BatchSampler.__iter__` is a generator, and calls `iter` on its sampler at the first read."""
        if _iterated_by(batch_sampler) in _BATCH_SAMPLERS:
            # Batching here puts the position in samples, so that it survives a new batch size.
            self.sampler = batch_sampler.sampler
            self._batcher = batch_sampler
            self._drop_last = batch_sampler.drop_last
            self._opens_lazily = type(batch_sampler).__iter__ is BatchSampler.__iter__
        else:
            self.sampler = loader.sampler if batch_sampler is None else batch_sampler
        self._is_batched_by_user = self._batcher is None and batch_sampler is not None
        runs_users_code = _runs_users_code(self.sampler)
        self.draws_mid_epoch = runs_users_code or _has_global_generator(self.sampler)
        self._has_state = runs_users_code and is_stateful(self.sampler)
        self._was_loaded = False
        """Whether `restore` has called its `load_state_dict`, and it has not been iterated since."""
        roots = {"sampler": TrackedRoot(self.sampler, max_items=math.inf), **loader_roots(loader)}
        self.attributes = AttributeTracker(roots, avoid=loader.dataset)

    @property
    def batch_size(self) -> int | None:
        """Read anew each time: a script may raise its batch sampler's `batch_size` as training goes on."""
        return None if self._batcher is None else self._batcher.batch_size

    def fingerprint(self) -> dict[str, Any]:
        return {
            "length": length(self.loader.dataset),
            "sampler": type(self.sampler).__name__,
            "sampler length": length(self.sampler),
        }

    def layout(self) -> SampleLayout:
        return replace(super().layout(), batch_size=self.batch_size)

    def total(self) -> int | None:
        return length(self.loader.dataset if self._is_batched_by_user else self.sampler)

    def refit(self, position: Position, layout: SampleLayout) -> str | None:
        return None  # The position counts the sampler's items, whoever fetches them and in whatever batches.

    def capture(self, position: Position) -> None:
        super().capture(position)
        position.sampler.state = self._sampler_state()

    def restore(self, position: Position) -> None:
        super().restore(position)
        # The attributes usually cover it, and unlike `load_state_dict` they never mean "continue from here".
        saved_state = position.sampler.state
        if self._has_state and saved_state is not None and not same(self._sampler_state(), saved_state):
            self._load_sampler_state(saved_state)
            self._was_loaded = True

    def _sampler_state(self) -> Any:
        return copy.deepcopy(self.sampler.state_dict()) if self._has_state else None

    def _load_sampler_state(self, state: Any) -> None:
        self.sampler.load_state_dict(copy.deepcopy(state))

    def open(
        self, position: Position, rng_record: RngRecord, draw_seed: Callable[[], bool], name: str
    ) -> Iterator[BatchPlan]:
        # The calls, in their order, are those of `iter(DataLoader)`: each may draw random numbers.
        with rng_record.phase("iter"):
            items = None if self._opens_lazily else self._iterate()
            if draw_seed() and position.layout.workers and not self._opens_lazily:
                items = self._iterate()
        source = LazySamplerIterator(lambda: self._iterate() if items is None else items)
        cursor = SamplerCursor(source, rng_record, position, self._batcher)
        if position.sampler.taken or position.sampler.ahead:
            self._replay(cursor, position, name)
        return cursor

    def _iterate(self) -> Iterator[Any]:
        """The sampler's items for one epoch."""
        items = self._call_iter()
        if not self._was_loaded:
            return items
        # A sampler that was loaded with the end of an epoch may first finish that epoch, with no indices.
        self._was_loaded = False
        rest = only_next(items)
        first = list(islice(rest, 1))
        return chain(first, rest) if first else self._call_iter()

    def _call_iter(self) -> Iterator[Any]:
        items: Iterator[Any] = iter(self.sampler)
        if self._opens_lazily and self._drop_last and hasattr(items, "__iter__"):
            for _ in range(self._batcher.batch_size):  # torch's `zip` calls `iter` for each place in a batch.
                iter(items)
        return items

    def _replay(self, cursor: SamplerCursor, position: Position, name: str) -> None:
        """Bring a new cursor to the position, and check that the sampler has given the saved order."""
        saved = position.sampler
        last_batch_size, _ = saved.last or (0, None)
        before_last_batch = saved.taken - last_batch_size
        cursor.items_read = 0
        cursor.replay_to(min(self.batch_size or 1, before_last_batch), keep=False)
        early_state = self._sampler_state() if cursor.items_read else saved.state
        cursor.replay_to(before_last_batch, keep=False)
        matches = _replay_and_compare_the_end(cursor, saved)

        replayed_state = self._sampler_state()
        self.catch_up(position)
        if self._has_state and not same(replayed_state, saved.latest):
            # Something other than iterating has changed it, such as feedback from training.
            if not cursor.drained or not same(self._sampler_state(), saved.latest):
                self._load_sampler_state(saved.latest)
            if not same(
                replayed_state, early_state
            ):  # Its state follows its place, so it can go on by itself.
                cursor.source = LazySamplerIterator(self._iterate_from_loaded_state)
                return
        if not matches:
            raise StateMismatchError(
                f"Loader {name!r} cannot continue its epoch: its sampler no longer gives the order that was "
                "saved, so samples would be repeated or skipped. Build it with the same data and seed, give "
                "it state_dict and load_state_dict if its order depends on anything else, or start the "
                f"loader afresh with resume(skip=[{name!r}])."
            )

    def _iterate_from_loaded_state(self) -> Iterator[Any]:
        """A sampler that is its own iterator is already under way, and `iter` might rewind it."""
        items: Iterator[Any] = self.sampler if hasattr(self.sampler, "__next__") else iter(self.sampler)
        return items

    def pass_over(
        self, position: Position, count: int, ahead: deque[BatchPlan], plans: Iterator[BatchPlan]
    ) -> BatchPlan | None:
        last = None
        while count:
            # The first batch and the last are planned alone: a replay begins with one, and checks the other.
            if count > 1 and not ahead and isinstance(plans, SamplerCursor) and plans.items_read:
                plan = plans.plan_as_one(min(count - 1, _BATCHES_PER_READ))
                batches = math.ceil(len(plan.items) / (self.batch_size or 1))
            else:
                plan = ahead.popleft() if ahead else next(plans, _NO_BATCH)
                batches = int(plan is not _NO_BATCH)
            if not batches:
                break
            self.advance(position, self._samples_in(plan), plan)
            count_batches(position, batches)
            count -= batches
            last = plan
        return last

    def _samples_in(self, plan: BatchPlan) -> int:
        if self._is_batched_by_user:
            return sum(length(indices) or sum(1 for _ in indices) for indices in plan.items)
        return len(plan.items)

    def snapshot(self, position: Position, last: BatchPlan | None, plans: Iterator[BatchPlan]) -> Position:
        position = super().snapshot(position, last, plans)
        saved = position.sampler
        if last is not None:
            saved.taken = last.consumed
            saved.drained = last.drained
            saved.last = (len(last.items), digest_integers(last.items)) if last.items else None
        saved.latest = self._sampler_state()
        # torch's own samplers give the prefetched indices again, whenever they are asked.
        if self.draws_mid_epoch and isinstance(plans, SamplerCursor):
            saved.ahead = plans.items_read - saved.taken
            saved.ahead_drained = plans.drained
            saved.ahead_items = plans.latest_items(saved.ahead)
        return position


class DistributedSamplerOrder(SamplerOrder):
    """A `DistributedSampler`. Its ranks stride through one permutation, so together they have consumed a prefix."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self.kind = "distributed"

    def fingerprint(self) -> dict[str, Any]:
        sampler = self.sampler
        seed = int(sampler.seed) if sampler.shuffle else None
        return {"length": len(sampler.dataset), "shuffle": bool(sampler.shuffle), "seed": seed}

    def layout(self) -> SampleLayout:
        return replace(super().layout(), replicas=self.sampler.num_replicas, replica=self.sampler.rank)

    def total(self) -> int:
        return int(min(self.sampler.total_size, len(self.sampler.dataset)))

    def refit(self, position: Position, layout: SampleLayout) -> str | None:
        saved = position.layout
        if (layout.replicas, layout.replica) != (saved.replicas, saved.replica):
            position.sampler.last = None  # That batch was another rank's.
        if layout.replicas != saved.replicas and position.samples > 0:
            position.dealt = True
        return None

    @property
    def can_repartition(self) -> bool:
        return True

    def _iterate(self) -> Iterator[Any]:
        return DistributedSampler.__iter__(self.sampler)

    def open(
        self, position: Position, rng_record: RngRecord, draw_seed: Callable[[], bool], name: str
    ) -> Iterator[BatchPlan]:
        if not position.dealt:
            return super().open(position, rng_record, draw_seed, name)
        with rng_record.phase("iter"):
            draw_seed()
        return self._repartitioned_plans(position)

    def _repartitioned_plans(self, position: Position) -> Iterator[BatchPlan]:
        permutation = self._permutation()
        replicas = position.layout.replicas
        stop = len(permutation)
        if self.sampler.drop_last:
            stop -= (stop - position.samples) % replicas
        repartition = Repartition(position.samples, stop, replicas, self.batch_size or 1, self._drop_last)

        def plan(step: range) -> BatchPlan:
            indices = [permutation[offset] for offset in repartition.share(step, position.layout.replica)]
            return BatchPlan(indices if self.batch_size else indices[0], consumed=step.stop)

        return map(plan, repartition.steps())

    def _permutation(self) -> list[Any]:
        """This epoch's order for all ranks together: what the sampler would give a single rank."""
        single = copy.copy(self.sampler)
        single.num_replicas = 1
        single.rank = 0
        single.num_samples = single.total_size = len(self.sampler.dataset)
        return list(DistributedSampler.__iter__(single))

    def advance(self, position: Position, samples: int, plan: BatchPlan) -> None:
        if position.dealt:
            position.samples = plan.consumed
        else:
            position.samples = min(plan.consumed * position.layout.replicas, position.total or 0)


def _replay_and_compare_the_end(cursor: SamplerCursor, saved: SamplerPosition) -> bool:
    """Replay the last delivered batch and what was prefetched after it. Returns whether they are as saved."""
    _, last_digest = saved.last or (0, digest_integers([]))
    last = cursor.replay_to(saved.taken, keep=True)
    # Version 1 passed over the indices that were on a GPU.
    matches = last_digest in (digest_integers(last), digest_integers(last, on_gpus_too=False))

    items_read = saved.taken + saved.ahead
    ahead = cursor.replay_to(items_read, keep=True)
    cursor.read_ahead = ahead if saved.ahead_items is None else list(saved.ahead_items)
    matches &= digest_integers(ahead) == digest_integers(cursor.read_ahead)

    cursor.drained = saved.drained or saved.ahead_drained
    if cursor.drained:  # The code after the sampler's loop had run, and one more read runs it again.
        matches &= not cursor.replay_to(items_read + 1, keep=True)
        cursor.items_read = items_read
    return matches


def _iterated_by(value: object) -> tuple[str, str]:
    """The package and the class whose `__iter__` an object uses."""
    owner = next((cls for cls in type(value).__mro__ if "__iter__" in vars(cls)), type(value))
    return package_of(owner), owner.__name__


def _runs_users_code(sampler: Any) -> bool:
    package, _ = _iterated_by(sampler)
    if hasattr(sampler, "__next__") or package not in _KNOWN_PACKAGES:
        return True
    return isinstance(sampler, BatchSampler) and _runs_users_code(sampler.sampler)


def _has_global_generator(sampler: Any) -> bool:
    """Whether one of torch's samplers was given the global generator, as `torch.manual_seed` returns it."""
    if isinstance(sampler, BatchSampler) and _has_global_generator(sampler.sampler):
        return True
    return generators.is_global(getattr(sampler, "generator", None))
