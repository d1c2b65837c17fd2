"""`resumable` for the loaders of a trainer, which may build them after the resume and read them ahead."""

import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from ckptio.errors import ConfigError
from ckptio.resume.fitting import ranks_to_consult
from ckptio.resume.introspection.reach import is_stateful
from ckptio.resume.loader import Resumable, checked_skip
from ckptio.resume.loops import callers
from ckptio.resume.order import length
from ckptio.resume.readers.workers import unchanged
from ckptio.state import optimizer_steps
from ckptio.state.handlers.contract import EntryContext
from ckptio.state.rng import gpus, randomness

DATA = "data"
"""The name of a trainer's `TrainerLoaders` in the state."""


@dataclass(frozen=True)
class _RestorePoint:
    """A restore, and where the script stood then."""

    saved: Mapping[int, Any]
    saved_world_size: int
    optimizer_steps: int
    stack: callers.Stack


class _Reread(NamedTuple):
    """Batches that the saved run had read ahead, and that a resumed run reads again with the same numbers."""

    until: int
    """The value of `taken` at which they end."""
    random_states: Mapping[str, Any]


class TrainerLoader:
    """Stands where the trainer had a loader, and passes for it.

    An iteration lasts until `end_iteration` or the next `iter`, whatever becomes of the trainer's iterator. `ahead`
    is how many batches the trainer reads at a time, one step before it uses them. A save then stores the
    position before that read, and the random state that it was made with.
    """

    def __init__(self, source: Any, entry: EntryContext, ahead: int = 0) -> None:
        self.source = source.loader if isinstance(source, Resumable) else source
        self.ahead = ahead
        self.taken = 0
        """The batches of this iteration so far."""
        self.skipped = 0
        """Those that it has passed over between them."""
        self.midway = False
        """Whether the next `iter` continues the iteration."""
        self.restored = False
        """Whether it stands where a resume has put it."""
        self.refitted = False
        """Whether the restored position was counted in other batches than today's."""
        self.limit: int | None = None
        """Where this iteration ends, if before the loader does."""
        self.notes: dict[str, Any] = {}
        """An integration's own, saved with the position."""
        self.idle = False
        """While set, an iteration is empty and changes nothing."""

        self._entry = entry
        self._resumable = Resumable(_as_data_loader(self.source), after_break="restart")
        self._resumable.attach(entry)
        self._batches: Iterator[Any] | None = None
        self._ended = False
        self._before_read_ahead: dict[str, Any] | None = None
        """What a save stores in place of the present position."""
        self._reread: _Reread | None = None
        self._to_skip = 0
        """Batches to pass over after those that have been read ahead."""
        self._restore_point: _RestorePoint | None = None
        """The latest restore, while a peek may still have to be taken back."""
        self._random_before_peek: Mapping[str, Any] | None = None
        self._built = True  # From here on, new attributes are set on `source`.

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Trainers treat a `DataLoader` differently from other iterables, and ask with `isinstance`."""
        return DataLoader if isinstance(self.source, DataLoader) else TrainerLoader

    def __getattr__(self, name: str) -> Any:
        # A trainer that found a `state_dict` would save and load the source's position behind our back.
        if name in ("source", "state_dict", "load_state_dict") or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or "_built" not in vars(self):
            object.__setattr__(self, name, value)
        else:
            setattr(self.source, name, value)

    def __len__(self) -> int:
        return len(self.source)

    # Iterating.

    def __iter__(self) -> Iterator[Any]:
        if self.idle:
            return iter(())
        self._resumable.keep_position()
        random_before_peek = randomness.get_all() if self._is_peek_after_resume() else None
        if not self.midway:
            self.end_iteration()
            self._batches = iter(self._resumable)
        elif self._batches is None and not self._ended:
            with _drawing_from(randomness.get_all()):  # The saved run opened this iteration before its save.
                self._batches = iter(self._resumable)
        self.midway = self.restored = False
        self._random_before_peek = random_before_peek
        if random_before_peek is None:
            self._restore_point = None
        return self._deliver()

    def _is_peek_after_resume(self) -> bool:
        """Whether this is a `next(iter(loader))` that the saved run made long before its checkpoint."""
        restore = self._restore_point
        if restore is None or restore.optimizer_steps != optimizer_steps.count():
            return False
        stack = callers.stack_of(sys._getframe())
        happens_once = self._resumable.epoch > 0 and not callers.repeats(stack, since=restore.stack)
        return callers.is_within_next_of_iter(stack) and (self.midway or happens_once)

    def _deliver(self) -> Iterator[Any]:
        while self.limit is None or self.taken < self.limit:
            try:
                yield self._fetch()
            except StopIteration:
                self._batches = None
                self._ended = True
                return

    def skip(self, n: int) -> None:
        """As `Resumable.skip`, but the trainer still gets what it has read ahead.

        Where one rank reads each step's batches for all, `n` counts steps, as it does on the other loaders.

        Raises:
            ConfigError: Also if `n` is a whole epoch or more, since trainers fail on an epoch without batches.
        """
        count, batches = checked_skip(n), length(self.source)
        if batches and count * (self.ahead or 1) >= batches:
            raise ConfigError(
                f"Loader {self._entry.name!r} cannot skip {count} batches: that is a whole epoch or more, and a "
                "trainer cannot run an empty one. Skip fewer now, and the rest at a later step."
            )
        if self.ahead:
            self._to_skip += count
        else:
            self._resumable.skip(count)

    @property
    def is_used_up(self) -> bool:
        """Whether, by the source's length, this iteration has no batch left but those to be skipped."""
        batches = length(self.source)
        return batches is not None and self.taken + self._all_skips() >= batches

    @property
    def is_ended_by_skip(self) -> bool:
        """Whether it is used up sooner than a trainer that counts its batches expects."""
        return self._all_skips() > 0 and self.is_used_up

    def _all_skips(self) -> int:
        return self.skipped + self._resumable.pending_skip + self._to_skip

    def _fetch(self) -> Any:
        if self._reread and self.taken >= self._reread.until:
            self._reread = None
        reread = self._reread
        batches_per_read = self.ahead or 1
        if self.taken % batches_per_read == 0 and not reread:
            self._resumable.skip(self._to_skip * batches_per_read)
            self._to_skip = 0
            if self.ahead:
                self._before_read_ahead = self._present_state() | {"random": randomness.get_all()}
        if self._batches is None:
            raise StopIteration
        to_skip = self._resumable.pending_skip
        try:
            if reread:
                with _drawing_from(reread.random_states):
                    batch = next(self._batches)
                    self._reread = _Reread(reread.until, randomness.get_all())
            else:
                batch = next(self._batches)
        finally:
            self.skipped += to_skip - self._resumable.pending_skip
        self.taken += 1
        return batch

    def end_iteration(self) -> None:
        """The trainer is done with this iteration. One that it trained on uses up an epoch."""
        self._batches = self._before_read_ahead = self._reread = self.limit = None
        self.taken = self.skipped = 0
        self.midway = self.restored = self._ended = False
        if self._restore_point and self._random_before_peek:
            self._take_back_peek(self._restore_point, self._random_before_peek)

    def _take_back_peek(self, restore: _RestorePoint, random_states: Mapping[str, Any]) -> None:
        self._random_before_peek = None
        self.restore(restore.saved, restore.saved_world_size)
        self._restore_point = restore  # Later peeks are still judged from the first restore.
        randomness.set_all(random_states)

    def begin_epoch(self, epoch: int) -> None:
        """Move on to the trainer's epoch. A loader that was made in mid-run does not know of those before."""
        if self._random_before_peek:  # The peek has got the last batch, and is yet to be taken back.
            return
        self._skip_to_the_end()
        self.end_iteration()
        if self._resumable.epoch < epoch:
            self._resumable.load_state_dict(self._resumable.state_dict() | {"epoch": epoch})

    def _skip_to_the_end(self) -> None:
        """A trainer that went by `is_ended_by_skip` has not asked again, so the epoch's rest is yet to be skipped."""
        if not self.ahead and self.is_ended_by_skip and self.taken + self.skipped < len(self):
            with suppress(StopIteration):
                self._fetch()

    # Saving and restoring.

    def capture(self) -> dict[str, Any]:
        return (self._before_read_ahead or self._present_state()) | {
            "notes": self.notes,
            "skip": self._to_skip,
        }

    def _present_state(self) -> dict[str, Any]:
        position = self._resumable.capture(self._entry)
        counts = {"taken": self.taken, "skipped": self.skipped}
        return {"position": position, **counts, "ended": self._ended, "random": None}

    def restore(self, saved: Mapping[int, Any], saved_world_size: int) -> None:
        """Go to what `capture` gave, by saved rank."""
        entry = self._entry
        positions = {rank: state["position"] for rank, state in saved.items()}
        apply = self._resumable.plan_restore(entry, positions, saved_world_size)
        self._random_before_peek = None
        self.end_iteration()
        apply()
        self._restore_point = _RestorePoint(
            saved, saved_world_size, optimizer_steps.count(), callers.stack_of(sys._getframe())
        )

        resized = saved_world_size != entry.world_size
        state = saved[min(saved) if resized else entry.rank]
        position = self._resumable.capture(entry)
        self.taken = state["taken"]
        self.skipped = state.get("skipped", 0)
        self._ended = state["ended"]
        self.notes = dict(state["notes"])
        self._to_skip = state.get("skip", 0)
        self.midway = position["open"] or self._ended
        self.restored = True

        saved_layout, layout = state["position"]["layout"], position["layout"]
        self.refitted = any(saved_layout[key] != layout[key] for key in ("replicas", "batch_size"))
        if self.refitted and position["open"] and position["total"] and layout["batch_size"]:
            self.taken = max(len(self) - self._batches_left(position), 0)
            self.skipped = 0
        if state["random"] and not resized:
            self._before_read_ahead = {
                key: value for key, value in state.items() if key not in ("notes", "skip")
            }
            self._reread = _Reread(until=self.taken + self.ahead, random_states=gpus.fit(state["random"]))

    def _batches_left(self, position: Mapping[str, Any]) -> int:
        """This rank's batches in the rest of the epoch, by today's ranks and batch size."""
        layout = position["layout"]
        samples_per_rank, remainder = divmod(
            max(position["total"] - position["samples"], 0), layout["replicas"]
        )
        if remainder and not getattr(self._resumable.sampler, "drop_last", False):
            samples_per_rank += 1
        round_off = math.floor if self._resumable.drop_last else math.ceil
        return int(round_off(samples_per_rank / layout["batch_size"]))


class TrainerLoaders:
    """The entry for all of a trainer's loaders. A position waits here until its loader has been built."""

    kind = "loaders"

    def __init__(self, skip: Collection[str] = ()) -> None:
        self.skip = frozenset(skip)
        """Names that it adds to the `skip` of each resume, such as "data/train"."""
        self.left_out: Collection[str] = self.skip
        """What the load at hand leaves as it is. A resume sets this before `plan_restore`."""
        self._entry = EntryContext(name=DATA, rank=0, world_size=1, job="")
        self._loaders: dict[str, TrainerLoader] = {}
        self._waiting: dict[str, dict[int, Any]] = {}
        """What was saved of the loaders that have not been built yet, by name and saved rank."""
        self._saved_world_size = 1

    def adopt(self, name: str, source: Iterable[Any], ahead: int = 0) -> TrainerLoader:
        """What the trainer should iterate in place of `source`. The same source gets the same stand-in."""
        if type(source) is TrainerLoader:
            source = source.source
        wrapper = source if type(source) is Resumable else None
        if wrapper is not None:
            source = wrapper.loader
        loader = self._loaders.get(name)
        if loader is None or loader.source is not source:
            loader = self._loaders[name] = TrainerLoader(source, self._entry_of(name), ahead)
            if wrapper is not None:  # Before the restore, which replaces a skip that came before `resume`.
                wrapper.forward_skips(loader.skip)
            if name in self._waiting:
                loader.restore(self._waiting.pop(name), self._saved_world_size)
        return loader

    def named(self, prefix: str) -> list[TrainerLoader]:
        """The loaders whose name is `prefix`, or begins with it and a slash."""
        return [loader for name, loader in self._loaders.items() if name.partition("/")[0] == prefix]

    def end_iterations(self, prefix: str) -> None:
        for loader in self.named(prefix):
            loader.end_iteration()

    def _entry_of(self, name: str) -> EntryContext:
        return replace(self._entry, name=f"{self._entry.name}/{name}")

    def attach(self, place: EntryContext) -> None:
        self._entry = place
        for name, loader in self._loaders.items():
            loader._entry = self._entry_of(name)

    def capture(self, place: EntryContext) -> dict[str, Any]:
        states = {}
        if self._saved_world_size == place.world_size:  # Otherwise they would need fitting to a loader first.
            states = {name: by_rank[place.rank] for name, by_rank in self._waiting.items()}
        return states | {name: loader.capture() for name, loader in self._loaders.items()}

    def plan_restore(
        self, place: EntryContext, saved: Mapping[int, Any], saved_world_size: int
    ) -> Callable[[], None]:
        resized = saved_world_size != place.world_size
        ranks = ranks_to_consult(place, saved, saved_world_size) if resized else [place.rank]
        by_name: dict[str, dict[int, Any]] = {}
        for rank in ranks:
            for name, state in saved[rank].items():
                if not any(f"{place.name}/{name}/".startswith(f"{skipped}/") for skipped in self.left_out):
                    by_name.setdefault(name, {})[rank] = state

        def apply() -> None:
            self._waiting = by_name
            self._saved_world_size = saved_world_size
            for name in sorted(self._loaders.keys() & self._waiting.keys()):
                self._loaders[name].restore(self._waiting.pop(name), saved_world_size)

        return apply


class _IterableAsDataset(IterableDataset[Any]):
    """Any iterable of batches, as a dataset."""

    def __init__(self, batches: Any) -> None:
        self.batches: Iterable[Any] = batches  # This name is part of stored paths.
        if is_stateful(batches):
            self.state_dict = batches.state_dict
            self.load_state_dict = batches.load_state_dict

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


class _IteratorAsDataset(_IterableAsDataset):
    """For an iterable that is its own iterator, and is therefore loaded after `iter` and not before."""

    def __iter__(self) -> Iterator[Any]:
        self._iterator = iter(self.batches)
        return self

    def __next__(self) -> Any:
        return next(self._iterator)


def _as_data_loader(source: Any) -> DataLoader[Any]:
    if isinstance(source, DataLoader):
        return source
    dataset = _IteratorAsDataset(source) if hasattr(source, "__next__") else _IterableAsDataset(source)
    # With its own generator, this loader draws nothing from the run's.
    return DataLoader(dataset, batch_size=None, collate_fn=unchanged, generator=torch.Generator())


@contextmanager
def _drawing_from(states: Mapping[str, Any]) -> Iterator[None]:
    """Run a block with the global generators at `states`, and put them back afterwards."""
    before = randomness.get_all()
    randomness.set_all(states)
    try:
        yield
    finally:
        randomness.set_all(before)
