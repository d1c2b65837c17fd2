"""Compress each block by itself, so that any range of a file can be read without the rest.

A float's exponent compresses and its mantissa does not, so the two must not share a Huffman table. Grouping
bytes by their position modulo 8 parts them for every dtype, with no need to know which a block holds.
"""

import threading

import numpy as np
import zstandard

from ckptio.errors import CorruptError
from ckptio.format.records import BLOCK

_GROUPS = 8
# Weights hardly ever repeat. The smallest search for matches is three times as fast as level 1, and smaller.
_SETTINGS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=8, min_match=7, write_content_size=True
)


class _Tools(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_SETTINGS)
        self.decompressor = zstandard.ZstdDecompressor()
        self.room = np.empty(BLOCK, np.uint8)


_tools = _Tools()


def compress(block: memoryview) -> bytes | memoryview:
    """One zstd frame, or the block itself if the frame would be no shorter."""
    source, grouped = np.frombuffer(block, np.uint8), _tools.room[: len(block)]
    groups = np.array_split(grouped, _GROUPS)
    for position, group in enumerate(groups):
        group[:] = source[position::_GROUPS]
    if len(block) == BLOCK:  # Each group is just as long as zstd's own blocks, which have a table each.
        frame = _tools.compressor.compress(grouped.data)
    else:
        stream = _tools.compressor.compressobj(len(block))
        flush = zstandard.COMPRESSOBJ_FLUSH_BLOCK
        frame = b"".join(stream.compress(group.data) + stream.flush(flush) for group in groups[:-1])
        frame += stream.compress(groups[-1].data) + stream.flush()
    return frame if len(frame) < len(block) else block


def decompress(stored: memoryview, size: int) -> memoryview:
    """A block of `size` bytes, valid until this thread's next call. No input makes it take more memory."""
    if len(stored) == size:
        return stored
    try:
        if zstandard.frame_content_size(stored) != size:
            raise CorruptError("has a zstd frame of the wrong size")
        grouped = _tools.decompressor.decompress(stored, allow_extra_data=False)
    except zstandard.ZstdError:
        raise CorruptError("has a malformed zstd frame") from None
    block = _tools.room[:size]
    for position, group in enumerate(np.array_split(np.frombuffer(grouped, np.uint8), _GROUPS)):
        block[position::_GROUPS] = group
    return block.data
