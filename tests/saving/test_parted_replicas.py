"""Replicas that differ at a save each get their own values back, whoever vouched for them."""

import random

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP

import ckptio
from ckptio.loading import broadcast
from ckptio.tensors import fingerprint
from ckptio.tensors.shards import Sharded
from harness.ranks import outcomes, run
from tests.support.training import assert_same, build, rank, train


def _local(state):
    """The tensors that this rank holds of the parameters and their moments."""
    optimizer = getattr(state["optimizer"], "optim", state["optimizer"])
    tensors = list(state["model"].parameters())
    for parameter in optimizer.param_groups[0]["params"]:
        moments = optimizer.state.get(parameter, {})
        tensors += [moments[key] for key in ("exp_avg", "exp_avg_sq") if key in moments]
    return [(t.detach().to_local() if isinstance(t, DTensor) else t.detach()) for t in tensors]


def _values(state):
    return [tensor.clone() for tensor in _local(state)]


def _part_and_agree(url, layout, first):
    """Replicas differ at the odd steps. Gives what this rank held at each save."""
    state, held = build(layout), {}
    train(state, range(2))
    equal = _values(state)
    with ckptio.Checkpointer(url, state, background=False) as checkpointer:
        for step in range(first, 5):
            for at, (tensor, value) in enumerate(zip(_local(state), equal, strict=True)):
                tensor.copy_(value)
                # At step 1 the last rank strays in some tensors, and at step 3 every rank in all.
                if step == 3 or (step == 1 and at % 2 and rank() == torch.distributed.get_world_size() - 1):
                    tensor[tensor != 0] += rank() + 1  # FSDP1's padding is zero, and is not stored.
            checkpointer.save(step)
            held[step] = _values(state)
    return held


def _load_each(url, layout, steps):
    state, held = build(layout), {}
    for step in steps:
        ckptio.load(url, state, step=step)
        held[step] = _values(state)
    return held


@pytest.mark.exhaustive(but=["2-", "3-", "4-hsdp"])
@pytest.mark.parametrize(
    ("world", "layout", "first"),
    [
        (3, "ddp", 0),
        (2, "ddp", 1),
        (2, "zero", 0),
        (4, "hsdp", 0),
        (4, "fsdp2+tp", 1),
        (4, "fsdp1-hybrid", 0),
    ],
)
def test_each_rank_gets_its_own_back_as_replicas_part_and_agree_again(url, world, layout, first):
    held = run(world, _part_and_agree, url, layout, first)
    assert_same(run(world, _load_each, url, layout, range(first, 5)), held)
    sizes = {info.step: info.size for info in ckptio.list_checkpoints(url)}
    assert sizes[2] == sizes[4] < sizes[1] <= sizes[3]
    assert not any(isinstance(value, ckptio.ByRank) for value in ckptio.load(url, step=4)["model"].values())


def test_replicas_that_differed_are_refused_at_another_world_size_until_they_agree(url):
    held = run(2, _part_and_agree, url, "ddp", 3)
    assert_same(run(1, _load_each, url, "plain", [4])[0][4], held[0][4])
    with pytest.raises(ckptio.StateMismatchError, match="differed between the ranks"):
        run(1, _load_each, url, "plain", [3])


@pytest.mark.parametrize(
    ("world", "saved", "live"), [(2, "ddp", "fsdp2"), (2, "ddp", "fsdp1"), (4, "hsdp", "fsdp2")]
)
def test_replicas_that_differed_are_not_mixed_into_the_shards_of_another_layout(url, world, saved, live):
    run(world, _part_and_agree, url, saved, 3)
    run(world, _load_each, url, live, [4])
    for outcome in outcomes(world, _load_each, url, live, [3]):
        assert isinstance(outcome, ckptio.StateMismatchError) and "in this layout" in str(outcome)


class Momentum(torch.optim.Optimizer):
    """Not torch's own, so that nothing is known of its state."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            moment = self.state[parameter].setdefault("exp_avg", torch.zeros_like(parameter))
            parameter.sub_(moment.lerp_(parameter.grad, 0.1))


def _with_noisy_moments(url, stop):
    torch.manual_seed(0)
    model = build("hsdp")["model"]
    state = {"model": model, "optimizer": Momentum(model.parameters())}
    with ckptio.Checkpointer(url, state, background=False) as checkpointer:
        for _ in range(checkpointer.resume(), stop):
            model(torch.randn(3, 7)).square().mean().backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
            _local(state)[-1].add_(rank())
        checkpointer.save(stop)
    return _values(state)


def test_another_optimizers_dtensors_stay_dtensors_when_their_replicas_differ(url):
    expected = run(4, _with_noisy_moments, url / "whole", 2)
    run(4, _with_noisy_moments, url / "cut", 1)
    assert_same(run(4, _with_noisy_moments, url / "cut", 2), expected)


def _wide(url, change):
    broadcast.WORTH_FROM = 1 << 20
    torch.manual_seed(0)
    model = DDP(nn.Sequential(nn.Embedding(9000, 300), nn.Linear(300, 300)))
    table, linear = model.module[0].weight.detach(), model.module[1].weight.detach()
    with ckptio.Checkpointer(url, {"model": model}) as checkpointer:
        if not checkpointer.resume():
            checkpointer.save(1)
            if change == "one row":
                table[4321] += rank()
            else:
                linear += rank()
                table[0, 1] += rank()  # No sample has this element.
            checkpointer.save(2)
    return [table, linear]


@pytest.mark.parametrize("change", ["one row", "one element, beside another tensor"])
def test_a_small_change_in_a_wide_model_is_seen(url, change):
    held = run(2, _wide, url, change, nodes=2)
    assert not torch.equal(held[0][0], held[1][0])
    assert_same(run(2, _wide, url, change, nodes=2), held)


def _lopsided(url):
    region = ((rank() // 2,), (1,))
    shard = Sharded(torch.float32, (2,), 0, (region,), (torch.full((1,), float(rank())),))
    with ckptio.Checkpointer(url, {"shard": shard}, background=False) as checkpointer:
        checkpointer.save(1)


def test_replicas_that_differ_and_are_no_whole_tensors_are_refused(url):
    for outcome in outcomes(3, _lopsided, url):
        assert isinstance(outcome, ckptio.StateMismatchError) and "no whole tensors" in str(outcome)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.complex128])
def test_a_sample_sees_every_row_and_no_stride(monkeypatch, dtype):
    monkeypatch.setattr(fingerprint, "_SMALL_TOTAL", 0)
    draw = random.Random(0)
    for shape in [(70_000, 1), (30_000, 3), (2000, 40), (300, 1021), (33, 4100), (90, 100, 3, 3)]:
        tensor = torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
        digest = fingerprint.digest_sample([tensor])
        assert fingerprint.digest_sample([tensor.transpose(0, 1).contiguous().transpose(0, 1)]) == digest
        for row in (0, -1, *draw.sample(range(shape[0]), 5)):
            changed = tensor.clone()
            changed[row] = 2
            assert fingerprint.digest_sample([changed]) != digest
