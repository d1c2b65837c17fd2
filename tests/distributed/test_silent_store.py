"""The store's host vanishes without a reset. A stopped server is just as silent."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
from torch.distributed import HashStore, TCPStore

from ckptio.distributed import store_client
from ckptio.distributed.world import World
from ckptio.errors import CoordinationError
from harness.ranks import CONTEXT

STORES_OWN_TIMEOUT = timedelta(minutes=30)


def _serve(pipe):
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipe.send(store.port)
    pipe.recv()


class StoreServer:
    def __init__(self):
        self._pipe, theirs = CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        self.port = self._pipe.recv()

    def world(self, rank, timeout):
        store = TCPStore("127.0.0.1", self.port, timeout=STORES_OWN_TIMEOUT)
        return World(store, "job", rank, [[0], [1]], timeout)

    def freeze(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        threads = psutil.Process(self.process.pid).threads()
        while any(psutil.Process(thread.id).status() != psutil.STATUS_STOPPED for thread in threads):
            time.sleep(0.001)

    def thaw(self):
        os.kill(self.process.pid, signal.SIGCONT)


@pytest.fixture
def server():
    server = StoreServer()
    yield server
    server.process.kill()
    server.process.join()


@pytest.fixture
def short_patience(monkeypatch):
    monkeypatch.setattr(store_client, "_GRACE_SECONDS", 0.1)
    monkeypatch.setattr(store_client, "_SECONDS_WHEN_LEAVING", 0.2)


def test_a_rank_can_leave_while_another_of_its_threads_is_stuck_in_the_store(server, short_patience):
    world, other = server.world(0, timeout=600), server.world(1, timeout=600)
    server.freeze()
    with ThreadPoolExecutor(1) as thread:
        stuck = thread.submit(world.channel("commit").barrier, "the commit")
        world.storage_pulse.beat()
        world.main.abort("Rank 0 has stopped.")
        world.main.flush()
        assert not stuck.done()
        world.end_waits("This rank is leaving.")
        assert str(stuck.exception()) == "This rank is leaving."

    server.thaw()  # The abort is still on its way.
    with pytest.raises(CoordinationError, match="Rank 0 has stopped"):
        other.main.barrier("save(1)")


@pytest.mark.parametrize("rank", [0, 1])
def test_every_call_keeps_to_the_timeout(server, short_patience, rank):
    world = server.world(rank, timeout=0.1)
    server.freeze()
    with pytest.raises(CoordinationError, match=r"Lost the store .* during save\(1\).*no answer") as raised:
        world.main.barrier("save(1)")
    assert type(raised.value) is CoordinationError
    for call in (world.main.abort_reason, world.storage_pulse.count, world.main.is_exchange_requested):
        with pytest.raises(CoordinationError, match="Lost the store"):
            call()


def test_a_silence_within_the_timeout_does_no_harm(server, short_patience):
    worlds = [server.world(rank, timeout=60) for rank in range(2)]
    server.freeze()
    with ThreadPoolExecutor(2) as threads:
        waits = [threads.submit(world.main.ask_leader, "save(1)", lambda: 7) for world in worlds]
        worlds[0].channel("commit").flush()  # This one gives up.
        server.thaw()
        assert [wait.result() for wait in waits] == [7, 7]


def test_the_store_is_reached_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    world = World(HashStore(), "job", 0, [[0], [1]], 60)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    world.storage_pulse.beat()
    assert world.storage_pulse.count() == 1


LEAVES = """
import contextlib, datetime, sys, threading, time
from torch.distributed import TCPStore
from ckptio.distributed.world import World

store = TCPStore("127.0.0.1", int(sys.argv[1]), timeout=datetime.timedelta(minutes=30))
world = World(store, "job", 0, [[0], [1]], 600)

def keep_busy():
    with contextlib.suppress(Exception):
        while True:
            world.storage_pulse.beat()
            world.storage_pulse.count()

threading.Thread(target=keep_busy, daemon=True).start()
print("connected", flush=True)
input()
started = time.monotonic()
world.main.abort("Rank 0 has stopped.")
world.main.flush()
print(time.monotonic() - started)
sys.exit(7)
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_silent", [True, False])
def test_a_process_exits_soon_and_with_its_own_status(server, is_silent):
    command = [sys.executable, "-c", LEAVES, str(server.port)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "connected\n"
            if is_silent:
                server.freeze()
            seconds, _ = process.communicate("\n", timeout=30)
        finally:
            process.kill()
    assert process.returncode == 7 and float(seconds) < 10
