"""The optimizers and schedulers as the script built them, before training or a resume changed their settings."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ckptio.state.entries import State
from ckptio.state.handlers.engine import OptimizerView
from ckptio.state.modules.module_state import ParameterName, stored_name
from ckptio.state.script.group_values import copy_of
from ckptio.state.script.settings import (
    GroupSettings,
    ScriptSettings,
    group_settings,
    plain_items,
    scheduler_settings,
)
from ckptio.state.script.tunables import Tunables, find_tunables, position_in


class Script:
    """What the script has built. Make it before anything is restored."""

    def __init__(self, state: State, *, may_have_trained: bool = False) -> None:
        tunables = find_tunables(state)
        self.groups = {
            name: [_without_parameters(group) for group in optimizer.param_groups]
            for name, optimizer in tunables.optimizers.items()
        }
        """By an optimizer's name: copies of its parameter groups."""
        self.scheduler_states = _scheduler_states(tunables.schedulers)
        """By a scheduler's name: a copy of its state dict."""
        is_untrained = not (may_have_trained or _has_trained(tunables, self.scheduler_states))
        self.settings = read_settings(state, tunables, complete=is_untrained)
        """What a checkpoint records of all this."""
        if is_untrained:
            self.settings.scheduler_states = {
                name: plain_items(first) for name, first in self.scheduler_states.items()
            }

    def is_from_before_training(self, state: State) -> bool:
        """Whether training, which has begun by now, would have shown then. Plain SGD leaves no trace."""
        tunables = find_tunables(state)
        if tunables.optimizers.keys() != self.groups.keys():
            return False
        if tunables.schedulers.keys() != self.scheduler_states.keys():
            return False
        return all(
            getattr(optimizer, "state", None)
            or any(map(position_in, _scheduler_states(tunables.schedulers_of(name)).values()))
            for name, optimizer in tunables.optimizers.items()
        )


def read_settings(state: State, tunables: Tunables, *, complete: bool) -> ScriptSettings:
    """The present settings. Unless `complete`, only those that training leaves alone."""
    settings = ScriptSettings()
    parameter_names = state.modules(loading=False).parameter_names if tunables.optimizers else {}
    for name, optimizer in tunables.optimizers.items():
        settings.optimizers[name] = [
            _read_group(optimizer, position, parameter_names, complete)
            for position in range(len(optimizer.param_groups))
        ]
    for name, scheduler in tunables.schedulers.items():
        settings.schedulers[name] = scheduler_settings(scheduler, complete)
    return settings


def _read_group(
    optimizer: Any, position: int, parameter_names: Mapping[int, list[ParameterName]], complete: bool
) -> GroupSettings:
    group = optimizer.param_groups[position]
    values = group_settings(group, getattr(optimizer, "defaults", {}), complete)
    if isinstance(optimizer, OptimizerView):
        values = {key: value for key, value in values.items() if key not in optimizer.layout_settings}
        return GroupSettings(optimizer.parameter_names[position], values)
    names = [
        stored_name(named)
        for parameter in group.get("params", ())
        for named in parameter_names.get(id(parameter), ())
    ]
    return GroupSettings(names or [f"#{position}"], values)


def _without_parameters(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: copy_of(value) for key, value in group.items() if key != "params"}


def _scheduler_states(schedulers: Mapping[str, Any]) -> dict[str, Any]:
    """Copies of the state dicts of those that can give one now. A scheduler may have none until its first step."""
    states = {}
    for name, scheduler in schedulers.items():
        with suppress(Exception):
            if isinstance(state := scheduler.state_dict(), dict):
                states[name] = copy_of(state)
    return states


def _has_trained(tunables: Tunables, scheduler_states: Mapping[str, Any]) -> bool:
    for optimizer in tunables.optimizers.values():
        moments = getattr(optimizer, "state", None)
        first = next(iter(moments.values()), None) if isinstance(moments, Mapping) else None
        if isinstance(first, dict) and first and first.get("step", 1) != 0:
            return True
    return any(position_in(state) for state in scheduler_states.values())
