"""What a resume restores beyond the entries of `state`, and what it leaves out."""

from collections.abc import Callable, Collection

from ckptio.loading.load_options import LoadOptions
from ckptio.loading.transforms import TransformedLoad
from ckptio.state.entries import GRADIENTS, State, is_skipped
from ckptio.state.gradients import restoring
from ckptio.state.load_context import LoadContext
from ckptio.state.script import skipping
from ckptio.state.script.comparison import SettingsComparison
from ckptio.state.script.hyperparameters import Reconciliation
from ckptio.state.script.record import read_record
from ckptio.state.training import TrainingState


def plan_resume(
    training: TrainingState,
    context: LoadContext,
    skip: Collection[str],
    postponed: Collection[str],
    load_options: LoadOptions | None,
) -> Callable[[], None]:
    """Plan to restore the entries, their settings and their gradients. Returns what finishes that after the reading.

    `postponed` entries are left for a later resume. `load_options` are for a `load_path`, and `None` for the
    run's own checkpoints.
    """
    assert training.script is not None  # `begin_resume` has read it.
    state = training.now()
    is_own = load_options is None
    record = read_record(context.checkpoint, context.rank if context.same_world else None)

    skip = skipping.with_parts(state, skip)
    in_force = skipping.names_in_force(context, state, skip, spent=record.skip if record and is_own else ())
    training.spent_skips = skip - in_force
    # Another tool's files can be skipped in part. A restart then restores all, since its checkpoint is none of those.
    also_skip = in_force if context.checkpoint.commit.imported else ()
    load = TransformedLoad(context, state, load_options or LoadOptions(), also_skip)
    skipped = in_force | load.left_out
    left_out = {*skipped, *postponed}
    for handler in state.handlers:
        handler.leave_out(left_out)

    recorded = load.follow(record.settings) if record else None
    comparison = SettingsComparison(
        training.script, recorded, state, context, skip=skipped, postponed=postponed
    )
    reconciliation = Reconciliation(training.hyperparameters, comparison)
    restore_entries = load.plan({*left_out, GRADIENTS}, everything=True)
    restore_gradients = restoring.plan_restore(
        context,
        state,
        wanted=_are_gradients_wanted(state, left_out) and not load.changes_weights(),
        keeps_used=record is None or record.used_gradients,
    )

    def apply() -> None:
        reconciliation.apply(restore_entries)
        restore_gradients()
        # With entries skipped, the record may not be that of the present weights.
        not_finite = record.not_finite if record and not (in_force or context.is_transformed) else None
        training.finish_resume(state, reconciliation.in_force, not_finite)
        if context.rank == 0 and skip:
            skipping.report(context, state, skip, in_force)

    return apply


def _are_gradients_wanted(state: State, left_out: Collection[str]) -> bool:
    """Gradients belong to the weights that gave them, and to the optimizer that was to use them."""
    owners = [
        handler.name
        for handler in state.handlers
        if handler.as_module() is not None or handler.as_optimizer() is not None
    ]
    return not any(is_skipped(name, left_out) for name in (GRADIENTS, *owners))
