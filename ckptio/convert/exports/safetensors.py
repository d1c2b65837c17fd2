"""safetensors, in the Hugging Face layout: one file, or numbered shards and an index."""

import json
from typing import Any

import msgspec

from ckptio.convert.exports.layout import ExportFile, ExportLayout, ExportTensor, TensorRange
from ckptio.convert.exports.selection import Selection
from ckptio.errors import ConfigError
from ckptio.format import safetensors
from ckptio.format.dtypes import ITEM_SIZE
from ckptio.store.run import Run


def is_weights_file(name: str) -> bool:
    """Whether transformers would take a file in a folder for the model's weights, or for a part of them."""
    shard = safetensors.SHARD.fullmatch(name)
    return name in (safetensors.SINGLE, safetensors.INDEX) or bool(shard and shard[1] == "model")


def existing(target: Run) -> list[list[str]]:
    """An earlier export's files, in the order in which to delete them.

    The index comes first: once it is gone, no reader takes what is left for a model.
    """
    names = {item.name for item in target.items() if is_weights_file(item.name)}
    return [sorted(names & {safetensors.INDEX}), sorted(names - {safetensors.INDEX})]


def lay_out(selection: Selection, name: str | None, shard_size: int, untie: bool) -> ExportLayout:
    """Describe the files of a folder, or with a `name`, that one file."""
    tensors, tied = _choose_tensors(selection, untie)
    shards = [tensors] if name else _split_into_shards(tensors, shard_size)
    if len(shards) == 1:
        return ExportLayout([[_file(name or safetensors.SINGLE, tensors, tied)]], len(tensors), tied)
    files = [
        _file(safetensors.shard_name(number, len(shards)), shard, tied)
        for number, shard in enumerate(shards, start=1)
    ]
    index = {
        "metadata": {"total_size": sum(tensor.size for tensor in tensors.values())},
        "weight_map": {key: file.path for file, shard in zip(files, shards, strict=True) for key in shard},
    }
    text = json.dumps(index, indent=2, sort_keys=True) + "\n"
    return ExportLayout([files, [ExportFile(safetensors.INDEX, [text.encode()])]], len(tensors), tied)


def _choose_tensors(selection: Selection, untie: bool) -> tuple[dict[str, ExportTensor], dict[str, str]]:
    """The tensors to store, and for each key that is left out, the stored key that it is tied to.

    Of tied tensors the first is stored, as transformers does. The file's metadata names the others.
    """
    tensors: dict[str, ExportTensor] = {}
    tied: dict[str, str] = {}
    first_keys: dict[object, str] = {}
    for key, tensor in selection.tensors("safetensors", flat=True).items():
        dtype = tensor.dtype
        if dtype not in safetensors.CODES or (dtype == safetensors.PAIRED and not tensor.shape):
            raise ConfigError(
                f"{tensor.name!r} is {dtype}, which safetensors cannot hold. Use --format torch."
            )
        if key == safetensors.METADATA:
            raise ConfigError(f"safetensors keeps the name {key!r} for itself. Use --format torch.")
        first_key = first_keys.setdefault(tensor.sources[0].identity(selection.checkpoint), key)
        if first_key == key or untie or key == "format":  # The metadata has its own use for "format".
            tensors[key] = tensor
        else:
            tied[key] = first_key
    return tensors, tied


def _split_into_shards(tensors: dict[str, ExportTensor], shard_size: int) -> list[dict[str, ExportTensor]]:
    shards: list[dict[str, ExportTensor]] = [{}]
    used = 0
    for key, tensor in tensors.items():
        if shards[-1] and used + tensor.size > shard_size:
            shards.append({})
            used = 0
        shards[-1][key] = tensor
        used += tensor.size
    return shards


def _file(path: str, tensors: dict[str, ExportTensor], tied: dict[str, str]) -> ExportFile:
    """One file: the size of its header, the header, and the tensors."""
    aliases = {alias: kept for alias, kept in tied.items() if kept in tensors}
    header: dict[str, Any] = {safetensors.METADATA: {"format": "pt", **aliases}}
    ranges = []
    end = 0
    # The format allows no padding, so wider elements go first.
    for key in sorted(tensors, key=lambda key: -ITEM_SIZE[tensors[key].dtype]):
        tensor = tensors[key]
        shape = (
            (*tensor.shape[:-1], tensor.shape[-1] * 2) if tensor.dtype == safetensors.PAIRED else tensor.shape
        )
        header[key] = {
            "dtype": safetensors.CODES[tensor.dtype],
            "shape": shape,
            "data_offsets": (end, end + tensor.size),
        }
        ranges.append(TensorRange(tensor, 0, tensor.size))
        end += tensor.size
    text = msgspec.json.encode(header)
    text += b" " * (-(8 + len(text)) % 64)  # So that the tensors start aligned.
    if len(text) > safetensors.HEADER_LIMIT:
        raise ConfigError(
            f"{len(tensors)} tensors are too many for one file. Export to a folder, with a smaller --shard-size."
        )
    return ExportFile(path, [len(text).to_bytes(8, "little") + text, *ranges])
