"""The commit, the note, the index and the manifest: their fields, and the checks on reading them.

The parsers raise `CorruptError` with a predicate ("is cut short"); the caller knows the file's name.
"""

from collections.abc import Mapping
from math import isfinite, isnan, prod
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import xxhash
from msgspec import Meta, Raw, Struct

from ckptio.errors import CheckpointError, CorruptError
from ckptio.format.dtypes import ITEM_SIZE
from ckptio.format.names import parse_attempt, stays_inside
from ckptio.format.regions import Region, Shape

VERSION = 2
"""The format that is written. Every earlier one is read."""
BLOCK = 1 << 20
COMMIT_LIMIT = 16 << 20
NOTE_LIMIT = 1 << 20
METADATA_LIMIT = 512 << 20
MAX_DIMS = 64
MAX_BYTES = 1 << 60
MAX_RANKS = 1 << 20
SCRIPT_KIND = "script"

Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Rank = Annotated[int, Meta(ge=0, lt=MAX_RANKS)]
Seconds = Annotated[float, Meta(ge=0, le=1e11)]
Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
Metric = float | Literal["nan", "inf", "-inf"]

T = TypeVar("T")


class Parent(Struct, frozen=True):
    """The checkpoint that a run began from, through `load_path`.

    Attributes:
        url: The other run, or another tool's file, without credentials.
        step: The step that was loaded. `None` for another tool's file.
    """

    url: str
    step: Count | None

    def __str__(self) -> str:
        return self.url if self.step is None else f"step {self.step} of {self.url}"


class Commit(Struct, kw_only=True, omit_defaults=True, frozen=True):
    """The record that makes an attempt a checkpoint. docs/format.md describes the fields of all records."""

    format: int
    sequence: Count
    step: Count
    attempt: str
    index: Digest
    manifests: list[Digest]
    time: Seconds
    blocked: Seconds
    elapsed: Seconds
    world_size: Annotated[int, Meta(ge=1, le=MAX_RANKS)]
    size: Count
    written: Count | None = None
    """The bytes of data files that this save stored, if that is not `size`."""
    metrics: dict[str, Metric] = {}
    abandoned: list[Count] = []
    needs: list[str] = []
    rescued: bool = False
    origin: str = ""
    """If a dead job's save was written under a new name: the name that this job gave it."""
    imported: bool = False
    diverged: bool = False
    """A trained parameter holds NaN or infinity, and did not when training began."""
    metadata: dict[str, Any] = {}
    parent: Parent | None = None
    rollback: bool = False
    """It repeats an earlier commit of the same attempt, to make that checkpoint the newest."""


class Note(Struct, kw_only=True, omit_defaults=True, frozen=True):
    """What was said of a checkpoint after its commit."""

    metrics: dict[str, Metric] = {}
    pinned: bool | None = None
    """`None` leaves that as it was."""


class Copy(Struct, omit_defaults=True, gc=False):
    """One value of a tensor. `ranks` says whose it is, if the tensor has several."""

    dtype: str
    shape: Shape
    shards: list[tuple[Rank, Region]]
    ranks: list[Rank] = []

    @property
    def size(self) -> int:
        return prod(self.shape) * ITEM_SIZE[self.dtype]


class Table(Struct):
    """Every tensor of a checkpoint. For each name, `layout` has a position in `layouts`."""

    names: list[str]
    layout: list[Count]
    layouts: list[list[Copy]]


class Entry(Struct):
    """An entry of `state`. `groups` are the ranks whose plain values are equal."""

    path: list[str | int]
    kind: str
    groups: list[list[Rank]]


class Index(Struct):
    """What a checkpoint holds, and which rank wrote which region."""

    nodes: list[list[Rank]]
    entries: list[Entry]
    tensors: Table


class File(Struct, omit_defaults=True, gc=False):
    """A data file, with a CRC-32C for each block of its uncompressed bytes."""

    path: str
    size: Count
    crcs: list[int]
    zstd: list[tuple[int, int]] = []
    """If the file is compressed: the length and the CRC of each block as it is stored."""

    @property
    def stored_size(self) -> int:
        return sum(length for length, _ in self.zstd) if self.zstd else self.size


class Pieces(Struct, omit_defaults=True):
    """A rank's pieces, as columns. `tensor` is a position in the index's names, and `region` one in `regions`."""

    regions: list[Region]
    tensor: list[Count]
    region: list[Count]
    offset: list[Count]
    digest: list[str] = []


class Section(Struct, omit_defaults=True):
    """What one rank wrote."""

    rank: Rank
    files: list[File]
    pieces: Pieces
    values: dict[str, Raw]
    damaged: list[str] = []
    """Files of earlier attempts that the save found damaged, and so does not share."""
    diverged: bool = False
    """As in the commit, for this rank's pieces. It tells an agent that commits for a dead job."""


class Manifest(Struct):
    """What one node wrote."""

    sections: list[Section]


class _Versioned(Struct):
    """The one field of a commit that every format has."""

    format: int


def digest(data: bytes | Raw) -> str:
    """The XXH3-128 of some metadata, in hex."""
    return xxhash.xxh3_128_hexdigest(data)


def piece_digest(data: memoryview) -> str:
    """The same digest as `digest`, for tensor data."""
    if len(data) < 256 << 10:
        return xxhash.xxh3_128_hexdigest(data)
    state = xxhash.xxh3_128()
    state.update(data)  # Only this lets other threads run meanwhile.
    return state.hexdigest()


def encode(record: object, limit: int = METADATA_LIMIT) -> bytes:
    """A record as JSON. One that a reader would refuse for its size is refused here."""
    data = msgspec.json.encode(record)
    if len(data) > limit:
        raise CheckpointError(
            f"The checkpoint's metadata takes {len(data)} bytes in one file, and the limit is {limit}. "
            "Keep large data in tensors or NumPy arrays, not in plain values or metrics."
        )
    return data


def _seal(record: bytes) -> bytes:
    """Put the record of a commit or a note in the envelope that carries its digest."""
    return b'{"digest":"%s","record":%s}\n' % (digest(record).encode(), record)


def _unseal(data: bytes) -> bytes:
    record = data[len(_seal(b"")) - 2 : -2]
    _require(_seal(record) == data, "does not match its digest")
    return record


def stored_metrics(metrics: Mapping[str, float]) -> dict[str, Metric]:
    """JSON has no infinity and no NaN, so those are stored as strings."""
    return {name: _stored_metric(value) for name, value in metrics.items()}


def _stored_metric(value: float) -> Metric:
    if isfinite(value):
        return value
    if isnan(value):
        return "nan"
    return "inf" if value > 0 else "-inf"


def encode_note(note: Note) -> bytes:
    """The content of a note's file."""
    return _seal(encode(note, NOTE_LIMIT - len(_seal(b""))))


def parse_note(data: bytes) -> Note:
    """Check and parse a note's file."""
    return decode(_unseal(data), Note)


def encode_commit(commit: Commit) -> bytes:
    """The content of a commit's file."""
    return _seal(encode(commit, COMMIT_LIMIT - len(_seal(b""))))


def parse_commit(data: bytes, sequence: int) -> Commit:
    """Check and parse a commit's file. A newer format raises `CheckpointError`, since it is not damage."""
    record = _unseal(data)
    version = decode(record, _Versioned).format
    if version > VERSION:
        raise CheckpointError(
            f"is in format {version}, and this ckptio reads formats up to {VERSION}. Upgrade ckptio"
        )
    commit = decode(record, Commit)
    _require(version >= 1, f"names the unknown format {version}")
    _require(commit.sequence == sequence, f"belongs under the number {commit.sequence}")
    _require(all(map(parse_attempt, [commit.attempt, *commit.needs])), "names a folder that is no attempt")
    return commit


def parse_index(data: bytes, commit: Commit) -> Index:
    """Check an index against its commit, and parse it."""
    _require(digest(data) == commit.index, "does not match its digest")
    index = decode(data, Index)
    ranks = sorted(rank for node in index.nodes for rank in node)
    _require(
        len(index.nodes) == len(commit.manifests) and ranks == list(range(commit.world_size)),
        "lists other nodes or ranks than the commit",
    )
    for entry in index.entries:
        valid = all(group and max(group) < len(ranks) for group in entry.groups)
        _require(valid and bool(entry.groups) and 0 < len(entry.path) <= 100, "has a malformed entry")
    table = index.tensors
    _require(len(table.names) == len(table.layout), "has columns of different lengths")
    _require(max(table.layout, default=-1) < len(table.layouts), "names a layout that it lacks")
    for copies in table.layouts:
        _require(
            len(copies) == 1 or (bool(copies) and all(c.ranks for c in copies)), "has a malformed layout"
        )
        for copy in copies:
            _require(copy.dtype in ITEM_SIZE, f"names the unknown dtype {copy.dtype[:40]!r}")
            _require(_is_shape(copy.shape), "has a tensor of an impossible shape")
            for rank, region in copy.shards:
                valid = rank < len(ranks) and len(region[0]) == len(copy.shape) and _is_region(region)
                _require(valid, "has a malformed shard")
    return index


def parse_manifest(data: bytes, commit: Commit, index: Index, node: int) -> Manifest:
    """Check a node's manifest against the commit and the index, and parse it."""
    _require(digest(data) == commit.manifests[node], "does not match its digest")
    manifest = decode(data, Manifest)
    _require([s.rank for s in manifest.sections] == index.nodes[node], "lists other ranks than the index")
    folders = {commit.attempt, *commit.needs}
    for section in manifest.sections:
        for file in section.files:
            folder, _, rest = file.path.partition("/")
            _require(folder in folders and stays_inside(rest), f"names the foreign path {file.path[:200]!r}")
            _require(len(file.crcs) == -(-file.size // BLOCK), "has the wrong number of checksums for a file")
            _require(not file.zstd or _is_compressed(file), "has impossible lengths for a compressed file")
        pieces = section.pieces
        _require(
            len(pieces.tensor) == len(pieces.region) == len(pieces.offset)
            and (not pieces.digest or _are_digests(pieces.digest, len(pieces.offset)))
            and max(pieces.tensor, default=-1) < len(index.tensors.names)
            and max(pieces.region, default=-1) < len(pieces.regions)
            and all(map(_is_region, pieces.regions)),
            "has a malformed piece",
        )
    return manifest


def decode(data: bytes | Raw, record_type: type[T]) -> T:
    """Parse JSON as a record of this type."""
    try:
        return msgspec.json.decode(data, type=record_type)
    except (msgspec.MsgspecError, RecursionError, UnicodeDecodeError) as error:
        raise CorruptError(f"is malformed ({error})") from None


def _are_digests(texts: list[str], count: int) -> bool:
    """Whether these are `count` digests. A pattern for each would slow down every save of many tensors."""
    sized = len(texts) == count and set(map(len, texts)) == {32}
    return sized and not "".join(texts).encode().translate(None, b"0123456789abcdef")


def _is_compressed(file: File) -> bool:
    """Whether the stored lengths of a compressed file's blocks are possible."""
    return len(file.zstd) == len(file.crcs) and all(
        0 < length <= min(BLOCK, file.size - block * BLOCK) for block, (length, _) in enumerate(file.zstd)
    )


def _is_shape(shape: Shape) -> bool:
    return (
        len(shape) <= MAX_DIMS
        and min(shape, default=0) >= 0
        and prod(size or 1 for size in shape) <= MAX_BYTES // 16
    )


def _is_region(region: Region) -> bool:
    offset, shape = region
    return len(offset) == len(shape) and _is_shape(shape) and all(0 <= start <= MAX_BYTES for start in offset)


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise CorruptError(complaint)
