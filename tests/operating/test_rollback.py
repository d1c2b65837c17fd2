"""`ckptio rollback`: every restart goes on from the chosen step, whatever else is alive or left over."""

import shutil
from pathlib import Path

import pytest
import torch

import ckptio
from ckptio.backends.posix import PosixBackend
from ckptio.format import names
from harness import nodes
from tests.cli.runs import save as save_weights
from tests.store.faults.runs import (
    assert_state,
    attempt_of,
    before_creating,
    contents,
    flip,
    job,
    save,
    state_at,
    steps,
    train,
)
from tests.support.training import eventually
from tests.tiers.support import TWO, crash, on_hosts, restart


def branches(url):
    """The steps of the current branch, and the abandoned ones."""
    listed = ckptio.list_checkpoints(url)
    return tuple([info.step for info in listed if info.abandoned == flag] for flag in (False, True))


def test_every_restart_resumes_the_step_or_what_followed_from_it(cli, url):
    train(url, 1, 2, 3, 4)
    assert "step 3, 4" in cli("rollback", url, "--step", 2).out
    assert branches(url) == ([1, 2], [3, 4])
    assert [train(url), train(url), train(url, 3), train(url)] == [2, 2, 2, 3]
    assert branches(url) == ([1, 2, 3], [3, 4])
    assert_state(ckptio.load(url, state_at(0), step=2), 2)
    cli("verify", url)


def test_it_adds_one_file_and_changes_none(cli, folder):
    train(folder, 1, 2, 3)
    before = contents(folder)
    assert cli("rollback", folder, "--step", 1, "--json").json["abandoned"] == [2, 3]
    after = contents(folder)
    assert after.pop(names.commit_path(4)) and after == before


def test_the_listing_shows_it(cli, folder):
    train(folder, 1, 2, 3)
    cli("rollback", folder, "--step", 2)
    rows = cli("ls", folder, "--json").json
    assert [(row["step"], row["abandoned"], row["rollback"], row["resume"]) for row in rows] == [
        (1, False, False, False),
        (3, True, False, False),
        (2, False, True, True),
    ]
    assert cli("ls", folder).line("rolled back to").startswith("* 2 ")


def test_a_second_rollback_undoes_the_first_and_a_step_means_the_current_branch(cli, folder):
    state = {"w": torch.zeros(1)}
    save_weights(folder, [1, 2, 3], state)
    cli("rollback", folder, "--step", 1)
    with ckptio.Checkpointer(folder, state, background=False) as checkpointer:
        checkpointer.resume()
        state["w"].fill_(7)
        checkpointer.save(2)
    assert ckptio.load(folder, step=2)["w"] == 7
    cli("rollback", folder, "--step", 3)
    assert branches(folder) == ([1, 2, 3], [2])
    assert ckptio.load(folder, step=2)["w"] == 0
    assert [row["sequence"] for row in cli("verify", folder, "--step", 2, "--json").json["checkpoints"]] == [
        2
    ]


@pytest.mark.parametrize("background", [True, False])
def test_a_running_job_stops_at_its_next_save(cli, url, background):
    with job(url, background, keep_last=3) as checkpointer:
        save(checkpointer, 1, 2, 3)
        assert "start it again" in cli("rollback", url, "--step", 2).out
        with pytest.raises(ckptio.AlreadyExistsError, match="rolled back to step 2"):
            save(checkpointer, 4)
    assert train(url, 3, keep_last=3) == 2
    assert branches(url) == ([1, 2, 3], [])


def test_a_save_that_takes_its_number_first_is_abandoned_too(cli, folder, monkeypatch):
    with job(folder) as checkpointer:
        save(checkpointer, 1, 2)
        before_creating(monkeypatch, names.commit_path(3), lambda: save(checkpointer, 3))
        cli("rollback", folder, "--step", 1)
    assert branches(folder) == ([1], [2, 3])


def test_a_job_that_takes_the_number_and_prunes_it_again_does_not_undo_it(cli, folder, monkeypatch):
    with job(folder, keep_last=1) as checkpointer:
        save(checkpointer, 1)
        before_creating(monkeypatch, names.commit_path(2), lambda: save(checkpointer, 2, 3))
        cli("rollback", folder, "--step", 1)
    assert branches(folder) == ([1], [3])
    assert train(folder) == 1


def test_a_save_that_lands_just_before_it_stays(cli, folder, monkeypatch):
    create = PosixBackend.create

    def create_and_roll_back(backend, path, data):
        is_created = create(backend, path, data)
        if path == names.commit_path(2):
            cli("rollback", folder, "--step", 1)
        return is_created

    monkeypatch.setattr(PosixBackend, "create", create_and_roll_back)
    train(folder, 1, 2)
    assert branches(folder) == ([1], [2])


def test_a_step_means_the_current_branch_even_if_that_has_diverged(cli, folder):
    model = torch.nn.Linear(2, 2)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    with ckptio.Checkpointer(folder, state, background=False) as checkpointer:
        checkpointer.save(1)
        checkpointer.save(2)
        checkpointer.resume(1)
        model.weight.data.fill_(torch.nan)
        checkpointer.save(2)
    cli("pin", folder, "--step", 2)
    assert [info.diverged for info in ckptio.list_checkpoints(folder) if info.pinned] == [True]


@pytest.mark.exhaustive(but=["True-2", "False-1"])
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("agents_live", [True, False])
def test_a_dead_job_s_snapshots_do_not_undo_it(cli, folder, step, agents_live):
    on_hosts(TWO, crash, folder, committed=[1, 2], snapshots=[3, 4], disk=True)
    cli("rollback", folder, "--step", step)
    if agents_live:
        (folder.parent / "hold").unlink()  # Their rescue now comes to its commit.
    else:
        for host in TWO:
            nodes.lose_node(folder, host)
    assert [on_hosts(TWO, restart, folder, disk=True).step for _ in range(2)] == [step, step]
    eventually(lambda: not nodes.agents(folder))
    assert branches(folder)[0][-1] == step and max(steps(folder)) == 2
    assert not list(folder.parent.glob("disk-*/**/*.part"))


def test_retention_counts_the_checkpoint_once_and_deletes_both_its_commits(cli, folder):
    train(folder, 1, 2, 3)
    cli("rollback", folder, "--step", 2)
    cli("rollback", folder, "--step", 2)
    cli("gc", folder, "--keep-last", 2, "--yes")
    assert steps(folder) == [1, 3, 2]
    train(folder, 3, 4, keep_last=2)
    assert steps(folder) == [3, 4]
    assert len(list(folder.glob("commits/*"))) == len(list(folder.glob("step-*"))) == 2


def test_a_damaged_checkpoint_falls_back_along_its_own_branch(cli, folder):
    train(folder, 1, 2, 3)
    cli("rollback", folder, "--step", 2)
    flip(attempt_of(folder, 2) / "rank-00000-0000.data")
    assert train(folder) == 1


def test_a_copy_keeps_it(cli, folder, tmp_path):
    train(folder, 1, 2, 3)
    cli("cp", folder, tmp_path / "before")
    cli("rollback", folder, "--step", 2)
    for copy in (tmp_path / "before", tmp_path / "after"):
        cli("cp", folder, copy)
        assert branches(copy) == ([1, 2], [3])
        assert train(copy) == 2


def test_a_run_of_format_1_rolls_back(cli, tmp_path):
    written = next((Path(__file__).parents[1] / "format" / "version1").glob("*/commits")).parent
    run = shutil.copytree(written, tmp_path / "run")
    first = ckptio.list_checkpoints(run)[0].step
    cli("rollback", run, "--step", first)
    assert cli("show", run, "--json").json["step"] == first
    cli("diff", run, written, "--step", first, "--exit-code")


def test_a_bad_step_changes_nothing(cli, folder, tmp_path):
    model = torch.nn.Linear(2, 2)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    with ckptio.Checkpointer(folder, state, background=False) as checkpointer:
        checkpointer.resume()
        checkpointer.save(1)
        checkpointer.save(2)
        model.weight.data.fill_(torch.nan)
        checkpointer.save(3)
    flip(attempt_of(folder, 1) / "index.json")
    before = contents(folder)
    assert "The newest steps are 3, 2, 1" in cli("rollback", folder, "--step", 7, code=3).err
    assert "NaN" in cli("rollback", folder, "--step", 3, code=2).err
    assert "index.json" in cli("rollback", folder, "--step", 1, code=4).err
    for words in ([], ["--step", "-1"], ["--step", "two"]):
        assert "--step" in cli("rollback", folder, *words, code=2).err
    assert contents(folder) == before
    cli("rollback", tmp_path / "mistyped", "--step", 1, code=3)
    assert not (tmp_path / "mistyped").exists()
