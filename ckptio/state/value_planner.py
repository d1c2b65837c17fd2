"""The work behind `LoadContext.restore`: choose a stored tree, and a place for each tensor in it."""

from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckptio.errors import listed
from ckptio.format import records
from ckptio.format.records import Copy
from ckptio.format.values import Decoder, Tag, members
from ckptio.state.homes import empty_dtensor
from ckptio.state.rebuilding import Rebuilder
from ckptio.tensors.flatten import Targets
from ckptio.tensors.shards import Leaf, Sharded, as_leaf, describe_placements

if TYPE_CHECKING:
    from ckptio.state.load_context import LoadContext


class PlannedValue(NamedTuple):
    tree: Any
    """The stored tree. `None` if it is like the live value's, so that filling the tensors restores that value."""
    result: Callable[[], Any]
    """Gives the restored value, once the tensors are filled."""


class ValuePlanner:
    """Plans one entry. `LoadContext.restore` describes the arguments."""

    def __init__(
        self,
        context: "LoadContext",
        name: str,
        value: Any,
        resizable: Callable[[str], bool],
        keep_own: bool,
        buffers: Container[str],
        dtensors: Callable[[], Sequence[Tensor]],
    ) -> None:
        self._context = context
        self._name = name
        self._value = value
        self._resizable = resizable
        self._keep_own = keep_own
        self._dtensors = dtensors
        self._live = Targets()
        self._live.buffers = buffers
        self._live_tree = self._live.encode(value, name)
        self._unmatched = self._live.by_name()
        """The live tensors that the stored tree has not named so far."""

    def plan(self) -> PlannedValue:
        context, value = self._context, self._value
        if self._differs_only_in_tensors():
            context.fill_all(self._live, self._live.buffers)
            return PlannedValue(None, lambda: value)
        tree = self._choose_tree()
        # An owner's loading code gets what was saved, and may know an older form.
        rebuilder = Rebuilder(context, [value], self._live.typed_values, converts=self._is_plain_data())
        part = self._part_to_restore(tree)
        result = rebuilder.plan(lambda: context.decode(part, self._name, self._place_tensor))
        if missing := [name for name, target in self._unmatched.items() if self._must_fit(name, target)]:
            context.problems.append(f"the checkpoint lacks {listed(map(repr, missing))}")
        return PlannedValue(tree, result)

    def _is_plain_data(self) -> bool:
        return self._keep_own and not all(map(self._resizable, self._live.typed_values))

    def _differs_only_in_tensors(self) -> bool:
        """The usual case for a model. It is seen from the encoded trees, with no need to parse the stored one."""
        keeper = self._context.own_keeper(self._name)
        if keeper is None or self._resizable(self._name):
            return False
        stored = self._context.checkpoint.stored_value(self._name, keeper)
        return stored is not None and stored == records.encode(self._live_tree)

    def _choose_tree(self) -> Any:
        """This rank's own tree if that has all its live tensors, or else one put together from all ranks'."""
        context, name = self._context, self._name
        keeper = context.own_keeper(name)
        own_tree = None
        if keeper is not None:
            own_tree = context.checkpoint.tree(name, keeper)
            is_the_only_one = len(context.checkpoint.entries[name].groups) == 1
            if is_the_only_one or tensor_names(own_tree, name).issuperset(self._live.names):
                return own_tree
        wanted = _member_names(self._live_tree, name)
        if self._keep_own:
            wanted |= _member_names(own_tree, name)
        context.claimed |= wanted
        return context.merge(context.variants(name), name, wanted, context.settle)

    def _part_to_restore(self, tree: Any) -> Any:
        """A pipeline stage must not read the rest of a model that was saved whole."""
        items = None if self._keep_own else members(tree, self._name)
        if items is None:
            return tree
        return {key: item for _, key, item in items if type(key) is str and key in self._value}

    def _must_fit(self, name: str, target: Leaf) -> bool:
        return isinstance(target, Sharded) or not self._resizable(name)

    def _place_tensor(self, name: str, tag: str) -> Any:
        """Plan the read of one stored tensor. Returns what stands for it in the restored value."""
        context = self._context
        target = self._unmatched.pop(name, None)
        live = self._live.originals.get(name, target)
        if target is not None and self._must_fit(name, target):
            context.fill(name, target, tag)
            return live

        copy = context.copy(name, tag)
        if isinstance(live, Tensor) and live.requires_grad and live.is_leaf and context.fits(live, copy):
            context.filler.add(name, copy, as_leaf(live))  # An optimizer may hold this very tensor.
            return live
        array = self._live.arrays.get(name)
        if array is not None and not self._resizable(name) and _can_fill(array, copy):
            context.filler.add(name, copy, torch.from_numpy(array))
            return array
        return _with_gradients(self._new_tensor(name, copy, tag, live), tag)

    def _new_tensor(self, name: str, copy: Copy, tag: str, live: Leaf | None) -> Any:
        """A DTensor if one was saved and its owner shows how to spread it, or else a tensor beside `live`."""
        context = self._context
        if isinstance(tag, Tag) and tag.placements:
            dtensor = _allocate_among(self._dtensors(), copy.shape, context.dtype(copy), tag.placements)
            if dtensor is not None:
                context.fill(name, as_leaf(dtensor), tag)
                return dtensor
        if not isinstance(live, Tensor) or tag == "ndarray":
            return context.fresh(name, copy, tag)
        # One of another shape on the host, such as `torch.empty(0)`, only keeps a place until training fills it.
        is_placeholder = live.is_cpu and live.shape != copy.shape
        return context.fresh(name, copy, tag, None if is_placeholder else live.device)


def tensor_names(tree: Any, name: str) -> set[str]:
    """The names of the tensors that a stored tree refers to."""
    names: set[str] = set()
    Decoder(lambda name, _: names.add(name)).decode(tree, name)
    return names


def _member_names(tree: Any, name: str) -> set[str]:
    """The names of all that the dicts in a tree hold."""
    names = set()
    for child, _, item in members(tree, name) or ():
        names.add(child)
        names |= _member_names(item, child)
    return names


def _can_fill(array: np.ndarray[Any, Any], copy: Copy) -> bool:
    fits = (array.shape, array.dtype.name) == (copy.shape, copy.dtype)
    return fits and array.dtype.isnative and array.flags.writeable and min(array.strides, default=0) >= 0


def _with_gradients(tensor: Any, tag: str) -> Any:
    """Make a new tensor take gradients if the saved one did. An object may train it just as it is given it."""
    if not (isinstance(tag, Tag) and tag.trained):
        return tensor
    with torch.inference_mode(False):
        return torch.nn.Parameter(tensor) if tag.trained == "parameter" else tensor.detach().requires_grad_()


@torch.inference_mode(False)  # Training could not change what is made in that mode.
def _allocate_among(
    dtensors: Sequence[Any], shape: tuple[int, ...], dtype: torch.dtype, placements: list[int | str]
) -> Tensor | None:
    """Room for what was a DTensor, going by those that its owner holds now. `None` if they do not tell."""
    same_shape = [other for other in dtensors if other.shape == shape]
    same_placements = [other for other in same_shape if describe_placements(other) == placements]
    if templates := same_placements or same_shape:
        return torch.empty_like(templates[0].detach(), dtype=dtype)
    beside = next((other for other in dtensors if other.device_mesh.ndim == len(placements)), None)
    if beside is None:
        return None
    from torch.distributed import tensor as dtensor

    spread = [dtensor.Shard(how) if isinstance(how, int) else dtensor.Replicate() for how in placements]
    return empty_dtensor(shape, dtype, spread, beside)
