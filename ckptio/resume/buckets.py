"""The order of the gradients in DDP's buckets.

DDP makes its first step with buckets in one order, and all later ones in the order in which the gradients came.
From three ranks on, a gradient's place decides in which order its terms are added. So a resumed run, whose next
step is DDP's first again, would round differently, unless DDP has been shown the order before.
"""

import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ckptio.resume.portable import Place
from ckptio.resume.randomness import BUCKETS, RandomState


class RandomStateAndBuckets(RandomState):
    """The hidden entry: what decides a run's bits without being anybody's state."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        super().__init__()
        self._modules = [found for module in modules for found in module.modules()]

    def capture(self, place: Place) -> dict[str, Any]:
        state = super().capture(place)
        if wrappers := self._wrappers(start=False):
            state[BUCKETS] = [_order(wrapper) for wrapper in wrappers]
        return state

    def plan_restore(
        self, place: Place, saved: Mapping[int, Any], saved_world_size: int
    ) -> Callable[[], None]:
        restore_random = super().plan_restore(place, saved, saved_world_size)
        orders = saved[place.rank].get(BUCKETS, []) if saved_world_size == place.world_size else []

        def apply() -> None:
            for wrapper, order in zip(self._wrappers(start=True) if orders else (), orders, strict=False):
                _rehearse(wrapper, [int(index) for index in order.split()])
            restore_random()

        return apply

    def _wrappers(self, start: bool) -> list[DistributedDataParallel]:
        return [found for module in self._modules if _rebuilds(found := _inner(module, start))]


def _inner(module: nn.Module, start: bool) -> Any:
    """The DDP that `replicate` makes for a module at its first forward pass, or with `start` now."""
    composable = sys.modules.get("torch.distributed._composable.replicate")
    if composable is None or not isinstance(module, composable.DDP):
        return module
    state = composable.replicate.state(module)
    if start and not state.has_initialized:
        state.lazy_init()
    return getattr(state, "_ddp", None)


def _rebuilds(module: Any) -> bool:
    return (
        isinstance(module, DistributedDataParallel)
        and module.process_group.size() > 2
        and hasattr(module, "reducer")
        and not (module.find_unused_parameters or module.static_graph or module._use_python_reducer)
    )


def _order(wrapper: Any) -> str:
    """The parameters' positions, or nothing before the first backward pass. DDP tells them only to its log."""
    key = "rebuilt_per_bucket_param_indices"
    if not wrapper._get_ddp_logging_data().get(key):
        wrapper.logger.set_runtime_stats_and_log()
    logged = wrapper._get_ddp_logging_data()
    return " ".join(
        re.findall(r"\d+", logged.get(key) or logged.get("prev_iteration_grad_ready_order_indices", ""))
    )


def _rehearse(wrapper: Any, order: list[int]) -> None:
    """Reduce gradients of zero in that order. Hooks would take them for real ones, so they rule it out."""
    parameters, sparse = wrapper._build_params_for_reducer()
    hooked = wrapper._comm_hooks or any(
        p._backward_hooks or p._post_accumulate_grad_hooks or hasattr(p, "_in_backward_optimizers")
        for p in parameters
    )
    if hooked or any(sparse) or sorted(order) != list(range(len(parameters))) or wrapper._has_rebuilt_buckets:
        return
    if not wrapper.reducer._rebuild_buckets():  # It does so by itself if it has made a step.
        kept = [parameter.grad for parameter in parameters]
        wrapper.reducer.prepare_for_forward()
        wrapper.reducer.prepare_for_backward([])
        with torch.enable_grad():
            for index in order:
                parameters[index].grad = None
                parameters[index].backward(torch.zeros_like(parameters[index]))
        for parameter, gradient in zip(parameters, kept, strict=True):
            parameter.grad = gradient
        wrapper.reducer._rebuild_buckets()
    wrapper._has_rebuilt_buckets = True
