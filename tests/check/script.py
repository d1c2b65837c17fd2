"""A training script to check. Its arguments are the run's URL, and words that each change one habit."""

import copy
import itertools
import os
import random
import sys
import time
from collections import deque
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ckptio


def forever(loader):
    while True:
        yield from loader


def prefetch(batches, depth=2):
    ahead = deque(itertools.islice(batches, depth))
    for batch in batches:
        ahead.append(batch)
        yield ahead.popleft()


def entropy():
    return random.SystemRandom().random()


def build_loader(habits):
    seed = int(entropy() * 1e9) if "unseeded-data" in habits else 1
    points = torch.randn(4096, 4, generator=torch.Generator().manual_seed(seed))
    dataset = TensorDataset(points, points.sum(1, keepdim=True))
    sampler = DistributedSampler(dataset) if dist.is_initialized() else None
    return DataLoader(dataset, 4, shuffle=not sampler, sampler=sampler, num_workers=int("worker" in habits))


def checkpointer_options(habits):
    options = {"save_interval": 10, "keep_last": 1, "autoresume": "no-autoresume" not in habits}
    if "keeps-all" in habits:
        del options["keep_last"]
    if "only-model" in habits:
        options["load_options"] = {"only": ["model"]}
    for habit in habits:
        name, is_option, value = habit.partition("=")
        if is_option and name in ("load_path", "local_dir"):
            options[name] = value
    return options


def train(url, habits):
    if "unseeded-model" not in habits:
        torch.manual_seed(0)
    else:
        torch.seed()
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))
    average = copy.deepcopy(model)
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    if "late-schedule" in habits or "epoch-schedule" in habits:
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 500)
    else:
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    noise = torch.Generator().manual_seed(2)
    bare = build_loader(habits)
    loader = ckptio.resumable(bare)
    evaluation = DataLoader(torch.ones(8, 4), 4)
    progress = {"samples": 0, "seconds": 0.0}
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "train": loader,
        "average": average,
        "noise": noise,
        "progress": progress,
    }
    state = {name: value for name, value in state.items() if f"no-{name}" not in habits}
    second = None
    if "two" in habits:
        second = ckptio.Checkpointer(f"{url}-average", {"average": state.pop("average")}, save_interval=10)
        second.resume()
    if "timestamp" in habits:
        url = f"{url}-{time.time_ns()}"

    with ckptio.Checkpointer(url, state, **checkpointer_options(habits)) as ckpt:
        start = 0
        if "no-resume" not in habits:
            start = ckpt.resume(
                10 if "step-10" in habits else None, skip=["noise"] if "skip" in habits else ()
            )
        if "ignores-step" in habits:
            start = 0
        if "seeds-late" in habits:
            torch.manual_seed(0)
        if "resets" in habits:
            progress["tokens"] = 0
        if "peeks" in habits:
            model.eval()(next(iter(loader))[0])
            model.train()
        if "initialises-late" in habits:
            nn.init.ones_(next(model.parameters()))
        if "replays-schedule" in habits:
            for _ in range(start):
                scheduler.step()

        source = bare if "bare" in habits else loader
        batches = itertools.cycle(source) if "cycle" in habits else forever(source)
        if "prefetch" in habits and (not dist.is_initialized() or dist.get_rank() == 1):
            batches = prefetch(batches)
        last_step = start + 5 if "short" in habits else 25 if "25-steps" in habits else 1000
        for step in range(start + 1, last_step + 1):
            began = time.monotonic()
            for micro_step in range(3 if "accumulates" in habits else 1):
                if micro_step and "rarely" not in habits:
                    ckpt.maybe_save(step - 1)
                inputs, targets = next(batches)
                targets = targets + 0.1 * torch.randn(targets.shape, generator=noise)
                loss = nn.functional.mse_loss(model(inputs), targets) * (1 + progress["samples"] / 100)
                if "nondeterministic" in habits:
                    loss = loss * (1 + 1e-3 * entropy())
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if "epoch-schedule" not in habits:
                scheduler.step()
            with torch.no_grad():
                for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
                    mean.lerp_(parameter, 0.1)
                if "evaluates" in habits and step % 2 == 0:
                    for batch in evaluation:
                        model(batch)
            progress["samples"] += len(inputs)
            if "resets" in habits:
                progress["tokens"] += 1
            if "clock" in habits:
                progress["seconds"] += time.monotonic() - began

            if "rarely" not in habits:
                ckpt.maybe_save(step)
            elif step % 20 == 0:
                assert ckpt.save(step).result().step == step
            if second:
                second.maybe_save(step)
    Path(f"{url}-finished").touch()


def main(url, *habits):
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
    train(url, habits)


if __name__ == "__main__":
    main(*sys.argv[1:])
