"""The tier under `local_dir`: parts on a node's own disk, where they outlive every process.

An agent writes them through its `NodeFolder`, and a restart finds them with `find_parts`. `disk_folders` has the
layout of the folders, and `disk_file` that of a file.
"""

import errno
import fcntl
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from ckptio.backends.posix import PosixBackend
from ckptio.errors import ConfigError, CorruptError, StorageError
from ckptio.log import format_size, log
from ckptio.store.run import DEFAULT_TIMEOUT
from ckptio.threads import note_progress, within
from ckptio.tiers import disk_file
from ckptio.tiers import disk_folders as folders
from ckptio.tiers.disk_folders import NODE_FOLDER, PART, RUN_FOLDER, SPARE, TEMPORARY
from ckptio.tiers.parts import PartCopy, PartSummary

T = TypeVar("T")

_WEEK = 7 * 24 * 3600
_RESERVE_SHARE = 0.05
_RESERVE_MOST = 2 * 10**9
"""A write leaves this share of the disk free for other programs, or this many bytes if that is less."""


def check_local_dir(local_dir: str, url: str, timeout: float = DEFAULT_TIMEOUT) -> None:
    """Make the run's folder under `local_dir`, and try it out. Any number of processes may do so at once.

    A disk that is full or stalled only gets a warning: that may pass, and must not keep a job from restarting.

    Raises:
        ConfigError: `local_dir` cannot serve.
    """
    run = folders.run_folder(local_dir, url)

    def check() -> None:
        try:
            if "://" not in url and Path(os.path.realpath(local_dir)).is_relative_to(os.path.realpath(url)):
                raise ConfigError(
                    f"'local_dir' {local_dir} is inside the run's folder. Give a folder on the node's own disk."
                )
            folders.in_run_folder(run, lambda: tempfile.TemporaryFile(dir=run).close())
        except FileExistsError as error:
            raise ConfigError(
                f"'local_dir' {local_dir} cannot be used: {error.filename} is a file or a broken link."
            ) from None
        except UnicodeEncodeError as error:
            raise ConfigError(
                f"'local_dir' {local_dir!a} cannot be written in this locale's {error.encoding}. Set PYTHONUTF8=1."
            ) from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
                raise
            raise ConfigError(f"'local_dir' {local_dir} cannot be used: {error.strerror}.") from None

    with _only_warning():
        _on_disk("write to", local_dir, timeout, check)


class NodeFolder:
    """Where one node's agent keeps its job's parts. While it has the lock, other jobs neither read nor delete them.

    It takes over the files of an agent that it replaces. If the folder cannot be made, or is deleted, each `write`
    tries to make it again. Any thread may call any method, and each gives up after `timeout` without progress.
    """

    def __init__(self, local_dir: str, url: str, job: str, node: int, timeout: float) -> None:
        self.path = folders.run_folder(local_dir, url) / folders.node_folder_name(job, node)
        self._url = url
        self._timeout = timeout
        self._changing = threading.Lock()
        """Held by whoever adds, renames or deletes files. It guards `_being_written`."""
        self._being_written: set[str] = set()
        self._locking = threading.Lock()
        """Guards the next two attributes. It is never held across a wait for the disk, so `unlock` cannot hang."""
        self._descriptor: int | None = None
        self._is_unlocked = False

        def hold() -> None:
            with self._changing:
                self._hold()

        with suppress(StorageError):  # `write` will say so.
            _on_disk("make", self.path, timeout, hold)

    def write(self, summary: PartSummary, record: bytes, data: memoryview) -> None:
        """Store a sealed part durably. It becomes visible only once it is whole.

        `data` begins with the stream, and should be page-aligned.

        Raises:
            StorageError: The disk is too full, or has failed or stalled.
        """
        if len(data) < summary.size:
            raise ValueError(f"The part has {summary.size} bytes, but only {len(data)} were given.")
        head = disk_file.encode_head(self._url, summary, record)
        name = folders.part_name(summary.attempt.number, summary.rank)

        def write() -> None:
            with self._temporary_file(summary.rank, len(head) + summary.size) as temporary:
                disk_file.fill(temporary, head, data[: summary.size], self._timeout)
                note_progress()  # If the caller has given up, this ends the thread: `data` may have changed.
                with self._changing:
                    temporary.rename(self.path / name)
            PosixBackend(str(self.path), {}, self._timeout).sync([""])

        _on_disk("write", self.path / name, self._timeout, write)

    def keep_only(self, numbers: Collection[int]) -> None:
        """Drop all parts but those of the saves with these attempt numbers.

        One dropped file for each rank stays as a spare: writing over it is faster than freeing and finding blocks.

        Raises:
            StorageError: The disk has failed or stalled.
        """

        def drop() -> None:
            with self._changing, suppress(FileNotFoundError):  # Someone is deleting the folder.
                note_progress()  # If the caller has given up, this ends the thread: `numbers` may be out of date.
                descriptor = self._held()
                if descriptor is None:
                    return
                folders.delete_files(descriptor, self._unfinished(descriptor))
                for part in filter(None, map(PART.fullmatch, folders.file_names(descriptor, PART))):
                    if int(part["number"]) not in numbers:
                        with suppress(FileNotFoundError):
                            (self.path / part[0]).replace(self.path / folders.spare_name(int(part["rank"])))
                # Or a power loss could bring back a part's name, for a file that has been written over since.
                os.fsync(descriptor)

        _on_disk("delete from", self.path, self._timeout, drop)

    def unlock(self) -> None:
        """Say that the job has ended, so that a restart may read the parts, and later delete them."""
        with self._locking:
            self._is_unlocked = True
            if self._descriptor is not None:
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def remove(self) -> None:
        """Delete the folder, and ckptio's folders above it if they are empty. A failure only gives a warning."""

        def remove() -> None:
            with self._changing:
                try:
                    if (descriptor := self._held()) is not None:
                        _delete_node_folder(self.path, descriptor)
                        folders.remove_if_empty(self.path.parent, self.path.parent.parent)
                finally:
                    self.unlock()
                    self._replace_descriptor(None)

        with _only_warning():
            _on_disk("delete", self.path, self._timeout, remove)

    def _held(self) -> int | None:
        """The folder's descriptor, unless the folder was never made or has been deleted."""
        is_there = self._descriptor is not None and folders.is_at(self._descriptor, self.path)
        return self._descriptor if is_there else None

    def _hold(self) -> int:
        """The folder's descriptor, after making and locking the folder if need be."""
        descriptor = self._held()
        if descriptor is None:
            if self._is_unlocked:
                raise FileNotFoundError(errno.ENOENT, "The job has ended, and its folder is gone")
            descriptor = folders.lock_as_living(self.path)
            self._replace_descriptor(descriptor)
        return descriptor

    def _replace_descriptor(self, descriptor: int | None) -> None:
        with self._locking:
            previous, self._descriptor = self._descriptor, descriptor
        if self._is_unlocked:  # Perhaps only since the lock was taken.
            self.unlock()
        if previous is not None:
            os.close(previous)

    def _unfinished(self, descriptor: int) -> list[str]:
        """The temporary files that nobody is writing: a killed agent's, or those that could not be deleted."""
        return [name for name in folders.file_names(descriptor, TEMPORARY) if name not in self._being_written]

    @contextmanager
    def _temporary_file(self, rank: int, size: int) -> Iterator[Path]:
        """A private file of this size, with its blocks. It is deleted unless the block renames it."""
        temporary = self.path / folders.temporary_name()
        try:
            # One at a time, so that each sees the room that the others have taken.
            with self._changing:
                descriptor = self._hold()
                self._being_written.add(temporary.name)
                spare = folders.spare_name(rank)
                if spare in folders.file_names(descriptor, SPARE):
                    (self.path / spare).rename(temporary)
                self._allocate(descriptor, temporary.name, size)
            yield temporary
        finally:
            with self._changing:
                self._being_written.discard(temporary.name)
            with suppress(OSError):
                temporary.unlink()

    def _allocate(self, descriptor: int, name: str, size: int) -> None:
        """Bring a new or spare file to its size. With its blocks in place, the writes can run side by side."""
        file = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=descriptor)
        try:
            os.fchmod(file, 0o600)  # Whatever the umask.
            growth = size - os.fstat(file).st_size
            if growth > 0:
                self._make_room(descriptor, growth)
                try:
                    os.posix_fallocate(file, 0, size)
                except OSError as error:
                    if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                        raise
            os.ftruncate(file, size)
        finally:
            os.close(file)

    def _make_room(self, descriptor: int, size: int) -> None:
        """Raise unless the disk has room for this many bytes, at least once the files that hold no part are gone."""
        if _room(self.path) >= size:
            return
        folders.delete_files(descriptor, folders.file_names(descriptor, SPARE) + self._unfinished(descriptor))
        for folder in folders.node_folders(self.path.parent):
            with suppress(OSError), folders.visiting(folder) as (other, is_dead):
                if is_dead and folder != self.path:
                    folders.delete_files(other, folders.file_names(other, SPARE, TEMPORARY))
        if (room := _room(self.path)) < size:
            raise OSError(
                errno.ENOSPC,
                f"The disk is too full. The part needs {format_size(size)} more, and there is room for "
                f"{format_size(room)}",
            )


class FolderContents(NamedTuple):
    """What one node of one job has under `local_dir`."""

    path: Path
    job: str
    node: int
    is_alive: bool
    size: int
    """Of all its files."""
    parts: list[PartCopy]


def find_parts(local_dir: str, url: str, timeout: float) -> list[PartCopy]:
    """The parts that this run's dead jobs have left. What is damaged or unreadable is passed over with a warning."""
    with _only_warning():
        found = list_folders(local_dir, url, timeout, living=False)
        return [part for folder in found for part in folder.parts]
    return []


def list_folders(local_dir: str, url: str, timeout: float, *, living: bool) -> list[FolderContents]:
    """What the run's dead jobs have under `local_dir`, and with `living` the others too.

    Raises:
        StorageError: The run's folder cannot be listed, or is not private.
    """
    run = folders.run_folder(local_dir, url)

    def list_all() -> list[FolderContents]:
        found = []
        for folder in folders.node_folders(run):
            with _passing_over(folder), folders.visiting(folder) as (descriptor, is_dead):
                if is_dead or living:
                    found.append(_contents(folder, descriptor, url, timeout, is_alive=not is_dead))
        return found

    return _on_disk("list", run, timeout, list_all)


def remove_dead_jobs(
    local_dir: str, url: str, but: str, timeout: float = DEFAULT_TIMEOUT, only: Collection[str] | None = None
) -> None:
    """Delete what this run's dead jobs have left, or `only` some, but never `but`. A failure only gives a warning.

    This user's dead jobs of other runs go too, once they have not written for a week.
    """
    this_run = folders.run_folder(local_dir, url)

    def remove_from(run: Path) -> None:
        for folder in folders.node_folders(run):
            with _passing_over(folder), folders.visiting(folder) as (descriptor, is_dead):
                if run == this_run:
                    job, _ = _job_and_node(folder)
                    is_due = job != but and (only is None or job in only)
                else:
                    is_due = time.time() - os.fstat(descriptor).st_mtime > _WEEK
                if is_dead and is_due:
                    _delete_node_folder(folder, descriptor)
        folders.remove_if_empty(run)

    def remove_all() -> None:
        with suppress(FileNotFoundError):
            folders.check_private(this_run.parent)
            for run in folders.subfolders(this_run.parent, RUN_FOLDER):
                with _passing_over(run):
                    remove_from(run)
            folders.remove_if_empty(this_run.parent)

    with _only_warning():
        _on_disk("clean", this_run.parent, timeout, remove_all)


def _contents(folder: Path, descriptor: int, url: str, timeout: float, *, is_alive: bool) -> FolderContents:
    parts: list[PartCopy] = []
    size = 0
    for name in folders.file_names(descriptor, PART, SPARE, TEMPORARY):
        with _passing_over(folder / name):
            size += (folder / name).lstat().st_size
            if PART.fullmatch(name):
                parts.append(disk_file.DiskCopy(folder / name, url, timeout))
        note_progress()
    job, node = _job_and_node(folder)
    return FolderContents(folder, job, node, is_alive, size, parts)


def _job_and_node(folder: Path) -> tuple[str, int]:
    match = NODE_FOLDER.fullmatch(folder.name)
    assert match is not None
    return match["job"], int(match["node"])


def _delete_node_folder(folder: Path, descriptor: int) -> None:
    """Delete ckptio's files, and the folder unless it holds something else."""
    for name in folders.file_names(descriptor, PART, SPARE, TEMPORARY):
        folders.delete_files(descriptor, [name])
        note_progress()
    folders.remove_if_empty(folder)


def _room(path: Path) -> float:
    """How many more bytes ckptio may write to a disk."""
    total, _, free = shutil.disk_usage(path)
    if not total:  # As from a tmpfs with no limit.
        return float("inf")
    return max(free - min(total * _RESERVE_SHARE, _RESERVE_MOST), 0)


def _on_disk(verb: str, path: str | Path, timeout: float, work: Callable[[], T]) -> T:
    """Do some work with a deadline, and turn an `OSError` into a `StorageError`."""
    try:
        return within(timeout, f"The disk of {path}", work)
    except OSError as error:
        raise StorageError(f"Cannot {verb} {path}: {error.strerror or error}.") from error


@contextmanager
def _only_warning() -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        log.warning("Trouble with 'local_dir': %s", error)


@contextmanager
def _passing_over(path: Path) -> Iterator[None]:
    """Warn of a file or a folder that cannot be used, and go on. One that has just been deleted needs no warning."""
    try:
        yield
    except FileNotFoundError:
        pass
    except OSError as error:
        log.warning("Passing over %s: %s.", path, error.strerror or error)
    except CorruptError as error:
        log.warning("Passing over %s, which %s.", path, error)
