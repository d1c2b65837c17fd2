"""The demo's run under real launchers: killed, started again, and equal to a run that was never killed."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from harness.ranks import free_port, run
from resume import demo, transformer

ROOT = Path(__file__).resolve().parents[2]
RECIPE = ["-m", "resume.transformer", "--kill-at", "37"]


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return run(2, transformer.main, env={"RUNS": tmp_path_factory.mktemp("whole")})[0]


def start(command, url):
    runs, _, name = str(url).rpartition("/")
    env = {
        **os.environ,
        "RUNS": runs,
        "RUN_NAME": name,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    return subprocess.Popen(
        command, cwd=ROOT, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(job):
    try:
        return job.communicate(timeout=240)[0]
    finally:
        if job.poll() is None:
            for process in [*psutil.Process(job.pid).children(recursive=True), job]:
                process.kill()


@pytest.mark.slow
def test_torchrun_restarts_a_killed_run_on_s3(s3_url, uninterrupted):
    output = finish(start([*demo.TORCHRUN, "--nproc-per-node", "2", "--max-restarts", "1", *RECIPE], s3_url))
    assert uninterrupted in output and "Resumed step 36" in output and "from memory" in output, output


@pytest.mark.exhaustive
def test_two_torchrun_nodes_share_one_folder(url, uninterrupted):
    def launch(recipe):
        where = ["--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port())]
        command = [sys.executable, "-m", "torch.distributed.run", *where]
        nodes = [start([*command, "--node-rank", str(node), *recipe], url) for node in range(2)]
        return "".join(map(finish, nodes))

    assert "SIGKILL" in launch(RECIPE)
    output = launch(RECIPE[:2])
    assert uninterrupted in output and "Resumed step 36" in output, output
    assert len(list(url.glob("step-00000060-*/node-*"))) == 2
