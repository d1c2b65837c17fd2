"""The benchmark of a trainer, in one process and in the middle of its run."""

from contextlib import suppress

import torch

import ckptio
from benchmarks.integrations.sides import in_background, measure, moments, options, show
from benchmarks.measure import scratch


class _Measured(SystemExit):
    """Ends the run, as a clean exit would."""


def batches():
    return [{"x": torch.randn(2048)} for _ in range(8)]


def compare(name, train):
    """`train(url, layers, measure)` starts a run, and between two of its steps calls `measure` with the trainer's
    own side, the callback, the model and the optimizer.
    """
    args = options(name, layers=16)

    def between_steps(own, callback, model, optimizer):
        def resume(path):
            with ckptio.Checkpointer(path, callback.checkpointer.state, background=False) as ckpt:
                ckpt.resume()
            assert ckpt.resumed.source == "storage"

        sides = {name: own, "ckptio": in_background(callback.checkpointer, optimizer, resume)}
        measured = measure(folder, sides, lambda: [*model.parameters(), *moments(optimizer)], args.repeats)
        show(f"{name}, one process", [measured])
        raise _Measured

    with scratch(args.folder) as folder, suppress(_Measured):
        train(folder / "ckptio", args.layers, between_steps)
