"""A whole checkpoint as nested dicts of CPU tensors, for when there is no live state to fill."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ckptio.format.records import Copy
from ckptio.format.regions import whole
from ckptio.format.values import TypedNotes
from ckptio.state.entries import OWN_ENTRIES
from ckptio.state.load_context import LoadContext
from ckptio.state.partial_values import without_skipped
from ckptio.state.rank_view import Variants
from ckptio.tensors.decoding import TorchDecoder


class ByRank(dict[int, Any]):
    """In what `load(url)` returns: a value that differed between ranks, as a dict from rank to value."""


@dataclass
class _DifferingTrees:
    """Stands in a tree for a value that differed between ranks."""

    variants: Variants
    name: str


class _PlainDecoder(TorchDecoder):
    """Gives the contents of typed values, since there is no live state to show their classes."""

    def typed(self, notes: TypedNotes, contents: Any, name: str) -> Any:
        return contents


class _ByRankDecoder(_PlainDecoder):
    """Decodes `_DifferingTrees` as `ByRank`. Within one, `leaf` is also given the `rank`."""

    def __init__(self, leaf: Callable[..., Any], build: bool) -> None:
        super().__init__(leaf, build)
        self._leaf_of_rank = leaf

    def node(self, tree: Any, name: str, depth: int) -> Any:
        if not isinstance(tree, _DifferingTrees):
            return super().node(tree, name, depth)
        values = {}
        for ranks, variant in tree.variants:
            for rank in ranks:
                decoder = _PlainDecoder(partial(self._leaf_of_rank, rank=rank), self.build)
                values[rank] = decoder.decode(variant, name)
                self.incomplete |= decoder.incomplete
        return ByRank(sorted(values.items()))


def plan_whole(context: LoadContext, into: dict[Any, Any], skip: Collection[str]) -> Callable[[], None]:
    """Plan to read every entry but ckptio's own. The result goes `into` a dict, keyed as `state` was."""
    planner = _DictPlanner(context)
    planned = [
        (path, planner.plan_entry(name))
        for name, path in context.checkpoint.paths.items()
        if name not in OWN_ENTRIES and name not in skip
    ]

    def apply() -> None:
        for path, result in planned:
            parent = into
            for key in path[:-1]:
                parent = parent.setdefault(key, {})
            parent[path[-1]] = result()

    return apply


class _DictPlanner:
    """Plans entries with the values of all ranks, in new CPU tensors."""

    def __init__(self, context: LoadContext) -> None:
        self._context = context
        self._checkpoint = context.checkpoint
        self._tensors: dict[object, Any] = {}
        """By the stored bytes that fill them. Tied tensors come back tied, and a second decoding gets the same."""

    def plan_entry(self, name: str) -> Callable[[], Any]:
        """Returns what gives the entry's value, once the tensors are filled."""
        if name not in self._checkpoint.entries:
            tensor = self._leaf(name, "tensor")
            return lambda: tensor
        tree = self._tree(name)
        decoder = _ByRankDecoder(self._leaf, build=False)
        value = decoder.decode(tree, name)
        if decoder.incomplete:
            return lambda: _ByRankDecoder(self._leaf, build=True).decode(tree, name)
        return lambda: value

    def _tree(self, name: str) -> Any:
        variants = self._context.variants(name)
        if (skip := self._context.skip).may_match_within(name):
            variants = [(ranks, without_skipped(tree, name, skip)) for ranks, tree in variants]
        if self._checkpoint.entries[name].kind in ("loader", "loaders") and len(variants) > 1:
            return _DifferingTrees(variants, name)  # A rank's position is kept whole.
        return self._context.merge(variants, name, wanted=None, settle=_DifferingTrees)

    def _leaf(self, name: str, tag: str, rank: int | None = None) -> Any:
        copies = self._checkpoint.copies(name)
        if len(copies) == 1 or tag == "buffer":
            return self._tensor(name, copies[0], tag)
        by_rank = {holder: self._tensor(name, copy, tag) for copy in copies for holder in copy.ranks}
        return by_rank[rank] if rank in by_rank else ByRank(sorted(by_rank.items()))

    def _tensor(self, name: str, copy: Copy, tag: str) -> Any:
        located = self._checkpoint.locate(name, copy, whole(copy.shape))
        source = (tag == "ndarray", copy.dtype, copy.shape, *located) if located else (name, id(copy))
        if source not in self._tensors:
            self._tensors[source] = self._context.fresh(name, copy, tag, torch.device("cpu"))
        return self._tensors[source]
