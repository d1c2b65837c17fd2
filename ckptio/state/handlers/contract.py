"""`StateHandler`: how one entry of `state` is saved and restored."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any, ClassVar, NamedTuple, Never

from torch import Tensor, nn
from torch.optim import Optimizer

from ckptio.errors import CheckpointError, ConfigError
from ckptio.state import objects
from ckptio.state.handlers.by_rank import plan_states_by_rank
from ckptio.state.handlers.scope import LoadScope, ModuleStates, SaveScope
from ckptio.state.holdings import weights_of
from ckptio.state.modules.module_state import ModuleState
from ckptio.state.optimizers.new_groups import with_new_groups
from ckptio.tensors.flatten import FlatState
from ckptio.tensors.shards import Leaf, is_dtensor


@dataclass(frozen=True)
class EntryContext:
    """Where an entry stands in the running job."""

    name: str
    """The entry's name in a checkpoint."""
    rank: int
    world_size: int
    job: str
    """Random hex digits that all ranks of one checkpointer share, and no other checkpointer has."""


class EntryLocation(NamedTuple):
    """Where an entry stands in the user's dict."""

    path: list[str | int]
    parent: Any
    """The container to put a restored plain value in."""


class EntryOrder(IntEnum):
    """When an entry has its turn in a save or a load. Entries of one turn go as they stand in `state`."""

    MODULES = auto()
    OPTIMIZERS = auto()
    """Before the others: a scheduler needs the restored groups, and views of their state would hide its writers."""
    OTHERS = auto()
    LOADERS = auto()
    RANDOM = auto()
    """Last, since any other entry's code may draw random numbers."""


class ExpectedTensor(NamedTuple):
    """A tensor, and how many of its size a save will hold."""

    leaf: Leaf
    copies: int


class StateHandler:
    """Saves and restores one entry of `state`. Subclass it to add a kind of state; see docs/handlers.md.

    A subclass defines `handles`, and either `state_dict` and `load_state_dict`, or `parts`. ckptio makes a new
    handler whenever it reads `state`, so making one must be cheap, and it can keep nothing between two calls. Its
    methods run in the thread that called ckptio.

    Args:
        value: The object in `state`, which `handles` has accepted. It is kept as `self.value`.
    """

    is_sharded: ClassVar[bool] = False
    """Set this if `state_dict` makes DTensors. It is then called before each load, and they are filled in place."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @property
    def value(self) -> Any:
        """The object in `state`. A load must change it in place."""
        return self._value

    @value.setter
    def value(self, _: Never) -> None:
        raise ConfigError(
            f"{type(self).__qualname__} assigns to self.value, which would be lost with the handler. Change the "
            "object in place. An `__init__` calls super().__init__(value)."
        )

    @classmethod
    def handles(cls, value: Any) -> bool:
        """Say whether this class saves and restores `value`. It is asked often, so it must be quick.

        Args:
            value: An entry of `state`, or an item of a dict, list or tuple in it.

        Returns:
            True to take the value. Otherwise the next handler is asked.
        """
        return False

    def state_dict(self) -> Any:
        """Give this rank's state of `self.value`. It must change nothing, and not talk to other ranks.

        Returns:
            Plain data, with tensors, DTensors and NumPy arrays anywhere in it. They need not be copies.
        """
        raise NotImplementedError

    def load_state_dict(self, state: Any) -> None:
        """Put a saved state into `self.value`. By now all ranks have read and checked the whole checkpoint.

        Args:
            state: What `state_dict` gave on this rank, or what `repartition` has made of the old ranks' states.

        Raises:
            StateMismatchError: The state does not fit. Any other exception becomes one too.
        """
        raise NotImplementedError

    def parts(self) -> Mapping[str, Any] | None:
        """Split the value into entries of their own, in place of `state_dict` and `load_state_dict`.

        Returns:
            Values that can be restored in place, by key. Each gets its own handler, and the name "entry/key".
            `None` keeps the value as one entry.
        """
        return None

    def repartition(self, states: Mapping[int, Any]) -> Any:
        """Make this rank's state from those of a job with another number of ranks.

        Without this method, such a load needs a state that was the same on all ranks, but for its DTensors.

        Args:
            states: What `state_dict` gave, by old rank, for each of `source_ranks` that had the entry.

        Returns:
            The state for `load_state_dict`.
        """
        raise NotImplementedError

    def source_ranks(self, saved_world_size: int) -> Iterable[int]:
        """Choose the old ranks whose states this rank reads for `repartition`.

        Args:
            saved_world_size: The number of ranks that saved the checkpoint.

        Returns:
            Ranks of that job. The default is all of them.
        """
        return range(saved_world_size)

    @property
    def name(self) -> str:
        """The entry's name in a checkpoint and in `skip`. Like the next two, it is not known yet in `__init__`."""
        return self.place.name

    @property
    def rank(self) -> int:
        """This process's rank among those that save or load together."""
        return self.place.rank

    @property
    def world_size(self) -> int:
        """The number of ranks that save or load together."""
        return self.place.world_size

    # All the rest is internal: `State` asks it, and only ckptio's own handlers override it. The defaults are right
    # for a value that is known through the methods above.

    place: EntryContext
    location: EntryLocation
    """`State` sets both as soon as it has made the handler."""

    kind: ClassVar[str] = "object"
    """Stored with the entry, so that the command line can explain it without torch."""
    is_opaque: ClassVar[bool] = True
    """Whether the value is known only by its state dict. Its attributes are then searched for modules and the like."""
    is_engine: ClassVar[bool] = False
    """Whether a framework holds the entry, and with it the parameters and gradients of its model."""
    is_divisible: ClassVar[bool] = False
    """Whether `skip` may name a part of the entry, as in "data/train"."""

    @property
    def capture_order(self) -> EntryOrder:
        return self._order_by_role()

    @property
    def restore_order(self) -> EntryOrder:
        return self._order_by_role()

    def _order_by_role(self) -> EntryOrder:
        if self.as_module() is not None:
            return EntryOrder.MODULES
        return EntryOrder.OTHERS if self.as_optimizer() is None else EntryOrder.OPTIMIZERS

    def introduce(self, handlers: Sequence["StateHandler"]) -> None:
        """Called first, with the handlers of all entries. It may refuse the entry with a `ConfigError`."""

    def attach(self) -> None:
        """Called on every rank when a checkpointer takes the entry, before any resume or save."""

    # Saving

    def capture(self, save: SaveScope) -> Any:
        """The value to store. It may mark buffers and deferrable tensors in `save`, and talks to no other rank."""
        return self.state_dict()

    def complete(self, save: SaveScope, captured: Any) -> Any:
        """Turn what `capture` gave into the value to store, if it is not that yet.

        By now all entries' own code has run, so what this learns about a tensor holds until the copy.
        """
        return captured

    def check_storable(self, modules: Callable[[], ModuleStates]) -> None:
        """Raise what every save would. Loaders and engines may refuse at one step and not at the next."""
        if self.is_opaque and objects.may_be_asked_early(self.value):
            self._check_early(self.state_dict)

    def _check_early(self, get_state: Callable[[], Any]) -> None:
        with objects.undoing_side_effects(self.value):
            try:
                state = get_state()
            except CheckpointError:
                raise
            except Exception:
                return  # The entry's own code may do better by the first save.
        FlatState().add(self.location.path, self.kind, state)

    # Loading

    def accepts(self, stored_kind: str) -> bool:
        """Whether it can try to restore an entry that was stored as this kind."""
        return stored_kind != "tensor"

    def plan_restore(self, load: LoadScope) -> Callable[[], object]:
        """Say what to read, and change nothing. Returns what finishes the job once all ranks have read all."""
        context = load.context
        if not context.same_world and type(self).repartition is not StateHandler.repartition:
            ranks = self.source_ranks(context.checkpoint.commit.world_size)
            states = plan_states_by_rank(context, self.name, ranks)
            return lambda: self.load_state_dict(self.repartition(states()))
        if self.is_sharded:
            _, state = context.restore(self.name, self.state_dict(), resizable=lambda _: True)
            return lambda: self.load_state_dict(state())
        is_changed = context.skip.may_match_within(self.name) or context.grow.may_match_within(self.name)
        if is_changed and objects.may_be_asked_early(self.value):
            context.state_getters[self.name] = self.state_dict
        set_state = with_new_groups(context, self.value, self.load_state_dict)
        return objects.plan_restore(
            context, self.name, self.value, objects.Accessors(self.state_dict, set_state)
        )

    def parts_to_skip(self) -> Collection[str]:
        """Names that a divisible entry adds to the `skip` of each resume."""
        return ()

    def leave_out(self, names: Collection[str]) -> None:
        """Tells a divisible entry what the resume at hand leaves as it is. It comes before `plan_restore`."""

    # What the entry is to training: for parameter names, gradients and the `hyperparameters` option

    def as_module(self) -> nn.Module | None:
        """The value, if it is a module. An engine shows no value."""
        return self.value if isinstance(self.value, nn.Module) else None

    def as_optimizer(self) -> Optimizer | None:
        """The value, if it is an optimizer."""
        return self.value if isinstance(self.value, Optimizer) else None

    def as_tunable(self) -> Any:
        """What may be an optimizer or a scheduler, or hold some. `None` if the entry cannot."""
        return self.value if self.is_opaque else None

    def module_state(self, *, loading: bool, ask: bool) -> ModuleState | None:
        """The state of a module that ckptio takes apart itself. Without `ask`, none of the module's code runs."""
        return None

    def engine_weights(self) -> dict[str, Leaf]:
        """The parameters that a framework holds, by their names in a checkpoint."""
        return {}

    def open_window(self) -> str | None:
        """Where a framework stands, as in "after a backward pass", if it holds gradients for its next step."""
        return None

    def gradient_buffers(self) -> Iterable[Tensor]:
        """Tensors for `accumulation.is_pending` to know about, if a framework itself cannot tell."""
        return ()

    # Its extent. None of the value's own code may run for these.

    def visible_state(self, modules: ModuleStates) -> Any:
        """What a save would store, as far as that is there to see."""
        return None

    def expected_tensors(self, modules: ModuleStates) -> Iterable[ExpectedTensor]:
        """For sizing the staging buffers: what a save will hold beyond `visible_state`."""
        return ()

    def is_spread(self) -> bool:
        """Whether it has sharded tensors beyond `visible_state`, so that all ranks must take part in a load."""
        return self.is_sharded or (self.is_opaque and any(map(is_dtensor, weights_of(self.value))))


_PUBLIC = {
    *("handles", "state_dict", "load_state_dict", "parts"),
    *("is_sharded", "repartition", "source_ranks"),
}


def find_fault(handler: object) -> str | None:
    """What is wrong with a third party's handler class, as the end of a sentence."""
    if not (isinstance(handler, type) and issubclass(handler, StateHandler)):
        return "is not a subclass of ckptio.StateHandler"
    defined = {name for base in handler.__mro__ if base not in StateHandler.__mro__ for name in vars(base)}
    reserved = {name for name in vars(StateHandler) if not name.startswith("__")} - _PUBLIC
    if taken := sorted(defined & reserved):
        return f"defines `{taken[0]}`, which is ckptio's own. Choose another name"
    if getattr(handler.handles, "__self__", None) is not handler or "handles" not in defined:
        return "needs the classmethod `handles(cls, value)`"
    if "parts" not in defined and not {"state_dict", "load_state_dict"} <= defined:
        return "needs both `state_dict` and `load_state_dict`, or else `parts`"
    return None


def weight_owners(handlers: Sequence[StateHandler]) -> list[object]:
    """The entries that may have weights, those first that best show where the rank trains."""
    optimizers = [handler.value for handler in handlers if handler.as_optimizer() is not None]
    modules = [handler.value for handler in handlers if handler.as_module() is not None]
    return [*optimizers, *modules, *(handler.value for handler in handlers if handler.is_opaque)]
