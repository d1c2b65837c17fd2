"""Tells one selection of a dataset's samples from another, such as a split that was drawn again."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import SubsetRandomSampler

from ckptio.resume.data.reach import attributes_of, instance_of, is_stateful, walk
from ckptio.resume.data.values import digest_integers

KEY = "subset"
_SAMPLED = 1024


def _selections(dataset: object) -> Iterator[Any]:
    """The indices of each `Subset`, of each class like it, and of each Hugging Face dataset that has some."""
    for _, value in walk({"dataset": dataset}):
        if instance_of(value, "datasets", "Dataset"):
            with suppress(AttributeError):  # Without this private name, such a split is not checked.
                yield value._indices.column(0)
        elif hasattr(type(value), "__getitem__") and not is_stateful(value):
            indices = attributes_of(value).get("indices")
            if isinstance(indices, list | tuple | range | np.ndarray | torch.Tensor):
                yield indices


def _sample(indices: Any) -> list[Any]:
    places = range(0, len(indices), len(indices) // _SAMPLED + 1)
    picked = (
        indices.take(list(places)) if hasattr(indices, "to_pylist") and places else indices[:: places.step]
    )
    convert = getattr(picked, "to_pylist", None) or getattr(picked, "tolist", None)
    return [len(indices), convert() if convert else list(picked)]


def identify(dataset: object, sampler: object = None) -> int | None:
    """A digest of the indices, or None if there are none."""
    selections = [] if isinstance(dataset, torch.utils.data.IterableDataset) else list(_selections(dataset))
    if isinstance(sampler, SubsetRandomSampler):
        selections.append(sampler.indices)
    return digest_integers([_sample(indices) for indices in selections]) if selections else None
