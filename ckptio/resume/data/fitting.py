"""Fits a saved position to the loader of today, or says why it does not fit."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

from ckptio.errors import StateMismatchError
from ckptio.format.position import SHARED, Position, Worker, from_stored
from ckptio.resume.data.attributes import is_stateful
from ckptio.resume.data.feed import Feed
from ckptio.resume.data.hugging_face import has_shuffle_buffer, is_hugging_face
from ckptio.resume.data.order import Order
from ckptio.resume.generators import derive_seed
from ckptio.resume.portable import Place

_KINDS = {
    "map": "a map-style dataset",
    "distributed": "a map-style dataset with a DistributedSampler",
    "streaming": "a StreamingDataset",
    "stateful": "an iterable dataset with a state_dict",
    "replayed": "an iterable dataset that is replayed",
}


def _refusal(place: Place, reason: str) -> StateMismatchError:
    return StateMismatchError(
        f"Loader {place.name!r} cannot resume on rank {place.rank}: {reason}. Samples would be repeated or "
        f"skipped. Run it as it was saved, or start it afresh with resume(skip=[{place.name!r}])."
    )


def consulted(place: Place, saved: Collection[int], saved_world_size: int) -> list[int]:
    """The saved ranks that this rank looks at in a job of another size: the first, and a share of the rest.

    The shares cover all of them, and a refusal on one rank stops every rank. Neighbours share a manifest.
    """
    low, high = (rank * saved_world_size // place.world_size for rank in (place.rank, place.rank + 1))
    return sorted({min(saved), *(rank for rank in range(low, high) if rank in saved)})


def _pick(place: Place, saved: Mapping[int, Any], saved_world_size: int) -> Position:
    if saved_world_size == place.world_size:
        if place.rank not in saved:
            raise _refusal(place, "this rank did not have it when the checkpoint was saved")
        return from_stored(copy.deepcopy(saved[place.rank]), place.name)
    ranks = [from_stored(saved[rank], place.name) for rank in consulted(place, saved, saved_world_size)]
    if len({(at.epoch, at.open, at.samples if at.kind in SHARED else 0) for at in ranks}) > 1:
        raise _refusal(place, "the world size has changed, and the saved ranks stood at different places")
    return copy.deepcopy(ranks[0])


def _changes(feed: Feed, at: Position) -> str | None:
    if at.kind != feed.order.kind:
        return f"it read {_KINDS[at.kind]} and now reads {_KINDS[feed.order.kind]}"
    before, now = at.fingerprint, feed.order.adopt(at)
    keys = [key for key in before if before[key] != now.get(key)]
    return "; ".join(f"its {key} was {before[key]!r} and is now {now.get(key)!r}" for key in keys) or None


def _holds_state(feed: Feed, at: Position) -> bool:
    """Whether a `state_dict` of the user's may hold something that the rest of the run depends on."""
    if not at.open and is_hugging_face(feed.loader.dataset):
        return False
    return at.sampler.state is not None or any("dataset" in (worker.state or ()) for worker in at.workers)


def _new_workers(at: Position, readers: int, place: Place) -> None:
    """Give the readers new random streams, and the batches that they would have delivered so far."""
    at.workers = [Worker(batches=len(range(n, at.batches, readers))) for n in range(readers)]
    at.seed = None if at.seed is None else derive_seed(at.seed, at.epoch, at.batches, place.rank)


def feed_for(feed: Feed, place: Place, saved: Mapping[int, Any]) -> tuple[Feed, list[str]]:
    """The feed to continue with, and a note if that is not `feed`.

    Release 0.1.0 took the `state_dict` of a dataset with a shuffle buffer inside at its word. Such a position
    has nothing to replay from, so its run goes on as it began.
    """
    loader = feed.loader
    if feed.order.kind != "replayed" or not (
        is_stateful(loader.dataset) and has_shuffle_buffer(loader.dataset)
    ):
        return feed, []
    if from_stored(saved[place.rank if place.rank in saved else min(saved)], place.name).kind != "stateful":
        return feed, []
    note = (
        "was saved by its dataset's state_dict, which leaves out Hugging Face's shuffle buffer. The samples "
        f"that were in it are skipped at each restart, until resume(skip=[{place.name!r}]) starts it afresh"
    )
    return Feed(loader, Order(loader, "stateful")), [note]


def fit(
    feed: Feed, place: Place, saved: Mapping[int, Any], saved_world_size: int
) -> tuple[Position, list[str]]:
    """The position to continue from, and what the log should say about it. Changes nothing."""
    moved = saved_world_size != place.world_size
    at, now = _pick(place, saved, saved_world_size), feed.order.layout()
    before, notes = at.layout, []
    resized = f"it was saved by {saved_world_size} ranks and this job has {place.world_size}"
    if moved and at.kind not in SHARED and (at.open or _holds_state(feed, at)):
        raise _refusal(
            place,
            f"{resized}, and each rank of {_KINDS[at.kind]} has a position of its own (that of a "
            "DistributedSampler or a StreamingDataset can be divided anew)",
        )
    changes = _changes(feed, at)
    if changes and (at.open or _holds_state(feed, at)):
        raise _refusal(place, changes)
    if now.workers != before.workers and _holds_state(feed, at) and at.sampler.state is None:
        raise _refusal(
            place,
            f"it was saved with {before.workers} workers and now has {now.workers}, and each worker's copy "
            "of the dataset has a state of its own",
        )
    if at.open and (reason := feed.order.refit(at, now)):
        raise _refusal(place, reason)

    if changes and not (moved and at.kind not in SHARED):
        notes.append(f"begins epoch {at.epoch} with other data: {changes}")
    if moved or changes:
        # Today's generators tell which ranks are meant to agree; the saved ones belong to other ranks.
        parts = (at.epoch, at.batches)
        at.attributes = feed.reader.attributes.derived(at.attributes, *parts)
        at.sampler.attributes = feed.order.own.derived(at.sampler.attributes, *parts)
        at.sampler.generators = None
        at.draws, at.seeded = {}, False
    if moved or changes or now.workers != before.workers:
        if now.workers and at.seed is not None:
            notes.append("has other ranks, workers or data, so its workers' random streams are derived anew")
        _new_workers(at, max(now.workers, 1), place)
    if (now.workers, now.prefetch, now.batch_size) != (before.workers, before.prefetch, before.batch_size):
        at.sampler.generators = None  # They had run ahead by another number of samples.
    at.kind, at.fingerprint, at.layout = feed.order.kind, feed.order.adopt(at), now
    at.total = feed.order.total()
    return at, notes
