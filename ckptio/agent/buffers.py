"""Staging buffers, and how much memory there is for them."""

import ctypes
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

HUGE_PAGE = 2 << 20
# Linux's values, which Python's modules may lack.
_MAP_FIXED = 0x10
_MADV_POPULATE_WRITE = 23
_MADV_COLLAPSE = 25
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)

SUPPORTED = sys.platform == "linux" and hasattr(_libc, "memfd_create")


def memory_file(name: str) -> int:
    """Open a new file that lives in memory and has no path, and return its descriptor.

    This asks the C library, since a Python that was built against an old one, as conda's are, has no
    `os.memfd_create` on any machine.
    """
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


class Buffer:
    """Memory that another process can map. It has no path, and is freed when its last holder dies."""

    def __init__(self, name: str = "ckptio-staging") -> None:
        """`name` shows under /proc."""
        self.fd = memory_file(name)
        self.memory = memoryview(bytearray())
        self.shared = False
        """Once the agent has mapped it, it never shrinks: reading past its end would kill the agent."""
        self._mapping = self.memory
        self._populated = 0

    def would_move(self, size: int) -> bool:
        """Whether `resize` would change the address."""
        return size > len(self._mapping)

    def resize(self, size: int, headroom: int = 0) -> None:
        """If it has to move, it can afterwards grow by `headroom` and keep its address. That costs no memory."""
        os.ftruncate(self.fd, size)
        if self.would_move(size):
            self._mapping = mapped(self.fd, size + headroom, writable=True)
            self._populated = 0
        self.memory = self._mapping[:size]
        self._populated = min(self._populated, size) // HUGE_PAGE * HUGE_PAGE

    def populate(self, stop: threading.Event | None = None) -> None:
        """Get the pages ahead of a copy, as huge pages where Linux has them (6.1 and later).

        Those are several times cheaper to get and to map, and direct I/O sends them in fewer requests.
        """
        while self._populated < len(self.memory) and not (stop and stop.is_set()):
            part = self.memory[self._populated : self._populated + 8 * HUGE_PAGE]
            for page in range(0, len(part), HUGE_PAGE):
                part[page] = part[page]  # Only a range that has a page already can be collapsed.
            address, size = ctypes.c_void_p(address_of(part)), ctypes.c_size_t(len(part))
            _libc.madvise(address, size, _MADV_COLLAPSE)
            _libc.madvise(address, size, _MADV_POPULATE_WRITE)
            self._populated += len(part)

    def close(self, discard: bool) -> None:
        """Let go of the memory. `discard` frees the pages even if forked children still hold the descriptor."""
        self.memory = self._mapping = memoryview(bytearray())
        if discard:
            os.ftruncate(self.fd, 0)
        os.close(self.fd)


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def mapped(fd: int, size: int, writable: bool = False) -> memoryview:
    """Map a file's first `size` bytes. The mapping lasts until the last view of it is gone.

    Huge pages need an aligned address, which `mmap.mmap` cannot ask for. So it only reserves the room, and
    later unmaps it, while the file is mapped over the aligned part.
    """
    if not size:
        return memoryview(bytearray())
    room = memoryview(mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
    memory = room[-address_of(room) % HUGE_PAGE :][:size]
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    _libc.mmap.restype = ctypes.c_ssize_t
    address, length = ctypes.c_void_p(address_of(memory)), ctypes.c_size_t(size)
    if _libc.mmap(address, length, protection, mmap.MAP_SHARED | _MAP_FIXED, fd, ctypes.c_long(0)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return memory if writable else memory.toreadonly()


def spare_memory() -> int:
    """How many bytes can be taken while leaving training a margin, on the host and in every enclosing cgroup."""
    host = _fields(Path("/proc/meminfo"))
    limits = [(host["MemTotal:"] << 10, host["MemAvailable:"] << 10), *_cgroup_limits()]
    return min(free - min(total // 10, 8 << 30) for total, free in limits)


class _CgroupFiles(NamedTuple):
    """What one version of cgroups calls the files about memory."""

    root: str
    limits: tuple[str, ...]
    usage: str
    stat_prefix: str


_CGROUP_V1 = _CgroupFiles(
    "/sys/fs/cgroup/memory", ("limit_in_bytes",), "usage_in_bytes", stat_prefix="total_"
)
_CGROUP_V2 = _CgroupFiles("/sys/fs/cgroup", ("max", "high"), "current", stat_prefix="")


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """Each limit on this process's memory, and what is left under it once the page cache has made room."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:
                yield from _limits_from(Path(path), _CGROUP_V2)
            elif "memory" in controllers.split(","):
                yield from _limits_from(Path(path), _CGROUP_V1)


def _limits_from(own_group: Path, files: _CgroupFiles) -> Iterator[tuple[int, int]]:
    """The limits of a group and of those above it."""
    for group in (own_group, *own_group.parents):
        folder = Path(files.root + str(group))
        for name in files.limits:
            with suppress(OSError, ValueError):  # No such group in this container, or no limit.
                limit = int((folder / f"memory.{name}").read_text())
                stat = _fields(folder / "memory.stat")
                cache = sum(stat.get(files.stat_prefix + key, 0) for key in ("inactive_file", "active_file"))
                used = int((folder / f"memory.{files.usage}").read_text())
                yield limit, limit - used + cache


def _fields(path: Path) -> dict[str, int]:
    """The names and numbers in a file of the kernel's that has one pair on each line."""
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
