"""What the soak's ranks do: resume, train in step with each other, and note all that they see."""

import itertools
import logging
import os
import time
import traceback
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

import ckptio
from ckptio import events
from ckptio.format.records import digest
from ckptio.saving import outage, staging, stalls
from ckptio.tensors import late_copy
from harness.ranks import host_of
from harness.soak import journal
from harness.soak.storage import FlakyStorage

STEP_SECONDS = 0.02


@dataclass(frozen=True, kw_only=True)
class Script:
    """What one job is to do."""

    folder: Path
    number: int
    """How many jobs the run has had before."""
    options: dict
    """For the `Checkpointer`."""
    frozen_floats: int = 1
    has_disks: bool = False
    copies_late: bool = False
    steps: int | None = None
    """By default it trains until it is killed."""

    @property
    def takes_snapshots(self):
        return "memory_interval" in self.options

    @property
    def uses_tiers(self):
        return bool(self.takes_snapshots or self.has_disks or self.options.get("replicas"))

    @property
    def blocks(self):
        return not self.options.get("background", True)

    @property
    def is_impatient(self):
        """Whether its `timeout` is so short that a rank or the storage may miss it."""
        return "timeout" in self.options


def disk_of(folder, host):
    return folder / f"disk-{host}"


def stamp(job, rank, step):
    """Bytes that are in one part and no other, by which its copies can be found."""
    return f"<job {job:6}, rank {rank:3}, step {step:9}>".encode()


def fingerprint(value):
    """A text that stands for a tensor, a plain value, or a dict of those."""
    if isinstance(value, torch.Tensor):
        return digest(f"{value.dtype}{value.shape}".encode() + value.numpy().tobytes())
    if isinstance(value, dict):
        return digest(repr([(key, fingerprint(value[key])) for key in sorted(value)]).encode())
    return repr(value)


def fingerprint_of_tensors(rank, entries):
    """A text that stands for a rank's tensors, whether `entries` has state dicts or comes from `ckptio.load`.

    Those two name an optimizer's tensors differently, so the names do not count.
    """
    wanted = [entries[name] for name in (f"model{rank}", f"optimizer{rank}", "replicated")]
    return fingerprint(dict(enumerate(sorted(map(fingerprint, _tensors_in(wanted))))))


def _tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, dict):
            yield from _tensors_in(value.values())


class _Training:
    """Each rank trains its own model on its own random numbers, so its values differ by rank and step.

    One tensor is replicated, so a rank also reads what another has staged.
    """

    def __init__(self, script, rank):
        self._job = script.number
        self._rank = rank
        layers = [torch.nn.Linear(64, 256), torch.nn.Dropout(), torch.nn.Linear(256, 32)]
        self._model = torch.nn.Sequential(*layers)
        self._model.register_buffer("frozen", torch.rand(script.frozen_floats))
        self._optimizer = torch.optim.Adam(self._model.parameters())
        self._replicated = torch.rand(8192)
        self.state = {
            f"model{rank}": self._model,
            f"optimizer{rank}": self._optimizer,
            "replicated": _on_all_ranks(self._replicated),
            "losses": [],
            "stamp": self._stamp(0),
        }

    def begin_anew(self):
        torch.manual_seed(self._rank)
        with torch.no_grad():
            for tensor in self._model.state_dict().values():
                tensor.uniform_(-0.1, 0.1)
        torch.arange(len(self._replicated), out=self._replicated)

    def step(self, step):
        self._optimizer.zero_grad()
        loss = self._model(torch.randn(8, 64)).square().mean()
        loss.backward()
        self._optimizer.step()
        self._replicated += 1
        self.state["losses"] = [*self.state["losses"][-3:], loss.item()]
        self.state["stamp"] = self._stamp(step)

    def _stamp(self, step):
        return torch.tensor(list(stamp(self._job, self._rank, step)), dtype=torch.uint8)

    def fingerprints(self):
        entries = {
            f"model{self._rank}": self._model.state_dict(),
            f"optimizer{self._rank}": self._optimizer.state_dict()["state"],
            "replicated": self._replicated,
            "losses": self.state["losses"],
            "random": torch.get_rng_state(),
        }
        return {"state": fingerprint(entries), "tensors": fingerprint_of_tensors(self._rank, entries)}


def _on_all_ranks(tensor):
    if not dist.is_initialized():
        return tensor
    return DTensor.from_local(tensor, init_device_mesh("cpu", (dist.get_world_size(),)), [Replicate()])


def train(script):
    """Be one rank of a job."""
    rank = int(os.environ.get("RANK", "0"))
    note = partial(journal.note, script.folder / "journal", rank=rank)
    _log_to_journal(note)
    _shorten_waits(script)
    if script.copies_late:
        _copy_late()
    try:
        _resume_and_train(script, _Training(script, rank), note)
    except BaseException:
        note("raised", error=traceback.format_exc())
        raise


def _resume_and_train(script, training, note):
    storage = FlakyStorage(script.folder)
    storage.install()
    options = {**script.options, "listeners": [partial(_note_event, note)]}
    if script.has_disks:
        options["local_dir"] = disk_of(script.folder, host_of())
    note("starting")
    with ckptio.Checkpointer(storage.url, training.state, **options) as checkpointer:
        note("resuming")
        resumed = checkpointer.resume()
        if not resumed:
            training.begin_anew()
        source = checkpointer.resumed.source if resumed else "nothing"
        note("resumed", step=resumed, source=source, **training.fingerprints())
        for step in itertools.islice(itertools.count(resumed + 1), script.steps):
            training.step(step)
            _compute_together(note)
            note("trained", step=step, **training.fingerprints())
            try:
                if future := checkpointer.maybe_save(step):
                    note("saving", step=step)
                    future.add_done_callback(partial(_note_outcome, note, step))
            except ckptio.CoordinationError as error:
                if not script.is_impatient:
                    raise
                note("failed", step=step, error=repr(error))


def _compute_together(note):
    """Take a step's time. Like the reduction of gradients, this fails when a rank has died."""
    time.sleep(STEP_SECONDS / 2)
    try:
        if dist.is_initialized():
            dist.barrier()
    except RuntimeError:
        note("leaving")
        raise
    time.sleep(STEP_SECONDS / 2)


def _note_outcome(note, step, future):
    if error := future.exception():
        note("failed", step=step, error=repr(error))
    else:
        info = future.result()
        note("acknowledged" if info.sequence is None else "committed", step=info.step)


def _note_event(note, event):
    """A commit behind a resume has no future."""
    if isinstance(event, events.SaveCommitted):
        note("committed", step=event.step)
    elif isinstance(event, events.SavePutOff):
        note("put off", step=event.step, reason=event.reason)


def _log_to_journal(note):
    handler = logging.Handler()
    handler.emit = lambda record: note("log", text=record.getMessage())
    logger = logging.getLogger("ckptio")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.WARNING)


def _shorten_waits(script):
    """Get through an outage in a fraction of the time."""
    # Unlike an assignment, a patch fails if the name is gone. These last until the process ends.
    mock.patch.multiple(outage, _FIRST_PAUSE=0.1, _LONGEST_PAUSE=0.4).start()
    if not script.blocks:  # A blocking save that loses patience fails, and that must take a fault.
        mock.patch.multiple(stalls, PATIENCE=0.7, PATIENCE_IN_AN_OUTAGE=0.2).start()


def _copy_late():
    """Treat the small state as a large one, which is copied in many parts while the agent writes."""
    mock.patch.object(late_copy, "_DEFER_FROM", 0).start()
    mock.patch.object(staging, "_TASK", 16 << 10).start()
