"""Cast and average tensors, a batch of elements at a time. torch does the arithmetic, so a cast is torch's own."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from queue import LifoQueue
from typing import NamedTuple

import torch
from torch import Tensor

from ckptio.backends.buffers import aligned
from ckptio.convert.exports.layout import ExportTensor, WantedBytes
from ckptio.errors import ConfigError, StateMismatchError
from ckptio.format.dtypes import ITEM_SIZE
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.read.reader import CheckpointReader
from ckptio.store.read.whole import fill
from ckptio.tensors.flatten import DTYPES
from ckptio.threads import in_parallel

BATCH = 2 << 20
"""How many numbers are converted at a time."""
_BATCHES_AT_ONCE = 4
_WIDENED_AT_ONCE = 1 << 17  # So many stay in the processor's cache until they have been added.


class _Span(NamedTuple):
    """Consecutive elements of a tensor, and the memory that is to hold them in the end."""

    tensor: ExportTensor
    first: int
    length: int
    into: memoryview


class _Workspace:
    """The memory for one batch. It costs nothing until it is touched.

    It holds no tensor: one that was made in the caller's `inference_mode` could not be changed by another thread.
    """

    def __init__(self) -> None:
        self.stored = aligned(BATCH * 8)
        self.total = aligned(BATCH * 8)
        self.widened = aligned(_WIDENED_AT_ONCE * 8)


class TensorConverter:
    """Computes the bytes of tensors that are cast or averaged. Several threads may use it at once.

    Its memory is the same for any number of checkpoints, since each is added to a total as soon as it is read.
    """

    def __init__(self, checkpoints: Sequence[Checkpoint]) -> None:
        self._readers = [CheckpointReader(checkpoint) for checkpoint in checkpoints]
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
            numbers = self._mean(batch, workspace) if is_average else self._read(batch, 0, workspace)
            _round_into_place(batch, numbers)
        finally:
            self._free_workspaces.put(workspace)

    def _read(self, batch: list[_Span], source: int, workspace: _Workspace) -> Tensor:
        """The batch's numbers in one of the checkpoints, end to end."""
        dtype = batch[0].tensor.sources[source].copy.dtype
        item_size = ITEM_SIZE[dtype]
        edges = [0, *accumulate(span.length * item_size for span in batch)]
        wanted = [
            (span.tensor.sources[source], span.first * item_size, workspace.stored[start:stop])
            for span, (start, stop) in zip(batch, pairwise(edges), strict=True)
        ]
        fill(self._readers[source], wanted)
        return _as_numbers(workspace.stored[: edges[-1]], dtype)

    def _mean(self, batch: list[_Span], workspace: _Workspace) -> Tensor:
        """The mean in float64, where a narrower value that is the same in all checkpoints comes out unchanged."""
        count = len(self._readers)
        scale = (
            0.5 ** count.bit_length()
        )  # A power of two loses no digit, and keeps the sum from overflowing.
        room = _as_numbers(workspace.widened, "float64")
        for source in range(count):
            numbers = self._read(batch, source, workspace)
            total = _as_numbers(workspace.total, "float64")[: len(numbers)]
            for part, subtotal in zip(
                numbers.split(_WIDENED_AT_ONCE), total.split(_WIDENED_AT_ONCE), strict=True
            ):
                widened = room[: len(part)].copy_(part)
                if source == 0:
                    torch.mul(widened, scale, out=subtotal)
                else:
                    subtotal.add_(widened, alpha=scale)
        return total.div_(count * scale)


def _in_batches(wanted: Sequence[WantedBytes]) -> Iterator[list[_Span]]:
    """Cut up large tensors, and gather small ones. The spans of a batch agree in all their dtypes."""
    open_batches: dict[tuple[str, ...], list[_Span]] = defaultdict(list)
    used: dict[tuple[str, ...], int] = defaultdict(int)
    for tensor, start, room in wanted:
        dtypes = (tensor.dtype, *(source.copy.dtype for source in tensor.sources))
        item_size = ITEM_SIZE[tensor.dtype]
        most = BATCH // 2 if _torch_dtype(tensor.dtype).is_complex else BATCH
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


def _round_into_place(batch: list[_Span], numbers: Tensor) -> None:
    results = [_as_numbers(span.into, span.tensor.dtype) for span in batch]
    all_fit = _surely_fit(numbers, results[0].dtype)
    parts = numbers.split([len(result) for result in results])
    for span, part, result in zip(batch, parts, results, strict=True):
        if not all_fit:
            check_range(span.tensor.name, part, result.dtype)
        result.copy_(part)


def _surely_fit(numbers: Tensor, dtype: torch.dtype) -> bool:
    """A quick test, which a NaN or an infinity fails too."""
    largest = torch.finfo(dtype).max
    if torch.finfo(numbers.dtype).max <= largest:
        return True
    if numbers.dtype.itemsize == 1:  # torch cannot compare these.
        return False
    low, high = torch.aminmax(numbers)
    return bool(-largest <= low.item() and high.item() <= largest)


def check_range(name: str, numbers: Tensor, dtype: torch.dtype) -> None:
    """Raise if a finite number is too large for `dtype`."""
    limits = torch.finfo(dtype)
    for part in numbers.reshape(-1).split(_WIDENED_AT_ONCE):
        before = part.double()
        after = part.to(dtype).double()
        # A cast to a type that has no infinity may give its largest number instead.
        is_lost = ~after.isfinite() | (before.abs() > limits.max * (1 + limits.eps / 2))
        too_large = before[is_lost & before.isfinite()]
        if len(too_large):
            raise ConfigError(
                f"{name!r} holds {too_large[0].item():.7g}, which is too large for {dtype}, whose largest number is "
                f"{limits.max:.7g}. Choose a wider --dtype, or leave the tensor out with --key."
            )


def _as_numbers(memory: memoryview, dtype: str) -> Tensor:
    """The same memory as real numbers. A complex element is two."""
    return torch.frombuffer(memory, dtype=_torch_dtype(dtype).to_real())


def _torch_dtype(name: str) -> torch.dtype:
    if name not in DTYPES:
        raise StateMismatchError(f"The export needs the dtype {name}, which this torch lacks.")
    return DTYPES[name]
