"""Copy tensors after `save` has returned, with the values that they had at the call."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache
from typing import TypeGuard

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import Parameter

from ckptio.store.threads import in_parallel
from ckptio.tensors.flatten import is_dense
from ckptio.tensors.stream import Stream

_DEFER_FROM = 32 << 20


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _holders(tensor: Tensor) -> tuple[int, int]:
    return torch._C._storage_Use_Count(storage_id(tensor)), tensor._use_count()  # type: ignore[attr-defined]


@cache
def _holders_of_a_new_tensor() -> tuple[int, int]:
    return _holders(torch.empty(1, device="cpu"))


def can_wait(tensor: object, views: Sequence[Tensor] = ()) -> TypeGuard[Tensor]:
    """Whether it is in host memory, and nothing such as a NumPy array can write to it behind torch's back.

    `views` are views of it that the caller knows of. Each holds both the tensor and its storage.
    """
    if not isinstance(tensor, Tensor) or type(tensor) not in (Tensor, Parameter):
        return False
    if not (tensor.is_cpu and is_dense(tensor)) or (
        tensor.requires_grad and torch.is_inference_mode_enabled()
    ):
        return False
    edges = []
    if tensor.requires_grad and tensor.is_leaf:
        # The last step's graph may or may not hold the gradient's accumulator. With the edge, something does.
        with torch.enable_grad():
            edges.append(get_gradient_edge(tensor))
    of_storage, of_tensor = _holders_of_a_new_tensor()
    if any(view._base is not tensor or _holders(view)[1] != of_tensor for view in views):
        return False
    return _holders(tensor) == (of_storage + len(views), of_tensor + len(edges) + len(views))


def freeze(stream: Stream, deferrable: Collection[int]) -> dict[int, Tensor]:
    """Copy-on-write clones of the items that may be copied later.

    If anything writes to such a tensor while its clone lives, by any route that torch has, torch first moves
    the tensor to new memory. So the clone keeps the values of this moment, at the address that the stream
    has noted. Once the clone is gone, a write costs nothing.
    """
    sizes = {
        item: size
        for item, tensor in enumerate(stream.tensors if deferrable else ())
        if (size := stream.edges[item + 1] - stream.edges[item]) and storage_id(tensor) in deferrable
    }
    clones = {}
    if sum(sizes.values()) >= _DEFER_FROM:
        for item in sizes:
            # Shared, pinned or foreign memory cannot be cloned, and goes at once.
            with suppress(RuntimeError):
                clones[item] = torch._lazy_clone(stream.tensors[item].detach())
    return clones


class LateCopy:
    """Copies ranges of a frozen stream, from front to back. Half the threads rest until training waits."""

    def __init__(
        self, stream: Stream, ranges: Sequence[tuple[int, int]], memory: memoryview, threads: int
    ) -> None:
        self.start = ranges[0][0]
        """The buffer is complete up to here already."""
        self._stream, self._ranges, self._memory, self._threads = stream, ranges, memory, threads
        self._permits = threading.Semaphore(max(threads // 2, 1))

    def hurry(self) -> None:
        self._permits.release(self._threads)

    def run(self, timeout: float, advance: Callable[[int], None]) -> None:
        """`advance` is told how far the buffer is complete, and in the end the stream's size."""
        stream, waiting, lock = self._stream, deque(self._ranges), threading.Lock()
        unfinished, finished = deque(start for start, _ in self._ranges), set[int]()

        def work(_: object) -> None:
            with self._permits:  # A resting thread holds no range, which would keep the front from moving.
                start, stop = waiting.popleft()
                stream.view(start, stop, self._memory[start:stop])
            with lock:
                finished.add(start)
                if start == unfinished[0]:
                    while unfinished and unfinished[0] in finished:
                        unfinished.popleft()
                    advance(unfinished[0] if unfinished else stream.size)

        in_parallel(work, self._ranges, self._threads, timeout, "Copying the state")

    def release(self) -> None:
        """Drop the clones, so that a write to their tensors costs nothing again."""
        self._stream.tensors.clear()
        self._memory = memoryview(b"")
