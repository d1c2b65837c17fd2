"""Let a framework's objects go into `state` as they are."""

from typing import Any


def adapt(value: Any) -> Any:
    """What to store for an entry of `state`: the entry itself, or a stand-in from its framework's integration."""
    return value
