"""Real DeepSpeed engines, on CPU or GPU, for the tests and the benchmark. The fork server imports this once."""

import logging
import os
from functools import cache
from types import SimpleNamespace

os.environ["DS_ACCELERATOR"] = "cpu"

import cpuinfo
import deepspeed
import deepspeed.runtime.zero.muon.muon_optimizer  # Takes seconds, in every job that has not inherited it.
import torch
import torch.distributed as dist
from deepspeed.accelerator import set_accelerator
from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator
from deepspeed.moe.layer import MoE
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch import nn
from torch.distributed import distributed_c10d

from harness.ranks import Job

# Ranks talk through gloo alone. The shared-memory shortcut must be compiled, and outlives a killed job.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # It asks for fast kernels; slow ones will do.
deepspeed.utils.logger.setLevel(logging.ERROR)
cpuinfo.get_cpu_info = cache(cpuinfo.get_cpu_info)  # Each DeepSpeedCPUAdam would spend a second on it.

VOCABULARY, WIDTH = 13, 7  # Odd, so that partitions are padded and end in the middle of rows.
BATCH = 12


class Net(nn.Module):
    """A tiny model with tied weights, a frozen layer, a buffer, dropout, and experts if asked for.

    With `tracked`, the dropout draws from DeepSpeed's random tracker, under its activation checkpointing.
    """

    def __init__(self, experts=0, dropout=0.2, tracked=False):
        super().__init__()
        self.tracked = tracked
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.hidden = nn.Linear(WIDTH, WIDTH)
        self.dropout = nn.Dropout(dropout)
        self.gain = nn.Parameter(torch.rand(1) + 0.5)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embedding.weight
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))
        self.moe = MoE(WIDTH, nn.Linear(WIDTH, WIDTH), 4, experts, min_capacity=0) if experts else None

    def forward(self, tokens):
        self.calls += 1
        hidden = self.hidden(self.frozen(self.embedding(tokens))).tanh()
        if self.tracked:
            hidden = deepspeed.checkpointing.checkpoint(self.tracked_dropout, hidden)
        hidden = self.dropout(hidden) * self.gain
        if self.moe:
            hidden = hidden + self.moe(hidden)[0]
        return nn.functional.cross_entropy(self.head(hidden).float(), (tokens * 3 + 1) % VOCABULARY)

    def tracked_dropout(self, hidden):
        with deepspeed.checkpointing.get_cuda_rng_tracker().fork():
            return self.dropout(hidden)


def use_gpu():
    """Give DeepSpeed its CUDA accelerator. The ranks share the GPUs if there are too few."""
    set_accelerator(CUDA_Accelerator())
    index = int(os.environ.get("RANK", 0)) % torch.cuda.device_count()
    os.environ["LOCAL_RANK"] = str(index)  # The engine takes its device from this.
    torch.cuda.set_device(index)
    # FusedAdam's own kernel needs nvcc and a real GPU. The class stays as it is.
    kernels = SimpleNamespace(multi_tensor_adam=_multi_tensor_adam)
    deepspeed.ops.adam.fused_adam.FusedAdamBuilder = lambda: SimpleNamespace(load=lambda: kernels)
    # Between the stages of a pipeline, gloo sends only the host's memory.
    dist.send = _send_through_host
    dist.recv = _receive_through_host


def _send_through_host(tensor, **peer):
    distributed_c10d.send(tensor.cpu(), **peer)


def _receive_through_host(tensor, **peer):
    on_host = torch.empty_like(tensor, device="cpu")
    distributed_c10d.recv(on_host, **peer)
    tensor.detach().copy_(on_host)


def _multi_tensor_adam(chunk_size, flag, tensors, rate, beta1, beta2, epsilon, step, mode, correction, decay):
    for gradient, parameter, mean, square in zip(*tensors, strict=True):
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient * gradient, 1 - beta2)
        scale = (square / (1 - beta2**step)).sqrt() + epsilon
        parameter.detach().mul_(1 - rate * decay).addcdiv_(mean, scale, value=-rate / (1 - beta1**step))


def cpu_adam(groups):
    return deepspeed.ops.adam.DeepSpeedCPUAdam(groups)


def _use_cpu_adam():
    cpu_adam([torch.zeros(1, requires_grad=True)])


def compile_cpu_adam():
    """DeepSpeed does that at the first use. On a busy machine it takes longer than a test's job may."""
    assert Job(1, _use_cpu_adam).outcomes(timeout=1200) == [None]


def fused_adam(groups):
    return deepspeed.ops.adam.FusedAdam(groups)


def join():
    """Start DeepSpeed's communication, in a group of one if the process has none."""
    if not dist.is_initialized():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)


def initialize(model, stage, precision="bf16", accumulate=1, zero=(), optimizer=torch.optim.AdamW, **config):
    """An engine for a model at a ZeRO stage. `zero` and `config` add to DeepSpeed's configuration."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if len(getattr(p, "ds_shape", p.shape)) == dimensions], **settings}
        for dimensions, settings in ((2, {"name": "matrices"}), (1, {"name": "rest", "weight_decay": 0.0}))
    ]
    if getattr(model, "moe", None):
        groups = deepspeed.moe.utils.split_params_into_different_moe_groups_for_optimizer(groups)
    small = {
        "reduce_bucket_size": 1000,
        "allgather_bucket_size": 1000,
        "stage3_param_persistence_threshold": 10,
    }
    config = {
        "train_batch_size": BATCH,
        "gradient_accumulation_steps": accumulate,
        "gradient_clipping": 1.0,
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.05, "warmup_num_steps": 20}},
        "zero_optimization": {"stage": stage, **small, **dict(zero)},
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": precision == "bf16"},
        # So high that the first steps overflow, and so brief that the scale keeps moving.
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 19, "loss_scale_window": 2},
        **config,
    }
    return deepspeed.initialize(model=model, optimizer=optimizer and optimizer(groups), config=config)[0]


def build(stage, seed=0, experts=0, partition_at_birth=False, tracked=False, **options):
    """An engine for a new `Net`. All ranks start from the same weights, and then draw different numbers."""
    join()
    torch.manual_seed(seed)
    dtype = torch.bfloat16 if partition_at_birth else None
    with deepspeed.zero.Init(enabled=partition_at_birth, dtype=dtype):
        model = Net(experts, tracked=tracked)
    engine = initialize(model, stage, **options)
    torch.manual_seed(seed + 100 + dist.get_rank())
    tracker = deepspeed.checkpointing.get_cuda_rng_tracker()
    tracker.reset()
    if tracked:
        tracker.add("model-parallel-rng", seed + 200 + dist.get_rank())
    return engine


def train(engine, steps):
    for _ in range(steps * engine.gradient_accumulation_steps()):
        tokens = torch.randint(VOCABULARY, (engine.train_micro_batch_size_per_gpu(),))
        engine.backward(engine(tokens.to(engine.device, non_blocking=True)))
        engine.step()


def weights(engine):
    """Whole weights, by DeepSpeed's own gathering."""
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        return {name: value.clone() for name, value in engine.module.state_dict().items()}


def everything(engine, stepped=True):
    """All that the next steps depend on, whole, by DeepSpeed's own gathering."""
    if stepped and engine.zero_optimization_stage() in (1, 2):
        engine.optimizer._relink_hp_params_optimizer_state()  # Its first step links the first group only.
    state = {
        "lr": engine.get_lr(),
        "steps": (engine.global_steps, engine.global_samples, engine.skipped_steps),
    }
    state["loss_scale"] = engine._get_optimizer_loss_scale()
    state["last_lr"] = engine.lr_scheduler.get_last_lr()
    for name, parameter in engine.module.named_parameters():
        if parameter.requires_grad and engine.zero_optimization():
            state[f"master {name}"] = safe_get_full_fp32_param(parameter).clone()
            if engine.global_steps > engine.skipped_steps:
                for key in ("exp_avg", "exp_avg_sq"):
                    state[f"{key} {name}"] = safe_get_full_optimizer_state(parameter, key).clone()
    return state | weights(engine)
