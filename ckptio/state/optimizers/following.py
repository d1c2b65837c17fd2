"""Have an optimizer's state follow what `rename`, `skip` and `grow` do to its parameters."""

from collections import Counter
from collections.abc import Collection, Mapping
from functools import cached_property

from ckptio.format.names import entry_key, escape
from ckptio.format.regions import Shape
from ckptio.state.load_context import LoadContext
from ckptio.state.misfits import can_grow
from ckptio.state.modules.module_state import ParameterName


class FollowedParameters:
    """How the parameters of the optimizer `name` were stored.

    Args:
        live: The live parameters, under the keys that a save would give them now.
        own_names: By such a key, the name of the parameter's own tensor, if another entry has that.
        saved_keys: Those of the saved optimizer's parameters.
    """

    def __init__(
        self,
        context: LoadContext,
        name: str,
        live: Collection[ParameterName],
        own_names: Mapping[str, str],
        saved_keys: Collection[str],
    ) -> None:
        self._context = context
        self._name = name
        self._own_names = own_names
        # In another tool's files, the matching has renamed the optimizer's keys too.
        self._saved_names = {} if context.checkpoint.commit.imported else context.saved_names
        self._live = live
        self._saved_keys = saved_keys
        # Whoever skips the whole model, and not its optimizer, wants the optimizer's state alone.
        self._follows_skips = not all((named.entry or named.key) in context.skip for named in live)
        self.keys = {named.key: self._saved_key(named) for named in live if not self._is_skipped(named)}
        """By live key: the one to look the parameter up under. Those that are skipped are left out."""
        self._refuse_shared_keys()

    def _saved_key(self, named: ParameterName) -> str:
        own_name = self._own_names.get(named.key)
        if own_name is None:
            return named.key
        for key in _keys_for(self._saved_names.get(own_name, own_name)):
            if key in self._saved_keys:
                return key
        # It was not saved, and its key may have been another's.
        return own_name if named.key in self._saved_keys else named.key

    def _is_skipped(self, named: ParameterName) -> bool:
        skip = self._context.skip
        spellings = {named.key, self._saved_key(named)}
        if skip.among(self.state_name(key) for key in spellings):
            return True
        return self._follows_skips and self._own_names.get(named.key) in skip

    def _refuse_shared_keys(self) -> None:
        """Two modules may have equal keys, and the saved optimizer have had the parameters of just one."""
        counts = Counter(self.keys.values())
        if shared := [key for key, saved in self.keys.items() if counts[saved] > 1]:
            self._context.problems.append(
                f"{self._name!r} has one state there that could be that of {shared[0]!r} or of another parameter "
                f"(skip that of the new one, as in {self.state_name(shared[0])!r})"
            )

    def state_name(self, key: str) -> str:
        return f"{self._name}/state/{escape(key)}"

    @cached_property
    def dropped(self) -> set[str]:
        """The saved keys whose parameters are skipped."""
        context = self._context
        skipped = context.skip.among(context.checkpoint.tensors) if self._follows_skips else ()
        of_live = {self._saved_key(named) for named in self._live if named.key not in self.keys}
        return of_live | {key for name in skipped for key in _keys_for(self._saved_names.get(name, name))}


def shape_before_growth(context: LoadContext, name: str, shape: Shape) -> Shape | None:
    """The saved shape of the parameter `name`, if this load grows it to `shape`."""
    if name not in context.grow or name not in context.checkpoint.tensors:
        return None
    saved = context.checkpoint.copies(name)[0].shape
    return saved if can_grow(saved, shape) else None


def _keys_for(name: str) -> list[str]:
    """The keys that an optimizer may have for the parameter of this name: with its entry, or without."""
    entry, _, key = name.rpartition("/")
    return [f"{entry}.{entry_key(key)}", str(entry_key(key))] if entry else [name]
