"""A check whose launches are forked ranks, which spares each the import of torch."""

import tempfile
import time
from pathlib import Path

from ckptio.check import CHECK_VARIABLE
from ckptio.check.procedure import run_check
from ckptio.check.trace import ORDERS, TRACE, LaunchOrders, Trace, files_by_rank, read_file, write_file
from harness.ranks import Job


def _run_until_stopped(folder, function, *args):
    try:
        function(*args)
        raise AssertionError("The script has run to its end.")
    finally:  # A rank that the check stops does not come here.
        (folder / "failed").touch()


def check_forked(function, *args, ranks=1, steps=5):
    """The verdict on `function(*args)`."""

    def launch(name):
        folder = Path(scratch, name)
        folder.mkdir()
        write_file(folder / ORDERS, LaunchOrders(name, restart_after=3, steps=steps, timeout=60))
        job = Job(ranks, _run_until_stopped, folder, function, *args, env={CHECK_VARIABLE: folder})
        while len(files_by_rank(folder, TRACE)) < ranks and not (folder / "failed").exists():
            time.sleep(0.01)
        (folder / ORDERS).unlink()
        for outcome in job.outcomes():
            if isinstance(outcome, BaseException):
                raise outcome
        return [read_file(path, Trace) for path in files_by_rank(folder, TRACE).values()]

    with tempfile.TemporaryDirectory() as scratch:
        return run_check(launch)
