"""`ckptio state`."""

import json
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader

import ckptio
from ckptio.cli import main
from tests.resume import loaders
from tests.resume.host import run
from tests.resume.training import Trainer


def save(url):
    rank = loaders.place()[0]
    train = ckptio.resumable(loaders.make("distributed", size=48))
    uneven = ckptio.resumable(loaders.make("stateful"))
    evals = ckptio.resumable(DataLoader(range(10), batch_size=5))
    trainer, running = Trainer(), (iter(train), iter(uneven))
    with trainer.checkpointer(url, train=train, eval=evals, **{"odd\x1b": uneven}, x=torch.ones(1)) as ckpt:
        ckpt.save(0)
        trainer.step(next(running[0]))
        for _ in range(1 + (rank == 2)):
            next(running[1])
        list(evals)
        ckpt.save(1)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("run"))
    run(3, save, folder)
    return folder


def test_table(url, capsys):
    assert main(["state", url]) == 0
    out = capsys.readouterr().out
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert lines[0] == f"Step 1 of {url}, 3 ranks"
    assert "train distributed all 0 1 12 of 48 25.0%" in lines
    assert "eval map all 1 0 0 of 10 0.0%" in lines
    assert [line.split()[1:] for line in lines if line.startswith("odd")] == [
        ["stateful", "0-1", "0", "1", "4"],
        ["stateful", "2", "0", "2", "8"],
    ]
    assert {"model module", "x tensor", "ckptio.random random differs by rank"} <= set(lines)
    assert "\x1b" not in out


def test_json_of_a_step_needs_no_torch(url):
    script = "import sys; sys.modules['torch'] = None; from ckptio.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "state", url, "--step", "0", "--json"]
    shown = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (shown["step"], shown["world_size"]) == (0, 3)
    assert [row for row in shown["loaders"] if row["key"] == "train"] == [
        {
            "key": "train",
            "path": ["train"],
            "ranks": [0, 1, 2],
            "kind": "distributed",
            "epoch": 0,
            "batches": 0,
            "samples": 0,
            "total": 48,
            "skip": 0,
            "progress": 0.0,
            "shared": True,
        }
    ]
    assert {"key": "model", "kind": "module", "per_rank": False} in shown["entries"]


def test_a_skip_that_is_still_to_come(tmp_path, capsys):
    train = ckptio.resumable(DataLoader(range(10), batch_size=5))
    with ckptio.Checkpointer(tmp_path, {"train": train}, background=False) as ckpt:
        train.skip(1500)
        ckpt.save(1)
    assert main(["state", str(tmp_path)]) == 0
    assert "0 + 1,500 to skip" in capsys.readouterr().out


def test_a_run_without_loaders_or_without_the_step(tmp_path, capsys):
    with ckptio.Checkpointer(tmp_path, {"x": torch.ones(1)}, background=False) as ckpt:
        ckpt.save(1)
    assert main(["state", str(tmp_path)]) == 0
    assert "It holds no loader" in capsys.readouterr().out
    assert main(["state", str(tmp_path), "--step", "2"]) != 0
