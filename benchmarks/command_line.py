"""The `ckptio` command, timed as whole processes: python -m benchmarks.command_line --help"""

import argparse
import json
import logging
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from shutil import rmtree

from benchmarks.measure import evict, scratch
from harness.files import files

CHECKPOINTS = 1000
FOLLOWED = 100
# A child's peak memory starts at its parent's, so this process stays small: it never imports torch.
MAKE = "import sys; from benchmarks import command_line as c; getattr(c, sys.argv[1])(*sys.argv[2:])"


def make_many(folder):
    """A run of 10 checkpoints and one of 1,000. They are saved in memory, where that takes no fsync."""
    import fsspec
    import torch

    import ckptio

    logging.getLogger("ckptio").setLevel(logging.WARNING)
    for count in (10, CHECKPOINTS):
        with ckptio.Checkpointer(
            f"memory://{count}", {"w": torch.ones(256)}, background=False
        ) as checkpointer:
            for step in range(1, count + 1):
                checkpointer.save(step * 100, metrics={"loss": 1 / step})
        fsspec.filesystem("memory").get(f"/{count}", f"{folder}/{count}", recursive=True)


def make_large(folder, megabytes):
    """Two checkpoints, half bfloat16 and half float32, between which every element changes."""
    import torch

    import ckptio

    logging.getLogger("ckptio").setLevel(logging.WARNING)
    rows = int(megabytes) * 10**6 // (2 * 4 * 4096)
    state = {"single": torch.randn(rows, 4096), "half": torch.randn(2 * rows, 4096, dtype=torch.bfloat16)}
    with ckptio.Checkpointer(folder, state, background=False) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step)
            for tensor in state.values():
                tensor.mul_(1.5)


def make(function, *args):
    """Call a function of this module in a child process."""
    subprocess.run([sys.executable, "-c", MAKE, function.__name__, *map(str, args)], check=True)


def once(words):
    """Run the command, and give its seconds, peak memory and output."""
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "ckptio", *map(str, words)], stdout=subprocess.PIPE
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, words
    return seconds, usage.ru_maxrss << 10, output


def report(label, words, rounds, target=None, size=None, prepare=lambda: None):
    """Print the median time of a command, and give its output. The first round warms up and does not count."""
    samples = []
    for _ in range(rounds + 1):
        prepare()
        samples.append(once(words))
    times, memory, outputs = zip(*samples[1:], strict=True)
    median = statistics.median(times)
    line = (
        f"{label:44}{median:7.3f} s  ({min(times):.3f} to {max(times):.3f})  {max(memory) / 1e6:4.0f} MB peak"
    )
    if size:
        line += f"  {size / median / 1e6:,.0f} MB/s"
    if target:
        line += f"  the target of {target:g} s is {'met' if median <= target else 'MISSED'}"
    print(line, flush=True)
    return outputs[-1]


def listings(folder, rounds):
    from harness.minio import minio_server

    make(make_many, folder)
    few, many = folder / "10", folder / str(CHECKPOINTS)
    (folder / "run.yaml").write_text(f"checkpoint:\n  url: {json.dumps(str(few))}\n")
    report("ls, 10 checkpoints on disk", ["ls", few], rounds, target=0.3)
    report("ls, the same through a YAML file", ["ls", folder / "run.yaml"], rounds, target=0.3)
    report(f"ls, {CHECKPOINTS:,} checkpoints on disk", ["ls", many], rounds, target=0.3)
    with minio_server() as server:
        os.environ.update(server.env)
        bucket = server.new_bucket()

        def upload(path):
            server.client.put_object(
                Bucket=bucket, Key=f"run/{path.relative_to(many)}", Body=path.read_bytes()
            )

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(upload, files(many)))
        text = report(
            f"ls, {CHECKPOINTS:,} checkpoints in {server.kind}",
            ["ls", f"s3://{bucket}/run"],
            rounds,
            target=2,
        )
        assert f"{CHECKPOINTS:,} checkpoints".encode() in text
        steering(f"s3://{bucket}/run", f"{CHECKPOINTS:,} in {server.kind}", rounds)
    steering(many, f"{CHECKPOINTS:,} on disk", rounds)


def steering(run, where, rounds):
    """Time what changes a run of many checkpoints from outside."""
    import ckptio

    pin, unpin = ([word, run, "--step", 100] for word in ("pin", "unpin"))
    report(f"pin, {where}", pin, rounds, prepare=lambda: once(unpin))
    started = time.perf_counter()
    for info in ckptio.follow(run, after=(CHECKPOINTS - FOLLOWED) * 100, idle=0):
        ckptio.annotate(run, info.step, metrics={"score": info.step})
    print(f"{'follow and annotate one, ' + where:44}{(time.perf_counter() - started) / FOLLOWED:7.3f} s")
    report(f"rollback, {where}", ["rollback", run, "--step", (CHECKPOINTS - 10) * 100], rounds)


def transfers(folder, rounds, megabytes):
    run, copy = folder / "large", folder / "copy"
    make(make_large, run, megabytes)
    _, _, listing = once(["ls", run, "--json"])
    size = json.loads(listing)[-1]["size"]

    def cold():
        rmtree(copy, ignore_errors=True)
        evict(run)

    for words in (
        ["verify", run, "--newest"],
        ["cp", run, copy, "--newest"],
        ["show", run, "--stats"],
        ["diff", run],
    ):
        name = " ".join(word for word in words if not isinstance(word, Path))
        report(f"{name}, {size / 1e6:,.0f} MB from a cold disk", words, rounds, size=size, prepare=cold)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["listings", "transfers"])
    parser.add_argument(
        "--megabytes", type=int, default=1000, help="the size of the checkpoint to read and copy"
    )
    parser.add_argument("--folder", help="where to write (default: runs/)")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with scratch(options.folder) as folder:
        # An installed package has its bytecode, whatever this checkout is set to.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
        if options.only != "listings":
            transfers(folder, options.rounds, options.megabytes)
        if options.only != "transfers":
            listings(folder, options.rounds)


if __name__ == "__main__":
    main()
