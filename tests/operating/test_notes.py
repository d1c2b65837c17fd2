"""Pins, late metrics and `ckptio rm`."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ckptio
from ckptio.backends.posix import PosixBackend
from ckptio.store import leases, locks
from ckptio.store.run import Run
from tests.store.faults.runs import before_creating, contents, flip, job, save, steps, train

BEST = {"metric": "score", "mode": "max"}


def pinned(url):
    return [info.step for info in ckptio.list_checkpoints(url) if info.pinned]


def test_a_pin_outlasts_every_rule_until_it_is_taken_back(cli, url):
    with job(url, keep_last=1) as checkpointer:
        save(checkpointer, 1)
        assert cli("pin", url, "--step", 1, "--json").json["pinned"] == [1]
        save(checkpointer, 2)
        ckptio.annotate(url, 2, pin=True)
        save(checkpointer, 3, 4)
    cli("gc", url, "--keep-last", 1, "--force", "--yes")
    assert (steps(url), pinned(url)) == ([1, 2, 4], [1, 2])
    assert "pinned already" in cli("pin", url, "--step", 1).out
    assert cli("gc", url, "--keep-last", 1, "--dry-run").out.count("it is pinned") == 2
    assert cli("ls", url).out.count("pinned") == 2

    assert cli("unpin", url, "--step", 1, "--json").json["unpinned"] == [1]
    assert "not pinned" in cli("unpin", url, "--step", 1).out
    ckptio.annotate(url, 2, pin=False)
    train(url, 5, keep_last=1)
    assert steps(url) == [5]
    assert not Run(url).items("notes") and not Run(url).items("jobs")


def test_late_metrics_join_those_of_the_save_and_rewrite_nothing(cli, folder):
    with job(folder) as checkpointer:
        save(checkpointer, 1, metrics={"loss": 1, "score": 1})
    before = contents(folder)
    for score in range(2, 13):
        ckptio.annotate(folder, 1, metrics={"score": torch.tensor(score)})
    ckptio.annotate(folder, 1, metrics={"gap": math.inf}, pin=True)
    assert before.items() < contents(folder).items()
    assert ckptio.list_checkpoints(folder)[0].metrics == {"loss": 1, "score": 12, "gap": math.inf}
    for shown in (cli("ls", folder, "--json").json[0], cli("show", folder, "--json").json):
        assert (shown["metrics"], shown["pinned"]) == ({"loss": 1, "score": 12, "gap": "inf"}, True)
    assert "score 12" in cli("show", folder).out


def test_keep_best_sees_late_metrics(url):
    with job(url, keep_last=2, keep_best=BEST) as checkpointer:
        for step, score_before in enumerate([None, 5, 9, 1, 2], start=1):
            save(checkpointer, step)
            if score_before:
                ckptio.annotate(url, step - 1, metrics={"score": score_before})
    assert steps(url) == [2, 4, 5]


def test_notes_that_are_written_at_once_are_all_kept(url):
    train(url, 1)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: ckptio.annotate(url, 1, metrics={f"m{n}": n}), range(8)))
    assert ckptio.list_checkpoints(url)[0].metrics == {f"m{n}": n for n in range(8)}


def test_a_damaged_note_counts_as_a_pin(cli, folder, caplog):
    train(folder, 1)
    ckptio.annotate(folder, 1, pin=True)
    flip(*folder.glob("notes/*"))
    train(folder, 2, keep_last=1)
    assert steps(folder) == [1, 2] and "counts as one" in caplog.text
    cli("unpin", folder, "--step", 1)
    train(folder, 3, keep_last=1)
    assert steps(folder) == [3]


def test_notes_follow_a_rollback_and_a_copy(cli, folder, tmp_path):
    train(folder, 1, 2)
    cli("cp", folder, tmp_path / "copy")
    ckptio.annotate(folder, 1, metrics={"score": 3}, pin=True)
    cli("rollback", folder, "--step", 1)
    for _ in range(2):
        cli("cp", folder, tmp_path / "copy")
    newest = ckptio.list_checkpoints(tmp_path / "copy")[-1]
    assert (newest.step, newest.metrics, newest.pinned) == (1, {"score": 3}, True)
    assert len(list(tmp_path.glob("copy/notes/*"))) == 1


@pytest.mark.parametrize(
    ("step", "arguments", "error", "message"),
    [
        (9, {"pin": True}, ckptio.NotFoundError, "no checkpoint of step 9"),
        (-1, {"pin": True}, ckptio.ConfigError, "whole number"),
        ("1", {"pin": True}, ckptio.ConfigError, "whole number"),
        (1, {"pin": "no"}, ckptio.ConfigError, "True or False"),
        (1, {"pin": True, "metrics": {"score": "high"}}, ckptio.ConfigError, "'score'"),
        (1, {"metrics": {"\ud800": 1}}, ckptio.ConfigError, "metric"),
        (1, {"metrics": [1]}, ckptio.ConfigError, "must be a dict"),
        (1, {"metrics": {"m" * (1 << 20): 1}}, ckptio.CheckpointError, "limit"),
    ],
)
def test_a_bad_note_changes_nothing(folder, step, arguments, error, message):
    train(folder, 1)
    before = contents(folder)
    with pytest.raises(error, match=message):
        ckptio.annotate(folder, step, **arguments)
    assert contents(folder) == before


def test_one_bad_step_among_good_ones_changes_nothing(cli, folder):
    train(folder, 1, 2, 3)
    cli("pin", folder, "--step", 2)
    before = contents(folder)
    for command, good in [("pin", 1), ("unpin", 2), ("rm", 1)]:
        assert "no checkpoint of step 9" in cli(command, folder, "--step", good, "--step", 9, code=3).err
        assert "--step" in cli(command, folder, code=2).err
    assert contents(folder) == before


# A pin and a sweep, in each order


def test_a_sweep_spares_a_checkpoint_whose_pin_is_on_its_way(folder, monkeypatch):
    with job(folder, keep_last=1) as checkpointer:
        save(checkpointer, 1)
        before_creating(monkeypatch, "notes/", lambda: save(checkpointer, 2))
        ckptio.annotate(folder, 1, pin=True)
        save(checkpointer, 3)
    assert steps(folder) == [1, 3]


def test_a_pin_that_comes_after_a_sweep_has_planned_waits_for_it_and_fails(folder, monkeypatch):
    delete, look = PosixBackend.delete, locks._sweeps
    has_looked, pins = threading.Event(), []

    def look_and_tell(run):
        sweeps = look(run)
        has_looked.set()
        return sweeps

    def pin_and_delete(backend, paths):
        if any(path.startswith("commits/") for path in paths):
            pins.append(pool.submit(ckptio.annotate, folder, 1, pin=True))
            assert has_looked.wait(60)
        delete(backend, paths)

    monkeypatch.setattr(locks, "_sweeps", look_and_tell)
    monkeypatch.setattr(PosixBackend, "delete", pin_and_delete)
    with ThreadPoolExecutor() as pool:
        train(folder, 1, 2, keep_last=1)
    with pytest.raises(ckptio.NotFoundError, match="has just been deleted"):
        pins[0].result()
    assert steps(folder) == [2] and not list(folder.glob("notes/*"))


def test_a_sweep_that_stalls_past_its_lease_deletes_nothing(cli, folder, monkeypatch):
    train(folder, 1, 2)
    monkeypatch.setattr(leases.Lease, "_renew_until_closed", lambda lease: None)
    monkeypatch.setattr(leases, "DURATION", 0)
    assert "stalled" in cli("gc", folder, "--keep-last", 1, "--yes", code=5).err
    cli("pin", folder, "--step", 1)  # It does not wait for the lease that was left.
    assert pinned(folder) == [1]
    monkeypatch.undo()
    cli("gc", folder, "--keep-last", 1, "--yes")
    assert steps(folder) == [1, 2] and not list(folder.glob("jobs/*"))


def _refuse_sweep_leases(monkeypatch):
    create = PosixBackend.create

    def create_unless_sweep(backend, path, data):
        if "/sweep." in path:
            raise ckptio.StorageError(f"Cannot write {path}: No space left on device.")
        return create(backend, path, data)

    monkeypatch.setattr(PosixBackend, "create", create_unless_sweep)


def test_a_sweep_that_has_no_room_for_its_lease_still_prunes(folder, monkeypatch):
    _refuse_sweep_leases(monkeypatch)
    train(folder, 1, 2, keep_last=1)
    assert steps(folder) == [2]


@pytest.mark.parametrize("lease", ["unwritten", "lapsed"])
def test_a_sweep_that_nobody_waited_for_puts_back_what_was_pinned_meanwhile(cli, folder, monkeypatch, lease):
    train(folder, 1, 2)
    delete = PosixBackend.delete

    def pin_and_delete(backend, paths):
        if any(path.startswith("commits/") for path in paths):
            if lease == "lapsed":
                later = time.time() + leases.DURATION + 1
                monkeypatch.setattr(time, "time", lambda: later)
            ckptio.annotate(folder, 1, pin=True)
        delete(backend, paths)

    if lease == "unwritten":
        _refuse_sweep_leases(monkeypatch)
    monkeypatch.setattr(PosixBackend, "delete", pin_and_delete)
    assert "Nothing was deleted" in cli("gc", folder, "--keep-last", 1, "--yes", code=5).err
    assert (steps(folder), pinned(folder)) == ([1, 2], [1])


def test_another_user_s_notes_do_not_stop_retention(folder, monkeypatch, caplog):
    def deny(method):
        def unless_note(backend, paths, *rest):
            if "notes/" in str(paths):
                raise ckptio.AccessDeniedError("Permission denied.")
            return method(backend, paths, *rest)

        monkeypatch.setattr(PosixBackend, method.__name__, unless_note)

    train(folder, 1, 2)
    ckptio.annotate(folder, 1, metrics={"score": 1})
    deny(PosixBackend.delete)
    train(folder, 3, 4, keep_last=1)
    assert steps(folder) == [4] and caplog.text.count("may not delete the old notes") == 1
    ckptio.annotate(folder, 4, metrics={"score": 1})
    deny(PosixBackend.get)
    train(folder, 5, 6, keep_last=1)
    assert steps(folder) == [4, 6]


def test_a_job_leaves_the_lock_of_a_living_gc_alone(folder):
    train(folder, 1)
    with locks.sweeping(Run(folder)):
        train(folder, 2, 3, keep_last=1)
        assert len(list(folder.glob("jobs/sweep.*"))) == 1


# rm


def test_rm_deletes_what_is_named_beside_a_running_job(cli, url):
    with job(url) as checkpointer:
        save(checkpointer, 1, 2, 3, 4)
        ckptio.annotate(url, 1, metrics={"score": 1})
        assert "step 1, 3" in cli("rm", url, "--step", 1, "--step", 3).out
        save(checkpointer, 5)
    assert steps(url) == [2, 4, 5]
    assert sum(item.name.startswith("step-") for item in Run(url).items()) == 3
    assert not Run(url).items("notes")


def test_rm_refuses_what_is_needed_and_then_deletes_nothing(cli, folder):
    train(folder, 1, 2, 3, 4)
    cli("pin", folder, "--step", 2)
    for _ in ckptio.follow(folder, after=2):
        for step, reason in [(2, "pinned"), (3, "follower"), (4, "roll back")]:
            assert reason in cli("rm", folder, "--step", 1, "--step", step, "--yes", code=2).err
        break
    assert steps(folder) == [1, 2, 3, 4]


def test_rm_keeps_the_files_that_later_checkpoints_share(cli, folder):
    state = {"frozen": torch.randn(1 << 19), "trained": torch.zeros(4)}
    with ckptio.Checkpointer(folder, state, incremental=True, background=False) as checkpointer:
        for step in (1, 2, 3):
            state["trained"] += 1
            checkpointer.save(step)
        assert "may build on it" in cli("rm", folder, "--step", 2, code=2).err
    cli("rm", folder, "--step", 1, "--step", 2)
    assert steps(folder) == [3]
    assert torch.equal(ckptio.load(folder)["frozen"], state["frozen"])


def test_rm_does_not_guess_between_two_branches(cli, folder):
    train(folder, 1, 2, 3, 4)
    cli("rollback", folder, "--step", 1)
    train(folder, 2, 3)
    assert "--abandoned" in cli("rm", folder, "--step", 2, code=2).err
    assert "not abandoned" in cli("rm", folder, "--step", 1, "--abandoned", code=3).err
    cli("rm", folder, "--step", 2, "--abandoned")
    assert steps(folder) == [3, 4, 1, 2, 3]
    assert cli("rm", folder, "--abandoned", "--json").json["deleted"] == [3, 4]
    cli("rm", folder, "--step", 1)
    assert steps(folder) == [2, 3] and train(folder) == 3
    assert len(list(folder.glob("commits/*"))) == 2
    assert "no abandoned" in cli("rm", folder, "--abandoned").out
