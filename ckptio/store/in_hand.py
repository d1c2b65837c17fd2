"""The checkpoints that this process's followers have in hand.

After a rollback a step may have two checkpoints. Within the loop of `follow`, the step means the one that it gave.
"""

from ckptio.format.records import Commit
from ckptio.store.run import Run

_by_follower: dict[object, tuple[str, Commit]] = {}
"""Each with the URL of its run."""


def take(follower: object, run: Run, commit: Commit) -> None:
    _by_follower[follower] = (run.url, commit)


def put_down(follower: object) -> None:
    _by_follower.pop(follower, None)


def of_step(run: Run, step: int | None) -> Commit | None:
    """The run's checkpoint of this step, if a follower has it in hand."""
    for url, commit in list(_by_follower.values()):
        if url == run.url and commit.step == step:
            return commit
    return None
