"""Turn torch's state dict of an optimizer into the form in which ckptio stores one: by parameter name."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ckptio.convert.foreign.source import UnreadTensor
from ckptio.convert.foreign.view import read_now
from ckptio.format.names import entry_key
from ckptio.state.load_context import LoadContext
from ckptio.state.optimizers.optimizer_state import OptimizerState, family, local_optimizer
from ckptio.tensors.flatten import Inline

# torch does not record an optimizer's class. These settings tell its algorithms apart.
_TELLING = {"betas", "momentum", "alpha", "rho", "lr_decay", "etas", "lambd", "momentum_decay", "beta2_decay"}


def is_optimizer(value: Any) -> bool:
    """Whether it looks like an optimizer's state dict."""
    groups = value.get("param_groups") if isinstance(value, dict) else None
    return (
        isinstance(groups, list)
        and isinstance(value.get("state", {}), dict)
        and all(isinstance(group, dict) and _is_parameter_list(group.get("params")) for group in groups)
    )


def fit_optimizer(
    context: LoadContext,
    stored: dict[str, Any],
    state: OptimizerState,
    optimizer: Optimizer,
    weights: Mapping[str, str],
) -> dict[str, Any] | None:
    """The state dict by parameter name, or `None` if it does not fit, which `context` is then told.

    `weights` has the names that the modules' tensors have here, by their keys in the source.
    """
    groups = stored["param_groups"]
    algorithm = family(local_optimizer(optimizer))
    if groups and (differing := _TELLING & (groups[0].keys() ^ optimizer.param_groups[0].keys())):
        context.problems.append(
            f"{state.name!r} is {algorithm} here and another kind of optimizer there: only one of the "
            f"two has the setting {min(differing)!r}"
        )
        context.misfits.unfit.add(state.name)
        return None
    names_by_group = _parameter_names(context, groups, state, optimizer, weights)
    if names_by_group is None:
        context.misfits.unfit.add(state.name)
        return None

    # DCP makes every key a string.
    state_by_id = {str(key): value for key, value in stored.get("state", {}).items()}
    state_by_name = {}
    settings = []
    for group, names in zip(groups, names_by_group, strict=True):
        for parameter_id, name in zip(map(str, group["params"]), names, strict=False):
            if parameter_id in state_by_id:
                state_by_name[name] = state_by_id[parameter_id]
        settings.append(_settings(context, group) | {"params": names})
    return {
        **stored,
        "state": state_by_name,
        "param_groups": Inline(settings),
        "type": stored.get("type", algorithm),
    }


def _parameter_names(
    context: LoadContext,
    groups: list[dict[str, Any]],
    state: OptimizerState,
    optimizer: Optimizer,
    weights: Mapping[str, str],
) -> list[list[str]] | None:
    """For each stored group, the live names of its parameters. Without names, positions decide, as in torch."""
    live = [state.keys(group) for group in optimizer.param_groups]
    known = {name for names in live for name in names}

    own_names = state.own_names()
    keys = {name: key for key, name in own_names.items()}

    def renamed(key: str) -> str:
        if key not in weights:
            return key
        # One that the optimizer does not have now gets its module's key, by which a skip of it is known.
        return keys.get(
            weights[key], key if key in known else str(entry_key(weights[key].rpartition("/")[2]))
        )

    stored = [group.get("param_names") or group["params"] for group in groups]
    stored_have_names = all(isinstance(name, str) for names in stored for name in names)
    live_have_names = not any(name.startswith("#") for name in known)
    if stored_have_names and live_have_names:
        return [[renamed(name) for name in names] for names in stored]

    live_sizes, stored_sizes = list(map(len, live)), list(map(len, stored))
    if [len(group["params"]) for group in optimizer.param_groups] != live_sizes:
        context.problems.append(
            f"{state.name!r} has only positions for its parameters there, which mean nothing for FSDP1's flat ones "
            "(build the model with use_orig_params=True)"
        )
        return None
    if stored_sizes == live_sizes:
        return live
    # Parameters that are new, and skipped, had no position.
    new = context.skip.among(set(own_names.values()).difference(weights.values()))
    old = [[key for key in names if own_names.get(key) not in new] for names in live]
    old = [names for names, all_names in zip(old, live, strict=True) if names or not all_names]
    if stored_sizes != list(map(len, old)):
        context.problems.append(
            f"the groups of {state.name!r} have {live_sizes} parameters here and {stored_sizes} there"
        )
        return None
    return old


def _settings(context: LoadContext, group: dict[str, Any]) -> dict[str, Any]:
    """A group's settings. One that is a tensor, as a learning rate may be, is read now: it is stored inline."""
    return {
        key: read_now(context.checkpoint, value) if isinstance(value, UnreadTensor) else value
        for key, value in group.items()
        if key != "param_names"
    }


def bring_up_to_date(optimizer: Optimizer) -> None:
    """Do to restored state what torch's `load_state_dict` does, as the source may be older or of another precision.

    torch's own algorithms can step only with moments of the parameter's dtype, and with a tensor as the count.
    """
    optimizer = local_optimizer(optimizer)
    if type(optimizer).load_state_dict is not Optimizer.load_state_dict:
        return  # Its own loading code has seen the state.
    if family(optimizer) != Optimizer.__name__:
        for parameter in chain.from_iterable(group["params"] for group in optimizer.param_groups):
            values = optimizer.state.get(parameter, {})
            for key, value in values.items():
                if key != "step" and _is_moment(value, parameter):
                    values[key] = value.to(parameter.dtype)
    optimizer.__setstate__({"state": optimizer.state, "param_groups": optimizer.param_groups})


def _is_moment(value: object, parameter: Tensor) -> bool:
    """Whether a value takes its parameter's dtype. Scalars, such as NAdam's product of momenta, do not."""
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and parameter.is_floating_point()
        and value.ndim == parameter.ndim
    )


def _is_parameter_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, int | str) for item in value)
