"""The table of commands, and running one of them."""

import gc
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Annotated, Any, NamedTuple

import typer

from ckptio import __version__
from ckptio.backends.redact import hide_secrets
from ckptio.cli.exits import EXIT_CODES_HELP, exit_code_of


class Command(NamedTuple):
    """Where in this package a command is, and its line in `ckptio --help`."""

    module: str
    function: str
    summary: str


COMMANDS = {
    "ls": Command("ls", "ls", "List the checkpoints of a run."),
    "show": Command("show", "show", "Show what a checkpoint holds, or one tensor's statistics."),
    "state": Command("state", "state", "Show where the data loaders stand."),
    "verify": Command("verify", "verify", "Check every byte against its checksum."),
    "diff": Command("diff", "diff", "Compare two checkpoints."),
    "export": Command("convert", "export", "Write a checkpoint in another format."),
    "import": Command("convert", "import_", "Make a checkpoint from another format."),
    "cp": Command("cp", "cp", "Copy checkpoints to another run, on any storage."),
    "rollback": Command("steer", "rollback", "Go back to an earlier checkpoint, for every restart."),
    "pin": Command("steer", "pin", "Keep a checkpoint from being pruned."),
    "unpin": Command("steer", "unpin", "Take a pin back."),
    "rm": Command("steer", "rm", "Delete checkpoints by their steps."),
    "gc": Command("gc", "gc", "Delete old checkpoints and the remains of failed saves."),
    "check-resume": Command("check_resume", "check_resume", "Prove that a training script resumes exactly."),
    "doctor": Command("doctor", "doctor", "Test a storage, and free what dead jobs left on this host."),
}


def main(args: Sequence[str] | None = None) -> int:
    """Run a command, by default the one in `sys.argv`, and return its exit code."""
    if args is not None:
        return exit_code_of(lambda: _run(list(args)))
    # The process is ours. Importing an S3 client makes many objects and no garbage: looking through them
    # again and again, and once more at the exit, would be a good part of a short command.
    gc.set_threshold(200_000)
    try:
        return main(sys.argv[1:])
    finally:
        gc.freeze()


def _run(words: list[str]) -> None:
    try:
        code = typer.main.get_command(_app(words))(words, prog_name="ckptio", standalone_mode=False)
    except Exception as error:
        usage: Any = error  # Typer's usage errors have no public base class.
        if not hasattr(usage, "format_message"):
            raise
        # It quotes the words that it could not place, and one may be a URL, or the part of one after a space.
        usage.message = hide_secrets(usage.message, words, " ".join(words))
        usage.show()
        code = usage.exit_code
    raise SystemExit(code)


def _app(words: list[str]) -> typer.Typer:
    """Build the parser. Only the command that `words` name is imported; the others are there to be listed."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback(help=_help(_root), epilog=_keep_lines(EXIT_CODES_HELP))(_root)
    chosen = next((word for word in words if not word.startswith("-")), None)
    for name, (module, function, summary) in COMMANDS.items():
        if name == chosen:
            command = getattr(import_module(f"ckptio.cli.{module}"), function)
            app.command(name, help=_help(command), short_help=summary, epilog=_keep_lines(EXIT_CODES_HELP))(
                command
            )
        else:
            app.command(name, short_help=summary)(lambda: None)
    return app


def _help(command: Callable[..., object]) -> str:
    return "\n\n".join(map(_keep_lines, (inspect.getdoc(command) or "").split("\n\n")))


def _keep_lines(paragraph: str) -> str:
    """Mark a paragraph with indented lines, so that Typer does not wrap it."""
    return f"\b\n{paragraph}" if "\n  " in f"\n{paragraph}" else paragraph


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ckptio {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Inspect, steer, check, copy and convert the checkpoints of PyTorch training runs.

    A run is given as a path, an fsspec URL, or the YAML file that it was trained with.

    Examples:
      ckptio ls run.yaml
      ckptio verify s3://bucket/run --step 500
    """
