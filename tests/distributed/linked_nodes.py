"""A program for each of two nodes, which use a link over a real network. It prints what happened."""

import math
import sys
import time
from contextlib import suppress

import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401

from ckptio.distributed.link import Link, LinkError
from ckptio.threads import start_thread
from tests.distributed.links import join, link_pair, some_bytes

PORT = 29500
SHORT_PATIENCE = 3


def transfer(link, sends, data):
    if sends:
        link.send(data)
    else:
        into = bytearray(len(data))
        link.receive(memoryview(into))
        assert into == data


def wait_for_ever(link):
    with suppress(LinkError):
        link.receive_message(math.inf)


def slow_then_cut(world):
    link, idle = link_pair(world, "slow", SHORT_PATIENCE), link_pair(world, "idle")
    start_thread("test", lambda: wait_for_ever(idle))
    started = time.monotonic()
    transfer(link, world.rank == 0, some_bytes(5 << 20))
    print("outlasted the patience:", time.monotonic() - started > SHORT_PATIENCE, flush=True)
    try:
        transfer(link, world.rank == 0, some_bytes(100 << 20))
    except LinkError as error:
        print(error)


def unreachable(world):
    started = time.monotonic()
    try:
        Link.connect(world, "test", 1 - world.rank, SHORT_PATIENCE)
    except LinkError as error:
        print(error)
    print("gave up before gloo:", time.monotonic() - started < 5 * SHORT_PATIENCE)
    world.main.barrier("the end")
    world.main.flush()


def main(scenario, rank, store_host):
    store = dist.TCPStore(store_host, PORT, is_master=rank == 0, wait_for_workers=False)
    dist.init_process_group("fake", store=store, rank=rank, world_size=2)  # Like NCCL, it needs no gloo.
    globals()[scenario](join())
    sys.exit(7)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
