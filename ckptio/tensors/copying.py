"""Copy one tensor into another, bit for bit, whatever their dtype and strides."""

from itertools import pairwise

import torch
from torch import Tensor

_COPYABLE = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128),
}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SHUFFLED_AS = {1: torch.uint8, 4: torch.float32, 8: torch.float64}
"""By the size of an element: a dtype that torch's channel shuffle moves fast."""

_STRIP = 64
_WIDEST = 4096
_TILE = 1 << 20


def copy_tensor(into: Tensor, source: Tensor, non_blocking: bool = False) -> None:
    """`copy_`, for every dtype: some have no kernels, and go as integers of their size."""
    if into.dtype == source.dtype and into.dtype not in _COPYABLE:
        integer = _INTEGERS[into.element_size()]
        into, source = into.view(integer), source.view(integer)
    with torch.inference_mode(into.is_inference()), torch.no_grad():
        if not _crosses(into, source):
            into.copy_(source, non_blocking=non_blocking)
        elif into.stride(1) == 1:
            _transpose(into, source.t())
        else:
            _transpose(into.t(), source)


def _crosses(into: Tensor, source: Tensor) -> bool:
    """Whether both are large matrices in host memory, and the rows of one lie as the columns of the other."""
    return (
        into.ndim == 2
        and into.shape == source.shape
        and min(into.shape) >= _STRIP
        and (into.stride(0) == source.stride(1) == 1 or into.stride(1) == source.stride(0) == 1)
        and all(
            t.is_cpu and t.dtype == into.dtype and not (t.is_conj() or t.is_neg()) for t in (into, source)
        )
    )


def _transpose(into: Tensor, source: Tensor) -> None:
    """`copy_` would miss the CPU's cache at every element. This turns strips of rows that fit in it."""
    for target, band in zip(into.split(_WIDEST), source.split(_WIDEST, 1), strict=True):
        height, width = band.shape
        step = max(_TILE // (_STRIP * width * band.element_size()), 1) * _STRIP
        edges = sorted({*range(0, height, step), height - height % _STRIP, height})
        for start, stop in pairwise(edges):
            rows = min(stop - start, _STRIP)
            strips = band[start:stop].contiguous().view(-1, rows, width)
            target[:, start:stop].view(width, -1, rows).copy_(_turned(strips).permute(1, 0, 2))


def _turned(strips: Tensor) -> Tensor:
    """Each strip, transposed in memory."""
    count, rows, width = strips.shape
    dtype = _SHUFFLED_AS.get(strips.element_size())
    if dtype is None or not hasattr(torch, "native_channel_shuffle"):
        return torch.stack([strip.t().contiguous() for strip in strips])
    # To shuffle one pixel's channels is to transpose them, and that kernel is torch's only vectorised way.
    pixels = strips.view(dtype).view(count, 1, 1, rows * width).permute(0, 3, 1, 2)
    return torch.native_channel_shuffle(pixels, rows).reshape(count, width, rows).view(strips.dtype)
