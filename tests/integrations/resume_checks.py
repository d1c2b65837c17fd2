"""Run a training function as a real command, through `ckptio check-resume`.

The command is this module: `python -m tests.integrations.resume_checks MODULE FUNCTION FOLDER`. It calls
`FUNCTION(FOLDER, seed, epochs)`, as `manual.check_example` does, and that keeps its run in `FOLDER/run`.
"""

import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import torch.distributed as dist

from harness.cluster import TORCHRUN
from harness.files import files
from harness.ranks import free_port, run
from tests.support.manual import ROOT

EPOCHS = 4


def launch_check(example, folder, ranks=1):
    """Restart after 3 steps, and compare 2. No file in `folder`, where the command runs, may come, go or change."""
    launcher = [sys.executable]
    if ranks > 1:
        launcher = [*TORCHRUN, f"--nproc-per-node={ranks}", f"--master-port={free_port()}"]
    command = [*launcher, "-m", __name__, example.__module__, example.__name__, folder / "job"]
    check = [sys.executable, "-m", "ckptio", "check-resume", "--json", "--restart-after=3", "--steps=2"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

    before = contents(folder)
    ended = subprocess.run(
        [*check, "--", *command], cwd=folder, env=environment, capture_output=True, text=True
    )
    changed = {path for path, _ in contents(folder).items() ^ before.items()}
    assert not changed, changed
    return ended


def contents(folder):
    return {path: path.read_bytes() for path in files(folder)}


def check_passes(example, folder, ranks=1, start=None):
    """The example resumes exactly. With `start`, a real job first trains one epoch, which ends at that step."""
    if start:
        run(ranks, example, folder / "job", 0, 1)
    ended = launch_check(example, folder, ranks)
    assert ended.returncode == 0, ended.stdout + ended.stderr

    assert (folder / "job" / "run").exists() == bool(start)
    verdict = json.loads(ended.stdout)
    began = verdict.pop("start")
    assert (began and began["step"]) == start, ended.stdout
    assert verdict == {
        "passed": True,
        "nondeterministic": False,
        "faults": [],
        "first_difference": None,
        "notes": [],
        "saved_step": (start or 0) + 3,
        "last_step": (start or 0) + 5,
        "ranks": ranks,
        "launches": 2,
    }, ended.stdout


if __name__ == "__main__":
    module, function, job_folder = sys.argv[1:]
    job = getattr(import_module(module), function)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    job(Path(job_folder), 0, EPOCHS)
