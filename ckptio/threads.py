"""Every thread of ckptio starts here.

| For | Use |
|---|---|
| One long loop | `start_thread` |
| Jobs that run while the caller goes on | `ThreadPool` |
| Work that the caller waits for, with a deadline | `in_parallel`, `within` |
| The same, if the caller takes up each result while the rest goes on | `JobGroups` |
| Telling those who wait that the work moves on | `note_progress` |
| Hearing of that, or waiting less long without it | `on_progress`, `giving_up_after` |

All are daemon threads, unlike those of `concurrent.futures`. A hard NFS mount can block a thread for ever, and the
caller must still be able to give up, and the process to exit.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, Self, TypeVar

from ckptio.deadlines import Deadline
from ckptio.deadlines import Watch as Watch
from ckptio.deadlines import giving_up_after as giving_up_after
from ckptio.deadlines import not_as_progress as not_as_progress
from ckptio.deadlines import note_progress as note_progress
from ckptio.deadlines import on_progress as on_progress
from ckptio.errors import StorageError
from ckptio.log import log

T = TypeVar("T")
R = TypeVar("R")

_GRACE_SECONDS = 1
"""Added to each deadline. A backend's own deadline gives the better message, so it gets to expire first."""


def start_thread(name: str, function: Callable[[], object]) -> threading.Thread:
    """Run `function` on a new daemon thread."""
    thread = threading.Thread(target=function, name=name, daemon=True)
    thread.start()
    return thread


@dataclass
class _QueuedJob:
    function: Callable[[], object]
    future: Future[Any]
    log_failure: bool

    def run(self) -> None:
        if not self.future.set_running_or_notify_cancel():
            return
        try:
            self.future.set_result(self.function())
        except BaseException as error:  # If the thread ended, the next job's caller would wait for ever.
            if self.log_failure:
                log.exception("A background job failed.")
            self.future.set_exception(error)
            del self  # The error's traceback holds this frame: a cycle would keep the job's tensors alive.


class ThreadPool:
    """Runs jobs in the order of their submission, on `size` threads.

    They start at once, so that `submit` cannot fail in the middle of a save. Unlike an executor, the pool still works
    in an exit handler and does not keep the process alive. Any thread may call any method. It sets no deadline: jobs
    have their own.
    """

    def __init__(self, name: str, size: int = 1) -> None:
        self._queue: SimpleQueue[_QueuedJob | None] = SimpleQueue()
        self._changed = threading.Condition()
        """Guards the next two attributes."""
        self._unfinished = 0
        self._stopped = False
        self._threads = [start_thread(name, self._work) for _ in range(size)]

    def submit(self, job: Callable[[], R], *, log_failure: bool = True) -> Future[R]:
        """Queue a job. After `stop` it does not run, and its future is cancelled.

        A failure goes to the future and to the log, so that a caller who ignores the future loses nothing. A caller
        who reads the future passes `log_failure=False`.
        """
        future: Future[R] = Future()
        with self._changed:
            if self._stopped:
                future.cancel()
                return future
            self._unfinished += 1
            self._queue.put(_QueuedJob(job, future, log_failure))
        return future

    def drain(self, timeout: float | None = None) -> bool:
        """Wait until every job has ended, or for `timeout` seconds. Returns whether they have ended."""
        # A forked child has none of the threads, and perhaps a lock that nobody will release. It does get here:
        # its copy of the optimizer has the hook that waits for the staging thread.
        if not any(thread.is_alive() for thread in self._threads):
            return True
        with self._changed:
            return self._changed.wait_for(lambda: not self._unfinished, timeout)

    def stop(self, wait: bool) -> None:
        """End the threads once they have run the jobs submitted so far. With `wait`, return only then."""
        with self._changed:
            self._stopped = True
        for _ in self._threads:
            self._queue.put(None)
        if wait:
            for thread in self._threads:
                thread.join()

    def _work(self) -> None:
        while job := self._queue.get():
            job.run()
            del job  # Before `drain` returns, since a job may hold a buffer that its caller is about to free.
            with self._changed:
                self._unfinished -= 1
                self._changed.notify_all()


def in_parallel(
    work: Callable[[T], R], tasks: Sequence[T], threads: int, timeout: float, what: str
) -> list[R]:
    """Call `work` on each task, on up to `threads` new threads, and return the results in the order of the tasks.

    After a failure no more tasks start, and the first failure is raised once those in progress have ended. If no
    task succeeds or notes progress for `timeout` seconds, the threads are left behind and a `StorageError` names
    `what`.
    """
    deadline = Deadline(what, timeout, _GRACE_SECONDS)
    waiting = deque(enumerate(tasks))
    results: list[Any] = [None] * len(tasks)
    failures: list[BaseException] = []

    def work_until_none_waits() -> None:
        while True:
            try:
                index, task = waiting.popleft()
            except IndexError:
                return
            try:
                with deadline.task():
                    results[index] = work(task)
            except BaseException as error:
                if not deadline.has_expired:  # Else nobody would read it, or clear the list.
                    failures.append(error)
                waiting.clear()

    try:
        workers = _start_workers(work_until_none_waits, count=min(threads, len(tasks)))
        try:
            for worker in workers:
                while worker.is_alive():
                    worker.join(deadline.seconds_left())
        except StorageError as stalled:
            failures.append(stalled)  # An earlier failure says more.
        if failures:
            raise failures[0]
    finally:
        waiting.clear()  # After a timeout or a Ctrl-C, the threads take no more tasks.
        failures.clear()  # The error's traceback holds this frame: a cycle would keep the tasks' buffers alive.
    return results


def _start_workers(work: Callable[[], None], count: int) -> list[threading.Thread]:
    """Python 3.12.0 to 3.12.2 start no thread once the program exits, and the last save must still be committed."""
    workers = []
    try:
        for _ in range(count):
            workers.append(start_thread("ckptio-io", work))
    except RuntimeError:
        if not workers:
            work()  # On this thread, and so with no deadline but the backend's own.
    return workers


def within(timeout: float, what: str, work: Callable[[], R]) -> R:
    """Call `work` with a deadline: `in_parallel` for one task."""
    return in_parallel(lambda _: work(), [None], 1, timeout, what)[0]


@dataclass
class _JobGroup(Generic[T]):
    label: T
    jobs_left: int


class JobGroups(Generic[T]):
    """Runs groups of jobs on shared threads, and tells one caller of each group that has finished.

    Failures and the deadline are as for `in_parallel`. No job starts after the `with` block has ended.
    """

    def __init__(self, threads: int, timeout: float, what: str) -> None:
        self.pending = 0
        """How many groups have been started, and not yet returned by `next_finished`."""
        self._deadline = Deadline(what, timeout, _GRACE_SECONDS)
        self._ended: SimpleQueue[_JobGroup[T]] = SimpleQueue()
        """Gets a group each time that one of its jobs ends."""
        self._failures: list[BaseException] = []
        self._is_closed = False
        self._pool = ThreadPool("ckptio-io", threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_closed = True
        self._pool.stop(wait=not self.pending)
        self._failures.clear()  # The error's traceback holds this object: a cycle would keep buffers alive.

    def start(self, label: T, jobs: Sequence[Callable[[], object]]) -> None:
        """Queue a group, which may be empty."""
        jobs = jobs or [lambda: None]
        group = _JobGroup(label, len(jobs))
        self.pending += 1
        for job in jobs:
            self._pool.submit(partial(self._run, job, group))

    def next_finished(self) -> T:
        """Wait until all jobs of some group have succeeded, and return its label."""
        self._deadline.restart()  # The threads may have had nothing to do since the last call.
        while True:
            try:
                group = self._ended.get(timeout=self._deadline.seconds_left())
            except Empty:
                continue
            if self._failures:
                with suppress(StorageError):
                    while not self._pool.drain(self._deadline.seconds_left()):
                        pass
                raise self._failures[0]
            group.jobs_left -= 1
            if not group.jobs_left:
                self.pending -= 1
                return group.label

    def _run(self, job: Callable[[], object], group: _JobGroup[T]) -> None:
        if self._failures or self._is_closed:
            return
        try:
            with self._deadline.task():
                job()
        except BaseException as error:
            if not self._deadline.has_expired:
                self._failures.append(error)
        self._ended.put(group)
