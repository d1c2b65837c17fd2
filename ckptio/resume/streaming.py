"""The order of a mosaicml-streaming dataset.

Each reader is told its epoch and its place directly, by a `StreamingSeek`. The position never passes through
streaming's shared memory, so nothing that happens there can move it.

Streaming shuffles for a number of *canonical nodes*, which fixes the global order whatever the real nodes are.
A *stream* here is streaming's word for one source of shards.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice, repeat
from typing import Any, cast

from msgspec.structs import replace
from torch.utils.data import DataLoader

from ckptio.format.position import Position, SampleLayout
from ckptio.resume.introspection.digests import digest_integers
from ckptio.resume.introspection.reach import instance_of
from ckptio.resume.libraries.streaming_iteration import (
    DATASET_MODULE,
    StreamingSeek,
    default_canonical_nodes,
    samples_by_worker,
)
from ckptio.resume.order import BatchPlan, SampleOrder
from ckptio.resume.readers.turns import batches_by_worker, count_batches
from ckptio.resume.repartition import Repartition
from ckptio.resume.rng.record import RngRecord

_CANONICAL_NODES = "num_canonical_nodes"


def is_streaming(dataset: object) -> bool:
    return instance_of(dataset, DATASET_MODULE, "StreamingDataset")


def yields_each_sample(dataset: Any) -> bool:
    """False for a subclass with its own `__iter__`, which may pack or filter samples."""
    return type(dataset).__iter__ is sys.modules[DATASET_MODULE].StreamingDataset.__iter__


class StreamingOrder(SampleOrder):
    """A `StreamingDataset`. Its ranks share one order of sample ids, which a resumed epoch skips into."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader, "streaming")
        self._dataset = cast(Any, loader.dataset)
        # What the user gave. Iterating fills these in with defaults that depend on the job.
        self._given_nodes: int | None = self._dataset.num_canonical_nodes
        self._given_block_size: int | None = self._dataset.shuffle_block_size
        self._canonical_nodes = self._given_nodes or default_canonical_nodes(self._dataset)
        self._streams = _describe_streams(self._dataset)

    def fingerprint(self) -> dict[str, Any]:
        dataset = self._dataset
        names = ["shuffle", "shuffle_seed", "sampling_method", "sampling_granularity", "batching_method"]
        settings = {name: getattr(dataset, name) for name in names}
        if dataset.shuffle:
            settings |= {"shuffle_algo": dataset.shuffle_algo, "shuffle_block_size": self._given_block_size}
        # Streaming divides samples among workers, and mixes streams, in batches of its own size.
        batch_size_matters = self.loader.num_workers > 1 or dataset.batching_method != "random"
        differs = batch_size_matters and dataset.batch_size != self.loader.batch_size
        settings["dataset's differing batch_size"] = dataset.batch_size if differs else None
        return {"streams": self._streams, **settings, _CANONICAL_NODES: self._canonical_nodes}

    def layout(self) -> SampleLayout:
        world = self._dataset._parallel_rank_world
        # Within a step, streaming strides over nodes first, which keeps a shard on one node.
        replica = world.rank_of_node * world.num_nodes + world.node
        return replace(super().layout(), replicas=world.num_ranks, replica=replica, nodes=world.num_nodes)

    def total(self) -> int:
        return int(self._dataset.epoch_size)

    def fingerprint_for(self, saved: Position) -> dict[str, Any]:
        nodes = saved.fingerprint.get(_CANONICAL_NODES)
        keeps_saved = nodes and not self._given_nodes and (saved.open or self._suits_todays_nodes(nodes))
        return self.fingerprint() | {
            _CANONICAL_NODES: nodes if keeps_saved else self._given_nodes or self._canonical_nodes
        }

    def _suits_todays_nodes(self, canonical_nodes: int) -> bool:
        """Streaming needs one of the two numbers to divide the other."""
        nodes = self._dataset._parallel_rank_world.num_nodes
        return bool(canonical_nodes % nodes == 0 or nodes % canonical_nodes == 0)

    def refit(self, position: Position, layout: SampleLayout) -> str | None:
        saved, method = position.layout, self._dataset.batching_method
        same_split = (layout.replicas, layout.nodes, layout.batch_size) == (
            saved.replicas,
            saved.nodes,
            saved.batch_size,
        )
        if same_split and layout.workers == saved.workers:
            return None
        if max(layout.workers, saved.workers) > 1 and layout.batch_size != self._dataset.batch_size:
            return (
                f"its ranks, workers or batch size have changed, and the loader's batch_size "
                f"({layout.batch_size}) is not the dataset's ({self._dataset.batch_size})"
            )
        if same_split:
            return None
        if method == "random":
            position.dealt = True
        elif not self._makes_the_same_global_batches(position, layout):
            return (
                f"batching_method={method!r} makes its batches for {saved.replicas} ranks on {saved.nodes} "
                f"nodes with batch size {saved.batch_size}, and there are now {layout.replicas} on {layout.nodes} "
                f"with {layout.batch_size}"
            )
        return None

    @property
    def can_repartition(self) -> bool:
        dataset = self._dataset
        splits_batches = self.loader.num_workers > 1 and self.loader.batch_size != dataset.batch_size
        return dataset.batching_method == "random" and not splits_batches

    def _makes_the_same_global_batches(self, position: Position, layout: SampleLayout) -> bool:
        """For the batching methods that compose each batch, and so cannot be repartitioned sample by sample."""
        saved, method = position.layout, self._dataset.batching_method
        nodes = position.fingerprint[_CANONICAL_NODES]
        if method == "device_per_stream" or layout.global_batch_size != saved.global_batch_size:
            return False
        if not self._suits_todays_nodes(nodes):
            return False
        return method != "per_stream" or self._full_batches(nodes, saved) == self._full_batches(nodes, layout)

    def _full_batches(self, canonical_nodes: int, layout: SampleLayout) -> list[int]:
        """Each stream's global batches. Padding to the ranks may fill one more, which reshuffles them all."""
        return [
            _round_up(_round_up(stream.choose, canonical_nodes), layout.replicas) // layout.global_batch_size
            for stream in self._dataset.streams
        ]

    def capture(self, position: Position) -> None:
        super().capture(position)
        # A restored number that does not suit today's nodes lasts only to the end of its epoch.
        if not self._given_nodes and not self._suits_todays_nodes(self._canonical_nodes):
            self._set_canonical_nodes(default_canonical_nodes(self._dataset))
        position.fingerprint = self.fingerprint()

    def restore(self, position: Position) -> None:
        super().restore(position)
        self._set_canonical_nodes(position.fingerprint[_CANONICAL_NODES])

    def _set_canonical_nodes(self, nodes: int) -> None:
        self._canonical_nodes = nodes
        self._dataset.shuffle_block_size = self._given_block_size  # Its default depends on them.

    def seek(self, position: Position, worker: int, next_worker: int) -> StreamingSeek:
        """Where a worker's iteration begins. `next_worker` is the one whose batch comes first."""
        if position.dealt:
            repartition = self._repartition(position)
            return StreamingSeek(
                position.iterations, self._canonical_nodes, repartition=repartition, first_worker=next_worker
            )
        delivered = position.workers[worker].batches * (position.layout.batch_size or 1)
        return StreamingSeek(position.iterations, self._canonical_nodes, skip=delivered)

    def _repartition(self, position: Position) -> Repartition:
        return Repartition(
            start=position.samples,
            stop=_round_up(self.total(), self._canonical_nodes),  # Streaming pads each canonical node.
            replicas=position.layout.replicas,
            batch_size=position.layout.batch_size or 1,
            drop_last=self.loader.drop_last,
        )

    def open(
        self, position: Position, rng_record: RngRecord, draw_seed: Callable[[], bool], name: str
    ) -> Iterator[BatchPlan]:
        plans = super().open(position, rng_record, draw_seed, name)
        if not position.dealt:
            return plans
        repartition, layout = self._repartition(position), position.layout

        def plan(step: range) -> BatchPlan:
            samples = len(repartition.share(step, layout.replica)) if layout.batch_size else None
            return BatchPlan(samples, consumed=step.stop)

        # Every worker has to start, even with nothing left, because the node's workers wait for each other.
        after_the_end = repeat(BatchPlan(layout.batch_size, consumed=repartition.stop))
        return chain(map(plan, repartition.steps()), after_the_end)

    def advance(self, position: Position, samples: int, plan: BatchPlan) -> None:
        if position.dealt:
            position.samples = plan.consumed
        else:
            position.samples += samples * position.layout.replicas

    def pass_over(
        self, position: Position, count: int, ahead: deque[BatchPlan], plans: Iterator[BatchPlan]
    ) -> None:
        samples_after = position.samples + count * position.layout.global_batch_size
        if position.dealt:
            self._pass_over_steps(position, count, ahead, plans)
        elif self.can_repartition and samples_after <= self.total():  # All these batches are full.
            position.samples = samples_after
            count_batches(position, count)
        else:
            self._pass_over_uneven_batches(position, count)

    def _pass_over_steps(
        self, position: Position, count: int, ahead: deque[BatchPlan], plans: Iterator[BatchPlan]
    ) -> None:
        steps = sum(1 for _ in islice(self._repartition(position).steps(), count))
        for _ in range(steps):
            position.samples = (ahead.popleft() if ahead else next(plans)).consumed
        count_batches(position, steps)

    def _pass_over_uneven_batches(self, position: Position, count: int) -> None:
        """Only the epoch's order tells where each worker runs out."""
        workers, size = position.workers, position.layout.batch_size or 1
        totals = samples_by_worker(self._dataset, position.iterations, self._canonical_nodes, len(workers))
        available = [(total if self.loader.drop_last else _round_up(total, size)) // size for total in totals]
        after = batches_by_worker(sum(worker.batches for worker in workers) + count, available)
        for worker, batches, total in zip(workers, after, totals, strict=True):
            samples = min(batches * size, total) - min(worker.batches * size, total)
            position.samples += samples * position.layout.replicas
            position.batches += batches - worker.batches
            worker.batches = batches


def _describe_streams(dataset: Any) -> list[str]:
    """Identify each stream by its shards. Paths are left out: data may move, and a URL may hold credentials."""
    descriptions = []
    for stream, first, count in zip(
        dataset.streams, dataset.shard_offset_per_stream, dataset.shards_per_stream, strict=True
    ):
        shards = dataset.shards[first : first + count]
        files = [[(raw.bytes, sorted(raw.hashes.items())) for raw, _ in shard.file_pairs] for shard in shards]
        samples = dataset.samples_per_shard[first : first + count]
        descriptions.append(
            f"{stream.choose} of {samples.sum()} samples (shards {digest_integers([samples, files]):016x})"
        )
    return descriptions


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
