"""Which of an optimizer's tensors may be copied after `save` has returned."""

from torch import Tensor
from torch.optim import Optimizer

from ckptio.tensors.flatten import Flat
from ckptio.tensors.late import can_wait, storage_id


def offer_for_later(optimizer: Optimizer, flat: Flat) -> None:
    """Mark the state that only torch's own operations can write to, since those respect copy-on-write.

    On CUDA they do not: the `_foreach_` kernels and captured graphs write to the memory as it is.
    """
    flat.optimizers.append(optimizer)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.requires_grad and can_wait(parameter):
                flat.deferrable.add(storage_id(parameter))
            for key, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor) and key != "step" and value.shape == parameter.shape:
                    tensor = getattr(value, "_local_tensor", value)  # A DTensor's shard.
                    if can_wait(tensor):
                        flat.deferrable.add(storage_id(tensor))
