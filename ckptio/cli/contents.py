"""A checkpoint as a flat list of named tensors and plain values, for `show` and `diff`."""

import reprlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ckptio.errors import CorruptError
from ckptio.format import records
from ckptio.format.position import LoaderProgress, summarize
from ckptio.format.records import Copy
from ckptio.format.values import MAX_DEPTH, Decoder, contents_tree, leaf_tag, members
from ckptio.store.read.checkpoint import Checkpoint

LOADERS = ("loader", "loaders")
"""Kinds of entries: one loader, and those of a trainer by name."""

OPAQUE = ("random", *LOADERS)
"""Kinds of entries whose insides are ckptio's own business, and are shown only on request."""

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 60
_SHORT.maxlevel = 2


class Variant(NamedTuple):
    """A plain value, as a stored tree, and the ranks that had it."""

    ranks: list[int]
    tree: Any


def is_under(name: str, prefix: str) -> bool:
    """Whether a name is `prefix`, or lies inside it. Every name is under the empty one."""
    return not prefix or name == prefix or name.startswith(f"{prefix}/")


def kind_of(checkpoint: Checkpoint, name: str) -> str:
    """The kind of one of the names in `state`. A bare tensor is stored without an entry."""
    return checkpoint.entries[name].kind if name in checkpoint.entries else "tensor"


def entry_variants(checkpoint: Checkpoint, entry: str) -> list[Variant]:
    """An entry's whole tree, once for each group of ranks that agreed on it."""
    groups = checkpoint.entries[entry].groups
    checkpoint.prefetch(group[0] for group in groups)
    return [Variant(group, checkpoint.tree(entry, group[0])) for group in groups]


def plain_values(checkpoint: Checkpoint, entry: str) -> dict[str, list[Variant]]:
    """An entry's values other than tensors, by name. Most have one variant."""
    variants: dict[str, dict[bytes, Variant]] = {}  # By name, and then by the encoded value.
    for ranks, entry_tree in entry_variants(checkpoint, entry):
        for name, tree in _leaves(entry_tree, entry, depth=0):
            variant = variants.setdefault(name, {}).setdefault(records.encode(tree), Variant([], tree))
            variant.ranks.extend(ranks)
    return {name: list(by_value.values()) for name, by_value in variants.items()}


def _leaves(tree: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """The innermost values of a tree that are not tensors, with their names."""
    if depth > MAX_DEPTH:
        raise CorruptError(f"The stored value of {name[:200]!r} is nested too deeply.")
    if leaf_tag(tree):
        return
    children = [(child, item) for child, _, item in members(tree, name) or ()]
    sequence = contents_tree(tree)
    if type(sequence) is list and sequence[:1] in (["list"], ["tuple"], ["deque"]):
        items = sequence[2 if sequence[0] == "deque" else 1 :]
        if any(map(_has_parts, items)):  # Otherwise it reads best as one value, like Adam's betas.
            children = [(f"{name}/{index}", item) for index, item in enumerate(items)]
    if not children:
        yield name, tree
    for child, item in children:
        yield from _leaves(item, child, depth + 1)


def _has_parts(tree: Any) -> bool:
    """Whether there is a dict or a tensor in it."""
    unseen = [tree]
    while unseen:
        item = unseen.pop()
        if leaf_tag(item) or members(item, "") is not None:
            return True
        if type(item) is list:
            unseen += item
    return False


class _PrintableDecoder(Decoder):
    """Gives only values that `repr` and JSON can write."""

    def node(self, tree: Any, name: str, depth: int) -> Any:
        value = super().node(tree, name, depth)
        # Python refuses to write a very long integer in decimal.
        return hex(value) if type(value) is int and value.bit_length() > 10_000 else value


def _printable_value(tree: Any, name: str) -> Any:
    return _PrintableDecoder(lambda name, _: f"<tensor {name}>").decode(tree, name)


def positions(checkpoint: Checkpoint, entry: str) -> list[tuple[str, LoaderProgress]]:
    """Where the loaders of an entry stand: a name and a row for each group of ranks."""
    positions_by_rank: dict[str, dict[int, object]] = {}  # By the loader's name.
    for ranks, tree in entry_variants(checkpoint, entry):
        stored = Decoder(lambda name, tag: None).decode(tree, entry)
        if kind_of(checkpoint, entry) == "loaders":
            named = {f"{entry}/{key}": loader["position"] for key, loader in stored.items()}
        else:
            named = {entry: stored}
        for name, position in named.items():
            positions_by_rank.setdefault(name, {}).update(dict.fromkeys(ranks, position))
    return [(name, row) for name, by_rank in positions_by_rank.items() for row in summarize(name, by_rank)]


def describe_value(variants: Sequence[Variant], name: str) -> str:
    """As in "0.1", or "3 on rank 0; 4 on rank 1"."""
    if len(variants) == 1:
        return _SHORT.repr(_printable_value(variants[0].tree, name))
    texts = [
        f"{_SHORT.repr(_printable_value(tree, name))} on {describe_ranks(ranks)}"
        for ranks, tree in variants[:3]
    ]
    if len(variants) > 3:
        texts.append(f"{len(variants) - 3} more")
    return "; ".join(texts)


def values_json(variants: Sequence[Variant], name: str) -> list[dict[str, Any]]:
    return [{"ranks": sorted(ranks), "value": _printable_value(tree, name)} for ranks, tree in variants]


def describe_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 3" or "ranks 0-7,16"."""
    ordered = sorted(set(ranks))
    ranges = rank_ranges(ordered)
    if len(ranges) > 8:
        ranges[8:] = ["..."]
    return f"{'ranks' if len(ordered) > 1 else 'rank'} {','.join(ranges)}"


def rank_ranges(ranks: Sequence[int]) -> list[str]:
    """Each run of consecutive ranks, as in ["0-7", "16"]."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    return [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]


def describe_type(copies: Sequence[Copy]) -> str:
    """As in "float32 [2, 3]"."""
    types = list(dict.fromkeys(f"{copy.dtype} {list(copy.shape)}" for copy in copies))
    if len(types) > 2:
        types[2:] = ["..."]
    return " or ".join(types)


def describe_sharding(copies: Sequence[Copy]) -> str:
    """How a tensor was divided for writing. Replicas share that work, so they too may be in shards."""
    if len(copies) > 1:
        return f"differs by rank, {len(copies)} values"
    shape = copies[0].shape
    shards = copies[0].shards
    if not shards:
        return ""
    ranks = describe_ranks(rank for rank, _ in shards)
    cut = [str(dim) for dim, size in enumerate(shape) if any(part[dim] != size for _, (_, part) in shards)]
    return f"{len(shards)} shards along dim {','.join(cut)} on {ranks}" if cut else ranks


def tensor_json(copy: Copy) -> dict[str, Any]:
    return {
        "dtype": copy.dtype,
        "shape": copy.shape,
        "size": copy.size,
        "ranks": copy.ranks or None,
        "shards": [{"rank": rank, "offset": offset, "shape": shape} for rank, (offset, shape) in copy.shards],
    }
