"""Restore a module.

Plain parameters and buffers are checked while the load is planned, and filled in place. Everything else is
*handed over*: it is read into new values, which the module's `load_state_dict` takes and judges. A module
with nothing to be handed, and no loading code of its own, is not called at all.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from ckptio._compat import modules as custom_code
from ckptio._compat.state_dicts import EXTRA_STATE, get_metadata, usual_metadata, with_metadata
from ckptio.errors import StateMismatchError, listed
from ckptio.format.names import escape
from ckptio.format.values import Decoder, members, metadata_of
from ckptio.state.load_checks import watch_unsaved
from ckptio.state.load_context import LoadContext
from ckptio.state.modules.rejected_keys import put_back
from ckptio.tensors.shards import Sharded

if TYPE_CHECKING:
    from ckptio.state.modules.module_state import ModuleState


class ModuleRestore:
    """One load of one module. Keys are stored keys, unless they are called raw."""

    def __init__(self, state: "ModuleState", context: LoadContext) -> None:
        self._state = state
        self._context = context
        self._handed = {key: self._template(key) for key in state.raw_keys if self._is_handed_over(key)}
        """By key: the live value of what is handed over, or `None` if there is none."""
        self._handed |= dict.fromkeys(self._keys_only_stored())
        self._escaped_handed = set(map(escape, self._handed))

    def plan(self) -> Callable[[], None]:
        state, context = self._state, self._context
        live = state.values | self._handed if self._handed else state.values
        stored_tree, result = context.restore(
            state.name,
            with_metadata(live, get_metadata(state.values)),
            resizable=self._is_in_handed_value,
            keep_own=False,
            buffers=state.buffers,
        )
        if stored_tree is not None:
            self._check_keys(stored_tree, live)
        context.claimed.update(f"{state.name}/{escape(key)}" for key in live)

        if state.has_parameters_elsewhere:  # Its `load_state_dict` would gather them, or find none.
            return lambda: self._set_extra_state(result())
        if not self._needs_load_state_dict():
            return lambda: None
        metadata = self._metadata_to_load(stored_tree)
        check_unsaved = watch_unsaved(context, state.name, live, self._values_now)
        return lambda: self._load(result(), metadata, check_unsaved)

    # Planning

    def _is_handed_over(self, key: str) -> bool:
        state = self._state
        identity = id(state.raw[state.raw_keys[key]])
        is_own_tensor = identity in state.parameters or identity in state.buffer_ids
        return not is_own_tensor or state.judges(key) or state.values[key] is None  # `None` if it is lazy.

    def _template(self, key: str) -> Any:
        """What stands for a value that the module loads itself, and that so is not filled in place."""
        state = self._state
        raw = state.raw[state.raw_keys[key]]
        value = raw if id(raw) in state.teams else state.values[key]
        return value.detach() if isinstance(value, Tensor) else value

    def _keys_only_stored(self) -> list[str]:
        """Saved keys that the module lacks now, and that its code may know: old names, or buffers that it makes."""
        state = self._state
        if not state.self_loading_prefixes:
            return []
        stored = {key for tree in self._context.own_trees(state.name) for key in self._names_by_key(tree)}
        only_stored = [
            key for key in stored - state.values.keys() if state.judges(key) and not self._is_skipped(key)
        ]
        if self._context.world_size == 1 or not stored.issuperset(state.values):
            return only_stored
        # The keys of modules that are not here belong to other stages of a pipeline.
        here = {self._state.stored_name(prefix) for prefix, _ in self._state.modules}
        return [key for key in only_stored if key.rpartition(".")[0] in here]

    def _is_skipped(self, key: str) -> bool:
        return f"{self._state.name}/{escape(key)}" in self._context.skip

    def _names_by_key(self, stored_tree: Any) -> dict[str, str]:
        """The keys of a stored state dict, each with its full name in the checkpoint."""
        items = members(stored_tree, self._state.name) or ()
        return {key: name for name, key, _ in items if isinstance(key, str)}

    def _is_in_handed_value(self, name: str) -> bool:
        """For the full name of a tensor, or of the entry. Sharded values are always filled in place."""
        if name == self._state.name:
            return not all(isinstance(value, Sharded) for value in self._handed.values())
        escaped_key, _, _ = name[len(self._state.name) + 1 :].partition("/")
        return escaped_key in self._escaped_handed

    def _check_keys(self, stored_tree: Any, live: Mapping[str, Any]) -> None:
        """Note the stored keys that are left over, and what is wrong with those to be handed over."""
        state, context = self._state, self._context
        stored = self._names_by_key(stored_tree)
        context.spare.update(name for key, name in stored.items() if key not in live)
        for key, value in self._handed.items():
            if key not in stored and not state.judges(key) and not isinstance(value, Sharded):
                context.problems.append(f"the checkpoint lacks {state.name + '/' + key!r}")
                context.misfits.missing[f"{state.name}/{escape(key)}"] = None
        for key in self._handed:
            if key in stored and key in state.raw_keys and not self._is_skipped(key):
                self._check_dtype(stored[key], state.raw[state.raw_keys[key]])

    def _check_dtype(self, name: str, live: Any) -> None:
        """torch would round a parameter that it is handed without a word."""
        context = self._context
        if (
            isinstance(live, Tensor)
            and id(live) in self._state.parameters
            and name in context.checkpoint.tensors
        ):
            copy = context.checkpoint.copies(name)[0]
            if live.is_floating_point() and context.dtype(copy).is_floating_point:
                context.check_dtype(name, copy, live.dtype, may_widen=True)

    def _needs_load_state_dict(self) -> bool:
        if self._handed or self._state.self_loading_prefixes:
            return True
        return any(custom_code.has_load_hooks(module) for _, module in self._state.modules)

    def _metadata_to_load(self, stored_tree: Any) -> Any:
        """The versions that the modules had when they were saved, under the names that they have here."""
        live = get_metadata(self._state.raw)
        stored = metadata_of(stored_tree)
        if stored_tree is None or (stored is None and (live is None or not self._context.records_layout)):
            return live
        versions = Decoder(lambda name, tag: None).decode(stored or {}, self._state.name)
        versions |= self._versions_of_skipped_modules()
        return {
            prefix.removesuffix("."): dict(
                versions.get(self._state.stored_name(prefix), usual_metadata(module))
            )
            for prefix, module in self._state.modules
        }

    def _versions_of_skipped_modules(self) -> dict[str, Any]:
        """A module all of whose keys are skipped is given its own values, and so must be told its own version."""
        state = self._state
        if not self._context.skip:
            return {}
        loaded = [key for key in state.values if not self._is_skipped(key)]
        return {
            name: version
            for name, version in (get_metadata(state.values) or {}).items()
            if not any(key.startswith(f"{name}." if name else "") for key in loaded)
        }

    # Once the tensors are filled

    def _set_extra_state(self, restored: Mapping[str, Any]) -> None:
        for prefix, module in self._state.modules:
            if prefix + EXTRA_STATE in self._state.raw:
                module.set_extra_state(restored[self._state.stored_key(prefix + EXTRA_STATE)])

    def _load(self, restored: Mapping[str, Any], metadata: Any, check_unsaved: Callable[[], None]) -> None:
        """Call `load_state_dict`, and be as strict about the result as a module's own state dict allows."""
        root = self._state.root
        options = {} if custom_code.overrides_load_state_dict(root) else {"strict": False}
        outcome = root.load_state_dict(with_metadata(self._by_raw_key(restored), metadata), **options)
        if hasattr(outcome, "missing_keys"):
            self._check_outcome(outcome, restored)
        else:  # An override need not say what it has left out.
            check_unsaved()

    def _by_raw_key(self, restored: Mapping[str, Any]) -> dict[str, Any]:
        """The module is given its own tensor where that was filled in place, or is still lazy."""
        state = self._state
        given = {}
        for key, value in restored.items():
            raw_key = state.raw_keys[key] if key in state.raw_keys else self._state.raw_key(key)
            raw: Any = state.raw.get(raw_key)
            given[raw_key] = raw if isinstance(value, Sharded) or (value is None and is_lazy(raw)) else value
        return given

    def _check_outcome(self, outcome: Any, restored: Mapping[str, Any]) -> None:
        """Raise for the keys that `load_state_dict` missed or did not take, unless those can be put back."""
        state = self._state
        stored_key = state.stored_key
        missing = [key for key in map(stored_key, outcome.missing_keys) if key in state.values]
        rejected = [key for key in map(stored_key, outcome.unexpected_keys) if key in restored]
        not_loaded = [key for key in rejected if key not in state.values]
        if rejected and not not_loaded:
            modules = {stored_key(prefix): module for prefix, module in self._state.modules}
            not_loaded = put_back({key: restored[key] for key in rejected}, modules, self._values_now)
        problems = []
        if missing:
            problems.append(f"lacks {listed(map(repr, missing))}")
        if not_loaded:
            problems.append(f"has {listed(map(repr, not_loaded))}, which the module does not load")
        if problems:
            raise StateMismatchError(
                f"{state.name!r} does not fit {self._context.checkpoint}: the checkpoint {', and '.join(problems)}."
            )

    def _values_now(self) -> dict[str, Any]:
        values = self._state.root.state_dict()
        return {self._state.stored_key(key): value for key, value in values.items() if not is_lazy(value)}
