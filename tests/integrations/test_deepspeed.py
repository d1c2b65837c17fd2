import os
import signal
import subprocess
import sys

import deepspeed
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader
from torch.utils.dlpack import to_dlpack

import ckptio
from ckptio._compat.copy_on_write import storage_id
from ckptio.state.entries import State
from harness import deepspeed_jobs as jobs
from harness.deepspeed_jobs import cpu_adam, fused_adam
from harness.ranks import CONTEXT, Died, outcomes, run
from tests.integrations import manual, resume_checks
from tests.support.gates import warnings_logged

CONTEXT.set_forkserver_preload(
    [__name__, "torch._dynamo", "ckptio.checkpointer", "ckptio.integrations.deepspeed"]
)
pytestmark = pytest.mark.timeout(300, func_only=True)


def setup_module():
    jobs.compile_cpu_adam()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def recipe(url, stage, options, seed, die_at=None):
    """A training script. Its data and dropout follow `seed` until a checkpoint takes over."""
    engine = jobs.build(stage, seed, **options)
    tokens = torch.arange(5 * jobs.BATCH) % jobs.VOCABULARY
    sampler = torch.utils.data.DistributedSampler(tokens)
    loader = ckptio.resumable(DataLoader(tokens, engine.train_micro_batch_size_per_gpu(), sampler=sampler))
    with ckptio.Checkpointer(url, {"engine": engine, "train": loader}, save_interval=7) as ckpt:
        start = ckpt.resume()
        for epoch in range(loader.epoch, 3):
            sampler.set_epoch(epoch)
            for batch in loader:
                engine.backward(engine(batch))
                updates = engine.is_gradient_accumulation_boundary()
                engine.step()
                if updates:
                    ckpt.maybe_save(engine.global_steps)
                if engine.global_steps == die_at:
                    ckpt.wait()
                    dist.barrier()
                    os.kill(os.getpid(), signal.SIGKILL)
    return start, jobs.everything(engine)


OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
SETUPS = {
    "stage 1": (1, {}),
    "stage 1, fp32 gradients": (1, {"data_types": {"grad_accum_dtype": "fp32"}}),
    "stage 2, accumulation": (2, {"accumulate": 2}),
    "stage 2, fp16": (2, {"precision": "fp16"}),
    "stage 2, fp32, aligned": (2, {"precision": "fp32", "zero": {"parameter_alignment": True}}),
    "stage 2, round robin": (2, {"zero": {"round_robin_gradients": True}}),
    "stage 2, random tracker": (2, {"tracked": True}),
    "stage 2, experts": (2, {"experts": 2}),
    "stage 2, offload": (2, {"zero": OFFLOAD, "optimizer": cpu_adam}),
    "stage 3": (3, {"partition_at_birth": True, "accumulate": 2}),
    "stage 3, fp16, sub-groups": (3, {"precision": "fp16", "zero": {"sub_group_size": 20}}),
    "stage 3, fp32": (3, {"precision": "fp32"}),
    "stage 3, offload": (3, {"zero": OFFLOAD | {"offload_param": {"device": "cpu"}}, "optimizer": cpu_adam}),
    "stage 0, fp32": (0, {"precision": "fp32"}),
    "stage 0, fp16": (0, {"precision": "fp16"}),
    "stage 0, fused": (0, {"optimizer": fused_adam}),
}
COMPILES_A_SECOND_KERNEL = {"stage 0, fused": pytest.mark.slow}


@pytest.mark.exhaustive(
    but=[
        "stage 1]",
        "stage 2, acc",
        "stage 2, fp16",
        "stage 2, experts",
        "stage 2, offload",
        "stage 3]",
        "stage 0, fp32",
        "stage 0, fused",
    ]
)
@pytest.mark.parametrize(
    "setup", [pytest.param(name, marks=COMPILES_A_SECOND_KERNEL.get(name, ())) for name in SETUPS]
)
def test_a_killed_run_ends_like_an_uninterrupted_one(tmp_path, setup):
    stage, options = SETUPS[setup]
    expected = run(2, recipe, tmp_path / "whole", stage, options, 0)
    killed = outcomes(
        2, recipe, tmp_path / "run", stage, options, 0, die_at=9, env={"CKPTIO_GRACE_SECONDS": 1}
    )
    assert Died(-signal.SIGKILL) in killed
    for (start, actual), (_, wanted) in zip(
        run(2, recipe, tmp_path / "run", stage, options, 1), expected, strict=True
    ):
        assert start == 7
        assert_equal(actual, wanted)
    if stage and options.get("precision") == "fp16":
        assert 0 < wanted["steps"][2] < 10, "some steps should overflow, so that the loss scale matters"


def save(url, stage, steps=3, **options):
    engine = jobs.build(stage, **options)
    jobs.train(engine, steps)
    with ckptio.Checkpointer(url, {"engine": engine}, background=False) as ckpt:
        ckpt.save(steps)
    return jobs.everything(engine)


def resume(url, stage, skip=(), **options):
    engine = jobs.build(stage, seed=1, **options)
    with ckptio.Checkpointer(url, {"engine": engine}, background=False) as ckpt:
        ckpt.resume(skip=skip)
    restored = jobs.everything(engine, stepped=False)
    jobs.train(engine, 2)
    return restored, jobs.everything(engine)


@pytest.mark.parametrize(
    ("saver", "loader"),
    [((2, 3), (3, 3)), ((3, 3), (1, 3)), ((2, 2), (3, 1)), ((1, 1), (2, 3)), ((3, 3), (2, 2))],
    ids=str,
)
def test_it_resumes_at_another_world_size_and_stage(tmp_path, saver, loader):
    expected = run(saver[0], save, tmp_path, saver[1], accumulate=2)[0]
    for restored, later in run(loader[0], resume, tmp_path, loader[1]):
        assert_equal(restored, expected)
        assert later["steps"][0] == 5
        assert later["hidden.weight"].isfinite().all()
        assert not later["hidden.weight"].equal(expected["hidden.weight"])


def test_experts_move_between_ranks(tmp_path):
    first, second = run(2, save, tmp_path, 2, experts=2)
    for restored, _ in run(2, resume, tmp_path, 2, experts=1):
        for number, (holder, local) in enumerate([(first, 0), (first, 1), (second, 0), (second, 1)]):
            for kind in ("", "master ", "exp_avg "):
                name = kind + "moe.deepspeed_moe.experts.deepspeed_experts.{}.weight"
                assert_equal(restored[name.format(number)], holder[name.format(local)])


@pytest.mark.parametrize("stage", [2, 3])
def test_whole_weights_need_no_deepspeed_engine(tmp_path, stage):
    expected = run(3, save, tmp_path, stage)[0]
    stored = ckptio.load(tmp_path)["engine"]
    model = jobs.Net().bfloat16()
    assert_equal(stored["module"], {name: expected[name] for name in model.state_dict()})
    assert stored["module"]["head.weight"] is stored["module"]["embedding.weight"]
    for name, master in stored["master"].items():
        assert_equal(master, expected[f"master {name}"])
        assert_equal(stored["optimizer"]["state"][name]["exp_avg"], expected[f"exp_avg {name}"])
    ckptio.load(tmp_path, {"engine": {"module": model}})
    exported = tmp_path / "model.safetensors"
    subprocess.run([sys.executable, "-m", "ckptio", "export", tmp_path, exported, "--untie"], check=True)
    assert_equal(load_file(exported), stored["module"])
    assert_equal(dict(model.state_dict()), stored["module"])


def save_without_collectives(url, stage):
    engine = jobs.build(stage)
    jobs.train(engine, 1)
    with torch.profiler.profile() as profile, ckptio.Checkpointer(url, {"engine": engine}) as ckpt:
        ckpt.save(1)
    with torch.profiler.profile() as control:
        jobs.train(engine, 1)
    return [sum(event.name.startswith("c10d::") for event in found.events()) for found in (profile, control)]


@pytest.mark.parametrize("stage", [1, 3])
def test_a_save_gathers_nothing(tmp_path, stage):
    for saving, training in run(2, save_without_collectives, tmp_path, stage):
        assert saving == 0 < training


def copied_late(stage):
    """For the master and the moments of the first group: whether a save may copy it late, without and with an alias."""
    engine = jobs.build(stage)
    jobs.train(engine, 1)
    master, state = next(iter(engine.basic_optimizer.state.items()))
    tensors = [master, state["exp_avg"], state["exp_avg_sq"]]

    def late():
        deferrable = State({"engine": engine}).capture().deferrable
        return [storage_id(tensor) in deferrable for tensor in tensors]

    alone = late()
    mapping = getattr(engine.module.hidden.weight, "_hp_mapping", None)
    _aliases = (
        master.detach().numpy(),
        to_dlpack(mapping.optim_fragment["exp_avg"] if mapping else tensors[1]),
    )
    return alone, late()


@pytest.mark.parametrize("stage", [2, 3])
def test_masters_and_moments_are_copied_late_unless_something_could_write_past_torch(stage):
    assert run(1, copied_late, stage) == [([True, True, True], [False, False, True])]


def roll_back(url, stage, first):
    engine = jobs.build(stage)
    jobs.train(engine, first)
    with ckptio.Checkpointer(url, {"engine": engine}) as ckpt:
        ckpt.save(first)
        jobs.train(engine, 3)
        expected = jobs.everything(engine)
        jobs.train(engine, 1)
        with torch.no_grad():
            engine(torch.zeros(2, dtype=torch.long))  # Stage 3 is left with gathered parameters.
        ckpt.resume()
        jobs.train(engine, 3)
    assert_equal(jobs.everything(engine), expected)


@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize("stage", [2, 3])
def test_a_live_engine_rolls_back(tmp_path, stage, first):
    run(2, roll_back, tmp_path, stage, first)


def resume_at_each_step(url, options):
    def build(seed):
        return jobs.build(2, seed, zero=OFFLOAD, optimizer=cpu_adam, **options)

    engine, last = build(seed=0), 6
    with ckptio.Checkpointer(url, {"engine": engine}, background=False) as ckpt:
        for step in range(last):
            ckpt.save(step)
            jobs.train(engine, 1)
    expected = jobs.everything(engine)
    for step in reversed(range(last)):
        engine = engine if step % 2 else build(seed=1)
        with ckptio.Checkpointer(url, {"engine": engine}, background=False) as ckpt:
            ckpt.resume(step=step)
        jobs.train(engine, last - step)
        assert_equal(jobs.everything(engine), expected)


CYCLE = {"cycle_min_lr": 0.01, "cycle_max_lr": 0.05, "cycle_first_step_size": 10, "cycle_momentum": True}


@pytest.mark.parametrize(
    "options", [{}, {"scheduler": {"type": "OneCycle", "params": CYCLE}}], ids=["fixed betas", "cycled betas"]
)
def test_the_bias_correction_of_cpu_adam_goes_on_to_the_last_bit(tmp_path, options):
    run(1, resume_at_each_step, tmp_path, options)


def fine_tune(url, stage, how):
    engine = jobs.build(stage, seed=1)
    if how == "module":
        ckptio.load(url, {"engine": {"module": engine.module}})
    else:
        ckptio.load(url, {"engine": engine}, skip=["engine/master", "engine/optimizer", "engine/progress"])
    jobs.train(engine, 1)
    return jobs.weights(engine)


@pytest.mark.parametrize("how", ["module", "skip"])
@pytest.mark.parametrize("stage", [2, 3])
def test_weights_loaded_alone_survive_the_next_step(tmp_path, stage, how):
    expected = run(1, save, tmp_path, 1)[0]
    for tuned in run(2, fine_tune, tmp_path, stage, how):
        torch.testing.assert_close(tuned["embedding.weight"], expected["embedding.weight"], rtol=0, atol=0.06)


def change_an_engine(url):
    engine = jobs.build(2, seed=1)
    before = jobs.weights(engine)
    for change in (
        {"skip": ["*.bias"]},
        {"grow": ["*embedding*"]},
        {"rename": {"engine/module/hid": "engine/module/x"}},
    ):
        with pytest.raises(ckptio.ConfigError, match="is held by an engine"):
            ckptio.load(url, {"engine": engine}, **change)
    assert_equal(jobs.weights(engine), before)
    ckptio.load(url, {"student": engine}, rename={"engine/": "student/"})
    return jobs.everything(engine, stepped=False)


def test_an_engine_is_renamed_as_a_whole_and_not_changed_in_part(tmp_path):
    expected = run(1, save, tmp_path, 2)[0]
    assert_equal(run(1, change_an_engine, tmp_path)[0], expected)


def serve(url, copy):
    engine = jobs.build(3, seed=1, optimizer=None, scheduler={})
    with torch.no_grad():
        engine(torch.zeros(2, dtype=torch.long))
    ckptio.load(url, {"engine": engine})
    with ckptio.Checkpointer(copy, {"model": engine.module}, background=False) as ckpt:
        ckpt.save(0)
    return jobs.weights(engine)


def test_an_engine_without_an_optimizer_and_its_bare_module(tmp_path):
    expected = run(1, save, tmp_path / "run", 2)[0]
    for loaded in run(2, serve, tmp_path / "run", tmp_path / "copy"):
        assert_equal(loaded, {name: expected[name] for name in loaded})
    assert_equal(dict(ckptio.load(tmp_path / "copy")["model"]), loaded)


def pipeline(url, stages, load):
    jobs.join()
    torch.manual_seed(load)
    layers = [deepspeed.pipe.LayerSpec(nn.Linear, 5, 5) for _ in range(4)]
    model = deepspeed.PipelineModule(layers, stages, loss_fn=nn.MSELoss(), partition_method="uniform")
    engine = jobs.initialize(model, 1, "fp32", accumulate=2)
    with ckptio.Checkpointer(url, {"engine": engine}, background=False) as ckpt:
        if not ckpt.resume():
            batch = torch.rand(engine.train_micro_batch_size_per_gpu(), 5)
            for _ in range(2):
                engine.train_batch(iter([(batch, batch)] * 2))
            ckpt.save(2)
    return jobs.everything(engine)


def test_pipeline_stages_join(tmp_path):
    first, second = run(2, pipeline, tmp_path, 2, False)
    for restored in run(2, pipeline, tmp_path, 1, True):
        assert_equal(restored, first | second)


def save_on_rank_0(url):
    engine = jobs.build(3)
    ckpt = ckptio.Checkpointer(url, {"engine": engine}, background=False)
    ckpt._world.main.timeout = 1  # As an option, it would also cover the start, which must succeed.
    jobs.train(engine, 1)
    message = None
    if dist.get_rank() == 0:
        with pytest.raises(ckptio.CoordinationError) as raised:
            ckpt.save(1)
        message = str(raised.value)
    jobs.train(engine, 1)
    return message, engine.global_steps


def test_a_save_on_rank_0_alone_is_named_and_training_goes_on(tmp_path):
    (message, steps), other = outcomes(2, save_on_rank_0, tmp_path)
    assert "Rank 1 did not reach save(1)" in message
    assert "`if rank == 0`" in message
    assert (steps, other) == (2, (None, 2))
    assert ckptio.list_checkpoints(tmp_path) == []


def misuse(url, how):
    engine = jobs.build(2, accumulate=2)
    jobs.train(engine, 1)
    state = {"engine": engine}
    if how == "half a step":
        engine.backward(engine(torch.zeros(2, dtype=torch.long)))
        engine.step()
    elif how == "optimizer":
        state["optimizer"] = engine.optimizer
    elif how == "offloaded":
        engine.offload_states(["hp_params"], pin_memory=False)
    else:
        flat = engine.optimizer.single_partition_of_fp32_groups[0]
        engine.basic_optimizer.state[flat]["factor"] = torch.ones(3)
    with ckptio.Checkpointer(url, state, background=False) as ckpt:
        ckpt.save(1)


@pytest.mark.parametrize(
    ("how", "text"),
    [
        ("half a step", "after 1 of the micro-batches"),
        ("optimizer", "Put the engine there"),
        ("offloaded", "reload_states()"),
        ("factored", "'factor' of AdamW does not have one value for each element"),
    ],
)
def test_what_cannot_be_resumed_is_refused(tmp_path, how, text):
    for error in outcomes(2, misuse, tmp_path, how):
        assert isinstance(error, ckptio.CheckpointError), error
        assert text in str(error)
    assert ckptio.list_checkpoints(tmp_path) == []


def test_another_model_is_refused_with_its_keys(tmp_path):
    run(1, save, tmp_path, 3)
    for error in outcomes(2, resume, tmp_path, 2, experts=1):
        assert isinstance(error, ckptio.StateMismatchError)
        assert "engine/module/moe.deepspeed_moe.gate.wg.weight" in str(error)


def example(folder, seed, epochs):
    jobs.join()
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000},
    }
    given = {"model": manual.Regression(seed), "config": config, "loader": manual.loader(), "epochs": epochs}
    return jobs.weights(manual.execute(manual.examples("deepspeed", folder)[0], **given)["engine"])


def test_the_manuals_examples(tmp_path):
    trained = manual.check_example(2, example, tmp_path, [2, 4])[0]
    _, loading = manual.examples("deepspeed", tmp_path / "twice")
    loaded = manual.execute(loading, ckptio=ckptio, model=manual.Regression(2))
    assert_equal([dict(loaded["weights"]), dict(loaded["model"].state_dict())], [trained, trained])
    [command] = manual.examples("deepspeed", tmp_path / "twice", "console")
    subprocess.run([sys.executable, "-m", *command.split()], cwd=tmp_path, check=True)
    assert_equal(load_file(tmp_path / "model.safetensors"), trained)


def test_the_manuals_example_passes_check_resume(tmp_path):
    resume_checks.check_passes(example, tmp_path, start=2)


def without_private_names(url):
    engine, messages = jobs.build(2), warnings_logged()
    jobs.train(engine, 1)
    expected = jobs.everything(engine)
    del engine._is_gradient_accumulation_boundary, engine._unmanaged_backward_count
    relink = engine.optimizer._relink_hp_params_optimizer_state
    del type(engine.optimizer)._relink_hp_params_optimizer_state
    deepspeed.utils.safe_get_full_fp32_param = lambda parameter: parameter.renamed
    with ckptio.Checkpointer(url, {"engine": engine}, background=False) as ckpt:
        ckpt.save(1)
        assert ckpt.resume() == 1 and "safe_get_full_optimizer_state" in messages[0]
        engine.optimizer._relink_hp_params_optimizer_state = relink  # The comparison needs it.
        assert_equal(jobs.everything(engine), expected)
        engine.managed_gradient_accumulation = lambda: False
        with pytest.raises(ckptio.CheckpointError, match="has no `_unmanaged_backward_count`"):
            ckpt.save(2)
    with pytest.raises(ckptio.CheckpointError, match="Put the engine in `state`"):
        ckptio.load(url, {"engine": {"module": engine.module}})


def test_a_missing_private_name_costs_only_its_feature(tmp_path):
    run(1, without_private_names, tmp_path)


def diverge(url, stage):
    engine = jobs.build(stage)
    jobs.train(engine, 1)
    with ckptio.Checkpointer(url, {"engine": engine}, background=False, keep_last=1) as ckpt:
        ckpt.save(1)
        weight = engine.module.hidden.weight
        getattr(weight, "ds_tensor", weight).detach().view(-1)[0] = torch.nan
        return ckpt.save(2).result().diverged, ckpt.resume()


@pytest.mark.parametrize("stage", [2, 3])
def test_the_last_checkpoint_before_a_nan_is_resumed(tmp_path, stage):
    assert run(2, diverge, tmp_path, stage) == [(True, 1)] * 2


def steps_on_the_model_itself():
    engine = jobs.build(0, precision="fp32")
    jobs.train(engine, 1)
    engine.zero_grad()
    deferrable = State({"engine": engine}).capture().deferrable
    return bool(deferrable), [storage_id(parameter) in deferrable for parameter in engine.parameters()]


def test_parameters_that_have_no_masters_are_copied_at_once():
    ((moments_wait, parameters_wait),) = run(1, steps_on_the_model_itself)
    assert moments_wait and not any(parameters_wait)


def every_micro_batch(url):
    engine = jobs.build(2, accumulate=3)
    with ckptio.Checkpointer(url, {"engine": engine}, background=False, save_interval=2) as ckpt:
        for number in range(1, 7):
            engine.backward(engine(torch.zeros(2, dtype=torch.long)))
            engine.step()
            ckpt.maybe_save(number)


def test_a_save_that_is_due_inside_a_step_waits_for_its_end(tmp_path):
    run(2, every_micro_batch, tmp_path)
    assert [info.step for info in ckptio.list_checkpoints(tmp_path)] == [3, 6]


def with_warm_up(url, stage, length, until, decay=0.01, **options):
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.05, "warmup_num_steps": length}}
    optimizer = lambda groups: torch.optim.AdamW(groups, weight_decay=decay)  # noqa: E731
    engine = jobs.build(stage, scheduler=scheduler, optimizer=optimizer)
    with ckptio.Checkpointer(url, {"engine": engine}, background=False, **options) as ckpt:
        jobs.train(engine, until - ckpt.resume())
        ckpt.save(until)
    return engine.get_lr(), engine.basic_optimizer.param_groups[0]["weight_decay"]


@pytest.mark.parametrize("stage", [2, 3])
def test_an_edited_config_is_refused_or_taken(tmp_path, stage):
    url = tmp_path / "run"
    run(1, with_warm_up, url, stage, 20, 4)
    (refusal,) = outcomes(1, with_warm_up, url, stage, 40, 4, decay=0.2)
    assert "warmup_num_steps of 'engine/scheduler' was 20 and is now 40" in str(refusal)
    assert "weight_decay of group 0 of 'engine/optimizer' was 0.01 and is now 0.2" in str(refusal)
    edited = run(1, with_warm_up, url, stage, 40, 4, decay=0.2, hyperparameters="script")
    assert edited == run(1, with_warm_up, tmp_path / "straight", stage, 40, 4, decay=0.2)
