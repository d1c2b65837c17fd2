"""The folders under `local_dir`: their names, their privacy and their locks. Failures are `OSError`s.

    LOCAL_DIR/ckptio-UID/DIGEST-OF-THE-URL/job-JOB-node-N/
        save-NUMBER-rank-R.part    a whole part
        RANDOM.tmp                 a part that is being written
        rank-R.spare               a dropped part, whose blocks the next one takes over

A living job's agent has an exclusive flock on its folder. Whoever reads or deletes another job's folder takes a
shared one, so only an agent is ever taken for a living job. The lock is on the folder, not on a file in it, since
systemd's cleaner of /tmp leaves a locked folder alone.

Any job removes the folders above its own once they are empty, so whoever makes them must be ready to try again.
"""

import errno
import fcntl
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from ckptio.format.records import digest

T = TypeVar("T")

RUN_FOLDER = re.compile(r"[0-9a-f]{32}")
NODE_FOLDER = re.compile(r"job-(?P<job>[\w-]+)-node-(?P<node>[0-9]+)")
PART = re.compile(r"save-(?P<number>[0-9]+)-rank-(?P<rank>[0-9]+)\.part")
TEMPORARY = re.compile(r"[0-9a-f]{16}\.tmp")
SPARE = re.compile(r"rank-[0-9]+\.spare")

_TRIES = 100
_LOCK_WAIT = 10.0
"""Seconds that an agent waits for a killed agent to end, or for a reader to finish."""


def run_folder(local_dir: str, url: str) -> Path:
    """Where this user's jobs keep the parts of a run. Its parent is the user's private folder."""
    return Path(local_dir, f"ckptio-{os.geteuid()}", digest(os.fsencode(url)))


def node_folder_name(job: str, node: int) -> str:
    return f"job-{job}-node-{node}"


def part_name(number: int, rank: int) -> str:
    return f"save-{number}-rank-{rank}.part"


def temporary_name() -> str:
    return f"{os.urandom(8).hex()}.tmp"


def spare_name(rank: int) -> str:
    return f"rank-{rank}.spare"


def in_run_folder(run: Path, action: Callable[[], T]) -> T:
    """Make a run's folder and those above it, and call `action`. If one vanishes meanwhile, start over."""

    def make_and_act() -> T:
        run.parent.parent.mkdir(parents=True, exist_ok=True)
        make_private(run.parent)
        make_private(run)
        return action()

    for _ in range(_TRIES):
        with suppress(FileNotFoundError):
            return make_and_act()
    return make_and_act()


def make_private(folder: Path) -> None:
    """Make a folder that only this user can enter, or check the one that is there."""
    with suppress(FileExistsError):
        folder.mkdir(stat.S_IRWXU)
    if check_private(folder) != stat.S_IRWXU:  # The umask has taken some of the owner's rights.
        folder.chmod(stat.S_IRWXU)


def check_private(folder: Path) -> int:
    """Raise unless this is a folder that no other user can touch. Returns its permission bits."""
    status = folder.lstat()
    permissions = status.st_mode & 0o777
    if stat.S_ISLNK(status.st_mode):
        problem = "is a symbolic link. Remove it"
    elif not stat.S_ISDIR(status.st_mode):
        problem = "is a file. Remove it"
    elif status.st_uid != os.geteuid():
        problem = f"belongs to another user, whose id is {status.st_uid}. Choose another folder"
    elif permissions & ~stat.S_IRWXU:
        problem = f"is open to other users, with mode {permissions:o}. Remove it, or run chmod -R go= on it"
    else:
        return permissions
    raise PermissionError(errno.EACCES, f"{folder} {problem}")


def subfolders(folder: Path, names: re.Pattern[str]) -> list[Path]:
    """The folders in `folder` that have such a name, without links. A missing folder has none."""
    try:
        with os.scandir(folder) as entries:
            ours = [entry for entry in entries if names.fullmatch(entry.name)]
            return sorted(folder / entry.name for entry in ours if entry.is_dir(follow_symlinks=False))
    except FileNotFoundError:
        return []


def node_folders(run: Path) -> list[Path]:
    """The folders of a run's jobs. Raises if another user could have put them there."""
    try:
        check_private(run.parent)
        check_private(run)
    except FileNotFoundError:
        return []
    return subfolders(run, NODE_FOLDER)


def lock_as_living(folder: Path) -> int:
    """Make a node's folder if need be, and take its exclusive lock. Returns the descriptor that holds the lock."""

    def make_and_lock() -> int:
        make_private(folder)
        descriptor = _open_folder(folder)
        try:
            deadline = time.monotonic() + _LOCK_WAIT
            while not _try_lock(descriptor, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise BlockingIOError(errno.EAGAIN, "Another process holds the folder's lock")
                time.sleep(0.005)
            if not is_at(
                descriptor, folder
            ):  # Until it was locked, another job could take it for a dead one's.
                raise FileNotFoundError(errno.ENOENT, "The folder was deleted")
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    return in_run_folder(folder.parent, make_and_lock)


@contextmanager
def visiting(folder: Path) -> Iterator[tuple[int, bool]]:
    """Open a node's folder. Gives its descriptor, and whether its job is dead: if so, it stays dead in the block."""
    descriptor = _open_folder(folder)
    try:
        yield descriptor, _try_lock(descriptor, fcntl.LOCK_SH)
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if another thread has forked.
        os.close(descriptor)


def is_at(descriptor: int, path: Path) -> bool:
    """Whether an open folder is still the one at this path."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.lstat())
    except FileNotFoundError:
        return False


def file_names(descriptor: int, *patterns: re.Pattern[str]) -> list[str]:
    """The regular files in an open folder that have such names."""
    # A descriptor of its own, since a listing moves the position that duplicates share.
    listed = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=descriptor)
    try:
        with os.scandir(listed) as entries:
            names = [entry.name for entry in entries if entry.is_file(follow_symlinks=False)]
    finally:
        os.close(listed)
    return sorted(name for name in names if any(pattern.fullmatch(name) for pattern in patterns))


def delete_files(descriptor: int, names: list[str]) -> None:
    """Delete files of an open folder. One that is already gone is no error."""
    for name in names:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=descriptor)


def remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        try:
            folder.rmdir()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise


def _open_folder(folder: Path) -> int:
    return os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
