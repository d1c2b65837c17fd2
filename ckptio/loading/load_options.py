"""The option `load_options`: how a run takes its first state from `load_path`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The checked value of the option."""
