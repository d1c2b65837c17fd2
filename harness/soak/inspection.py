"""Checks of a run's commits, and of what its jobs have left behind."""

import time

import ckptio
from ckptio.agent.protocol import addresses
from ckptio.format import names
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.read.verify import Verifier
from ckptio.store.run import Run
from harness.files import files
from harness.soak import BrokenPromise
from harness.soak.training import fingerprint_of_tensors


def commits_in(path):
    """The commits of a run, oldest first. No rank may be pruning it."""
    run = Run(path)
    commits = list(run.commits(run.sequences()).values())
    for commit in commits:
        if isinstance(commit, Exception):
            raise BrokenPromise(f"a commit cannot be read: {commit}")
    return commits


def check_commit(path, commit, tensors):
    """A commit must verify, and hold what each rank had at that step. `tensors` is that of `Promises`."""
    if problems := Verifier().check(Checkpoint(Run(path), commit)):
        raise BrokenPromise(f"{commit.attempt} does not verify: {problems}")
    entries = ckptio.load(path, step=commit.step)
    for rank in range(commit.world_size):
        if fingerprint_of_tensors(rank, entries) != tensors.get((rank, commit.step)):
            raise BrokenPromise(f"{commit.attempt} holds wrong values for rank {rank}")


def left_behind(storage, disks):
    """The agents, marks, orphans and local files of a run that has ended well.

    Agents hold all of a job's shared memory, so once they are gone, so is that.
    """
    deadline = time.monotonic() + 30
    while (agents := addresses(storage.url)) and time.monotonic() < deadline:
        time.sleep(0.05)
    path = storage.path
    expected = {path / names.COMMITS, path / names.JOBS}
    for commit in commits_in(path):
        expected.add(path / names.commit_path(commit.sequence))
        expected.update(path / attempt for attempt in [commit.attempt, *commit.needs])
    present = [*path.iterdir(), *path.glob(f"{names.COMMITS}/*"), *path.glob(f"{names.JOBS}/*")]
    local_files = [file for disk in disks for file in files(disk)]
    return agents + [str(item) for item in present + local_files if item not in expected]
