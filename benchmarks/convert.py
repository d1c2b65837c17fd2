"""Time export, import and loading of foreign files beside safetensors' and torch's own tools.

    python -m benchmarks.convert [--repeats 3] [--folder DIR]

The data is GPT-2 124M's weights. Every source starts outside the page cache, and every result is made durable
and checked. torch is imported before any clock starts.
"""

import argparse
import contextlib
import io
import logging
import shutil
import warnings

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save, torch_save_to_dcp

import ckptio
from benchmarks.measure import Results, evict, make_durable, scratch, timed
from benchmarks.workloads import gpt2_model
from ckptio.cli import main


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(list(map(str, words))) == 0


def read_dcp(path):
    items = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    weights = {name: torch.empty(item.size, dtype=item.properties.dtype) for name, item in items.items()}
    dcp.load(weights, checkpoint_id=path)
    return weights


def read_run(path):
    return ckptio.load(path)["model"]


def conversions(run, pt, st, folder):
    """For each row and contender: its source, the name of its result, what makes that, and what reads it."""
    return {
        "Checkpoint to safetensors": {
            "ckptio": (run, "out.safetensors", lambda out: command("export", run, out), load_file),
            "dcp.load + save_file": (
                folder,
                "out.safetensors",
                lambda out: save_file(read_dcp(folder), out),
                load_file,
            ),
            "load_file + save_file": (
                st,
                "out.safetensors",
                lambda out: save_file(load_file(st), out),
                load_file,
            ),
        },
        "Checkpoint to torch.save": {
            "ckptio": (run, "out.pt", lambda out: command("export", run, out, "--key", "model"), torch.load),
            "dcp_to_torch_save": (folder, "out.pt", lambda out: dcp_to_torch_save(folder, out), torch.load),
            "torch.load(mmap) + torch.save": (
                pt,
                "out.pt",
                lambda out: torch.save(torch.load(pt, mmap=True), out),
                torch.load,
            ),
        },
        "torch.save to checkpoint": {
            "ckptio": (pt, "out", lambda out: command("import", pt, out), read_run),
            "torch_save_to_dcp": (pt, "out", lambda out: torch_save_to_dcp(pt, out), read_dcp),
        },
    }


def loads(model, pt, st, folder):
    def ours(path):
        return lambda: ckptio.load(path, {"model": model})

    return {
        "Load safetensors": (
            st,
            {"ckptio": ours(st), "load_file": lambda: model.load_state_dict(load_file(st))},
        ),
        "Load torch.save": (
            pt,
            {
                "ckptio": ours(pt),
                "torch.load(mmap)": lambda: model.load_state_dict(torch.load(pt, mmap=True)),
            },
        ),
        "Load DCP": (
            folder,
            {"ckptio": ours(folder), "dcp.load": lambda: dcp.load(model.state_dict(), checkpoint_id=folder)},
        ),
    }


def benchmark(root, repeats):
    model = gpt2_model()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    run, pt, st, folder = (root / name for name in ("run", "weights.pt", "weights.safetensors", "dcp"))
    with ckptio.Checkpointer(run, {"model": model}, background=False) as ckpt:
        ckpt.save(1)
    torch.save(weights, pt)
    save_file(weights, st)
    dcp.save(weights, checkpoint_id=folder)
    make_durable(root)

    def check(found):
        assert found.keys() == weights.keys() and all(
            torch.equal(found[name], weights[name]) for name in weights
        )

    results = Results(f"GPT-2 124M, {sum(tensor.nbytes for tensor in weights.values()) / 1e6:.0f} MB, cold")
    for repeat in range(repeats):
        for row, contenders in conversions(run, pt, st, folder).items():
            for contender, (source, name, convert, read) in contenders.items():
                out = root / "results" / name
                out.parent.mkdir()
                evict(source)
                results.add(row, contender, timed(lambda: (convert(out), make_durable(out))))  # noqa: B023
                if not repeat:
                    check(read(out))
                shutil.rmtree(out.parent)
        for row, (source, contenders) in loads(model, pt, st, folder).items():
            for contender, load in contenders.items():
                torch._foreach_zero_(list(model.state_dict().values()))
                evict(source)
                results.add(row, contender, timed(load))
                check(model.state_dict())
    results.show()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="where to write; by default runs/ in the checkout")
    arguments = parser.parse_args()
    logging.getLogger("ckptio").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    with scratch(arguments.folder) as root:
        benchmark(root, arguments.repeats)
