"""How long the training thread waits for the earlier background saves that are in a new one's way."""

import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress

from ckptio.distributed.world import World
from ckptio.errors import CoordinationError
from ckptio.saving import stalls
from ckptio.saving.blocking import BlockingPath
from ckptio.saving.buffer_pool import BufferPool
from ckptio.saving.in_flight import InFlightSave
from ckptio.saving.outage import Outage
from ckptio.saving.request import Obstacles
from ckptio.saving.slots import MOST_BUFFERS

_PATIENCE_FOR_SECURING = 1.0
"""An earlier save that is being secured counts as slow once it is this many seconds old."""


class Backlog:
    """The saves that are still being written or secured. `save` waits for them, and `maybe_save` while they move."""

    def __init__(self, world: World, pool: BufferPool, outage: Outage, fallback: BlockingPath) -> None:
        self._world = world
        self._pool = pool
        self._slots = pool.slots
        self._outage = outage
        self._fallback = fallback
        self._storage_watch = stalls.StallWatch(world.storage_pulse)
        self._securing_watch = stalls.StallWatch(world.replica_pulse)

    @property
    def _patience(self) -> float:
        return stalls.PATIENCE_IN_AN_OUTAGE if self._outage.is_ongoing else stalls.PATIENCE

    def wait(self, *, durable: bool) -> None:
        """Until there is a free buffer, however long that takes."""
        # The third buffer is for snapshots, not for writes to pile up.
        if durable and self._slots.count == MOST_BUFFERS:
            futures.wait([self._outage.last_write])
        if durable:
            self._make_way_for_write()
        if self._slots.count and not self._pool.must_count:
            self._slots.wait_for_free()

    def wait_while_moving(self, *, durable: bool) -> Obstacles:
        """Only one save at a time is written, so that a stall leaves buffers for snapshots."""
        if not durable:
            return Obstacles(lacks_buffer=self._slots.count > 0 and not self._wait_for_snapshot_buffer())
        has_ended = self._storage_watch.wait(self._write_ends, self._patience)
        if self._slots.count:
            self._make_way_for_write()
            self._securing_watch.wait(self._securing_makes_way, self._patience)
        return Obstacles(
            is_stalled=not has_ended or self._fallback.is_stalled,
            lacks_buffer=self._slots.count > 0 and self._slots.free() is None,
        )

    def _wait_for_snapshot_buffer(self) -> bool:
        """Of a snapshot, a later one is as good. So a slow link or disk does not set the pace of training."""
        if self._slots.count == 1:
            self._storage_watch.wait(self._write_ends, self._patience)
        return self._wait_briefly_for_buffer()

    def _make_way_for_write(self) -> None:
        """A save to storage does not queue behind a slow link or disk."""
        if self._being_secured() and not self._wait_briefly_for_buffer():
            self._pool.withdraw_one()

    def _wait_briefly_for_buffer(self) -> bool:
        oldest_start = min((save.started for save in self._being_secured()), default=0)
        seconds = oldest_start + _PATIENCE_FOR_SECURING - time.time()
        return self._slots.becomes_free(min(seconds, _PATIENCE_FOR_SECURING))

    def _write_ends(self, timeout: float) -> bool:
        last_write = self._outage.last_write
        return last_write.done() or bool(futures.wait([last_write], timeout).done)

    def _securing_makes_way(self, timeout: float) -> bool:
        """Whether a buffer is free, or it is not the securing that keeps them."""
        return not self._being_secured() or self._slots.becomes_free(timeout)

    def _being_secured(self) -> list[InFlightSave]:
        return [save for save in self._slots.busy() if save.is_being_secured]

    def wait_for_buffer_together(self, what: str) -> bool:
        """All ranks wait while the writes move on, and learn whether each has a free buffer then."""
        with self._world.main.exchange(what) as exchange:
            has_buffer = self._storage_watch.wait(self._slots.becomes_free, self._patience)
            return exchange.broadcast(all(exchange.gather(has_buffer, bool)), bool)

    def drain_while_moving(
        self, securing_ends: Callable[[float], bool], commits_end: Callable[[float], bool]
    ) -> bool:
        """For a job that has failed. Each argument waits for at most the given seconds. False after a stall."""
        with suppress(CoordinationError):  # The store is lost.
            is_secured = self._securing_watch.wait(securing_ends, stalls.PATIENCE)
            return is_secured and self._storage_watch.wait(commits_end, stalls.PATIENCE)
        return False
