"""The thread pool, and work with a deadline."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from functools import partial
from types import SimpleNamespace

import pytest

from ckptio import deadlines, threads
from ckptio.errors import StorageError
from ckptio.threads import JobGroups, ThreadPool, in_parallel, start_thread, within

PATIENCE = 60


class Payload:
    """Stands for a buffer that a job holds."""


def fail(*_):
    raise ValueError("broken")


def running(name):
    return [thread for thread in threading.enumerate() if thread.name == name]


@pytest.fixture
def pool():
    pool = ThreadPool("test-pool")
    yield pool
    pool.stop(wait=True)


@pytest.fixture
def gate():
    """Blocks jobs until the test opens it, or ends."""
    gate = threading.Event()
    yield gate
    gate.set()


@pytest.fixture
def no_cycle_collection():
    gc.disable()
    yield
    gc.enable()


def test_a_thread_is_a_daemon_with_the_given_name():
    seen = []
    thread = start_thread("test-loop", lambda: seen.append(threading.current_thread()))
    thread.join()
    assert seen == [thread] and thread.daemon and thread.name == "test-loop"


def test_one_thread_runs_the_jobs_in_order(pool):
    pool.drain()
    done = []
    for number in range(100):
        pool.submit(partial(done.append, number))
    pool.drain()
    assert done == list(range(100)) and len(running("test-pool")) == 1


def test_a_larger_pool_runs_as_many_jobs_at_once_as_its_size():
    pool, all_there = ThreadPool("test-three", size=3), threading.Barrier(3, timeout=PATIENCE)
    futures = [pool.submit(all_there.wait) for _ in range(9)]
    assert sorted(future.result() for future in futures) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert len(running("test-three")) == 3
    pool.stop(wait=True)
    assert not running("test-three")


@pytest.mark.parametrize("log_failure", [True, False])
@pytest.mark.parametrize("job, error", [(fail, ValueError), (sys.exit, SystemExit)])
def test_a_failure_is_reported_and_the_next_job_runs(pool, caplog, job, error, log_failure):
    failed = pool.submit(job) if log_failure else pool.submit(job, log_failure=False)
    assert pool.submit(lambda: 7).result(PATIENCE) == 7
    assert isinstance(failed.exception(), error)
    assert caplog.messages == (["A background job failed."] if log_failure else [])


@pytest.mark.parametrize("job", [id, fail])
def test_a_finished_job_is_let_go(pool, job, no_cycle_collection):
    payload = Payload()
    alive = weakref.ref(payload)
    pool.submit(partial(job, payload), log_failure=False)
    del payload
    pool.drain()
    assert alive() is None


def test_drain_gives_up_after_its_timeout_and_a_cancelled_job_does_not_run(pool, gate):
    done = []
    blocked, queued = pool.submit(gate.wait), pool.submit(partial(done.append, 1))
    pool.drain(timeout=0.01)
    assert not blocked.done() and queued.cancel()
    gate.set()
    pool.drain()
    assert blocked.done() and not done


def test_stop_runs_the_earlier_jobs_and_cancels_later_ones(pool, gate):
    pool.submit(gate.wait)
    earlier = pool.submit(lambda: 1)
    pool.stop(wait=False)
    assert pool.submit(lambda: 2).cancelled()
    gate.set()
    pool.stop(wait=True)
    assert earlier.result(0) == 1 and not running("test-pool")


def test_a_pool_works_in_an_exit_handler_and_a_stuck_job_does_not_keep_the_process():
    script = """
import atexit, threading
from ckptio.threads import ThreadPool
ThreadPool("stuck").submit(threading.Event().wait)
unused = ThreadPool("unused")
atexit.register(lambda: print(unused.submit(lambda: "ran").result()))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=PATIENCE)
    assert (result.returncode, result.stdout, result.stderr) == (0, "ran\n", "")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_jobs(pool, gate):
    pool.submit(gate.wait)
    child = os.fork()
    if child == 0:
        pool.drain()
        pool.stop(wait=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def test_results_come_in_the_order_of_the_tasks():
    all_there = threading.Barrier(4, timeout=PATIENCE)

    def square(number):
        all_there.wait()
        return number * number

    assert in_parallel(square, range(12), 4, PATIENCE, "Squaring") == [n * n for n in range(12)]
    assert in_parallel(fail, [], 4, PATIENCE, "Nothing") == []
    assert within(PATIENCE, "Adding", lambda: 1 + 1) == 2


def test_no_task_starts_after_a_failure_and_the_tasks_are_let_go(no_cycle_collection):
    started = []

    def work(payload):
        started.append(weakref.ref(payload))
        fail()

    try:
        in_parallel(work, [Payload(), Payload()], 1, PATIENCE, "Working")
    except ValueError:
        assert started[0]() is not None
    assert [alive() for alive in started] == [None]


def test_work_that_hangs_is_left_behind(gate, monkeypatch):
    monkeypatch.setattr(threads, "_GRACE_SECONDS", 0)
    with pytest.raises(StorageError, match=r"^Reading x made no progress for 0\.01 s\.$"):
        within(0.01, "Reading x", gate.wait)


def test_the_deadline_counts_from_the_last_task_that_ended(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(deadlines, "time", SimpleNamespace(monotonic=lambda: clock.now))
    join = threading.Thread.join
    looked = threading.Semaphore(0)

    def join_briefly(thread, timeout):
        looked.release()
        join(thread, 0.001)

    def take_a_minute(_):
        clock.now += 60
        while looked.acquire(blocking=False):
            pass
        # The first look may have read the clock before it moved; the second has not.
        return looked.acquire(timeout=5) and looked.acquire(timeout=5)

    monkeypatch.setattr(threading.Thread, "join", join_briefly)
    assert len(in_parallel(take_a_minute, range(5), 1, 150, "Working")) == 5


def test_work_is_done_even_if_no_thread_can_start(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    pool = ThreadPool("test")
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert pool.submit(lambda: in_parallel(abs, [-1, -2], 2, 60, "Testing")).result(60) == [1, 2]
    pool.stop(wait=True)


def test_a_group_is_returned_once_all_its_jobs_have_ended_and_waits_for_no_other(gate):
    with JobGroups(2, PATIENCE, "Working") as groups:
        groups.start("slow", [lambda: None, gate.wait])
        groups.start("quick", [lambda: None] * 3)
        groups.start("empty", [])
        assert [groups.next_finished(), groups.next_finished(), groups.pending] == ["quick", "empty", 1]
        gate.set()
        assert (groups.next_finished(), groups.pending) == ("slow", 0)


def test_no_job_of_any_group_starts_after_a_failure():
    started = []
    with pytest.raises(ValueError, match="broken"), JobGroups(1, PATIENCE, "Working") as groups:
        groups.start("first", [fail])
        groups.start("second", [partial(started.append, 1)])
        groups.next_finished()
    assert not started


def test_a_group_that_hangs_is_left_behind(gate, monkeypatch):
    monkeypatch.setattr(threads, "_GRACE_SECONDS", 0)
    with pytest.raises(StorageError, match="Reading x made no"), JobGroups(1, 0.01, "Reading x") as groups:
        groups.start("stuck", [gate.wait])
        groups.next_finished()
