"""The option `metadata`: plain data that is stored with each checkpoint, and never restored."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from datetime import date, time, timedelta
from decimal import Decimal
from math import isfinite
from numbers import Integral, Real
from typing import Any, NoReturn
from uuid import UUID

from ckptio.backends import redact
from ckptio.format import records, typed

MAX_BYTES = 1 << 18
"""As JSON. It is in every commit, and a listing of a run reads them all."""
MAX_LEVELS = 32
HIDDEN = "***"

_ASSIGNMENT = re.compile(r"(?<![\w.-])(?P<name>[\w.-]+)=\S+")
"""As in a command line, or in Hydra's overrides."""
_TOO_LARGE = f"It is larger than the limit of {MAX_BYTES >> 10} KiB as JSON. Put large data in `state`."

_Keys = tuple[str | int, ...]
"""The way to a value."""


def parse(value: Any) -> dict[str, Any]:
    """A deep copy of the option as JSON's own types. Like the other parsers, it raises `ValueError`."""
    has_keys = isinstance(value, Mapping) or typed.kind_of(type(value)) in typed.WITH_FIELDS
    metadata = _JsonCopier().copy(value, keys=()) if has_keys else None
    if not isinstance(metadata, dict):
        raise ValueError("Expected a mapping, such as {git: 3fa9c1d}, a dataclass or a Namespace.")
    if len(records.encode(metadata)) > MAX_BYTES:
        raise ValueError(_TOO_LARGE)
    return metadata


class _JsonCopier:
    """Makes one copy, and stops as soon as that is sure to be too large."""

    def __init__(self) -> None:
        self._room = MAX_BYTES

    def copy(self, value: Any, keys: _Keys) -> Any:
        if len(keys) > MAX_LEVELS:
            _refuse(keys[:4], f"is nested over {MAX_LEVELS} levels deep, or contains itself")
        self._use(1)
        value = _unwrapped(value)
        if isinstance(value, Mapping):
            return self._mapping(value, keys)
        if isinstance(value, AbstractSet):
            return sorted((self.copy(item, (*keys, 0)) for item in value), key=records.encode)
        if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | memoryview):
            return [self.copy(item, (*keys, index)) for index, item in enumerate(value)]
        scalar = _scalar(value, keys)
        if isinstance(scalar, str):
            self._use(len(scalar))
        return scalar

    def _mapping(self, value: Mapping[Any, Any], keys: _Keys) -> dict[str, Any]:
        copied = {}
        for key, item in value.items():
            plain_key = self.copy(key, keys)
            text = plain_key if isinstance(plain_key, str) else records.encode(plain_key).decode()
            if text in copied:
                _refuse((*keys, text), "stands for two keys, since JSON's keys are strings")
            copied[text] = self.copy(item, (*keys, text))
        return copied

    def _use(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise ValueError(_TOO_LARGE)


def _unwrapped(value: Any) -> Any:
    """The data in a typed value, or in a scalar of NumPy. Of a dataclass, only the fields count."""
    kind = typed.kind_of(type(value))
    if kind == typed.DATACLASS:
        declared = typed.declared_fields(type(value))
        return {key: item for key, item in typed.fields_of(value).items() if key in declared}
    if kind:
        return typed.contents_of(value)
    return value.item() if _is_of(value, "numpy", "generic") else value


def _scalar(value: Any, keys: _Keys) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, timedelta | Decimal | UUID):
        return str(value)
    if isinstance(value, Integral):
        return int(value) if -(1 << 63) <= int(value) < 1 << 63 else str(value)
    if isinstance(value, Real):
        return float(value) if isfinite(value) else str(float(value))
    if isinstance(value, str | os.PathLike):
        # This also makes a `str` of a subclass. JSON cannot hold the lone surrogates of an undecodable path.
        return os.fsdecode(value).encode(errors="backslashreplace").decode()
    if isinstance(value, date | time):
        return value.isoformat()
    if _is_of(value, "torch", "dtype", "device") or _is_of(value, "numpy", "dtype"):
        return str(value)
    _refuse(
        keys,
        f"is a {type(value).__qualname__}, which is not plain data. Give it as text, a number, a list or a "
        "mapping, or leave it out",
    )


def _is_of(value: Any, module: str, *classes: str) -> bool:
    """`isinstance`, with no import."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in classes)


def _refuse(keys: _Keys, reason: str) -> NoReturn:
    path = "/".join(redact.redact_key(key)[:60] for key in keys)
    raise ValueError(f"{repr(path) if keys else 'A key'} {reason}.")


def without_credentials(metadata: dict[str, Any], *holders: object) -> dict[str, Any]:
    """`metadata` as it may be stored. `holders` are the job's URLs and storage options.

    Their credentials are noted as well, so that saves keep them out of a config in `state`.
    """
    redact.note_job_credentials(*holders)
    if not metadata:
        return {}
    # An interpolation or a command line may repeat a credential under any other name.
    named = ({"secret": text} for text in _named_secrets(metadata, keys=()))
    secrets = sorted(redact.credentials_in(*holders, *named), key=len, reverse=True)
    hidden: dict[str, Any] = _hide(metadata, (), secrets)
    return hidden


def _named_secrets(value: Any, keys: _Keys) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _named_secrets(item, (*keys, key))
    elif isinstance(value, str) and redact.is_secret_place(keys):
        yield value


def _hide(value: Any, keys: _Keys, secrets: list[str]) -> Any:
    if value and not isinstance(value, bool) and redact.is_secret_place(keys):
        return HIDDEN
    if isinstance(value, dict):
        return {
            _hide_in_text(key, secrets): _hide(item, (*keys, key), secrets) for key, item in value.items()
        }
    if isinstance(value, list):
        # In a command line, an option's value follows it.
        options = [item if isinstance(item, str) and item.startswith("--") else 0 for item in (None, *value)]
        return [_hide(item, (*keys, option), secrets) for option, item in zip(options, value, strict=False)]
    return _hide_in_text(value, secrets) if isinstance(value, str) else value


def _hide_in_text(text: str, secrets: list[str]) -> str:
    text = redact.without_logins(text)
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return _ASSIGNMENT.sub(_hide_assigned, text)


def _hide_assigned(assignment: re.Match[str]) -> str:
    name = assignment["name"]
    return f"{name}={HIDDEN}" if redact.is_secret_place(name.split(".")) else assignment[0]
