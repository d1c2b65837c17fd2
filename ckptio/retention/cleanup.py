"""A plan of what to delete from a run, and carrying it out in an order that survives a crash."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ckptio.errors import AccessDeniedError, StorageError
from ckptio.format import names, records
from ckptio.format.records import Commit
from ckptio.retention.policy import Policy
from ckptio.store import attempts
from ckptio.store.attempts import AttemptContents
from ckptio.store.inventory import Listing
from ckptio.store.leases import Lease
from ckptio.store.notes import NoteFile
from ckptio.store.run import Run
from ckptio.threads import within


class Sweep(NamedTuple):
    """What goes from one attempt's folder."""

    attempt: str
    reason: str
    contents: AttemptContents
    forced: bool = False
    """Its job may still be writing it."""

    @property
    def has_index(self) -> bool:
        return attempts.index_path(self.attempt) in self.contents.files


@dataclass
class Cleanup:
    """What would be deleted and what would stay, with the reasons."""

    listing: Listing
    """What the plan was made from."""
    policy: Policy
    force: bool = False
    kept: list[tuple[Commit, str]] = field(default_factory=list)
    expired: list[Commit] = field(default_factory=list)
    """The checkpoints that no rule keeps."""
    sweeps: list[Sweep] = field(default_factory=list)
    """The files of the expired checkpoints, and of dead attempts."""
    spared: dict[str, str] = field(default_factory=dict)
    """The attempts that stay though they have no commit, and why."""
    temporaries: list[str] = field(default_factory=list)
    """What killed processes have left: half-made commits, and leases that have run out."""
    repeated: list[Commit] = field(default_factory=list)
    """The other commits that rollbacks have given the expired checkpoints."""
    notes: list[NoteFile] = field(default_factory=list)
    """Those whose checkpoint has expired, or is gone."""
    warnings: list[str] = field(default_factory=list)
    known_good: int | None = None
    """The number of a kept checkpoint that is known to be good."""
    failure: StorageError | None = None
    """Why a folder that may have to go could not be looked into."""

    @property
    def expired_folders(self) -> set[str]:
        return {commit.attempt for commit in self.expired}

    def __bool__(self) -> bool:
        return bool(self.expired or self.sweeps or self.temporaries or self.notes)


def carry_out(run: Run, cleanup: Cleanup, lease: Lease) -> Cleanup:
    """Apply a plan that has just been made under the `lease` of a sweep, and return what was done.

    Commits go first, and then files. It may be interrupted anywhere: the next plan finishes the work.
    """
    _delete_commits(run, cleanup, lease)
    if (cleanup.sweeps or cleanup.notes) and cleanup.kept:
        # Or a power loss could bring back a commit without its files, also one that a killed prune deleted.
        within(run.timeout, f"Syncing {run.where(names.COMMITS)}", lambda: run.backend.sync([names.COMMITS]))
    done = replace(cleanup, sweeps=[], spared=dict(cleanup.spared), warnings=list(cleanup.warnings))
    failure = cleanup.failure
    for sweep in cleanup.sweeps:
        _require_lease(run, lease)
        try:
            if sweep.forced and not attempts.close(run, sweep.attempt):
                done.spared[sweep.attempt] = "its job may be committing it"
            else:
                attempts.remove(run, sweep.contents)
                done.sweeps.append(sweep)
        except StorageError as error:  # One folder that cannot go must not keep the others for ever.
            failure = failure or error
    try:
        attempts.delete(run, [note.path for note in cleanup.notes])
    except AccessDeniedError:  # An evaluator may have made their folder as another user.
        done.warnings.append(f"This user may not delete the old notes in {run.where(names.NOTES)}.")
    if failure:
        raise failure
    return done


def _delete_commits(run: Run, cleanup: Cleanup, lease: Lease) -> None:
    commits = [*cleanup.repeated, *cleanup.expired]
    _require_lease(run, lease)
    attempts.delete(run, [names.commit_path(commit.sequence) for commit in commits] + cleanup.temporaries)
    # The lease could not be written, or has lapsed during that call. So nobody has waited for this sweep.
    if commits and not lease.is_held and _has_been_steered(cleanup.listing, Listing.of(run)):
        for commit in commits:
            run.create(names.commit_path(commit.sequence), records.encode_commit(commit))
        raise StorageError(f"Nothing was deleted from {run.url}: it changed, and could not be kept locked.")


def _has_been_steered(before: Listing, after: Listing) -> bool:
    """Whether somebody may have claimed, pinned or rolled back to a checkpoint in between."""
    has_new_claim = any(not claim.is_sweep and claim not in before.claims for claim in after.claims)
    return has_new_claim or after.notes != before.notes or after.head != before.head


def _require_lease(run: Run, lease: Lease) -> None:
    """Whoever saw the lease run out has stopped waiting, and may have pinned or copied what the plan deletes."""
    if lease.has_lapsed:
        raise StorageError(
            f"The deletion from {run.url} stalled for too long, and its plan may be out of date."
        )
