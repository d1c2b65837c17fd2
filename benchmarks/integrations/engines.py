"""What the benchmarks of sharded engines share: two ranks, and the timing of a save and a load on both sides."""

import argparse
import logging
import shutil
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

import ckptio
from benchmarks.integrations.trainers import BLOCKED, LOAD, SAVE
from benchmarks.measure import Results, evict, make_durable, scratch
from tests.support.ranks import CONTEXT, run


class Side(NamedTuple):
    """Both take a folder. `save` returns when training could go on, and may return what waits for the rest."""

    save: Callable
    load: Callable
    settle: Callable | None = None
    """For a side that keeps its folder and prunes by itself: waits for that."""


def checkpointer(folder, state, optimizer):
    """ckptio's side, and what closes it. `optimizer` is the torch optimizer inside the engine."""
    ckpt = ckptio.Checkpointer(folder / "ckptio", state, keep_last=1)

    def save(_):
        future = ckpt.save(1)
        # The next step waits for state that is copied late. With no forward pass between, it is the worst case.
        for hook in optimizer._optimizer_step_pre_hooks.values():
            hook(optimizer, (), {})
        return future.result

    def load(_):
        ckptio.load(folder / "ckptio", state)  # From storage: `resume` would find the save in memory.

    return Side(save, load, ckpt.wait), ckpt.close


def moments(optimizer):
    return [value for state in optimizer.state.values() for value in state.values() if value.ndim]


def on_rank_0(work, *args):
    dist.barrier()
    if dist.get_rank() == 0:
        work(*args)
    dist.barrier()


def change(tensors):
    with torch.no_grad():
        torch._foreach_add_(tensors(), 1.0)


def measure(build, folder, layers, repeats):
    logging.getLogger("ckptio").setLevel(logging.WARNING)
    sides, tensors, close = build(folder, layers)
    samples = []
    for repeat in range(repeats + 1):  # The first warms all sides up.
        for name, side in sides.items():
            path = folder / (name if side.settle else f"own-{repeat}")
            on_rank_0(path.mkdir, 0o777, True, True)
            change(tensors)
            saved = [tensor.detach().flatten()[::1009].clone() for tensor in tensors()]
            dist.barrier()
            started = time.perf_counter()
            finish = side.save(path)
            dist.barrier()
            blocked = time.perf_counter() - started
            if callable(finish):
                finish()
            on_rank_0((lambda _: None) if name == "ckptio" else make_durable, path)
            durable = time.perf_counter() - started
            if side.settle:
                side.settle()

            change(tensors)
            on_rank_0(evict, path)
            started = time.perf_counter()
            side.load(path)
            dist.barrier()
            loaded = time.perf_counter() - started
            for tensor, expected in zip(tensors(), saved, strict=True):
                assert tensor.detach().flatten()[::1009].equal(expected), f"{name} loaded other values."
            if not side.settle:
                on_rank_0(shutil.rmtree, path)
            if repeat:
                samples += [(BLOCKED, name, blocked), (SAVE, name, durable), (LOAD, name, loaded)]
    close()
    return samples


def compare(name, build):
    """`build(folder, layers)` runs on each rank. It gives the sides by name, what lists tensors to change and to
    check, and what cleans up.
    """
    parser = argparse.ArgumentParser(description=f"Time ckptio beside {name}'s own save and load.")
    parser.add_argument("--layers", type=int, default=12, help="4 Mi parameters each")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="where to write; runs/ in the checkout by default")
    args = parser.parse_args()
    CONTEXT.set_forkserver_preload([sys.modules["__main__"].__spec__.name])
    results = Results(f"{name}: {args.layers * 4} Mi parameters with AdamW state, two ranks")
    with scratch(args.folder) as folder:
        for sample in run(2, measure, build, folder, args.layers, args.repeats)[0]:
            results.add(*sample)
    results.show({BLOCKED: 4, SAVE: 2, LOAD: 2})
