"""Fits a saved position to today's loader and job, or says why it does not fit."""

import copy
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ckptio.errors import StateMismatchError
from ckptio.format.position import SHARED_KINDS, VERSION, Position, WorkerPosition, from_stored
from ckptio.resume.driver import LoaderDriver
from ckptio.resume.introspection import subsets
from ckptio.resume.introspection.reach import is_stateful
from ckptio.resume.introspection.rules import may_contain_samples
from ckptio.resume.libraries import webdataset
from ckptio.resume.libraries.hugging_face import is_hugging_face
from ckptio.state.handlers.contract import EntryContext
from ckptio.state.rng.generators import derive_seed

_DESCRIPTIONS = {
    "map": "a map-style dataset",
    "distributed": "a map-style dataset with a DistributedSampler",
    "streaming": "a StreamingDataset",
    "stateful": "an iterable dataset with a state_dict",
    "replayed": "an iterable dataset that is replayed",
}


class FittedPosition(NamedTuple):
    """The position to continue from, and what the log should say about it."""

    position: Position
    warnings: list[str]
    """Each completes a sentence that begins with the loader's name."""


def fit(
    driver: LoaderDriver, entry: EntryContext, saved: Mapping[int, Any], saved_world_size: int
) -> FittedPosition:
    """Fit the saved ranks' positions to this rank, or raise `StateMismatchError`. Changes nothing."""
    position = _position_for_rank(entry, saved, saved_world_size)
    return _PositionFitter(driver, entry, position, saved_world_size).fit()


def ranks_to_consult(entry: EntryContext, saved: Collection[int], saved_world_size: int) -> list[int]:
    """The saved ranks that this rank looks at in a job of another size: the first, and a share of the rest.

    The shares cover all of them, and a refusal on one rank stops every rank. Neighbours share a manifest.
    """
    low = entry.rank * saved_world_size // entry.world_size
    high = (entry.rank + 1) * saved_world_size // entry.world_size
    return sorted({min(saved), *(rank for rank in range(low, high) if rank in saved)})


def _position_for_rank(entry: EntryContext, saved: Mapping[int, Any], saved_world_size: int) -> Position:
    """A copy of this rank's saved position, or of the first rank's in a job of another size."""
    if saved_world_size == entry.world_size:
        if entry.rank not in saved:
            raise _refusal(entry, "this rank did not have it when the checkpoint was saved")
        return from_stored(copy.deepcopy(saved[entry.rank]), entry.name)
    positions = [
        from_stored(saved[rank], entry.name) for rank in ranks_to_consult(entry, saved, saved_world_size)
    ]
    places = {
        (
            position.epoch,
            position.open,
            position.skip,
            position.samples if position.kind in SHARED_KINDS else 0,
        )
        for position in positions
    }
    if len(places) > 1:
        raise _refusal(entry, "the world size has changed, and the saved ranks stood at different places")
    return copy.deepcopy(positions[0])


def _refusal(
    entry: EntryContext, reason: str, advice: str = "Run it as it was saved, or start"
) -> StateMismatchError:
    return StateMismatchError(
        f"Loader {entry.name!r} cannot resume on rank {entry.rank}: {reason}. Samples would be repeated or "
        f"skipped. {advice} it afresh with resume(skip=[{entry.name!r}])."
    )


class _PositionFitter:
    """Checks a copy of a saved position, and edits it until it describes today's loader."""

    def __init__(
        self, driver: LoaderDriver, entry: EntryContext, position: Position, saved_world_size: int
    ) -> None:
        self._driver = driver
        self._entry = entry
        self._position = position
        self._saved_world_size = saved_world_size
        self._resized = saved_world_size != entry.world_size
        self._saved_layout = position.layout
        self._layout = driver.order.layout()

    def fit(self) -> FittedPosition:
        position, order = self._position, self._driver.order
        # In a job of another size, each rank of an unshared kind is expected to have other data.
        data_is_comparable = not self._resized or position.kind in SHARED_KINDS

        self._check_world_size()
        self._check_earlier_release()
        if data_is_comparable:
            self._check_subsets()
        data_changes = self._describe_data_changes()
        if data_changes and self._depends_on_its_data():
            raise _refusal(self._entry, data_changes)
        self._check_workers()
        if position.open and (reason := order.refit(position, self._layout)):
            raise _refusal(self._entry, reason)

        warnings = []
        if data_changes and data_is_comparable:
            warnings.append(f"begins epoch {position.epoch} with other data: {data_changes}")
        if self._resized or data_changes:
            self._derive_attributes()
        if self._resized or data_changes or self._layout.workers != self._saved_layout.workers:
            if self._layout.workers and position.seed is not None:
                warnings.append(
                    "has other ranks, workers or data, so its workers' random streams are derived anew"
                )
            self._derive_workers()
        self._convert_skip()
        self._adopt_todays_settings()
        return FittedPosition(position, warnings)

    # What the position contains.

    def _has_users_state_dict(self) -> bool:
        """Whether a `state_dict` of the user's may hold something that the rest of the run depends on."""
        position = self._position
        if not position.open and is_hugging_face(self._driver.loader.dataset):
            return False
        has_dataset_state = any("dataset" in (worker.state or ()) for worker in position.workers)
        return position.sampler.state is not None or has_dataset_state

    def _depends_on_its_data(self) -> bool:
        return self._position.open or self._has_users_state_dict()

    def _readers_keep_samples(self) -> bool:
        """Whether a reader's collate function or map-style dataset has a state of its own."""
        position = self._position
        captures = position.workers_attributes() if self._saved_layout.workers else [position.attributes]
        return any(map(may_contain_samples, captures))

    # Checks.

    def _check_world_size(self) -> None:
        if not self._resized:
            return
        kind = self._position.kind
        sizes = f"it was saved by {self._saved_world_size} ranks and this job has {self._entry.world_size}"
        if kind not in SHARED_KINDS and self._depends_on_its_data():
            raise _refusal(
                self._entry,
                f"{sizes}, and each rank of {_DESCRIPTIONS[kind]} has a position of its own (that of a "
                "DistributedSampler or a StreamingDataset can be divided anew)",
            )
        if self._readers_keep_samples():
            raise _refusal(
                self._entry, f"{sizes}, and on each its collate function or dataset has a state of its own"
            )

    def _check_earlier_release(self) -> None:
        """Refuse a position that was saved without something that its epoch needs."""
        position, dataset = self._position, self._driver.loader.dataset
        if position.kind == "stateful" and self._driver.order.kind == "replayed" and is_stateful(dataset):
            if position.open:
                raise _refusal(
                    self._entry,
                    "it was saved by its dataset's state_dict, which leaves out a shuffle buffer or another step of "
                    "the Hugging Face pipeline",
                    advice="Start",
                )
            position.kind = "replayed"  # Between epochs, nothing was left out.
        if (
            position.version == 1
            and position.open
            and position.batches
            and webdataset.uses_the_clock(dataset)
        ):
            raise _refusal(self._entry, "webdataset seeded this epoch's order from the clock", advice="Start")

    def _check_subsets(self) -> None:
        """Refuse other indices of the same number, even between epochs: that is a split that was drawn again."""
        fingerprint = self._position.fingerprint
        saved, current = fingerprint.get(subsets.FINGERPRINT_KEY), self._driver.subsets_digest
        same_length = fingerprint.get("length") == self._driver.order.fingerprint().get("length")
        if None not in (saved, current) and saved != current and same_length:
            raise _refusal(
                self._entry,
                "it reads another subset of its dataset than it did, as when random_split has no seed",
                advice="Give the split the seed that it had, or start",
            )

    def _describe_data_changes(self) -> str:
        """How today's data differs from the saved run's. Empty if it does not."""
        saved_kind, kind = self._position.kind, self._driver.order.kind
        if saved_kind != kind:
            return f"it read {_DESCRIPTIONS[saved_kind]} and now reads {_DESCRIPTIONS[kind]}"
        today = self._todays_fingerprint()
        return "; ".join(
            f"its {key} was {saved!r} and is now {today.get(key)!r}"
            for key, saved in self._position.fingerprint.items()
            if saved != today.get(key)
        )

    def _todays_fingerprint(self) -> dict[str, Any]:
        return self._driver.with_subsets(self._driver.order.fingerprint_for(self._position))

    def _check_workers(self) -> None:
        saved_workers, workers = self._saved_layout.workers, self._layout.workers
        dataset_has_state = self._has_users_state_dict() and self._position.sampler.state is None
        if workers != saved_workers and (dataset_has_state or self._readers_keep_samples()):
            raise _refusal(
                self._entry,
                f"it was saved with {saved_workers} workers and now has {workers}, and each worker's copy "
                "of the dataset or the collate function has a state of its own",
            )

    # Edits.

    def _derive_attributes(self) -> None:
        """Give the user's objects new random states, derived from today's.

        Today's generators tell which ranks are meant to agree; the saved ones belong to other ranks or data.
        """
        position, driver = self._position, self._driver
        salt = (position.epoch, position.batches)
        keeps_leftover_samples = self._readers_keep_samples() and not self._saved_layout.workers
        if not keeps_leftover_samples:
            position.attributes = driver.reader.attributes.derived(position.attributes, *salt)
        position.sampler.attributes = driver.order.attributes.derived(position.sampler.attributes, *salt)
        position.changes = position.sampler.changes = position.sampler.generators = None
        position.draws = {}
        position.seeded = False

    def _derive_workers(self) -> None:
        """Give the readers a new seed, and the batches that they would have delivered so far."""
        position = self._position
        readers = max(self._layout.workers, 1)
        position.workers = [
            WorkerPosition(batches=len(range(number, position.batches, readers))) for number in range(readers)
        ]
        if position.seed is not None:
            position.seed = derive_seed(position.seed, position.epoch, position.batches, self._entry.rank)

    def _convert_skip(self) -> None:
        """Make a skip that was counted in batches of another size cover the same samples."""
        position, order = self._position, self._driver.order
        saved_size, size = self._saved_layout.global_batch_size, self._layout.global_batch_size
        if not position.skip or saved_size == size:
            return
        if order.can_repartition and order.kind == position.kind:
            samples_left = max((order.total() or 0) - position.samples, 0)
            round_off = math.floor if self._driver.loader.drop_last else math.ceil
            in_this_epoch = min(position.skip, round_off(samples_left / saved_size))
            position.skip -= in_this_epoch
            position.samples += (
                samples_left if position.skip else min(in_this_epoch * saved_size, samples_left)
            )
            position.dealt = True
        position.skip = -(-position.skip * saved_size // size)  # Rounded up, so that no bad sample is left.

    def _adopt_todays_settings(self) -> None:
        position, saved, layout = self._position, self._saved_layout, self._layout
        if (layout.workers, layout.prefetch, layout.batch_size) != (
            saved.workers,
            saved.prefetch,
            saved.batch_size,
        ):
            position.sampler.generators = None  # They had run ahead by another number of samples.
        position.fingerprint = self._todays_fingerprint()
        position.kind = self._driver.order.kind
        position.layout = layout
        position.version = VERSION
        position.total = self._driver.order.total()
