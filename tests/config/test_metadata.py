"""`metadata` is in every commit, as JSON's own types and without credentials."""

import enum
import subprocess
import sys
from argparse import Namespace
from dataclasses import make_dataclass
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import ckptio
from ckptio.cli import main
from ckptio.config import read_yaml
from harness import ranks
from tests.support.training import die

GIT = {"git": "3fa9c1d"}


def listed(url):
    return [info.metadata for info in ckptio.list_checkpoints(url)]


def stored(url, metadata, **options):
    with ckptio.Checkpointer(url, {"a": 1}, metadata=metadata, background=False, **options) as checkpointer:
        checkpointer.save(1)
    return listed(url)[0]


def test_what_configs_hold_becomes_json(url):
    Phase = enum.IntEnum("Phase", "TRAIN")
    Model = make_dataclass("Model", ["shape", "dtype", "device"])
    metadata = Namespace(
        model=Model(torch.Size([1, 2]), torch.bfloat16, torch.device("cpu")),
        hydra=OmegaConf.create({"home": "${oc.env:HOME}", "later": "???", "list": [1]}),
        keys={
            1: Phase.TRAIN,
            None: Path("/a"),
            Phase(1).name: {2, 1},
            (1, 2): b"\xff".decode(errors="surrogateescape"),
        },
        numbers=(np.float32(0.5), np.int64(2), np.bool_(True), float("nan"), -np.inf, 1 << 70),
        times=[date(2026, 1, 2), timedelta(hours=1)],
        version=torch.__version__,
    )
    assert stored(url, metadata) == {
        "model": {"shape": [1, 2], "dtype": "torch.bfloat16", "device": "cpu"},
        "hydra": {"home": "${oc.env:HOME}", "later": "???", "list": [1]},
        "keys": {"1": "TRAIN", "null": "/a", "TRAIN": [1, 2], "[1,2]": "\\udcff"},
        "numbers": [0.5, 2, True, "nan", "-inf", str(1 << 70)],
        "times": ["2026-01-02", "1:00:00"],
        "version": str(torch.__version__),
    }


def _endless():
    value = {}
    value["left"] = value["right"] = value
    return value


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ("3fa9c1d", "Expected a mapping"),
        ({"args": [Namespace(func=print)]}, "'args/0/func' is a builtin_function_or_method"),
        ({"weight": torch.ones(2)}, "'weight' is a Tensor"),
        ({1: 1, "1": 2}, "'1' stands for two keys"),
        (_endless(), "contains itself"),
        ({"text": "x" * 300_000}, "256 KiB"),
        ({"numbers": range(1 << 40)}, "256 KiB"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_bad_metadata_is_refused(url, metadata, words):
    with pytest.raises(ckptio.ConfigError, match=f"'metadata'.*{words}"):
        ckptio.Checkpointer(url, {"a": 1}, metadata=metadata)
    assert not url.exists()


def test_credentials_are_hidden_and_all_else_stays(url):
    harmless = {"max_tokens": 1, "tokenizer": "gpt2", "key_dim": 8, "eos_token": "</s>", "sort_key": "loss"}
    harmless |= {"use_auth_token": True, "hf_token": None, "data": "https://host/a?split=train"}
    metadata = {
        "load_options": {"storage_options": {"key": "SECRET-1", "client_kwargs": {"region_name": "x"}}},
        "logger": {"apiKey": "SECRET-2", "db_password": 1234, "url": "see postgres://me:SECRET-3@host/db"},
        "signed": "https://host/a?sig=SECRET-4",
        "argv": ["--lr=1", "--hf-token", "SECRET-5", "wandb.api_key=SECRET-6", "--pw=SECRET-own"],
        "repeated": "with SECRET-2",
        **harmless,
    }
    assert stored(f"file://{url}", metadata, storage_options={"password": "SECRET-own"}) == {
        "load_options": {"storage_options": {"key": "***", "client_kwargs": {"region_name": "x"}}},
        "logger": {"apiKey": "***", "db_password": "***", "url": "see postgres://host/db"},
        "signed": "https://host/a",
        "argv": ["--lr=1", "--hf-token", "***", "wandb.api_key=***", "--pw=***"],
        "repeated": "with ***",
        **harmless,
    }
    assert not any(b"SECRET" in path.read_bytes() for path in url.rglob("*") if path.is_file())


def test_it_is_copied_at_once_and_is_in_background_saves_and_copies(url, tmp_path):
    metadata = {"tags": ["a"]}
    with ckptio.Checkpointer(url, {"a": 1}, metadata=metadata) as checkpointer:
        metadata["tags"].append("b")
        checkpointer.save(1)
    assert main(["cp", str(url), str(tmp_path / "copy")]) == 0
    assert listed(url) == listed(tmp_path / "copy") == [{"tags": ["a"]}]


def _snapshot_and_crash(url):
    checkpointer = ckptio.Checkpointer(url, {"a": torch.ones(2)}, metadata=GIT)
    checkpointer.resume()
    checkpointer.save(1, durable=False).result()
    die()


def _restart(url):
    with ckptio.Checkpointer(url, {"a": torch.zeros(2)}, metadata={"git": "newer"}) as checkpointer:
        checkpointer.save(checkpointer.resume() + 1)


def test_a_rescued_snapshot_has_that_of_the_job_which_took_it(url):
    assert ranks.outcomes(1, _snapshot_and_crash, url) == [ranks.Died(-9)]
    ranks.run(1, _restart, url)
    assert listed(url) == [GIT, {"git": "newer"}]


def test_it_comes_from_yaml(url, tmp_path):
    file = tmp_path / "job.yaml"
    file.write_text(
        f"checkpoint:\n  url: {url}\n  metadata:\n    git: 3fa9c1d\n    3: [.inf, '${{lr}}']\nlr: 0.1\n"
    )
    with ckptio.Checkpointer.from_yaml(file, {"a": 1}) as checkpointer:
        checkpointer.save(1)
    assert listed(url) == [GIT | {"3": ["inf", 0.1]}]


def test_hashes_and_times_in_yaml_are_no_numbers(tmp_path):
    file = tmp_path / "job.yaml"
    file.write_text("checkpoint:\n  metadata: {git: 0123456, more: {at: 12:30, all: [1234e56, 1e5, 0, 10]}}")
    more = {"at": "12:30", "all": ["1234e56", 1e5, 0, 10]}
    assert read_yaml(file)["metadata"] == {"git": "0123456", "more": more}


def test_parsing_it_imports_no_large_library():
    code = (
        "import sys; from ckptio.config import Config; Config.of({'url': 'a', 'metadata': {'a': [1]}});"
        "print(sys.modules.keys() & {'torch', 'omegaconf'})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
