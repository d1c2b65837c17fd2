"""DeepSpeed with its CUDA accelerator. The ranks talk through gloo."""

from functools import partial

import deepspeed
import pytest
import torch
from torch import nn

import ckptio
from harness import deepspeed_jobs as jobs
from harness.deepspeed_jobs import cpu_adam, fused_adam
from harness.ranks import CONTEXT, run
from tests.integrations.engine_runs import (
    LAST,
    assert_equal,
    check_exact,
    costly_setups,
    on_host,
    snapshots_with_no_room,
)

CONTEXT.set_forkserver_preload(
    [__name__, "torch._dynamo", "ckptio.checkpointer", "ckptio.integrations.deepspeed"]
)
pytestmark = pytest.mark.timeout(300, func_only=True)


def setup_module():
    jobs.compile_cpu_adam()


class Training:
    def __init__(self, setup, seed):
        jobs.use_gpu()
        self.engine = jobs.build(seed=seed, **setup)
        self.state = {"engine": self.engine}

    def train(self, first, stop):
        jobs.train(self.engine, stop - first)

    def everything(self):
        return jobs.everything(self.engine)


OVERLAP = {"overlap_comm": True}
HOST = {"device": "cpu"}
PINNED = {"device": "cpu", "pin_memory": True}
# The scale doubles after each good step, so that overflows come before and after every checkpoint.
FP16 = {"enabled": True, "initial_scale_power": 16, "loss_scale_window": 1, "hysteresis": 1}
DYNAMIC = {"precision": "fp16", "fp16": FP16}
AUTOCAST = {"precision": "fp32", "torch_autocast": {"enabled": True, "dtype": "float16"}}

ON_THE_GPU = {
    "stage 0, fp16": {"stage": 0, "optimizer": fused_adam, **DYNAMIC},
    "stage 1, fp32 gradients": {"stage": 1, "data_types": {"grad_accum_dtype": "fp32"}},
    "stage 1, autocast": {"stage": 1, **AUTOCAST},
    "stage 2, fp16, overlap, accumulation": {"stage": 2, "zero": OVERLAP, "accumulate": 2, **DYNAMIC},
    "stage 2, experts, random tracker": {"stage": 2, "experts": 2, "tracked": True},
    "stage 3, overlap, accumulation": {
        "stage": 3,
        "zero": OVERLAP,
        "accumulate": 2,
        "partition_at_birth": True,
    },
    "stage 3, fp16, fused": {"stage": 3, "optimizer": partial(torch.optim.AdamW, fused=True), **DYNAMIC},
}
OFFLOADED = {
    "stage 1, fp16": {"stage": 1, "zero": {"offload_optimizer": HOST}, "optimizer": cpu_adam, **DYNAMIC},
    "stage 2, pinned, overlap, accumulation": {
        "stage": 2,
        "zero": OVERLAP | {"offload_optimizer": PINNED},
        "optimizer": cpu_adam,
        "accumulate": 2,
    },
    "stage 3, pinned optimizer": {"stage": 3, "zero": {"offload_optimizer": PINNED}, "optimizer": cpu_adam},
    "stage 3, parameters": {"stage": 3, "zero": {"offload_param": HOST}},
    "stage 3, both pinned, overlap": {
        "stage": 3,
        "zero": OVERLAP | {"offload_optimizer": PINNED, "offload_param": PINNED},
        "optimizer": cpu_adam,
    },
}


@pytest.mark.gpu
@pytest.mark.parametrize("setups", [ON_THE_GPU, OFFLOADED], ids=["on the GPU", "offloaded"])
def test_a_rollback_and_a_restart_end_like_an_uninterrupted_run(tmp_path, setups):
    for name, ended in check_exact(Training, setups, tmp_path).items():
        if "fp16" in name and setups[name]["stage"]:
            _, _, skipped = ended["steps"]
            assert 0 < skipped < LAST - 1, f"{name}: some steps should overflow, so that the scale matters"


class Pipeline(Training):
    """Two stages with dropout."""

    def __init__(self, setup, seed):
        jobs.use_gpu()
        jobs.join()
        torch.manual_seed(seed)
        layers = [nn.Sequential(nn.Linear(5, 5), nn.Dropout(0.2)) for _ in range(2)]
        model = deepspeed.PipelineModule(layers, 2, loss_fn=nn.MSELoss(), partition_method="uniform")
        self.engine = jobs.initialize(model, **setup)
        self.state = {"engine": self.engine}

    def train(self, first, stop):
        for _ in range(first, stop):
            batch = torch.rand(self.engine.train_micro_batch_size_per_gpu(), 5)
            self.engine.train_batch(iter([(batch, batch)] * self.engine.gradient_accumulation_steps()))


@pytest.mark.gpu
def test_a_pipeline_ends_like_an_uninterrupted_run(tmp_path):
    check_exact(Pipeline, {"stage 1": {"stage": 1, "precision": "fp32", "accumulate": 2}}, tmp_path)


def resume_train_and_save(url, setup, until):
    """Gives the state as it was resumed, and as it is saved."""
    training = Training(setup, seed=until)
    with ckptio.Checkpointer(url, training.state, background=False) as ckpt:
        start = ckpt.resume()
        resumed = on_host(jobs.everything(training.engine, stepped=False)) if start else None
        training.train(start, until)
        ckpt.save(until)
    for master, moments in training.engine.basic_optimizer.state.items():
        assert moments["exp_avg"].device == master.device
    return resumed, on_host(training.everything())


@pytest.mark.gpu
def test_it_resumes_at_another_world_size_with_and_without_offload(tmp_path):
    offloaded = {"stage": 3, "zero": {"offload_optimizer": PINNED, "offload_param": PINNED}}
    offloaded |= {"optimizer": cpu_adam, "tracked": True}
    on_the_gpu = {"stage": 2, "optimizer": fused_adam, "tracked": True}
    [(_, first), _] = run(2, resume_train_and_save, tmp_path, offloaded, 2)
    [(resumed, second)] = run(1, resume_train_and_save, tmp_path, on_the_gpu, 3)
    assert_equal(resumed, first)
    for resumed, _ in run(2, resume_train_and_save, tmp_path, offloaded, 4):
        assert_equal(resumed, second)


def serve_after_loads(url):
    """Stage 3 keeps gathered weights on the GPU, and gathers on a stream that does not wait for training's."""
    trainer = Training({"stage": 2}, seed=0)
    trainer.train(0, 1)
    with ckptio.Checkpointer(url, trainer.state, background=False) as ckpt:
        ckpt.save(1)
    tokens = torch.arange(jobs.VOCABULARY, device=trainer.engine.device)
    expected = trainer.engine.module.eval()(tokens).item()
    for zero in (
        {"stage3_param_persistence_threshold": 0},
        {"stage3_param_persistence_threshold": 100, "offload_param": PINNED},
    ):
        engine = jobs.build(3, seed=1, optimizer=None, scheduler={}, zero=OVERLAP | zero)
        engine.eval()
        with torch.no_grad():
            before = [engine(tokens) for _ in range(3)]  # By the third, it prefetches.
            ckptio.load(url, {"engine": engine})
            assert engine(tokens).item() == expected != before[0].item(), zero


@pytest.mark.gpu
@pytest.mark.parametrize("world", [1, 2])
def test_the_first_forward_pass_after_a_load_has_the_loaded_weights(tmp_path, world):
    run(world, serve_after_loads, tmp_path)


def offload_and_reload(engine):
    """As a loop does that generates text between its steps."""
    engine.offload_states(["hp_params", "optim_states"], non_blocking=True)
    assert all(state["exp_avg"].is_pinned() for state in engine.basic_optimizer.state.values())
    engine.reload_states(non_blocking=True)


def offload_around_a_save(url, stage):
    setup = {"stage": stage, "optimizer": fused_adam}
    training = Training(setup, seed=0)
    with ckptio.Checkpointer(url, training.state) as ckpt:
        training.train(0, 1)
        offload_and_reload(training.engine)
        ckpt.save(1)
        offload_and_reload(training.engine)
        training.train(1, 2)
    expected = on_host(training.everything())

    training = Training(setup, seed=1)
    with ckptio.Checkpointer(url, training.state, background=False) as ckpt:
        ckpt.resume()
    offload_and_reload(training.engine)
    training.train(1, 2)
    assert_equal(on_host(training.everything()), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [2, 3])
def test_states_that_were_offloaded_and_reloaded(tmp_path, stage):
    run(1, offload_around_a_save, tmp_path, stage)
    moments = ckptio.load(tmp_path)["engine"]["optimizer"]["state"]["hidden.weight"]
    assert set(moments) == {"step", "exp_avg", "exp_avg_sq"}


@pytest.mark.gpusim
def test_a_later_save_does_not_wait_for_the_gpu(tmp_path):
    names = ("stage 1, autocast", "stage 2, experts, random tracker", "stage 3, fp16, fused")
    setups = {name: ON_THE_GPU[name] for name in names}
    assert run(2, costly_setups, Training, setups, tmp_path) == [{}, {}]


@pytest.mark.gpusim
def test_a_snapshot_leaves_the_moments_of_fused_adam_in_place(tmp_path):
    run(1, snapshots_with_no_room, Training, {"stage": 2, "optimizer": fused_adam}, tmp_path)
