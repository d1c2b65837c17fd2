"""Time a load with `rename`, `skip` and `grow` beside the same surgery by hand.

    python -m benchmarks.transforms [--repeats 3] [--folder DIR]

GPT-2 124M becomes the backbone of a model with 1,000 more tokens and a new last block. Every source starts outside
the page cache, and every result is checked.
"""

import argparse
import logging
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from torch import nn

import ckptio
from benchmarks.measure import Results, evict, make_durable, scratch, timed
from benchmarks.workloads import gpt2_model

EMBEDDING = "wte.weight"
NEW_BLOCK = "h.11."


def with_ckptio(student, source):
    ckptio.load(
        source,
        {"student": student},
        rename={"model/": "student/backbone."},
        skip=[f"student/backbone.{NEW_BLOCK}*"],
        grow=[f"student/backbone.{EMBEDDING}"],
    )


def by_hand(read, student, source):
    saved = read(source)
    embedding = saved.pop(EMBEDDING)
    student.backbone.wte.weight.detach()[: len(embedding)] = embedding
    kept = {f"backbone.{key}": value for key, value in saved.items() if not key.startswith(NEW_BLOCK)}
    student.load_state_dict(kept, strict=False)


def check(student, weights):
    for key, value in student.backbone.state_dict().items():
        loaded = value[: len(weights[key])]
        assert not loaded.any() if key.startswith(NEW_BLOCK) else torch.equal(loaded, weights[key]), key


def benchmark(root, repeats):
    model = gpt2_model()
    weights = model.state_dict()
    run, safetensors_file, torch_file = root / "run", root / "model.safetensors", root / "model.pt"
    with ckptio.Checkpointer(run, {"model": model}, background=False) as ckpt:
        ckpt.save(1)
    save_file(weights, safetensors_file)
    torch.save(weights, torch_file)
    make_durable(root)

    student = nn.ModuleDict({"backbone": gpt2_model()})
    student.backbone.wte = nn.Embedding(len(weights[EMBEDDING]) + 1000, weights[EMBEDDING].shape[1])
    contenders = {
        "ckptio": (run, with_ckptio),
        "ckptio, from safetensors": (safetensors_file, with_ckptio),
        "load_file, by hand": (safetensors_file, partial(by_hand, load_file)),
        "torch.load(mmap), by hand": (torch_file, partial(by_hand, partial(torch.load, mmap=True))),
    }
    results = Results("GPT-2 124M, cold")
    for _ in range(repeats):
        for name, (source, load) in contenders.items():
            for parameter in student.parameters():
                parameter.detach().zero_()
            evict(source)
            results.add("Rename, skip and grow", name, timed(partial(load, student, source)))
            check(student, weights)
    results.show()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder")
    arguments = parser.parse_args()
    logging.getLogger("ckptio").setLevel("WARNING")
    with scratch(arguments.folder) as folder:
        benchmark(folder, arguments.repeats)
