"""The DDP that `replicate` builds at a module's first forward pass, which is after a resume.

A new DDP gives every rank the first one's parameters. A resumed run had that done long ago, and doing it again
would merge those that have come to differ since.
"""

import sys
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


def replication(module: nn.Module) -> Any:
    """torch's record of a module that was given to `replicate`, or `None`."""
    composable = sys.modules.get("torch.distributed._composable.replicate")
    return composable.replicate.state(module) if composable and isinstance(module, composable.DDP) else None


class Restart:
    """Takes the place of the record's `lazy_init` until that is called.

    Building the DDP at once would lose any communication hook that is registered later.
    """

    def __init__(
        self, record: Any, restored: Collection[int], order: str, rehearse: Callable[[Any, str], None]
    ) -> None:
        self.order = order
        """Of the buckets, which a save before the first forward pass must pass on."""
        self._record, self._restored, self._rehearse = record, restored, rehearse

    def __call__(self) -> None:
        torch.compiler.disable(self._start)()

    def _start(self) -> None:
        record = self._record
        del record.lazy_init
        evens_out = record._init_kwargs.get("init_sync", True)
        record._init_kwargs["init_sync"] = False
        record.lazy_init()
        group = record._ddp.process_group
        for parameter in record._param_list if evens_out else ():
            if id(parameter) not in self._restored:
                dense = parameter.detach().contiguous()
                dist.broadcast(dense, dist.get_global_rank(group, 0), group)
                parameter.detach().copy_(dense)
        self._rehearse(record._ddp, self.order)
