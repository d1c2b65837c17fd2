"""Commits, and finding the right one: with failures, concurrent writers, rollbacks and a folder that is not shared."""

import errno
import os
import shutil
import threading

import pytest
import torch

import ckptio
from ckptio.backends.posix import PosixBackend
from ckptio.format import names
from ckptio.store.catalog import find
from ckptio.store.run import Run
from harness.ranks import outcomes, run
from tests.store.faults import runs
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


def fill_the_disk(folder, code):
    """Rank 1's storage refuses its data files."""
    with job(folder, keep_last=1) as checkpointer:
        save(checkpointer, 10)
        opened = os.open

        def refuse(path, *args):
            if runs.rank() == 1 and path.endswith(".data"):
                raise OSError(code, os.strerror(code))
            return opened(path, *args)

        os.open = refuse
        save(checkpointer, 20)


@pytest.mark.parametrize(("code", "nodes"), [(errno.EACCES, 1), (errno.ENOSPC, 2)])
def test_one_rank_cannot_write(folder, code, nodes):
    for error in outcomes(2, fill_the_disk, folder, code, nodes=nodes):
        assert isinstance(error, ckptio.StorageError)
        assert "rank 1" in str(error)
        assert os.strerror(code) in str(error)
    assert steps(folder) == [10]
    assert_tidy(folder)
    assert run(2, train, folder, nodes=nodes) == [10, 10]


def test_absent_is_not_confused_with_no_checkpoint_yet(url):
    assert (train(url), ckptio.list_checkpoints(url)) == (0, [])
    with job(url) as checkpointer:
        with pytest.raises(ckptio.NotFoundError, match="step 5"):
            checkpointer.resume(5)
        save(checkpointer, 10)
        with pytest.raises(ckptio.NotFoundError, match=r"step 5\. The newest steps are 10"):
            checkpointer.resume(5)


def test_a_listing_that_fails_is_no_new_run(folder, saboteur):
    train(folder, 10)
    with job(f"faulty://{folder}", storage_options=saboteur.options) as checkpointer:
        saboteur.arm("fail", 0, 1)
        with pytest.raises(ckptio.StorageError):
            checkpointer.resume()
        assert saboteur.struck.startswith("list commits")
        assert checkpointer.resume() == 10


def test_a_missing_bucket_is_no_new_run(s3_url):
    for call in (train, ckptio.list_checkpoints, ckptio.load):
        with pytest.raises(ckptio.StorageError, match="ucket"):
            call("s3://no-such-bucket/run")


@pytest.mark.parametrize(
    "harm", [lambda folder: flip(folder / names.commit_path(1)), lambda f: shutil.rmtree(attempt_of(f, 10))]
)
def test_only_damaged_checkpoints_are_no_new_run(folder, harm):
    train(folder, 10)
    harm(folder)
    with pytest.raises(ckptio.CorruptError, match="Every checkpoint"):
        train(folder)


def replicated_job(folder, step):
    state = {"weight": torch.zeros(100)}
    with ckptio.Checkpointer(folder, state, background=False, keep_last=2) as checkpointer:
        resumed = checkpointer.resume()
        assert torch.equal(state["weight"], torch.full((100,), float(resumed)))
        state["weight"].fill_(step)
        checkpointer.save(step)
    return resumed


def test_four_then_two_then_four_ranks_choose_one_step(folder):
    assert run(4, replicated_job, folder, 10, nodes=2) == [0] * 4
    assert run(2, replicated_job, folder, 20) == [10] * 2
    assert run(4, replicated_job, folder, 30, nodes=4) == [20] * 4
    assert steps(folder) == [20, 30]


def test_all_ranks_fall_back_when_only_one_reads_the_damage(folder):
    run(2, train, folder, 10, 20, nodes=2)
    flip(attempt_of(folder, 20) / "rank-00001-0000.data")
    assert run(2, train, folder, nodes=2) == [10, 10]


@pytest.mark.parametrize("slope", [0, -1000])
def test_modification_times_decide_nothing(folder, slope):
    train(folder, 1, 2, 3)
    for step in (1, 2, 3):
        for path in (
            attempt_of(folder, step),
            *attempt_of(folder, step).iterdir(),
            folder / names.commit_path(step),
        ):
            os.utime(path, (4e9 + slope * step,) * 2)
    assert train(folder, 4, keep_last=2) == 3
    assert steps(folder) == [3, 4]


def test_load_from_one_run_and_save_to_another(folder, tmp_path):
    train(source := tmp_path / "source", 5, 10)
    before = contents(source)
    resumed = [train(folder, step, step + 1, load_path=source, keep_last=1) for step in (11, 21, 31)]
    assert (resumed, steps(folder)) == ([10, 12, 22], [32])
    assert contents(source) == before


def test_the_next_listing_shows_another_process_commit(url):
    with job(url) as checkpointer:
        assert (checkpointer.resume(), steps(url)) == (0, [])
        run(1, train, url, 10)
        assert (checkpointer.resume(), steps(url)) == (10, [10])
        save(checkpointer, 20)
    assert steps(url) == [10, 20]


def test_autoresume_follows_the_new_branch_after_a_rollback(folder):
    train(folder, 10, 20, 30)
    with job(folder) as checkpointer:
        assert checkpointer.resume(10) == 10
        save(checkpointer, 15)
    assert train(folder) == 15
    flip(attempt_of(folder, 15) / "index.json")
    assert train(folder) == 10
    assert_state(ckptio.load(folder, step=30), 30)


def test_a_step_deleted_by_hand_is_passed_over(folder):
    train(folder, 10, 20)
    shutil.rmtree(attempt_of(folder, 20))
    assert (find(Run(folder)).step, train(folder)) == (10, 10)
    with pytest.raises(ckptio.NotFoundError, match="deleted or moved"):
        find(Run(folder), 20)


def test_a_commit_that_vanishes_after_the_listing_is_warned_of(folder, monkeypatch, caplog):
    train(folder, 10, 20)
    get, newest = PosixBackend.get, names.commit_path(2)

    def too_late(backend, path, limit):
        if path == newest:
            (folder / newest).unlink(missing_ok=True)
        return get(backend, path, limit)

    monkeypatch.setattr(PosixBackend, "get", too_late)
    assert train(folder) == 10
    assert f"{folder / newest} does not exist. It was listed a moment ago" in caplog.text


def test_a_run_deleted_under_its_job_goes_on(folder):
    with job(folder, keep_last=1) as checkpointer:
        save(checkpointer, 1)
        shutil.rmtree(folder)
        save(checkpointer, 2, 3)
        assert_tidy(folder, running=1)
    assert train(folder) == 3


@pytest.mark.exhaustive(but=["disk", "s3-True"])
@pytest.mark.parametrize("background", [True, False])
def test_of_two_jobs_the_second_to_commit_gets_an_error(url, background):
    train(url, 1)
    with job(url, background, keep_last=1) as loser, job(url, background, keep_last=2) as winner:
        assert loser.resume() == winner.resume() == 1
        save(winner, 2, 3, 4)
        for step in (2, 50):
            with pytest.raises(ckptio.AlreadyExistsError, match="Another job is writing"):
                save(loser, step)
        save(winner, 5)
    assert steps(url) == [4, 5]
    assert_tidy(url)


def test_two_jobs_that_commit_at_one_instant(url):
    for step in range(10, 60, 10):
        together, results = threading.Barrier(2), {}

        def race(checkpointer, step, together=together, results=results):
            together.wait()
            try:
                results[step] = save(checkpointer, step)
            except ckptio.CheckpointError as refusal:
                results[step] = type(refusal)

        with job(url, keep_last=1) as one, job(url, keep_last=1) as other:
            threads = [threading.Thread(target=race, args=pair) for pair in [(one, step), (other, step + 1)]]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        assert set(results.values()) == {None, ckptio.AlreadyExistsError}
        assert steps(url) == [step for step, error in results.items() if not error]


def test_a_stalled_job_cannot_take_a_number_that_another_job_has_used_and_pruned(folder, monkeypatch):
    with job(folder) as stalled:
        before_creating(monkeypatch, "commits/", lambda: train(folder, 2, 3, keep_last=1))
        with pytest.raises(ckptio.AlreadyExistsError):
            save(stalled, 1)
    assert steps(folder) == [3]
    assert_tidy(folder)


@pytest.mark.parametrize("file", ["/node-", "/index.json"])
def test_a_job_whose_files_a_concurrent_writer_sweeps_away_is_told_of_it(folder, monkeypatch, file):
    link, pending = os.link, [2]

    def late(source, target):
        if file in target and pending:
            train(folder, pending.pop())
        link(source, target)

    with job(folder) as stalled:
        monkeypatch.setattr(os, "link", late)
        with pytest.raises(ckptio.AlreadyExistsError, match="Another job is writing"):
            save(stalled, 1)
    assert steps(folder) == [2]
    assert_tidy(folder)


@pytest.mark.parametrize("after_a_living_commit", [False, True])
def test_a_late_rescue_does_not_stop_the_living_job(folder, after_a_living_commit):
    with job(folder) as living:
        train(folder, *[4] * after_a_living_commit, 5, keep_last=1)
        Forgery(folder, 1 + after_a_living_commit).seal(lambda commit: {**commit, "rescued": True})
        if after_a_living_commit:
            with pytest.raises(ckptio.AlreadyExistsError):
                save(living, 1)
        else:
            save(living, 1)
    assert train(folder) == (5 if after_a_living_commit else 1)


def in_its_own_folder(parent, background):
    os.makedirs(own := parent / f"node{runs.rank()}", exist_ok=True)
    os.chdir(own)
    train("run", 1, background=background)


@pytest.mark.parametrize("background", [True, False])
def test_a_folder_that_is_not_shared_is_found_out_at_the_start(tmp_path, background):
    for error in outcomes(2, in_its_own_folder, tmp_path, background, nodes=2):
        assert isinstance(error, ckptio.ConfigError)
        assert "is not shared between the nodes" in str(error)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(("method", "file"), [("get", "index.json"), ("get", "node-"), ("open", ".data")])
@pytest.mark.parametrize("step", [1, None])
def test_a_reader_whose_checkpoint_is_pruned_under_it(folder, monkeypatch, method, file, step):
    read, pending = getattr(PosixBackend, method), [2]
    with job(folder, keep_last=1) as writer:
        save(writer, 1)

        def late(backend, path, *args):
            if file in path and pending:
                save(writer, pending.pop())
            return read(backend, path, *args)

        monkeypatch.setattr(PosixBackend, method, late)
        if step:
            with pytest.raises(ckptio.NotFoundError, match=r"step 1 .* deleted while it was being read"):
                ckptio.load(folder, step=step)
        assert_state(ckptio.load(folder), 2)
