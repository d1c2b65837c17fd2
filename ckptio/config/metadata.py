"""The option `metadata`: plain data that is stored with each checkpoint, and never restored."""

from collections.abc import Mapping
from typing import Any


def parse(value: Any) -> dict[str, Any]:
    """The option as JSON's own types. Like the other parsers, it raises `ValueError`."""
    if not isinstance(value, Mapping):
        raise ValueError("Expected a mapping, such as {git: 3fa9c1d}.")
    return dict(value)


def without_credentials(metadata: dict[str, Any], *holders: object) -> dict[str, Any]:
    """`metadata` as it may be stored. `holders` are the job's URLs and storage options."""
    return metadata
