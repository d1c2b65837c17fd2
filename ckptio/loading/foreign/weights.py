"""Match the keys of a foreign state dict to a live module's."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ckptio._compat.state_dicts import without_wrappers
from ckptio.convert.foreign.source import UnreadTensor
from ckptio.format.names import escape
from ckptio.state.load_context import LoadContext
from ckptio.state.modules.module_state import ModuleState
from ckptio.tensors.flatten import DTYPE_NAMES, is_dense
from ckptio.tensors.shards import Sharded

Rename = Callable[[str], str]
"""Gives the live module's key for a key of the source."""


class _PrefixSwap(NamedTuple):
    """A guess at how the source's keys differ from the module's."""

    old: str
    new: str

    def apply(self, key: str) -> str:
        return self.new + key[len(self.old) :] if key.startswith(self.old) else key


def choose_names(stored: Mapping[str, Any], live: Mapping[str, Any], module: nn.Module) -> Rename:
    """How the source's keys read here: without the names of wrappers, and with the prefix that fits most."""
    keys = [without_wrappers(key) for key in stored]

    def score(swap: _PrefixSwap) -> int:
        """How many keys then match, or -1 if two would get one name."""
        changed = set(map(swap.apply, keys))
        return len(changed & live.keys()) if len(changed) == len(keys) else -1

    best = max(_possible_swaps(keys, module), key=score)
    if score(best) < 0:
        return lambda key: key
    return lambda key: best.apply(without_wrappers(key))


def _possible_swaps(keys: list[str], module: nn.Module) -> list[_PrefixSwap]:
    """The changes of prefix to try, the smallest first.

    A prefix may go if every key has it, as DDP's `module.` or a trainer's `model.`. And a Hugging Face model's
    `base_model_prefix` may come or go, since the hub has weights in both forms. DDP's may also go from behind
    the prefix that `rename` has put in front of it.
    """
    prefixes = [""]
    for parts in zip(*(key.split(".")[:-1] for key in keys), strict=False):
        if len(set(parts)) > 1:
            break
        prefixes.append(f"{prefixes[-1]}{parts[0]}.")
    swaps = [_PrefixSwap(prefix, "") for prefix in prefixes]
    swaps += [
        _PrefixSwap(prefix, prefix.removesuffix("module."))
        for prefix in prefixes
        if prefix.endswith(".module.")
    ]
    if base := next(
        filter(None, (getattr(child, "base_model_prefix", "") for child in module.modules())), ""
    ):
        for prefix in prefixes:
            swaps += [_PrefixSwap(prefix, f"{base}."), _PrefixSwap(f"{prefix}{base}.", "")]
    return swaps


def fit_weights(
    context: LoadContext, stored: Mapping[str, Any], state: ModuleState, module: nn.Module
) -> dict[str, Any]:
    """`stored`, which has the module's names already, as a ckptio checkpoint would hold it."""
    live = state.values
    offered = {key for key in stored if f"{state.name}/{escape(key)}" not in context.skip}
    # One name of a tied tensor fills all its names.
    by_identity = {
        _identity(live[key]): stored[key] for key in stored if key in offered and _is_tensor(live.get(key))
    }
    values: dict[str, Any] = {}
    for key, value in live.items():
        if key in stored:
            values[key] = stored[key]
        elif _is_tensor(value) and _identity(value) in by_identity:
            values[key] = by_identity[_identity(value)]
        elif _is_late_counter(key, stored, live) and not state.judges(key):
            values[key] = _unchanged(value)
    values |= {key: stored[key] for key in _extra_keys(stored, live, module)}
    # What will not be loaded may be something that cannot be read.
    unwanted = (
        key for key in values if key in stored and not (key in offered and (key in live or state.judges(key)))
    )
    return values | {key: None for key in unwanted if not isinstance(values[key], UnreadTensor)}


def _is_late_counter(key: str, stored: Mapping[str, Any], live: Mapping[str, Any]) -> bool:
    """Whether a key is a BatchNorm's counter, in a file from before that existed. torch does not ask for it either."""
    mean = key.removesuffix("num_batches_tracked") + "running_mean"
    return key.rpartition(".")[2] == "num_batches_tracked" and (mean in stored or mean not in live)


def _extra_keys(stored: Mapping[str, Any], live: Mapping[str, Any], module: nn.Module) -> list[str]:
    """The source's keys that the module neither has, nor is known to do without."""
    unsaved = _unsaved_buffers(module, live)
    obsolete = list(_obsolete_patterns(module))
    return [
        key
        for key in stored
        if key not in live and key not in unsaved and not any(re.search(pattern, key) for pattern in obsolete)
    ]


def _unchanged(value: Any) -> Any:
    """What leaves a live value as it is when it is loaded. For a tensor, that is one with no pieces to read."""
    if not _is_tensor(value):
        return value
    return UnreadTensor(DTYPE_NAMES[value.dtype], tuple(value.shape), locate=lambda region: [])


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Sharded) or (isinstance(value, Tensor) and is_dense(value))


def _identity(value: Any) -> int:
    """Equal for the names of a tied tensor."""
    return id(value.tensors[0] if isinstance(value, Sharded) and value.tensors else value)


def _unsaved_buffers(module: nn.Module, live: Mapping[str, Any]) -> set[str]:
    """The buffers that a module makes itself, such as attention masks. An older version may have saved them."""
    buffers = module.named_buffers(remove_duplicate=False)
    return {without_wrappers(key).removeprefix("module.") for key, _ in buffers} - live.keys()


def _obsolete_patterns(module: nn.Module) -> Iterator[str]:
    """What a Hugging Face model lists as keys that published weights have, and that it does without."""
    for child in module.modules():
        yield from getattr(child, "_keys_to_ignore_on_load_unexpected", None) or ()
