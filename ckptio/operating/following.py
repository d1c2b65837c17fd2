"""`follow`, for a job that looks at each checkpoint of another."""

import atexit
import os
import time
from collections.abc import Generator, Mapping
from contextlib import closing
from datetime import timedelta
from typing import Any

from ckptio.config import parsers
from ckptio.errors import AccessDeniedError, ConfigError, CorruptError, StorageError
from ckptio.format import names
from ckptio.format.records import Commit
from ckptio.log import log
from ckptio.operating.arguments import checked_run
from ckptio.saving.arguments import check_step
from ckptio.store import in_hand
from ckptio.store.catalog import CheckpointInfo
from ckptio.store.leases import Lease, LeaseClaim
from ckptio.store.locks import outlasts_sweeps
from ckptio.store.notes import note_on
from ckptio.store.run import DEFAULT_TIMEOUT, Run

_LONGEST_PAUSE = 2.0
"""Seconds between two looks at a run in which nothing has happened for a while."""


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
        StorageError: The storage has failed for as long as `timeout`.
    """
    run = checked_run(url, storage_options, timeout)
    first_step = 0 if after is None else check_step(after) + 1
    try:
        patience = float("inf") if idle is None else parsers.seconds_or_zero(idle)
    except ValueError as error:
        raise ConfigError(f"Bad value for 'idle': got {idle!r:.100}. {error}") from None
    return _follow(run, first_step, patience)


def _follow(run: Run, first_step: int, patience: float) -> Generator[CheckpointInfo, None, None]:
    with closing(_Follower(run, first_step)) as follower:
        while info := follower.take_next(patience):
            yield info


class _Follower:
    """Goes through a run's commits, with a lease that tells retention where it stands."""

    def __init__(self, run: Run, first_step: int) -> None:
        self.run = run
        self._first_step = first_step
        """Applies until the first checkpoint is taken. After a rollback, lower steps are new ones."""
        self._newest_listed = 0
        self._untaken: dict[int, Commit] = {}
        """The commits that have been read, oldest first. Abandoned ones stay, since a rollback can be undone."""
        self._abandoned: set[int] = set()
        self._taken: set[str] = set()
        """By attempt, which a rollback commits a second time."""
        self._has_warned = False
        self._lease = Lease(run, names.JOBS)
        self._claim: LeaseClaim | None = None
        self._may_write = True
        atexit.register(self._lease.close)  # A script may end in the middle of its loop.

    def close(self) -> None:
        in_hand.put_down(self)
        atexit.unregister(self._lease.close)
        self._lease.close()

    def take_next(self, patience: float) -> CheckpointInfo | None:
        """Put down the checkpoint in hand, and take the next. `None` if none comes for `patience` seconds."""
        in_hand.put_down(self)
        started = last_answer = time.monotonic()
        while True:
            try:
                if info := self._take_oldest():
                    return info
                last_answer = time.monotonic()
                if last_answer - started >= patience:
                    return None
            except StorageError as error:
                if isinstance(error, AccessDeniedError) or time.monotonic() - last_answer > self.run.timeout:
                    raise
            time.sleep(min(0.02 + (time.monotonic() - started) / 10, _LONGEST_PAUSE))

    def _take_oldest(self) -> CheckpointInfo | None:
        """`None` if no checkpoint is waiting. After a failure it can be called again."""
        while commit := self._oldest_waiting():
            self._make_claim(LeaseClaim(attempt=commit.attempt, after=commit.sequence))
            if outlasts_sweeps(self.run, commit) and self.run.items(commit.attempt):
                info = CheckpointInfo.of(self.run.url, commit, note_on(self.run, commit.attempt))
                in_hand.take(self, self.run, commit)
                self._taken.add(commit.attempt)
                self._first_step = 0
                return info
            del self._untaken[commit.sequence]
            self._warn_of_missed()
        self._make_claim(LeaseClaim(after=self._newest_listed))
        return None

    def _oldest_waiting(self) -> Commit | None:
        sequences = self.run.sequences()
        self._read_new(sequences)
        present = set(sequences)
        oldest = None
        for sequence, commit in list(self._untaken.items()):
            is_waiting = sequence not in self._abandoned
            if commit.step < self._first_step or commit.attempt in self._taken:
                del self._untaken[sequence]
            elif sequence not in present:
                del self._untaken[sequence]
                if is_waiting:
                    self._warn_of_missed()
            elif is_waiting and not oldest:
                oldest = commit
        return oldest

    def _read_new(self, sequences: list[int]) -> None:
        new = [sequence for sequence in sequences if sequence > self._newest_listed]
        for sequence, commit in self.run.commits(new).items():
            if isinstance(commit, Commit):
                self._untaken[sequence] = commit
                self._abandoned = set(commit.abandoned)
            elif isinstance(commit, CorruptError):
                log.warning("%s", commit)
        newest = max(sequences, default=0)
        if len(new) < newest - self._newest_listed:
            self._warn_of_missed()
        if not newest and not self._claim and self._may_write:
            log.info("Waiting for the first checkpoint of %s.", self.run.url)
        self._newest_listed = newest

    def _warn_of_missed(self) -> None:
        if self._taken and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Checkpoints of %s were deleted before this follower got to them. To see them all, raise "
                "`keep_last`, or set `keep_best` to a metric that the follower adds.",
                self.run.url,
            )

    def _make_claim(self, claim: LeaseClaim) -> None:
        if claim == self._claim or not self._may_write:
            return
        try:
            self._lease.claim(claim)
        except AccessDeniedError as error:
            self._may_write = False
            self._lease.close()
            log.warning("%s So a checkpoint may be pruned while this process reads it.", error)
        self._claim = claim
