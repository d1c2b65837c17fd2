"""torch.save files, through the unpickler behind `weights_only=True`.

Such a file is a zip of one pickle and of each storage's raw bytes. The pickle is given storages on the meta
device, which leaves each tensor's place in the file and reads none of its data.
"""

import pickle
import re
import struct
import zipfile
import zlib
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ckptio._compat import weights_only
from ckptio.convert.foreign.source import Excerpt, Extent, FindPiece, SourceFolder, Unreadable, UnreadTensor
from ckptio.errors import CheckpointError
from ckptio.format import typed
from ckptio.format.records import METADATA_LIMIT
from ckptio.tensors.flatten import DTYPE_NAMES, is_dense

ZIP = b"PK\x03\x04"
LEGACY = b"\x8a\x0a\x6c\xfc\x9c\x46"
"""The start of the magic number in a file from before torch 1.6."""

_WHAT = "torch.save file"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
"""What precedes a record: the signature, and the sizes of the name and the padding that follow."""
_GLOBAL = re.compile(r"GLOBAL (\S+)")


class Refused(CheckpointError):
    """A file is undamaged for all we know, but its pickle asks for more than data."""


class Archive:
    """One torch.save file.

    `value` is what was saved. Its tensors have no data, unless torch had to read the whole file.
    """

    def __init__(self, file: Excerpt) -> None:
        self._file = file
        self._storages: dict[str, torch.UntypedStorage] = {}
        """The storages on the meta device, by their keys in the pickle."""
        self._records: dict[torch.UntypedStorage, zipfile.ZipInfo] = {}
        """The record that holds the data of each of those."""
        with file.source.parsing(file.path, _WHAT):
            try:
                self.value = self._load()
            except pickle.UnpicklingError as error:
                raise _explain(str(error), file.source.run.where(file.path)) from None

    def _load(self) -> Any:
        """Load the pickle alone where that will do, and else the whole file."""
        if self._file.bytes_at(0, 4) != ZIP:
            return self._load_whole()
        with zipfile.ZipFile(self._file) as archive:
            records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "constants.pkl" in records:
            raise Refused(
                f"{self._file.source.run.where(self._file.path)} is a TorchScript program. If you trust it, "
                "save torch.jit.load(path).state_dict() instead."
            )
        if "data.pkl" not in records:
            raise ValueError("a zip without data.pkl")
        if any(info.compress_type for info in records.values()):
            return self._load_whole()
        if "byteorder" in records and self._content(records["byteorder"]) != b"little":
            return self._load_whole()
        data = self._content(records["data.pkl"])
        if weights_only.needs_tensor_data(data) or not weights_only.can_unpickle():
            return self._load_whole()
        value = weights_only.unpickle(data, partial(self._storage, records))
        # The bytes of such a tensor are not its values.
        if any(tensor.is_conj() or tensor.is_neg() for tensor in _tensors_in(value)):
            return self._load_whole()
        return value

    def _load_whole(self) -> Any:
        self._file.seek(0)
        return torch.load(self._file, map_location="cpu", weights_only=True)  # type: ignore[arg-type]

    def _storage(self, records: dict[str, zipfile.ZipInfo], key: str) -> torch.UntypedStorage:
        if key not in self._storages:
            record = records[f"data/{key}"]
            storage = self._storages[key] = torch.UntypedStorage(record.file_size, device="meta")
            self._records[storage] = record
        return self._storages[key]

    def _data_offset(self, record: zipfile.ZipInfo) -> int:
        """Where a record's data begins. Only its own header says how much padding comes before."""
        header = self._file.bytes_at(record.header_offset, _LOCAL_HEADER.size)
        signature, name_size, padding = _LOCAL_HEADER.unpack(header)
        start: int = record.header_offset + len(header) + name_size + padding
        if signature != ZIP or start + record.file_size > self._file.size:
            raise ValueError(f"the header of {record.filename[:200]!r} is damaged")
        return start

    def _content(self, record: zipfile.ZipInfo) -> bytes:
        """The checked bytes of a record that is no tensor."""
        if record.file_size > METADATA_LIMIT:
            raise ValueError(f"its pickle is larger than the limit of {METADATA_LIMIT >> 20} MiB")
        data = self._file.bytes_at(self._data_offset(record), record.file_size)
        if record.CRC not in (0, zlib.crc32(data)):  # torch writes 0 if told to skip checksums.
            raise ValueError(f"{record.filename[:200]!r} fails its checksum")
        return data

    def finder(self, tensor: Tensor) -> FindPiece:
        """What tells where the data of a dense tensor of `value` lies."""
        if not tensor.is_meta:
            return lambda: tensor
        record = self._records[tensor.untyped_storage()]
        strides = None if tensor.is_contiguous() else tensor.stride()
        first = int(tensor.storage_offset()) * tensor.element_size()
        size = _span(tensor)
        if size and first + size > record.file_size:
            raise ValueError(f"a tensor reaches past the end of {record.filename[:200]!r}")
        crc = record.CRC if record.CRC and size == record.file_size else None
        file = self._file

        def find() -> Extent:
            with file.source.parsing(file.path, _WHAT):
                return Extent(file.path, file.start + self._data_offset(record) + first, size, strides, crc)

        return find

    def tree(self) -> Any:
        """`value`, with its tensors added to the source, and an `UnreadTensor` in the place of each."""
        source = self._file.source
        added: dict[object, UnreadTensor] = {}

        def stand_in(tensor: Tensor) -> Any:
            if type(tensor) not in (Tensor, torch.nn.Parameter):
                return Unreadable(
                    f"it is a {type(tensor).__name__}, and may be one rank's shard. Save ordinary, whole tensors"
                )
            if not is_dense(tensor):
                return tensor
            storage = tensor.untyped_storage()
            if tensor.is_meta and storage not in self._records:
                return Unreadable("it was on the meta device when it was saved, and has no data")
            layout = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
            identity = (storage, layout, tensor.is_conj(), tensor.is_neg())  # Equal for tied tensors.
            if identity not in added:
                added[identity] = source.add_whole_tensor(
                    DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), self.finder(tensor)
                )
            return added[identity]

        with source.parsing(self._file.path, _WHAT):
            return _map_tensors(self.value, stand_in)


def _explain(complaint: str, where: str) -> Exception:
    """Tell a pickle that torch's restricted unpickler refuses from one that is damaged."""
    named = _GLOBAL.search(complaint)
    if named or "must be imported" in complaint:
        what = repr(named[1][:200]) if named else "an object"
        return Refused(
            f"{where} holds {what}, which torch.load(weights_only=True) "
            "refuses, since loading it could run code. If you trust it, load it in Python and save its tensors "
            "and plain values alone."
        )
    if f"Unsupported operand {pickle.FRAME[0]}" in complaint:
        return Refused(
            f"{where} was saved with a pickle_protocol above 3, which torch.load(weights_only=True) cannot read. "
            "If you trust it, load it in Python and save it with the default protocol."
        )
    return ValueError(complaint.rpartition("WeightsUnpickler error: ")[2].strip().partition("\n")[0])


def read_torch(source: SourceFolder, path: str) -> Any:
    """What a file holds, with an `UnreadTensor` for each tensor."""
    return Archive(source.open(path)).tree()


def _span(tensor: Tensor) -> int:
    """How many bytes of its storage lie from a tensor's first element to the end of its last."""
    if not tensor.numel():
        return 0
    last = sum((count - 1) * stride for count, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _tensors_in(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    _map_tensors(value, tensors.append)
    return tensors


def _map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """A copy of nested containers and typed values, with `change` applied to each tensor."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        changed = copy(value)  # This keeps its class, and what torch has noted on a state dict.
        for key, item in value.items():
            changed[key] = _map_tensors(item, change)
        return changed
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(item, change) for item in value)
    kind = typed.kind_of(type(value))
    if kind == typed.NAMED_TUPLE:
        return tuple.__new__(type(value), _map_tensors(list(value), change))
    if kind in typed.WITH_FIELDS:
        return typed.with_attributes(type(value), _map_tensors(typed.fields_of(value), change))
    return value
