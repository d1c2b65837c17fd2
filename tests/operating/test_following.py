"""`follow`, and what retention spares for it."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import pytest
import torch

import ckptio
from ckptio.backends.posix import PosixBackend
from ckptio.store import leases
from ckptio.store.run import Run
from harness.ranks import Job
from tests.store.faults.runs import assert_state, flip, job, save, state_at, steps, train
from tests.support.training import eventually

BEST = {"metric": "score", "mode": "max"}


def followed(url, **arguments):
    return [info.step for info in ckptio.follow(url, idle=0, **arguments)]


def test_it_yields_what_there_is_and_ends_when_idle(url):
    train(url, 1, 2, 3)
    ckptio.annotate(url, 2, metrics={"score": 1}, pin=True)
    assert list(ckptio.follow(url, idle="10ms")) == ckptio.list_checkpoints(url)
    assert (followed(url, after=1), followed(url, after=3)) == ([2, 3], [])
    assert not Run(url).items("jobs")


def test_it_waits_for_a_run_that_has_not_started(url):
    with closing(ckptio.follow(url, after=1)) as follower, ThreadPoolExecutor() as pool:
        first = pool.submit(next, follower)
        eventually(lambda: Run(url).items("jobs"))
        assert train(url, 1, 2) == 0
        assert first.result(60).step == 2


def test_retention_spares_the_one_in_hand_and_no_other(cli, url, caplog):
    with job(url, keep_last=1) as checkpointer, closing(ckptio.follow(url)) as follower:
        save(checkpointer, 1)
        assert next(follower).step == 1
        save(checkpointer, 2, 3)
        cli("gc", url, "--keep-last", 1, "--yes")
        assert steps(url) == [1, 3]
        assert next(follower).step == 3
        assert "before this follower got to them" in caplog.text
        save(checkpointer, 4)
        assert steps(url) == [3, 4]
        follower.close()
        save(checkpointer, 5)
    assert steps(url) == [5]


def test_keep_best_waits_for_a_follower_s_scores(cli, url):
    scores = {1: 1, 2: 2, 3: 9, 4: 4, 5: 5}
    with job(url, keep_last=1, keep_best=BEST) as checkpointer:
        save(checkpointer, 1)
        seen = []
        for info in ckptio.follow(url, idle=0):
            if info.step == 1:
                save(checkpointer, 2, 3, 4, 5)
            cli("gc", url, "--keep-last", 1, "--keep-best", "score:max", "--yes")
            assert_state(ckptio.load(url, state_at(0), step=info.step), info.step)
            ckptio.annotate(url, info.step, metrics={"score": scores[info.step]})
            seen.append(info.step)
        save(checkpointer, 6, 7)
    assert (seen, steps(url)) == ([1, 2, 3, 4, 5], [3, 7])


def test_the_slowest_of_two_followers_counts(folder):
    with job(folder, keep_best=BEST) as checkpointer:
        save(checkpointer, 1, metrics={"score": 9})
        with closing(ckptio.follow(folder)) as slow, closing(ckptio.follow(folder)) as fast:
            next(slow), next(fast)
            save(checkpointer, 2, 3)
            next(fast), next(fast)
            save(checkpointer, 4)
            assert steps(folder) == [1, 2, 3, 4]


def test_after_a_rollback_it_goes_on_with_the_new_branch(cli, folder):
    train(folder, 1, 2, 3, 4)
    with closing(ckptio.follow(folder, idle=0)) as follower:
        assert [next(follower).step for _ in range(3)] == [1, 2, 3]
        cli("rollback", folder, "--step", 1)
        train(folder, 2, 3)
        ckptio.annotate(folder, 3, metrics={"score": 1})  # That of the old branch, which it has in hand.
        assert [info.step for info in follower] == [2, 3]
    assert [(info.step, info.abandoned) for info in ckptio.list_checkpoints(folder) if info.metrics] == [
        (3, True)
    ]
    assert followed(folder) == [1, 2, 3]


def test_load_and_export_take_the_one_in_hand_of_a_step_that_has_two(cli, folder, tmp_path):
    def save_value(step, value):
        with ckptio.Checkpointer(folder, state := {"x": torch.zeros(1)}) as checkpointer:
            checkpointer.resume()
            state["x"].fill_(value)
            checkpointer.save(step)

    def values(name):
        ckptio.export(folder, tmp_path / name, step=2)
        return [ckptio.load(folder, step=2)["x"].item(), torch.load(tmp_path / name)["x"].item()]

    save_value(1, 10)
    save_value(2, 20)
    with closing(ckptio.follow(folder, after=1)) as follower:
        assert next(follower).step == 2
        cli("rollback", folder, "--step", 1)
        save_value(2, 21)
        assert values("in hand.pt") == [20, 20]
    assert values("afterwards.pt") == [21, 21]


def test_it_misses_nothing_when_a_rollback_is_undone(cli, folder, caplog):
    train(folder, 1, 2, 3, 4)
    with closing(ckptio.follow(folder, idle=0)) as follower:
        assert [next(follower).step for _ in range(2)] == [1, 2]
        cli("rollback", folder, "--step", 2)
        train(folder, 5)
        assert next(follower).step == 5
        cli("rollback", folder, "--step", 4)
        assert [info.step for info in follower] == [3, 4]
    assert "were deleted" not in caplog.text


@pytest.mark.parametrize("method", ["create", "list"])
def test_it_outlasts_a_passing_fault_but_not_its_timeout(folder, monkeypatch, method):
    train(folder, 1, 2, 3)
    original, calls = getattr(PosixBackend, method), count()

    def fail_at_times(backend, *arguments):
        if next(calls) % period == 0:
            raise ckptio.StorageError("Input/output error.")
        return original(backend, *arguments)

    monkeypatch.setattr(PosixBackend, method, fail_at_times)
    period = 2 if method == "create" else 9
    assert followed(folder) == [1, 2, 3]
    period = 1
    with pytest.raises(ckptio.StorageError):
        followed(folder, timeout=0.2)


def test_it_passes_over_a_damaged_commit(folder, caplog):
    train(folder, 1, 2, 3)
    flip(folder / "commits" / "000000000002.json")
    assert followed(folder) == [1, 3] and "digest" in caplog.text


def _follow_and_hang(url, duration):
    leases.DURATION = duration
    for _ in ckptio.follow(url):
        multiprocessing.Event().wait()


def test_a_living_follower_renews_its_lease_and_a_dead_one_s_runs_out(cli, folder):
    train(folder, 1, 2, 3)
    follower = Job(1, _follow_and_hang, folder, duration=1.2)
    seen = set()

    def has_renewed_past_its_first_lease():
        seen.update(folder.glob("jobs/reader.*step-00000001*"))
        return len(seen) > 7

    eventually(has_renewed_past_its_first_lease)
    follower.processes[0].kill()
    follower.outcomes()
    assert 1 <= len(list(folder.glob("jobs/reader.*"))) <= 3

    def is_pruned():
        cli("gc", folder, "--keep-last", 1, "--yes")
        return steps(folder) == [3] and not list(folder.glob("jobs/*"))

    eventually(is_pruned)


def test_a_script_that_ends_inside_the_loop_lets_go_and_needs_no_torch(folder):
    train(folder, 1, 2)
    script = """
import os, sys, ckptio
follower = ckptio.follow(sys.argv[1])
next(follower)
if not os.fork():  # As a loader's worker does.
    sys.exit()
os.wait()
assert os.listdir(sys.argv[1] + "/jobs")
ckptio.annotate(sys.argv[1], 1, pin=True)
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
    assert os.listdir(folder / "jobs") == []


def test_a_reader_who_may_not_write_follows_with_a_warning(folder, monkeypatch, caplog):
    def deny(backend, path, data):
        raise ckptio.AccessDeniedError(f"Cannot write {path}: Permission denied.")

    train(folder, 1, 2)
    monkeypatch.setattr(PosixBackend, "create", deny)
    assert followed(folder) == [1, 2]
    assert caplog.text.count("may be pruned while") == 1


@pytest.mark.parametrize("arguments", [{"after": -1}, {"after": 1.5}, {"idle": -1}, {"idle": "soon"}])
def test_a_bad_argument_is_refused_by_the_call(folder, arguments):
    with pytest.raises(ckptio.ConfigError, match=r"step|idle"):
        ckptio.follow(folder, **arguments)
    assert not folder.exists()


@pytest.mark.parametrize("call", [ckptio.follow, lambda url: ckptio.annotate(url, 1, pin=True)])
def test_a_yaml_file_in_place_of_the_run_is_refused_by_the_call(tmp_path, call):
    (tmp_path / "run.yaml").write_text("checkpoint: {url: runs/base}")
    with pytest.raises(ckptio.ConfigError, match=r"run\.yaml is a file"):
        call(tmp_path / "run.yaml")
