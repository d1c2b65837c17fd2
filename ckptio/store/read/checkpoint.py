"""An opened checkpoint: its metadata, read as it is needed, and where each region's bytes are."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple, TypeVar

from ckptio.backends.contract import Stream
from ckptio.errors import CheckpointError, CorruptError, NotFoundError, PrunedError
from ckptio.format import names, records
from ckptio.format.dtypes import ITEM_SIZE
from ckptio.format.records import BLOCK, Commit, Copy, Entry, Index, Section
from ckptio.format.regions import Region, intersect, tiles
from ckptio.store.read.nearer import NearerCopy
from ckptio.store.run import Run, reading_twice
from ckptio.threads import in_parallel

T = TypeVar("T")


class Located(NamedTuple):
    """A part of a wanted region, and the piece that holds it."""

    rank: int
    offset: int
    """Where the piece starts in the rank's files."""
    piece: Region
    part: Region


class RankData:
    """A manifest's section, arranged for look-ups."""

    def __init__(self, section: Section, node: int) -> None:
        self.section = section
        self.node = node
        self.size = sum(file.size for file in section.files)

    @cached_property
    def pieces(self) -> Mapping[int, Sequence[tuple[int, Region]]]:
        """The offset and region of each piece, by the tensor's position in the index."""
        stored = self.section.pieces
        rows = list(zip(stored.offset, map(stored.regions.__getitem__, stored.region), strict=True))
        single = dict(zip(stored.tensor, zip(rows), strict=True))
        if len(single) == len(rows):  # One piece each, as is usual: this way takes no Python for each.
            return single
        by_tensor: dict[int, list[tuple[int, Region]]] = {}
        for tensor, row in zip(stored.tensor, rows, strict=True):
            by_tensor.setdefault(tensor, []).append(row)
        return by_tensor

    @cached_property
    def blocks(self) -> list[tuple[int, int]]:
        """For every block in order: its file's position, and its number in that file."""
        return [
            (position, block)
            for position, file in enumerate(self.section.files)
            for block in range(len(file.crcs))
        ]

    @cached_property
    def edges(self) -> list[int]:
        """Where each block starts, and where the last one ends."""
        files = self.section.files
        return [
            0,
            *accumulate(min(BLOCK, files[position].size - block * BLOCK) for position, block in self.blocks),
        ]


class _ShardPart(NamedTuple):
    """The part of a wanted region that one rank wrote."""

    rank: int
    data: RankData
    part: Region


class Checkpoint:
    """A commit with its index and manifests. Each file is read, and checked, when it is first needed."""

    def __init__(
        self, run: Run, commit: Commit, nearer_copies: Callable[[int], Sequence[NearerCopy]] = lambda rank: ()
    ) -> None:
        self.run = run
        self.commit = commit
        self.nearer_copies = nearer_copies
        """Gives the copies of a rank's data that are to be tried before the storage, nearest first."""
        self._ranks: dict[int, RankData] = {}
        self._shards: dict[tuple[int, Region], list[_ShardPart]] = {}

    def __str__(self) -> str:
        return f"step {self.commit.step} at {self.run.url}"

    @cached_property
    def index(self) -> Index:
        return self._parse(
            f"{self.commit.attempt}/{names.INDEX}", lambda data: records.parse_index(data, self.commit)
        )

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """What a resume restores. The record of the script is stored like an entry, but is none."""
        stored = self.index.entries
        return {names.entry_name(entry.path): entry for entry in stored if entry.kind != records.SCRIPT_KIND}

    @cached_property
    def script(self) -> Entry | None:
        """Which ranks hold the record of the script. Format 1 and other tools' files have none."""
        return next((entry for entry in self.index.entries if entry.kind == records.SCRIPT_KIND), None)

    @cached_property
    def paths(self) -> dict[str, Sequence[str | int]]:
        """The keys in `state` of every entry, with those that are just a tensor, by name."""
        bare = {name: (names.entry_key(name),) for name in self.index.tensors.names if "/" not in name}
        return {**bare, **{name: entry.path for name, entry in self.entries.items()}}

    @cached_property
    def tensors(self) -> dict[str, int]:
        """Each tensor's position in the index, by name."""
        table = self.index.tensors
        return dict(zip(table.names, range(len(table.names)), strict=True))

    @cached_property
    def _node_of(self) -> dict[int, int]:
        return {rank: node for node, ranks in enumerate(self.index.nodes) for rank in ranks}

    def copies(self, name: str) -> list[Copy]:
        """The values of a tensor: one, or several if it differed between ranks."""
        if name not in self.tensors:
            raise CorruptError(f"The index of {self} lacks the tensor {name!r}.")
        table = self.index.tensors
        return table.layouts[table.layout[self.tensors[name]]]

    def rank(self, rank: int) -> RankData:
        """What a rank wrote. This reads its node's manifest, unless `prefetch` has."""
        if rank not in self._ranks:
            self._read_manifest(self._node_of[rank])
        return self._ranks[rank]

    def prefetch(self, ranks: Iterable[int]) -> None:
        """Read these ranks' manifests side by side."""
        nodes = sorted({self._node_of[rank] for rank in ranks if rank not in self._ranks})
        in_parallel(self._read_manifest, nodes, self.run.backend.threads, self.run.timeout, f"Reading {self}")

    def _read_manifest(self, node: int) -> None:
        index = self.index
        path = names.manifest_path(self.commit.attempt, node, self.commit.manifests[node])
        manifest = self._parse(path, lambda data: records.parse_manifest(data, self.commit, index, node))
        self._ranks.update({section.rank: RankData(section, node) for section in manifest.sections})

    def stored_value(self, entry: str, rank: int) -> bytes:
        """The JSON of an entry's plain values. `rank` is the first of one of the entry's groups."""
        values = self.rank(rank).section.values
        if entry not in values:
            raise CorruptError(f"The manifest of rank {rank} in {self} lacks the entry {entry!r}.")
        return bytes(values[entry])

    def tree(self, entry: str, rank: int) -> Any:
        """An entry's plain values, parsed but still tagged; `format.values.Decoder` takes it from there."""
        data = self.stored_value(entry, rank)
        try:
            return records.decode(data, object)
        except CorruptError as error:
            raise CorruptError(f"The entry {entry!r} of {self} {error}.") from None

    def locate(self, name: str, copy: Copy, region: Region) -> list[Located]:
        """The pieces that make up a region of one copy of a tensor."""
        if 0 in region[1]:
            return []
        tensor = self.tensors[name]
        located = []
        for rank, data, wanted in self._shards_in(copy, region):
            for offset, piece in data.pieces.get(tensor, ()):
                _, shape = piece
                if len(shape) != len(copy.shape) or offset + prod(shape) * ITEM_SIZE[copy.dtype] > data.size:
                    raise CorruptError(
                        f"The manifest of rank {rank} in {self} has a malformed piece of {name!r}."
                    )
                part = wanted if piece == wanted else intersect(piece, wanted)
                if part:
                    located.append(Located(rank, offset, piece, part))
        is_one_piece = len(located) == 1 and located[0].part == region
        if not is_one_piece and not tiles([each.part for each in located], region):
            raise CorruptError(f"The pieces of {name!r} in {self} do not add up to the tensor.")
        return located

    def locate_whole(self, names: Iterable[str], copy: Copy, region: Region) -> tuple[int, list[int]] | None:
        """A fast `locate` for many tensors of one layout, if one rank wrote the region of each as one piece.

        Returns that rank and each tensor's offset, or else `None`.
        """
        shards = self._shards_in(copy, region)
        if len(shards) != 1 or shards[0].part != region:
            return None
        rank, data, _ = shards[0]
        last_offset = data.size - prod(region[1]) * ITEM_SIZE[copy.dtype]
        offsets = []
        for pieces in map(data.pieces.get, map(self.tensors.__getitem__, names)):
            if not pieces or len(pieces) > 1:
                return None
            offset, piece = pieces[0]
            if piece != region or offset > last_offset:
                return None
            offsets.append(offset)
        return rank, offsets

    def _shards_in(self, copy: Copy, region: Region) -> list[_ShardPart]:
        """Which ranks wrote which parts of a region. Tensors of one layout share a `Copy`, and so the answer."""
        shards = self._shards.get((id(copy), region))
        if shards is None:
            parts = [(rank, part) for rank, shard in copy.shards if (part := intersect(shard, region))]
            if len(parts) > 1:
                self.prefetch(rank for rank, _ in parts)
            shards = [_ShardPart(rank, self.rank(rank), part) for rank, part in parts]
            self._shards[id(copy), region] = shards
        return shards

    def open(self, path: str, start: int, stop: int) -> AbstractContextManager[Stream]:
        """A range of a data file in the storage."""
        return self.run.backend.open(path, start, stop)

    def missing(self, path: str) -> CheckpointError:
        """The error for a file that is not there: damage, unless the whole checkpoint has been deleted."""
        if self.commit.sequence not in self.run.sequences():
            return PrunedError(
                f"The checkpoint of {self} was deleted while it was being read, probably by the retention "
                "of the job that writes there. Load a newer step, or have that job keep more."
            )
        return CorruptError(f"{self.run.where(path)} is missing.")

    def _parse(self, path: str, parse: Callable[[bytes], T]) -> T:
        """Read a file of metadata, and put its URL in front of the parser's complaint."""

        def read() -> T:
            data = self.run.get(path, records.METADATA_LIMIT)
            try:
                return parse(data)
            except CorruptError as error:
                raise CorruptError(f"{self.run.where(path)} {error}.") from None

        try:
            return reading_twice(read)
        except NotFoundError:
            raise self.missing(path) from None
