"""End every process of a launch on this host, and remove the shared memory that they leave.

They are killed and not asked to stop. So neither the script nor a wrapper around it takes its training for finished,
and no launcher is left to start the ranks again.
"""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ckptio.check import CHECK_VARIABLE

_SHARED_MEMORY = "/dev/shm"
_PATIENCE = 30.0
"""Seconds to wait for killed processes to go. A GPU's driver may hold one up."""


def shared_memory_files() -> dict[int, str]:
    """The paths of the host's named shared memory, by inode."""
    with suppress(OSError), os.scandir(_SHARED_MEMORY) as files:
        return {file.inode(): file.path for file in files}
    return {}


def end_processes(folder: Path, older_memory: dict[int, str]) -> None:
    """Kill the processes of the launch in `folder`, but for this one.

    Shared memory that they use is removed, unless it is among `older_memory`, which was there before them.
    """
    frozen: set[int] = set()
    # All are frozen before the first dies, so that none answers another's death, or starts a new one.
    while running := _processes_of(folder) - frozen:
        for pid in running:
            _send(pid, signal.SIGSTOP)
        frozen |= running
    used_memory = {inode for pid in frozen | {os.getpid()} for inode in _shared_memory_of(pid)}
    for pid in frozen:
        _send(pid, signal.SIGKILL)

    deadline = time.monotonic() + _PATIENCE
    while any(_parent_of(pid) is not None for pid in frozen) and time.monotonic() < deadline:
        time.sleep(0.01)
    for inode, path in shared_memory_files().items():
        if inode in used_memory and inode not in older_memory:
            with suppress(OSError):
                os.unlink(path)


def _processes_of(folder: Path) -> set[int]:
    """Those that were started with the launch's variable, and their descendants. Without /proc, none are found.

    A process group would not do: torchrun starts each rank in a session of its own.
    """
    mark = os.fsencode(f"\0{CHECK_VARIABLE}={folder}\0")
    parents = {int(path.name): _parent_of(int(path.name)) for path in Path("/proc").glob("[0-9]*")}
    found = {pid for pid in parents if mark in b"\0" + _read(pid, "environ")}
    while children := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= children
    return found - {os.getpid()}


def _parent_of(pid: int) -> int | None:
    """`None` if the process has ended."""
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    return int(fields[1]) if fields and fields[0] not in (b"Z", b"X") else None


def _shared_memory_of(pid: int) -> Iterator[int]:
    """The inodes that a process has mapped. Their names may be stale: a semaphore is made under another."""
    for line in _read(pid, "maps").splitlines():
        _, _, _, _, inode, *path = line.split()
        if path and path[0].startswith(f"{_SHARED_MEMORY}/".encode()):
            yield int(inode)


def _read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:  # It has ended, or is another user's.
        return b""


def _send(pid: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)
