"""Tensors keep every bit, whatever their strides are when they are saved and when they are loaded."""

import pytest
import torch

import ckptio

DTYPES = [torch.bool, torch.float8_e5m2, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
SHAPES = [(64, 64), (65, 1000), (1000, 127), (200, 16_500), (16_500, 70)]


def _noise(shape, dtype):
    """Random bits, so that floats include every kind of NaN."""
    bits = torch.randint(
        2 if dtype is torch.bool else 256, (shape[0], shape[1] * dtype.itemsize), dtype=torch.uint8
    )
    return bits.view(dtype)


def _layouts(rows):
    """The same values by rows, by columns, and by columns with gaps between them."""
    height, width = rows.shape
    size = rows.element_size()
    by_columns = rows.view(torch.uint8).view(height, width, size).transpose(0, 1)
    padded = torch.zeros(width, height + 3, size, dtype=torch.uint8)
    padded[:, 1:-2] = by_columns
    return [
        rows.clone(),
        by_columns.contiguous().view(rows.dtype)[..., 0].t(),
        padded.view(rows.dtype)[:, 1:-2, 0].t(),
    ]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rows_and_columns_load_into_each_other(url, dtype):
    torch.manual_seed(0)
    originals = [_noise(shape, dtype) for shape in (SHAPES if dtype.itemsize in (2, 4) else SHAPES[:3])]
    state = {f"t{number}": _layouts(rows) for number, rows in enumerate(originals)}
    with ckptio.Checkpointer(url, state, background=False) as checkpointer:
        checkpointer.save(1)
    for turn in range(2):
        blank = [_layouts(torch.zeros_like(rows.view(torch.uint8)).view(dtype)) for rows in originals]
        targets = {name: found[turn:] + found[:turn] for name, found in zip(state, blank, strict=True)}
        ckptio.load(url, targets)
        for rows, found in zip(originals, blank, strict=True):
            for tensor, expected in zip(found, _layouts(rows), strict=True):
                assert tensor.untyped_storage().nbytes() == expected.untyped_storage().nbytes()
                assert torch.equal(_storage(tensor), _storage(expected))


def _storage(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
