"""What ckptio tells the user: the `ckptio` logger, figures and progress bars."""

import logging
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ckptio.errors import sendable

log = logging.getLogger("ckptio")


class _Fallback(logging.Handler):
    """Prints to stderr for as long as the program has set up no logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(log.handlers) == 1 and not (log.propagate and logging.root.handlers):
            # A closed pipe or a full disk behind stderr must not fail the save that is being reported.
            with suppress(OSError, ValueError, AttributeError):
                sys.stderr.write(f"ckptio: {record.getMessage()}\n")


def _as_unicode(record: logging.LogRecord) -> bool:
    """A path that is not Unicode would make a handler fail."""
    record.msg, record.args = sendable(record.getMessage()), None
    return True


log.addFilter(_as_unicode)
log.addHandler(_Fallback())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"


@contextmanager
def python_random_kept() -> Iterator[None]:
    """For imports. That of rich, which httpx and so s3fs make too, draws from Python's global generator."""
    if "rich.style" in sys.modules:  # Nothing will draw, and other threads' draws must not be undone.
        yield
        return
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


@contextmanager
def progress(what: str, total: int, show: bool = True) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts bytes, from any thread. On a terminal, a bar appears after a second."""
    if not (show and _on_terminal()):
        yield lambda count: None
        return
    with python_random_kept():  # Here, and not in the thread that happens to show the bar.
        import rich.progress  # noqa: F401
    lock, started, done = threading.Lock(), time.monotonic(), 0
    bar: Any = None

    def advance(count: int) -> None:
        nonlocal bar, done
        with lock:
            done += count
            if bar is None and time.monotonic() - started > 1:
                bar = _bar(what, total)
            if bar is not None:
                bar.update(bar.task_ids[0], completed=min(done, total))

    try:
        yield advance
    finally:
        if bar is not None:
            bar.stop()


def _on_terminal() -> bool:
    """Training scripts often replace stderr with a tee that has only `write` and `flush`."""
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        return False


def _bar(what: str, total: int) -> Any:
    from rich import progress as parts
    from rich.console import Console

    bar = parts.Progress(
        parts.TextColumn("{task.description}", markup=False),
        parts.BarColumn(),
        parts.DownloadColumn(),
        parts.TransferSpeedColumn(),
        parts.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task(what, total=total)
    bar.start()
    return bar
