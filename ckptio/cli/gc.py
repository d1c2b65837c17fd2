"""`ckptio gc`."""

import sys
from typing import Annotated, Any

import typer

from ckptio.cli.arguments import Json, Target, config_of, inventory_of, run_of
from ckptio.cli.output import (
    Styled,
    Text,
    ask,
    counted,
    local_time,
    note,
    print_json,
    print_table,
    say,
    working,
)
from ckptio.config import Config
from ckptio.errors import CheckpointError, ConfigError
from ckptio.format.records import Commit
from ckptio.log import format_size, log
from ckptio.retention.cleanup import Cleanup
from ckptio.retention.planner import apply_cleanup, plan_cleanup
from ckptio.retention.policy import Best, Policy
from ckptio.store.run import Run


def gc(
    target: Target,
    keep_last: Annotated[int | None, typer.Option(min=1, metavar="N", help="Keep the newest N.")] = None,
    keep_every: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep one every N steps.")
    ] = None,
    keep_best: Annotated[
        str | None, typer.Option(metavar="METRIC:min|max[:N]", help="Keep the N best by a metric.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Also delete the unfinished saves of jobs that may be running.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="Only show what would go.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before deleting.")] = False,
    as_json: Json = False,
) -> None:
    """Delete the checkpoints that no rule keeps, and what failed saves left behind.

    The rules are those of the YAML file; an option replaces the rule of its name. With no rule, every
    checkpoint stays, and so does one that is pinned or followed. Before any goes, the newest is read in
    full to see that it is good.

    Examples:
      ckptio gc run.yaml --dry-run
      ckptio gc s3://bucket/run --keep-last 3 --keep-best eval_loss:min --yes
    """
    config = config_of(target)
    best = config.keep_best if keep_best is None else _parse_keep_best(keep_best)
    policy = Policy(keep_last or config.keep_last, keep_every or config.keep_every, best)
    run = run_of(config)
    inventory_of(run)  # Raises for a mistyped URL.
    with working("Looking at the run, and checking the newest checkpoint"):
        plan = plan_cleanup(run, policy, force)
    for warning in plan.warnings:
        log.warning("%s", warning)
    if not as_json:
        _print(plan)
    if plan and not dry_run:
        if not yes:
            _confirm(plan, run)
        plan = _delete(plan, run)
    if as_json:
        print_json({"url": run.url, "dry_run": dry_run, **_json(plan)})
    elif not plan:
        say("Nothing to delete.")
    else:
        say("Would delete " if dry_run else "Deleted ", _summary(plan), ".")


def _confirm(plan: Cleanup, run: Run) -> None:
    """Raise unless the user agrees."""
    if not sys.stdin.isatty():
        raise ConfigError("Nothing was deleted, since there is no terminal to ask on. Pass --yes.")
    if not ask(f"Delete {_summary(plan)} from {run.url}?"):
        raise CheckpointError("Nothing was deleted.")


def _delete(plan: Cleanup, run: Run) -> Cleanup:
    """Carry out a plan, and return the part of it that was still safe."""
    with working("Deleting"):
        done = apply_cleanup(run, plan)
    for warning in done.warnings:
        if warning not in plan.warnings:
            log.warning("%s", warning)
    if _summary(done) != _summary(plan):
        note("The run has changed meanwhile, so not all of that went.")
    return done


def _parse_keep_best(text: str) -> Best | None:
    """Read METRIC:MODE[:COUNT] from the right, since a metric's name may hold colons."""
    rest, _, count = text.rpartition(":")
    if not count.isdecimal():
        rest, count = text, "1"
    metric, _, mode = rest.rpartition(":")
    if not metric:
        raise ConfigError(f"--keep-best needs a metric and a mode, as in eval_loss:min; got {text!r}.")
    return Config.of({"url": ".", "keep_best": {"metric": metric, "mode": mode, "count": count}}).keep_best


def _leftovers(cleanup: Cleanup) -> list[dict[str, Any]]:
    """What goes besides the expired checkpoints: unfinished saves, temporary files and stray notes."""
    expired = cleanup.expired_folders
    folders = [
        {"path": sweep.attempt, "files": len(sweep.contents.files), "reason": sweep.reason}
        for sweep in cleanup.sweeps
        if sweep.attempt not in expired
    ]
    files = dict.fromkeys(cleanup.temporaries, "temporary")
    files |= {note.path: "its checkpoint is gone" for note in cleanup.notes if note.attempt not in expired}
    return folders + [{"path": path, "files": 1, "reason": reason} for path, reason in files.items()]


def _summary(cleanup: Cleanup) -> str:
    """As in "2 checkpoints (1.2 GB) and 1 leftover"."""
    parts = []
    if cleanup.expired:
        size = format_size(sum(commit.size for commit in cleanup.expired))
        shared = any(commit.needs for commit in (*cleanup.expired, *(kept for kept, _ in cleanup.kept)))
        if shared:  # Data that a kept checkpoint needs stays.
            size = f"up to {size}"
        parts.append(f"{counted(len(cleanup.expired), 'checkpoint')} ({size})")
    if leftovers := _leftovers(cleanup):
        parts.append(counted(len(leftovers), "leftover"))
    return " and ".join(parts) or "nothing"


def _json(cleanup: Cleanup) -> dict[str, Any]:
    def brief(commit: Commit) -> dict[str, int]:
        return {"step": commit.step, "sequence": commit.sequence, "size": commit.size}

    return {
        "keep": [{**brief(commit), "reason": reason} for commit, reason in cleanup.kept],
        "delete": [brief(commit) for commit in cleanup.expired],
        "leftovers": _leftovers(cleanup),
        "spared": [{"path": path, "reason": reason} for path, reason in cleanup.spared.items()],
    }


def _print(plan: Cleanup) -> None:
    keep, delete = Styled("keep", "green"), Styled("delete", "red")
    fates = [(commit, keep, reason) for commit, reason in plan.kept]
    fates += [(commit, delete, "") for commit in plan.expired]
    rows: list[list[Text]] = [
        [fate, str(commit.step), local_time(commit.time), format_size(commit.size), reason]
        for commit, fate, reason in sorted(fates, key=lambda row: row[0].sequence)
    ]
    if rows:
        print_table(["", "Step", "Time", "Size", "Why"], rows, align="<><>")
        say()
    rows = [[delete, item["path"], f"{item['files']:,}", item["reason"]] for item in _leftovers(plan)]
    rows += [[keep, path, "", reason] for path, reason in plan.spared.items()]
    if rows:
        print_table(["", "Leftover", "Files", "Why"], rows, align="<<>")
        say()
