"""Fetches batches, in a worker or in the training process, and reports the state that each one leaves."""

import copy
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

from torch.utils.data import DataLoader, Dataset

from ckptio.errors import ConfigError
from ckptio.format.position import Kind, Worker
from ckptio.resume import generators
from ckptio.resume.data import streams
from ckptio.resume.data.attributes import Attributes, digest, instance_of, is_stateful
from ckptio.resume.data.hugging_face import Miscounts, is_hugging_face

FETCH, SKIP, PASS = range(3)
"""What a task asks: deliver a batch; read one and drop it; nothing, so that the next worker has its turn."""

Task = tuple[int, int, Any, "Begin | None"]
"""A serial number, what is asked, the indices or the batch size, and with a reader's first task `Begin`."""

Reply = tuple[int, int | None, bool, Any, "Report | None"]
"""The task's number, the samples in the batch (None without one), whether the dataset has ended, the batch,
and at times a report."""

_MOST_PLAIN = 100_000  # A dataset's attribute with more items than this is its data, not its state.


def thaw(state: Any) -> Any:
    """A state as plain data. One from a worker stays as it crossed the pipe until a save needs it."""
    return pickle.loads(state) if isinstance(state, bytes) else state


@dataclass(frozen=True)
class Begin:
    """How a reader starts a pass."""

    saved: Worker | None
    """What to load first. None if the reader is where it should be; an empty one means as it first was."""
    seek: streams.Seek | None


@dataclass
class Report:
    """The state that a batch leaves. Not a tuple or a dict, which `pin_memory` would take apart."""

    random: dict[str, Any]
    """The global generators that have changed since the last report."""
    state: bytes | None
    check: int | None


class Reader(Dataset[Reply]):
    """Stands in for the user's dataset, and is indexed by tasks."""

    def __init__(self, loader: DataLoader[Any], kind: Kind) -> None:
        self.dataset: Any = loader.dataset
        self.collate = loader.collate_fn
        self._kind, self._drop_last = kind, loader.drop_last
        self._batched = loader.batch_sampler is not None
        self._indexed = kind in ("map", "distributed")
        torchdata = instance_of(loader, "torchdata.stateful_dataloader", "StatefulDataLoader")
        self.stateful = kind == "stateful" or (self._indexed and torchdata and is_stateful(self.dataset))
        self._every = 1
        if kind == "stateful":
            self._every = getattr(loader, "snapshot_every_n_steps", 1) or 1 << 62
        self.attributes = Attributes(
            {"dataset": self.dataset, "collate_fn": self.collate},
            plain=_MOST_PLAIN if kind == "replayed" else 0,
        )
        self.in_worker = False
        self._original: dict[str, Any] = {}  # Shared by copies: each pass without workers makes one.
        self._items: Iterator[Any] | None = None
        self._iterator: Any = None
        self._undo: list[Callable[[], None]] = []
        self._ended, self._fetched = False, 0
        self._reported: dict[str, Any] = {}
        self._miscounts = Miscounts()

    def state(self) -> dict[str, Any] | None:
        """What this reader's objects hold, or None while that cannot be resumed from. It may alias them."""
        state = {}
        if self.in_worker and self.attributes:
            state["attributes"] = self.attributes.capture()
        if self.stateful and is_stateful(self.dataset):
            state["dataset"] = self.dataset.state_dict()
        if self.stateful and is_stateful(self._iterator) and self._iterator is not self.dataset:
            state["iterator"] = self._iterator.state_dict()
        return None if not self._ended and self._miscounts.spoil(state) else state

    def begin(self, begin: Begin) -> None:
        self.close()
        self._ended, self._fetched, self._reported = False, 0, {}
        self._miscounts = Miscounts()
        if not self._original:
            self._original.update(random=generators.get_globals() if self.in_worker else {}, state={})
            with suppress(AttributeError):  # Some datasets have no state before they are iterated.
                self._original["state"] = copy.deepcopy(self.state())
        saved = begin.saved
        midway = bool(saved and self._kind == "stateful" and (saved.batches or saved.ended))
        state = {}
        if saved:
            generators.set_globals(saved.random or self._original["random"])
            state = copy.deepcopy(self._original["state"] if saved.state is None else thaw(saved.state))
            self._ended = saved.ended
        if "attributes" in state:
            self.attributes.restore(state["attributes"])
        # Hugging Face's state is a place in one epoch and nothing else.
        loaded = "dataset" in state and (midway or not is_hugging_face(self.dataset))
        if loaded:
            self.dataset.load_state_dict(state["dataset"])
            if is_hugging_face(self.dataset):  # It would start from the loaded place every time.
                self._undo.append(partial(self.dataset.load_state_dict, None))
        if self._indexed or self._ended:
            return
        if begin.seek:
            self._undo += map(begin.seek.install, streams.within(self.dataset))
        self._items = self._iterator = iter(self.dataset)
        if self._kind == "stateful" and not (is_stateful(self.dataset) or is_stateful(self._iterator)):
            raise ConfigError(
                f"{type(self.dataset).__name__}.__iter__ makes an iterator that has a state_dict, but returns "
                "one that has none. Return the former, or give the dataset state_dict and load_state_dict."
            )
        if saved and midway:
            self._miscounts = Miscounts(state)
            generators.set_globals(saved.random)  # The draws of `iter` had been made before the save.
            if "iterator" in state:
                self._iterator.load_state_dict(state["iterator"])
        elif loaded:
            self._items = self._after_an_end()

    def _after_an_end(self) -> Iterator[Any]:
        """A dataset that was loaded with the end of an epoch may first finish that epoch, with no samples."""
        first = list(islice(self._iterator, 1))
        if not first:
            self._iterator = iter(self.dataset)
        yield from chain(first, self._iterator)

    def close(self) -> None:
        """Take back what `begin` left on the user's dataset."""
        self._items = self._iterator = None
        undo, self._undo = self._undo, []
        for step in undo:
            step()

    def _fetch(self, wanted: Any) -> tuple[int | None, Any]:
        dataset = self.dataset
        if self._indexed:
            if not self._batched:
                return 1, self.collate(dataset[wanted])
            many = getattr(dataset, "__getitems__", None)
            samples = many(wanted) if many else [dataset[index] for index in wanted]
            return len(wanted if hasattr(wanted, "__len__") else samples), self.collate(samples)
        if self._ended or self._items is None:
            return None, None
        samples = list(islice(self._items, wanted or 1))
        if len(samples) < (wanted or 1):
            streams.check_end(dataset)
            self._ended = True
        if not samples or (self._ended and self._drop_last):
            return None, None
        return len(samples), self.collate(samples if self._batched else samples[0])

    def __getitem__(self, task: Task) -> Reply:
        number, asked, wanted, begin = task
        if begin is not None:
            self.begin(begin)
        if asked == PASS or self._ended:
            return number, None, asked != PASS, None, None
        count, batch = self._fetch(wanted)
        self._fetched += 1
        if self._fetched == 1:
            self.attributes.search()
        report = None
        if self._kind == "replayed" and count is not None and self._fetched.bit_count() == 1:
            report = self._report(digest(batch))
        elif self.in_worker and asked == FETCH and self._due():
            report = self._report(None)
        return number, count, self._ended, batch if asked == FETCH else None, report

    def _due(self) -> bool:
        regular = self._kind != "replayed" and (self._fetched % self._every == 0 or self._fetched == 1)
        return regular or self._ended

    def _report(self, check: int | None) -> Report | None:
        if not self.in_worker:
            return Report({}, None, check)
        if (state := self.state()) is None:
            return None
        before, self._reported = self._reported, generators.get_globals()
        random = generators.changed(self._reported, before)
        if self._indexed and not (state or random):
            return None
        # Pickled here, because the queue pickles later, in a thread, while the next batch is being read.
        return Report(random, pickle.dumps(state) if state else None, check)
