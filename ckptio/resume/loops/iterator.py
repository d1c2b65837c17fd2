"""The iterator that the script's loop holds."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import TypeVar

import torch

from ckptio._compat.dataloader import LoaderIteratorBase, is_profiling
from ckptio.errors import CheckpointError, ConfigError
from ckptio.log import log
from ckptio.resume.epoch import EpochIterator
from ckptio.resume.loops.callers import Caller, is_cycled
from ckptio.resume.loops.tracker import LoopTracker, OpenedLoop

T = TypeVar("T")

_MAX_REFILLS = 2
"""A peek may find the rest of the restored epoch empty, and then the first iteration from its beginning too."""


class LoopIterator(LoaderIteratorBase, Iterator[T]):
    """Passes on the batches of an `EpochIterator`, and tells the tracker when the loop is over.

    Only the script holds this object. `break` drops it, which is how the loop is known to have been left.
    """

    def __init__(self, tracker: LoopTracker, opened: OpenedLoop, caller: Caller) -> None:
        self._tracker = tracker
        self._iteration = opened.iteration
        self._iteration.is_next_of_iter = caller.is_next_of_iter
        self._outer = opened.outer
        self._resumed = opened.resumed
        self._restore_count = tracker.restore_count
        self._may_be_cycled = caller.mentions_cycle
        self._cycled_from_midway = False
        self._refill: EpochIterator | None = None
        """Stands in for a restored iteration that had too few batches for a peek. Nothing may train on it."""
        self._refills_left = _MAX_REFILLS
        self.delivered = 0

    def __len__(self) -> int:
        return len(self._tracker.driver.loader)

    def __next__(self) -> T:
        tracker = self._tracker
        if tracker.current is not self._iteration:
            self._become_current()
        if self._may_be_cycled:
            self._check_cycle()
        if self._refill is self._iteration and self._iteration.stepped:
            raise CheckpointError(
                f"Loader {tracker.entry.name!r} was saved at the end of an epoch, and this iterator was taken for "
                "a look at a sample, but the script trains on it. Train in a `for` loop over the loader, or "
                "catch StopIteration where the script calls next()."
            )
        if tracker.to_skip and self._iteration.takes_skips:
            tracker.pass_over(self._iteration, is_at_start=not self.delivered)
        try:
            # With workers, torch's own iterator labels the wait.
            if is_profiling() and not tracker.driver.loader.num_workers:
                with torch.profiler.record_function("enumerate(DataLoader)#Resumable.__next__"):
                    batch: T = next(self._iteration)
            else:
                batch = next(self._iteration)
        except StopIteration:
            if self._cycled_from_midway:
                raise ConfigError(self._cycle_message()) from None
            if self._refill_for_peek(sys._getframe(1)):
                return next(self)
            self._iteration.finished = True
            self._end()
            raise
        self.delivered += 1
        return batch

    def _become_current(self) -> None:
        """Go on with this loop, though a restore or another loop has come between two of its batches."""
        tracker = self._tracker
        if self._iteration.finished:
            raise StopIteration
        if self._restore_count != tracker.restore_count:
            self._iteration = tracker.reopen_after_restore(self._iteration)
            self._restore_count = tracker.restore_count
            self._outer = None
            self._resumed = True
        elif self._iteration.running:
            tracker.current = self._iteration
        else:
            raise CheckpointError(
                f"Loader {tracker.entry.name!r} was iterated again while this loop over it was running, and "
                "the new loop has taken its workers or its position. Give the inner loop its own loader."
            )

    def _refill_for_peek(self, frame: FrameType) -> bool:
        """If `frame` is peeking and the restored epoch has run out, go on from that epoch's beginning."""
        had_whole_epoch = self.delivered and not self._iteration.began_midway
        if had_whole_epoch or not self._refills_left:
            return False
        refill = self._tracker.more_for_peek(self._iteration, frame, self)
        if refill is None:
            return False
        self._iteration = self._refill = refill
        self._refills_left -= 1
        return True

    def _check_cycle(self) -> None:
        """Warn of `itertools.cycle`, or refuse it where a resumed run would repeat other batches."""
        self._may_be_cycled = False
        if not is_cycled(self):
            return
        position = self._iteration.position
        if self._resumed and position.epoch > 0 and not position.batches:
            raise ConfigError(self._cycle_message())
        self._cycled_from_midway = self._resumed and position.batches > 0
        log.warning("%s", self._cycle_message())

    def _cycle_message(self) -> str:
        return (
            f"Loader {self._tracker.entry.name!r} is read by itertools.cycle, which repeats the batches that it got "
            "first and cannot be resumed past the end of one epoch. Use a generator: "
            "`while True: yield from loader`."
        )

    def _end(self) -> None:
        was_current = self._tracker.current is self._iteration
        self._tracker.end_loop(self._iteration)
        # After a peek at the loader from inside its own training loop, that loop is the position again.
        if was_current and self._outer and self._outer.running and not self._iteration.stepped:
            self._tracker.return_to(self._outer, self._iteration)

    def __del__(self) -> None:
        if self._iteration.running and not sys.is_finalizing():
            self._end()
