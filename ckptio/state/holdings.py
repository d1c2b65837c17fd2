"""Find the modules, optimizers and tensors that an object holds, without calling any of its code."""

import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ckptio.state.closures import closure_of, globals_of, is_function

# The search is for the model of a wrapper or a trainer, and must not walk through a dataset.
_DEEPEST = 4
_MOST_ITEMS = 1000
_MOST_VISITS = 20_000


def is_data_source(value: object) -> bool:
    """Whether it is like a loader, a sampler or a dataset."""
    return hasattr(type(value), "__iter__") or hasattr(type(value), "__getitem__")


def held(owner: object, into_optimizers: bool = True) -> Iterator[nn.Module | Optimizer | Tensor]:
    """The modules, optimizers and tensors in an object's attributes, or named by its `state_dict`. Nearest first."""
    nearest = [*attributes_of(owner), *_named_by(getattr(owner, "state_dict", None))]
    waiting: deque[tuple[Any, int]] = deque((item, 1) for item in nearest)
    seen = {id(owner)}
    while waiting and len(seen) < _MOST_VISITS:
        value, depth = waiting.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(type(value), nn.Module | Optimizer | Tensor):
            yield value
        if issubclass(type(value), Optimizer) and not into_optimizers:
            continue
        if depth < _DEEPEST and len(waiting) < _MOST_VISITS:
            waiting.extend((item, depth + 1) for item in islice(_contents(value), _MOST_ITEMS))


def modules_of(owner: object) -> list[nn.Module]:
    """The modules that an object holds, other than through an optimizer."""
    return [value for value in held(owner, into_optimizers=False) if isinstance(value, nn.Module)]


def weights_of(owner: object) -> Iterator[Tensor]:
    """The tensors that an object holds, itself or through modules and optimizers."""
    for value in held(owner):
        if isinstance(value, nn.Module):
            yield from value.parameters()
            yield from value.buffers()
        elif isinstance(value, Optimizer):
            yield from parameters_of(value)
        else:
            yield value


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """The parameters of all its groups. A container of optimizers may have no groups of its own."""
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]


def _contents(value: Any) -> Iterable[object]:
    """Where the search goes on from a value."""
    cls = type(value)  # A proxy would answer `isinstance` with its own code.
    if issubclass(cls, dict):
        return dict.values(value)
    if cls in (list, tuple, deque):
        items: Iterable[object] = value
        return items
    if issubclass(cls, Optimizer):
        return attributes_of(value)
    if issubclass(cls, nn.Module | Tensor | ModuleType | type) or is_data_source(value):
        return ()
    return attributes_of(value)


def attributes_of(value: object) -> list[object]:
    """The values in an object's `__dict__` and in its slots."""
    attributes: list[object] = list(value.__dict__.values()) if type(value).__dictoffset__ else []
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            for slot in filter(inspect.ismemberdescriptor, vars(cls).values()):
                with suppress(AttributeError):  # It is not set.
                    attributes.append(slot.__get__(value))
    return attributes


def _named_by(function: Any) -> list[object]:
    """The object that a function is bound to, its closure, and the globals that it uses."""
    named: list[object] = [function.__self__] if inspect.ismethod(function) else []
    if is_function(function):
        named += closure_of(function).values()
        named += globals_of(function, function.__code__.co_names).values()
    return named
