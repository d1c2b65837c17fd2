"""Training goes on while the saves of `maybe_save` fail or stall, and raises only what cannot pass."""

import os
import shutil
import signal
import subprocess
import threading
from contextlib import suppress

import pytest
import torch

import ckptio
from ckptio import events
from ckptio.integrations.callback import CheckpointCallback
from ckptio.saving import stalls
from harness.ranks import Died, outcomes, run
from tests.support.gates import gated
from tests.support.outages import (
    EVERY,
    Loop,
    assert_holds_its_step,
    barrier,
    little_patience,
    open_gate,
    retry_quickly,
    shut_gate,
    slow,
)
from tests.support.training import eventually, rank, steps

JOBS = pytest.mark.parametrize(
    ("world", "nodes", "background"),
    [(2, 2, True), (1, 1, False), slow(1, 1, True), slow(4, 2, True), slow(2, 1, False), slow(2, 2, False)],
)
BOTH_PATHS = pytest.mark.parametrize("background", [slow(True), False])


def _fails_for_a_while(url, background):
    retry_quickly()
    with Loop(gated(url), save_interval=EVERY, background=background) as loop:
        shut_gate(url, "fail", "rank-00000")
        assert "No space left" in str(loop.go(to=EVERY).exception())
        loop.go_until(lambda: len(loop.steps_of(events.SaveFailed)) > 1)
        open_gate(url, "fail")
        loop.go_until_committed()
    failures = [event for event in loop.events if isinstance(event, events.SaveFailed)]
    assert not any(failure.will_raise for failure in failures)
    if rank() == 0:
        assert sum("failed, and training goes on" in each for each in loop.warnings) == len(failures)
        assert loop.was_warned("Saves succeed again")
    return loop.steps_of(events.SaveStarted), loop.steps_of(events.SaveFailed)


@JOBS
def test_each_failure_is_told_and_fresh_saves_are_tried_until_one_commits(url, world, nodes, background):
    (started, failed), *others = run(world, _fails_for_a_while, url, background, nodes=nodes)
    assert all(other == (started, failed) for other in others)
    assert sorted(set(started)) == started == failed + steps(url) and len(steps(url)) == 1
    assert_holds_its_step(url)


def _stalls_for_a_while(url, background):
    retry_quickly()
    with Loop(gated(url), save_interval=EVERY, background=background) as loop:
        with little_patience():
            shut_gate(url, "away")
            stalled = loop.go(to=EVERY)
            assert [loop.go(to=count * EVERY) for count in (2, 3, 4)] == [None] * 3
        assert not stalled.done() if background else "no progress" in str(stalled.exception())
        open_gate(url, "away")
        loop.go_until_committed()
    assert loop.steps_of(events.SavePutOff)[:3] == [2 * EVERY, 3 * EVERY, 4 * EVERY]
    assert rank() or loop.was_warned(f"The save of step {2 * EVERY} is put off")
    return loop.steps_of(events.SavePutOff)


@JOBS
def test_due_saves_are_put_off_and_not_queued(url, world, nodes, background):
    first, *others = run(world, _stalls_for_a_while, url, background, nodes=nodes)
    assert all(other == first for other in others)
    *earlier, fresh = steps(url)
    assert earlier == ([EVERY] if background else []) and fresh > 4 * EVERY
    assert all(assert_holds_its_step(url, step) for step in steps(url))


def _first_save_without_a_resume(url):
    retry_quickly()
    with Loop(gated(url), resume=False, save_interval=EVERY) as loop:
        with little_patience():
            shut_gate(url, "away")
            for count in (1, 2):
                assert isinstance(loop.go(to=count * EVERY).exception(), ckptio.StorageError)
        open_gate(url, "away")
        loop.go_until_committed()


@pytest.mark.parametrize("world", [1, slow(2)])
def test_the_first_save_does_not_wait_for_a_listing_of_the_run(url, world):
    with ckptio.Checkpointer(url, {"w": torch.ones(1)}, background=False) as checkpointer:
        checkpointer.save(1)
    run(world, _first_save_without_a_resume, url)
    assert assert_holds_its_step(url) > 2 * EVERY


def _diverges_in_an_outage(url):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 2)
    with ckptio.Checkpointer(gated(url), {"model": model}, save_interval=10, memory_interval=1) as job:
        with little_patience():
            shut_gate(url, "hold")
            job.maybe_save(10)
            job.maybe_save(11).result()
            model.weight.data.fill_(float("nan"))
            assert [job.maybe_save(step) for step in (12, 13)] == [None, None]
        open_gate(url, "hold")


@pytest.mark.parametrize("world", [1, slow(2)])
def test_nan_in_an_outage_neither_holds_up_training_nor_costs_the_finite_snapshot(url, world):
    run(world, _diverges_in_an_outage, url)
    assert steps(url) == [10, 11] and ckptio.load(url)["model"]["weight"].isfinite().all()


def _slowly(url, background, options):
    stalls.PATIENCE = 2.5
    with Loop(gated(url), save_interval=1, background=background, **options) as loop:
        shut_gate(url, "slow", "5")
        assert all([loop.go(), loop.go()])
    return loop.warnings


@pytest.mark.exhaustive(but=["2-True"])
@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"timeout": 3.5}], ids=["stall", "timeout"])
@pytest.mark.parametrize(("world", "background"), [(1, True), (2, True), (2, False)])
def test_a_file_may_take_longer_than_any_deadline_while_bytes_flow(url, world, background, options):
    assert not any(run(world, _slowly, url, background, options, nodes=world))
    assert steps(url) == [1, 2]


# What raises


def _past_the_limit(url, background, gate, limit):
    retry_quickly()
    with Loop(gated(url), save_interval=EVERY, background=background, outage_limit=limit) as loop:
        shut_gate(url, gate)
        cause = "No space left" if gate == "fail" else "stalled|no progress"
        with little_patience(), pytest.raises(ckptio.StorageError, match=f"`outage_limit`.*({cause})"):
            loop.go(to=EVERY)
            loop.go(to=2 * EVERY)
            loop.go_until(lambda: False)
        raised_at = loop.step
        open_gate(url, gate)
        with suppress(ckptio.StorageError):
            loop.checkpointer.wait()
        loop.checkpointer.save(loop.train())
    return raised_at


@pytest.mark.parametrize(
    ("background", "gate", "limit"),
    [
        (True, "hold", 0.3),
        (False, "fail", 0),
        slow(True, "fail", 0),
        slow(True, "fail", 1),
        slow(False, "hold", 1),
    ],
)
def test_all_ranks_raise_at_the_same_step_after_outage_limit(url, background, gate, limit):
    first, second = run(2, _past_the_limit, url, background, gate, limit, nodes=2)
    assert first == second == assert_holds_its_step(url) - 1


def _cannot_pass(url, background, cause):
    with Loop(gated(url), save_interval=EVERY, background=background) as loop:
        loop.go()
        if cause == "value":
            loop.state["note"] = object()
        elif cause == "denial":
            shut_gate(url, "deny")
        elif rank() == 0:
            shutil.copytree(url.parent / "other", url, dirs_exist_ok=True)
        barrier()
        loop.go(to=EVERY)
        loop.go_until(lambda: False)  # Though no save is due any more.


@pytest.mark.parametrize(("world", "background"), [(1, True), slow(2, True), slow(2, False)])
@pytest.mark.parametrize(
    ("cause", "words"),
    [("value", "Cannot save 'note'"), slow("denial", "Permission denied"), ("job", "Another job is writing")],
)
def test_what_cannot_pass_raises_at_once(url, world, background, cause, words):
    with ckptio.Checkpointer(url.parent / "other", {"w": torch.ones(1)}, background=False) as other:
        other.save(1)
    for error in outcomes(world, _cannot_pass, url, background, cause, nodes=world):
        assert isinstance(error, ckptio.CheckpointError) and words in str(error)


def _denied_later(url, background):
    retry_quickly()
    with Loop(gated(url), save_interval=EVERY, background=background) as loop:
        loop.go(to=EVERY).result()
        shut_gate(url, "deny")
        assert "Permission denied" in str(loop.go(to=2 * EVERY).exception())
        open_gate(url, "deny")
        loop.go_until_committed()


@BOTH_PATHS
def test_a_denial_may_pass_once_the_keys_have_worked(url, background):
    run(1, _denied_later, url, background)
    assert assert_holds_its_step(url) > 2 * EVERY


# The last save


def _last_save_fails(url, background, call):
    with Loop(gated(url), save_interval=1, background=background) as loop:
        shut_gate(url, "fail")
        loop.go()
        with pytest.raises(ckptio.StorageError, match=r"Step 1 has not been saved.*No space left"):
            getattr(loop.checkpointer, call)()


@pytest.mark.parametrize(
    ("background", "call"), [(False, "wait"), slow(False, "close"), slow(True, "wait"), slow(True, "close")]
)
def test_a_lost_last_save_is_raised_once(url, background, call):
    run(2, _last_save_fails, url, background, call, nodes=2)
    assert steps(url) == []


def _last_save_is_put_off(url, on_signal):
    with Loop(gated(url), save_interval=EVERY) as loop, little_patience():
        shut_gate(url, "hold")
        loop.go(to=EVERY)
        assert loop.go(to=2 * EVERY) is None
        if not on_signal:
            open_gate(url, "hold")
            return

        def open_once_put_off_again():
            eventually(lambda: len(loop.steps_of(events.SavePutOff)) > 1)
            (url.parent / "hold").unlink()

        if rank() == 0:
            threading.Thread(target=open_once_put_off_again).start()
            signal.raise_signal(signal.SIGTERM)
        barrier()
        loop.go_until(lambda: False)


@pytest.mark.parametrize("on_signal", [False, slow(True)], ids=["close", "signal"])
def test_a_last_save_that_was_put_off_is_committed_from_its_snapshot(url, on_signal):
    for outcome in outcomes(2, _last_save_is_put_off, url, on_signal, nodes=2):
        assert outcome.code == 128 + signal.SIGTERM if on_signal else outcome is None
    assert steps(url)[0] == EVERY and len(steps(url)) == 2
    assert assert_holds_its_step(url) >= 2 * EVERY + on_signal


def _signalled_while_the_storage_is_silent(url):
    with Loop(gated(url), save_interval=EVERY, background=False) as loop, little_patience():

        def open_once_given_up():
            eventually(lambda: loop.steps_of(events.SaveFailed))
            (url.parent / "hold").unlink()

        shut_gate(url, "hold")
        threading.Thread(target=open_once_given_up).start()
        signal.raise_signal(signal.SIGTERM)
        loop.go()


def test_a_blocking_save_for_a_signal_is_made_again_with_all_patience(url):
    (outcome,) = outcomes(1, _signalled_while_the_storage_is_silent, url)
    assert isinstance(outcome, SystemExit) and assert_holds_its_step(url) == 1


def _crashes_in_an_outage(url, gate):
    loop = Loop(gated(url), save_interval=1)
    shut_gate(url, gate)
    with little_patience():
        first = loop.go()
        if gate == "fail":
            assert first.exception()
        else:
            assert loop.go() is None
    barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def _resumes_in_an_outage(url, gate):
    with Loop(gated(url), save_interval=1) as loop:
        assert loop.state["w"].eq(loop.step + rank() / 8).all()
        open_gate(url, gate)
        resumed = loop.step
        loop.checkpointer.save(loop.train())
    return resumed


@pytest.mark.parametrize(("world", "gate", "step"), [(1, "fail", 1), slow(2, "fail", 1), slow(2, "hold", 2)])
def test_a_save_that_failed_or_was_put_off_is_resumed_after_a_crash(url, world, gate, step):
    assert outcomes(world, _crashes_in_an_outage, url, gate, nodes=world) == [Died(-signal.SIGKILL)] * world
    assert run(world, _resumes_in_an_outage, url, gate, nodes=world) == [step] * world


# A real disk, and a trainer


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 1 MiB, which has the `url`."""
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    yield
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def _fill(file):
    barrier()
    if rank() == 0:
        with pytest.raises(OSError, match="No space"):
            file.write_bytes(bytes(2 << 20))
    barrier()


def _on_a_full_disk(url, background, from_the_start):
    retry_quickly()
    if from_the_start:
        _fill(url.parent / "filler")
    with Loop(url, save_interval=EVERY, background=background) as loop:
        if not from_the_start:
            loop.go(to=EVERY).result()
            _fill(url.parent / "filler")
        assert "No space left" in str(loop.go(to=2 * EVERY).exception())
        open_gate(url, "filler")
        loop.go_until_committed()
        for _ in range(8):  # An agent that could not serve is tried again after some saves.
            loop.checkpointer.save(loop.train()).result()
    return loop.step in loop.steps_of(events.SaveStaged)


@pytest.mark.parametrize(
    ("world", "background", "from_the_start"),
    [
        (1, True, False),
        slow(2, True, False),
        slow(2, False, False),
        slow(1, True, True),
        slow(2, True, True),
        (1, False, True),
    ],
)
def test_a_full_disk_costs_only_the_saves_made_meanwhile(small_disk, url, world, background, from_the_start):
    is_in_background = run(world, _on_a_full_disk, url, background, from_the_start, nodes=world)
    assert is_in_background == [background] * world
    assert 2 * EVERY not in steps(url) and assert_holds_its_step(url) > 2 * EVERY


def _trainer(url, background):
    retry_quickly()
    seen = []
    callback = CheckpointCallback(gated(url), background=background, listeners=[seen.append])
    callback.entries["w"] = weights = torch.zeros(9)
    callback.open_checkpointer()
    callback.resume()
    shut_gate(url, "fail")
    callback.request_save()
    step = 0

    def has_seen(kind):
        nonlocal step
        step += 1
        weights.fill_(step)
        callback.save_if_due(step)
        return any(isinstance(event, kind) for event in seen)

    eventually(lambda: has_seen(events.SaveFailed))
    open_gate(url, "fail")
    eventually(lambda: has_seen(events.SaveCommitted))
    callback.close_checkpointer()


@BOTH_PATHS
def test_a_trainer_goes_on_and_its_requested_save_is_made_up_for(url, background):
    run(1, _trainer, url, background)
    assert assert_holds_its_step(url) > 1
