"""Save and autoresume a Lightning `Trainer`. docs/integrations/lightning.md shows how.

`CheckpointIO` is called on rank 0 alone, and not at all by the sharded strategies, so this is a callback. No hook
of a callback falls between two steps, so it saves from the ends of the loops' own methods.
"""

import os
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any, Unpack

from ckptio.check import is_being_checked
from ckptio.config import Options
from ckptio.errors import ConfigError
from ckptio.integrations import lightning_skips
from ckptio.integrations.callback import (
    CheckpointCallback,
    TrainerState,
    disable_methods,
    wrap_method,
)
from ckptio.integrations.lightning_packages import lightning_classes
from ckptio.integrations.lightning_state import FEATURE, LightningState, consumed_flags
from ckptio.integrations.private import private, require
from ckptio.resume.trainer_loaders import TrainerLoader

_PRIVATE_NAMES = (
    "_run_sanity_check",
    "_accelerator_connector.cluster_environment",
    "_checkpoint_connector._loaded_checkpoint",
    "_checkpoint_connector._restore_modules_and_callbacks",
    "_logger_connector._callback_metrics",
    "_signal_connector._slurm_sigusr_handler_fn",
    "fit_loop._combined_loader",
    "fit_loop._data_fetcher",
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop._should_accumulate",
    "fit_loop.epoch_loop._should_check_val_epoch",
    "fit_loop.epoch_loop._should_check_val_fx",
)
"""What the callback and its state use of the Trainer."""

_SAVERS = {
    "callbacks.ModelCheckpoint": ("_save_checkpoint", "_link_checkpoint", "_remove_checkpoint"),
    "callbacks.OnExceptionCheckpoint": ("on_exception", "teardown"),
}
"""Lightning's own, and the methods in which they write, delete, or have a logger upload."""


class CkptioCallback(CheckpointCallback, *lightning_classes("callbacks.Checkpoint")):  # type: ignore[misc]
    """Resumes at the start of `fit`, and saves during it. It takes the place of the default `ModelCheckpoint`.

    Args:
        url: The run's folder: a path or an fsspec URL.
        skip: Entries that a resume leaves as they are: "model", "optimizers", "trainer", "data/train" or
            "data/val".
        **options: Those of `Checkpointer`. Without a `save_interval`, each epoch is saved. The end of training
            always is.

    Raises:
        ConfigError: An option is unknown or has a bad value.
    """

    # Each `fit` sets these anew.
    _lightning_state: LightningState
    _loader_names: Iterator[str]
    """For the loaders that Lightning is building now."""
    _is_midway: bool
    """Whether the run was restored inside an epoch, and has yet to begin its next batch."""
    _is_cut_short: bool
    """Whether training stops inside the current epoch."""
    _restored_consumed: list[bool] | None

    def __init__(
        self, url: str | os.PathLike[str], *, skip: Iterable[str] = (), **options: Unpack[Options]
    ) -> None:
        super().__init__(url, skip=skip, **options)
        self._undo = ExitStack()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if is_being_checked():
            _disable_savers(trainer)
        finders = lightning_classes("callbacks.LearningRateFinder", "callbacks.BatchSizeFinder")
        tuners = [callback for callback in trainer.callbacks if isinstance(callback, finders)]
        is_tuning = any(private(tuner, "_early_exit", "Tuner") for tuner in tuners)
        if stage != "fit" or trainer.fast_dev_run or is_tuning:
            return
        require(trainer, _PRIVATE_NAMES, FEATURE)
        if tuners:
            raise ConfigError(
                f"{type(tuners[0]).__name__} would search again at every restart. Run Tuner(trainer) before fit()."
            )
        if isinstance(trainer.strategy, lightning_classes("strategies.DeepSpeedStrategy")):
            raise ConfigError(
                "ckptio's callback does not support DeepSpeedStrategy. Use FSDP, or ModelCheckpoint."
            )
        self.reset()
        self.resumed = None
        self._is_midway = self._is_cut_short = False
        self._lightning_state = LightningState(trainer)
        self._wrap_methods(trainer)
        self._undo.callback(self._wake_loaders)
        if is_being_checked():  # Any other saver goes through these. So does the Tuner, before `fit`.
            disable_methods(self._undo, trainer, "save_checkpoint")
            disable_methods(self._undo, trainer.strategy, "remove_checkpoint")

    def _wrap_methods(self, trainer: Any) -> None:
        """Hook into the loops, until the end of `fit`. Each wrapper gets the trainer, and then the original."""
        fit_loop = trainer.fit_loop
        connector = trainer._checkpoint_connector
        for target, name, wrapper in (
            (trainer.strategy, "setup", self._after_setup),
            (trainer.strategy, "process_dataloader", self._adopt_loader),
            (trainer.strategy, "on_train_batch_start", self._before_batch),
            (trainer, "_run_sanity_check", self._unless_resumed),
            (trainer._signal_connector, "register_signal_handlers", self._no_handlers),
            (connector, "_restore_modules_and_callbacks", self._unless_resumed),
            (connector, "restore_training_state", self._restore_training),
            (fit_loop, "setup_data", self._build_training_loaders),
            (fit_loop, "on_advance_start", self._before_epoch),
            (fit_loop, "on_advance_end", self._after_epoch),
            (fit_loop.epoch_loop, "reset", self._reset_epoch),
            (fit_loop.epoch_loop, "on_run_start", self._open_loaders),
            (fit_loop.epoch_loop, "on_advance_end", self._after_batch),
            (fit_loop.epoch_loop, "_should_check_val_fx", self._should_validate),
            (fit_loop.epoch_loop.val_loop, "setup_data", self._build_validation_loaders),
        ):
            wrap_method(self._undo, target, name, partial(wrapper, trainer))
        wrap_method(
            self._undo, fit_loop.epoch_loop._results, "update_metrics", self._lightning_state.update_sum
        )

    def _after_setup(self, trainer: Any, setup: Callable[..., None], *args: Any) -> None:
        """Resume. The model is now sharded and has its optimizers, and no `on_fit_start` has run."""
        setup(*args)
        state = self._lightning_state
        state.note_as_built()
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self.entries["trainer"] = TrainerState(state.capture, state.restore, schedulers)
        self._update_entries(trainer)
        self.open_checkpointer()
        self.resume(postponed=["optimizers"] if _finetunes(trainer) else [])

    def _update_entries(self, trainer: Any) -> None:
        self.entries["model"] = trainer.strategy.model
        self.entries["optimizers"] = dict(enumerate(trainer.optimizers))

    def _unless_resumed(self, trainer: Any, method: Callable[..., None], *args: Any) -> None:
        if not self.resumed:
            method(*args)

    def _no_handlers(self, trainer: Any, register: Callable[[], None]) -> None:
        """Register no signal handlers. Lightning's would stop the run unsaved, and start a collective."""

    def _restore_training(self, trainer: Any, restore: Callable[[], None]) -> None:
        if self.resumed and _finetunes(trainer):
            self.resume()  # Only now do the optimizers have the groups that were added in mid-run.
        self._lightning_state.finish_restoring()
        if self._lightning_state.loaded is None:
            restore()  # From `ckpt_path`, if there is one.
            return
        trainer.should_stop |= _has_stopped_early(trainer)
        progress = trainer.fit_loop.epoch_progress.total
        self._is_midway = progress.started > progress.processed

    def _build_training_loaders(self, trainer: Any, build: Callable[[], None]) -> None:
        self._loader_names = (f"train/{number}" for number in count())
        if self._lightning_state.loaded is None:
            build()
        else:
            self._build_as_saved(trainer, build)
        for loader in self.loaders.named("train"):
            loader.ahead = int(_reads_ahead(trainer))

    def _build_as_saved(self, trainer: Any, build: Callable[[], None]) -> None:
        """`train_dataloader` may go by the epoch in which it is called."""
        progress = trainer.fit_loop.epoch_progress.current
        true_progress = progress.state_dict()
        progress.processed = progress.completed = self._lightning_state.loaders_epoch
        try:
            build()
        finally:
            progress.load_state_dict(true_progress)

    def _build_validation_loaders(self, trainer: Any, build: Callable[[], None]) -> None:
        self._loader_names = (f"val/{number}" for number in count())
        build()

    def _adopt_loader(self, trainer: Any, process: Callable[[Any], Any], source: Any) -> TrainerLoader:
        name = next(self._loader_names)
        trains = name.startswith("train")
        # Whether Lightning reads ahead is known only once it has all loaders, and by then it would have begun to.
        loader = self.loaders.adopt(name, process(source), ahead=int(trains))
        # Lightning opens a loader as soon as it is built, before the epoch and the random state are set.
        loader.idle = trains and self._lightning_state.loaded is not None
        if trains and not loader.idle:
            loader.begin_epoch(trainer.current_epoch)
        return loader

    def _wake_loaders(self) -> None:
        for loader in self.loaders.named("train"):
            loader.idle = False

    def _before_epoch(self, trainer: Any, begin: Callable[[], None]) -> None:
        state = self._lightning_state
        was_restored = state.loaded is not None
        self._restored_consumed = state.consumed
        state.begin_epoch()
        self._wake_loaders()
        self.restore_random_state()
        if was_restored:
            for loader in self.loaders.named("train"):
                if not loader.midway:
                    loader.begin_epoch(trainer.current_epoch)
        if self._is_midway:
            self._continue_epoch(trainer)
        else:
            begin()

    def _continue_epoch(self, trainer: Any) -> None:
        """Go on inside the restored epoch, whose start hooks have run in the job that saved it."""
        fit_loop = trainer.fit_loop
        first, *others = self.loaders.named("train")
        if not others and (first.refitted or not first.midway):
            # The saved count of batches is in other batches than today's, or the loader starts afresh.
            progress = fit_loop.epoch_loop.batch_progress.current
            progress.ready = progress.started = progress.processed = progress.completed = first.taken
        if trainer.current_epoch == 0:  # Lightning opens the loaders for every later epoch.
            iter(fit_loop._data_fetcher)

    def _reset_epoch(self, trainer: Any, reset: Callable[[], None]) -> None:
        if not self._is_midway:
            reset()

    def _open_loaders(self, trainer: Any, open_loaders: Callable[..., None], *args: Any) -> None:
        """Opening them makes Lightning forget which of the cycled loaders have been through once."""
        open_loaders(*args)
        if self._is_midway and self._restored_consumed:
            flags = consumed_flags(trainer.fit_loop)
            flags[:] = map(max, flags, self._restored_consumed)

    def _before_batch(self, trainer: Any, begin: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Wraps the strategy's hook, which comes after those of the callbacks and the module."""
        begin(*args, **kwargs)
        self._is_midway = False
        lightning_skips.mark_last_batch(trainer, self.loaders.named("train"))

    def _should_validate(self, trainer: Any, is_due: Callable[..., bool], *args: Any) -> bool:
        return is_due(*args) or lightning_skips.has_skipped_validation(trainer, self.loaders.named("train"))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self.checkpointer:
            self.loaders.end_iterations("val")
            if not trainer.sanity_checking:
                self.record_metrics(trainer.global_step, trainer.callback_metrics)

    def _after_batch(self, trainer: Any, finish: Callable[..., None], *args: Any) -> None:
        loaders = self.loaders.named("train")
        lightning_skips.mark_last_batch_late(trainer, loaders)
        finish(*args)
        lightning_skips.mark_last_batch_late(trainer, loaders)  # A validation's hooks may skip too.
        loop = trainer.fit_loop.epoch_loop
        # Accumulated gradients are not saved, and the last batch is followed by the end of its epoch.
        if not (loop._should_accumulate() or loop._num_ready_batches_reached()):
            self._is_cut_short = loop.done
            if self._is_cut_short:
                self.request_save()
            self._save_here(trainer)

    def _after_epoch(self, trainer: Any, finish: Callable[[], None]) -> None:
        finish()
        self._is_midway = False
        self._lightning_state.end_epoch()
        if not self._is_cut_short:  # Else the save before this one lets a longer run go on inside the epoch.
            for loader in self.loaders.named("train"):
                loader.begin_epoch(trainer.current_epoch)
            if not self.options.get("save_interval") or _is_over(trainer):
                self.request_save()
            self._save_here(trainer)

    def _save_here(self, trainer: Any) -> None:
        self._update_entries(trainer)
        try:
            self.save_if_due(trainer.global_step)
        except SystemExit as stop:
            if stop.code == 128 + signal.SIGUSR1:
                _requeue(trainer)
            raise

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        with self._undo:
            self.close_checkpointer(exception)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        with self._undo:
            self.close_checkpointer()


def _disable_savers(trainer: Any) -> None:
    """For the rest of the process, since their hooks also run after ckptio's last."""
    for class_name, methods in _SAVERS.items():
        for callback in trainer.callbacks:
            if isinstance(callback, lightning_classes(class_name)):
                disable_methods(ExitStack(), callback, *methods)


def _reads_ahead(trainer: Any) -> bool:
    """Lightning reads one batch ahead where neither the loaders' lengths nor a limit tell it the last one."""
    fetcher = trainer.fit_loop._data_fetcher
    return hasattr(fetcher, "prefetch_batches") and fetcher.length is None


def _finetunes(trainer: Any) -> bool:
    return any(
        isinstance(callback, lightning_classes("callbacks.BaseFinetuning")) for callback in trainer.callbacks
    )


def _has_stopped_early(trainer: Any) -> bool:
    """Whether `EarlyStopping` ended the restored run, on any rank. After any other stop, the next job goes on."""
    stoppers = [
        callback
        for callback in trainer.callbacks
        if isinstance(callback, lightning_classes("callbacks.EarlyStopping"))
    ]
    stopped = any(stopper.stopping_reason.name != "NOT_STOPPED" for stopper in stoppers)
    return bool(stoppers and trainer.strategy.reduce_boolean_decision(stopped, all=False))


def _is_over(trainer: Any) -> bool:
    """Whether training has ended: as `fit_loop.done`, which would also announce it."""
    limits = ((trainer.global_step, trainer.max_steps), (trainer.current_epoch, trainer.max_epochs))
    return trainer.should_stop or any(0 <= limit <= now for now, limit in limits)


def _requeue(trainer: Any) -> None:
    """Do what Lightning does on this signal under SLURM, but for the save."""
    environment = trainer._accelerator_connector.cluster_environment
    if getattr(environment, "auto_requeue", False):
        with ExitStack() as undo:
            disable_methods(undo, trainer, "save_checkpoint")
            trainer._signal_connector._slurm_sigusr_handler_fn(signal.SIGUSR1, None)
