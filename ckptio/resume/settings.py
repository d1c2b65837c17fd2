"""The settings with which a script builds its optimizers and schedulers, as plain values that can be compared."""

import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from numbers import Real
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from msgspec import Struct
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

Settings = dict[str, Any]
"""Numbers, text, booleans, `None` and lists of them, by name."""

CLASS = "class"
"""The setting that names a scheduler's class."""

# How a step is computed is the choice of the machine that resumes.
_NOT_OF_GROUPS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
# These count progress, or repeat what the parameter groups say.
_NOT_OF_SCHEDULERS = {
    "optimizer",
    "verbose",
    "last_epoch",
    "last_batch_iteration",
    "base_lrs",
    "_last_lr",
    "_step_count",
    "_is_initial",
    "_get_lr_called_within_step",
}
# These have an item for each parameter group, and the groups may change places.
_PER_GROUP = {"min_lrs", "max_lrs", "lr_lambdas", "base_momentums", "max_momentums"}
_CLOCKS = {"time", "monotonic", "perf_counter", "now"}
_MAX_DEPTH, _MAX_ITEMS = 6, 64
_NOT_PLAIN: Any = object()


class GroupSettings(Struct):
    parameters: list[str]
    settings: Settings


class ScriptSettings(Struct):
    """If they were read after training began, they hold only what training cannot have changed."""

    optimizers: dict[str, list[GroupSettings]] = {}
    schedulers: dict[str, Settings] = {}
    scheduler_states: dict[str, Settings] = {}
    """Each scheduler's first state. What differs in it after an edit follows from the edit."""


def group_settings(group: Mapping[str, Any], defaults: Mapping[str, Any], complete: bool) -> Settings:
    """`complete` says that training has not begun, so that every value is still the script's."""
    settings = {}
    for key, value in group.items():
        if type(key) is not str or key in _NOT_OF_GROUPS or (setting := plain(value)) is _NOT_PLAIN:
            continue
        # A tensor or a list that training changes in place is the default too.
        is_as_built = not isinstance(value, Tensor | list) and setting == plain(defaults.get(key, _NOT_PLAIN))
        if complete or is_as_built or key == "initial_lr":
            settings[key] = setting
    if "initial_lr" in settings:  # A scheduler has taken the rate over, and noted where it began.
        settings["lr"] = settings.pop("initial_lr")
    return settings


def scheduler_settings(scheduler: Any, complete: bool) -> Settings:
    try:
        return dict(_of_scheduler(scheduler, complete, depth=0))
    except Exception:  # A schedule may refer to any object, such as a config that fails to resolve a key.
        return {CLASS: type(scheduler).__name__}


def plain_items(values: Mapping[str, Any]) -> Settings:
    settings = {key: plain(value) for key, value in values.items() if type(key) is str}
    return {key: setting for key, setting in settings.items() if setting is not _NOT_PLAIN}


def _of_scheduler(scheduler: Any, complete: bool, depth: int) -> Iterator[tuple[str, Any]]:
    kind = type(scheduler)
    yield CLASS, kind.__name__
    # Another library's scheduler may hold anything, such as the time at which it was built.
    is_torchs = kind.__module__ == LRScheduler.__module__
    arguments = constructor_arguments(kind)
    for key, value in getattr(scheduler, "__dict__", {}).items():
        if key in _NOT_OF_SCHEDULERS:
            continue
        is_argument = key.lstrip("_") in arguments or key == "lr_lambdas"
        if not ((is_argument and (complete or is_torchs)) or (complete and is_torchs)):
            continue
        if key in _PER_GROUP and isinstance(value, list):
            values: dict[str, set[Any]] = {}
            for item in value:
                for name, setting in _flatten(key, item, complete, depth):
                    values.setdefault(name, set()).add(tuple(setting) if type(setting) is list else setting)
            for name, distinct in values.items():
                yield name, plain(distinct.pop() if len(distinct) == 1 else distinct)
        else:
            yield from _flatten(key, value, complete, depth)


def _flatten(name: str, value: Any, complete: bool, depth: int) -> Iterator[tuple[str, Any]]:
    """The plain values in `value`, each under a name that says where it is."""
    if (setting := plain(value)) is not _NOT_PLAIN:
        yield name, setting
        return
    inner: Any = ()
    if depth >= _MAX_DEPTH:
        return
    if isinstance(value, LRScheduler):
        inner = _of_scheduler(value, complete, depth + 1)
    elif isinstance(value, Mapping) and len(value) <= _MAX_ITEMS:
        inner = ((key, item) for key, item in value.items() if type(key) is str)
    elif isinstance(value, list | tuple) and len(value) <= _MAX_ITEMS:
        inner = enumerate(value)
    elif isinstance(value, partial):
        inner = [("function", value.func), *enumerate(value.args), *value.keywords.items()]
    elif isinstance(value, FunctionType | MethodType) and complete:
        inner = _inputs_of(value)
    elif callable(value) and complete and not isinstance(value, type):
        arguments = constructor_arguments(type(value))
        inner = ((key, item) for key, item in getattr(value, "__dict__", {}).items() if key in arguments)
    for key, item in inner:
        yield from _flatten(f"{name}.{key}", item, complete, depth + 1)


def _inputs_of(function: Any) -> Iterator[tuple[str, Any]]:
    """What a schedule's function computes from: its constants, and the variables that it reads from outside.

    The function is not called, since a call may count, print or draw.
    """
    code = getattr(function, "__code__", None)
    if not isinstance(code, CodeType) or _CLOCKS.intersection(code.co_names):
        return  # A schedule that goes by the clock starts from another time in every job.
    yield "constants", {value for value in code.co_consts if type(value) in (int, float)}
    yield "defaults", function.__defaults__ or ()

    variables = {name: function.__globals__[name] for name in code.co_names if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # The script has not assigned it yet.
            continue
    if isinstance(function, MethodType):
        variables["self"] = function.__self__

    mentioned = {*code.co_names, *(value for value in code.co_consts if type(value) is str)}
    for name, value in variables.items():
        yield from _mentioned_parts(name, value, mentioned, depth=0)


def _mentioned_parts(name: str, value: Any, mentioned: set[str], depth: int) -> Iterator[tuple[str, Any]]:
    """Of an object such as `args` or `config`, only the attributes and keys that the function's code names."""
    if isinstance(value, ModuleType | type):
        return
    if plain(value) is not _NOT_PLAIN or (callable(value) and not isinstance(value, nn.Module)):
        yield name, value
    elif depth < 3:
        parts = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for key in sorted(mentioned.intersection(key for key in parts if type(key) is str)):
            yield from _mentioned_parts(f"{name}.{key}", parts[key], mentioned, depth + 1)


def plain(value: Any) -> Any:
    """A setting as it is stored and compared, or `_NOT_PLAIN`."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor):
        is_scalar = value.numel() == 1 and type(value) is Tensor and not (value.is_meta or value.is_complex())
        return value.item() if is_scalar else _NOT_PLAIN
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, Mapping) and value and all(isinstance(key, Real) for key in value):
        value = sorted(value.items())  # Such as a scheduler's milestones.
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iuf":
        value = value.tolist()
    if isinstance(value, list | tuple) and len(value) > _MAX_ITEMS and set(map(type, value)) <= {int, float}:
        return f"{len(value)} numbers with the sum {sum(value):.6g}"  # A table of rates, say.
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, list | tuple) and len(value) <= _MAX_ITEMS:
        items = [plain(item) for item in value]
        return items if all(item is not _NOT_PLAIN for item in items) else _NOT_PLAIN
    return _NOT_PLAIN


def constructor_arguments(kind: type) -> frozenset[str]:
    names: set[str] = set()
    for base in kind.__mro__:
        if isinstance(constructor := vars(base).get("__init__"), FunctionType):
            names.update(inspect.signature(constructor).parameters)
    return frozenset(names)
