"""Less usual ways to train continue bit for bit too."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import ckptio
from ckptio.tensors.stream import TensorStream
from harness.ranks import run
from tests.support.training import Net, assert_same, rank


class Model(nn.Module):
    """With `drifting`, its forward pass changes two parameters in a way of each rank's own."""

    def __init__(self, drifting):
        super().__init__()
        self.net, self.wide = Net(range(1)), nn.Sequential(nn.Linear(7, 150), nn.Linear(150, 7))
        self.table = nn.Embedding(50, 7, max_norm=1.0 if drifting else None)
        self.code = nn.Parameter(torch.zeros(7), requires_grad=False) if drifting else None

    def forward(self, x):
        x = self.net(x) + self.table((x[:, 0].abs() * 20).long() % 50)
        if self.code is not None:
            x = x - self.code.data.lerp_(x.detach().mean(0), 0.1)
        return self.wide(x)


class Homemade(torch.optim.Optimizer):
    """Keeps a count under a key that is no parameter, and its moments for the local shards only."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        self.state["count"] = self.state.get("count", torch.zeros(())) + 1
        for parameter in self.param_groups[0]["params"]:
            weight, gradient = (_local(tensor) for tensor in (parameter, parameter.grad))
            moment = self.state[parameter].setdefault("exp_avg", torch.zeros_like(weight))
            weight.sub_(moment.lerp_(gradient, 0.1) / self.state["count"])


def _local(tensor):
    return getattr(tensor, "_local_tensor", tensor)


def _train(url, stop, setup):
    torch.manual_seed(0)
    model = Model(drifting="drifting" in setup)
    if "ddp" in setup:
        model = DDP(model)
    if "hook" in setup:
        model.register_comm_hook(None, allreduce_hook)
    if "local steps" in setup:
        model.register_comm_hook(None, noop_hook)
    if "replicate" in setup:
        replicate(model)
    if "compiled" in setup:
        model = torch.compile(model, backend="eager")
    if "fsdp1" in setup:
        model = FSDP(model, device_id=torch.device("cpu"))
    if "fsdp2" in setup:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = (Homemade if "homemade" in setup else torch.optim.AdamW)(model.parameters())
    if "evaluation" in setup:
        with torch.no_grad():
            model(torch.ones(2, 7))
    with (
        model.no_sync() if "no_sync" in setup else nullcontext(),
        ckptio.Checkpointer(url, {"model": model, "optimizer": optimizer}, background=False) as checkpointer,
    ):
        with torch.inference_mode() if "inference" in setup else nullcontext():
            start = checkpointer.resume()
        for step in range(start, stop):
            optimizer.zero_grad()
            batch = torch.randn(4, 7, generator=torch.Generator().manual_seed(10 * step + rank()))
            model(batch).square().mean().backward()
            optimizer.step()
        checkpointer.save(stop)
    return [_local(parameter).detach() for parameter in model.parameters()]


@pytest.mark.exhaustive(but=["2-ddp", "2-fsdp1", "2-homemade", "2-replicate", "3-ddp", "3-replicate]"])
@pytest.mark.parametrize(
    ("world", "setup"),
    [
        (1, "homemade"),
        (1, "resume in inference mode"),
        (3, "ddp, resumed in inference mode"),
        (2, "homemade under fsdp2"),
        (2, "fsdp1 after an evaluation"),
        (2, "ddp with drifting parameters"),
        (2, "ddp with a hook"),
        (3, "replicate"),
        (2, "replicate with drifting parameters"),
        (3, "replicate after an evaluation"),
        (2, "compiled replicate with drifting parameters"),
        (2, "ddp with local steps"),
        (2, "ddp inside no_sync"),
    ],
)
def test_a_run_continues_exactly(url, world, setup):
    expected = run(world, _train, url / "whole", 5, setup)
    run(world, _train, url / "cut", 3, setup)
    assert_same(run(world, _train, url / "cut", 5, setup), expected)


def test_replicate_continues_exactly_from_a_save_right_after_a_resume(url):
    setup = "replicate with drifting parameters"
    expected = run(3, _train, url / "whole", 5, setup)
    for stop in (3, 3, 5):
        found = run(3, _train, url / "cut", stop, setup)
    assert_same(found, expected)


def _replicated(url, forward, skip=()):
    """Each rank builds other weights, and counts on `replicate` to give it rank 0's."""
    torch.manual_seed(rank())
    model, hooked = replicate(nn.Linear(7, 7)), []

    def hook(group, bucket):
        hooked.append(True)
        return allreduce_hook(group, bucket)

    with ckptio.Checkpointer(url, {"model": model}, background=False) as checkpointer:
        step = checkpointer.resume(skip=skip)
        model.register_comm_hook(None, hook)
        if forward:
            model(torch.ones(7)).sum().backward()
            assert hooked
        checkpointer.save(step + 1)
    return model.weight.detach()


@pytest.mark.parametrize(("started", "skip"), [(False, []), (True, ["model"]), (True, [])])
def test_replicate_still_evens_out_what_it_had_not_and_takes_a_late_hook(url, started, skip):
    first = run(3, _replicated, url, started)[0]
    assert_same(run(3, _replicated, url, True, skip), [first] * 3)


def _digested(url, hook):
    model = DDP(nn.Linear(1500, 1500))
    model.register_comm_hook(None, hook)
    with (
        mock.patch.object(
            TensorStream, "digest", autospec=True, side_effect=TensorStream.digest
        ) as digesting,
        ckptio.Checkpointer(url, {"model": model}, background=False) as checkpointer,
    ):
        checkpointer.save(1)
        checkpointer.save(2)
    digested = sum(call.args[0].size for call in digesting.call_args_list)
    return digested > model.module.weight.nbytes / 100


@pytest.mark.parametrize(("hook", "whole"), [(allreduce_hook, False), (noop_hook, True)])
def test_ddps_weights_need_only_a_sample_if_its_hook_averages(url, hook, whole):
    assert run(2, _digested, url, hook) == [whole] * 2
