"""What decides which samples an iteration reads."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import suppress
from itertools import repeat
from types import MethodType
from typing import Any

from msgspec import Struct
from torch.utils.data import DataLoader

from ckptio.format.position import LoaderKind, Position, SampleLayout
from ckptio.resume.introspection.attributes import AttributeTracker
from ckptio.resume.introspection.rules import MAX_COLLATOR_ITEMS, TrackedRoot
from ckptio.resume.rng.record import RngRecord
from ckptio.resume.subclasses import has_own_iter


class BatchPlan(Struct):
    """What a reader needs to fetch one batch, and what the order needs to count it once it is delivered."""

    request: Any
    """What to index a map-style dataset with, or how many samples to take from an iterable one."""
    consumed: int = 0
    """The sampler's items up to the end of this batch. In a repartitioned epoch, the samples of all ranks."""
    items: Sequence[Any] = ()
    """What the sampler gave for this batch."""
    drained: bool = False
    """Whether the sampler ended within it."""


def length(value: object) -> int | None:
    """`len`, or None for what has no length."""
    with suppress(TypeError, NotImplementedError):
        return len(value) if isinstance(value, Sized) else None
    return None


def loader_roots(loader: DataLoader[Any]) -> dict[str, TrackedRoot]:
    """What the loader itself keeps from one iteration to the next."""
    roots = {"generator": TrackedRoot(loader.generator)}
    if has_own_iter(loader):
        roots["loader"] = TrackedRoot(MethodType(type(loader).__iter__, loader), max_items=MAX_COLLATOR_ITEMS)
    return roots


class SampleOrder:
    """The order of an iterable dataset: each reader takes its next batch. The base of the other orders."""

    sampler: Any = None
    """What gives a map-style dataset's indices."""
    draws_mid_epoch = False
    """Whether it might draw from the global generators after its first batch."""

    def __init__(self, loader: DataLoader[Any], kind: LoaderKind) -> None:
        self.loader = loader
        self.kind = kind
        self.attributes = AttributeTracker(loader_roots(loader))

    # Describing today's loader.

    def fingerprint(self) -> dict[str, Any]:
        """The settings that decide the order. The keys are shown to the user when one has changed."""
        dataset = self.loader.dataset
        fingerprint = {"length": length(dataset)}
        shards = getattr(dataset, "num_shards", None)
        if isinstance(shards, int):
            fingerprint["shards"] = int(shards)
        return fingerprint

    def layout(self) -> SampleLayout:
        return SampleLayout(
            replicas=1,
            replica=0,
            nodes=1,
            batch_size=self.loader.batch_size,
            workers=self.loader.num_workers,
            prefetch=self.loader.prefetch_factor or 0,
        )

    def total(self) -> int | None:
        """The samples of a whole epoch, if that is known."""
        return length(self.loader.dataset)

    # Fitting a saved position to it.

    def fingerprint_for(self, saved: Position) -> dict[str, Any]:
        """Today's fingerprint, with settings that the user left open taken from a saved position."""
        return self.fingerprint()

    def refit(self, position: Position, layout: SampleLayout) -> str | None:
        """Carry an open position over to today's layout, or return the reason why that cannot be done."""
        saved = position.layout
        if layout.workers != saved.workers:
            return (
                f"it was saved with {saved.workers} workers and now has {layout.workers}, and each worker of "
                "an iterable dataset has a position of its own"
            )
        replays = self.kind == "replayed" or any(worker.replay for worker in position.workers)
        if layout.batch_size != saved.batch_size and (replays or layout.workers):
            return (
                f"its batch size was {saved.batch_size} and is now {layout.batch_size}, and this iterable "
                "dataset's position is counted in batches"
            )
        return None

    @property
    def can_repartition(self) -> bool:
        """Whether the ranks can begin at any sample of a shared order."""
        return False

    # Saving and restoring its own state.

    def capture(self, position: Position) -> None:
        """Write into `position` what an epoch that begins now would begin from."""
        self.attributes.find_new_generators()
        position.sampler.attributes = self.attributes.capture()

    def restore(self, position: Position) -> None:
        """The reverse of `capture`."""
        self.attributes.restore(position.sampler.attributes)

    def catch_up(self, position: Position) -> None:
        """Go from the beginning of an open epoch to the save, in what iterating does not change."""
        if position.sampler.changes:
            self.attributes.restore(position.sampler.attributes, position.sampler.changes)

    # Running an iteration.

    def open(
        self, position: Position, rng_record: RngRecord, draw_seed: Callable[[], bool], name: str
    ) -> Iterator[BatchPlan]:
        """Plan the batches that follow `position`.

        `draw_seed` draws the workers' seed if one is due, and says if it was. `name` is the loader's.
        """
        with rng_record.phase("iter"):
            draw_seed()
        return repeat(BatchPlan(self.loader.batch_size))

    def advance(self, position: Position, samples: int, plan: BatchPlan) -> None:
        """Move `position` past a delivered batch of so many samples."""
        position.samples += samples

    def pass_over(
        self, position: Position, count: int, ahead: deque[BatchPlan], plans: Iterator[BatchPlan]
    ) -> BatchPlan | None:
        """Move `position` past `count` batches, or to the end of its epoch. Only for `SEEKABLE_KINDS`.

        Their plans are taken from `ahead`, and then from `plans`. Returns the last one, if `snapshot` needs it.
        """
        raise NotImplementedError

    def snapshot(self, position: Position, last: BatchPlan | None, plans: Iterator[BatchPlan]) -> Position:
        """A copy of an open position, with what is too slow to keep up after each batch.

        `last` is the latest batch that was delivered, of the `plans` that `open` returned.
        """
        position = position.shallow_copy()
        changes = self.attributes.capture(since=position.sampler.attributes)
        position.sampler.generators = changes["generators"]
        position.sampler.changes = changes | {"generators": {}}
        return position
