"""Objects that keep their own state: random generators, and all with `state_dict` and `load_state_dict`.

That takes in schedulers, scalers and averages of weights. Modules and optimizers have packages of their own.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ckptio._compat.optimizers import SCHEDULER_LISTS_BY_GROUP, inner_scheduler_states
from ckptio.format import records
from ckptio.format.values import TYPED
from ckptio.state.holdings import held, is_data_source, weights_of
from ckptio.state.load_checks import watch_unsaved, watching_untaken
from ckptio.state.load_context import LoadContext
from ckptio.state.rng import generators, randomness
from ckptio.state.value_planner import tensor_names
from ckptio.tensors.shards import is_dtensor


class Accessors(NamedTuple):
    """How to get and set an object's state."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def accessors(value: Any) -> Accessors | None:
    """How to get and set an object's state, if it has one."""
    if isinstance(value, torch.Generator):
        return Accessors(value.get_state, partial(generators.continue_from, value))
    if isinstance(value, random.Random):
        return Accessors(value.getstate, value.setstate)
    if isinstance(value, np.random.RandomState):
        return Accessors(value.get_state, value.set_state)
    if isinstance(value, np.random.Generator):
        return Accessors(lambda: value.bit_generator.state, partial(setattr, value.bit_generator, "state"))
    # A dict may give its items as attributes, and raise `KeyError` or make an item for any other name.
    if isinstance(value, type) or (isinstance(value, dict) and not hasattr(type(value), "state_dict")):
        return None
    if all(callable(getattr(value, method, None)) for method in ("state_dict", "load_state_dict")):
        # Looked up at the call: a resume may put a method of its own in front of a scheduler's.
        return Accessors(value.state_dict, lambda state: value.load_state_dict(state))
    return None


def may_be_asked_early(value: Any) -> bool:
    """Whether its state may be fetched just to check it. A loader's `state_dict()` may start its epoch."""
    return not is_data_source(value) or any(isinstance(item, nn.Module | Optimizer) for item in held(value))


@contextmanager
def undoing_side_effects(value: Any) -> Iterator[None]:
    """Undo what a `state_dict()` does that the script would not have called.

    It may draw random numbers, and DCP's makes an optimizer with no state take a step.
    """
    optimizers = [item for item in (value, *held(value)) if isinstance(item, Optimizer)]
    fresh = [optimizer for optimizer in optimizers if getattr(optimizer, "state", None) == {}]
    random_states = randomness.get_all()
    try:
        yield
    finally:
        randomness.set_all(random_states)
        for optimizer in fresh:
            optimizer.state.clear()


def plan_restore(context: LoadContext, name: str, value: Any, access: Accessors) -> Callable[[], object]:
    """Plan to give an object its saved state. Its own loading code takes that, and is checked afterwards."""
    if getattr(type(value), "follows_first_rank", False):
        context.followers.add(name)

    def set_state(state: Any) -> None:
        if isinstance(value, LRScheduler):
            _follow_groups(state, context.group_order.get(id(value.optimizer), []))
        access.set(state)

    return _plan(context, name, value, Accessors(access.get, set_state), only_key=None)


def plan_part(context: LoadContext, name: str, key: str, value: Any) -> Callable[[], object]:
    """As `plan_restore`, for an object whose state is under one key of its entry."""
    access = Accessors(lambda: {key: value.state_dict()}, lambda state: value.load_state_dict(state[key]))
    return _plan(context, name, value, access, only_key=key)


def _plan(
    context: LoadContext, name: str, value: Any, access: Accessors, only_key: str | None
) -> Callable[[], None]:
    live = None if only_key is None else {only_key: None}
    if _must_ask_first(context, name, value):
        with suppress(Exception):  # It may have no state until it has been loaded or used.
            live = access.get()
    dtensors = cache(lambda: list(filter(is_dtensor, weights_of(value))))
    _, get_restored = context.restore(
        name, live, resizable=lambda _: True, keep_own=only_key is None, dtensors=dtensors
    )
    check_unsaved = watch_unsaved(context, name, live, access.get)

    def apply() -> None:
        restored = get_restored()
        with watching_untaken(context, name, live, restored, access.get):
            access.set(restored)
        check_unsaved()

    return apply


def _must_ask_first(context: LoadContext, name: str, value: Any) -> bool:
    """Whether to call `state_dict()` before the load. torch does not, and it can have side effects.

    So only an object with weights is asked: the answer tells their devices and shards, and which tensors there
    are. For ranks in new roles, it tells their keys, and for typed values their classes.
    """
    if name in context.followers or context.own_keeper(name) is None:
        return True
    (tree,) = context.own_trees(name)
    if f'["{TYPED}",'.encode() in records.encode(tree) and may_be_asked_early(value):
        return True
    dtypes = [context.dtype(context.checkpoint.copies(tensor)[0]) for tensor in tensor_names(tree, name)]
    if not dtypes:
        return False
    has_floats = any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
    return any(has_floats or is_dtensor(weight) for weight in weights_of(value))


def _follow_groups(state: Any, order: list[int]) -> None:
    """Make a scheduler's lists follow parameter groups that now stand in another order."""
    if not isinstance(state, dict) or order == list(range(len(order))):
        return
    for key in SCHEDULER_LISTS_BY_GROUP:
        if isinstance(state.get(key), list) and max(order) < len(state[key]):
            state[key] = [state[key][position] for position in order]
    for inner in inner_scheduler_states(state):
        _follow_groups(inner, order)
