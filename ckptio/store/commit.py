"""Turn an attempt into a checkpoint."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ckptio.errors import AlreadyExistsError, CheckpointError, NotFoundError, StorageError
from ckptio.format import names, records
from ckptio.format.records import Commit, Parent
from ckptio.store import attempts
from ckptio.store.lost_commits import first_commit
from ckptio.store.run import Run
from ckptio.store.write.completion import complete
from ckptio.store.write.manifests import Published
from ckptio.store.write.placement import Placement, Seam


class Lineage(Struct, frozen=True):
    """What a job knows of the commits before its next one."""

    head: int = 0
    """The highest number that it has seen."""
    abandoned: tuple[int, ...] = ()
    """The commits up to `head` that its state does not descend from."""

    @classmethod
    def after(cls, commit: Commit) -> "Lineage":
        """The lineage of a job that has made this commit."""
        return cls(commit.sequence, tuple(commit.abandoned))


class PendingCommit(Struct):
    """All of a commit that is known when `save` returns."""

    attempt: names.Attempt
    index: bytes
    world_size: int
    size: int
    metrics: dict[str, float]
    started: float
    """When `save` was called, in Unix time."""
    blocked: float
    """Seconds that it held up training."""
    imported: bool = False
    plain: bool = True
    """As in rank 0's `Placement`, like `seams`."""
    seams: list[Seam] = []
    diverged: bool = False
    """Known only once the nodes have written."""
    origin: str = ""
    """As in the commit, like `metadata` and `parent`."""
    metadata: dict[str, Any] = {}
    parent: Parent | None = None

    def take_placement(self, placement: Placement) -> None:
        """Take over what rank 0's placement leaves to the commit."""
        self.plain = placement.plain
        self.seams = placement.seams

    def as_commit(self, manifests: Sequence[str], rescued: bool) -> Commit:
        """The commit, but for its number and its time."""
        return Commit(
            format=records.VERSION,
            sequence=0,
            step=self.attempt.step,
            attempt=str(self.attempt),
            index=records.digest(self.index),
            manifests=list(manifests),
            time=self.started,
            blocked=self.blocked,
            elapsed=0,
            world_size=self.world_size,
            size=self.size,
            metrics=records.stored_metrics(self.metrics),
            rescued=rescued,
            origin=self.origin,
            imported=self.imported,
            diverged=self.diverged,
            metadata=self.metadata,
            parent=self.parent,
        )


def commit_nodes(
    run: Run, pending: PendingCommit, nodes: Sequence[Published], lineage: Lineage, rescued: bool = False
) -> Commit:
    """`commit`, with the mark of a diverged save if any node has found it so."""
    pending = replace(pending, diverged=any(node.diverged for node in nodes))
    return commit(run, pending, [node.digest for node in nodes], lineage, rescued)


def commit(
    run: Run, pending: PendingCommit, manifests: Sequence[str], lineage: Lineage, rescued: bool = False
) -> Commit:
    """Write the index and then the commit. Repeating it for one attempt gives the same checkpoint."""
    with nullcontext() if lineage.head else first_commit(run, str(pending.attempt)):
        return _commit(run, pending, manifests, lineage, rescued)


def _commit(
    run: Run, pending: PendingCommit, manifests: Sequence[str], lineage: Lineage, rescued: bool
) -> Commit:
    """Take the next number. The loop goes round again when something that is no concurrent writer took it first."""
    attempt = str(pending.attempt)
    if not run.create(f"{attempt}/{names.INDEX}", pending.index):
        raise AlreadyExistsError(
            f"Step {pending.attempt.step} was not committed: `ckptio gc --force` has deleted {run.where(attempt)}."
        )
    record = pending.as_commit(manifests, rescued)
    if not pending.plain:
        record = complete(run, record, pending.seams)
    head = lineage.head
    abandoned = set(lineage.abandoned)
    while True:
        # Create-if-absent alone would miss another job's commit of that number, if it has been pruned since.
        sequences = run.sequences()
        for sequence, other in run.commits([s for s in sequences if s > head]).items():
            if isinstance(other, Commit) and other.rollback:
                raise rolled_back(run, pending.attempt.step, other)
            if isinstance(other, Commit) and other.attempt == attempt:
                return other
            if isinstance(other, Commit) and _supersedes(other, pending):
                # A rank or an agent stalled here, while the agents went on without it.
                raise _concurrent_writer(run, pending.attempt, sequence)
            if isinstance(other, Commit) and _job(other) == pending.attempt.job:
                pass  # Ours: it landed, though its reply did not.
            elif isinstance(other, Commit) and other.rescued and not rescued and sequence == head + 1:
                # A dead job's agent finished late, and the living job goes on. But a gap before it was a
                # living job's commit, on the strength of which that job may have swept this attempt.
                abandoned.add(sequence)
            elif isinstance(other, NotFoundError):
                continue
            else:
                raise _concurrent_writer(run, pending.attempt, sequence)
            head = sequence
        now = time.time()
        record = replace(
            record,
            sequence=head + 1,
            time=now,
            elapsed=max(now - pending.started, 0),
            abandoned=sorted(abandoned),
        )
        path = names.commit_path(record.sequence)
        created = run.create(path, records.encode_commit(record))
        sequences = run.sequences()
        later = [sequence for sequence in sequences if sequence > record.sequence]
        if created and later and not _only_a_rollback_follows(run, record.sequence, later):
            # This job stalled after its listing, while another took the number and freed it again.
            attempts.delete(run, [path])
            raise _concurrent_writer(run, pending.attempt, sequences[-1])
        if created:
            return record
        if record.sequence not in sequences:
            raise _concurrent_writer(run, pending.attempt, record.sequence)


def _only_a_rollback_follows(run: Run, sequence: int, later: list[int]) -> bool:
    """If so, the commit of that number came in its turn, and the rollback has abandoned it."""
    if later != [sequence + 1]:
        return False
    other = run.commits(later)[sequence + 1]
    return isinstance(other, Commit) and other.rollback


@contextmanager
def blaming_concurrent_writers(
    run: Run, attempt: names.Attempt, lineage: Lineage, started: float
) -> Iterator[None]:
    """Turn a storage error into `AlreadyExistsError`, if a concurrent writer has committed since `lineage.head`.

    Such a job sweeps this job's attempt once it has committed, and a write then fails as if the storage had.
    """
    try:
        yield
    except (StorageError, NotFoundError) as error:
        others = {}
        if time.time() - started < run.timeout:  # Storage that hangs is not waited for twice.
            with suppress(CheckpointError):
                others = run.commits([sequence for sequence in run.sequences() if sequence > lineage.head])
        for sequence, other in others.items():
            if isinstance(other, Commit) and other.rollback:
                raise rolled_back(run, attempt.step, other) from error
            if isinstance(other, Commit) and not other.rescued and _job(other) != attempt.job:
                raise _concurrent_writer(run, attempt, sequence) from error
        raise


def published_manifests(run: Run, attempt: str) -> dict[int, str]:
    """The digest of each node's manifest, for the nodes that have finished."""
    return dict(filter(None, (names.parse_manifest(item.name) for item in run.items(attempt))))


def saved_as(commit: Commit) -> names.Attempt:
    """The name that a checkpoint's data had in the job that made it."""
    attempt = names.parse_attempt(commit.origin) or names.parse_attempt(commit.attempt)
    assert attempt is not None  # Reading a commit checks that.
    return attempt


def _supersedes(other: Commit, pending: PendingCommit) -> bool:
    """Whether a rescue has committed the same save under another name, or a later save of its job."""
    own = names.parse_attempt(pending.origin) or pending.attempt
    return other.rescued and saved_as(other).job == own.job and saved_as(other).number >= own.number


def _job(commit: Commit) -> str | None:
    attempt = names.parse_attempt(commit.attempt)
    return attempt.job if attempt else None


def rolled_back(run: Run, step: int, rollback: Commit) -> AlreadyExistsError:
    """The error for a save of `step` by a job that began before a rollback."""
    return AlreadyExistsError(
        f"{run.url} was rolled back to step {rollback.step} after this job had started, so step {step} "
        f"was not committed. Start the job again, and it resumes from step {rollback.step}."
    )


def _concurrent_writer(run: Run, attempt: names.Attempt, sequence: int) -> AlreadyExistsError:
    return AlreadyExistsError(
        f"Another job is writing to {run.url}: it made commit {sequence} after this job had started. Step "
        f"{attempt.step} was not committed. Stop one of the jobs, or give each its own URL."
    )
