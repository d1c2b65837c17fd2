"""Where a resume starts from: the run itself, or while that holds nothing to go on from, `load_path`."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ckptio.distributed.world import World
from ckptio.errors import ConfigError, NotFoundError, StateMismatchError
from ckptio.format.records import Parent
from ckptio.listeners import Listeners
from ckptio.loading.load_options import LoadOptions
from ckptio.loading.restorer import Apply, LoadResult, Restorer
from ckptio.loading.resume_plan import plan_resume
from ckptio.loading.sources import restore_any
from ckptio.loading.suggestions import LoadCaller
from ckptio.log import log
from ckptio.retention.policy import abandoning
from ckptio.saving.nearby import NearbySaves
from ckptio.state.script import skipping
from ckptio.state.script.record import newest_record
from ckptio.state.training import TrainingState
from ckptio.store.catalog import CheckpointInfo, has_only_diverged
from ckptio.store.commit import Lineage
from ckptio.store.run import Run
from ckptio.tensors.flatten import python_gc_paused


@dataclass(kw_only=True)
class Resumer:
    """Restores all that a job needs to go on. All ranks make the same calls, on the training thread."""

    run: Run
    world: World
    training: TrainingState
    listeners: Listeners
    load_path: str | None = field(repr=False)
    load_options: LoadOptions
    storage_options: Mapping[str, Any] = field(repr=False)

    def resume(
        self, what: str, step: int | None, skip: set[str], postponed: Collection[str], nearby: NearbySaves
    ) -> LoadResult | None:
        """`None` means that the run is new. `nearby` has the run's saves that are in memory or on local disks."""
        try:
            return self._resume(what, step, skip, postponed, nearby)
        except StateMismatchError as error:
            if not self.training.spent_skips:
                raise
            raise StateMismatchError(f"{error}\n{skipping.advice(self.training.spent_skips)}") from error

    def _resume(
        self, what: str, step: int | None, skip: set[str], postponed: Collection[str], nearby: NearbySaves
    ) -> LoadResult | None:
        plan = partial(plan_resume, self.training, skip=skip, postponed=postponed)

        # `step` is one of the run's own, or else the step of `load_path` that the run starts from.
        channel = self.world.main
        is_step_of_load_path = step is not None and channel.ask_leader(
            what, partial(self._is_step_of_load_path, step), bool
        )
        own_step = None if is_step_of_load_path else step
        with python_gc_paused():
            self.training.begin_resume(skip, step, is_step_of_load_path)

        # The run's own checkpoints come first, unless none of them is from before it diverged.
        fresh_start = None
        if self.load_path and own_step is None and not nearby.uncommitted:
            fresh_start = channel.ask_leader(what, self._abandon_if_diverged, Lineage | None)
        if fresh_start is None:
            plan_own = partial(plan, load_options=None)
            restorer = Restorer(
                self.world, what, plan_own, self.listeners, caller=LoadCaller.RESUME, nearby=nearby
            )
            result = restorer.restore(self.run, own_step)
            if result:
                return result

        if self.load_path:
            info, parent = self._start_from(self.load_path, what, step, plan)
            return LoadResult(info, fresh_start or Lineage(), parent=parent)
        if step is not None:
            raise NotFoundError(f"{self.run.url} has no checkpoint of step {step}. It holds none.")
        return None

    def _start_from(
        self, load_path: str, what: str, step: int | None, plan: Callable[..., Apply]
    ) -> tuple[CheckpointInfo, Parent]:
        """Restore from `load_path`. The step in the first value is the run's own, and that in the second the saved."""
        options = self.load_options
        if step is None:
            step = options.step
        elif options.step not in (None, step):
            raise ConfigError(
                f"{what} and `load_options` name different steps of `load_path`: {options.step} there."
            )
        storage_options = self.storage_options if options.storage_options is None else options.storage_options
        source = Run(load_path, storage_options, self.run.timeout)
        plan_start = partial(plan, load_options=options)
        restorer = Restorer(
            self.world, what, plan_start, self.listeners, cast=options.cast, caller=LoadCaller.LOAD_PATH
        )
        info = restore_any(restorer, source, load_path, storage_options, step).info
        is_foreign = info.sequence == 0
        parent = Parent(info.url, None if is_foreign else info.step)
        return replace(info, step=0) if options.only else info, parent

    def _is_step_of_load_path(self, step: int) -> bool:
        """On rank 0: whether `step` names the start in `load_path`. A restart then continues the run itself."""
        if not self.run.sequences():
            return bool(self.load_path)
        record = None if self.training.has_begun else newest_record(self.run, rank=0)
        if record is None or record.step != step:
            return False
        if not record.branched:
            log.warning(
                "The last job began with resume(%d) too, so its work is being repeated. To go on from its newest "
                "checkpoint, call resume() with no step.",
                step,
            )
        return record.branched

    def _abandon_if_diverged(self) -> Lineage | None:
        """On rank 0: if the run diverged before its first checkpoint, the last good state is in `load_path`."""
        sequences = self.run.sequences()
        if not has_only_diverged(self.run, sequences):
            return None
        log.warning(
            "Starting from `load_path` again: every checkpoint of %s holds NaN or infinity in trained parameters.",
            self.run.url,
        )
        return Lineage(head=sequences[-1], abandoned=abandoning(0, sequences))
