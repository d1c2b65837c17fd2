"""Each documented way to start a run, killed and run again three times with the script unchanged."""

import logging
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader

import ckptio
from ckptio.cli import main
from harness.ranks import Died, outcomes, run
from tests.support.training import assert_same, die, steps

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

STEPS = 11


def build(lr=0.05, samples=20):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    points = torch.arange(samples * 4.0).view(samples, 4).sin()
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40),
        "train": ckptio.resumable(DataLoader(points, batch_size=4, shuffle=True)),
    }


def script(config, until, die_at=None, edits=(), weights=None, **arguments):
    state = build(**dict(edits))
    if weights:
        ckptio.load(weights, {"model": state["model"]})
    with ckptio.Checkpointer.from_yaml(config, state) as ckpt:
        step = ckpt.resume(**arguments)
        while step < until:
            for batch in state["train"]:
                state["model"](batch).square().mean().backward()
                state["optimizer"].step()
                state["optimizer"].zero_grad()
                state["scheduler"].step()
                step += 1
                ckpt.maybe_save(step)
                if step == die_at:
                    die()
                if step == until:
                    break
    return state["model"].state_dict(), state["optimizer"].state_dict()


def write_config(url, **options):
    options = {"url": url, "autoresume": True, "save_interval": 2, "background": False, **options}
    path = url.with_suffix(".yaml")
    path.write_text("checkpoint:\n" + "".join(f"  {key}: {value}\n" for key, value in options.items()))
    return path


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A pretraining run of 6 steps, and its weights in the other tools' forms."""
    folder = tmp_path_factory.mktemp("sources")
    weights, moments = script(write_config(folder / "run"), 6)
    torch.save({"model": weights, "optimizer": moments}, folder / "last.pt")
    save_file(weights, folder / "model.safetensors")
    dcp.save({"model": weights}, checkpoint_id=folder / "dcp", no_dist=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "sys.argv", ["ckptio", "import", str(folder / "last.pt"), str(folder / "imported"), "--step", "6"]
        )
        main()
    return folder


FINE_TUNE = {"skip": ["optimizer", "scheduler", "train"], "edits": {"lr": 0.01, "samples": 28}}

WAYS = {
    # The run that is copied to the URL first, the options, the script's arguments, and the first step.
    "a new run": (None, {}, {}, 0),
    "a new run with a skip": (None, {}, {"skip": ["optimizer"]}, 0),
    "weights loaded by hand": (None, {}, {"weights": "run"}, 0),
    "another run": (None, {"load_path": "run"}, {}, 6),
    "a step of another run": (None, {"load_path": "run", "keep_last": 1}, {"step": 4}, 4),
    "a fine-tune of another run": (None, {"load_path": "run"}, FINE_TUNE, 6),
    "a fine-tune in place": ("run", {}, FINE_TUNE, 6),
    "new data in place": ("run", {}, {"skip": ["train"], "edits": {"samples": 28}}, 6),
    "a new rate": ("run", {"hyperparameters": "script"}, {"edits": {"lr": 0.01}}, 6),
    "an ignored rate": ("run", {"hyperparameters": "checkpoint"}, {"edits": {"lr": 0.01}}, 6),
    "a torch.save file": (None, {"load_path": "last.pt"}, {}, 0),
    "its weights alone": (None, {"load_path": "last.pt"}, {"skip": ["optimizer"]}, 0),
    "a part of safetensors": (None, {"load_path": "model.safetensors"}, {"skip": ["model/2.*"]}, 0),
    "a DCP folder": (None, {"load_path": "dcp"}, {}, 0),
    "an import in place": ("imported", {}, {"skip": ["optimizer"]}, 6),
    "an import elsewhere": (None, {"load_path": "imported"}, {}, 6),
}


@pytest.mark.exhaustive(
    but=["a new run with", "a step of", "a fine-tune in place", "a new rate", "a part of"]
)
@pytest.mark.parametrize("way", WAYS)
def test_three_restarts_change_nothing(tmp_path, sources, way):
    copied, options, arguments, first = WAYS[way]
    if "load_path" in options:
        options = options | {"load_path": sources / options["load_path"]}
    if "weights" in arguments:
        arguments = arguments | {"weights": sources / arguments["weights"]}
    if copied:
        for name in ("straight", "requeued"):
            shutil.copytree(sources / copied, tmp_path / name)

    expected = run(1, script, write_config(tmp_path / "straight", **options), first + STEPS, **arguments)
    config = write_config(tmp_path / "requeued", **options)
    for after in (3, 5, 9):
        assert outcomes(1, script, config, first + STEPS, first + after, **arguments) == [Died(-9)]
        assert steps(tmp_path / "requeued")[-1] == first + after - 1
    assert_same(run(1, script, config, first + STEPS, **arguments), expected)


def resumed(url, save=None, state=None, load_path=None, **arguments):
    state = state or {"a": 0, "b": 0}
    with ckptio.Checkpointer(url, state, background=False, load_path=load_path) as ckpt:
        ckpt.resume(**arguments)
        restored = dict(state)
        if save:
            state.update(dict.fromkeys(state, save))
            ckpt.save(save)
    return restored


def test_a_name_applies_to_the_checkpoints_from_before_it(url, caplog):
    resumed(url, save=1)
    assert resumed(url, skip=["a"]) == {"a": 0, "b": 1}
    assert resumed(url, save=2, skip=["a"]) == {"a": 0, "b": 1}
    assert "Skipped 'a' of step 1" in caplog.text
    assert resumed(url, save=3, skip=["a", "b"]) == {"a": 2, "b": 0}
    assert "Restored 'a'" in caplog.text
    assert resumed(url, skip=["a", "b"]) == {"a": 3, "b": 3}
    assert resumed(url, step=1, skip=["a"]) == {"a": 0, "b": 1}


def test_a_name_that_was_taken_out_can_be_used_again(url):
    resumed(url, save=1, skip=["a"])
    resumed(url, save=2)
    assert resumed(url, skip=["a"]) == {"a": 0, "b": 2}


def test_a_fine_tune_of_a_fine_tune_skips_too(url, tmp_path):
    resumed(tmp_path / "first", save=1, skip=["a"])
    assert resumed(url, load_path=tmp_path / "first", skip=["a"]) == {"a": 0, "b": 1}


def test_an_entry_that_one_side_lacks_is_always_skipped(url):
    resumed(url, save=1, skip=["a", "c"])
    assert resumed(url, state={"b": 0, "c": 0}, skip=["a", "c"]) == {"b": 1, "c": 0}


def test_the_random_state_is_always_skipped(url):
    for step in (1, 2):
        torch.manual_seed(step)
        resumed(url, save=step, skip=["ckptio.random"])
        assert torch.initial_seed() == step


def test_a_running_job_can_go_back_without_an_entry_again_and_again(url):
    state = {"weights": 0, "position": 0}
    with ckptio.Checkpointer(url, state, background=False) as ckpt:
        ckpt.resume()
        for step in (1, 2):
            ckpt.save(step)
            state.update(weights=-1, position=step)
            ckpt.resume(skip=["position"])
            assert state == {"weights": 0, "position": step}


@pytest.mark.parametrize("name", ["optimiser", "a/part"])
def test_a_name_that_matches_nothing_is_warned_of(url, caplog, name):
    resumed(url, save=1)
    resumed(url, skip=[name, "b"])
    (warning,) = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert warning.startswith(f"{name!r} in `skip` matches no entry")


def test_a_mismatch_says_why_an_old_skip_does_not_help(url):
    with ckptio.Checkpointer(url, {"a": nn.Linear(2, 2)}, background=False) as ckpt:
        ckpt.save(ckpt.resume(skip=["a"]))
    with pytest.raises(ckptio.StateMismatchError, match="applied only to checkpoints from before"):
        resumed(url, state={"a": nn.Linear(3, 3)}, skip=["a"])


def test_going_back_to_one_step_twice_is_warned_of(url, caplog):
    resumed(url, save=1)
    resumed(url, save=2, step=1)
    assert "being repeated" not in caplog.text
    assert resumed(url, step=1) == {"a": 1, "b": 1}
    assert "being repeated" in caplog.text
