"""Optimizers, with their state under the names of the parameters and not their positions."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ckptio.errors import CorruptError, StateMismatchError, listed
from ckptio.format import records
from ckptio.format.names import escape
from ckptio.format.records import Copy
from ckptio.format.values import LEAF_TAGS, members
from ckptio.resume.deferral import offer_for_later
from ckptio.resume.modules import Named, as_it_is
from ckptio.resume.saved import Saved, Variants
from ckptio.tensors.flatten import Flat, Inline, is_dense
from ckptio.tensors.shards import Sharded, as_leaf, is_dtensor, replicated

# How a step is computed is the choice of the machine that resumes.
_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")
_LOOSE = "loose_state"
"""What an optimizer keeps in its `state` under keys that are no parameters."""
_ALWAYS_LIKE_THE_PARAMETER = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")


def local(optimizer: Optimizer) -> Optimizer:
    """The optimizer that holds this rank's state: `ZeroRedundancyOptimizer` keeps it in an inner one."""
    inner = getattr(optimizer, "optim", None)
    return (
        inner if isinstance(inner, Optimizer) and hasattr(optimizer, "consolidate_state_dict") else optimizer
    )


def is_torchs(kind: type) -> bool:
    """Whether a class of optimizer is torch's own, so that its ways are known."""
    return kind.__module__.startswith("torch.optim.")


def family(optimizer: Optimizer) -> str:
    return next(kind.__name__ for kind in type(optimizer).__mro__ if is_torchs(kind))


def _is_like(value: object, key: object, parameter: Tensor) -> bool:
    return isinstance(value, Tensor) and key != "step" and value.shape == parameter.shape and is_dense(value)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else deepcopy(value)


class OptimizerState:
    def __init__(self, optimizer: Optimizer, name: str, known: Mapping[int, list[Named]]) -> None:
        self.name, self._outer, self._optimizer = name, optimizer, local(optimizer)
        self._parameters: list[Tensor] = [
            p for group in self._optimizer.param_groups for p in group["params"]
        ]
        self._named: dict[int, list[Named]] = {}
        at = 0
        for group in optimizer.param_groups:
            for parameter, given in zip(
                group["params"], group.get("param_names") or [""] * len(group["params"]), strict=True
            ):
                unknown = [Named("", given or f"#{at}", tuple(parameter.shape), as_it_is)]
                self._named[id(parameter)] = known.get(id(parameter), unknown)
                at += 1
        if len({named.entry for found in self._named.values() for named in found if named.entry}) > 1:
            self._named = {
                key: [
                    named._replace(key=f"{named.entry}.{named.key}") if named.entry else named
                    for named in found
                ]
                for key, found in self._named.items()
            }
        if not is_torchs(type(self._optimizer)):
            # DDP vouches for the parameters, but an unknown optimizer may keep moments of its own on each rank.
            self._named = {
                key: [
                    n._replace(view=as_it_is) if getattr(n.view, "func", None) is replicated else n
                    for n in found
                ]
                for key, found in self._named.items()
            }

    def keys(self, group: dict[str, Any]) -> list[str]:
        return [named.key for parameter in group["params"] for named in self._named[id(parameter)]]

    def capture(self, flat: Flat) -> dict[str, Any]:
        packed = self._optimizer.state_dict()
        positions = [position for group in packed["param_groups"] for position in group["params"]]
        if is_torchs(type(self._optimizer)):
            offer_for_later(self._optimizer, flat)
        state = {}
        for position, parameter in zip(positions, self._parameters, strict=True):
            # The parts of a flat parameter share one step count, which must not come back as a tied tensor.
            own = _copy if len(self._named[id(parameter)]) > 1 else as_it_is
            for named in self._named[id(parameter)] if position in packed["state"] else ():
                if not named.absent:
                    state[named.key] = {
                        key: named.view(value) if _is_like(value, key, parameter) else own(value)
                        for key, value in packed["state"][position].items()
                    }
        # The outer groups are the ones that a scheduler changes.
        settings = packed["param_groups"] if self._outer is self._optimizer else self._outer.param_groups
        groups = [
            {key: value for key, value in found.items() if key != "param_names"}
            | {"params": self.keys(group)}
            for found, group in zip(settings, self._outer.param_groups, strict=True)
        ]
        tree = {**packed, "state": state, "param_groups": Inline(groups), "type": family(self._optimizer)}
        if loose := packed["state"].keys() - set(positions):
            tree[_LOOSE] = {key: value for key, value in packed["state"].items() if key in loose}
        return tree

    def plan_restore(self, saved: Saved) -> Callable[[], None]:
        try:
            return self._plan_restore(saved)
        except (KeyError, TypeError, AttributeError, IndexError) as error:
            if saved.checkpoint.entries[self.name].kind == "optimizer":
                raise CorruptError(
                    f"The optimizer {self.name!r} in {saved.checkpoint} is malformed."
                ) from error
            raise StateMismatchError(
                f"{self.name!r} is an optimizer here, but not in {saved.checkpoint}."
            ) from None

    def _plan_restore(self, saved: Saved) -> Callable[[], None]:
        variants = self._own_variant(saved) or saved.variants(self.name)
        first = variants[0][1]
        if first["type"] != family(self._optimizer):
            saved.problems.append(
                f"{self.name!r} is {family(self._optimizer)} here and {first['type']} there"
            )
        groups = self._plan_groups(saved, [tree["param_groups"][1:] for _, tree in variants])
        rest = [
            (ranks, {k: v for k, v in tree.items() if k not in ("param_groups", "type")})
            for ranks, tree in variants
        ]
        trees = saved.merge(rest, self.name, None, saved.settle)
        states = trees.pop("state")
        extra = saved.decode(trees, self.name, _fresh(saved, next(iter(self._parameters), None)))
        planned = {
            parameter: self._plan_state(saved, parameter, group, states)
            for group in self._optimizer.param_groups
            for parameter in group["params"]
        }
        return lambda: self._apply(
            groups,
            {p: {key: get() for key, get in found.items()} for p, found in planned.items() if found},
            extra(),
        )

    def _own_variant(self, saved: Saved) -> Variants:
        """This rank's tree alone, if it has all that the rank needs: the others' may lie in every manifest."""
        own = saved.own_keeper(self.name)
        if own is None or len(saved.checkpoint.entries[self.name].groups) == 1:
            return []
        tree = saved.checkpoint.tree(self.name, own)
        grouped = {key for group in tree["param_groups"][1:] for key in group["params"][1:]}
        held = [named for parameter in self._parameters for named in self._named[id(parameter)]]
        enough = all(named.absent or named.key in tree["state"] for named in held) and all(
            grouped.issuperset(self.keys(group)) for group in self._outer.param_groups
        )
        return [([own], tree)] if enough else []

    def _plan_groups(self, saved: Saved, variants: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
        """Each live group gets the settings that its parameters had, wherever their group stood."""
        stored: dict[str, tuple[int, dict[str, Any]]] = {}
        for groups in variants:
            for at, group in enumerate(groups):
                settings = _settings_at(groups, at)
                for key in group["params"][1:]:
                    if (
                        stored.setdefault(key, (at, settings))[1] != settings
                        and saved.own_keeper(self.name) is None
                    ):
                        raise saved.no_value(f"{self.name}/param_groups")
        live = [self.keys(group) for group in self._outer.param_groups]
        prefix = f"{self.name}/state/"
        saved.claimed.update(prefix + escape(key) for keys in live for key in keys)
        saved.spare.update(
            prefix + escape(key) for key in stored.keys() - {key for keys in live for key in keys}
        )
        if missing := [key for keys in live for key in keys if key not in stored]:
            hint = (
                " (parameters get their names from the modules in `state`)"
                if missing[0].startswith("#")
                else ""
            )
            saved.problems.append(f"{self.name!r} has {listed(map(repr, missing))} here but not there{hint}")
            return []
        found, order = [], []
        for at, keys in enumerate(live):
            # A group with no parameters has only its position to go by.
            position, settings = stored[keys[0]] if keys else (at, _settings_at(variants[0], at))
            if (
                len(
                    {
                        records.encode(other)
                        for other in {id(stored[k][1]): stored[k][1] for k in keys}.values()
                    }
                )
                > 1
            ):
                saved.problems.append(
                    f"the group of {keys[0]!r} in {self.name!r} joins parameters that had different settings there"
                )
            order.append(position)
            found.append(saved.decode(settings, f"{self.name}/param_groups", lambda name, tag: None)())
        saved.group_order[id(self._outer)] = order
        return found

    def _plan_state(
        self, saved: Saved, parameter: Tensor, group: dict[str, Any], states: dict[str, Any]
    ) -> dict[Any, Callable[[], Any]]:
        live = self._optimizer.state.get(parameter, {})
        planned: dict[Any, Callable[[], Any]] = {}
        tensors: dict[Any, Tensor] = {}
        for named in self._named[id(parameter)]:
            if named.absent or named.key not in states:
                continue
            prefix = f"{self.name}/state/{escape(named.key)}"
            for name, key, tree in members(states[named.key], prefix) or ():
                key = saved.decode(key, prefix, lambda name, tag: None)()
                if not (type(tree) is list and tree[0] in LEAF_TAGS and tree[0] != "ndarray"):
                    planned[key] = saved.decode(tree, name, _fresh(saved, parameter))
                    continue
                copy = saved.copy(name)
                model, shape = parameter, named.shape
                if self._keeps_local(parameter, copy):
                    model = parameter._local_tensor  # type: ignore[attr-defined]
                    shape = tuple(model.shape)
                like = key != "step" and copy.shape == shape
                if key in _ALWAYS_LIKE_THE_PARAMETER and not like:
                    saved.problems.append(f"{name!r} has the shape {shape} here and {copy.shape} there")
                    continue
                if key not in tensors:
                    beside = (
                        tree[0] == "cuda" if key != "step" else group.get("capturable") or group.get("fused")
                    )
                    tensors[key] = _allocate(
                        model, live.get(key), copy, saved.dtype(copy), like, bool(beside)
                    )
                    planned[key] = lambda tensor=tensors[key]: tensor  # type: ignore[misc]
                target = named.view(tensors[key]) if like else tensors[key]
                saved.fill(name, target if isinstance(target, Sharded) else as_leaf(target))
        return planned

    def _keeps_local(self, parameter: Any, copy: Copy) -> bool:
        """Whether the state of a DTensor was a plain tensor, as an optimizer makes from the local shard."""
        if not is_dtensor(parameter) or is_torchs(type(self._optimizer)):
            return False
        by_rank = 0 < len(copy.ranks) < parameter.device_mesh.size()
        return bool(by_rank or copy.shape == parameter._local_tensor.shape != parameter.shape)

    def _apply(
        self, settings: list[dict[str, Any]], state: dict[Tensor, dict[Any, Any]], extra: dict[str, Any]
    ) -> None:
        optimizer, groups, at = self._optimizer, [], 0
        for group, found in zip(optimizer.param_groups, settings, strict=True):
            for key, value in found.items():
                if isinstance(value, Tensor) and isinstance(group.get(key), Tensor):
                    found[key] = group[key].detach().copy_(value)  # A compiled step holds on to this tensor.
            kept = {key: group[key] for key in (*_IMPLEMENTATION, "param_names") if key in group}
            groups.append({**found, **kept, "params": list(range(at, at + len(group["params"])))})
            at += len(group["params"])
        # torch's own loading casts the state to the parameters' dtypes, so it sees it only if a subclass must.
        custom = type(optimizer).load_state_dict is not Optimizer.load_state_dict or bool(
            optimizer._optimizer_load_state_dict_pre_hooks or optimizer._optimizer_load_state_dict_post_hooks
        )
        by_position = {at: state[p] for at, p in enumerate(self._parameters) if custom and p in state}
        by_position |= extra.pop(_LOOSE, {})
        optimizer.load_state_dict({**extra, "state": by_position, "param_groups": groups})
        for parameter, values in state.items():
            loaded = optimizer.state[parameter]
            for key, value in values.items():
                if not custom or _was_cast(value, loaded.get(key)):
                    loaded[key] = value
        for groups_of in (optimizer, self._outer):
            for group, found in zip(groups_of.param_groups, settings, strict=True):
                group.update(found)


def _fresh(saved: Saved, parameter: Tensor | None) -> Callable[[str, str], Any]:
    """Makes new tensors. Those that were on a GPU go to the parameter's, which need not be the current one."""
    device = parameter.device if parameter is not None and parameter.is_cuda else None
    return lambda name, tag: saved.fresh(name, saved.copy(name), tag, device if tag == "cuda" else None)


def _was_cast(given: object, loaded: object) -> bool:
    """Whether `loaded` is what torch's loading made of `given`, and not a subclass's own doing."""
    if isinstance(given, Tensor) and isinstance(loaded, Tensor):
        return given.dtype != loaded.dtype
    return type(given) is type(loaded) and isinstance(given, list | tuple | dict | str)


def _is_factored(shape: Sequence[int], whole: Sequence[int]) -> bool:
    return len(shape) == len(whole) > 0 and all(
        size in (1, full) for size, full in zip(shape, whole, strict=True)
    )


def _settings_at(groups: list[dict[str, Any]], at: int) -> dict[str, Any]:
    group = groups[at] if at < len(groups) else {}
    return {key: value for key, value in group.items() if key not in ("params", *_IMPLEMENTATION)}


@torch.inference_mode(False)  # A step could not change what is made in that mode.
def _allocate(
    parameter: Any, live: object, copy: Copy, dtype: torch.dtype, like: bool, beside: bool
) -> Tensor:
    """Room for a state tensor: the live one if it fits, or a new one that is laid out like its parameter."""
    if isinstance(live, Tensor) and (live.shape, live.dtype) == (
        parameter.shape if like else copy.shape,
        dtype,
    ):
        return live
    if like:
        # A flat parameter may be padded, and nothing fills the padding.
        make = torch.empty_like if parameter.shape == copy.shape and parameter.ndim != 1 else torch.zeros_like
        return make(parameter.detach(), dtype=dtype)
    if is_dtensor(parameter) and _is_factored(copy.shape, parameter.shape):
        from torch.distributed import tensor as dtensor

        # A factored moment is sharded along the dimensions that it shares with its parameter.
        placements = [
            placement
            if hasattr(placement, "dim") and copy.shape[placement.dim] == parameter.shape[placement.dim]
            else dtensor.Replicate()
            for placement in parameter.placements
        ]
        return dtensor.empty(
            copy.shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=placements
        )
    return torch.empty(copy.shape, dtype=dtype, device=parameter.device if beside or copy.shape else "cpu")
