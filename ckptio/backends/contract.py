"""What ckptio needs from a storage. A backend moves bytes and knows nothing of checkpoints."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple, Protocol

from ckptio.errors import NotFoundError, StorageError

Chunks = Callable[[], Iterable[memoryview]]
"""Gives a file's bytes from the start; a retry calls it again. A chunk is valid until the next is taken."""


class Item(NamedTuple):
    """A file or a folder in a listing."""

    name: str
    is_folder: bool
    is_link: bool = False
    """A symbolic link. Nothing is deleted through one."""


class Stream(Protocol):
    """A range of a file, read from front to back."""

    def take(self, count: int, into: memoryview | None = None) -> memoryview:
        """The next `count` bytes, or fewer if the file ends there.

        `into` offers `count` bytes of room. A stream that fills it returns that very object; otherwise it
        returns memory of its own, valid until the next call.
        """


class Backend(ABC):
    """One folder of a storage, safe to use from many threads.

    Paths are relative to that folder, use `/`, and are literal: no character is a pattern. Every method
    ends within about `timeout` seconds of its last progress. A missing file raises `NotFoundError`; any
    other failure raises `StorageError`, with no credential in its text.
    """

    url: str
    """The folder's absolute URL or path, without credentials: fit to print, and to compare."""

    threads: int = 8
    """How many transfers are worth having in flight."""

    read_size: int = 16 << 20
    """How many bytes one `open` should cover, where there is a choice."""

    in_process: bool = False
    """True if no other process can see the files."""

    @abstractmethod
    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        """Check the URL and the user's `storage_options`, or raise `ConfigError`. Touches no storage."""

    @abstractmethod
    def list(self, folder: str = "") -> Sequence[Item]:
        """What a folder holds now, never from a cache. Empty only if the storage says nothing is there."""

    @abstractmethod
    def get(self, path: str, limit: int) -> bytes:
        """A whole file, or its first `limit` bytes if it is longer."""

    @abstractmethod
    def open(self, path: str, start: int, stop: int) -> AbstractContextManager[Stream]:
        """Read the bytes from `start` up to `stop`."""

    @abstractmethod
    def write(self, path: str, size: int, chunks: Chunks) -> None:
        """Store a file, making its folders. A crash may leave a part of it, until `sync` has returned."""

    @abstractmethod
    def create(self, path: str, data: bytes) -> bool:
        """Publish a small file whole and durably, unless the path is taken. Never replaces a file.

        Returns whether the path now holds `data`, so that repeating a call is harmless.
        """

    @abstractmethod
    def delete(self, paths: Sequence[str]) -> None:
        """Remove files. One that is already gone is no error."""

    def size(self, path: str) -> int:
        """How many bytes a file has. This searches for its end; a storage that knows should say."""

        def has(count: int) -> bool:
            with self.open(path, count - 1, count) as stream:
                return bool(stream.take(1))

        high = 1
        while has(high):
            high *= 2
        return bisect_left(range(high), True, high // 2, key=lambda count: not has(count + 1))

    def publish(self, path: str, size: int, chunks: Chunks) -> bool:
        """Store a large file durably, unless the path is taken; returns whether it was free.

        Where the storage allows, the file appears only once it is whole. A failure leaves nothing.
        """
        with suppress(NotFoundError):
            self.get(path, 1)
            return False
        try:
            self.write(path, size, chunks)
        except BaseException:
            with suppress(StorageError):
                self.delete([path])
            raise
        self.sync([path.rpartition("/")[0]])
        return True

    def sync(self, folders: Iterable[str]) -> None:  # noqa: B027
        """Make the writes and deletions in these folders survive a power loss, and the folders themselves.

        A file may be named too: one whose writer was killed may be whole, and yet not durable.
        """

    def delete_folder(self, folder: str) -> None:  # noqa: B027
        """Remove a folder if it is empty."""

    def caveats(self) -> Sequence[str]:
        """A sentence for each promise that this storage cannot keep. May write and delete a file."""
        return []
