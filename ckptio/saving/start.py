"""The start of a job: look at the run, and leave the job's mark in it."""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptio.agent import buffers
from ckptio.backends.fsspec_settings import is_plain
from ckptio.distributed.world import World
from ckptio.errors import (
    AccessDeniedError,
    AlreadyExistsError,
    ConfigError,
    CorruptError,
    StorageError,
    listed,
    sendable,
)
from ckptio.format import names
from ckptio.log import log
from ckptio.store.inventory import Listing
from ckptio.store.lost_commits import refuse_lost_commits
from ckptio.store.run import Run


class Wishes(NamedTuple):
    """What the start needs of the job's options."""

    autoresume: bool
    agent_options: Mapping[str, Any] | None
    """The storage options for the agents, or `None` if the job wants no agents."""
    replicas: int | None
    local_dir: str | None


class _Arrival(NamedTuple):
    """What a rank tells rank 0."""

    url: str
    why_no_agent: str | None
    replicas: int | None
    local_dir: str | None
    sees_dead_job: bool


class OpenedRun(NamedTuple):
    """What rank 0 tells all."""

    inherited: list[int]
    """The commits that were there before this job."""
    earlier_jobs: tuple[str, ...]
    """Those that have marks."""
    may_use_agents: bool
    marked_job: str | None
    """The job whose mark the ranks and the agents must see. `None` if there is no such mark."""


class JobMark:
    """The job's first mark. Rank 0 tries once to write it, and each commit renews it. Any thread may call `leave`."""

    def __init__(self, run: Run, world: World) -> None:
        self.error: StorageError | None = None
        self._run = run
        self._job = world.job
        self._is_owed = world.rank == 0
        self._lock = threading.Lock()

    def leave(self) -> None:
        with self._lock:
            if not self._is_owed:
                return
            self._is_owed = False
            try:
                self._run.mark(self._job)
            except StorageError as error:
                self.error = error
                log.warning("%s Resuming works, but saving probably will not.", error)


def open_run(
    run: Run, world: World, what: str, wishes: Wishes, mark: JobMark, dead_job: str | None
) -> OpenedRun:
    """All ranks call this, and learn what rank 0 has found. `dead_job` is one that has left snapshots.

    Every rank may write, and one URL can lead each of them elsewhere. So all must see a mark with a random name. A dead
    job's will do, and the restart then writes nothing before it trains: writes may be slow just now.
    """
    with world.main.exchange(what) as exchange:
        why_no_agent = None if wishes.agent_options is None else _why_no_agent(run, wishes.agent_options)
        local_dir = wishes.local_dir and sendable(wishes.local_dir)
        sees_dead_job = dead_job is not None and run.shows_job(dead_job)
        arrival = _Arrival(sendable(run.url), why_no_agent, wishes.replicas, local_dir, sees_dead_job)
        arrivals = exchange.gather(arrival, _Arrival)
        opened = None
        if exchange.leads:
            _refuse_disagreement(world, arrivals)
            sequences = _look(run, wishes, has_snapshots=dead_job is not None)
            wants_agents = wishes.agent_options is not None and _can_use_agents(arrivals)
            earlier_jobs = tuple(run.marked_jobs()) if wants_agents else ()
            marked_job = dead_job
            if not all(arrival.sees_dead_job for arrival in arrivals):
                mark.leave()
                marked_job = None if mark.error else world.job
            # With no mark, saves block until the first commit has renewed it. If writes are denied, they always do.
            may_use_agents = wants_agents and not isinstance(mark.error, AccessDeniedError)
            opened = OpenedRun(sequences, earlier_jobs, may_use_agents, marked_job)
        return exchange.broadcast(opened, OpenedRun)


def _refuse_disagreement(world: World, arrivals: list[_Arrival]) -> None:
    for ranks in world.nodes:
        urls = sorted({arrivals[rank].url for rank in ranks})
        if len(urls) > 1:
            raise ConfigError(f"The ranks were given different URLs: {listed(urls)}. All need the same one.")
        folders = sorted(set(filter(None, (arrivals[rank].local_dir for rank in ranks))))
        # The agent writes to the first rank's, and after a crash the others would not find it.
        if len(folders) > 1:
            raise ConfigError(f"The ranks of one node need the same `local_dir`, but have {listed(folders)}.")
    if len({(arrival.replicas, bool(arrival.local_dir)) for arrival in arrivals}) > 1:
        raise ConfigError("All ranks need the same `replicas`, and either all or none need a `local_dir`.")


def _look(run: Run, wishes: Wishes, *, has_snapshots: bool) -> list[int]:
    """On rank 0: the numbers of the run's commits."""
    sequences = run.sequences()
    if not sequences:
        _refuse_stray_checkpoints(run)
    if (sequences or has_snapshots) and not wishes.autoresume:
        raise AlreadyExistsError(
            f"{run.url} already holds checkpoints, and autoresume is off. Turn it on to continue that run, "
            "or choose another URL."
        )
    return sequences


def _can_use_agents(arrivals: list[_Arrival]) -> bool:
    reasons = [arrival.why_no_agent for arrival in arrivals if arrival.why_no_agent]
    if reasons:
        log.info("Saves will block, since %s.", reasons[0])
    return not reasons


def _refuse_stray_checkpoints(run: Run) -> None:
    """Step folders that were copied here without their commits must not pass for a new run, and be swept."""
    if not any(names.parse_attempt(item.name) for item in run.items()):
        return
    listing = Listing.of(run)
    being_copied = sorted(listing.attempts.keys() & listing.locked)
    if being_copied:
        raise CorruptError(
            f"{run.where(being_copied[0])} has no commit in {run.where(names.COMMITS)}. Let `ckptio cp` finish, or "
            "run it again. To start a new run here, delete that folder."
        )
    refuse_lost_commits(run, listing)


def _why_no_agent(run: Run, options: Mapping[str, Any]) -> str | None:
    if not buffers.SUPPORTED:
        return "the agent needs Linux"
    if run.backend.in_process:
        return f"only this process can see {run.url}"
    if not is_plain(options):
        return "`storage_options` holds an object that cannot be passed to the agent"
    return None


def check_shared(run: Run, world: World) -> None:
    """Raise unless this rank sees the mark that rank 0 has left for this job."""
    if world.rank == 0 or run.shows_job(world.job):
        return
    if world.node:
        raise ConfigError(
            f"{run.url} is not shared between the nodes: a file that rank 0 has just written is not "
            "there on this one. Use a folder that all nodes mount, or a bucket."
        )
    raise ConfigError(
        f"Rank {world.rank} does not see the file that rank 0 has just written to {run.url}. Give all ranks "
        "the same `storage_options`, fsspec settings and environment."
    )
