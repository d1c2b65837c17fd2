"""Typed values, which are data in a class of the script's: their kinds, and the plain data that each holds.

A checkpoint stores that data. A load takes the class from the live state; see `ckptio.state.rebuilding`.
"""

import sys
from abc import ABC
from dataclasses import fields, is_dataclass
from enum import Enum, Flag
from functools import reduce
from operator import or_
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

DATACLASS = "dataclass"
NAMED_TUPLE = "namedtuple"
NAMESPACE = "namespace"
ENUM = "enum"
CONFIG = "config"
"""A node of OmegaConf."""
WITHHELD = "withheld"
"""A credential, of which only the place is stored."""

WITH_FIELDS = (DATACLASS, NAMED_TUPLE, NAMESPACE)

_NOT_ATTRIBUTES = (dict, list, tuple, set, frozenset, str, bytes, int, float, BaseException)
"""A dataclass that derives from one of these holds more than its attributes."""

_KINDS: WeakKeyDictionary[type, str] = WeakKeyDictionary()
"""Weak, since a class that was made at run time may hold on to a whole model."""
_DECLARED: WeakKeyDictionary[type, tuple[str, ...]] = WeakKeyDictionary()


def kind_of(cls: type) -> str:
    """The kind of a class's instances, or "" if they are no typed values."""
    kind = _KINDS.get(cls)
    if kind is None:
        kind = _KINDS[cls] = _find_kind(cls)
    return kind


def _find_kind(cls: type) -> str:
    if str(cls.__module__).startswith("ckptio."):
        return ""  # Such as `Sharded`, which stands for a tensor.
    if issubclass(cls, Enum):
        return ENUM
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return NAMED_TUPLE
    if is_dataclass(cls) and not issubclass(cls, _NOT_ATTRIBUTES):
        return DATACLASS
    if issubclass(cls, SimpleNamespace) or _derives_from(cls, "argparse", "Namespace"):
        return NAMESPACE
    return CONFIG if _derives_from(cls, "omegaconf", "Container") else ""


def _derives_from(cls: type, module: str, name: str) -> bool:
    """It imports nothing: a class cannot derive from one that has not been imported."""
    return issubclass(cls, getattr(sys.modules.get(module), name, ()))


class MutableTyped(ABC):  # noqa: B024
    """For `isinstance`: the typed values that a load changes in place."""

    @classmethod
    def __subclasshook__(cls, other: Any) -> bool:
        kind = kind_of(other)
        if kind == DATACLASS:
            return not other.__dataclass_params__.frozen
        return kind == NAMESPACE or (kind == CONFIG and not _derives_from(other, "omegaconf", "TupleConfig"))


def declared_fields(cls: Any) -> tuple[str, ...]:
    """The names of the fields of a dataclass or a named tuple. Other classes declare none."""
    names = _DECLARED.get(cls)
    if names is None:
        names = _DECLARED[cls] = _find_fields(cls)
    return names


def _find_fields(cls: Any) -> tuple[str, ...]:
    kind = kind_of(cls)
    if kind == DATACLASS:
        return tuple(field.name for field in fields(cls))
    return tuple(cls._fields) if kind == NAMED_TUPLE else ()


def fields_of(value: Any) -> dict[str, Any]:
    """The fields that are set, and any other attributes, such as those that `__post_init__` has made."""
    names = declared_fields(type(value))
    if isinstance(value, tuple):
        return dict(zip(names, value, strict=True))
    items = {name: getattr(value, name) for name in names if hasattr(value, name)}
    if type(value).__dictoffset__:
        items |= vars(value)
        items.pop("__orig_class__", None)  # `Generic` notes its arguments there.
    return items


def set_field(value: Any, name: str, item: Any) -> None:
    """Set an attribute as it was saved, without the class's own checks and conversions."""
    if isinstance(value, SimpleNamespace):
        vars(value)[name] = item
    else:
        object.__setattr__(value, name, item)


def with_attributes(cls: Any, attributes: dict[str, Any]) -> Any:
    """A new dataclass or namespace. No `__init__` runs."""
    value = SimpleNamespace.__new__(cls) if issubclass(cls, SimpleNamespace) else object.__new__(cls)
    for key, item in attributes.items():
        set_field(value, key, item)
    return value


def contents_of(value: Any) -> Any:
    """The data in a typed value. A config's interpolations and `???` stay as they are written."""
    kind = kind_of(type(value))
    if kind == ENUM:
        return member_name(value)
    if kind == CONFIG:
        return sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=False)
    return fields_of(value)


def member_name(member: Enum) -> str:
    """As in "TRAIN". Flags are joined, with a number for the bits that have no name: "READ|WRITE|8"."""
    if not isinstance(member, Flag) or member.name in type(member).__members__:
        return str(member.name)
    flags = [flag for flag in type(member) if flag in member]
    names = [str(flag.name) for flag in flags]
    unnamed = member.value - sum(flag.value for flag in flags)
    return "|".join([*names, str(unnamed)] if unnamed or not names else names)


def member_named(cls: Any, name: str) -> Enum | None:
    """The reverse of `member_name`, or `None` if the class has no such member."""
    members: dict[str, Enum] = cls.__members__
    if name in members or not issubclass(cls, Flag):
        return members.get(name)
    try:
        flags = [members[part] if part in members else cls(int(part)) for part in name.split("|")]
    except ValueError:
        return None
    return reduce(or_, flags)
