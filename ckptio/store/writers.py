"""Writers decide which files a rank's pieces go to. Copying, checksums and commits are not theirs."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from ckptio.errors import ConfigError
from ckptio.format.records import Pieces, Table


class Share(NamedTuple):
    """What one rank has to write: a stream of `size` bytes, and the pieces that lie in it."""

    rank: int
    size: int
    pieces: Pieces
    table: Table


class Outline(Struct, gc=False):
    """A file to write: its path in the attempt, and its content as ranges of the stream or as given bytes."""

    path: str
    parts: list[tuple[int, int] | bytes]

    @property
    def size(self) -> int:
        return sum(len(part) if isinstance(part, bytes) else part[1] - part[0] for part in self.parts)


class Placement(Struct):
    """A rank's files, and its pieces with offsets through those files laid end to end."""

    files: list[Outline]
    pieces: Pieces


Writer = Callable[[Share], Placement]


def packed(share: Share) -> Placement:
    """Cut the stream into equal files: enough to keep every thread busy, each one request on S3."""
    unit = 4 << 20
    size = min(max(-(-share.size // (64 * unit)), 4), 256) * unit
    files = [
        Outline(f"rank-{share.rank:05}-{number:04}.data", [(start, min(start + size, share.size))])
        for number, start in enumerate(range(0, share.size, size))
    ]
    return Placement(files, share.pieces)


_BUILT_IN: dict[str, Writer] = {"packed": packed}


def writer_names() -> list[str]:
    from importlib.metadata import entry_points

    return sorted({*_BUILT_IN, *entry_points(group="ckptio.writers").names})


def find_writer(name: str) -> Writer:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    from importlib.metadata import entry_points

    for entry in entry_points(group="ckptio.writers", name=name):
        writer: Writer = entry.load()
        return writer
    raise ConfigError(f"No writer is named {name!r}. The formats are: {', '.join(writer_names())}.")
