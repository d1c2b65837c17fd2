"""Which checkpoints a run holds, and which of them to load."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from ckptio.errors import CorruptError, NotFoundError, PrunedError, listed
from ckptio.format.records import Commit, Note, Parent
from ckptio.log import log
from ckptio.store import in_hand
from ckptio.store.inventory import Inventory, with_note
from ckptio.store.run import DEFAULT_TIMEOUT, Run


@dataclass(frozen=True)
class CheckpointInfo:
    """What is known of a checkpoint, or of a snapshot in memory, without reading its data.

    Attributes:
        step: The training step.
        url: The run, without credentials.
        sequence: Its place in commit order. `None` for a snapshot.
        time: When it was committed, or a snapshot taken, in UTC.
        size: Bytes of tensor data, over all ranks.
        world_size: The number of ranks that saved it.
        blocked: Seconds that `save` or `resume` held up training on rank 0.
        elapsed: Seconds from the call to the commit, or to the end of the resume.
        metrics: Those that were given to `save`. `list_checkpoints` and `follow` add those of `annotate`.
        source: Where the data is or came from: `memory`, `local disk`, `another node` or `storage`, or
            several of these, as in `memory and storage`.
        diverged: Whether a trained parameter had turned NaN or infinite. A snapshot is checked later, and says
            False.
        metadata: The option `metadata` of the job that saved it.
        parent: What the run began from, if that was a `load_path`: its `url` and its `step`.
        abandoned: Whether the run went back to before it. Only `list_checkpoints` finds that out.
        pinned: Whether it is kept from pruning. Only `list_checkpoints` and `follow` find that out.
    """

    step: int
    url: str
    sequence: int | None
    time: datetime
    size: int
    world_size: int
    blocked: float
    elapsed: float
    metrics: Mapping[str, float] = field(default_factory=dict)
    source: str = "storage"
    diverged: bool = False
    metadata: Mapping[str, Any] = field(default_factory=dict)
    parent: Parent | None = None
    abandoned: bool = False
    pinned: bool = False

    @property
    def rate(self) -> float:
        """Bytes per second."""
        return self.size / self.elapsed if self.elapsed else 0.0

    @classmethod
    def of(
        cls, url: str, commit: Commit, note: Note | None = None, *, abandoned: bool = False
    ) -> "CheckpointInfo":
        """Describe a commit of the run at `url`. `note` is the sum of its notes."""
        if note:
            commit = with_note(commit, note)
        return cls(
            step=commit.step,
            url=url,
            sequence=commit.sequence,
            time=datetime.fromtimestamp(commit.time, UTC),
            size=commit.size,
            world_size=commit.world_size,
            blocked=commit.blocked,
            elapsed=commit.elapsed,
            metrics={name: float(value) for name, value in commit.metrics.items()},
            diverged=commit.diverged,
            metadata=commit.metadata,
            parent=commit.parent,
            abandoned=abandoned,
            pinned=bool(note and note.pinned),
        )


def list_checkpoints(
    url: str | os.PathLike[str],
    *,
    storage_options: Mapping[str, Any] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> list[CheckpointInfo]:
    """List the checkpoints of a run. It needs no torch.

    It reads only the commits and their notes; `ckptio verify` checks the data. A checkpoint whose folder was
    deleted by hand is left out, and so, with a warning, is one whose commit is damaged.

    Args:
        url: The run's folder: a path, or a URL such as `s3://bucket/run`.
        storage_options: The storage's settings, as for `Checkpointer`.
        timeout: Seconds to wait for a storage that makes no progress.

    Returns:
        The checkpoints in commit order, oldest first. The list is empty if the folder does not exist.

    Raises:
        ConfigError: The URL or the storage's settings are malformed.
        StorageError: The storage cannot be reached or read.
        CheckpointError: A commit is in a newer format than this ckptio reads.
    """
    run = Run(url, storage_options, timeout)
    inventory = Inventory.of(run)
    for error in inventory.damaged.values():
        log.warning("%s", error)
    return [
        CheckpointInfo.of(
            run.url, commit, inventory.note_on(commit), abandoned=inventory.is_abandoned(commit)
        )
        for commit in inventory.present
    ]


def newest_commit(run: Run) -> Commit | None:
    """The commit with the highest number. `None` also if it is damaged or has just been deleted.

    A resume reports that.
    """
    commits = run.commits(run.sequences()[-1:]).values()
    return next((commit for commit in commits if isinstance(commit, Commit)), None)


def last_save(run: Run) -> Commit | None:
    """The valid commit with the highest number, on any branch, that is no rollback."""
    commits = (commit for _, commit in _read_backwards(run, run.sequences()))
    return next((commit for commit in commits if isinstance(commit, Commit) and not commit.rollback), None)


def branch(run: Run, sequences: list[int]) -> Iterator[Commit | CorruptError]:
    """The commits of the current branch, newest first, and the damaged ones met on the way."""
    return _newest_first(run, sequences, step=None, on_other_branches={})


def has_only_diverged(run: Run, sequences: list[int]) -> bool:
    """Whether a resume would find checkpoints, and none from before training diverged."""
    commits = branch(run, sequences)
    return bool(sequences) and all(isinstance(commit, Commit) and commit.diverged for commit in commits)


def candidates(run: Run, sequences: list[int], step: int | None = None) -> Iterator[Commit | CorruptError]:
    """The commits to try, best first, and the damaged ones met on the way.

    Without `step` these are the newest and its ancestors; a branch that a rollback abandoned is not among
    them. With `step` they are its commits on that branch, and then the abandoned ones. Of each kind, those that
    have diverged come last. But if a follower has the step in hand, no other can stand in for that checkpoint.
    """
    if (followed := in_hand.of_step(run, step)) and followed.sequence in sequences:
        yield from _finite_first(run, [followed], step)
        return
    on_other_branches: dict[str, Commit] = {}
    yield from _finite_first(run, _newest_first(run, sequences, step, on_other_branches), step)
    yield from _finite_first(run, on_other_branches.values(), step)
    if step is None and sequences:
        _raise_if_overtaken(run, sequences[-1])


def _finite_first(
    run: Run, commits: Iterable[Commit | CorruptError], step: int | None
) -> Iterator[Commit | CorruptError]:
    diverged: list[Commit] = []
    for commit in commits:
        if isinstance(commit, Commit) and commit.diverged:
            diverged.append(commit)
            continue
        if isinstance(commit, Commit) and diverged:
            log.warning(
                "Taking step %d of %s, from before training diverged: the later checkpoints of step %s hold NaN "
                "or infinity in trained parameters.",
                commit.step,
                run.url,
                listed(later.step for later in reversed(diverged)),
            )
        yield commit
    for commit in diverged:
        log.warning(
            "Taking step %d of %s, though it holds NaN or infinity in trained parameters.%s",
            commit.step,
            run.url,
            " No usable checkpoint is from before that." if step is None else "",
        )
        yield commit


def _raise_if_overtaken(run: Run, newest_listed: int) -> None:
    """Raise if a newer commit has taken the place of the one that was the newest when the run was listed."""
    sequences = run.sequences()
    if newest_listed not in sequences and max(sequences, default=0) > newest_listed:
        raise PrunedError(
            f"The checkpoints of {run.url} were replaced by newer ones while they were being read."
        )


def _newest_first(
    run: Run, sequences: list[int], step: int | None, on_other_branches: dict[str, Commit]
) -> Iterator[Commit | CorruptError]:
    """The current branch, or its commits of `step`, and the damaged ones. Raises if `step` was never saved.

    The abandoned checkpoints of `step` are added to `on_other_branches`. That goes by attempt, since a rollback gives
    a checkpoint a second commit.
    """
    abandoned: set[int] = set()
    on_this_branch: set[str] = set()
    steps = set()
    met_damage = False
    for sequence, commit in _read_backwards(run, sequences):
        if sequence in abandoned and step is None:
            continue
        if isinstance(commit, NotFoundError):
            if step is None:
                log.warning("%s It was listed a moment ago; trying an earlier checkpoint.", commit)
            continue
        if isinstance(commit, CorruptError):
            met_damage = True
            yield commit
            continue
        steps.add(commit.step)
        if sequence not in abandoned:
            abandoned.update(commit.abandoned)
            if step in (None, commit.step):
                on_this_branch.add(commit.attempt)
                yield commit
        elif step == commit.step:
            on_other_branches.setdefault(commit.attempt, commit)
    for attempt in on_this_branch:
        on_other_branches.pop(attempt, None)
    if step is not None and step not in steps and not met_damage:
        raise no_such_step(run, step, steps)


def no_such_step(run: Run, step: int, steps: Collection[int]) -> NotFoundError:
    """The error for a step that has no checkpoint. `steps` are those that have one."""
    others = f"The newest steps are {listed(sorted(steps, reverse=True))}." if steps else "It holds none."
    return NotFoundError(f"{run.url} has no checkpoint of step {step}. {others}")


def _read_backwards(
    run: Run, sequences: list[int]
) -> Iterator[tuple[int, Commit | CorruptError | NotFoundError]]:
    """Read commits from the newest on, in growing batches: the first is nearly always the one that is wanted."""
    unread = sequences[::-1]
    batch = 1
    while unread:
        yield from run.commits(unread[:batch]).items()
        unread = unread[batch:]
        batch *= 4


def find(run: Run, step: int | None = None) -> Commit:
    """The newest valid commit whose folder is still there, or the newest of `step`."""
    problems: list[CorruptError | NotFoundError] = []
    for candidate in candidates(run, run.sequences(), step):
        if isinstance(candidate, CorruptError):
            log.warning("%s", candidate)
            problems.append(candidate)
        elif run.items(candidate.attempt):
            return candidate
        else:
            problems.append(NotFoundError(f"{run.where(candidate.attempt)} was deleted or moved by hand."))
    raise problems[0] if problems else nothing_at(run)


def nothing_at(run: Run) -> NotFoundError:
    """The error for a URL that holds no checkpoint."""
    return NotFoundError(
        f"{run.url} holds no checkpoint. The URL should be that of a run, the folder with `commits` in it."
    )
