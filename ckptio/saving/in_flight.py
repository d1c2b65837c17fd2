"""The record of a save, from the ranks' agreement to its end."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto

from ckptio.agent.client import AgentClient
from ckptio.errors import CheckpointError
from ckptio.format.names import Attempt
from ckptio.format.records import Commit, Pieces
from ckptio.store.catalog import CheckpointInfo
from ckptio.store.commit import PendingCommit
from ckptio.store.write.manifests import Published
from ckptio.store.write.sections import WritePlan


class SaveStatus(Enum):
    """Where a save stands on this rank.

        STAGING ---------> WRITING -> COMMITTING -> COMMITTED
           '-> IN_MEMORY ----'

    A failure in STAGING, WRITING or COMMITTING ends in FAILED.
    """

    STAGING = auto()
    """The state is being copied to a buffer. A blocking save leaves this at once."""
    IN_MEMORY = auto()
    """A snapshot, whole in its buffer. It goes on only if it is needed after all."""
    WRITING = auto()
    """The nodes are writing their files."""
    COMMITTING = auto()
    """On rank 0: all nodes have written, and the commit may land at any moment."""
    COMMITTED = auto()
    FAILED = auto()


class SaveFuture(Future[CheckpointInfo]):
    """What `save` returns. It lets the training thread tidy up as soon as it learns that the save is over."""

    def __init__(self) -> None:
        super().__init__()
        self.tidy_up: Callable[[], None] = lambda: None
        self._training_thread = threading.get_ident()
        self.set_running_or_notify_cancel()  # A save cannot be cancelled on one rank.

    def result(self, timeout: float | None = None) -> CheckpointInfo:
        try:
            return super().result(timeout)
        finally:
            if self.done() and threading.get_ident() == self._training_thread:
                self.tidy_up()


@dataclass(eq=False)
class InFlightSave:
    """All that is known of one save. It holds no tensor.

    Its status says which thread may change it: the training thread and then the staging thread while it is
    STAGING, and the commit thread from WRITING on. A blocking save has the training thread throughout.
    """

    attempt: Attempt
    durable: bool
    """False for a snapshot."""
    size: int
    """Bytes of tensor data, over all ranks."""
    metrics: dict[str, float]
    started: float
    write_plan: WritePlan
    """This rank's files and plain values."""
    pending_commit: PendingCommit | None
    """On rank 0."""
    pieces: Pieces | None = None
    """Where the pieces lie in this rank's stream."""
    is_scheduled: bool = False
    """Whether `maybe_save` has made it, so that training goes on if it fails."""
    has_trained: bool = False
    """Whether any rank has parameters to check for NaN."""
    overwrites_snapshot: bool = False
    """Whether on any rank it takes the buffer of the newest snapshot."""

    # The phases fill these in.
    status: SaveStatus = SaveStatus.STAGING
    blocked: float = 0.0
    """Seconds that training was held up. The training thread adds its later waits."""
    agent: AgentClient | None = None
    """The one that it is staged for."""
    is_with_agent: bool = False
    """Whether this rank's part is whole in its buffer, and the agent has it."""
    replicas: int = 0
    goes_to_tiers: bool = False
    """Whether it is to have replicas, or to be written under `local_dir`."""
    is_being_secured: bool = False
    """That goes on beside the other phases. The securing thread changes nothing else."""
    manifest: Published | None = None
    """That of this rank's node."""
    commit: Commit | None = None
    error: Exception | None = None
    """Why it has failed. The later phases still run, since the other ranks count on this one."""
    is_torn: bool = False
    """A snapshot that some rank has dropped, since its moments changed under the copy. The check thread sets it."""
    bypasses_agent: bool = False
    """Its replicas turned out to differ, so the staging thread has planned it anew and writes it."""
    future: SaveFuture = field(default_factory=SaveFuture)
    _changed: threading.Condition = field(default_factory=threading.Condition)

    @property
    def step(self) -> int:
        return self.attempt.step

    @property
    def number(self) -> int:
        """Counts this job's saves, from 1."""
        return self.attempt.number

    @property
    def is_at_rest(self) -> bool:
        """Whether no thread and no agent is at work on it, so that its buffer may be used again."""
        has_ended = self.status in (SaveStatus.IN_MEMORY, SaveStatus.COMMITTED, SaveStatus.FAILED)
        return has_ended and not self.is_being_secured

    def move_to(self, status: SaveStatus) -> None:
        with self._changed:
            self.status = status
            self._changed.notify_all()

    def wait_until_staged(self) -> None:
        """Wait for the end of the copy, which may have failed."""
        with self._changed:
            self._changed.wait_for(lambda: self.status is not SaveStatus.STAGING)

    def end_securing(self) -> None:
        with self._changed:
            self.is_being_secured = False
            self._changed.notify_all()

    def wait_until_at_rest(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.is_at_rest, timeout)

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        """Keep a failure of the block in `error`, and go on. An interrupt is kept too, and then raised."""
        try:
            yield
        except Exception as error:
            self.error = error
        except BaseException:
            self.error = CheckpointError(f"The save of step {self.step} was interrupted.")
            raise

    def succeed(self, info: CheckpointInfo) -> None:
        self.move_to(SaveStatus.COMMITTED if self.durable else SaveStatus.IN_MEMORY)
        self.future.set_result(info)

    def fail(self, error: CheckpointError) -> None:
        self.move_to(SaveStatus.FAILED)
        self.future.set_exception(error)

    def make_durable(self) -> None:
        """Turn a snapshot into a save to storage. The future that the user holds has ended, and stays so."""
        self.durable = True
        self.error = None
        self.future = SaveFuture()
        self.move_to(SaveStatus.WRITING)
