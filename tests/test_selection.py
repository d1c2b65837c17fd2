"""Which tests `make test-quick` leaves out, which files `make gpu` does, and which tests may skip."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.manual import ROOT

SKIPS = """
import pytest

@pytest.fixture
def rig():
    pytest.skip("No NFS rig")

def test_in_a_fixture(rig): pass
def test_in_the_body(): pytest.importorskip("no_such_package")

@pytest.mark.skipif(True, reason="needs root")
def test_by_a_mark(): pass

@pytest.mark.skipif(True, reason="needs two GPUs")
def test_gpu(): pass

@pytest.mark.xfail
def test_expected_failure(): assert False
"""

ON_GPUS = """
import pytest

@pytest.mark.gpu
def test_gpu(): pass

@pytest.mark.gpusim
def test_simulator(): pass

@pytest.mark.gpu
@pytest.mark.nccl
def test_nccl(): pass

def test_skipping(): pytest.skip("needs three GPUs")
"""

PROCESSES = """
import contextlib, multiprocessing, subprocess, pytest

@pytest.fixture(scope="module")
def server():
    subprocess.run(["true"])

def test_server(server): pass
def test_same_server(server): pass
def test_rank(): multiprocessing.Process().start()

def test_caught():
    with contextlib.suppress(BaseException):
        subprocess.run(["true"])
    assert False

def test_passing(): pass
def test_failing(): assert False
"""

CASES = """
import pytest

@pytest.mark.exhaustive
def test_whole(): pass

@pytest.mark.exhaustive(but=["ddp"])
@pytest.mark.parametrize("layout", ["ddp-2", "ddp-3", "fsdp"])
def test_layouts(layout): pass

def test_plain(): pass
"""


def outcomes(folder, source, *options, ci, **variables):
    """How many tests of a file end in each way, under this suite's conftest.py."""
    (folder / "test_it.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.conftest", "-W", "ignore", *options]
    env = {**os.environ, "CI": "true" if ci else "", "PYTHONPATH": str(ROOT), **variables}
    output = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True).stdout
    counts = re.findall(r"(\d+) ([a-z]+(?: out)?)", output.splitlines()[-1])
    return {outcome: int(count) for count, outcome in counts}


def test_under_ci_only_tests_that_need_a_gpu_may_skip(tmp_path):
    assert outcomes(tmp_path, SKIPS, ci=False) == {"skipped": 4, "xfailed": 1}
    assert outcomes(tmp_path, SKIPS, ci=True) == {"errors": 2, "failed": 1, "skipped": 1, "xfailed": 1}


def test_under_ci_a_whole_file_may_not_skip(tmp_path):
    source = "import pytest; pytest.importorskip('no_such_package')"
    assert outcomes(tmp_path, source, ci=True) == {"error": 1}


def test_the_quick_run_leaves_out_just_the_tests_that_start_a_process(tmp_path):
    counts = outcomes(tmp_path, PROCESSES, "-p", "tests.support.quick", ci=True)
    assert counts == {"left out": 4, "passed": 1, "failed": 1}


def test_exhaustive_cases_run_on_request(tmp_path):
    assert outcomes(tmp_path, CASES, ci=True, EXHAUSTIVE="") == {"passed": 3, "deselected": 2}
    assert outcomes(tmp_path, CASES, ci=True, EXHAUSTIVE="1") == {"passed": 5}


def test_a_usual_case_must_exist(tmp_path):
    assert outcomes(tmp_path, CASES.replace('["ddp"]', '["zero"]'), ci=True) == {"error": 1}


def test_without_a_gpu_its_tests_skip(tmp_path):
    assert outcomes(tmp_path, ON_GPUS, ci=True, CUDA_VISIBLE_DEVICES="") == {"skipped": 4}


@pytest.mark.gpusim
def test_on_the_simulator_only_tests_that_need_nccl_may_skip(tmp_path):
    assert outcomes(tmp_path, ON_GPUS, ci=False) == {"passed": 2, "skipped": 1, "failed": 1}


@pytest.mark.parametrize(
    ("module", "outcome"), [("no_such_library", "skipped"), ("ckptio.no_such_part", "error")]
)
def test_on_a_gpu_machine_a_file_may_lack_only_other_libraries(tmp_path, module, outcome):
    assert outcomes(tmp_path, f"import {module}", "-p", "tests.support.importable", ci=False) == {outcome: 1}
