"""The training script of these tests: python -m tests.cluster.trainer PLAN, where PLAN is a `Plan` as JSON.

Each rank writes notes on what it does, and the test reads them. It waits for the test at the plan's pauses.
"""

import hashlib
import os
import sys
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import ckptio
from resume import toy

STEPS = 14
BALLAST_BYTES = 12 * 2**20
"""Beside a model of a few kilobytes. So nearly all that a node sends is a replica."""
FAILURE = "The loss has exploded."


class Plan(msgspec.Struct, kw_only=True):
    url: str
    options: dict = {}
    """Those of the `Checkpointer`."""
    notes: str
    """The folder of the ranks' notes."""
    fsdp: bool = False
    """FSDP2 in place of DDP."""
    resumed_step: int | None = None
    """By default the newest."""
    pauses: list[int] = []
    """At these steps the ranks wait for the test, between the optimizer's step and `maybe_save`."""
    collective_timeout: float | None = None
    """Seconds, from the first pause on. Before it, a busy machine may take long to start the ranks."""
    failing_rank: int | None = None
    failing_step: int | None = None
    """That rank raises at the start of that step, while the others go into its collectives."""

    def notes_of(self, rank):
        return Path(self.notes, f"rank-{rank}.jsonl")

    def end_of_pause(self, step):
        """The file that the test makes to let the ranks go on."""
        return Path(self.notes, f"proceed-{step}")


class Note(msgspec.Struct, omit_defaults=True):
    kind: str
    """resumed, trained, paused, saved (its future has completed), not saved (it has raised), or raised."""
    step: int
    state: str = ""
    """A digest of the weights, the optimizer and the ballast, which does not depend on how they are sharded."""
    loss: float = 0.0
    samples: list[int] = []
    text: str = ""
    """The source of a resume, or an error."""


class Points(Dataset):
    """Few enough that a run takes several epochs."""

    def __len__(self):
        return 60

    def __getitem__(self, number):
        return number, *toy.example(number)


def _parallel(model, *, fsdp):
    if not dist.is_initialized():
        return model
    if not fsdp:
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


class Trainer:
    """One rank."""

    def __init__(self, plan):
        self.plan = plan
        self.rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        torch.manual_seed(0)
        self.model = _parallel(toy.build_model(), fsdp=plan.fsdp)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.ballast = [torch.rand(BALLAST_BYTES // 4 // 12) for _ in range(12)]  # The ranks share them out.
        torch.manual_seed(self.rank)  # Each rank has its own noise and dropout.
        sampler = DistributedSampler(Points(), num_replicas=size, rank=self.rank)
        self.loader = ckptio.resumable(DataLoader(Points(), batch_size=4, sampler=sampler))
        self.step = 0

    def run(self):
        state = {
            "model": self.model,
            "optimizer": self.optimizer,
            "ballast": self.ballast,
            "train": self.loader,
        }
        with ckptio.Checkpointer(self.plan.url, state, **self.plan.options) as ckpt:
            self.step = ckpt.resume(self.plan.resumed_step)
            if ckpt.resumed:
                self._note("resumed", self.step, state=self._digest(), text=ckpt.resumed.source)
            try:
                self._train(ckpt)
            except Exception as error:
                self._note("raised", self.step, text=repr(error))
                raise

    def _train(self, ckpt):
        while self.step < STEPS:
            for batch in self.loader:
                self.step += 1
                self._update(*batch)
                if self.step in self.plan.pauses:
                    self._pause()
                if future := ckpt.maybe_save(self.step):
                    future.add_done_callback(partial(self._note_outcome, self.step))
                if self.step == STEPS:
                    break

    def _update(self, numbers, inputs, targets):
        if (self.rank, self.step) == (self.plan.failing_rank, self.plan.failing_step):
            raise ArithmeticError(FAILURE)
        loss = nn.functional.mse_loss(self.model(inputs), targets)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        for tensor in self.ballast:
            tensor.add_(1)
        self._note("trained", self.step, state=self._digest(), loss=loss.item(), samples=numbers.tolist())

    def _pause(self):
        self._note("paused", self.step)
        while not self.plan.end_of_pause(self.step).exists():
            time.sleep(0.02)
        if self.plan.collective_timeout:
            dist.group.WORLD.set_timeout(timedelta(seconds=self.plan.collective_timeout))

    def _digest(self):
        tensors = list(self.ballast)
        for parameter in self.model.parameters():
            moments = self.optimizer.state[parameter]
            tensors += [parameter, *(moments[name] for name in sorted(moments))]
        digest = hashlib.sha256()
        for tensor in tensors:
            whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
            digest.update(whole.detach().contiguous().numpy())
        return digest.hexdigest()

    def _note_outcome(self, step, future):
        if error := future.exception():
            self._note("not saved", step, text=repr(error))
        else:
            self._note("saved", step)

    def _note(self, kind, step, **fields):
        with self.plan.notes_of(self.rank).open("ab") as file:
            file.write(msgspec.json.encode(Note(kind, step, **fields)) + b"\n")


def train(plan):
    Trainer(plan).run()


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    train(msgspec.json.decode(sys.argv[1], type=Plan))
    if dist.is_initialized():
        dist.destroy_process_group()
