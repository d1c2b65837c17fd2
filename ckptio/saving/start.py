"""The start of a job: look at the run, and leave the job's mark in it."""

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


class OpenedRun(NamedTuple):
    """What rank 0 tells all."""

    inherited: list[int]
    """The commits that were there before this job."""
    earlier_jobs: tuple[str, ...]
    """Those that have marks."""
    is_marked: bool
    """Whether the job's mark could be written."""
    may_use_agents: bool


def open_run(run: Run, world: World, what: str, wishes: Wishes, *, has_snapshots: bool) -> OpenedRun:
    """All ranks call this, and learn what rank 0 has found. `has_snapshots` says that a dead job has left some."""
    with world.main.exchange(what) as exchange:
        why_no_agent = None if wishes.agent_options is None else _why_no_agent(run, wishes.agent_options)
        local_dir = wishes.local_dir and sendable(wishes.local_dir)
        arrival = _Arrival(sendable(run.url), why_no_agent, wishes.replicas, local_dir)
        arrivals = exchange.gather(arrival, _Arrival)
        opened = None
        if exchange.leads:
            _refuse_disagreement(world, arrivals)
            opened = _mark(run, world, arrivals, _look(run, wishes, has_snapshots=has_snapshots), wishes)
        return exchange.broadcast(opened, OpenedRun)


def _refuse_disagreement(world: World, arrivals: list[_Arrival]) -> None:
    for ranks in world.nodes:
        urls = sorted({arrivals[rank].url for rank in ranks})
        if len(urls) > 1:
            raise ConfigError(f"The ranks were given different URLs: {listed(urls)}. All need the same one.")
        folders = sorted(set(filter(None, (arrivals[rank].local_dir for rank in ranks))))
        if (
            len(folders) > 1
        ):  # The agent writes to the first rank's, and after a crash the others would not find it.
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


def _mark(
    run: Run, world: World, arrivals: list[_Arrival], sequences: list[int], wishes: Wishes
) -> OpenedRun:
    """On rank 0."""
    reasons = [arrival.why_no_agent for arrival in arrivals if arrival.why_no_agent]
    if reasons:
        log.info("Saves will block, since %s.", reasons[0])
    wants_agents = wishes.agent_options is not None and not reasons
    earlier_jobs = tuple(item.name for item in run.items(names.JOBS)) if wants_agents else ()
    try:
        run.mark(world.job)
    except StorageError as error:
        log.warning("%s Resuming works, but saving probably will not.", error)
        # An agent serves only once it has seen the mark, which the first commit renews. Until then saves block.
        may_use_agents = wants_agents and not isinstance(error, AccessDeniedError)
        return OpenedRun(sequences, earlier_jobs, is_marked=False, may_use_agents=may_use_agents)
    return OpenedRun(sequences, earlier_jobs, is_marked=True, may_use_agents=wants_agents)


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
    """Raise unless this rank sees rank 0's mark. Every rank may write, and one URL can lead each of them elsewhere."""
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
