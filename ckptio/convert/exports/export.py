"""Choose what to export and where, see that the place is free, and write."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from ckptio.backends.locations import split_file
from ckptio.convert.exports import safetensors, zarr
from ckptio.convert.exports.files import ExportWriter, delete
from ckptio.convert.exports.folder import ExportFolder
from ckptio.convert.exports.layout import ExportLayout
from ckptio.convert.exports.options import ExportOptions, Format
from ckptio.convert.exports.selection import Selection, only_module
from ckptio.errors import AlreadyExistsError, ConfigError, NotFoundError, listed
from ckptio.format.names import parse_attempt
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.run import Run
from ckptio.threads import within

_SUFFIXES: dict[str, Format] = {
    ".safetensors": "safetensors",
    ".zarr": "zarr",
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt"), "torch"),
}


class Destination(NamedTuple):
    """Where an export goes, and in what format."""

    format: Format
    folder: ExportFolder
    file: str | None
    """The name of the only file, or `None` if the format chooses the names in the folder."""

    @property
    def url(self) -> str:
        return self.folder.where(self.file) if self.file else self.folder.url

    @classmethod
    def resolve(
        cls, url: str, format: Format | None, storage_options: Mapping[str, Any] | None, timeout: float
    ) -> Self:
        """Settle the format, and whether `url` is a file or a folder."""
        as_folder = ExportFolder(url, storage_options, timeout)
        if any(map(parse_attempt, as_folder.url.split("/"))):
            raise ConfigError(
                f"{as_folder.url} is inside a checkpoint, whose files must not change. Choose another place."
            )
        parent, name = split_file(url)
        implied = next(
            (implied for suffix, implied in _SUFFIXES.items() if name.lower().endswith(suffix)), None
        )
        if format and implied and format != implied:
            raise ConfigError(
                f"{name!r} is a name for the format {implied}, not {format}. Change one of the two."
            )
        format = format or implied or "safetensors"
        is_file = format == "torch" or implied == "safetensors"
        if not is_file:
            return cls(format, as_folder, file=None)
        if url.endswith("/") or name in ("", ".", ".."):
            raise ConfigError(f"{as_folder.url} is a folder. Give a file's name, such as model.pt.")
        return cls(format, ExportFolder(parent, storage_options, timeout), file=name)


def write_export(
    checkpoints: Sequence[Checkpoint], target: Destination, options: ExportOptions, shows_progress: bool
) -> tuple[Selection, ExportLayout]:
    """Write one checkpoint in another format, or the average of several, of which the first is the newest."""
    key = options.key
    if key is None and target.format == "safetensors":
        key = only_module(checkpoints[0])
    selection = Selection(checkpoints, key, options.rank, options.dtype)
    layout = _lay_out(selection, target, options)
    writer = ExportWriter(checkpoints, target.folder, shows_progress)

    # A file such as model.safetensors is also a part of what an export to its folder writes or replaces.
    needs_folder = target.file is None or safetensors.is_weights_file(target.file)
    with target.folder.reserved(None if needs_folder else target.file):
        earlier_stages = _earlier_export(target)
        earlier_files = [path for stage in earlier_stages for path in stage]
        if earlier_files and not options.overwrite:
            raise AlreadyExistsError(
                f"{target.folder.url} already has {listed(map(repr, earlier_files), 3)}. Choose another place, "
                "or pass --overwrite."
            )
        if earlier_files:
            writer.try_casts(layout)  # A dtype that is too narrow must not cost the earlier export.
            delete(target.folder, earlier_stages)
        writer.write(layout)
    return selection, layout


def _lay_out(selection: Selection, target: Destination, options: ExportOptions) -> ExportLayout:
    if target.format == "safetensors":
        return safetensors.lay_out(selection, target.file, options.shard_size, options.untie)
    if target.format == "zarr":
        return zarr.lay_out(selection)
    from ckptio.convert.exports import torch_file  # The other formats need no torch.

    assert target.file is not None
    return torch_file.lay_out(selection, target.file)


def _earlier_export(target: Destination) -> list[list[str]]:
    """The files that this export would replace, in the stages in which to delete them."""
    if target.file is not None:
        return [[target.file]] if _exists(target.folder, target.file) else []
    if target.format == "zarr":
        return zarr.existing(target.folder)
    return safetensors.existing(target.folder)


def _exists(folder: Run, name: str) -> bool:
    try:
        within(folder.timeout, f"Reading {folder.where(name)}", lambda: folder.backend.size(name))
    except NotFoundError:
        return False
    return True
