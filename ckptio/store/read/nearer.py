"""Copies of a checkpoint's data that are nearer than the storage."""

from contextlib import AbstractContextManager
from typing import Protocol

from ckptio.backends.contract import Stream

MEMORY = "memory"
LOCAL_DISK = "local disk"
ANOTHER_NODE = "another node"
STORAGE = "storage"
TIERS = (MEMORY, LOCAL_DISK, ANOTHER_NODE, STORAGE)
"""Nearest first. These are the words of `CheckpointInfo.source`."""


class NearerCopy(Protocol):
    """All the files of one rank, uncompressed and end to end. It may be damaged, so whoever reads it checks it."""

    tier: str

    def open(self, start: int, stop: int) -> AbstractContextManager[Stream]:
        """A range of it, as from `Backend.open`. Any thread may call this."""
