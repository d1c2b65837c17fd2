"""Faults of the nodes that `harness.ranks` emulates on one machine: lose one, kill all, damage a buffer.

A `host` is an item of a job's `hosts`, or without those the number of a node. `None` stands for every host.
"""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import psutil

from ckptio.agent import protocol
from harness.files import flip_bit
from harness.ranks import host_of

STAGING = "ckptio-staging"
REPLICA = "ckptio-replica"


def agents(url, host=None):
    """The processes of a run's agents on a host, oldest first.

    They are known by their sockets, so this also finds one that is orphaned, paused or still starting.
    """
    names = {"@" + address[1:] for address in protocol.addresses(str(url))}
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cmdline()[-1:] != ["ckptio.agent"]:
                continue
            serves_the_run = any(connection.laddr in names for connection in process.net_connections("unix"))
            if serves_the_run and _is_on(host, host_of(process.environ())):
                found.append(process)
    return sorted(found, key=psutil.Process.create_time)


def ranks(job, host=None):
    """The processes of a job's living ranks on a host."""
    found = []
    for process, its_host in zip(job.processes, job.hosts, strict=True):
        with suppress(psutil.NoSuchProcess):
            if process.is_alive() and _is_on(host, its_host):
                found.append(psutil.Process(process.pid))
    return found


def _is_on(wanted, host):
    return wanted is None or str(wanted) == host


def pause(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.suspend()


def unpause(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def kill(processes):
    """Kill processes so that none sees another die, and wait until they have let go of their files."""
    pause(processes)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + 60
    while living := list(filter(is_alive, processes)):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{living} did not die")
        time.sleep(0.002)


def is_alive(process):
    """Whether any thread is left. Nobody may be there to reap an orphan."""
    try:
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.NoSuchProcess:
        return False


def kill_everything(url, job=None, host=None):
    """Kill a run's agents, and the ranks of `job`, as a scheduler does. No agent begins its rescue."""
    its_ranks = ranks(job, host) if job else []
    pause(its_ranks)  # First, so that they start no agent after the search.
    kill(its_ranks + agents(url, host))


def lose_node(url, host, job=None, folder=None):
    """Kill a host's agents and ranks, and delete `folder`, which stands for its disk."""
    kill_everything(url, job, host)
    if folder and os.path.exists(folder):
        shutil.rmtree(folder)


def buffers(process, kind):
    """A path to each buffer that a process holds, of the kind `STAGING` or `REPLICA`. Empty ones are left out."""
    paths = {}
    with suppress(FileNotFoundError, ProcessLookupError):
        for path in list(Path(f"/proc/{process.pid}/fd").iterdir()):
            with suppress(FileNotFoundError):
                if os.readlink(path).startswith(f"/memfd:{kind}") and (status := path.stat()).st_size:
                    paths[status.st_ino] = path  # Several descriptors may stand for one buffer.
    return list(paths.values())


def flip_in_buffers(process, kind, offset=0, bit=0):
    """Flip one bit in each of a process's buffers of a kind. There must be one."""
    paths = buffers(process, kind)
    assert paths, f"{process} holds no buffer named {kind}"
    for path in paths:
        flip_bit(path, offset, bit)
