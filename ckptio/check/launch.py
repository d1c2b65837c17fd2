"""Run the user's command once, until its ranks have written their traces."""

import os
import re
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

from ckptio.backends.redact import redact
from ckptio.check import CHECK_VARIABLE
from ckptio.check.processes import end_processes, shared_memory_files
from ckptio.check.trace import (
    ORDERS,
    STATUS,
    TRACE,
    LaunchOrders,
    RankStatus,
    Trace,
    files_by_rank,
    read_file,
    write_file,
)
from ckptio.errors import CheckpointError, ConfigError

_POLL_SECONDS = 0.05
_LAST_LINES = 30
_LONGEST_LINE = 2000


class LaunchError(CheckpointError):
    """The command has not come as far as the check needs."""


class Launch:
    """One run of the command. `show` is given each line of its output."""

    def __init__(
        self, command: Sequence[str], scratch: Path, orders: LaunchOrders, show: Callable[[str], None] | None
    ) -> None:
        self._command = command
        self._folder = scratch / orders.name
        self._orders = orders
        self._show = show
        self._last_lines: deque[bytes] = deque(maxlen=_LAST_LINES)
        self._unfinished_line = b""

    def run(self) -> list[Trace]:
        """The trace of each rank. However this ends, no process of the command is left."""
        self._folder.mkdir()
        write_file(self._folder / ORDERS, self._orders)
        log = self._folder / "output.log"
        with log.open("ab") as sink, log.open("rb") as output:
            with self._running(sink) as process:
                problem = self._wait(process, output)
            self._read_output(output, is_over=True)
        if problem:
            raise self._error(problem)
        traces = [read_file(path, Trace) for path in files_by_rank(self._folder, TRACE).values()]
        if not all(trace.is_complete for trace in traces):
            raise self._error("ended its training")
        return traces

    @contextmanager
    def _running(self, sink: BinaryIO) -> Iterator["subprocess.Popen[bytes]"]:
        environment = {"PYTHONUNBUFFERED": "1", **os.environ, CHECK_VARIABLE: str(self._folder)}
        older_memory = shared_memory_files()
        process = None
        try:
            try:
                # In a session of its own, Ctrl-C does not reach it. A script may answer that with an export.
                process = subprocess.Popen(
                    self._command,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=sink,
                    stderr=sink,
                    start_new_session=True,
                )
            except OSError as error:
                raise ConfigError(
                    f"Cannot run {self._without_secrets(self._command[0])!r}: {error.strerror}. Give a program and "
                    "its arguments, as in: ckptio check-resume -- python train.py"
                ) from None
            yield process
        finally:
            with uninterrupted():
                end_processes(self._folder, older_memory)
                if process is not None and process.returncode is None:
                    with suppress(OSError):
                        os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
                (self._folder / ORDERS).unlink(missing_ok=True)  # The ranks of other hosts wait for this.

    def _wait(self, process: "subprocess.Popen[bytes]", output: BinaryIO) -> str | None:
        """Returns what the command has done instead, if its ranks do not all stop with a trace."""
        timeout = self._orders.timeout
        furthest = None
        deadline = time.monotonic() + timeout
        while True:
            code = process.poll()
            self._read_output(output)
            statuses = self._statuses()
            stopped = files_by_rank(self._folder, TRACE)
            if statuses and len(stopped) >= max(len(statuses), *(status.ranks for status in statuses)):
                return None
            if code is not None:
                return _describe_exit(code)
            reached = [self._stage_of(status) for status in statuses]
            if reached != furthest:
                furthest = reached
                deadline = time.monotonic() + timeout
            if time.monotonic() > deadline:
                return f"was stopped after {timeout:g} s without progress (--timeout)"
            time.sleep(_POLL_SECONDS)

    def _stage_of(self, status: RankStatus) -> tuple[bool, int]:
        """Steps that only wait for a save are no progress, or a script that never saves would train to its end."""
        if status.is_comparing:
            return True, status.steps
        return False, min(status.steps, self._orders.restart_after)

    def _statuses(self) -> list[RankStatus]:
        statuses = []
        for path in files_by_rank(self._folder, STATUS).values():
            with suppress(OSError):  # On NFS, a file that has just been replaced may be stale.
                statuses.append(read_file(path, RankStatus))
        return statuses

    # The command's output

    def _read_output(self, output: BinaryIO, *, is_over: bool = False) -> None:
        *lines, self._unfinished_line = (self._unfinished_line + output.read()).split(b"\n")
        if is_over:
            lines.append(self._unfinished_line)
        for line in lines:
            line = line.rstrip().rpartition(b"\r")[2]  # What a progress bar has drawn last.
            if line:
                self._last_lines.append(line)
                if self._show:
                    self._show(self._readable(line))

    def _readable(self, line: bytes) -> str:
        text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", line.decode(errors="replace"))
        indent = " " * (len(text) - len(text.lstrip(" ")))
        return (indent + self._without_secrets(text))[:_LONGEST_LINE]

    def _without_secrets(self, text: str) -> str:
        """A word of the command may be `--token=VALUE`, the VALUE after `--token`, a URL, or a whole shell line."""
        words = [word.strip("'\";") for argument in self._command for word in argument.split()]
        options = [{name: value} for name, value in pairwise(self._command) if name.startswith("-")]
        options += [{name: value} for name, value in pairwise(words) if name.startswith("-")]
        options = [option for option in options if not any("=" in name for name in option)]
        assignments = [{name: value} for name, _, value in (word.partition("=") for word in words)]
        return redact(text, words, options, assignments)

    def _error(self, problem: str) -> LaunchError:
        when = "" if self._orders.name == "straight" else "At the restart, "
        sentence = f"{when}the command {problem} {self._how_far()}"
        lines = [sentence[0].upper() + sentence[1:]]
        if self._last_lines:
            lines += ["Its last output:", *(f"  {self._readable(line)}" for line in self._last_lines)]
        return LaunchError("\n".join(lines))

    def _how_far(self) -> str:
        orders = self._orders
        statuses = self._statuses()
        if not statuses:
            return f"before it built a Checkpointer. It must build one, and be given the variable {CHECK_VARIABLE}."
        slowest = min(statuses, key=lambda status: (status.is_comparing, status.steps))
        if slowest.is_comparing:
            return f"after {slowest.steps} of the {orders.steps} steps that were to be compared (--steps)."
        if slowest.steps < orders.restart_after:
            return f"after {slowest.steps} of the {orders.restart_after} steps before the restart (--restart-after)."
        return f"after {slowest.steps} steps, with no call of save or maybe_save since step {orders.restart_after}."


def _describe_exit(code: int) -> str:
    if code < 0:
        return f"was killed by signal {-code}"
    return f"failed with exit code {code}" if code else "ended"


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C and the like until a clean-up is done."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
