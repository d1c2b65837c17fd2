"""Transfers on several threads, with a deadline."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ckptio.errors import StorageError

T = TypeVar("T")
R = TypeVar("R")


def in_parallel(
    work: Callable[[T], R], tasks: Sequence[T], threads: int, timeout: float, what: str
) -> list[R]:
    """Do `work` on each task, and raise the first failure once the tasks in progress have ended.

    A hard NFS mount can block a thread forever. These are daemon threads, unlike an executor's, so the
    caller can give up when no task has ended for `timeout` seconds, and the process can still exit.
    """
    waiting = deque(enumerate(tasks))
    results: list[Any] = [None] * len(tasks)
    failures: list[BaseException] = []
    progress = time.monotonic()

    def drain() -> None:
        nonlocal progress
        while True:
            try:
                at, task = waiting.popleft()
            except IndexError:
                return
            try:
                results[at] = work(task)
            except BaseException as error:
                failures.append(error)
                waiting.clear()
            progress = time.monotonic()

    workers = [threading.Thread(target=drain, name="ckptio-io", daemon=True) for _ in tasks[:threads]]
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            while worker.is_alive():
                # A backend's own deadline gives the better message, so it gets a moment longer.
                left = progress + timeout + 1 - time.monotonic()
                if left <= 0:
                    failures.append(StorageError(f"{what} made no progress for {timeout:g} s."))
                    raise failures[0]
                worker.join(left)
        if failures:
            raise failures[0]
    finally:
        waiting.clear()
        failures.clear()
    return results


def within(timeout: float, what: str, work: Callable[[], R]) -> R:
    """Do one piece of storage work, with a deadline."""
    return in_parallel(lambda _: work(), [None], 1, timeout, what)[0]
