"""A save as one node's agent holds it."""

import os
import threading
import weakref
from dataclasses import dataclass, field

from ckptio.agent.buffers import mapped
from ckptio.format.names import Attempt
from ckptio.store.commit import Draft, Lineage
from ckptio.store.run import Run
from ckptio.store.write import Cargo, Lendable, publish_manifest, write_sections


class Staged:
    """A rank's buffer, mapped for reading."""

    def __init__(self, fd: int, size: int) -> None:
        self.fd, self.size = fd, size
        weakref.finalize(self, os.close, fd)
        self._memory = mapped(fd, size)

    def view(self, start: int, stop: int, room: memoryview) -> memoryview:
        return self._memory[start:stop]


@dataclass
class Save:
    attempt: Attempt
    durable: bool
    loads: dict[int, tuple[Cargo, Staged]] = field(default_factory=dict)
    draft: Draft | None = None
    lineage: Lineage = field(default_factory=Lineage)
    digest: str | None = None
    """Of the node's manifest, once that is published."""
    _lendable: Lendable = field(default_factory=dict)
    _writing: threading.Lock = field(default_factory=threading.Lock)

    def write(self, run: Run, node: int) -> str:
        """A rescue may ask while the write is under way, and then waits for it."""
        with self._writing:
            if self.digest is None:
                loads = [self.loads[rank] for rank in sorted(self.loads)]
                sections = write_sections(run, str(self.attempt), loads, self._lendable)
                self.digest = publish_manifest(run, str(self.attempt), node, sections)
            return self.digest

    def files(self, rank: int) -> dict[str, tuple[int, int]]:
        """The files that are one range of the rank's buffer, by path; or an incremental save's pieces."""
        if self.loads[rank][0].placement.incremental:
            return self._lendable[rank]() if rank in self._lendable else {}
        return {
            f"{self.attempt}/{outline.path}": part
            for outline in self.loads[rank][0].placement.files
            if len(outline.parts) == 1 and isinstance(part := outline.parts[0], tuple)
        }
