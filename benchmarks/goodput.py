"""The share of a run's time that goes to useful steps, in spite of faults: python -m benchmarks.goodput --help

Three nodes train the same steps with ckptio and with DCP, and meet the same faults at the same points: trainers
crash, nodes are lost, and once the storage is away. The storage is S3 with a limited bandwidth. Each tool runs at
the intervals around Young and Daly's estimate for it, and its best run counts. The clock stands still from a
failure until the next job has built its model, which is the launcher's own start. Every run must end in the state
of a run without faults.
"""

import argparse
import bisect
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from benchmarks.testbed import GIGABIT, NODES, cluster_on, expected_fingerprints, measure_pace, preload
from benchmarks.trainer import CkptioSaver, DcpSaver, NoSaver, Saved, Stepped, Training

TARGET = 4
"""How many times as much time as ckptio DCP should lose."""
SAVE_INTERVAL = 48
"""For ckptio's saves to storage. The interval that varies is that of its snapshots."""
CRASH = "a crash"
LOST_NODE = "a lost node"
OUTAGE = "an outage"


class Fault(NamedTuple):
    at: float
    """How many steps are done when it strikes, with a fraction of the next."""
    kind: str
    node: int = 0
    """The one that is lost."""
    steps: float = 0
    """How long an outage lasts."""


def draw_faults(steps, failures, seed):
    """Failures at equal distances, and an outage that is over well before the next of them.

    What a failure costs depends on how long ago the last save was. Random instants would take hours to average that
    out. But 5 failures that are 144 / 5 steps apart fall evenly over the time between two saves, for every interval
    that divides 144. So do any other two such numbers that have no common factor.
    """
    rng = random.Random(seed)
    distance = steps / failures
    first = rng.uniform(distance / 2, distance)
    kinds = [CRASH if number % 2 else LOST_NODE for number in range(failures)]
    rng.shuffle(kinds)
    faults = [
        Fault(first + number * distance, kind, rng.randrange(NODES)) for number, kind in enumerate(kinds)
    ]
    outage = Fault(rng.choice(faults[:-1]).at + distance / 8, OUTAGE, steps=distance / 3)
    return sorted([*faults, outage])


def ckptio_saver(cluster, interval):
    options = {"memory_interval": interval, "save_interval": SAVE_INTERVAL, "keep_last": 2}
    return partial(CkptioSaver, url=cluster.ckptio_url, **options)


def dcp_saver(cluster, interval):
    return partial(DcpSaver, url=cluster.dcp_url, newest=cluster.storage.newest_of_dcp(), interval=interval)


class Tool(NamedTuple):
    saver: Callable
    """Gives the saver for the next job of a cluster, at an interval."""
    trial_interval: int
    """At which the cost of a save is measured."""
    runs: int
    """How many intervals are tried."""


TOOLS = {
    "ckptio": Tool(ckptio_saver, trial_interval=3, runs=2),
    "DCP": Tool(dcp_saver, trial_interval=8, runs=3),
}


@dataclass
class Account:
    """Where the seconds of a run went. `plain_step` is how long a step takes if nothing is saved."""

    steps: int
    plain_step: float
    saves: int = 0
    """Those that were committed, and snapshots that were acknowledged."""
    total: float = 0
    restoring: float = 0
    blocked: float = 0
    training: float = 0
    """In all steps, whether their work was kept or not, at the pace of `plain_step`."""

    def add_job(self, cluster, killed_at=None):
        """Count the cluster's last job, up to its death or else to the end of its last step."""
        began_at, resumed_at = cluster.restoring()
        steps = cluster.reported(Stepped)
        stepped_at = steps[-1].ended_at if steps else resumed_at
        ended_at = max(stepped_at, killed_at or 0)
        self.saves += len(cluster.reported(Saved))
        self.total += ended_at - began_at
        self.restoring += resumed_at - began_at
        self.blocked += sum(step.blocked for step in steps)
        self.training += len(steps) * self.plain_step + ended_at - stepped_at

    @property
    def useful(self):
        return self.steps * self.plain_step

    @property
    def lost(self):
        return self.total - self.useful

    def __str__(self):
        repeated = self.training - self.useful
        slowed = self.lost - self.blocked - repeated - self.restoring
        seconds = (self.lost, self.blocked, slowed, repeated, self.restoring)
        return f"{self.saves:10}{self.useful / self.total:10.1%}" + "".join(
            f"{value:10.2f}" for value in seconds
        )


class Comparison:
    """What the runs have in common."""

    def __init__(self, options):
        self._options = options
        training = Training(options.wrapper, options.megabytes, options.step_seconds)
        self._new_cluster = partial(cluster_on, "s3", training, options.gigabits * GIGABIT)
        self._faults = draw_faults(options.steps, options.failures, options.seed)
        self._expected = expected_fingerprints(training, [options.steps])[options.steps]
        with self._new_cluster() as cluster:
            self._plain = measure_pace(cluster, NoSaver, Stepped, count=16)
            print(f"{training}, on {cluster.storage}: {options.steps} steps of {self._plain.step:.3f} s")
        print(
            "Faults: " + ", ".join(f"{fault.kind} at step {fault.at:.1f}" for fault in self._faults),
            flush=True,
        )

    def intervals_around_estimate(self, name):
        """Measure what a tool's save costs, and give the intervals that are worth a run."""
        tool, steps = TOOLS[name], self._options.steps
        with self._new_cluster() as cluster:
            pace = measure_pace(cluster, tool.saver(cluster, tool.trial_interval), Saved, count=3)
        cost = max(pace.lost_per_save(self._plain), pace.blocked / pace.saves)
        between_failures = steps / self._options.failures * self._plain.step
        young_daly = math.sqrt(2 * cost * between_failures)
        print(
            f"{name}: a save costs {cost:.3f} s, and is safe after {pace.until_safe:.2f} s. "
            f"Young and Daly's interval is {young_daly / self._plain.step:.1f} steps.",
            flush=True,
        )
        # Saves cannot follow each other faster than they end. The first interval is the last one below the estimate.
        estimate = max(young_daly, pace.until_safe) / self._plain.step
        intervals = [interval for interval in range(1, steps + 1) if steps % interval == 0]
        first = max(bisect.bisect_left(intervals, estimate) - 1, 0)
        return intervals[first : first + (1 if self._options.tiny else tool.runs)]

    def run(self, name, interval):
        """Train all steps through all faults."""
        steps = self._options.steps
        account = Account(steps, self._plain.step)
        with self._new_cluster() as cluster:
            cluster.start(TOOLS[name].saver(cluster, interval), steps)
            for fault in self._faults:
                self._wait_until(cluster, fault.at)
                if fault.kind == OUTAGE:
                    with cluster.storage.proxy.outage("503"):
                        time.sleep(fault.steps * self._plain.step)
                    continue
                killed_at = time.monotonic()
                if fault.kind == LOST_NODE:
                    cluster.lose_node(fault.node)
                else:
                    cluster.crash()
                account.add_job(cluster, killed_at)
                cluster.start(TOOLS[name].saver(cluster, interval), steps)
            assert cluster.finish() == self._expected, (
                f"{name} did not end in the state of a run without faults"
            )
            account.add_job(cluster)
        return account

    def _wait_until(self, cluster, progress):
        reached_at = cluster.wait_for_step(int(progress)).ended_at
        time.sleep(max(reached_at + progress % 1 * self._plain.step - time.monotonic(), 0))


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wrapper", choices=["fsdp2", "ddp"], default="fsdp2")
    parser.add_argument("--megabytes", type=float, default=300, help="the size of a checkpoint")
    # At a higher rate, MinIO and the proxy fill two cores, and DCP would pay for their work.
    parser.add_argument("--gigabits", type=float, default=0.5, help="the storage's bandwidth for each node")
    parser.add_argument("--step-seconds", type=float, default=0.25, help="how long each step sleeps")
    parser.add_argument("--steps", type=int, default=144)
    parser.add_argument(
        "--failures", type=int, default=5, help="best with no factor in common with the steps"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--ckptio-intervals", nargs="+", type=int, help="instead of those around the estimate"
    )
    parser.add_argument("--dcp-intervals", nargs="+", type=int, help="likewise")
    parser.add_argument("--no-dcp", action="store_true", help="time ckptio alone")
    parser.add_argument("--tiny", action="store_true", help="only see that it runs")
    if parser.parse_args().tiny:
        parser.set_defaults(megabytes=3, step_seconds=0.05, steps=25, failures=2, dcp_intervals=[5])
    options = parser.parse_args()
    if not 2 <= options.failures <= options.steps / 8:
        parser.error("there must be at least 2 failures, and at least 8 steps for each")
    return options


def main():
    options = parse_options()
    preload()
    comparison = Comparison(options)
    chosen = {"ckptio": options.ckptio_intervals}
    if not options.no_dcp:
        chosen["DCP"] = options.dcp_intervals
    intervals = {name: given or comparison.intervals_around_estimate(name) for name, given in chosen.items()}

    columns = ("saves", "useful", "lost, s", "blocked", "slowed", "repeated", "restoring")
    print(f"\n  {'':26}" + "".join(f"{column:>10}" for column in columns))
    least_lost = dict.fromkeys(intervals, math.inf)
    for name in intervals:
        for interval in intervals[name]:
            account = comparison.run(name, interval)
            print(f"  {f'{name}, interval {interval}':26}{account}", flush=True)
            least_lost[name] = min(least_lost[name], account.lost)
    if not options.no_dcp:
        ratio = least_lost["DCP"] / least_lost["ckptio"]
        verdict = "met" if ratio >= TARGET else "MISSED"
        print(f"  => DCP at its best loses {ratio:.2f}x as much time; the target of {TARGET}x is {verdict}")


if __name__ == "__main__":
    main()
