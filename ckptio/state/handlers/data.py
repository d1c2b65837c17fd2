"""The handler of plain data, with tensors anywhere in it."""

from collections import OrderedDict
from collections.abc import Callable, MutableMapping
from typing import Any

from ckptio.errors import CheckpointError
from ckptio.state.containers import MUTABLE
from ckptio.state.handlers.contract import EntryOrder, StateHandler
from ckptio.state.handlers.scope import LoadScope, ModuleStates, SaveScope
from ckptio.state.rebuilding import Rebuilder
from ckptio.tensors.flatten import FlatState, flatten_part

SCALARS = (int, float, str, bool, bytes, type(None))
_PLACEHOLDERS = frozenset({*SCALARS, dict, OrderedDict, list, tuple})
"""The classes whose values may stand in for an entry of any kind."""


class DataHandler(StateHandler):
    """Gets what no other handler takes. A load refills containers and tensors, and replaces all else."""

    kind = "data"
    is_opaque = False
    # There may be very many of these entries, so their turn is not worked out for each.
    capture_order = restore_order = EntryOrder.OTHERS

    def state_dict(self) -> Any:
        return self.value

    def complete(self, save: SaveScope, captured: Any) -> Any:
        if type(captured) is not dict:
            return captured
        return (
            save.cache.named_tensors(self.name, captured, lambda: flatten_part(captured, self.name))
            or captured
        )

    def visible_state(self, modules: ModuleStates) -> Any:
        return self.value

    def check_storable(self, modules: Callable[[], ModuleStates]) -> None:
        FlatState().add(self.location.path, self.kind, self.value)

    def accepts(self, stored_kind: str) -> bool:
        return True  # So `None` can stand in for any entry that the script wants to look at.

    def plan_restore(self, load: LoadScope) -> Callable[[], None]:
        return Rebuilder(load.context, [self._holder()]).plan(lambda: self._plan_restore(load))

    def _plan_restore(self, load: LoadScope) -> Callable[[], None]:
        context, live = load.context, self.value
        stored_kind = load.stored_kind(self.name)
        if self._lacks_handler(stored_kind):
            # To put the saved value in its place would leave the script's object as it is, and look like success.
            context.problems.append(
                f"{self.name!r} is a {type(live).__name__} here, which has no handler and no state_dict method, and "
                f"cannot take what was saved (install or register its handler; to leave it as it is, pass "
                f"skip=[{self.name!r}])"
            )
            return lambda: None

        tree, restored = self._plan_tensor(load) if stored_kind == "tensor" else self._plan_tree(load)
        if tree is None:  # Only its tensors differ, and those are filled in place.
            load.refiller.keep(live)
        elif not (self._can_be_replaced() or isinstance(live, MUTABLE)):
            context.problems.append(
                f"{self.name!r} cannot be replaced, since it is in a {type(self._holder()).__name__}"
            )

        def apply() -> None:
            value = load.refiller.refill(live, restored())
            if value is not live:
                self._replace(value)

        return apply

    def _holder(self) -> Any:
        """What the value stands in. Its other values may show the class of a typed value."""
        return self.location.parent

    def _can_be_replaced(self) -> bool:
        return isinstance(self.location.parent, MutableMapping | list)

    def _replace(self, value: Any) -> None:
        path, parent = self.location
        parent[path[-1]] = value

    def _plan_tensor(self, load: LoadScope) -> tuple[Any, Callable[[], Any]]:
        """As `_plan_tree`, where the checkpoint has a bare tensor and `state` has something else."""
        context = load.context
        tree = ["cuda" if context.homes.was_on_gpu(self.name) else "tensor"]
        return tree, context.decode(
            tree, self.name, lambda name, tag: context.fresh(name, context.copy(name), tag)
        )

    def _plan_tree(self, load: LoadScope) -> tuple[Any, Callable[[], Any]]:
        """Returns the saved tree, and what gives the restored value."""
        copied = load.weight_views.since_copied(load.context, self.name, self.value)
        replaced = {self.name, *copied} if copied else copied
        return load.context.restore(self.name, self.value, resizable=replaced.__contains__)

    def _lacks_handler(self, stored_kind: str) -> bool:
        """Whether the live value is an object that somebody's code would have to restore."""
        if type(self.value) in _PLACEHOLDERS:
            return False
        if stored_kind == StateHandler.kind:
            return True
        if isinstance(self.value, MUTABLE):
            return False
        try:
            FlatState().add(self.location.path, self.kind, self.value)
        except CheckpointError:
            return True
        return False
