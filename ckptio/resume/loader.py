"""`resumable`: a data loader that continues, after a restart, with its next batch."""

import copy
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, Generic, Literal, TypeVar, get_args

import torch
from torch.utils.data import DataLoader

from ckptio.errors import CheckpointError, ConfigError
from ckptio.format.position import Position, to_stored
from ckptio.log import log
from ckptio.resume import randomness, updates
from ckptio.resume.data.feed import Feed
from ckptio.resume.data.fitting import feed_for, fit
from ckptio.resume.data.passes import Pass
from ckptio.resume.portable import Place, Portable

T = TypeVar("T")
AfterBreak = Literal["auto", "continue", "restart"]

_EVALUATION = re.compile(r"(?<![a-z])(eval|val(id[a-z]*|s)?(?![a-z])|test|dev(?![a-z]))", re.IGNORECASE)
_KNOWN_ITER = ("torch.", "torchdata.", "streaming.")
_ALONE = Place("loader", 0, 1, "")

_wrappers: "weakref.WeakSet[Resumable[Any]]" = weakref.WeakSet()


def resumable(loader: "DataLoader[T] | Resumable[T]", *, after_break: AfterBreak = "auto") -> "Resumable[T]":
    """Wrap a `DataLoader`, `StreamingDataLoader` or `StatefulDataLoader`, to put it in a checkpoint's state.

    `after_break` says what follows a loop that is left early. With "auto", a training loop continues at its
    next batch after a restart, and an evaluation begins again. "continue" and "restart" do one or the other
    every time, restart or not.
    """
    return loader if isinstance(loader, Resumable) else Resumable(loader, after_break=after_break)


def _opened_on_demand(frame: FrameType | None) -> bool:
    """Whether a pass is opened by a generator such as `cycle`, and so perhaps in the middle of a step."""
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("tqdm.", "rich.")):
        frame = frame.f_back
    return frame is not None and bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


class Resumable(Portable, Generic[T]):
    """Iterates as its loader does, and passes on the attributes that it lacks."""

    kind = "loader"

    def __init__(self, loader: DataLoader[T], *, after_break: AfterBreak = "auto") -> None:
        if not isinstance(loader, DataLoader):
            raise ConfigError(
                f"resumable() takes a DataLoader, not a {type(loader).__name__}. "
                "Write resumable(DataLoader(dataset, batch_size=...))."
            )
        if after_break not in get_args(AfterBreak):
            raise ConfigError(f"after_break is 'auto', 'continue' or 'restart', not {after_break!r}.")
        self.loader = loader
        self._after_break = after_break
        self._feed = Feed(loader)
        self._place = _ALONE
        self._at = self._feed.between(0)  # Counts only while there is no `_pass`.
        self._pass: Pass | None = None  # The latest pass, until it has finished.
        self._restores = 0
        updates.watch()
        _wrappers.add(self)

    def __getattr__(self, name: str) -> Any:
        if name == "loader" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        """The batches of a whole epoch."""
        return len(self.loader)

    @property
    def epoch(self) -> int:
        """The epoch in progress, or else the one that begins next."""
        latest = self._pass
        if latest is None:
            return self._at.epoch
        return latest.at.epoch + (not self._continues(latest) and self._trained(latest))

    def __iter__(self) -> Iterator[T]:
        outer = self._pass if self._pass and self._pass.running and self._pass.stepped else None
        continuing = self._pass is None and self._at.open
        batches = _Batches(self, self._begin(), outer)
        # The restarted script has run its way back to this loop, drawing numbers that the saved run drew
        # before its checkpoint: an evaluation at the top of the epoch, say.
        if (
            continuing
            and (restored := randomness.take_restored())
            and not _opened_on_demand(sys._getframe(1))
        ):
            randomness.set_all(restored)
        if type(self.loader).__iter__.__module__.startswith(_KNOWN_ITER):
            return batches
        return _through_subclass(self.loader, batches)

    def _begin(self) -> Pass:
        latest = self._pass
        if latest is not None:
            # As with any loader, a new loop begins at the beginning.
            self._at = latest.snapshot() if self._after_break == "continue" else self._abandoned(latest)
            if self._at.open or self._feed.one_at_a_time:
                self._feed.stop(latest)
            self._pass = None
        self._pass = self._feed.start(self._at, self._place.name)
        return self._pass

    def _trained(self, latest: Pass) -> bool:
        return latest.stepped and latest.at.batches > 0

    def _abandoned(self, latest: Pass) -> Position:
        """The position after a pass that will not be continued. Only training uses up an epoch."""
        if not self._trained(latest):
            return self._feed.between(latest.at.epoch, latest.at, latest.before)
        at = self._feed.between(latest.at.epoch + 1, latest.at, latest.carried())
        at.trains = at.restarts = True
        return at

    def _continues(self, latest: Pass) -> bool:
        """Whether a restart would take up this unfinished pass, or begin another."""
        others = [w for w in _wrappers if w is not self and w._place.job == self._place.job]
        another_trains = any(w._at.trains or (w._pass and w._pass.stepped) for w in others)
        if latest.running:
            # An evaluation's iterator may simply not have been dropped.
            return latest.with_gradients or not another_trains or self._after_break == "continue"
        if self._after_break != "auto":
            return self._after_break == "continue"
        if latest.stepped or latest.at.trains:
            return not latest.at.restarts
        nested = any(w._pass and w._pass.running for w in others)
        return latest.with_gradients and not (
            another_trains or nested or _EVALUATION.search(self._place.name)
        )

    def _finish(self, done: Pass) -> None:
        done.finished = True
        self._feed.stop(done)
        self._at, self._pass = self._feed.between(done.at.epoch + 1, done.at, done.carried()), None
        self._at.trains |= done.stepped

    def attach(self, place: Place) -> None:
        self._place = place

    def capture(self, place: Place) -> dict[str, Any]:
        self._place = place
        latest, at = self._pass, self._at
        if latest is not None:
            at = latest.snapshot() if self._continues(latest) else self._abandoned(latest)
        return to_stored(at if at.open else self._feed.describe(at))

    def plan_restore(
        self, place: Place, saved: Mapping[int, Any], saved_world_size: int
    ) -> Callable[[], None]:
        feed, notes = feed_for(self._feed, place, saved)
        at, more = fit(feed, place, saved, saved_world_size)

        def apply() -> None:
            if self._pass is not None:
                self._feed.stop(self._pass)
            self._feed.stop_workers()
            self._feed = feed
            feed.restore(at)
            self._place, self._at, self._pass = place, at, None
            self._restores += 1
            randomness.take_restored()  # That of an earlier restore. This one's comes after the loaders.
            for note in notes + more if place.rank == 0 else ():
                log.warning("Loader %r %s.", place.name, note)

        return apply

    def state_dict(self) -> dict[str, Any]:
        """This rank's position, for a framework that saves each rank's state itself."""
        return self.capture(self._place)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a position that `state_dict` gave on the same rank of a job of the same size."""
        place = self._place
        self.plan_restore(place, {place.rank: state}, place.world_size)()


class _Batches(Iterator[T]):
    """What the user's loop holds. `break` drops it, which is how its pass is known to have been left."""

    _finished = False  # `StatefulDataLoader.__iter__` asks its iterator.

    def __init__(self, owner: Resumable[T], running: Pass, outer: Pass | None) -> None:
        self._owner, self._pass, self._outer = owner, running, outer
        self._restores = owner._restores
        self.delivered = 0

    def __len__(self) -> int:
        return len(self._owner)

    def __next__(self) -> T:
        owner = self._owner
        if owner._pass is not self._pass:
            self._take_over()
        try:
            if torch.autograd.profiler._is_profiler_enabled and not owner.loader.num_workers:
                with torch.profiler.record_function("enumerate(DataLoader)#Resumable.__next__"):
                    batch: T = next(self._pass)
            else:
                batch = next(self._pass)
        except StopIteration:
            owner._finish(self._pass)
            self._hand_back()
            raise
        self.delivered += 1
        return batch

    def _take_over(self) -> None:
        owner = self._owner
        if self._pass.finished:
            raise StopIteration
        if self._restores != owner._restores:
            owner._feed.stop(self._pass)
            self._pass, self._restores, self._outer = owner._begin(), owner._restores, None
        elif self._pass.running:
            owner._pass = self._pass
        else:
            raise CheckpointError(
                f"Loader {owner._place.name!r} was iterated again while this loop over it was running, and "
                "the new loop has taken its workers or its position. Give the inner loop its own loader."
            )

    def _hand_back(self) -> None:
        """After a look at the loader from inside its own training loop, that loop is the position again."""
        if self._outer and self._outer.running and not self._pass.stepped:
            self._owner._pass = self._outer

    def __del__(self) -> None:
        if self._pass.running and not sys.is_finalizing():
            self._owner._feed.stop(self._pass)
            if self._owner._pass is self._pass:
                self._hand_back()


def _through_subclass(loader: Any, batches: _Batches[T]) -> Iterator[T]:
    """Run a subclass's own `__iter__`, with `batches` as what it gets from `super().__iter__()`."""
    stand_in = copy.copy(loader)
    source = [batches]
    vars(stand_in).update(
        persistent_workers=False, _iterator=None, _initial_iter_for_state_dict=False, _get_iterator=source.pop
    )
    for number, batch in enumerate(stand_in, 1):
        if number != batches.delivered:
            raise ConfigError(
                f"{type(loader).__name__}.__iter__ does not yield one batch for each that it reads, so its "
                "position is unknown. Wrap a plain DataLoader, and do that work in the loop."
            )
        yield batch
