"""The stored position of a data loader on one rank.

An iteration is one `for batch in loader`: an epoch, or a peek or an evaluation that does not count as one. The
names of the fields are stored. Generator states and the states of users' objects are opaque here.
"""

import copy
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct, field

from ckptio.errors import CheckpointError, CorruptError

VERSION = 2

LoaderKind = Literal["map", "distributed", "streaming", "stateful", "replayed"]
"""Map-style with any sampler or with a `DistributedSampler`; mosaicml-streaming; other iterables, with and
without a state of their own."""

SHARED_KINDS: tuple[LoaderKind, ...] = ("distributed", "streaming")
"""The kinds whose ranks share one order of samples, and therefore one position."""

MAP_STYLE_KINDS: tuple[LoaderKind, ...] = ("map", "distributed")

SEEKABLE_KINDS: tuple[LoaderKind, ...] = (*MAP_STYLE_KINDS, "streaming")
"""The kinds that reach any batch without reading those before it."""

MAX_SKIP = 10**15


class SampleLayout(Struct, frozen=True):
    """How the samples were divided."""

    replicas: int
    """The ranks that share the order; 1 unless the kind is in `SHARED_KINDS`."""
    replica: int
    """This rank's place among them."""
    nodes: int
    batch_size: int | None
    workers: int
    prefetch: int

    @property
    def global_batch_size(self) -> int:
        return self.replicas * (self.batch_size or 1)


class WorkerPosition(Struct):
    """One worker, as of the last batch delivered from it. A loader without workers has one of these."""

    batches: int = 0
    """Delivered in this epoch."""
    replay: int = 0
    """How many of those came after `random` and `state` were taken, and so have to be read again."""
    ended: bool = False
    """Whether its copy of a dataset with a state has run out."""
    checks: tuple[int, ...] = ()
    """Version 1's `digests`, of integers and text alone."""
    digests: dict[int, int] = field(default_factory=dict)
    """Those of its batches 1, 2, 4, 8 and so on, where the epoch may have to be replayed."""
    random: dict[str, Any] = field(default_factory=dict)
    """Its process's global generators."""
    state: Any = None
    """What its copies of the user's objects hold: "attributes", "dataset", "iterator", "values", "epoch"."""


class SamplerPosition(Struct):
    """How far a map-style loader's sampler has been read, not counting what was prefetched."""

    taken: int = 0
    """Items that it has yielded in this epoch: indices, or lists of them."""
    drained: bool = False
    """Whether it ended within those."""
    last: tuple[int, int] | None = None
    """How many items made the last batch, and their digest."""
    attributes: Any = None
    """What it held as the epoch began."""
    state: Any = None
    """Its `state_dict` as the epoch began."""
    latest: Any = None
    """Its `state_dict` at the save."""
    generators: Any = None
    """Its own generators at the save."""
    changes: Any = None
    """Its attributes at the save, where they differ from `attributes`."""
    ahead: int = 0
    """Items that it had yielded beyond `taken`, for batches that were being prefetched."""
    ahead_items: list[Any] | None = None
    """Those items, if they are plain data."""
    ahead_drained: bool = False
    """Whether it ended within those."""


class Position(Struct):
    """Where a loader stands on one rank, and all that it needs to go on from there."""

    kind: LoaderKind
    fingerprint: dict[str, Any]
    """What decides the order of the samples."""
    layout: SampleLayout
    version: int = VERSION
    epoch: int = 0
    looks: int = 0
    """Iterations so far that were not epochs, such as a peek."""
    open: bool = False
    """Whether the next iteration continues this epoch. If not, the epoch has not begun."""
    batches: int = 0
    samples: int = 0
    """Consumed in this epoch: by all ranks for a `SHARED_KINDS` kind, otherwise by this one."""
    total: int | None = None
    """What `samples` will come to, if that is known."""
    skip: Annotated[int, msgspec.Meta(ge=0)] = 0
    """Batches to pass over before the next one is delivered. They may reach into later epochs."""
    dealt: bool = False
    """The layout changed within this epoch, so ckptio repartitions the rest of it among the ranks."""
    trains: bool = False
    """An optimizer has stepped during an iteration of this loader."""
    restarts: bool = False
    """The run has left a training epoch early and then begun another."""
    seed: int | None = None
    """The workers' base seed."""
    seeded: bool = False
    """Whether this epoch drew `seed`. Persistent workers keep that of an earlier one."""
    draws: dict[str, Any] = field(default_factory=dict)
    """The generators that this epoch has drawn from, as they were before: by "iter", "begin" and "first".
    "jumps" says where its later draws began; version 1 has "later" instead."""
    epochs: dict[str, int] = field(default_factory=dict)
    """What `set_epoch` had given the sampler and the dataset."""
    attributes: Any = None
    """What the dataset and the collate function hold in the training process."""
    changes: Any = None
    """The same at the save, where `attributes` are those of an earlier moment."""
    subsets: int | None = None
    """A digest of the indices that select the dataset's samples, as the epoch began."""
    sampler: SamplerPosition = field(default_factory=SamplerPosition)
    workers: list[WorkerPosition] = field(default_factory=list)

    @property
    def iterations(self) -> int:
        """The iterations before this one. A dataset that counts its own epochs counts peeks too."""
        return self.epoch + self.looks

    def workers_attributes(self) -> list[Any]:
        """What `attributes` is for the training process, for each worker. None where there is nothing."""
        return [(worker.state or {}).get("attributes") for worker in self.workers]

    def shallow_copy(self) -> "Position":
        """A copy whose fields, and those of its `sampler`, can be replaced without changing this position."""
        position = copy.copy(self)
        position.sampler = copy.copy(self.sampler)
        return position


def to_stored(position: Position) -> dict[str, Any]:
    """A position as plain data."""
    plain = msgspec.structs.asdict
    return plain(position) | {
        "layout": plain(position.layout),
        "sampler": plain(position.sampler),
        "workers": [plain(worker) for worker in position.workers],
    }


def from_stored(stored: Any, name: str) -> Position:
    """The reverse of `to_stored`, with the types checked. `name` is the loader's, for messages."""
    version = stored.get("version") if isinstance(stored, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise CheckpointError(
            f"The position of loader {name!r} has format {version}, and this ckptio reads up to {VERSION}. "
            "Upgrade ckptio."
        )
    try:
        return msgspec.convert(stored, Position)
    except msgspec.ValidationError as error:
        raise CorruptError(f"The state of {name!r} is not the position of a loader: {error}.") from error


class LoaderProgress(Struct):
    """Where some ranks of a loader stand."""

    ranks: list[int]
    kind: LoaderKind
    epoch: int
    batches: int
    samples: int
    total: int | None
    skip: int
    """Batches that it will pass over from there."""
    progress: float | None
    shared: bool
    """Whether `samples` and `total` count all ranks together."""


def summarize(name: str, by_rank: Mapping[int, Any]) -> list[LoaderProgress]:
    """One row for each group of ranks that stand at the same place."""
    rows: dict[tuple[Any, ...], LoaderProgress] = {}
    for rank in sorted(by_rank):
        position = from_stored(by_rank[rank], name)
        place = (
            position.kind,
            position.epoch,
            position.batches,
            position.samples,
            position.total,
            position.skip,
        )
        if place not in rows:
            progress = min(position.samples / position.total, 1.0) if position.total else None
            rows[place] = LoaderProgress([], *place, progress=progress, shared=position.kind in SHARED_KINDS)
        rows[place].ranks.append(rank)
    return list(rows.values())
