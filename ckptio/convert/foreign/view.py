"""Nested dicts with an `UnreadTensor` for each tensor, shown as a checkpoint that one rank wrote."""

import time
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from ckptio._compat.state_dicts import EXTRA_STATE
from ckptio.convert.foreign.reader import PieceReader
from ckptio.convert.foreign.source import SourceFolder, Unreadable, UnreadTensor
from ckptio.errors import CheckpointError, ConfigError
from ckptio.format import records
from ckptio.format.names import entry_name
from ckptio.format.records import Commit, Copy, Entry, Index, Table
from ckptio.format.regions import Region, Shape, whole
from ckptio.format.values import TypedNotes
from ckptio.state.load_context import LoadContext
from ckptio.store.read.checkpoint import Checkpoint, Located
from ckptio.store.read.reader import CheckpointReader
from ckptio.tensors.decoding import TorchDecoder
from ckptio.tensors.flatten import DTYPE_NAMES, FlatState, InlineEncoder, StoredTyped

WEIGHTS = "model"
"""The entry that a bare state dict becomes."""
_UNREADABLE = "unreadable"


class ViewEntry(NamedTuple):
    """One entry of a `CheckpointView`."""

    path: list[str | int]
    kind: str
    value: Any


class _CompositeTensor:
    """A sparse or quantized tensor in an imported checkpoint, as its parts."""

    def __init__(self, kind: str, parts: dict[str, Any]) -> None:
        self.kind = kind
        self.parts = parts


class _UnreadDecoder(TorchDecoder):
    """Leaves a sparse or quantized tensor in parts, since those have not been read, and a typed value as it is."""

    def typed(self, notes: TypedNotes, contents: Any, name: str) -> Any:
        return StoredTyped(notes, contents)

    def torch(self, kind: str, parts: Any) -> Any:
        if kind == _UNREADABLE:
            return Unreadable(parts)
        return _CompositeTensor(kind, parts) if isinstance(parts, dict) else super().torch(kind, parts)


class _ForeignEncoder(FlatState):
    """Encodes the entries of a view as a save would, and notes its tensors by name."""

    def __init__(self, view: "CheckpointView") -> None:
        super().__init__()
        self._view = view
        self.stored: dict[str, UnreadTensor] = {}

    def fields(self, value: Mapping[str, Any], name: str, depth: int) -> dict[str, Any]:
        return InlineEncoder.fields(self, value, name, depth)

    def other(self, value: Any, name: str, depth: int) -> Any:
        if isinstance(value, Unreadable) and self._view.keeps_unreadable:
            return ["torch", _UNREADABLE, value.reason]
        if isinstance(value, Unreadable):
            self.refuse(name, value.reason)
        if isinstance(value, _CompositeTensor):
            return ["torch", value.kind, self.encode(value.parts, name, depth + 1)]
        if isinstance(value, UnreadTensor):
            self.stored[name] = value
            return ["tensor"]
        return super().other(value, name, depth)

    def tensor(self, value: Tensor, name: str) -> Any:
        """A part of a sparse or quantized tensor, which torch has read already."""
        origin = self._view.origin
        assert isinstance(origin, ForeignCheckpoint)
        stored = origin.source.add_whole_tensor(DTYPE_NAMES[value.dtype], tuple(value.shape), lambda: value)
        return self.other(stored, name, depth=0)

    def array(self, value: Any, name: str) -> Any:
        return InlineEncoder.array(self, value, name)

    def refuse(self, name: str, reason: str) -> NoReturn:
        raise CheckpointError(f"Cannot take {name!r} from {self._view}: {reason}.")


class CheckpointView(Checkpoint):
    """A checkpoint of given entries, whose tensors lie in `origin`. `items` is called when they are first needed.

    With `keeps_unreadable` it is only for `values_of`, which gives such values back.
    """

    def __init__(
        self, origin: Checkpoint, items: Callable[[], Iterable[ViewEntry]], keeps_unreadable: bool = False
    ) -> None:
        super().__init__(origin.run, origin.commit)
        self.origin = origin
        self.keeps_unreadable = keeps_unreadable
        self._items = items

    def __str__(self) -> str:
        return str(self.origin)

    @cached_property
    def flat(self) -> _ForeignEncoder:
        flat = _ForeignEncoder(self)
        for path, kind, value in self._items():
            if len(path) == 1 and isinstance(value, UnreadTensor):
                flat.encode(value, entry_name(path))
            else:
                flat.add(path, kind, value)
        return flat

    @cached_property
    def index(self) -> Index:
        """The index of a single rank that holds every tensor whole."""
        numbers: dict[tuple[str, Shape], int] = {}  # Tensors of one dtype and shape share a layout.
        layout = [
            numbers.setdefault((tensor.dtype, tensor.shape), len(numbers))
            for tensor in self.flat.stored.values()
        ]
        layouts = [
            [Copy(dtype, shape, [] if 0 in shape else [(0, whole(shape))])] for dtype, shape in numbers
        ]
        entries = [Entry(path, kind, [[0]]) for path, kind in self.flat.entries]
        return Index([[0]], entries, Table(list(self.flat.stored), layout, layouts))

    def prefetch(self, ranks: Iterable[int]) -> None:
        """The values are in memory already."""

    def stored_value(self, entry: str, rank: int) -> bytes:
        return self.flat.values[entry]

    def locate(self, name: str, copy: Copy, region: Region) -> list[Located]:
        _, shape = region
        return [] if 0 in shape else self.flat.stored[name].locate(region)

    def locate_whole(self, names: Iterable[str], copy: Copy, region: Region) -> None:
        """There is no manifest to take the short way through."""


class ForeignCheckpoint(CheckpointView):
    """A source as it was saved: each key of its dict is an entry."""

    def __init__(self, source: SourceFolder, tree: Any) -> None:
        self.source = source
        self.values: dict[Any, Any] = tree if isinstance(tree, dict) else {WEIGHTS: tree}
        commit = Commit(
            format=records.VERSION,
            sequence=0,
            step=0,
            attempt="",
            index="",
            manifests=[],
            time=time.time(),
            blocked=0,
            elapsed=0,
            world_size=1,
            size=source.size,
            imported=True,
        )
        super().__init__(Checkpoint(source.run, commit), lambda: as_items(self.values, self))
        self.origin = self

    def __str__(self) -> str:
        return self.source.url


def as_items(values: Mapping[Any, Any], origin: Checkpoint) -> Iterable[ViewEntry]:
    """Each key of a dict as an entry."""
    for key, value in values.items():
        if type(key) is not str and not (type(key) is int and abs(key) < 1 << 63):
            raise ConfigError(f"{origin} has the key {key!r}, which is neither a string nor an integer.")
        yield ViewEntry([key], "module" if is_weights(value) else "data", value)


def is_weights(value: Any) -> bool:
    """Whether it looks like a module's state dict."""
    if not (isinstance(value, dict) and all(isinstance(key, str) for key in value)):
        return False
    others = [
        key
        for key, item in value.items()
        if not isinstance(item, UnreadTensor | Tensor | _CompositeTensor | Unreadable)
    ]
    return len(others) < len(value) and all("." in key or key == EXTRA_STATE for key in others)


def open_reader(
    checkpoint: Checkpoint,
    progress: Callable[[int], None] | None = None,
) -> CheckpointReader:
    """The reader for a checkpoint of any kind."""
    origin = _origin_of(checkpoint)
    if isinstance(origin, ForeignCheckpoint):
        return PieceReader(checkpoint, origin.source, progress)
    return CheckpointReader(origin, progress)


def read_now(checkpoint: Checkpoint, stored: UnreadTensor) -> Tensor:
    """Read one small tensor of a checkpoint while the rest is still being planned."""
    view = CheckpointView(_origin_of(checkpoint), lambda: [ViewEntry(["tensor"], "data", stored)])
    context = LoadContext(view, rank=0, world_size=1)
    tensor: Tensor = context.fresh("tensor", context.copy("tensor"))
    context.filler.run(open_reader(view))
    return tensor


def _origin_of(checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint.origin if isinstance(checkpoint, CheckpointView) else checkpoint


def values_of(checkpoint: Checkpoint) -> dict[Any, Any]:
    """The dict that a source holds, or that an imported checkpoint was made from."""
    if isinstance(checkpoint, ForeignCheckpoint):
        return checkpoint.values

    def leaf(name: str, tag: str = "tensor") -> UnreadTensor:
        copy = checkpoint.copies(name)[0]
        return UnreadTensor(copy.dtype, copy.shape, partial(checkpoint.locate, name, copy))

    def value_of(name: str) -> Any:
        if name not in checkpoint.entries:  # A bare tensor.
            return leaf(name)
        return _UnreadDecoder(leaf).decode(checkpoint.tree(name, 0), name)

    return {path[0]: value_of(name) for name, path in checkpoint.paths.items()}
