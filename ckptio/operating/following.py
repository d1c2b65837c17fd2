"""`follow`, for a job that looks at each checkpoint of another."""

import atexit
import os
import time
from collections.abc import Generator, Mapping
from contextlib import closing
from datetime import timedelta
from typing import Any

from ckptio.config import Config, parsers
from ckptio.errors import AccessDeniedError, ConfigError, CorruptError
from ckptio.format import names
from ckptio.format.records import Commit
from ckptio.log import log
from ckptio.saving.arguments import check_step
from ckptio.store.catalog import CheckpointInfo
from ckptio.store.inventory import current_branch
from ckptio.store.leases import Claim, Lease
from ckptio.store.locks import outlasts_sweeps
from ckptio.store.notes import note_on
from ckptio.store.run import DEFAULT_TIMEOUT, Run

_LONGEST_PAUSE = 2.0
"""Seconds between two looks at a run in which nothing has happened for a while."""

_followers: list["_Follower"] = []
"""Those of this process."""


def follow(
    url: str | os.PathLike[str],
    *,
    after: int | None = None,
    idle: float | str | timedelta | None = None,
    storage_options: Mapping[str, Any] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Generator[CheckpointInfo, None, None]:
    """Yield a run's checkpoints in the order of their commits, and wait for more. It needs no torch.

    The checkpoint in hand is not pruned until the loop asks for the next. Under `keep_best`, neither are the later
    ones that lack its metric. Both end with the loop, or a minute after this process has died. Checkpoints that a
    rollback has abandoned are left out.

    Args:
        url: The run's folder. Its job need not have started.
        after: Begin with the first checkpoint beyond this step, and not with the oldest.
        idle: End once this long has passed with no new checkpoint: seconds, or a time such as "30m".
        storage_options: The storage's settings, as for `Checkpointer`.
        timeout: Seconds to wait for a storage that makes no progress.

    Raises:
        ConfigError: An argument is wrong.
        StorageError: The storage failed.
    """
    config = Config.of({"url": url, "storage_options": storage_options, "timeout": timeout})
    run = Run(config.url, config.storage_options, config.timeout)
    first_step = 0 if after is None else check_step(after) + 1
    try:
        patience = float("inf") if idle is None else parsers.seconds_or_zero(idle)
    except ValueError as error:
        raise ConfigError(f"Bad value for 'idle': got {idle!r:.100}. {error}") from None
    return _follow(run, first_step, patience)


def in_hand(run: Run, step: int) -> Commit | None:
    """The checkpoint of this step that a follower in this process has in hand."""
    for follower in list(_followers):
        commit = follower.in_hand
        if commit and commit.step == step and follower.run.url == run.url:
            return commit
    return None


def _follow(run: Run, first_step: int, patience: float) -> Generator[CheckpointInfo, None, None]:
    with closing(_Follower(run, first_step)) as follower:
        while commit := follower.take_next(patience):
            yield CheckpointInfo.of(run.url, commit, note_on(run, commit.attempt))


class _Follower:
    """Goes through a run's commits, with a lease that tells retention where it stands."""

    def __init__(self, run: Run, first_step: int) -> None:
        self.run = run
        self.in_hand: Commit | None = None
        self._first_step = first_step
        """Applies until the first checkpoint is taken. After a rollback, lower steps are new ones."""
        self._newest_listed = 0
        self._waiting: list[Commit] = []
        """The commits that have been read and not taken, oldest first."""
        self._done_with = 0
        """The number of the last commit that was taken, or passed over."""
        self._taken: set[str] = set()
        """A rollback commits an attempt a second time."""
        self._last_taken = 0
        self._has_warned = False
        self._lease = Lease(run, names.JOBS)
        self._claim: Claim | None = None
        self._may_write = True
        _followers.append(self)
        atexit.register(self._lease.close)  # A script may end in the middle of its loop.

    def close(self) -> None:
        _followers.remove(self)
        atexit.unregister(self._lease.close)
        self._lease.close()

    def take_next(self, patience: float) -> Commit | None:
        """Put down the checkpoint in hand, and take the next. `None` if none comes for `patience` seconds."""
        self.in_hand = None
        started = time.monotonic()
        while True:
            self._look()
            if self._waiting:
                commit = self._waiting.pop(0)
                if self._take(commit):
                    return commit
                continue
            self._make_claim(attempt="")
            waited = time.monotonic() - started
            if waited >= patience:
                return None
            time.sleep(min(0.02 + waited / 10, _LONGEST_PAUSE, patience - waited))

    def _look(self) -> None:
        """Bring the waiting commits up to date."""
        sequences = self.run.sequences()
        new = [sequence for sequence in sequences if sequence > self._newest_listed]
        for commit in self.run.commits(new).values():
            if isinstance(commit, Commit):
                self._waiting.append(commit)
            elif isinstance(commit, CorruptError):
                log.warning("%s", commit)
        self._newest_listed = max(sequences, default=0)
        present = set(sequences)
        self._waiting = [
            commit
            for commit in current_branch(self._waiting)
            if commit.sequence in present
            and commit.step >= self._first_step
            and commit.attempt not in self._taken
        ]
        if not self._waiting:
            self._done_with = self._newest_listed

    def _take(self, commit: Commit) -> bool:
        """False if the checkpoint has been deleted."""
        self._done_with = commit.sequence
        self._make_claim(commit.attempt)
        if not (outlasts_sweeps(self.run, commit) and self.run.items(commit.attempt)):
            return False
        self._warn_if_overtaken(commit)
        self.in_hand = commit
        self._taken.add(commit.attempt)
        self._first_step = 0
        return True

    def _warn_if_overtaken(self, commit: Commit) -> None:
        between = range(self._last_taken + 1, commit.sequence) if self._last_taken else range(0)
        self._last_taken = commit.sequence
        if not self._has_warned and len(between) > sum(sequence in between for sequence in commit.abandoned):
            self._has_warned = True
            log.warning(
                "Checkpoints of %s before step %d were deleted before this follower got to them. To see them all, "
                "raise `keep_last`, or set `keep_best` to a metric that the follower adds.",
                self.run.url,
                commit.step,
            )

    def _make_claim(self, attempt: str) -> None:
        claim = Claim(attempt=attempt, after=self._done_with)
        if claim == self._claim or not self._may_write:
            return
        self._claim = claim
        try:
            self._lease.claim(claim)
        except AccessDeniedError as error:
            self._may_write = False
            self._lease.close()
            log.warning("%s So a checkpoint may be pruned while this process reads it.", error)
