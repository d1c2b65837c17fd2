"""The order of the gradients in DDP's buckets.

DDP makes its first step with buckets in one order, and all later ones in the order in which the gradients came.
From three ranks on, a gradient's place decides in which order its terms are added. So a resumed run, whose next
step is DDP's first again, would round differently, unless DDP has been shown the order before.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ckptio.resume.late_ddp import Restart, replication
from ckptio.resume.portable import Place
from ckptio.resume.randomness import BUCKETS, LATE_BUCKETS, RandomState


class RandomStateAndBuckets(RandomState):
    """The hidden entry: what decides a run's bits without being anybody's state."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        super().__init__()
        self.restored: set[int] = set()
        """The ids of the modules' tensors that the checkpoint fills."""
        everything = [found for module in modules for found in module.modules()]
        self._wrappers = list(filter(_rebuilds, everything))
        self._replications = list(filter(None, map(replication, everything)))

    def capture(self, place: Place) -> dict[str, Any]:
        state = super().capture(place)
        if self._wrappers:
            state[BUCKETS] = [_order(wrapper) for wrapper in self._wrappers]
        if self._replications:
            state[LATE_BUCKETS] = [_late_order(record) for record in self._replications]
        return state

    def plan_restore(
        self, place: Place, saved: Mapping[int, Any], saved_world_size: int
    ) -> Callable[[], None]:
        restore_random = super().plan_restore(place, saved, saved_world_size)
        own = saved[place.rank] if saved_world_size == place.world_size else {}

        def apply() -> None:
            for wrapper, order in zip(self._wrappers, own.get(BUCKETS, ()), strict=False):
                _rehearse(wrapper, order)
            for record in self._replications:
                vars(record).pop("lazy_init", None)  # An earlier resume's.
            for record, order in zip(self._replications, own.get(LATE_BUCKETS, ()), strict=False):
                if order is not None and record.has_initialized:
                    _rehearse(record._ddp, order)
                elif order is not None:
                    record.lazy_init = Restart(record, self.restored, order, _rehearse)
            restore_random()

        return apply


def _late_order(record: Any) -> str | None:
    """`None` if the run has not built its DDP yet."""
    if isinstance(record.lazy_init, Restart):
        return record.lazy_init.order
    if not record.has_initialized:
        return None
    return _order(record._ddp) if _rebuilds(record._ddp) else ""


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


def _rehearse(wrapper: Any, positions: str) -> None:
    """Reduce gradients of zero in that order. Hooks would take them for real ones, so they rule it out."""
    if not _rebuilds(wrapper):
        return
    order = [int(index) for index in positions.split()]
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
