"""Checks of the step and the metrics that a user passes."""

import operator
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, SupportsFloat

from ckptio.errors import ConfigError, sendable

Metrics = Mapping[str, SupportsFloat]


def check_step(step: Any) -> int:
    """The step as an `int`. A NumPy integer or a tensor of one will do."""
    with suppress(TypeError):
        number = operator.index(step)
        if type(step) is not bool and 0 <= number < 1 << 63:
            return number
    raise ConfigError(f"The step must be a whole number, 0 or more, not {step!r}.")


def check_metrics(metrics: Metrics | None) -> dict[str, float]:
    """The metrics as floats."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise ConfigError(f"`metrics` must be a dict of names and numbers, not a {type(metrics).__name__}.")
    return {name: _check_metric(name, value) for name, value in metrics.items()}


def _check_metric(name: object, value: Any) -> float:
    if isinstance(name, str) and name == sendable(name) and not isinstance(value, str):
        with suppress(TypeError, ValueError, RuntimeError, OverflowError):
            return float(value.detach() if hasattr(value, "detach") else value)
    raise ConfigError(f"The metric {name!r} must be one number under a string, not {value!r}.")
