"""Digests of tensors, of plain values and of the entries of `state`. Taking one changes nothing."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
from torch import Tensor

from ckptio.check.trace import Observed
from ckptio.errors import CheckpointError
from ckptio.format.records import digest
from ckptio.resume.loader_handlers import HANDLERS as LOADER_HANDLERS
from ckptio.state.entries import RANDOM, State
from ckptio.state.rng import randomness
from ckptio.tensors.fingerprint import Digests
from ckptio.tensors.flatten import InlineEncoder, is_dense
from ckptio.tensors.memory import require_storages
from ckptio.tensors.shards import Unsupported, as_leaf, local_tensors

_DEEPEST_INPUT = 4


def digest_tensors(tensors: Iterable[Tensor]) -> str:
    """Of this rank's part of them. One that has no plain data here, as when it is offloaded, is passed over."""
    readable: list[Tensor] = []
    for tensor in filter(is_dense, tensors):
        try:
            parts = local_tensors(as_leaf(tensor))
            require_storages(parts)
        except (Unsupported, CheckpointError, RuntimeError):
            continue
        readable += parts
    return Digests({"": readable}).result()[""].hex()


def digest_value(value: Any) -> str:
    """Of plain data."""
    return _digest_tree(InlineEncoder().encode(value, "value"))


def _digest_tree(tree: Any) -> str:
    return digest(msgspec.json.encode(tree))


def digest_random_state() -> dict[str, str]:
    """By global generator."""
    return {name: digest_value(state) for name, state in randomness.get_all().items()}


def tensors_in(value: Any, depth: int = 0) -> Iterator[Tensor]:
    """Those in nested tuples, lists and mappings."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple) and depth < _DEEPEST_INPUT:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth + 1)


def loader_names(state: State) -> list[str]:
    return [handler.name for handler in state.handlers if isinstance(handler, LOADER_HANDLERS)]


def observe_entries(state: State) -> dict[str, Observed]:
    """Each tensor and each plain value that a save would store, by its name.

    Left out are the entries that also record how the job came to be where it is. The batches speak for a loader.
    """
    flat = state.capture()
    with_logs = [
        handler.name for handler in state.handlers if getattr(handler.value, "holds_logs", False) is True
    ]
    left_out = {RANDOM, *loader_names(state), *with_logs}

    tensors = {
        name: local_tensors(leaf)
        for name, leaf in zip(flat.names, flat.leaves, strict=True)
        if name.partition("/")[0] not in left_out
    }
    observed = {name: Observed("tensor", value.hex()) for name, value in Digests(tensors).result().items()}
    for entry, encoded in flat.values.items():
        if entry not in left_out:
            for name, tree in _plain_values(entry, msgspec.json.decode(encoded)):
                kind: Any = "integer" if isinstance(tree, int) else "plain"
                observed.setdefault(name, Observed(kind, _digest_tree(tree)))
    return observed


def _plain_values(name: str, tree: Any) -> Iterator[tuple[str, Any]]:
    """Take a stored tree apart, so that a clock in it does not hide the counter beside it."""
    if isinstance(tree, dict):
        for key, item in tree.items():
            yield from _plain_values(f"{name}/{key}", item)
    elif isinstance(tree, list) and any(isinstance(item, dict) for item in tree):
        for index, item in enumerate(tree[1:]):  # The first is the tag.
            yield from _plain_values(f"{name}/{index}", item)
    else:
        yield name, tree
