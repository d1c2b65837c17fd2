"""`export`, for handing a checkpoint to other tools."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ckptio.backends.locations import same_server
from ckptio.config import Config
from ckptio.convert.exports.export import Destination, write_export
from ckptio.convert.exports.history import last_commits
from ckptio.convert.exports.options import ExportOptions, Format
from ckptio.errors import ConfigError
from ckptio.saving.arguments import check_step
from ckptio.store.catalog import find
from ckptio.store.newest import retrying_if_pruned
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.run import DEFAULT_TIMEOUT, Run

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class ExportResult:
    """What an export wrote.

    Attributes:
        url: The file or folder, without credentials.
        format: `safetensors`, `torch` or `zarr`.
        step: The checkpoint's step. For an average, that of the newest.
        averaged_steps: The steps that were averaged, oldest first. Empty without `average_last`.
        key: The entry that was exported, or `None` for all.
        dtype: The name of the type that floating-point tensors were cast to, if any.
        tensors: How many tensors were stored.
        tied: For each name that has no bytes of its own, the name that has them.
        files: The files' paths within their folder.
        size: Their bytes.
        elapsed: Seconds that the export took.
        warnings: Sentences for the user, such as one that names the values that the format cannot hold.
    """

    url: str
    format: Format
    step: int
    averaged_steps: list[int]
    key: str | None
    dtype: str | None
    tensors: int
    tied: dict[str, str]
    files: list[str]
    size: int
    elapsed: float
    warnings: list[str]


def export(
    url: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    format: Format | None = None,
    step: int | None = None,
    key: str | None = None,
    rank: int | None = None,
    dtype: "str | torch.dtype | None" = None,
    average_last: int | None = None,
    shard_size: int | str = "5GB",
    untie: bool = False,
    overwrite: bool = False,
    progress: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    destination_storage_options: Mapping[str, Any] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> ExportResult:
    """Write a checkpoint as safetensors, a `torch.save` file or Zarr arrays, as `ckptio export` does.

    Tensors come out whole, however they were sharded, and need not fit in memory. In a job, call it on one rank,
    from any thread: it waits for no other rank, and leaves the random state and torch's settings alone. An export
    that fails removes what it wrote.

    Args:
        url: The run's folder: a path, or a URL such as `s3://bucket/run`.
        destination: The file or folder to write: a path or a URL.
        format: By default the destination's suffix decides, and a folder gets safetensors.
        step: The checkpoint to take. By default it is the newest that has not diverged.
        key: The entry to export, or a part of one. By default the only module for safetensors, and else all.
        rank: Where values differed by rank, take this rank's.
        dtype: Cast floating-point tensors to this type, such as `torch.bfloat16`, "bfloat16" or "bf16".
        average_last: Average the floating-point tensors of this many checkpoints of the current branch, ending
            with `step`. Other values are those of the newest.
        shard_size: The most tensor data in a safetensors shard: bytes, or a size such as "500MB".
        untie: Give each name of a tied tensor its own copy in safetensors.
        overwrite: First delete an earlier export at `destination`.
        progress: Show a bar, if stderr is a terminal.
        storage_options: For the fsspec file system of `url`.
        destination_storage_options: For that of `destination`. By default `storage_options` if both are on the
            same server, and else none.
        timeout: Seconds to wait for a storage that makes no progress.

    Returns:
        What was written, and from which steps.

    Raises:
        ConfigError: An argument is wrong, the format cannot hold a tensor, or a finite value is too large for
            `dtype`.
        NotFoundError: There is no checkpoint at `url`, none of `step`, nothing under `key`, or fewer than
            `average_last`. Or a checkpoint that no other can stand in for was deleted while it was being read.
        StateMismatchError: The checkpoints to average differ in their tensors' names or shapes.
        AlreadyExistsError: The destination has an export, or another is being written there.
        CorruptError: A checkpoint is damaged.
        StorageError: The storage failed.
    """
    started = time.monotonic()
    step = None if step is None else check_step(step)
    options = ExportOptions.checked(
        format=format,
        key=key,
        rank=rank,
        dtype=dtype,
        average_last=average_last,
        shard_size=shard_size,
        untie=untie,
        overwrite=overwrite,
    )
    source = Config.of({"url": url, "storage_options": storage_options, "timeout": timeout})
    run = Run(source.url, source.storage_options, source.timeout)
    target = _open_destination(destination, destination_storage_options, options.format, source)

    def export_once() -> ExportResult:
        commits = last_commits(run, options.average_last, step) if options.average_last else [find(run, step)]
        checkpoints = [Checkpoint(run, commit) for commit in commits]
        selection, layout = write_export(checkpoints, target, options, progress)
        return ExportResult(
            url=target.url,
            format=target.format,
            step=commits[0].step,
            averaged_steps=[commit.step for commit in reversed(commits)] if options.average_last else [],
            key=selection.key,
            dtype=options.dtype,
            tensors=layout.tensor_count,
            tied=layout.tied,
            files=[file.path for file in layout.files],
            size=sum(file.size for file in layout.files),
            elapsed=time.monotonic() - started,
            warnings=selection.warnings,
        )

    # The oldest checkpoint of an average is the next to be pruned, so a second try would fare no better.
    return retrying_if_pruned(export_once, is_newest=step is None and options.average_last in (None, 1))


def _open_destination(
    url: object, storage_options: Mapping[str, Any] | None, format: Format | None, source: Config
) -> Destination:
    try:
        config = Config.of({"url": "" if url is None else url, "storage_options": storage_options})
    except ConfigError as error:
        raise ConfigError(f"The destination is wrong. {error}") from None
    # The run's options hold its credentials, which go to no other server.
    inherits = storage_options is None and same_server(config.url, source.url)
    settings = source.storage_options if inherits else config.storage_options
    return Destination.resolve(config.url, format, settings, source.timeout)
