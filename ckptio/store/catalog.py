"""Which checkpoints a run holds, and which of them to load."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from ckptio.errors import CorruptError, NotFoundError, listed
from ckptio.format.records import Commit
from ckptio.log import log
from ckptio.store.run import DEFAULT_TIMEOUT, Run


@dataclass(frozen=True)
class CheckpointInfo:
    """A checkpoint, or a snapshot in memory."""

    step: int
    url: str
    """The run."""
    sequence: int | None
    """Its place in commit order. `None` for a snapshot in memory."""
    time: datetime
    size: int
    """Bytes of tensor data, over all ranks."""
    world_size: int
    blocked: float
    """Seconds that `save` or `resume` held up training on rank 0."""
    elapsed: float
    """Seconds from the call to the commit, or to the end of the resume."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    source: str = "storage"
    """Where the data is or came from: `storage`, `memory`, or `memory and storage`."""
    diverged: bool = False
    """Whether a trained parameter had turned NaN or infinite. A snapshot is checked later, and says False."""

    @property
    def rate(self) -> float:
        """Bytes per second."""
        return self.size / self.elapsed if self.elapsed else 0.0

    @classmethod
    def of(cls, url: str, commit: Commit) -> "CheckpointInfo":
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
        )


def list_checkpoints(
    url: str | os.PathLike[str],
    *,
    storage_options: Mapping[str, Any] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> list[CheckpointInfo]:
    """The checkpoints of a run in commit order, oldest first. Needs no torch.

    It reads only the commits; `ckptio verify` checks the data. A checkpoint whose folder was deleted by
    hand is left out, and so, with a warning, is one whose commit is damaged.
    """
    run = Run(url, storage_options, timeout)
    commits, damaged = survey(run)
    for error in damaged.values():
        log.warning("%s", error)
    return [CheckpointInfo.of(run.url, commit) for commit in commits]


def survey(run: Run) -> tuple[list[Commit], dict[int, CorruptError]]:
    """The commits whose attempt is still there, oldest first, and the damaged ones by number."""
    found = run.commits(run.sequences())
    folders = {item.name for item in run.items()}
    return (
        [commit for commit in found.values() if isinstance(commit, Commit) and commit.attempt in folders],
        {sequence: error for sequence, error in found.items() if isinstance(error, CorruptError)},
    )


def newest_commit(run: Run) -> Commit | None:
    """`None` also if it is damaged or has just been deleted. A resume reports that."""
    commits = run.commits(run.sequences()[-1:]).values()
    return next((commit for commit in commits if isinstance(commit, Commit)), None)


def has_only_diverged(run: Run, sequences: list[int]) -> bool:
    """Whether a resume would find checkpoints, and none from before training diverged."""
    line = _newest_first(run, sequences, step=None)
    return bool(sequences) and all(isinstance(commit, Commit) and commit.diverged for commit in line)


def candidates(run: Run, sequences: list[int], step: int | None = None) -> Iterator[Commit | CorruptError]:
    """The commits to try, best first, and the damaged ones met on the way.

    Without `step` these are the newest and its ancestors; a line that a rollback abandoned is not among
    them. With `step` they are the commits of that step, on any line. Those that have diverged come last.
    """
    diverged: list[Commit] = []
    for commit in _newest_first(run, sequences, step):
        if isinstance(commit, Commit) and commit.diverged:
            diverged.append(commit)
            continue
        if isinstance(commit, Commit) and diverged:
            log.warning(
                "Taking step %d of %s, from before training diverged: the later checkpoints of step %s hold NaN "
                "or infinity in trained parameters.",
                *(commit.step, run.url, listed(later.step for later in reversed(diverged))),
            )
        yield commit
    for commit in diverged:
        log.warning(
            "Taking step %d of %s, though it holds NaN or infinity in trained parameters.%s",
            *(commit.step, run.url, " No usable checkpoint is from before that." if step is None else ""),
        )
        yield commit


def _newest_first(run: Run, sequences: list[int], step: int | None) -> Iterator[Commit | CorruptError]:
    abandoned: set[int] = set()
    steps = set()
    damaged = False
    batch = 1
    left = sequences[::-1]
    while left:
        for sequence, found in run.commits(left[:batch]).items():
            if sequence in abandoned:
                continue
            if isinstance(found, NotFoundError):
                if step is None:
                    log.warning("%s It was listed a moment ago; trying an earlier checkpoint.", found)
                continue
            if isinstance(found, CorruptError):
                damaged = True
                yield found
                continue
            steps.add(found.step)
            if step is None:
                abandoned.update(found.abandoned)
            if step in (None, found.step):
                yield found
        left, batch = left[batch:], batch * 4
    if step is not None and step not in steps and not damaged:
        others = f"The newest steps are {listed(sorted(steps, reverse=True))}." if steps else "It holds none."
        raise NotFoundError(f"{run.url} has no checkpoint of step {step}. {others}")


def find(run: Run, step: int | None = None) -> Commit:
    """The newest sound commit whose folder is still there, or the newest of `step`."""
    problems: list[CorruptError | NotFoundError] = []
    for found in candidates(run, run.sequences(), step):
        if isinstance(found, CorruptError):
            log.warning("%s", found)
            problems.append(found)
        elif run.items(found.attempt):
            return found
        else:
            problems.append(NotFoundError(f"{run.where(found.attempt)} was deleted or moved by hand."))
    raise problems[0] if problems else nothing_at(run)


def nothing_at(run: Run) -> NotFoundError:
    return NotFoundError(
        f"{run.url} holds no checkpoint. The URL should be that of a run, the folder with `commits` in it."
    )
