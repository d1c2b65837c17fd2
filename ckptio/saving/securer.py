"""Put each staged save into the other tiers: a partner node's memory, and the disks."""

import threading
import time
from collections.abc import Callable
from functools import partial

from ckptio import errors, events
from ckptio.agent import protocol
from ckptio.agent.client import AgentClient
from ckptio.distributed.link import LinkError
from ckptio.distributed.world import World
from ckptio.errors import CoordinationError
from ckptio.listeners import Listeners
from ckptio.log import log
from ckptio.saving.in_flight import InFlightSave, SaveFuture, SaveStatus
from ckptio.saving.partners import Partners
from ckptio.store.catalog import CheckpointInfo
from ckptio.threads import ThreadPool, on_progress

_FIRST_PAUSE = 60.0
"""Seconds until nodes that have never reached each other try again. Each try doubles it."""
_PATIENCE_FOR_THE_THREAD = 1.0


class Securer:
    """The training thread calls its methods. The work is done on the securing thread, one save at a time.

    1. Each rank's agent seals its part, and begins to write it under `local_dir`.
    2. Each rank sends its part to its partners. Their agents check it, and write it too.
    3. All ranks learn whether that has worked everywhere. The save is then *acknowledged*.
    """

    def __init__(
        self,
        world: World,
        listeners: Listeners,
        describe: Callable[[InFlightSave], CheckpointInfo],
        *,
        insists: bool,
    ) -> None:
        """`insists` says that the user has asked for replicas, so that no snapshot is acknowledged without."""
        self.acknowledged: InFlightSave | None = None
        """The newest save that is in all tiers."""
        self.partners = Partners(world)
        self._world = world
        self._listeners = listeners
        self._describe = describe
        self._insists = insists
        self._channel = world.channel("securing")
        self._thread: ThreadPool | None = None
        self._agent: AgentClient | None = None
        """That of the last save."""
        self._lock = threading.Lock()
        self._queued: set[InFlightSave] = set()
        """Under the lock: those whose turn has yet to come."""
        self._connect_at = 0.0
        self._pause = _FIRST_PAUSE

    def secure(self, save: InFlightSave, buffer: Callable[[], memoryview]) -> None:
        """Queue a save, which may still be staging. Its buffer is taken until that is done."""
        save.is_being_secured = True
        self._agent = save.agent
        with self._lock:
            self._queued.add(save)
        self._thread = self._thread or ThreadPool("ckptio-securing")
        self._thread.submit(partial(self._secure, save, None if save.durable else save.future, buffer))

    def withdraw(self, save: InFlightSave) -> bool:
        """Take a save's buffer back, unless its turn has come. A rank may do so alone: its securing fails on all."""
        was_queued = self._take_from_queue(save)
        if was_queued:
            save.end_securing()
        return was_queued

    def _take_from_queue(self, save: InFlightSave) -> bool:
        with self._lock:
            was_queued = save in self._queued
            self._queued.discard(save)
        return was_queued

    def keep_buffers_for(self, replicas: int) -> None:
        """Free the buffers that fewer replicas do not need, once the queued saves are done with them."""
        if self._thread and self._agent:
            self._thread.submit(partial(self.partners.keep_buffers_for, replicas, self._agent))
            self._thread.drain(_PATIENCE_FOR_THE_THREAD)

    def _secure(
        self, save: InFlightSave, future: SaveFuture | None, buffer: Callable[[], memoryview]
    ) -> None:
        """`future` is that of a snapshot. If its copy has failed on this rank, it has ended already."""
        has_buffer = self._take_from_queue(save)
        save.wait_until_staged()
        try:
            with on_progress(self._world.replica_pulse.beat):
                self._spread(save, buffer if has_buffer else None)
        except Exception as error:
            save.end_securing()
            if save.is_with_agent:
                self._report(save, future, error)
            return
        self.acknowledged = save  # First, so that its buffer is never seen as free.
        save.end_securing()
        if future:
            future.set_result(self._describe(save))

    def _spread(self, save: InFlightSave, buffer: Callable[[], memoryview] | None) -> None:
        """There is no `buffer` if the save has been withdrawn."""
        what = f"the securing of step {save.step}"
        acknowledged = self.acknowledged.number if self.acknowledged else 0
        agent = save.agent
        assert agent is not None
        with self._channel.exchange(what) as exchange:
            if not save.is_with_agent:
                raise save.error or CoordinationError("It did not go through the agents.")
            if buffer is None:
                raise CoordinationError(
                    "A save to storage has taken its buffer, since a link or a disk is slow."
                )
            lacks_links = any(exchange.gather(self.partners.replicas != save.replicas, bool))
            must_connect = exchange.broadcast(lacks_links and time.monotonic() >= self._connect_at, bool)
        if must_connect:
            self._connect(what, save.number, save.replicas)
        # The links' short deadlines begin only when all ranks have sealed their parts.
        with self._channel.exchange(what):
            agent.send(protocol.Seal(save.number, acknowledged))
            sealed = agent.sealed(save.number)
        with self._channel.exchange(what):
            self.partners.swap(sealed, buffer()[: sealed.summary.size], agent, acknowledged)

    def _connect(self, what: str, number: int, replicas: int) -> None:
        """Nodes that gloo cannot connect at all go on with no replicas, unless the user has asked for them."""
        with self._channel.exchange(what) as exchange:
            own_problem = None
            try:
                self.partners.connect(f"replicas/{number}", replicas)
            except LinkError as error:
                own_problem = str(error)
            problems = exchange.gather(own_problem, str | None)
            problem = exchange.broadcast(next(filter(None, problems), None), str | None)
        if problem is None:
            self._insists = True
            return
        self.partners.disconnect()
        if self._insists:
            raise CoordinationError(problem)
        self._connect_at = time.monotonic() + self._pause
        self._pause *= 2
        if self._world.rank == 0:
            log.warning("Snapshots have no replicas, so they are lost with any node. %s", problem)

    def _report(self, save: InFlightSave, future: SaveFuture | None, cause: Exception) -> None:
        """The save is still in this node's memory, and training goes on."""
        error_class, reason = errors.describe(cause)
        error = errors.rebuild(error_class, f"Step {save.step} is only in each node's own memory. {reason}")
        error.__cause__ = cause
        if future:
            self._listeners.emit(events.SaveFailed(save.step, error, will_raise=False))
            future.set_exception(error)
        elif self._world.rank == 0 and save.status is not SaveStatus.COMMITTED:
            log.warning("Until it is committed: %s", error)

    def drain(self, timeout: float | None = None) -> bool:
        return self._thread is None or self._thread.drain(timeout)

    def close(self, *, finished: bool) -> None:
        """After the rank has left its agent and ended its waits, so that the thread soon ends."""
        self.partners.disconnect()
        if self._thread is None:
            return
        is_idle = self._thread.drain(_PATIENCE_FOR_THE_THREAD)
        self._thread.stop(wait=is_idle)
        if is_idle:
            self._channel.flush()
            self.partners.close_buffers(discard=finished)
