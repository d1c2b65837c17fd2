"""`ckptio export` and `ckptio import`."""

from collections.abc import Mapping
from dataclasses import asdict
from enum import StrEnum
from typing import Annotated, Any

import typer

from ckptio.backends.locations import same_server
from ckptio.cli.arguments import Json, Step, Target, config_of, run_of
from ckptio.cli.output import Styled, counted, print_json, say
from ckptio.config import Config
from ckptio.errors import ConfigError, NotFoundError, listed
from ckptio.log import format_size, log
from ckptio.standalone_export import ExportResult
from ckptio.standalone_export import export as export_checkpoint
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.run import Run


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
    dtype: Annotated[
        str | None,
        typer.Option(
            "--dtype", metavar="TYPE", help="Cast floating-point tensors, as to bfloat16 or float16."
        ),
    ] = None,
    average_last: Annotated[
        int | None,
        typer.Option(
            "--average-last",
            metavar="N",
            help="Average the floating-point tensors of the last N checkpoints.",
        ),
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
      ckptio export runs/first averaged/ --average-last 5 --dtype bf16
      ckptio export runs/first everything.pt
    """
    config = config_of(target)
    result = export_checkpoint(
        config.url,
        destination,
        format=format.value if format else None,
        step=step,
        key=key,
        rank=rank,
        dtype=dtype,
        average_last=average_last,
        shard_size=shard_size,
        untie=untie,
        overwrite=overwrite,
        progress=True,
        storage_options=config.storage_options,
        timeout=config.timeout,
    )
    for warning in result.warnings:
        log.warning("%s", warning)
    if as_json:
        print_json(asdict(result))
    else:
        _report_export(result)


def _report_export(result: ExportResult) -> None:
    what = f"step {result.step}"
    if len(result.averaged_steps) > 1:
        what = f"the average of steps {', '.join(map(str, result.averaged_steps))}"
    if result.key:
        what = f"{result.key!r} of {what}"
    if result.dtype:
        what += f" as {result.dtype}"
    tensors = counted(result.tensors, "tensor")
    files = counted(len(result.files), "file")
    say(
        f"Exported {what} to ",
        Styled(result.url, "bold"),
        f": {tensors}, {format_size(result.size)} in {files}, {result.elapsed:.2f} s.",
    )
    if result.tied:
        ties = (f"{alias} as {kept}" for alias, kept in result.tied.items())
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
