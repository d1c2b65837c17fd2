"""An optimizer's state for a save or a load, under the names of its parameters and not their positions.

It is stored as torch's state dict, with a parameter's key wherever that has a position, and with "type" and
the notes below beside it. So it loads whatever the order of the parameters, and however they are sharded.
"""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from ckptio.errors import CorruptError, StateMismatchError
from ckptio.format.names import escape
from ckptio.log import log
from ckptio.state import objects
from ckptio.state.holdings import parameters_of
from ckptio.state.load_context import LoadContext
from ckptio.state.modules.module_state import ParameterName, is_replicated, shape_of, stored_name, unchanged
from ckptio.state.optimizers import moments
from ckptio.state.optimizers.custom_code import has_torchs_layout, is_converted, is_torchs, loads_itself
from ckptio.state.optimizers.deferral import offer_for_later
from ckptio.state.optimizers.following import FollowedParameters, shape_before_growth
from ckptio.state.optimizers.groups import (
    match_groups,
    plan_settings,
    settings_of,
    stored_groups,
    stored_parameters,
)
from ckptio.state.optimizers.handover import RestoredOptimizer, hand_over
from ckptio.state.optimizers.parameter_state import ParameterState, SavedWeight, fresh_beside
from ckptio.state.rank_view import Variants
from ckptio.tensors.flatten import FlatState, Inline, OfObject, is_dense
from ckptio.tensors.shards import as_leaf, is_dtensor, local_shard

OWN_LAYOUT = "ckptio.state_dict"
"""The whole state dict of an optimizer that does not lay it out as torch does."""
MASTERS = "ckptio.parameters"
"""The values of the parameters that no other entry stores, such as float32 masters."""
_LOOSE = "loose_state"
"""What an optimizer keeps in its `state` under keys that are no parameters."""
_CONVERTED = "ckptio.converted"
"""The keys of a parameter's state that the optimizer's own `state_dict` gave in another form."""
_SPREAD = "ckptio.placements"
"""By parameter and key: the placements of DTensors that are not spread as their parameter is."""
_DTENSORS = "ckptio.dtensors"
"""True if an optimizer that is not torch's own has DTensors in its state."""


def local_optimizer(optimizer: Optimizer) -> Optimizer:
    """The optimizer that holds this rank's state: `ZeroRedundancyOptimizer` keeps it in an inner one."""
    inner = getattr(optimizer, "optim", None)
    if isinstance(inner, Optimizer) and hasattr(optimizer, "consolidate_state_dict"):
        return inner
    return optimizer


def family(optimizer: Optimizer) -> str:
    """The name of the nearest class of torch's that it derives from. A checkpoint loads only within its family."""
    return next(cls.__name__ for cls in type(optimizer).__mro__ if is_torchs(cls))


class StoredNaming(NamedTuple):
    """What an optimizer's stored value has beside its state and its settings."""

    group_keys: list[list[str]]
    """For each group, the stored keys of its parameters."""
    notes: dict[str, Any]
    """Those that have anything to say."""

    def holds_live_values(self) -> bool:
        return _LOOSE in self.notes

    def stored_value(self, optimizer: Optimizer, packed: Mapping[str, Any], state: Any) -> dict[str, Any]:
        """Put the value together from the optimizer's state dict, and its `state` by stored key."""
        local = local_optimizer(optimizer)
        sources = packed["param_groups"] if local is optimizer else optimizer.param_groups
        groups = []
        for source, keys in zip(sources, self.group_keys, strict=True):
            settings = {key: value for key, value in source.items() if key != "param_names"}
            groups.append(settings | {"params": keys})
        # To put a tensor into the tree is to read it, which on a device means a wait.
        to_store = groups if any(map(_has_setting_on_device, groups)) else Inline(groups)
        return {**packed, "state": state, "param_groups": to_store, "type": family(local), **self.notes}


class OptimizerState:
    """One save or load of an optimizer. `known` names the parameters of the state's other entries, by id."""

    def __init__(self, optimizer: Optimizer, name: str, known: Mapping[int, list[ParameterName]]) -> None:
        self.name = name
        self._outer = optimizer
        """It has all parameters in its groups, and is what a scheduler changes."""
        self._optimizer = local_optimizer(optimizer)
        self._is_torchs = is_torchs(type(self._optimizer))
        self._parameters = parameters_of(self._optimizer)
        self.unlisted: dict[str, Tensor] = {}
        """The parameters that are in no module of `state`, and no entry of their own."""
        self._names: dict[int, list[ParameterName]] = {}
        """By a parameter's id. Only a flat parameter has several."""
        self._known = known
        self._name_parameters(known)

        # A load that is transformed changes `_names` to those in the checkpoint, and leaves out what it skips.
        self._dropped: set[str] = set()
        """Saved keys that need no live parameter."""
        self._weights: dict[str, SavedWeight] = {}
        """By key, for the parameters that another entry has."""

    def keys(self, group: dict[str, Any]) -> list[str]:
        """The stored keys of the parameters of a live group."""
        return [named.key for parameter in group["params"] for named in self._names[id(parameter)]]

    def _name_parameters(self, known: Mapping[int, list[ParameterName]]) -> None:
        names = self._names
        for position, (parameter, own_name) in enumerate(_with_own_names(self._outer)):
            if id(parameter) in known:
                names[id(parameter)] = known[id(parameter)]
            else:
                key = own_name or f"#{position}"
                names[id(parameter)] = [ParameterName("", key, shape_of(parameter), unchanged)]
                self.unlisted[key] = parameter
        entries = {named.entry for parts in names.values() for named in parts if named.entry}
        if len(entries) > 1:  # Two modules may use the same keys.
            names.update({identity: list(map(_with_entry, parts)) for identity, parts in names.items()})
        if not self._is_torchs:
            names.update({identity: list(map(_unreplicated, parts)) for identity, parts in names.items()})

    # Saving

    def capture(self, flat: FlatState) -> dict[str, Any]:
        """The value to store. It also tells `flat` which tensors may be copied after `save` has returned."""
        packed = self._optimizer.state_dict()
        if not has_torchs_layout(packed, self._optimizer):
            return {OWN_LAYOUT: OfObject(packed)}
        offer_for_later(self._optimizer, flat)
        state, naming = self.name_state(packed)
        return naming.stored_value(self._outer, packed, state)

    def name_state(self, packed: Mapping[str, Any]) -> tuple[dict[str, Any], StoredNaming]:
        """The state by stored key, from a state dict that is laid out as torch's are."""
        positions = [position for group in packed["param_groups"] for position in group["params"]]
        parameters = dict(zip(positions, self._parameters, strict=True))
        live_state = getattr(self._optimizer, "state", {})
        state: dict[str, Any] = {}
        loose = {}
        converted: dict[Any, None] = {}  # A set that keeps its order.
        spreads = {}
        for position, values in packed["state"].items():
            if position not in parameters:
                loose[position] = values
                continue
            parameter = parameters[position]
            kept = live_state.get(parameter, {})
            if values is not kept:
                converted |= {
                    key: None for key, value in values.items() if is_converted(value, kept.get(key))
                }
            own_spreads = moments.own_spreads(values, parameter)
            for named in self._names[id(parameter)]:
                if not named.absent:
                    state[named.key] = self._capture_values(values, parameter, named, own_spreads)
                    if own_spreads:
                        spreads[named.key] = own_spreads
        notes: dict[str, Any] = {_LOOSE: loose, _CONVERTED: list(converted), _SPREAD: spreads}
        if not self._is_torchs:
            notes[_DTENSORS] = any(
                is_dtensor(value) for values in state.values() for value in values.values()
            )
        group_keys = list(map(self.keys, self._outer.param_groups))
        return state, StoredNaming(group_keys, {key: note for key, note in notes.items() if note})

    def _capture_values(
        self,
        values: Mapping[Any, Any],
        parameter: Tensor,
        named: ParameterName,
        spreads: Mapping[Any, moments.Spread],
    ) -> dict[Any, Any]:
        """What to store of a parameter's state, under one of its names."""
        # The parts of a flat parameter share one step count, which must not come back as a tied tensor.
        unshared = _copy if len(self._names[id(parameter)]) > 1 else unchanged
        stored = {
            key: named.view(value) if _is_moment(key, value, parameter) else unshared(value)
            for key, value in values.items()
        }
        for key, spread in spreads.items():
            if moments.is_unreduced(spread):
                stored[key] = local_shard(values[key])
        return stored

    # Loading

    def plan_restore(self, context: LoadContext) -> Callable[[], object]:
        """Plan to restore the optimizer. Returns what finishes that, once the tensors are filled."""
        trees = context.own_trees(self.name)
        self._refuse_stale_masters(context, trees)
        if all(type(tree) is dict and OWN_LAYOUT in tree for tree in trees):
            self._refuse_changes_to_own_layout(context)
            self._plan_masters(context, trees)
            return objects.plan_part(context, self.name, OWN_LAYOUT, self._optimizer)
        try:
            self._plan_masters(context, trees)
            return self._plan_by_name(context)
        except (
            KeyError,
            TypeError,
            AttributeError,
            IndexError,
        ) as error:  # The tree is not as `capture` makes it.
            if context.checkpoint.entries[self.name].kind == "optimizer":
                raise CorruptError(
                    f"The optimizer {self.name!r} in {context.checkpoint} is malformed."
                ) from error
            raise StateMismatchError(
                f"{self.name!r} is an optimizer here, but not in {context.checkpoint}."
            ) from None

    def _refuse_stale_masters(self, context: LoadContext, trees: list[Any]) -> None:
        """Nothing tells which weight a master stands for, and the next step would write it over a skipped one."""
        if not (context.skip and any(type(tree) is dict and MASTERS in tree for tree in trees)):
            return
        weights = (
            named for parts in self._known.values() for named in parts if named.entry not in context.skip
        )
        if skipped := context.skip.among(map(stored_name, weights)):
            context.problems.append(
                f"{self.name!r} has its own copies of the weights, which cannot follow the skip of {min(skipped)!r}"
            )
            context.misfits.unfit.add(self.name)

    def _refuse_changes_to_own_layout(self, context: LoadContext) -> None:
        """Nothing tells which part of such a state dict belongs to which parameter."""
        if not (context.skip or context.grow):
            return
        for named in (
            named for parameter in self._parameters for named in self._known.get(id(parameter), ())
        ):
            name = stored_name(named)
            is_skipped = name in context.skip and (named.entry or name) not in context.skip
            if is_skipped or shape_before_growth(context, name, named.shape):
                context.problems.append(
                    f"{self.name!r} lays its state out in a way of its own, which cannot follow the change of {name!r}"
                )
                context.misfits.unfit.add(self.name)
                return

    def _plan_masters(self, context: LoadContext, trees: list[dict[str, Any]]) -> None:
        stored = {key for tree in trees for key in tree.get(MASTERS, ())}
        for key in stored & self.unlisted.keys():
            if (name := f"{self.name}/{MASTERS}/{escape(key)}") not in context.skip:
                context.fill(name, as_leaf(self.unlisted[key]))
        commit = context.checkpoint.commit
        if self.unlisted and commit.format == 1 and not commit.imported and context.rank == 0:
            log.warning(
                "%s is from a release that did not store parameters which only an optimizer holds. If %r has "
                "such, as float32 masters are, set them from the restored model.",
                context.checkpoint,
                self.name,
            )

    def _plan_by_name(self, context: LoadContext) -> Callable[[], None]:
        if context.is_transformed:
            self._follow_parameters(context)
        else:
            self._weights = {key: SavedWeight(name) for key, name in self.own_names().items()}
        variants = self._own_variant(context) or context.variants(self.name)
        trees = [tree for _, tree in variants]
        if trees[0]["type"] != family(self._optimizer):
            context.problems.append(
                f"{self.name!r} is {family(self._optimizer)} here and {trees[0]['type']} there"
            )
            context.misfits.unfit.add(self.name)
        settings_getters = self._plan_groups(context, variants)

        rest = self._merge_the_rest(context, variants)
        state_trees = rest.pop("state")
        had_dtensors = bool(rest.pop(_DTENSORS, False))
        get_rest = context.decode(rest, self.name, fresh_beside(context, next(iter(self._parameters), None)))
        spreads = get_rest()[_SPREAD] if _SPREAD in rest else {}
        planned = self._plan_state(context, state_trees, spreads, had_dtensors)

        def apply() -> None:
            state = {parameter: plan.values() for parameter, plan in planned.items()}
            skipped = self._state_of_skipped()
            settings = [get_settings() for get_settings in settings_getters]
            extra = get_rest()
            extra.pop(_SPREAD, None)
            loose_state = extra.pop(_LOOSE, {})
            converted = extra.pop(_CONVERTED, ())
            hand_over(self._optimizer, RestoredOptimizer(settings, state, loose_state, converted, extra))
            if skipped:
                self._optimizer.state.update(skipped)
            self._update_outer_groups(settings)

        return apply

    def _follow_parameters(self, context: LoadContext) -> None:
        """Give each parameter the key that it was saved under, or none if it is skipped."""
        groups = [group for _, tree in context.variants(self.name) for group in stored_groups(tree)]
        saved_keys = {key for group in groups for key in stored_parameters(group)}
        live = [named for parts in self._names.values() for named in parts]
        own_names = self.own_names()
        followed = FollowedParameters(context, self.name, live, own_names, saved_keys)
        keys = followed.keys
        self._dropped = followed.dropped
        self._weights = {
            keys[named.key]: SavedWeight(name, shape_before_growth(context, name, named.shape))
            for named in live
            if named.key in keys and (name := own_names.get(named.key))
        }
        self._names = {
            identity: [named._replace(key=keys[named.key]) for named in parts if named.key in keys]
            for identity, parts in self._names.items()
        }
        is_same = len(keys) == len(live) == len(saved_keys) and not any(
            each.grown_from for each in self._weights.values()
        )
        if isinstance(self._optimizer, LBFGS) and not is_same:
            context.problems.append(
                f"{self.name!r} has one state for all its parameters, which must stay the same"
            )
            context.misfits.unfit.add(self.name)

    def own_names(self) -> dict[str, str]:
        """By a parameter's key: the name of its own tensor, if another entry has that."""
        return {
            named.key: stored_name(own)
            for identity, parts in self._names.items()
            for named, own in zip(parts, self._known.get(identity, ()), strict=False)
        }

    def _state_of_skipped(self) -> dict[Tensor, Any]:
        """A skipped parameter keeps what it has. That is nothing before its first step, with most optimizers."""
        skipped = [parameter for parameter in self._parameters if not self._names[id(parameter)]]
        return {each: self._optimizer.state[each] for each in skipped if each in self._optimizer.state}

    def _own_variant(self, context: LoadContext) -> Variants:
        """This rank's tree alone, if it has all that the rank needs: the others' may lie in every manifest."""
        keeper = context.own_keeper(self.name)
        if keeper is None or len(context.checkpoint.entries[self.name].groups) == 1:
            return []
        tree = context.checkpoint.tree(self.name, keeper)
        grouped = {key for group in stored_groups(tree) for key in stored_parameters(group)}
        held = [named for parameter in self._parameters for named in self._names[id(parameter)]]
        has_state = all(named.absent or named.key in tree["state"] for named in held)
        has_groups = all(grouped.issuperset(self.keys(group)) for group in self._outer.param_groups)
        return [([keeper], tree)] if has_state and has_groups else []

    def _plan_groups(self, context: LoadContext, variants: Variants) -> list[Callable[[], dict[str, Any]]]:
        """For each live group, what gives the settings that its parameters had, wherever their group stood."""
        groups = self._outer.param_groups
        live = [keys if (keys := self.keys(group)) or not group["params"] else None for group in groups]
        matches = match_groups(context, self.name, variants, live, self._dropped)
        if matches is None:
            return []
        context.group_order[id(self._outer)] = [sources[0].position if sources else 0 for sources in matches]
        new_groups = [position for position, sources in enumerate(matches) if not sources]
        if new_groups or context.is_transformed:
            context.new_groups[id(self._outer)] = new_groups
        return [
            plan_settings(context, self.name, keys or [], sources) if sources else partial(settings_of, group)
            for group, keys, sources in zip(groups, live, matches, strict=True)
        ]

    def _merge_the_rest(self, context: LoadContext, variants: Variants) -> Any:
        """One tree of all that the ranks saved and that has not been planned yet."""
        planned = ("param_groups", "type", MASTERS)
        rest = [
            (ranks, {key: item for key, item in tree.items() if key not in planned})
            for ranks, tree in variants
        ]
        return context.merge(rest, self.name, wanted=None, settle=context.settle)

    def _plan_state(
        self, context: LoadContext, trees: Mapping[str, Any], spreads: Mapping[str, Any], had_dtensors: bool
    ) -> dict[Tensor, ParameterState]:
        """Plan the state of each parameter that had any. `trees` and `spreads` are by stored key."""
        # Code of its own may reset the live tensors before it takes the saved ones. And what a load skips or
        # grows of a tensor must be zero.
        may_fill_in_place = not loads_itself(self._optimizer) and not (context.skip or context.grow)
        planned = {}
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                stored = [
                    named for named in self._names[id(parameter)] if named.key in trees and not named.absent
                ]
                if not stored:
                    continue
                live = self._optimizer.state.get(parameter, {}) if may_fill_in_place else {}
                plan = ParameterState(context, self._optimizer, group, parameter, live, had_dtensors)
                for named in stored:
                    prefix = f"{self.name}/state/{escape(named.key)}"
                    plan.plan(
                        named,
                        prefix,
                        trees[named.key],
                        spreads.get(named.key, {}),
                        self._weights.get(named.key, SavedWeight()),
                    )
                planned[parameter] = plan
        # In the saved order, in which an optimizer may add up its state.
        positions = {key: position for position, key in enumerate(trees)}
        in_order = sorted(planned, key=lambda parameter: positions.get(self._names[id(parameter)][0].key, 0))
        return {parameter: planned[parameter] for parameter in in_order}

    def _update_outer_groups(self, settings: list[dict[str, Any]]) -> None:
        if self._outer is self._optimizer:
            return
        groups = zip(self._outer.param_groups, self._optimizer.param_groups, settings, strict=True)
        for outer, inner, restored in groups:
            outer.update({key: inner[key] for key in restored})


def _has_setting_on_device(group: dict[str, Any]) -> bool:
    """As a capturable optimizer's `lr` is, and its `betas` may be."""
    values = (item for value in group.values() for item in (value if type(value) is tuple else (value,)))
    return any(isinstance(value, Tensor) and not value.is_cpu for value in values)


def _with_own_names(optimizer: Optimizer) -> Iterator[tuple[Tensor, str]]:
    """Each parameter, with the name that the optimizer was given for it or ""."""
    for group in getattr(optimizer, "param_groups", ()):
        names = group.get("param_names") or [""] * len(group["params"])
        yield from zip(group["params"], names, strict=True)


def _with_entry(named: ParameterName) -> ParameterName:
    return named._replace(key=f"{named.entry}.{named.key}") if named.entry else named


def _unreplicated(named: ParameterName) -> ParameterName:
    """DDP vouches for a parameter, but an unknown optimizer may keep moments of its own on each rank."""
    return named._replace(view=unchanged) if is_replicated(named) else named


def _is_moment(key: object, value: object, parameter: Tensor) -> bool:
    """Whether a value of a parameter's state has an element for each of the parameter's."""
    return isinstance(value, Tensor) and key != "step" and value.shape == parameter.shape and is_dense(value)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else deepcopy(value)
