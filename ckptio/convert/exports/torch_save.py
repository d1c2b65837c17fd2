"""Have `torch.save` lay out a file whose tensors have not been read.

`torch.save` wants every tensor in memory. So it is given blank ones, which take address space and no memory, and
a file that only records the writes. A write from a blank's address stands for that tensor's bytes. The checksums
are left open, and are filled in as the real bytes go by.

`torch.serialization.skip_data` would not do: it refuses quantized tensors, and does not say which gap is whose.
"""

import ctypes
import mmap
import re
import struct
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NoReturn, SupportsIndex

import numpy as np
import torch

from ckptio._compat.unchecked_save import save_without_checksums
from ckptio.convert.exports.layout import Crc32Field, ExportTensor, FilePart, TensorRange, size_of
from ckptio.errors import CheckpointError
from ckptio.tensors.flatten import DTYPES

# A ZIP file states the CRC-32 of a record twice: in the descriptor that follows its data, and in its entry of the
# directory at the end. An empty record has no descriptor, and a CRC of 0.
_DESCRIPTOR = b"PK\x07\x08"
_DESCRIPTOR_CRC_OFFSET = 4
_ENTRY = b"PK\x01\x02"
_ENTRY_CRC_OFFSET = 16
_ENTRY_SIZES = struct.Struct("<24xI3H12x")
"""The fixed part of an entry: the size of its record, and the sizes of the three fields that follow."""

_SUB_BYTE_INTEGER = re.compile(r"u?int[1-7]")


class SaveRecorder:
    """Runs `torch.save` once, on a value with `placeholder`s in it, and keeps what it writes."""

    def __init__(self) -> None:
        self._writes: list[bytes | TensorRange] = []
        self._blanks: dict[tuple[int, int], ExportTensor] = {}
        """By address and size: the blank tensors that torch has pickled, and has yet to write."""

    def placeholder(self, describe: Callable[[], ExportTensor]) -> object:
        """An object that is saved as a tensor would be. `describe` is called only if it is saved."""
        return _TensorPlaceholder(describe, self)

    def save(self, value: Any) -> list[FilePart]:
        """The parts of the file that `torch.save(value, path)` would write, given the real tensors."""
        save_without_checksums(value, self)  # They would be sums of gigabytes of zeros.
        if self._blanks:  # Their zeros would be in the file.
            _refuse_this_torch()
        return _with_crc_fields(self._writes)

    @property
    def pickled(self) -> bytes:
        """The pickle, which is the first record."""
        data = next(write for write, following in pairwise(self._writes) if _describes(following, write))
        assert isinstance(data, bytes)
        return data

    @property
    def storage_count(self) -> int:
        """How many storages the file has. Tied tensors share one. The name of each record is a write of its own."""
        return sum(isinstance(write, bytes) and write.startswith(b"archive/data/") for write in self._writes)

    def blank(self, tensor: ExportTensor) -> torch.Tensor:
        """A tensor of the same shape and dtype. It is read-only, so the kernel sets no memory aside for it."""
        shape = tensor.shape
        dtype = DTYPES[tensor.dtype]
        if not tensor.size:
            return torch.empty(shape, dtype=dtype, device="cpu")
        memory = _blank_memory(tensor.size)
        blank = torch.frombuffer(memory, dtype=dtype).view(shape)
        self._blanks[blank.data_ptr(), tensor.size] = tensor
        return blank

    def write(self, data: memoryview) -> int:
        """Called by torch, with a view of its own memory."""
        address = np.frombuffer(data, np.uint8).ctypes.data
        tensor = self._blanks.pop((address, len(data)), None)
        self._writes.append(bytes(data) if tensor is None else TensorRange(tensor, 0, tensor.size))
        return len(data)

    def flush(self) -> None:
        """Called by torch."""


class _TensorPlaceholder:
    """Becomes a blank tensor if it is pickled. Until then no code can take it for one with data."""

    def __init__(self, describe: Callable[[], ExportTensor], recorder: SaveRecorder) -> None:
        self._describe = describe
        self._recorder = recorder

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        tensor = self._describe()
        blank = self._recorder.blank(tensor)
        if not _SUB_BYTE_INTEGER.fullmatch(tensor.dtype):
            return blank.__reduce_ex__(protocol)
        # torch loads these but cannot save them. It saves this other dtype of one byte as raw bytes and a name.
        rebuild, arguments = blank.view(torch.bits8).__reduce_ex__(protocol)
        return rebuild, tuple(blank.dtype if argument is torch.bits8 else argument for argument in arguments)


def _blank_memory(size: int) -> ctypes.Array[ctypes.c_char]:
    """Read-only memory that does not say so. torch would warn, and the filters of warnings are all threads'."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    memory = (ctypes.c_char * size).from_address(np.frombuffer(mapping, np.uint8).ctypes.data)
    vars(memory)["mapping"] = mapping  # It must last as long as the tensor.
    return memory


def _with_crc_fields(writes: list[bytes | TensorRange]) -> list[FilePart]:
    """torch's writes, with a `Crc32Field` in each place where the file states the CRC of a record."""
    parts: list[FilePart] = []
    crc_fields: list[Crc32Field] = []
    for write in writes:
        if isinstance(write, bytes) and parts and _describes(write, parts[-1]):
            crc_fields.append(Crc32Field(part_index=len(parts) - 1))
            parts += _put_crc(write, _DESCRIPTOR_CRC_OFFSET, crc_fields[-1])
        else:
            parts.append(write)
    # The directory is one write. Only a few short ones, which say where it is, come after it.
    for index, part in reversed(list(enumerate(parts))):
        if isinstance(part, bytes) and part.startswith(_ENTRY):
            return [*parts[:index], *_directory_parts(part, crc_fields), *parts[index + 1 :]]
    _refuse_this_torch()


def _describes(write: FilePart, data: FilePart) -> bool:
    """Whether a write is the descriptor of `data`: the signature, a CRC, and the size twice, in 4 or 8 bytes."""
    if not (isinstance(write, bytes) and len(write) in (16, 24) and write.startswith(_DESCRIPTOR)):
        return False
    sizes = struct.unpack("<II" if len(write) == 16 else "<QQ", write[8:])
    return sizes == (size_of(data), size_of(data))


def _directory_parts(directory: bytes, crc_fields: list[Crc32Field]) -> list[FilePart]:
    """The directory with its CRCs left open. `crc_fields` are those of the records with data, in order."""
    parts: list[FilePart] = []
    unused_fields = crc_fields[::-1]
    start = 0
    while start < len(directory):
        record_size, *field_sizes = _ENTRY_SIZES.unpack_from(directory, start)
        entry = directory[start : start + _ENTRY_SIZES.size + sum(field_sizes)]
        if not record_size:
            parts.append(entry)
        elif unused_fields:
            parts += _put_crc(entry, _ENTRY_CRC_OFFSET, unused_fields.pop())
        else:
            _refuse_this_torch()
        start += len(entry)
    if unused_fields:
        _refuse_this_torch()
    return parts


def _put_crc(data: bytes, offset: int, field: Crc32Field) -> list[FilePart]:
    return [data[:offset], field, data[offset + field.size :]]


def _refuse_this_torch() -> NoReturn:
    """torch does not promise how it cuts a file into writes, so each thing that is relied on here is checked."""
    raise CheckpointError(
        f"Cannot write the files of torch {torch.__version__}. Export to safetensors, or use "
        "torch.save(ckptio.load(url), path)."
    )
