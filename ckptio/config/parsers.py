"""Functions that turn an option, as a user typed it, into its checked value.

Each raises a `ValueError` that says what was expected. It never quotes the value, which may hold a credential:
`Config.of` adds the option's name, and the value where that is safe.
"""

import inspect
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from datetime import timedelta
from difflib import get_close_matches
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from ckptio.backends.redact import redact_key
from ckptio.events import Listener
from ckptio.retention.policy import Best
from ckptio.store.writers import writer_names

_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_TIME_PART = re.compile(r"([0-9]+(?:\.[0-9]+)?)\s*(ms|s|min|m|h|d)\s*")
_YEAR = 365 * _SECONDS_IN["d"]
_MOST_REPLICAS = 8
"""Each replica takes as much of a node's memory as its own snapshots do."""


def suggest(word: object, choices: Collection[str]) -> str:
    """A sentence with the choice that is nearest to a wrong word, or else with all the choices."""
    nearest = get_close_matches(str(word).lower(), list(choices), n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"The choices are: {', '.join(choices)}."


def location(value: Any) -> str:
    """A path or a URL."""
    if not isinstance(value, str | os.PathLike):
        raise ValueError("Expected a path or a URL, as a string.")
    if not os.fspath(value):
        raise ValueError("It is empty. Give a path or a URL.")
    return os.fsdecode(value)


def local_folder(value: Any) -> str:
    """A path on this host, made absolute."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise ValueError("Expected the path of a folder on the node's own disk, such as /scratch/ckptio.")
    path = os.path.expanduser(os.fsdecode(value))
    if "://" in path:
        raise ValueError("Expected the path of a folder on the node's own disk, not a URL.")
    if "\0" in path:
        raise ValueError("It contains a NUL character.")
    if path.startswith("~"):
        raise ValueError("It starts with the home folder of a user whom this host does not know.")
    if re.search(r"\$[A-Za-z_{(]", path):
        raise ValueError(
            "It has a variable in it, which only a shell fills in. Write ${oc.env:NAME} in a YAML file, or take "
            "the value from os.environ in Python."
        )
    return str(Path(path).absolute())


def switch(value: Any) -> bool:
    """A boolean, or any of YAML's words for one."""
    word = _one_of(value, ("true", "false", "yes", "no", "on", "off", "1", "0"))
    return word in ("true", "yes", "on", "1")


def count(value: Any) -> int:
    """A whole number, 1 or more."""
    number = _as_number(value)
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]+[.,][0-9]{3}\s*", value):
        raise ValueError("It could be a fraction or have a thousands separator; write digits only.")
    if number is None or not number.is_integer() or number < 1:
        raise ValueError("Expected a whole number, 1 or more. Leave the option out to turn it off.")
    return int(value) if isinstance(value, Integral) else int(number)


def replicas(value: Any) -> int:
    number = _as_number(value)
    if number is None or number not in range(_MOST_REPLICAS + 1):
        raise ValueError(f"Expected a whole number from 0 to {_MOST_REPLICAS}. With 0 there are no replicas.")
    return int(number)


def seconds(value: Any) -> float:
    """A number of seconds, a `timedelta`, or a time such as "1h30m"."""
    total = _as_seconds(value)
    if total is None or not 0 < total <= _YEAR:
        raise ValueError("Expected a time above zero and up to a year, such as 90s, 30m or 1h30m.")
    return total


def seconds_or_zero(value: Any) -> float:
    total = _as_seconds(value)
    if total is None or not 0 <= total <= _YEAR:
        raise ValueError("Expected 0, or a time of up to a year, such as 90s, 30m or 1h30m.")
    return total


def interval(value: Any) -> int | timedelta:
    """A number of steps, or a time."""
    if _as_number(value) is not None:
        return count(value)
    try:
        return timedelta(seconds=seconds(value))
    except ValueError:
        raise ValueError(
            "Expected a number of steps, such as 500, or a time, such as 30m or 1h30m."
        ) from None


def hyperparameters(value: Any) -> str:
    return _one_of(value, ("match", "script", "checkpoint"))


def format_name(value: Any) -> str:
    if value == "packed":  # Listing the installed writers is slow.
        return "packed"
    return _one_of(value, writer_names())


def compression(value: Any) -> str:
    if value is False:  # YAML reads `no` and `off` so.
        return "none"
    return _one_of(value, ("none", "zstd"))


def keep_best(value: Any) -> Best:
    if isinstance(value, Best):
        return value
    example = "as in {metric: eval_loss, mode: min, count: 1}"
    if not isinstance(value, Mapping):
        raise ValueError(f"Expected a metric and whether its min or max is best, {example}.")
    for key in value:
        if key not in Best._fields:
            raise ValueError(f"Unknown key {redact_key(key)!r}. {suggest(key, Best._fields)}")
    # The mode has no default: a wrong guess would delete the best checkpoint.
    if not isinstance(value.get("metric"), str) or "mode" not in value:
        raise ValueError(f"It needs a metric and a mode, {example}.")
    return Best(
        metric=value["metric"],
        mode=_one_of(value["mode"], ("min", "max")),
        count=count(value.get("count", 1)),
    )


def storage_options(value: Any) -> dict[str, Any]:
    """A plain dict, also of a section that Hydra has composed."""
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ValueError("Expected a mapping of fsspec options, such as {endpoint_url: ...}.")
    if "omegaconf" in sys.modules:  # It is slow to import, and until then no value can be one of its own.
        from ckptio.config import yaml_file

        with yaml_file.resolving("'storage_options'"):
            options = {key: yaml_file.plain(item) for key, item in value.items()}
    else:
        options = dict(value)
    _refuse_run_on_keys(options)
    return options


def listeners(value: Any) -> tuple[Listener, ...]:
    if callable(value):
        raise ValueError("Expected a list of callables. Put a single one in brackets: listeners=[listener].")
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise ValueError("Expected a list of callables, each of which takes an event.")
    given = tuple(value)
    for index, listener in enumerate(given):
        if not callable(listener):
            raise ValueError(f"Its item {index}, of type {type(listener).__name__}, is not callable.")
        if inspect.iscoroutinefunction(listener):
            raise ValueError(
                f"Its item {index} is async. A listener is called on a thread; use a plain function."
            )
    return given


def _one_of(value: Any, choices: Collection[str]) -> str:
    word = str(value).strip().lower()
    if word not in choices:
        raise ValueError(suggest(word, choices))
    return word


def _as_number(value: Any) -> float | None:
    if isinstance(value, bool) or not isinstance(value, str | Real):
        return None
    try:
        return float(value)
    except (ValueError, OverflowError):
        return None


def _as_seconds(value: Any) -> float | None:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, str) and value.strip() and not _TIME_PART.sub("", value.strip()):
        return sum(float(amount) * _SECONDS_IN[unit] for amount, unit in _TIME_PART.findall(value))
    return _as_number(value)


def _refuse_run_on_keys(options: Mapping[Any, Any]) -> None:
    """YAML reads {secret:VALUE} as a key with no value, which others would quote as an unknown option."""
    for key, value in options.items():
        if isinstance(value, Mapping):
            _refuse_run_on_keys(value)
        elif value is None and not re.fullmatch(r"[\w.-]+", str(key)):
            name = re.match(r"[a-zA-Z_]+[:= ]", str(key))
            subject = repr(name[0] + "...") if name else "A key"
            raise ValueError(
                f"{subject} has no value. In YAML, put a colon and a space after each key, and quotes around a "
                "value that holds a comma."
            )
