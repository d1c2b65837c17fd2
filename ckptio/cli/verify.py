"""`ckptio verify`."""

from dataclasses import asdict
from functools import partial
from typing import Any

from ckptio.cli.arguments import Json, Newest, Steps, Target, choose_commits, inventory_of, open_run
from ckptio.cli.contents import describe_ranks
from ckptio.cli.output import Styled, counted, print_json, say
from ckptio.errors import CorruptError, NotFoundError, PrunedError, listed
from ckptio.format import names
from ckptio.format.records import Commit
from ckptio.log import format_size, log
from ckptio.progress import progress
from ckptio.store.inventory import Inventory
from ckptio.store.newest import retrying_if_pruned
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.read.verify import Problem, Verifier
from ckptio.store.run import Run

_MOST_SHOWN = 20


def verify(target: Target, steps: Steps = None, newest: Newest = False, as_json: Json = False) -> None:
    """Check every byte of a run's checkpoints against its checksum, metadata included.

    For any damage it names the file, the node that wrote it and the tensors in it, and exits with 4.
    It changes nothing, and is safe while the run trains.

    Examples:
      ckptio verify run.yaml
      ckptio verify s3://bucket/run --newest
    """
    check = partial(_verify, open_run(target), steps, newest=newest, as_json=as_json)
    retrying_if_pruned(check, is_newest=not steps)


def _verify(run: Run, steps: list[int] | None, *, newest: bool, as_json: bool) -> None:
    inventory = inventory_of(run)
    commits, damaged = choose_commits(run, inventory, steps, newest)
    by_sequence = {commit.sequence: commit for commit in commits}
    sequences = sorted([*by_sequence, *damaged])
    verifier = Verifier()
    results = []
    for number, sequence in enumerate(sequences, start=1):
        commit = by_sequence.get(sequence)
        if commit is None:
            problems = [Problem(names.commit_path(sequence), str(inventory.damaged[sequence]))]
        else:
            try:
                problems = _check(run, inventory, commit, verifier, f"{number} of {len(sequences)}")
            except NotFoundError:
                if steps or newest:
                    raise
                log.warning("Step %d was deleted while it was being checked.", commit.step)
                continue
        results.append(_json(sequence, commit, problems))
        if not as_json:
            _print(f"step {commit.step}" if commit else f"commit {sequence}", problems)
    _summarize(run, results, verifier, as_json)


def _summarize(run: Run, results: list[dict[str, Any]], verifier: Verifier, as_json: bool) -> None:
    """Print the last line or the JSON, and raise if anything is damaged."""
    if not results:
        raise PrunedError(f"The checkpoints of {run.url} were all deleted while they were being checked.")
    bad = sum(not result["ok"] for result in results)
    if as_json:
        print_json({"url": run.url, "ok": not bad, "bytes": verifier.bytes, "checkpoints": results})
    elif not bad:
        say()
        read = f"{counted(verifier.files, 'data file')}, {format_size(verifier.bytes)}"
        say(f"No damage in {counted(len(results), 'checkpoint')} ({read}).")
    if bad:
        raise CorruptError(
            f"{bad} of {counted(len(results), 'checkpoint')} in {run.url} {'is' if bad == 1 else 'are'} damaged. "
            "If you have a copy of the run, `ckptio cp COPY RUN --repair` restores the files."
        )


def _check(run: Run, inventory: Inventory, commit: Commit, verifier: Verifier, place: str) -> list[Problem]:
    """Check one checkpoint. `place` is for the progress bar, as in "2 of 5"."""
    if commit.attempt not in inventory.listing.attempts and not run.items(commit.attempt):
        error = Checkpoint(run, commit).missing(commit.attempt)
        if not isinstance(error, CorruptError):
            raise error
        record = names.commit_path(commit.sequence)
        return [Problem(commit.attempt, f"{error} If it was deleted on purpose, delete {record} too.")]
    with progress(f"Checking step {commit.step} ({place})", commit.size) as advance:
        return verifier.check(Checkpoint(run, commit), advance)


def _json(sequence: int, commit: Commit | None, problems: list[Problem]) -> dict[str, Any]:
    return {
        "step": commit.step if commit else None,
        "sequence": sequence,
        "ok": not problems,
        "problems": [asdict(problem) for problem in problems],
    }


def _print(what: str, problems: list[Problem]) -> None:
    say(Styled("DAMAGED", "bold red") if problems else Styled("ok     ", "green"), f"  {what}")
    for problem in problems[:_MOST_SHOWN]:
        say("  ", problem.message)
        if problem.node is not None:
            say(f"    written by  node {problem.node}, {describe_ranks(problem.ranks)}")
        if problem.tensors:
            say(f"    tensors     {listed(problem.tensors)}")
    if len(problems) > _MOST_SHOWN:
        say(f"  and {len(problems) - _MOST_SHOWN:,} more; --json lists them all.")
