"""A job of made-up saves for the tests of the agent's recovery. It needs no torch and no other process."""

import os
import struct
import time
from math import nan

from hypothesis import HealthCheck, settings

from ckptio.agent import protocol
from ckptio.agent.buffers import memory_file
from ckptio.format import records
from ckptio.format.names import Attempt
from ckptio.store.commit import Lineage, PendingCommit, saved_as
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.read.reader import CheckpointReader
from ckptio.store.read.verify import Verifier
from ckptio.store.run import Run
from ckptio.store.write.divergence import FloatSpan
from ckptio.store.write.placement import Share, pieces_of
from ckptio.store.write.sections import WritePlan
from ckptio.store.writers import packed
from ckptio.tiers.parts import PartRecord, PartSummary

JOB = "0123456789ab"
SIZE = 4
"""The bytes of each rank: one float of the only tensor."""

seeded = settings(
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def attempt(number):
    return Attempt(step=10 * number, job=JOB, number=number)


def data(number, rank, diverged=False):
    return struct.pack("<f", nan if diverged else 100 * number + rank)


def buffer_with(content):
    fd = memory_file("test-buffer")
    os.write(fd, content)
    return fd


class Job:
    def __init__(self, folder, nodes, ranks_per_node=1, local_dir=None):
        self.local_dir = local_dir
        self.folder, self.run = folder, Run(folder)
        self.nodes = [list(range(n * ranks_per_node, (n + 1) * ranks_per_node)) for n in range(nodes)]
        self.world_size = nodes * ranks_per_node
        self._shards = [(rank, ((rank,), (1,))) for rank in range(self.world_size)]
        self._table = records.Table(["w"], [0], [[records.Copy("float32", (self.world_size,), self._shards)]])
        self.run.mark(JOB)

    def setup(self, node, timeout=120, grace=60):
        return protocol.Setup(
            url=os.fsencode(self.folder),
            storage_options={},
            fsspec_settings=None,
            timeout=timeout,
            grace=grace,
            job=JOB,
            node=node,
            nodes=len(self.nodes),
            ranks=self.nodes[node],
            local_dir=self.local_dir and os.fsencode(self.disk_of(node)),
        )

    def disk_of(self, node):
        return str(self.local_dir / f"node-{node}")

    def node_of(self, rank):
        return rank // len(self.nodes[0])

    def write_plan(self, rank):
        share = Share(rank, SIZE, pieces_of([(0, self._shards[rank][1], 0)]), self._table)
        return WritePlan(rank, packed(share), values={}, trained=[FloatSpan(0, SIZE, "float32")])

    def pending_commit(self, number):
        return PendingCommit(
            attempt=attempt(number),
            index=records.encode(records.Index(self.nodes, [], self._table)),
            world_size=self.world_size,
            size=SIZE * self.world_size,
            metrics={},
            started=time.time(),
            blocked=0,
        )

    def handover(self, rank, number, durable, ready=None):
        """Saves take turns in two buffers."""
        summary = PartSummary(
            attempt=attempt(number),
            rank=rank,
            node=self.node_of(rank),
            node_size=len(self.nodes[0]),
            nodes=len(self.nodes),
            world_size=self.world_size,
            size=SIZE,
            durable=durable,
            lineage=Lineage(),
        )
        record = PartRecord(self.write_plan(rank), self.pending_commit(number) if rank == 0 else None)
        return protocol.Handover(summary, record, number % 2, SIZE, ready)

    def commits(self):
        return list(self.run.commits(self.run.sequences()).values())

    def committed(self):
        """The numbers of the committed saves, in commit order. Each must be valid and hold its own values."""
        numbers = []
        for commit in self.commits():
            checkpoint, number = Checkpoint(self.run, commit), commit.step // 10
            assert saved_as(commit) == attempt(number) and not Verifier().check(checkpoint)
            stored = [memoryview(bytearray(SIZE)) for _ in range(self.world_size)]
            CheckpointReader(checkpoint).read([(rank, 0, room) for rank, room in enumerate(stored)])
            wrong = {bytes(room) for rank, room in enumerate(stored) if room != data(number, rank)}
            assert wrong == ({data(number, 0, diverged=True)} if commit.diverged else set())
            numbers.append(number)
        return numbers


def worth_committing(whole_everywhere, durable):
    """Every save to storage that all nodes hold, and the newest that they hold even if it is a snapshot."""
    return sorted(number for number in whole_everywhere if durable[number] or number == max(whole_everywhere))
