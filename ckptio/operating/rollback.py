"""Roll a run back, by committing an earlier checkpoint a second time.

The newest commit is the one that a restart takes, and it names those that it abandons. A job or an agent that began
before it can commit nothing after it. So no snapshot of a dead job, and no save of a living one, undoes a rollback.
"""

from msgspec.structs import replace

from ckptio.errors import ConfigError
from ckptio.format import names, records
from ckptio.format.records import Commit
from ckptio.retention.policy import abandoning
from ckptio.store import attempts
from ckptio.store.catalog import find
from ckptio.store.locks import holding
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.run import Run


def roll_back(run: Run, step: int) -> Commit:
    """Make the checkpoint of `step` the newest, and return its new commit. It deletes nothing."""
    target = find(run, step)
    if target.diverged:
        raise ConfigError(
            f"Step {step} of {run.url} holds NaN or infinity in trained parameters, so a restart would not take "
            "it. Choose an earlier step."
        )
    with holding(run, target):
        Checkpoint(run, target).prefetch(range(target.world_size))  # Raises if its metadata is damaged.
        while True:
            if commit := _try_next_number(run, target):
                return commit


def _try_next_number(run: Run, target: Commit) -> Commit | None:
    """`None` if a running job has taken the number first."""
    sequences = run.sequences()
    later = [sequence for sequence in sequences if sequence > target.sequence]
    abandoned = {target.sequence, *abandoning(target.sequence, [*target.abandoned, *later])}
    commit = replace(target, sequence=sequences[-1] + 1, abandoned=sorted(abandoned), rollback=True)
    path = names.commit_path(commit.sequence)
    if not run.create(path, records.encode_commit(commit)):
        return None
    if run.sequences()[-1] > commit.sequence:  # The job had taken it, gone on, and pruned it again.
        attempts.delete(run, [path])
        return None
    return commit
