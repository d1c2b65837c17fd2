"""Whole saves and resumes, on a store that keeps failing."""

import os
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import ckptio
from ckptio import deadlines
from ckptio.backends.s3 import client
from harness import ranks
from harness.proxy import TRANSIENT_ERRORS, error

ROOT = Path(__file__).parents[2]


def state_at(step, rank=0):
    weights = torch.randn(700_000, generator=torch.Generator().manual_seed(10 * step + rank))
    return {"weights": weights, "note": {"step": step}}


def save(url, steps, **options):
    rank = int(os.environ.get("RANK", 0))
    state = state_at(0)
    with ckptio.Checkpointer(url, state, **options) as ckpt:
        ckpt.resume()
        for step in steps:
            state["weights"].copy_(state_at(step, rank)["weights"])
            state["note"]["step"] = step
            ckpt.save(step)


def resume(url, **options):
    state = state_at(0)
    with ckptio.Checkpointer(url, state, **options) as ckpt:
        step = ckpt.resume()
    expected = state_at(step, int(os.environ.get("RANK", 0)))
    assert torch.equal(state["weights"], expected["weights"])
    assert state["note"] == expected["note"]
    return step


def patiently(job, *args, **options):
    """Timing decides which requests fail, and those may be a rank's first."""
    client.FIRST_CONTACT = 120
    return job(*args, **options)


@pytest.mark.slow
def test_a_run_is_exact_while_a_third_of_the_requests_fail(s3_url, proxy):
    chance = random.Random(2)
    rules = [
        proxy.inject(fault, where=lambda _: chance.random() < 0.04) for fault in TRANSIENT_ERRORS.values()
    ]
    ranks.run(2, patiently, save, s3_url, [1, 2, 3], nodes=2)
    assert ranks.run(2, patiently, resume, s3_url, nodes=2, background=False) == [3, 3]
    assert sum(rule.hits for rule in rules) > 10
    proxy.heal()
    assert [info.step for info in ckptio.list_checkpoints(s3_url)] == [1, 2, 3]


def test_a_commit_whose_reply_is_lost_counts_once(s3_url, proxy):
    rule = proxy.inject(
        TRANSIENT_ERRORS["lost reply"], method="PUT", where=lambda request: "/commits/" in request.path
    )
    save(s3_url, [1, 2], background=False)
    assert rule.hits == 2
    assert [info.step for info in ckptio.list_checkpoints(s3_url)] == [1, 2]


def test_a_save_that_runs_out_of_time_raises_and_commits_nothing(s3_url, proxy, monkeypatch):
    save(s3_url, [1], background=False)
    # The timeout is to end the retries, and not a request that is merely slow.
    monkeypatch.setattr(deadlines, "time", SimpleNamespace(monotonic=lambda: 0))
    patient = {"config_kwargs": {"connect_timeout": 60, "read_timeout": 60}}
    proxy.inject(error(503, "SlowDown"), method="PUT", where=lambda request: ".data" in request.path)
    with pytest.raises(ckptio.StorageError, match="SlowDown"):
        save(s3_url, [2], timeout=0.5, storage_options=patient, background=False)
    assert [info.step for info in ckptio.list_checkpoints(s3_url)] == [1]


@pytest.mark.parametrize("denied", ["list-type", "/commits/0", "step-00000002"])
def test_an_outage_is_neither_a_fresh_start_nor_a_fallback(s3_url, proxy, denied):
    save(s3_url, [1, 2], background=False)
    proxy.inject(error(403, "AccessDenied"), method="GET", where=lambda request: denied in request.path)
    with pytest.raises(ckptio.StorageError, match="AccessDenied"):
        resume(s3_url, background=False)


def through_yaml(path, folder):
    os.chdir(folder)
    steps = []
    for _ in range(2):
        with ckptio.Checkpointer.from_yaml(path, state_at(0), background=False) as ckpt:
            steps.append(ckpt.resume())
            ckpt.save(steps[-1] + 5)
    return steps


@pytest.mark.parametrize("name", ["local", "nfs"])
def test_the_ready_yaml_for_a_folder(name, tmp_path):
    path = ROOT / "backends" / name / "run.yaml"
    assert ranks.run(1, through_yaml, path, tmp_path, env={"SHARED_FOLDER": tmp_path}) == [[0, 5]]


def test_the_ready_yaml_for_s3_with_its_server(tmp_path):
    command = [sys.executable, "-m", "backends.s3.serve", "0"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            exported = dict(word.split("=") for word in server.stdout.readline().split()[1:])
            env = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
            env["AWS_ENDPOINT_URL"] = exported["AWS_ENDPOINT_URL"]
            assert ranks.run(1, through_yaml, ROOT / "backends/s3/run.yaml", tmp_path, env=env) == [[0, 5]]
        finally:
            server.terminate()
    assert server.returncode == 0
