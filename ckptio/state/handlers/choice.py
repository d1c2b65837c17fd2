"""Choose the handler for a value: a third party's, a framework's or a loader's, and else one of this package."""

from typing import Any

from torch import Tensor, nn

from ckptio.errors import ConfigError
from ckptio.format.typed import CONFIG, DATACLASS, NAMESPACE, fields_of, kind_of
from ckptio.format.values import MAX_DEPTH
from ckptio.state.handlers.bare_loader import BareLoaderHandler
from ckptio.state.handlers.contract import StateHandler
from ckptio.state.handlers.data import SCALARS, DataHandler
from ckptio.state.handlers.module import ModuleHandler
from ckptio.state.handlers.object import ObjectHandler
from ckptio.state.handlers.optimizer import OptimizerHandler
from ckptio.state.handlers.registry import find_handler
from ckptio.state.handlers.scaler import ScalerHandler
from ckptio.state.handlers.typed import FieldHandler

_BUILT_IN = (ModuleHandler, OptimizerHandler, BareLoaderHandler, ScalerHandler, ObjectHandler)
"""In the order in which they are asked. Most values of the others would also pass for objects."""

_ALWAYS_DATA = frozenset({Tensor, nn.Parameter, *SCALARS})
"""No handler is asked about a value of exactly these classes. There may be very many of them."""

_CONTAINERS = (dict, list, tuple)
_DEEPEST_FIELDS = MAX_DEPTH // 2
"""A cycle must end in an error before `MAX_DEPTH` ends the search, or each of its branches would be followed."""


class FieldsHandler(StateHandler):
    """Makes an entry of each field of a dataclass or a namespace that holds more than data."""

    def parts(self) -> dict[str, Any]:
        if len(self.location.path) > _DEEPEST_FIELDS:
            raise ConfigError(
                f"{self.location.path[0]!r} is nested over {_DEEPEST_FIELDS} levels deep, or contains itself."
            )
        parts = {}
        for key, item in fields_of(self.value).items():
            is_data = _own_handler(item) is DataHandler and not _holds_objects(item, depth=0, seen={})
            parts[key] = FieldHandler(item, self.value) if is_data else item
        return parts


def choose_handler(value: Any) -> type[StateHandler]:
    """The class that saves and restores `value`. What no other handles is plain data."""
    if type(value) in _ALWAYS_DATA:
        return DataHandler
    handler = _own_handler(value)
    if handler is DataHandler and _has_attributes(value) and _holds_objects(value, depth=0, seen={}):
        return FieldsHandler
    return handler


def _own_handler(value: Any) -> type[StateHandler]:
    """The handler for a value, whatever it holds."""
    if type(value) in _ALWAYS_DATA:
        return DataHandler
    if registered := find_handler(value):
        return registered
    # A short cut: plain data may have very many containers. And to ask a config for a method may resolve a key.
    if type(value) in _CONTAINERS or kind_of(type(value)) == CONFIG:
        return DataHandler
    for handler in _BUILT_IN:
        if handler.handles(value):
            return handler
    return DataHandler


def holds_more_than_data(value: Any, depth: int) -> bool:
    """Whether a container has modules or the like in it, as `{"stages": [first, second]}` does."""
    return isinstance(value, _CONTAINERS) and _holds_objects(value, depth, seen={})


def _has_attributes(value: Any) -> bool:
    return kind_of(type(value)) in (DATACLASS, NAMESPACE)


def _holds_objects(value: Any, depth: int, seen: dict[int, Any]) -> bool:
    """`seen` has the values that were searched already, by id. A dataclass may well refer to its parent."""
    if isinstance(value, _CONTAINERS):
        items = value.values() if isinstance(value, dict) else value
    elif _has_attributes(value):
        items = fields_of(value).values()
    else:
        return False
    if _ALWAYS_DATA.issuperset(map(type, items)) or depth >= MAX_DEPTH or id(value) in seen:
        return False
    seen[id(value)] = value
    return any(
        _own_handler(item) is not DataHandler or _holds_objects(item, depth + 1, seen)
        for item in items
        if type(item) not in _ALWAYS_DATA
    )
