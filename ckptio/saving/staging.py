"""Copy a rank's stream into the buffers that its agent reads."""

import os
import threading
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from functools import cache

import torch

from ckptio._compat.copy_on_write import CopyOnWriteStorages
from ckptio.device.pinning import can_pin
from ckptio.errors import StorageError
from ckptio.saving.device_copy import DeviceCopy
from ckptio.saving.late_staging import LateStaging
from ckptio.saving.staging_buffer import StagingBuffer
from ckptio.tensors.gathering import Chunk, by_device, download, items_in
from ckptio.tensors.late_copy import LateCopy, freeze
from ckptio.tensors.stream import TensorStream
from ckptio.threads import in_parallel

_TASK = 8 << 20
"""The bytes that a thread copies in one go."""
_MOST_THREADS = 8


class Staging:
    """A rank's staging buffers, one for each slot, and the copy of a stream into one of them.

    It has no lock. Preparing may run on another thread, but must have ended before any other call.
    """

    def __init__(self, ranks_on_node: int, timeout: float, *, late: bool) -> None:
        """Without `late`, everything is copied at once."""
        self.buffers: list[StagingBuffer] = []
        cores_per_rank = len(os.sched_getaffinity(0)) // ranks_on_node
        self._threads = min(max(cores_per_rank, 1), _MOST_THREADS)
        self._timeout = timeout
        self._late = late

    @property
    def size(self) -> int:
        return sum(len(buffer.memory) for buffer in self.buffers)

    @property
    def can_clone(self) -> bool:
        """Whether a GPU's tensors are copied late where there is room."""
        return self._late and not any(buffer.was_refused for buffer in self.buffers)

    def prepare(self, slots: int, size: int, devices: Sequence[torch.device], stop: threading.Event) -> None:
        """Touch and pin the pages ahead of the first save. Each takes several times as long as the copy itself."""
        for slot in range(slots):
            self.prepare_one(slot, size, devices, stop)

    def prepare_one(
        self, slot: int, size: int, devices: Iterable[torch.device], stop: threading.Event
    ) -> None:
        self._buffer(slot).make_ready(size, next(filter(can_pin, devices), None), stop)

    def copy(
        self,
        stream: TensorStream,
        slot: int,
        deferrable: Collection[int],
        storages: CopyOnWriteStorages,
        find_quiet: Callable[[], Container[int]],
    ) -> LateStaging:
        """Copy the stream into a buffer, but for what can safely wait. Returns what finishes that."""
        runs_on = _runs_by_device(stream)
        host_runs = runs_on.pop(torch.device("cpu"), [])
        buffer = self._buffer(slot)
        buffer.make_ready(stream.size, next(filter(can_pin, runs_on), None))

        # The devices work while the host copies its own tensors.
        on_devices = self._start_devices(stream, runs_on, buffer, cache(find_quiet))
        clones = freeze(stream, deferrable, storages) if self._late else {}
        self._copy_ranges(stream, _ranges_left(stream, host_runs, clones), buffer.memory)
        for device_copy in on_devices:
            device_copy.finish()

        on_host = None
        if clones:
            stream.keep_only(clones)  # And those only for as long as the copy takes.
            on_host = LateCopy(stream, _ranges(stream, clones), buffer.memory, self._threads)
        return LateStaging(stream.size, on_host, on_devices)

    def keep(self, slots: int, discard: bool = False) -> None:
        """Give up all buffers but the first `slots`."""
        while len(self.buffers) > slots:
            self.buffers.pop().close(discard)

    def _start_devices(
        self,
        stream: TensorStream,
        runs_on: dict[torch.device, list[Chunk]],
        buffer: StagingBuffer,
        find_quiet: Callable[[], Container[int]],
    ) -> list[DeviceCopy]:
        """Queue the devices' copies. Where the buffer is not pinned for a device, do them."""
        queued = []
        for device, runs in runs_on.items():
            if can_pin(device) and buffer.is_pinned:
                queued.append(DeviceCopy(stream, runs, buffer))
                queued[-1].start(late=self._late, find_quiet=find_quiet)
                continue
            for run in runs:
                download(stream, run, buffer.memory[run.start : run.stop], is_pinned=False)
        return queued

    def _copy_ranges(self, stream: TensorStream, ranges: list[tuple[int, int]], memory: memoryview) -> None:
        def copy_range(bounds: tuple[int, int]) -> None:
            start, stop = bounds
            stream.view(start, stop, memory[start:stop])

        if self._threads > 1 and sum(stop - start for start, stop in ranges) > _TASK:
            in_parallel(copy_range, ranges, self._threads, self._timeout, "Copying the state")
        else:
            for bounds in ranges:
                copy_range(bounds)

    def _buffer(self, slot: int) -> StagingBuffer:
        try:
            while len(self.buffers) <= slot:
                self.buffers.append(StagingBuffer())
        except OSError as error:
            raise StorageError(f"Cannot make a staging buffer: {error.strerror}.") from error
        return self.buffers[slot]


def _runs_by_device(stream: TensorStream) -> dict[torch.device, list[Chunk]]:
    runs_on: dict[torch.device, list[Chunk]] = {}
    for run in by_device(stream, 0, stream.size):
        runs_on.setdefault(run.device, []).append(run)
    return runs_on


def _ranges_left(
    stream: TensorStream, runs: list[Chunk], late_items: Collection[int]
) -> list[tuple[int, int]]:
    """The tasks that copy these runs, but for some items."""
    if not late_items:
        return [task for run in runs for task in _tasks(run.start, run.stop)]
    items = [item for run in runs for item in items_in(stream, run.start, run.stop) if item not in late_items]
    return _ranges(stream, items)


def _ranges(stream: TensorStream, items: Collection[int]) -> list[tuple[int, int]]:
    """The start and stop of the items' bytes, joined where they touch and cut into tasks of about one size."""
    edges = stream.edges
    starts: list[int] = []
    stops: list[int] = []
    for item in items:
        if stops and stops[-1] == edges[item]:
            stops[-1] = edges[item + 1]
        else:
            starts.append(edges[item])
            stops.append(edges[item + 1])
    return [task for start, stop in zip(starts, stops, strict=True) for task in _tasks(start, stop)]


def _tasks(start: int, stop: int) -> list[tuple[int, int]]:
    return [(first, min(first + _TASK, stop)) for first in range(start, stop, _TASK)]
