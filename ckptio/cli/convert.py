"""`ckptio export` and `ckptio import`."""

import re
import time
from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated, Any

import typer

from ckptio.backends.locations import same_server
from ckptio.cli.arguments import Json, Step, Target, config_of, run_of, with_checkpoint
from ckptio.cli.output import Styled, counted, print_json, say
from ckptio.config import Config
from ckptio.convert.exports.export import ExportResult
from ckptio.convert.exports.export import export as export_checkpoint
from ckptio.errors import ConfigError, NotFoundError, listed
from ckptio.log import format_size
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.run import Run

_SIZE = re.compile(
    r"\s*(?P<number>[0-9]{1,15}(?:\.[0-9]{1,9})?)\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?\s*", re.IGNORECASE
)


class FormatChoice(StrEnum):
    """The values of `--format`."""

    safetensors = "safetensors"
    torch = "torch"
    zarr = "zarr"


def export(
    target: Target,
    destination: Annotated[
        str,
        typer.Argument(
            metavar="DEST", help="The file or folder to write: a path or a URL.", show_default=False
        ),
    ],
    format: Annotated[
        FormatChoice | None,
        typer.Option(
            "--format", "-f", help="By default DEST's suffix decides, and a folder gets safetensors."
        ),
    ] = None,
    step: Step = None,
    key: Annotated[
        str | None,
        typer.Option(
            "--key",
            "-k",
            metavar="NAME",
            help="The entry to export. By default the model for safetensors, else all.",
        ),
    ] = None,
    rank: Annotated[
        int | None,
        typer.Option("--rank", min=0, metavar="N", help="Where values differed by rank, take this rank's."),
    ] = None,
    shard_size: Annotated[
        str, typer.Option("--shard-size", metavar="SIZE", help="The most tensor data in a safetensors shard.")
    ] = "5GB",
    untie: Annotated[
        bool, typer.Option("--untie", help="Give each name of a tied tensor its own copy in safetensors.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="First delete an earlier export at DEST.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a checkpoint as safetensors, a torch.save file or Zarr arrays.

    Tensors come out whole, however they were sharded, and need not fit in memory. A safetensors folder has the
    Hugging Face layout; its other files, such as config.json, stay as they are.

    Examples:
      ckptio export run.yaml my-model/
      ckptio export runs/first s3://bucket/ema.safetensors --key ema --step 500
      ckptio export runs/first everything.pt
    """
    started = time.monotonic()
    config = config_of(target)

    def export_one(checkpoint: Checkpoint) -> None:
        result = export_checkpoint(
            checkpoint,
            destination,
            format.value if format else None,
            key=key,
            rank=rank,
            shard_size=_parse_shard_size(shard_size),
            untie=untie,
            overwrite=overwrite,
            storage_options=_options_for(destination, config),
        )
        _report_export(result, checkpoint.commit.step, time.monotonic() - started, as_json)

    with_checkpoint(run_of(config), step, export_one)


def _report_export(result: ExportResult, step: int, elapsed: float, as_json: bool) -> None:
    layout = result.layout
    size = sum(file.size for file in layout.files)
    if as_json:
        print_json(
            {
                "url": result.url,
                "format": result.format,
                "step": step,
                "key": result.key,
                "tensors": layout.tensor_count,
                "tied": layout.tied,
                "files": [file.path for file in layout.files],
                "size": size,
                "elapsed": elapsed,
            }
        )
        return
    what = f"{result.key!r} of step {step}" if result.key else f"step {step}"
    tensors = counted(layout.tensor_count, "tensor")
    say(
        f"Exported {what} to ",
        Styled(result.url, "bold"),
        f": {tensors}, {format_size(size)} in {counted(len(layout.files), 'file')}, {elapsed:.2f} s.",
    )
    if layout.tied:
        ties = (f"{alias} as {kept}" for alias, kept in layout.tied.items())
        say(f"Tied, and stored once: {listed(ties, 4)}.")


def import_(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A torch.save file, a safetensors file or folder, or a DCP folder: a path or a URL.",
            show_default=False,
        ),
    ],
    target: Target,
    step: Annotated[
        int,
        typer.Option("--step", "-s", min=0, max=(1 << 63) - 1, metavar="N", help="The step that it gets."),
    ] = 0,
    key: Annotated[
        str | None,
        typer.Option(
            "--key", "-k", metavar="NAME", help="Put it all under this entry. Bare weights go under `model`."
        ),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option("--skip", metavar="KEY", help="Leave out a key of the source. May be repeated."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Make another tool's checkpoint the first checkpoint of a new run.

    Nothing in the source is executed, and it need not fit in memory.

    Examples:
      ckptio import gpt2/ runs/gpt2
      ckptio import old/last.pt run.yaml --step 12000
    """
    from ckptio.convert.foreign.detect import FORMATS, open_foreign
    from ckptio.convert.importing import import_foreign

    config = config_of(target)
    run = run_of(config)
    options = _options_for(source, config)
    source_run = Run(source, options, config.timeout)
    foreign = open_foreign(source_run, source, options)
    if foreign is None:
        if source_run.sequences():
            raise ConfigError(f"{source_run.url} is a ckptio run already. Copy it with `ckptio cp`.")
        raise NotFoundError(f"There is nothing to import at {source_run.url}. Give {FORMATS}.")
    commit = import_foreign(foreign, run, config.writer(), step, key, skip or ())
    _report_import(Checkpoint(run, commit), str(foreign), as_json)


def _report_import(checkpoint: Checkpoint, source: str, as_json: bool) -> None:
    run = checkpoint.run
    commit = checkpoint.commit
    if as_json:
        print_json(
            {
                "url": run.url,
                "source": source,
                "step": commit.step,
                "entries": list(checkpoint.paths),
                "tensors": len(checkpoint.tensors),
                "size": commit.size,
                "elapsed": commit.elapsed,
            }
        )
        return
    say(
        f"Imported {listed(map(repr, checkpoint.paths))} as step {commit.step} of ",
        Styled(run.url, "bold"),
        f": {counted(len(checkpoint.tensors), 'tensor')}, {format_size(commit.size)}, {commit.elapsed:.2f} s.",
    )


def _options_for(url: str, config: Config) -> Mapping[str, Any]:
    """The `storage_options` for the other end. The run's hold its credentials, which go to no other server."""
    return config.storage_options if same_server(url, config.url) else {}


def _parse_shard_size(text: str) -> int:
    if match := _SIZE.fullmatch(text):
        power = "bkmgt".index((match["prefix"] or "b").lower())
        base = 1024 if match["binary"] else 1000
        if size := int(float(match["number"]) * base**power):
            return size
    raise ConfigError(f"--shard-size must be a size above zero, such as 500MB or 2GiB, not {text!r}.")
