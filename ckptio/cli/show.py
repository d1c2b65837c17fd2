"""`ckptio show`."""

import json
from dataclasses import asdict
from difflib import get_close_matches
from functools import partial
from typing import Annotated, Any

import typer

from ckptio.cli import contents
from ckptio.cli.arguments import Json, Step, Target, open_run, with_checkpoint
from ckptio.cli.contents import OPAQUE, Variant, is_under
from ckptio.cli.ls import commit_json
from ckptio.cli.output import Styled, Text, counted, local_time, print_json, print_table, say
from ckptio.cli.statistics import Statistics, measure
from ckptio.cli.tree import NameTree
from ckptio.errors import NotFoundError, listed
from ckptio.format.records import Copy
from ckptio.log import format_size
from ckptio.progress import progress
from ckptio.store.inventory import with_note
from ckptio.store.notes import note_on
from ckptio.store.read.checkpoint import Checkpoint

_WIDEST_METADATA = 100
"""Characters of each value. The JSON has all."""

_Figures = dict[str, list[Statistics | None]]
"""By a tensor's name: the statistics of each of its copies."""


def show(
    target: Target,
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME", help="An entry, a tensor, or the start of a name.", show_default=False
        ),
    ] = "",
    step: Step = None,
    depth: Annotated[
        int | None, typer.Option("--depth", "-d", min=1, metavar="N", help="Fold the tree below N levels.")
    ] = None,
    stats: Annotated[
        bool, typer.Option("--stats", help="Read the tensors, and list the statistics of each.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show the tree of a checkpoint's entries, with shapes, dtypes and sharding.

    A name is a path of keys with slashes between. Given a tensor's name, it reads the tensor and shows its
    statistics, with the counts of NaN and Inf.

    Examples:
      ckptio show run.yaml --depth 1
      ckptio show run.yaml model/head.weight --step 500
      ckptio show s3://bucket/run optimizer --stats
    """
    show_one = partial(_show, name=name.rstrip("/"), depth=depth, stats=stats, as_json=as_json)
    with_checkpoint(open_run(target), step, show_one)


def _show(checkpoint: Checkpoint, *, name: str, depth: int | None, stats: bool, as_json: bool) -> None:
    tensors, values = _select(checkpoint, name)
    figures = _measure(checkpoint, tensors) if stats or name in tensors else {}
    if as_json:
        print_json(_json(checkpoint, name, tensors, values, figures))
        return
    _print_heading(checkpoint)
    if name in tensors:
        _print_tensor(name, tensors[name], figures[name])
    elif stats:
        _print_statistics(tensors, figures)
    else:
        NameTree(checkpoint, tensors, values).print(name, depth)


def _select(checkpoint: Checkpoint, prefix: str) -> tuple[dict[str, list[Copy]], dict[str, list[Variant]]]:
    """What lies under a name. If nothing does, what begins with it, as `model/blocks.0` does."""
    values: dict[str, list[Variant]] = {}
    for key, entry in checkpoint.entries.items():
        if is_under(prefix, key) or (is_under(key, prefix) and entry.kind not in OPAQUE):
            values |= contents.plain_values(checkpoint, key)
    known = [*checkpoint.entries, *checkpoint.tensors, *values]
    selected = {name for name in known if is_under(name, prefix)}
    if not selected:
        selected = {name for name in known if name.startswith(f"{prefix}.")}
    if prefix and not selected:
        raise NotFoundError(f"There is no {prefix!r} in {checkpoint}. {_suggest(checkpoint, prefix, known)}")
    return (
        {name: checkpoint.copies(name) for name in checkpoint.tensors if name in selected},
        {name: variants for name, variants in values.items() if name in selected},
    )


def _suggest(checkpoint: Checkpoint, wrong: str, known: list[str]) -> str:
    near = [name for name in known if name.endswith(f"/{wrong}")] or get_close_matches(wrong, known, n=1)
    if near:
        return f"Did you mean {near[0]!r}?"
    return f"Its entries are {listed(map(repr, checkpoint.paths))}."


def _measure(checkpoint: Checkpoint, tensors: dict[str, list[Copy]]) -> _Figures:
    wanted = [(name, copy) for name, copies in tensors.items() for copy in copies]
    with progress("Reading", sum(copy.size for _, copy in wanted)) as advance:
        results = iter(measure(checkpoint, wanted, advance))
    return {name: [next(results) for _ in copies] for name, copies in tensors.items()}


def _json(
    checkpoint: Checkpoint,
    prefix: str,
    tensors: dict[str, list[Copy]],
    values: dict[str, list[Variant]],
    figures: _Figures,
) -> dict[str, Any]:
    described = []
    for name, copies in tensors.items():
        for index, copy in enumerate(copies):
            tensor = {"name": name, **contents.tensor_json(copy)}
            if figures:
                measured = figures[name][index]
                tensor["statistics"] = (
                    None if measured is None else asdict(measured) | {"norm": measured.norm}
                )
            described.append(tensor)
    return commit_json(checkpoint.commit, note_on(checkpoint.run, checkpoint.commit.attempt)) | {
        "nodes": checkpoint.index.nodes,
        "entries": [
            {"name": name, "kind": contents.kind_of(checkpoint, name)}
            for name in checkpoint.paths
            if is_under(name, prefix) or is_under(prefix, name)
        ],
        "tensors": described,
        "values": [
            {"name": name, **variant}
            for name, variants in values.items()
            for variant in contents.values_json(variants, name)
        ],
    }


def _print_heading(checkpoint: Checkpoint) -> None:
    note = note_on(checkpoint.run, checkpoint.commit.attempt)
    commit = with_note(checkpoint.commit, note)
    say(Styled(f"Step {commit.step}", "bold"), f" of {checkpoint.run.url}", ", pinned" if note.pinned else "")
    say(
        f"{format_size(commit.size)} in {counted(len(checkpoint.tensors), 'tensor')}, saved ",
        f"{local_time(commit.time)} by {counted(commit.world_size, 'rank')} on ",
        counted(len(commit.manifests), "node"),
    )
    if commit.metrics:
        say(", ".join(f"{name} {float(value):.5g}" for name, value in commit.metrics.items()))
    if commit.parent:
        say(f"The run began from {commit.parent}.")
    for key, value in commit.metadata.items():
        text = json.dumps(value, ensure_ascii=False)
        say(f"{key}: ", text if len(text) <= _WIDEST_METADATA else f"{text[:_WIDEST_METADATA]}...")
    say()


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.6g}"


def _alarming(count: int) -> Styled:
    return Styled(f"{count:,}", "bold red" if count else "")


def _print_tensor(name: str, copies: list[Copy], figures: list[Statistics | None]) -> None:
    for index, (copy, measured) in enumerate(zip(copies, figures, strict=True)):
        if index:
            say()
        say(Styled(name, "bold"), f" on {contents.describe_ranks(copy.ranks)}" if len(copies) > 1 else "")
        rows: list[list[Text]] = [
            ["  type", contents.describe_type([copy])],
            ["  size", format_size(copy.size)],
            [
                "  written by" if len(copy.shards) == 1 else "  written in",
                contents.describe_sharding([copy]) or "-",
            ],
        ]
        if measured is None:
            rows.append(["  values", "only bits, so there are no statistics"])
        else:
            rows += [
                [f"  {key}", _number(getattr(measured, key))] for key in ("min", "max", "mean", "std", "norm")
            ]
            rows += [
                ["  zeros", f"{measured.zeros:,}"],
                ["  NaN", _alarming(measured.nan)],
                ["  Inf", _alarming(measured.inf)],
            ]
        print_table(header=None, rows=rows)


def _print_statistics(tensors: dict[str, list[Copy]], figures: _Figures) -> None:
    rows: list[list[Text]] = []
    for name, copies in tensors.items():
        for copy, measured in zip(copies, figures[name], strict=True):
            label = f"{name} ({contents.describe_ranks(copy.ranks)})" if len(copies) > 1 else name
            row: list[Text] = [label, contents.describe_type([copy])]
            if measured:
                row += map(_number, (measured.min, measured.max, measured.mean, measured.std))
                row += [_alarming(measured.nan), _alarming(measured.inf)]
            rows.append(row)
    print_table(["Tensor", "Type", "Min", "Max", "Mean", "Std", "NaN", "Inf"], rows, align="<<>>>>>>")
    bad = [
        name
        for name, each in figures.items()
        if any(measured and measured.nan + measured.inf for measured in each)
    ]
    say()
    if bad:
        say(
            Styled(f"NaN or Inf in {len(bad):,} of {counted(len(tensors), 'tensor')}: ", "red"),
            listed(bad),
            ".",
        )
    else:
        say(f"No NaN or Inf in {counted(len(tensors), 'tensor')}.")
