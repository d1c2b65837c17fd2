"""Decide which part of a foreign dict each entry of `state` gets, and in what form."""

from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ckptio._compat.state_dicts import get_metadata, with_metadata
from ckptio.convert.foreign.source import Unreadable, UnreadTensor
from ckptio.convert.foreign.view import (
    WEIGHTS,
    CheckpointView,
    ViewEntry,
    as_items,
    is_weights,
    open_reader,
    values_of,
)
from ckptio.errors import listed
from ckptio.format.names import entry_key, entry_name, escape
from ckptio.loading.foreign.optimizer import bring_up_to_date, fit_optimizer, is_optimizer
from ckptio.loading.foreign.plain_data import shaped_like
from ckptio.loading.foreign.weights import Rename, choose_names, fit_weights
from ckptio.loading.renaming import RenamedCheckpoint, Renames
from ckptio.log import log
from ckptio.state import objects
from ckptio.state.entries import RANDOM, State, StateEntry, is_skipped
from ckptio.state.load_context import LoadContext
from ckptio.state.optimizers.custom_code import overrides_state_dict
from ckptio.state.optimizers.optimizer_state import OWN_LAYOUT, OptimizerState
from ckptio.state.patterns import NamePatterns
from ckptio.tensors.flatten import DTYPE_NAMES

_Path = tuple[Any, ...]
"""The keys that lead to a value in the source."""
_ABSENT: Any = object()
_DEEPEST_NAME = 3
_LOOKS_LIKE: dict[str, Callable[[Any], bool]] = {"module": is_weights, "optimizer": is_optimizer}


class EntryMatcher:
    """Plans the restore of `state` from a foreign source or an imported checkpoint.

    Making it renames the source, and pairs its parts with the entries. A part that `skip` names is not guessed to
    be an entry of another name.
    """

    def __init__(
        self, context: LoadContext, state: State, rename: Mapping[str, str], skip: Collection[str]
    ) -> None:
        self._context = context
        self._state = state
        self._origin = context.checkpoint
        self._not_to_guess = NamePatterns(skip)
        bare_tensors = [
            StateEntry([entry_key(name)], name, "data", value) for name, value in state.tensors.items()
        ]
        self._entries = [entry for entry in (*state.entries, *bare_tensors) if entry.name != RANDOM]
        self._modules, self._known = state.modules(loading=True)
        self._values = self._level(values_of(self._origin))
        self._places = self._pair()
        self._values_as_saved = self._values
        self.renames = Renames(
            {self._as_in_source(old): self._as_in_source(new) for old, new in rename.items()}
        )
        self._saved_names: Mapping[str, str] = {}
        """Of the tensors in the renamed source."""
        if self.renames:
            self._rename(rename)

        # What fitting the entries finds out:
        self._weights: dict[str, str] = {}
        """The names that the modules' tensors have here, by their keys in the source."""
        self._source_names: dict[str, str] = {}
        """By those names: the ones for `rename` to begin from."""
        self._left_out: Collection[str] = ()
        self._optimizers: list[Any] = []
        self._converted_weights = 0

    def _as_in_source(self, prefix: str) -> str:
        """A prefix may call a part of the source by the name of the entry that it is paired with."""
        for name, place in self._places.items():
            if prefix.startswith(f"{name}/") and name not in self._values:
                return entry_name(place) + prefix[len(name) :]
        return prefix

    def _rename(self, rename: Mapping[str, str]) -> None:
        items = partial(as_items, self._values, self._origin)
        top_keys = [self._as_in_source(new).partition("/")[0] for new in rename.values()]
        view = RenamedCheckpoint(
            CheckpointView(self._origin, items, keeps_unreadable=True), self.renames, top_keys
        )
        self._values = values_of(view)
        self._saved_names = view.saved_names
        self._places = self._pair()

    def entry_names(self) -> set[str]:
        """The outermost names of the renamed source."""
        return {entry_name([key]) for key in self._values}

    def names(self, *, as_saved: bool = False) -> Iterator[str]:
        """Those of all that the source's dicts hold."""
        return _names_in(self._values_as_saved if as_saved else self._values, prefix="")

    def plan(
        self, left_out: Collection[str], everything: bool, required: Container[str]
    ) -> Callable[[], None]:
        """Point the context at a view of the fitted entries, and plan from that. Returns what applies the plan.

        With `everything`, as in a resume, all of the source must be used, and it need only have the modules and
        the `required` entries.
        """
        context, places = self._context, self._places
        self._left_out = left_out
        fitted = list(self._fit_entries(required if everything else self._state.names()))
        taken = [entry_name(entry.path) for entry in fitted]
        untouched = {RANDOM, *(entry.name for entry in self._entries)}.difference(taken)
        if everything or context.problems:
            # These are not read. They tell whether any rank has a use for them, and what `rename` could take.
            unused = self._unused(self._values, path=(), used=set(places.values()))
            fitted += [ViewEntry(list(path), "data", self._weights_at(path)) for path in unused]
        if everything and not fitted and not context.problems:
            context.problems.append("none of its entries would be loaded")

        view = CheckpointView(self._origin, lambda: fitted)
        context.look_at(view, partial(open_reader, view), cast=everything)
        context.saved_names = self._source_names
        restore = self._state.plan_restore(context, untouched, everything)

        def apply() -> None:
            restore()
            for optimizer in self._optimizers:
                bring_up_to_date(optimizer)
            if context.rank == 0 and everything:
                self._log_outcome(taken, places, sorted(untouched - {RANDOM}))

        return apply

    def _level(self, values: dict[Any, Any]) -> dict[Any, Any]:
        """Add or remove one level of the source, so that its keys stand for the keys of `state`."""
        keys = {entry.path[0] for entry in self._entries}
        modules = {entry.path[0] for entry in self._entries if entry.kind == "module"}
        if modules and is_weights(values) and not modules & values.keys():
            return {WEIGHTS: values}
        if len(values) == 1 and not keys & values.keys():
            ((key, inner),) = values.items()
            if is_weights(inner):
                # An import has put them there, and `state` names the tensors one by one.
                return inner if key == WEIGHTS and not modules else values
            if isinstance(inner, dict) and keys & inner.keys() and not is_optimizer(inner):
                return inner  # As with the one `Stateful` of DCP's tutorial.
        return values

    def _skipped(self, name: str) -> bool:
        return is_skipped(name, self._left_out) or name in self._context.skip

    def _pair(self) -> dict[str, _Path]:
        """Where in the source each entry lies: under its own name, or beyond doubt under another."""
        places: dict[str, _Path] = {}
        for entry in self._entries:
            for path in (tuple(entry.path), (*entry.path[:-1], f"{entry.path[-1]}_state_dict")):
                if _look_up(self._values, path) is not _ABSENT:
                    places.setdefault(entry.name, path)
        used = {path[0] for path in places.values()}
        for kind, looks_like in _LOOKS_LIKE.items():
            live = [entry for entry in self._entries if entry.kind == kind]
            if len(live) == 1 and live[0].name not in places:
                candidates = [
                    key
                    for key, value in self._values.items()
                    if key not in used and entry_name([key]) not in self._not_to_guess and looks_like(value)
                ]
                if len(candidates) == 1:
                    places[live[0].name] = (candidates[0],)
        return places

    def _unused(self, value: Any, path: _Path, used: Collection[_Path]) -> Iterator[_Path]:
        """The outermost paths under `path` that no entry takes anything from, and that are not skipped."""
        partly_used = {
            place[len(path)] for place in used if len(place) > len(path) and place[: len(path)] == path
        }
        children = value.items() if isinstance(value, dict) else enumerate(value)
        for key, child in children:
            child_path = (*path, key)
            if child_path in used or self._skipped(entry_name(child_path)):
                continue
            if key in partly_used:
                yield from self._unused(child, child_path, used)
            else:
                yield child_path

    def _weights_at(self, path: _Path) -> dict[str, UnreadTensor] | None:
        """The tensors of a state dict that no entry takes."""
        value = _look_up(self._values, path)
        if not is_weights(value):
            return None
        weights = {key: item for key, item in value.items() if isinstance(item, UnreadTensor)}
        names = (f"{entry_name(path)}/{escape(key)}" for key in weights)
        self._source_names |= {name: self._saved_names.get(name, name) for name in names}
        return weights

    def _fit_entries(self, required: Container[str]) -> Iterator[ViewEntry]:
        """The entries that the source has a fitting value for. The context is told what is wrong with the others."""
        places = self._places
        wanted = [entry for entry in self._entries if not self._skipped(entry.name)]
        # Modules go first: an optimizer's names follow theirs.
        for entry in sorted(wanted, key=lambda entry: entry.kind != "module"):
            if entry.name in places:
                value = self._fit(entry, _look_up(self._values, places[entry.name]))
                if value is not _ABSENT:
                    yield ViewEntry(entry.path, entry.kind if entry.kind in _LOOKS_LIKE else "data", value)
            elif entry.kind == "module" or entry.name in required:
                self._context.problems.append(
                    f"the checkpoint has no entry {entry.name!r} (it has {listed(map(repr, self._values))})"
                )
                self._state.note_missing(self._context, [entry.name])

    def _fit(self, entry: StateEntry, value: Any) -> Any:
        """The source's value in the form in which ckptio stores such an entry, or `_ABSENT`."""
        if isinstance(value, Unreadable):
            return value  # The view raises its reason.
        if entry.name in self._modules:
            return self._fit_module(entry, value)
        if entry.kind == "optimizer" and hasattr(entry.value, "param_groups"):
            return self._fit_optimizer(entry, value)
        return _fit_other(entry, value)

    def _fit_module(self, entry: StateEntry, value: Any) -> Any:
        if not (isinstance(value, dict) and all(isinstance(key, str) for key in value)):
            self._context.problems.append(f"{entry.name!r} is a module here, but no state dict there")
            return _ABSENT
        live = self._modules[entry.name]
        rename = choose_names(value, live.values, entry.value)
        self._note_names(entry.name, {key: rename(key) for key in value})
        renamed = {rename(key): item for key, item in value.items()}
        values = fit_weights(self._context, renamed, live, entry.value)
        self._converted_weights += sum(
            _is_converted(item, live.values[key]) for key, item in values.items() if key in live.values
        )
        return with_metadata(values, _renamed_metadata(value, rename))

    def _note_names(self, entry: str, keys: Mapping[str, str]) -> None:
        """`keys` has a module's keys, by those in the renamed source."""
        place = entry_name(self._places[entry])
        for key, own_key in keys.items():
            name = f"{entry}/{escape(own_key)}"
            in_source = f"{place}/{escape(key)}"
            saved = self._saved_names.get(in_source, in_source)
            self._source_names[name] = saved if saved != in_source else f"{entry}/{escape(key)}"
            self._weights.setdefault(str(entry_key(saved.rpartition("/")[2])), name)

    def _fit_optimizer(self, entry: StateEntry, value: Any) -> Any:
        optimizer = entry.value
        if is_optimizer(value):
            state = OptimizerState(optimizer, entry.name, self._known)
            self._optimizers.append(optimizer)
            return fit_optimizer(self._context, value, state, optimizer, self._weights) or _ABSENT
        if isinstance(value, dict) and overrides_state_dict(optimizer):
            return value if OWN_LAYOUT in value else {OWN_LAYOUT: value}
        self._context.problems.append(f"{entry.name!r} is an optimizer here, but not there")
        return _ABSENT

    def _log_outcome(self, taken: Sequence[str], places: dict[str, _Path], untouched: Sequence[str]) -> None:
        sources = {name: entry_name(places[name]) for name in taken}
        pairs = [
            repr(name) if name == source else f"{source!r} as {name!r}" for name, source in sources.items()
        ]
        sentences = [f"Took {listed(pairs)} from {self._origin}."]
        if self._converted_weights:
            sentences.append(
                f"{self._converted_weights} weights were converted to the dtype that they have here."
            )
        kept = sorted(self._context.skip.matched & self._context.claimed)
        left = [*map(repr, untouched), *map(repr, kept), "the random state"]
        sentences.append(f"Left as they were: {listed(left)}.")
        log.info("%s", " ".join(sentences))


def _names_in(values: dict[Any, Any], prefix: str, depth: int = 0) -> Iterator[str]:
    for key, value in values.items():
        name = prefix + entry_name([key])
        yield name
        if isinstance(value, dict) and depth < _DEEPEST_NAME:
            yield from _names_in(value, f"{name}/", depth + 1)


def _fit_other(entry: StateEntry, value: Any) -> Any:
    """Fit the value of an entry that is plain data, or an object with a state of its own."""
    if entry.get_state is None:
        return shaped_like(entry.value, value)
    if objects.may_be_asked_early(entry.value):
        with suppress(Exception):  # It may have no state until it has been loaded.
            return shaped_like(entry.get_state(), value)
    return value


def _is_converted(stored: Any, live: Any) -> bool:
    live_dtype: Any = getattr(live, "dtype", None)
    return isinstance(stored, UnreadTensor) and stored.dtype != DTYPE_NAMES.get(live_dtype)


def _renamed_metadata(weights: dict[str, Any], rename: Rename) -> dict[str, Any] | None:
    """The versions that torch noted of the modules, if the source has them."""
    metadata = get_metadata(weights)
    if not isinstance(metadata, dict):
        return None
    return {rename(f"{key}." if key else "")[:-1]: value for key, value in metadata.items()}


def _look_up(value: Any, path: _Path) -> Any:
    """The value at a path, or `_ABSENT`."""
    for key in path:
        if isinstance(value, dict):
            value = value.get(key, _ABSENT)
        elif isinstance(value, list | tuple) and isinstance(key, int) and key < len(value):
            value = value[key]
        else:
            return _ABSENT
    return value
