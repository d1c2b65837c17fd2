"""Try out a storage with all that a run needs of it, in a folder of our own that is deleted afterwards."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fastcrc import crc32

from ckptio.backends.buffers import aligned
from ckptio.errors import NotFoundError, StorageError
from ckptio.format.records import BLOCK
from ckptio.log import format_size
from ckptio.store import attempts
from ckptio.store.run import Run
from ckptio.threads import in_parallel, note_progress, within

_CHUNK = 4 * BLOCK
_RACERS = 8


@dataclass(frozen=True)
class ProbeResult:
    """The outcome of one check."""

    check: str
    status: str
    """`ok`, `warning` or `failed`."""
    detail: str
    seconds: float | None = None
    rate: float | None = None
    """Bytes per second."""


class Probe:
    """The storage checks of `ckptio doctor`. `size` bytes are written and read, in whole MiB for each thread."""

    def __init__(self, run: Run, size: int, progress: Callable[[int], None]) -> None:
        self._run = run
        self._progress = progress
        self._folder = f".ckptio-doctor-{os.urandom(6).hex()}"
        count = min(run.backend.threads, -(-size // BLOCK))
        self._files = [f"{self._folder}/{number}.data" for number in range(count)]
        self._file_size = -(-size // (count * BLOCK)) * BLOCK if count else 0
        self._noise = aligned(_CHUNK)
        self._noise[:] = os.urandom(_CHUNK)

    def run(self) -> list[ProbeResult]:
        """Run the checks up to the first failure, since each builds on those before, and then clean up."""
        url = Path(self._run.url)
        new_folders = [path for path in (url, *url.parents) if url.is_absolute() and not os.path.exists(path)]
        checks = {"list": self._list, "create": self._create, "atomic create": self._race}
        if self._files:
            checks |= {"write": self._write, "read": self._read}
        results: list[ProbeResult] = []
        try:
            for name, check in checks.items():
                results += _tried(name, check)
                if results[-1].status == "failed":
                    break
        finally:
            reachable = any(result.status == "ok" for result in results)
            deletion = _tried("delete", self._delete) if reachable else []
            for path in new_folders:
                with suppress(OSError):
                    path.rmdir()
        # With nothing written, deleting has shown nothing.
        return results + deletion if len(results) > 2 else results

    def _list(self) -> Iterator[ProbeResult]:
        self._run.sequences()  # The first call also connects.
        seconds = _timed(self._run.sequences)
        yield ProbeResult("list", "ok", f"{seconds * 1000:.1f} ms", seconds)

    def _create(self) -> Iterator[ProbeResult]:
        run = self._run
        path = f"{self._folder}/first"
        seconds = _timed(lambda: run.create(path, b"first"))
        if "first" not in [item.name for item in run.items(self._folder)]:
            raise StorageError("A file that was just written is not in the listing.")
        if run.create(path, b"second") or run.get(path, 100) != b"first":
            raise StorageError("A file was replaced, though it was to be created only if absent.")
        yield ProbeResult(
            "create", "ok", f"{seconds * 1000:.1f} ms; listed at once, and never replaced", seconds
        )

    def _race(self) -> Iterator[ProbeResult]:
        """See that of several writers who create one file at once, exactly one wins."""
        run = self._run
        path = f"{self._folder}/contested"
        contents = [str(racer).encode() for racer in range(_RACERS)]
        won = in_parallel(
            partial(run.backend.create, path), contents, _RACERS, run.timeout, "Creating a file"
        )
        try:
            caveats = within(run.timeout, f"Probing {run.url}", run.backend.caveats)
        except StorageError as error:  # It deletes a file, which has a check of its own.
            caveats = [f"What this storage promises is unknown: {error}"]
        # A backend may admit that it cannot promise this.
        status_if_broken = "warning" if caveats else "failed"
        status = "ok" if sum(won) == 1 else status_if_broken
        yield ProbeResult("atomic create", status, f"{sum(won)} of {_RACERS} simultaneous writers won")
        yield from (ProbeResult("promise", "warning", caveat) for caveat in caveats)

    def _write(self) -> Iterator[ProbeResult]:
        def chunks() -> Iterator[memoryview]:
            for start in range(0, self._file_size, _CHUNK):
                chunk = self._noise[: self._file_size - start]
                yield chunk
                self._progress(len(chunk))

        yield self._speed("write", lambda path: self._run.write(path, self._file_size, chunks))

    def _read(self) -> Iterator[ProbeResult]:
        crc_by_size = {size: crc32.iscsi(self._noise[:size]) for size in (_CHUNK, self._file_size % _CHUNK)}

        def read(path: str) -> None:
            with self._run.backend.open(path, 0, self._file_size) as stream:
                for start in range(0, self._file_size, _CHUNK):
                    expected = self._noise[: self._file_size - start]
                    if crc32.iscsi(stream.take(len(expected))) != crc_by_size[len(expected)]:
                        raise StorageError(f"{self._run.where(path)} does not hold what was written.")
                    self._progress(len(expected))
                    note_progress()

        yield self._speed("read", read)

    def _speed(self, name: str, work: Callable[[str], None]) -> ProbeResult:
        """Time `work` on all the files at once."""
        run = self._run
        size = self._file_size * len(self._files)
        seconds = _timed(
            lambda: in_parallel(work, self._files, len(self._files), run.timeout, f"Probing {run.url}")
        )
        return ProbeResult(
            name, "ok", f"{format_size(size / seconds)}/s over {format_size(size)}", seconds, size / seconds
        )

    def _delete(self) -> Iterator[ProbeResult]:
        run = self._run
        folder = self._folder
        try:
            attempts.delete(run, [f"{folder}/{item.name}" for item in run.items(folder)])
            within(run.timeout, f"Deleting {run.where(folder)}", lambda: run.backend.delete_folder(folder))
            if run.items(folder):
                raise StorageError("Deleted files are still listed.")
        except StorageError as error:
            raise StorageError(f"{error} Retention will fail. Remove {run.where(folder)} yourself.") from None
        yield ProbeResult("delete", "ok", "")


def _tried(name: str, check: Callable[[], Iterator[ProbeResult]]) -> list[ProbeResult]:
    """A check's results, or its failure as a result."""
    try:
        return list(check())
    except (StorageError, NotFoundError) as error:
        return [ProbeResult(name, "failed", str(error))]


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
