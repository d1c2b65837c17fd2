"""A small language model whose parts can be grown, replaced and nested, and sources of every kind for it."""

import ast
import re
from copy import deepcopy

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import ckptio
from ckptio.cli import main

SOURCES = ["run", "zarr", "zstd", "torch", "dcp", "imported"]
WRITERS = {"run": {}, "zarr": {"format": "zarr"}, "zstd": {"compression": "zstd"}}
INTO_STUDENT = {"model/": "student/backbone."}


class Tagger(nn.Module):
    def __init__(self, seed, words=5, classes=3):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(words, 6)
        self.up = nn.Linear(6, 10)
        self.norm = nn.BatchNorm1d(10)
        self.down = nn.Linear(10, 6)
        self.head = nn.Linear(6, classes)

    def forward(self, tokens):
        return self.head(self.down(self.up(self.embed(tokens)).relu()))  # `norm` is here for its buffers.


class Student(nn.Module):
    def __init__(self, seed, **sizes):
        super().__init__()
        self.backbone = Tagger(seed, **sizes)
        self.backbone.norm.running_mean.normal_()

    def forward(self, tokens):
        return self.backbone(tokens)


def train(model, optimizer, steps=1):
    for _ in range(steps):
        model(torch.arange(5)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def trained(make_optimizer=torch.optim.AdamW):
    model = Tagger(1)
    model.norm.running_mean.normal_()
    optimizer = make_optimizer(model.parameters())
    train(model, optimizer, 2)
    return {"model": model, "optimizer": optimizer}


def save(url, state, step=2, **options):
    with ckptio.Checkpointer(url, state, background=False, **options) as ckpt:
        ckpt.save(step)
    return url


def save_as(kind, state, folder):
    """Give the path to load."""
    folder.mkdir(exist_ok=True)
    if kind in WRITERS:
        return save(folder, state, **WRITERS[kind])
    dicts = {name: value.state_dict() for name, value in state.items()}
    if kind == "safetensors":
        save_file(dicts["model"], folder / "model.safetensors")
        return folder
    if kind == "dcp":
        if "optimizer" in state:
            dicts["optimizer"] = get_optimizer_state_dict(state["model"], state["optimizer"])
        dcp.save(dicts, checkpoint_id=folder)
        return folder
    torch.save(dicts, folder / "last.pt")
    if kind == "torch":
        return folder / "last.pt"
    assert main(["import", str(folder / "last.pt"), str(folder / "run")]) == 0
    return folder / "run"


def weights(module):
    return deepcopy(module.state_dict())


def suggested(error):
    """The options that an error's last line suggests, whichever way they are spelt."""
    line = str(error).splitlines()[-1]
    if arguments := re.search(r"add to the call: (.*)", line):
        call = ast.parse(f"load({arguments[1]})", mode="eval").body
        return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    return ast.literal_eval(line.partition("`load_options`: ")[2])
