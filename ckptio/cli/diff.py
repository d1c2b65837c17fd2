"""`ckptio diff`."""

from collections import Counter
from functools import partial
from typing import Annotated, Any

import typer

from ckptio.cli.arguments import Json, Target, open_checkpoint, open_run
from ckptio.cli.differences import Comparison, Difference, compare_tensors, compare_values
from ckptio.cli.exits import ExitCode
from ckptio.cli.output import Styled, counted, print_json, print_table, say
from ckptio.errors import ConfigError, NotFoundError
from ckptio.format.records import Commit
from ckptio.log import log
from ckptio.store.catalog import candidates, nothing_at
from ckptio.store.newest import retrying_if_pruned
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.run import Run

_MARKS = {"added": Styled("+", "green"), "removed": Styled("-", "red"), "changed": Styled("M", "yellow")}


def diff(
    target: Target,
    other: Annotated[
        str | None, typer.Argument(metavar="OTHER", help="A second run, to compare with.", show_default=False)
    ] = None,
    steps: Annotated[
        list[int] | None,
        typer.Option("--step", "-s", min=0, metavar="N", help="Give it twice for two steps."),
    ] = None,
    key: Annotated[
        str, typer.Option("--key", metavar="NAME", help="Compare only what is under this name.")
    ] = "",
    exit_code: Annotated[bool, typer.Option("--exit-code", help="Exit with 7 if they differ.")] = False,
    as_json: Json = False,
) -> None:
    """Compare two checkpoints: their keys, tensors, plain values and data position.

    Tensors are compared bit for bit, however each was sharded or stored.

    Examples:
      ckptio diff run.yaml                         the newest with the one before it
      ckptio diff run.yaml -s 500                  step 500 with the newest
      ckptio diff run.yaml -s 500 -s 900           two steps
      ckptio diff runs/a runs/b --key model        the newest of two runs
      ckptio diff runs/a runs/b -s 500             step 500 of both
    """
    steps = steps or []
    compare = partial(_diff, target, other, steps, key=key.rstrip("/"), exit_code=exit_code, as_json=as_json)
    retrying_if_pruned(compare, is_newest=len(steps) < (2 if other is None else 1))


def _diff(
    target: str, other: str | None, steps: list[int], *, key: str, exit_code: bool, as_json: bool
) -> None:
    before, after = _open(target, other, steps)
    tensors = compare_tensors(before, after, key)
    values = compare_values(before, after, key)
    differences = tensors.differences + values.differences
    if key and not (differences or tensors.equal or values.equal):
        raise NotFoundError(f"Neither {before} nor {after} has {key!r}. `ckptio show` lists the names.")
    if as_json:
        print_json(_json(before, after, differences, tensors.equal))
    else:
        _print(before, after, tensors, values)
    if differences and exit_code:
        raise typer.Exit(ExitCode.DIFFERENT)


def _open(target: str, other: str | None, steps: list[int]) -> tuple[Checkpoint, Checkpoint]:
    """The two checkpoints that the arguments name, as in the examples of `diff`."""
    if len(steps) > 2:
        raise ConfigError(f"--step was given {len(steps)} times, and diff compares two checkpoints.")
    if other is None and not steps:
        return _newest_two(open_run(target))
    before = open_checkpoint(target, steps[0] if steps else None)
    if other is None:
        return before, open_checkpoint(target, steps[1] if len(steps) == 2 else None)
    return before, open_checkpoint(other, steps[-1] if steps else None)


def _newest_two(run: Run) -> tuple[Checkpoint, Checkpoint]:
    newest = []
    for candidate in candidates(run, run.sequences()):
        if not isinstance(candidate, Commit):
            log.warning("%s", candidate)
            continue
        newest.append(Checkpoint(run, candidate))
        if len(newest) == 2:
            # Those that have diverged are offered last, though they are newer.
            before, after = sorted(newest, key=lambda checkpoint: checkpoint.commit.sequence)
            return before, after
    if not newest:
        raise nothing_at(run)
    raise NotFoundError(
        f"Nothing comes before {newest[0]}. Name a second run, or a step, to compare it with."
    )


def _json(
    before: Checkpoint, after: Checkpoint, differences: list[Difference], equal_tensors: int
) -> dict[str, Any]:
    def side(checkpoint: Checkpoint) -> dict[str, Any]:
        return {
            "url": checkpoint.run.url,
            "step": checkpoint.commit.step,
            "sequence": checkpoint.commit.sequence,
        }

    return {
        "before": side(before),
        "after": side(after),
        "equal": not differences,
        "equal_tensors": equal_tensors,
        "differences": [
            {"name": item.name, "kind": item.kind, "change": item.change, **item.details}
            for item in differences
        ],
    }


def _print(before: Checkpoint, after: Checkpoint, tensors: Comparison, values: Comparison) -> None:
    say(Styled("--- ", "red"), str(before))
    say(Styled("+++ ", "green"), str(after))
    say()
    if differences := tensors.differences + values.differences:
        print_table(header=None, rows=[[_MARKS[item.change], item.name, item.text] for item in differences])
        say()
        say(f"Tensors: {_tally(tensors)}. Other values: {_tally(values)}.")
    else:
        say(
            f"No differences in {counted(tensors.equal, 'tensor')} and {counted(values.equal, 'other value')}."
        )


def _tally(comparison: Comparison) -> str:
    """As in "2 added, 1 changed, 40 equal"."""
    counts = Counter(difference.change for difference in comparison.differences)
    parts = [f"{counts[change]:,} {change}" for change in _MARKS if counts[change]]
    return ", ".join([*parts, f"{comparison.equal:,} equal"])
