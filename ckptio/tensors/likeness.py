"""Digests that show whether ranks hold the same values."""

import hashlib
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from ckptio.tensors.stream import Stream

_WORDS = 1 << 20
_KEYS = 4
_STAYS_FROM = 1 << 20


def digest(tensors: Sequence[Tensor]) -> bytes:
    """Large tensors on a GPU are boiled down there: bringing them to the host would take seconds."""
    keys: dict[torch.device, Tensor] = {}
    small = []
    for tensor in tensors:
        if tensor.is_cuda and tensor.nbytes >= _STAYS_FROM:
            if tensor.device not in keys:
                keys[tensor.device] = make_keys().to(tensor.device)
            tensor = boil_down(tensor, keys[tensor.device])
        small.append(tensor)
    return Stream(small).digest()


@cache
def make_keys() -> Tensor:
    """Random numbers that are the same in every process, whatever its versions of torch and NumPy."""
    data = hashlib.shake_128(b"ckptio").digest(_KEYS * _WORDS * 8)
    return torch.frombuffer(bytearray(data), dtype=torch.int64).view(_KEYS, _WORDS)


def boil_down(tensor: Tensor, keys: Tensor) -> Tensor:
    """For each 4 MiB, its 32-bit words times each row of keys, summed modulo 2^64.

    Two different blocks give the same sum for at most one row in 2^33, so four rows make over 128 bits.
    """
    data = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
    sums = []
    for block in data.split(4 * _WORDS):
        if len(block) % 4 or block.storage_offset() % 4:
            block = torch.cat([block, block.new_zeros(-len(block) % 4)])
        words = block.view(torch.int32)
        sums.append((keys[:, : len(words)] * words).sum(1))
    return torch.stack(sums)
