"""The saves that one node's agent holds: the parts of its own ranks, and replicas of other nodes' parts."""

import os
import threading
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from ckptio.agent.buffers import mapped
from ckptio.errors import CoordinationError, CorruptError
from ckptio.format.names import Attempt
from ckptio.format.records import BLOCK, digest
from ckptio.store.run import Run
from ckptio.store.write.divergence import FloatSpan, has_diverged
from ckptio.store.write.files import checksums
from ckptio.store.write.manifests import Published, publish_node
from ckptio.store.write.sections import write_sections
from ckptio.threads import in_parallel
from ckptio.tiers.parts import MemoryCopy, PartRecord, PartSummary

_SCAN_TASK = 32 * BLOCK
_MOST_SCAN_THREADS = 8


class MappedBuffer:
    """A rank's buffer, mapped for reading. It owns the descriptor."""

    def __init__(self, fd: int, size: int) -> None:
        self.fd = fd
        self.size = size
        weakref.finalize(self, os.close, fd)
        self.memory = mapped(fd, size)


class ArrivingStream:
    """A rank's stream in its buffer, which the rank may still be filling.

    The threads that write files read it through `view`, and so stay behind the copy. The rank's thread in the agent
    reports the copy's progress.
    """

    def __init__(self, buffer: MappedBuffer, ready: int | None) -> None:
        self.buffer = buffer
        self._ready = ready
        """How many bytes have been copied. `None` once all have."""
        self._failure: str | None = None
        self._changed = threading.Condition()

    @property
    def complete(self) -> bool:
        return self._ready is None

    def advance(self, ready: int | None) -> None:
        with self._changed:
            self._ready = ready
            self._changed.notify_all()

    def cut_off(self, reason: str) -> None:
        """End the write that reads it: `view` raises from now on."""
        with self._changed:
            self._failure = reason
            self._changed.notify_all()

    def view(self, start: int, stop: int, room: memoryview) -> memoryview:
        """A range of the stream, once it has arrived."""
        with self._changed:  # The writer that calls this has the deadline.
            self._changed.wait_for(lambda: self._failure or self._ready is None or stop <= self._ready)
            if self._failure:
                raise CoordinationError(self._failure)
        return self.buffer.memory[start:stop]


class _Scan(NamedTuple):
    crcs: list[int]
    diverged: bool


def _scan(data: memoryview, trained: list[FloatSpan], timeout: float) -> _Scan:
    """Compute the checksums and look for NaN, each while a block is in the CPU's cache."""

    def scan_from(first: int) -> _Scan:
        crcs: list[int] = []
        diverged = False
        for start in range(first, min(first + _SCAN_TASK, len(data)), BLOCK):
            block = data[start : start + BLOCK]
            crcs += checksums(block)
            diverged = diverged or has_diverged(trained, block, start)
        return _Scan(crcs, diverged)

    threads = min(len(os.sched_getaffinity(0)), _MOST_SCAN_THREADS)
    scans = in_parallel(scan_from, range(0, len(data), _SCAN_TASK), threads, timeout, "Checking a snapshot")
    return _Scan([crc for scan in scans for crc in scan.crcs], any(scan.diverged for scan in scans))


class HeldPart:
    """A part in a buffer. It is *sealed* once its record has the checksums, and it may then be copied."""

    def __init__(self, summary: PartSummary, record: PartRecord, stream: ArrivingStream) -> None:
        self.summary = summary
        self.record = record
        self.stream = stream
        self.encoded_record = b""
        """Empty until it is sealed."""
        self._sealing = threading.Lock()

    @classmethod
    def replica(cls, summary: PartSummary, record: bytes, buffer: MappedBuffer) -> "HeldPart":
        """A part that another node has sealed. Raises `CorruptError` if its record was damaged on its way."""
        copy = MemoryCopy(summary, record, buffer.memory)
        part = cls(summary, copy.record(), ArrivingStream(buffer, ready=None))
        part.encoded_record = record
        return part

    def check(self, timeout: float) -> None:
        """Raise `CorruptError` if a replica's stream was damaged on its way."""
        summary = self.summary
        if _scan(self.data, [], timeout).crcs != self.record.crcs:
            raise CorruptError(
                f"Rank {summary.rank}'s part of step {summary.attempt.step} was damaged on its way to its partner."
            )

    @property
    def data(self) -> memoryview:
        return self.stream.buffer.memory[: self.summary.size]

    def seal(self, timeout: float) -> None:
        """Once the stream is complete. Only the first call does anything."""
        with self._sealing:
            if self.encoded_record:
                return
            crcs, diverged = _scan(self.data, self.record.write_plan.trained, timeout)
            self.encoded_record = encoded = msgpack.encode(replace(self.record, crcs=crcs))
            self.summary = replace(
                self.summary, diverged=diverged, record_digest=digest(encoded), record_size=len(encoded)
            )

    def as_copy(self) -> MemoryCopy:
        with self._sealing:
            return MemoryCopy(self.summary, self.encoded_record, self.data)


@dataclass
class NodeSave:
    """The parts of one save that the ranks of a node have handed over, and the node's write of them."""

    attempt: Attempt
    durable: bool
    """False for a snapshot, which is written only on request or after a crash."""
    parts: dict[int, HeldPart] = field(default_factory=dict)
    """By rank."""
    manifest: Published | None = None
    """The node's, once it has been written."""
    _why_stopped: str | None = None
    _writing: threading.Lock = field(default_factory=threading.Lock)

    def begin_write(self) -> None:
        """From now until `end_write`, `await_write` waits."""
        self._writing.acquire()

    def write(self, run: Run, node: int) -> Published:
        """Write the node's files and its manifest."""
        parts = [(part.record.write_plan, part.stream) for _, part in sorted(dict(self.parts).items())]
        self._raise_if_stopped()  # A part may be missing.
        sections = write_sections(run, str(self.attempt), parts)
        self._raise_if_stopped()  # A buffer may have been overwritten while its last bytes were on their way.
        self.manifest = publish_node(run, str(self.attempt), node, sections)
        return self.manifest

    def end_write(self) -> None:
        self._writing.release()

    def await_write(self) -> None:
        """Wait for a write that is under way."""
        with self._writing:
            pass

    def stop_writing(self, reason: str) -> None:
        self._why_stopped = reason
        for part in list(self.parts.values()):
            part.stream.cut_off(reason)

    def _raise_if_stopped(self) -> None:
        if self._why_stopped:
            raise CoordinationError(self._why_stopped)
