"""Starts the iteration of a mosaicml-streaming dataset at a given place, and checks how it ends.

This runs in each reader. streaming_memory.py has checked the private names that it uses.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckptio.errors import CheckpointError
from ckptio.resume.introspection.reach import instances_within
from ckptio.resume.repartition import Repartition

DATASET_MODULE = "streaming.base.dataset"

_PADDING = -1  # Streaming's sample id for an empty place.


def streaming_datasets_within(dataset: object) -> list[Any]:
    """The streaming datasets that a dataset is or holds."""
    return instances_within(dataset, DATASET_MODULE, "StreamingDataset")


def default_canonical_nodes(dataset: Any) -> int:
    """What streaming takes for a `num_canonical_nodes` that was left unset."""
    per_node = 64 if dataset.shuffle_algo in ("py1s", "py2s") else 1
    return int(dataset._parallel_rank_world.num_nodes * per_node)


def check_streaming_end(dataset: object) -> None:
    """When one of streaming's threads fails, its iteration just stops, as if the epoch were over."""
    if any(
        hasattr(inner, "_event") and inner._event.is_set() for inner in streaming_datasets_within(dataset)
    ):
        raise CheckpointError(
            "The StreamingDataset stopped before the end of its epoch, because it could not fetch a shard; "
            "the `concurrent.futures` log has the cause. Remove that cause and resume: no sample is lost."
        )


def samples_by_worker(dataset: Any, epoch: int, canonical_nodes: int, workers: int) -> list[int]:
    """How many samples each of this rank's readers has in an epoch. This works out the order, and reads none."""
    rank = dataset._parallel_rank_world
    world = type(rank)(rank.num_nodes, rank.ranks_per_node, workers, worker=rank.rank * workers)
    dataset.num_canonical_nodes = canonical_nodes
    dataset._set_shuffle_block_size(world)
    ids = sys.modules[DATASET_MODULE].generate_work(dataset.batching_method, dataset, world, epoch, 0)
    return [int(np.count_nonzero(own != _PADDING)) for own in ids[rank.node, rank.rank_of_node]]


@dataclass(frozen=True)
class StreamingSeek:
    """Where one reader's next iteration of a streaming dataset begins."""

    epoch: int
    canonical_nodes: int | None = None
    skip: int = 0
    """Samples of this reader to pass over."""
    repartition: Repartition | None = None
    first_worker: int = 0
    """The worker that gets the first step of `repartition`."""

    def install(self, dataset: Any) -> Callable[[], None]:
        """Make the dataset's next iteration begin here. Returns what ends that iteration."""
        return _InstalledSeek(self, dataset).close


class _InstalledSeek:
    """Stands in for two of a dataset's methods, which its `__iter__` calls once each as it begins."""

    def __init__(self, seek: StreamingSeek, dataset: Any) -> None:
        self._seek = seek
        self._dataset = dataset
        self._sample_ids: Any = None
        """What `_get_work` has given the iteration."""
        vars(dataset).update(_resume_incr_epoch=self._resume_incr_epoch, _get_work=self._get_work)

    def _resume_incr_epoch(self) -> tuple[int, int]:
        """The epoch and the first sample, which streaming would read from its shared memory."""
        seek, dataset = self._seek, self._dataset
        dataset.num_canonical_nodes = (
            seek.canonical_nodes or dataset.num_canonical_nodes or default_canonical_nodes(dataset)
        )
        dataset.next_epoch = seek.epoch + 1
        dataset._set_shuffle_block_size(dataset._parallel_worker_world)
        return seek.epoch, 0

    def _get_work(self, epoch: int, sample_in_epoch: int) -> Any:
        """This reader's sample ids."""
        self._uninstall()
        seek, dataset = self._seek, self._dataset
        # One worker of the node computes the epoch for all, with a function that is looked up by name.
        module: Any = sys.modules[DATASET_MODULE]
        generate_work = module.generate_work
        if repartition := seek.repartition:

            def generate_repartitioned(batching_method: str, _: object, world: Any, *__: object) -> Any:
                single_reader = type(world)(num_nodes=1, ranks_per_node=1, workers_per_rank=1, worker=0)
                order = generate_work(batching_method, dataset, single_reader, epoch, 0).ravel()
                return _ids_by_reader(order, repartition, seek.first_worker, world)

            module.generate_work = generate_repartitioned
        try:
            ids = dataset._get_work(epoch, sample_in_epoch)
        finally:
            module.generate_work = generate_work
        self._sample_ids = ids[ids != _PADDING][seek.skip :] if seek.skip else ids
        return self._sample_ids

    def _uninstall(self) -> None:
        if vars(self._dataset).get("_get_work") == self._get_work:  # Not those of a later iteration.
            del self._dataset._resume_incr_epoch, self._dataset._get_work

    def close(self) -> None:
        self._uninstall()
        # Streaming's threads would go on polling and downloading until its next iteration.
        iterator: Any = vars(self._dataset).get("_iterator")
        can_exit = self._sample_ids is not None and hasattr(iterator, "non_blocking_exit")
        if can_exit and vars(iterator).get("sample_ids") is self._sample_ids:
            iterator.non_blocking_exit()


def _ids_by_reader(order: Any, repartition: Repartition, first_worker: int, world: Any) -> Any:
    """The rest of a global order as streaming takes it: padded, by node, rank, worker, batch and place."""
    workers = world.workers_per_rank
    steps = list(repartition.steps())
    rounds = math.ceil((first_worker + len(steps)) / workers)
    ids = np.full((rounds * workers, repartition.replicas * repartition.batch_size), _PADDING, np.int64)
    for row, step in enumerate(steps, first_worker):
        step_ids = order[step.start : step.stop]
        if len(step) < repartition.replicas:  # Repeats samples, so that every rank gets one.
            step_ids = np.resize(step_ids, repartition.replicas)
        ids[row, : len(step_ids)] = step_ids
    shape = (rounds, workers, repartition.batch_size, world.ranks_per_node, world.num_nodes)
    return ids.reshape(shape).transpose(4, 3, 1, 0, 2)
