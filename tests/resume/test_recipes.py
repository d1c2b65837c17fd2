"""The recipes in resume/, killed and resumed."""

import signal
import time
from importlib import import_module

import pytest

import ckptio
from harness.ranks import Died
from tests.resume.host import outcomes, run


def call(recipe, function, *args):
    return getattr(import_module(f"resume.{recipe}"), function)(*args)


def killed_and_resumed(monkeypatch, world, recipe, url):
    monkeypatch.setenv("RUN_NAME", "whole")
    whole = run(world, call, recipe, "main")
    monkeypatch.setenv("RUN_NAME", "killed")
    assert Died(-signal.SIGKILL) in outcomes(world, call, recipe, "main", 13)
    deadline = time.monotonic() + 60
    while 10 not in [info.step for info in ckptio.list_checkpoints(url)]:  # The agent finishes the save.
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert run(world, call, recipe, "main") == whole
    return whole[0]


def test_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNS", str(tmp_path))
    assert killed_and_resumed(monkeypatch, 2, "ddp", tmp_path / "killed").startswith("step 24,")


@pytest.mark.slow
def test_mixed_streams(tmp_path, monkeypatch, s3_url, alone_with_streaming):
    bucket = s3_url.split("/")[2]
    monkeypatch.setenv("BUCKET", bucket)
    monkeypatch.setenv("RUNS", str(tmp_path))
    run(1, call, "mixed_streams", "upload")
    result = killed_and_resumed(monkeypatch, 1, "mixed_streams", f"s3://{bucket}/killed")
    assert result.startswith("step 24,")
