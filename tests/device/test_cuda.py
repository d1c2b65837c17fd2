"""The CUDA paths. `make gpu` runs these and the GPU benchmark."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import ckptio
from harness.ranks import run
from tests.device.support import gpus_with_context, save_before_and_after_parting
from tests.support.gpus import own_gpu
from tests.support.training import assert_same, own_agent, rank

pytestmark = pytest.mark.gpu


def _round_trip(url, background):
    def make():
        return {
            "large": torch.randn(5000, 9000, device=own_gpu()),
            "transposed": torch.randn(3000, 700, device="cuda").t(),
            "narrow": [
                torch.randn(33, device="cuda").to(t)
                for t in (torch.bfloat16, torch.float8_e4m3fn, torch.bool)
            ],
            "small": [torch.randn((), device="cuda"), torch.empty(0, 3, device="cuda"), torch.randn(4)],
        }

    saved, live = make(), make()
    with ckptio.Checkpointer(url, saved, background=background) as checkpointer:
        checkpointer.save(1)
    assert_same(ckptio.load(url), saved)
    assert_same(ckptio.load(url, live), saved)


@pytest.mark.parametrize("background", [True, False])
def test_cuda_tensors_round_trip(url, background):
    run(1, _round_trip, url, background)


def _queued_work(url, background):
    weight = torch.zeros(1 << 24, device=own_gpu())
    with (
        ckptio.Checkpointer(url, {"w": weight}, background=background) as c,
        torch.cuda.stream(torch.cuda.Stream()),
    ):
        torch.cuda.synchronize()
        for step in (1, 2):
            torch.cuda._sleep(200_000_000)
            weight.fill_(step)
            c.save(step)
            weight.fill_(-1)
        c.wait()
        torch.cuda._sleep(200_000_000)
        weight.fill_(-2)
        assert c.resume(step=1) == 1 and weight.eq(1).all()
    assert ckptio.load(url, step=2)["w"].eq(2).all()


@pytest.mark.parametrize("background", [True, False])
def test_copies_are_ordered_with_the_work_on_the_current_stream(url, background):
    run(1, _queued_work, url, background)


def _train(url, stop, options):
    torch.manual_seed(os.getpid() if url and ckptio.list_checkpoints(url) else 0)
    model = nn.Sequential(nn.Linear(3000, 3000), nn.Dropout(0.5)).to(own_gpu())
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    checkpointer = url and ckptio.Checkpointer(url, {"model": model, "optimizer": optimizer})
    for step in range(checkpointer.resume() if url else 0, stop):
        optimizer.zero_grad()
        model(torch.randn(8, 3000, device="cuda")).square().mean().backward()
        optimizer.step()
        if url and step == 1:
            checkpointer.save(2)
            if stop == 3:  # This run is thrown away, so it may spoil its state.
                torch._foreach_zero_([state["exp_avg"] for state in optimizer.state.values()])
    if url:
        checkpointer.close()
    return {name: value.cpu() for name, value in model.state_dict().items()}


@pytest.mark.exhaustive(but=["{'fused", "{'capt"])
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
def test_a_run_with_dropout_continues_exactly(url, options):
    run(1, _train, url, 3, options)
    assert_same(run(1, _train, url, 5, options), run(1, _train, None, 5, options))


def _two_ranks(url):
    device = own_gpu()
    mesh = torch.distributed.DeviceMesh.from_group(dist.group.WORLD, "cuda")
    rows = DTensor.from_local(torch.full((2000, 4000), float(rank()), device=device), mesh, [Shard(0)])
    columns = DTensor.from_local(torch.empty(4000, 2000, device=device), mesh, [Shard(1)])
    with ckptio.Checkpointer(url, {"w": rows}) as checkpointer:
        checkpointer.save(1).result()
        assert rank() or "libcuda" not in Path(f"/proc/{own_agent().pid}/maps").read_text()
    ckptio.load(url, {"w": columns})
    assert [half.mean().item() for half in columns.to_local().chunk(2)] == [0, 1]
    assert gpus_with_context() == [device.index]


def test_shards_move_and_nobody_touches_another_device(url):
    run(2, _two_ranks, url)


def _alike_at_first(url):
    torch.manual_seed(0)
    weight = torch.randn(3000, 1000).to(own_gpu())
    return save_before_and_after_parting(url, weight)


def test_replicas_are_stored_once_until_they_differ(url):
    assert run(2, _alike_at_first, url) == [([1, 2], 0), ([1, 2], 1)]


def _over_nccl(url, stop):
    """FSDP2 with a GPU for each rank, in a group of its own beside the default one."""
    device = own_gpu()
    mesh = torch.distributed.DeviceMesh.from_group(dist.new_group(backend="nccl"), "cuda")
    torch.manual_seed(0)
    model = fully_shard(nn.Linear(1001, 1001).to(device), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    with ckptio.Checkpointer(url, {"model": model, "optimizer": optimizer}) as checkpointer:
        for _ in range(checkpointer.resume(), stop):
            optimizer.zero_grad()
            model(torch.randn(4, 1001, device=device) + rank()).square().mean().backward()
            optimizer.step()
        checkpointer.save(stop)
    return model.weight.to_local().detach().cpu()


@pytest.mark.nccl
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_fsdp2_over_nccl_continues_exactly(url):
    run(2, _over_nccl, url / "cut", 2)
    assert_same(run(2, _over_nccl, url / "cut", 4), run(2, _over_nccl, url / "whole", 4))
