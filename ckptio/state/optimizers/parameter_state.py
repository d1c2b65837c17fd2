"""Restore what an optimizer keeps for one parameter. A fresh optimizer has no tensors to fill, so they are made."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import ASGD, Optimizer

from ckptio.format.records import Copy
from ckptio.format.regions import Shape
from ckptio.format.values import Tag, leaf_tag, members, was_on_gpu
from ckptio.state.homes import HOST
from ckptio.state.load_context import LoadContext
from ckptio.state.modules.module_state import ParameterName, unchanged
from ckptio.state.optimizers import moments
from ckptio.state.optimizers.custom_code import is_torchs
from ckptio.state.value_planner import tensor_names
from ckptio.tensors.shards import Sharded, as_leaf, is_dtensor, local_shard

_ALWAYS_LIKE_THE_PARAMETER = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")
"""In torch's own optimizers."""
_COUNTS = ("step", "mu_product")
"""The scalars that torch's optimizers keep on the host, unless the step is capturable or fused."""
_START_AT_ZERO = (*_ALWAYS_LIKE_THE_PARAMETER, "max_exp_avg_sq", "grad_avg", "acc_delta", "exp_inf")
"""The moments that can grow with their parameter."""


class SavedWeight(NamedTuple):
    """What a load does with the parameter itself."""

    name: str = ""
    """That of its tensor, or "" if no other entry has it."""
    grown_from: Shape | None = None


class ParameterState:
    """The planned state of one parameter.

    Args:
        group: The live group that the parameter is in.
        live: Those of its live state tensors that may be filled in place, if they fit.
        had_dtensors: The saved optimizer was not torch's own, and had DTensors in its state.
    """

    def __init__(
        self,
        context: LoadContext,
        optimizer: Optimizer,
        group: dict[str, Any],
        parameter: Tensor,
        live: Mapping[Any, Any],
        had_dtensors: bool,
    ) -> None:
        self._context = context
        self._is_torchs = is_torchs(type(optimizer))
        self._group = group
        # ASGD is the one of torch's that never counts on the host.
        self._counts_on_device = isinstance(optimizer, ASGD) or group.get("capturable") or group.get("fused")
        self._follows_parameter = False
        """Whether all else goes to the parameter's device, and not only what was on a GPU. `plan` sets it."""
        self._parameter = parameter
        self._weight = SavedWeight()
        self._live = live
        self._had_dtensors = had_dtensors
        self._tensors: dict[Any, Tensor] = {}
        self._getters: dict[Any, Callable[[], Any] | None] = {}
        """By key, in the saved order: what gives the value, or `None` if that is one of `_tensors`."""

    def plan(
        self,
        named: ParameterName,
        prefix: str,
        tree: Any,
        spreads: Mapping[Any, moments.Spread],
        weight: SavedWeight,
    ) -> None:
        """Plan the state that is stored under one of the parameter's names. Only a flat parameter has several."""
        self._weight = weight
        if weight.grown_from is not None and not self._can_grow(prefix, tree, spreads):
            return
        items = list(members(tree, prefix) or ())
        self._follows_parameter = self._is_torchs or self._was_on_host(named, items)
        for name, stored_key, item in items:
            key = self._context.decode_inline(stored_key, prefix)
            tag = leaf_tag(item)
            if tag is None or tag == "ndarray":
                self._getters[key] = self._context.decode(item, name, self._plan_nested)
                continue
            tensor = self._plan_spread(name, spreads[key]) if key in spreads else None
            self._tensors[key] = self._plan_tensor(named, name, key, tag) if tensor is None else tensor
            self._getters[key] = None

    def values(self) -> dict[Any, Any]:
        """The state, once its tensors are filled."""
        return {key: self._tensors[key] if get is None else get() for key, get in self._getters.items()}

    def _can_grow(self, prefix: str, tree: Any, spreads: Mapping[Any, moments.Spread]) -> bool:
        """Whether zeros are right for the new part of each tensor in the state. If not, that is noted."""
        context = self._context
        for name in sorted(tensor_names(tree, prefix)):
            key, shape = name[len(prefix) + 1 :], context.copy(name).shape
            if shape and (key not in _START_AT_ZERO or shape != self._weight.grown_from or key in spreads):
                context.problems.append(
                    f"{name!r} cannot grow with its parameter: it is not known to be a moment that starts from zero "
                    "for each element"
                )
                context.misfits.unfit.add(prefix)
                return False
        return True

    def _was_on_host(self, named: ParameterName, items: list[tuple[str, Any, Any]]) -> bool:
        """Whether the parameter was, going by its moments. The tags of sharded ones do not tell."""
        if self._parameter.is_cpu or named.view is not unchanged or is_dtensor(self._parameter):
            return False
        moments_on_host = (name for name, _, item in items if leaf_tag(item) == "tensor")
        return any(self._context.copy(name).shape == named.shape != () for name in moments_on_host)

    def _plan_nested(self, name: str, tag: str) -> Any:
        """A tensor in a list or a dict. One that is like a sharded parameter is spread as that is."""
        context, parameter = self._context, self._parameter
        copy = context.copy(name)
        like = tag != "ndarray" and is_dtensor(parameter) and copy.shape == parameter.shape
        if not like or self._was_local(copy):
            return context.fresh(name, copy, tag, self._device_of_others(tag))
        dtype = context.dtype(copy)
        tensor = moments.allocate(parameter, None, copy.shape, dtype, like=True, device=parameter.device)
        context.fill(name, as_leaf(tensor))
        return tensor

    def _plan_spread(self, name: str, spread: moments.Spread) -> Tensor | None:
        """A DTensor with the saved placements, or `None` if the mesh has changed."""
        context = self._context
        tensor = moments.allocate_spread(self._parameter, spread, context.dtype(context.copy(name)))
        if moments.is_unreduced(spread):
            if tensor is None:
                raise context.no_value(name)
            context.fill(name, local_shard(tensor))
        elif tensor is not None:
            context.fill(name, as_leaf(tensor))
        return tensor

    def _plan_tensor(self, named: ParameterName, name: str, key: Any, tag: str) -> Any:
        """A tensor directly in the state. It is laid out either as it was saved, or as the parameter is now."""
        context = self._context
        copy = context.copy(name)
        device = self._device_for(key, copy, tag)
        parameter, shape = self._parameter, named.shape
        if self._was_local(copy):
            parameter = local_shard(parameter)
            shape = tuple(parameter.shape)
        grows = copy.shape == self._weight.grown_from
        like = key != "step" and (grows or copy.shape == shape) and not is_lazy(parameter)
        if self._is_torchs and key in _ALWAYS_LIKE_THE_PARAMETER and not like and not self._is_resized(copy):
            context.problems.append(f"{name!r} has the shape {shape} here and {copy.shape} there")
            context.misfits.unfit.add(name.rpartition("/")[0])
            return None

        live = self._live.get(key)
        is_plain = named.view is unchanged and not is_dtensor(parameter)
        if self._keeps_saved_strides(tag, like) and is_plain and not grows:
            if type(live) is Tensor and live.device == device and not _shares_memory(live, parameter):
                return context.reuse(name, copy, tag, live)
            return context.fresh(name, copy, tag, device)
        tensor = self._tensors.get(key)  # An earlier part of a flat parameter has made it.
        if tensor is None:
            tensor = moments.allocate(parameter, live, copy.shape, context.dtype(copy), like, device)
        target = named.view(tensor) if like else tensor
        context.fill(name, target if isinstance(target, Sharded) else as_leaf(target), may_grow=grows)
        return tensor

    def _device_for(self, key: Any, copy: Copy, tag: str) -> torch.device:
        """The parameter's device, but for scalars that the optimizer, as it is set up now, keeps on the host."""
        if copy.shape:
            return self._parameter.device
        if key not in _COUNTS:
            return self._device_of_others(tag)
        stays_on_device = was_on_gpu(tag) and not self._is_torchs
        return self._parameter.device if self._counts_on_device or stays_on_device else HOST

    def _device_of_others(self, tag: str) -> torch.device:
        """For scalars, and for the tensors in lists and dicts."""
        follows = was_on_gpu(tag) or (self._follows_parameter and tag != "ndarray")
        return self._parameter.device if follows else HOST

    def _keeps_saved_strides(self, tag: str, like: bool) -> bool:
        """Whether a moment gets the strides that it had, and not those that its parameter has now."""
        if not self._is_torchs:
            return self._context.records_layout or not like
        # Only a `Tag` notes strides. A fused kernel needs those of the parameter.
        return isinstance(tag, Tag) and not (like and self._group.get("fused"))

    def _was_local(self, copy: Copy) -> bool:
        """Whether the state of a DTensor was a plain tensor, as an optimizer makes from the local shard."""
        parameter: Any = self._parameter
        if self._is_torchs or not is_dtensor(parameter):
            return False
        if self._had_dtensors and copy.shape == parameter.shape:
            return False  # It is by rank, if at all, because its replicas differed.
        by_rank = 0 < len(copy.ranks) < parameter.device_mesh.size()
        return bool(by_rank or copy.shape == local_shard(parameter).shape != parameter.shape)

    def _is_resized(self, moment: Copy) -> bool:
        """Whether this load gives the parameter the shape of a moment, as it does to a lazy one, or else fails."""
        checkpoint = self._context.checkpoint
        name = self._weight.name
        is_loaded = name in self._context.claimed and name in checkpoint.tensors
        return is_loaded and checkpoint.copies(name)[0].shape == moment.shape


def fresh_beside(context: LoadContext, parameter: Tensor | None) -> Callable[[str, str], Any]:
    """A `leaf` for `LoadContext.decode` that makes new tensors.

    Those that were on a GPU go to the parameter's device.
    """
    device = None if parameter is None else parameter.device
    return lambda name, tag: context.fresh(name, context.copy(name), tag, device if was_on_gpu(tag) else None)


def _shares_memory(tensor: Tensor, parameter: Tensor) -> bool:
    return not is_lazy(parameter) and tensor.data_ptr() == parameter.data_ptr()
