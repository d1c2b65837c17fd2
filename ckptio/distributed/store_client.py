"""Requests to the c10d store that their caller can give up on.

If the store's host vanishes without a reset, a call into torch's client blocks for many minutes, and holds the
client's lock against all other threads. Nothing interrupts it. So one thread makes the calls, and the others wait
for that thread.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ckptio.distributed.exit_guard import guarded_from_exit
from ckptio.errors import CoordinationError
from ckptio.threads import start_thread

T = TypeVar("T")

_GRACE_SECONDS = 5.0
"""Added to a caller's timeout. Giving up on the store is final, and giving up on a rank is not."""
_SECONDS_WHEN_LEAVING = 1.5
"""How long a process that is on its way out waits for a silent store."""
_IDLE_SECONDS = 5.0
_TICK_SECONDS = 0.1


@dataclass(eq=False)
class _StoreRequest:
    calls: Callable[[], Any]
    due: float
    outcome: SimpleQueue[tuple[Any, Exception | None]] = field(default_factory=SimpleQueue)

    def run(self) -> None:
        try:
            with guarded_from_exit():
                self.outcome.put((self.calls(), None))
        except Exception as error:
            self.outcome.put((None, error))


class StoreClient:
    """Runs functions that call the store, one at a time and in order. Any thread may call any method.

    Its thread starts with a request, and ends after `drain` or a few idle seconds.
    """

    def __init__(self, store: Any) -> None:
        self.store = store
        """For the functions to call. `None` in a world of one."""
        self.reason_to_end: str | None = None
        """Once it is set, this process is leaving, and its waits raise this."""
        self._silent_seconds = 0.0
        """How long a caller has waited in vain for the request in progress. The next one does not start from 0."""
        self._changed = threading.Condition(threading.Lock())
        """Guards the next three attributes."""
        self._requests: list[_StoreRequest] = []
        self._thread: threading.Thread | None = None
        self._is_draining = False

    def ask(self, what: str, calls: Callable[[], T], timeout: float) -> T:
        """The result of `calls()`. Raises `CoordinationError` if the store is lost, or silent beyond `timeout`."""
        return self._ask(what, calls, patience=timeout + _GRACE_SECONDS)

    def ask_briefly(self, calls: Callable[[], T]) -> T | None:
        """`ask` for a process that is on its way out. Gives `None` if the store is lost, or does not answer soon."""
        with suppress(CoordinationError):
            return self._ask("the exit", calls, patience=_SECONDS_WHEN_LEAVING)
        return None

    def post(self, calls: Callable[[], object], delay: float = 0.0) -> None:
        """Queue a request and return. If it fails, the next `ask` finds the store lost too."""
        self._submit(_StoreRequest(calls, due=time.monotonic() + delay))

    def drain(self) -> None:
        """Send what was posted at once, and end the thread. This too waits only briefly."""
        thread = self._thread
        if thread is None or not thread.is_alive():  # A forked child has no thread, and perhaps a held lock.
            return
        with self._changed:
            self._is_draining = True
            self._changed.notify()
        thread.join(max(_SECONDS_WHEN_LEAVING - self._silent_seconds, 0))

    def _ask(self, what: str, calls: Callable[[], T], patience: float) -> T:
        request = _StoreRequest(calls, due=time.monotonic())
        self._submit(request)
        result, error = self._await_outcome(what, request, patience)
        if isinstance(error, RuntimeError):
            raise store_lost(what, error) from error
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def _await_outcome(
        self, what: str, request: _StoreRequest, patience: float
    ) -> tuple[Any, Exception | None]:
        # Ticks are counted, and no clock is read: a process that was itself stopped must not blame the store.
        waited = self._silent_seconds
        while True:
            with suppress(Empty):
                return request.outcome.get(timeout=_TICK_SECONDS)
            waited += _TICK_SECONDS
            is_leaving = self.reason_to_end is not None and waited > _SECONDS_WHEN_LEAVING
            if is_leaving or waited > patience:
                self._silent_seconds = waited
                if is_leaving:
                    raise CoordinationError(self.reason_to_end)
                raise store_lost(what, TimeoutError(f"no answer for {waited:.0f} s"))

    def _submit(self, request: _StoreRequest) -> None:
        try:
            with self._changed:
                if self._thread is None:
                    self._thread = start_thread("ckptio-store", self._serve)
                    self._is_draining = False
                self._requests.append(request)
                self._changed.notify()
        except RuntimeError:  # Python 3.12.0 to 3.12.2 start no thread once the program exits.
            request.run()

    def _serve(self) -> None:
        while request := self._next_request():
            request.run()
            self._silent_seconds = 0.0
            del request  # Its outcome may be large.

    def _next_request(self) -> _StoreRequest | None:
        """Wait until one is due. `None` ends the thread."""
        idle_until = time.monotonic() + _IDLE_SECONDS
        with self._changed:
            while True:
                first = min(self._requests, key=lambda request: request.due, default=None)
                seconds_left = (first.due if first else idle_until) - time.monotonic()
                if seconds_left <= 0 or self._is_draining:
                    break
                self._changed.wait(seconds_left)
            if first:
                self._requests.remove(first)
            else:
                self._thread = None
            return first


def store_lost(what: str, error: Exception) -> CoordinationError:
    reason = str(error).splitlines()[0] if str(error) else type(error).__name__
    return CoordinationError(
        f"Lost the store of torch.distributed during {what}. Rank 0 or its launcher, which hosts it, has "
        f"probably died ({reason})."
    )
