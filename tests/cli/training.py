"""A small training job, to make real runs with."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.data import DataLoader, DistributedSampler

import ckptio


def table():
    """Large enough for several blocks, and uneven over two ranks in both dimensions."""
    return torch.randn(1001, 701, generator=torch.Generator().manual_seed(1))


def train(url, steps=(2, 4, 6), **options):
    """Saves a model with AdamW, a loader, `table()` in column shards, and values that differ by rank."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 1))
    model[2].bias.requires_grad_(False)
    data = torch.arange(200.0).reshape(40, 5) / 200
    sampler = DistributedSampler(data, world, rank, shuffle=False)
    loader = ckptio.resumable(DataLoader(data, batch_size=2, sampler=sampler))
    columns = table()
    if world > 1:
        model = nn.parallel.DistributedDataParallel(model)
        columns = distribute_tensor(columns, init_device_mesh("cpu", (world,)), [Shard(1)])
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.1)
    own = {"rank": rank, "seen": torch.full((3,), float(rank))}
    state = {"model": model, "optimizer": optimizer, "train": loader, "table": columns, "own": own}
    with ckptio.Checkpointer(url, state, background=False, **options) as checkpointer:
        step = checkpointer.resume()
        for batch in loader:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.param_groups[0]["lr"] /= 2
            if (step := step + 1) in steps:
                checkpointer.save(step, metrics={"loss": 1 / step})
            if step == steps[-1]:
                break
