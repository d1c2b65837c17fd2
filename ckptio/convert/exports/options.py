"""The arguments that say what an export holds, checked before anything is read."""

import operator
import re
from contextlib import suppress
from typing import Any, Literal, NamedTuple, Self, get_args

from ckptio.errors import ConfigError

Format = Literal["safetensors", "torch", "zarr"]

_DTYPE_SPELLINGS = {
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
    "float32": ("fp32", "f32", "float"),
    "float64": ("fp64", "f64", "double"),
    "float8_e4m3fn": (),
    "float8_e5m2": (),
    "float8_e4m3fnuz": (),
    "float8_e5m2fnuz": (),
}
_SIZE = re.compile(
    r"\s*(?P<number>[0-9]{1,15}(?:\.[0-9]{1,9})?)\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?\s*", re.IGNORECASE
)


class ExportOptions(NamedTuple):
    """The options of `ckptio export`, with `dtype` by torch's name and `shard_size` in bytes."""

    format: Format | None
    key: str | None
    rank: int | None
    dtype: str | None
    average_last: int | None
    shard_size: int
    untie: bool
    overwrite: bool

    @classmethod
    def checked(
        cls,
        *,
        format: Any,
        key: Any,
        rank: Any,
        dtype: Any,
        average_last: Any,
        shard_size: Any,
        untie: Any,
        overwrite: Any,
    ) -> Self:
        """Take the options as a user gave them, or raise `ConfigError`."""
        if format not in (None, *get_args(Format)):
            raise ConfigError(f"--format must be one of {', '.join(get_args(Format))}, not {format!r}.")
        if not isinstance(key, str | None):
            raise ConfigError(f"--key must be a name as `ckptio show` prints it, not {key!r}.")
        return cls(
            format=format,
            key=key and key.rstrip("/"),
            rank=None if rank is None else _whole_number("--rank", rank, least=0),
            dtype=None if dtype is None else _dtype_name(dtype),
            average_last=None
            if average_last is None
            else _whole_number("--average-last", average_last, least=1),
            shard_size=_shard_size(shard_size),
            untie=_switch("untie", untie),
            overwrite=_switch("overwrite", overwrite),
        )


def _whole_number(option: str, value: Any, least: int) -> int:
    with suppress(TypeError):
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    raise ConfigError(f"{option} must be a whole number, {least} or more, not {value!r}.")


def _switch(option: str, value: Any) -> bool:
    """Any text would count as true, and `overwrite="no"` must not delete."""
    if value not in (True, False):
        raise ConfigError(f"`{option}` must be True or False, not {value!r}.")
    return bool(value)


def _dtype_name(dtype: Any) -> str:
    spelling = str(dtype).strip().lower().removeprefix("torch.")
    for name, others in _DTYPE_SPELLINGS.items():
        if spelling in (name, *others):
            return name
    raise ConfigError(
        f"--dtype must be a floating-point type, not {dtype!r}. The choices are: {', '.join(_DTYPE_SPELLINGS)}."
    )


def _shard_size(value: Any) -> int:
    if match := _SIZE.fullmatch(str(value)):
        power = "bkmgt".index((match["prefix"] or "b").lower())
        base = 1024 if match["binary"] else 1000
        if size := int(float(match["number"]) * base**power):
            return size
    raise ConfigError(f"--shard-size must be a size above zero, such as 500MB or 2GiB, not {value!r}.")
