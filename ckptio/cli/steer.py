"""`ckptio rollback`, `pin`, `unpin` and `rm`."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from ckptio.cli.arguments import Json, Target, inventory_of, open_run
from ckptio.cli.output import ask, counted, print_json, say, working
from ckptio.errors import CheckpointError, ConfigError, NotFoundError, listed
from ckptio.format.records import Commit, Note
from ckptio.operating.annotating import amend
from ckptio.operating.removal import refuse_needed, remove
from ckptio.operating.rollback import roll_back
from ckptio.store.catalog import find, no_such_step
from ckptio.store.inventory import Inventory
from ckptio.store.locks import holding
from ckptio.store.run import Run

ChosenSteps = Annotated[
    list[int],
    typer.Option(
        "--step", "-s", min=0, metavar="N", help="The checkpoint's step. May be repeated.", show_default=False
    ),
]


def rollback(
    target: Target,
    step: Annotated[
        int,
        typer.Option("--step", "-s", min=0, metavar="N", help="The step to go back to.", show_default=False),
    ],
    as_json: Json = False,
) -> None:
    """Make an earlier checkpoint the one that every restart goes on from.

    Later checkpoints are marked as abandoned, and a second rollback can go back to one of them. A
    crashed job's snapshots are dropped. A running job stops with an error at its next save.

    Examples:
      ckptio rollback run.yaml --step 600
    """
    run = open_run(target)
    before = inventory_of(run)
    commit = roll_back(run, step)
    after = Inventory.of(run)
    abandoned = [
        each.step
        for each in after.commits.values()
        if after.is_abandoned(each) and not before.is_abandoned(each)
    ]
    if as_json:
        print_json({"url": run.url, "step": step, "sequence": commit.sequence, "abandoned": abandoned})
        return
    say(f"Rolled {run.url} back to step {step}. The next job resumes from it.")
    if abandoned:
        say(f"Abandoned, and not deleted: step {listed(abandoned)}.")
    if after.listing.jobs and any(each.format == 1 for each in list(before.commits.values())[-1:]):
        say("A running job of ckptio 0.2 would not notice. If there is one, stop it and roll back again.")
    elif after.listing.jobs:
        say("If a job is still running, start it again. It stops at its next save.")


def pin(target: Target, steps: ChosenSteps, as_json: Json = False) -> None:
    """Keep a checkpoint whatever the retention rules say, until it is unpinned.

    It is safe beside a running job: once this has succeeded, neither the job nor `gc` deletes it.

    Examples:
      ckptio pin run.yaml --step 5000
    """
    run = open_run(target)
    inventory_of(run)  # Raises for a mistyped URL.
    commits = [find(run, step) for step in dict.fromkeys(steps)]
    with holding(run, *commits):  # So all are pinned, or none.
        changed = [commit.step for commit in commits if amend(run, commit, Note(pinned=True))]
    if as_json:
        print_json({"url": run.url, "pinned": changed})
        return
    for commit in commits:
        step = commit.step
        say(f"Pinned step {step}." if step in changed else f"Step {step} was pinned already.")


def unpin(target: Target, steps: ChosenSteps, as_json: Json = False) -> None:
    """Take a pin back. The retention rules then apply again, from the next save or `gc` on.

    Examples:
      ckptio unpin run.yaml --step 5000
    """
    run = open_run(target)
    inventory = inventory_of(run)
    by_step = _by_step(run, inventory, steps)
    pinned = [
        commit for commits in by_step.values() for commit in commits if inventory.note_on(commit).pinned
    ]
    changed = [commit.step for commit in pinned if amend(run, commit, Note(pinned=False))]
    if as_json:
        print_json({"url": run.url, "unpinned": changed})
        return
    for step in by_step:
        say(f"Unpinned step {step}." if step in changed else f"Step {step} was not pinned.")


def rm(
    target: Target,
    steps: ChosenSteps = [],  # noqa: B006
    abandoned: Annotated[
        bool, typer.Option("--abandoned", help="Only abandoned checkpoints. With no step, all of them.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask on a terminal.")] = False,
    as_json: Json = False,
) -> None:
    """Delete checkpoints by their steps.

    It deletes all or none, and refuses one that is pinned, that a follower has in hand, or that a restart
    would take. Files that other checkpoints share stay.

    Examples:
      ckptio rm run.yaml --step 700 --step 800
      ckptio rm s3://bucket/run --abandoned --yes
    """
    if not (steps or abandoned):
        raise ConfigError("Say what to delete, with --step N or --abandoned.")
    run = open_run(target)
    inventory = inventory_of(run)
    if steps:
        by_step = _by_step(run, inventory, steps)
        commits = [each for some in by_step.values() for each in _to_delete(run, inventory, some, abandoned)]
    else:
        commits = list(filter(inventory.is_abandoned, inventory.commits.values()))
    refuse_needed(run, inventory, commits)

    deleted = [commit.step for commit in commits]
    summary = f"{counted(len(commits), 'checkpoint')} of {run.url}: step {listed(deleted)}"
    if commits:
        if not yes and sys.stdin.isatty() and not ask(f"Delete {summary}?"):
            raise CheckpointError("Nothing was deleted.")
        with working("Deleting"):
            remove(run, commits)
    if as_json:
        print_json({"url": run.url, "deleted": deleted})
    else:
        say(f"Deleted {summary}." if commits else f"{run.url} has no abandoned checkpoints.")


def _by_step(run: Run, inventory: Inventory, steps: Sequence[int]) -> dict[int, list[Commit]]:
    """The checkpoints of each step, on any branch. Raises if a step has none."""
    commits = inventory.commits.values()
    by_step = {step: [commit for commit in commits if commit.step == step] for step in steps}
    for step, found in by_step.items():
        if not found:
            raise no_such_step(run, step, {commit.step for commit in commits})
    return by_step


def _to_delete(run: Run, inventory: Inventory, commits: list[Commit], only_abandoned: bool) -> list[Commit]:
    """Which of one step's checkpoints `rm` means. It does not guess between two branches."""
    step = commits[0].step
    abandoned = list(filter(inventory.is_abandoned, commits))
    if only_abandoned and not abandoned:
        raise NotFoundError(f"Nothing was deleted, since step {step} of {run.url} is not abandoned.")
    if not only_abandoned and abandoned and abandoned != commits:
        raise ConfigError(
            f"Nothing was deleted, since {run.url} has step {step} twice: abandoned, and on the current branch. "
            "Pass --abandoned to delete the first, and then run this again if the second should go too."
        )
    return abandoned or commits
