"""version1/packed was written by the first release, and is never to be written anew.

It has two nodes, FSDP2 shards, an optimizer, a scheduler, a loader in mid-epoch, random state, values that
differ by rank, and every tag of the format.
"""

import shutil
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import ckptio
from tests.core.test_values import PLAIN
from tests.core.training import assert_same, rank
from tests.support.ranks import run

RUN = Path(__file__).parent / "version1" / "packed"


def job(url, writing):
    model = torch.nn.Linear(4, 3, bias=False)
    model.weight.data = torch.arange(12.0).view(3, 4) * writing
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    train = ckptio.resumable(DataLoader(range(12), 2, sampler=DistributedSampler(range(12), shuffle=False)))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "train": train}
    state |= {"plain": PLAIN, "own": torch.tensor(rank())} if writing else {"plain": None, "own": None}
    with ckptio.Checkpointer(url, state, background=False) as checkpointer:
        step = checkpointer.resume()
        for batch in train:
            if not writing:
                return (
                    step,
                    batch.tolist(),
                    torch.initial_seed(),
                    scheduler.get_last_lr(),
                    state["own"].item(),
                )
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            scheduler.step()
            torch.manual_seed(70 + rank())
            checkpointer.save(1, metrics={"loss": 0.25})
            return None


def test_it_loads_whole():
    found = ckptio.load(RUN)
    assert_same(found["model"], {"weight": torch.arange(12.0).view(3, 4) - 0.5})
    assert_same(found["optimizer"]["state"], {"weight": {"momentum_buffer": torch.ones(3, 4)}})
    assert_same(found["plain"], PLAIN)
    assert ckptio.list_checkpoints(RUN)[0].metrics == {"loss": 0.25}


def test_it_resumes(tmp_path):
    shutil.copytree(RUN, tmp_path / "run")
    assert run(2, job, tmp_path / "run", False) == [(1, [4, 6], 70, [0.25], 0), (1, [5, 7], 71, [0.25], 1)]
