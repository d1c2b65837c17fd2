"""Fit a scheduler's saved state to an optimizer that has gained or lost parameter groups."""

from collections.abc import Callable, Collection
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from ckptio._compat.optimizers import SCHEDULER_LISTS_BY_GROUP, inner_scheduler_states
from ckptio.state.load_context import LoadContext

SetState = Callable[[Any], object]


def with_new_groups(context: LoadContext, value: Any, set_state: SetState) -> SetState:
    """`set_state`, for a state whose lists are in the order of the live groups. New groups keep their own items."""
    if not isinstance(value, LRScheduler) or id(value.optimizer) not in context.new_groups:
        return set_state

    def set_fitted_state(state: Any) -> None:
        _fit(state, value.state_dict(), context.new_groups[id(value.optimizer)])
        set_state(state)

    return set_fitted_state


def _fit(state: Any, live: Any, new_groups: Collection[int]) -> None:
    if not (isinstance(state, dict) and isinstance(live, dict)):
        return
    for key in SCHEDULER_LISTS_BY_GROUP:
        saved, own = state.get(key), live.get(key)
        if isinstance(saved, list) and isinstance(own, list):
            state[key] = [
                item if position in new_groups or position >= len(saved) else saved[position]
                for position, item in enumerate(own)
            ]
    for inner, live_inner in zip(inner_scheduler_states(state), inner_scheduler_states(live), strict=False):
        _fit(inner, live_inner, new_groups)
