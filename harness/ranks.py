"""Run a function as the ranks of a job, each a real process.

The processes are forked from a server that has imported torch once, so a job starts in a fraction of a
second. Every process starts from another seed, as a restarted job does.
"""

import multiprocessing
import os
import pickle
import random
import socket
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from multiprocessing.util import Finalize

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "omegaconf",
        "psutil",
        "pytest",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.optim",
        "torch.distributed.tensor.parallel",
        "ckptio.checkpointer",
        "ckptio.cli",
    ]
)
_HOST = "HARNESS_HOST"


@dataclass
class Died:
    """The outcome of a rank that ended without returning or raising."""

    exitcode: int


_RESERVED = []
"""The sockets that hold the ports which `free_port` gave out."""


def free_port():
    """A port for a server that starts later, or starts again, and binds with SO_REUSEADDR as most do.

    While a socket that does not listen holds it, Linux gives it to no other test and refuses connections.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    if sys.platform == "linux":
        _RESERVED.append(holder)
    else:
        holder.close()  # Elsewhere it would keep the server out too.
    return port


def host_of(environment=os.environ):
    """The name of the emulated host that a rank or an agent is on. Without `hosts`, that is its node's number."""
    return environment.get(_HOST) or environment.get("GROUP_RANK", "0")


def _hide_other_hosts():
    """Let this rank find only the agents of its own host, as if each host had its own network namespace."""
    from ckptio.agent import protocol

    suffix = f"@{host_of()}"
    address_of, addresses = protocol.address_of, protocol.addresses
    protocol.address_of = lambda *args, **kwargs: address_of(*args, **kwargs) + suffix
    protocol.addresses = lambda url=None: [address for address in addresses(url) if address.endswith(suffix)]


def _main(pipe, function, args, kwargs, rank, world, env):
    """Be one rank: join the process group, call the function, and send back what it returned or raised."""
    os.environ.clear()
    os.environ.update(env)
    multiprocessing.set_start_method("fork", force=True)
    if _HOST in env:
        _hide_other_hosts()

    import numpy
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    torch.seed()
    numpy.random.seed()
    random.seed()
    try:
        if world > 1:
            timeout = timedelta(seconds=120)
            store = dist.TCPStore("127.0.0.1", pipe.recv(), timeout=timeout)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timeout)
        outcome = function(*args, **kwargs)
    except BaseException as error:
        error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
        outcome = error
    try:
        data = pickle.dumps(outcome)
    except Exception:
        data = pickle.dumps(RuntimeError(f"{outcome!r} {getattr(outcome, '__notes__', '')}"))
    pipe.send_bytes(data)
    pipe.recv_bytes()  # Leaving early would break a collective that a slower rank is still in.
    sys.stdout.flush()
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(0)


class Job:
    """Started ranks. One rank runs without torch.distributed."""

    def __init__(self, world, function, *args, nodes=1, hosts=None, env=None, **kwargs):
        """Start `function(*args, **kwargs)` on each rank.

        Args:
            nodes: How many nodes share the ranks evenly, or a list of their sizes.
            hosts: A name for the host of each node. A rank then finds only the agents that were started on a host
                of that name, so a restart can have its hosts in another order, or new ones.
            env: Variables to set, or with None to unset.
        """
        sizes = [world // nodes] * nodes if isinstance(nodes, int) else nodes
        places = [(node, local_rank) for node, size in enumerate(sizes) for local_rank in range(size)]
        if len(places) != world:
            raise ValueError(f"{world} ranks do not fit nodes={nodes}")
        self.processes = []
        self.hosts = []
        """For each rank, what `host_of` gives there."""
        self._pipes = []
        for rank, (node, local_rank) in enumerate(places):
            launcher = {
                "RANK": rank,
                "WORLD_SIZE": world,
                "LOCAL_RANK": local_rank,
                "LOCAL_WORLD_SIZE": sizes[node],
                "GROUP_RANK": node,
                "GLOO_SOCKET_IFNAME": "lo",
            }
            merged = {**os.environ, **(launcher if world > 1 else {}), **(env or {})}
            if hosts:
                merged[_HOST] = hosts[node]
            variables = {name: str(value) for name, value in merged.items() if value is not None}
            ours, theirs = CONTEXT.Pipe()
            process = CONTEXT.Process(
                target=_main, args=(theirs, function, args, kwargs, rank, world, variables)
            )
            process.start()
            theirs.close()
            # After an interrupted test, the exit would otherwise wait for this rank for ever.
            Finalize(self, process.kill, exitpriority=0)
            self.processes.append(process)
            self.hosts.append(host_of(variables))
            self._pipes.append(ours)
        if world > 1:
            from torch.distributed import TCPStore

            # Only now: a rank that is forked while the store's thread serves another can inherit a held lock.
            self._store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            for pipe in self._pipes:
                pipe.send(self._store.port)

    def outcomes(self, timeout=200):
        """What each rank returned or raised, or `Died`."""
        outcomes = {}
        deadline = time.monotonic() + timeout
        try:
            while len(outcomes) < len(self.processes):
                pending = [rank for rank in range(len(self.processes)) if rank not in outcomes]
                if time.monotonic() > deadline:
                    raise TimeoutError(f"ranks {pending} are still running; the others gave {outcomes}")
                wait([self._pipes[rank] for rank in pending], 0.05)
                for rank in pending:
                    self._collect(rank, outcomes)
        finally:
            for rank, process in enumerate(self.processes):
                if rank in outcomes and process.is_alive():
                    with suppress(ConnectionError):  # A killed rank closes its pipe before it counts as dead.
                        self._pipes[rank].send_bytes(b"")
                    process.join(10)
                process.kill()
                process.join()
                self._pipes[rank].close()
            self._store = None
        return [outcomes[rank] for rank in sorted(outcomes)]

    def _collect(self, rank, outcomes):
        """Record a rank's outcome, if it has sent one or has died."""
        process, pipe = self.processes[rank], self._pipes[rank]
        try:
            if pipe.poll():
                outcomes[rank] = pickle.loads(pipe.recv_bytes())
                return
        except (EOFError, ConnectionError):
            process.join()
        if not process.is_alive():
            outcomes[rank] = Died(process.exitcode)


def outcomes(world, function, *args, **kwargs):
    """Run a job, and give what each rank returned or raised, or `Died`."""
    return Job(world, function, *args, **kwargs).outcomes()


def run(world, function, *args, **kwargs):
    """Run a job that must succeed, and give what each rank returned."""
    results = outcomes(world, function, *args, **kwargs)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    assert not any(isinstance(result, Died) for result in results), results
    return results
