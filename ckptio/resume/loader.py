"""`resumable`: a data loader that continues, after a restart, with its next batch."""

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from numbers import Integral
from typing import Any, Generic, TypeVar, get_args

from torch.utils.data import DataLoader

from ckptio.errors import ConfigError
from ckptio.format.position import MAX_SKIP, to_stored
from ckptio.log import log
from ckptio.resume import subclasses
from ckptio.resume.driver import LoaderDriver
from ckptio.resume.fitting import fit
from ckptio.resume.loops.callers import Caller
from ckptio.resume.loops.iterator import LoopIterator
from ckptio.resume.loops.tracker import AfterBreak, LoopTracker
from ckptio.state.handlers.contract import EntryContext

T = TypeVar("T")


def resumable(loader: "DataLoader[T] | Resumable[T]", *, after_break: AfterBreak = "auto") -> "Resumable[T]":
    """Wrap a data loader, so that it can be an entry of a checkpoint's state.

    The wrapper gives the batches of the bare loader. After a resume, it continues with the next one.

    Args:
        loader: A `DataLoader`, or a subclass such as `StreamingDataLoader` or `StatefulDataLoader`.
        after_break: What follows a loop that is left early. With "auto", a training loop continues at its
            next batch after a restart, and an evaluation begins again. "continue" and "restart" do one or
            the other every time, restart or not.

    Returns:
        The wrapper, to iterate in place of `loader`. One that is already wrapped is returned as it is, and
        keeps its own `after_break`.

    Raises:
        ConfigError: `loader` is no `DataLoader`, or `after_break` is none of the three values. Or the loader
            cannot be resumed: it reads a DataPipe, has several workers and `in_order=False`, or reads a
            `StreamingDataset` of an unknown version or with a cache directory that another one uses.
    """
    return loader if isinstance(loader, Resumable) else Resumable(loader, after_break=after_break)


class Resumable(Generic[T]):
    """A data loader whose position is saved and restored. `resumable` makes one, and lists the arguments.

    Attributes that the wrapper lacks, such as `dataset`, are read from the loader.

    Attributes:
        loader: The wrapped loader. Iterating it directly does not count as an epoch.
    """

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
        self._tracker = LoopTracker(LoaderDriver(loader), after_break)
        self._skip: Callable[[int], None] = self._tracker.skip

    def __getattr__(self, name: str) -> Any:
        if name == "loader" or name.startswith("__"):  # `copy` asks an object that has no attributes yet.
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        """The length of the wrapped loader.

        Returns:
            The batches of a whole epoch, however many of them are left.

        Raises:
            TypeError: The loader has no length.
        """
        return len(self.loader)

    @property
    def epoch(self) -> int:
        """The epoch in progress, or else the one that begins next. It counts from 0."""
        return self._tracker.read_epoch()

    def __iter__(self) -> Iterator[T]:
        """Begin an epoch, or continue the one that a resume has restored.

        Returns:
            An iterator over the batches that are left in the epoch.

        Raises:
            StateMismatchError: The sampler, the subset or the replayed dataset no longer gives the samples
                that the restored epoch began with.
            CorruptError: The restored record of the loader's random draws is malformed.
        """
        open_loop = partial(self._open_loop, Caller(sys._getframe(1)))
        if subclasses.has_own_iter(self.loader):
            return subclasses.iterate(self.loader, open_loop)
        return open_loop()

    def _open_loop(self, caller: Caller) -> LoopIterator[T]:
        return LoopIterator(self._tracker, self._tracker.open_loop(caller), caller)

    def skip(self, n: int) -> None:
        """Pass over the next `n` batches, as if the loop did `continue` on each. The next save stores that.

        A map-style or streaming dataset is not read for them. A skip that reaches past the end of an epoch
        ends that epoch's loop, and goes on in the next loop. Call it on every rank, at the same step.

        Args:
            n: How many batches. It adds to an earlier skip.

        Raises:
            ConfigError: `n` is not a whole number from 0 to 10**15.
        """
        self._skip(checked_skip(n))

    def state_dict(self) -> dict[str, Any]:
        """This rank's position, for a framework that saves each rank's state itself.

        Returns:
            Plain data, for `load_state_dict`. It counts the batches that the loop has received, and none that
            were prefetched.

        Raises:
            ConfigError: The position could not be resumed exactly: the collate function keeps objects that
                are not plain data, or a Hugging Face pipeline draws random numbers in threads.
        """
        return self.capture(self._tracker.entry)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position. A loop that is running continues from there.

        Args:
            state: What `state_dict` gave on the same rank of a job of the same size.

        Raises:
            StateMismatchError: The loader has changed in a way that would repeat or skip samples.
            CorruptError: `state` is not the position of a loader.
            CheckpointError: A later version of ckptio has made `state`.
        """
        entry = self._tracker.entry
        apply = self.plan_restore(entry, {entry.rank: state}, entry.world_size)
        apply()

    def keep_position(self) -> None:
        """Let the next loop count, even if it seems to be a peek. For a trainer, which knows its own loops."""
        self._tracker.keep_position()

    @property
    def pending_skip(self) -> int:
        """The batches that it will pass over before it delivers the next. For a trainer, which counts them."""
        return self._tracker.to_skip

    def forward_skips(self, skip: Callable[[int], None]) -> None:
        """Have `skip` move another wrapper. For a trainer, which iterates the loader through one of its own.

        Args:
            skip: That wrapper's method. It also gets what has been asked for so far.
        """
        self._skip = skip
        skip(self._tracker.to_skip)
        self._tracker.to_skip = 0

    def attach(self, place: EntryContext) -> None:
        """Join a checkpointer, which calls this before any save or resume.

        Args:
            place: The loader's name in the state, its rank and its job.
        """
        self._tracker.entry = place

    def capture(self, place: EntryContext) -> dict[str, Any]:
        """Give a checkpointer this rank's position.

        Args:
            place: As for `attach`.

        Returns:
            What `state_dict` returns.

        Raises:
            ConfigError: As for `state_dict`.
        """
        self.attach(place)
        return to_stored(self._tracker.position_to_save())

    def plan_restore(
        self, place: EntryContext, saved: Mapping[int, Any], saved_world_size: int
    ) -> Callable[[], None]:
        """Check that a checkpoint's positions fit this loader. Changes nothing.

        Args:
            place: As for `attach`.
            saved: What `capture` gave on each rank that had the loader.
            saved_world_size: The size of the job that saved them.

        Returns:
            A function that moves the loader to its position.

        Raises:
            StateMismatchError: The loader or the job has changed in a way that would repeat or skip samples.
            CorruptError: What was saved is not the position of a loader.
            CheckpointError: A later version of ckptio has saved it.
        """
        position, warnings = fit(self._tracker.driver, place, saved, saved_world_size)

        def apply() -> None:
            self._tracker.restore(position)
            self.attach(place)
            if place.rank == 0:
                for warning in warnings:
                    log.warning("Loader %r %s.", place.name, warning)

        return apply


def checked_skip(n: object) -> int:
    """The argument of `skip` as an `int`."""
    if isinstance(n, bool) or not isinstance(n, Integral):
        raise ConfigError(f"skip() takes a whole number of batches, not the {type(n).__name__} {n!r}.")
    if int(n) < 0:
        raise ConfigError(f"skip() cannot go back, and was given {n}. Resume an earlier checkpoint instead.")
    if int(n) > MAX_SKIP:
        raise ConfigError(f"skip() takes at most {MAX_SKIP:,} batches.")
    return int(n)
