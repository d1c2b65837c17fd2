"""Copy checkpoints to another run, byte for byte and under their own numbers.

The order is that of a save: data files, manifests, index, commit. The data is read back from the
destination, and checked against the source's manifests, before the commit makes it visible.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from posixpath import dirname
from typing import NamedTuple

from ckptio.backends.buffers import aligned
from ckptio.errors import AlreadyExistsError, CheckpointError, CorruptError, NotFoundError, StorageError
from ckptio.format import names, records
from ckptio.format.records import BLOCK, File, Index
from ckptio.store import attempts, locks
from ckptio.store.inventory import Inventory
from ckptio.store.read.audit import Auditor
from ckptio.store.read.checkpoint import Checkpoint, RankData
from ckptio.store.run import Run
from ckptio.threads import in_parallel, within

_CHUNK = 4 * BLOCK
_UNFAITHFUL = "The destination did not keep what it was given"


class Copied(NamedTuple):
    """What a copy did. `sent` counts the bytes of the data files that it wrote."""

    sent: int
    kept: int
    """Bytes of data files that the destination already had."""
    changed: bool
    """Whether the destination lacked anything, be it only metadata."""


def refuse_other_run(
    source: Run, theirs: Inventory, destination: Run, ours: Inventory, same_run: bool
) -> None:
    """Raise unless the destination is empty or a copy of the source: a mixture would resume wrongly.

    `theirs` is the source's inventory, and `ours` the destination's. With `same_run`, the user vouches for it.
    """
    for sequence, commit in ours.commits.items():
        if theirs.commits.get(sequence, commit) != commit:
            raise AlreadyExistsError(
                f"{destination.url} holds another run, or has been trained on since it was copied: its commit "
                f"{sequence} (step {commit.step}) is not that of {source.url}. Copy to a new URL."
            )
    if same_run or not ours.listing.sequences:
        return
    # Retention may have deleted from the source all that an earlier copy took. Job ids outlast that.
    jobs = {_job(folder) for commit in theirs.commits.values() for folder in (commit.attempt, *commit.needs)}
    earlier = [commit for commit in ours.commits.values() if commit.sequence <= theirs.listing.head]
    if earlier:
        evidence = [earlier[-1].attempt]
    else:
        evidence = [commit.attempt for commit in ours.commits.values()] or list(ours.listing.attempts)
    if jobs.isdisjoint(map(_job, evidence)):
        raise AlreadyExistsError(
            f"{destination.url} holds checkpoints of a job that {source.url} has no trace of. Copy to a new "
            "URL or, if both are copies of one run, pass --same-run."
        )


def _job(attempt: str) -> str:
    parsed = names.parse_attempt(attempt)
    assert parsed is not None  # Reading a commit checks that.
    return parsed.job


class _ArrivingCheckpoint(Checkpoint):
    """The destination's files under the source's metadata, so that they can be checked before the commit."""

    def __init__(self, source: Checkpoint, destination: Run) -> None:
        super().__init__(destination, source.commit)
        self._source = source

    @cached_property
    def index(self) -> Index:
        return self._source.index

    def rank(self, rank: int) -> RankData:
        return self._source.rank(rank)

    def missing(self, path: str) -> CheckpointError:
        return CorruptError(f"{self.run.where(path)} is missing.")


class Copier:
    """Copies one checkpoint. Doing it again after any interruption keeps the files that arrived whole."""

    def __init__(self, source: Checkpoint, destination: Run) -> None:
        self._source = source
        self._destination = destination
        self._arriving = _ArrivingCheckpoint(source, destination)
        self._ranks = range(source.commit.world_size)
        self._per_thread = threading.local()
        source.prefetch(self._ranks)
        self._files = {file.path: file for rank in self._ranks for file in source.rank(rank).section.files}
        self.size = sum(file.stored_size for file in self._files.values())

    def run(self, progress: Callable[[int], None], damaged_commit: bool = False) -> Copied:
        """Make the copy.

        `progress` gets about `size` in all: a byte counts half as it is sent, and half as it is checked.
        `damaged_commit` says that the destination has this checkpoint, with a record that is to be replaced.
        """
        destination = self._destination
        commit = self._source.commit
        metadata = self._read_metadata()
        with locks.copying(destination, commit):
            try:
                lacking = self._delete_wrong_metadata(metadata)
                sent = self._transfer(progress)
            except (CorruptError, NotFoundError) as error:
                # No later copy can continue this one, so it is raised with the lock released.
                hopeless = error
            else:
                if damaged_commit:
                    attempts.delete(destination, [names.commit_path(commit.sequence)])
                self._commit(metadata)
                return Copied(sent, kept=self.size - sent, changed=lacking or damaged_commit or sent > 0)
        raise hopeless

    def _delete_wrong_metadata(self, metadata: Mapping[str, bytes]) -> bool:
        """Delete wrong metadata in the attempt, and say whether any is to be written.

        An attempt's name fixes its metadata. Other bytes are a damaged copy, or were left by `gc --force`.
        """
        run = self._destination
        attempt = self._source.commit.attempt
        there = metadata.keys() & {f"{attempt}/{item.name}" for item in run.items(attempt)}
        wrong = [path for path in there if not self._destination_has(path, metadata[path])]
        attempts.delete(run, wrong)
        return bool(wrong) or len(there) < len(metadata) - 1  # The commit lies elsewhere.

    def _transfer(self, progress: Callable[[int], None]) -> int:
        """Send the data files that the destination lacks or has damaged, and check them. Returns the bytes sent."""

        def half(count: int) -> None:
            progress(count // 2)

        destination = self._destination
        present = self._files_at_destination()
        broken = self._damaged(self._arriving, present, progress)
        # A committed checkpoint may use the valid part of such a file, so only a valid file replaces it.
        self._require_valid_source(set(broken))
        kept = present - broken.keys()
        wanted = [file for path, file in self._files.items() if path not in kept]
        threads = min(self._source.run.backend.threads, destination.backend.threads)
        what = f"Copying {self._source} to {destination.url}"
        in_parallel(partial(self._send, half), wanted, threads, destination.timeout, what)
        # A file that was kept may be whole and yet not durable, if its writer was killed.
        unsynced = {*kept, *map(dirname, self._files)}
        within(destination.timeout, what, lambda: destination.backend.sync(unsynced))
        if faults := self._damaged(self._arriving, {file.path for file in wanted}, half):
            self._require_valid_source(set(faults))
            raise StorageError(f"{_UNFAITHFUL}: {next(iter(faults.values()))}")
        return sum(file.stored_size for file in wanted)

    def _commit(self, metadata: Mapping[str, bytes]) -> None:
        """Write the metadata in order, reading each file back before the next."""
        run = self._destination
        for path, data in metadata.items():
            if not run.create(path, data):
                raise AlreadyExistsError(
                    f"{run.where(path)} is taken: it is damaged, or something else is writing to that run. "
                    "Pass --repair if it is damaged, or copy to a new URL."
                )
            if not self._destination_has(path, data):
                attempts.delete(run, [path])
                raise StorageError(f"{_UNFAITHFUL}: {run.where(path)} differs.")

    def _destination_has(self, path: str, data: bytes) -> bool:
        run = self._destination
        stored = within(
            run.timeout, f"Reading {run.where(path)}", lambda: run.backend.get(path, len(data) + 1)
        )
        return stored == data

    def _read_metadata(self) -> dict[str, bytes]:
        """The manifests, the index and the commit, in that order, as stored: we may not know all their fields."""
        commit = self._source.commit
        run = self._source.run
        digests = {
            names.manifest_path(commit.attempt, node, digest): digest
            for node, digest in enumerate(commit.manifests)
        }
        digests[f"{commit.attempt}/{names.INDEX}"] = commit.index
        contents = in_parallel(
            self._read_from_source, list(digests), run.backend.threads, run.timeout, f"Reading {self._source}"
        )
        for (path, digest), data in zip(digests.items(), contents, strict=True):
            if records.digest(data) != digest:
                raise CorruptError(f"{run.where(path)} does not match its digest.")
        commit_path = names.commit_path(commit.sequence)
        record = self._read_from_source(commit_path)
        if records.parse_commit(record, commit.sequence) != commit:
            raise NotFoundError(f"The checkpoint of {self._source} was replaced while it was being copied.")
        return {**dict(zip(digests, contents, strict=True)), commit_path: record}

    def _read_from_source(self, path: str) -> bytes:
        try:
            return self._source.run.get(path, records.METADATA_LIMIT)
        except NotFoundError:
            raise self._source.missing(path) from None

    def _files_at_destination(self) -> set[str]:
        """The files that are there already, whole or not."""
        run = self._destination
        # A Zarr checkpoint has a folder for each tensor. One listing shows that a new copy has none of them.
        begun = {folder for folder in set(map(names.attempt_of, self._files)) if run.items(folder)}
        return run.existing([path for path in self._files if names.attempt_of(path) in begun])

    def _damaged(
        self, checkpoint: Checkpoint, paths: set[str], progress: Callable[[int], None] | None = None
    ) -> dict[str, CorruptError]:
        """Read these files in full, and give the error of each damaged one."""
        damaged = Auditor(checkpoint, progress=progress).check(self._ranks, lambda file: file.path in paths)
        return {damage.path: damage.error for damage in damaged}

    def _require_valid_source(self, paths: set[str]) -> None:
        if errors := self._damaged(self._source, paths):
            raise next(iter(errors.values()))

    def _send(self, progress: Callable[[int], None], file: File) -> None:
        if not hasattr(self._per_thread, "room"):
            self._per_thread.room = aligned(_CHUNK)
        room: memoryview = self._per_thread.room
        size = file.stored_size

        def chunks() -> Iterator[memoryview]:
            try:
                with self._source.run.backend.open(file.path, 0, size) as stream:
                    for start in range(0, size, _CHUNK):
                        count = min(_CHUNK, size - start)
                        chunk = stream.take(count, room[:count])
                        if len(chunk) < count:
                            raise CorruptError(f"{self._source.run.where(file.path)} is cut short.")
                        yield chunk
                        progress(count)
            except NotFoundError:
                raise self._source.missing(file.path) from None

        self._destination.write(file.path, size, chunks)
