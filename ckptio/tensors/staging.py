"""Copy a rank's stream into the buffers that its agent reads."""

import os
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from ckptio.agent.buffers import Buffer, address_of
from ckptio.errors import StorageError
from ckptio.log import format_size, log
from ckptio.store.threads import in_parallel
from ckptio.tensors.stream import Stream, as_tensor, copy_tensor

_TASK = 8 << 20
_DEFER_FROM = 32 << 20


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _holders(tensor: Tensor) -> tuple[int, int]:
    return torch._C._storage_Use_Count(storage_id(tensor)), tensor._use_count()  # type: ignore[attr-defined]


@cache
def _holders_of_a_new_tensor() -> tuple[int, int]:
    return _holders(torch.empty(1, device="cpu"))


def owns_its_memory(tensor: Tensor, known_holders: int = 0, views: Sequence[Tensor] = ()) -> bool:
    """Whether nothing else, such as a NumPy array or a DLPack capsule, can write to it behind torch's back.

    `views` are views of it that the caller knows of. Each holds both the tensor and its storage.
    """
    of_storage, of_tensor = _holders_of_a_new_tensor()
    if any(view._base is not tensor or _holders(view)[1] != of_tensor for view in views):
        return False
    return _holders(tensor) == (of_storage + len(views), of_tensor + known_holders + len(views))


class Staging:
    def __init__(self, ranks_on_node: int, timeout: float) -> None:
        self.buffers: list[Buffer] = []
        self._threads = min(max(len(os.sched_getaffinity(0)) // ranks_on_node, 1), 8)
        self._timeout = timeout
        self._pinned: dict[int, tuple[torch.device, int]] = {}
        self._sides: dict[torch.device, torch.cuda.Stream] = {}

    @property
    def size(self) -> int:
        return sum(len(buffer.memory) for buffer in self.buffers)

    def prepare(self, slots: int, size: int, stop: threading.Event) -> None:
        """Touch the pages ahead of the first save: a copy into new memory is ten times slower.

        Pinning waits for that save, since a CUDA call from this thread could break a graph's capture.
        """
        for slot in range(slots):
            self._reserve(slot, size).populate(stop)

    def copy(self, stream: Stream, slot: int, deferrable: Collection[int]) -> Callable[[], None] | None:
        """Copy the stream into a buffer, but for what can safely wait. Returns what copies that."""
        buffer = self._reserve(slot, stream.size)
        buffer.populate()
        memory = buffer.memory
        on_gpu = [device for device in stream.devices() if device.type == "cuda"]
        self._pin(slot, on_gpu[0] if on_gpu else None)
        if len(on_gpu) < len(stream.devices()):
            stream.await_devices()
        for device in on_gpu:
            if device not in self._sides:
                self._sides[device] = torch.cuda.Stream(device)
            # The copies see all that training has queued so far, and hold up nothing that it queues later.
            self._sides[device].wait_stream(torch.cuda.current_stream(device))
        late = _freeze(stream, deferrable)
        items = range(len(stream.tensors))
        self._copy(
            stream, [item for item in items if item not in late] if late else items, memory, self._threads
        )
        if not late:
            return None
        # Keep the clones alone, and only for as long as the copy takes.
        nothing = torch.empty(0, device="cpu")
        stream.tensors = [late.get(item, nothing) for item in items]
        waiting = list(late)

        def copy_the_rest() -> None:
            try:
                self._copy(stream, waiting, memory, max(self._threads // 2, 1))
            finally:
                stream.tensors.clear()

        return copy_the_rest

    def _copy(self, stream: Stream, items: Sequence[int], memory: memoryview, threads: int) -> None:
        edges, ranges, sides = stream.edges, list[list[int]](), set()
        try:
            for item in items:
                start, stop = edges[item], edges[item + 1]
                if not stream.addresses[item] and (side := self._sides.get(stream.tensors[item].device)):
                    sides.add(side)
                    tensor = stream.tensors[item].detach()
                    with torch.cuda.device(side.device), torch.cuda.stream(side):
                        copy_tensor(
                            as_tensor(memory[start:stop], tensor.dtype).view(tensor.shape), tensor, True
                        )
                elif ranges and ranges[-1][1] == start:
                    ranges[-1][1] = stop
                else:
                    ranges.append([start, stop])
            tasks = [
                (at, min(at + _TASK, stop)) for start, stop in ranges for at in range(start, stop, _TASK)
            ]

            def work(task: tuple[int, int]) -> None:
                stream.view(*task, memory[task[0] : task[1]])

            if threads > 1 and stream.size > _TASK:
                in_parallel(work, tasks, threads, self._timeout, "Copying the state")
            else:
                for task in tasks:
                    work(task)
        finally:
            for side in sides:
                side.synchronize()

    def _reserve(self, slot: int, size: int) -> Buffer:
        try:
            while len(self.buffers) <= slot:
                self.buffers.append(Buffer())
            if self.buffers[slot].would_resize(size):
                self._unpin(slot)
                self.buffers[slot].resize(size)
        except OSError as error:
            raise StorageError(
                f"Cannot make a staging buffer of {format_size(size)}: {error.strerror}."
            ) from error
        return self.buffers[slot]

    def _pin(self, slot: int, device: torch.device | None) -> None:
        memory = self.buffers[slot].memory
        if device is None or slot in self._pinned or not memory:
            return
        address = address_of(memory)
        with torch.cuda.device(device):
            if int(torch.cuda.cudart().cudaHostRegister(address, len(memory), 0)):
                address = 0
                log.warning("CUDA would not pin the staging buffer, so saves will copy more slowly.")
                with suppress(RuntimeError):  # Takes CUDA's pending error, which would hit the next kernel.
                    torch.ones(1, device=device)
        self._pinned[slot] = (device, address)

    def _unpin(self, slot: int) -> None:
        device, address = self._pinned.pop(slot, (None, 0))
        if address:
            with torch.cuda.device(device):
                torch.cuda.cudart().cudaHostUnregister(address)

    def keep(self, slots: int, discard: bool = False) -> None:
        """Give up all buffers but the first `slots`."""
        while len(self.buffers) > slots:
            self._unpin(len(self.buffers) - 1)
            self.buffers.pop().close(discard)


def _freeze(stream: Stream, deferrable: Collection[int]) -> dict[int, Tensor]:
    """Copy-on-write clones of the items that may be copied later.

    If anything writes to such a tensor while its clone lives, by any route that torch has, torch first moves
    the tensor to new memory. So the clone keeps the values of this moment, at the address that the stream
    has noted. Once the clone is gone, a write costs nothing.
    """
    items = (
        [at for at, tensor in enumerate(stream.tensors) if storage_id(tensor) in deferrable]
        if deferrable
        else []
    )
    clones = {}
    if sum(stream.edges[item + 1] - stream.edges[item] for item in items) >= _DEFER_FROM:
        for item in items:
            with suppress(
                RuntimeError
            ):  # Shared, pinned or foreign memory cannot be cloned, and goes at once.
                clones[item] = torch._lazy_clone(stream.tensors[item].detach())
    return clones
