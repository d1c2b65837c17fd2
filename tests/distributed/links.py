"""What the tests of links and of remote reads share."""

import os
import random
import signal
import threading

import psutil
import torch
import torch.distributed as dist

from ckptio.distributed.link import Link
from ckptio.distributed.world import World

PATIENCE = 60
"""Longer than any test takes, so a wait that ends with another reason did not end by it."""


def join():
    return World.join(None, PATIENCE, "the test")


def resources_at_start(world):
    world.main.flush()
    dist.all_reduce(torch.zeros(1))  # Training's own group may connect only now.
    before = resources(world)
    dist.barrier()
    return before


def link_pair(world, name="test", patience=PATIENCE):
    """A link between ranks 0 and 1. A short patience counts only once they are connected."""
    link = Link.connect(world, name, 1 - world.rank, PATIENCE)
    link._patience = patience
    return link


def some_bytes(size, seed=0):
    block = random.Random(seed).randbytes(min(size, 100_003))
    return (block * (size // 100_003 + 1))[:size]


def process_ids():
    ids = [None] * dist.get_world_size()
    dist.all_gather_object(ids, os.getpid())
    return ids


def stop_self():
    os.kill(os.getpid(), signal.SIGSTOP)


def resources(world):
    """This process's threads and descriptors, and the store's keys for links and reads."""
    process = psutil.Process()
    store = world.keys("")
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    listed = store.list_keys() if hasattr(store, "list_keys") else []  # Newer versions of torch have it.
    keys = [key for key in listed if "/gloo/" in key or "/reads/" in key]
    # The thread of the store's client comes and goes.
    passing = sum(thread.name == "ckptio-store" for thread in threading.enumerate())
    return process.num_threads() - passing, process.num_fds(), keys
