"""The parameters that a script trains. A NaN in one of them means that the run has diverged."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ckptio.format.names import escape
from ckptio.resume.entries import State
from ckptio.resume.modules import Named
from ckptio.tensors.divergence import is_finite
from ckptio.tensors.flatten import Flat
from ckptio.tensors.shards import Leaf, Sharded, Unsupported, as_leaf, parts


def stored_name(named: Named) -> str:
    """The name of a parameter's tensor in a checkpoint."""
    return f"{named.entry}/{escape(named.key)}" if named.entry else named.key


def optimized_parameters(state: State) -> Iterator[Tensor]:
    """What the optimizers in `state` step on."""
    for entry in state.entries:
        if entry.kind == "optimizer":
            for group in getattr(entry.value, "param_groups", ()):
                yield from group["params"]


class DivergenceWatch:
    """Tells each save which tensors to check: the trained ones that were finite when training began."""

    def __init__(self) -> None:
        self.exempt: set[str] = set()
        """The parameters that held NaN or infinity from the start, as a mask or an unused row may."""
        self._is_confirmed = False
        self._all_names: list[str] | None = None
        self._watched: set[str] = set()

    def begin(self, state: State, exempt: Iterable[str] | None = None) -> None:
        """Training begins from the present values. A restart knows `exempt` from its checkpoint."""
        self._all_names, self._is_confirmed = None, False
        self.exempt = _not_finite(_weights(state)) if exempt is None else set(exempt)

    def confirm(self, state: State) -> None:
        """Drop what the script has initialised since `begin`: memory from `to_empty` may hold anything."""
        if self.exempt and not self._is_confirmed:
            weights = _weights(state)
            self.exempt = _not_finite({name: weights[name] for name in self.exempt & weights.keys()})
        self._is_confirmed = True

    def mark(self, state: State, flat: Flat) -> None:
        self.confirm(state)
        if flat.names != self._all_names:
            self._all_names = list(flat.names)
            self._watched = _trained_names(state).intersection(flat.names) - self.exempt
        flat.trained = self._watched


def _trained_names(state: State) -> set[str]:
    """Those that an optimizer holds. If it holds only copies, or is not in `state`, all that take gradients."""
    modules, known = state.modules(loading=False)
    parameters = [parameter for parameter in optimized_parameters(state) if id(parameter) in known]
    names = set()
    if not parameters:
        for entry in state.entries:
            if entry.kind == "module":
                parameters += entry.value.parameters()
                known = known | modules[entry.name].parameters
        names = {name for name, tensor in state.tensors.items() if getattr(tensor, "requires_grad", False)}
    for parameter in parameters:
        if parameter.requires_grad:
            names.update(map(stored_name, known.get(id(parameter), ())))
    return names | _engine_weights(state).keys()


def _weights(state: State) -> dict[str, Leaf]:
    """Every tensor that is trained, or that the script may unfreeze later."""
    modules, _ = state.modules(loading=False)
    held = set(map(id, optimized_parameters(state)))
    weights = {
        name: tensor
        for name, tensor in state.tensors.items()
        if id(tensor) in held or getattr(tensor, "requires_grad", False)
    }
    for name, module in modules.items():
        for key, value in module.values.items():
            if isinstance(value, Tensor | Sharded) and f"{name}/{escape(key)}" not in module.buffers:
                weights[f"{name}/{escape(key)}"] = value
    return weights | _engine_weights(state)


def _engine_weights(state: State) -> dict[str, Leaf]:
    """The parameters of models that a framework such as DeepSpeed holds."""
    weights = {}
    for entry in state.entries:
        if entry.kind == "stand-in" and entry.value.kind == "module":
            flat = Flat()
            flat.add(entry.path, "module", entry.value.capture(flat))
            leaves = zip(flat.names, flat.leaves, strict=True)
            weights.update({name: leaf for name, leaf in leaves if name not in flat.buffers})
    return weights


def _not_finite(weights: dict[str, Leaf]) -> set[str]:
    return {name for name, weight in weights.items() if not _is_finite(weight)}


def _is_finite(weight: Leaf) -> bool:
    try:
        leaf = weight if isinstance(weight, Sharded) else as_leaf(weight)
    except Unsupported:
        return True  # It has no values yet, or the save will refuse it.
    return all(is_finite(tensor) for _, tensor in parts(leaf) if tensor.layout is torch.strided)
