"""Loops of other shapes: a trainer's callback, no optimizer, a compiled model, a checkpointer for each save."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import ckptio
from ckptio.integrations.callback import CheckpointCallback
from tests.check.forked import check_forked

pytestmark = pytest.mark.slow


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1))
    return model, torch.optim.Adam(model.parameters()), DataLoader(torch.randn(400, 4), 4, shuffle=True)


def update(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


def _trainer(url, keeps_adopted):
    model, optimizer, loader = build()
    callback = CheckpointCallback(url)
    callback.entries.update(model=model, optimizer=optimizer)
    adopted = callback.loaders.adopt("train", loader)
    callback.open_checkpointer()
    start = callback.resumed.step if callback.resume() else 0
    for step, batch in enumerate(adopted if keeps_adopted else loader, start + 1):
        update(model, optimizer, batch)
        callback.save_if_due(step)


def test_a_callback_passes_unless_it_drops_what_adopt_returns(url):
    assert not check_forked(_trainer, str(url), True).faults
    (fault,) = check_forked(_trainer, str(url), False).faults
    assert (fault.kind, fault.entry) == ("batches", "data") and "loaders.adopt()" in fault.cause


class Warmup:
    def __init__(self):
        self.steps = 0

    def __call__(self, optimizer, *_):
        self.steps += 1
        optimizer.param_groups[0]["lr"] = self.steps / 1000


def _hidden_counter_and_short_loader(url):
    model, optimizer, _ = build()
    model.eval()
    optimizer.register_step_post_hook(Warmup())
    loader = DataLoader(torch.randn(24, 4), 4, shuffle=True)
    with ckptio.Checkpointer(url, {"model": model, "optimizer": optimizer}) as ckpt:
        step = ckpt.resume()
        while True:
            for batch in loader:
                update(model, optimizer, batch)
                step += 1
                ckpt.save(step)


def test_a_new_epoch_is_not_taken_for_a_prefetcher_and_a_counter_in_a_hook_is_named(url):
    batches, rate = check_forked(_hidden_counter_and_short_loader, str(url)).faults
    assert "No loader is in `state`" in batches.cause
    assert rate.kind == "learning-rate" and "'Warmup.steps'" in rate.cause


def _by_hand(url, saves_momentum):
    weights, momentum = torch.ones(4), torch.zeros(4)
    state = {"weights": weights, "momentum": momentum} if saves_momentum else {"weights": weights}
    with ckptio.Checkpointer(url, state, save_interval=100) as ckpt:
        for step in range(ckpt.resume() + 1, 100):
            weights -= momentum.lerp_(torch.randn(4), 0.1)
            ckpt.maybe_save(step)


def test_a_loop_with_no_optimizer_is_judged_by_its_state(url):
    assert not check_forked(_by_hand, str(url), True).faults
    (fault,) = check_forked(_by_hand, str(url), False).faults
    assert (fault.kind, fault.step, fault.entry) == ("result", 4, "weights")


def _with_masters(url, optimizer_class):
    """As under ZeRO: the optimizer trains copies of the weights, and they are lost with it."""
    model, _, loader = build()
    masters = [parameter.detach().clone() for parameter in model.parameters()]
    optimizer = optimizer_class(masters)
    train = ckptio.resumable(loader)
    with ckptio.Checkpointer(url, {"model": model, "train": train}) as ckpt:
        for step, batch in enumerate(train, ckpt.resume() + 1):
            gradients = torch.autograd.grad(model(batch).square().mean(), list(model.parameters()))
            for master, gradient in zip(masters, gradients, strict=True):
                master.grad = gradient
            optimizer.step()
            with torch.no_grad():
                torch._foreach_copy_(list(model.parameters()), masters)
            ckpt.save(step)


@pytest.mark.exhaustive(but=["Adam"])
@pytest.mark.parametrize(
    ("optimizer_class", "kind"), [(torch.optim.Adam, "optimizer"), (torch.optim.SGD, "weights")]
)
def test_a_missing_optimizer_with_master_weights_is_named(url, optimizer_class, kind):
    fault, *_ = check_forked(_with_masters, str(url), optimizer_class, steps=2).faults
    assert (fault.kind, fault.step) == (kind, 4)
    assert "optimizer" in fault.cause and "master" in fault.cause


def _compiled(url):
    model, optimizer, loader = build()
    train = ckptio.resumable(loader)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with ckptio.Checkpointer(url, {"model": compiled, "optimizer": optimizer, "train": train}) as ckpt:
        for step, batch in enumerate(train, ckpt.resume() + 1):
            update(compiled, optimizer, batch)
            ckpt.save(step)


def _one_for_each_save(url):
    model, optimizer, loader = build()
    state = {"model": model, "optimizer": optimizer, "train": ckptio.resumable(loader)}
    with ckptio.Checkpointer(url, state) as ckpt:
        start = ckpt.resume()
    for step, batch in enumerate(state["train"], start + 1):
        update(model, optimizer, batch)
        with ckptio.Checkpointer(url, state) as ckpt:
            ckpt.save(step)


@pytest.mark.exhaustive(but=["_one_for"])
@pytest.mark.parametrize("script", [_compiled, _one_for_each_save])
def test_a_right_loop_passes(url, script):
    verdict = check_forked(script, str(url))
    assert not verdict.faults and (verdict.saved_step, verdict.last_step) == (3, 8)
