"""What a `Checkpointer` tells its `listeners`, at the borders of the phases of a save and a resume.

Each rank has its own listeners, which get that rank's events. docs/events.md gives their order, and an example.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ckptio.errors import CheckpointError
from ckptio.store.catalog import CheckpointInfo

__all__ = [
    "Event",
    "FellBack",
    "Listener",
    "NewRun",
    "Pruned",
    "ReadEnded",
    "ReadProgress",
    "ReadStarted",
    "Resumed",
    "SaveCommitted",
    "SaveFailed",
    "SavePutOff",
    "SaveStaged",
    "SaveStarted",
]


@dataclass(frozen=True)
class Event:
    """The base class. Later releases may add kinds of events, so a listener should pass over unknown ones."""

    step: int
    """The step of the checkpoint that the event is about."""


Listener = Callable[[Event], object]
"""What the `listeners` option holds. Its result is ignored."""


@dataclass(frozen=True)
class SavePutOff(Event):
    """A save was due in `maybe_save`, and a later call will make it."""

    reason: str


@dataclass(frozen=True)
class SaveStarted(Event):
    """All ranks have agreed on a save. One that they refuse raises from the call, and has no events."""

    durable: bool
    """False for a snapshot."""
    size: int
    """Bytes of tensor data, over all ranks."""


@dataclass(frozen=True)
class SaveStaged(Event):
    """This rank's part is whole in its staging buffer. A blocking save skips this."""

    durable: bool
    """False for a snapshot."""
    size: int
    """Bytes of tensor data, over all ranks."""
    blocked: float
    """Seconds for which the save has held up this rank's training."""


@dataclass(frozen=True)
class SaveCommitted(Event):
    """The checkpoint is in the storage, whole and durable."""

    info: CheckpointInfo


@dataclass(frozen=True)
class SaveFailed(Event):
    """A save has failed, and its future raises `error`."""

    error: CheckpointError
    will_raise: bool = True
    """Whether the next call raises it too. If not, training goes on, and `maybe_save` soon tries again."""


@dataclass(frozen=True)
class Pruned(Event):
    """Retention has deleted the checkpoint of `step`. On rank 0 only."""


@dataclass(frozen=True)
class FellBack(Event):
    """A resume tries `step`, since it cannot use a later checkpoint."""

    damage: tuple[str, ...]
    """What is wrong with each damaged checkpoint. Empty if the later ones hold NaN, or have just been deleted."""


@dataclass(frozen=True)
class ReadStarted(Event):
    """This rank begins to read tensors. One resume may read several times, as when it falls back."""

    size: int
    """The bytes that this rank will read."""


@dataclass(frozen=True)
class ReadProgress(Event):
    """Comes up to ten times a second during a read."""

    done: int
    size: int


@dataclass(frozen=True)
class ReadEnded(Event):
    """The read is over, whether it has succeeded or not."""


@dataclass(frozen=True)
class Resumed(Event):
    """`resume` has restored the state on all ranks."""

    info: CheckpointInfo


@dataclass(frozen=True)
class NewRun(Event):
    """`resume` has found no checkpoint, and returns 0."""
