"""`dcp.save` and `dcp.load` with ckptio's storage and with torch's, for an FSDP2 model."""

from functools import partial

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.integrations.engines import compare
from benchmarks.integrations.sides import Side, moments, network
from ckptio.integrations.dcp import Reader, Writer


def build(folder, layers):
    model = fully_shard(network(layers), mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(1, 2048)).square().mean().backward()
    optimizer.step()
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def side(writer, reader):
        return Side(
            lambda path: dcp.save(state, storage_writer=writer(path)),
            lambda path: dcp.load(state, storage_reader=reader(path)),
        )

    sides = {
        "FileSystemWriter": side(dcp.FileSystemWriter, dcp.FileSystemReader),
        "FileSystemWriter, 4 threads": side(
            partial(dcp.FileSystemWriter, thread_count=4), dcp.FileSystemReader
        ),
        "ckptio": side(Writer, Reader),
    }
    return sides, lambda: [moment.to_local() for moment in moments(optimizer)]


if __name__ == "__main__":
    compare("torch.distributed.checkpoint", build)
