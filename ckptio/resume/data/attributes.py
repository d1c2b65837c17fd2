"""The state that samplers and datasets keep in their attributes, without a `state_dict`."""

import copy
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import IterableDataset, Sampler

from ckptio.resume import generators

Path = tuple[str | int, ...]

_SCALARS = {type(None), bool, int, float, str, bytes}
_OPAQUE = (type, ModuleType, FunctionType, MethodType, torch.Tensor, np.ndarray, np.generic)
_WIDEST, _DEEPEST, _MOST = 64, 7, 5000  # Bounds on the search: a longer container is data, not structure.


def is_stateful(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def instance_of(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class of an optional package, which is never imported for the purpose."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _children(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value)) if len(value) <= _WIDEST else {}
    if isinstance(value, dict):
        return {k: v for k, v in value.items() if type(k) in (str, int)} if len(value) <= _WIDEST else {}
    return {} if isinstance(value, _OPAQUE) else getattr(value, "__dict__", {})


def walk(roots: Mapping[str, object], avoid: object = None) -> Iterator[tuple[Path, Any, Any]]:
    """The objects within reach of `roots`, each once, with its path and its owner."""
    seen = {id(avoid)}
    queue: deque[tuple[Path, Any, Any]] = deque(((name,), roots, root) for name, root in roots.items())
    while queue and len(seen) < _MOST:
        path, owner, value = queue.popleft()
        if type(value) not in _SCALARS and id(value) not in seen:
            seen.add(id(value))
            yield path, owner, value
            if len(path) < _DEEPEST:
                queue.extend(((*path, key), value, child) for key, child in _children(value).items())


def instances_within(root: object, module: str, name: str) -> list[Any]:
    """The objects of an optional package's class that `root` is or holds."""
    reached = walk({"root": root}) if module in sys.modules else ()
    return [value for _, _, value in reached if instance_of(value, module, name)]


def _plain_copy(value: Any, most: float) -> Any:
    """A deep copy of plain data. Raises `TypeError` for anything else, and for too long a container."""
    kind = type(value)
    if kind in _SCALARS or isinstance(value, np.number | np.bool_):
        return value
    if kind is np.ndarray and value.size <= most and value.dtype.kind in "biuf":
        return value.copy()
    if kind is torch.Tensor and value.numel() <= most and value.is_cpu and value.layout == torch.strided:
        return value.detach().clone()
    if kind in (list, tuple, set, deque, dict) and len(value) <= most:
        share = most / max(len(value), 1)
        if kind is dict:
            return {_plain_copy(k, share): _plain_copy(v, share) for k, v in value.items()}
        if set(map(type, value)) <= _SCALARS:
            return copy.copy(value)
        items = [_plain_copy(item, share) for item in value]
        return deque(items, value.maxlen) if kind is deque else kind(items)
    raise TypeError


def same(a: Any, b: Any) -> bool:
    """Equality of nested data that may hold arrays and tensors."""
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray | torch.Tensor):
        return bool(a.shape == b.shape and (a == b).all())
    with suppress(ValueError, RuntimeError):
        return bool(a == b)
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    return len(a) == len(b) and all(map(same, a, b))


def digest(value: Any) -> int:
    """Identifies indices or a batch by its integers and text. Floats may carry noise, and are left out."""
    hasher = xxhash.xxh3_64()

    def add(item: Any) -> None:
        if isinstance(item, torch.Tensor) and item.is_cpu and item.layout == torch.strided:
            item = None if item.is_floating_point() or item.is_nested else item.numpy()
        if isinstance(item, np.ndarray):
            hasher.update(item.tobytes() if item.dtype.kind in "biuSU" else b"")
        elif isinstance(item, int | np.integer | str | bytes):
            hasher.update(f"{item!s},".encode(errors="replace"))
        elif isinstance(item, Mapping | list | tuple):
            for part in item.values() if isinstance(item, Mapping) else item:
                add(part)

    add(value)
    return hasher.intdigest()


def _keeps_plain_state(value: object) -> bool:
    """Whether an object may change its plain attributes in ways that decide later epochs."""
    method = getattr(type(value), "__iter__", None)
    known = getattr(method, "__module__", "builtins").partition(".")[0]
    return known not in ("builtins", "torch", "torchdata", "datasets", "streaming")


class Attributes:
    """Follows the generators within reach of some objects, and optionally their plain attributes.

    Of the plain attributes only those are saved that have changed since this object was made: an epoch
    counter, a list that is shuffled in place. Settings thus stay with the script.
    """

    def __init__(self, roots: Mapping[str, object], *, plain: float = 0, avoid: object = None) -> None:
        """`plain` is the most items that a followed attribute may have."""
        self._roots, self._plain, self._avoid = dict(roots), plain, avoid
        self._owners = [
            path
            for path, _, value in walk(self._roots, avoid)
            if plain
            and (len(path) == 1 or isinstance(value, Sampler | IterableDataset) or path[-1] == "sampler")
            and _keeps_plain_state(value)
        ]
        self._baseline = self._values()
        self.search()

    def search(self) -> None:
        """Look for generators again; objects may make theirs on first use."""
        self._found = [
            (path, owner)
            for path, owner, value in walk(self._roots, self._avoid)
            if generators.kind_of(value) and not generators.is_global(value)
        ]

    def __bool__(self) -> bool:
        return bool(self._found or self._owners)

    def _at(self, path: Path) -> Any:
        value = self._roots
        for key in path:
            value = _children(value).get(key)  # type: ignore[assignment]
        return value

    def _values(self) -> dict[Path, Any]:
        values = {}
        for path in self._owners:
            for name, value in _children(self._at(path)).items():
                if self._avoid is None or value is not self._avoid:
                    with suppress(TypeError, RecursionError):
                        values[(*path, name)] = _plain_copy(value, self._plain)
        return values

    def generators(self) -> dict[Path, tuple[str, Any]]:
        """The kind and state of each generator."""
        found = ((path, _children(owner).get(path[-1])) for path, owner in self._found)
        return {path: (k, generators.get_state(g)) for path, g in found if (k := generators.kind_of(g))}

    def set_generators(self, states: Mapping[Any, Any]) -> None:
        for path, (kind, state) in states.items():
            generator = self._at(path)
            if generator is None and hasattr(owner := self._at(path[:-1]), "__dict__") and len(path) > 1:
                generator = vars(owner)[path[-1]] = generators.build(kind, state)
                self._found.append((path, owner))
            if generators.kind_of(generator) == kind:
                generators.set_state(generator, state)

    def capture(self) -> dict[str, Any]:
        values = {
            path: value
            for path, value in self._values().items()
            if path not in self._baseline or not same(value, self._baseline[path])
        }
        return {"generators": self.generators(), "values": values}

    def restore(self, saved: Mapping[str, Any]) -> None:
        current = self._values()
        for path, value in (self._baseline | saved["values"]).items():
            if path[:-1] in self._owners and not (path in current and same(current[path], value)):
                vars(self._at(path[:-1]))[path[-1]] = _plain_copy(value, float("inf"))
        self.set_generators(saved["generators"])

    def derived(self, saved: Mapping[str, Any], *parts: object) -> dict[str, Any]:
        """What to restore for other ranks or data: the saved counters, and new streams from today's."""
        now = self.capture()
        now["values"] |= {
            path: value
            for path, value in saved["values"].items()
            if type(value) is int and type(self._baseline.get(path)) is int and self._baseline[path] <= 0
        }
        now["generators"] = {
            path: (kind, generators.derive_state(kind, state, *parts))
            for path, (kind, state) in now["generators"].items()
        }
        return now
