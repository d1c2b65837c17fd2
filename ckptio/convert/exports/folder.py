"""Keep two exports out of one place.

Each leaves a mark there and then looks for others', so at least one of two sees the other. That takes no
exclusive create, which not every storage has.
"""

import os
import re
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import filterfalse
from pathlib import Path

from ckptio.backends.contract import Item
from ckptio.errors import AlreadyExistsError, StorageError
from ckptio.format.records import digest
from ckptio.log import log
from ckptio.store import attempts
from ckptio.store.run import Run
from ckptio.threads import in_parallel, within

_WRITING = "-writing"
"""Ends the name of an export's second mark, which says that it has won."""
_MARK = re.compile(
    r"\.ckptio-export-(?P<file>[0-9a-f]{8})-(?P<machine>[0-9a-f]{12})-(?P<pid>[0-9]{1,9})-[0-9a-f]{8}"
    rf"(?:{_WRITING})?"
)


class ExportFolder(Run):
    """The folder that an export writes to. Its listings leave out the marks."""

    def items(self, folder: str = "") -> Sequence[Item]:
        return [item for item in super().items(folder) if not _MARK.fullmatch(item.name)]

    @contextmanager
    def reserved(self, file: str | None) -> Iterator[None]:
        """Have one file, or with `None` the folder, to oneself; or raise `AlreadyExistsError`."""
        file_id = digest(os.fsencode(file or ""))[:8]
        mark = f".ckptio-export-{file_id}-{_machine_id()}-{os.getpid()}-{os.urandom(4).hex()}"
        with self._removed_if_unused(), self._marked(mark, file_id):
            yield

    @contextmanager
    def _removed_if_unused(self) -> Iterator[None]:
        """After a failure, remove the folders on a disk that were made for the export."""
        path = Path(self.url)
        on_the_way = [path, *path.parents] if path.is_absolute() else []
        what = f"Reading {self.url}"
        new_folders = within(self.timeout, what, lambda: list(filterfalse(os.path.lexists, on_the_way)))
        try:
            yield
        except BaseException:
            with suppress(OSError, StorageError):  # Another export may be using one by now.
                in_parallel(os.rmdir, new_folders, 1, self.timeout, f"Deleting {self.url}")
            raise

    @contextmanager
    def _marked(self, mark: str, file_id: str) -> Iterator[None]:
        try:
            self._write_mark(mark)
            self._await_turn(mark, file_id)
            self._write_mark(mark + _WRITING)
            yield
        finally:
            try:
                attempts.delete(self, [mark + _WRITING, mark])
            except StorageError as error:
                log.warning("An export's mark may be left in %s. %s", self.url, error)

    def _write_mark(self, mark: str) -> None:
        within(
            self.timeout,
            f"Writing {self.where(mark)}",
            lambda: self.backend.write(mark, 1, lambda: [memoryview(b"\n")]),
        )

    def _await_turn(self, mark: str, file_id: str) -> None:
        """Of two that start together, the one with the later name gives way, and the other waits for that."""
        started = time.monotonic()
        while others := self._living_marks(file_id) - {mark}:
            waited = time.monotonic() - started
            has_lost = min(others) < mark or any(other.endswith(_WRITING) for other in others)
            if has_lost or waited > min(self.timeout, 60):
                raise AlreadyExistsError(
                    f"Another export is writing to {self.url}. Choose another place, or wait for it. If it was "
                    f"killed, delete {' and '.join(map(self.where, sorted(others)))}."
                )
            time.sleep(min(0.01 + waited / 10, 1))

    def _living_marks(self, file_id: str) -> set[str]:
        """The marks for a file, after deleting those of this machine's exports that were killed."""
        matches = (_MARK.fullmatch(item.name) for item in super().items())
        marks = [match for match in matches if match and match["file"] == file_id]
        dead = [
            mark[0] for mark in marks if mark["machine"] == _machine_id() and _has_ended(int(mark["pid"]))
        ]
        attempts.delete(self, dead)
        return {mark[0] for mark in marks}.difference(dead)


def _machine_id() -> str:
    """An id that is the same for processes that share their process ids."""
    identity = socket.gethostname()
    with suppress(OSError):
        identity += Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return digest(os.fsencode(identity))[:12]


def _has_ended(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
