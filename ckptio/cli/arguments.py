"""The parameters that commands share, and opening the run or the checkpoint that they name."""

import os
from typing import Annotated

import typer

from ckptio.config import Config, read_yaml
from ckptio.errors import ConfigError
from ckptio.store.catalog import find
from ckptio.store.checkpoint import Checkpoint
from ckptio.store.run import Run

Target = Annotated[
    str, typer.Argument(metavar="RUN", help="The run's path or URL, or its YAML file.", show_default=False)
]
Step = Annotated[
    int | None,
    typer.Option("--step", "-s", min=0, metavar="N", help="The checkpoint of this step, not the newest."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def is_yaml(target: str) -> bool:
    return target.lower().endswith((".yaml", ".yml")) and "://" not in target and not os.path.isdir(target)


def options_of(target: str) -> Config:
    """The options in a YAML file, or the default ones with this URL."""
    if not is_yaml(target):
        return Config.of({"url": target})
    options = read_yaml(target)
    try:
        return Config.of(options)
    except ConfigError as error:
        raise ConfigError(f"{target}: {error}") from None


def run_of(config: Config) -> Run:
    return Run(config.url, config.storage_options, config.timeout)


def open_run(target: str) -> Run:
    return run_of(options_of(target))


def open_checkpoint(target: str, step: int | None) -> Checkpoint:
    """The newest checkpoint, or the newest of `step`."""
    run = open_run(target)
    return Checkpoint(run, find(run, step))
