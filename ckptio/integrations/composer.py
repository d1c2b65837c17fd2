"""Save and autoresume a Composer `Trainer`. docs/integrations/composer.md shows how."""

import os
import re
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import Any, Self, TypeAlias, Unpack, cast

from composer.callbacks import CheckpointSaver
from composer.core import Callback, Event, State, Time
from composer.core.engine import sigterm_handler
from composer.utils import create_interval_scheduler

from ckptio.check import is_being_checked
from ckptio.config import composer_yaml, read_yaml
from ckptio.config.options import CommonOptions
from ckptio.errors import CheckpointError, ConfigError
from ckptio.integrations.callback import (
    CheckpointCallback,
    TrainerState,
    by_class,
    disable_methods,
    without_none,
)
from ckptio.integrations.composer_stoppers import Stoppers
from ckptio.integrations.private import require
from ckptio.resume.order import length
from ckptio.resume.streaming import is_streaming
from ckptio.resume.trainer_loaders import TrainerLoader
from ckptio.standalone_load import load
from ckptio.state.gradients.accumulation import mark_used
from ckptio.state.handlers.scaler import state_on_device

_MADE_UP_NAME = re.compile(r"[0-9]{10}-[a-z]+(-[a-z]+)+")
_STATEFUL_LISTS = ("schedulers", "algorithms", "callbacks")
"""The attributes of Composer's `State` whose items have a state dict."""

_IsDue = Callable[[State, Event], bool]
_SaveInterval: TypeAlias = int | str | timedelta | Time | _IsDue | None


class ComposerOptions(CommonOptions, total=False):
    """The keywords of Composer's `CkptioCallback`, which describes them."""

    save_interval: _SaveInterval
    load_weights_only: bool


class CkptioCallback(CheckpointCallback, Callback):  # type: ignore[misc]
    """Resumes while the `Trainer` is built, and saves during `fit`.

    Args:
        url: The run's folder: a path or an fsspec URL. It may hold `{run_name}`, and so may `load_path`.
        save_interval: One of Composer's times, such as "30ba" or "1ep"; a wall-clock time, such as "30m"; a
            number of batches; or a function of `(state, event)`. The end of training is always saved.
        load_weights_only: Take only the model from `load_path`.
        skip: Entries that a resume leaves as they are: "model", "optimizer", "trainer", "data/train" or
            "data/eval/<label>".
        **options: The other options of `Checkpointer`.

    Raises:
        ConfigError: An option is unknown or has a bad value.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        save_interval: _SaveInterval = "1ep",
        load_weights_only: bool = False,
        skip: Iterable[str] = (),
        **options: Unpack[CommonOptions],
    ) -> None:
        interval = composer_yaml.in_steps(
            str(save_interval) if isinstance(save_interval, Time) else save_interval
        )
        self._trainer_schedule = _trainer_schedule(interval)
        """Says when a save is due, if only Composer can count the interval."""
        super().__init__(
            url, save_interval=None if self._trainer_schedule else interval, skip=skip, **options
        )
        self._weights_only = load_weights_only
        self._undo = ExitStack()
        self._fitting = False
        self._resumed_scaler: dict[str, Any] = {}
        """The restored state of the gradient scaler, until `fit` begins."""

    @classmethod
    def from_yaml(
        cls,
        path: str | os.PathLike[str],
        *,
        url: str | os.PathLike[str] | None = None,
        skip: Iterable[str] | None = None,
        **overrides: Unpack[ComposerOptions],
    ) -> Self:
        """Build the callback from a Composer or LLM Foundry file, or from a `checkpoint:` section.

        Args:
            path: The YAML file.
            url: Replaces the file's `save_folder` or `url`.
            skip: Entries that a resume leaves as they are.
            **overrides: Options that replace the file's.

        Returns:
            The callback.

        Raises:
            ConfigError: The file cannot be read, or an option is unknown or has a bad value.
        """
        given: dict[str, Any] = without_none(url=url, skip=skip) | overrides
        return cls(**(read_yaml(path, given, composer=composer_yaml.for_callback) | given))

    def init(self, state: State, logger: Any) -> None:
        require(state, ("_iteration_length",), "ckptio's callback")
        self.reset()
        run_name = None if _MADE_UP_NAME.fullmatch(state.run_name) else state.run_name
        self._url = composer_yaml.fill(self.options["url"], run_name)
        self._load_path = composer_yaml.fill(self.options.get("load_path"), run_name)
        if is_being_checked():
            _disable_savers(state)
        others = [
            other for other in state.callbacks if other is not self and not self._replaces(other, state)
        ]
        # Last, so that the other callbacks have seen an event before their state is saved.
        state.callbacks = [*others, self]

    def _replaces(self, other: Any, state: State) -> bool:
        """Whether a callback is Composer's own saver for the same folder."""
        if not isinstance(other, CheckpointSaver):
            return False
        folder = other.remote_uploader.remote_folder if other.remote_uploader else other.folder
        return bool(folder.replace("{run_name}", state.run_name).rstrip("/") == self._url.rstrip("/"))

    def after_load(self, state: State, logger: Any) -> None:
        # If the Trainer has loaded something, that is what the run starts from.
        load_path = None if state.load_path else self._load_path
        self._open(state, load_path=None if self._weights_only else load_path)
        try:
            if self.resume():
                state.dataset_state = None
                self._resumed_scaler = state.scaler.state_dict()
            elif load_path:
                self._load_weights(state, load_path)
            self._adopt_evaluators(state)
        except BaseException as error:
            self.close_checkpointer(error)
            raise

    def _load_weights(self, state: State, load_path: str) -> None:
        assert self.checkpointer is not None
        config = self.checkpointer.config
        load(
            load_path, {"model": state.model}, storage_options=config.storage_options, timeout=config.timeout
        )

    def _open(self, state: State, **options: Any) -> None:
        self._stoppers = stoppers = Stoppers(state, self._undo)
        self.entries["trainer"] = TrainerState(
            partial(_capture, state, stoppers), partial(_restore, state, stoppers), state.schedulers
        )
        self._update_entries(state)
        # ckptio's handler calls the one before it, and Composer's would exit before the save.
        if signal.getsignal(signal.SIGTERM) is sigterm_handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            self._undo.callback(signal.signal, signal.SIGTERM, sigterm_handler)
        try:
            self.open_checkpointer(url=self._url, **options)
        except BaseException:
            self._undo.close()
            raise

    def _update_entries(self, state: State) -> None:
        """Look again, since Composer wraps the model after loading, and an algorithm may replace the optimizer."""
        self.entries["model"] = state.model
        if state.optimizers:
            self.entries["optimizer"] = state.optimizers[0]

    def _adopt_evaluators(self, state: State) -> None:
        for evaluator in state.evaluators:
            spec = evaluator.dataloader
            spec.dataloader = self.loaders.adopt(f"eval/{evaluator.label}", spec.dataloader)

    def _adopt_training(self, state: State) -> TrainerLoader:
        loader = self.loaders.adopt("train", state.dataloader)
        if state.dataloader is not loader:
            state.set_dataloader(
                loader, state.dataloader_label, -1 if state.dataloader_len is None else state.dataloader_len
            )
        return loader

    def fit_start(self, state: State, logger: Any) -> None:
        if self.checkpointer is None:  # Another `fit` of the same Trainer.
            self._open(state, autoresume=True, load_path=None)
        self._fitting = True
        if self._resumed_scaler:  # `fit(precision=...)` makes a new scaler.
            state.scaler.load_state_dict(self._resumed_scaler)
            self._resumed_scaler = {}
        if self._stoppers.have_ended_the_run:
            state.stop_training()
        self._adopt_evaluators(state)
        loader = self._adopt_training(state)
        if state.load_path and not self.resumed and not loader.taken:
            _continue_composers_file(state, loader)
        else:
            _keep_position(state, loader)
        if loader.midway and state.dataloader_len is not None and state.dataloader_len != length(loader):
            loader.limit = int(state.dataloader_len)
        # Before a new epoch, Composer has yet to set the random state of a file that it has loaded.
        if int(state.timestamp.batch_in_epoch) or not state.load_path:
            self.restore_random_state()

    def epoch_start(self, state: State, logger: Any) -> None:
        self.restore_random_state()
        self._adopt_training(state).begin_epoch(int(state.timestamp.epoch))

    def before_dataloader(self, state: State, logger: Any) -> None:
        self.loaders.end_iterations("eval")  # A new run reads one batch from each.

    def eval_end(self, state: State, logger: Any) -> None:
        self.loaders.end_iterations("eval")
        label = state.dataloader_label
        metrics = {
            f"{label}/{name}": state.eval_metric_values.get(name) for name in state.eval_metrics[label]
        }
        if self._fitting:
            self.record_metrics(int(state.timestamp.batch), metrics)

    def batch_checkpoint(self, state: State, logger: Any) -> None:
        self._request_save_if_scheduled(state, Event.BATCH_CHECKPOINT)
        # Composer cannot take up a run between an epoch's last batch and its end, so that save waits.
        if not self._is_epoch_about_to_end(state):
            self._save_here(state)

    def _is_epoch_about_to_end(self, state: State) -> bool:
        if state.timestamp.batch_in_epoch == state.dataloader_len:
            return True
        # Composer learns that a skip has shortened the epoch only if it asks for another batch.
        return self._adopt_training(state).is_ended_by_skip and bool(state.timestamp < state.max_duration)

    def epoch_checkpoint(self, state: State, logger: Any) -> None:
        self._request_save_if_scheduled(state, Event.EPOCH_CHECKPOINT)
        self._adopt_training(state).begin_epoch(int(state.timestamp.epoch))
        self._save_here(state)

    def iteration_checkpoint(self, state: State, logger: Any) -> None:
        self._request_save_if_scheduled(state, Event.ITERATION_CHECKPOINT)
        if state.timestamp.batch_in_epoch != state.dataloader_len:
            self._save_here(state)

    def _request_save_if_scheduled(self, state: State, event: Event) -> None:
        if self._trainer_schedule and self._trainer_schedule(state, event):
            self.request_save()

    def _save_here(self, state: State) -> None:
        now = state.timestamp
        span = state._iteration_length
        counts = (now.epoch_in_iteration, now.token_in_iteration)
        if span is not None and any(count.unit == span.unit and count >= span for count in counts):
            return  # The iteration is about to end, and has an event of its own.
        if now >= state.max_duration:
            self.request_save()
        self._update_entries(state)
        self.save_if_due(int(now.batch))

    def fit_end(self, state: State, logger: Any) -> None:
        # Here and not in `close`, where Composer would only log a save that has failed.
        self._fitting = False
        self.close_checkpointer()

    def close(self, state: State, logger: Any) -> None:
        error = None
        if self._fitting:
            error = sys.exception() or CheckpointError("fit() has not finished.")
        self.close_checkpointer(error)

    def close_checkpointer(self, error: BaseException | None = None) -> None:
        with self._undo:
            super().close_checkpointer(error)


def _disable_savers(state: State) -> None:
    """For the rest of the process, let Composer's own savers write, upload and delete nothing."""
    for saver in state.callbacks:
        if isinstance(saver, CheckpointSaver):
            disable_methods(ExitStack(), saver, "_save_checkpoint")
            if saver.remote_uploader:  # It tries its credentials with an upload.
                disable_methods(ExitStack(), saver.remote_uploader.remote_backend, "upload_object")


def _trainer_schedule(interval: Any) -> _IsDue | None:
    """What says when to save, unless a `Checkpointer` can count the interval itself."""
    if callable(interval):
        return cast(_IsDue, interval)
    if not composer_yaml.needs_the_trainer(interval):
        return None
    try:
        return cast(_IsDue, create_interval_scheduler(interval, include_end_of_training=False))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"Bad value for 'save_interval': {error}") from None


def _continue_composers_file(state: State, loader: TrainerLoader) -> None:
    """Bring the loader to the position of a run that comes from one of Composer's own files.

    Composer skips batches itself, unless it has given the dataset a position. A streaming dataset under
    `resumable` ignores that position, so its batches are skipped here.
    """
    loader.begin_epoch(int(state.timestamp.epoch))
    batches_done = int(state.timestamp.batch_in_epoch)
    if (
        batches_done
        and "train" in state.dataset_resumption
        and is_streaming(getattr(loader, "dataset", None))
    ):
        loader.midway = sum(1 for _ in islice(loader, batches_done)) > 0


def _keep_position(state: State, loader: TrainerLoader) -> None:
    """Tell Composer that the loaders stand where they should.

    Otherwise it would skip the batches again, and draw from every loader to bring it to this epoch.
    """
    loader.midway = bool(int(state.timestamp.batch_in_epoch) and (loader.midway or loader.taken))
    state.dataset_resumption["train"] = True
    if state.timestamp.batch > 0:
        state.dataset_resumption["eval"] = {evaluator.label: True for evaluator in state.evaluators}


def _capture(state: State, stoppers: Stoppers) -> dict[str, Any]:
    mark_used(state.optimizers)  # Composer drops the gradients when the next batch begins.
    states = {
        attribute: {name: item.state_dict() for name, item in by_class(getattr(state, attribute)).items()}
        for attribute in _STATEFUL_LISTS
    }
    return states | {
        "timestamp": state.timestamp.state_dict(),
        "rank_zero_seed": state.rank_zero_seed,
        "scaler": state_on_device(state.scaler) or state.scaler.state_dict(),
        "stoppers": stoppers.capture(),
    }


def _restore(state: State, stoppers: Stoppers, saved: dict[str, Any]) -> None:
    """As with Composer's own files, callbacks and algorithms may come and go between restarts."""
    state.timestamp.load_state_dict(saved["timestamp"])
    state.rank_zero_seed = saved["rank_zero_seed"]
    if saved["scaler"]:
        state.scaler.load_state_dict(saved["scaler"])
    stoppers.restore(saved.get("stoppers", {}))
    for attribute in _STATEFUL_LISTS:
        for name, item in by_class(getattr(state, attribute)).items():
            if name in saved[attribute]:
                item.load_state_dict(saved[attribute][name])
