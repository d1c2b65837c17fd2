"""Reads a sampler batch by batch, or again up to a saved position."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from ckptio._compat.dataloader import skip_shuffled_indices, take_shuffled_indices
from ckptio.format.position import Position
from ckptio.resume.introspection.reach import only_next
from ckptio.resume.introspection.values import plain_copy
from ckptio.resume.order import BatchPlan
from ckptio.resume.rng.record import RngRecord

_MANY_ITEMS = 256
"""From here on, it pays to look for a faster way than `next`."""


class LazySamplerIterator:
    """A sampler's iterator, made at the first read. Only `next` is called on it: `iter` might rewind it."""

    def __init__(self, make_iterator: Callable[[], Iterator[Any]]) -> None:
        self._make_iterator = make_iterator
        self._iterator: Any = None
        self._items: Iterator[Any] | None = None

    def _open(self) -> Iterator[Any]:
        if self._items is None:
            self._iterator = self._make_iterator()
            self._items = only_next(self._iterator)
        return self._items

    def take(self, count: int) -> list[Any]:
        items = self._open()
        if count >= _MANY_ITEMS and (indices := take_shuffled_indices(self._iterator, count)):
            return indices
        return list(islice(items, count))

    def skip(self, count: int) -> list[Any]:
        """Like `take`, but keeps none of the items."""
        items = self._open()
        if not skip_shuffled_indices(self._iterator, count):
            next(islice(items, count, count), None)
        return []


class SamplerCursor(Iterator[BatchPlan]):
    """Plans a sampler's batches, and remembers how far it has got beyond those that were delivered.

    An item is what the sampler yields: an index, or a whole batch of them if there is no `batcher`.
    """

    def __init__(
        self, source: LazySamplerIterator, rng_record: RngRecord, position: Position, batcher: Any
    ) -> None:
        self.source = source
        self.items_read = position.sampler.taken
        """How many the sampler has given."""
        self.drained = position.sampler.drained
        """Whether the sampler has ended."""
        self.read_ahead: list[Any] = []
        """The items that were being prefetched at the save. They come before any new ones."""
        self._rng_record = rng_record
        self._batcher = batcher
        self._items_planned = position.sampler.taken
        self._planned_all = position.sampler.drained
        max_in_flight = position.layout.workers * position.layout.prefetch + 2
        self._recent_batches: deque[list[Any]] = deque(maxlen=max_in_flight)

    def __next__(self) -> BatchPlan:
        if self._planned_all:
            raise StopIteration
        batcher = self._batcher
        size = 1 if batcher is None else batcher.batch_size
        items = self._read_after_replay(size) if self.read_ahead or self.drained else self._read(size)
        self._recent_batches.append(items)
        self._items_planned += len(items)
        self._planned_all = len(items) < size
        if not items or (self._planned_all and batcher is not None and batcher.drop_last):
            raise StopIteration
        request = items[0] if batcher is None else items
        return BatchPlan(request, consumed=self._items_planned, items=items, drained=self._planned_all)

    def plan_as_one(self, batches: int) -> BatchPlan:
        """One plan for the items of so many batches, or of all that are left. It is not to be fetched."""
        batcher = self._batcher
        size = 1 if batcher is None else batcher.batch_size
        items = [] if self._planned_all else self._read_after_replay(batches * size)
        self._items_planned += len(items)
        self._planned_all = len(items) < batches * size
        if batcher is not None and batcher.drop_last:
            del items[len(items) - len(items) % size :]
        return BatchPlan(None, consumed=self._items_planned, items=items, drained=self._planned_all)

    def _read(self, count: int) -> list[Any]:
        items = self._rng_record.record(self.items_read, self.source.take, count)
        self.items_read += len(items)
        self.drained = len(items) < count
        return items

    def _read_after_replay(self, count: int) -> list[Any]:
        items, self.read_ahead = self.read_ahead[:count], self.read_ahead[count:]
        if len(items) < count and not self.drained:
            items += self._read(count - len(items))
        return items

    def latest_items(self, count: int) -> list[Any] | None:
        """The last items that the sampler has given, if they are still known and can be stored."""
        items = [*chain(*self._recent_batches), *self.read_ahead]
        with suppress(TypeError):
            return plain_copy(items[len(items) - count :]) if count <= len(items) else None
        return None

    def replay_to(self, stop: int, *, keep: bool) -> list[Any]:
        """Read the sampler again until it has given `stop` items. With `keep`, return those read by this call."""
        items: list[Any] = []
        read = self.source.take if keep else self.source.skip
        while self.items_read < stop:
            # Each stretch ends where the record has to set a generator.
            end = min(stop, self._rng_record.next_jump(self.items_read) or stop)
            items += self._rng_record.replay(self.items_read, read, end - self.items_read)
            self.items_read = end
        return items
