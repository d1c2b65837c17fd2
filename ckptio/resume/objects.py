"""Anything else with `state_dict` and `load_state_dict`: schedulers, scalers, averages, generators."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ckptio.resume.saved import Saved

# The lists in which torch's schedulers keep one value for each parameter group.
_PER_GROUP = (
    *("base_lrs", "_last_lr", "min_lrs", "max_lrs", "lr_lambdas"),
    *("base_momentums", "max_momentums"),
)

Accessors = tuple[Callable[[], Any], Callable[[Any], object]]


def accessors(value: Any) -> Accessors | None:
    """How to get and set an object's state, if it has one."""
    if isinstance(value, torch.Generator):
        return value.get_state, value.set_state
    if isinstance(value, random.Random):
        return value.getstate, value.setstate
    if isinstance(value, np.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, np.random.Generator):
        return lambda: value.bit_generator.state, lambda state: setattr(value.bit_generator, "state", state)
    get, put = getattr(value, "state_dict", None), getattr(value, "load_state_dict", None)
    return (get, put) if callable(get) and callable(put) and not isinstance(value, type) else None


def plan_restore(saved: Saved, name: str, value: Any, access: Accessors) -> Callable[[], object]:
    """Tensors that fit are filled in place. The object's own loading code judges the rest."""
    get, put = access
    if getattr(value, "follows_first_rank", False):
        saved.followers.add(name)
    _, result = saved.restore(name, get(), resizable=lambda _: True)

    def apply() -> object:
        state = result()
        if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            _reorder(state, saved.group_order.get(id(value.optimizer), []))
        return put(state)

    return apply


def _reorder(state: Any, order: list[int]) -> None:
    """Make a scheduler's lists follow parameter groups that now stand in another order."""
    if not isinstance(state, dict) or order == list(range(len(order))):
        return
    for key in _PER_GROUP:
        if isinstance(state.get(key), list) and max(order) < len(state[key]):
            state[key] = [state[key][position] for position in order]
    for inner in state.get("_schedulers", ()):
        _reorder(inner, order)
