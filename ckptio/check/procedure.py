"""The launches of a check, in their order."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ckptio.check.launch import LaunchError, uninterrupted
from ckptio.check.trace import LaunchName, Trace
from ckptio.check.verdict import ResumeVerdict, judge, needs_repeat
from ckptio.errors import ConfigError


def run_check(launch: Callable[[LaunchName], list[Trace]]) -> ResumeVerdict:
    """Launch the command as often as the verdict needs. `launch` gives the trace of each rank."""
    straight = launch("straight")
    if not any(run.has_resumed for trace in straight for run in trace.runs.values()):
        return judge(straight)
    restart = None
    try:
        restart = launch("restart")
        repeat = launch("repeat") if needs_repeat(straight, restart) else None
    except LaunchError:
        verdict = judge(straight, restart)
        if verdict.faults:  # They are the likely reason.
            return verdict
        raise
    verdict = judge(straight, restart, repeat)
    if not (verdict.faults or verdict.has_compared):
        raise LaunchError("The restart had no update and no call to save in common with the first launch.")
    return verdict


@contextmanager
def scratch_folder(parent: Path | None, *, keep: bool) -> Iterator[Path]:
    """A new folder in `parent`, or among the temporary files."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="ckptio-check-", dir=parent)).resolve()
    except OSError as error:
        raise ConfigError(
            f"Cannot make a scratch folder in {parent or tempfile.gettempdir()}: {error.strerror}. Give --scratch "
            "a folder that exists, with room for one checkpoint."
        ) from None
    try:
        yield folder
    finally:
        if not keep:
            with uninterrupted():
                shutil.rmtree(folder, ignore_errors=True)
