"""A small state whose every value tells its step and rank, and ways to save it and to look at a run."""

import os
from contextlib import contextmanager

import torch

import ckptio
from ckptio.backends.posix import PosixBackend
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.read.verify import Verifier
from ckptio.store.run import Run


def rank():
    return int(os.environ.get("RANK", 0))


def state_at(step, owner=None):
    owner = rank() if owner is None else owner
    return {
        "shared": torch.arange(3000.0) + step,
        "own": torch.full((500,), step * 100 + owner),
        "plain": {"step": step, "rank": owner},
    }


def assert_state(state, step):
    expected = state_at(step)
    assert state["plain"] == expected["plain"]
    assert torch.equal(state["shared"], expected["shared"])
    assert torch.equal(state["own"], expected["own"])


@contextmanager
def job(url, background=False, **options):
    with ckptio.Checkpointer(url, state_at(-1), background=background, **options) as checkpointer:
        yield checkpointer


def save(checkpointer, *steps, metrics=None):
    """Returns when each is committed and retention has run."""
    for step in steps:
        checkpointer.state.update(state_at(step))
        checkpointer.save(step, metrics=metrics)
        checkpointer.wait()


def train(url, *steps, **options):
    """One whole job. Gives the step that it resumed from."""
    with job(url, **options) as checkpointer:
        resumed = checkpointer.resume()
        if checkpointer.resumed:
            assert_state(checkpointer.state, resumed)
        save(checkpointer, *steps)
    return resumed


def steps(url):
    """The listed steps, having checked that each is whole."""
    run = Run(url)
    listed = ckptio.list_checkpoints(url)
    for info in listed:
        assert Verifier().check(Checkpoint(run, run.commit(info.sequence))) == []
    return [info.step for info in listed]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def attempt_of(folder, step):
    (attempt,) = folder.glob(f"step-{step:08}-*")
    return attempt


def flip(path, at=40):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def assert_tidy(url, running=0, locks=0):
    """The run holds its checkpoints, the running jobs' marks, that many locks of their sweeps, and nothing else."""
    run = Run(url)
    commits = run.commits(run.sequences()).values()
    assert {item.name for item in run.items()} - {"commits", "jobs"} == {commit.attempt for commit in commits}
    assert len(run.items("commits")) == len(commits)
    marks = [mark.partition(".")[0] for item in run.items("jobs") for mark in run.marks(item.name)]
    assert len(run.items("jobs")) == running
    assert sorted(marks) == ["started"] * running + ["sweep"] * locks


def before_creating(monkeypatch, prefix, action):
    """Do something once, at the last moment before the next file with that in its path is published."""
    create, pending = PosixBackend.create, [action]

    def interrupted(backend, path, data):
        if prefix in path and pending:
            pending.pop()()
        return create(backend, path, data)

    monkeypatch.setattr(PosixBackend, "create", interrupted)
