"""A part is what one rank has staged for one save: its stream, and a record that describes the stream."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext

from msgspec import MsgspecError, Struct, msgpack

from ckptio.backends.contract import Stream
from ckptio.errors import CorruptError
from ckptio.format.names import Attempt
from ckptio.format.records import Pieces, digest
from ckptio.store.commit import Lineage, PendingCommit
from ckptio.store.read.nearer import MEMORY
from ckptio.store.read.reader import MemoryRange
from ckptio.store.write.sections import WritePlan


class PartSummary(Struct, frozen=True, kw_only=True):
    """What it takes to choose among saves. It is small, since every node sends rank 0 those that it holds."""

    attempt: Attempt
    rank: int
    node: int
    """That of `rank` in the job that saved it, wherever this copy is."""
    node_size: int = 1
    """How many ranks that node had."""
    nodes: int = 1
    world_size: int
    size: int
    """Of the stream."""
    durable: bool
    """Whether it was meant for the storage."""
    is_replicated: bool = False
    """Whether it was meant to have replicas."""
    lineage: Lineage
    earlier_jobs: tuple[str, ...] = ()
    """The jobs that had marks in the run when this save's job began."""
    files_are_stream: bool = True
    """Whether the rank's stored files, laid end to end, are the stream."""
    diverged: bool = False
    record_digest: str = ""
    """Empty until the part is sealed."""
    record_size: int = 0


class PartRecord(Struct):
    """All of a part but its stream."""

    write_plan: WritePlan
    pending_commit: PendingCommit | None
    """In the part of rank 0."""
    pieces: Pieces | None = None
    """Where the pieces lie in the stream, unless the placement says just that."""
    crcs: list[int] = []
    """A CRC-32C for each block of the stream, once the part is sealed."""


class PartCopy(ABC):
    """One copy of a part, in some tier. It may be damaged, so whoever reads it checks it."""

    tier: str

    def __init__(self, summary: PartSummary) -> None:
        self.summary = summary

    @abstractmethod
    def encoded_record(self) -> bytes:
        """The record as it was sealed. Raises a `CheckpointError` if it cannot be read."""

    @abstractmethod
    def open(self, start: int, stop: int) -> AbstractContextManager[Stream]:
        """A range of the stream, as from `Backend.open`. Any thread may call it."""

    def record(self) -> PartRecord:
        """Raises `CorruptError` if it is damaged."""
        encoded = self.encoded_record()
        if digest(encoded) != self.summary.record_digest:
            raise CorruptError(f"The record of {self} does not match its digest.")
        try:
            return msgpack.decode(encoded, type=PartRecord)
        except MsgspecError as error:
            raise CorruptError(f"The record of {self} is malformed ({error}).") from None

    def __str__(self) -> str:
        summary = self.summary
        return f"the copy of rank {summary.rank}'s part of step {summary.attempt.step} ({self.tier})"


class MemoryCopy(PartCopy):
    """A part in a buffer of this node."""

    tier = MEMORY

    def __init__(self, summary: PartSummary, record: bytes, memory: memoryview) -> None:
        super().__init__(summary)
        self._record = record
        self._memory = memory[: summary.size]

    def encoded_record(self) -> bytes:
        return self._record

    def open(self, start: int, stop: int) -> AbstractContextManager[Stream]:
        return nullcontext(MemoryRange(self._memory[start:stop]))
