"""Notes: what is said of a checkpoint after its commit, which is never rewritten.

Each is a small file of its own. A checkpoint's notes are numbered, and a later one overrides an earlier one.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import NamedTuple

from ckptio.errors import AccessDeniedError, CorruptError, NotFoundError
from ckptio.format import names, records
from ckptio.format.records import Note
from ckptio.log import log
from ckptio.store.attempts import final_name
from ckptio.store.run import Run, reading_twice
from ckptio.threads import in_parallel


class NoteFile(NamedTuple):
    """A note as a listing shows it. They sort in the order in which they apply."""

    attempt: str
    number: int
    path: str

    @property
    def is_temporary(self) -> bool:
        return self.path != names.note_path(self.attempt, self.number)


def list_notes(run: Run) -> list[NoteFile]:
    """All files of notes, also those that are still being written."""
    files = []
    for item in run.items(names.NOTES):
        if parsed := names.parse_note(final_name(item.name)):
            files.append(NoteFile(*parsed, f"{names.NOTES}/{item.name}"))
    return sorted(files)


def read_notes(
    run: Run, files: Iterable[NoteFile], known: Mapping[NoteFile, Note] | None = None
) -> dict[NoteFile, Note]:
    """What these files say. Notes never change, so those that are `known` are not read again."""
    known = known or {}
    whole = [file for file in files if not file.is_temporary]
    unread = [file for file in whole if file not in known]
    threads = min(run.backend.threads, 1 + len(unread) // 4)
    what = f"Reading {run.where(names.NOTES)}"
    read = dict(
        zip(unread, in_parallel(partial(_read, run), unread, threads, run.timeout, what), strict=True)
    )
    notes = {file: known[file] if file in known else read[file] for file in whole}
    return {file: note for file, note in notes.items() if note is not None}


def _read(run: Run, file: NoteFile) -> Note | None:
    try:
        return reading_twice(lambda: records.parse_note(run.backend.get(file.path, records.NOTE_LIMIT + 1)))
    except NotFoundError:  # Its checkpoint has just been deleted.
        return None
    except CorruptError as error:
        problem = f"{run.where(file.path)} {error}."
    except AccessDeniedError as error:
        problem = str(error)
    log.warning("%s It may be a pin, so it counts as one.", problem)
    return Note(pinned=True)


def sum_up(notes: Mapping[NoteFile, Note]) -> dict[str, Note]:
    """For each attempt, one note that says what all of its notes do."""
    sums: dict[str, Note] = {}
    for file, note in notes.items():
        earlier = sums.get(file.attempt, Note())
        pinned = earlier.pinned if note.pinned is None else note.pinned
        sums[file.attempt] = Note(metrics=earlier.metrics | note.metrics, pinned=pinned)
    return sums


def note_on(run: Run, attempt: str) -> Note:
    """The sum of one checkpoint's notes."""
    files = [file for file in list_notes(run) if file.attempt == attempt]
    return sum_up(read_notes(run, files)).get(attempt, Note())


def add_note(run: Run, attempt: str, note: Note) -> None:
    """Write a checkpoint's next note. The caller holds the checkpoint, so that no sweep overlooks the note."""
    data = records.encode_note(note)
    taken = [file.number for file in list_notes(run) if file.attempt == attempt and not file.is_temporary]
    number = max(taken, default=0) + 1
    while not run.create(names.note_path(attempt, number), data):
        number += 1
