"""The files in a launch's folder: what the ranks are to do, how far they are, and what they have seen.

A trace holds names, counts, learning rates and digests, and no other value of the script's.
"""

import os
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

T = TypeVar("T")

ORDERS = "orders"
"""The file that holds the `LaunchOrders`. Once it is gone, the launch is over."""
STATUS = ".status"
TRACE = ".trace"
"""How the names of a rank's two files end. The trace appears when the rank has stopped."""

LaunchName = Literal["straight", "restart", "repeat"]


class LaunchOrders(Struct, frozen=True):
    name: LaunchName
    restart_after: int
    """The straight launch saves at its first chance after so many steps."""
    steps: int
    """How many steps after that are compared."""
    timeout: float


class RankStatus(Struct):
    rank: int
    ranks: int = 1
    """The size of the largest group that has built a `Checkpointer`."""
    is_comparing: bool = False
    """Whether it is past the save or the resume."""
    steps: int = 0
    """Done since then, or else since its start."""


class Observed(Struct, array_like=True, frozen=True):
    """A value of the state, or a variable of the script."""

    kind: Literal["tensor", "integer", "plain", "generator", "weights", "scheduler"]
    """ "weights" is a copy of the trained parameters, as a moving average is."""
    digest: str


class Moment(Struct, kw_only=True):
    """A rank just before an optimizer's update, or at a call of `maybe_save` or `save`."""

    source: str
    """The optimizer's class, or the URL of the checkpointer that is called."""
    step: int | None = None
    """What the call was given. `None` for an update."""
    steps_done: int = 0
    inputs: list[str] = []
    """What the model has been given since the moment before."""
    random: dict[str, str] = {}
    rates: list[float] = []
    """The learning rate of each of the optimizer's groups."""
    weights: str = ""
    optimizer_state: str = ""
    entries: dict[str, Observed] = {}
    """At a call: each tensor and each plain value of `state`."""


class TracedRun(Struct, kw_only=True):
    """What the script has done with one URL."""

    has_resumed: bool = False
    has_optimizer: bool = False
    """Whether its `state` held one at the resume."""
    start: int | None = None
    """The step that `resume` restored, if any."""
    start_url: str | None = None
    saved: int | None = None
    """The step that the straight launch saved."""
    autoresume: bool = True
    fixed_step: int | None = None
    """The run's own step that the script gave to `resume`."""
    skips_random: bool = False
    initial_weights: str = ""
    """As the script has built them."""


class Trace(Struct, kw_only=True):
    status: RankStatus
    is_complete: bool = True
    """False if the script ended its training before it had done the steps."""
    runs: dict[str, TracedRun] = {}
    saved_step: int = 0
    """That of the save with which the straight launch began to record."""
    moments: list[Moment] = []
    earlier_inputs: list[str] = []
    """Those from before the save."""
    first_variables: dict[str, Observed] = {}
    last_variables: dict[str, Observed] = {}
    """The script's variables at the first moment, and at the end."""
    step_variables: list[str] = []
    """The variables that, at the first moment, hold the step of the checkpoint or the next one."""

    # As the straight launch has found them at its save:
    loaders: list[str] = []
    """The entries that hold a loader's position."""
    reads_loader: bool = False
    """Whether a loop over one of these has been seen."""
    cycled: list[str] = []
    """The loaders that `itertools.cycle` reads."""
    unsaved_schedulers: list[str] = []
    """The classes of the schedulers, if the checkpoint lacks the state of some."""


def write_file(path: Path, record: Struct) -> None:
    """A reader sees the whole file, or none."""
    unfinished = path.with_name(f"{path.name}.{os.getpid()}")
    unfinished.write_bytes(msgspec.msgpack.encode(record))
    unfinished.replace(path)


def read_file(path: Path, as_type: type[T]) -> T:
    return msgspec.msgpack.decode(path.read_bytes(), type=as_type)


def files_by_rank(folder: Path, suffix: str) -> dict[int, Path]:
    return dict(sorted((int(path.stem), path) for path in folder.glob(f"*{suffix}")))
