"""Replicas fetch each byte from storage once between them, and broadcast it over a private gloo group."""

import os
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from functools import lru_cache
from itertools import chain
from math import ceil, prod
from typing import NamedTuple

import torch
from fastcrc import crc32
from msgspec import msgpack
from msgspec.structs import replace

from ckptio.distributed.gloo_group import GlooGroup
from ckptio.distributed.world import World
from ckptio.format.records import Copy, digest
from ckptio.format.regions import Region, intersect, slices, split, strides
from ckptio.log import log
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.tensors.fill import ReadItem
from ckptio.tensors.ring import BounceRing
from ckptio.tensors.slabs import Batch, Slab, in_batches
from ckptio.tensors.stream import as_tensor

WORTH_FROM = 64 << 20
_LARGEST_GROUP = 64  # gloo connects every pair.
_PART = 32 << 20
_PACKET = 8 << 20
_CHECKSUM = 4
_row_major = lru_cache(256)(strides)

TiedItems = list[ReadItem]
"""Reads into one and the same tensor. They stay together, so that one rank sees whether they agree."""


class ReadGroup(NamedTuple):
    """Ranks that want the same bytes."""

    name: str
    ranks: list[int]


class _StoredPart(NamedTuple):
    writer: int
    """The rank that saved it."""
    items: TiedItems
    size: int


class Demand:
    """What a rank wants, as far as its replicas might want the same."""

    def __init__(self, checkpoint: Checkpoint, items: Sequence[ReadItem]) -> None:
        self.private: list[ReadItem] = []
        """What this rank reads for itself in any case."""
        self._common: dict[int, TiedItems] = {}
        """The rest, by the address of the tensor."""
        for item in sorted(items, key=lambda item: item.name):
            tensor = item.tensor
            tied = self._common.get(tensor.data_ptr())
            is_other_view = tied and (
                tied[0].region != item.region or tied[0].tensor.stride() != tensor.stride()
            )
            differs_by_rank = len(checkpoint.copies(item.name)) > 1
            if differs_by_rank or is_other_view or 0 in tensor.stride() or not tensor.numel():
                self.private.append(item)
            else:
                self._common.setdefault(tensor.data_ptr(), []).append(item)

    def signature(self) -> str:
        """Equal on ranks that want the same. Empty if it is too little to bother."""
        if sum(tied[0].tensor.nbytes for tied in self._common.values()) < WORTH_FROM:
            return ""
        wanted = [
            [(item.name, item.region, str(item.tensor.dtype)) for item in tied]
            for tied in self._common.values()
        ]
        # A packet is laid out by device, so the ranks must agree on which tensors share one.
        numbers: dict[torch.device, int] = {}
        devices = [numbers.setdefault(tied[0].tensor.device, len(numbers)) for tied in self._common.values()]
        return digest(msgpack.encode([wanted, devices]))

    def divide(self, group: Sequence[int], same_world: bool) -> list[list[TiedItems]]:
        """For each rank of the group, what it fetches.

        Where the group wrote the data itself, each rank fetches what it wrote: that is in one manifest, and
        after a crash in its own node's memory. Otherwise each takes an equal run of the stored bytes.
        """
        parts = self._stored_parts()
        total = sum(part.size for part in parts)
        by_writer = same_world and _wrote_evenly(group, parts, total)
        shares: dict[int, list[TiedItems]] = {rank: [] for rank in group}
        bytes_before = 0
        for part in parts:
            if by_writer and part.writer in shares:
                fetcher = part.writer
            else:
                middle = bytes_before + part.size // 2
                fetcher = group[middle * len(group) // total]
            shares[fetcher].append(part.items)
            bytes_before += part.size
        return list(shares.values())

    def _stored_parts(self) -> list[_StoredPart]:
        """The common reads in parts that each have one writer, in the order of the writers."""
        cuts: dict[
            tuple[int, Region], list[tuple[int, Region]]
        ] = {}  # Most tensors are cut like an earlier one.
        parts = []
        for tied in self._common.values():
            first = tied[0]
            case = (id(first.copy), first.region)
            if case not in cuts:
                cuts[case] = _cut(first.copy, first.region, first.tensor.element_size())
            for writer, region in cuts[case]:
                items = [_narrow(item, region) for item in tied]
                parts.append(_StoredPart(writer, items, items[0].tensor.nbytes))
        return sorted(parts, key=lambda part: part.writer)


def _wrote_evenly(group: Sequence[int], parts: list[_StoredPart], total: int) -> bool:
    written: Counter[int] = Counter()
    for part in parts:
        written[part.writer] += part.size
    by_outsiders = total - sum(written[rank] for rank in group)
    return by_outsiders <= total // 100 and max(written.values()) <= total // len(group) + 4 * _PART


def _cut(copy: Copy, region: Region, item_size: int) -> list[tuple[int, Region]]:
    """`region` in parts of about `_PART` bytes at most, each with the rank that wrote it."""
    parts = []
    for writer, shard in copy.shards:
        if overlap := intersect(shard, region):
            _, shape = overlap
            parts += [(writer, part) for part in split(overlap, ceil(prod(shape) * item_size / _PART))]
    return parts


def _narrow(item: ReadItem, part: Region) -> ReadItem:
    if part == item.region:
        return item
    return replace(item, region=part, tensor=item.in_shape_of_region().detach()[slices(part, item.region)])


def form_read_groups(signatures: Sequence[str]) -> list[ReadGroup]:
    """Group the ranks by their demand's signature. A rank that is in no group reads for itself."""
    ranks_with: dict[str, list[int]] = {}
    for rank, signature in enumerate(signatures):
        if signature:
            ranks_with.setdefault(signature, []).append(rank)
    groups = []
    for ranks in ranks_with.values():
        for first in range(0, len(ranks), _LARGEST_GROUP):
            members = ranks[first : first + _LARGEST_GROUP]
            if len(members) > 1:
                groups.append(ReadGroup(os.urandom(6).hex(), members))
    return groups


def send_and_receive(world: World, group: ReadGroup, shares: Sequence[list[TiedItems]]) -> bool:
    """Each rank of the group sends what it has fetched to the others. False if the network did not allow it."""
    own_place = group.ranks.index(world.rank)
    packets = [_packets(share) for share in shares]
    is_intact = True
    try:
        gloo = world.gloo(group.name, group.ranks, timedelta(seconds=min(world.timeout / 2, 30)))
        # One buffer goes up to a GPU while the next is received.
        with BounceRing(list(chain.from_iterable(packets)), count=2) as ring:
            for sender, senders_packets in enumerate(packets):
                for packet in senders_packets:
                    is_intact &= _broadcast(gloo, ring, packet, sender, sends=sender == own_place)
    except RuntimeError as error:
        log.warning(
            "Rank %d cannot reach its replicas over gloo, and reads everything itself: %s", world.rank, error
        )
        return False
    finally:
        torch.autograd.graph.increment_version([tied[0].tensor for share in shares for tied in share])
    return is_intact


def _packets(share: list[TiedItems]) -> list[Batch]:
    """The row-major bytes of a share's tensors, end to end, in batches that all ranks lay out alike."""
    slabs = []
    size = 0
    for first, *_ in share:
        tensor = first.in_shape_of_region()
        slabs.append(Slab(0, size, tensor.nbytes, tensor.dtype, _row_major(tensor.shape), tensor))
        size += tensor.nbytes
    return in_batches(slabs, borders={0: range(0, size, _PACKET)}, size=_PACKET)


def _broadcast(gloo: GlooGroup, ring: BounceRing, packet: Batch, sender: int, *, sends: bool) -> bool:
    """Send or receive one packet, with a checksum. False if it came damaged, and was dropped."""
    buffer = ring.take()
    message = buffer.memory[: packet.size + _CHECKSUM]
    data, checksum = message[: packet.size], message[packet.size :]
    if sends:
        ring.gather(packet, buffer)
        checksum[:] = crc32.iscsi(data).to_bytes(_CHECKSUM)
    gloo.backend.broadcast(as_tensor(message, torch.uint8), sender).wait()
    is_intact = sends or checksum == crc32.iscsi(data).to_bytes(_CHECKSUM)
    if is_intact and not sends:
        ring.scatter(packet, buffer)
    ring.give_back(buffer)
    return is_intact
