"""Deliver events: to ckptio's own log lines and progress bar, and to the user's `listeners`."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from functools import partial

from ckptio import events
from ckptio.errors import CoordinationError, TornSnapshotError
from ckptio.events import Event, Listener
from ckptio.log import format_size, log
from ckptio.progress import progress
from ckptio.store.catalog import CheckpointInfo
from ckptio.threads import ThreadPool

_PATIENCE = 5.0
"""Seconds that `wait` and `close` give the user's listeners to catch up."""
_PROGRESS_EVERY = 0.1


class Listeners:
    """All the listeners of one rank. Any thread may emit.

    ckptio's own are called at once, so that a line is in the log before a crash can lose it. Each of the user's
    has a thread to itself: a slow one then holds up neither a save nor another listener.
    """

    def __init__(self, own: Sequence[Listener] = (), users: Sequence[Listener] = ()) -> None:
        self._own = own
        self._users = [_UsersListener(listener) for listener in users]

    @classmethod
    def for_rank(cls, url: str, rank: int, users: Sequence[Listener] = ()) -> "Listeners":
        """The log lines, the progress bar on rank 0, and the user's listeners."""
        own: list[Listener] = [partial(_log_event, url, rank)]
        if rank == 0:
            own.append(_ProgressBar())
        return cls(own, users)

    def emit(self, event: Event) -> None:
        for listener in self._own:
            listener(event)
        for users_listener in self._users:
            users_listener.send(event)

    @contextmanager
    def reading(self, step: int, size: int) -> Iterator[Callable[[int], None]]:
        """Emit the events of a read. Gives a function that counts bytes, from any thread."""
        lock = threading.Lock()
        done = 0
        last_emitted = time.monotonic()

        def count(more: int) -> None:
            nonlocal done, last_emitted
            with lock:
                done += more
                if time.monotonic() - last_emitted >= _PROGRESS_EVERY:
                    last_emitted = time.monotonic()
                    self.emit(events.ReadProgress(step, min(done, size), size))

        self.emit(events.ReadStarted(step, size))
        try:
            yield count
        finally:
            with lock:
                last_emitted = float("inf")  # A thread that the read has given up on may still count.
            self.emit(events.ReadEnded(step))

    def drain(self) -> None:
        """Wait until the user's listeners have had all events so far, but not for long."""
        deadline = time.monotonic() + _PATIENCE
        for users_listener in self._users:
            users_listener.drain(max(deadline - time.monotonic(), 0))

    def close(self) -> None:
        self.drain()
        for users_listener in self._users:
            users_listener.close()


class _UsersListener:
    """Calls one of the user's listeners on a thread of its own, in the order of the events."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._thread = ThreadPool("ckptio-listener")
        self._has_failed = False
        self._caught_up: Future[None] | None = None
        """Completes when it has had all events up to the last `drain`."""

    def send(self, event: Event) -> None:
        self._thread.submit(partial(self._call, event))

    def _call(self, event: Event) -> None:
        try:
            self._listener(event)
        except BaseException as error:  # Even `sys.exit` must not end this thread.
            if not self._has_failed:
                self._has_failed = True
                log.warning(
                    "The listener %s raised %r on %s. It still gets events, and its later errors are not logged.",
                    self._name(),
                    error,
                    type(event).__name__,
                    exc_info=error,
                )

    def drain(self, timeout: float) -> None:
        if self._caught_up and not self._caught_up.done():
            return  # The last wait for it was in vain, and it is still behind.
        self._caught_up = self._thread.submit(lambda: None)
        if self._caught_up.cancelled():  # The checkpointer is closed.
            return
        if wait([self._caught_up], max(timeout, 0.1)).not_done:
            log.warning(
                "The listener %s is over %g s behind. Until it has caught up ckptio does not wait for it, so it may "
                "miss the last events.",
                self._name(),
                _PATIENCE,
            )

    def close(self) -> None:
        self._thread.stop(wait=False)

    def _name(self) -> str:
        """Not its `repr`, which for a `partial` would show a token among the arguments."""
        return str(getattr(self._listener, "__qualname__", type(self._listener).__qualname__))


def _log_event(url: str, rank: int, event: Event) -> None:
    """One line for each save and resume, on rank 0."""
    # Rank 0 may be the one that is lost, and learns nothing of another rank's torn snapshot.
    if isinstance(event, events.SaveFailed) and (
        rank == 0 or isinstance(event.error, CoordinationError | TornSnapshotError)
    ):
        if event.will_raise:
            log.error("The save of step %d failed: %s", event.step, event.error)
        else:
            log.warning("The save of step %d failed, and training goes on: %s", event.step, event.error)
    if rank != 0:
        return
    match event:
        case events.SaveStaged(step, durable=False, size=size, blocked=blocked):
            log.info("Kept step %d in memory: %s, blocked %.3f s.", step, format_size(size), blocked)
        case events.SaveCommitted(info=info):
            _log_commit(info)
        case events.FellBack(step, damage) if damage:
            log.warning("Falling back to step %d.", step)
        case events.Resumed(info=info):
            log_load("Resumed", info)
        case events.NewRun():
            log.info("%s holds no checkpoint, so this is a new run.", url)


def _log_commit(info: CheckpointInfo) -> None:
    log.info(
        "Saved step %d to %s: %s, blocked %.3f s, committed after %.2f s (%s/s).",
        info.step,
        info.url,
        format_size(info.size),
        info.blocked,
        info.elapsed,
        format_size(info.rate),
    )
    if info.diverged:
        log_divergence(info.step)


def log_load(verb: str, info: CheckpointInfo) -> None:
    log.info(
        "%s step %d of %s from %s: %s in %.2f s (%s/s).",
        verb,
        info.step,
        info.url,
        info.source,
        format_size(info.size),
        info.elapsed,
        format_size(info.rate),
    )


def log_divergence(step: int) -> None:
    log.warning(
        "Training has diverged: at step %d, a trained parameter holds NaN or infinity. The last checkpoint or "
        "snapshot from before that is kept, if there is one, and resume() takes it.",
        step,
    )


class _ProgressBar:
    """Shows a long read on a terminal."""

    def __init__(self) -> None:
        self._shown = ExitStack()
        self._advance: Callable[[int], None] = lambda count: None
        self._done = 0

    def __call__(self, event: Event) -> None:
        match event:
            case events.ReadStarted(step, size):
                self._advance = self._shown.enter_context(progress(f"Loading step {step}", size))
                self._done = 0
            case events.ReadProgress(done=done):
                self._advance(done - self._done)
                self._done = done
            case events.ReadEnded():
                self._shown.close()
