"""The parameters that commands share, and opening the run or the checkpoint that they name."""

import os
from collections.abc import Callable, Mapping
from typing import Annotated, TypeVar

import typer

from ckptio.backends.contract import Item
from ckptio.config import Config, read_yaml
from ckptio.config.composer_yaml import for_commands
from ckptio.errors import ConfigError
from ckptio.format.names import JOBS
from ckptio.format.records import Commit
from ckptio.store.catalog import find, no_such_step, nothing_at
from ckptio.store.inventory import Inventory
from ckptio.store.newest import retrying_if_pruned
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.run import Run

T = TypeVar("T")

Target = Annotated[
    str, typer.Argument(metavar="RUN", help="The run's path or URL, or its YAML file.", show_default=False)
]
Step = Annotated[
    int | None,
    typer.Option("--step", "-s", min=0, metavar="N", help="The checkpoint of this step, not the newest."),
]
Steps = Annotated[
    list[int] | None,
    typer.Option(
        "--step", "-s", min=0, metavar="N", help="Only the checkpoint of this step. May be repeated."
    ),
]
Newest = Annotated[bool, typer.Option("--newest", help="Only the newest checkpoint.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def is_yaml(target: str) -> bool:
    """Whether an argument names a YAML file, and not a run."""
    return target.lower().endswith((".yaml", ".yml")) and "://" not in target and not os.path.isdir(target)


def config_of(target: str, overrides: Mapping[str, str | None] | None = None) -> Config:
    """The options in a YAML file, or the default ones with this URL, and `overrides` in their place.

    By default a file's `local_dir` is not read: it often names a variable that is set only inside a job.
    """
    if overrides is None:
        overrides = {"local_dir": None}
    if not is_yaml(target):
        return Config.of({"url": target, **overrides})
    options = {**read_yaml(target, overrides, for_commands), **overrides}
    try:
        return Config.of(options)
    except ConfigError as error:
        raise ConfigError(f"{target}: {error}") from None


def run_of(config: Config) -> Run:
    return Run(config.url, config.storage_options, config.timeout)


def open_run(target: str) -> Run:
    return run_of(config_of(target))


def open_checkpoint(target: str, step: int | None) -> Checkpoint:
    """The newest checkpoint, or the newest of `step`."""
    run = open_run(target)
    return Checkpoint(run, find(run, step))


def with_checkpoint(run: Run, step: int | None, read: Callable[[Checkpoint], T]) -> T:
    """Call `read` on the checkpoint of `step`, or on the newest: again on a newer one, if retention overtakes it."""
    return retrying_if_pruned(lambda: read(Checkpoint(run, find(run, step))), is_newest=step is None)


def inventory_of(run: Run) -> Inventory:
    """List the run. Raises if nothing shows that a job ever used the URL, which is then most likely mistyped."""
    inventory = Inventory.of(run)
    listing = inventory.listing
    if not (
        listing.sequences or listing.attempts or listing.jobs or Item(JOBS, is_folder=True) in run.items()
    ):
        raise nothing_at(run)
    return inventory


def choose_commits(
    run: Run, inventory: Inventory, steps: list[int] | None, newest: bool
) -> tuple[list[Commit], list[int]]:
    """The commits that `--step` and `--newest` ask for, or else all; and the damaged ones that may be meant."""
    commits = list(inventory.commits.values())
    if not inventory.listing.sequences:
        raise nothing_at(run)
    if not (steps or newest):
        return commits, list(inventory.damaged)
    current_last = sorted(commits, key=lambda commit: not inventory.is_abandoned(commit))
    by_step = {commit.step: commit for commit in current_last}
    lacking = [step for step in steps or () if step not in by_step]
    if lacking and not inventory.damaged:
        raise no_such_step(run, lacking[0], by_step)
    wanted = {by_step[step].sequence for step in steps or () if step in by_step}
    if newest:
        wanted.add(inventory.listing.head)
    damaged = [sequence for sequence in inventory.damaged if lacking or sequence in wanted]
    return [commit for commit in commits if commit.sequence in wanted], damaged
