"""The files of an export, described before any tensor is read. An upload must know its size ahead."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from ckptio.format.dtypes import ITEM_SIZE
from ckptio.format.regions import Shape
from ckptio.store.read.whole import WholeTensor


class ExportTensor(NamedTuple):
    """A tensor as it is exported: the mean of its sources, in `dtype`."""

    sources: tuple[WholeTensor, ...]
    """Its value in the newest checkpoint, and if it is averaged, in each of the older ones."""
    dtype: str

    @property
    def name(self) -> str:
        return self.sources[0].name

    @property
    def shape(self) -> Shape:
        return self.sources[0].copy.shape

    @property
    def size(self) -> int:
        return prod(self.shape) * ITEM_SIZE[self.dtype]

    @property
    def is_converted(self) -> bool:
        """Whether its bytes must be computed. If not, they are the stored ones."""
        return len(self.sources) > 1 or self.dtype != self.sources[0].copy.dtype

    @property
    def may_overflow(self) -> bool:
        """Whether a source may hold a number that is too large for `dtype`."""
        stored = {source.copy.dtype for source in self.sources} - {self.dtype}
        has_only_exponents = "float8_e8m0fnu" in stored
        return has_only_exponents or any(ITEM_SIZE[dtype] >= ITEM_SIZE[self.dtype] for dtype in stored)


class WantedBytes(NamedTuple):
    """Memory to fill with a tensor's row-major bytes, from `start` on."""

    tensor: ExportTensor
    start: int
    into: memoryview


class TensorRange(NamedTuple):
    """Some of a tensor's row-major bytes. In its file, it must start at a multiple of an element's size."""

    tensor: ExportTensor
    start: int
    size: int


class Crc32Field(NamedTuple):
    """The little-endian CRC-32 of an earlier part of the same file, which is known once that has been read."""

    part_index: int
    size: int = 4


FilePart = bytes | TensorRange | Crc32Field


def size_of(part: FilePart) -> int:
    return len(part) if isinstance(part, bytes) else part.size


class ExportFile(NamedTuple):
    """One file, as its parts from front to back."""

    path: str
    parts: Sequence[FilePart]
    atomic: bool = True
    """Whether it must appear whole or not at all, which costs more."""

    @property
    def size(self) -> int:
        return sum(map(size_of, self.parts))


class ExportLayout(NamedTuple):
    """All the files of an export, and what the command reports about them."""

    stages: list[list[ExportFile]]
    """Each is begun once those before it are durable. The last makes readers take the export for whole."""
    tensor_count: int
    tied: dict[str, str]
    """For each name that has no bytes of its own, the name that has them."""

    @property
    def files(self) -> list[ExportFile]:
        return [file for stage in self.stages for file in stage]

    @property
    def tensor_ranges(self) -> list[TensorRange]:
        return [part for file in self.files for part in file.parts if isinstance(part, TensorRange)]
