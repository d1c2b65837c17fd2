"""Run a command of the manual as a scheduler does: whenever it is killed, start it again unchanged.

Each process dies of SIGKILL at the first chosen stage at which none has died before it. So one run meets them all.
"""

import hashlib
import json
import os
import random
import re
import runpy
import signal
import sys
from dataclasses import dataclass
from functools import partialmethod
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import ckptio
from ckptio.backends.posix import PosixBackend
from harness import ranks
from tests.support.training import die, rank


@dataclass(frozen=True)
class Kills:
    """Where a command's processes die. With the defaults, none does."""

    at_calls: bool = False
    """Before and after each call of ckptio's."""
    at_writes: bool = False
    """Before each change to the storage, and after each commit and note. Saves then block, or an agent would write."""
    share: float = 1.0
    """Of those stages, a seeded sample of about this share."""
    background: bool = False
    world: int = 1


def run_to_the_end(command, folder, kills):
    """Returns the stages at which the command's processes died."""
    deaths = []
    while True:
        outcomes = ranks.outcomes(kills.world, _run, command, folder, kills, deaths)
        if ranks.Died(-signal.SIGKILL) not in outcomes:
            for outcome in outcomes:
                if isinstance(outcome, BaseException):
                    outcome.add_note(f"After deaths at {deaths}")
                    raise outcome
            assert outcomes == [0] * kills.world, (command, deaths)
            return deaths
        died_at = records(folder, _deaths_of(command))[-1]
        assert died_at not in deaths
        deaths.append(died_at)
        if "evaluate.py" not in command:
            end_leases(folder, "sweep" if command[0] == "python" else "*")


def end_leases(folder, kind="*"):
    """Make dead processes' leases run out now, and not in a minute."""
    for path in folder.glob(f"runs/*/jobs/**/{kind}.*.until-*"):
        path.rename(path.with_name(re.sub(r"until-\d+", "until-1", path.name)))


def records(folder, name):
    """What the processes have noted: "steps-0" for rank 0's steps, or "scores"."""
    path = folder / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def _note(name, value):
    with open(f"{name}.jsonl", "a") as file:
        file.write(json.dumps(value) + "\n")


def _deaths_of(command):
    return f"deaths-{command[1]}"


def _run(command, folder, kills, deaths):
    """Be one process of the command, and return its exit code."""
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    stages = _Stages(_deaths_of(command), kills, deaths)
    if kills.at_writes:
        stages.watch_writes()
    program, *arguments = command
    if program == "ckptio":
        from ckptio.cli import main

        return main(arguments)

    _record_steps()
    _record_scores()
    if kills.world > 1:
        _distribute()
    if not kills.background:
        ckptio.Checkpointer.__init__ = partialmethod(ckptio.Checkpointer.__init__, background=False)
    stages.watch_calls()
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")
    return 0


class _Stages:
    def __init__(self, journal, kills, deaths):
        self._journal = journal
        self._kills = kills
        self._deaths = deaths
        self._step = None

    def _reach(self, stage):
        if stage not in self._deaths and random.Random(stage).random() < self._kills.share:
            _note(self._journal, stage)
            die()

    def watch_calls(self):
        checkpointer = ckptio.Checkpointer
        self._watch_call(checkpointer, "resume", lambda _: "")
        self._watch_call(checkpointer, "maybe_save", lambda _, step: step)
        self._watch_call(checkpointer, "save", lambda _, step: step)
        self._watch_call(ckptio, "load", lambda *_, step: step)
        self._watch_call(ckptio, "annotate", lambda _, step, metrics: step)

    def _watch_call(self, owner, name, step_of):
        function = getattr(owner, name)

        def watched(*args, **kwargs):
            self._step = step_of(*args, **kwargs)
            call = f"{name}({self._step})"
            if self._kills.at_calls:
                self._reach(f"before {call}")
            result = function(*args, **kwargs)
            is_idle = name == "maybe_save" and result is None  # Then after it is the same as before it.
            if self._kills.at_calls and not is_idle:
                self._reach(f"after {call}")
            return result

        setattr(owner, name, watched)

    def watch_writes(self):
        for name in ("write", "create", "publish", "delete"):
            self._watch_write(name)

    def _watch_write(self, name):
        method = getattr(PosixBackend, name)

        def watched(backend, target, *args):
            paths = [target] if isinstance(target, str) else target
            kind = _kind_of(paths[0]) if paths else "jobs"
            if kind == "jobs":
                return method(backend, target, *args)
            # Once a save is committed, no rerun makes it again. So each later stage waits for another save.
            self._reach(f"before {name} {kind}" + ("" if name == "delete" else f" at {self._step}"))
            result = method(backend, target, *args)
            if name == "create" and kind in ("commits", "notes"):
                self._reach(f"after {name} {kind}")
            return result

        setattr(PosixBackend, name, watched)


def _kind_of(path):
    """What is the same about a file in each rerun."""
    top, *rest = Path(path).parts
    if not top.startswith("step-"):
        return top
    return re.sub(r"[0-9a-f]{6,}|\d+", "N", rest[-1])


def _record_steps():
    """Note each step's samples, loss, weights and learning rate, as the script comes to save it."""
    import project

    loss_of = project.loss_of
    seen = {}

    def noting_loss(model, batch):
        loss = loss_of(model, batch)
        seen.update(samples=batch[0][:, 0].tolist(), loss=loss.item())
        return loss

    def noting_step(checkpointer, save, step):
        state = checkpointer.state
        weights = torch.nn.utils.parameters_to_vector(state["model"].parameters()).detach()
        digest = hashlib.sha256(weights.numpy().tobytes()).hexdigest()
        next_lr = state["optimizer"].param_groups[0]["lr"]
        _note(f"steps-{rank()}", {"step": step, "weights": digest, "next_lr": next_lr, **seen})
        return save(checkpointer, step)

    project.loss_of = noting_loss
    ckptio.Checkpointer.maybe_save = partialmethod(noting_step, ckptio.Checkpointer.maybe_save)
    ckptio.Checkpointer.save = partialmethod(noting_step, ckptio.Checkpointer.save)


def _record_scores():
    """Note each score that the evaluator has worked out, and whether the checkpoint had one already."""
    annotate = ckptio.annotate

    def noting_score(url, step, metrics):
        had_one = any(info.metrics for info in ckptio.list_checkpoints(url) if info.step == step)
        _note("scores", {"step": step, "score": metrics["eval_loss"].item(), "had_one": had_one})
        annotate(url, step, metrics=metrics)

    ckptio.annotate = noting_score


def _distribute():
    """Give the script a DDP model, and each rank its share of the data."""
    import project

    build_model, build_loader = project.build_model, project.build_loader

    def build_share(name, classes):
        dataset = build_loader(name, classes).dataset
        return DataLoader(dataset, batch_size=2, sampler=DistributedSampler(dataset))

    project.build_model = lambda classes: DistributedDataParallel(build_model(classes))
    project.build_loader = build_share
