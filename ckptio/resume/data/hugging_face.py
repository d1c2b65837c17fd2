"""Where the `state_dict` of a Hugging Face `IterableDataset` can be trusted, and where it cannot."""

from collections.abc import Iterator, Mapping
from typing import Any

from ckptio.resume.data.attributes import instance_of, instances_within

_MODULE = "datasets.iterable_dataset"


def is_hugging_face(dataset: object) -> bool:
    return instance_of(dataset, _MODULE, "IterableDataset")


def _buffers(examples: Any) -> bool:
    if instance_of(examples, _MODULE, "BufferShuffledExamplesIterable"):
        return True
    inner = [getattr(examples, "ex_iterable", None), *getattr(examples, "ex_iterables", ())]
    return any(_buffers(part) for part in inner if part is not None)


def has_shuffle_buffer(dataset: object) -> bool:
    """Whether a dataset is or holds a pipeline with a shuffle buffer, whose samples no state includes."""
    return any(
        _buffers(found._ex_iterable) for found in instances_within(dataset, _MODULE, "IterableDataset")
    )


def _regroupers(state: Any) -> Iterator[Mapping[str, Any]]:
    """The states that a load would give to the steps that cut Arrow tables into batches."""
    if isinstance(state, Mapping):
        if state.get("type") == "RebatchedArrowExamplesIterable":
            yield state
        # A step loads its source from "previous_state". What it keeps beside that is stale.
        state = [state["previous_state"]] if state.get("previous_state") else list(state.values())
    for part in state if isinstance(state, list) else ():
        yield from _regroupers(part)


class Miscounts:
    """Tells the wrong states that follow a load.

    A step that is loaded in the middle of an Arrow chunk counts that chunk again in its next batch. A second
    restart from the state of that batch would skip samples.
    """

    def __init__(self, loaded: Any = None) -> None:
        self._batches = {at["batch_idx"] + 1 for at in _regroupers(loaded) if at["cropped_chunk_length"]}

    def spoil(self, state: Any) -> bool:
        return bool(self._batches) and any(at["batch_idx"] in self._batches for at in _regroupers(state))
