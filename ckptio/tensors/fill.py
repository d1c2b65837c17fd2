"""Fill live tensors from a checkpoint, reading only the ranges that they need."""

from collections.abc import Iterable, Iterator
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ckptio.backends.buffers import aligned
from ckptio.errors import StateMismatchError
from ckptio.format.dtypes import ITEM_SIZE
from ckptio.format.records import BLOCK, Copy
from ckptio.format.regions import Region, slices, span, split, strides
from ckptio.store.checkpoint import Checkpoint, Located
from ckptio.store.read import Range, Reader
from ckptio.tensors.flatten import DTYPES
from ckptio.tensors.shards import Leaf, Sharded
from ckptio.tensors.stream import Stream, as_tensor, copy_tensor, host_address, memory_at

_WINDOW = 128 << 20
_LARGEST_DETOUR = 16 << 20
_STRIP = 128


class _Detour(NamedTuple):
    """Bytes that go through a buffer, on their way to another device, other strides or another dtype."""

    rank: int
    offset: int
    size: int
    dtype: torch.dtype
    strides: tuple[int, ...]
    into: Tensor


class Want(NamedTuple):
    """A live tensor, and the region of a stored one that belongs in it."""

    name: str
    copy: Copy
    region: Region
    tensor: Tensor


class Filler:
    """`want` only takes note. No tensor changes before `run`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.wants: list[Want] = []
        self._checkpoint = checkpoint

    def want(self, name: str, copy: Copy, target: Leaf) -> None:
        if isinstance(target, Sharded):
            self.wants += [
                Want(name, copy, *part) for part in zip(target.regions, target.tensors, strict=True)
            ]
        else:
            self.wants.append(Want(name, copy, ((0,) * len(copy.shape), copy.shape), target))

    def run(self, reader: Reader) -> None:
        Filling(self._checkpoint, self.wants).run(reader)


class Filling:
    """The reads that fill some wants. Making it reads the manifests that they need, and no others."""

    def __init__(self, checkpoint: Checkpoint, wants: Iterable[Want]) -> None:
        self.size = 0
        self._checkpoint = checkpoint
        self._ranges: list[Range] = []
        self._detours: list[_Detour] = []
        self._targets: list[Tensor] = []
        self._first: dict[int, tuple[str, Tensor, list[Located]]] = {}
        self._twins: list[tuple[str, Tensor, str, Tensor]] = []
        for name, copy, region, tensor in wants:
            located = checkpoint.locate(name, copy, region)
            address = host_address(tensor) if tensor.dtype is DTYPES[copy.dtype] else 0
            if address and len(located) == 1 and located[0][2] == region and address not in self._first:
                # One piece that goes straight into a tensor of its own. There may be 100,000.
                size = tensor.nbytes
                self.size += size
                self._first[address] = (name, tensor, located)
                self._targets.append(tensor)
                self._ranges.append((located[0][0], located[0][1], memory_at(address, size)))
            else:
                self._plan(name, copy, region, tensor, located)

    def _plan(self, name: str, copy: Copy, region: Region, tensor: Tensor, located: list[Located]) -> None:
        if not located:
            return
        mine = (name, tensor, located)
        first = self._first.setdefault(tensor.data_ptr(), mine)
        if first is not mine and _looks(first[1]) == _looks(tensor):
            if first[2] == located:
                return
            # One tensor here, but two in the checkpoint: that only fits if the two are equal.
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            self._twins.append((first[0], first[1], name, tensor))
        self._targets.append(tensor)
        item, dtype = ITEM_SIZE[copy.dtype], DTYPES[copy.dtype]
        address = host_address(tensor) if tensor.dtype is dtype else 0
        for rank, offset, piece, part in located:
            size = prod(part[1]) * item
            self.size += size
            (source, source_count), (target, target_count) = span(part, piece), span(part, region)
            if address and source_count * item == target_count * item == size:
                self._ranges.append((rank, offset + source * item, memory_at(address + target * item, size)))
                continue
            for slab in _slabs(part, piece, item):
                start, count = span(slab, piece)
                into = tensor.detach()[slices(slab, region)]
                self._detours.append(
                    _Detour(rank, offset + start * item, count * item, dtype, strides(piece[1]), into)
                )

    def run(self, reader: Reader) -> None:
        reader.read(self._ranges, owner=self._targets)
        if self._detours:
            self._take_detours(reader)
        # Writing to the memory itself went past autograd's count of changes.
        torch.autograd.graph.increment_version(self._targets)
        for name, tensor, other_name, other in self._twins:
            if Stream([tensor]).digest() != Stream([other]).digest():
                raise StateMismatchError(
                    f"{name!r} and {other_name!r} are one tensor here, but differ in {self._checkpoint}."
                )

    def _take_detours(self, reader: Reader) -> None:
        """With CUDA, one pinned window is read from storage while the other is copied to the device."""
        self._detours.sort(key=lambda detour: detour[:2])
        size = min(_WINDOW, sum(detour.size + 64 for detour in self._detours))
        devices = {detour.into.device for detour in self._detours if detour.into.is_cuda}
        sides = {device: torch.cuda.Stream(device) for device in devices}
        for device, side in sides.items():
            side.wait_stream(torch.cuda.current_stream(device))
        windows = [_pinned(size, next(iter(devices))) for _ in range(2)] if devices else [aligned(size)]
        copying: list[list[torch.cuda.Event]] = [[] for _ in windows]
        try:
            for number, batch in enumerate(_batches(self._detours, size)):
                turn = number % len(windows)
                for event in copying[turn]:
                    event.synchronize()
                rooms = [(detour, windows[turn][at : at + detour.size]) for at, detour in batch]
                reader.read([(detour.rank, detour.offset, room) for detour, room in rooms])
                for detour, room in rooms:
                    source = as_tensor(room, detour.dtype).as_strided(detour.into.shape, detour.strides)
                    # An expanded tensor has one element for many indices.
                    once = tuple(slice(None if stride else 1) for stride in detour.into.stride())
                    if side_stream := sides.get(detour.into.device):
                        with torch.cuda.device(side_stream.device), torch.cuda.stream(side_stream):
                            copy_tensor(detour.into[once], source[once], non_blocking=True)
                    else:
                        _copy_in_strips(detour.into[once], source[once])
                copying[turn] = [side.record_event() for side in sides.values()]
        finally:
            for side in sides.values():
                side.synchronize()


def _copy_in_strips(into: Tensor, source: Tensor) -> None:
    """A transposing copy jumps between all the source's rows. A few rows at a time stay in the CPU's cache."""
    if not (into.is_cpu and into.ndim == 2 and into.stride(0) < into.stride(1) and into.shape[1] >= 512):
        copy_tensor(into, source)
        return
    for strip in zip(into.split(_STRIP), source.split(_STRIP), strict=True):
        copy_tensor(*strip)


def _looks(tensor: Tensor) -> object:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def _pinned(size: int, device: torch.device) -> memoryview:
    with torch.cuda.device(device):
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy().data


def _slabs(part: Region, piece: Region, item: int) -> Iterator[Region]:
    """Cut a part of a piece until each slab spans few bytes, and skips no whole block between its rows."""
    rows = next((size for size in part[1] if size > 1), 1)
    size = span(part, piece)[1] * item
    gap = (size - prod(part[1]) * item) // max(rows - 1, 1)
    if size <= _LARGEST_DETOUR and gap < 2 * BLOCK:
        yield part
        return
    for slab in split(part, rows if gap >= 2 * BLOCK else -(-size // _LARGEST_DETOUR)):
        yield from _slabs(slab, piece, item)


def _batches(detours: list[_Detour], size: int) -> Iterator[list[tuple[int, _Detour]]]:
    """Detours that fit in one window together, each with its place in it."""
    used, batch = 0, list[tuple[int, _Detour]]()
    for detour in detours:
        if used + detour.size > size:
            yield batch
            used, batch = 0, []
        batch.append((used, detour))
        used += detour.size + -detour.size % 64
    yield batch
