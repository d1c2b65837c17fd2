"""The handlers of typed values that hold more than data, and of modules and optimizers that hold typed values."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ckptio.format.typed import set_field
from ckptio.state.handlers.contract import StateHandler
from ckptio.state.handlers.data import DataHandler
from ckptio.state.handlers.module import ModuleHandler
from ckptio.state.handlers.optimizer import OptimizerHandler
from ckptio.state.handlers.scope import LoadScope
from ckptio.state.rebuilding import Rebuilder


class FieldHandler(DataHandler):
    """For a field with plain data, where other fields of its dataclass or namespace are modules or the like."""

    def __init__(self, value: Any, owner: Any) -> None:
        super().__init__(value)
        self._owner = owner

    def _holder(self) -> Any:
        return self._owner

    def _can_be_replaced(self) -> bool:
        return True

    def _replace(self, value: Any) -> None:
        set_field(self._owner, str(self.location.path[-1]), value)


class _ShowsClasses(StateHandler):
    """Lets a restore find the classes of typed values in the attributes and annotations of the entry's object."""

    def plan_restore(self, load: LoadScope) -> Callable[[], object]:
        return Rebuilder(load.context, [self.value]).plan(partial(super().plan_restore, load))


class TypedModuleHandler(_ShowsClasses, ModuleHandler):
    """A module may have typed values in its extra state."""


class TypedOptimizerHandler(_ShowsClasses, OptimizerHandler):
    """An optimizer may have them in its groups and its state."""
