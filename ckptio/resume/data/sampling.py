"""The order of a map-style dataset. A resumed pass skips indices, so no sample is read again."""

import copy
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from msgspec.structs import replace
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ckptio.errors import StateMismatchError
from ckptio.format.position import Layout, Position, Sampler
from ckptio.resume.data.attributes import Attributes, digest, instance_of, is_stateful, same
from ckptio.resume.data.dealing import Deal
from ckptio.resume.data.order import Order, Step, length
from ckptio.resume.data.tape import Tape

_TORCHDATA = "torchdata.stateful_dataloader.sampler"


def _iterated_by(value: object) -> tuple[str, str]:
    """The package and the class whose `__iter__` an object uses."""
    owner = next((cls for cls in type(value).__mro__ if "__iter__" in vars(cls)), type(value))
    return owner.__module__.partition(".")[0], owner.__name__


def _skip(items: Iterator[Any], count: int) -> None:
    it: Any = items
    if instance_of(it, _TORCHDATA, "_StatefulRandomSamplerIterator") and it.perm_index + count <= len(
        it.perm
    ):
        count = min(count, it.num_samples - it.yielded)
        it.perm_index += count  # Its `__next__` is Python: seconds for ten million.
        it.yielded += count
    else:
        next(islice(items, count, count), None)


def order_of(loader: DataLoader[Any]) -> "Sampling":
    order = Sampling(loader)
    shared = _iterated_by(order.source) in (
        ("torch", "DistributedSampler"),
        ("torchdata", "StatefulDistributedSampler"),
    )
    return Distributed(loader) if shared else order


class Sampling(Order):
    """Any sampler. It is replayed from the state in which it began the pass."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader, "map")
        batcher: Any = loader.batch_sampler
        self.source: Any = loader.sampler if batcher is None else batcher
        self._batcher: Any = None  # None: each item of the source is a batch.
        self._drop_last, self._lazy = False, False
        if _iterated_by(batcher) in (("torch", "BatchSampler"), ("torchdata", "BatchSampler")):
            # Batching here puts the position in samples, so that it survives a new batch size.
            self.source, self._batcher, self._drop_last = batcher.sampler, batcher, batcher.drop_last
            self._lazy = type(batcher).__iter__ is BatchSampler.__iter__
        package, _ = _iterated_by(self.source)
        self.private = package not in ("torch", "torchdata", "builtins", "numpy")
        self._stateful = self.private and is_stateful(self.source)
        self._loaded = False
        roots = {"sampler": self.source, "generator": loader.generator}
        self.own = Attributes(roots, plain=float("inf"), avoid=loader.dataset)

    @property
    def size(self) -> int | None:
        """Read anew each time: a script may raise its batch sampler's `batch_size` as training goes on."""
        return None if self._batcher is None else self._batcher.batch_size

    def fingerprint(self) -> dict[str, Any]:
        return {
            "length": length(self.loader.dataset),
            "sampler": type(self.source).__name__,
            "sampler length": length(self.source),
        }

    def layout(self) -> Layout:
        return replace(super().layout(), batch_size=self.size)

    def total(self) -> int | None:
        batched_by_user = self.size is None and self.loader.batch_sampler is not None
        return length(self.loader.dataset if batched_by_user else self.source)

    def refit(self, at: Position, now: Layout) -> str | None:
        return None

    def _state(self) -> Any:
        return copy.deepcopy(self.source.state_dict()) if self._stateful else None

    def _load(self, state: Any) -> None:
        self.source.load_state_dict(copy.deepcopy(state))

    def note(self, at: Position) -> None:
        super().note(at)
        at.sampler.state = self._state()

    def restore(self, at: Position) -> None:
        super().restore(at)
        # The attributes usually cover it, and unlike `load_state_dict` they never mean "continue from here".
        if self._stateful and at.sampler.state is not None and not same(self._state(), at.sampler.state):
            self._load(at.sampler.state)
            self._loaded = True

    def _items(self) -> Iterator[Any]:
        items: Iterator[Any] = iter(self.source)
        if not self._loaded:
            return items
        # A sampler that was loaded with the end of an epoch may first finish that epoch, with no indices.
        self._loaded = False
        first = list(islice(items, 1))
        return chain(first, items) if first else iter(self.source)

    def open(self, at: Position, tape: Tape, seed: Callable[[], bool], name: str) -> Iterator[Step]:
        # The calls, in their order, are those of `iter(DataLoader)`: each may draw random numbers.
        with tape.step("iter"):
            items = None if self._lazy else self._items()
            if seed() and at.layout.workers and not self._lazy:
                items = self._items()
        reading = _Reading(lambda: self._items() if items is None else items)
        if at.sampler.taken:
            self._replay(reading, at.sampler, tape, name)
        return self._steps(reading, at, tape)

    def _replay(self, reading: "_Reading", saved: Sampler, tape: Tape, name: str) -> None:
        count, expected = saved.last or (0, digest([]))
        first = min(self.size or 1, saved.taken)
        last = tape.pull(reading.take, first)
        early = self._state() if saved.taken > first else saved.state
        tape.pull(_skip, reading.items, max(saved.taken - count - first, 0))
        last += tape.pull(reading.take, min(count, saved.taken - first) + saved.drained)
        if self._stateful and not same(replayed := self._state(), saved.latest):
            # Something other than iterating has changed it, such as feedback from training.
            self._load(saved.latest)
            if not same(replayed, early):  # Its state follows its place, so it can continue by itself.
                reading.items = tape.pull(iter, self.source)
                return
        if digest(last[len(last) - count :]) != expected:
            raise StateMismatchError(
                f"Loader {name!r} cannot continue its epoch: its sampler no longer gives the order that was "
                "saved, so samples would be repeated or skipped. Build it with the same data and seed, give "
                "it state_dict and load_state_dict if its order depends on anything else, or start the "
                f"loader afresh with resume(skip=[{name!r}])."
            )

    def _steps(self, reading: "_Reading", at: Position, tape: Tape) -> Iterator[Step]:
        taken, drained, batcher = at.sampler.taken, at.sampler.drained, self._batcher
        reports = self._stateful and at.layout.workers
        while not drained:
            size = 1 if batcher is None else batcher.batch_size
            items = tape.pull(reading.take, size)
            taken, drained = taken + len(items), len(items) < size
            if items and not (drained and self._drop_last):
                state = self._state() if reports else None
                yield items[0] if batcher is None else items, (items, taken, drained, state)

    def snapshot(self, at: Position, last: Step | None) -> Position:
        at = super().snapshot(at, last)
        if last is not None:
            items, at.sampler.taken, at.sampler.drained, at.sampler.latest = last[1]
            if not at.layout.workers:  # Nothing is prefetched, and feedback since the batch counts too.
                at.sampler.latest = self._state()
            at.sampler.last = (len(items), digest(items)) if items else None
        return at


class _Reading:
    """An iterator that is made at the first read."""

    def __init__(self, make: Callable[[], Iterator[Any]]) -> None:
        self._make: Callable[[], Iterator[Any]] | None = make
        self.items: Iterator[Any] = iter(())

    def take(self, count: int) -> list[Any]:
        if self._make is not None:
            self.items, self._make = self._make(), None
        return list(islice(self.items, count))


class Distributed(Sampling):
    """A `DistributedSampler`. Its ranks stride through one permutation, so they have consumed a prefix."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self.kind = "distributed"

    def fingerprint(self) -> dict[str, Any]:
        sampler = self.source
        seed = int(sampler.seed) if sampler.shuffle else None
        return {"length": len(sampler.dataset), "shuffle": bool(sampler.shuffle), "seed": seed}

    def layout(self) -> Layout:
        return replace(super().layout(), replicas=self.source.num_replicas, replica=self.source.rank)

    def total(self) -> int:
        return int(min(self.source.total_size, len(self.source.dataset)))

    def refit(self, at: Position, now: Layout) -> str | None:
        if (now.replicas, now.replica) != (at.layout.replicas, at.layout.replica):
            at.sampler.last = None
        at.dealt |= now.replicas != at.layout.replicas and at.samples > 0
        return None

    def _items(self) -> Iterator[Any]:
        return DistributedSampler.__iter__(self.source)

    def open(self, at: Position, tape: Tape, seed: Callable[[], bool], name: str) -> Iterator[Step]:
        if not at.dealt:
            return super().open(at, tape, seed, name)
        with tape.step("iter"):
            seed()
        whole, replicas, stop = copy.copy(self.source), at.layout.replicas, len(self.source.dataset)
        whole.num_replicas, whole.rank, whole.num_samples, whole.total_size = 1, 0, stop, stop
        order = list(DistributedSampler.__iter__(whole))
        if self.source.drop_last:
            stop -= (stop - at.samples) % replicas
        deal = Deal(at.samples, stop, replicas, self.size or 1, self._drop_last)

        def step(places: range) -> Step:
            indices = [order[place] for place in deal.share(places, at.layout.replica)]
            return indices if self.size else indices[0], ([], places.stop, False, None)

        return map(step, deal.steps())

    def count(self, at: Position, samples: int, step: Step) -> None:
        taken = step[1][1]
        at.samples = taken if at.dealt else min(taken * at.layout.replicas, at.total or 0)
