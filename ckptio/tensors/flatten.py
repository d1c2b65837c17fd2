"""Take a value apart into a tree of plain values and a list of named tensors.

`FlatState` takes a state apart for a save, and `Targets` finds the live tensors that a load fills.
decoding.py puts a value together again.
"""

import gc
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from collections.abc import Set as AbstractSet
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import Raw
from torch import Tensor
from torch.nn import Parameter

from ckptio._compat import state_dicts
from ckptio.errors import CheckpointError
from ckptio.format import records, typed
from ckptio.format.dtypes import ITEM_SIZE
from ckptio.format.names import entry_key, entry_name, escape
from ckptio.format.values import MAX_DEPTH, TYPED, Encoder, TypedNotes
from ckptio.tensors.composite import take_apart
from ckptio.tensors.leaves import LeafColumns, Leaves
from ckptio.tensors.shards import (
    Leaf,
    Sharded,
    Unsupported,
    as_leaf,
    describe_placements,
    is_dtensor,
    local_tensors,
)
from ckptio.tensors.stream import TensorStream
from ckptio.tensors.strides import unusual_strides
from ckptio.tensors.withholding import WITHHELD_VALUE, withhold

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ITEM_SIZE if hasattr(torch, name)}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# The trees that stand for a tensor. All tensors with no notes share these lists.
_TENSOR = ["tensor"]
_BUFFER = ["buffer"]
_CUDA = ["cuda"]  # On any accelerator.
_CUDA_BUFFER = ["buffer", {"cuda": True}]
_NDARRAY = ["ndarray"]

NUMBER = "number"
"""The stored kind of a `NumberIn`."""

_KINDS_WITH_CLASSES = ("data", "object", "module", "optimizer")
"""The kinds of entries whose load can rebuild typed values. The others refuse them."""


@contextmanager
def python_gc_paused() -> Iterator[None]:
    """Turn Python's garbage collector off for a while.

    Describing many tensors makes many small objects, and each full collection walks all of torch.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor is stored as it is. Sparse and quantized ones are stored as their parts."""
    return tensor.layout is torch.strided and tensor.dtype in DTYPE_NAMES and not tensor.is_nested


class StoredTyped:
    """A typed value that was decoded without its class, and is to be encoded again as it was."""

    def __init__(self, notes: TypedNotes, contents: Any) -> None:
        self.notes = notes
        self.contents = contents


class TypedEncoder(Encoder):
    """Adds dataclasses, enums and the like, if it is told that their load will have the classes."""

    def __init__(self, takes_typed: bool = False) -> None:
        self.takes_typed = takes_typed

    def key_encoder(self) -> Encoder:
        return TypedEncoder(self.takes_typed)

    def other(self, value: Any, name: str, depth: int) -> Any:
        if value is WITHHELD_VALUE:
            return [TYPED, typed.WITHHELD, "", None]
        if isinstance(value, StoredTyped):
            kind, class_name, extra = value.notes
            return [TYPED, kind, class_name, self.encode(value.contents, name, depth + 1), *extra]
        if self.takes_typed and (kind := _typed_kind(value)):
            return self.typed(kind, value, name, depth)
        return super().other(value, name, depth)

    def typed(self, kind: str, value: Any, name: str, depth: int) -> Any:
        """The tree of a typed value."""
        contents = typed.contents_of(value)
        extra = []
        if kind == typed.DATACLASS:
            extra = sorted(contents.keys() - typed.declared_fields(type(value)))
        if kind not in (typed.ENUM, typed.NAMED_TUPLE):
            try:
                contents = withhold(contents, keys=tuple(name.split("/")[1:]))
            except RecursionError:
                self.refuse(name, f"it is nested over {MAX_DEPTH} levels deep, or contains itself")
        return [TYPED, kind, type(value).__name__, self.encode(contents, name, depth + 1), *extra]


def _typed_kind(value: Any) -> str:
    kind = typed.kind_of(type(value))
    return kind if kind and not isinstance(value, Tensor | torch.nn.Module) else ""


class InlineEncoder(TypedEncoder):
    """Keeps tensors and arrays inside the tree, for state that is small and needs no planning."""

    def get_metadata(self, ordered: OrderedDict[Any, Any]) -> Any:
        return state_dicts.get_metadata(ordered)

    def other(self, value: Any, name: str, depth: int) -> Any:
        if isinstance(value, Tensor):
            try:
                if is_dense(value):
                    return self.tensor(value, name)
                kind, parts = take_apart(value.detach())
            except Unsupported as reason:
                self.refuse(name, str(reason))
            return ["torch", kind, self.encode(parts, name, depth + 1)]
        if isinstance(value, torch.Size):
            return ["torch", "Size", ["list", *value]]
        if isinstance(value, torch.dtype | torch.device):
            return ["torch", type(value).__name__, str(value).removeprefix("torch.")]
        return super().other(value, name, depth)

    def tensor(self, value: Tensor, name: str) -> Any:
        """The tree of a dense tensor."""
        leaf = as_leaf(value)
        if isinstance(leaf, Sharded):
            raise Unsupported("a sharded tensor cannot be a part of this entry. Use its full_tensor()")
        stream = TensorStream([leaf])
        stream.await_devices()
        data = bytes(stream.view(0, stream.size, memoryview(bytearray(stream.size))))
        parts: list[Any] = [DTYPE_NAMES[leaf.dtype], list(leaf.shape), data]
        strides = unusual_strides(leaf)
        if not leaf.is_cpu:
            parts += [strides, "cuda"]
        elif strides:
            parts.append(strides)
        return ["torch", "tensor", self.encode(parts, name)]


class Inline:
    """Marks a part of an entry whose tensors are small, and are kept inside its tree."""

    def __init__(self, value: Any) -> None:
        self.value = value


class OfObject:
    """Marks a part of an entry that is stored as an object's state is, with the notes to make its tensors anew."""

    def __init__(self, value: Any) -> None:
        self.value = value


class NumberIn:
    """Marks a tensor of one element that a load gives as a Python number. To read it now might mean a wait."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class FlatPart(NamedTuple):
    """A part of an entry that has been taken apart already. It stands in the entry's value, in that part's place."""

    tree: Raw
    names: list[str]
    leaves: LeafColumns


class FlatState(InlineEncoder):
    """A rank's state, taken apart for a save. It refers to the live tensors, and copies none."""

    def __init__(self, refuses_typed: bool = False) -> None:
        super().__init__()
        self._refuses_typed = refuses_typed
        """For a state whose load will see no live value, and so no class."""
        self.names: list[str] = []
        self._leaves = Leaves()
        self.entries: list[tuple[list[str | int], str]] = []
        """The path and the kind of each entry, but for those that are a tensor and no more."""
        self.values: dict[str, bytes] = {}
        """The encoded tree of each of `entries`, by name."""
        self.deferrable: set[int] = set()
        """The `storage_id` of tensors that may be copied after `save` has returned."""
        self.optimizers: list[torch.optim.Optimizer] = []
        """Those whose state nothing else touches, on whatever device it is. They own the deferrable tensors."""
        self.buffers: Container[str] = ()
        """The names of the tensors that are a module's buffers. Set it before adding that module."""
        self.trained: AbstractSet[str] = frozenset()
        """The names of the trained parameters that began without NaN. One in them means that training diverged."""
        self._kind = ""
        """The kind of the entry that is being added."""

    @property
    def leaves(self) -> Leaves:
        """The tensors, in the order of `names`."""
        return self._leaves

    @leaves.setter
    def leaves(self, leaves: Iterable[Leaf]) -> None:
        self._leaves = Leaves(leaves)

    def add(self, path: list[str | int], kind: str, value: Any) -> None:
        """Add the entry at `path` in the user's `state`, with all the tensors in `value`."""
        name = entry_name(path)
        self._kind = kind
        self.takes_typed = kind in _KINDS_WITH_CLASSES and not self._refuses_typed
        self.values[name] = records.encode(self.encode(value, name))
        self.entries.append((path, kind))

    def add_tensors(self, tensors: Mapping[str, Any]) -> None:
        """Add entries that are just a tensor, by their names. Those need no tree."""
        for name, tensor in tensors.items():
            if isinstance(tensor, Tensor) and not tensor.is_contiguous() and _has_strides_to_keep(tensor):
                self.add([entry_key(name)], "data", tensor)  # Only a tree can note the strides.
            elif type(tensor) is Tensor and not tensor.is_meta:
                self.names.append(name)
                self._leaves.append(tensor)
            else:
                self.encode(tensor, name)

    def add_part(self, part: FlatPart) -> None:
        """Add its tensors. Its tree, if it has one, is for the caller to place."""
        self.names += part.names
        self._leaves.extend(part.leaves)

    def as_part(self, tree: bytes) -> FlatPart:
        leaves = self._leaves.columns()
        interned = leaves._replace(kinds=_interned(leaves.kinds), traits=_interned(leaves.traits))
        return FlatPart(Raw(tree), self.names, interned)

    def fields(self, value: Mapping[str, Any], name: str, depth: int) -> dict[str, Any]:
        tree = {}
        of_object = self._kind == "object"
        for key, item in value.items():
            child = f"{name}/{escape(key)}"
            # The common case by the shortest way: a state may have 100,000 tensors.
            if (
                (type(item) is Tensor or type(item) is Parameter)
                and not (of_object and item.requires_grad)
                and not item.is_meta
                and is_dense(item)
                and item.is_contiguous()
            ):
                self.names.append(child)
                self._leaves.append(item)
                if child in self.buffers:
                    tree[key] = _BUFFER if item.is_cpu else _CUDA_BUFFER
                else:
                    tree[key] = _TENSOR if item.is_cpu else _CUDA
            else:
                tree[key] = self.encode(item, child, depth)
        return tree

    def other(self, value: Any, name: str, depth: int) -> Any:
        if isinstance(value, Sharded):
            return self.leaf(value, name, _TENSOR)
        if isinstance(value, FlatPart):
            self.add_part(value)
            return value.tree
        if isinstance(value, NumberIn):
            return ["torch", NUMBER, self.leaf(value.tensor, name, _TENSOR)]
        if isinstance(value, OfObject):
            entry_kind = self._kind
            self._kind = "object"
            tree = self.encode(value.value, name, depth)
            self._kind = entry_kind
            return tree
        if isinstance(value, Inline):
            return InlineEncoder(takes_typed=self._kind == "optimizer").encode(value.value, name, depth)
        if self._kind == "data" and isinstance(value, dict) and _has_only_items(value):
            return self.encode(_as_built_in(value), name, depth)  # A load refills it, so it keeps its class.
        return super().other(value, name, depth)

    def tensor(self, value: Tensor, name: str) -> Any:
        leaf = as_leaf(value)
        notes: dict[str, Any] = {}
        if isinstance(leaf, Tensor) and (strides := unusual_strides(leaf)):
            notes["strides"] = strides
        if self._kind == "object" and is_dtensor(value):
            notes["placements"] = describe_placements(value)
        if self._kind == "object" and value.requires_grad and value.is_leaf:
            notes["trained"] = "parameter" if isinstance(value, Parameter) else "tensor"
        tag = _CUDA if isinstance(leaf, Tensor) and not leaf.is_cpu else _TENSOR
        return self.leaf(leaf, name, tag, notes)

    def array(self, value: np.ndarray[Any, Any], name: str) -> Any:
        if value.dtype.name not in DTYPES or value.dtype.kind not in "biufc" or not value.dtype.isnative:
            return super().array(value, name)
        rows = torch.from_numpy(np.require(value, requirements=["C", "W"]))
        strides = [stride // value.itemsize for stride in value.strides]
        unusual = not value.flags.c_contiguous and min(strides) > 0
        return self.leaf(rows, name, _NDARRAY, {"strides": strides} if unusual else None)

    def leaf(self, leaf: Leaf, name: str, tag: list[str], notes: dict[str, Any] | None = None) -> list[Any]:
        """Add a tensor to the list, and return the tree that stands for it."""
        self.names.append(name)
        self._leaves.append(leaf)
        if name in self.buffers and tag is not _NDARRAY:  # To DCP's writer, every name is a buffer's.
            tag = _BUFFER
            if not all(tensor.is_cpu for tensor in local_tensors(leaf)):
                notes = {**(notes or {}), "cuda": True}
        return [*tag, notes] if notes else tag


def flatten_part(value: Any, name: str, buffers: Container[str] = ()) -> FlatPart:
    """Take apart a value of an entry that is not of the kind `object`. `name` is its path."""
    flat = FlatState()
    flat.buffers = buffers
    return flat.as_part(records.encode(flat.encode(value, name)))


def flatten_tensors(tensors: Mapping[str, Any]) -> FlatPart | None:
    """Take apart the entries that are just a tensor. `None` if some need a tree."""
    flat = FlatState()
    flat.add_tensors(tensors)
    return None if flat.entries else flat.as_part(tree=b"")


def _interned(column: list[Any]) -> list[Any]:
    """The column with one object for all items that are equal. A few objects stay in the CPU's cache."""
    first: dict[Any, Any] = {}
    return [first.setdefault(item, item) for item in column]


class Targets(FlatState):
    """The tensors of a live value, for a load to fill. What cannot be stored is just not a target."""

    def __init__(self) -> None:
        super().__init__()
        self.arrays: dict[str, np.ndarray[Any, Any]] = {}
        """NumPy's arrays by name. They are not among the leaves."""
        self.originals: dict[str, Tensor] = {}
        """The user's own objects, for leaves that only stand for them."""
        self.typed_values: dict[str, Any] = {}
        """Dataclasses, enums and the like, by name."""
        self._kind = "data"
        self.takes_typed = True

    def by_name(self) -> dict[str, Leaf]:
        return dict(zip(self.names, self.leaves, strict=True))

    def other(self, value: Any, name: str, depth: int) -> Any:
        if isinstance(value, Tensor) and is_dense(value):
            self.originals[name] = value
            try:
                return self.tensor(value, name)
            except Unsupported as reason:
                raise CheckpointError(f"Cannot load into {name!r}: {reason}.") from None
        if kind := _typed_kind(value):
            self.typed_values[name] = value
            return self.typed(kind, value, name, depth)
        if not isinstance(value, Tensor):
            with suppress(CheckpointError):
                return super().other(value, name, depth)
        return ["unknown"]

    def array(self, value: np.ndarray[Any, Any], name: str) -> Any:
        self.arrays[name] = value
        return ["unknown"]


def targets_in(value: Any, name: str) -> Targets:
    """The tensors in a live value, under the names that they have if the value is called `name`."""
    targets = Targets()
    targets.encode(value, name)
    return targets


def _has_strides_to_keep(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, Parameter) and unusual_strides(tensor) is not None


def built_in_type(value: dict[Any, Any]) -> type:
    """The built-in class that an instance of any class of dict is stored as."""
    return next(cls for cls in (defaultdict, Counter, OrderedDict, dict) if isinstance(value, cls))


def _has_only_items(value: dict[Any, Any]) -> bool:
    """Whether a dict has no attributes, other than those that mirror its items."""
    attributes = vars(value) if type(value).__dictoffset__ else {}
    return all(key in value and value[key] is item for key, item in attributes.items())


def _as_built_in(value: dict[Any, Any]) -> Any:
    items = {key: value[key] for key in value}
    if isinstance(value, defaultdict):
        return defaultdict(value.default_factory, items)
    return built_in_type(value)(items)
