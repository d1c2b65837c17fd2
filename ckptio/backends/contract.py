"""What ckptio needs from a storage. A backend moves bytes and knows nothing of checkpoints."""

import errno
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple, Protocol

from ckptio.errors import AccessDeniedError, NotFoundError, StorageError

Chunks = Callable[[], Iterable[memoryview]]
"""Gives a file's bytes from the start; a retry calls it again. A chunk is valid until the next is taken."""


def storage_error_class(error: BaseException) -> type[StorageError]:
    """Whether an error of the system or of a driver means that access is denied, or a failure that may pass."""
    is_read_only = isinstance(error, OSError) and error.errno == errno.EROFS
    return AccessDeniedError if isinstance(error, PermissionError) or is_read_only else StorageError


class Item(NamedTuple):
    """A file or a folder in a listing.

    Attributes:
        name: Its name in the listed folder, with no `/`.
        is_folder: Whether it is a folder.
        is_link: Whether it is a symbolic link. Nothing is deleted through one.
    """

    name: str
    is_folder: bool
    is_link: bool = False


class Stream(Protocol):
    """A range of a file, read from front to back."""

    def take(self, count: int, into: memoryview | None = None) -> memoryview:
        """Read the next bytes.

        Args:
            count: How many bytes to read.
            into: Room for `count` bytes, which the stream may use.

        Returns:
            `count` bytes, or fewer if the file ends there. A stream that fills `into` returns that very object;
            otherwise it returns memory of its own, valid until the next call.

        Raises:
            NotFoundError: The file does not exist, and `open` has not said so.
            StorageError: The read failed.
        """


class Backend(ABC):
    """One folder of a storage, safe to use from many threads.

    Paths are relative to that folder, use `/`, and are literal: no character is a pattern. Every method
    ends within about `timeout` seconds of its last progress. A missing file raises `NotFoundError`; any
    other failure raises `StorageError`, with no credential in its text. That is an `AccessDeniedError`
    if the storage has answered, and refuses this user.

    Attributes:
        url: The folder's absolute URL or path, without credentials: fit to print, and to compare.
        threads: How many transfers are worth having in flight.
        read_size: How many bytes one `open` should cover, where there is a choice.
        in_process: True if no other process can see the files.
        notes_progress: True if `write` and `publish` call `ckptio.backends.note_progress` as bytes reach the
            storage. Otherwise each new chunk that they take counts as progress.
    """

    url: str
    threads: int = 8
    read_size: int = 16 << 20
    in_process: bool = False
    notes_progress: bool = False

    @abstractmethod
    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        """Check the arguments and set `url`. This touches no storage.

        Args:
            url: The folder, as the user gave it, with its scheme.
            options: The user's `storage_options`.
            timeout: Seconds without progress after which a call must fail.

        Raises:
            ConfigError: The URL or an option is wrong.
        """

    @abstractmethod
    def list(self, folder: str = "") -> Sequence[Item]:
        """List one level of a folder, never from a cache.

        Args:
            folder: Its path, or `""` for the backend's own.

        Returns:
            What it holds now, in any order. Empty only if the storage says that nothing is there.

        Raises:
            StorageError: The listing failed.
        """

    @abstractmethod
    def get(self, path: str, limit: int) -> bytes:
        """Read a small file.

        Args:
            path: The file.
            limit: The most bytes to read.

        Returns:
            The whole file, or its first `limit` bytes if it is longer.

        Raises:
            NotFoundError: The file does not exist.
            StorageError: The read failed.
        """

    @abstractmethod
    def open(self, path: str, start: int, stop: int) -> AbstractContextManager[Stream]:
        """Start reading a range of a file.

        Args:
            path: The file.
            start: The offset of the first byte.
            stop: The offset after the last. It may lie beyond the file's end.

        Returns:
            A context manager that gives the range as a `Stream`.

        Raises:
            NotFoundError: The file does not exist. The first `take` may raise this instead.
            StorageError: The read failed.
        """

    @abstractmethod
    def write(self, path: str, size: int, chunks: Chunks) -> None:
        """Store a file, making its folders. A crash may leave a part of it, until `sync` has returned.

        Args:
            path: The file.
            size: How many bytes `chunks` gives.
            chunks: Gives the content. It must be taken to its end, and its errors must reach the caller unchanged.

        Raises:
            StorageError: The write failed.
        """

    @abstractmethod
    def create(self, path: str, data: bytes) -> bool:
        """Publish a small file whole and durably, unless the path is taken. It never replaces a file.

        Args:
            path: The file.
            data: Its content.

        Returns:
            Whether the path now holds `data`, so that repeating a call is harmless.

        Raises:
            StorageError: The write failed, or its outcome is unknown.
        """

    @abstractmethod
    def delete(self, paths: Sequence[str]) -> None:
        """Remove files.

        Args:
            paths: The files. One that is already gone is no error.

        Raises:
            StorageError: A file could not be removed.
        """

    def size(self, path: str) -> int:
        """Measure a file. This default searches for its end; a storage that knows should say.

        Args:
            path: The file.

        Returns:
            How many bytes it has.

        Raises:
            NotFoundError: The file does not exist.
            StorageError: The read failed.
        """

        def has(count: int) -> bool:
            with self.open(path, count - 1, count) as stream:
                return bool(stream.take(1))

        high = 1
        while has(high):
            high *= 2
        return bisect_left(range(high), True, high // 2, key=lambda count: not has(count + 1))

    def publish(self, path: str, size: int, chunks: Chunks) -> bool:
        """Store a large file durably, unless the path is taken.

        Where the storage allows, the file appears only once it is whole. A failure leaves nothing.

        Args:
            path: The file.
            size: How many bytes `chunks` gives.
            chunks: Gives the content, as for `write`.

        Returns:
            Whether the path was free.

        Raises:
            StorageError: The write failed.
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
        """Make the writes and deletions in some folders survive a power loss, and the folders themselves.

        Args:
            folders: Their paths. A file may be named too: one whose writer was killed may be whole, and yet not
                durable.

        Raises:
            StorageError: The storage could not flush them.
        """

    def delete_folder(self, folder: str) -> None:  # noqa: B027
        """Remove a folder if it is empty.

        Args:
            folder: Its path. One that is gone, or not empty, is no error.

        Raises:
            StorageError: It could not be removed.
        """

    def is_remote(self) -> bool:
        """Say whether a read crosses a network. If so, replicas on one node read each byte once between them.

        Returns:
            By default, true unless the backend is `in_process`.
        """
        return not self.in_process

    def caveats(self) -> Sequence[str]:
        """Say which promises this storage cannot keep. This may write and delete a file.

        Returns:
            A sentence for each, which `ckptio doctor` shows.

        Raises:
            StorageError: The storage could not be tried.
        """
        return []
