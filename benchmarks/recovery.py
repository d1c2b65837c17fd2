"""What a lost node, a snapshot and an outage cost a job of three nodes: python -m benchmarks.recovery --help

`restart` times a restart after a fault, from `Checkpointer(...)` on, beside cold loads of the same state from the
storage. Each is done by new processes, and checked against a job without faults. `snapshots` measures what the
copies of a snapshot cost training, and `outage` what it costs that S3 is away.
"""

import argparse
import time
from functools import partial
from typing import NamedTuple

from benchmarks.measure import Results, evict
from benchmarks.testbed import GIGABIT, NODES, cluster_on, expected_fingerprints, measure_pace, preload
from benchmarks.trainer import CkptioLoader, CkptioSaver, DcpSaver, NoSaver, Resumed, Saved, Stepped, Training
from ckptio.store.read.nearer import ANOTHER_NODE, LOCAL_DISK
from harness.proxy import OUTAGES

PARTS = ("restart", "snapshots", "outage")
STORAGES = {"disk": ("disk", None), "s3": ("s3", None), "s3-gigabit": ("s3", GIGABIT)}
"""The kind of each, and its bandwidth for each node."""
RESTART_TARGET = 4
"""How many times as fast as the fastest cold load a restart after a lost node should be."""
OUTAGE_TARGET = 10
"""The most seconds that an outage of 35 s should cost."""
SNAPSHOT_INTERVAL = 4
SAVE_INTERVAL = 32
"""Long enough for a save to end before the next is due, or the usual pace would include waits."""


class Fault(NamedTuple):
    loses_node: bool
    """If not, every process is killed, and the job has a `local_dir`."""
    write_limit: float | None = None
    """In bytes per second."""


FAULTS = {
    "a node is lost": Fault(loses_node=True),
    "a node is lost, and the storage writes 10 MB/s": Fault(loses_node=True, write_limit=10e6),
    "every process is killed, with local_dir": Fault(loses_node=False),
}


class Restarts:
    """Restores on one cluster, and their times. Each job trains one step more than the last has saved."""

    def __init__(self, cluster, expected, options):
        self._cluster = cluster
        self._expected = expected
        self._options = options
        self._results = Results(f"{cluster.training}, on {cluster.storage}")
        self._sources = {}
        self._last_step = 1

    @staticmethod
    def steps(rounds):
        """Those after which a job may end."""
        return range(1, 2 + len(FAULTS) * (rounds + 1))

    def measure(self):
        self._cold_loads()
        for row, fault in FAULTS.items():
            self._restarts(row, fault)
        targets = {row: RESTART_TARGET for row, fault in FAULTS.items() if fault.loses_node}
        self._results.show(targets)
        for row, source in self._sources.items():
            print(f"  {row}: the ranks read from {source}", flush=True)

    def _run_job(self, make_saver, last_step):
        self._cluster.start(make_saver, last_step)
        assert self._cluster.finish() == self._expected[last_step], f"{make_saver} loaded wrong values"

    def _record(self, row, name):
        """Note the times of the job that has just finished."""
        began_at, resumed_at = self._cluster.restoring()
        first_step = self._cluster.reported(Stepped)[0]
        self._results.add(row, name, resumed_at - began_at)
        self._results.add(f"{row}, to the end of the first step", name, first_step.trained_at - began_at)

    def _cold_loads(self):
        """Save step 1 with each tool, and time its loads. Every fault's row gets these times, to compare with."""
        cluster = self._cluster
        savers = [partial(CkptioSaver, url=cluster.ckptio_url, save_interval=1)]
        loads = {
            "ckptio, a cold resume": partial(CkptioSaver, url=cluster.ckptio_url),
            "a cold ckptio.load": partial(CkptioLoader, url=cluster.ckptio_url, step=1),
        }
        if not self._options.no_dcp:
            savers.append(partial(DcpSaver, url=cluster.dcp_url, interval=1))
            loads["a cold load by DCP"] = partial(DcpSaver, url=cluster.dcp_url, newest=1)
        for make_saver in savers:
            self._run_job(make_saver, last_step=1)
            cluster.kill_everything()
        for name, make_saver in list(loads.items()) * self._options.rounds:
            cluster.storage.drop_cache()
            self._run_job(make_saver, last_step=2)
            for row in FAULTS:
                self._record(row, name)
            cluster.kill_everything()

    def _restarts(self, row, fault):
        """Each job ends with an acknowledged snapshot, and then the fault strikes. The first is not timed."""
        cluster = self._cluster
        cluster.storage.limit_writes(fault.write_limit)
        self._resume_and_snapshot(fault)
        for number in range(self._options.rounds):
            if fault.loses_node:
                cluster.lose_node(number % NODES)
            else:
                cluster.kill_everything()
                evict(cluster.disks)
            cluster.storage.drop_cache()
            self._resume_and_snapshot(fault)

            resumed = cluster.reported(Resumed)[0]
            assert resumed.step == self._last_step - 1, f"the snapshot was lost: {resumed}"
            # The new host is empty, so if nothing came from the storage, all its share came from another node.
            nearest = ANOTHER_NODE if fault.loses_node else LOCAL_DISK
            assert nearest in resumed.source and "storage" not in resumed.source, resumed
            self._sources[row] = resumed.source
            self._record(row, "ckptio")
        cluster.kill_everything()

    def _resume_and_snapshot(self, fault):
        self._last_step += 1
        make_saver = partial(
            CkptioSaver,
            url=self._cluster.ckptio_url,
            disks=None if fault.loses_node else self._cluster.disks,
            memory_interval=self._last_step,
            keep_last=2,
        )
        self._run_job(make_saver, self._last_step)


def restart(training, options):
    expected = expected_fingerprints(training, Restarts.steps(options.rounds))
    for name in options.storages:
        kind, bandwidth = STORAGES[name]
        with cluster_on(kind, training, bandwidth) as cluster:
            Restarts(cluster, expected, options).measure()


def snapshots(training, options):
    """Show what a snapshot costs with and without its other copies, against a job that takes none."""
    with cluster_on("disk", training) as cluster:
        plain = measure_pace(cluster, NoSaver, Stepped, count=16)
    print(f"\n{training}: seconds for each snapshot, with one every {SNAPSHOT_INTERVAL} steps")
    columns = ("blocked", "lost", "CPU", "acknowledged", "steps/s")
    print(f"  {'':28}" + "".join(f"{column:>14}" for column in columns))
    print(f"  {'no snapshots':84}{1 / plain.step:14.2f}")
    for name, replicas, has_disk in [
        ("no replicas", 0, False),
        ("one replica", 1, False),
        ("one replica and local_dir", 1, True),
    ]:
        with cluster_on("disk", training) as cluster:
            make_saver = partial(
                CkptioSaver,
                url=cluster.ckptio_url,
                disks=cluster.disks if has_disk else None,
                memory_interval=SNAPSHOT_INTERVAL,
                replicas=replicas,
            )
            pace = measure_pace(cluster, make_saver, Saved, count=2 * options.rounds)
        costs = (
            pace.blocked / pace.saves,
            pace.lost_per_save(plain),
            pace.cpu_per_save(plain),
            pace.until_safe,
        )
        print(f"  {name:28}{''.join(f'{cost:14.3f}' for cost in costs)}{1 / pace.step:14.2f}", flush=True)


def outage(training, kind, seconds):
    """Show the training time that is lost from the start of an outage to the next commit."""
    with cluster_on("s3", training, GIGABIT) as cluster:
        intervals = {"save_interval": SAVE_INTERVAL, "memory_interval": SNAPSHOT_INTERVAL}
        cluster.start(partial(CkptioSaver, url=cluster.ckptio_url, keep_last=2, **intervals))
        # The usual pace is that of two rounds of saves. The outage begins with the save that follows them.
        warm = cluster.wait_for_step(SAVE_INTERVAL)
        first = cluster.wait_for_step(3 * SAVE_INTERVAL)
        with cluster.storage.proxy.outage(kind):
            time.sleep(seconds)
        back_at = time.monotonic()
        commit = cluster.wait_for(Saved, lambda report: report.is_committed and report.ended_at > back_at)
        last = cluster.wait_for(Stepped, lambda report: report.ended_at > commit.ended_at)
    steps = [report for report in cluster.reported(Stepped) if first.step < report.step <= last.step]

    usual_step = (first.ended_at - warm.ended_at) / (first.step - warm.step)
    lost = last.ended_at - first.ended_at - len(steps) * usual_step
    blocked = [step.blocked for step in steps]
    print(f"\n{training}: S3 is away for {seconds:g} s ({kind})")
    print(f"  Training was blocked for {sum(blocked):.1f} s, and at most for {max(blocked):.1f} s at a time.")
    print(f"  The next commit came {commit.ended_at - back_at:.1f} s after the outage.")
    verdict = "met" if lost <= OUTAGE_TARGET else "MISSED"
    print(f"  => {lost:.1f} s of training lost; the target of {OUTAGE_TARGET} s is {verdict}", flush=True)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    parser.add_argument("--wrappers", nargs="+", choices=["fsdp2", "ddp"], default=["fsdp2", "ddp"])
    parser.add_argument("--storages", nargs="+", choices=STORAGES, default=list(STORAGES))
    parser.add_argument("--outages", nargs="+", choices=OUTAGES, default=["refused", "black hole"])
    parser.add_argument("--outage-seconds", type=float, default=35)
    parser.add_argument("--megabytes", type=float, default=1000, help="the size of a checkpoint")
    parser.add_argument("--step-seconds", type=float, default=0.25, help="how long each step sleeps")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-dcp", action="store_true", help="time ckptio alone")
    parser.add_argument("--tiny", action="store_true", help="only see that it runs")
    if parser.parse_args().tiny:
        parser.set_defaults(megabytes=3, step_seconds=0.01, rounds=1, outage_seconds=1, outages=["refused"])
        parser.set_defaults(wrappers=["fsdp2"], storages=["disk"])
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    return options


def main():
    options = parse_options()
    preload()
    trainings = [Training(wrapper, options.megabytes, options.step_seconds) for wrapper in options.wrappers]
    for training in trainings:
        if "restart" in options.parts:
            restart(training, options)
        if "snapshots" in options.parts:
            snapshots(training, options)
    if "outage" in options.parts:
        for kind in options.outages:
            outage(trainings[0], kind, options.outage_seconds)


if __name__ == "__main__":
    main()
