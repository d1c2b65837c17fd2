"""What an earlier job, or an earlier part of the script, has left must not spoil the resumed run."""

from math import inf, nan

import pytest
import torch
from torch import nn

import ckptio
from ckptio.operating.rollback import roll_back
from ckptio.store.run import Run
from harness.ranks import run
from tests.support.training import assert_same


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.1)}


def backward(state, step, factor=1.0):
    (state["model"](torch.arange(3.0) + step).square().sum() * factor).backward()


def job(url, until, *, window=1, zeroes=True, trial=False, bad=(None, nan), skip=(), **options):
    state = build()
    if trial:
        backward(state, 100)
    with ckptio.Checkpointer(url, state, background=False, save_interval=2, **options) as ckpt:
        start = ckpt.resume(skip=skip)
        for step in range(start + 1, until + 1):
            backward(state, step, bad[1] if step == bad[0] else 1.0)
            if step % window == 0:
                state["optimizer"].step()
                if zeroes:
                    state["optimizer"].zero_grad()
            ckpt.save(step) if step == until else ckpt.maybe_save(step)
    return start, state["model"].state_dict()


@pytest.mark.parametrize("loop", [{"trial": True}, {"zeroes": False}], ids=str)
def test_gradients_are_as_the_saved_run_had_them(url, loop):
    for until in (2, 3, 6):
        _, weights = job(url, until, **loop)
    assert_same(weights, job(url.with_name("straight"), 6, **loop)[1])


def test_gradients_that_the_script_sets_once_stay(url):
    def fixed(url, until):
        state = build()
        backward(state, 1)
        with ckptio.Checkpointer(url, state, background=False) as ckpt:
            for _ in range(ckpt.resume(), until):
                state["optimizer"].step()
            ckpt.save(until)
        return state["model"].state_dict()

    fixed(url, 2)
    assert_same(fixed(url, 5), fixed(url.with_name("straight"), 5))


@pytest.mark.parametrize("rolls_back", [False, True])
def test_the_gradients_that_made_training_diverge_do_not_do_it_again(url, caplog, rolls_back):
    job(url, 10, window=3, bad=(4, nan), keep_last=1)
    if rolls_back:
        roll_back(Run(url), 4)
    start, weights = job(url, 10, window=3)
    assert start == 4
    assert all(weight.isfinite().all() for weight in weights.values())
    assert "start from zero" in caplog.text


def test_infinite_gradients_come_back_if_training_has_not_diverged(url):
    job(url, 4, window=3, bad=(4, inf))
    state = build()
    with ckptio.Checkpointer(url, state, background=False) as ckpt:
        ckpt.resume()
    assert state["model"].bias.grad.isinf().all()


def diverge_and_restart(url):
    tuning = {"load_path": url.with_name("base"), "skip": ["optimizer"], "keep_last": 2}
    job(tuning["load_path"], 2)
    job(url, 9, bad=(3, nan), **tuning)
    restarts = [job(url, until, **tuning) for until in (4, 6)]
    return restarts, job(url.with_name("straight"), 6, **tuning)[1]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_that_diverged_before_its_first_checkpoint_starts_from_load_path_again(url, ranks):
    for (first, second), straight in run(ranks, diverge_and_restart, url):
        assert (first[0], second[0]) == (2, 4)
        assert_same(second[1], straight)


def test_a_checkpointer_for_each_save_notices_nan_too(url):
    state = build()
    for step in range(1, 7):
        backward(state, step, nan if step == 3 else 1.0)
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        with ckptio.Checkpointer(url, state, background=False, keep_last=2) as ckpt:
            ckpt.save(step)
    assert job(url, 0)[0] == 2
