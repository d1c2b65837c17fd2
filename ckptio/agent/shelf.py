"""The agent's books: which buffer holds which part of which save."""

import os
import threading
from collections.abc import Container
from typing import NamedTuple

from ckptio.agent import protocol
from ckptio.agent.saves import ArrivingStream, HeldPart, MappedBuffer, NodeSave


class _Slot(NamedTuple):
    """One of the buffers for a rank's parts. That rank may be on another node."""

    rank: int
    number: int


class Shelf:
    """All that an agent holds. Any thread may call any method, and none waits for more than the lock."""

    def __init__(self, ranks: list[int]) -> None:
        self.done_up_to = 0
        """No save up to this number is to be rescued."""
        self._ranks = ranks
        self._lock = threading.RLock()
        self._buffers: dict[_Slot, MappedBuffer] = {}
        self._parts: dict[_Slot, HeldPart] = {}
        self._saves: dict[int, NodeSave] = {}
        """Those that a rank of this node has a part of, by number."""
        self._failed: set[int] = set()

    @property
    def memory(self) -> int:
        with self._lock:
            return sum(buffer.size for buffer in self._buffers.values())

    def save(self, number: int) -> NodeSave | None:
        return self._saves.get(number)

    def saves(self) -> list[NodeSave]:
        with self._lock:
            return list(self._saves.values())

    def is_handed_over(self, save: NodeSave) -> bool:
        """Whether every rank of the node has handed its part over, though some may still be copying."""
        return len(save.parts) == len(self._ranks)

    def whole_steps(self) -> list[int]:
        """The steps of the saves that every rank of the node has copied to the end."""
        with self._lock:
            return sorted(
                save.attempt.step
                for save in self._saves.values()
                if sum(part.stream.complete for part in save.parts.values()) == len(self._ranks)
            )

    def complete_parts(self) -> list[HeldPart]:
        """The node's own and the replicas."""
        with self._lock:
            return [part for part in self._parts.values() if part.stream.complete]

    def map_buffer(self, rank: int, slot: int, fd: int, size: int) -> MappedBuffer:
        """Take over a buffer's descriptor."""
        with self._lock:
            known = self._buffers.get(_Slot(rank, slot))
            if known and known.size == size:
                os.close(fd)  # Mapping it anew would cost a page fault for all of it, at every save.
            else:
                self._buffers[_Slot(rank, slot)] = MappedBuffer(fd, size)
            return self._buffers[_Slot(rank, slot)]

    def add_own(self, handover: protocol.Handover, fd: int) -> NodeSave:
        """Add a rank's part to its save."""
        summary = handover.summary
        buffer = self.map_buffer(summary.rank, handover.slot, fd, handover.size)
        part = HeldPart(summary, handover.record, ArrivingStream(buffer, handover.ready))
        with self._lock:
            self._parts[_Slot(summary.rank, handover.slot)] = part
            save = self._saves.setdefault(summary.attempt.number, NodeSave(summary.attempt, summary.durable))
            save.parts[summary.rank] = part
            return save

    def add_replica(self, slot: int, part: HeldPart) -> None:
        with self._lock:
            self._parts[_Slot(part.summary.rank, slot)] = part

    def holds(self, part: HeldPart) -> bool:
        """False once it is forgotten. Its buffer may have been overwritten since."""
        with self._lock:
            return part in self._parts.values()

    def note_failure(self, number: int) -> None:
        """The ranks have heard that a save's write has failed, so they may sweep its folder."""
        with self._lock:
            self._failed = {*self._failed.intersection(self._saves), number}

    def may_have_failed(self, number: int) -> bool:
        """Of a save that is only on the disk, nothing is known."""
        with self._lock:
            return number in self._failed or number not in self._saves

    def discard(self, part: HeldPart) -> None:
        """Forget a replica, unless another part has taken its buffer."""
        with self._lock:
            self._parts = {slot: other for slot, other in self._parts.items() if other is not part}

    def vacate(self, rank: int, slot: int, *, gone: bool) -> None:
        """Forget the part in a buffer, and with `gone` the buffer too."""
        with self._lock:
            if gone:
                self._buffers.pop(_Slot(rank, slot), None)
            part = self._parts.pop(_Slot(rank, slot), None)
            save = part and self._saves.get(part.summary.attempt.number)
            if save and rank in save.parts:
                save.stop_writing("The save was given up.")
                del save.parts[rank]
                if not save.parts:
                    del self._saves[save.attempt.number]

    def forget(self, numbers: Container[int]) -> None:
        """Forget all parts of these saves. Their buffers will be used again."""
        with self._lock:
            for slot, part in list(self._parts.items()):
                if part.summary.attempt.number in numbers:
                    self.vacate(*slot, gone=False)

    def keep_only(self, numbers: Container[int]) -> None:
        """Free every buffer that holds no part of these saves."""
        with self._lock:
            for slot in list(self._buffers):
                part = self._parts.get(slot)
                if not (part and part.summary.attempt.number in numbers):
                    self.vacate(*slot, gone=True)
