"""Clocks, caches and tables that the benchmarks share."""

import os
import shutil
import statistics
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from harness.files import files

ROOT = Path(__file__).resolve().parents[1]


@contextmanager
def scratch(parent=None):
    """A folder on the checkout's disk: /tmp is often memory."""
    parent = Path(parent or ROOT / "runs")
    parent.mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="bench-", dir=parent))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def make_durable(path):
    """Sync a file or a folder's files, and the folder above, for a peer that does not."""
    for file in [*files(path), Path(path).parent]:
        fd = os.open(file, os.O_RDONLY)
        os.fsync(fd)
        os.close(fd)


def _opened(path):
    for file in files(path):
        # A running job's retention makes and deletes files of its own.
        with suppress(FileNotFoundError), open(file, "rb", buffering=0) as opened:
            yield opened


def evict(path):
    """Drop files from the page cache, so that the next load reads the disk."""
    for opened in _opened(path):
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(path):
    """Read files into the page cache."""
    room = bytearray(4 << 20)
    for opened in _opened(path):
        while opened.readinto(room):
            pass


def client_cpu():
    """Seconds of CPU that this process and its agents have used."""
    agents = [child for child in psutil.Process().children() if "ckptio.agent" in child.cmdline()]
    return time.process_time() + sum(sum(agent.cpu_times()[:2]) for agent in agents)


def timed(work):
    """The seconds that a call takes."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def step_optimizer(optimizer, before_step):
    """Step inside the context that `before_step` gives. Returns the seconds for which a save held the step up."""
    entered = []
    # Registered last, so it runs after any hook in which a save makes the step wait.
    with optimizer.register_step_pre_hook(lambda *_: entered.append(time.perf_counter())):
        ready = time.perf_counter()
        with before_step():
            optimizer.step()
    return entered[0] - ready


class Results:
    """Samples by row and contender, shown as medians."""

    def __init__(self, title):
        self.title = title
        self.rows = {}

    def add(self, row, contender, seconds):
        self.rows.setdefault(row, {}).setdefault(contender, []).append(seconds)

    def median(self, row, contender):
        return statistics.median(self.rows[row][contender])

    def show(self, targets=None):
        """Print the table. `targets` gives, for a row, how many times as fast as the best peer ckptio should be."""
        print(f"\n{self.title}")
        for row, samples in self.rows.items():
            medians = {name: self.median(row, name) for name in samples}
            print(f"  {row}")
            for name in sorted(medians, key=medians.get):
                spread = f"{min(samples[name]):.4f} to {max(samples[name]):.4f}"
                print(f"    {name:34}{medians[name]:9.4f} s   ({spread})")
            if comparison := _comparison(medians, (targets or {}).get(row)):
                print(f"    => {comparison}", flush=True)


def _comparison(medians, target):
    """How ckptio stands to the best peer, its target and the raw rate. None if it or all peers are missing."""
    peers = [name for name in medians if not name.startswith(("ckptio", "raw"))]
    if not peers or "ckptio" not in medians:
        return None
    if medians["ckptio"] <= 0:
        return "ckptio's is below the noise, so there is no ratio"
    best = min(peers, key=medians.get)
    ratio = medians[best] / medians["ckptio"]
    line = f"{ratio:.2f}x {best}"
    if target:
        line += f"; the target of {target:g}x is {'met' if ratio >= target else 'MISSED'}"
    if "raw" in medians:
        line += f"; {medians['raw'] / medians['ckptio']:.0%} of the raw rate"
    return line
