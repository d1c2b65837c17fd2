"""A training loop for tests of failing saves, which notes what it is told. For a rank's own process."""

import time
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

import ckptio
from ckptio import events
from ckptio.saving import outage, stalls
from tests.support.gates import warnings_logged
from tests.support.training import rank

EVERY = 100_000
"""An interval that no loop reaches by single steps."""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def barrier():
    if dist.is_initialized():
        dist.barrier()


def on_all_ranks(condition):
    holds = torch.tensor(int(bool(condition)))
    if dist.is_initialized():
        dist.all_reduce(holds, dist.ReduceOp.MIN)
    return bool(holds)


def assert_holds_its_step(url, step=None):
    """The checkpoint of `step`, or the newest, has the values that `Loop` had then. Gives its step."""
    step = step or ckptio.list_checkpoints(url)[-1].step
    loaded = ckptio.load(url, step=step)["w"]
    by_rank = loaded if isinstance(loaded, ckptio.ByRank) else {0: loaded}
    assert all(values.eq(step + its_rank / 8).all() for its_rank, values in by_rank.items())
    return step


def retry_quickly():
    outage._FIRST_PAUSE = outage._LONGEST_PAUSE = 0.05


@contextmanager
def little_patience():
    """Only around saves that are meant to stall. On a loaded machine, others would seem to."""
    usual = stalls.PATIENCE, stalls.PATIENCE_IN_AN_OUTAGE
    stalls.PATIENCE = stalls.PATIENCE_IN_AN_OUTAGE = 0.2
    try:
        yield
    finally:
        stalls.PATIENCE, stalls.PATIENCE_IN_AN_OUTAGE = usual


def open_gate(url, gate):
    """All ranks call this. See `GatedBackend`."""
    barrier()
    (url.parent / gate).unlink(missing_ok=True)
    barrier()


def shut_gate(url, gate, text=""):
    barrier()
    if rank() == 0:
        (url.parent / gate).write_text(text)
    barrier()


class Loop:
    """Its state's values tell the step and the rank."""

    def __init__(self, url, *, resume=True, size=1000, **options):
        self.state = {"w": torch.zeros(size)}
        self.events = []
        self.warnings = warnings_logged()
        self.checkpointer = ckptio.Checkpointer(url, self.state, listeners=[self.events.append], **options)
        self.step = self.checkpointer.resume() if resume else 0

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.checkpointer.__exit__(*exception)

    def train(self, to=None):
        self.step = to or self.step + 1
        self.state["w"].fill_(self.step + rank() / 8)
        return self.step

    def go(self, to=None):
        """One step, or a jump to the step `to`. Gives what `maybe_save` gives."""
        return self.checkpointer.maybe_save(self.train(to))

    def go_until(self, condition, seconds=90):
        deadline = time.monotonic() + seconds
        while not on_all_ranks(condition()):
            assert time.monotonic() < deadline, f"it never happened: {self.events[-5:]}"
            self.go()
            time.sleep(0.01)

    def go_until_committed(self):
        """Until a step after the present one is."""
        present = self.step
        self.go_until(lambda: max(self.steps_of(events.SaveCommitted), default=0) > present)

    def steps_of(self, kind):
        return [event.step for event in self.events if isinstance(event, kind)]

    def was_warned(self, words):
        return any(words in warning for warning in self.warnings)
