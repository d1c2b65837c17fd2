"""A run's folder: its commits, and the marks of the jobs that write to it."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from posixpath import dirname, join
from typing import Any, TypeVar

from ckptio.backends import open_backend
from ckptio.backends.contract import Chunks, Item
from ckptio.backends.redact import redact_name
from ckptio.errors import CheckpointError, CorruptError, NotFoundError, StorageError
from ckptio.format import names, records
from ckptio.format.records import Commit
from ckptio.threads import in_parallel, note_progress, within

T = TypeVar("T")

DEFAULT_TIMEOUT = 600.0
STARTED = "started"
"""The mark that a job leaves first. It stays until the job, or after a crash its rescue, has ended."""
_SMALL_FILE = 16 << 20


def reading_twice(read: Callable[[], T]) -> T:
    """Call `read` again if it finds a file damaged or missing: the first read may have gone wrong on the way."""
    with suppress(CorruptError, NotFoundError):
        return read()
    return read()


class Run:
    """A backend whose every call has a deadline, and which knows where commits are."""

    def __init__(
        self,
        url: str | os.PathLike[str],
        storage_options: Mapping[str, Any] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self.backend = open_backend(url, storage_options, timeout)
        self.url = self.backend.url
        self.address = os.fspath(url) if "://" in os.fspath(url) else self.url
        """What another process needs to open the same run. Unlike `url`, it may hold credentials."""
        self.timeout = timeout

    def where(self, path: str) -> str:
        """A path in the run as a URL for messages, without credentials."""
        return f"{self.url.rstrip('/')}/{redact_name(path)}"

    def items(self, folder: str = "") -> Sequence[Item]:
        """What a folder of the run holds."""
        return within(self.timeout, f"Listing {self.where(folder)}", lambda: self.backend.list(folder))

    def get(self, path: str, limit: int) -> bytes:
        """A whole file. One that is larger than `limit` counts as damaged."""
        return within(self.timeout, f"Reading {self.where(path)}", lambda: self._get(path, limit))

    def _get(self, path: str, limit: int) -> bytes:
        # Nearly every file is small. A large one is measured before it is read, to refuse a huge one at once.
        small = min(limit, _SMALL_FILE)
        data = self.backend.get(path, small + 1)
        size = self.backend.size(path) if small < len(data) <= limit else len(data)
        if small < size <= limit:
            data = self.backend.get(path, limit + 1)
        if max(size, len(data)) > limit:
            raise CorruptError(f"{self.where(path)} is larger than the limit of {limit >> 20} MiB.")
        return data

    def create(self, path: str, data: bytes) -> bool:
        """Publish a small file unless the path is taken. Returns whether the path now holds `data`."""
        return within(self.timeout, f"Writing {self.where(path)}", lambda: self.backend.create(path, data))

    def write(self, path: str, size: int, chunks: Chunks) -> None:
        """Store a file, on a thread that another waits for. It notes progress, and has no deadline of its own."""
        self.backend.write(path, size, self._noting_progress(chunks))

    def publish(self, path: str, size: int, chunks: Chunks) -> bool:
        """As `write`, unless the path is taken. Returns whether it was free."""
        return self.backend.publish(path, size, self._noting_progress(chunks))

    def _noting_progress(self, chunks: Chunks) -> Chunks:
        """If the backend says nothing of its progress, let each chunk count that it is done with for the first time."""
        furthest = 0

        def noting() -> Iterator[memoryview]:
            nonlocal furthest
            position = 0
            for chunk in chunks():
                position += chunk.nbytes
                yield chunk
                if position > furthest:
                    furthest = position
                    note_progress()

        return chunks if self.backend.notes_progress else noting

    def list_each(self, folders: Sequence[str], what: str) -> dict[str, Sequence[Item]]:
        """What each of these folders holds, listed side by side. `what` names the work if it times out."""
        listings = in_parallel(self.backend.list, folders, self.backend.threads, self.timeout, what)
        return dict(zip(folders, listings, strict=True))

    def existing(self, paths: Collection[str]) -> set[str]:
        """Which of these files are there, at the cost of one listing for each of their folders."""
        listings = self.list_each(sorted(set(map(dirname, paths))), f"Listing {self.url}")
        present = {join(folder, item.name) for folder, items in listings.items() for item in items}
        return present.intersection(paths)

    def sequences(self) -> list[int]:
        """The numbers of the commits, oldest first."""
        parsed = (names.parse_commit(item.name) for item in self.items(names.COMMITS))
        return sorted(sequence for sequence in parsed if sequence is not None)

    def commit(self, sequence: int) -> Commit:
        """One commit. Raises `CorruptError` if it is damaged, and `NotFoundError` if it is gone."""
        commit = self.commits([sequence])[sequence]
        if isinstance(commit, CheckpointError):
            raise commit
        return commit

    def commits(self, sequences: Sequence[int]) -> dict[int, Commit | CorruptError | NotFoundError]:
        """Each of these commits, or why it cannot be had: it is damaged, or it has just been deleted."""
        threads = min(self.backend.threads, 1 + len(sequences) // 4)
        commits = in_parallel(
            self._commit, sequences, threads, self.timeout, f"Reading {self.where('commits')}"
        )
        return dict(zip(sequences, commits, strict=True))

    def _commit(self, sequence: int) -> Commit | CorruptError | NotFoundError:
        try:
            return reading_twice(lambda: self._read_commit(sequence))
        except (CorruptError, NotFoundError) as error:
            return error

    def _read_commit(self, sequence: int) -> Commit:
        path = names.commit_path(sequence)
        data = self._get(path, records.COMMIT_LIMIT)
        try:
            return records.parse_commit(data, sequence)
        except CorruptError as error:
            raise CorruptError(f"{self.where(path)} {error}.") from None
        except CheckpointError as error:
            raise CheckpointError(f"{self.where(path)} {error}.") from None

    def mark(self, job: str, name: str = STARTED) -> None:
        """Leave a mark: a file under `jobs/` whose name tells other nodes and other jobs something about a job."""
        self.create(f"{names.JOBS}/{job}/{name}", b"\n")

    def marked_jobs(self) -> list[str]:
        return [item.name for item in self.items(names.JOBS) if item.is_folder]

    def marks(self, job: str) -> list[str]:
        return [item.name for item in self.items(f"{names.JOBS}/{job}")]

    def shows_job(self, job: str) -> bool:
        """Whether the job's first mark is there. Its id is random, so this proves that the run is that job's."""
        return STARTED in self.marks(job)

    def unmark(self, job: str) -> None:
        """Remove a job's marks, if the storage allows; they do no harm."""
        folder = f"{names.JOBS}/{job}"

        def remove() -> None:
            self.backend.delete([f"{folder}/{item.name}" for item in self.backend.list(folder)])
            self.backend.delete_folder(folder)

        with suppress(StorageError):
            within(self.timeout, f"Deleting {self.where(folder)}", remove)
