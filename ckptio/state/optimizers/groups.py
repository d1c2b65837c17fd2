"""Match an optimizer's parameter groups with the saved ones. They may have been reordered, split or joined."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from ckptio.errors import StateMismatchError, listed
from ckptio.format import records
from ckptio.format.names import escape
from ckptio.state.load_context import LoadContext
from ckptio.state.rank_view import Variants
from ckptio.tensors.flatten import InlineEncoder

IMPLEMENTATION_KEYS = ("foreach", "fused", "capturable", "differentiable")
"""The settings that say how a step is computed. They are the choice of the machine that resumes."""


class SavedGroup(NamedTuple):
    position: int
    settings: dict[str, Any]
    """The stored tree of the group, without its parameters and `IMPLEMENTATION_KEYS`."""
    ranks: list[int]
    """Those that saved this tree."""


def stored_groups(optimizer_tree: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The trees of the parameter groups in an optimizer's tree."""
    return _items(optimizer_tree["param_groups"])


def stored_parameters(group_tree: Mapping[str, Any]) -> list[str]:
    """The keys of the parameters in a group's tree."""
    return _items(group_tree["params"])


def _items(list_tree: list[Any]) -> list[Any]:
    return list_tree[1:]  # The tree of a list begins with its tag.


def match_groups(
    context: LoadContext,
    name: str,
    variants: Variants,
    live: Sequence[list[str] | None],
    dropped: Container[str] = (),
) -> list[list[SavedGroup]] | None:
    """For each live group, the saved ones that its parameters were in. `None` if some were in none.

    `variants` are those of the optimizer `name`. `live` has the keys of each live group's parameters, or `None`
    for a new group, which matches no saved one. The saved keys in `dropped` need no live parameter. What does not
    fit is noted in the context.
    """
    saved = _group_of_each_parameter(context, name, variants)
    live_keys = [key for keys in live for key in keys or ()]
    context.claimed.update(f"{name}/state/{escape(key)}" for key in live_keys)
    context.spare.update(
        f"{name}/state/{escape(key)}" for key in saved.keys() - live_keys if key not in dropped
    )
    if missing := [key for key in live_keys if key not in saved]:
        problem = f"{name!r} has {listed(map(repr, missing))} here but not there"
        if missing[0].startswith("#"):
            problem += " (parameters get their names from the modules in `state`)"
        else:
            context.misfits.missing |= dict.fromkeys(f"{name}/state/{escape(key)}" for key in missing)
        context.problems.append(problem)
        return None

    matches: list[list[SavedGroup]] = []
    ranks, tree = variants[0]
    for position, keys in enumerate(live):
        if keys:
            sources = list({id(saved[key]): saved[key] for key in keys}.values())
            if len({records.encode(source.settings) for source in sources}) > 1:
                context.problems.append(_joins_unlike(name, keys))
            matches.append(sources)
        elif keys is not None and position < len(stored_groups(tree)):
            # A group with no parameters has only its position to go by.
            matches.append([_saved_group(stored_groups(tree), position, ranks)])
        else:
            matches.append([])
    return matches


def plan_settings(
    context: LoadContext, name: str, keys: list[str], sources: list[SavedGroup]
) -> Callable[[], dict[str, Any]]:
    """Plan to read the settings of the group of `keys`. Returns what gives them, once the tensors are filled."""

    def plan(source: SavedGroup) -> Callable[[], Any]:
        def read(tensor: str, tag: str) -> Any:
            # Pipeline stages have groups of their own under one name.
            own = [
                copy
                for copy in context.checkpoint.copies(tensor)
                if not {*copy.ranks}.isdisjoint(source.ranks)
            ]
            return context.fresh(tensor, own[0] if len(own) == 1 else context.copy(tensor), tag)

        return context.decode(source.settings, f"{name}/param_groups/{source.position}", read)

    getters = list(map(plan, sources))

    def settings() -> dict[str, Any]:
        values = [get() for get in getters]
        # The trees are equal, but they do not show the values of tensors that were on a device.
        encoder = InlineEncoder(takes_typed=True)
        if len(values) > 1 and len({records.encode(encoder.encode(each, name)) for each in values}) > 1:
            raise StateMismatchError(f"{context.checkpoint} does not fit: {_joins_unlike(name, keys)}.")
        first: dict[str, Any] = values[0]
        return first

    return settings


def _joins_unlike(name: str, keys: list[str]) -> str:
    return f"the group of {keys[0]!r} in {name!r} joins parameters that had different settings there"


def _group_of_each_parameter(context: LoadContext, name: str, variants: Variants) -> dict[str, SavedGroup]:
    """By key. Where ranks disagree, this rank's own tree counts, which comes first."""
    saved: dict[str, SavedGroup] = {}
    for ranks, tree in variants:
        groups = stored_groups(tree)
        for position, group_tree in enumerate(groups):
            group = _saved_group(groups, position, ranks)
            for key in stored_parameters(group_tree):
                if (
                    saved.setdefault(key, group).settings != group.settings
                    and context.own_keeper(name) is None
                ):
                    raise context.no_value(f"{name}/param_groups")
    return saved


def _saved_group(groups: list[dict[str, Any]], position: int, ranks: list[int]) -> SavedGroup:
    tree = groups[position]
    return SavedGroup(position, settings_of(tree), ranks)


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """What a load restores of a group, or of its tree."""
    left_out = ("params", "param_names", *IMPLEMENTATION_KEYS)
    return {key: value for key, value in group.items() if key not in left_out}
