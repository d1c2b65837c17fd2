"""Count a rank's steps, record them, and stop the rank when it has done enough.

The *steps* are counted in two ways, and the higher count holds: by the calls of `maybe_save` and `save`, which some
scripts make rarely, and by the optimizers' updates, which a compiled or hand-written one does not show.
"""

import os
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ckptio.check import CHECK_VARIABLE, variables
from ckptio.check.digests import (
    digest_random_state,
    digest_tensors,
    loader_names,
    observe_entries,
    tensors_in,
)
from ckptio.check.processes import end_processes, shared_memory_files
from ckptio.check.trace import (
    ORDERS,
    STATUS,
    TRACE,
    LaunchOrders,
    Moment,
    RankStatus,
    Trace,
    read_file,
    write_file,
)
from ckptio.distributed.world import global_rank_and_size, is_distributed
from ckptio.errors import ConfigError
from ckptio.state.entries import State
from ckptio.state.holdings import parameters_of

_MOST_EARLIER_INPUTS = 1000


@cache
def recorder_of(pid: int) -> "TraceRecorder":
    """A process has one, however many checkpointers it builds."""
    return TraceRecorder(Path(os.environ[CHECK_VARIABLE]))


class TraceRecorder:
    """Builds a rank's trace. Only the thread that has built the first checkpointer is watched."""

    def __init__(self, folder: Path) -> None:
        try:
            self.orders = read_file(folder / ORDERS, LaunchOrders)
        except OSError as error:
            raise ConfigError(
                f"{CHECK_VARIABLE} is set, but `ckptio check-resume` is not waiting at {folder} ({error.strerror}). "
                "On several nodes, give it a --scratch folder that all of them mount. To train, unset the variable."
            ) from None
        self.folder = folder
        rank = global_rank_and_size().rank if is_distributed() else int(os.environ.get("RANK") or 0)
        self.status = RankStatus(rank, is_comparing=self.orders.name != "straight")
        self.trace = Trace(status=self.status)
        self._owner = (os.getpid(), threading.get_ident())
        self._older_memory = shared_memory_files()
        self._optimizers: dict[int, Optimizer] = {}
        """Those that have stepped since the resume or the save, by id."""
        self._schedulers: list[str] = []
        """The class of each, at the save."""
        self._saved_schedulers: dict[str, int] = {}
        """How many were saved, by URL."""
        self._counts: Counter[int | str] = Counter()
        """The steps, by the id of an optimizer and by the URL of a checkpointer."""
        self.updates = 0
        self._last_calls: dict[str, tuple[int, int]] = {}
        """By URL: the step of the last call, and `updates` then."""
        self._forwards = 0
        self._forwards_at_update: dict[int, int] = {}
        self._first_module: nn.Module | None = None
        """The first that was given tensors since the last moment."""
        self._inputs: list[str] = []

        register_module_forward_pre_hook(self._before_forward)
        register_optimizer_step_pre_hook(self._before_update)

    def report(self) -> None:
        self.status.steps = max(self._counts.values(), default=0)
        write_file(self.folder / f"{self.status.rank}{STATUS}", self.status)

    # What the probes tell

    def note_resume(self, url: str, step: int) -> None:
        """The steps count from here."""
        self._last_calls[url] = (step, self.updates)
        self.trace.moments.clear()
        self._count_anew()

    def note_call(self, url: str, step: int) -> bool:
        """Count a call that comes between two steps. False if nothing has happened since the last one."""
        if self._last_calls.get(url) == (step, self.updates):
            return False
        self._last_calls[url] = (step, self.updates)
        self._counts[url] += 1
        self.report()
        if not self.status.is_comparing and self.status.steps <= self.orders.restart_after:
            self._look_at_loaders()  # After an epoch, `itertools.cycle` lets go of the loader.
        return True

    def note_save(self, url: str, state: State) -> None:
        """The straight launch has saved `state`."""
        self._saved_schedulers[url] = variables.count_schedulers_in(state.capture())
        self.trace.loaders = sorted({*self.trace.loaders, *loader_names(state)})
        if self.status.is_comparing:  # It follows another checkpointer's save, and is no step of its own.
            self._count_anew()

    def begin_comparing(self, step: int) -> None:
        """In the straight launch, after its save."""
        self._schedulers = variables.scheduler_classes(self._optimizers.values())
        self._look_at_loaders()
        self._keep_earlier_inputs()
        self.trace.saved_step = step
        self.status.is_comparing = True
        self._count_anew()

    def record_call(self, url: str, step: int, state: State) -> None:
        self._record(Moment(source=url, step=step, entries=observe_entries(state)))

    def _count_anew(self) -> None:
        self._counts.clear()
        self._optimizers.clear()  # Both launches must know the same ones.
        self._take_inputs()
        self.report()

    def _look_at_loaders(self) -> None:
        self.trace.reads_loader |= bool(variables.loaders_being_read())
        self.trace.cycled = sorted({*self.trace.cycled, *variables.cycled_loaders()})

    # The hooks

    def _is_watching(self) -> bool:
        return (os.getpid(), threading.get_ident()) == self._owner

    def _before_forward(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        """What the model is given is the batch that counts, whichever loader or prefetcher it has come through."""
        if torch.compiler.is_compiling() or not (torch.is_grad_enabled() and self._is_watching()):
            return
        if self._first_module is not None and module is not self._first_module:
            return
        tensors = [tensor for tensor in tensors_in(arguments) if not tensor.requires_grad]
        has_parameters = next(module.parameters(), None) is not None  # A dataset's transforms have none.
        if tensors and has_parameters:
            self._first_module = module
            self._forwards += 1
            with torch.no_grad():
                self._inputs.append(digest_tensors(tensors))

    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or not self._is_watching():
            return
        key = id(optimizer)
        self._optimizers[key] = optimizer
        self.updates += 1
        if self.status.is_comparing:
            self._record(_moment_before_update(optimizer))
        else:
            self._keep_earlier_inputs()
            if not self._counts:  # A script that saves between epochs has no loop then.
                self._look_at_loaders()

        # An engine may call its optimizer several times in one step, once for each part of the model.
        if not self._forwards or self._forwards_at_update.get(key) != self._forwards:
            self._forwards_at_update[key] = self._forwards
            if self.status.is_comparing and self._counts[key] >= self.orders.steps:
                self.stop()
            self._counts[key] += 1
            self.report()

    def _take_inputs(self) -> list[str]:
        inputs = self._inputs
        self._inputs = []
        self._first_module = None
        return inputs

    def _keep_earlier_inputs(self) -> None:
        self.trace.earlier_inputs += self._take_inputs()
        del self.trace.earlier_inputs[_MOST_EARLIER_INPUTS:]

    def _record(self, moment: Moment) -> None:
        trace = self.trace
        moment.steps_done = self.status.steps
        moment.inputs = self._take_inputs()
        moment.random = digest_random_state()
        if not trace.moments:
            found = variables.ScriptVariables(self._optimizers.values())
            trace.first_variables = found.observed
            steps = {run.start if run.saved is None else run.saved for run in trace.runs.values()}
            trace.step_variables = [
                name for name, value in found.integers.items() if {value, value - 1} & steps
            ]
        trace.moments.append(moment)

    # The end

    def stop(self, *, is_complete: bool = True) -> NoReturn:
        """Write the trace, and wait to be killed. To exit would let a launcher or a shell script go on."""
        self.trace.is_complete = is_complete
        if len(self._schedulers) > sum(self._saved_schedulers.values()):
            self.trace.unsaved_schedulers = sorted(set(self._schedulers))
        self.trace.last_variables = variables.ScriptVariables(self._optimizers.values()).observed
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        write_file(self.folder / f"{self.status.rank}{TRACE}", self.trace)

        # Only a rank on another host gets past this, or one whose check has been killed.
        deadline = time.monotonic() + 2 * self.orders.timeout
        with suppress(OSError):
            while ORDERS in os.listdir(self.folder) and time.monotonic() < deadline:
                time.sleep(0.1)
        end_processes(self.folder, self._older_memory)
        os._exit(1)


@torch.no_grad()
def _moment_before_update(optimizer: Optimizer) -> Moment:
    parameters = list(parameters_of(optimizer))
    states = [optimizer.state.get(parameter) or {} for parameter in parameters]
    by_key = [[state[key] for key in sorted(state, key=str)] for state in states if isinstance(state, dict)]
    rates = [group.get("lr") for group in optimizer.param_groups]
    return Moment(
        source=type(optimizer).__name__,
        rates=[float(rate) for rate in rates if isinstance(rate, int | float | torch.Tensor)],
        weights=digest_tensors(parameters),
        optimizer_state=digest_tensors(tensors_in(by_key)),
    )
