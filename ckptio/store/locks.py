"""Keep a sweep of a run out of the way of those who need a checkpoint to stay: a reader, and a copy into the run.

Each side first leaves its lock, a file under `jobs/`, and then looks for the other's. So at least one of them sees
the other. A sweep spares what it sees locked, and the other side waits for the sweeps that it sees.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from ckptio.errors import CheckpointError, CoordinationError, NotFoundError, PrunedError
from ckptio.format import names, records
from ckptio.format.records import Commit
from ckptio.log import log
from ckptio.store.attempts import delete
from ckptio.store.leases import Lease, LeaseClaim, parse_lease
from ckptio.store.run import Run

COPIES = "copies"
"""A folder beside the jobs'. A file in it lists the attempts that one checkpoint's copy writes to."""

_SILENT_WAIT = 5.0


@contextmanager
def sweeping(run: Run, job: str | None = None) -> Iterator[Lease]:
    """Hold the lock of a sweep. Take the inventory, plan and delete inside this.

    A job's lock lies among its marks, and goes with them.
    """
    with closing(Lease(run, f"{names.JOBS}/{job}" if job else names.JOBS)) as lease:
        # A full disk has no room for the lock, and is when deleting matters most. `carry_out` makes up for it.
        with suppress(CheckpointError):
            lease.claim(LeaseClaim(is_sweep=True))
        yield lease


@contextmanager
def holding(run: Run, *commits: Commit) -> Iterator[None]:
    """Keep checkpoints from being deleted. Raises `PrunedError` if it is too late for that."""
    with ExitStack() as leases:
        for commit in commits:
            leases.enter_context(closing(Lease(run, names.JOBS))).claim(LeaseClaim(attempt=commit.attempt))
            if not outlasts_sweeps(run, commit):
                raise PrunedError(f"Step {commit.step} of {run.url} has just been deleted.")
        yield


def outlasts_sweeps(run: Run, commit: Commit) -> bool:
    """For a checkpoint that has just been claimed: whether it stays, or a sweep that missed the claim took it."""
    sequences = run.sequences()
    if commit.sequence in sequences[:-1]:  # No sweep takes the newest.
        _await_sweeps(run)
        sequences = run.sequences()
    return commit.sequence in sequences


@contextmanager
def copying(run: Run, commit: Commit) -> Iterator[None]:
    """Lock the attempts of a checkpoint for a copy, which reuses their names. Write and commit inside this.

    After a failure the lock stays, and so do the files, for the copy that continues this one.
    """
    lock = f"{names.JOBS}/{COPIES}/{commit.attempt}"
    run.create(lock, "\n".join([commit.attempt, *commit.needs]).encode())
    _await_sweeps(run)
    yield
    delete(run, [lock])
    run.backend.delete_folder(f"{names.JOBS}/{COPIES}")


def _await_sweeps(run: Run) -> None:
    """Wait for the sweeps that are under way. They may not have seen the caller's lock; any later one will."""
    started = time.monotonic()
    has_told = False
    sweeps = _sweeps(run)
    while sweeps:
        waited = time.monotonic() - started
        if waited > run.timeout:
            lock = run.where(next(iter(sweeps.values())))
            raise CoordinationError(
                f"Something is deleting old checkpoints from {run.url}. Try again when it has finished. Its lock "
                f"is {lock}."
            )
        if waited > _SILENT_WAIT and not has_told:
            has_told = True
            log.info("Waiting for a deletion from %s to end. If it was killed, this takes a minute.", run.url)
        time.sleep(min(0.01 + waited / 10, 1))
        sweeps = {owner: path for owner, path in _sweeps(run).items() if owner in sweeps}


def _sweeps(run: Run) -> dict[str, str]:
    """The path of each living sweep's lock, by its owner."""
    now = time.time()
    top = run.items(names.JOBS)
    jobs = [f"{names.JOBS}/{item.name}" for item in top if item.is_folder]
    listings = {names.JOBS: top, **run.list_each(jobs, f"Listing {run.where(names.JOBS)}")}
    leases = (parse_lease(folder, item.name, now) for folder, items in listings.items() for item in items)
    return {
        lease.owner: lease.path
        for lease in leases
        if lease and lease.claim.is_sweep and not lease.has_run_out
    }


def locked_attempts(run: Run) -> dict[str, str]:
    """The attempts that copies are writing to, each with the path of its lock."""
    locked = {}
    for name in run.marks(COPIES):
        if names.parse_attempt(name):
            path = f"{names.JOBS}/{COPIES}/{name}"
            with suppress(NotFoundError):
                folders = run.get(path, records.COMMIT_LIMIT).decode(errors="replace").split()
                locked.update(dict.fromkeys([name, *folders], path))
    return locked
