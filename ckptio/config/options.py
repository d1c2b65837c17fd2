"""The options of a `Checkpointer`: `Options` as users give them, and `Config` once they are checked.

A new option needs a key in `CommonOptions` with a line in the docstring of `Options`, a field in `Config`, and a
row in docs/configuration.md. A test holds them together.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from numbers import Real
from typing import Annotated, Any, Literal, NotRequired, Self, TypedDict

from ckptio.backends.redact import redact_key
from ckptio.config import parsers
from ckptio.config.load_options import parse as parse_load_options
from ckptio.config.metadata import parse as parse_metadata
from ckptio.errors import ConfigError
from ckptio.events import Listener
from ckptio.loading.load_options import LoadOptions
from ckptio.retention.policy import Best
from ckptio.saving.outage import DEFAULT_LIMIT
from ckptio.store.run import DEFAULT_TIMEOUT
from ckptio.store.writers import Writer, check_options, find_writer

_SNAPSHOT_OPTIONS = ("memory_interval", "replicas", "local_dir")


class KeepBest(TypedDict):
    """The `keep_best` option, as in `{"metric": "eval_loss", "mode": "min"}`.

    Attributes:
        metric: A name in the `metrics` that are given to `save` or `maybe_save`.
        mode: Whether the lowest or the highest value is best.
        count: How many checkpoints to keep. 1 by default.
    """

    metric: str
    mode: Literal["min", "max"]
    count: NotRequired[int]


class LoadPathOptions(TypedDict, total=False):
    """The `load_options` option, as in `{"only": ["model"], "skip": ["model/head.*"]}`. See docs/fine-tuning.md.

    Attributes:
        step: The checkpoint of `load_path` to take. By default it is the newest.
        only: The entries to take. The run then starts at step 0, with its own random state.
        skip: As for `load`.
        rename: As for `load`.
        grow: As for `load`.
        cast: As for `load`.
        storage_options: For `load_path`, in the place of the job's. Never stored or logged.
    """

    step: int | None
    only: Iterable[str] | None
    skip: Iterable[str] | None
    rename: Mapping[str, str] | None
    grow: Iterable[str] | None
    cast: bool
    storage_options: Mapping[str, Any] | None


class CommonOptions(TypedDict, total=False):
    """`Options` without `save_interval`, for which a trainer may have units of its own."""

    autoresume: bool
    load_path: str | os.PathLike[str] | None
    load_options: LoadPathOptions | None
    hyperparameters: Literal["match", "script", "checkpoint"]
    memory_interval: int | str | timedelta | None
    replicas: int | None
    local_dir: str | os.PathLike[str] | None
    keep_last: int | None
    keep_every: int | None
    keep_best: KeepBest | None
    background: bool
    late_copy: bool
    format: str
    compression: Literal["none", "zstd"]
    incremental: bool
    timeout: float | str | timedelta
    outage_limit: float | str | timedelta
    storage_options: Mapping[str, Any] | None
    metadata: Mapping[str, Any] | None
    listeners: Iterable[Listener] | None


class Options(CommonOptions, total=False):
    """The keywords of `Checkpointer` and of the trainers' callbacks. docs/configuration.md has the details.

    A time is a `timedelta`, or a string such as "90s", "30m" or "1h30m". With no `keep_` option, every
    checkpoint is kept; with several, one that any of them keeps.

    Attributes:
        autoresume: With `False`, a URL that already holds checkpoints is refused. `True` by default.
        load_path: Where to start from while the run has no checkpoint: another run, or another tool's files.
        load_options: What to take from `load_path`, and under which names: `step`, `only`, `skip`, `rename`, `grow`,
            `cast` and `storage_options`. They never apply to the run's own checkpoints.
        hyperparameters: What a resume does if the script's optimizer or scheduler settings were edited. "match",
            the default, raises; "script" takes the new ones; "checkpoint" takes the saved ones.
        save_interval: How often `maybe_save` saves to storage: a number of steps, or a time.
        memory_interval: How often `maybe_save` keeps a snapshot in memory: a number of steps, or a time.
        replicas: How many other nodes hold a copy of each snapshot, from 0 to 8. By default 1, in a job that keeps
            snapshots. A job with too few nodes keeps a copy on each of its other nodes.
        local_dir: A folder on each node's own disk, where snapshots and replicas outlive every process. It may
            differ from node to node. With it, or with `replicas` above 0, each save is kept as a snapshot too.
        keep_last: Keep this many of the newest checkpoints.
        keep_every: Keep the checkpoints at each multiple of this many steps.
        keep_best: Keep the checkpoints with the best value of a metric.
        background: With `False`, a save blocks until its commit, and no agent is started. `True` by default.
        late_copy: With `False`, `save` copies all tensors before it returns, and clones none. `True` by default.
        format: "packed", the default, or "zarr", or the name of an installed writer.
        compression: "none", the default, or "zstd".
        incremental: With `True`, data that an earlier checkpoint holds is not written again.
        timeout: The longest that any one wait may last without progress: seconds, or a time. 600 by default.
        outage_limit: How long the saves of `maybe_save` may go on failing before it raises: seconds, or a time.
            An hour by default. With 0, it raises at the first failure.
        storage_options: Passed to the fsspec file system of the URL and of `load_path`. Never stored or logged.
        metadata: Plain data that is stored with each checkpoint and never restored, such as a config or a git hash.
        listeners: Callables that are given each `ckptio.events.Event` of this rank. Not for a YAML file.
    """

    save_interval: int | str | timedelta | None


@dataclass(frozen=True, kw_only=True)
class Config:
    """The URL and the `Options`, checked, and with the defaults filled in. Build one with `Config.of`.

    Each field is annotated with the parser that makes its value out of what the user gave.
    """

    url: Annotated[str, parsers.location] = field(repr=False)
    autoresume: Annotated[bool, parsers.switch] = True
    load_path: Annotated[str | None, parsers.location] = field(default=None, repr=False)
    load_options: Annotated[LoadOptions, parse_load_options] = field(default_factory=LoadOptions)
    hyperparameters: Annotated[str, parsers.hyperparameters] = "match"
    save_interval: Annotated[int | timedelta | None, parsers.interval] = None
    memory_interval: Annotated[int | timedelta | None, parsers.interval] = None
    replicas: Annotated[int | None, parsers.replicas] = None
    local_dir: Annotated[str | None, parsers.local_folder] = None
    keep_last: Annotated[int | None, parsers.count] = None
    keep_every: Annotated[int | None, parsers.count] = None
    keep_best: Annotated[Best | None, parsers.keep_best] = None
    background: Annotated[bool, parsers.switch] = True
    late_copy: Annotated[bool, parsers.switch] = True
    format: Annotated[str, parsers.format_name] = "packed"
    compression: Annotated[str, parsers.compression] = "none"
    incremental: Annotated[bool, parsers.switch] = False
    timeout: Annotated[float, parsers.seconds] = DEFAULT_TIMEOUT
    outage_limit: Annotated[float, parsers.seconds_or_zero] = DEFAULT_LIMIT
    storage_options: Annotated[Mapping[str, Any], parsers.storage_options] = field(
        default_factory=dict, repr=False
    )
    metadata: Annotated[dict[str, Any], parse_metadata] = field(default_factory=dict, repr=False)
    listeners: Annotated[tuple[Listener, ...], parsers.listeners] = field(default=(), repr=False)

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """Check `url` and the options. One that is `None` takes its default.

        `listeners` may be an iterator, which this uses up: whoever checks options twice passes on the tuple.

        Raises:
            ConfigError: An option is unknown, missing or bad, or two do not go together.
        """
        checked = {}
        for name, value in options.items():
            if name not in PARSERS:
                is_misplaced = name in LoadPathOptions.__annotations__
                hint = "It belongs under 'load_options'." if is_misplaced else parsers.suggest(name, PARSERS)
                raise ConfigError(f"Unknown option {redact_key(name)!r}. {hint}")
            if value is not None:
                checked[name] = _parse(name, value)
        if "url" not in checked:
            raise ConfigError("The option 'url' is missing: give the folder or bucket of the run.")
        config = cls(**checked)
        if config.load_options != LoadOptions():
            _check_load_path(config)
        for name in _SNAPSHOT_OPTIONS:
            if getattr(config, name) and not config.background:
                raise ConfigError(f"{name!r} needs 'background: true': the agent holds the snapshots.")
        check_options(config.format, config.compression, config.incremental)
        return config

    @property
    def keeps_snapshots(self) -> bool:
        """Whether `memory_interval`, `replicas` or `local_dir` asks the job to keep snapshots."""
        return any(getattr(self, name) for name in _SNAPSHOT_OPTIONS)

    def writer(self) -> Writer:
        """The writer that `format`, `compression` and `incremental` select."""
        return find_writer(self.format, self.compression, self.incremental)


PARSERS: dict[str, Callable[[Any], Any]] = {
    name: annotation.__metadata__[0] for name, annotation in Config.__annotations__.items()
}
"""The parser of each option, by its name."""


def _check_load_path(config: Config) -> None:
    """`load_options` that could never apply must not be passed over in silence."""
    if not config.load_path:
        raise ConfigError(
            "'load_options' needs a 'load_path': they never apply to the run's own checkpoints."
        )
    place = _place_of(config.load_path)
    may_be_another_server = "://" in place and config.load_options.storage_options is not None
    if place == _place_of(config.url) and not may_be_another_server:
        raise ConfigError(
            "'load_path' is the same as 'url', and 'load_options' never apply to the run's own checkpoints. To "
            "branch or fine-tune, give the new run another 'url'. To take this run back to a step, remove "
            "'load_path' and 'load_options', and use `ckptio rollback RUN --step N`."
        )


def _place_of(location: str) -> str:
    """One spelling of a path or a URL."""
    location = location.removeprefix("file://")
    return location.rstrip("/") if "://" in location else os.path.realpath(os.path.expanduser(location))


def _parse(name: str, value: Any) -> Any:
    try:
        return PARSERS[name](value)
    except ValueError as error:
        shown = repr(value)[:100] if _may_show(name, value) else type(value).__name__
        raise ConfigError(f"Bad value for {name!r}: got {shown}. {error}") from None


def _may_show(name: str, value: Any) -> bool:
    """Whether an error may quote the value.

    A credential may be in a location or its options, or in lines that were indented under the wrong key.
    """
    if isinstance(value, Real | timedelta):
        return True
    is_one_setting = isinstance(value, str) and not re.search(r"[^\W\d]\s*[:=]|://", value)
    return is_one_setting and name not in ("url", "load_path", "load_options", "storage_options")
