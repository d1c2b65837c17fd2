"""What the script keeps outside `state`: its variables, its schedulers, and what reads its loaders.

This is slow, and done only a few times in a launch. It reads attributes from `__dict__`, so that no property runs.
"""

import gc
import itertools
import random
import site
import sys
import sysconfig
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from operator import itemgetter
from pathlib import Path
from types import FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ckptio.check.digests import digest_tensors, digest_value
from ckptio.check.trace import Observed
from ckptio.resume.loops.iterator import LoopIterator
from ckptio.resume.loops.tracker import LoopTracker
from ckptio.state.holdings import parameters_of
from ckptio.state.rng import generators
from ckptio.tensors.flatten import FlatState, is_dense

T = TypeVar("T")

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CODE = (ModuleType, FunctionType, type)
_DEEPEST = 3
"""How many attributes or items away from a variable a value is still found."""
_MOST_ITEMS = 10_000
"""A longer container is taken for data."""
_MOST_VALUES = 200_000


class ScriptVariables:
    """The counters, generators and copies of the weights that the script's running functions can reach."""

    def __init__(self, optimizers: Collection[Optimizer]) -> None:
        self.observed: dict[str, Observed] = {}
        self.integers: dict[str, int] = {}
        self._parameters = {id(parameter) for each in optimizers for parameter in parameters_of(each)}
        trained = [parameters_of(optimizer) for optimizer in optimizers]
        # Any list of losses would pass for a copy of one learned number.
        self._shapes = [_shapes_of(each) for each in trained if sum(map(Tensor.numel, each)) > 1]
        gc.collect()  # What is garbage in one launch may be gone in the other.
        self._search()
        self._add_schedulers(optimizers)

    def _search(self) -> None:
        """Breadth first, so that each object gets its shortest name."""
        seen: set[int] = set()
        queue = deque((name, value, 0) for name, value in (*_variables_of_script(), *_objects_of_script()))
        for _ in range(_MOST_VALUES):
            if not queue:
                return
            name, value, depth = queue.popleft()
            if type(value) is int:
                self.integers[name] = value
                self.observed[name] = Observed("integer", digest_value(value))
            elif id(value) not in seen and not _is_a(value, (*_CODE, Optimizer, random.SystemRandom)):
                seen.add(id(value))
                self._observe(name, value)
                if depth < _DEEPEST and len(queue) < _MOST_VALUES:
                    queue += ((f"{name}{path}", part, depth + 1) for path, part in _parts_of(value))

    def _observe(self, name: str, value: Any) -> None:
        if _is_a(value, _GENERATORS):
            self.observed[name] = Observed("generator", digest_value(generators.get_state(value)))
            return
        tensors = [tensor for tensor in _tensors_of(value) if id(tensor) not in self._parameters]
        shapes = _shapes_of(tensors)
        if any(trained <= shapes for trained in self._shapes):
            self.observed[name] = Observed("weights", digest_tensors(tensors))

    def _add_schedulers(self, optimizers: Collection[Optimizer]) -> None:
        """Wherever they are kept. They have no names there, so those of one class count as one."""
        positions: dict[str, list[str]] = {}
        for scheduler in _schedulers_of(optimizers):
            positions.setdefault(type(scheduler).__name__, []).append(repr(vars(scheduler)["last_epoch"]))
        for class_name, of_class in positions.items():
            self.observed[class_name] = Observed("scheduler", digest_value(sorted(of_class)))


def _variables_of_script() -> Iterator[tuple[str, Any]]:
    """Those of its running functions and of their modules. Of two with one name, the inner one."""
    variables: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "__main__" or _is_of_script(frame.f_code.co_filename):
            variables = {**frame.f_globals, **frame.f_locals, **variables}
        frame = frame.f_back
    return ((name, value) for name, value in variables.items() if not name.startswith("__"))


def _objects_of_script() -> list[tuple[str, Any]]:
    """The only object of each of the script's classes, under its class's name. A trainer holds its callbacks so."""
    objects = gc.get_objects()
    counts = Counter(type(value) for value in objects)
    single = {cls for cls, count in counts.items() if count == 1 and _is_class_of_script(cls)}
    named = [(type(value).__name__, value) for value in objects if type(value) in single]
    return sorted(named, key=itemgetter(0))


def _is_class_of_script(cls: type) -> bool:
    home = str(getattr(cls, "__module__", ""))
    file = getattr(sys.modules.get(home), "__dict__", {}).get("__file__")
    return home in ("__main__", "__mp_main__") or (isinstance(file, str) and _is_of_script(file))


@cache
def _is_of_script(file: str) -> bool:
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), str(Path(__file__).parents[1])]
    return not file.startswith("<frozen") and not any(map(Path(file).is_relative_to, libraries))


def _parts_of(value: Any) -> Iterator[tuple[str, Any]]:
    """The items or attributes to search on in. A library's own counters and generators are not the script's."""
    if _is_a(value, dict):
        if len(value) <= _MOST_ITEMS:
            named = [(key, item) for key, item in list(dict.items(value)) if type(key) is str]
            yield from ((f"[{key!r}]", item) for key, item in named if key.isidentifier())
    elif type(value) in (list, tuple):
        if len(value) <= _MOST_ITEMS:  # Integers in a list are data.
            yield from ((f"[{index}]", item) for index, item in enumerate(value) if type(item) is not int)
    elif type(value).__dictoffset__:
        is_own = _is_class_of_script(type(value)) or type(value) in (Namespace, SimpleNamespace)
        attributes = dict(vars(value))
        if _is_a(value, nn.Module):
            attributes = {name: item for name, item in attributes.items() if name not in _of_every_module()}
            attributes |= dict(nn.Module.named_children(value))
        for name, item in attributes.items():
            if is_own or _is_a(item, nn.Module) or _tensors_of(item):
                yield f".{name}", item


@cache
def _of_every_module() -> Collection[str]:
    return vars(nn.Module()).keys()


def _tensors_of(value: Any) -> list[Tensor]:
    """The parameters of a module, or the tensors in a container."""
    items: Iterable[Any] = ()
    if _is_a(value, nn.Module):
        items = (parameter for _, parameter in nn.Module.named_parameters(value))
    elif _is_a(value, dict):
        items = dict.values(value)
    elif type(value) in (list, tuple):
        items = value
    copied = list(itertools.islice(items, _MOST_ITEMS))  # In one go, since another thread may change them.
    return [item for item in copied if _is_a(item, Tensor)]


def _shapes_of(tensors: list[Tensor]) -> Counter[torch.Size]:
    return Counter(
        tensor.shape for tensor in tensors if not nn.parameter.is_lazy(tensor) and is_dense(tensor)
    )


def _is_a(value: Any, classes: type | tuple[type, ...]) -> bool:
    """`isinstance` would ask a proxy for its `__class__`, which may run code or raise."""
    return issubclass(type(value), classes)


def live(of_class: type[T]) -> list[T]:
    """All objects of a class in this process."""
    return [value for value in gc.get_objects() if issubclass(type(value), of_class)]


def _schedulers_of(optimizers: Collection[Optimizer]) -> list[Any]:
    """A scheduler may hold a wrapper of the optimizer that steps, so this goes by the parameters."""
    trained = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
    gc.collect()
    return [
        value
        for value in gc.get_objects()
        if _is_a(value, (LRScheduler, ReduceLROnPlateau))
        and vars(value).keys() >= {"optimizer", "last_epoch"}
        and not trained.isdisjoint(map(id, parameters_of(value.optimizer)))
    ]


def scheduler_classes(optimizers: Collection[Optimizer]) -> list[str]:
    """The class of each scheduler of these optimizers."""
    return [type(scheduler).__name__ for scheduler in _schedulers_of(optimizers)]


def count_schedulers_in(saved: FlatState) -> int:
    """A scheduler's state may lie anywhere in an entry, but always has its position under the same key."""
    return sum(tree.count(b'"last_epoch"') for tree in saved.values.values())


def loaders_being_read() -> set[str]:
    """The names of the entries whose loaders have a loop."""
    return {tracker.entry.name for tracker in live(LoopTracker) if tracker.current and tracker.entry.job}


def cycled_loaders() -> set[str]:
    """The names of the loaders that `itertools.cycle` reads, also through a few generators or wrappers."""
    names = set()
    sources = [source for cycle in live(itertools.cycle) for source in gc.get_referents(cycle)]
    for _ in range(2 * _DEEPEST):
        iterators = [source for source in sources if _is_a(source, (Iterator, tuple))]
        loops = [iterator for iterator in iterators if type(iterator) is LoopIterator]
        trackers = [held for loop in loops for held in vars(loop).values() if type(held) is LoopTracker]
        names |= {tracker.entry.name for tracker in trackers if tracker.entry.job}
        sources = gc.get_referents(*iterators)
    return names
