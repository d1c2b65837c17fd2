"""Put restored plain data into the containers that the script already has, since it may hold them elsewhere."""

from collections import defaultdict, deque
from typing import Any, NamedTuple

from ckptio._compat.state_dicts import get_metadata, set_metadata
from ckptio.format import records
from ckptio.format.typed import CONFIG, WITH_FIELDS, MutableTyped, contents_of, fields_of, kind_of, set_field
from ckptio.state.configs import update_config
from ckptio.tensors.flatten import Targets, built_in_type

MUTABLE = (dict, list, set, deque, bytearray, MutableTyped)
_CONTAINERS = (dict, list, set, deque, bytearray, tuple)
_SCALARS = frozenset({int, float, str, bool, type(None)})


class _Refilled(NamedTuple):
    container: Any
    """Held so that its id stays its own."""
    restored: Any


class Refiller:
    """Refills the containers of one load.

    A container that stands in two places of the live state can keep both only if their saved values are equal.
    """

    def __init__(self) -> None:
        self._refilled: dict[int, _Refilled] = {}
        """By the container's id."""
        self._kept: list[Any] = []
        """Values given to `keep`. They are searched for containers only if something is refilled."""

    def keep(self, live: Any) -> None:
        """Before any `refill`: this value is right already, and its containers must stay as they are."""
        self._kept.append(live)

    def refill(self, live: Any, restored: Any) -> Any:
        """`live` with the contents of `restored`, or `restored` if the two are different kinds of value."""
        if live is restored or not _same_kind(live, restored):
            return restored
        self._note_kept()
        kind = kind_of(type(live))
        if kind and not isinstance(live, MutableTyped):
            return self._refill_frozen(live, restored)
        if isinstance(live, tuple):
            items = self._refilled_items(live, restored)
            unchanged = len(items) == len(live) and all(
                new is old for new, old in zip(items, live, strict=True)
            )
            return live if unchanged else tuple(items)
        if id(live) in self._refilled:
            return live if _are_equal(self._refilled[id(live)].restored, restored) else restored
        self._refilled[id(live)] = _Refilled(live, restored)
        if kind == CONFIG:
            update_config(live, contents_of(restored))
        elif kind:
            self._refill_attributes(live, restored)
        elif isinstance(live, dict):
            self._refill_dict(live, restored)
        elif isinstance(live, set):
            live.clear()
            live.update(restored)
        else:
            items = self._refilled_items(live, restored)
            live.clear()
            live.extend(items)
        return live

    def _note_kept(self) -> None:
        while self._kept:
            value = self._kept.pop()
            if type(value) in _SCALARS or not _has_parts(value) or id(value) in self._refilled:
                continue
            self._refilled[id(value)] = _Refilled(value, value)
            if kind_of(type(value)) in WITH_FIELDS:
                self._kept += fields_of(value).values()
            elif isinstance(value, _CONTAINERS):
                self._kept += value.values() if isinstance(value, dict) else value

    def _refilled_items(self, live: Any, restored: Any) -> list[Any]:
        """The items of a restored sequence, in the containers that the live one has at the same positions."""
        items = list(restored)
        for position, (old, new) in enumerate(zip(live, restored, strict=False)):
            if type(new) not in _SCALARS:
                items[position] = self.refill(old, new)
        return items

    def _refilled_fields(self, live: Any, restored: Any) -> dict[str, Any]:
        own = fields_of(live)
        return {key: self.refill(own.get(key), new) for key, new in fields_of(restored).items()}

    def _refill_attributes(self, live: Any, restored: Any) -> None:
        items = self._refilled_fields(live, restored)
        for key in fields_of(live).keys() - items.keys():
            object.__delattr__(live, key)
        for key, item in items.items():
            set_field(live, key, item)

    def _refill_frozen(self, live: Any, restored: Any) -> Any:
        """A new value around the containers of the live one, unless that one is right as it is."""
        items = self._refilled_fields(live, restored)
        if isinstance(restored, tuple):
            restored = tuple.__new__(type(restored), items.values())
        else:
            for key, item in items.items():
                set_field(restored, key, item)
        own = fields_of(live)
        unchanged = own.keys() == items.keys() and all(_is_same(own[key], items[key]) for key in own)
        return live if unchanged else restored

    def _refill_dict(self, live: dict[Any, Any], restored: dict[Any, Any]) -> None:
        items = {key: self.refill(live[key], new) if key in live else new for key, new in restored.items()}
        if list(live) != list(items):
            live.clear()
        for key, item in items.items():
            live[key] = item  # `update` would add to a Counter, and pass by a subclass's `__setitem__`.
        if (metadata := get_metadata(restored)) is not None:
            set_metadata(live, metadata)


def _has_parts(value: Any) -> bool:
    return isinstance(value, (*_CONTAINERS, MutableTyped)) or kind_of(type(value)) in WITH_FIELDS


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in _SCALARS and repr(old) == repr(new))


def _are_equal(first: Any, second: Any) -> bool:
    """Whether they hold equal plain values, and the very same tensors and arrays."""

    def contents(value: Any) -> object:
        targets = Targets()
        tree = targets.encode(value, "")
        tensors = [targets.originals.get(name, leaf) for name, leaf in targets.by_name().items()]
        return records.encode(tree), list(map(id, [*tensors, *targets.arrays.values()]))

    return contents(first) == contents(second)


def _same_kind(live: Any, restored: Any) -> bool:
    """Whether `live` is a container that would behave as `restored` does, once it has the same items."""
    if isinstance(live, defaultdict) and isinstance(restored, defaultdict):
        return live.default_factory is restored.default_factory
    if isinstance(live, dict):
        return built_in_type(live) is type(restored)
    if type(live) is deque and type(restored) is deque:
        return live.maxlen == restored.maxlen
    return type(live) is type(restored) and type(live) not in _SCALARS and _has_parts(live)
