"""Jobs on emulated hosts that crash with snapshots in their tiers, and the restarts that follow.

While the file `hold` is beside the run, no data reaches the storage. So the dead job's agents cannot commit anything,
and a restart that waited for an upload would hang.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist

import ckptio
from harness import nodes
from harness.ranks import host_of, run
from tests.support.gates import gated, warnings_logged
from tests.support.training import eventually, rank

TWO = ("a", "b")
THREE = ("a", "b", "c")
LENGTH = 700_000
"""Of each rank's tensor, which then spans three blocks."""


def on_hosts(hosts, function, *args, **kwargs):
    """Run a job with one rank on each host. All must give the same result."""
    results = run(len(hosts), function, *args, nodes=len(hosts), hosts=hosts, **kwargs)
    assert all(result == results[0] for result in results), results
    return results[0]


def barrier():
    if dist.is_initialized():
        dist.barrier()


def set_gate(url, name, is_closed=True):
    """All ranks call this."""
    barrier()
    if rank() == 0 and is_closed:
        (url.parent / name).touch()
    elif rank() == 0:
        (url.parent / name).unlink(missing_ok=True)
    barrier()


def disk_of(url, host):
    return url.parent / f"disk-{host}"


def left_on_disks(url):
    return sorted(path for disk in url.parent.glob("disk-*") for path in disk.rglob("*"))


def part_files(url, host, number="*", of_rank="*"):
    return sorted(disk_of(url, host).rglob(f"save-{number}-rank-{of_rank}.part"))


def lose(url, host):
    nodes.lose_node(url, host, folder=disk_of(url, host))


def assert_nothing_is_left(url):
    eventually(lambda: not nodes.agents(url))
    assert left_on_disks(url) == []
    assert list(url.glob("jobs/*")) == []


def values_at(step):
    return torch.arange(LENGTH, dtype=torch.float32) + 1000 * step + rank() / 4


class Script:
    """One rank of a job whose state tells its step and its rank. It crashes unless it is closed."""

    def __init__(self, url, *, disk=False, **options):
        self.url = url
        self.warnings = warnings_logged()
        self.events = []
        self.state = {"values": values_at(0), "step": 0}
        if disk:
            options["local_dir"] = disk_of(url, host_of())
        self.ckpt = ckptio.Checkpointer(gated(url), self.state, listeners=[self.events.append], **options)

    def move_to(self, step):
        self.state["values"].copy_(values_at(step))
        self.state["step"] = step

    def save(self, step, *, durable=True):
        self.move_to(step)
        return self.ckpt.save(step, durable=durable)

    def maybe_save(self, step):
        self.move_to(step)
        return self.ckpt.maybe_save(step)

    def snapshots(self, *steps):
        for step in steps:
            self.save(step, durable=False).result()

    def resume(self, step=None):
        """Checks what was restored."""
        self.move_to(0)
        step = self.ckpt.resume(step)
        assert self.state["step"] == step and self.state["values"].equal(values_at(step))
        return step

    def open_gate(self):
        set_gate(self.url, "hold", is_closed=False)

    def close(self):
        self.open_gate()
        self.ckpt.close()


def crash(url, *, committed=(), snapshots=(2, 3), **options):
    """Commit some steps, take snapshots of later ones, and die."""
    script = Script(url, memory_interval=1, **options)
    script.resume()
    for step in committed:
        script.save(step).result()
    set_gate(url, "hold")
    script.snapshots(*snapshots)


class Resumed(NamedTuple):
    step: int
    source: str | None


def restart(url, **options):
    """Resume while the storage's writes are held, and then end well."""
    script = Script(url, **options)
    step = script.resume()
    script.close()
    return Resumed(step, script.ckpt.resumed and script.ckpt.resumed.source)
