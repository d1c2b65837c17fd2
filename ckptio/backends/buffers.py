"""Memory for transfers."""

import mmap
from contextlib import suppress


def aligned(size: int) -> memoryview:
    """Page-aligned memory, as direct I/O needs. Huge pages make it cheaper to touch and to pin."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)
