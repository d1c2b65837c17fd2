"""Figures about tensors, gathered a window at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import hypot, isnan, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptio.format.records import Copy
from ckptio.store.arrays import Window, as_numbers, stream, windows
from ckptio.store.checkpoint import Checkpoint
from ckptio.store.read import Reader

_CACHED = 1 << 16  # Elements to work on at once, so that the several passes stay in the CPU's cache.


@dataclass
class Statistics:
    """All but the counts are over the finite values. A complex number counts by its magnitude."""

    finite: int = 0
    nan: int = 0
    inf: int = 0
    zeros: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    """Of the population, not of a sample."""

    @property
    def norm(self) -> float | None:
        return (
            None if self.mean is None or self.std is None else hypot(self.mean, self.std) * sqrt(self.finite)
        )

    def add(self, values: NDArray[Any]) -> None:
        if values.dtype.kind == "c":
            values = np.where(np.isnan(values), np.nan, np.abs(values.astype(np.complex128)))
        elif values.dtype == np.float16:
            values = values.astype(np.float32)  # NumPy is slow with halves.
        if not (finite := np.isfinite(values)).all():
            nans = int(np.count_nonzero(np.isnan(values)))
            values = values[finite]
            self.nan += nans
            self.inf += len(finite) - len(values) - nans
        if not len(values):
            return
        low, high = values.min().item(), values.max().item()
        self.min = low if self.min is None else min(self.min, low)
        self.max = high if self.max is None else max(self.max, high)
        self.zeros += int(np.count_nonzero(values == 0))
        # Scaled, since the squares of float64 values may overflow or vanish.
        scale = float(max(abs(low), abs(high))) or 1.0
        scaled = np.divide(values, scale, dtype=np.float64)
        centre = float(scaled.mean())
        scaled -= centre
        mean, std = centre * scale, sqrt(float(np.square(scaled, out=scaled).mean())) * scale
        self.finite += len(values)
        new = len(values) / self.finite
        old, old_mean, old_std = 1 - new, self.mean or 0.0, self.std or 0.0
        between = sqrt(old * new)
        self.std = hypot(sqrt(old) * old_std, sqrt(new) * std, between * mean - between * old_mean)
        self.mean = old * old_mean + new * mean


@dataclass
class Change:
    """How two tensors of one dtype and shape differ. Elements are compared by their bits."""

    elements: int = 0
    changed: int = 0
    largest: float | None = None
    """The largest absolute difference; NaN if a NaN is involved, `None` for a dtype that is only bits."""

    def add(self, before: NDArray[np.uint8], after: NDArray[np.uint8], dtype: str) -> None:
        word = f"u{min(before.shape[1], 8)}"
        differs = before.view(word) != after.view(word)
        differs = differs[:, 0] if differs.shape[1] == 1 else differs.any(axis=1)
        count = int(np.count_nonzero(differs))
        self.elements += len(before)
        self.changed += count
        if not count or (gap := _largest_gap(before, after, dtype)) is None:
            return
        if isnan(
            gap
        ):  # An unchanged NaN or Inf gives that too. Leaving those out is slow, so it comes second.
            gap = _largest_gap(before[differs], after[differs], dtype) or 0.0
        if self.largest is None or isnan(gap) or gap > self.largest:
            self.largest = gap


def _largest_gap(before: NDArray[np.uint8], after: NDArray[np.uint8], dtype: str) -> float | None:
    old, new = as_numbers(before, dtype), as_numbers(after, dtype)
    if old is None or new is None:
        return None
    if old.dtype.kind in "iu":  # Exact: the difference always fits the unsigned type.
        return int((np.maximum(old, new) - np.minimum(old, new)).view(f"u{old.itemsize}").max())
    return float(np.abs(np.subtract(new, old, dtype=np.result_type(old, np.float64))).max())


def measure(
    checkpoint: Checkpoint, tensors: Sequence[tuple[str, Copy]], progress: Callable[[int], None]
) -> list[Statistics | None]:
    """`None` stands for a dtype that is only bits."""
    nothing = np.empty(0, np.uint8)
    results = [None if as_numbers(nothing, copy.dtype) is None else Statistics() for _, copy in tensors]
    wanted = ((at, window) for at, window in _windows(tensors) if results[at])
    with np.errstate(all="ignore"):
        for at, raw in stream(Reader(checkpoint), wanted):
            for start in range(0, len(raw), _CACHED):
                values = as_numbers(raw[start : start + _CACHED], tensors[at][1].dtype)
                if values is not None and (result := results[at]):
                    result.add(values)
            progress(raw.size)
    return results


def compare(
    before: Checkpoint,
    after: Checkpoint,
    pairs: Sequence[tuple[str, Copy, Copy]],
    progress: Callable[[int], None],
) -> dict[str, Change]:
    """By name, over all of a tensor's pairs of copies."""
    changes = {name: Change() for name, _, _ in pairs}
    old = stream(Reader(before), _windows([(name, copy) for name, copy, _ in pairs]))
    new = stream(Reader(after), _windows([(name, copy) for name, _, copy in pairs]))
    with np.errstate(all="ignore"):
        for (at, old_raw), (_, new_raw) in zip(old, new, strict=True):
            name, copy, _ = pairs[at]
            for start in range(0, len(old_raw), _CACHED):
                part = slice(start, start + _CACHED)
                changes[name].add(old_raw[part], new_raw[part], copy.dtype)
            progress(old_raw.size)
    return changes


def _windows(tensors: Sequence[tuple[str, Copy]]) -> Iterator[tuple[int, Window]]:
    return ((at, window) for at, tensor in enumerate(tensors) for window in windows(*tensor))
