"""Fast, exact, crash-proof checkpoints for PyTorch.

Start with `Checkpointer`, and wrap data loaders in `resumable`. Most names are imported on first use, so that the
agent and the command line start without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ckptio import integrations as integrations  # It registers the handlers of frameworks and loaders.
from ckptio.errors import (
    AccessDeniedError,
    AlreadyExistsError,
    CheckpointError,
    ConfigError,
    CoordinationError,
    CorruptError,
    MissedDeadlineError,
    NotFoundError,
    StateMismatchError,
    StorageError,
)
from ckptio.state.handlers.registry import register_handler

__version__ = "0.3.0.dev0"

__all__ = [
    "AccessDeniedError",
    "AlreadyExistsError",
    "ByRank",
    "CheckpointError",
    "CheckpointInfo",
    "Checkpointer",
    "ConfigError",
    "CoordinationError",
    "CorruptError",
    "MissedDeadlineError",
    "NotFoundError",
    "Options",
    "StateHandler",
    "StateMismatchError",
    "StorageError",
    "annotate",
    "events",
    "export",
    "follow",
    "list_checkpoints",
    "load",
    "register_handler",
    "resumable",
]

_HOMES = {
    "ByRank": "ckptio.state.as_dicts",
    "CheckpointInfo": "ckptio.store.catalog",
    "Checkpointer": "ckptio.checkpointer",
    "Options": "ckptio.config",
    "StateHandler": "ckptio.state.handlers.contract",
    "annotate": "ckptio.operating.annotating",
    "export": "ckptio.standalone_export",
    "follow": "ckptio.operating.following",
    "list_checkpoints": "ckptio.store.catalog",
    "load": "ckptio.standalone_load",
    "resumable": "ckptio.resume.loader",
}

if TYPE_CHECKING:
    from ckptio import events
    from ckptio.checkpointer import Checkpointer
    from ckptio.config import Options
    from ckptio.operating.annotating import annotate
    from ckptio.operating.following import follow
    from ckptio.resume.loader import resumable
    from ckptio.standalone_export import export
    from ckptio.standalone_load import load
    from ckptio.state.as_dicts import ByRank
    from ckptio.state.handlers.contract import StateHandler
    from ckptio.store.catalog import CheckpointInfo, list_checkpoints
else:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name == "events":
            return import_module("ckptio.events")
        if name not in _HOMES:
            raise AttributeError(f"module 'ckptio' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
