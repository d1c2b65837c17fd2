"""A `StorageWriter` and a `StorageReader` that put `torch.distributed.checkpoint` on a ckptio run."""

from ckptio.integrations.dcp.reader import Reader
from ckptio.integrations.dcp.writer import Writer

__all__ = ["Reader", "Writer"]
