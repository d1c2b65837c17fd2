"""Notice at once that another node's processes have died, so that nobody waits `timeout` for them.

The nodes' first ranks form a ring of links that carry nothing. The kernel resets a dead process's connections, and
not those of one that is merely stopped or busy. A node that vanishes without a reset is not noticed.
"""

import math
import threading
from contextlib import suppress

from ckptio.distributed.link import Link, LinkError
from ckptio.distributed.world import World
from ckptio.errors import CoordinationError
from ckptio.threads import start_thread

_PATIENCE_TO_CONNECT = 30.0
_SECONDS_BETWEEN_BEATS = 0.25
_SECONDS_OF_DOUBT = 1.5
"""A firewall may reset an idle link too. So its other end counts as dead only if its pulse has stopped as well."""


class Lifeline:
    """Each rank of a job makes one, and closes it. On a node's first rank it watches the node before."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._closed = threading.Event()
        self._links: list[Link] = []
        self._threads: list[threading.Thread] = []
        if len(world.nodes) > 1 and world.rank == world.node_ranks[0]:
            self._threads = [start_thread("ckptio-lifeline", work) for work in (self._show_life, self._watch)]

    def _show_life(self) -> None:
        world = self._world
        with suppress(LinkError):  # Without gloo between the nodes, the deadlines remain.
            self._connect(watched=world.node, other=(world.node + 1) % len(world.nodes))
            pulse = world.pulse_of(world.node)
            while not self._closed.wait(_SECONDS_BETWEEN_BEATS):
                pulse.beat()

    def _watch(self) -> None:
        world = self._world
        node = (world.node - 1) % len(world.nodes)
        with suppress(CoordinationError):  # No link, or no store. Every wait notices the latter by itself.
            link = self._connect(watched=node, other=node)
            with suppress(LinkError):
                link.receive_message(math.inf)
            if self._has_stopped(node):
                world.main.abort(f"Rank {world.nodes[node][0]} has died, or its node is lost.")

    def _has_stopped(self, node: int) -> bool:
        if self._closed.is_set():
            return False
        pulse = self._world.pulse_of(node)
        count = pulse.count()
        return not self._closed.wait(_SECONDS_OF_DOUBT) and pulse.count() == count

    def _connect(self, *, watched: int, other: int) -> Link:
        peer = self._world.nodes[other][0]
        link = Link.connect(self._world, f"lifeline/{watched}", peer, _PATIENCE_TO_CONNECT, self._closed)
        self._links.append(link)
        if self._closed.is_set():  # `close` may have missed it.
            link.close()
        return link

    def close(self) -> None:
        """The next node then takes this one for lost. So call it only when the job has ended, or has been aborted."""
        self._closed.set()
        for link in list(self._links):
            link.close()
        for thread in self._threads:
            thread.join(1)  # It may be waiting for a silent store.
