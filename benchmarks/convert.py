"""Time export, import and loading of foreign files beside safetensors' and torch's own tools.

    python -m benchmarks.convert [--repeats 3] [--folder DIR] [--only formats|options]

The data is GPT-2 124M's weights. Every source starts outside the page cache, and every result is made durable
and checked. An average is of three checkpoints. torch is imported before any clock starts.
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


def conversions(run, torch_file, safetensors_file, folder):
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
                safetensors_file,
                "out.safetensors",
                lambda out: save_file(load_file(safetensors_file), out),
                load_file,
            ),
        },
        "Checkpoint to torch.save": {
            "ckptio": (
                run,
                "out.pt",
                lambda out: command("export", run, out, "--key", "model"),
                torch.load,
            ),
            "dcp_to_torch_save": (
                folder,
                "out.pt",
                lambda out: dcp_to_torch_save(folder, out),
                torch.load,
            ),
            "torch.load(mmap) + torch.save": (
                torch_file,
                "out.pt",
                lambda out: torch.save(torch.load(torch_file, mmap=True), out),
                torch.load,
            ),
        },
        "torch.save to checkpoint": {
            "ckptio": (torch_file, "out", lambda out: command("import", torch_file, out), read_run),
            "torch_save_to_dcp": (
                torch_file,
                "out",
                lambda out: torch_save_to_dcp(torch_file, out),
                read_dcp,
            ),
        },
    }


def cast(weights, dtype):
    return {name: tensor.to(dtype) for name, tensor in weights.items()}


def average(files, load):
    """In place and in float32, with one file open at a time: the fastest way that torch has."""
    total = load(files[0])
    for file in files[1:]:
        for name, tensor in load(file).items():
            total[name].add_(tensor)
    return {name: tensor.div_(len(files)) for name, tensor in total.items()}


def load_mapped(path):
    return torch.load(path, mmap=True)


def recipes(history):
    """For each row: its options, and what a peer does with a way to load and a file for each checkpoint."""
    return {
        "as bfloat16": (["--dtype", "bf16"], lambda load, files: cast(load(files[-1]), torch.bfloat16)),
        "averaged": (["--average-last", history], lambda load, files: average(files, load)),
        "averaged, as bfloat16": (
            ["--average-last", history, "--dtype", "bf16"],
            lambda load, files: cast(average(files, load), torch.bfloat16),
        ),
    }


def benchmark_options(root, repeats, history=3):
    """Export with `--dtype` and `--average-last`. The peers get files that hold only the weights, each once."""
    weights = {name: parameter.detach() for name, parameter in gpt2_model().named_parameters()}
    run = root / "history"
    folders = {"safetensors": root / "safetensors", "pt": root / "pt"}
    for folder in folders.values():
        folder.mkdir()
    with ckptio.Checkpointer(run, {"model": weights}, background=False, keep_last=history) as ckpt:
        for step in range(1, history + 1):
            torch._foreach_mul_(list(weights.values()), 1.25)
            ckpt.save(step)
            save_file(weights, folders["safetensors"] / f"{step}.safetensors")
            torch.save(weights, folders["pt"] / f"{step}.pt")
    make_durable(root)
    peers = {
        "safetensors": ("load_file + save_file", load_file, save_file),
        "pt": ("torch.load(mmap) + torch.save", load_mapped, torch.save),
    }

    results = Results(f"GPT-2 124M, {sum(tensor.nbytes for tensor in weights.values()) / 1e6:.0f} MB, cold")

    def time_export(row, contender, source, out, export):
        evict(source)
        results.add(row, contender, timed(lambda: (export(), make_durable(out))))

    def compare(row, suffix, options, compute, is_checked):
        peer, load, save = peers[suffix]
        files = sorted(folders[suffix].iterdir())
        ours, theirs = root / f"ours.{suffix}", root / f"theirs.{suffix}"
        time_export(row, "ckptio", run, ours, lambda: command("export", run, ours, "-k", "model", *options))
        time_export(row, peer, folders[suffix], theirs, lambda: save(compute(load, files), theirs))
        if is_checked:
            torch.testing.assert_close(load(ours), load(theirs))
        ours.unlink()
        theirs.unlink()

    for repeat in range(repeats):
        for suffix in peers:
            for name, (options, compute) in recipes(history).items():
                compare(f"To .{suffix}, {name}", suffix, options, compute, is_checked=not repeat)
    results.show()


def loads(model, torch_file, safetensors_file, folder):
    """For each row: its source, and each contender's way to load that into the model."""

    def ours(path):
        return lambda: ckptio.load(path, {"model": model})

    return {
        "Load safetensors": (
            safetensors_file,
            {
                "ckptio": ours(safetensors_file),
                "load_file": lambda: model.load_state_dict(load_file(safetensors_file)),
            },
        ),
        "Load torch.save": (
            torch_file,
            {
                "ckptio": ours(torch_file),
                "torch.load(mmap)": lambda: model.load_state_dict(torch.load(torch_file, mmap=True)),
            },
        ),
        "Load DCP": (
            folder,
            {"ckptio": ours(folder), "dcp.load": lambda: dcp.load(model.state_dict(), checkpoint_id=folder)},
        ),
    }


def benchmark_formats(root, repeats):
    model = gpt2_model()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    run, torch_file, safetensors_file, folder = (
        root / name for name in ("run", "weights.pt", "weights.safetensors", "dcp")
    )
    with ckptio.Checkpointer(run, {"model": model}, background=False) as ckpt:
        ckpt.save(1)
    torch.save(weights, torch_file)
    save_file(weights, safetensors_file)
    dcp.save(weights, checkpoint_id=folder)
    make_durable(root)

    def check(loaded):
        assert loaded.keys() == weights.keys() and all(
            torch.equal(loaded[name], weights[name]) for name in weights
        )

    results = Results(f"GPT-2 124M, {sum(tensor.nbytes for tensor in weights.values()) / 1e6:.0f} MB, cold")
    for repeat in range(repeats):
        for row, contenders in conversions(run, torch_file, safetensors_file, folder).items():
            for contender, (source, name, convert, read) in contenders.items():
                out = root / "results" / name
                out.parent.mkdir()
                evict(source)
                results.add(row, contender, timed(lambda: (convert(out), make_durable(out))))  # noqa: B023
                if not repeat:
                    check(read(out))
                shutil.rmtree(out.parent)
        for row, (source, contenders) in loads(model, torch_file, safetensors_file, folder).items():
            for contender, load in contenders.items():
                torch._foreach_zero_(list(model.state_dict().values()))
                evict(source)
                results.add(row, contender, timed(load))
                check(model.state_dict())
    results.show()


BENCHMARKS = {"formats": benchmark_formats, "options": benchmark_options}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="where to write; by default runs/ in the checkout")
    parser.add_argument("--only", choices=BENCHMARKS, help="one of the two tables")
    arguments = parser.parse_args()
    logging.getLogger("ckptio").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    for name, benchmark in BENCHMARKS.items():
        if arguments.only in (None, name):
            with scratch(arguments.folder) as root:
                benchmark(root, arguments.repeats)
