"""Have training jobs meet faults at random instants, and flip bits in checkpoints. No promise may break.

python -m benchmarks.soak [--faults 1000] [--flips 1000] [--seed N]
"""

import argparse
import logging
import os
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from pathlib import Path

from benchmarks.measure import ROOT, scratch
from harness.ranks import CONTEXT
from harness.soak.flips import soak_flips
from harness.soak.runs import soak_run

FAULTS_PER_RUN = 25


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=1000, help="at least this many, in running jobs")
    parser.add_argument("--flips", type=int, default=1000, help="in committed checkpoints")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="of the first run")
    parser.add_argument(
        "--side-by-side", type=int, default=2 * os.cpu_count(), help="how many runs at a time"
    )
    parser.add_argument("--folder", help="where to write; by default runs/ in the checkout")
    return parser.parse_args()


def prepare_process():
    logging.getLogger("ckptio").setLevel(logging.ERROR)
    CONTEXT.set_forkserver_preload(["torch._dynamo", "ckptio.checkpointer", "harness.soak.runs"])


def soak_runs(arguments):
    """Returns the tallies of faults and of what followed, and how many runs failed. Those keep their folders."""
    parent = Path(arguments.folder or ROOT / "runs")
    parent.mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="soak-", dir=parent))
    faults, outcomes, failures = Counter(), Counter(), 0
    with ExitStack() as stack:
        pool = ProcessPoolExecutor(arguments.side_by_side, CONTEXT, prepare_process)
        stack.callback(pool.shutdown, cancel_futures=True)  # After a Ctrl-C.
        runs = []
        for seed, first in enumerate(range(0, arguments.faults, FAULTS_PER_RUN), arguments.seed):
            count = min(FAULTS_PER_RUN, arguments.faults - first)
            runs.append(pool.submit(soak_run, folder / str(seed), seed, count))
        for run in as_completed(runs):
            try:
                its_faults, its_outcomes = run.result()
            except Exception as failure:
                failures += 1
                print("FAILED:", *traceback.format_exception(failure.__cause__ or failure), flush=True)
            else:
                faults += its_faults
                outcomes += its_outcomes
                print(f"{faults.total()} faults so far", flush=True)
    if not failures:
        folder.rmdir()
    return faults, outcomes, failures


def print_tally(title, tally):
    print(f"\n{title}")
    for what, number in sorted(tally.items()):
        print(f"{number:6} {what}")


def main():
    arguments = parse_arguments()
    prepare_process()
    print(
        f"Seed {arguments.seed}. To repeat one run, give its seed and --faults {FAULTS_PER_RUN}.", flush=True
    )
    started = time.monotonic()
    faults, outcomes, failures = soak_runs(arguments)
    print_tally(f"{faults.total()} faults in {time.monotonic() - started:.0f} s", faults)
    print_tally("What followed", outcomes)
    if failures:
        sys.exit(f"{failures} runs FAILED. The tallies leave them out.")
    if arguments.flips:
        with scratch(arguments.folder) as folder:
            tally = soak_flips(folder, arguments.flips, random.Random(arguments.seed))
        print_tally(f"{arguments.flips} flipped bits in committed checkpoints", tally)
    print("\nNo wrong load, no lost commit, no promised snapshot lost, nothing left behind.")


if __name__ == "__main__":
    main()
