"""Lets the process exit while daemon threads call torch.

Before 3.14, Python ends a daemon thread that asks for the GIL during finalization by unwinding its stack. If the
thread is on its way back from a call to torch, C++ answers with `std::terminate`, and the process aborts. So such
calls stand in `guarded_from_exit` blocks, and the exit waits until all threads have left those.
"""

import atexit
import ctypes
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_GRACE_SECONDS = 1.0

_is_exiting = False
_open_blocks: set[object] = set()
_wakers: list[Callable[[], None]] = []


@contextmanager
def guarded_from_exit() -> Iterator[None]:
    """A block that the exit waits for. After that it raises RuntimeError, as a failed call to torch does."""
    block = object()
    _open_blocks.add(block)  # Before the check: either the exit sees the block, or the block sees the exit.
    try:
        raise_if_exiting()
        yield
    finally:
        _open_blocks.discard(block)


def raise_if_exiting() -> None:
    """For a loop inside a guarded block."""
    if _is_exiting:
        raise RuntimeError("the process is exiting")


def wake_at_exit(waker: Callable[[], None]) -> None:
    """Have the exit call `waker`, which ends long waits inside guarded blocks."""
    _wakers.append(waker)


def _wait_for_guarded_blocks() -> None:
    global _is_exiting
    for waker in _wakers:
        waker()
    _is_exiting = True
    deadline = time.monotonic() + _GRACE_SECONDS
    while _open_blocks and time.monotonic() < deadline:
        time.sleep(0.005)
    if _open_blocks:
        _pause_instead_of_terminating()


def _pause_instead_of_terminating() -> None:
    """Make a thread that comes back too late sleep until the process is gone, as Python 3.14 does.

    This is for calls that nothing can interrupt: a connection, or a request to the store, to a vanished host.
    """
    with suppress(OSError, AttributeError):
        set_terminate = ctypes.CDLL("libstdc++.so.6")["_ZSt13set_terminatePFvvE"]
        set_terminate(ctypes.CDLL(None).pause)


# Exit handlers run in reverse, so this one follows that of any checkpointer, which may still need its links.
atexit.register(_wait_for_guarded_blocks)
os.register_at_fork(after_in_child=_open_blocks.clear)
