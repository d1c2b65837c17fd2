"""The benchmarks that inject faults run in their tiny form. They check what they load, and from which tier."""

import importlib.util
import subprocess
import sys

import pytest

from tests.support.manual import ROOT

pytestmark = pytest.mark.slow

HAS_DCP_FOR_S3 = importlib.util.find_spec("s3torchconnector") is not None
"""Only the `bench` extra installs it."""


def run_tiny(name, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{name}", "--tiny", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.exhaustive
def test_recovery_times_each_fault_beside_the_cold_loads():
    output = run_tiny("recovery")
    assert output.count("the ranks read from") == 3
    assert output.count("the target of 4x") == 2
    assert "a cold load by DCP" in output
    assert "one replica and local_dir" in output
    assert "of training lost" in output


@pytest.mark.exhaustive
def test_goodput_trains_through_each_kind_of_fault():
    output = run_tiny("goodput", *([] if HAS_DCP_FOR_S3 else ["--no-dcp"]))
    assert all(fault in output for fault in ("a crash", "a lost node", "an outage"))
    assert "ckptio, interval" in output
    assert ("DCP at its best" in output) == HAS_DCP_FOR_S3
