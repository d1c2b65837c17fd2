"""Plan a value of which the load may skip some parts, or grow some tensors."""

from collections.abc import Container, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from ckptio.format.typed import contents_of, kind_of
from ckptio.format.values import members, with_members
from ckptio.state.misfits import can_grow
from ckptio.state.value_planner import PlannedValue, ValuePlanner
from ckptio.tensors.shards import Leaf

_KEPT = ["tensor"]
"""Stands in a tree for a part that is skipped. As for any tensor, the decoder asks the planner for its value."""


class PartialValuePlanner(ValuePlanner):
    """The restored value is whole: it has the live value's own parts in the place of those that are skipped."""

    @cached_property
    def _kept(self) -> dict[str, Any]:
        """The live parts that are skipped, by name."""
        return {}

    @cached_property
    def _may_skip(self) -> bool:
        return self._context.skip.may_match_within(self._name)

    def plan(self) -> PlannedValue:
        planned = super().plan()
        if planned.tree is not None:
            self._context.misfits.missing |= {
                name: tuple(target.shape)
                for name, target in self._unmatched.items()
                if self._must_fit(name, target)
            }
        return planned

    def _differs_only_in_tensors(self) -> bool:
        return not self._may_skip and super()._differs_only_in_tensors()

    def _choose_tree(self) -> Any:
        tree = super()._choose_tree()
        if not self._may_skip:
            return tree
        live = _LivePart(None, self._value, self._live_tree)
        return without_skipped(tree, self._name, self._context.skip, live, self._kept)

    def _must_fit(self, name: str, target: Leaf) -> bool:
        return name not in self._context.skip and super()._must_fit(name, target)

    def _place_tensor(self, name: str, tag: str) -> Any:
        context = self._context
        if name in self._kept:
            return self._kept[name]
        target = self._unmatched.get(name)
        if target is not None and name in context.skip:
            return self._live.originals.get(name, target)
        if isinstance(target, Tensor) and name in context.grow and self._resizable(name):
            return self._grow_for_owner(name, tag, target)
        return super()._place_tensor(name, tag)

    def _grow_for_owner(self, name: str, tag: str, target: Tensor) -> Any:
        """Loading code of the owner's is given a tensor of the live shape, with the live values around the corner."""
        context = self._context
        saved_shape = context.copy(name, tag).shape
        if saved_shape == target.shape:
            return super()._place_tensor(name, tag)
        del self._unmatched[name]
        grown = target.detach().clone() if can_grow(saved_shape, target.shape) else target
        context.fill(name, grown, tag)
        return grown


class _LivePart(NamedTuple):
    key: Any
    """As it is stored."""
    value: Any
    tree: Any


def without_skipped(
    tree: Any,
    name: str,
    skip: Container[str],
    live: _LivePart | None = None,
    kept: dict[str, Any] | None = None,
) -> Any:
    """A stored tree without the parts in `skip`. One in the middle of a list leaves `None` behind.

    Where the `live` value has such a part, the tree gets a place for it, and `kept` gets that part by its name.
    """
    live_parts = _parts_of(live, name) if live else {}

    def visit(child: str, item: Any) -> Any:
        if child not in skip:
            return without_skipped(item, child, skip, live_parts.get(child), kept)
        if kept is None or child not in live_parts:
            return None
        kept[child] = live_parts[child].value
        return _KEPT

    if _is_sequence(tree):
        items = {f"{name}/{index}": item for index, item in enumerate(tree[1:])}
        while items and next(reversed(items)) in skip:
            items.popitem()
        while (child := f"{name}/{len(items)}") in live_parts and child in skip:
            items[child] = None
        return [tree[0], *(visit(child, item) for child, item in items.items())]
    stored = members(tree, name)
    if stored is None:
        return tree
    pairs = {child: (key, item) for child, key, item in stored if child not in skip or child in live_parts}
    if live and not _is_sequence(live.tree):
        pairs |= {child: (part.key, None) for child, part in live_parts.items() if child in skip}
    return with_members([tree], [(key, visit(child, item)) for child, (key, item) in pairs.items()])


def _is_sequence(tree: Any) -> bool:
    return type(tree) is list and tree[:1] in (["list"], ["tuple"])


def _parts_of(live: _LivePart, name: str) -> dict[str, _LivePart]:
    """The items of a live dict or list, or the fields of a typed value, by name."""
    value = contents_of(live.value) if kind_of(type(live.value)) else live.value
    if isinstance(value, list | tuple) and _is_sequence(live.tree):
        items = enumerate(zip(value, live.tree[1:], strict=True))
        return {f"{name}/{index}": _LivePart(index, item, tree) for index, (item, tree) in items}
    if isinstance(value, Mapping) and (trees := members(live.tree, name)):
        pairs = zip(value.values(), trees, strict=True)
        return {child: _LivePart(key, item, tree) for item, (child, key, tree) in pairs}
    return {}
