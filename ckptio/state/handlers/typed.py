"""The handler of a field with plain data, in a typed value that holds more than data."""

from typing import Any

from ckptio.format.typed import set_field
from ckptio.state.handlers.data import DataHandler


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
