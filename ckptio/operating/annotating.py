"""`annotate`: give a committed checkpoint metrics, or pin it."""

import os
from collections.abc import Mapping
from typing import Any

from ckptio.errors import ConfigError
from ckptio.format.records import Commit, Note, stored_metrics
from ckptio.operating.arguments import checked_run
from ckptio.saving.arguments import Metrics, check_metrics, check_step
from ckptio.store.catalog import find
from ckptio.store.locks import holding
from ckptio.store.notes import add_note, note_on
from ckptio.store.run import DEFAULT_TIMEOUT, Run


def annotate(
    url: str | os.PathLike[str],
    step: int,
    *,
    metrics: Metrics | None = None,
    pin: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> None:
    """Add metrics to a checkpoint, or pin it. Any process may do so, also beside a running job. It needs no torch.

    Args:
        url: The run's folder.
        step: The checkpoint. After a rollback a step may have two: this is the one that `follow` has in hand in
            this process, or else that of the current branch.
        metrics: Numbers by name, for `keep_best` and listings. They replace earlier ones of the same name.
        pin: With `True` the checkpoint is never pruned, until `False` takes that back.
        storage_options: The storage's settings, as for `Checkpointer`.
        timeout: Seconds to wait for a storage that makes no progress.

    Raises:
        ConfigError: An argument is wrong.
        NotFoundError: No checkpoint of `step` has been committed, or it has been pruned.
        StorageError: The storage failed.
    """
    run = checked_run(url, storage_options, timeout)
    step = check_step(step)
    if pin is not None and not isinstance(pin, bool):
        raise ConfigError(f"`pin` must be True or False, not {pin!r:.100}.")
    note = Note(metrics=stored_metrics(check_metrics(metrics)), pinned=pin)
    amend(run, find(run, step), note)


def amend(run: Run, commit: Commit, note: Note) -> bool:
    """Store a note, unless the checkpoint's notes say that already. Returns whether it was news."""
    with holding(run, commit):
        earlier = note_on(run, commit.attempt)
        changes_pin = note.pinned is not None and note.pinned != bool(earlier.pinned)
        is_news = changes_pin or not note.metrics.items() <= earlier.metrics.items()
        if is_news:
            add_note(run, commit.attempt, note)
    return is_news
