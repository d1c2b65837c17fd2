"""A simulation of 4,096 ranks on 512 nodes with a 70B model: python -m benchmarks.scale

One process runs the real planning, manifest, commit and load-planning code for FSDP over all ranks, on the
tensors of Llama 3 70B with AdamW. No tensor data exists, and the messages between ranks are function calls.
Figures are seconds of CPU. DCP's planner gets the same tensors on fewer ranks as well, since its input
grows with ranks times tensors.
"""

import argparse
import gc
import time
from contextlib import contextmanager

import torch
from msgspec import Raw, msgpack
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan, WriteItem
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from benchmarks.measure import scratch
from ckptio.format import names, records
from ckptio.format.records import BLOCK, File, Section
from ckptio.store.checkpoint import Checkpoint
from ckptio.store.commit import Draft, Lineage, commit
from ckptio.store.run import Run
from ckptio.store.write import publish_manifest
from ckptio.store.writers import packed
from ckptio.tensors.flatten import Flat
from ckptio.tensors.plan import Assignment, Form
from ckptio.tensors.planner import Plan, Planner
from ckptio.tensors.saver import Ticket, judge
from ckptio.tensors.shards import Sharded

PER_NODE = 8


def shapes():
    layer = {"q": (8192, 8192), "k": (1024, 8192), "v": (1024, 8192), "o": (8192, 8192), "norm1": (8192,)}
    layer |= {"gate": (28672, 8192), "up": (28672, 8192), "down": (8192, 28672), "norm2": (8192,)}
    found = {"embed": (128256, 8192), "norm": (8192,), "head": (128256, 8192)}
    return found | {f"layers.{n}.{name}": shape for n in range(80) for name, shape in layer.items()}


def region(shape, rank, world):
    rows = -(-shape[0] // world)
    count = min(rows, shape[0] - rank * rows)
    return ((rank * rows, *(0,) * (len(shape) - 1)), (count, *shape[1:])) if count > 0 else None


def tensors():
    """Names and shapes; a step count has no shape."""
    for name, shape in shapes().items():
        yield f"model/{name}", shape
        yield f"optimizer/state/{name}/exp_avg", shape
        yield f"optimizer/state/{name}/exp_avg_sq", shape
        yield f"optimizer/state/{name}/step", ()


def flat_of(rank, world):
    flat, shards = Flat(), {}
    for name, shape in tensors():
        if shape and shape not in shards:
            mine = region(shape, rank, world)
            shards[shape] = Sharded(torch.float32, shape, 0, (mine,) if mine else (), ())
        flat.names.append(name)
        flat.leaves.append(shards[shape] if shape else torch.ones(()))
    return flat


@contextmanager
def clock(what, figures):
    started = time.process_time()
    yield
    figures[what] = time.process_time() - started


def simulate(world, folder):
    figures, nodes = {}, [list(range(first, first + PER_NODE)) for first in range(0, world, PER_NODE)]
    flat = flat_of(world // 2, world)
    schema, own = Form(flat).describe()
    stakes = [
        [(0, (mine,) if (mine := region(shape, rank, world)) else ()) if shape else stake
         for (_, shape), stake in zip(schema.kinds, own, strict=True)]
        for rank in range(world)
    ]  # fmt: skip
    with clock("first save: the plan, on rank 0", figures):
        planner = Planner([schema], [0] * world, stakes)
        sent = msgpack.encode(planner.plan([dict.fromkeys(planner.doubted(), b"equal")], [0] * world))
    with clock("first save: taking up the plan, on each rank", figures):
        plan = msgpack.decode(sent, type=Plan)
        assignment = Assignment(plan, Form(flat), world // 2, packed)
    with clock("later saves: checking the plan, on each rank", figures):
        assert Form(flat) == assignment.form
        proofs = assignment.proofs(flat)
    entries = [(["model"], "module", "a"), (["optimizer"], "optimizer", "b")]
    tickets = [
        msgpack.encode(
            Ticket(None, None, False, proofs, [*entries, (["ckptio.random"], "random", str(rank))])
        )
        for rank in range(world)
    ]
    with clock("later saves: meeting the ranks, on rank 0", figures):
        decoder, listed = msgpack.Decoder(Ticket), []
        assert not judge([decoder.decode(ticket) for ticket in tickets], listed).replan
        index = records.encode({"nodes": nodes, "entries": listed, "tensors": Raw(assignment.encoded_table)})

    # Only the manifests that the loads below should need are written; reading any other would fail.
    run, attempt = Run(folder / str(world)), names.Attempt(1, "0" * 12, 1)
    digests = ["0" * 32] * len(nodes)
    for node in {0, len(nodes) // 2}:
        placements = {r: Assignment(plan, Form(flat_of(r, world)), r, packed).placement for r in nodes[node]}
        with clock("every save: a node's manifest", figures):
            sections = []
            for rank, placement in placements.items():
                files = [
                    File(f"{attempt}/{f.path}", f.size, [1 << 31] * -(-f.size // BLOCK))
                    for f in placement.files
                ]
                sections.append(records.encode(Section(rank, files, placement.pieces, {})))
            digests[node] = publish_manifest(run, str(attempt), node, sections)
    with clock("every save: the commit, on rank 0", figures):
        record = commit(run, Draft(attempt, index, world, plan.size, {}, time.time(), 0), digests, Lineage())
    with clock("load: finding a rank's pieces", figures):
        checkpoint = Checkpoint(run, record)
        for name, leaf in zip(flat.names, flat.leaves, strict=True):
            for wanted in leaf.regions if isinstance(leaf, Sharded) else [((), ())]:
                assert checkpoint.locate(name, checkpoint.copies(name)[0], wanted)
    read = len({data.node for data in checkpoint._ranks.values()})
    print(f"\nckptio, {world} ranks, {len(flat.names)} tensors, {plan.size / 1e9:.0f} GB (simulated)")
    print(
        f"  the index takes {len(index) / 1e6:.1f} MB; a loading rank reads {read} of {len(nodes)} manifests"
    )
    for what, seconds in figures.items():
        print(f"  {what:50}{seconds:8.3f} s")
    return figures["first save: the plan, on rank 0"]


def dcp_planner(world):
    """Only the global step on rank 0, without the gathering and pickling around it."""
    properties, plans = TensorProperties(dtype=torch.float32), []
    for rank in range(world):
        items, data = [], {}
        for name, shape in tensors():
            if mine := region(shape, rank, world) if shape else ((), ()):
                if shape not in data:
                    chunk = ChunkStorageMetadata(*map(torch.Size, mine))
                    data[shape] = TensorWriteData(chunk, properties, torch.Size(shape))
                kind = WriteItemType.SHARD if shape else WriteItemType.TENSOR
                items.append(
                    WriteItem(MetadataIndex(name, data[shape].chunk.offsets), kind, tensor_data=data[shape])
                )
        plans.append(SavePlan(items, planner_data={}))
    planner, started = DefaultSavePlanner(), time.process_time()
    planner.create_global_plan(plans)
    return time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--dcp-ranks", type=int, default=512, help="4096 needs over 10 GB and several minutes"
    )
    compared = parser.parse_args().dcp_ranks
    gc.disable()  # For both: the collector would walk DCP's millions of objects again and again.
    with scratch() as folder:
        ours = {world: simulate(world, folder) for world in sorted({compared, 4096})}
    theirs = dcp_planner(compared)
    print(f"\nDCP's plan for {compared} ranks: {theirs:.1f} s, {theirs / ours[compared]:.0f} times ckptio's")


if __name__ == "__main__":
    main()
