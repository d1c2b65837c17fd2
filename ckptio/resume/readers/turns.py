"""Which worker gives which batch. Workers take turns, and one that has run out is passed over."""

from collections.abc import Sequence

from ckptio.format.position import Position, WorkerPosition


def next_turn(workers: list[WorkerPosition]) -> int:
    """The worker whose batch comes next: the first that is a round behind, or else the first."""
    most = max(worker.batches for worker in workers)
    last = max(number for number, worker in enumerate(workers) if worker.batches == most)
    return (last + 1) % len(workers)


def count_batches(position: Position, count: int) -> None:
    """Add batches to a position, each to the worker whose turn it is. No worker may run out before the others."""
    workers = position.workers
    first = next_turn(workers)
    for number, worker in enumerate(workers):
        worker.batches += len(range((number - first) % len(workers), count, len(workers)))
    position.batches += count


def batches_by_worker(count: int, available: Sequence[int]) -> list[int]:
    """How many of an epoch's first `count` batches each worker gives, if it has so many `available`."""
    given = [0] * len(available)
    while count and (active := [number for number, limit in enumerate(available) if given[number] < limit]):
        active = active[:count]
        rounds = min(count // len(active), *(available[number] - given[number] for number in active))
        for number in active:
            given[number] += rounds
        count -= rounds * len(active)
    return given
