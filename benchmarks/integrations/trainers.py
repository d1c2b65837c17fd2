"""What the trainers' benchmarks share: the model, and the timing of a save and a load on both sides."""

import argparse
import shutil
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

import ckptio
from benchmarks.measure import Results, evict, make_durable, scratch, timed

BLOCKED, SAVE, LOAD = "training blocked by a save", "save until durable", "cold load"


class Sides(NamedTuple):
    """A trainer in mid-run. The first two take a path."""

    save: Callable
    load: Callable
    callback: object
    model: nn.Module
    optimizer: torch.optim.Optimizer


def network(layers):
    """48 MiB a layer, with AdamW's state."""
    return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(layers)))


def batches():
    return [{"x": torch.randn(2048)} for _ in range(8)]


def tensors(sides):
    moments = [value for state in sides.optimizer.state.values() for value in state.values() if value.ndim]
    return [*sides.model.parameters(), *moments]


def change(sides):
    with torch.no_grad():
        torch._foreach_add_(tensors(sides), 1.0)


def sample(sides):
    return [tensor.flatten()[::1009].tolist() for tensor in tensors(sides)]


def compare(name, train):
    """`train(url, layers, measure)` starts a run, and calls `measure(sides)` between two of its steps."""
    parser = argparse.ArgumentParser(description=f"Time ckptio beside {name}'s own save and load.")
    parser.add_argument("--layers", type=int, default=16, help="48 MiB each")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="where to write; runs/ in the checkout by default")
    args = parser.parse_args()
    results = Results(f"{name}: {args.layers * 48} MiB of weights and AdamW state, one process")

    def measure(sides):
        ckpt = sides.callback.checkpointer
        for repeat in range(args.repeats + 1):  # The first warms both sides up.
            times, own = {}, folder / f"own-{repeat}"
            own.mkdir()
            change(sides)
            times[BLOCKED, name] = timed(lambda own=own: sides.save(own))
            times[SAVE, name] = times[BLOCKED, name] + timed(lambda own=own: make_durable(own))
            times[LOAD, name] = loading(sides, own, lambda own=own: sides.load(own))
            shutil.rmtree(own)

            change(sides)
            started = time.perf_counter()
            future = ckpt.save(repeat + 1)
            # The optimizer's state is copied late, so the next step may have to wait for that. Here no forward
            # pass comes between them, which is the worst case. Without gradients the step changes nothing.
            sides.optimizer.zero_grad()
            sides.optimizer.step()
            times[BLOCKED, "ckptio"] = time.perf_counter() - started
            future.result()
            times[SAVE, "ckptio"] = time.perf_counter() - started
            ckpt.wait()
            times[LOAD, "ckptio"] = loading(sides, folder / "run", lambda: resume(folder / "run", ckpt.state))
            for (row, side), seconds in times.items() if repeat else ():
                results.add(row, side, seconds)
        raise Measured

    with scratch(args.folder) as folder:
        try:
            train(folder / "run", args.layers, measure)
        except Measured:
            results.show({BLOCKED: 4, SAVE: 2, LOAD: 2})


class Measured(SystemExit):
    """Ends the run, as a clean exit would."""


def resume(url, state):
    """With a new checkpointer: the running one would be served from its agent's memory."""
    with ckptio.Checkpointer(url, state, background=False) as ckpt:
        ckpt.resume()
    assert ckpt.resumed.source == "storage"


def loading(sides, path, load):
    saved = sample(sides)
    change(sides)
    evict(path)
    seconds = timed(load)
    assert sample(sides) == saved, "What was loaded is not what was saved."
    return seconds
