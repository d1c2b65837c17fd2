"""What a job's own retention and `gc` delete, and above all what they leave."""

import errno
import os
import shutil
import threading
import time
from collections import Counter
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import torch

import ckptio
from ckptio.backends.posix import PosixBackend
from ckptio.format import names
from ckptio.retention.collector import GarbageCollector
from ckptio.retention.orphans import unfinished
from ckptio.retention.planner import apply_cleanup, plan_cleanup
from ckptio.retention.policy import Policy
from ckptio.store import locks
from ckptio.store.copy import Copier
from ckptio.store.locks import copying, sweeping
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.run import Run
from tests.store.faults.forgery import Forgery
from tests.store.faults.runs import (
    assert_state,
    assert_tidy,
    attempt_of,
    before_creating,
    contents,
    flip,
    job,
    save,
    steps,
    train,
)

OTHER = "0123456789ab"


def gc(url, force=False, **rules):
    run = Run(url)
    return apply_cleanup(run, plan_cleanup(run, Policy(**rules), force))


def leave(folder, *paths):
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text("left")


def crashed_job(folder, marked=True):
    """What a killed job leaves. Gives its attempt."""
    attempt = f"step-00000099-{OTHER}-1"
    leave(folder, f"{attempt}/rank-00000-0000.data", f"{attempt}/.node-00000.{'0' * 32}.json.{OTHER}.tmp")
    leave(folder, *[f"jobs/{OTHER}/started"] * marked)
    return folder / attempt


@pytest.mark.parametrize("background", [True, False])
def test_the_rules_together(url, background):
    rules = {"keep_last": 2, "keep_every": 4, "keep_best": {"metric": "loss", "mode": "min"}}
    with job(url, background, **rules) as checkpointer:
        for step in range(1, 11):
            save(checkpointer, step, metrics={"loss": abs(step - 3)})
    assert steps(url) == [3, 4, 8, 9, 10]
    assert_tidy(url)


def test_any_fsspec_storage_is_pruned(tmp_path):
    train(url := f"memory://{tmp_path.name}", 1, 2, 3, keep_last=1)
    assert steps(url) == [3]
    assert_tidy(url)


def test_a_metric_that_never_comes_is_warned_of_once(folder, caplog):
    with job(folder, keep_best={"metric": "los", "mode": "min"}) as checkpointer:
        save(checkpointer, 1, 2, 3, metrics={"loss": 1})
    assert steps(folder) == [1, 2, 3]
    assert caplog.text.count("No checkpoint has the metric 'los'") == 1
    assert "'loss'" in caplog.text


def test_a_users_files_stay(folder):
    train(folder, 1)
    old, dead = attempt_of(folder, 1).name, crashed_job(folder).name
    theirs = [
        *("notes.txt", "commits/README", "jobs/1234/out.log", "step-00000001/model.pt", f"{old}.bak/index.json"),
        *(f"{old}/notes.txt", f"{old}/model.safetensors", f"{old}/export/index.json", f"{old}/export/zarr.json"),
        *(f"{old}/rank-00000-0000.data.bak", f"{old}/arrays/notes.txt", f"{dead}/notes.txt"),
    ]  # fmt: skip
    leave(folder, *theirs)
    train(folder, 2, 3, keep_last=1)
    assert not gc(folder, force=True, last=1)
    assert unfinished(Run(folder)) == []
    ours = (f"{attempt_of(folder, 3).name}/", names.commit_path(3))
    assert {path for path in contents(folder) if not path.startswith(ours)} == set(theirs)


def test_nothing_is_deleted_through_a_link(folder, tmp_path):
    train(original := tmp_path / "original", 1)
    shutil.copytree(original / "commits", folder / "commits")
    (folder / attempt_of(original, 1).name).symlink_to(attempt_of(original, 1))
    leave(tmp_path, "dataset/zarr.json")
    assert train(folder, 2) == 1
    (attempt_of(folder, 2) / "arrays").symlink_to(tmp_path / "dataset")
    train(folder, 3, keep_last=1)
    assert (steps(folder), steps(original)) == ([3], [1])
    assert (tmp_path / "dataset/zarr.json").exists()


def test_nested_files_go_with_their_folders(folder):
    train(folder, 1)
    old, dead = attempt_of(folder, 1).name, crashed_job(folder).name
    Forgery(folder, 1).add_file(f"{old}/plug/in/x.bin").add_file(f"{old}/arrays/w/c/0/0").seal()
    leave(
        folder,
        *(
            f"{dead}/{path}"
            for path in ["zarr.json", "arrays/a/b/zarr.json", "arrays/a/b/c/1/2", "arrays/s/c"]
        ),
    )
    train(folder, 2, keep_last=1)
    assert_tidy(folder)


def test_the_first_commit_sweeps_up_after_a_dead_job_with_no_rule_set(folder):
    train(folder, 1)
    dead = crashed_job(folder)
    leave(folder, f"commits/.000000000002.json.{OTHER}.tmp")
    with job(folder) as checkpointer:
        checkpointer.resume()
        checkpointer.wait()
        assert dead.exists(), "its agent could still commit it"
        save(checkpointer, 2)
        assert_tidy(folder, running=1)
    assert steps(folder) == [1, 2]


def test_a_successors_attempt_survives_a_late_prune(folder):
    train(folder, 1)
    run = Run(folder)
    newest = run.commit(1)
    theirs = crashed_job(folder)  # Nothing shows whether it is dead: it started after the commit.
    collector = GarbageCollector(run, names.parse_attempt(newest.attempt).job)
    for _ in range(2):
        collector.prune(Policy(last=1), newest)
    assert len(list(theirs.iterdir())) == 2
    assert run.marks(OTHER) == ["started"]


def test_a_later_save_of_this_job_survives_the_prune(folder):
    with job(folder, keep_last=1) as checkpointer:
        save(checkpointer, 1)
        own = names.parse_attempt(attempt_of(folder, 1).name).job
        leave(folder, later := f"step-00000009-{own}-9/rank-00000-0000.data")
        save(checkpointer, 2, 3)
    assert (folder / later).exists()


@pytest.mark.parametrize("rules", [{}, {"keep_every": 1}])
def test_the_cost_of_a_save_does_not_grow_with_the_run(folder, monkeypatch, rules):
    calls = []
    for name in ("list", "get"):
        method = getattr(PosixBackend, name)
        monkeypatch.setattr(PosixBackend, name, lambda *a, m=method: calls.append(m.__name__) or m(*a))
    costs = []
    with job(folder, **rules) as checkpointer:
        for step in range(1, 31):
            calls.clear()
            save(checkpointer, step)
            costs.append(Counter(calls))
    assert costs[29] == costs[2]
    assert costs[29]["get"] == 0


def test_a_plan_changes_nothing_and_gives_its_reasons(folder):
    train(folder, 1, 2, 3)
    dead = crashed_job(folder, marked=False)
    before, run = contents(folder), Run(folder)
    cleanup = plan_cleanup(run, Policy(last=1, every=2))
    assert [(commit.step, why) for commit, why in cleanup.kept] == [(2, "keep_every"), (3, "the newest")]
    assert [commit.step for commit in cleanup.expired] == [1]
    assert {s.attempt: s.reason for s in cleanup.sweeps} == {
        attempt_of(folder, 1).name: "pruned",
        dead.name: "unfinished",
    }
    assert [(orphan.attempt.step, orphan.dead) for orphan in unfinished(run)] == [(99, True)]
    assert contents(folder) == before
    apply_cleanup(run, cleanup)
    doomed = {path for sweep in cleanup.sweeps for path in sweep.contents.files}
    assert before.keys() - contents(folder).keys() == {*doomed, names.commit_path(1)}
    assert_tidy(folder)


def test_an_old_plan_deletes_no_more_than_it_showed_and_nothing_now_needed(folder):
    train(folder, 1, 2)
    old = attempt_of(folder, 1).name
    Forgery(folder, 1).add_file(f"{old}/rank-00000-0001.data").seal()
    cleanup = plan_cleanup(Run(folder), Policy(last=1))
    train(folder, 3)
    Forgery(folder, 3).add_file(f"{old}/rank-00000-0001.data").seal()
    apply_cleanup(Run(folder), cleanup)
    assert steps(folder) == [2, 3]


def test_gc_leaves_a_marked_jobs_attempt_unless_forced(folder):
    train(folder, 1)
    attempt = crashed_job(folder)
    assert gc(folder).spared == {attempt.name: "its job may be running"}
    assert [orphan.dead for orphan in unfinished(Run(folder))] == [False]
    gc(folder, force=True)
    assert [path.name for path in attempt.iterdir()] == ["index.json"]
    assert not gc(folder, force=True)
    train(folder, 2)
    assert_tidy(folder)


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("moment", ["/node-", "/index.json", "commits/"])
def test_gc_in_the_middle_of_a_save(folder, monkeypatch, moment, force):
    with job(folder) as checkpointer:
        save(checkpointer, 1, 2)
        before_creating(monkeypatch, moment, lambda: gc(folder, force, last=1))
        if force and moment != "commits/":
            with pytest.raises(ckptio.CheckpointError, match="gc --force"):
                save(checkpointer, 3)
            assert steps(folder) == [2]
        save(checkpointer, 3)
    assert steps(folder) == [2, 3]
    assert_tidy(folder)


def test_gc_all_the_time_beside_a_job(url):
    stop, failures = threading.Event(), []

    def collect():
        while not stop.is_set():
            try:
                gc(url, last=1)
            except Exception as error:
                failures.append(error)

    thread = threading.Thread(target=collect)
    with job(url, keep_last=2) as checkpointer:
        thread.start()
        try:
            for step in range(1, 16):
                save(checkpointer, step)
                assert_state(ckptio.load(url), step)
        finally:
            stop.set()
            thread.join()
    assert failures == []
    assert steps(url)[-1] == 15


@pytest.mark.parametrize("call", ["unlink", "open"])
@pytest.mark.parametrize("by_a_job", [False, True])
def test_a_folder_that_cannot_be_deleted_or_listed_keeps_no_other(
    folder, monkeypatch, caplog, call, by_a_job
):
    train(folder, 1, 2, 3, 4)
    locked, real, listing = attempt_of(folder, 2), getattr(os, call), PosixBackend.list

    def refuse(path, *args, **kwargs):
        if str(path).startswith(str(locked)):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, *args, **kwargs)

    with monkeypatch.context() as patch:
        # The folders come in order, so that some follow the one that fails.
        patch.setattr(PosixBackend, "list", lambda *args: sorted(listing(*args)))
        patch.setattr(os, call, refuse)
        if by_a_job:
            train(folder, 5, keep_last=1)
            assert "Permission denied" in caplog.text
        else:
            with pytest.raises(ckptio.StorageError, match="Permission denied"):
                gc(folder, last=1)
    (newest,) = steps(folder)
    assert set(folder.glob("step-*")) == {locked, attempt_of(folder, newest)}
    gc(folder)
    assert_tidy(folder)


def test_a_copy_into_the_run_is_not_swept(folder, tmp_path, monkeypatch):
    train(backup := tmp_path / "backup", 1, 2)
    shutil.copytree(backup, folder)
    gc(folder, last=1)
    source, run = Checkpoint(Run(backup), Run(backup).commit(1)), Run(folder)

    def sweep():
        gc(folder, force=True)
        train(folder, 3)

    before_creating(monkeypatch, names.commit_path(1), sweep)
    Copier(source, run).run(lambda count: None)
    assert steps(folder) == [1, 2, 3]
    assert_tidy(folder)


def test_a_copy_does_not_start_during_a_sweep(folder, monkeypatch):
    train(folder, 1)
    # Only the wait's clock runs fast. A short timeout would also be the deadline for each fsync.
    run, clock = Run(folder, timeout=30), count(step=10)
    monkeypatch.setattr(
        locks, "time", SimpleNamespace(monotonic=clock.__next__, time=time.time, sleep=lambda _: None)
    )
    refused = pytest.raises(ckptio.CoordinationError, match=f"jobs/{OTHER}/sweep")
    with sweeping(run, OTHER), refused, copying(run, run.commit(1)):
        pass
    assert next(clock) == 50, "it gives up at the first look after the timeout"


class Killed(BaseException):
    pass


def test_gc_killed_after_each_deletion_is_finished_by_the_next(folder, tmp_path, monkeypatch):
    train(original := tmp_path / "original", 1, 2, 3)
    first, second = attempt_of(original, 1).name, attempt_of(original, 2).name
    Forgery(original, 1).add_file(f"{first}/plug/in.bin").add_file(f"{first}/lent.bin").seal()
    Forgery(original, 2).add_file(f"{first}/plug/in.bin").add_file(f"{second}/arrays/w/c/0").seal()
    Forgery(original, 3).add_file(f"{first}/lent.bin").seal()
    ends = []
    for allowed in count():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(original, folder)
        left = iter(range(allowed))

        def dying(remove, path, left=left):
            if not path.endswith(".tmp") and "/jobs/" not in path and next(left, None) is None:
                raise Killed
            remove(path)

        with monkeypatch.context() as patch:
            for name in ("unlink", "rmdir"):
                patch.setattr(os, name, partial(dying, getattr(os, name)))
            try:
                gc(folder, last=1)
                break
            except Killed:
                pass
        assert steps(folder)[-1] == 3
        gc(folder, last=1)
        ends.append({path for path in contents(folder) if not path.startswith("jobs/")})
    assert allowed > 10
    assert all(end == contents(folder).keys() for end in ends)


@pytest.mark.parametrize(
    "prune", [lambda url: gc(url, force=True, last=1), lambda url: train(url, 5, keep_last=1)]
)
def test_a_damaged_commit_keeps_its_files_so_that_it_can_be_repaired(folder, prune):
    train(folder, 1, 2, 3, 4)
    lent = f"{attempt_of(folder, 1).name}/rank-00000-0001.data"
    Forgery(folder, 2).add_file(lent).seal()
    dead = crashed_job(folder, marked=False)
    flip(folder / names.commit_path(2))
    assert [orphan.attempt.step for orphan in unfinished(Run(folder))] == [99]
    prune(folder)
    prune(folder)
    flip(folder / names.commit_path(2))
    assert steps(folder)[:-1] == [2]
    assert not dead.exists()


def test_gc_keeps_the_last_good_checkpoint(folder):
    train(folder, 1, 2, 3)
    flip(attempt_of(folder, 3) / "rank-00000-0000.data")
    cleanup = gc(folder, last=1)
    assert [commit.step for commit in cleanup.expired] == [1]
    assert "Step 3 is damaged" in cleanup.warnings[0]
    assert train(folder) == 2
    flip(attempt_of(folder, 2) / "index.json")
    assert not gc(folder, last=1)


def test_a_damaged_checkpoint_does_not_count_after_a_fallback(folder):
    train(folder, 1, 2)
    flip(attempt_of(folder, 2) / "rank-00000-0000.data")
    assert train(folder, 2, keep_last=2) == 1
    assert steps(folder) == [1, 2]


def test_a_step_moved_away_by_hand_counts_for_nothing_and_can_come_back(folder, tmp_path):
    train(folder, 1, 2, 3)
    moved = attempt_of(folder, 3).rename(tmp_path / attempt_of(folder, 3).name)
    assert steps(folder) == [1, 2]
    gc(folder, last=1)
    assert (steps(folder), train(folder)) == ([2], 2)
    moved.rename(folder / moved.name)
    assert steps(folder) == [2, 3]
    shutil.rmtree(attempt_of(folder, 3))
    train(folder, 4, 5, keep_last=2)
    assert steps(folder) == [4, 5]
    assert_tidy(folder)


def test_a_job_that_forgot_to_resume_prunes_only_its_own(folder):
    train(folder, 100, 200)
    with job(folder, keep_last=1) as checkpointer:
        save(checkpointer, 1, 2)
    assert steps(folder) == [100, 200, 2]
    assert train(folder, 3, keep_last=1) == 2
    assert steps(folder) == [200, 3]


def test_of_a_pruned_attempt_only_the_needed_files_stay(folder):
    train(folder, 1, 2, 3)
    old = attempt_of(folder, 1)
    a, b = f"{old.name}/rank-00000-0001.data", f"{old.name}/arrays/w/c/0"
    Forgery(folder, 1).add_file(a).add_file(b).seal()
    Forgery(folder, 2).add_file(a).add_file(b).seal()
    Forgery(folder, 3).add_file(b).seal()
    with job(folder, keep_last=3) as checkpointer:
        checkpointer.resume()
        save(checkpointer, 4)
        assert (steps(folder), set(contents(old))) == ([2, 3, 4], {"rank-00000-0001.data", "arrays/w/c/0"})
        assert not gc(folder)
        assert unfinished(Run(folder)) == []
        save(checkpointer, 5)
        assert (steps(folder), set(contents(old))) == ([3, 4, 5], {"arrays/w/c/0"})
        save(checkpointer, 6)
    assert_tidy(folder)


def test_all_that_a_checkpoint_may_need_stays_if_its_manifest_is_damaged(folder):
    train(folder, 1, 2, 3)
    Forgery(folder, 2).add_file(f"{attempt_of(folder, 1).name}/rank-00000-0001.data").seal()
    flip(manifest := next(attempt_of(folder, 2).glob("node-*")))
    gc(folder, last=2)
    flip(manifest)
    assert steps(folder) == [2, 3]


def test_what_an_incremental_save_in_flight_may_build_on_stays(folder):
    train(folder, 1, 2, 3)
    run = Run(folder)
    GarbageCollector(run, OTHER, incremental=True)
    assert not gc(folder, force=True, last=1), "that job may have resumed from any of them"
    run.unmark(OTHER)
    collector = GarbageCollector(run, names.parse_attempt(run.commit(3).attempt).job, incremental=True)
    collector.prune(Policy(last=1), run.commit(3))
    gc(folder, last=1)
    assert steps(folder) == [2, 3]
    collector.finish()
    assert steps(folder) == [3]


@pytest.mark.parametrize("options", [{"format": "zarr"}, {"compression": "zstd"}, {"incremental": True}])
def test_every_built_in_writers_files_are_known_without_a_manifest(folder, options):
    train(folder, 1, **options)
    for path in (folder / names.commit_path(1), *folder.glob("step-*/node-*")):
        path.unlink()
    gc(folder)
    assert_tidy(folder)


def test_incremental_saves_back_to_back_keep_what_they_build_on(folder):
    state = {"frozen": torch.rand(1 << 21)} | {f"part{number}": torch.rand(1 << 16) for number in (1, 2, 3)}
    for first in (1, 9):
        with ckptio.Checkpointer(
            folder, state, incremental=True, keep_last=1, memory_interval=100
        ) as checkpointer:
            checkpointer.resume()
            for step in range(first, first + 8):
                state[f"part{1 + step % 3}"].add_(1)
                checkpointer.save(step)
        assert steps(folder) == [step]
        loaded = ckptio.load(folder)
        assert all(torch.equal(loaded[name], state[name]) for name in state)
    newest = Forgery(folder, 16)
    assert {path for path in contents(folder) if path.endswith(".data")} == {f["path"] for f in newest.files}
    assert newest.commit["needs"]


def test_marks_that_cannot_be_renewed_are_warned_of_and_fail_no_save(folder, monkeypatch, caplog):
    def refuse(*_):
        raise ckptio.StorageError("No room.")

    with job(folder) as checkpointer:
        shutil.rmtree(folder / names.JOBS)
        monkeypatch.setattr(Run, "mark", refuse)
        save(checkpointer, 1)
    assert steps(folder) == [1]
    assert "Could not renew this job's marks; the next commit tries again. No room." in caplog.text


def test_a_prune_returns_the_steps_that_it_deleted(url):
    train(url, 10, 20, 30, 40)
    run = Run(url)
    newest = run.commit(4)
    collector = GarbageCollector(run, names.parse_attempt(newest.attempt).job)
    assert collector.prune(Policy(last=2), newest) == [10, 20]
    assert collector.prune(Policy(last=2), newest) == []
    assert collector.prune(Policy(), newest) == []
    assert steps(url) == [30, 40]
