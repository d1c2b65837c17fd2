"""Find and free the shared memory that mosaicml-streaming datasets leave when their job is killed.

A dataset has several segments, named `<prefix>_<part>`. They are stale once no process has any of them open
or mapped. That is asked of the kernel, which grants a write lease only on a file that nobody else holds.
"""

import fcntl
import os
import re
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/dev/shm")

MOVED = b"\0\0\0\0ckp"
"""Written over the `locals` segment that a dataset has moved away from. Streaming reads it as empty."""

_OURS = "7357"  # Prefixes of ckptio begin with this and are far longer than streaming's six digits.
_NAME = re.compile(
    r"(\d{6,})_(locals|barrier|next_epoch|cache_usage|shard_states|shard_access_times|resume"
    r"|epoch_shape|epoch_data)"
)


@dataclass(frozen=True)
class Segments:
    """The shared memory of one dataset."""

    prefix: str
    paths: tuple[Path, ...]
    size: int
    stale: bool
    ours: bool
    """Whether the dataset was wrapped by `ckptio.resumable`."""


def prefix_for(status: os.stat_result) -> int:
    """A prefix that all holders of one open segment agree on, and that no other segment gives."""
    return int(f"{_OURS}{status.st_dev:06}{status.st_ino}")


def is_ours(prefix: str) -> bool:
    return prefix.startswith(_OURS) and len(prefix) > 10


def lock_files(prefix: str) -> list[Path]:
    """Where streaming keeps a dataset's barrier lock and cache lock."""
    return [Path(tempfile.gettempdir(), f"{prefix}_{name}_filelock") for name in ("barrier", "cache")]


@contextmanager
def exclusive() -> Iterator[None]:
    """Keep other processes from scanning or moving segments.

    A scan opens each file, which would make it look held to another scan.
    """
    descriptor = os.open(ROOT, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if another thread has forked.
        os.close(descriptor)


def _inspect(path: Path) -> tuple[int, bool, str | None]:
    """A segment's size, whether it is surely held by nobody, and the prefix that it is marked as moved to."""
    size, moved = 0, None
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            size = status.st_size
            if path.name.endswith("_locals") and file.read(len(MOVED)) == MOVED:
                moved = str(prefix_for(status))
            # Whoever opens the file during the lease signals us. SIGIO, the default, would be fatal.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except OSError:
        return size, False, moved
    return size, True, moved


def _scan() -> list[Segments]:
    by_prefix: dict[str, list[Path]] = {}
    for path in sorted(ROOT.iterdir()):
        if match := _NAME.fullmatch(path.name):
            by_prefix.setdefault(match[1], []).append(path)
    seen = {prefix: [_inspect(path) for path in paths] for prefix, paths in by_prefix.items()}
    found = []
    for prefix, parts in seen.items():
        # Streaming's constructor opens the segments of every lower prefix and never closes them. So the
        # names that a dataset has moved away from are judged by those that it moved to.
        moved = next((to for _, _, to in parts if to), None)
        stale = all(free for _, free, _ in seen.get(moved or prefix, []))
        size = sum(size for size, _, _ in parts)
        found.append(Segments(prefix, tuple(by_prefix[prefix]), size, stale, bool(moved) or is_ours(prefix)))
    return found


def scan() -> list[Segments]:
    """The shared memory of every streaming dataset on this host. Other users' counts as held."""
    with exclusive():
        return _scan()


def reap(*, only_ours: bool = False) -> list[Segments]:
    """Remove the stale segments and their lock files, and return them. Safe while other jobs run."""
    with exclusive():
        everything = _scan()
        stale = [found for found in everything if found.stale and (found.ours or not only_ours)]
        paths = [path for found in stale for path in (*found.paths, *lock_files(found.prefix))]
        # Python's resource tracker may have freed a killed job's segments, and knows nothing of its locks.
        known = {found.prefix for found in everything}
        locks = Path(tempfile.gettempdir()).glob(f"{_OURS}{ROOT.stat().st_dev:06}*_*_filelock")
        for path in paths + [lock for lock in locks if lock.name.partition("_")[0] not in known]:
            with suppress(FileNotFoundError, PermissionError):
                path.unlink()
        return stale
