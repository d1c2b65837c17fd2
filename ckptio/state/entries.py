"""The entries of the user's `state`: finding them, saving them, and planning to restore them.

`State` knows the order of the work. What each kind of entry needs is in its handler; see `ckptio.state.handlers`.
"""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from ckptio.errors import ConfigError, StateMismatchError, listed
from ckptio.format.names import entry_name, escape
from ckptio.format.values import MAX_DEPTH
from ckptio.state.capture_cache import CaptureCache
from ckptio.state.containers import MUTABLE
from ckptio.state.handlers.choice import choose_handler, holds_more_than_data
from ckptio.state.handlers.contract import EntryContext, EntryLocation, StateHandler, weight_owners
from ckptio.state.handlers.data import DataHandler
from ckptio.state.handlers.optimizer import add_masters
from ckptio.state.handlers.random_state import RandomStateHandler
from ckptio.state.handlers.scope import LoadScope, ModuleStates, SaveScope, name_parameters
from ckptio.state.homes import homes_to_save
from ckptio.state.load_context import RANDOM as RANDOM
from ckptio.state.load_context import LoadContext
from ckptio.state.modules.module_state import ParameterNames
from ckptio.state.modules.walks import ModuleWalks
from ckptio.state.rebuilding import Rebuilder
from ckptio.tensors.flatten import FlatState, Inline, Targets, flatten_tensors, is_dense
from ckptio.tensors.shards import Sharded

GRADIENTS = "ckptio.gradients"
SCRIPT = "ckptio.script"
OWN_ENTRIES = frozenset({RANDOM, GRADIENTS, SCRIPT})
"""The entries that ckptio adds to those of the user."""

_BARE_TENSORS = "#tensors"
"""In the cache, the name of all entries that are just a tensor. No entry can have it."""

_RESERVED_ATTRIBUTES = frozenset({"kind", "location", "place"})
"""A handler's `__init__` must not set these."""


class StateEntry(NamedTuple):
    """A plain description of an entry, for matching it with a part of another tool's file."""

    path: list[str | int]
    name: str
    kind: str
    """As it is stored. But "module" for any module, and "engine" for any entry that a framework holds."""
    value: Any
    get_state: Callable[[], Any] | None = None
    """For an entry that is known only by its state dict."""


class State:
    """The user's dict as it is now. Build one for each save or load, since the user may change the dict.

    With `random`, it also has the entry for the global random generators. The defaults are for a look at the dict
    that belongs to no job.
    """

    def __init__(
        self,
        state: Mapping[Any, Any],
        *,
        rank: int = 0,
        world_size: int = 1,
        job: str = "",
        random: bool = False,
    ) -> None:
        if not isinstance(state, Mapping):
            raise ConfigError(
                f"`state` must be a dict, such as {{'model': model}}, not a {type(state).__name__}."
            )
        if taken := [name for name in OWN_ENTRIES if name in state]:
            raise ConfigError(f"The key {min(taken)!r} is ckptio's own. Choose another.")
        self._rank = rank
        self._world_size = world_size
        self._job = job
        self.tensors: dict[str, Any] = {}
        """Entries that are just a tensor, by name. There may be very many, so they have no handlers."""
        self.handlers: list[StateHandler] = []
        """One for each other entry, in the order of the dict."""
        self.walks = ModuleWalks()
        self._captured_names: dict[str, ParameterNames] | None = None

        for key, value in state.items():
            if (
                type(key) is str
                and (type(value) is Tensor or type(value) is nn.Parameter)
                and is_dense(value)
            ):
                self.tensors[escape(key)] = value
            else:
                self._add([key], value, state)
        if random:
            self._add_handler([RANDOM], RandomStateHandler(self.walks), parent=None)
        for handler in self.handlers:
            handler.introduce(self.handlers)

    # Finding the entries

    def _add(self, path: list[Any], value: Any, parent: Any) -> None:
        """Make an entry of a value, or one of each item if it is a container of more than data."""
        _check_key(path[-1])
        handler_class = choose_handler(value)
        if handler_class is not DataHandler:
            self._add_whole_or_parts(path, handler_class(value), parent)
        elif len(path) == 1 and _is_bare_tensor(value):
            self.tensors[entry_name(path)] = value
        elif holds_more_than_data(value, depth=len(path)):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            for key, item in items:
                self._add([*path, key], item, value)
        else:
            self._add_handler(path, DataHandler(value), parent)

    def _add_handler(self, path: list[Any], handler: StateHandler, parent: Any) -> None:
        self._bind(path, handler, parent)
        self.handlers.append(handler)

    def _bind(self, path: list[Any], handler: StateHandler, parent: Any) -> None:
        if not _RESERVED_ATTRIBUTES.isdisjoint(vars(handler)):
            taken = min(_RESERVED_ATTRIBUTES.intersection(vars(handler)))
            raise ConfigError(
                f"{type(handler).__qualname__} sets `{taken}`, which is ckptio's own. Choose another name."
            )
        handler.place = EntryContext(entry_name(path), self._rank, self._world_size, self._job)
        handler.location = EntryLocation(path, parent)

    def _add_whole_or_parts(self, path: list[Any], handler: StateHandler, parent: Any) -> None:
        self._bind(path, handler, parent)
        given = handler.parts()
        if given is None:
            self.handlers.append(handler)
            return
        parts = _FixedParts(handler, given)
        for key, part in parts.items():
            if isinstance(part, StateHandler):  # An engine's masters, say, are no object of their own.
                self._add_handler([*path, key], part, parts)
            else:
                self._add([*path, key], part, parts)

    # Looking at them

    def names(self) -> set[str]:
        """The names of all entries."""
        return {*self.tensors, *(handler.name for handler in self.handlers)}

    @cached_property
    def entries(self) -> list[StateEntry]:
        """A description of each entry that has a handler."""
        return [
            StateEntry(
                path=handler.location.path,
                name=handler.name,
                kind=_kind_for_matching(handler),
                value=handler.value,
                get_state=handler.state_dict if handler.is_opaque else None,
            )
            for handler in self.handlers
        ]

    def modules(self, loading: bool) -> ModuleStates:
        """Each module's state, and the name of every parameter that an optimizer might hold.

        Unless it is for loading, none of the modules' code runs: it gives their parameters and buffers.
        """
        modules = {}
        for handler in self.handlers:
            if module := handler.module_state(loading=loading, ask=loading):
                modules[handler.name] = module
        if all(handler.as_optimizer() is None for handler in self.handlers):
            return ModuleStates(modules, parameter_names={})
        by_entry = {name: module.parameters for name, module in modules.items()}
        return ModuleStates(modules, name_parameters(self.tensors, by_entry))

    def parameters_by_entry(self) -> dict[str, ParameterNames]:
        """The names that each module gives to its parameters. After `capture`, they are known already."""
        if self._captured_names is not None:
            return self._captured_names
        return {name: module.parameters for name, module in self.modules(loading=False).by_entry.items()}

    def attach(self) -> None:
        """Tell the entries that a checkpointer has taken them."""
        for handler in self.handlers:
            handler.attach()

    # Saving

    def check_storable(self) -> None:
        """Raise what every save would."""
        FlatState().add_tensors(self.tensors)
        modules = partial(self.modules, loading=False)
        for handler in self.handlers:
            handler.check_storable(modules)

    def capture(self, cache: CaptureCache | None = None) -> FlatState:
        """Take all entries apart into trees and named tensors. The tensors are not copied.

        `cache` has what the last capture worked out. It saves time, and makes no difference to the result.
        """
        save = SaveScope(self.tensors, cache or CaptureCache(), self.walks)
        save.cache.keep_only({_BARE_TENSORS, *(handler.name for handler in self.handlers)})
        in_order = sorted(self.handlers, key=attrgetter("capture_order"))
        captured = {handler.name: handler.capture(save) for handler in in_order}
        values = {handler.name: handler.complete(save, captured[handler.name]) for handler in in_order}
        self._captured_names = save.parameters_by_entry
        add_masters(self.handlers, values, save.unlisted)

        flat = save.flat
        if part := save.cache.named_tensors(
            _BARE_TENSORS, self.tensors, lambda: flatten_tensors(self.tensors)
        ):
            flat.add_part(part)
        else:
            flat.add_tensors(self.tensors)
        flat.buffers = save.buffers
        for handler in self.handlers:
            value = values[handler.name]
            if handler.name == RANDOM:  # It is the last entry, so `flat` has all tensors by now.
                value = Inline(value.value | homes_to_save(flat, bare_count=len(self.tensors)))
            flat.add(handler.location.path, handler.kind, value)
        return flat

    # Loading

    def plan_restore(
        self, context: LoadContext, skip: Collection[str], everything: bool
    ) -> Callable[[], None]:
        """Say what to read and what does not fit. Returns what finishes the job once the tensors are filled.

        With `everything`, each entry of the checkpoint must be restored by some rank, or be skipped.
        """
        tensors = self.tensors
        if skip:
            tensors = {name: tensor for name, tensor in tensors.items() if name not in skip}
        handlers = [handler for handler in self.handlers if not is_skipped(handler.name, skip)]
        names = {*tensors, *(handler.name for handler in handlers)}

        stored_names = context.checkpoint.paths.keys()
        context.claimed |= names
        context.live_entries = self.names()
        if everything:
            context.spare.update(name for name in stored_names - names if not is_skipped(name, skip))
        if lacking := sorted(names - stored_names):
            context.problems.append(
                f"the checkpoint has no entry {listed(map(repr, lacking))} (it has "
                f"{listed(repr(name) for name in stored_names if name not in OWN_ENTRIES)})"
            )
            self.note_missing(context, lacking)
            # The rest is planned all the same, so that one error tells all that does not fit.
            tensors = {name: tensor for name, tensor in tensors.items() if name in stored_names}
            handlers = _plannable(handlers, set(lacking))

        context.homes.owners = weight_owners(self.handlers)
        _plan_tensors(context, tensors)
        steps = _plan_handlers(LoadScope(context, self.modules(loading=True), names), handlers)

        def apply() -> None:
            for name, step in steps.items():
                try:
                    step()
                except Exception as error:
                    error.add_note(f"That was in the entry {name!r}.")
                    raise

        return apply

    def note_missing(self, context: LoadContext, entries: Collection[str]) -> None:
        """Tell the context of entries that the checkpoint lacks, and of their tensors, which it may have elsewhere."""
        missing = context.misfits.missing
        for name in entries:
            missing[name] = tuple(self.tensors[name].shape) if name in self.tensors else None
        for name, module in self.modules(loading=False).by_entry.items():
            if name in entries:
                tensors = {f"{name}/{escape(key)}": value for key, value in module.values.items()}
                missing |= {key: tuple(value.shape) for key, value in tensors.items() if value is not None}


def is_skipped(name: str, skip: Collection[str]) -> bool:
    """Whether `skip` names this entry, or a container that it is in."""
    while name and name not in skip:
        name, _, _ = name.rpartition("/")
    return bool(name)


def _plannable(handlers: list[StateHandler], lacking: Collection[str]) -> list[StateHandler]:
    """Those that can be planned without the `lacking` entries. An optimizer needs its modules, and an engine all."""
    absent = [handler for handler in handlers if handler.name in lacking]
    plannable = [handler for handler in handlers if handler.name not in lacking and not handler.is_engine]
    if any(handler.is_engine or handler.as_module() is not None for handler in absent):
        return [handler for handler in plannable if handler.as_optimizer() is None]
    return plannable


def _plan_tensors(context: LoadContext, tensors: Mapping[str, Any]) -> None:
    targets = Targets()
    targets.add_tensors(tensors)
    if others := [name for name in targets.names if name not in context.checkpoint.tensors]:
        context.problems += [f"{name!r} is a tensor here, but not there" for name in others]
        context.misfits.unfit.update(others)
    else:
        context.fill_all(targets)


def _plan_handlers(load: LoadScope, handlers: list[StateHandler]) -> dict[str, Callable[[], object]]:
    """What finishes each entry's restore, by its name and in the order of their turns."""
    steps = {}
    for handler in sorted(handlers, key=attrgetter("restore_order")):
        stored_kind = load.stored_kind(handler.name)
        if handler.accepts(stored_kind):
            # The entry's own object shows the classes of the typed values in its state.
            rebuilder = Rebuilder(load.context, [handler.value])
            steps[handler.name] = rebuilder.plan(partial(handler.plan_restore, load))
        else:
            load.context.problems.append(
                f"{handler.name!r} is of the kind {handler.kind!r} here and {stored_kind!r} there"
            )
            load.context.misfits.unfit.add(handler.name)
    return steps


def _kind_for_matching(handler: StateHandler) -> str:
    if handler.is_engine:
        return "engine"
    return handler.kind if handler.as_module() is None else "module"


def _check_key(key: object) -> None:
    if type(key) is not str and not (type(key) is int and abs(key) < 1 << 63):
        raise ConfigError(f"The keys of `state` must be strings or integers, and {key!r} is neither.")


def _is_bare_tensor(value: object) -> bool:
    return isinstance(value, Sharded) or (isinstance(value, Tensor) and is_dense(value))


def _is_restored_in_place(value: object) -> bool:
    if isinstance(value, (StateHandler, Tensor, Sharded, np.ndarray, *MUTABLE)):
        return True
    if choose_handler(value) is not DataHandler:
        return True
    return isinstance(value, tuple) and all(map(_is_restored_in_place, value))


class _FixedParts(dict[str, Any]):
    """What a handler's `parts` gave. Its value never sees this dict, so a part that was replaced here would be lost."""

    def __init__(self, handler: StateHandler, parts: object) -> None:
        self._source = f"{type(handler).__qualname__}.parts"
        if not isinstance(parts, Mapping):
            raise ConfigError(f"{self._source} must return a dict or None, not a {type(parts).__name__}.")
        if len(handler.location.path) >= MAX_DEPTH:
            raise ConfigError(f"{self._source} gives parts that lead back to the value itself.")
        for key, part in parts.items():
            if not _is_restored_in_place(part):
                raise ConfigError(self._cannot_replace(key, part))
        super().__init__(parts)

    def __setitem__(self, key: str, value: Any) -> None:
        raise StateMismatchError(self._cannot_replace(key, self[key]))

    def _cannot_replace(self, key: str, part: object) -> str:
        return (
            f"The part {key!r} of {self._source} is a {type(part).__name__}, which cannot be restored in place. "
            "Give a dict or an object that the value itself keeps, or use state_dict and load_state_dict."
        )
