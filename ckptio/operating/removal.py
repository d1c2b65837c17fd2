"""Delete the checkpoints that a user names, unless something needs them."""

from collections.abc import Sequence

from ckptio.errors import ConfigError
from ckptio.format.records import Commit
from ckptio.retention.cleanup import carry_out
from ckptio.retention.planner import RetentionPlanner
from ckptio.store.inventory import Inventory
from ckptio.store.locks import sweeping
from ckptio.store.run import Run


def refuse_needed(run: Run, inventory: Inventory, commits: Sequence[Commit]) -> None:
    """Raise if one of these checkpoints must stay."""
    reasons = RetentionPlanner(run).indispensable(inventory)
    for commit in commits:
        if commit.sequence in reasons:
            raise ConfigError(
                f"Nothing was deleted, since step {commit.step} of {run.url} must stay: {reasons[commit.sequence]}."
            )


def remove(run: Run, commits: Sequence[Commit]) -> None:
    """Delete all of these checkpoints, or none. Files that other checkpoints share stay."""
    folders = {commit.attempt for commit in commits}
    with sweeping(run) as lease:
        inventory = Inventory.of(run)  # The user may have taken a while to confirm.
        doomed = [commit for commit in inventory.commits.values() if commit.attempt in folders]
        refuse_needed(run, inventory, doomed)
        carry_out(run, RetentionPlanner(run).plan_removal(inventory, doomed), lease)
