"""`ckptio check-resume` with real commands: what it prints, and what it leaves behind."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from ckptio.check import CHECK_VARIABLE
from ckptio.cli import main
from tests.support.manual import ROOT, blocks

SCRIPT = str(ROOT / "tests/check/script.py")
TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"),
    *("--nproc-per-node", "2", "--max-restarts", "2"),
]
RECIPES = {path.stem for path in ROOT.glob("resume/*.py") if "Checkpointer" in path.read_text()}
"""The training scripts. The demo and the recipes for Slurm and Kubernetes launch one of them."""


def processes_under(folder):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(CHECK_VARIABLE, "").startswith(str(folder)):
                found.append(process.cmdline())
    return found


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    folder = tmp_path / "scratch"
    folder.mkdir()
    return folder


@pytest.fixture
def check(scratch, capsys):
    """Runs the command in this process, and gives its output. Nothing may be left afterwards."""

    def run(*command, code=0, options=()):
        exit_code = main(["check-resume", "--scratch", str(scratch), *options, "--", *map(str, command)])
        output = capsys.readouterr()
        assert exit_code == code, output
        assert not processes_under(scratch)
        assert "--keep" in options or not list(scratch.iterdir())
        return output

    return run


@pytest.mark.slow
def test_a_right_script_in_a_shell_wrapper_passes_and_is_not_taken_for_finished(check, url, scratch):
    line = shlex.join([sys.executable, SCRIPT, str(url), "worker"])
    output = check("sh", "-c", f"{line}; touch {shlex.quote(str(url))}-uploaded")
    assert output.out == blocks("docs/check-resume.md", "text")[0]
    assert list(url.parent.iterdir()) == [scratch]


@pytest.mark.slow
def test_a_fault_is_printed_with_its_step_entry_and_cause(check, url):
    output = check(sys.executable, SCRIPT, url, "no-scheduler", code=7)
    assert output.out == blocks("docs/check-resume.md", "text")[1]


@pytest.mark.slow
def test_nondeterministic_arithmetic_is_said_and_the_scratch_folder_can_be_kept(check, url, scratch):
    output = check(sys.executable, SCRIPT, url, "nondeterministic", options=["--keep", "--steps", "2"])
    assert "arithmetic is nondeterministic" in output.out and "steps 4 to 5 are equal" in output.out
    (kept,) = scratch.iterdir()
    assert str(kept) in output.err and (kept / "repeat/output.log").exists()


@pytest.mark.exhaustive(but=["ddp"])
@pytest.mark.slow
@pytest.mark.parametrize("recipe", sorted(RECIPES - {"mixed_streams"}))
def test_the_recipes_pass_under_torchrun(check, recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("RUNS", str(tmp_path / "runs"))
    output = check(*TORCHRUN, "-m", f"resume.{recipe}", options=["--json", "--verbose"])
    verdict = json.loads(output.out)
    del verdict["notes"]
    assert verdict == {
        "passed": True,
        "nondeterministic": False,
        "faults": [],
        "first_difference": None,
        "start": None,
        "saved_step": 3,
        "last_step": 8,
        "ranks": 2,
        "launches": 2,
    }
    assert ", weights " not in output.err and "restart" not in output.err.lower()
    assert not (tmp_path / "runs").exists()


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_recipe_with_streams_passes(check, s3_url, tmp_path, monkeypatch):
    pytest.importorskip("streaming")
    monkeypatch.setenv("RUNS", str(tmp_path / "runs"))
    monkeypatch.setenv("BUCKET", s3_url.split("/")[2])
    command = [sys.executable, "-m", "resume.mixed_streams"]
    subprocess.run([*command, "--upload"], check=True)
    assert "resumes exactly" in check(*command).out


def test_a_command_that_cannot_be_run(check):
    assert "Cannot run 'no-such-trainer'" in check("no-such-trainer", code=2).err
    assert "hunter2222" not in check("TOKEN=hunter2222", "python", code=2).err


@pytest.mark.parametrize("options", [["--timeout", "soon"], ["--steps", "0"], ["--scratch", "/dev/null/x"]])
def test_a_bad_option_starts_nothing(check, options, url):
    assert options[0] in check("touch", url, options=options, code=2).err
    assert not url.exists()


def test_a_failure_is_shown_with_the_last_output_and_without_secrets(check):
    secrets = ["--token", "hunter2222", "--api-key=swordfish", "s3://me:sesame99@bucket/run"]
    output = check("sh", "-c", 'echo "$@"; echo broken >&2; exit 3', "sh", *secrets, code=1, options=["-v"])
    assert "failed with exit code 3 before it built a Checkpointer" in output.err
    assert output.err.endswith("    --token *** --api-key=*** s3://bucket/run\n    broken\n")
    assert not any(secret in output.err for secret in ("hunter2222", "swordfish", "sesame99"))


def test_a_command_that_ends_or_hangs_without_a_checkpointer(check):
    assert "ended before it built a Checkpointer" in check("true", code=1).err
    hanging = check("sh", "-c", "setsid sleep 600 & sleep 600", options=["--timeout", "0.3"], code=1)
    assert "stopped after 0.3 s without progress" in hanging.err


@pytest.mark.slow
def test_a_script_that_ends_early_does_not_get_to_its_export(check, url, scratch):
    assert "after 2 of the 5 steps" in check(sys.executable, SCRIPT, url, "short", code=1).err
    assert list(url.parent.iterdir()) == [scratch]


HOLDS_SHARED_MEMORY = """
import os, sys, time
from multiprocessing.shared_memory import SharedMemory
memory = SharedMemory(create=True, size=4096)
os.symlink(f"/dev/shm/{memory.name}", sys.argv[1])
time.sleep(600)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_nothing_behind(scratch, tmp_path, number):
    link = tmp_path / "memory"
    ckptio = [sys.executable, "-X", "importtime", "-m", "ckptio", "check-resume", "--scratch", scratch]
    with (tmp_path / "imports").open("w") as imports:
        process = subprocess.Popen(
            [*ckptio, "--", sys.executable, "-c", HOLDS_SHARED_MEMORY, link],
            stderr=imports,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    while not link.exists() and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(number)
    assert process.wait() == 128 + number
    assert not processes_under(scratch) and not list(scratch.iterdir())
    assert os.path.lexists(link) and not link.exists()
    assert " torch\n" not in (tmp_path / "imports").read_text()
