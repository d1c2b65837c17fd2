"""Three emulated nodes of one rank each, their storage, and the faults that the benchmarks give them."""

import itertools
import os
import statistics
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from benchmarks import slow_disk, trainer
from benchmarks.measure import evict, scratch
from benchmarks.trainer import Finished, Raised, Resumed, Saved, Stepped
from harness import nodes
from harness.minio import minio_server
from harness.proxy import Proxy
from harness.ranks import CONTEXT, Job, run

NODES = 3
GIGABIT = 125e6
"""In bytes per second."""
_PATIENCE = 300
"""The most seconds to wait for a report."""


def preload():
    """Have the ranks start with everything imported. Imports are part of the launcher's own start."""
    modules = ["benchmarks.trainer", "torch._dynamo", "ckptio.checkpointer", "ckptio.standalone_load"]
    storages = ["benchmarks.slow_disk", "ckptio.backends.s3.backend", "s3torchconnector.dcp"]
    CONTEXT.set_forkserver_preload([*modules, *storages])


class DiskStorage:
    """A folder on the local disk. `base` is its path, and `url` is how jobs reach it."""

    def __init__(self, folder):
        self.base = self.url = str(folder / "storage")
        slow_disk.install(folder / "site")

    def __str__(self):
        return "the local disk"

    def limit_writes(self, rate):
        """For the jobs that start from now on: bytes per second from all nodes together, or `None`."""
        self.url = f"{slow_disk.SCHEME}://{self.base}" if rate else self.base
        if rate:
            os.environ[slow_disk.RATE] = str(rate / NODES)

    def drop_cache(self):
        evict(self.base)


class S3Storage:
    """A bucket. With a `bandwidth`, all nodes share that many bytes per second in each direction."""

    def __init__(self, server, proxy, bandwidth):
        self.proxy = proxy
        self._server = server
        self._bandwidth = bandwidth
        self._bucket = server.new_bucket()
        self.base = self.url = f"s3://{self._bucket}"
        os.environ.update(server.env)
        self.limit_writes(None)

    def __str__(self):
        return "S3" + (
            f" at {self._bandwidth / NODES / GIGABIT:g} Gbit/s for each node" if self._bandwidth else ""
        )

    def limit_writes(self, rate):
        self.proxy.throttle(writes=rate or self._bandwidth, reads=self._bandwidth)
        # The proxy takes CPU time, so it stands in between only where it is needed.
        endpoint = self.proxy.endpoint if rate or self._bandwidth else self._server.endpoint
        os.environ["AWS_ENDPOINT_URL"] = endpoint

    def drop_cache(self):
        """The server's caches are its own affair."""

    def newest_of_dcp(self):
        """The highest step under DCP/ that has its metadata, which DCP writes last, or 0."""
        keys = [key.split("/") for key in self._server.keys(self._bucket)]
        return max((int(key[1]) for key in keys if key[0] == "DCP" and key[-1] == ".metadata"), default=0)


class Cluster:
    """Runs one job at a time, and keeps its `reports`. Each host has a folder in `disks` for its own disk."""

    def __init__(self, training, storage, folder):
        self.training = training
        self.storage = storage
        self.disks = folder / "disks"
        self.reports = []
        self._run = f"{storage.base}/ckptio"
        self._new_hosts = (f"host-{number}" for number in itertools.count())
        self._hosts = [next(self._new_hosts) for _ in range(NODES)]
        self._job = None
        self._pipe = None

    @property
    def ckptio_url(self):
        return f"{self.storage.url}/ckptio"

    @property
    def dcp_url(self):
        return f"{self.storage.base}/DCP"

    def start(self, make_saver, last_step=None):
        """Start a job of `trainer.train`, and wait until it has resumed."""
        self.reports = []
        self._pipe, theirs = CONTEXT.Pipe(duplex=False)
        with theirs:
            arguments = (theirs, self.training, make_saver, last_step)
            self._job = Job(NODES, trainer.train, *arguments, nodes=NODES, hosts=self._hosts)
        self._wait_for_all(Resumed)

    def reported(self, kind):
        return [report for report in self.reports if isinstance(report, kind)]

    def wait_for(self, kind, condition):
        """The job's first report of a kind that meets a condition."""
        deadline = time.monotonic() + _PATIENCE
        for position in itertools.count():
            if position == len(self.reports):
                if time.monotonic() > deadline or not self._pipe.poll(_PATIENCE):
                    raise TimeoutError(f"No fitting {kind.__name__} came. The last were {self.reports[-3:]}.")
                self.reports.append(self._pipe.recv())
            report = self.reports[position]
            if isinstance(report, Raised):
                raise RuntimeError(f"A rank has failed:\n{report.trace}")
            if isinstance(report, kind) and condition(report):
                return report

    def wait_for_step(self, step):
        return self.wait_for(Stepped, lambda report: report.step >= step)

    def _wait_for_all(self, kind):
        return [self.wait_for(kind, lambda report, rank=rank: report.rank == rank) for rank in range(NODES)]

    def finish(self):
        """Wait for the last step and its save. Returns the ranks' fingerprints."""
        return [report.fingerprint for report in self._wait_for_all(Finished)]

    def restoring(self):
        """When the first rank began to restore, and when the last had resumed."""
        reports = self.reported(Resumed)
        return min(report.began_at for report in reports), max(report.ended_at for report in reports)

    def cpu_seconds(self):
        """What the job's ranks and the run's agents have used."""
        processes = nodes.ranks(self._job) + nodes.agents(self._run)
        return sum(process.cpu_times().user + process.cpu_times().system for process in processes)

    def crash(self):
        """Kill the ranks, as a launcher does when one has failed. The agents live on."""
        if not self._job:
            return
        nodes.kill(nodes.ranks(self._job))
        self._job.outcomes()
        self._job = None
        with self._pipe, suppress(EOFError):
            while self._pipe.poll():
                self.reports.append(self._pipe.recv())

    def lose_node(self, node):
        """Kill a node's rank and agents, and delete its disk. The job dies, and the next has an empty host there."""
        nodes.pause(nodes.ranks(self._job))  # So that they have no time to act on the loss.
        nodes.lose_node(self._run, self._hosts[node], self._job, self.disks / self._hosts[node])
        self.crash()
        self._hosts[node] = next(self._new_hosts)

    def kill_everything(self):
        nodes.kill_everything(self._run, self._job)
        self.crash()


@contextmanager
def cluster_on(storage, training, bandwidth=None):
    """A cluster with an empty storage: "disk", or "s3" with any `bandwidth` in bytes per second for each node."""
    with ExitStack() as stack:
        folder = stack.enter_context(scratch())
        if storage == "disk":
            cluster = Cluster(training, DiskStorage(folder), folder)
        else:
            server = stack.enter_context(minio_server(folder))
            proxy = stack.enter_context(Proxy(server.port))
            cluster = Cluster(training, S3Storage(server, proxy, bandwidth and bandwidth * NODES), folder)
        stack.callback(cluster.kill_everything)
        yield cluster


def expected_fingerprints(training, steps):
    """For each of `steps`, the ranks' fingerprints in a job that neither saves nor fails."""
    by_rank = run(NODES, trainer.fingerprints_without_faults, training, steps)
    return {step: [fingerprints[step] for fingerprints in by_rank] for step in steps}


@dataclass(frozen=True)
class Pace:
    """A stretch of a job without faults. All but `steps` and `saves` are seconds."""

    steps: int
    saves: int
    seconds: float
    blocked: float
    cpu: float
    until_safe: float
    """For each save: from the call to the commit, or to a snapshot's acknowledgement."""

    @property
    def step(self):
        return self.seconds / self.steps

    def lost_per_save(self, plain):
        """Against the pace of a job that saves nothing."""
        return (self.seconds - self.steps * plain.step) / self.saves

    def cpu_per_save(self, plain):
        return (self.cpu - self.steps * plain.cpu / plain.steps) / self.saves


def measure_pace(cluster, make_saver, kind, count):
    """Run a job for `count` reports of a kind, `Saved` or `Stepped`, after three, which touch all its buffers."""

    def wait_for_more(step, reports):
        for _ in range(reports):
            step = cluster.wait_for(kind, lambda report, step=step: report.step > step).step
        return cluster.wait_for_step(step), cluster.cpu_seconds()

    cluster.start(make_saver)
    first, cpu_at_first = wait_for_more(0, reports=3)
    last, cpu_at_last = wait_for_more(first.step, reports=count)
    cluster.kill_everything()

    steps = range(first.step + 1, last.step + 1)
    waits = [report.ended_at - report.began_at for report in cluster.reported(Saved) if report.step in steps]
    return Pace(
        steps=len(steps),
        saves=len(waits),
        seconds=last.ended_at - first.ended_at,
        blocked=sum(report.blocked for report in cluster.reported(Stepped) if report.step in steps),
        cpu=cpu_at_last - cpu_at_first,
        until_safe=statistics.median(waits or [0]),
    )
