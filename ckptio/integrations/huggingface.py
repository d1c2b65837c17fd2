"""Save and autoresume a Hugging Face `Trainer`. docs/integrations/huggingface.md shows how.

The Trainer's own way to resume needs a local folder, and takes a dataset of unknown length to have one epoch.
So to the Trainer every run is new: its loop counts epochs from 0, and this keeps the true count.
"""

import logging
import math
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Self

from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import get_last_checkpoint

from ckptio.config import Config, KeepBest
from ckptio.errors import ConfigError
from ckptio.integrations.accelerate import check_engine, make_resumable, unwrap_optimizer
from ckptio.integrations.callback import CheckpointCallback, TrainerState, by_class, wrap_method
from ckptio.integrations.private import require
from ckptio.resume.order import length
from ckptio.resume.trainer_loaders import TrainerLoader
from ckptio.standalone_load import load
from ckptio.state.gradients.accumulation import mark_used
from ckptio.store.catalog import list_checkpoints

_PROGRESS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
)
"""The fields of the Trainer's `state` that are saved."""


class CkptioCallback(CheckpointCallback, TrainerCallback):  # type: ignore[misc]
    """After `attach`, `trainer.train()` resumes by itself, and saves here and not to `output_dir`.

    Args:
        url: The run's folder: a path or an fsspec URL.
        skip: Entries that a resume leaves as they are: "model", "optimizer", "scheduler", "scaler", "trainer" or
            "data/train".
        **options: Those of `Checkpointer`. `save_interval`, `keep_last` and `keep_best` default to what the
            `TrainingArguments` say.

    Raises:
        ConfigError: An option is unknown or has a bad value.
    """

    _trainer: Any = None

    # Each `train` sets these anew.
    _undo: ExitStack
    _expects_checkpoint: bool
    """Whether the user has passed `resume_from_checkpoint=True`."""
    _prepared_loader: Any
    """The training loader as Accelerate has prepared it. It reads from `_loader`."""
    _loader: TrainerLoader
    _batches_per_epoch: int | None
    _epoch: int
    """The true count, over all restarts."""
    _is_accumulating: bool
    _is_epoch_over: bool
    _has_seen_stop: bool
    """Whether the save for the end of training has been requested."""
    _was_finished: bool
    """Whether the restored run had ended already. The Trainer then gets an empty epoch, and nothing is saved."""

    def attach(self, trainer: Any) -> Self:
        """Add the callback to a `Trainer`. Passing it in `callbacks=` is not enough.

        Args:
            trainer: The `Trainer`, before `train` is called.

        Returns:
            The callback.

        Raises:
            ConfigError: The trainer uses `auto_find_batch_size`, DeepSpeed, Megatron-LM or XLA.
            CheckpointError: This version of transformers lacks something that an exact resume needs.
        """
        check_engine(trainer.accelerator)
        require(trainer, ("_maybe_log_save_evaluate", "_save_checkpoint"), "ckptio's callback")
        if trainer.args.auto_find_batch_size:
            raise ConfigError(
                "`auto_find_batch_size` restarts training with other batches. Set the size instead."
            )
        self._trainer = trainer
        # First, so that the other callbacks see the restored state and the true epoch.
        others = [callback for callback in trainer.callback_handler.callbacks if callback is not self]
        trainer.callback_handler.callbacks = [self, *others]
        wrap_method(ExitStack(), trainer, "train", self._train)
        return self

    def _train(
        self, train: Callable[..., Any], resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Wraps `train`, and the methods in its loop that have no hook."""
        if resume_from_checkpoint not in (None, True, False):
            raise ConfigError(
                "ckptio resumes by itself, and cannot continue from one of the Trainer's own checkpoints. Start from "
                "its weights with from_pretrained, or from another ckptio run with `load_path`."
            )
        if kwargs.get("trial", args[0] if args else None) is not None:
            raise ConfigError(
                "The trials of a hyperparameter search would resume each other. Give each its own URL."
            )
        trainer = self._trainer
        self.reset()
        self._expects_checkpoint = bool(resume_from_checkpoint)
        with ExitStack() as self._undo:
            for target, name, method in (
                (trainer, "get_batch_samples", self._before_batches),
                (trainer, "get_eval_dataloader", self._eval_loader),
                (trainer, "_maybe_log_save_evaluate", self._after_evaluation),
                (trainer, "_save_checkpoint", self._asked_to_save),
                (trainer.callback_handler, "on_save", self._not_in_output_dir),
            ):
                wrap_method(self._undo, target, name, method)
            try:
                return train(None, *args, **kwargs)
            except BaseException as error:
                self.close_checkpointer(error)
                raise

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        raise ConfigError(
            "A callback is not shown its Trainer. Write CkptioCallback(url).attach(trainer) instead."
        )

    def on_train_begin(
        self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **kwargs: Any
    ) -> None:
        if self._trainer is None:
            self.on_init_end(args, state, control)
        self._prepared_loader = train_dataloader
        self._loader = make_resumable(self.loaders, "train", train_dataloader)
        self._batches_per_epoch = length(train_dataloader)
        self._epoch = 0
        self._is_accumulating = self._is_epoch_over = self._has_seen_stop = False

        self._fill_entries()
        defaults = _retention_defaults(args, self.options)
        self.open_checkpointer(
            **{name: value for name, value in defaults.items() if name not in self.options}
        )
        if not self.resume() and self._expects_checkpoint and _has_own_checkpoint(args.output_dir):
            raise ConfigError(
                f"{args.output_dir} holds one of the Trainer's own checkpoints, which ckptio cannot continue. Start "
                "from its weights with from_pretrained, and leave resume_from_checkpoint out."
            )
        # A run that has skipped batches ends with its last epoch, short of `max_steps`.
        is_at_limit = state.global_step >= state.max_steps or self._epoch >= state.num_train_epochs
        self._was_finished = is_at_limit or self._has_stopped_early()
        self._adjust_trainer(args, state)
        self._adjust_loader()

    def _fill_entries(self) -> None:
        trainer = self._trainer
        self.entries["trainer"] = TrainerState(self._capture, self._restore)
        self.entries["model"] = trainer.model_wrapped
        self.entries["optimizer"] = unwrap_optimizer(trainer.optimizer)
        self.entries["scheduler"] = trainer.lr_scheduler
        if trainer.accelerator.scaler:
            self.entries["scaler"] = trainer.accelerator.scaler

    def _adjust_trainer(self, args: Any, state: Any) -> None:
        """Keep the Trainer, which takes the run for a new one, from acting on that."""
        trainer = self._trainer
        # Another evaluation would use up an early stopper's patience.
        if self.resumed and args.eval_on_start:
            args.eval_on_start = False
            self._undo.callback(setattr, args, "eval_on_start", True)
        # Only the loss and the speed that the Trainer logs depend on these.
        trainer._globalstep_last_logged = trainer._initial_global_step = state.global_step
        trainer._initial_num_input_tokens_seen = state.num_input_tokens_seen
        if self._was_finished:
            logger = logging.getLogger("transformers.trainer")
            logger.addFilter(_not_about_empty_epochs)
            self._undo.callback(logger.removeFilter, _not_about_empty_epochs)

    def _adjust_loader(self) -> None:
        """Give the prepared loader the true epoch, and for the first pass, the length that is left."""
        loader = self._loader
        wrap_method(
            self._undo, self._prepared_loader, "set_epoch", lambda set_epoch, _: set_epoch(self._epoch)
        )
        if loader.refitted and loader.midway and loader.ahead == 1:
            loader.notes["batches"] = loader.taken
        if loader.midway and self._batches_per_epoch:
            # transformers 4 goes by the length to end the last accumulation of an epoch.
            self._prepared_loader.first_len = self._batches_per_epoch - loader.notes["batches"]

    def _has_stopped_early(self) -> bool:
        """Whether `EarlyStoppingCallback` ended the restored run. After any other stop, the next job goes on."""
        return self.resumed is not None and any(
            callback.early_stopping_patience_counter >= max(callback.early_stopping_patience, 1)
            for callback in self._stateful_callbacks().values()
            if isinstance(callback, EarlyStoppingCallback)
        )

    def _capture(self) -> dict[str, Any]:
        trainer = self._trainer
        if not self._is_accumulating:  # The Trainer has dropped the gradients, but FSDP1 may show them again.
            mark_used([self.entries["optimizer"]])
        return {
            "progress": {key: getattr(trainer.state, key) for key in _PROGRESS},
            "callbacks": {
                name: callback.state()["attributes"] for name, callback in self._stateful_callbacks().items()
            },
            "epochs": self._epoch,
            "flos": trainer.current_flos,
        }

    def _restore(self, saved: dict[str, Any]) -> None:
        vars(self._trainer.state).update(saved["progress"])
        self._epoch = saved["epochs"]
        self._trainer.current_flos = saved["flos"]
        for name, callback in self._stateful_callbacks().items():
            for key, value in saved["callbacks"].get(name, {}).items():
                setattr(callback, key, value)

    def _stateful_callbacks(self) -> dict[str, Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return by_class(callback for callback in callbacks if isinstance(callback, ExportableState))

    def _eval_loader(self, get: Callable[..., Any], eval_dataset: Any = None) -> Any:
        """Wraps `get_eval_dataloader`. Persistent workers draw their seed in a run's first evaluation only."""
        loader = get(eval_dataset)
        if self._trainer.args.dataloader_persistent_workers and self.checkpointer:
            name = eval_dataset if isinstance(eval_dataset, str) else "eval"
            make_resumable(self.loaders, f"eval/{name}", loader)
        return loader

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_epoch_over = False
        if not self._loader.midway:
            self.restore_random_state()

    def _before_batches(self, get: Callable[..., Any], batches: Any, *args: Any) -> Any:
        """Wraps `get_batch_samples`, which begins each step."""
        self.restore_random_state()
        return get(iter(()) if self._was_finished else batches, *args)

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_accumulating = True

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_accumulating = False
        steps = self._batches_per_epoch or args.max_steps * args.gradient_accumulation_steps
        state.epoch = self._epoch + self._loader.notes["batches"] / steps
        if self._batches_per_epoch and self._prepared_loader.end_of_dataloader:  # Also after a skip.
            state.epoch = self._epoch + 1.0

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_epoch_over = True
        notes = self._loader.notes
        stops_inside = (
            control.should_training_stop and notes["batches"] and not self._prepared_loader.end_of_dataloader
        )
        if not (
            self._was_finished or stops_inside
        ):  # A run that stops inside an epoch keeps its place there.
            self._epoch += 1
            notes.update(last=False, batches=0, iteration=self._epoch)
            self._loader.begin_epoch(self._epoch)
            control.should_training_stop |= self._epoch >= state.num_train_epochs

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        if self.checkpointer:
            self.record_metrics(state.global_step, metrics)

    def _asked_to_save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Replaces `_save_checkpoint`. The Trainer's schedule counts unless `save_interval` is set."""
        if not self.options.get("save_interval"):
            self.request_save()

    def _not_in_output_dir(self, on_save: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        """Replaces `on_save`, which would tell the callbacks that there is a new folder to upload."""
        control.should_save = False
        return control

    def _after_evaluation(self, log_save_evaluate: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Wraps `_maybe_log_save_evaluate`, which runs after each step and each epoch. Saves are made here."""
        if self._was_finished:
            return
        log_save_evaluate(*args, **kwargs)
        control = self._trainer.control
        stops = control.should_training_stop
        if not self._is_epoch_over and (self._prepared_loader.end_of_dataloader or control.should_epoch_stop):
            return  # The end of the epoch comes next, and the Trainer cannot take up a run just before that.
        # A run that stops inside an epoch is saved before `on_epoch_end`, so that a longer one can go on there.
        if stops and not self._has_seen_stop:
            self.request_save()
        self._has_seen_stop = stops
        # transformers 4 carries the gradients of an iterable dataset's last batches into the next epoch.
        if stops or not self._is_accumulating:
            self.save_if_due(self._trainer.state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        assert self.checkpointer is not None
        config = self.checkpointer.config
        self.close_checkpointer()
        if args.load_best_model_at_end:
            self._load_best(config)

    def _load_best(self, config: Config) -> None:
        keep_best = _keep_best_of(self._trainer.args)
        access: dict[str, Any] = {"storage_options": config.storage_options, "timeout": config.timeout}
        metric_by_step = {
            info.step: value
            for info in list_checkpoints(config.url, **access)
            if not info.abandoned and not math.isnan(value := info.metrics.get(keep_best["metric"], math.nan))
        }
        if metric_by_step:
            choose = max if keep_best["mode"] == "max" else min
            step = choose(metric_by_step, key=lambda step: metric_by_step[step])
            load(config.url, {"model": self._trainer.model_wrapped}, step=step, **access)


def _keep_best_of(args: Any) -> KeepBest:
    metric = "eval_" + args.metric_for_best_model.removeprefix("eval_")
    return {"metric": metric, "mode": "max" if args.greater_is_better else "min"}


def _retention_defaults(args: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The retention options that the `TrainingArguments` amount to, beside the user's own `options`."""
    needs_best = args.load_best_model_at_end or (args.metric_for_best_model and args.save_total_limit)
    has_limit = args.save_total_limit or options.get("keep_last") or options.get("keep_best")
    return {
        "keep_last": args.save_total_limit or None,
        # With no limit the Trainer keeps all, where `keep_best` alone would keep the best and the newest.
        "keep_every": 1 if needs_best and not has_limit else None,
        "keep_best": _keep_best_of(args) if needs_best else None,
    }


def _has_own_checkpoint(folder: str) -> bool:
    return os.path.isdir(folder) and get_last_checkpoint(folder) is not None


def _not_about_empty_epochs(record: logging.LogRecord) -> bool:
    return "not to be a single sample" not in str(record.msg)
