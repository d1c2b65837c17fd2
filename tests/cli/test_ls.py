import shutil

import ckptio
from tests.cli.runs import attempt, flip, save


def taken(cli, run):
    return [row["step"] for row in cli("ls", run, "--json").json if row["resume"]]


def test_lists_each_checkpoint(cli, trained):
    rows = cli("ls", trained, "--json").json
    infos = ckptio.list_checkpoints(trained)
    assert [(row["step"], row["size"], row["world_size"], row["metrics"]) for row in rows] == [
        (step, info.size, 2, {"loss": 1 / step}) for step, info in zip([2, 4, 6], infos, strict=True)
    ]
    text = cli("ls", trained)
    assert text.line("Step") == "Step Time Size New Ranks loss"
    assert text.line("0.25").endswith("2.81 MB 2.81 MB 2 0.25")
    assert text.line("0.16667").startswith("* 6 ")


def test_order_is_that_of_commits_after_a_rollback(cli, tmp_path):
    save(tmp_path, [10, 20, 30])
    save(tmp_path, [15], back_to=10)
    rows = cli("ls", tmp_path, "--json").json
    assert [(row["step"], row["abandoned"]) for row in rows] == [
        (10, False),
        (20, True),
        (30, True),
        (15, False),
    ]
    assert taken(cli, tmp_path) == [15]
    assert cli("ls", tmp_path).out.count("abandoned") == 2


def test_the_star_follows_autoresume_past_a_deleted_folder(cli, tmp_path):
    save(tmp_path, [10, 20, 30])
    save(tmp_path, [15], back_to=10)
    shutil.rmtree(attempt(tmp_path, 15))
    assert "step 15" in cli("ls", tmp_path).err
    assert taken(cli, tmp_path) == [10] == [ckptio.load(tmp_path)["w"][0]]


def test_a_damaged_commit_is_a_warning(cli, run):
    flip(run / "commits/000000000003.json")
    result = cli("ls", run, "--json")
    assert [row["step"] for row in result.json] == [2, 4]
    assert result.err.startswith("warning: ") and "000000000003.json" in result.err
    assert taken(cli, run) == [4]


def test_no_star_without_autoresume(cli, trained, tmp_path):
    (tmp_path / "run.yml").write_text(f"checkpoint: {{url: {trained}, autoresume: false}}")
    assert taken(cli, tmp_path / "run.yml") == []


def test_unfinished_saves(cli, run):
    (run / "commits/000000000003.json").unlink()
    folder = attempt(run, 6).name
    assert [row["step"] for row in cli("ls", run, "--json").json] == [2, 4]
    assert "dead" in cli("ls", run).line(folder)
    job = folder.split("-")[2]
    (run / "jobs" / job).mkdir(parents=True)
    (run / "jobs" / job / "started").write_text("\n")
    assert cli("ls", run, "--unfinished", "--json").json == [
        {"step": 6, "attempt": folder, "job": job, "dead": False}
    ]


def test_a_run_that_has_not_saved_yet_is_empty(cli, tmp_path):
    with ckptio.Checkpointer(tmp_path, {}, background=False):
        assert cli("ls", tmp_path, "--json").json == []
        assert cli("ls", tmp_path).out.startswith("0 checkpoints")


def test_odd_and_many_metrics(cli, tmp_path):
    metrics = {"nan": float("nan"), "inf": float("-inf"), "損失": 1.0, "d": 2.0, "e": 3.0, "f": 4.0}
    save(tmp_path, [1], metrics=lambda _: metrics)
    assert cli("ls", tmp_path, "--json").json[0]["metrics"] == {**metrics, "nan": "nan", "inf": "-inf"}
    assert cli("ls", tmp_path).line("more").endswith("nan -inf 1 2 2 more metrics")
