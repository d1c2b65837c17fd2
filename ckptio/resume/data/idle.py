"""An iterable dataset with a `state_dict`, while nothing iterates it."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ckptio.resume import generators
from ckptio.resume.data.attributes import MOST_IN_DATASET, Attributes, Root
from ckptio.resume.data.hugging_face import is_hugging_face, pipelines_within
from ckptio.resume.data.reach import is_stateful
from ckptio.resume.data.values import same


class IdleDataset:
    """`load_state_dict` means "continue from here", which the next pass of an uninterrupted run is never told.

    So between passes the dataset gets its attributes back, and is loaded only if they leave something out.
    """

    def __init__(self, dataset: Any, *, follow_values: bool) -> None:
        self._dataset = dataset
        self._values = Attributes({"dataset": Root(dataset, MOST_IN_DATASET)}) if follow_values else None
        self.loaded = False
        """Whether it has been loaded since its last pass."""

    def capture(self, *, iterated: bool) -> dict[str, Any]:
        """Before its first pass a dataset may have no state, or take the question for the start of one."""
        state: dict[str, Any] = {}
        if self._values is not None:
            state["values"] = self._values.capture() | {"generators": {}}
        # Hugging Face's state is a place in one epoch and nothing else.
        if iterated and self._values is not None and self._has_state():
            state["dataset"] = self._dataset.state_dict()
        return state

    def _has_state(self) -> bool:
        return is_stateful(self._dataset) and not is_hugging_face(self._dataset)

    def restore(self, state: Mapping[str, Any]) -> None:
        dataset, self.loaded = self._dataset, False
        if "values" in state and self._values is not None:
            self._values.restore(state["values"])
        if "dataset" not in state or not self._has_state():
            return
        with suppress(AttributeError):  # Its state may rest on what only `iter` makes.
            if state.get("values", {}).get("values") and same(dataset.state_dict(), state["dataset"]):
                return
        if hasattr(dataset, "__next__"):  # Its own iterator is loaded after `iter`, as torchdata does it.
            random = generators.get_globals()
            iter(dataset)
            generators.set_globals(random)
        dataset.load_state_dict(copy.deepcopy(state["dataset"]))
        for pipeline in pipelines_within(dataset):
            pipeline.load_state_dict(None)
        self.loaded = True
