"""`ckptio state`."""

from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import asdict

from ckptio.cli.arguments import Json, Step, Target, open_run, with_checkpoint
from ckptio.cli.contents import LOADERS, kind_of, positions, rank_ranges
from ckptio.cli.output import Styled, counted, print_json, print_table, say
from ckptio.format.position import LoaderProgress
from ckptio.store.read.checkpoint import Checkpoint


class _OtherEntry(NamedTuple):
    """An entry that is no loader. The fields are the keys of its JSON."""

    key: str
    kind: str
    per_rank: bool


def state(target: Target, step: Step = None, as_json: Json = False) -> None:
    """Show where each data loader stands, and what else a resume would restore.

    Epochs count from 0. Samples are those of the epoch: over all ranks where the ranks share one order
    (streaming, distributed), and otherwise for each of the row's ranks.

    Examples:
      ckptio state run.yaml
      ckptio state s3://bucket/run --step 500 --json
    """
    with_checkpoint(open_run(target), step, partial(_show_state, as_json=as_json))


def _show_state(checkpoint: Checkpoint, *, as_json: bool) -> None:
    loaders: list[tuple[str, LoaderProgress]] = []
    others: list[_OtherEntry] = []
    for name in checkpoint.paths:
        kind = kind_of(checkpoint, name)
        if kind in LOADERS:
            loaders += positions(checkpoint, name)
        else:
            per_rank = name in checkpoint.entries and len(checkpoint.entries[name].groups) > 1
            others.append(_OtherEntry(name, kind, per_rank))
    if as_json:
        print_json(_json(checkpoint, loaders, others))
    else:
        _print(checkpoint, loaders, others)


def _json(
    checkpoint: Checkpoint, loaders: list[tuple[str, LoaderProgress]], others: list[_OtherEntry]
) -> dict[str, Any]:
    return {
        "step": checkpoint.commit.step,
        "world_size": checkpoint.commit.world_size,
        "loaders": [
            {"key": name, "path": checkpoint.paths.get(name, name.split("/", 1)), **asdict(row)}
            for name, row in loaders
        ],
        "entries": [entry._asdict() for entry in others],
    }


def _print(
    checkpoint: Checkpoint, loaders: list[tuple[str, LoaderProgress]], others: list[_OtherEntry]
) -> None:
    commit = checkpoint.commit
    say(
        Styled(f"Step {commit.step}", "bold"),
        f" of {checkpoint.run.url}, {counted(commit.world_size, 'rank')}",
    )
    say()
    if loaders:
        header = ["Loader", "Kind", "Ranks", "Epoch", "Batches", "Samples", "Progress"]
        print_table(header, [_cells(name, row, commit.world_size) for name, row in loaders], align="<<<>>>>")
    else:
        say("It holds no loader. To save one, put ckptio.resumable(loader) in the state.")
    say()
    rows = [[entry.key, entry.kind, "differs by rank" if entry.per_rank else ""] for entry in others]
    print_table(["Also restored", "Kind", ""], rows)


def _cells(name: str, row: LoaderProgress, world_size: int) -> list[str]:
    ranks = "all" if len(row.ranks) == world_size else ",".join(rank_ranges(row.ranks))
    samples = f"{row.samples:,}" if row.total is None else f"{row.samples:,} of {row.total:,}"
    progress = "" if row.progress is None else f"{row.progress:.1%}"
    batches = f"{row.batches:,} + {row.skip:,} to skip" if row.skip else f"{row.batches:,}"
    return [name, row.kind, ranks, str(row.epoch), batches, samples, progress]
