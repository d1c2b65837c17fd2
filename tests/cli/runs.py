"""Make small runs in this process, and damage them."""

import torch

import ckptio


def save(url, steps, state=None, *, back_to=None, metrics=lambda step: None, **options):
    """One job, which saves at each step. By default the state is a tensor that is filled with the step."""
    own = {"w": torch.zeros(4)}
    with ckptio.Checkpointer(
        url, own if state is None else state, background=False, **options
    ) as checkpointer:
        if state is None:
            checkpointer.resume(back_to)
        for step in steps:
            own["w"].fill_(step)
            checkpointer.save(step, metrics=metrics(step))
    return url


def attempt(run, step):
    (folder,) = run.glob(f"step-{step:08}-*")
    return folder


def flip(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1
    path.write_bytes(data)


def files(run):
    """The content of every file, by its path in the run."""
    return {str(path.relative_to(run)): path.read_bytes() for path in run.rglob("*") if path.is_file()}


def steps(run):
    return [info.step for info in ckptio.list_checkpoints(run)]
