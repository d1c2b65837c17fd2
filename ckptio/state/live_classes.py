"""Find the classes of typed values that the script's own objects show, in their contents and their annotations."""

import inspect
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import SimpleNamespace
from typing import Any, Literal, get_args, get_origin, get_type_hints

from torch import Tensor, nn

from ckptio.format.typed import CONFIG, ENUM, WITH_FIELDS, contents_of, fields_of, kind_of
from ckptio.state.holdings import attributes_of

# The search must not walk through a dataset.
_MOST_ITEMS = 10_000
_MOST_VISITS = 200_000
_NOTHING_INSIDE = frozenset({int, float, str, bool, bytes, type(None), Tensor, nn.Parameter})


def classes_shown_by(owner: object) -> set[type]:
    """The classes of the typed values in `owner`, and those that the annotations of any of these name."""
    classes = _classes_in(owner)
    waiting = list(classes)
    while waiting:
        for annotation in annotations_of(waiting.pop(), classes).values():
            named = {cls for cls in classes_named_by(annotation) if cls not in classes}
            classes |= named
            waiting += named
    return {cls for cls in classes if kind_of(cls)}


def _classes_in(owner: object) -> set[type]:
    """Of other objects than containers and typed values, only `owner` and its submodules are looked into."""
    classes: set[type] = set()
    seen: dict[int, object] = {}  # Each value is held, so that its id stays its own.
    waiting = deque([owner])
    while waiting and len(seen) < _MOST_VISITS:
        value = waiting.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        cls = type(value)
        kind = kind_of(cls)
        is_opened = value is owner or issubclass(cls, nn.Module)
        if kind or is_opened:
            classes.add(cls)
        inner: Iterable[object] = ()
        if kind in WITH_FIELDS:
            inner = fields_of(value).values()
        elif kind == CONFIG:
            classes.update(_schemas_of(value, contents_of(value)))
            inner = [contents_of(value)]
        elif isinstance(value, dict):
            inner = (part for pair in dict.items(value) for part in pair)
        elif isinstance(value, list | tuple | set | frozenset | deque):
            inner = value
        elif is_opened and kind != ENUM:
            inner = attributes_of(value)
        waiting.extend(item for item in islice(inner, _MOST_ITEMS) if type(item) not in _NOTHING_INSIDE)
    return classes


def _schemas_of(node: Any, contents: Any) -> Iterator[type]:
    """The dataclasses that a structured config and its sections were made from."""
    if isinstance(contents, dict):
        yield sys.modules["omegaconf"].OmegaConf.get_type(node)
        for key, item in contents.items():
            if isinstance(item, dict):
                yield from _schemas_of(node[key], item)


def annotations_of(cls: type, nearby: Iterable[type] = ()) -> dict[str, Any]:
    """Those that can be evaluated. One that is text may also name a class of `nearby`, such as a local one."""
    annotations: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        names = {other.__name__: other for other in nearby} | {base.__name__: base}
        names |= getattr(sys.modules.get(base.__module__), "__dict__", {})
        with suppress(NameError):
            for key, annotation in inspect.get_annotations(base).items():
                with suppress(Exception):  # It may name what is imported only for type checkers.
                    holder = SimpleNamespace(__annotations__={key: annotation})
                    annotations |= get_type_hints(holder, names, dict(vars(base)))
    return annotations


def classes_named_by(annotation: Any) -> Iterator[type]:
    """The classes of typed values in an annotation, such as `dict[Phase, list[Result]] | None`."""
    origin = get_origin(annotation) or annotation
    if isinstance(origin, type) and kind_of(origin):
        yield origin
    parts: Iterable[Any] = get_args(annotation)
    if origin is Literal:
        parts = map(type, parts)
    for part in parts:
        yield from classes_named_by(part)
