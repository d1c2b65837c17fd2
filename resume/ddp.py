"""A plain DataLoader with DDP: torchrun --nproc-per-node 2 -m resume.ddp [--kill-at STEP]"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import ckptio
from resume import toy

CONFIG = Path(__file__).with_suffix(".yaml")


class Points(Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, index):
        return toy.example(index)


def main(kill_at=None):
    config = OmegaConf.load(CONFIG)
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(toy.build_model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    points = Points()
    loader = DataLoader(points, config.batch_size, sampler=DistributedSampler(points), num_workers=1)
    train = ckptio.resumable(loader)  # It calls the sampler's set_epoch.

    state = {"model": model, "optimizer": optimizer, "train": train}
    with ckptio.Checkpointer.from_yaml(CONFIG, state) as ckpt:
        step = ckpt.resume()
        for _ in range(train.epoch, config.epochs):
            for batch in train:
                toy.update(model, optimizer, batch)
                step += 1
                ckpt.maybe_save(step)
                if step == kill_at:
                    toy.die()
    return f"step {step}, weights {toy.weights_digest(model)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kill-at", type=int, metavar="STEP")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    result = main(arguments.kill_at)
    if dist.get_rank() == 0:
        print(result)
    dist.destroy_process_group()
