"""Send a rank's part of each save to its partners on the next nodes, and receive the parts of those before it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import call

from msgspec import msgpack

from ckptio.agent import protocol
from ckptio.agent.buffers import Buffer
from ckptio.agent.client import AgentClient
from ckptio.distributed.link import Link
from ckptio.distributed.world import World
from ckptio.errors import CheckpointError, CoordinationError, StorageError
from ckptio.log import format_size
from ckptio.threads import in_parallel, note_progress
from ckptio.tiers.parts import PartSummary

REPLICA_BUFFERS = 2
"""For each part that a rank receives: the last one that was acknowledged, and the one that is arriving."""
_LINK_PATIENCE = 10.0
_PATIENCE_FOR_MEMORY = 120.0
"""A partner may need new pages before it can receive."""


def partners_of(nodes: list[list[int]], node: int, place: int, replicas: int) -> list[int]:
    """The ranks that hold replicas for the rank at `place` on a node. Nodes need not be of one size."""
    following = (nodes[(node + distance) % len(nodes)] for distance in range(1, replicas + 1))
    return [ranks[place % len(ranks)] for ranks in following]


def senders_to(nodes: list[list[int]], node: int, rank: int, replicas: int) -> list[int]:
    """The ranks that have `rank`, which is on `node`, for a partner."""
    preceding = [(node - distance) % len(nodes) for distance in range(1, replicas + 1)]
    return [
        sender
        for other in preceding
        for place, sender in enumerate(nodes[other])
        if rank in partners_of(nodes, other, place, replicas)
    ]


class _ReplicaBuffers:
    """The buffers for one other rank's parts."""

    def __init__(self) -> None:
        self.buffers: dict[int, Buffer] = {}
        self._numbers = [0] * REPLICA_BUFFERS
        """Of the save that each has last received."""

    def slot_for(self, number: int, acknowledged: int) -> int:
        slot = 1 if acknowledged and self._numbers[0] == acknowledged else 0
        self._numbers[slot] = number
        return slot

    def make_ready(self, slot: int, size: int) -> Buffer:
        try:
            if slot not in self.buffers:
                self.buffers[slot] = Buffer("ckptio-replica")
            buffer = self.buffers[slot]
            buffer.resize(max(size, len(buffer.memory)))  # The agent has it mapped, so it must not shrink.
        except OSError as error:
            raise StorageError(f"Cannot make a buffer of {format_size(size)}: {error.strerror}.") from error
        buffer.populate()
        return buffer


class Partners:
    """A rank's links, and its buffers for replicas. The securing thread uses it. Any thread may `disconnect`."""

    def __init__(self, world: World) -> None:
        self.replicas = 0
        """How many partners each rank has links to."""
        self._world = world
        self._patience = min(world.timeout, _LINK_PATIENCE)
        self._outgoing: dict[int, Link] = {}
        self._incoming: dict[int, Link] = {}
        self._held: dict[int, _ReplicaBuffers] = {}
        """All three by the other rank."""

    @property
    def size(self) -> int:
        """The bytes in its buffers."""
        return sum(
            len(each.memory) for held in list(self._held.values()) for each in list(held.buffers.values())
        )

    def connect(self, name: str, replicas: int) -> None:
        """All ranks call this, each time with a new name."""
        world = self._world
        self.disconnect()

        def link(links: dict[int, Link], peer: int, sender: int) -> None:
            links[peer] = Link.connect(world, f"{name}/{sender}", peer, self._patience)

        partners = partners_of(world.nodes, world.node, world.node_ranks.index(world.rank), replicas)
        senders = senders_to(world.nodes, world.node, world.rank, replicas)
        self._side_by_side(
            [partial(link, self._outgoing, partner, world.rank) for partner in partners]
            + [partial(link, self._incoming, sender, sender) for sender in senders]
        )
        self.replicas = replicas

    def swap(
        self, sealed: protocol.Sealed, stream: memoryview, agent: AgentClient, acknowledged: int
    ) -> None:
        """Send this rank's part, and return once its agent has it and those of the others in every tier.

        Even after a failure it waits for the agent, which would else write to the disk from a buffer that is reused.
        """
        received: list[int] = []
        errors: list[CheckpointError] = []

        def receive(link: Link) -> None:
            self._receive(link, agent, acknowledged)
            received.append(link.peer)

        try:
            self._side_by_side(
                [partial(self._send, link, sealed, stream) for link in list(self._outgoing.values())]
                + [partial(receive, link) for link in list(self._incoming.values())]
            )
        except CheckpointError as error:
            self.disconnect()  # So nobody waits for this rank. The next save makes new links.
            errors.append(error)
        for rank in [self._world.rank, *received]:
            try:
                agent.kept(sealed.number, rank)
            except CheckpointError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _send(self, link: Link, sealed: protocol.Sealed, stream: memoryview) -> None:
        link.send_message(msgpack.encode(sealed.summary))
        link.receive_message(_PATIENCE_FOR_MEMORY)
        link.send(sealed.record)
        link.send(stream, note_progress)

    def _receive(self, link: Link, agent: AgentClient, acknowledged: int) -> None:
        try:
            summary = msgpack.decode(link.receive_message(), type=PartSummary)
            held = self._held.setdefault(link.peer, _ReplicaBuffers())
            slot = held.slot_for(summary.attempt.number, acknowledged)
            agent.send(protocol.Reuse(link.peer, slot))
            buffer = held.make_ready(slot, summary.size)
            link.send_message(b"ready")
            record = bytearray(summary.record_size)
            link.receive(memoryview(record))
            link.receive(buffer.memory[: summary.size], note_progress)
        except BaseException:
            link.close()  # Or the sender would wait.
            raise
        agent.send(
            protocol.Replica(summary, bytes(record), slot, len(buffer.memory), acknowledged), [buffer.fd]
        )

    def _side_by_side(self, tasks: Sequence[Callable[[], None]]) -> None:
        """The links have deadlines of their own, which come first."""
        timeout = max(self._world.timeout, _PATIENCE_FOR_MEMORY)
        in_parallel(call, tasks, len(tasks), timeout, "Sending replicas")

    def disconnect(self) -> None:
        self.replicas = 0
        for links in (self._outgoing, self._incoming):
            with suppress(KeyError):
                while True:
                    links.popitem()[1].close()

    def keep_buffers_for(self, replicas: int, agent: AgentClient) -> None:
        """Free the buffers that this many replicas do not need, here and in the agent."""
        world = self._world
        senders = senders_to(world.nodes, world.node, world.rank, replicas)
        for rank in self._held.keys() - set(senders):
            for slot, buffer in self._held.pop(rank).buffers.items():
                with suppress(CoordinationError):
                    agent.send(protocol.Reuse(rank, slot, gone=True))
                buffer.close(discard=False)

    def close_buffers(self, *, discard: bool) -> None:
        """The agent keeps them for a restart. `discard` frees them even if forked children hold them."""
        while self._held:
            for buffer in self._held.popitem()[1].buffers.values():
                buffer.close(discard)
