"""`ckptio ls`."""

from collections import Counter
from typing import Annotated, Any

import typer

from ckptio.cli.arguments import Json, Target, config_of, inventory_of, run_of
from ckptio.cli.output import Styled, Text, counted, local_time, print_json, print_table, say, utc_time
from ckptio.errors import listed
from ckptio.format.records import Commit, Note
from ckptio.log import format_size, log
from ckptio.retention.orphans import Unfinished, unfinished
from ckptio.retention.policy import resume_order
from ckptio.store.inventory import Inventory, with_note
from ckptio.store.run import Run

_METRIC_COLUMNS = 4


def ls(
    target: Target,
    only_unfinished: Annotated[
        bool, typer.Option("--unfinished", help="List only the saves that have no commit.")
    ] = False,
    as_json: Json = False,
) -> None:
    """List the checkpoints of a run in commit order, oldest first.

    A star marks the one that autoresume would take. Only the commits are read: `ckptio verify` checks the
    data. `New` is what the save added to the storage. The JSON has all metrics, and the metadata.

    Examples:
      ckptio ls run.yaml
      ckptio ls s3://bucket/run --json | jq '.[-1].step'
    """
    config = config_of(target)
    run = run_of(config)
    inventory = inventory_of(run)
    for error in inventory.damaged.values():
        log.warning("%s", error)
    if only_unfinished:
        _list_unfinished(run, inventory, as_json)
    else:
        _list_checkpoints(run, inventory, config.autoresume, as_json)


def _list_unfinished(run: Run, inventory: Inventory, as_json: bool) -> None:
    attempts = unfinished(run, inventory)
    if as_json:
        print_json(
            [
                {"step": attempt.step, "attempt": str(attempt), "job": attempt.job, "dead": is_dead}
                for attempt, is_dead in attempts
            ]
        )
    elif attempts:
        _print_unfinished(attempts)
    else:
        say(run.url, " has no unfinished saves.")


def _list_checkpoints(run: Run, inventory: Inventory, autoresume: bool, as_json: bool) -> None:
    all_commits = inventory.annotated
    commits = [commit for commit in all_commits if inventory.is_present(commit)]
    resumed = next(filter(inventory.is_present, resume_order(all_commits)), None) if autoresume else None
    if gone := [commit.step for commit in all_commits if not inventory.is_present(commit)]:
        log.warning("Left out, since a folder of theirs is gone: step %s.", listed(gone))
    if as_json:
        print_json(
            [
                commit_json(commit, inventory.note_on(commit))
                | {"resume": commit == resumed, "abandoned": inventory.is_abandoned(commit)}
                for commit in commits
            ]
        )
        return
    summary = counted(len(commits), "checkpoint")
    if commits:
        _print_commits(inventory, commits, resumed)
        say()
        summary += f", {format_size(sum(map(_written, commits)))},"
    say(f"{summary} in {run.url}.", f" Autoresume takes step {resumed.step} (*)." if resumed else "")
    if commits and (parent := commits[-1].parent):
        say(f"The run began from {parent}.")
    if attempts := unfinished(run, inventory):
        say()
        _print_unfinished(attempts)


def commit_json(commit: Commit, note: Note) -> dict[str, Any]:
    """A commit and the sum of its notes, as `ls --json` and `show --json` print it."""
    return {
        "step": commit.step,
        "sequence": commit.sequence,
        "time": utc_time(commit.time),
        "size": commit.size,
        "written": _written(commit),
        "world_size": commit.world_size,
        "metrics": with_note(commit, note).metrics,
        "blocked": commit.blocked,
        "elapsed": commit.elapsed,
        "rescued": commit.rescued,
        "imported": commit.imported,
        "diverged": commit.diverged,
        "pinned": bool(note.pinned),
        "rollback": commit.rollback,
        "parent": commit.parent and {"url": commit.parent.url, "step": commit.parent.step},
        "metadata": commit.metadata,
        "attempt": commit.attempt,
        "needs": commit.needs,
    }


def _written(commit: Commit) -> int:
    """How many bytes the save added to the storage."""
    return commit.size if commit.written is None else commit.written


def _print_commits(inventory: Inventory, commits: list[Commit], resumed: Commit | None) -> None:
    counts = Counter(name for commit in commits for name in commit.metrics)
    metrics = [name for name, _ in counts.most_common(_METRIC_COLUMNS)]
    rows: list[list[Text]] = []
    for commit in commits:
        cells = [
            "*" if commit == resumed else "",
            str(commit.step),
            local_time(commit.time),
            format_size(commit.size),
            format_size(_written(commit)),
            str(commit.world_size),
            *(f"{float(commit.metrics[name]):.5g}" if name in commit.metrics else "" for name in metrics),
            _remarks(inventory, commit, metrics),
        ]
        style = "dim" if inventory.is_abandoned(commit) else ""
        if commit == resumed:
            style = "green"
        rows.append([Styled(cell, style) for cell in cells])
    header = ["", "Step", "Time", "Size", "New", "Ranks", *metrics, ""]
    print_table(header, rows, align="<><>>>" + ">" * len(metrics))


def _remarks(inventory: Inventory, commit: Commit, shown_metrics: list[str]) -> str:
    hidden_metrics = len(commit.metrics.keys() - shown_metrics)
    remarks = {
        "pinned": inventory.note_on(commit).pinned,
        "abandoned": inventory.is_abandoned(commit),
        "rolled back to": commit.rollback and not inventory.is_abandoned(commit),
        "rescued": commit.rescued,
        "imported": commit.imported,
        "diverged (NaN or inf)": commit.diverged,
        counted(hidden_metrics, "more metric"): hidden_metrics > 0,
    }
    return ", ".join(remark for remark, applies in remarks.items() if applies)


def _print_unfinished(attempts: list[Unfinished]) -> None:
    dead = Styled("dead; `ckptio gc` deletes it", "yellow")
    maybe_alive = "being written, or its writer was stopped"
    rows: list[list[Text]] = [
        [str(attempt.step), str(attempt), dead if is_dead else maybe_alive] for attempt, is_dead in attempts
    ]
    print_table(["Step", "Unfinished save", ""], rows, align=">")
