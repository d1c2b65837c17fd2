"""Restore the gradients that `pending` has stored, by the names of their parameters."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckptio.format.names import escape
from ckptio.format.records import Copy
from ckptio.format.values import Decoder
from ckptio.log import log
from ckptio.state.entries import GRADIENTS, State
from ckptio.state.gradients import fsdp
from ckptio.state.gradients.accumulation import GraphedGradients, is_pending, mark_restored
from ckptio.state.load_context import LoadContext
from ckptio.state.parameters import all_parameters, named_parameters
from ckptio.store.catalog import last_save
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.tensors.finite import is_finite
from ckptio.tensors.shards import as_leaf, is_dtensor


def plan_restore(context: LoadContext, state: State, *, wanted: bool, keeps_used: bool) -> Callable[[], None]:
    """Plan to replace the present gradients with the saved ones, or with none if those are not `wanted`.

    The present ones belong to the run that the resume leaves, or to a trial pass before it. With `keeps_used`, the
    saved run still had used gradients. Its loop then sees to those, or relies on them, so the used ones here stay.
    """
    plan = _GradientPlan(context, state) if wanted and GRADIENTS in context.checkpoint.entries else None

    def apply() -> None:
        present = {id(parameter): parameter.grad for parameter, _ in plan.gradients} if plan else {}
        _drop_gradients(state, keeps_used=keeps_used)
        fsdp.set_unreduced(state, plan.unreduced if plan else {})
        if plan is None:
            return
        restored = list(plan.unreduced.values())
        for parameter, read in plan.gradients:
            gradient = _within(present[id(parameter)], read())
            parameter.grad = gradient
            mark_restored(gradient)
            restored.append(gradient)
        _zero_what_diverged(restored, context.checkpoint)

    return apply


def _drop_gradients(state: State, *, keeps_used: bool) -> None:
    """One that a CUDA graph may write to must stay where it is, and is zeroed instead."""
    dropped = [
        (parameter, gradient)
        for parameter in all_parameters(state)
        if (gradient := parameter.grad) is not None and (is_pending(gradient) or not keeps_used)
    ]
    graphed = GraphedGradients(gradient for _, gradient in dropped)
    staying = set(map(id, graphed.gradients))
    for parameter, gradient in dropped:
        if id(gradient) in staying:
            gradient.detach().zero_()
        else:
            parameter.grad = None
    graphed.stamp()


def _within(present: Tensor | None, restored: Tensor) -> Tensor:
    """On a GPU, a restored gradient goes into the present one if it can, since a CUDA graph may write to that."""
    if present is None or present.is_cpu or not (type(present) is type(restored) is Tensor):
        return restored
    are_alike = (present.shape, present.dtype) == (restored.shape, restored.dtype)
    if not are_alike or present.is_sparse or restored.is_sparse or present.requires_grad:
        return restored
    return present.copy_(restored)


def _zero_what_diverged(gradients: list[Any], checkpoint: Checkpoint) -> None:
    """The last checkpoint before the weights turned NaN may hold the gradients that did it.

    In a run that has not diverged they stay: a GradScaler expects to find them.
    """
    local = (gradient.to_local() if is_dtensor(gradient) else gradient for gradient in gradients)
    spoilt = [part for part in local if not is_finite(part.coalesce().values() if part.is_sparse else part)]
    if not spoilt or checkpoint.commit.diverged:
        return
    last = last_save(checkpoint.run)
    if last and last.diverged:
        log.warning("The gradients in %s already held NaN or infinity, so they start from zero.", checkpoint)
        for part in spoilt:
            part.detach().zero_()


@dataclass
class _StoredGradients:
    """The entry of the gradients, by parameter name. `pending._by_name` says what the parts mean."""

    pending: dict[str, Any] = field(default_factory=dict)
    """Trees, like the next."""
    unreduced: dict[str, Any] = field(default_factory=dict)
    partial: dict[str, list[int]] = field(default_factory=dict)
    zero: set[str] = field(default_factory=set)


def _read_stored(context: LoadContext) -> _StoredGradients:
    """This rank's own, or at another world size those of all ranks."""
    stored = _StoredGradients()
    decoder = Decoder(lambda name, tag: None)
    for ranks in context.checkpoint.entries[GRADIENTS].groups:
        if context.rank in ranks or not context.same_world:
            tree = context.checkpoint.tree(GRADIENTS, ranks[0])
            stored.pending.update(tree["pending"])
            stored.unreduced.update(tree["unreduced"])
            stored.partial.update(decoder.decode(tree["partial"], GRADIENTS))
            stored.zero.update(decoder.decode(tree["zero"], GRADIENTS))
    return stored


class _PlannedGradient(NamedTuple):
    parameter: Tensor
    read: Callable[[], Tensor]
    """Gives the gradient, once the load has filled its tensors."""


class _GradientPlan:
    """Making it allocates the gradients and asks the load to fill them. No parameter gets its own yet."""

    def __init__(self, context: LoadContext, state: State) -> None:
        self.gradients: list[_PlannedGradient] = []
        self.unreduced: dict[int, Tensor] = {}
        """For FSDP2, by the id of the sharded parameter."""
        self._context = context
        stored = _read_stored(context)
        for name, parameter in named_parameters(state).items():
            if name in stored.unreduced:
                self.unreduced[id(parameter)] = self._read_own(_tensor_name("unreduced", name), parameter)
            if name in stored.partial:
                self._plan_partial(_tensor_name("pending", name), parameter, stored.partial[name])
            elif name in stored.pending:
                self._plan_pending(_tensor_name("pending", name), parameter, stored.pending[name])
            elif name in stored.zero:
                self._give(parameter, _zeros_like(parameter, parameter.dtype))

    def _give(self, parameter: Tensor, gradient: Tensor) -> None:
        self.gradients.append(_PlannedGradient(parameter, lambda: gradient))

    def _read_own(self, name: str, parameter: Tensor) -> Tensor:
        """Read a tensor that means something only to the rank that saved it."""
        context = self._context
        if not context.same_world:
            raise context.no_value(GRADIENTS)
        tensor: Tensor = context.fresh(name, context.copy(name), device=parameter.device)
        return tensor

    def _plan_partial(self, name: str, parameter: Any, dimensions: list[int]) -> None:
        """A DTensor that has yet to be summed over these dimensions of its mesh."""
        from torch.distributed.tensor import DTensor, Partial

        local = self._read_own(name, parameter)
        placements = [
            Partial() if dimension in dimensions else placement
            for dimension, placement in enumerate(parameter.placements)
        ]
        gradient = DTensor.from_local(
            local, parameter.device_mesh, placements, shape=parameter.shape, stride=parameter.stride()
        )
        self._give(parameter, gradient)

    def _plan_pending(self, name: str, parameter: Tensor, tree: Any) -> None:
        context = self._context
        if name not in context.checkpoint.tensors:  # A sparse gradient, which is stored as its parts.
            read = context.decode(tree, name, lambda part, *_: self._read_own(part, parameter))
            self.gradients.append(_PlannedGradient(parameter, read))
            return
        copies = context.checkpoint.copies(name)
        if context.same_world or len(copies) == 1 or is_dtensor(parameter):
            gradient = _zeros_like(parameter, context.dtype(context.copy(name)))
            context.fill(name, as_leaf(gradient))
            self._give(parameter, gradient)
        else:
            self._plan_sum(name, parameter, copies)

    def _plan_sum(self, name: str, parameter: Tensor, copies: list[Copy]) -> None:
        """At another world size, a gradient that the data-parallel ranks had not averaged yet.

        Each new rank takes over some of the old ranks' sums, scaled so that the average stays the same.
        """
        context = self._context
        if any(copy.shape != parameter.shape for copy in copies):
            raise context.no_value(GRADIENTS)
        scale = context.world_size / context.checkpoint.commit.world_size
        terms = []
        for copy in copies:
            if count := sum(rank % context.world_size == context.rank for rank in copy.ranks):
                terms.append((count * scale, context.fresh(name, copy, device=parameter.device)))
        zero = _zeros_like(parameter, context.dtype(copies[0]))
        self.gradients.append(
            _PlannedGradient(parameter, lambda: sum((weight * term for weight, term in terms), zero))
        )


def _tensor_name(part: str, parameter_name: str) -> str:
    return f"{GRADIENTS}/{part}/{escape(parameter_name)}"


@torch.inference_mode(False)  # A backward pass could not add to what is made in that mode.
def _zeros_like(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(parameter.detach(), dtype=dtype)
