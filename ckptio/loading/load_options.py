"""What a load is asked to take from its source, and under which names. It imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The checked value of the option `load_options`, or the same arguments of `load`."""

    step: int | None = None
    only: tuple[str, ...] = ()
    """If there are any: the entries to take, at step 0 and without the saved random state."""
    skip: tuple[str, ...] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    grow: tuple[str, ...] = ()
    cast: bool = False
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    """`None` stands for those of the job."""

    def shown(self) -> dict[str, Any]:
        """Those that are set, as plain data. Of the storage options it has only the keys."""
        values = vars(self) | {"storage_options": sorted(self.storage_options or ())}
        is_set = {name for name, value in values.items() if value or (name == "step" and value is not None)}
        return {
            name: list(value) if type(value) is tuple else value
            for name, value in values.items()
            if name in is_set
        }
