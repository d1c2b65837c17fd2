"""The `hyperparameters` option: what a resume does if the script's optimizer or scheduler settings were edited.

Training changes these settings itself, so a checkpoint's values say nothing about edits. Instead each checkpoint
records the settings as the script built them (`as_built`), and a resume compares those with the new script's
(`comparison`). This module decides which side wins, and `retuning` makes the changes.
"""

from collections.abc import Callable
from copy import deepcopy

from ckptio.errors import StateMismatchError
from ckptio.log import log
from ckptio.state.script.comparison import SettingsComparison, certain_edits, list_edits
from ckptio.state.script.edits import Edit, is_same
from ckptio.state.script.retuning import Retuning
from ckptio.state.script.settings import CLASS, ScriptSettings, scheduler_settings
from ckptio.state.script.unrecorded import RecordlessCheck, unrecorded_settings


class Reconciliation:
    """One resume's decision between the script's settings and the saved ones.

    Making it changes nothing, and adds what `mode` refuses to the problems of the load.
    """

    def __init__(self, mode: str, comparison: SettingsComparison) -> None:
        self.in_force = comparison.script.settings
        """The settings that the run goes on with, for its checkpoints to record."""
        self._mode = mode
        self._comparison = comparison

        differences = comparison.differences(comparison.recorded or ScriptSettings())
        self._edits = certain_edits(differences)
        self._taken: list[Edit] = []
        """Where the script's value takes the place of the saved one."""
        if mode == "script":
            self._taken = self._edits + unrecorded_settings(differences, comparison.tunables)
        elif mode == "checkpoint":
            self.in_force = _reverted(comparison.script.settings, self._edits)
            if new_classes := [edit for edit in self._edits if edit.key == CLASS]:
                comparison.context.problems.append(_cannot_restore(new_classes))
        elif refusal := comparison.refusal(self._edits):
            comparison.context.problems.append(refusal)
            comparison.context.misfits.unfit |= comparison.schedulers_to_skip(self._edits)

    def apply(self, restore_entries: Callable[[], None]) -> None:
        """Finish the restore of the entries, and bring their settings in line with the decision."""
        mode, comparison = self._mode, self._comparison
        retuning = Retuning(comparison, self._edits, self._taken, follows_script=mode == "script")
        retuning.restore(restore_entries)

        if mode == "match" and comparison.recorded is None:
            RecordlessCheck(comparison, retuning.loaded).run()
        if mode == "checkpoint":
            self._check_that_saved_values_hold()
        if self._edits and mode != "match" and comparison.context.rank == 0:
            whose = "script's new" if mode == "script" else "checkpoint's"
            log.info("Going on with the %s settings: %s.", whose, list_edits(self._edits))

    def _check_that_saved_values_hold(self) -> None:
        """A checkpoint holds no function, and no value that a scheduler leaves out of its state."""
        schedulers = self._comparison.tunables.schedulers
        restored = {
            name: scheduler_settings(scheduler, complete=True) for name, scheduler in schedulers.items()
        }
        of_schedulers = [edit for edit in self._edits if edit.group is None]
        if lost := [edit for edit in of_schedulers if is_same(restored[edit.owner].get(edit.key), edit.new)]:
            checkpoint = self._comparison.context.checkpoint
            raise StateMismatchError(f"The state does not fit {checkpoint}: {_cannot_restore(lost)}")


def _cannot_restore(edits: list[Edit]) -> str:
    return (
        f"`hyperparameters: checkpoint` cannot bring back what only the script's code holds: {list_edits(edits)}. "
        "Undo that edit, or set `hyperparameters: script`."
    )


def _reverted(settings: ScriptSettings, edits: list[Edit]) -> ScriptSettings:
    """A copy of the script's settings, with the edits undone."""
    reverted = deepcopy(settings)
    for edit in edits:
        if edit.group is None:
            reverted.schedulers[edit.owner][edit.key] = edit.old
        else:
            reverted.optimizers[edit.owner][edit.group].settings[edit.key] = edit.old
    if edits:
        reverted.scheduler_states = {}  # They are those of settings that the run does not have.
    return reverted
