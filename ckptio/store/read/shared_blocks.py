"""A reader for those who go through a checkpoint a window at a time.

A block is read whole, for its checksum. So one that lies across the edge of two windows would be read twice.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.read.reader import CheckpointReader, Range, ReadTask, copy_bytes
from ckptio.threads import in_parallel

_MOST_KEPT = 24
_MOST_PROMISED = 4
"""By one read. It has more edges only if it is spread over many ranks."""


class SharedBlocks:
    """The last few blocks of which a read wanted only a part. Any number of readers and threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks: OrderedDict[Hashable, Future[memoryview]] = OrderedDict()

    def find(self, key: Hashable) -> Future[memoryview] | None:
        """A block that another read has, or is about to have."""
        with self._lock:
            return self._blocks.get(key)

    def promise(self, key: Hashable, block: Future[memoryview]) -> None:
        with self._lock:
            self._blocks[key] = block
            if len(self._blocks) > _MOST_KEPT:
                self._blocks.popitem(last=False)

    def withdraw(self, key: Hashable) -> None:
        with self._lock:
            self._blocks.pop(key, None)


class _PartlyWanted(NamedTuple):
    """A block that some read gives whole, and the offsets in it that are wanted, each with its memory."""

    block: Future[memoryview]
    parts: list[tuple[int, memoryview]]


class SharingReader(CheckpointReader):
    """Keeps the blocks at the edges of a read for the reads beside it.

    Without `starts_threads` it reads on the caller's thread, which must then have a deadline of its own.
    """

    def __init__(self, checkpoint: Checkpoint, shared: SharedBlocks, starts_threads: bool = True) -> None:
        super().__init__(checkpoint)
        self._shared = shared
        self._starts_threads = starts_threads

    def read(self, ranges: Sequence[Range], owner: object = None) -> None:
        promised: dict[Hashable, tuple[Future[memoryview], memoryview]] = {}
        try:
            tasks, partly_wanted = self._plan(ranges, promised)
            self._run_all(tasks)
        except BaseException as error:
            for key, (block, _) in promised.items():
                self._shared.withdraw(key)
                block.set_exception(error)
            raise
        for block, room in promised.values():
            block.set_result(room)

        # Only now that its own promises are kept, so that no two reads wait for each other.
        for block, parts in partly_wanted:
            data = block.result()
            for offset, into in parts:
                copy_bytes(into, data[offset : offset + len(into)])

    def _plan(
        self, ranges: Sequence[Range], promised: dict[Hashable, tuple[Future[memoryview], memoryview]]
    ) -> tuple[list[ReadTask], list[_PartlyWanted]]:
        """What to read, and what to copy afterwards. The blocks that others may wait for go into `promised`."""
        tasks: list[ReadTask] = []
        partly_wanted: list[_PartlyWanted] = []
        for rank, blocks in self._by_block(ranges).items():
            edges = self.checkpoint.rank(rank).edges
            for number, parts in list(blocks.items()):
                size = edges[number + 1] - edges[number]
                if sum(len(into) for _, into in parts) >= size:
                    continue
                key = (self.checkpoint.commit.attempt, rank, number)
                if block := self._shared.find(key):
                    del blocks[number]
                    partly_wanted.append(_PartlyWanted(block, parts))
                elif len(promised) < _MOST_PROMISED:
                    block, room = promised[key] = Future(), np.empty(size, np.uint8).data
                    self._shared.promise(key, block)
                    blocks[number] = [(0, room)]
                    partly_wanted.append(_PartlyWanted(block, parts))
            tasks += self._tasks(rank, blocks)
        return tasks, partly_wanted

    def _run_all(self, tasks: Sequence[ReadTask]) -> None:
        if self._starts_threads:
            run = self.checkpoint.run
            in_parallel(self._run, tasks, run.backend.threads, run.timeout, f"Reading {self.checkpoint}")
        else:
            for task in tasks:
                self._run(task)
