"""The states that the benchmarks save and load."""

import torch


class Workload:
    """`state` is what ckptio gets. `tensors` is the same data as the flat dict that peers are fastest with."""

    def __init__(self, tensors=None, model=None, optimizer=None):
        self.model = model
        self.optimizer = optimizer
        self._tensors = tensors
        self.state = {"model": model, "optimizer": optimizer} if model else {"tensors": tensors}

    @property
    def tensors(self):
        if self._tensors is not None:
            return self._tensors
        tensors = {}
        for name, parameter in self.model.named_parameters():
            tensors[name] = parameter.detach()
            tensors.update({f"{name}.{key}": value for key, value in self.optimizer.state[parameter].items()})
        return tensors

    @property
    def size(self):
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def local(self):
        """A workload of this rank's shards."""
        return Workload({name: getattr(t, "_local_tensor", t) for name, t in self.tensors.items()})

    def change(self):
        torch._foreach_add_(list(self.tensors.values()), 1)

    def erase(self):
        torch._foreach_zero_(list(self.tensors.values()))

    def fingerprint(self):
        """A sum of each tensor's bits, to check a load with."""
        integers = {2: torch.int16, 4: torch.int32}
        views = (tensor.view(integers[tensor.element_size()]) for tensor in self.tensors.values())
        return [int(view.sum(dtype=torch.int32)) for view in views]


def noise(*shape, dtype=torch.float32, device="cpu"):
    """Random values, drawn once for a block and repeated: drawing gigabytes would take longer than saving."""
    count = torch.Size(shape).numel()
    block = torch.randn(min(count, 1_000_003), device=device).to(dtype)
    tensor = torch.empty(shape, dtype=dtype, device=device)
    for part in tensor.view(-1).split(len(block)):
        part.copy_(block[: len(part)])
    return tensor


def gpt2_model(device="cpu"):
    """GPT-2 124M with random weights."""
    from transformers import GPT2Config, GPT2Model

    with torch.device("meta"):
        model = GPT2Model(GPT2Config())
    model.to_empty(device=device)
    for parameter in model.parameters():
        parameter.detach().copy_(noise(*parameter.shape, device=device) / 50)
    for buffer in model.buffers():
        buffer.fill_(1)
    return model


def with_adamw(model):
    """A workload of the model and an AdamW that has made one step, and so has its moments."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=next(model.parameters()).is_cpu)
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    return Workload(model=model, optimizer=optimizer)


def equal_tensors(count, elements):
    block = noise(count, elements)
    return Workload({f"layer{number}.weight": row.clone() for number, row in enumerate(block)})


WORKLOADS = {
    "large": lambda: with_adamw(gpt2_model()),
    "many": lambda: equal_tensors(20_000, 4096),
    "tiny": lambda: equal_tensors(16, 16_384),
    "swarm": lambda: equal_tensors(100_000, 256),
    "giant": lambda: Workload({"table": noise(1_000_000, 1000)}),
    "bfloat16": lambda: Workload({f"w{n}": noise(2048, 5461, dtype=torch.bfloat16) for n in range(40)}),
    "transposed": lambda: Workload({f"w{n}": noise(1536, 4000).t() for n in range(24)}),
}
