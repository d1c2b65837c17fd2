"""`torch.save` without its checksums. In an older torch, the public switch for them is the whole process's."""

import io
import pickle
from functools import cache
from typing import Any

import torch

from ckptio.log import log


def save_without_checksums(value: Any, file: Any) -> None:
    """As `torch.save`, for a caller who fills in the checksums. If this torch has changed, it computes them."""
    if _works():
        _save(value, file)
    else:
        torch.save(value, file)


@cache
def _works() -> bool:
    file = io.BytesIO()
    try:
        _save(torch.ones(1, dtype=torch.uint8, device="cpu"), file)
        file.seek(0)
        return bool(torch.load(file, weights_only=True, mmap=False).item() == 1)
    except Exception as error:
        log.debug("torch's writer has changed: %r", error)
        return False


def _save(value: Any, file: Any) -> None:
    serialization: Any = torch.serialization
    settings = [False]
    if hasattr(serialization, "_get_storage_alignment"):  # Since torch 2.7.
        settings.append(serialization._get_storage_alignment())
    writer_class: Any = torch._C.PyTorchFileWriter
    writer = writer_class(file, *settings)
    try:
        serialization._save(
            value, writer, pickle, serialization.DEFAULT_PROTOCOL, _disable_byteorder_record=False
        )
    finally:
        writer.write_end_of_file()
