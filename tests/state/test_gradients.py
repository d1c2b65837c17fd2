"""Saves in the middle of a window of gradient accumulation."""

import os
import signal
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ckptio
from harness.ranks import outcomes, run
from tests.support.training import assert_same, build, gather, rank, steps

WINDOW = 3


def micro_step(state, number, no_sync):
    """Ranks see different batches, so their gradients differ until they are averaged."""
    model, is_last = state["model"], (number + 1) % WINDOW == 0
    batch = torch.randn(6, 7, generator=torch.Generator().manual_seed(number * 10 + rank()))
    if no_sync and hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(is_last)
    with model.no_sync() if no_sync and not is_last and hasattr(model, "no_sync") else nullcontext():
        model(batch).square().mean().backward()
    if is_last:
        state["optimizer"].step()
        state["optimizer"].zero_grad()


def job(url, layout, no_sync, until, **options):
    torch.manual_seed(0)
    state = build(layout)
    with ckptio.Checkpointer(url, state, background=False, **options) as ckpt:
        for number in range(ckpt.resume(), until):
            micro_step(state, number, no_sync)
            if options:
                ckpt.maybe_save(number + 1)
        if not options:
            ckpt.save(until)
    return gather(state) if until % WINDOW == 0 else None


def interrupted_and_straight(url, layout, no_sync):
    job(url, layout, no_sync, 4)
    job(url, layout, no_sync, 5)
    return job(url, layout, no_sync, 9), job(url.with_name("straight"), layout, no_sync, 9)


def test_a_save_inside_a_window_resumes_exactly_in_a_new_process(url):
    run(1, job, url, "plain", False, 5)
    assert_same(
        run(1, job, url, "plain", False, 9), run(1, job, url.with_name("straight"), "plain", False, 9)
    )


@pytest.mark.exhaustive(but=["ddp", "zero", "fsdp2-True", "fsdp1-False"])
@pytest.mark.parametrize(
    ("layout", "no_sync"),
    [
        ("ddp", False),
        ("ddp", True),
        ("zero", True),
        ("fsdp2", False),
        ("fsdp2", True),
        ("tp", False),
        ("fsdp1", False),
        ("fsdp1-flat", False),
    ],
)
def test_each_rank_gets_its_own_gradients_back(url, layout, no_sync):
    for resumed, straight in run(2, interrupted_and_straight, url, layout, no_sync):
        assert_same(resumed, straight)


def gradients_after(url, until):
    state = build("plain")
    if until:
        state["model"] = DDP(state["model"])
    with ckptio.Checkpointer(url, state, background=False) as ckpt:
        ckpt.resume()
        if until:
            micro_step(state, 0, no_sync=True)
            ckpt.save(1)
    return torch.cat([parameter.grad.flatten() for parameter in state["model"].parameters()])


@pytest.mark.parametrize("world", [1, 3])
def test_at_another_world_size_the_average_of_the_gradients_is_kept(url, world):
    before = torch.stack(run(2, gradients_after, url, 1))
    after = torch.stack(run(world, gradients_after, url, 0))
    assert not torch.equal(*before)
    torch.testing.assert_close(after.mean(0), before.mean(0))


def test_gradients_that_cannot_be_stored_put_an_interval_off_and_refuse_a_save(url):
    run(2, job, url, "fsdp1", True, 9, save_interval=4)
    assert steps(url) == [6, 9]
    for outcome in outcomes(2, job, url, "fsdp1", True, 10):
        assert isinstance(outcome, ckptio.CheckpointError)
        assert "middle of this accumulation window" in str(outcome)


def job_that_counts_from_zero(url, signal_at=None, **options):
    """The usual loop, whose `enumerate` begins again at a restart."""
    torch.manual_seed(0)
    state = build("ddp" if torch.distributed.is_initialized() else "plain")
    with ckptio.Checkpointer(url, state, background=False, **options) as ckpt:
        for count, number in enumerate(range(ckpt.resume(), 12)):
            batch = torch.randn(6, 7, generator=torch.Generator().manual_seed(number))
            state["model"](batch).square().mean().backward()
            if (count + 1) % WINDOW == 0:
                state["optimizer"].step()
                state["optimizer"].zero_grad()
            if number == signal_at and rank() == 0:
                os.kill(os.getpid(), signal.SIGTERM)
            ckpt.maybe_save(number + 1)
    return gather(state)


@pytest.mark.parametrize("world", [1, 2])
def test_a_signal_waits_for_the_end_of_the_window(url, world):
    for outcome in outcomes(world, job_that_counts_from_zero, url, signal_at=3, save_interval=100):
        assert outcome.code == 128 + signal.SIGTERM
    assert steps(url) == [6]
    resumed = run(world, job_that_counts_from_zero, url, save_interval=100)
    assert_same(resumed, run(world, job_that_counts_from_zero, url.with_name("straight"), save_interval=100))


def test_a_time_interval_saves_at_the_ends_of_windows(url):
    job_that_counts_from_zero(url, save_interval="0.001ms")
    assert steps(url) == [3, 6, 9, 12]


def zero_first(parts, number):
    parts["optimizer"].zero_grad()
    parts["model"](torch.full((4,), float(number))).sum().backward()
    parts["optimizer"].step()


def zero_in_place(parts, number):
    """The second layer gets a gradient of zero at odd steps, on which Adam still steps."""
    layers = parts["model"][: 1 + (number + 1) % 2]
    layers(torch.full((4,), float(number))).sum().backward()
    parts["optimizer"].step()
    parts["optimizer"].zero_grad(set_to_none=False)


def never_zero(parts, number):
    parts["model"](torch.full((4,), float(number))).sum().backward()
    parts["optimizer"].step()


def adversarial(parts, number):
    """The generator's backward pass leaves gradients on the critic, which its next step uses."""
    generator, critic = parts["model"]
    noise = torch.full((4,), float(number))
    critic(generator(noise).detach()).sum().backward()
    parts["critic"].step()
    parts["critic"].zero_grad()
    (-critic(generator(noise)).sum()).backward()
    parts["optimizer"].step()
    parts["optimizer"].zero_grad()


def sparse_window(parts, number):
    parts["table"](torch.tensor([number % 5])).square().sum().backward()
    if number % 2:
        parts["sparse"].step()
        parts["sparse"].zero_grad()


def loop(url, step, until, **options):
    torch.manual_seed(0)
    model, table = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), nn.Embedding(5, 2, sparse=True)
    parts = {
        "model": model,
        "table": table,
        "optimizer": torch.optim.Adam((model[0] if step is adversarial else model).parameters(), 0.1),
        "sparse": torch.optim.SparseAdam(table.parameters(), 0.1),
    }
    if step is adversarial:
        parts["critic"] = torch.optim.Adam(model[1].parameters(), 0.1)
    with ckptio.Checkpointer(url, parts, background=False, **options) as ckpt:
        for number in range(ckpt.resume(), until):
            step(parts, number)
            ckpt.maybe_save(number + 1)
    return model.state_dict() | table.state_dict()


@pytest.mark.parametrize("step", [zero_first, zero_in_place, never_zero, adversarial, sparse_window])
def test_loops_that_always_have_gradients_are_exact(url, step):
    loop(url, step, 3, save_interval=3)
    assert_same(
        loop(url, step, 8, save_interval=3), loop(url.with_name("straight"), step, 8, save_interval=3)
    )


def test_a_loop_that_always_has_gradients_still_saves_by_the_clock(url):
    loop(url, adversarial, 3, save_interval="0.001ms")
    assert steps(url) == [1, 2, 3]


@pytest.mark.parametrize("step", [zero_first, zero_in_place])
def test_gradients_that_are_used_up_are_not_stored(url, step):
    loop(url, step, 3, save_interval=3)
    (info,) = ckptio.list_checkpoints(url)
    assert info.size == 4 * (25 * 3 + 4 + 10)  # The weights, Adam's moments and counts, and the table.


def size_with_bucket_views(url):
    model = DDP(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), gradient_as_bucket_view=True)
    parts = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    with ckptio.Checkpointer(url, parts, background=False) as ckpt:
        for number in range(4):
            zero_first(parts, number)
        return ckpt.save(4).result().size


def test_ddps_bucket_views_are_not_stored(url):
    assert run(2, size_with_bucket_views, url) == [100, 100]


def test_going_back_drops_the_gradients_of_the_window_that_is_left(url):
    state = build("plain")
    with ckptio.Checkpointer(url, state, background=False) as ckpt:
        ckpt.save(0)
        micro_step(state, 0, no_sync=False)
        ckpt.resume()
    assert all(parameter.grad is None for parameter in state["model"].parameters())


def test_a_new_optimizer_gets_none_of_the_old_ones_gradients(url):
    job(url, "plain", False, 4)
    state = build("plain")
    with ckptio.Checkpointer(url, state, background=False) as ckpt:
        ckpt.resume(skip=["optimizer"])
    assert all(parameter.grad is None for parameter in state["model"].parameters())
    assert ckptio.load(url).keys() == {"model", "optimizer", "scheduler"}
