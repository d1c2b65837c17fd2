"""How a command ends: one message for an expected failure, and an exit code."""

import logging
import os
import sys
from collections.abc import Callable
from enum import IntEnum

from ckptio import errors
from ckptio.cli.output import Styled, note
from ckptio.log import log


class ExitCode(IntEnum):
    """Scripts rely on these numbers; docs/command-line.md lists them."""

    OK = 0
    FAILED = 1
    USAGE = 2
    NOT_FOUND = 3
    DAMAGED = 4
    STORAGE = 5
    EXISTS = 6
    DIFFERENT = 7
    INTERRUPTED = 130
    PIPE_CLOSED = 141


EXIT_CODES_HELP = """Exit codes:
  0 success          2 bad arguments or YAML   4 damage found     6 the destination is taken
  1 other failure    3 no such run or step     5 storage failed   7 diff or check-resume: they differ"""

_CODES: dict[type[Exception], ExitCode] = {
    errors.ConfigError: ExitCode.USAGE,
    errors.NotFoundError: ExitCode.NOT_FOUND,
    errors.CorruptError: ExitCode.DAMAGED,
    errors.StorageError: ExitCode.STORAGE,
    errors.AlreadyExistsError: ExitCode.EXISTS,
    OSError: ExitCode.STORAGE,
}


class _LogHandler(logging.Handler):
    """Prints the library's messages through `output`, since they too may quote stored names."""

    def emit(self, record: logging.LogRecord) -> None:
        note(Styled("warning: ", "yellow") if record.levelno >= logging.WARNING else "", record.getMessage())


def exit_code_of(command: Callable[[], object]) -> int:
    """Run a command, print its failure if it is an expected one, and return the exit code."""
    handler = _LogHandler()
    log.addHandler(handler)
    try:
        try:
            command()
        finally:
            sys.stdout.flush()
    except SystemExit as end:
        # Typer ends every command this way, and reports a closed pipe as a failure.
        return ExitCode.PIPE_CLOSED if isinstance(end.__context__, BrokenPipeError) else int(end.code or 0)
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits.
        return ExitCode.PIPE_CLOSED
    except (errors.CheckpointError, OSError) as error:
        first, *rest = str(error).split("\n")
        note(Styled("error: ", "bold red"), first)
        for line in rest:
            note("  ", line)
        return next(
            (code for error_class, code in _CODES.items() if isinstance(error, error_class)), ExitCode.FAILED
        )
    finally:
        log.removeHandler(handler)
    return ExitCode.OK
