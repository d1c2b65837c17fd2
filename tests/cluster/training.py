"""The test's side of a run of trainer.py: start it, follow its notes, and compare it with another."""

import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from harness import ranks
from harness.cluster import torchrun
from tests.cluster import trainer
from tests.cluster.trainer import Note, Plan
from tests.support import gates
from tests.support.training import eventually, steps

PATIENCE = 200
"""Seconds for anything that must happen. On a busy machine, the ranks take a minute to start."""


class Storage:
    """A run in a folder that all nodes share. The writes of its data files can be held up."""

    def __init__(self, folder):
        self.path = folder / "run"
        self.url = f"gated://{self.path}"
        search_path = [gates.install(folder), os.environ.get("PYTHONPATH")]
        self.env = {"PYTHONPATH": os.pathsep.join(filter(None, search_path))}
        """With this, a process knows the URL's scheme."""

    def hold_writes(self, only=""):
        """Stall the writes of the files that have `only` in their path."""
        self.path.with_name("only").write_text(only)
        self.path.with_name("hold").touch()

    def release_writes(self):
        self.path.with_name("hold").unlink()

    def commits(self):
        """The steps of the checkpoints."""
        return steps(self.path)


class Training:
    """One start of the trainer. The keywords are the fields of its `Plan`."""

    def __init__(self, folder, url, world_size, **plan):
        self.plan = Plan(url=str(url), notes=tempfile.mkdtemp(prefix="notes-", dir=folder), **plan)
        self.world_size = world_size
        self.arguments = ["-m", trainer.__name__, msgspec.json.encode(self.plan).decode()]
        """Those of torchrun, or of python."""
        self.launchers = []

    @classmethod
    def on_nodes(cls, nodes, storage, *, ranks=None, container=False, **plan):
        """Start it under torchrun."""
        training = cls(storage.path.parent, storage.url, sum(ranks) if ranks else len(nodes), **plan)
        training.launchers = torchrun(
            nodes, *training.arguments, ranks=ranks, env=storage.env, container=container
        )
        return training

    @classmethod
    def as_a_container(cls, node, storage, **plan):
        """Start one rank with no launcher, as the first process of a container."""
        training = cls(storage.path.parent, storage.url, world_size=1, **plan)
        training.launchers = [
            node.start(sys.executable, *training.arguments, env=storage.env, container=True)
        ]
        return training

    @classmethod
    def undisturbed(cls, folder, world_size, *, options=None, **plan):
        """Run it to its end outside the cluster, with blocking saves into the run `folder/reference`."""
        options = {"background": False, **(options or {})}
        training = cls(folder, Path(folder, "reference"), world_size, options=options, **plan)
        ranks.run(world_size, trainer.train, training.plan)
        return training

    def notes(self, rank, kind):
        """A rank's notes of one kind, by step. Of several for one step, the last counts."""
        file = self.plan.notes_of(rank)
        lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
        notes = [msgspec.json.decode(line, type=Note) for line in lines]
        return {note.step: note for note in notes if note.kind == kind}

    def all_have(self, kind, step):
        return all(step in self.notes(rank, kind) for rank in range(self.world_size))

    def wait_until(self, condition):
        """Wait for `condition()`, but not after the training has ended."""

        def holds():
            has_ended = all(launcher.poll() is not None for launcher in self.launchers)
            result = condition()
            assert result or not has_ended, "The training has ended."
            return result

        eventually(holds, PATIENCE)

    def wait_for_pause(self, step):
        """Wait until all ranks pause at `step`, and the snapshot of the step before is acknowledged."""
        self.wait_until(lambda: self.all_have("paused", step) and self.all_have("saved", step - 1))

    def proceed(self, step):
        self.plan.end_of_pause(step).touch()

    def kill_launchers_and_ranks(self):
        """End a job that hangs, and leave its agents alive."""
        for process in [process for launcher in self.launchers for process in launcher.processes()]:
            with suppress(psutil.NoSuchProcess):
                if "ckptio.agent" not in " ".join(process.cmdline()):
                    process.kill()
        self.exit_codes()

    def exit_codes(self):
        """Wait for the launchers."""
        return [launcher.wait(PATIENCE) for launcher in self.launchers]

    def sources(self, step):
        """The tiers from which the ranks have resumed `step`."""
        resumes = [self.notes(rank, "resumed") for rank in range(self.world_size)]
        assert [list(by_step) for by_step in resumes] == [[step]] * self.world_size
        return {tier for by_step in resumes for tier in by_step[step].text.split(" and ")}

    def assert_restored(self, step, reference):
        """The weights, the optimizer and the ballast were those of `reference` after `step`."""
        expected = reference.notes(0, "trained")[step].state
        for rank in range(self.world_size):
            assert self.notes(rank, "resumed")[step].state == expected

    def assert_continues(self, step, reference):
        """After `step`, each rank had the samples, the losses and the state that it had in `reference`."""
        for rank in range(self.world_size):
            ours, theirs = self.notes(rank, "trained"), reference.notes(rank, "trained")
            for later in range(step + 1, trainer.STEPS + 1):
                assert ours[later] == theirs[later]
