"""Parse the option `load_options`. `load` has its own arguments of the same names checked here too."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

from ckptio.backends.redact import redact_key
from ckptio.config import parsers
from ckptio.format.names import entry_name
from ckptio.loading.load_options import LoadOptions

_LONGEST_NAME = 4096
_RENAME_EXAMPLE = "as in {'model/': 'student/backbone.'}"


def parse(value: Any) -> LoadOptions:
    """Like the other parsers, it raises `ValueError`. A key that is `None` takes its default."""
    if isinstance(value, LoadOptions):
        return value
    if not isinstance(value, Mapping):
        raise ValueError("Expected a mapping, such as {step: 1000, only: [model]}.")
    checked = {}
    for key, item in value.items():
        if key not in _PARSERS:
            raise ValueError(f"Unknown key {redact_key(key)!r}. {parsers.suggest(key, _PARSERS)}")
        if item is not None:
            try:
                checked[key] = _PARSERS[key](item)
            except ValueError as error:
                raise ValueError(f"{key!r} is wrong. {error}") from None
    return LoadOptions(**checked)


def _step(value: Any) -> int:
    is_typed_out = isinstance(value, str) and re.fullmatch(r"\s*[0-9]+(_[0-9]+)*\s*", value[:100])
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not (is_whole or is_typed_out) or not 0 <= int(value) < 1 << 63:
        raise ValueError("Expected a whole number, 0 or more, in digits only.")
    return int(value)


def _patterns(value: Any) -> tuple[str, ...]:
    """One name, or several. An integer stands for that key of `state`."""
    if isinstance(value, str):
        value = [value]
    # Options may be checked twice, and an iterator would then be empty.
    if isinstance(value, bytes | Iterator) or not isinstance(value, Iterable):
        raise ValueError("Expected a list of names, such as ['optimizer', 'model/head.*'].")
    names = [entry_name([item]) if type(item) is int else _name(item) for item in value]
    if not all(name.strip("/") for name in names):
        raise ValueError("It has an empty name.")
    return tuple(dict.fromkeys(names))


def _entries(value: Any) -> tuple[str, ...]:
    names = _patterns(value)
    if not names:
        raise ValueError("It is empty, so nothing would be loaded. Name entries, as in [model].")
    return names


def _renames(value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ValueError(f"Expected a mapping from saved prefixes to new ones, {_RENAME_EXAMPLE}.")
    if any(new is None for new in value.values()):
        raise ValueError(f"A prefix has no new one. Put a colon and a space after it, {_RENAME_EXAMPLE}.")
    return {_name(old): _name(new) for old, new in value.items()}


def _name(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"Expected names as strings, and one is of type {type(value).__name__}.")
    if len(value) > _LONGEST_NAME:
        raise ValueError(f"A name has over {_LONGEST_NAME} characters.")
    return value


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "step": _step,
    "only": _entries,
    "skip": _patterns,
    "rename": _renames,
    "grow": _patterns,
    "cast": parsers.switch,
    "storage_options": parsers.storage_options,
}
