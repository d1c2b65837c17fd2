"""One look at everything in a run: its attempts, the marks, the notes and the commits."""

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from ckptio.errors import CorruptError, NotFoundError
from ckptio.format import names
from ckptio.format.names import Attempt
from ckptio.format.records import Commit, Note
from ckptio.store import locks
from ckptio.store.attempts import final_name
from ckptio.store.leases import LeaseClaim, LeaseFile, parse_lease
from ckptio.store.notes import NoteFile, list_notes, read_notes, sum_up
from ckptio.store.run import Run

_JOB = re.compile(r"[0-9a-f]{12}")
_NO_NOTE = Note()


def current_branch(commits: Sequence[Commit]) -> list[Commit]:
    """The newest of these commits and those that it descends from, oldest first."""
    abandoned = set(commits[-1].abandoned) if commits else set()
    return [commit for commit in commits[:-1] if commit.sequence not in abandoned] + list(commits[-1:])


def _repeats(commits: Sequence[Commit]) -> list[int]:
    """After a rollback a checkpoint has several commits. One stands for it: that of the current branch, or the last."""
    standing = {commit.attempt: commit.sequence for commit in (*commits, *current_branch(commits))}
    rolled_back_to = {commit.attempt for commit in commits if commit.rollback}
    return [
        commit.sequence
        for commit in commits
        if commit.attempt in rolled_back_to and commit.sequence != standing[commit.attempt]
    ]


def with_note(commit: Commit, note: Note) -> Commit:
    """A commit with a note's metrics added."""
    return replace(commit, metrics=commit.metrics | note.metrics) if note.metrics else commit


@dataclass(frozen=True)
class Listing:
    """The names in a run, from listings alone: no commit has been read."""

    attempts: dict[str, Attempt]
    """By folder."""
    links: set[str]
    """Those that are symbolic links. Their files may be another run's, so nothing is deleted there."""
    jobs: set[str]
    """Those with marks: they are running, or have crashed."""
    locked: dict[str, str]
    """The attempts that `ckptio cp` is writing to, each with the path of its lock."""
    leases: list[LeaseFile]
    """Those of readers and of commands, also if they have run out."""
    notes: list[NoteFile]
    sequences: list[int]
    """The numbers of the commits, oldest first."""
    temporaries: dict[str, int]
    """The paths of half-made commits, with the number that each was to get."""

    @classmethod
    def of(cls, run: Run) -> "Listing":
        """List the attempts, then the marks, then the notes, and then the commits.

        A job marks, writes an attempt, commits and unmarks. So in this order, an attempt whose job has no mark
        by the second listing has its commit in the last, or never will. Likewise, whoever held a checkpoint and has
        let go by the second listing has written the note or the rollback that was to keep it.
        """
        folders = {item.name: item for item in run.items() if item.is_folder}
        now = time.time()
        marks = run.items(names.JOBS)
        marked = {item.name for item in marks if item.is_folder}
        locked = locks.locked_attempts(run) if locks.COPIES in marked else {}
        notes = list_notes(run)
        sequences = []
        temporaries = {}
        for item in run.items(names.COMMITS):
            if (sequence := names.parse_commit(item.name)) is not None:
                sequences.append(sequence)
            elif (sequence := names.parse_commit(final_name(item.name))) is not None:
                temporaries[f"{names.COMMITS}/{item.name}"] = sequence
        attempts = {folder: attempt for folder in folders if (attempt := names.parse_attempt(folder))}
        return cls(
            attempts=attempts,
            links={folder for folder in attempts if folders[folder].is_link},
            jobs=set(filter(_JOB.fullmatch, marked)),
            locked=locked,
            leases=[lease for item in marks if (lease := parse_lease(names.JOBS, item.name, now))],
            notes=notes,
            sequences=sorted(sequences),
            temporaries=temporaries,
        )

    @property
    def head(self) -> int:
        """The highest number of a commit, or 0."""
        return self.sequences[-1] if self.sequences else 0

    @property
    def claims(self) -> list[LeaseClaim]:
        """What the readers that are alive need."""
        return [lease.claim for lease in self.leases if not lease.has_run_out]


@dataclass(frozen=True)
class Inventory:
    """A listing of a run, with its commits and notes read."""

    listing: Listing
    commits: dict[int, Commit]
    """The valid ones, oldest first. Each checkpoint has one here."""
    repeated: dict[int, Commit]
    """The other commits of checkpoints that a rollback went to. They go when their checkpoint does."""
    damaged: dict[int, CorruptError]
    notes: dict[NoteFile, Note]

    @classmethod
    def of(
        cls,
        run: Run,
        known: Mapping[int, Commit] | None = None,
        known_notes: Mapping[NoteFile, Note] | None = None,
    ) -> "Inventory":
        """Take an inventory. Commits and notes never change, so those that are known are not read again."""
        read: dict[int, Commit | CorruptError | NotFoundError] = dict(known or {})
        listing = Listing.of(run)
        while True:
            read.update(run.commits([sequence for sequence in listing.sequences if sequence not in read]))
            if not any(isinstance(read[sequence], NotFoundError) for sequence in listing.sequences):
                break
            # It has just been pruned, in favour of a commit that the listing lacks and that may need its files.
            earlier = listing
            listing = Listing.of(run)
            if listing.sequences == earlier.sequences:
                break
        commits = {}
        damaged = {}
        for sequence in listing.sequences:
            if isinstance(commit := read[sequence], Commit):
                commits[sequence] = commit
            else:
                damaged[sequence] = CorruptError(str(commit))
        repeated = {sequence: commits.pop(sequence) for sequence in _repeats(list(commits.values()))}
        return cls(listing, commits, repeated, damaged, read_notes(run, listing.notes, known_notes))

    @property
    def present(self) -> list[Commit]:
        """The commits whose folders are still there, oldest first."""
        return list(filter(self.is_present, self.commits.values()))

    @cached_property
    def _abandoned(self) -> set[int]:
        newest = next(reversed(self.commits.values()), None)
        return set(newest.abandoned) if newest else set()

    def is_abandoned(self, commit: Commit) -> bool:
        return commit.sequence in self._abandoned

    @cached_property
    def _notes_by_attempt(self) -> dict[str, Note]:
        return sum_up(self.notes)

    def note_on(self, commit: Commit) -> Note:
        """The sum of a checkpoint's notes."""
        return self._notes_by_attempt.get(commit.attempt, _NO_NOTE)

    @cached_property
    def annotated(self) -> list[Commit]:
        """The commits, oldest first, as they would be if their late metrics had come with the save."""
        return [with_note(commit, self.note_on(commit)) for commit in self.commits.values()]

    @cached_property
    def unreferenced(self) -> dict[str, Attempt]:
        """The attempts that are no checkpoint, and that no checkpoint needs."""
        named = {folder for commit in self.commits.values() for folder in (commit.attempt, *commit.needs)}
        return {folder: attempt for folder, attempt in self.listing.attempts.items() if folder not in named}

    @cached_property
    def _last_numbers(self) -> dict[str, int]:
        """For each job, the number of the last save that it has committed."""
        attempts = (names.parse_attempt(commit.attempt) for commit in self.commits.values())
        return {attempt.job: attempt.number for attempt in attempts if attempt}

    @cached_property
    def _last_origins(self) -> dict[str, int]:
        """For each dead job, the number of its last save that was committed under a new name."""
        origins = (names.parse_attempt(commit.origin) for commit in self.commits.values())
        return {origin.job: origin.number for origin in origins if origin}

    def is_overtaken(self, attempt: Attempt) -> bool:
        """Whether a later save of the attempt's job is committed, or this one under a new name.

        A job's saves are committed in order, and each once. So nobody comes back to it.
        """
        if attempt.job in self._last_origins and attempt.number <= self._last_origins[attempt.job]:
            return True
        return attempt.number < self._last_numbers.get(attempt.job, 0)

    def is_present(self, commit: Commit) -> bool:
        """False if a folder of the checkpoint was deleted or moved by hand."""
        return all(folder in self.listing.attempts for folder in (commit.attempt, *commit.needs))
