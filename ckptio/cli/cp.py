"""`ckptio cp`."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated

import typer

from ckptio.cli.arguments import Json, Newest, Steps, choose_commits, config_of, inventory_of, run_of
from ckptio.cli.output import Styled, counted, print_json, say
from ckptio.errors import AlreadyExistsError, ConfigError, CorruptError, NotFoundError, PrunedError
from ckptio.format.records import Commit, Note
from ckptio.log import format_size
from ckptio.operating.annotating import amend
from ckptio.progress import progress
from ckptio.store.copy import Copier, refuse_other_run
from ckptio.store.inventory import Inventory
from ckptio.store.newest import retrying_if_pruned
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.run import Run

_DELETED = "it was deleted during the copy"
_STYLES = {
    "copied": "green",
    "repaired": "green",
    "present": "dim",
    "skipped": "yellow",
    "damaged": "bold red",
}


def cp(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="The run's path or URL, or its YAML file.")],
    destination: Annotated[
        str, typer.Argument(metavar="DEST", help="A new run, or an earlier copy of this one.")
    ],
    steps: Steps = None,
    newest: Newest = False,
    repair: Annotated[
        bool, typer.Option("--repair", help="Also check what DEST already has, and replace damaged files.")
    ] = False,
    same_run: Annotated[
        bool, typer.Option("--same-run", help="Take DEST for a copy of SOURCE, though they share no job.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Copy a run's checkpoints to another URL, on any storage, with their order, lineage and pins.

    Each checkpoint is read back and checked before it becomes visible, so it is whole or absent. Run the
    command again to continue after an interruption, or to bring a copy up to date. Nothing is deleted.

    Examples:
      ckptio cp runs/first s3://bucket/first
      ckptio cp run.yaml /mnt/archive/first --newest
    """
    source_config = config_of(source)
    target_config = config_of(destination)
    origin = run_of(source_config)
    target = run_of(target_config)
    if source_config.storage_options == target_config.storage_options and origin.url == target.url:
        raise ConfigError(f"The source and the destination are both {origin.url}.")
    copy = partial(
        _copy, origin, target, steps, newest=newest, repair=repair, same_run=same_run, as_json=as_json
    )
    retrying_if_pruned(copy, is_newest=not steps)


def _copy(
    origin: Run,
    target: Run,
    steps: list[int] | None,
    *,
    newest: bool,
    repair: bool,
    same_run: bool,
    as_json: bool,
) -> None:
    in_origin = inventory_of(origin)
    commits, damaged = choose_commits(origin, in_origin, steps, newest)
    in_target = Inventory.of(target)
    refuse_other_run(origin, in_origin, target, in_target, same_run)
    adds_commits = any(commit.sequence not in in_target.commits for commit in commits)
    if adds_commits and in_target.listing.head > in_origin.listing.head and not (repair or same_run):
        raise AlreadyExistsError(
            f"{target.url} has later commits than {origin.url}, so it may have been trained on since it was "
            "copied. Copy to a new URL or, if it has not, pass --same-run."
        )

    started = time.monotonic()
    run_copier = _RunCopier(origin, in_origin, target, in_target, repair=repair, chosen=bool(steps or newest))
    outcomes = []
    for outcome in run_copier.copy(commits, damaged):
        outcomes.append(outcome)
        if not as_json:
            _print_outcome(outcome)
    if all(outcome.reason == _DELETED for outcome in outcomes):
        raise PrunedError(f"The checkpoints of {origin.url} were all deleted while they were being copied.")
    _summarize(origin, target, outcomes, time.monotonic() - started, as_json)


@dataclass
class _CopyOutcome:
    """What became of one checkpoint. The fields are the keys of its JSON."""

    step: int | None
    """`None` if the commit cannot be read."""
    sequence: int
    status: str
    """One of the keys of `_STYLES`."""
    sent: int = 0
    kept: int = 0
    """Bytes that the target had already."""
    reason: str = ""


class _RunCopier:
    """Decides for each checkpoint whether to copy it, and does so."""

    def __init__(
        self,
        origin: Run,
        in_origin: Inventory,
        target: Run,
        in_target: Inventory,
        *,
        repair: bool,
        chosen: bool,
    ) -> None:
        """With `chosen`, the user has asked for particular checkpoints, so none is skipped."""
        self._origin = origin
        self._in_origin = in_origin
        self._target = target
        self._in_target = in_target
        self._repair = repair
        self._chosen = chosen
        self._disowned = {sequence for commit in in_target.commits.values() for sequence in commit.abandoned}
        """What the target's commits so far mark as abandoned."""

    def copy(self, commits: list[Commit], damaged: list[int]) -> Iterator[_CopyOutcome]:
        """Copy the checkpoints one by one. `damaged` are the sequences of the commits that cannot be read."""
        for sequence in damaged:
            yield _CopyOutcome(None, sequence, "damaged", reason=str(self._in_origin.damaged[sequence]))
        # Abandoned checkpoints go last, and only behind a commit that disowns them: wherever the copy stops,
        # autoresume must not find one of them newest.
        ordered = sorted(commits, key=self._in_origin.is_abandoned)
        for number, commit in enumerate(ordered, start=1):
            outcome = self._copy_one(commit, f"{number} of {len(commits)}")
            if outcome.status not in ("skipped", "damaged"):
                self._copy_notes(commit)
            yield outcome

    def _copy_notes(self, commit: Commit) -> None:
        """Bring late metrics and a pin along. A pin that only the target has stays."""
        note = self._in_origin.note_on(commit)
        if note.metrics or note.pinned:
            with suppress(PrunedError):  # By a job that trains on the copy.
                amend(self._target, commit, Note(metrics=note.metrics, pinned=note.pinned or None))

    def _copy_one(self, commit: Commit, place: str) -> _CopyOutcome:
        outcome = partial(_CopyOutcome, commit.step, commit.sequence)
        in_target = self._in_target
        mends_commit = (
            self._repair
            and commit.sequence in in_target.damaged
            and commit.attempt in in_target.listing.attempts
        )
        is_there = mends_commit or (commit.sequence in in_target.commits and in_target.is_present(commit))
        if is_there and not self._repair:
            return outcome("present")
        if reason := self._reason_to_skip(commit):
            return outcome("skipped", reason=reason)
        try:
            copier = Copier(Checkpoint(self._origin, commit), self._target)
            with progress(f"Copying step {commit.step} ({place})", copier.size) as advance:
                sent, kept, changed = copier.run(advance, mends_commit)
        except CorruptError as error:
            return outcome("damaged", reason=str(error))
        except NotFoundError:
            if self._chosen:
                raise
            return outcome("skipped", reason=_DELETED)
        self._disowned.update(commit.abandoned)
        if not is_there:
            return outcome("copied", sent, kept)
        return outcome("repaired" if changed else "present", sent, kept)

    def _reason_to_skip(self, commit: Commit) -> str | None:
        if self._chosen:
            return None
        if not self._in_origin.is_present(commit):
            return "a folder of it is gone"
        if self._in_origin.is_abandoned(commit) and commit.sequence not in self._disowned:
            return "it is abandoned, and no later checkpoint has been copied"
        return None


def _print_outcome(outcome: _CopyOutcome) -> None:
    text = f"commit {outcome.sequence}" if outcome.step is None else f"step {outcome.step}"
    if outcome.reason:
        text += f": {outcome.reason}"
    elif outcome.status != "present":
        text += f": {format_size(outcome.sent)} sent"
        if outcome.kept:
            text += f", {format_size(outcome.kept)} already there"
    say(Styled(f"{outcome.status:8}", _STYLES[outcome.status]), f"  {text}")


def _summarize(origin: Run, target: Run, outcomes: list[_CopyOutcome], seconds: float, as_json: bool) -> None:
    """Print the last line or the JSON, and raise if a checkpoint is damaged or none could be copied."""
    sent = sum(outcome.sent for outcome in outcomes)
    counts = Counter(outcome.status for outcome in outcomes)
    copied = counts["copied"] + counts["repaired"]
    if as_json:
        checkpoints = [asdict(outcome) for outcome in outcomes]
        print_json(
            {"source": origin.url, "destination": target.url, "sent": sent, "checkpoints": checkpoints}
        )
    elif copied:
        say()
        say(
            f"Copied and verified {counted(copied, 'checkpoint')} to {target.url}: {format_size(sent)} in ",
            f"{seconds:.1f} s ({format_size(sent / seconds)}/s).",
        )
    elif counts["present"] == len(outcomes):
        say()
        say(f"{target.url} is up to date.")
    if counts["damaged"]:
        raise CorruptError(
            f"{counted(counts['damaged'], 'checkpoint')} of {origin.url} could not be copied, being damaged."
        )
    if not copied + counts["present"]:
        raise NotFoundError(f"No checkpoint of {origin.url} could be copied.")
