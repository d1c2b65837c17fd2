"""Real sizes: GPT-2 across world sizes, and the bound on memory."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import xxhash
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import ckptio
from harness.ranks import run
from tests.support.training import rank


def _gpt2(url, saving):
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
    if dist.is_initialized():
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.transformer.h, model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    with ckptio.Checkpointer(url, {"model": model, "optimizer": optimizer}) as checkpointer:
        if saving:
            tokens = torch.randint(50_000, (1, 16))
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            checkpointer.save(1)
        else:
            assert checkpointer.resume() == 1
    assert model.lm_head.weight is model.transformer.wte.weight
    digests = {}
    for name, parameter in model.named_parameters():
        for key, value in {"weight": parameter, **optimizer.state[parameter]}.items():
            whole = value.full_tensor() if isinstance(value, DTensor) else value
            digests[name, key] = xxhash.xxh3_128_hexdigest(whole.detach().reshape(-1).numpy())
    return digests


@pytest.mark.slow
def test_gpt2_with_adamw_saved_on_two_ranks_loads_on_one_and_three(url):
    saved = run(2, _gpt2, url, True)[0]
    assert len(saved) == 148 * 4
    assert run(1, _gpt2, url, False) == [saved]
    assert run(3, _gpt2, url, False) == [saved] * 3


def _growth(work):
    """How far the peak of resident memory rises above what was resident before, in MiB."""

    def figure(name):
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10

    Path("/proc/self/clear_refs").write_text("5")
    before = figure("VmRSS")
    work()
    return figure("VmHWM") - before


def _bounded(url, side):
    """The worst case for both: the save gathers a transposed tensor, and the load turns rows into columns."""
    mesh = init_device_mesh("cpu", (2,))
    local = torch.full((side, side // 2), rank() + 1, dtype=torch.int32).t()
    with ckptio.Checkpointer(
        url, {"w": DTensor.from_local(local, mesh, [Shard(0)])}, background=False
    ) as checkpointer:
        saving = _growth(lambda: checkpointer.save(1))
    columns = local.t().zero_()
    loading = _growth(lambda: ckptio.load(url, {"w": DTensor.from_local(columns, mesh, [Shard(1)])}))
    assert [(half.min().item(), half.max().item()) for half in columns.chunk(2)] == [(1, 1), (2, 2)]
    return max(saving, loading)


@pytest.mark.exhaustive(but=["12000"])
@pytest.mark.parametrize("side", [12_000, pytest.param(28_000, marks=pytest.mark.slow)])
def test_a_blocking_save_and_a_load_need_a_fixed_amount_of_memory(url, side):
    assert max(run(2, _bounded, url, side)) < 230 < side * side * 2 >> 20
