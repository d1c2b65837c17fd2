"""Cast and average tensors, a batch of elements at a time.

NumPy widens and adds, on the thread that has read the batch. torch rounds, so that a cast is torch's own.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from queue import LifoQueue
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ckptio.backends.buffers import aligned
from ckptio.convert.exports.layout import ExportTensor, WantedBytes
from ckptio.errors import ConfigError
from ckptio.format.dtypes import ITEM_SIZE
from ckptio.store.read.arrays import as_numbers
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.read.shared_blocks import SharedBlocks, SharingReader
from ckptio.store.read.whole import fill
from ckptio.tensors.flatten import DTYPES
from ckptio.threads import in_parallel

BATCH = 1 << 20
"""How many numbers are converted at a time."""
_BATCHES_AT_ONCE = 8
_ROUNDED_AT_ONCE = 1 << 15
"""For more, torch would give each thread here a team of threads, as large as that of the training."""
_PARTS_OF = {
    "complex32": "float16",
    "bcomplex32": "bfloat16",
    "complex64": "float32",
    "complex128": "float64",
}
"""A complex element counts as two numbers."""


class _Span(NamedTuple):
    """Consecutive elements of a tensor, and the memory that is to hold them in the end."""

    tensor: ExportTensor
    first: int
    length: int
    into: memoryview


class _Workspace:
    """The memory for one batch. It costs nothing until it is touched."""

    def __init__(self) -> None:
        self.stored = aligned(BATCH * 8)
        self.widened = np.frombuffer(aligned(BATCH * 4), np.uint32)
        self.total = np.frombuffer(aligned(BATCH * 8), np.float64)


class TensorConverter:
    """Computes the bytes of tensors that are cast or averaged. Several threads may use it at once.

    Its memory is the same for any number of checkpoints, since each is added to a total as soon as it is read.
    """

    def __init__(self, checkpoints: Sequence[Checkpoint]) -> None:
        shared = SharedBlocks()
        self._readers = [SharingReader(each, shared, starts_threads=False) for each in checkpoints]
        self._newest = checkpoints[0]
        self._free_workspaces: LifoQueue[_Workspace] = LifoQueue()
        for _ in range(_BATCHES_AT_ONCE):
            self._free_workspaces.put(_Workspace())

    def fill(self, wanted: Sequence[WantedBytes]) -> None:
        """Fill each room with a tensor's converted bytes."""
        batches = list(_in_batches(wanted))
        timeout = self._newest.run.timeout
        in_parallel(self._convert, batches, _BATCHES_AT_ONCE, timeout, f"Reading {self._newest}")

    def _convert(self, batch: list[_Span]) -> None:
        workspace = self._free_workspaces.get()
        try:
            is_average = len(batch[0].tensor.sources) > 1
            with np.errstate(all="ignore"):  # Infinities and NaNs go through in silence, as in torch.
                numbers = self._mean(batch, workspace) if is_average else self._read(batch, 0, workspace)
                _round_into_place(batch, numbers)
        finally:
            self._free_workspaces.put(workspace)

    def _read(self, batch: list[_Span], source: int, workspace: _Workspace) -> NDArray[Any]:
        """The batch's numbers in one of the checkpoints, end to end, in a type that holds them exactly."""
        dtype = batch[0].tensor.sources[source].copy.dtype
        item_size = ITEM_SIZE[dtype]
        edges = [0, *accumulate(span.length * item_size for span in batch)]
        wanted = [
            (span.tensor.sources[source], span.first * item_size, workspace.stored[start:stop])
            for span, (start, stop) in zip(batch, pairwise(edges), strict=True)
        ]
        fill(self._readers[source], wanted)
        raw = np.frombuffer(workspace.stored[: edges[-1]], np.uint8)
        numbers = as_numbers(raw, _PARTS_OF.get(dtype, dtype), workspace.widened)
        assert numbers is not None
        return numbers

    def _mean(self, batch: list[_Span], workspace: _Workspace) -> NDArray[np.float64]:
        """The mean in float64, where a narrower value that is the same in all checkpoints comes out unchanged."""
        sources = batch[0].tensor.sources
        # Only float64 itself can overflow the sum. Scaling by a power of two prevents that, and loses no digit.
        may_overflow = any(source.copy.dtype in ("float64", "complex128") for source in sources)
        scale = 0.5 ** len(sources).bit_length() if may_overflow else 1
        for source in range(len(sources)):
            numbers = self._read(batch, source, workspace)
            if may_overflow:
                numbers = np.multiply(numbers, scale, dtype=np.float64)
            total = workspace.total[: len(numbers)]
            if source == 0:
                total[:] = numbers
            else:
                total += numbers
        total /= len(sources) * scale
        return total


def _in_batches(wanted: Sequence[WantedBytes]) -> Iterator[list[_Span]]:
    """Cut up large tensors, and gather small ones. The spans of a batch agree in all their dtypes."""
    open_batches: dict[tuple[str, ...], list[_Span]] = defaultdict(list)
    used: dict[tuple[str, ...], int] = defaultdict(int)
    for tensor, start, room in wanted:
        dtypes = (tensor.dtype, *(source.copy.dtype for source in tensor.sources))
        item_size = ITEM_SIZE[tensor.dtype]
        most = BATCH // 2 if tensor.dtype in _PARTS_OF else BATCH
        first = start // item_size
        while room:
            count = min(len(room) // item_size, most - used[dtypes])
            open_batches[dtypes].append(_Span(tensor, first, count, room[: count * item_size]))
            first += count
            room = room[count * item_size :]
            used[dtypes] += count
            if used[dtypes] == most:
                del used[dtypes]
                yield open_batches.pop(dtypes)
    yield from open_batches.values()


def _round_into_place(batch: list[_Span], numbers: NDArray[Any]) -> None:
    tensor = batch[0].tensor
    dtype = DTYPES[_PARTS_OF.get(tensor.dtype, tensor.dtype)]
    largest = torch.finfo(dtype).max
    # A quick test, which a NaN or an infinity fails too.
    all_fit = not tensor.may_overflow or (
        -largest <= float(numbers.min()) and float(numbers.max()) <= largest
    )
    for span in batch:
        result = torch.frombuffer(span.into, dtype=dtype)
        own, numbers = numbers[: len(result)], numbers[len(result) :]
        if not all_fit:
            check_range(span.tensor.name, own, dtype)
        parts = torch.from_numpy(own).split(_ROUNDED_AT_ONCE)
        for into, part in zip(result.split(_ROUNDED_AT_ONCE), parts, strict=True):
            into.copy_(part)


def check_range(name: str, numbers: NDArray[Any], dtype: torch.dtype) -> None:
    """Raise if a finite number is too large for `dtype`."""
    limits = torch.finfo(dtype)
    finite = numbers[np.isfinite(numbers)]
    if not finite.size:
        return
    extreme = max(float(finite.min()), float(finite.max()), key=abs)
    rounded = torch.tensor(extreme, dtype=torch.float64, device="cpu").to(dtype).item()
    # A cast to a type that has no infinity may give its largest number instead.
    if not np.isfinite(rounded) or abs(extreme) > limits.max * (1 + limits.eps / 2):
        raise ConfigError(
            f"{name!r} holds {extreme:.7g}, which is too large for {dtype}, whose largest number is "
            f"{limits.max:.7g}. Choose a wider --dtype, or leave the tensor out with --key."
        )
