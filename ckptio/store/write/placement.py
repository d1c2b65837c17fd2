"""What a writer is given and what it answers: descriptions of files, with no tensor data."""

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

from msgspec import Struct

from ckptio.format.dtypes import ITEM_SIZE
from ckptio.format.records import Copy, Pieces, Table
from ckptio.format.regions import Region


class Share(NamedTuple):
    """What one rank has to write: a stream of bytes, and the pieces of tensors that lie in it.

    Attributes:
        rank: Whose share it is.
        size: The length of the stream, in bytes.
        pieces: The pieces, with their offsets in the stream. `each` goes through them.
        table: The names, types, shapes and shards of all tensors, as in the checkpoint's index.
    """

    rank: int
    size: int
    pieces: Pieces
    table: Table

    def each(self) -> Iterator[tuple[int, Region, int, int]]:
        """Go through the pieces.

        Yields:
            A piece's tensor (a position in `table.names`), its region, and its start and stop in the stream. Tied
            tensors have the same start.
        """
        pieces = self.pieces
        table = self.table
        sizes: dict[tuple[int, int], int] = {}
        for tensor, number, start in zip(pieces.tensor, pieces.region, pieces.offset, strict=True):
            region = pieces.regions[number]
            case = (table.layout[tensor], number)
            if case not in sizes:
                sizes[case] = prod(region[1]) * ITEM_SIZE[self.copy(tensor).dtype]
            yield tensor, region, start, start + sizes[case]

    def copy(self, tensor: int) -> Copy:
        """This rank's value of a tensor.

        Args:
            tensor: A position in `table.names`.

        Returns:
            Its `dtype`, `shape` and `shards`.
        """
        copies = self.table.layouts[self.table.layout[tensor]]
        return next(copy for copy in copies if not copy.ranks or self.rank in copy.ranks)


class Rows(Struct, gc=False):
    """A part of a file that is made of evenly spaced ranges of the stream.

    Attributes:
        start: Where the first range starts.
        length: The bytes in each range.
        step: The bytes from the start of one range to that of the next.
        count: The number of ranges.
        padding: The zero bytes that follow each range in the file.
    """

    start: int
    length: int
    step: int
    count: int
    padding: int


Part = tuple[int, int] | bytes | Rows
"""A part of a file: a start and a stop in the stream, given bytes, or rows."""


class Outline(Struct, gc=False):
    """A file to write.

    Attributes:
        path: Its path in the attempt's folder. No other file, of any rank, may have it.
        parts: Its content, in order. A part is `bytes`, `Rows`, or a range `(start, stop)` of the stream that
            cuts no element.
    """

    path: str
    parts: list[Part]

    @property
    def size(self) -> int:
        return sum(map(size_of, self.parts))


class Seam(Struct, gc=False):
    """A file that holds a region of a tensor which no one rank has. It is put together at the commit."""

    path: str
    tensor: int
    copy: int
    region: Region


class Placement(Struct):
    """A writer's answer for one rank. A third party's writer gives `files` and `pieces`; the rest is ignored.

    Attributes:
        files: The files to write.
        pieces: Where the pieces lie, with offsets through those files laid end to end.
        seams: The files that are put together at the commit. Rank 0 gives those of all ranks.
        compressed: Whether the files are stored compressed.
        incremental: Whether unchanged pieces are shared. Each file is then one range that cuts no piece.
        plain: The files are just the stream, so a commit has nothing to learn from the manifests.
    """

    files: list[Outline]
    pieces: Pieces
    seams: list[Seam] = []
    compressed: bool = False
    incremental: bool = False
    plain: bool = False

    @property
    def files_are_stream(self) -> bool:
        """Whether the files, uncompressed and end to end, are the stream. Only `packed` is ever compressed."""
        return self.plain or (self.compressed and not self.incremental)


Writer = Callable[[Share], Placement]
"""Decides which files a rank's pieces go to. It is called whenever names, shapes or sharding change."""


def size_of(part: Part) -> int:
    """The bytes that a part takes in its file."""
    if isinstance(part, Rows):
        return part.count * (part.length + part.padding)
    return len(part) if isinstance(part, bytes) else part[1] - part[0]


def data_file(rank: int, number: int) -> str:
    return f"rank-{rank:05}-{number:04}.data"


def pieces_of(placed: list[tuple[int, Region, int]]) -> Pieces:
    """Make the `pieces` of a `Placement`.

    Args:
        placed: Each piece's tensor, region, and offset through the files laid end to end.

    Returns:
        The same as columns, which is how a manifest stores them.
    """
    regions: dict[Region, int] = {}
    numbers = [regions.setdefault(region, len(regions)) for _, region, _ in placed]
    return Pieces(
        regions=list(regions),
        tensor=[tensor for tensor, _, _ in placed],
        region=numbers,
        offset=[offset for _, _, offset in placed],
    )
