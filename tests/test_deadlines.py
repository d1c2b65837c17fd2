"""Deadlines that go by progress. The clock is the test's own, so a loaded machine changes nothing."""

import threading
import time
from types import SimpleNamespace

import pytest

from ckptio import deadlines
from ckptio.errors import StorageError
from ckptio.threads import JobGroups, giving_up_after, in_parallel, note_progress, on_progress, within

PATIENCE = 60
SHORT = 0.02


def until(condition):
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.002)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(deadlines, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def hang(clock):
    """Work that lets a second pass, and then blocks until `hang.gate` is set."""

    def hang():
        clock.now += 1
        hang.gate.wait()

    hang.gate = threading.Event()
    yield hang
    hang.gate.set()


def in_a_group(timeout, what, work):
    with JobGroups(1, timeout, what) as groups:
        groups.start("only", [work])
        groups.next_finished()


@pytest.mark.parametrize("wait", [within, in_a_group])
def test_progress_resets_every_enclosing_deadline(clock, wait):
    def creep():
        for _ in range(8):
            clock.now += SHORT / 2
            time.sleep(SHORT)  # Time for the waiting threads to look at the clock.
            note_progress()

    with giving_up_after(SHORT) as watch:
        wait(PATIENCE, "Outer", lambda: within(PATIENCE, "Inner", creep))
    assert not watch.has_given_up and watch.longest_gap == pytest.approx(SHORT / 2)


def test_callbacks_hear_of_notes_and_successes_in_their_block_but_not_of_failures():
    outer, inner = [], []
    with on_progress(lambda: outer.append(1)):
        with on_progress(lambda: inner.append(1)):
            within(
                PATIENCE, "Outer", lambda: in_parallel(lambda _: note_progress(), [1, 2], 2, PATIENCE, "In")
            )
        with pytest.raises(ZeroDivisionError):
            within(PATIENCE, "Failing", lambda: 1 / 0)
        note_progress()
    note_progress()
    assert (len(inner), len(outer)) == (5, 6)


@pytest.mark.parametrize("wait", [within, in_a_group])
def test_after_giving_up_no_more_work_begins(hang, wait):
    done = []

    def work():
        hang()
        note_progress()
        done.append("more of the work")

    with giving_up_after(SHORT) as watch:
        with pytest.raises(StorageError, match=r"^Writing x made no progress for 0\.02 s\.$"):
            wait(PATIENCE, "Writing x", work)
        with pytest.raises(StorageError, match="Writing y made no progress"):
            wait(PATIENCE, "Writing y", lambda: done.append("other work"))
    assert watch.has_given_up and watch.is_running and not watch.was_answered and watch.longest_gap == 1
    assert within(PATIENCE, "After the block", lambda: 7) == 7
    hang.gate.set()
    until(lambda: not watch.is_running)
    assert watch.was_answered and not done


def test_workers_of_a_worker_that_was_left_behind_take_no_more_tasks(hang):
    begun = []

    def work(number):
        begun.append(number)
        hang()

    with giving_up_after(SHORT) as watch, pytest.raises(StorageError):
        within(PATIENCE, "Outer", lambda: in_parallel(work, [1, 2], 1, PATIENCE, "Inner"))
    hang.gate.set()
    until(lambda: not watch.is_running)
    assert begun == [1] and watch.was_answered


def test_a_late_failure_is_no_answer(hang):
    with giving_up_after(SHORT) as watch, pytest.raises(StorageError):
        within(PATIENCE, "Writing", lambda: (hang(), 1 / 0))
    hang.gate.set()
    until(lambda: not watch.is_running)
    assert not watch.was_answered


def test_only_the_stricter_of_two_watches_gives_up(hang):
    with giving_up_after(PATIENCE) as patient:
        with giving_up_after(SHORT) as strict, pytest.raises(StorageError):
            within(2 * PATIENCE, "Writing", hang)
        assert within(PATIENCE, "Going on", lambda: 7) == 7
    assert strict.has_given_up and not patient.has_given_up
