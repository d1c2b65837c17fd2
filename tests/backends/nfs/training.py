"""What the training tests run on the NFS clients, each of which is one node of a job."""

import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

import ckptio
from tests.operating import race


def join(addresses):
    rank = int(socket.gethostname().removeprefix("client"))
    torch.set_num_threads(1)
    timeout = timedelta(seconds=180)
    store = dist.TCPStore(addresses[0], 7200, len(addresses), is_master=rank == 0, timeout=timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=len(addresses), timeout=timeout)


def shard_at(step):
    return torch.full((1000,), 100.0 * step + dist.get_rank())


def restarts(folder, count, options):
    """Resume, save the next step and close, `count` times over. Gives the steps that it resumed from."""
    resumed = []
    for _ in range(count):
        state = {"shard": torch.empty(1000)}
        with ckptio.Checkpointer(folder, state, autoresume=True, **options) as ckpt:
            resumed.append(step := ckpt.resume())
            assert step == 0 or torch.equal(state["shard"], shard_at(step))
            state["shard"].copy_(shard_at(step + 1))
            ckpt.save(step + 1)
    return resumed


def files(folder):
    ckptio.list_checkpoints(folder)
    return sorted(
        os.path.relpath(f"{top}/{name}", folder) for top, _, names in os.walk(folder) for name in names
    )


def train_alone(folder, saves, keep_best):
    """The other client may be in this one's process group, and takes no part."""
    alone = (
        dist.new_group([dist.get_rank()], use_local_synchronization=True) if dist.is_initialized() else None
    )
    race.trainer(folder, saves, keep_best, process_group=alone, background=False)
