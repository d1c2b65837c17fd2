"""The phases of a load. `Restorer._restore` lists them, and docs/architecture.md draws them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from ckptio import events
from ckptio.device import accelerator
from ckptio.device.waits import device_timeout, wait_for_queued_work
from ckptio.distributed.world import RankAndSize, World
from ckptio.errors import CheckpointError, CorruptError, StateMismatchError, sendable
from ckptio.format import names
from ckptio.format.records import Commit, Parent
from ckptio.listeners import Listeners
from ckptio.loading import mismatches
from ckptio.loading.choice import Chooser
from ckptio.loading.reading import read_tensors
from ckptio.loading.suggestions import LoadCaller
from ckptio.log import log
from ckptio.retention.policy import abandoning
from ckptio.saving.nearby import NearbySaves, UncommittedSave
from ckptio.state.load_context import LoadContext
from ckptio.store.catalog import CheckpointInfo
from ckptio.store.commit import Lineage
from ckptio.store.newest import retrying_if_pruned
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.run import Run
from ckptio.tensors.flatten import python_gc_paused

Apply = Callable[[], None]
PlanLoad = Callable[[LoadContext], Apply]
"""Tells the context what to read into which tensors, and changes nothing. Returns what applies the rest."""


class LoadResult(NamedTuple):
    info: CheckpointInfo
    lineage: Lineage
    """What the job's next commit follows."""
    snapshot: UncommittedSave | None = None
    """The dead job's save that was restored, if it has no commit yet."""
    parent: Parent | None = None
    """The checkpoint that was restored, if it came from `load_path`."""


class _Filled(NamedTuple):
    """A checkpoint whose tensors have been read on all ranks."""

    apply: Apply
    source: str
    devices: set[torch.device]
    """The accelerators that this rank's tensors are on."""


class Restorer:
    """One load. All ranks of `world` go through its phases in step, on the training thread."""

    def __init__(
        self,
        world: World,
        what: str,
        plan: PlanLoad,
        listeners: Listeners,
        *,
        cast: bool = False,
        caller: LoadCaller = LoadCaller.OTHER,
        alone_as: RankAndSize | None = None,
        nearby: NearbySaves | None = None,
    ) -> None:
        """
        Args:
            what: Names the user's call, for messages.
            cast: Whether a tensor may get another floating-point dtype than was saved.
            caller: Decides how an error spells the options that it suggests.
            alone_as: For a process that loads by itself, though it is one of several ranks: which one it is.
            nearby: The saves that the nodes have in memory or on their disks.
        """
        self.world = world
        self.what = what
        self._plan = plan
        self._listeners = listeners
        self._cast = cast
        self._caller = caller
        self._alone_as = alone_as
        self._nearby = nearby or NearbySaves(world)

    def restore(self, run: Run, step: int | None) -> LoadResult | None:
        """Restore the checkpoint of `step`, or the newest. `None` means that a successful listing showed no commit."""
        if step is None:
            return retrying_if_pruned(partial(self._restore, run, step))
        return self._restore(run, step)

    def _restore(self, run: Run, step: int | None) -> LoadResult | None:
        started = time.monotonic()
        damage: list[str] = []

        # 1. Choose: first the dead jobs' saves that are newer than any commit.
        if result := self._restore_snapshot(run, step, started, damage):
            return result

        # Then rank 0 names the best commit that is left.
        sequences = self.world.main.ask_leader(self.what, run.sequences)
        if damage and not sequences:
            raise CorruptError(
                f"{run.url} has no checkpoint, and its snapshots are damaged. {damage[0]} To start anew, delete "
                f"{run.where(names.JOBS)}."
            )
        if not sequences:
            return None
        # Falling back by itself, a rank that loads alone might end up at another step than the others.
        chooser = Chooser(
            run, sequences, step, self.world, self._listeners, may_fall_back=not self._alone_as, damage=damage
        )
        while True:
            commit = chooser.choose(self.what)
            try:
                filled = self._fill_from_commit(run, commit)
                break
            except CorruptError as error:
                chooser.note_damage(error)
        info = self._apply(filled, CheckpointInfo.of(run.url, commit), started)
        return LoadResult(info, _lineage_after(commit, sequences))

    def _restore_snapshot(
        self, run: Run, step: int | None, started: float, damage: list[str]
    ) -> LoadResult | None:
        """Restore the best one that can be read. What is wrong with the others is added to `damage`."""
        nearby = self._nearby
        for snapshot in [each for each in nearby.uncommitted if step in (None, each.save.attempt.step)]:
            if damage:
                self._listeners.emit(events.FellBack(snapshot.save.attempt.step, tuple(damage)))
            try:
                checkpoint = nearby.snapshot(run, self.what, snapshot.save)
                filled = self._fill(checkpoint)  # Phases 2 to 4.
            except CorruptError as error:  # All ranks raise it, so all fall back together.
                if nearby.is_cut_off(self.what):  # The storage then carries the parts from node to node.
                    nearby.commit_first()
                    if not nearby.uncommitted:
                        return None
                damage.append(self._note_damaged_snapshot(error))
                continue
            info = replace(CheckpointInfo.of(run.url, checkpoint.commit), sequence=None)
            return LoadResult(self._apply(filled, info, started), snapshot.lineage, snapshot)  # Phase 5.
        return None

    def _fill_from_commit(self, run: Run, commit: Commit) -> _Filled:
        stored = self._nearby.stored(run, commit)
        if save := self._nearby.in_place_of(commit):
            # A checkpoint that somebody has deleted, to go back, must not come back from memory.
            self.world.main.ask_leader(self.what, lambda: len(stored.index.nodes))
            try:
                return self._fill(self._nearby.snapshot(run, self.what, save))
            except CorruptError as error:
                self._note_damaged_snapshot(error)
        return self._fill(stored)

    def _note_damaged_snapshot(self, error: CorruptError) -> str:
        if self.world.rank == 0:
            log.warning("A snapshot is damaged: %s", error)
        return sendable(str(error))

    def restore_foreign(self, checkpoint: Checkpoint) -> LoadResult:
        """Restore what another tool wrote. It is no part of a run, so there is nothing to choose or fall back to."""
        started = time.monotonic()
        filled = self._fill(checkpoint)
        info = self._apply(filled, CheckpointInfo.of(str(checkpoint), checkpoint.commit), started)
        return LoadResult(info, Lineage())

    def _fill(self, checkpoint: Checkpoint) -> _Filled:
        world = self.world
        rank, world_size = self._alone_as or (world.rank, world.size)
        with python_gc_paused(), device_timeout(world.timeout):
            context = LoadContext(checkpoint, rank, world_size, cast=self._cast)
            with world.main.exchange(self.what) as exchange:
                # 2. Plan: each entry says which stored regions belong in which of its tensors.
                with _blaming_the_state(checkpoint):
                    apply = _blaming_the_state(checkpoint)(self._plan(context))

                # 3. Check: all that does not fit, on any rank, is raised on all before anything changes.
                report = mismatches.pool(exchange, context)
            mismatches.raise_if_any(
                world.main, self.what, context, report, is_alone=bool(self._alone_as), caller=self._caller
            )

            # 4. Read: bytes go straight into the tensors, and each block is checked on its way.
            source = read_tensors(world, self.what, context, self._listeners)
        return _Filled(apply, source, _accelerators_of(context))

    def _apply(self, filled: _Filled, info: CheckpointInfo, started: float) -> CheckpointInfo:
        # 5. Apply: plain values, optimizers' settings, loaders' positions and the random state.
        with self.world.main.exchange(self.what), device_timeout(self.world.timeout):
            filled.apply()
            # An entry's own `load_state_dict` only queues its copies, and the next stream to read may be another.
            wait_for_queued_work(filled.devices)
        elapsed = time.monotonic() - started
        return replace(info, blocked=elapsed, elapsed=elapsed, source=filled.source)


def _accelerators_of(context: LoadContext) -> set[torch.device]:
    if not accelerator.has_started():  # There may be 100,000 items.
        return set()
    return {item.tensor.device for item in context.filler.items if not item.tensor.is_cpu}


def _lineage_after(commit: Commit, sequences: list[int]) -> Lineage:
    """A job that goes on from `commit` abandons the later ones."""
    later = [sequence for sequence in sequences if sequence > commit.sequence]
    return Lineage(head=sequences[-1], abandoned=abandoning(commit.sequence, [*commit.abandoned, *later]))


@contextmanager
def _blaming_the_state(checkpoint: Checkpoint) -> Iterator[None]:
    """Stored values go to code that takes them on trust: torch's, NumPy's and the user's `load_state_dict`."""
    try:
        yield
    except (CheckpointError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        problem = (
            f"The state did not accept what {checkpoint} holds ({type(error).__name__}: {error!s:.500})."
        )
        raise StateMismatchError(" ".join([problem, *getattr(error, "__notes__", ())])) from error
