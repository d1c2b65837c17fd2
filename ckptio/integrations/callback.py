"""The base of every trainer's callback. docs/integrations/README.md shows how to add a trainer."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Never, Self, Unpack

from ckptio.checkpointer import Checkpointer
from ckptio.config import Config, Options, read_yaml
from ckptio.device.accelerator import devices_in_use
from ckptio.device.waits import device_timeout, wait_for_all_streams
from ckptio.errors import CheckpointError, ConfigError
from ckptio.integrations.private import require
from ckptio.resume.trainer_loaders import DATA, TrainerLoaders
from ckptio.state.rng import randomness
from ckptio.store.catalog import CheckpointInfo

# A `Checkpointer` heeds signals only if it has an interval, and a trainer's own schedule is none that it knows.
_NEVER = 1 << 62


class CheckpointCallback:
    """Runs a `Checkpointer` from a trainer's hooks. A subclass connects those hooks to these methods:

    | When | Call |
    |---|---|
    | Training begins | `reset`; fill `entries` and `loaders`; `open_checkpointer`; `resume` |
    | The loop is back where it was saved | `restore_random_state`, if the trainer has drawn or seeded since |
    | An evaluation ends | `record_metrics` |
    | The trainer's own schedule wants a save | `request_save` |
    | The run could continue exactly from here | `save_if_due` |
    | Training ends or fails | `close_checkpointer` |

    Every rank makes the same calls in the same order, on its training thread.

    Args:
        url: The run's folder: a path or an fsspec URL.
        skip: Entries that a resume leaves as they are, as for `Checkpointer.resume`.
        **options: Those that `ckptio.Options` lists.

    Raises:
        ConfigError: An option is unknown or has a bad value.

    Attributes:
        checkpointer: The `Checkpointer`, while the trainer is running.
        resumed: What this job has restored, if anything.
        options: The URL and the options, as they were given.
        loaders: The entry "data". `loaders.adopt(name, loader)` gives what the trainer should iterate instead.
    """

    def __init__(
        self, url: str | os.PathLike[str], *, skip: Iterable[str] = (), **options: Unpack[Options]
    ) -> None:
        self.options: dict[str, Any] = {"url": url, **options}
        config = Config.of(self.options)  # A mistake should show now, and not once the model is built.
        if "listeners" in options:
            self.options["listeners"] = config.listeners  # The check has used up an iterator.
        self.checkpointer: Checkpointer | None = None
        self.resumed: CheckpointInfo | None = None
        self._skip = [skip] if isinstance(skip, str) else list(skip)
        self.reset()

    @classmethod
    def from_yaml(
        cls,
        path: str | os.PathLike[str],
        *,
        url: str | os.PathLike[str] | None = None,
        skip: Iterable[str] | None = None,
        **overrides: Unpack[Options],
    ) -> Self:
        """Build the callback from the `checkpoint:` section of a YAML file.

        Args:
            path: The file. The rest of it is ignored.
            url: Replaces the file's.
            skip: Entries that a resume leaves as they are.
            **overrides: Options that replace the file's.

        Returns:
            The callback.

        Raises:
            ConfigError: The file cannot be read, or an option is unknown or has a bad value.
        """
        given: dict[str, Any] = without_none(url=url, skip=skip) | overrides
        return cls(**(read_yaml(path, given) | given))

    def reset(self) -> None:
        """Forget the entries, loaders and metrics of an earlier training, since a callback may serve several."""
        self.loaders = TrainerLoaders()
        self._entries: dict[str, Any] = {DATA: self.loaders}
        self._resumed_random_state: dict[str, Any] | None = None
        self._metrics_step: int | None = None
        self._metrics: dict[str, float] = {}
        self._is_save_requested = False

    @property
    def entries(self) -> dict[str, Any]:
        """The `state` of the checkpointer, to add to. It is read anew at each save."""
        return self._entries

    @entries.setter
    def entries(self, _: Never) -> None:
        raise ConfigError(
            "`entries` cannot be replaced: it holds the loaders, and the checkpointer keeps it. Add to it, as in "
            "self.entries['model'] = model."
        )

    def open_checkpointer(self, **overrides: Any) -> None:
        """Build `checkpointer` for `entries`.

        Args:
            **overrides: Replace the user's `url` or options.

        Raises:
            CheckpointError: Whatever `Checkpointer` raises.
        """
        options = self.options | overrides
        options["save_interval"] = options.get("save_interval") or _NEVER
        self.checkpointer = Checkpointer(options.pop("url"), self.entries, **options)

    def resume(self, postponed: Collection[str] = ()) -> bool:
        """Restore `entries` and the random state from the newest checkpoint, and set `resumed`.

        Args:
            postponed: Entries that the trainer has yet to finish building. A second call restores them.

        Returns:
            Whether there was anything to restore.

        Raises:
            CheckpointError: Whatever `Checkpointer.resume` raises.
        """
        checkpointer = self._running_checkpointer()
        # Lightning builds DDP on a stream of its own and never waits for it, so the broadcast of the first weights
        # could land on top of the restored ones.
        with device_timeout(checkpointer.config.timeout):
            wait_for_all_streams(devices_in_use())
        checkpointer._resume(None, self._skip, postponed)
        self.resumed = checkpointer.resumed
        self._resumed_random_state = randomness.get_all() if self.resumed else None
        return self.resumed is not None

    def restore_random_state(self) -> None:
        """Set the random state to what `resume` restored. Only the first call after a resume does anything.

        Call it at the place in the loop where the save was made. Trainers seed and draw on their way there.
        """
        if self._resumed_random_state is not None:
            randomness.set_all(self._resumed_random_state)
            self._resumed_random_state = None

    def record_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Note the results of an evaluation. If `keep_best` goes by one of them, this requests a save.

        Args:
            step: They are stored only with a checkpoint of this step, or `keep_best` would keep the wrong one.
            metrics: Values by name. Those that are not one number are left out.
        """
        if step != self._metrics_step:
            self._metrics_step = step
            self._metrics = {}
        for name, value in metrics.items():
            with suppress(TypeError, ValueError, RuntimeError):  # A confusion matrix, say.
                self._metrics[name] = float(value)
        keep_best = self.checkpointer.config.keep_best if self.checkpointer else None
        if keep_best is not None and keep_best.metric in self._metrics:
            self.request_save()

    def request_save(self) -> None:
        """Make the next `save_if_due` save to storage, whatever the intervals say."""
        self._is_save_requested = True

    def save_if_due(self, step: int) -> None:
        """Save if an interval says so or a save was requested. Whatever this raises closes the checkpointer.

        Args:
            step: How many steps have been completed.

        Raises:
            SystemExit: After SIGTERM or SIGUSR1 to any rank, once the step is saved.
            CheckpointError: This save or an earlier one has failed.
        """
        checkpointer = self._running_checkpointer()
        metrics = self._metrics if step == self._metrics_step else None
        is_requested = self._is_save_requested
        self._is_save_requested = False
        try:
            checkpointer._maybe_save(step, metrics, is_requested=is_requested)
        except BaseException as error:
            self.close_checkpointer(error)
            raise

    def close_checkpointer(self, error: BaseException | None = None) -> None:
        """Wait for the saves, and close `checkpointer` if it is open.

        Args:
            error: What ended the training, if it failed. The agent then commits the newest snapshot.

        Raises:
            CheckpointError: A save has failed.
        """
        checkpointer = self.checkpointer
        self.checkpointer = None
        if checkpointer is not None:
            checkpointer.__exit__(type(error) if error else None, error, None)

    def _running_checkpointer(self) -> Checkpointer:
        if self.checkpointer is None:
            raise CheckpointError(
                f"{type(self).__name__} has no open checkpointer. Call open_checkpointer first."
            )
        return self.checkpointer


class TrainerState:
    """An entry for a trainer's counters, and for the state of its callbacks and schedulers.

    Each rank gets its own back. At another world size all get rank 0's, as from the trainer's own files.

    Args:
        get: Gives the state, as plain data and tensors.
        put: Takes what `get` gave, at a resume.
        schedulers: Those that `put` restores. The `hyperparameters` option applies to them.
    """

    follows_first_rank = True
    holds_logs = True
    """Timings and averaged losses differ after any restart, so `ckptio check-resume` does not compare this entry."""

    def __init__(
        self, get: Callable[[], Any], put: Callable[[Any], object], schedulers: Iterable[Any] = ()
    ) -> None:
        self.state_dict = get
        self.load_state_dict = put
        self.schedulers = list(schedulers)


def wrap_method(undo: ExitStack, target: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Send the calls of one object's method through `wrapper` until `undo` is closed, where a trainer has no hook.

    `wrapper` is given the original method, and then the call's arguments.
    """
    if name in vars(target):
        undo.callback(setattr, target, name, vars(target)[name])
    else:
        undo.callback(delattr, target, name)
    setattr(target, name, partial(wrapper, getattr(target, name)))


def disable_methods(undo: ExitStack, target: Any, *names: str) -> None:
    """Make these methods of one object do nothing, until `undo` is closed."""
    require(target, names, "ckptio's callback")
    for name in names:
        wrap_method(undo, target, name, lambda *args, **kwargs: None)


def by_class(objects: Iterable[Any]) -> dict[str, Any]:
    """Name objects by class and number, so that a name stays when objects of other classes come and go."""
    named = {}
    counts: Counter[str] = Counter()
    for item in objects:
        class_name = type(item).__qualname__
        named[f"{class_name}.{counts[class_name]}"] = item
        counts[class_name] += 1
    return named


def without_none(**keywords: Any) -> dict[str, Any]:
    """The keywords that a caller has given."""
    return {name: value for name, value in keywords.items() if value is not None}
