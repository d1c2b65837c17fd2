"""A program whose ranks exit in the usual way while their threads use links. It prints their exit statuses.

The ranks are forked so that torch is imported once. Unlike those of `harness.ranks`, they finalize the interpreter.
"""

import ctypes
import math
import mmap
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from itertools import count

import torch.distributed as dist

from ckptio.distributed.exit_guard import guarded_from_exit
from ckptio.distributed.link import Link, LinkError
from ckptio.distributed.remote_reads import RemoteReads
from ckptio.threads import start_thread
from harness.ranks import free_port
from tests.distributed.links import PATIENCE, join, link_pair

STATUS = 7


class SlowFinalization:
    """Gives threads the time to come back from torch while the interpreter is finalized."""

    def __del__(self, sleep=time.sleep):
        sleep(0.2)


def exit_status(process_id):
    return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])


def in_background(work):
    """Repeat `work` on a daemon thread, whatever becomes of its link."""

    def repeat():
        while True:
            with suppress(LinkError):
                work()
            time.sleep(0.001)

    start_thread("test", repeat)


def busy(world):
    """Transfers, waits for a message, connects to nobody and reads from the peer, all at once."""
    link, idle, peer = link_pair(world, "busy"), link_pair(world, "idle"), 1 - world.rank
    memory = memoryview(mmap.mmap(-1, 20 << 20))
    remote = RemoteReads(world, "test", lambda _, start, stop: memory[start:stop], PATIENCE)
    remote.read(peer, 0, 0, memory[:10])
    moving, names = threading.Event(), count()
    in_background(lambda: (link.send if world.rank else link.receive)(memory, moving.set))
    in_background(lambda: idle.receive_message(math.inf))
    in_background(lambda: Link.connect(world, f"{world.rank}/{next(names)}", peer, PATIENCE))
    in_background(lambda: remote.read(peer, 0, 0, memory[:100_000]))
    moving.wait()
    dist.barrier()


def stopped_peer(world):
    busy(world)
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(0.1)


def forked_child(world):
    busy(world)
    link = link_pair(world)
    child = os.fork()
    if child == 0:
        # The destructor of training's own group would wait for threads that the child does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dist.group.WORLD))
        sys.exit(STATUS)
    assert exit_status(child) == STATUS
    link.send_message(b"still there")
    assert link.receive_message() == b"still there"


def uninterruptible(world):
    """A thread is in calls to torch that the exit cannot end, and comes back from one too late."""
    store, is_inside = dist.HashStore(), threading.Event()

    def call_for_ever():
        with guarded_from_exit():
            is_inside.set()
            while True:
                store.check(["key"])

    start_thread("test", call_for_ever)
    is_inside.wait()


def be_rank(scenario, rank, port):
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    globals()[scenario](join())
    sys.modules["slow"] = SlowFinalization()
    sys.exit(STATUS)


def main(scenario):
    port, ranks = free_port(), []
    for rank in range(2):
        ranks.append(os.fork() or be_rank(scenario, rank, port))
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    print(exit_status(ranks[0]))
    if scenario == "stopped_peer":
        os.waitid(os.P_PID, ranks[1], os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        os.kill(ranks[1], signal.SIGCONT)
    print(exit_status(ranks[1]))
    del store


if __name__ == "__main__":
    main(sys.argv[1])
