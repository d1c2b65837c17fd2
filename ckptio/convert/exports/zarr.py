"""A Zarr v3 group with an array for each tensor."""

import re
from collections.abc import Iterator
from math import prod

from ckptio.convert.exports.layout import ExportFile, ExportLayout, ExportTensor, TensorRange
from ckptio.convert.exports.selection import Selection
from ckptio.errors import AlreadyExistsError
from ckptio.format import zarr
from ckptio.format.dtypes import ITEM_SIZE
from ckptio.format.regions import Shape, intersect, span, whole
from ckptio.store.attempts import final_name
from ckptio.store.run import Run

_CHUNK = re.compile(r"c(\.[0-9]+)*")


def lay_out(selection: Selection) -> ExportLayout:
    """Describe the files in three stages: the chunks, the metadata of arrays and inner groups, and the root's.

    Zarr reads a missing chunk as zeros, so no array gets its metadata until all chunks are durable.
    """
    tensors = selection.tensors("Zarr", flat=False)
    paths = zarr.node_paths(tensors)
    chunk_files: list[ExportFile] = []
    metadata_files: list[ExportFile] = []
    for path, (name, tensor) in zip(paths, tensors.items(), strict=True):
        chunk_shape = zarr.row_chunk(tensor.shape, ITEM_SIZE[tensor.dtype])
        chunk_files += _chunk_files(path, tensor, chunk_shape)
        metadata = zarr.array_json(tensor.dtype, tensor.shape, chunk_shape, {"name": name})
        metadata_files.append(ExportFile(f"{path}/{zarr.METADATA}", [metadata], atomic=False))
    *groups, root = zarr.group_files(paths)
    metadata_files += [ExportFile(group, [zarr.group_json()], atomic=False) for group in groups]
    root_file = ExportFile(root, [zarr.group_json({"step": selection.checkpoint.commit.step})])
    return ExportLayout([chunk_files, metadata_files, [root_file]], len(tensors), tied={})


def _chunk_files(path: str, tensor: ExportTensor, chunk_shape: Shape) -> Iterator[ExportFile]:
    """The chunks of one array. Zarr wants those at its edge padded to the full size."""
    item_size = ITEM_SIZE[tensor.dtype]
    everything = whole(tensor.shape)
    for name, region in zarr.chunks(everything, chunk_shape):
        first, count = span(intersect(region, everything) or region, everything)
        data = TensorRange(tensor, first * item_size, count * item_size)
        padding = bytes((prod(chunk_shape) - count) * item_size)
        yield ExportFile(f"{path}/{name}", [data, padding], atomic=False)


def existing(target: Run) -> list[list[str]]:
    """An earlier export's files, in the order in which to delete them. Nothing else may be in the folder."""
    metadata_files: list[str] = []
    chunk_files: list[str] = []
    folders = [""]
    for folder in folders:  # It grows as the walk goes down, so the root's metadata is found first.
        for item in target.items(folder.rstrip("/")):
            name = final_name(item.name)
            path = folder + item.name
            if item.is_folder and not item.is_link:
                folders.append(f"{path}/")
            elif name == zarr.METADATA:
                metadata_files.append(path)
            elif _CHUNK.fullmatch(name):
                chunk_files.append(path)
            else:
                raise AlreadyExistsError(
                    f"{target.url} holds {path!r}, which is no part of an export. Zarr needs a folder of its own."
                )
    return [metadata_files[:1], metadata_files[1:], chunk_files]
