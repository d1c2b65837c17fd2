"""Wrong calls and damaged files get an error of the right class, which names the cause."""

import logging
import shutil
import sys

import pytest
import torch

import ckptio
from ckptio.format import records
from tests.support.training import data_files, flip


@pytest.fixture
def saved(url):
    with ckptio.Checkpointer(
        url, {"a": torch.ones(300), "b": {"c": torch.ones(2)}}, background=False
    ) as checkpointer:
        checkpointer.save(5)
    return url


@pytest.mark.parametrize("pattern", ["commits/*", "step-*/index.json", "step-*/node-*", "step-*/*.data"])
@pytest.mark.parametrize("damage", ["flip", "cut", "empty"])
def test_any_damaged_file_is_named(saved, pattern, damage):
    (file,) = saved.glob(pattern)
    flip(file) if damage == "flip" else file.write_bytes(file.read_bytes()[: -1 if damage == "cut" else 0])
    with pytest.raises(ckptio.CorruptError, match=file.name):
        ckptio.load(saved)


def test_a_missing_file_is_damage_and_no_fresh_start(saved):
    data_files(saved)[0].unlink()
    state = {"a": torch.ones(300), "b": None}
    with (
        pytest.raises(ckptio.CorruptError, match="is missing"),
        ckptio.Checkpointer(saved, state) as checkpointer,
    ):
        checkpointer.resume()


def test_a_newer_format_asks_for_an_upgrade_and_is_not_fallen_back_from(saved):
    (saved / "commits" / "000000000002.json").write_bytes(records._seal(b'{"format":3,"unheard of":[]}'))
    with pytest.raises(ckptio.CheckpointError, match=r"format 3.*Upgrade ckptio") as caught:
        ckptio.load(saved)
    assert type(caught.value) is ckptio.CheckpointError


def test_wrong_urls_and_steps(saved):
    for url in (saved / "nothing", next(saved.glob("step-*"))):
        with pytest.raises(ckptio.NotFoundError):
            ckptio.load(url)
    with pytest.raises(ckptio.NotFoundError, match=r"no checkpoint of step 6\. The newest steps are 5"):
        ckptio.load(saved, step=6)
    for url in ("s3:/bucket/run", "nosuchscheme://a", "", None):
        with pytest.raises(ckptio.ConfigError):
            ckptio.Checkpointer(url, {})
    with pytest.raises(ckptio.StorageError):
        ckptio.Checkpointer(data_files(saved)[0], {})


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"b": {"c": torch.zeros(3)}}, r"'b/c' has the shape \(3,\) here and \(2,\) there"),
        ({"b": {"c": torch.zeros(2), "d": torch.zeros(1)}}, "lacks 'b/d'"),
        ({"b": torch.zeros(2)}, "'b' is a tensor here"),
        ({"z": 1}, "no entry 'z'"),
    ],
)
def test_structure_is_checked_before_any_tensor_changes(saved, other, words):
    state = {"a": torch.zeros(300), **other}
    with pytest.raises(ckptio.StateMismatchError, match=words):
        ckptio.load(saved, state)
    assert not state["a"].any()


def test_wrong_arguments(url):
    with pytest.raises(ckptio.ConfigError, match="must be a dict"):
        ckptio.Checkpointer(url, torch.nn.Linear(1, 1))
    with pytest.raises(ckptio.ConfigError, match="Did you mean 'save_interval'"):
        ckptio.Checkpointer(url, {}, save_intervall=1)
    with ckptio.Checkpointer(url, {}, background=False) as checkpointer:
        for step in (-1, 1.5, "1", None, True):
            with pytest.raises(ckptio.ConfigError, match="whole number"):
                checkpointer.save(step)
        with pytest.raises(ckptio.ConfigError, match="metric 'loss'"):
            checkpointer.save(1, metrics={"loss": torch.ones(2)})
        with pytest.raises(ckptio.ConfigError, match="background"):
            checkpointer.save(1, durable=False)
        info = checkpointer.save(
            torch.tensor(3), metrics={"loss": torch.tensor(0.5), "bad": float("inf")}
        ).result()
        assert (info.step, info.metrics) == (3, {"loss": 0.5, "bad": float("inf")})
    with pytest.raises(ckptio.CheckpointError, match="closed"):
        checkpointer.save(4)


def test_a_step_copied_without_its_commit_is_no_new_run(saved, tmp_path):
    (folder,) = saved.glob("step-*")
    shutil.copytree(folder, tmp_path / "other" / folder.name)
    with pytest.raises(ckptio.CorruptError, match="has no commit"):
        ckptio.Checkpointer(tmp_path / "other", {})


def test_what_is_given_in_place_of_a_run_is_named(saved, tmp_path):
    with pytest.raises(ckptio.NotFoundError, match="folder above it, and step=5"):
        ckptio.load(next(saved.glob("step-*")))
    (tmp_path / "run.yaml").write_text(f"checkpoint: {{url: {saved}}}")
    with pytest.raises(ckptio.ConfigError, match="is a YAML file"):
        ckptio.load(tmp_path / "run.yaml")


def test_a_part_of_an_entry_is_not_loaded_against_the_callers_word(saved):
    state = {"b": {"c": torch.zeros(2)}}
    ckptio.load(saved, state, skip=["b/c"])
    assert not state["b"]["c"].any()


class FullTee:
    def write(self, text):
        raise OSError("No space left on device")


@pytest.mark.parametrize("stderr", [FullTee(), None], ids=["full tee", "none"])
def test_a_stderr_that_fails_stops_no_save_or_resume(url, monkeypatch, stderr):
    monkeypatch.setattr(logging.getLogger("ckptio"), "propagate", False)  # As if logging were not set up.
    monkeypatch.setattr(sys, "stderr", stderr)
    with ckptio.Checkpointer(url, {"w": torch.ones(2)}, background=False) as checkpointer:
        checkpointer.save(1)
        assert checkpointer.resume() == 1
