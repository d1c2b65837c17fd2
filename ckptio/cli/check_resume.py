"""`ckptio check-resume`."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from ckptio.check.launch import Launch
from ckptio.check.procedure import run_check, scratch_folder
from ckptio.check.trace import LaunchName, LaunchOrders, Trace
from ckptio.check.verdict import ResumeVerdict
from ckptio.cli.arguments import Json
from ckptio.cli.exits import ExitCode
from ckptio.cli.output import Styled, counted, note, print_json, say
from ckptio.config import parsers
from ckptio.errors import ConfigError, listed

_ANNOUNCEMENTS = {
    "straight": "Running the command straight through, with a save on the way.",
    "restart": "Running it again, from that save.",
    "repeat": "Something differs. Running it a third time, to see what differs in any two runs.",
}


def check_resume(
    command: Annotated[
        list[str],
        typer.Argument(metavar="-- COMMAND...", help="What starts your training.", show_default=False),
    ],
    steps: Annotated[int, typer.Option(min=2, metavar="N", help="Compare this many steps.")] = 5,
    restart_after: Annotated[
        int,
        typer.Option(min=1, metavar="N", help="Restart at the script's first chance to save after N steps."),
    ] = 3,
    scratch: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="Make the scratch folder in this one, which all nodes must mount."
        ),
    ] = None,
    keep: Annotated[bool, typer.Option("--keep", help="Keep the scratch folder.")] = False,
    timeout: Annotated[
        str, typer.Option(metavar="TIME", help="Give up when the command makes no progress for so long.")
    ] = "10m",
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show the command's output.")] = False,
    as_json: Json = False,
) -> None:
    """Run your training command for a few steps, with and without a restart, and compare.

    It starts from where the real run would, and saves only to a scratch folder. If the two differ, it names the
    first step and entry that do and the likely cause, and exits with 7.

    Examples:
      ckptio check-resume -- python train.py --config run.yaml
      ckptio check-resume --steps 20 -- torchrun --nproc-per-node 8 train.py
    """
    try:
        seconds = parsers.seconds(timeout)
    except ValueError as error:
        raise ConfigError(f"Bad value for --timeout. {error}") from None

    with _exiting_on_signals(), scratch_folder(scratch, keep=keep) as folder:
        if keep:
            note(f"The scratch folder is {folder}.")

        def launch(name: LaunchName) -> list[Trace]:
            note(_ANNOUNCEMENTS[name])
            orders = LaunchOrders(name, restart_after=restart_after, steps=steps, timeout=seconds)
            return Launch(command, folder, orders, show=_show_output if verbose else None).run()

        verdict = run_check(launch)

    if as_json:
        print_json(_as_json(verdict))
    else:
        _print(verdict)
    if verdict.faults:
        raise SystemExit(ExitCode.DIFFERENT)


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Let SIGTERM and a lost terminal unwind the stack, as Ctrl-C does, so that nothing is left behind."""

    def exit_now(number: int, _: object) -> NoReturn:
        raise SystemExit(128 + number)

    with ExitStack() as undo:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if (
                threading.current_thread() is threading.main_thread()
                and signal.getsignal(number) == signal.SIG_DFL
            ):
                undo.callback(signal.signal, number, signal.signal(number, exit_now))
        yield


def _show_output(line: str) -> None:
    note("  | ", line)


def _print(verdict: ResumeVerdict) -> None:
    start = "a new run" if verdict.start_step is None else f"step {verdict.start_step} of {verdict.start_url}"
    say(f"Began with {start}, on {counted(verdict.ranks, 'rank')}, and saved step {verdict.saved_step}.")
    compared = f"steps {verdict.saved_step + 1} to {verdict.last_step}"
    if verdict.is_nondeterministic:
        say(
            Styled("The arithmetic is nondeterministic:", "bold yellow"),
            " two restarts from one checkpoint come to different weights, so those cannot be compared. The cause is a "
            "kernel, or a source of randomness that has no seed. Try torch.use_deterministic_algorithms(True).",
        )
    if verdict.faults:
        _print_faults(verdict)
    elif verdict.is_nondeterministic:
        say(
            Styled("No fault found:", "bold green"),
            f" the restored weights, and the batches, random state and learning rates of {compared} are equal.",
        )
    else:
        say(Styled("The script resumes exactly:", "bold green"), f" {compared} are the same after a restart.")
    for text in verdict.notes:
        say(Styled("Note: ", "yellow"), text)


def _print_faults(verdict: ResumeVerdict) -> None:
    say(Styled("The script does not resume exactly.", "bold red"))
    for fault, ranks in verdict.faults.items():
        place = ["Later" if fault.step is None else f"Step {fault.step}"]
        if fault.entry:
            place.append(fault.entry)
        if len(ranks) < verdict.ranks:
            place.append(f"rank {listed(ranks)}")
        say()
        say(Styled(f"{', '.join(place)}: ", "bold"), fault.what)
        say("  Likely cause: ", fault.cause)
    if (first := verdict.first_difference) and not verdict.is_nondeterministic:
        say()
        say(f"The first result that differs is {first.entry}, after step {first.step}.")


def _as_json(verdict: ResumeVerdict) -> dict[str, Any]:
    first = verdict.first_difference
    return {
        "passed": not verdict.faults,
        "nondeterministic": verdict.is_nondeterministic,
        "faults": [{**fault._asdict(), "ranks": ranks} for fault, ranks in verdict.faults.items()],
        "first_difference": first._asdict() if first else None,
        "notes": verdict.notes,
        "start": None
        if verdict.start_step is None
        else {"url": verdict.start_url, "step": verdict.start_step},
        "saved_step": verdict.saved_step,
        "last_step": verdict.last_step,
        "ranks": verdict.ranks,
        "launches": verdict.launches,
    }
