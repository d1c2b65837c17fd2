"""A module's state for a save or a load, under the same keys whatever wraps the module."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ckptio._compat import modules as custom_code
from ckptio._compat.state_dicts import (
    as_in_state_dict,
    default_metadata,
    get_metadata,
    usual_metadata,
    with_metadata,
)
from ckptio.errors import CheckpointError
from ckptio.format.names import escape
from ckptio.state.load_context import LoadContext
from ckptio.state.modules.fsdp1 import is_fsdp1, sharded_state_dict
from ckptio.state.modules.module_restore import ModuleRestore
from ckptio.state.modules.replicas import replica_teams
from ckptio.state.modules.tree import ModuleTree
from ckptio.tensors.flatten import is_dense
from ckptio.tensors.shards import Sharded, Unsupported, as_leaf, parts, replicated

_FIRST_VERSION = {"version": 1}


class ParameterName(NamedTuple):
    """The name under which a parameter is stored. What an optimizer holds may be several, flattened into one."""

    entry: str
    """The entry of its module, or "" if it is in none."""
    key: str
    shape: tuple[int, ...]
    view: Callable[[Tensor], Tensor | Sharded]
    """Turns a tensor that is laid out like the optimizer's parameter into what is stored."""
    absent: bool = False
    """This rank holds none of it, and so never updates its optimizer state."""


ParameterNames = dict[int, list[ParameterName]]
"""By the id of what an optimizer would hold."""


def stored_name(named: ParameterName) -> str:
    """The name of a parameter's tensor in a checkpoint."""
    return f"{named.entry}/{escape(named.key)}" if named.entry else named.key


def unchanged(value: Any) -> Any:
    """The `view` of a parameter that is stored just as its optimizer holds it."""
    return value


@cache  # So that the names of two saves compare as equal.
def _replicated_in(team: int) -> Callable[[Tensor], Sharded]:
    return partial(replicated, team=team)


def is_replicated(named: ParameterName) -> bool:
    """Whether DDP vouches for the parameter."""
    return getattr(named.view, "func", None) is replicated


def shape_of(parameter: Tensor) -> tuple[int, ...]:
    return () if is_lazy(parameter) else tuple(parameter.shape)


class ModuleState(ModuleTree):
    """A module's state at one moment. Making it changes no value, and talks to no other rank.

    Args:
        module: The entry's value.
        name: The entry's name.
        loading: It is for a load, before which the module may have no state to give.
        ask: Run the module's own saving code. Without it, the state is just its parameters and buffers.
    """

    def __init__(self, module: nn.Module, name: str, loading: bool = False, ask: bool = True) -> None:
        super().__init__(module)
        self.name = name
        self.has_fsdp1 = any(is_fsdp1(child) for _, child in self.modules)
        self.teams = {key: team for _, child in self.modules for key, team in replica_teams(child).items()}
        """By id: the team of each parameter that DDP keeps equal."""
        self.parameters: ParameterNames = {}
        self._had_no_state = False
        self.raw = self._state_dict(loading, ask)
        """Under the keys that the module loads, and with its own objects for the tensors that it gave as they are."""
        self.raw_keys = {self.stored_key(key): key for key in self.raw}
        """By stored key."""
        self._name_parameters()
        self.buffer_ids = {
            id(buffer) for _, child in self.modules for _, buffer in custom_code.own_buffers(child)
        }
        self.buffers = {
            f"{name}/{escape(key)}"
            for key, raw_key in self.raw_keys.items()
            if id(self.raw[raw_key]) in self.buffer_ids
        }
        """The full names of the buffers among `values`."""
        self.values = self._values_to_store()
        """What a save stores, by stored key."""

    def ids(self) -> Iterator[int]:
        """The ids of the module's own objects that are stored."""
        return map(id, self.raw.values())

    def identities(self) -> dict[str, int]:
        """By full name: the id of each of those objects. The names of a tied tensor share one."""
        return {f"{self.name}/{escape(key)}": id(self.raw[raw_key]) for key, raw_key in self.raw_keys.items()}

    @property
    def has_parameters_elsewhere(self) -> bool:
        """Whether the parameters' values lie in flat tensors, where the module's loading code cannot reach them."""
        return self.has_fsdp1

    def judges(self, key: str) -> bool:
        """Whether the module's own code decides if a key is needed, and what fits it."""
        return key.startswith(self.self_loading_prefixes)

    @cached_property
    def self_loading_prefixes(self) -> tuple[str, ...]:
        """The prefixes of the stored keys that go through a module's own loading code."""
        if self.has_parameters_elsewhere:
            return ()
        if self._had_no_state or custom_code.overrides_load_state_dict(self.root):
            return ("",)
        return tuple(
            {self.stored_key(prefix) for prefix, child in self.modules if custom_code.loads_itself(child)}
        )

    def plan_restore(self, context: LoadContext) -> Callable[[], None]:
        """Plan to restore the module. Returns what finishes that, once the tensors are filled."""
        return ModuleRestore(self, context).plan()

    def _state_dict(self, loading: bool, ask: bool) -> dict[str, Any]:
        if self.has_fsdp1:
            return self._fsdp1_state_dict(loading, ask)
        if ask:
            try:
                return self._ask()
            except Exception:
                if not loading:  # Before a load, it may have no state to give yet.
                    raise
                self._had_no_state = True
        metadata = {prefix.removesuffix("."): default_metadata(child) for prefix, child in self.modules}
        return with_metadata(self._tensors_by_raw_key(), metadata)

    def _fsdp1_state_dict(self, loading: bool, ask: bool) -> dict[str, Any]:
        """It also names the flattened parameters, which are no attributes of any module."""
        values, originals = sharded_state_dict(self, self.name, loading, ask)
        for original in originals:
            key = self.stored_key(original.raw_key)
            named = ParameterName(self.name, key, original.shape, original.view, original.absent)
            self.parameters.setdefault(id(original.optimized), []).append(named)
        return values

    def _ask(self) -> dict[str, Any]:
        """Call the module's `state_dict`. Code of its own gets the plain call that it expects."""
        if not any(custom_code.saves_itself(child) for _, child in self.modules):
            return self.root.state_dict(keep_vars=True)
        given = self.root.state_dict()
        if not (isinstance(given, Mapping) and all(isinstance(key, str) for key in given)):
            raise CheckpointError(
                f"Cannot store {self.name!r}: its state_dict() is no dict with string keys."
            )
        own = self._tensors_by_raw_key()
        values = {key: own[key] if _is_alias(value, own.get(key)) else value for key, value in given.items()}
        return with_metadata(values, get_metadata(given))

    def _tensors_by_raw_key(self) -> dict[str, Any]:
        return {as_in_state_dict(path): tensor for path, tensor in self.tensors().items()}

    def _name_parameters(self) -> None:
        """A tied parameter gets the first of its names."""
        for prefix, child in self.modules:
            for key, parameter in custom_code.own_parameters(child):
                if id(parameter) not in self.parameters:
                    team = self.teams.get(id(parameter))
                    view = unchanged if team is None else _replicated_in(team)
                    named = ParameterName(self.name, self.stored_key(prefix + key), shape_of(parameter), view)
                    self.parameters[id(parameter)] = [named]

    def _values_to_store(self) -> dict[str, Any]:
        values = with_metadata({}, self._unusual_metadata() or None)
        for key, raw_key in self.raw_keys.items():
            value = self.raw[raw_key]
            if id(value) in self.teams:
                value = replicated(value, self.teams[id(value)])
            values[key] = None if is_lazy(value) else value
        return values

    def _unusual_metadata(self) -> dict[str, Any]:
        """What torch notes of the modules, without what goes without saying. Most models have none."""
        noted = get_metadata(self.raw) or {}
        unusual = {}
        for prefix, child in self.modules:
            metadata = noted.get(prefix.removesuffix("."), _FIRST_VERSION)
            if metadata != _FIRST_VERSION and metadata != usual_metadata(child):
                unusual[self.stored_name(prefix)] = metadata
        return unusual


def _is_alias(value: object, tensor: Tensor | None) -> bool:
    """Whether a value is a tensor as it is, as `detach` gives it."""
    if not (isinstance(value, Tensor) and tensor is not None) or is_lazy(value) or is_lazy(tensor):
        return False
    try:
        return is_dense(value) and is_dense(tensor) and _place_in_memory(value) == _place_in_memory(tensor)
    except Unsupported:
        return False


def _place_in_memory(tensor: Tensor) -> object:
    regions = [(region, part.data_ptr(), part.stride()) for region, part in parts(as_leaf(tensor))]
    return tensor.dtype, tensor.shape, regions
