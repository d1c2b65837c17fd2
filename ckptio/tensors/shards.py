"""Tensors that are spread over ranks, as regions of one whole."""

import sys
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckptio.format.regions import Region, Shape, flat_regions, whole


class Unsupported(Exception):
    """A tensor cannot be stored. The text gives the reason and the fix; the caller knows the name."""


class Sharded(NamedTuple):
    """The regions of a tensor that this rank holds.

    Ranks that give one name the same `team` vouch that they hold parts of one value: where two hold the same
    region, either may write it. By convention the team is the lowest global rank in it.
    """

    dtype: torch.dtype
    shape: Shape
    team: int
    regions: tuple[Region, ...]
    tensors: tuple[Tensor, ...]
    """A view for each region, of its shape. Loading writes through them."""


Leaf = Tensor | Sharded


def parts(leaf: Leaf) -> Sequence[tuple[Region, Tensor]]:
    if isinstance(leaf, Sharded):
        return list(zip(leaf.regions, leaf.tensors, strict=True))
    return [(whole(leaf.shape), leaf)]


def replicated(tensor: Tensor, team: int) -> Sharded:
    """A whole tensor that every rank of the team is known to have."""
    return Sharded(tensor.dtype, tuple(tensor.shape), team, (whole(tensor.shape),), (plain(tensor),))


def flattened(flat: Tensor, shape: Sequence[int], start: int, team: int) -> Sharded:
    """The row-major elements of a tensor from `start` on, as flat optimizers and FSDP1 hold them."""
    regions = tuple(flat_regions(tuple(shape), start, start + flat.numel()))
    views = plain(flat).detach().split([prod(size) for _, size in regions]) if regions else ()
    tensors = tuple(view.view(size) for view, (_, size) in zip(views, regions, strict=True))
    return Sharded(flat.dtype, tuple(shape), team, regions, tensors)


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_shard(dtensor: Any) -> Tensor:
    """The tensor itself that a DTensor wraps on this rank, and no view of it."""
    shard: Tensor | None = getattr(dtensor, "_local_tensor", None)
    if shard is None:
        with torch.no_grad():
            shard = dtensor.to_local()
    return shard


def describe_placements(dtensor: Any) -> list[int | str]:
    return [how.dim if type(how).__name__ == "Shard" else str(how) for how in dtensor.placements]


def as_leaf(tensor: Tensor) -> Leaf:
    if is_dtensor(tensor):
        return _from_dtensor(tensor)
    return plain(tensor)


def plain(tensor: Any) -> Tensor:
    """The ordinary tensor that holds a tensor's data."""
    while type(tensor) not in (Tensor, torch.nn.Parameter):
        if torch.nn.parameter.is_lazy(tensor):
            raise Unsupported("it is a lazy parameter with no shape yet. Run one forward pass first")
        if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
            with torch.no_grad():
                tensor = tensor.as_subclass(Tensor).detach()
        elif hasattr(tensor, "trigger_wait"):
            tensor = tensor.trigger_wait()
        else:
            names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else []
            inner = getattr(tensor, names[0]) if len(names) == 1 else None
            if inner is None or (inner.shape, inner.dtype) != (tensor.shape, tensor.dtype):
                raise Unsupported(
                    f"a {type(tensor).__qualname__} does not keep its data in one ordinary tensor. Store the "
                    "tensors that it is made of"
                )
            tensor = inner
    if tensor.is_meta:
        raise Unsupported(
            "it is on the meta device, and has no data. Call to_empty(device=...) on its module"
        )
    found: Tensor = tensor
    return found


def _from_dtensor(tensor: Any) -> Sharded:
    shape, mesh = tuple(tensor.shape), tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return Sharded(tensor.dtype, shape, _team(mesh), (), ())
    local = plain(local_shard(tensor))
    regions, indices, size = _locate(shape, tuple(tensor.placements), tuple(mesh.shape), tuple(coordinate))
    if regions and size != local.shape:
        raise Unsupported(
            f"its local shard has the shape {tuple(local.shape)}, but its placements {tensor.placements} imply "
            f"{size}. Give DTensor.from_local the true shape and stride, and shard as torch.chunk does"
        )
    tensors = (local,) if len(regions) == 1 else tuple(local.detach()[index] for index in indices)
    return Sharded(tensor.dtype, shape, _team(mesh), regions, tensors)


def _team(mesh: Any) -> int:
    if "_ckptio_team" not in vars(mesh):
        mesh._ckptio_team = int(mesh.mesh.min())
    return int(mesh._ckptio_team)


@lru_cache(maxsize=4096)
def _locate(
    shape: Shape, placements: tuple[Any, ...], mesh: Shape, coordinate: Shape
) -> tuple[tuple[Region, ...], tuple[tuple[slice, ...], ...], Shape]:
    """A rank's regions, the index of each in its local tensor, and that tensor's shape."""
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in shape]
    for placement, count, position in zip(placements, mesh, coordinate, strict=True):
        # Any other kind of shard, such as a strided one whose factor cannot be read, would be put in wrong places.
        if hasattr(placement, "split_factor") or type(placement).__name__ == "Shard":
            cuts[placement.dim].append((getattr(placement, "split_factor", 1), count, position))
        elif not placement.is_replicate() and count > 1:
            raise Unsupported(
                f"it has the placement {placement}. Redistribute it to Replicate or Shard first"
            )
    axes = []
    for size, dim_cuts in zip(shape, cuts, strict=True):
        at, axis = 0, []
        for run in _runs(size, dim_cuts):
            axis.append((run, slice(at, at + len(run))))
            at += len(run)
        axes.append(axis)
    cells = list(product(*axes))
    return (
        tuple((tuple(run.start for run, _ in cell), tuple(len(run) for run, _ in cell)) for cell in cells),
        tuple(tuple(index for _, index in cell) for cell in cells),
        tuple(sum(len(run) for run, _ in axis) for axis in axes),
    )


def _runs(size: int, cuts: list[tuple[int, int, int]]) -> list[range]:
    """The indices along one dimension that remain after each cut (split factor, parts, position)."""
    runs, left = [range(size)], list(cuts)
    while left:
        factor, count, position = left.pop(0)
        # A strided shard says that later mesh dimensions cut first, as tensor parallel does before FSDP2.
        later = [at for at in range(1, len(left) + 1) if prod(cut[1] for cut in left[-at:]) == factor]
        if factor > 1 and later:
            left = [*left[-later[0] :], (1, count, position), *left[: -later[0]]]
        else:
            runs = [
                run for part in range(factor) for run in _chunk(_chunk(runs, factor, part), count, position)
            ]
    return runs


def _chunk(runs: list[range], count: int, position: int) -> list[range]:
    """One part of the runs laid end to end, as torch.chunk would cut them."""
    size = -(-sum(map(len, runs)) // count)
    start, kept = position * size, []
    for run in runs:
        if part := run[max(start, 0) : max(start + size, 0)]:
            kept.append(part)
        start -= len(run)
    return kept
