"""The life cycle of a wrapped loader: which position each loop starts from, and which one a save stores.

The script never says what a loop is for, so the tracker goes by whether gradients are enabled, whether an
optimizer steps, and what the calling code looks like. It is in one of three states:

    no iteration    `current` is None, and `_position` is where the next loop starts: before an epoch, or
                    within one after a restore.
    running         `current` delivers batches, and owns the position.
    left early      `current` has stopped with batches left, as after `break`. It is kept, because only the
                    next loop or save settles whether it is continued or abandoned.

`open_loop` leads from any state to "running". `end_loop` leads to "no iteration" if the batches ran out, and
otherwise to "left early". `restore` leads to "no iteration". From then until training goes on, `_restored`
remembers the position, so that a loop which proves to be a peek can be taken back; see peeks.py.

A skip is only noted, in `to_skip`. The loop that next asks for a batch passes over that many first, as far as its
epoch goes, and leaves the rest to the next loop. A loop that proves to be a peek hands back what it has skipped.

All of this runs on the thread that iterates the loader.
"""

import weakref
from types import FrameType
from typing import Literal, NamedTuple

import torch
from msgspec.structs import replace

from ckptio.errors import ConfigError
from ckptio.format.position import Position
from ckptio.resume.driver import LoaderDriver
from ckptio.resume.epoch import EpochIterator
from ckptio.resume.loops.callers import Caller
from ckptio.resume.loops.peeks import RestoredPosition
from ckptio.state import optimizer_steps
from ckptio.state.handlers.contract import EntryContext
from ckptio.state.rng import randomness

AfterBreak = Literal["auto", "continue", "restart"]

_NO_CHECKPOINTER = EntryContext(name="loader", rank=0, world_size=1, job="")

_trackers: "weakref.WeakSet[LoopTracker]" = weakref.WeakSet()
"""Those of all wrapped loaders. That another loader trains is a sign that this one evaluates."""


class OpenedLoop(NamedTuple):
    """How a new loop begins."""

    iteration: EpochIterator
    outer: EpochIterator | None = None
    """The iteration over the same loader that this loop interrupts, and that goes on afterwards."""
    resumed: bool = False
    """Whether it starts from a restored position."""


class LoopTracker:
    """Keeps one loader's position through the script's loops, saves and restores."""

    def __init__(self, driver: LoaderDriver, after_break: AfterBreak) -> None:
        self.driver = driver
        self.entry = _NO_CHECKPOINTER
        self.current: EpochIterator | None = None
        """The latest iteration, until it has run out of batches."""
        self.restore_count = 0
        """Lets a running loop notice that the loader has been restored under it."""
        self.to_skip = 0
        """The batches to pass over before the next one is delivered."""
        self._after_break = after_break
        self._position = driver.position_before(epoch=0)
        """Valid only while there is no `current`."""
        self._restored: RestoredPosition | None = None
        self._provisional_epochs = 0
        """Evaluations that were counted as epochs because this loader has never trained. If it then does, they
        are taken off again, unless the script has seen them in `epoch`."""
        optimizer_steps.watch()
        _trackers.add(self)

    # Opening a loop.

    def open_loop(self, caller: Caller) -> OpenedLoop:
        """Start the iteration for a call of `iter` on the loader."""
        current = self.current
        has_trained = (current.position if current else self._position).trains
        is_evaluation = has_trained and not torch.is_grad_enabled()
        is_aside = is_evaluation or caller.is_next_of_iter  # It is certain not to train.
        outer = current if current and current.running and (current.stepped or is_aside) else None

        # The first loop after a restore may only now prove to have been a peek.
        restored = self._untrained_restore()
        if restored and current:
            if restored.is_certain_peek or (outer is None and restored.was_peek(following=caller)):
                self._take_back(restored)
                outer = None
            else:
                restored = None
        resumed = restored is not None

        # This loop may be a peek too. If so, note what taking it back will need.
        self._restored = restored if restored and restored.may_be_peek(caller) else None
        if self._restored:
            self._restored.watch_loop(caller, is_certain_peek=is_aside)
            if caller.is_next_of_iter:  # It shows the next batch.
                return OpenedLoop(self._begin())
            if is_evaluation:  # It gets a whole epoch.
                self._restored.random_states = None
                return OpenedLoop(self._begin_restored_epoch_afresh(self._restored))
        return OpenedLoop(self._begin_for_training(caller), outer, resumed)

    def _begin_for_training(self, caller: Caller) -> EpochIterator:
        """Begin an iteration. One that continues a restored epoch gets the checkpoint's random state again.

        The restarted script has run its way back to this loop, drawing numbers that the saved run drew before
        its checkpoint: in an evaluation at the top of the epoch, say. But a generator may open the loop in the
        middle of a step, whose draws so far are new and must stay.
        """
        continues_epoch = self.current is None and self._position.open
        resets_generators = continues_epoch and not caller.is_generator
        iteration = self._begin(reset_generators=resets_generators)
        random_states = randomness.take_restored() if continues_epoch else None
        if random_states and resets_generators:
            randomness.set_all(random_states)
            if self._restored:
                self._restored.random_states = random_states
        return iteration

    def _begin(self, *, reset_generators: bool = False, is_refill: bool = False) -> EpochIterator:
        """Settle the iteration before, if it is unfinished, and start the next.

        `is_refill` says that it only makes up the batches that a peek lacks.
        """
        previous = self.current
        if previous is not None:
            continues = self._after_break == "continue"
            if continues or self.driver.allows_only_one_iteration:
                self.driver.stop(previous)
            # Otherwise, as with any loader, a new loop begins at the beginning.
            self._position = previous.snapshot() if continues else self._position_after_abandoning(previous)
            self.to_skip += 0 if continues else _skipped_in_vain(previous)
            self.current = None
        if torch.is_grad_enabled():  # Those evaluations came before the training, and were no epochs of it.
            self._position.epoch -= self._provisional_epochs
            self._position.looks += self._provisional_epochs
            self._provisional_epochs = 0
        is_evaluation = self._position.trains and not torch.is_grad_enabled()
        takes_skips = not (is_evaluation or is_refill)
        self.current = self.driver.start(
            self._position,
            self.entry.name,
            reset_generators=reset_generators,
            will_skip=takes_skips and self.to_skip > 0,
        )
        self.current.takes_skips = takes_skips
        return self.current

    def reopen_after_restore(self, interrupted: EpochIterator) -> EpochIterator:
        """The iteration with which a loop goes on, when the loader has been restored in the middle of it."""
        self.driver.stop(interrupted)
        self.keep_position()
        return self._begin()

    # Skipping.

    def skip(self, count: int) -> None:
        self.to_skip += count

    def pass_over(self, iteration: EpochIterator, *, is_at_start: bool) -> None:
        """Move an iteration past the batches to skip, or as many of them as its epoch has."""
        before = iteration.position.batches
        try:
            iteration.pass_over(self.to_skip)
        finally:
            skipped = iteration.position.batches - before
            self.to_skip -= skipped
            if is_at_start:
                iteration.skipped_at_start += skipped

    def _hand_back_skip(self, peek: EpochIterator) -> None:
        self.to_skip += peek.skipped_at_start
        peek.skipped_at_start = 0

    # Ending a loop.

    def return_to(self, outer: EpochIterator, peek: EpochIterator) -> None:
        """Go on with the loop that a peek has interrupted."""
        self._hand_back_skip(peek)
        self.current = outer

    def end_loop(self, ended: EpochIterator) -> None:
        """A loop has run out of batches, or has been left."""
        self.driver.stop(ended)
        if self.current is not ended:
            return
        restored = self._untrained_restore()
        if restored and restored.is_certain_peek:
            self._take_back(restored)
        elif ended.finished:
            self._finish_epoch(ended)

    def _finish_epoch(self, ended: EpochIterator) -> None:
        is_evaluation = ended.position.trains and not ended.with_gradients
        next_epoch = ended.position.epoch if is_evaluation else ended.position.epoch + 1
        self._position = self.driver.position_before(next_epoch, previous=ended)
        self._position.trains |= ended.stepped
        if not ended.with_gradients and not ended.position.trains:
            self._provisional_epochs += 1
        self.current = None
        self._restored = None

    def _position_after_abandoning(self, unfinished: EpochIterator) -> Position:
        """The position after an iteration that will not be continued. Only training uses up an epoch."""
        epoch = unfinished.position.epoch
        if not unfinished.was_trained_on:
            return self.driver.position_before(epoch, previous=unfinished)
        position = self.driver.position_before(epoch + 1, previous=unfinished)
        position.trains = position.restarts = True
        return position

    def _would_continue(self, unfinished: EpochIterator) -> bool:
        """Whether a restart would take up this iteration, as it does with training, or begin another."""
        if self._after_break == "continue":
            return True
        others = [other for other in _trackers if other is not self and other.entry.job == self.entry.job]
        another_trains = any(other._trains() for other in others)
        if unfinished.running:
            # An evaluation's iterator may simply not have been dropped.
            return unfinished.with_gradients or not (another_trains or unfinished.position.trains)
        if self._after_break == "restart" or unfinished.is_next_of_iter or not unfinished.with_gradients:
            return False
        if unfinished.stepped or unfinished.position.trains:
            return not unfinished.position.restarts
        another_runs = any(other.current and other.current.running for other in others)
        return not (another_trains or another_runs)

    def _trains(self) -> bool:
        return self._position.trains or (self.current is not None and self.current.stepped)

    # Saving and restoring.

    def read_epoch(self) -> int:
        """The epoch in progress, or else the next one. Evaluations that this number includes stay in it."""
        self._provisional_epochs = 0
        if restored := self._restore_only_peeked_at():
            return restored.position.epoch
        current = self.current
        if current is None:
            return self._position.epoch
        if not self._would_continue(current) and current.was_trained_on:
            return current.position.epoch + 1
        return current.position.epoch

    def position_to_save(self) -> Position:
        """The position from which a restart would go on."""
        if (restored := self._restore_only_peeked_at()) and (peek := self.current):
            return replace(restored.position, skip=self.to_skip + peek.skipped_at_start)
        current, position, to_skip = self.current, self._position, self.to_skip
        if current is not None:
            self._restored = None  # The script saves in this loop, so it is no peek.
            continues = self._would_continue(current)
            position = current.snapshot() if continues else self._position_after_abandoning(current)
            to_skip += 0 if continues else _skipped_in_vain(current)
            _check_repeatable(current, self.entry.name)
        if not position.open:
            position = self.driver.with_current_state(position)
        _check_storable(position, self.entry.name)
        return replace(position, skip=to_skip)

    def restore(self, position: Position) -> None:
        """Go to a saved position, which has been fitted to this loader."""
        self._go_to(position)
        self.to_skip = position.skip
        self.restore_count += 1
        self._restored = RestoredPosition(position, self._after_break)
        randomness.take_restored()  # Drops that of an earlier restore. This one's comes after the loaders.

    def _go_to(self, position: Position) -> None:
        if self.current is not None:
            self.driver.stop(self.current)
            self._hand_back_skip(self.current)
        self.driver.stop_persistent_workers()
        self.driver.restore(position)
        self._position = position
        self.current = None
        self._provisional_epochs = 0

    # Peeks after a restore.

    def keep_position(self) -> None:
        """Take no loop back until the next restore."""
        self._restored = None

    def _untrained_restore(self) -> RestoredPosition | None:
        """The latest restore, until training has gone on from it."""
        if self._restored and self._restored.has_trained:
            self._restored = None
        return self._restored

    def _restore_only_peeked_at(self) -> RestoredPosition | None:
        """The latest restore, if there has been an iteration since then that counts for nothing."""
        restored = self._untrained_restore()
        if restored is None or self.current is None:
            return None
        was_left = restored.is_never_cut_short and not self.current.running
        return restored if restored.is_certain_peek or was_left else None

    def _take_back(self, restored: RestoredPosition) -> None:
        """Put the loader and the global generators where they were before a peek."""
        random_states = restored.random_states or randomness.get_all()
        self._go_to(restored.position)
        randomness.set_all(random_states)
        restored.forget_loop()

    def more_for_peek(self, empty: EpochIterator, frame: FrameType, iterator: object) -> EpochIterator | None:
        """An iteration from the epoch's beginning, if the loop that has found no batch left is a peek.

        `frame` is the code that has asked `iterator` for that batch.
        """
        restored = self._untrained_restore()
        if restored and restored.needs_more_batches(frame, iterator):
            if empty.began_midway:
                return self._begin_restored_epoch_afresh(restored)
        elif not (empty.is_next_of_iter and empty.skipped_at_start and self._after_break != "continue"):
            return None
        # A skip has used up the epoch. Or a sampler or a dataset that keeps its place between loops has only now
        # gone back to its beginning.
        self.driver.stop(empty)
        self._hand_back_skip(empty)
        self._position = self.driver.position_before(empty.position.epoch, previous=empty)
        self.current = None
        refill = self._begin(is_refill=True)
        refill.is_next_of_iter = empty.is_next_of_iter
        return refill

    def _begin_restored_epoch_afresh(self, restored: RestoredPosition) -> EpochIterator:
        self._go_to(restored.position)
        self._position = self.driver.position_before(restored.position.epoch)
        return self._begin(is_refill=True)


def _skipped_in_vain(abandoned: EpochIterator) -> int:
    """What a peek at the beginning of an epoch has skipped. The loop that trains on that epoch skips it again."""
    return 0 if abandoned.was_trained_on or abandoned.began_midway else abandoned.skipped_at_start


def _check_repeatable(iteration: EpochIterator, name: str) -> None:
    if iteration.draws_in_threads:
        raise ConfigError(
            f"Loader {name!r} cannot be saved: a function of its pipeline draws from a global random "
            "generator before an interleave_datasets or a shuffle, which runs it in threads, so no run "
            "repeats another. Map it after that step, or seed its draws by the sample or its index."
        )


def _check_storable(position: Position, name: str) -> None:
    for attributes in [position.attributes, *position.workers_attributes()]:
        if lost := (attributes or {}).get("lost"):
            raise ConfigError(
                f"Loader {name!r} cannot be saved: {'.'.join(map(str, lost[0]))} keeps objects from one batch "
                "to the next, and they would be lost. Keep lists, dicts, arrays or tensors there, or make the "
                "collate function an object with state_dict and load_state_dict."
            )
