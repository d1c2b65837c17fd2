import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import ckptio
from harness import colossalai_jobs as jobs
from harness.ranks import CONTEXT, Died, outcomes, run
from tests.check.forked import check_forked
from tests.integrations import manual, resume_checks

CONTEXT.set_forkserver_preload([__name__, "torch._dynamo", "ckptio.checkpointer"])

DATA = torch.linspace(-1, 1, 24 * 5).view(24, 5).sin()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def boost(seed, **options):
    torch.manual_seed(seed)
    state = jobs.boost(nn.Sequential(nn.Linear(5, 7), nn.Dropout(0.2), nn.Linear(7, 1)), **options)[1]
    torch.manual_seed(seed + 1 + dist.get_rank())
    return state


def everything(state):
    """Whole weights and moments, by ColossalAI's own gathering."""
    state["model"]._force_wait_all_gather()
    weights = [torch.tensor(parameter.tolist()) for parameter in state["model"].parameters()]
    return weights, state["optimizer"].state_dict()["state"]


def recipe(url, seed, options, die_at=None):
    state = boost(seed, **options)
    sampler = DistributedSampler(DATA)
    loader = ckptio.resumable(DataLoader(DATA, 2, sampler=sampler))
    with ckptio.Checkpointer(url, state | {"train": loader}, save_interval=8) as ckpt:
        start = done = ckpt.resume()
        for epoch in range(loader.epoch, 2):
            sampler.set_epoch(epoch)
            for batch in loader:
                jobs.step(state, batch)
                done += 1
                ckpt.maybe_save(done)
                if done == die_at:
                    ckpt.wait()
                    dist.barrier()
                    os.kill(os.getpid(), signal.SIGKILL)
    return start, everything(state)


@pytest.mark.parametrize(
    "options",
    [{"stage": 1}, {"precision": "fp16"}, {"overlap_allgather": True}, {"master_weights": False}],
    ids=str,
)
def test_a_killed_run_ends_like_an_uninterrupted_one(tmp_path, options):
    expected = run(2, recipe, tmp_path / "whole", 0, options)[0][1]
    killed = outcomes(2, recipe, tmp_path / "run", 0, options, die_at=10, env={"CKPTIO_GRACE_SECONDS": 1})
    assert Died(-signal.SIGKILL) in killed
    for start, found in run(2, recipe, tmp_path / "run", 1, options):
        assert start == 8
        assert_equal(found, expected)
    assert expected[1], "some steps should have updated the weights"


def save_or_resume(url, seed, **options):
    state = boost(seed, **options)
    with ckptio.Checkpointer(url, state, background=False) as ckpt:
        if not ckpt.resume():
            jobs.step(state, DATA)
            ckpt.save(1)
    return everything(state)


def test_it_resumes_at_another_world_size(tmp_path):
    expected = run(2, save_or_resume, tmp_path, 0)[0]
    for found in run(3, save_or_resume, tmp_path, 1):
        assert_equal(found, expected)
    stored = ckptio.load(tmp_path)
    assert_equal(stored["model"]["0.weight"].float(), expected[0][0])
    assert_equal(stored["optimizer"]["master"]["0.weight"].bfloat16(), stored["model"]["0.weight"])


def test_extra_data_parallelism_resumes_without_it(tmp_path):
    expected = run(4, save_or_resume, tmp_path, 0, extra_dp_size=2)[0]
    assert_equal(run(4, save_or_resume, tmp_path, 1, extra_dp_size=2)[3], expected)
    assert_equal(run(2, save_or_resume, tmp_path, 1)[0], expected)


def fine_tune(url):
    state = boost(1)
    ckptio.load(url, {"model": state["model"]})
    jobs.step(state, DATA)
    return everything(state)[0]


def test_weights_loaded_alone_survive_the_next_step(tmp_path):
    expected = run(2, save_or_resume, tmp_path, 0)[0][0]
    torch.testing.assert_close(run(2, fine_tune, tmp_path)[0], expected, rtol=0, atol=0.02)


def without_the_model(url):
    with ckptio.Checkpointer(url, {"optimizer": boost(0)["optimizer"]}, background=False) as ckpt:
        ckpt.save(1)


def with_hybrid_zero(url):
    from colossalai.booster.plugin.hybrid_parallel_plugin import HybridParallelZeroOptimizer

    optimizer = object.__new__(HybridParallelZeroOptimizer)  # Building one needs a GPU.
    optimizer.grad_handles = []
    ckptio.Checkpointer(url, {"optimizer": optimizer})


def with_nvme_offload(url):
    state = boost(0, optimizer="CPUAdam")
    state["optimizer"].optim.nvme_offload_fraction = 0.5  # The option itself needs a compiled package.
    ckptio.Checkpointer(url, state)


def test_what_cannot_be_resumed_is_refused(tmp_path):
    with pytest.raises(ckptio.CheckpointError, match="names from the boosted model"):
        run(2, without_the_model, tmp_path)
    with pytest.raises(ckptio.ConfigError, match="HybridParallelZeroOptimizer, which is not supported"):
        run(1, with_hybrid_zero, tmp_path)
    with pytest.raises(ckptio.ConfigError, match="CPUAdam with NVMe offload"):
        run(2, with_nvme_offload, tmp_path)


def example(folder, seed, epochs):
    [source, _gemini] = manual.examples("colossalai", folder)
    model = manual.Regression(seed)
    given = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "loader": manual.loader()}
    return everything(manual.execute(source, epochs=epochs, **given))


def test_the_manuals_example(tmp_path):
    manual.check_example(2, example, tmp_path, [2, 4, 6, 8])


def test_the_manuals_example_passes_check_resume(tmp_path):
    resume_checks.check_passes(example, tmp_path, ranks=2, start=4)


def without_the_optimizer(url):
    state = boost(0)
    with ckptio.Checkpointer(url, {"model": state["model"]}) as ckpt:
        for number in range(ckpt.resume() + 1, 9):
            state["optimizer"].backward(state["model"](DATA).float().square().mean())
            state["optimizer"].step()
            state["optimizer"].zero_grad()
            ckpt.save(number)


@pytest.mark.exhaustive
def test_check_resume_names_a_missing_optimizer(tmp_path):
    """It holds the master weights, so those differ too."""
    fault, *_ = check_forked(without_the_optimizer, str(tmp_path), ranks=2, steps=2).faults
    assert (fault.kind, fault.step) == ("optimizer", 4)


def without_private_names(url):
    plain, overlapping, scaled = boost(0), boost(0, overlap_allgather=True), boost(0, precision="fp16")
    del type(plain["model"])._force_wait_all_gather
    del scaled["optimizer"].mixed_precision_mixin.grad_scaler._growth_step
    for state, name in ((overlapping, "_force_wait_all_gather"), (scaled, "_growth_step")):
        with (
            pytest.raises(ckptio.CheckpointError, match=f"has no `{name}`"),
            ckptio.Checkpointer(url, state, background=False) as ckpt,
        ):
            ckpt.save(1)
    with ckptio.Checkpointer(url, plain, background=False) as ckpt:
        ckpt.save(1)


def test_a_missing_private_name_costs_only_its_feature(tmp_path):
    run(2, without_private_names, tmp_path)


def accumulate(url, stage):
    state = boost(0, stage=stage)
    with ckptio.Checkpointer(url, state, background=False, save_interval=3) as ckpt:
        for number in range(1, 7):
            state["optimizer"].backward(state["model"](DATA).float().square().mean())
            if number % 2 == 0:
                state["optimizer"].step()
                state["optimizer"].zero_grad()
            ckpt.maybe_save(number)


@pytest.mark.parametrize("stage", [1, 2])
def test_a_save_that_is_due_before_the_step_waits_for_it(tmp_path, stage):
    run(2, accumulate, tmp_path, stage)
    assert [info.step for info in ckptio.list_checkpoints(tmp_path)] == [4, 6]
