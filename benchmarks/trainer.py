"""The training script of the benchmarks that kill jobs. Each rank reports what it does through a pipe.

A step is a sleep, which stands for a GPU's work, then a real AdamW step of one layer in turn, and an all-reduce.
So it leaves the cores to whatever saves, and the state after each step is known bit for bit.
"""

import itertools
import logging
import time
import traceback
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ckptio
from benchmarks.contenders import dcp_reader, dcp_stager, dcp_writer
from benchmarks.measure import step_optimizer
from benchmarks.workloads import noise, with_adamw
from harness.ranks import host_of

LAYERS = 48
_BYTES_PER_WEIGHT = 12
"""With its two moments."""


@dataclass(frozen=True)
class Training:
    """What a job trains. `wrapper` is "fsdp2" or "ddp", and `megabytes` is about the size of a checkpoint."""

    wrapper: str
    megabytes: float
    sleep: float
    """Seconds in each step."""

    def __str__(self):
        return f"{self.wrapper.upper()}, {self.megabytes:,g} MB"

    def build(self):
        width = round((self.megabytes * 1e6 / LAYERS / _BYTES_PER_WEIGHT) ** 0.5)
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(LAYERS)))
        if self.wrapper == "fsdp2":
            fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        model.to_empty(device="cpu")

        torch.manual_seed(dist.get_rank() if self.wrapper == "fsdp2" else 0)
        shards = [getattr(weight, "_local_tensor", weight).detach() for weight in model.parameters()]
        values = noise(*shards[0].shape)
        for number, shard in enumerate(shards):
            torch.add(values, number, out=shard)

        if self.wrapper == "ddp":
            model = DistributedDataParallel(model, init_sync=False)
        workload = with_adamw(model)
        workload.optimizer.zero_grad()
        return workload


# The reports. Times are those of `time.monotonic`, which all processes of a machine share.


class Resumed(NamedTuple):
    """From each rank. `began_at` is when the launcher's own start was over: all ranks had built the model."""

    rank: int
    step: int
    source: str
    began_at: float
    ended_at: float


class Stepped(NamedTuple):
    """From rank 0. `blocked` has the seconds in `maybe_save`, and any wait in the optimizer step."""

    step: int
    blocked: float
    trained_at: float
    ended_at: float


class Saved(NamedTuple):
    """From rank 0: a save is committed, or a snapshot acknowledged."""

    step: int
    is_committed: bool
    began_at: float
    ended_at: float


class Finished(NamedTuple):
    """From each rank, after the last step and its save."""

    rank: int
    fingerprint: int


class Raised(NamedTuple):
    trace: str


class NoSaver:
    """What the script needs from a tool. This one saves nothing."""

    def __init__(self, workload):
        self.workload = workload

    def resume(self):
        """Returns the step that it restored, and from where."""
        return 0, "nothing"

    def before_step(self):
        """What must surround the optimizer step for a save to be right."""
        return nullcontext()

    def maybe_save(self, step):
        """Returns the future of a save, if it has begun one."""
        return


class CkptioSaver(NoSaver):
    """With `disks`, each host has its `local_dir` in that folder."""

    def __init__(self, workload, url, disks=None, **options):
        super().__init__(workload)
        local_dir = disks and disks / host_of()
        self.checkpointer = ckptio.Checkpointer(url, workload.state, local_dir=local_dir, **options)

    def resume(self):
        step = self.checkpointer.resume()
        return step, self.checkpointer.resumed.source if step else "nothing"

    def maybe_save(self, step):
        return self.checkpointer.maybe_save(step)


class CkptioLoader(NoSaver):
    """Only loads `step`. That is faster than a resume, since it starts no agent."""

    def __init__(self, workload, url, step):
        super().__init__(workload)
        self.url = url
        self.step = step

    def resume(self):
        ckptio.load(self.url, self.workload.state, step=self.step)
        return self.step, "storage"


class DcpSaver(NoSaver):
    """DCP's `async_save` at its best. It is told the `newest` whole checkpoint, and need not look for it.

    It reuses its buffers and its plans, and stages on a thread while the step sleeps. A save that is due while the
    last one is still under way is put off, and one that fails is passed over, so the storage never stalls training.
    """

    def __init__(self, workload, url, newest=0, interval=None):
        super().__init__(workload)
        self.url = url
        self.newest = newest
        self.interval = interval
        self.tensors = workload.tensors
        self.stager = dcp_stager(on_thread=True)
        self.group = (
            dist.new_group(backend="gloo") if interval else None
        )  # Its thread must not share training's.
        self.response = None
        self.is_due = False

    def resume(self):
        if not self.newest:
            return super().resume()
        dcp.load(self.tensors, storage_reader=dcp_reader(f"{self.url}/{self.newest}"))
        return self.newest, "storage"

    def before_step(self):
        if self.response:
            self.response.staging_completion.result()
        return nullcontext()

    def maybe_save(self, step):
        self.is_due |= bool(self.interval) and step % self.interval == 0
        if not self.is_due or self._is_any_rank_saving():
            return None
        self.is_due = False
        self.response = dcp.async_save(
            self.tensors,
            storage_writer=dcp_writer(f"{self.url}/{step}"),
            planner=dcp.DefaultSavePlanner(enable_plan_caching=True),
            async_stager=self.stager,
            process_group=self.group,
        )
        return self.response.upload_completion

    def _is_any_rank_saving(self):
        saving = torch.tensor(int(bool(self.response) and not self.response.upload_completion.done()))
        dist.all_reduce(saving)
        return bool(saving)


def train(pipe, training, make_saver, last_step):
    """Be a rank: resume, and train up to `last_step`, or for ever. It closes nothing, since it will be killed."""
    logging.getLogger("ckptio").setLevel(logging.ERROR)
    try:
        workload = training.build()
        dist.barrier()

        began_at = time.monotonic()
        saver = make_saver(workload)
        step, source = saver.resume()
        pipe.send(Resumed(dist.get_rank(), step, source, began_at, time.monotonic()))

        steps = itertools.count(step + 1) if last_step is None else range(step + 1, last_step + 1)
        future = None
        for step in steps:
            future = _step_and_save(pipe, saver, step, training.sleep)
        if future:
            future.result()
        pipe.send(Finished(dist.get_rank(), _fingerprint(workload)))
    except BaseException:
        pipe.send(Raised(traceback.format_exc()[-3000:]))  # A longer message might mix with another rank's.
        raise


def _step_and_save(pipe, saver, step, sleep):
    waited = _step(saver, step, sleep)
    trained_at = time.monotonic()
    future = saver.maybe_save(step)
    ended_at = time.monotonic()

    def report_save(future):
        if not future.exception():
            is_snapshot = (
                isinstance(future.result(), ckptio.CheckpointInfo) and future.result().sequence is None
            )
            pipe.send(Saved(step, not is_snapshot, trained_at, time.monotonic()))

    if dist.get_rank() == 0:
        pipe.send(Stepped(step, waited + ended_at - trained_at, trained_at, ended_at))
        if future:
            future.add_done_callback(report_save)
    return future


def _step(saver, step, sleep):
    """Train one step. Returns the seconds for which a save held it up."""
    optimizer = saver.workload.optimizer
    time.sleep(sleep)
    if step == 1:  # Or a load could leave a tensor out, and the fingerprint would not show it.
        saver.workload.local().change()
    weight = optimizer.param_groups[0]["params"][step % LAYERS]
    weight.grad = weight.detach().clone()
    waited = step_optimizer(optimizer, saver.before_step)
    weight.grad = None
    dist.all_reduce(torch.zeros(1))
    return waited


def _fingerprint(workload):
    return hash(tuple(workload.local().fingerprint()))


def fingerprints_without_faults(training, steps):
    """Be a rank of a job that neither saves nor fails. Returns its fingerprint after each of `steps`."""
    saver = NoSaver(training.build())
    fingerprints = {}
    for step in range(1, max(steps) + 1):
        _step(saver, step, sleep=0)
        if step in steps:
            fingerprints[step] = _fingerprint(saver.workload)
    return fingerprints
