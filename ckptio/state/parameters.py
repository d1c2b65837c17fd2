"""The parameters of a state, whichever kind of entry holds them."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from ckptio.state.entries import State
from ckptio.state.holdings import held, parameters_of
from ckptio.state.modules.module_state import stored_name


class Trainables(NamedTuple):
    """The modules and optimizers through which a state's parameters are found."""

    modules: list[nn.Module]
    optimizers: list[Optimizer]


def find_trainables(state: State) -> Trainables:
    """The entries of these kinds. If a kind has none, those that other objects wrap, as DCP's `Stateful` does."""
    handlers = state.handlers
    modules = [module for handler in handlers if (module := handler.as_module()) is not None]
    optimizers = [optimizer for handler in handlers if (optimizer := handler.as_optimizer()) is not None]
    if modules and optimizers:
        return Trainables(modules, optimizers)
    if any(handler.is_engine for handler in handlers):  # An engine looks after its own.
        return Trainables(modules, optimizers)
    owners = [handler.value for handler in handlers if handler.is_opaque]
    wrapped = {id(item): item for owner in owners for item in held(owner)}
    return Trainables(
        modules or [item for item in wrapped.values() if isinstance(item, nn.Module)],
        optimizers or [item for item in wrapped.values() if isinstance(item, Optimizer)],
    )


def all_parameters(state: State) -> Iterator[Tensor]:
    """Every tensor of `state` that can have a gradient. Some come more than once."""
    modules, optimizers = find_trainables(state)
    for optimizer in optimizers:
        yield from parameters_of(optimizer)
    yield from _trained_entries(state)
    for module in modules:
        yield from module.parameters()


def parameters_by_id(state: State) -> dict[int, Tensor]:
    """`all_parameters`, by a quicker way and in another order."""
    modules, optimizers = find_trainables(state)
    parameters = list(_trained_entries(state))
    for module in modules:
        parameters += state.walks.of(module).parameters()
    for optimizer in optimizers:
        parameters += parameters_of(optimizer)
    return dict(zip(map(id, parameters), parameters, strict=True))


def _trained_entries(state: State) -> Iterator[Tensor]:
    """The entries that are just a tensor, and can have a gradient."""
    tensors = state.tensors.values()
    return (tensor for tensor in tensors if getattr(tensor, "requires_grad", False) and tensor.is_leaf)


def named_parameters(state: State) -> dict[str, Tensor]:
    """Each parameter under its name in a checkpoint. One that is in no module entry is named by its position."""
    names = {id(tensor): name for name, tensor in state.tensors.items()}
    for _, of_module in sorted(state.parameters_by_entry().items(), reverse=True):
        names |= {parameter_id: stored_name(parts[0]) for parameter_id, parts in of_module.items()}
    distinct = {id(parameter): parameter for parameter in all_parameters(state)}
    named = {}
    unnamed = 0
    for parameter_id, parameter in distinct.items():
        if parameter_id in names:
            named[names[parameter_id]] = parameter
        else:
            named[f"#{unnamed}"] = parameter
            unnamed += 1
    return named
