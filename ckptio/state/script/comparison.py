"""Compare the script's settings with a checkpoint's, for the optimizers and schedulers that a resume restores."""

from collections.abc import Collection

from ckptio.log import log
from ckptio.state.entries import State, is_skipped
from ckptio.state.load_context import LoadContext
from ckptio.state.script.as_built import Script
from ckptio.state.script.edits import UNKNOWN, Edit, find_edits, follows_from_ranks
from ckptio.state.script.settings import ScriptSettings
from ckptio.state.script.tunables import find_tunables

_MOST_LISTED = 12
_WAYS_ON = (
    "Set `hyperparameters: script` to go on with the new settings, or `hyperparameters: checkpoint` to keep the "
    "saved ones."
)
_NEW_SCHEDULE = "Or skip the scheduler, to start the new schedule from its beginning."


class SettingsComparison:
    """The two sides of one resume. Nothing here changes anything.

    `recorded` is `None` for a checkpoint that does not say how its script began. `postponed` names the entries that a
    later resume will restore.
    """

    def __init__(
        self,
        script: Script,
        recorded: ScriptSettings | None,
        state: State,
        context: LoadContext,
        *,
        skip: Collection[str],
        postponed: Collection[str],
    ) -> None:
        self.script = script
        self.recorded = recorded
        self.state = state
        self.context = context
        self.tunables = find_tunables(state)
        self._left_out = {*skip, *postponed}
        self._postponed = postponed

    def is_left_out(self, name: str) -> bool:
        """Whether this resume leaves an optimizer or a scheduler as it is."""
        return is_skipped(name, self._left_out)

    def is_postponed(self, name: str) -> bool:
        return is_skipped(name, self._postponed)

    def differences(self, old: ScriptSettings) -> list[Edit]:
        """Where the script's settings are not those of `old`, or `old` does not have them."""
        live = self.tunables.optimizers.keys() | self.tunables.schedulers.keys()
        edits = find_edits(old, self.script.settings)
        return [edit for edit in edits if edit.owner in live and not self.is_left_out(edit.owner)]

    def refusal(self, edits: list[Edit]) -> str | None:
        """Why `hyperparameters: match` cannot go on. It can if a new number of ranks explains all the edits."""
        if not edits:
            return None
        context = self.context
        ratio = context.world_size / context.checkpoint.commit.world_size
        if context.same_world or not all(follows_from_ranks(edit.old, edit.new, ratio) for edit in edits):
            ways_on = f"{_WAYS_ON} {_NEW_SCHEDULE}" if self.schedulers_to_skip(edits) else _WAYS_ON
            return f"the script's settings have changed since it was saved: {list_edits(edits)}. {ways_on}"
        if context.rank == 0:
            log.warning(
                "These settings seem to follow from the number of ranks: %s. The run goes on with what the "
                "checkpoint holds of them. With `hyperparameters: script` it would take the new ones.",
                list_edits(edits),
            )
        return None

    def schedulers_to_skip(self, edits: list[Edit]) -> set[str]:
        """The edited schedulers, if they are entries of their own and nothing else was edited."""
        owners = {edit.owner for edit in edits}
        return owners if owners <= self.tunables.schedulers.keys() & self.state.names() else set()


def certain_edits(differences: list[Edit]) -> list[Edit]:
    """The differences whose old value is known."""
    return [edit for edit in differences if edit.old is not UNKNOWN]


def list_edits(edits: list[Edit]) -> str:
    """For a message."""
    rest = f"; and {len(edits) - _MOST_LISTED} more" if len(edits) > _MOST_LISTED else ""
    return "; ".join(map(str, edits[:_MOST_LISTED])) + rest
