"""Staging buffers, and how much memory there is for them."""

import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

SUPPORTED = hasattr(os, "memfd_create")


class Buffer:
    """Memory that another process can map. It has no name, and is freed when its last holder dies."""

    def __init__(self) -> None:
        self.fd = os.memfd_create("ckptio-staging")
        self.memory = memoryview(bytearray())
        self.shared = False
        """Once the agent has mapped it, it never shrinks: reading past its end would kill the agent."""

    def would_resize(self, size: int) -> bool:
        return size > len(self.memory) or (size < len(self.memory) and not self.shared)

    def resize(self, size: int) -> None:
        os.ftruncate(self.fd, size)
        # Mapping what is already there in one go is far cheaper than a fault for each page.
        touched = len(self.memory) >= size // 2
        self.memory = mapped(self.fd, size, mmap.PROT_WRITE, mmap.MAP_POPULATE if touched else 0)

    def close(self, discard: bool) -> None:
        """`discard` frees the pages even if forked children still hold the descriptor."""
        self.memory = memoryview(bytearray())
        if discard:
            os.ftruncate(self.fd, 0)
        os.close(self.fd)


def mapped(fd: int, size: int, protection: int = 0, flags: int = 0) -> memoryview:
    """The mapping lasts until the last view of it is gone."""
    if not size:
        return memoryview(bytearray())
    return memoryview(mmap.mmap(fd, size, mmap.MAP_SHARED | flags, mmap.PROT_READ | protection))


def spare_memory() -> int:
    """How many bytes can be taken while leaving training a margin, on the host and in every enclosing cgroup."""
    host = _fields(Path("/proc/meminfo"))
    limits = [(host["MemTotal:"] << 10, host["MemAvailable:"] << 10), *_cgroup_limits()]
    return min(free - min(total // 10, 8 << 30) for total, free in limits)


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """Each limit, and what is left under it once the page cache has made room."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:
                root, limits, used, prefix = "/sys/fs/cgroup", ("max", "high"), "current", ""
            elif "memory" in controllers.split(","):
                root, limits, used, prefix = (
                    "/sys/fs/cgroup/memory",
                    ("limit_in_bytes",) * 2,
                    "usage_in_bytes",
                    "total_",
                )
            else:
                continue
            for group in (Path(path), *Path(path).parents):
                folder = Path(root + str(group))
                for name in limits:
                    with suppress(OSError, ValueError):  # No such group in this container, or no limit.
                        limit = int((folder / f"memory.{name}").read_text())
                        stat = _fields(folder / "memory.stat")
                        cache = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
                        yield limit, limit - int((folder / f"memory.{used}").read_text()) + cache


def _fields(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
