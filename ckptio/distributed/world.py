"""Who takes part in a job: ranks, nodes, and the channels between them."""

import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from ckptio._compat.c10d import default_store
from ckptio.distributed.addresses import address_towards, address_towards_store
from ckptio.distributed.channel import Channel
from ckptio.distributed.gloo_group import GlooGroup
from ckptio.distributed.pulse import Pulse
from ckptio.distributed.store_client import StoreClient, store_lost
from ckptio.errors import ConfigError, CoordinationError, MissedDeadlineError
from ckptio.format.records import digest
from ckptio.log import log

_JOB_KEY = "job"


def is_distributed() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


class RankAndSize(NamedTuple):
    rank: int
    world_size: int


def global_rank_and_size() -> RankAndSize:
    """Where this process stands in the default process group, if there is one."""
    return RankAndSize(dist.get_rank(), dist.get_world_size()) if is_distributed() else RankAndSize(0, 1)


class World:
    """The ranks of one job, numbered from 0 within its process group."""

    def __init__(self, store: Any, job: str, rank: int, nodes: list[list[int]], timeout: float) -> None:
        self.job = job
        """A random id that all these ranks share, and no others."""
        self.rank = rank
        self.size = sum(map(len, nodes))
        self.nodes = nodes
        """The ranks of each node."""
        self.node = next(node for node, ranks in enumerate(nodes) if rank in ranks)
        self.node_ranks = nodes[self.node]
        """The ranks of this node. The first acts for the node."""
        self.timeout = timeout
        self.address: str | None = None
        """Where the other ranks can reach this one, if that is known."""
        self._store = store
        self._server: object = None
        """Keeps a store that this rank hosts alive past `destroy_process_group`."""
        self._client = StoreClient(store)
        self.storage_pulse = Pulse(self._client, "storage", self.size, timeout)
        """Changes while any rank's bytes flow to or from the storage."""
        self.replica_pulse = Pulse(self._client, "replica", self.size, timeout)
        """Changes while any rank's bytes flow to or from another node or a local disk."""
        self.main = self.channel("main")
        """The training thread's channel. Every other thread that talks to ranks has its own."""

    def channel(self, name: str, members: Sequence[int] | None = None) -> Channel:
        """A channel among `members`, or among all ranks. Each name is for one channel."""
        pulses = [self.storage_pulse, self.replica_pulse]
        return Channel(self._client, name, self.rank, members or range(self.size), self.timeout, pulses)

    def pulse_of(self, node: int) -> Pulse:
        """A pulse on which one rank of a node shows that it lives. No wait goes by it."""
        return Pulse(self._client, f"node{node}", len(self.nodes), self.timeout)

    def end_waits(self, reason: str) -> None:
        """Make every wait of these channels raise, now and later, in this process only. Any thread may call it."""
        self._client.reason_to_end = reason

    def keys(self, name: str) -> Any:
        """A part of the job's store. Its client is shared, so make no call that waits for a key."""
        return _under(name, self._store)

    def post_to_store(self, calls: Callable[[], object]) -> None:
        """Have another thread make calls to the store, which may be silent. Their failure is ignored."""
        self._client.post(calls)

    def gloo(
        self, name: str, members: Sequence[int], timeout: timedelta, cancel: threading.Event | None = None
    ) -> GlooGroup:
        """A process group that training knows nothing of. Only its members call this, each name once.

        Setting `cancel` ends the wait for the other members.
        """
        store = self.keys(f"gloo/{name}/{digest(str(list(members)).encode())}")
        place = members.index(self.rank)
        return GlooGroup(store, place, len(members), timeout=timeout, address=self.address, cancel=cancel)

    @classmethod
    def alone(cls, timeout: float) -> "World":
        return cls(store=None, job=_new_job_id(), rank=0, nodes=[[0]], timeout=timeout)

    @classmethod
    def join(cls, group: "dist.ProcessGroup | None", timeout: float, what: str) -> "World":
        """Meet the other ranks of `group`, or of the default group if there is one."""
        if not is_distributed():
            return cls.alone(timeout)
        if dist.get_rank(group) < 0:
            raise ConfigError(f"Rank {dist.get_rank()} is not in the process group that it gave to ckptio.")
        members = dist.get_process_group_ranks(group or dist.group.WORLD)
        return cls.meet(members, timeout, what)

    @classmethod
    def meet(cls, members: list[int], timeout: float, what: str, purpose: str = "") -> "World":
        """Meet these global ranks. Threads that may meet at the same time give different purposes."""
        if len(members) == 1:
            return cls.alone(timeout)
        rank = members.index(dist.get_rank())
        prefix = f"ckptio/{digest(str((members, purpose)).encode())}"
        shared = default_store()
        try:
            # A client of our own, where torch can make one: training may block the shared one while it waits.
            store = _under(prefix, shared.clone() if hasattr(shared, "clone") else shared)
            world = _Rendezvous(store, rank, len(members), timeout, what).run()
        except RuntimeError as error:
            raise store_lost(what, error) from error
        world._server = shared
        return world


class _Superseded(Exception):
    """The job id that this rank answered was left by a killed job."""


class _RankLocation(NamedTuple):
    """What each rank tells rank 0 when they meet."""

    host: str
    address: str | None


class _Rendezvous:
    """Rank 0 posts a fresh job id, and all meet under it.

    torchrun keeps one store across restarts, so a rank may first find a killed job's id. Rank 0 withdraws
    an id before it replies, so a meeting under a stale id never succeeds, and the rank moves on when the id changes.
    """

    def __init__(self, store: Any, rank: int, size: int, timeout: float, what: str) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._timeout = timeout
        self._what = what

    def run(self) -> World:
        while True:
            job = self._post_job_id() if self._rank == 0 else self._await_job_id()
            started = time.monotonic()
            try:
                return self._meet(job)
            except _Superseded:
                pass
            except MissedDeadlineError:
                # It may be an earlier job that gave up under this id.
                if self._rank == 0 or not self._is_superseded_by(started + self._timeout, job):
                    raise

    def _is_superseded(self, job: str) -> bool:
        return self._posted_job_id() not in (job, "")

    def _is_superseded_by(self, deadline: float, job: str) -> bool:
        while time.monotonic() < deadline:
            if self._is_superseded(job):
                return True
            time.sleep(0.1)
        return False

    def _post_job_id(self) -> str:
        job = _new_job_id()
        self._store.set(_JOB_KEY, job)
        return job

    def _posted_job_id(self) -> str:
        return str(self._store.compare_set(_JOB_KEY, "", "").decode())  # A read that does not block.

    def _await_job_id(self) -> str:
        started = time.monotonic()
        has_warned = False
        while not (job := self._posted_job_id()):
            waited = time.monotonic() - started
            if waited > self._timeout:
                raise CoordinationError(
                    f"Rank 0 did not reach {self._what} within {self._timeout:g} s. Every rank must call it."
                )
            if waited > min(20, self._timeout / 2) and not has_warned:
                has_warned = True
                log.warning("Rank %d has waited %.0f s in %s for rank 0.", self._rank, waited, self._what)
            time.sleep(min(max(waited / 10, 0.0002), 0.2))
        return job

    def _meet(self, job: str) -> World:
        def raise_if_superseded() -> None:
            if self._is_superseded(job):
                raise _Superseded

        store = _under(job, self._store)
        client = StoreClient(store)
        channel = Channel(client, "meet", self._rank, range(self._size), self._timeout)
        channel.watch = raise_if_superseded
        address = address_towards_store(self._store)
        with ExitStack() as afterwards, channel.exchange(self._what) as exchange:
            afterwards.callback(client.drain)
            locations = exchange.gather(_RankLocation(_host(), address), _RankLocation)
            if exchange.leads:
                self._store.set(_JOB_KEY, "")
            nodes, some_address = exchange.broadcast(
                (
                    _ranks_by_host([location.host for location in locations]),
                    next((location.address for location in locations if location.address), None),
                )
            )
        world = World(store, job, self._rank, nodes, self._timeout)
        if len(nodes) == 1:
            world.address = "127.0.0.1"
        elif address:
            world.address = address
        elif some_address:  # The store's own node may know it by a name for loopback.
            world.address = address_towards(some_address)
        return world


def _under(prefix: str, store: Any) -> Any:
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]


def _new_job_id() -> str:
    return os.urandom(6).hex()


def _host() -> str:
    """Equal for ranks that can share an agent: one kernel, one network namespace, one user, one launcher."""
    parts = [socket.gethostname(), str(os.getuid()), os.environ.get("GROUP_RANK", "")]
    with suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net")]
    return "/".join(parts)


def _ranks_by_host(hosts: list[str]) -> list[list[int]]:
    nodes: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        nodes.setdefault(host, []).append(rank)
    return list(nodes.values())
