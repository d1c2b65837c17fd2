"""A small transformer learns Python's standard library, byte by byte, under FSDP2.

torchrun --nproc-per-node 2 -m resume.transformer [--kill-at STEP]
"""

import argparse
import hashlib
import os
import sysconfig
from pathlib import Path

import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import ckptio
from resume import toy

CONFIG = Path(__file__).with_suffix(".yaml")


class Transformer(nn.Module):
    def __init__(self, context, width=64):
        super().__init__()
        self.embed, self.position = nn.Embedding(256, width), nn.Parameter(torch.zeros(context, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)

    def forward(self, tokens):
        x = self.embed(tokens) + self.position
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(self.norm(x))


def passages(length):
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("a*.py"))
    text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, sources))), dtype=torch.uint8)
    return text.long().unfold(0, length, length)


def main(kill_at=None):
    config = OmegaConf.load(CONFIG)
    torch.manual_seed(0)
    model = Transformer(config.context)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    torch.manual_seed(dist.get_rank())  # Each rank has its own dropout.
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=config.steps)
    text = passages(config.context + 1)
    train = ckptio.resumable(DataLoader(text, config.batch_size, sampler=DistributedSampler(text)))

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "train": train}
    with ckptio.Checkpointer.from_yaml(CONFIG, state) as ckpt:
        step = ckpt.resume()
        while step < config.steps:
            for batch in train:
                loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
                loss.backward()
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                step += 1
                ckpt.maybe_save(step, metrics={"loss": loss})
                if step == kill_at:
                    toy.die()
                if step == config.steps:
                    break
    weights = torch.cat([parameter.full_tensor().detach().flatten() for parameter in model.parameters()])
    return f"step {step}, weights {hashlib.sha256(weights.numpy()).hexdigest()[:16]}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="die of SIGKILL there, unless restarted")
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store, rank, world_size = next(dist.rendezvous("env://"))
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # torchrun keeps its own store across its restarts, and gloo would find the dead ranks' addresses in it.
        store = dist.PrefixStore(restarts, store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    result = main(parser.parse_args().kill_at if restarts == "0" else None)
    if rank == 0:
        print(result)
    dist.destroy_process_group()
