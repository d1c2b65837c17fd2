"""Modules, under the same names whatever wraps them."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ckptio.errors import CheckpointError
from ckptio.format.names import escape
from ckptio.format.values import members
from ckptio.resume.flat_parameters import is_fsdp1, originals
from ckptio.resume.replicas import replica_teams
from ckptio.resume.saved import Saved
from ckptio.tensors.shards import Sharded, replicated

WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_EXTRA = "_extra_state"


class Named(NamedTuple):
    """A stored parameter, as a part of one that an optimizer holds."""

    entry: str
    key: str
    shape: tuple[int, ...]
    view: Callable[[Tensor], Tensor | Sharded]
    """Turns a tensor that is laid out like the optimizer's parameter into what is stored."""
    absent: bool = False
    """This rank holds none of it, and so never updates its optimizer state."""


def as_it_is(value: Any) -> Any:
    return value


class ModuleState:
    """A module's state at one moment. Making it changes no value, and talks to no other rank."""

    def __init__(self, module: nn.Module, name: str, loading: bool = False) -> None:
        self.name = name
        self.values: dict[str, Any] = {}
        self.buffers: set[str] = set()
        self.parameters: dict[int, list[Named]] = {}
        """By the id of what an optimizer would hold."""
        self._module = module
        self._modules = [
            (f"{key}." if key else "", found) for key, found in module.named_modules(remove_duplicate=False)
        ]
        self._parallel = sorted(
            (WRAPPERS.sub("", prefix) for prefix, found in self._modules if _is_data_parallel(found)),
            reverse=True,
        )
        self._flat = any(is_fsdp1(found) for _, found in self._modules)
        self._raw = self._walk(loading) if self._flat else module.state_dict(keep_vars=True)
        self._keys = {self._clean(key): key for key in self._raw}

        teams = {key: team for _, found in self._modules for key, team in replica_teams(found).items()}
        buffers = {id(buffer) for _, found in self._modules for buffer in found._buffers.values()}
        for prefix, found in self._modules:
            for key, parameter in found._parameters.items():
                if (
                    parameter is not None
                    and id(parameter) not in self.parameters
                    and not nn.parameter.is_lazy(parameter)
                ):
                    view = (
                        partial(replicated, team=teams[id(parameter)]) if id(parameter) in teams else as_it_is
                    )
                    self.parameters[id(parameter)] = [
                        Named(name, self._clean(prefix + key), tuple(parameter.shape), view)
                    ]
        for key, raw_key in self._keys.items():
            value = self._raw[raw_key]
            self.values[key] = replicated(value, teams[id(value)]) if id(value) in teams else value
            if id(value) in buffers:
                self.buffers.add(f"{name}/{escape(key)}")
        self._own = buffers.union(self.parameters)

    def ids(self) -> Iterator[int]:
        """Of the module's own objects that are stored."""
        return map(id, self._raw.values())

    def _clean(self, key: str) -> str:
        key = WRAPPERS.sub("", key) if "_mod" in key else key
        for prefix in self._parallel:
            if key.startswith(f"{prefix}module."):
                key = prefix + key[len(prefix) + len("module.") :]
        return key

    def _walk(self, loading: bool) -> dict[str, Any]:
        """What `state_dict` would give, but with FSDP1's parameters as this rank's regions."""
        values: dict[str, Any] = {}
        managed: dict[tuple[int, str], Any] = {}
        try:
            for original in (
                o for _, found in self._modules if is_fsdp1(found) for o in originals(found, loading)
            ):
                managed.update({(id(module), key): original for module, key in original.places})
        except NotImplementedError as reason:
            raise CheckpointError(f"Cannot store {self.name!r}: {reason}.") from None
        prefixes: dict[int, list[str]] = {}
        for prefix, module in self._modules:
            prefixes.setdefault(id(module), []).append(prefix)
            nn.Module._save_to_state_dict(module, values, prefix, True)
            values.pop(f"{prefix}_flat_param", None)
        for (module_id, key), original in managed.items():
            values.update({prefix + key: original.value for prefix in prefixes[module_id]})
            if (module_id, key) == (id(original.places[0][0]), original.places[0][1]):
                absent = not original.value.regions and not hasattr(original.optimized, "_param_infos")
                named = Named(
                    self.name,
                    self._clean(prefixes[module_id][0] + key),
                    original.shape,
                    original.view,
                    absent,
                )
                self.parameters.setdefault(id(original.optimized), []).append(named)
        return values

    def plan_restore(self, saved: Saved) -> Callable[[], None]:
        # A module with loading code of its own may resize its buffers, as quantization's observers do.
        elastic = {
            f"{self.name}/{escape(self._clean(prefix + key))}"
            for prefix, module in self._modules
            if not self._flat and not type(module)._load_from_state_dict.__module__.startswith("torch.nn.")
            for key in module._buffers
        }

        def resizable(name: str) -> bool:
            return name in elastic or name.endswith(_EXTRA) or f"{_EXTRA}/" in name

        tree, result = saved.restore(self.name, self.values, resizable, keep_own=False, buffers=self.buffers)
        if tree is not None:
            stored = {key: child for child, key, _ in members(tree, self.name) or () if isinstance(key, str)}
            saved.spare.update(child for key, child in stored.items() if key not in self.values)
            saved.problems += [
                f"the checkpoint lacks {self.name + '/' + key!r}"
                for key, value in self.values.items()
                if key not in stored
                and (resizable(f"{self.name}/{escape(key)}") or not isinstance(value, Tensor | Sharded))
            ]
        saved.claimed.update(f"{self.name}/{escape(key)}" for key in self.values)
        return lambda: self._apply(result())

    def _apply(self, restored: dict[str, Any]) -> None:
        """The tensors are filled already. What remains is the module's own loading code, if it has any."""
        raw = self._raw
        for key, raw_key in self._keys.items():
            if not isinstance(restored[key], Sharded):
                raw[raw_key] = restored[key]
        if self._flat:
            for prefix, module in self._modules:
                if prefix + _EXTRA in raw and not is_fsdp1(module):
                    module.set_extra_state(raw[prefix + _EXTRA])
        elif not self._own.issuperset(self.ids()) or any(_loads_itself(m) for _, m in self._modules):
            self._module.load_state_dict(raw)


def _is_data_parallel(module: nn.Module) -> bool:
    return isinstance(module, DistributedDataParallel | nn.DataParallel)


def _loads_itself(module: nn.Module) -> bool:
    methods = (type(module).load_state_dict, type(module)._load_from_state_dict)
    hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return bool(hooks) or not all(method.__module__.startswith("torch.nn.") for method in methods)
