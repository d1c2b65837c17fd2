"""Each recipe of "Operating a run" does what it says, and ends the same if it is killed and rerun at every stage."""

import os
import shutil
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, closing
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

import ckptio
from ckptio.agent import admin, protocol
from ckptio.cli import main
from tests.operating.manual import commands, write_files
from tests.operating.requeue import Kills, end_leases, records, run_to_the_end
from tests.support.manual import ROOT
from tests.support.training import assert_same, eventually

SCRIPT = "The script"
SPIKE = "Rolling back after a loss spike"
ANNEALING = "An annealing branch"
NEW_HEAD = "A fine-tune with a new head"
NEW_RATE = "A changed learning rate"
EVALUATOR = "An evaluator"
LOGGER = "Metrics to a logger"
MIXTURE = "A mixture that changes in mid-epoch"
PINS = "Pinning and deleting checkpoints"
EXPORT = "Handing a model over"
CHECK = "Checking a script"

# The sections that a reader follows. All but the last are preparation, and nothing is killed in them.
RECIPES = {
    "spike": [SCRIPT, SPIKE],
    "annealing": [SCRIPT, ANNEALING],
    "new head": [SCRIPT, NEW_HEAD],
    "new rate": [SCRIPT, NEW_RATE],
    "evaluator": [EVALUATOR],
    "logger": [LOGGER],
    "logger after a rollback": [LOGGER, SPIKE],
    "mixture": [MIXTURE],
}
NO_KILLS = Kills()


def follow_section(heading, folder, kills):
    """Make a section's edits and run its commands. Returns the stages at which processes died."""
    write_files(heading, folder)
    deaths = []
    with ThreadPoolExecutor() as shell:
        for command in commands(heading):
            if command[-1] == "&":
                evaluator = shell.submit(run_to_the_end, command[:-1], folder, kills)
                eventually(lambda: any(folder.glob("runs/base/jobs/reader.*")) or evaluator.done())  # noqa: B023
            elif command == ["wait"]:
                deaths += evaluator.result()
                end_leases(folder)
            elif command[0] == "ckptio":
                deaths += run_to_the_end(command, folder, replace(kills, world=1))
            else:
                deaths += run_to_the_end(command, folder, kills)
    return deaths


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    """Gives the folder in which some sections have been followed with no kill. It is not to be changed."""

    @cache
    def folder_after(*headings, world):
        folder = tmp_path_factory.mktemp("manual")
        if headings:
            shutil.copytree(folder_after(*headings[:-1], world=world), folder, dirs_exist_ok=True)
            for journal in folder.glob("*.jsonl"):
                journal.unlink()
            follow_section(headings[-1], folder, Kills(world=world))
        else:
            write_files(SCRIPT, folder)
        return folder

    return lambda *headings, world=1: folder_after(*headings, world=world)


@pytest.fixture
def copy_after(uninterrupted, tmp_path):
    """Gives a folder to go on in. Agents that its dead jobs leave behind are dismissed afterwards."""
    folder = tmp_path / "work"
    ignore = shutil.ignore_patterns("*.jsonl")
    yield lambda *headings, world=1: shutil.copytree(
        uninterrupted(*headings, world=world), folder, ignore=ignore
    )
    for run in folder.glob("runs/*"):
        for address in protocol.addresses(str(run)):
            admin.dismiss(address)


def column(folder, name):
    return [record[name] for record in records(folder, "steps-0")]


def kept(folder, run="base"):
    return [info.step for info in ckptio.list_checkpoints(folder / "runs" / run) if not info.abandoned]


def batches_passed(position):
    """By a loader of the page, which has eight in an epoch."""
    return position["epoch"] * 8 + position["batches"]


def logged(folder, name):
    with closing(sqlite3.connect(folder / "metrics.db")) as database:
        return database.execute("SELECT step, value FROM metrics WHERE name = ?", [name]).fetchall()


def ending(folder):
    """All that a recipe leaves: the checkpoints with their contents and scores, and the log."""
    result = {"checkpoints": []}
    for run in sorted(folder.glob("runs/*")):
        for info in ckptio.list_checkpoints(run):
            contents = None if info.abandoned else ckptio.load(run, step=info.step)
            parent = info.parent and info.parent.step
            result["checkpoints"].append(
                [run.name, info.step, dict(info.metrics), info.pinned, parent, contents]
            )
    if (folder / "metrics.db").exists():
        result["log"] = logged(folder, "loss")
    return result


def prune_what_a_late_kill_left(folder, deaths):
    """A job prunes after a commit of its own. So a rerun that finds the last step committed leaves that to `gc`."""
    if deaths[-1].startswith(("after save", "after create", "before delete")):
        with chdir(folder):
            assert main(["gc", "run.yaml", "--yes"]) == 0


def assert_ends_as_uninterrupted(recipe, kills, uninterrupted, copy_after):
    """Returns the stages at which processes died."""
    *preparation, heading = RECIPES[recipe]
    straight = uninterrupted(*preparation, heading, world=kills.world)
    folder = copy_after(*preparation, world=kills.world)
    deaths = follow_section(heading, folder, kills)

    # A rerun may do a step again, and must then do it the same.
    for journal in ["scores", *(f"steps-{rank}" for rank in range(kills.world))]:
        expected = {record["step"]: record for record in records(straight, journal)}
        actual = records(folder, journal)
        assert {record["step"] for record in actual} == expected.keys(), deaths
        assert actual == [expected[record["step"]] for record in actual], deaths
    prune_what_a_late_kill_left(folder, deaths)
    assert_same(ending(folder), ending(straight), f"after {deaths}")
    return deaths


@pytest.mark.exhaustive(but=["spike", "evaluator", "annealing"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_survives_some_kills(recipe, uninterrupted, copy_after):
    kills = Kills(at_calls=True, at_writes=True, share=0.12)
    assert assert_ends_as_uninterrupted(recipe, kills, uninterrupted, copy_after)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_survives_a_kill_around_each_call(recipe, uninterrupted, copy_after):
    kills = Kills(at_calls=True, background=True)
    deaths = assert_ends_as_uninterrupted(recipe, kills, uninterrupted, copy_after)
    *steps, last = column(uninterrupted(*RECIPES[recipe]), "step")
    stages = {"before resume()", "after resume()", f"before save({last})", f"after save({last})"}
    stages.update(f"before maybe_save({step})" for step in steps)
    stages.update(f"after maybe_save({step})" for step in steps if step % 3 == 0)
    if recipe == "evaluator":
        stages.update(f"{when} {call}(6)" for when in ("before", "after") for call in ("load", "annotate"))
    assert stages <= set(deaths)


@pytest.mark.exhaustive(but=["spike", "evaluator"])
@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_survives_a_kill_at_each_write(recipe, uninterrupted, copy_after):
    deaths = assert_ends_as_uninterrupted(recipe, Kills(at_writes=True), uninterrupted, copy_after)
    last = column(uninterrupted(*RECIPES[recipe]), "step")[-1]
    assert {f"before create commits at {last}", "after create commits"} <= set(deaths)


@pytest.mark.slow
def test_two_ranks_survive_a_kill_around_each_call(uninterrupted, copy_after):
    kills = Kills(at_calls=True, background=True, world=2)
    assert "after maybe_save(9)" in assert_ends_as_uninterrupted("spike", kills, uninterrupted, copy_after)


def test_the_script_keeps_three_checkpoints(uninterrupted):
    assert kept(uninterrupted(SCRIPT)) == [6, 9, 12]


def test_the_rollback_passes_over_three_batches(uninterrupted):
    base, folder = uninterrupted(SCRIPT), uninterrupted(SCRIPT, SPIKE)
    assert column(folder, "step") == [7, 8, 9, 10, 11, 12]
    assert batches_passed(ckptio.load(base / "runs/base")["train"]) == 12
    assert batches_passed(ckptio.load(folder / "runs/base")["train"]) == 12 + 3
    assert kept(folder) == [6, 9, 12]


def test_the_branch_anneals_on_the_base_runs_data(uninterrupted):
    base, folder = uninterrupted(SCRIPT), uninterrupted(SCRIPT, ANNEALING)
    assert column(folder, "next_lr") == pytest.approx([0.1 * left / 6 for left in (5, 4, 3, 2, 1, 0)])
    assert column(folder, "samples") == column(base, "samples")[6:]
    assert column(folder, "weights")[0] == column(base, "weights")[6]
    assert_same(ckptio.load(folder / "runs/base"), ckptio.load(base / "runs/base"))


def test_the_fine_tune_starts_at_step_0_from_the_trained_body(uninterrupted):
    folder = uninterrupted(SCRIPT, NEW_HEAD)
    base, tuned = (ckptio.load(folder / "runs" / run)["model"] for run in ("base", "tuned"))
    assert column(folder, "step") == [1, 2, 3, 4, 5, 6]
    assert tuned["head.weight"].shape == (2, 16)
    assert 0 < (tuned["body.weight"] - base["body.weight"]).abs().max() < 6 * 0.001


def test_the_new_rate_applies_from_the_newest_checkpoint(uninterrupted):
    folder = uninterrupted(SCRIPT, NEW_RATE)
    assert column(folder, "step") == [13, 14, 15, 16, 17, 18]
    assert column(folder, "next_lr") == pytest.approx([0.03] * 6)


def test_the_evaluator_scores_each_checkpoint_and_the_best_stays(uninterrupted):
    folder = uninterrupted(EVALUATOR)
    scores = records(folder, "scores")
    assert [record["step"] for record in scores if not record["had_one"]] == [3, 6, 9, 12]
    best = min(scores, key=lambda record: record["score"])["step"]
    assert kept(folder) == [best, 12]


def test_the_log_has_each_step_once_also_after_a_rollback(uninterrupted):
    first, second = uninterrupted(LOGGER), uninterrupted(LOGGER, SPIKE)
    losses = column(first, "loss")
    assert logged(first, "loss") == list(enumerate(losses, 1))
    assert logged(second, "loss") == list(enumerate(losses[:6] + column(second, "loss"), 1))
    assert logged(second, "loss") != logged(first, "loss")
    assert [step for step, _ in logged(second, "seconds_blocked")] == [3, 6, 9, 12]


def test_the_mixture_repeats_no_sample(uninterrupted):
    folder = uninterrupted(MIXTURE)
    samples = [sample for batch in column(folder, "samples") for sample in batch]
    before, after = (ckptio.load(folder / "runs/base", step=step)["train"] for step in (6, 12))
    assert 0 < batches_passed(before["web"]) < batches_passed(after["web"])
    assert all(map(batches_passed, after.values()))
    assert len(set(samples)) == len(samples) == 12 * 4


def type_commands(heading, folder):
    with chdir(folder):
        for _, *arguments in commands(heading):
            assert main(arguments) == 0, arguments


def test_pinning_and_deleting(copy_after):
    folder = copy_after(SCRIPT)
    type_commands(PINS, folder)
    left = [(info.step, info.pinned) for info in ckptio.list_checkpoints(folder / "runs/base")]
    assert left == [(6, True), (12, False)]


def test_the_export_is_the_mean_of_the_current_branch(copy_after):
    folder = copy_after(SCRIPT, SPIKE)
    type_commands(EXPORT, folder)
    models = [ckptio.load(folder / "runs/base", step=step)["model"] for step in (6, 9, 12)]
    means = {name: (sum(model[name].double() for model in models) / 3).bfloat16() for name in models[0]}
    torch.testing.assert_close(load_file(folder / "model.safetensors"), means, rtol=0, atol=0)


@pytest.mark.exhaustive(but=["spike", "new head"])
@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["spike", "annealing", "new head", "new rate", "logger", "mixture"])
def test_check_resume_passes_a_recipe(recipe, copy_after, cli, monkeypatch):
    *preparation, heading = RECIPES[recipe]
    folder = copy_after(*preparation)
    write_files(heading, folder)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    *by_hand, (_, *training) = commands(heading)
    for _, *arguments in by_hand:
        cli(*arguments)
    before = sorted(folder.glob("runs/**/*"))

    [(_, *check)] = commands(CHECK)
    result = cli(*check[: check.index("python")], sys.executable, *training)
    assert "The script resumes exactly" in result.out
    assert sorted(folder.glob("runs/**/*")) == before
