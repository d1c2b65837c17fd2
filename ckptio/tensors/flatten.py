"""Objects that hold tensors, as trees of plain values and a list of named tensors; and back."""

import gc
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from ckptio.errors import CheckpointError
from ckptio.format import records
from ckptio.format.dtypes import ITEM_SIZE
from ckptio.format.names import entry_name, escape
from ckptio.format.values import Decoder, Encoder
from ckptio.tensors.shards import Leaf, Sharded, Unsupported, as_leaf
from ckptio.tensors.stream import Stream

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ITEM_SIZE if hasattr(torch, name)}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_TENSOR, _BUFFER, _CUDA, _NDARRAY = ["tensor"], ["buffer"], ["cuda"], ["ndarray"]
_SPARSE = {
    "sparse_coo": ("_indices", "_values"),
    "sparse_csr": ("crow_indices", "col_indices", "values"),
    "sparse_bsr": ("crow_indices", "col_indices", "values"),
    "sparse_csc": ("ccol_indices", "row_indices", "values"),
    "sparse_bsc": ("ccol_indices", "row_indices", "values"),
}


@contextmanager
def collector_paused() -> Iterator[None]:
    """Describing many tensors makes many small objects, and each full collection walks all of torch."""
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


class InlineEncoder(Encoder):
    """Keeps tensors and arrays inside the tree, for state that is small and needs no planning."""

    def other(self, value: Any, name: str, depth: int) -> Any:
        if isinstance(value, Tensor):
            try:
                if is_dense(value):
                    return self.tensor(value, name)
                kind, pieces = _take_apart(value.detach())
            except Unsupported as reason:
                self.refuse(name, str(reason))
            return ["torch", kind, self.encode(pieces, name, depth + 1)]
        if isinstance(value, torch.Size):
            return ["torch", "Size", ["list", *value]]
        if isinstance(value, torch.dtype | torch.device):
            return ["torch", type(value).__name__, str(value).removeprefix("torch.")]
        return super().other(value, name, depth)

    def tensor(self, value: Tensor, name: str) -> Any:
        leaf = as_leaf(value)
        if isinstance(leaf, Sharded):
            raise Unsupported("a sharded tensor cannot be a part of this entry. Use its full_tensor()")
        stream = Stream([leaf])
        stream.await_devices()
        data = bytes(stream.view(0, stream.size, memoryview(bytearray(stream.size))))
        return ["torch", "tensor", self.encode([DTYPE_NAMES[leaf.dtype], list(leaf.shape), data], name)]


class Inline:
    """Marks a part of an entry as one for `InlineEncoder`."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Flat(InlineEncoder):
    """A rank's state, taken apart for a save."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.leaves: list[Leaf] = []
        self.entries: list[tuple[list[str | int], str]] = []
        """The path and the kind of each entry, but for those that are a tensor and no more."""
        self.values: dict[str, bytes] = {}
        self.deferrable: set[int] = set()
        """The `storage_id` of tensors that may be copied after `save` has returned."""
        self.optimizers: list[torch.optim.Optimizer] = []
        """Those that own the deferrable tensors."""
        self.buffers: Container[str] = ()
        self.trained: set[str] = set()
        """The names of the trained parameters that began without NaN. One in them means that training diverged."""

    def add(self, path: list[str | int], kind: str, value: Any) -> None:
        name = entry_name(path)
        self.values[name] = records.encode(self.encode(value, name))
        self.entries.append((path, kind))

    def add_tensors(self, tensors: Mapping[str, Any]) -> None:
        for name, tensor in tensors.items():
            if type(tensor) is Tensor and tensor.is_cpu:
                self.names.append(name)
                self.leaves.append(tensor)
            else:
                self.encode(tensor, name)

    def fields(self, value: Mapping[str, Any], name: str, depth: int) -> dict[str, Any]:
        tree = {}
        for key, item in value.items():
            child = f"{name}/{escape(key)}"
            # The common case by the shortest way: a state may have 100,000 tensors.
            if (type(item) is Tensor or type(item) is Parameter) and item.is_cpu and is_dense(item):
                self.names.append(child)
                self.leaves.append(item)
                tree[key] = _BUFFER if child in self.buffers else _TENSOR
            else:
                tree[key] = self.encode(item, child, depth)
        return tree

    def other(self, value: Any, name: str, depth: int) -> Any:
        if isinstance(value, Sharded):
            return self.leaf(value, name, _TENSOR)
        if isinstance(value, Inline):
            return InlineEncoder().encode(value.value, name, depth)
        return super().other(value, name, depth)

    def tensor(self, value: Tensor, name: str) -> Any:
        leaf = as_leaf(value)
        return self.leaf(leaf, name, _CUDA if isinstance(leaf, Tensor) and leaf.is_cuda else _TENSOR)

    def array(self, value: np.ndarray[Any, Any], name: str) -> Any:
        if value.dtype.name not in DTYPES or value.dtype.kind not in "biufc" or not value.dtype.isnative:
            return super().array(value, name)
        return self.leaf(torch.from_numpy(np.require(value, requirements=["C", "W"])), name, _NDARRAY)

    def leaf(self, leaf: Leaf, name: str, tag: list[str]) -> list[str]:
        self.names.append(name)
        self.leaves.append(leaf)
        return _BUFFER if name in self.buffers else tag


class Targets(Flat):
    """The tensors of a live value, for a load to fill. What cannot be stored is just not a target."""

    def __init__(self) -> None:
        super().__init__()
        self.arrays: dict[str, np.ndarray[Any, Any]] = {}
        self.originals: dict[str, Tensor] = {}
        """The user's own objects, for leaves that only stand for them."""

    def other(self, value: Any, name: str, depth: int) -> Any:
        if isinstance(value, Tensor) and is_dense(value):
            self.originals[name] = value
            try:
                return self.tensor(value, name)
            except Unsupported as reason:
                raise CheckpointError(f"Cannot load into {name!r}: {reason}.") from None
        with suppress(CheckpointError):
            if not isinstance(value, Tensor):
                return super().other(value, name, depth)
        return ["unknown"]

    def array(self, value: np.ndarray[Any, Any], name: str) -> Any:
        self.arrays[name] = value
        return ["unknown"]


class TorchDecoder(Decoder):
    """Rebuilds torch's own types as well.

    A sparse or quantized tensor can only be built once its parts have been read. With `build` off it is
    left out, and `incomplete` says that the tree must be decoded again afterwards.
    """

    def __init__(self, leaf: Callable[[str, str], Any], build: bool = True) -> None:
        super().__init__(leaf)
        self.build, self.incomplete = build, False

    def torch(self, kind: str, parts: Any) -> Any:
        try:
            if kind in _SMALL:
                return _SMALL[kind](parts)
            self.incomplete = True
            return _put_together(kind, parts) if self.build else None
        except RuntimeError as error:
            raise ValueError(str(error)) from error


def _take_apart(tensor: Tensor) -> tuple[str, dict[str, Any]]:
    layout = str(tensor.layout).removeprefix("torch.")
    if layout in _SPARSE:
        pieces = {part.strip("_"): getattr(tensor, part)() for part in _SPARSE[layout]}
        return layout, pieces | {
            "size": list(tensor.shape),
            "coalesced": tensor.is_sparse and tensor.is_coalesced(),
        }
    if tensor.dtype in (torch.qint8, torch.quint8, torch.qint32):
        if tensor.qscheme() == torch.per_tensor_affine:
            return "quantized", {
                "data": tensor.int_repr(),
                "scale": tensor.q_scale(),
                "zero": tensor.q_zero_point(),
            }
        return "quantized", {
            "data": tensor.int_repr(),
            "scale": tensor.q_per_channel_scales(),
            "zero": tensor.q_per_channel_zero_points(),
            "axis": tensor.q_per_channel_axis(),
        }
    kind = "nested" if tensor.is_nested else tensor.dtype if tensor.is_quantized else layout
    raise Unsupported(f"{kind} tensors are not supported. Convert it to ordinary tensors")


def _put_together(kind: str, parts: dict[str, Any]) -> Tensor:
    if kind == "quantized":
        if "axis" in parts:
            return torch._make_per_channel_quantized_tensor(
                parts["data"], parts["scale"], parts["zero"], parts["axis"]
            )
        return torch._make_per_tensor_quantized_tensor(parts["data"], parts["scale"], parts["zero"])
    pieces = [parts[part.strip("_")] for part in _SPARSE[kind]]
    extra = {"is_coalesced": parts["coalesced"]} if kind == "sparse_coo" else {}
    tensor: Tensor = getattr(torch, f"{kind}_tensor")(*pieces, parts["size"], check_invariants=True, **extra)
    return tensor


def _inline_tensor(parts: list[Any]) -> Tensor:
    dtype, shape, data = parts
    flat = torch.from_numpy(np.frombuffer(data, np.uint8).copy())
    return (flat.view(DTYPES[dtype]) if data else torch.empty(0, dtype=DTYPES[dtype], device="cpu")).view(
        shape
    )


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch)[name]
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"no dtype is named {name!r}")
    return dtype


_SMALL: dict[str, Callable[[Any], Any]] = {
    "Size": torch.Size,
    "device": torch.device,
    "dtype": _dtype,
    "tensor": _inline_tensor,
}
