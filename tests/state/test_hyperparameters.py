"""A script is edited between a save and the resume. Each `job` builds everything anew, as a restart does."""

import logging
import math
from argparse import Namespace
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lrs

import ckptio
from harness.ranks import outcomes, run
from tests.support.training import assert_same


def cosine_by_closure(optimizer, length):
    config = Namespace(length=length, started=object())
    return lrs.LambdaLR(optimizer, lambda step: (1 + math.cos(math.pi * step / config.length)) / 2)


def _linear(step, *, length):
    return 1 - step / length


def warm_then_cosine(optimizer, length):
    phases = [lrs.LinearLR(optimizer, 0.1, total_iters=3), lrs.CosineAnnealingLR(optimizer, length)]
    return lrs.SequentialLR(optimizer, phases, [3])


class Staircase:
    """Not one of torch's: it has settings, values that follow from them, and a count."""

    def __init__(self, optimizer, length):
        self.optimizer, self.length, self.half, self.count = optimizer, length, length // 4, 0
        self.peaks = [group["lr"] for group in optimizer.param_groups]

    def step(self):
        self.count += 1
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak / 2 ** (self.count // self.half)

    def state_dict(self):
        return {key: value for key, value in vars(self).items() if key != "optimizer"}

    def load_state_dict(self, state):
        vars(self).update(state)


SCHEDULES = {
    "cosine": lrs.CosineAnnealingLR,
    "steps": lambda optimizer, length: lrs.MultiStepLR(optimizer, [length // 5, length // 2]),
    "one cycle": lambda optimizer, length: lrs.OneCycleLR(optimizer, optimizer.defaults["lr"], length),
    "closure": cosine_by_closure,
    "partial": lambda optimizer, length: lrs.LambdaLR(optimizer, partial(_linear, length=length)),
    "sequential": warm_then_cosine,
    "chained": lambda optimizer, length: lrs.ChainedScheduler(
        [lrs.ExponentialLR(optimizer, 0.9), lrs.StepLR(optimizer, length // 5)]
    ),
}


def build(lr=0.1, decay=0.01, bias_decay=0.0, schedule="cosine", length=20, kind=torch.optim.AdamW):
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": bias_decay}]
    state = {"model": model, "optimizer": kind(groups, lr=lr, weight_decay=decay)}
    if schedule:
        state["scheduler"] = SCHEDULES.get(schedule, schedule)(state["optimizer"], length)
    return state


def train(state, steps):
    """The rate of each step."""
    rates = []
    for _ in range(steps):
        rates.append(float(state["optimizer"].param_groups[0]["lr"]))
        state["model"](torch.ones(3)).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        if "scheduler" in state:
            state["scheduler"].step()
    return rates


def job(url, until, mode=None, skip=(), **script):
    state = build(**script)
    with ckptio.Checkpointer(url, state, background=False, hyperparameters=mode) as ckpt:
        rates = train(state, until - ckpt.resume(skip=skip))
        ckpt.save(until)
    return state, rates


def straight(until, **script):
    state = build(**script)
    return state, train(state, until)


def weights(state):
    return state["model"].state_dict()


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ({"lr": 0.05}, "lr of group 0 of 'optimizer' was 0.1 and is now 0.05"),
        ({"decay": 0.2}, "weight_decay of group 0 of 'optimizer' was 0.01 and is now 0.2"),
        ({"bias_decay": 0.01}, "weight_decay of group 1 of 'optimizer' was 0.0 and is now 0.01"),
        ({"length": 40}, "T_max of 'scheduler' was 20 and is now 40"),
        ({"schedule": "partial"}, "class of 'scheduler' was 'CosineAnnealingLR' and is now 'LambdaLR'"),
    ],
)
def test_an_edit_is_refused_by_default_and_changes_nothing(url, edit, named):
    job(url, 6)
    state = build(**edit)
    with (
        ckptio.Checkpointer(url, state, background=False) as ckpt,
        pytest.raises(ckptio.StateMismatchError, match="`hyperparameters: script`") as refusal,
    ):
        ckpt.resume()
    assert named in str(refusal.value)
    assert_same(weights(state), weights(build()))


@pytest.mark.parametrize("schedule", [*SCHEDULES, Staircase])
def test_the_length_of_any_schedule_is_a_setting(url, schedule):
    job(url, 6, schedule=schedule)
    with pytest.raises(ckptio.StateMismatchError, match="hyperparameters"):
        job(url, 12, schedule=schedule, length=40)


@pytest.mark.parametrize("mode", ["match", "script", "checkpoint"])
@pytest.mark.parametrize("schedule", [*SCHEDULES, Staircase, None])
def test_an_unedited_script_is_exact_in_every_mode(url, mode, schedule):
    for until in (2, 6, 12):
        state, _ = job(url, until, mode, schedule=schedule)
    assert_same(weights(state), weights(straight(12, schedule=schedule)[0]))


@pytest.mark.parametrize("edit", [{"lr": 0.03}, {"length": 40}])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_script_takes_the_new_schedule_at_the_saved_position(url, schedule, edit):
    job(url, 6, schedule=schedule)
    _, rates = job(url, 9, "script", schedule=schedule, **edit)
    # The edit is now the run's own, so the default accepts it.
    _, later = job(url, 12, schedule=schedule, **edit)
    assert rates + later == straight(12, schedule=schedule, **edit)[1][6:]


@pytest.mark.parametrize("new", ["partial", "sequential", "one cycle"])
def test_script_takes_another_class_of_scheduler(url, new):
    job(url, 6)
    assert job(url, 12, "script", schedule=new)[1] == straight(12, schedule=new)[1][6:]


def test_script_keeps_the_moments(url):
    reference, _ = job(url, 6, schedule=None)
    state, _ = job(url, 12, "script", schedule=None, lr=0.03, decay=0.2)
    reference["optimizer"].param_groups[0].update(lr=0.03, weight_decay=0.2)
    reference["optimizer"].param_groups[1].update(lr=0.03)
    train(reference, 6)
    assert_same(weights(state), weights(reference))


def test_script_gives_another_librarys_scheduler_its_new_settings_and_its_old_count(url):
    job(url, 6, schedule=Staircase)
    _, rates = job(url, 12, "script", schedule=Staircase, lr=0.4, length=40)
    assert rates[1:] == straight(12, schedule=Staircase, lr=0.4, length=40)[1][7:]


def test_script_keeps_what_a_plateau_has_cut(url):
    def plateau_job(mode, lr, patience):
        state = build(
            lr=lr, schedule=lambda optimizer, _: lrs.ReduceLROnPlateau(optimizer, patience=patience)
        )
        with ckptio.Checkpointer(url, state, background=False, hyperparameters=mode) as ckpt:
            if not ckpt.resume():
                for loss in (1.0, 2.0):
                    state["scheduler"].step(loss)
                ckpt.save(2)
        return state["optimizer"].param_groups[0]["lr"], state["scheduler"].patience, state["scheduler"].best

    assert plateau_job(None, 0.1, 0) == (pytest.approx(0.01), 0, 1.0)
    assert plateau_job("script", 0.5, 3) == (pytest.approx(0.05), 3, 1.0)


def test_checkpoint_keeps_the_saved_settings_and_does_not_forget_the_edit(url):
    edit = {"lr": 0.03, "decay": 0.2, "length": 40}
    job(url, 6)
    state, _ = job(url, 12, "checkpoint", **edit)
    assert_same(weights(state), weights(straight(12)[0]))
    with pytest.raises(ckptio.StateMismatchError, match="T_max"):
        job(url, 13, **edit)
    assert job(url, 13)[1] == straight(13)[1][12:]


@pytest.mark.parametrize("edit", [{"length": 40}, {"schedule": "cosine"}])
def test_checkpoint_refuses_what_it_cannot_bring_back(url, edit):
    job(url, 6, schedule="closure")
    with pytest.raises(ckptio.StateMismatchError, match="cannot bring back"):
        job(url, 12, "checkpoint", **{"schedule": "closure", **edit})


def test_a_skipped_scheduler_begins_again_with_its_own_rate(url):
    job(url, 19)
    assert (
        job(url, 22, skip=["scheduler"], length=8)[1] + job(url, 25, skip=["scheduler"], length=8)[1]
        == (straight(6, length=8)[1])
    )


@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize("schedule", [*SCHEDULES, Staircase, None])
def test_a_checkpointer_that_was_built_in_mid_run_refuses_nothing(url, schedule, resumes):
    state = build(schedule=schedule)
    train(state, 4)
    state["optimizer"].param_groups[0]["weight_decay"] = 0.5  # As a schedule by hand would.
    with ckptio.Checkpointer(url, state, background=False) as ckpt:
        assert not resumes or ckpt.resume() == 0
        train(state, 2)
        ckpt.save(6)
    resumed, _ = job(url, 12, schedule=schedule)
    train(state, 6)
    assert_same(weights(resumed), weights(state))


def test_plain_sgd_that_was_decayed_by_hand_before_the_checkpointer_is_not_refused(url):
    state = build(schedule=None, kind=torch.optim.SGD)
    train(state, 2)
    state["optimizer"].param_groups[0]["lr"] = 0.01
    with ckptio.Checkpointer(url, state, background=False) as ckpt:
        train(state, 1)
        ckpt.save(3)
    assert job(url, 4, schedule=None, kind=torch.optim.SGD)[1] == [0.01]


def test_a_job_that_never_resumed_has_its_settings_checked_too(url):
    state = build()
    with ckptio.Checkpointer(url, state, background=False) as ckpt:
        train(state, 3)
        ckpt.save(3)
    with pytest.raises(ckptio.StateMismatchError, match="group 1"):
        job(url, 4, bias_decay=0.3)


def test_a_schedule_function_is_never_called_by_ckptio(url):
    calls = []
    schedule = lambda optimizer, _: lrs.LambdaLR(optimizer, lambda step: calls.append(step) or 1.0)  # noqa: E731
    state = build(schedule=schedule)
    with ckptio.Checkpointer(url, state, background=False) as ckpt:
        ckpt.resume()
        ckpt.save(0)
    assert calls == [0, 0]  # Once for each group, by torch.


def test_a_rate_in_a_tensor_is_edited_in_place(url):
    job(url, 6, lr=torch.tensor(0.1), schedule=None)
    rate = torch.tensor(0.03)
    state, _ = job(url, 6, "script", lr=rate, schedule=None)
    assert state["optimizer"].param_groups[0]["lr"].data_ptr() == rate.data_ptr()
    assert rate == torch.tensor(0.03)


def test_another_tools_file_is_checked_by_what_training_leaves_alone(url, tmp_path, caplog):
    state, _ = straight(6)
    torch.save({key: value.state_dict() for key, value in state.items()}, tmp_path / "old.pt")

    def start(mode=None, **edit):
        state = build(**edit)
        options = {"load_path": tmp_path / "old.pt", "hyperparameters": mode}
        with ckptio.Checkpointer(url, state, background=False, **options) as ckpt:
            ckpt.resume()
        return train(state, 3)

    assert start() == start("script") == straight(9)[1][6:]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    for edit in ({"lr": 0.03}, {"length": 40}, {"schedule": "steps"}):
        with pytest.raises(ckptio.StateMismatchError, match="hyperparameters"):
            start(**edit)
        assert start("script", **edit) == straight(9, **edit)[1][6:]
    start(decay=0.2)
    assert "weight_decay of group 0 of 'optimizer' was 0.01 and is now 0.2" in caplog.text


def scaled_job(url, until, decay=0.01):
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    return job(url, until, lr=0.1 * ranks, length=41 // ranks, decay=decay)[1]


@pytest.mark.slow
def test_settings_that_follow_the_number_of_ranks_are_no_edit(url):
    run(2, scaled_job, url, 3)
    assert all(
        isinstance(outcome, ckptio.StateMismatchError) for outcome in outcomes(1, scaled_job, url, 4, 0.3)
    )
    assert scaled_job(url, 6) + scaled_job(url, 9) == straight(9, lr=0.2, length=20)[1][3:]
