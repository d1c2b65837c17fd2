"""The private parts of torch's and torchdata's loaders that a resumable loop works with."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.utils.data import DataLoader

_TORCHDATA_SAMPLERS = "torchdata.stateful_dataloader.sampler"


def is_profiling() -> bool:
    """Whether torch's profiler is recording. Without the private flag, batches get no label in a trace."""
    return getattr(torch.autograd.profiler, "_is_profiler_enabled", False)


class LoaderIteratorBase:
    """What a loader's `__iter__` expects of the iterator that `with_iterator` gives it."""

    _finished = False  # `StatefulDataLoader.__iter__` makes another iterator if this is set.


def missing_for_with_iterator() -> str | None:
    """The name that `with_iterator` needs and this torch lacks, if there is one."""
    return None if "_get_iterator" in DataLoader.__iter__.__code__.co_names else "DataLoader._get_iterator"


def with_iterator(loader: Any, make_iterator: Callable[[], LoaderIteratorBase]) -> Any:
    """A stand-in for `loader`, in which `DataLoader.__iter__` returns `make_iterator()`.

    It shares the loader's attributes, so what a subclass's `__iter__` sets on it is set on the loader.
    """
    overrides = {
        "_get_iterator": make_iterator,
        "_iterator": None,
        "_initial_iter_for_state_dict": False,
        "persistent_workers": False,
    }
    stand_in = object.__new__(_subclass_with_slots(loader.__class__, tuple(overrides)))
    object.__setattr__(stand_in, "__dict__", vars(loader))
    for name, value in overrides.items():
        object.__setattr__(stand_in, name, value)
    return stand_in


@cache
def _subclass_with_slots(cls: type, slots: tuple[str, ...]) -> Any:
    """A slot hides the entry of the same name in `__dict__`, and leaves that entry as it is."""
    return type(cls)(cls.__name__, (cls,), {"__slots__": slots, "__module__": cls.__module__})


def skip_shuffled_indices(iterator: Any, count: int) -> bool:
    """Move the iterator of torchdata's `RandomSampler` on in one step. False, and no move, for any other.

    Its `__next__` is written in Python, and takes seconds for ten million indices.
    """
    cls = getattr(sys.modules.get(_TORCHDATA_SAMPLERS), "_StatefulRandomSamplerIterator", ())
    if not isinstance(iterator, cls):
        return False
    is_known = vars(iterator).keys() >= {"perm", "perm_index", "num_samples", "yielded"}
    if not is_known or iterator.perm_index + count > len(iterator.perm):
        return False
    count = min(count, iterator.num_samples - iterator.yielded)
    iterator.perm_index += count
    iterator.yielded += count
    return True


def take_shuffled_indices(iterator: Any, count: int) -> list[int] | None:
    """Like `skip_shuffled_indices`, but returns the indices, or None."""
    start = getattr(iterator, "perm_index", None)
    if start is None or not skip_shuffled_indices(iterator, count):
        return None
    return list(iterator.perm[start : iterator.perm_index])
