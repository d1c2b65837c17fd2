"""Rebuild a value from the tree that `flatten` has made of it."""

from collections import OrderedDict
from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckptio._compat import state_dicts
from ckptio.errors import StateMismatchError
from ckptio.format.values import Decoder, TypedNotes, contents_tree
from ckptio.tensors.composite import put_together
from ckptio.tensors.flatten import DTYPES, NUMBER
from ckptio.tensors.strides import allocate


class TypedRebuilder:
    """Makes typed values of their contents. This one knows no class; `ckptio.state.rebuilding` has one that does."""

    converted: Collection[str] = ()
    """The names of the values to give to `convert`."""

    def rebuild(self, notes: TypedNotes, contents: Any, name: str) -> Any:
        raise StateMismatchError(
            f"{name!r} was saved as the {notes.kind} {notes.class_name!r}, which this kind of load cannot rebuild. "
            "ckptio.load(url) gives its contents."
        )

    def convert(self, plain: Any, name: str) -> Any:
        """What to restore where the live state has a typed value, and the checkpoint may have plain data."""
        return plain


REBUILDER: ContextVar[TypedRebuilder | None] = ContextVar("rebuilder", default=None)
"""That of the entry which is being restored. Every `TorchDecoder` that is made meanwhile uses it."""
_NO_CLASSES = TypedRebuilder()


class TorchDecoder(Decoder):
    """Rebuilds torch's own types as well.

    A `NumberIn`, or a sparse or quantized tensor, can be built only once its parts have been read. With `build` off
    it is left out, and `incomplete` says that the tree must be decoded again afterwards. An inline tensor that was
    on a GPU goes through `to_gpu`, or without that stays on the host.
    """

    def __init__(
        self,
        leaf: Callable[[str, str], Any],
        build: bool = True,
        to_gpu: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(leaf)
        self._to_gpu = to_gpu
        self.build = build
        self.incomplete = False
        self._rebuilder = REBUILDER.get() or _NO_CLASSES
        self._to_convert = set(self._rebuilder.converted)
        if self._to_convert:  # Other loads are spared a check for each value.
            self.node = self._converted_node  # type: ignore[method-assign]

    def _converted_node(self, tree: Any, name: str, depth: int) -> Any:
        if contents_tree(tree) is not tree:
            self._to_convert.discard(name)  # Its contents come next, under the same name.
        value = type(self).node(self, tree, name, depth)
        return self._rebuilder.convert(value, name) if name in self._to_convert else value

    def typed(self, notes: TypedNotes, contents: Any, name: str) -> Any:
        return self._rebuilder.rebuild(notes, contents, name)

    def set_metadata(self, ordered: OrderedDict[Any, Any], metadata: Any) -> None:
        state_dicts.set_metadata(ordered, metadata)

    def torch(self, kind: str, parts: Any) -> Any:
        if kind == "tensor" and parts[4:] == ["cuda"]:
            on_host = self.torch(kind, parts[:4])
            return on_host if self._to_gpu is None else self._to_gpu(on_host)
        try:
            if kind in _REBUILT_AT_ONCE:
                return _REBUILT_AT_ONCE[kind](parts)
            self.incomplete = True
            if not self.build:
                return None
            return parts.item() if kind == NUMBER else put_together(kind, parts)
        except RuntimeError as error:
            raise ValueError(str(error)) from error


def _inline_tensor(parts: list[Any]) -> Tensor:
    """The reverse of `InlineEncoder.tensor`."""
    dtype, shape, data, *strides = parts
    if not data:
        return torch.empty(0, dtype=DTYPES[dtype], device="cpu").view(shape)
    rows = torch.from_numpy(np.frombuffer(data, np.uint8).copy()).view(DTYPES[dtype]).view(shape)
    return allocate(shape, rows.dtype, rows.device, *strides).copy_(rows) if any(strides) else rows


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch)[name]
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"no dtype is named {name!r}")
    return dtype


_REBUILT_AT_ONCE: dict[str, Callable[[Any], Any]] = {
    "Size": torch.Size,
    "device": torch.device,
    "dtype": _dtype,
    "tensor": _inline_tensor,
}
"""By stored kind: what rebuilds a value whose tree holds all of it."""
