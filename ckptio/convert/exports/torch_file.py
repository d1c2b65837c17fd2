"""A file for `torch.load`, with plain values and ties, written without holding its tensors."""

from collections import OrderedDict
from functools import partial
from typing import Any

import numpy as np
import torch

from ckptio._compat.state_dicts import get_metadata, with_metadata
from ckptio._compat.weights_only import refused_globals
from ckptio.convert.exports.conversion import check_range
from ckptio.convert.exports.layout import ExportFile, ExportLayout
from ckptio.convert.exports.selection import Selection
from ckptio.convert.exports.torch_save import SaveRecorder
from ckptio.errors import ConfigError, listed
from ckptio.format.records import Copy
from ckptio.format.values import Encoder, child
from ckptio.state.as_dicts import ByRank, plan_whole
from ckptio.state.load_context import LoadContext
from ckptio.store.read.reader import CheckpointReader
from ckptio.tensors.flatten import DTYPES


def lay_out(selection: Selection, name: str) -> ExportLayout:
    """Describe the one file, `name`."""
    recorder = SaveRecorder()
    value = _portable(_load_without_data(selection, recorder), selection.rank)
    if selection.key is not None:
        value = _descend(value, selection.key)
    if selection.dtype is not None:
        value = _cast_sparse(value, selection.key or "", DTYPES[selection.dtype])
    parts = recorder.save(value)
    if refused := refused_globals(recorder.pickled):
        selection.warnings.append(
            f"torch.load will need safe_globals for {listed(refused)}, or weights_only=False."
        )
    return ExportLayout([[ExportFile(name, parts)]], recorder.storage_count, tied={})


class _PlaceholderContext(LoadContext):
    """Gives placeholders for tensors. Only the parts of sparse and quantized ones are read, to be put together."""

    def __init__(self, selection: Selection, recorder: SaveRecorder) -> None:
        super().__init__(selection.checkpoint, rank=0, world_size=1)
        self._selection = selection
        self._recorder = recorder

    def fresh(self, name: str, copy: Copy, tag: str = "tensor", device: torch.device | None = None) -> Any:
        self.dtype(copy)  # Raises if this torch lacks the dtype.
        if self._selection.tags.get(name) == "part":
            return super().fresh(name, copy, tag, device)
        return self._recorder.placeholder(partial(self._selection.exported, name, copy))


def _load_without_data(selection: Selection, recorder: SaveRecorder) -> dict[Any, Any]:
    """The selected entries as `ckptio.load` would return them, but with the recorder's placeholders."""
    checkpoint = selection.checkpoint
    context = _PlaceholderContext(selection, recorder)
    entries: dict[Any, Any] = {}
    unselected = checkpoint.paths.keys() - set(selection.entries)
    finish = plan_whole(context, entries, unselected)
    context.filler.run(CheckpointReader(checkpoint))
    finish()
    return entries


def _portable(value: Any, rank: int | None) -> Any:
    """A value without ckptio's own types, and without NumPy's, which `weights_only` refuses."""
    if isinstance(value, ByRank) and rank is not None:
        if rank not in value:
            raise ConfigError(f"Rank {rank} lacked a value that differed between the ranks {listed(value)}.")
        return _portable(value[rank], rank)
    if type(value) in (dict, OrderedDict, ByRank):
        items = {key: _portable(item, rank) for key, item in value.items()}
        ordered = OrderedDict(items) if type(value) is OrderedDict else items
        return with_metadata(ordered, get_metadata(value))
    if type(value) in (list, tuple):
        return type(value)(_portable(item, rank) for item in value)
    if isinstance(value, np.generic) and value.dtype.kind in "biufcSU":
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.name in DTYPES and value.dtype.isnative:
        return torch.from_numpy(value)
    return value


def _cast_sparse(value: Any, name: str, dtype: torch.dtype) -> Any:
    """A value with its sparse floating-point tensors in `dtype`. Unlike dense ones, they are in memory."""
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = _cast_sparse(item, f"{name}/{key}", dtype)
    elif type(value) in (list, tuple):
        return type(value)(_cast_sparse(item, f"{name}/{index}", dtype) for index, item in enumerate(value))
    elif isinstance(value, torch.Tensor) and value.layout != torch.strided and value.is_floating_point():
        numbers = value.coalesce().values() if value.is_sparse else value.values()
        check_range(name.lstrip("/"), numbers.double().numpy(), dtype)
        return value.to(dtype)
    return value


def _descend(value: Any, key: str) -> Any:
    """The value under `key`, a name as `ckptio show` prints it."""
    for part in key.split("/"):
        if isinstance(value, dict):
            value = {child("", name, Encoder().encode(name, key)): item for name, item in value.items()}
        elif isinstance(value, list | tuple):
            value = {f"/{index}": item for index, item in enumerate(value)}
        if not isinstance(value, dict) or f"/{part}" not in value:
            raise ConfigError(
                f"{key!r} lies within a value that differed between ranks. Choose one with --rank."
            )
        value = value[f"/{part}"]
    return value
