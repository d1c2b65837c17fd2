"""`load_options`: a branch or a fine-tune that is set up once, and can be run again."""

import json
import os
import shutil

import pytest
import torch

import ckptio
from ckptio.cli import main
from ckptio.config import Config, read_yaml
from ckptio.integrations.callback import CheckpointCallback
from tests.convert.models import assert_same
from tests.loading.models import INTO_STUDENT, Student, Tagger, save, save_as, suggested, trained
from tests.support.manual import blocks


def job(url, until, *, name="model", build=Tagger, length=20, lr=0.1, skip=(), **options):
    """It draws random numbers, and saves at every second step. Returns its first step and its final state."""
    model = build(3)
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)
    state = {name: model, "optimizer": optimizer, "scheduler": scheduler}
    with ckptio.Checkpointer(url, state, save_interval=2, background=False, **options) as ckpt:
        start = ckpt.resume(skip=skip)
        for step in range(start + 1, until + 1):
            model(torch.randint(5, (4,))).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            ckpt.maybe_save(step)
    return start, {key: value.state_dict() for key, value in state.items()}


@pytest.fixture
def parent(tmp_path):
    job(tmp_path / "parent", 6)
    return tmp_path / "parent"


SURGERY = {"rename": INTO_STUDENT, "skip": ["student/backbone.head.*"], "grow": ["*.embed.weight"]}
STUDENT = {"name": "student", "build": lambda seed: Student(seed, words=8, classes=2)}
SETUPS = {
    "branch": (4, {"load_options": {"step": 4}}),
    "annealing": (4, {"load_options": {"step": 4, "skip": "scheduler"}, "length": 5}),
    "new rate": (4, {"load_options": {"step": 4}, "lr": 0.01, "length": 12, "hyperparameters": "script"}),
    "surgery": (4, {"load_options": {"step": 4, **SURGERY}, **STUDENT}),
    "fine-tune": (0, {"load_options": {"step": 4, "only": ["student"], **SURGERY}, "lr": 0.01, **STUDENT}),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_a_run_that_is_stopped_before_and_after_its_first_save_ends_the_same(parent, tmp_path, setup):
    first, options = SETUPS[setup]
    start, straight = job(tmp_path / "straight", 10, load_path=parent, **options)
    assert start == first

    url = tmp_path / "stopped"
    assert job(url, first + 1, load_path=parent, **options)[0] == first
    assert job(url, first + 3, load_path=parent, **options)[0] == first
    shutil.rmtree(parent)
    start, stopped = job(url, 10, load_path=parent, **options)
    assert start == first + 2
    assert_same(stopped, straight)
    assert {(info.parent.url, info.parent.step) for info in ckptio.list_checkpoints(url)} == {
        (str(parent), 4)
    }


def test_a_branch_goes_on_as_its_parent_did(parent, tmp_path):
    _, branch = job(tmp_path / "branch", 6, load_path=parent, load_options={"step": 2})
    assert_same(branch["model"], ckptio.load(parent)["model"])


def test_an_annealing_branch_has_its_new_schedule_and_the_old_moments(parent, tmp_path):
    options = {"load_path": parent, "length": 4}
    with pytest.raises(ckptio.StateMismatchError, match="T_max") as caught:
        job(tmp_path / "branch", 10, **options)
    assert suggested(caught.value) == {"skip": ["scheduler"]}
    _, state = job(tmp_path / "branch", 10, load_options={"skip": ["scheduler"]}, **options)
    assert state["optimizer"]["param_groups"][0]["lr"] == pytest.approx(0)
    assert state["optimizer"]["state"][0]["step"] == 10


def test_an_edit_is_noticed_through_a_rename(parent, tmp_path):
    with pytest.raises(ckptio.StateMismatchError, match=r"was 0\.1 and is now 0\.5"):
        job(tmp_path / "run", 8, load_path=parent, load_options=SURGERY, lr=0.5, **STUDENT)


@pytest.mark.parametrize("kind", ["run", "torch", "imported"])
def test_only_leaves_the_rest_and_the_random_state_alone(tmp_path, kind):
    old = trained()
    source = save_as(kind, old, tmp_path / "old")
    model = Tagger(2)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "epoch": 0}
    random_state = torch.get_rng_state()
    options = {"load_path": source, "load_options": {"only": "model"}, "background": False}
    with ckptio.Checkpointer(tmp_path / "run", state, **options) as ckpt:
        assert ckpt.resume() == 0 == ckpt.resumed.step
        ckpt.save(1)
    assert_same(model.state_dict(), old["model"].state_dict())
    assert torch.equal(torch.get_rng_state(), random_state)
    [info] = ckptio.list_checkpoints(tmp_path / "run")
    assert info.parent.step == {"run": 2, "torch": None, "imported": 0}[kind]


def test_errors_suggest_load_options_that_work(parent, tmp_path):
    with pytest.raises(ckptio.StateMismatchError, match="add to `load_options`") as caught:
        job(tmp_path / "run", 8, load_path=parent, **STUDENT)
    assert job(tmp_path / "run", 8, load_path=parent, load_options=suggested(caught.value), **STUDENT)[0] == 6

    def larger(seed):
        return Tagger(seed, words=9)

    with pytest.raises(ckptio.StateMismatchError, match="start a new `url`") as caught:
        job(parent, 8, build=larger)
    assert (
        job(tmp_path / "new", 8, build=larger, load_path=parent, load_options=suggested(caught.value))[0] == 6
    )


def test_cast_converts_a_runs_weights(tmp_path):
    model = Tagger(2).double()
    options = {"load_path": save(tmp_path / "old", {"model": Tagger(1)}), "load_options": {"cast": True}}
    with ckptio.Checkpointer(tmp_path / "run", {"model": model}, background=False, **options) as ckpt:
        ckpt.resume()
    assert_same(model.state_dict(), Tagger(1).double().state_dict())


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"step": 3}, ckptio.NotFoundError, "step 3"),
        ({"step": -1}, ckptio.ConfigError, "'step' is wrong"),
        ({"step": "1.000"}, ckptio.ConfigError, "digits only"),
        ({"skips": []}, ckptio.ConfigError, "Did you mean 'skip'"),
        ({"only": []}, ckptio.ConfigError, "nothing would be loaded"),
        ({"only": ["modle"]}, ckptio.ConfigError, "matches no entry.*'model'"),
        ({"only": ["model/up.*"]}, ckptio.ConfigError, "matches no entry"),
        ({"skip": iter(["model"])}, ckptio.ConfigError, "Expected a list"),
        ({"skip": ["model/haed.*"]}, ckptio.ConfigError, "matches no name"),
        ("model", ckptio.ConfigError, "Expected a mapping"),
    ],
)
def test_bad_options_start_no_run(parent, tmp_path, options, error, complaint):
    with pytest.raises(error, match=complaint):
        job(tmp_path / "run", 8, load_path=parent, load_options=options)
    assert not list((tmp_path / "run").glob("commits/*"))


def test_they_need_a_load_path_and_one_step(parent, tmp_path):
    with pytest.raises(ckptio.ConfigError, match="needs a 'load_path'"):
        ckptio.Checkpointer(tmp_path / "run", {}, load_options={"step": 0})
    options = {"load_path": parent, "load_options": {"step": 4}, "background": False}
    with (
        ckptio.Checkpointer(tmp_path / "run", {}, **options) as ckpt,
        pytest.raises(ckptio.ConfigError, match="different steps"),
    ):
        ckpt.resume(2)


def test_they_are_refused_where_they_could_never_apply():
    options = {"load_options": {"step": 4}}
    for url, load_path in [("run", f"file://{os.getcwd()}/run/"), ("s3://bucket/run", "s3://bucket/run/")]:
        with pytest.raises(ckptio.ConfigError, match=r"another 'url'.*ckptio rollback"):
            Config.of({"url": url, "load_path": load_path, **options})
    elsewhere = {"load_options": {"step": 4, "storage_options": {}}}
    assert (
        Config.of({"url": "s3://bucket/run", "load_path": "s3://bucket/run", **elsewhere}).load_options.step
        == 4
    )
    with pytest.raises(ckptio.ConfigError, match="belongs under 'load_options'"):
        Config.of({"url": "run", "load_path": "old", "rename": INTO_STUDENT})


def test_a_pattern_with_brackets_is_told_to_take_quotes(tmp_path):
    (tmp_path / "run.yaml").write_text("checkpoint:\n  load_options: {skip: [model/layers.[12].*]}")
    with pytest.raises(ckptio.ConfigError, match="quotes around a pattern"):
        read_yaml(tmp_path / "run.yaml")


def test_a_yaml_file_serves_a_callback_and_the_commands(parent, tmp_path, capsys):
    path = tmp_path / "run.yaml"
    path.write_text(f"""
checkpoint:
  url: {tmp_path / "run"}
  background: false
  load_path: {parent}
  load_options:
    step: 004
    only: student
    rename:
      model/: student/backbone.
    cast: True
    storage_options: {{token: hunter2}}
""")
    student = Student(2)
    callback = CheckpointCallback.from_yaml(path)
    callback.entries["student"] = student
    callback.open_checkpointer()
    assert callback.resume() and callback.resumed.step == 0
    callback.request_save()
    callback.save_if_due(1)
    callback.close_checkpointer()
    assert_same(student.backbone.state_dict(), ckptio.load(parent, step=4)["model"])

    assert main(["ls", str(path)]) == 0
    main(["doctor", str(path)])
    assert "hunter2" not in capsys.readouterr().out + repr(Config.of(read_yaml(path)))
    main(["doctor", str(path), "--json"])
    shown = capsys.readouterr().out
    assert "hunter2" not in shown and "student/backbone." in json.dumps(json.loads(shown))


def test_a_step_with_a_leading_zero_is_not_octal(tmp_path):
    (tmp_path / "run.yaml").write_text("checkpoint: {url: a, load_path: b, load_options: {step: 0500}}")
    assert Config.of(read_yaml(tmp_path / "run.yaml")).load_options.step == 500


def test_load_path_may_have_credentials_of_its_own_which_no_commit_holds(tmp_path, s3_url, monkeypatch):
    job(s3_url, 2)
    keys = {"key": os.environ["AWS_ACCESS_KEY_ID"], "secret": os.environ["AWS_SECRET_ACCESS_KEY"]}
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    with pytest.raises(ckptio.StorageError):
        job(tmp_path / "run", 4, load_path=s3_url)
    job(tmp_path / "run", 4, load_path=s3_url, load_options={"storage_options": keys, **SURGERY}, **STUDENT)
    [info] = ckptio.list_checkpoints(tmp_path / "run")
    assert (info.parent.url, info.parent.step) == (s3_url, 2)
    assert not any(keys["secret"] in path.read_text() for path in (tmp_path / "run").rglob("*.json"))


def test_the_page_on_fine_tuning_runs_from_top_to_bottom(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = "docs/fine-tuning.md"
    (tmp_path / "run.yaml").write_text(blocks(page, "yaml")[0])
    names = {}
    for source in blocks(page, "python"):
        exec(source, names)
    assert_same(
        ckptio.load("runs/tuned")["student"]["backbone.embed.weight"][:100], names["base"].embed.weight
    )


def test_gradients_in_mid_accumulation_stay_with_the_weights_that_gave_them(tmp_path):
    old = trained()
    source = tmp_path / "old"
    with ckptio.Checkpointer(source, old, background=False) as ckpt:
        old["model"](torch.arange(5)).sum().backward()
        ckpt.save(2)
    for options, words in [({"step": 2}, 5), ({"grow": "model/*"}, 8)]:
        model = Tagger(2, words=words)
        state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
        with ckptio.Checkpointer(
            tmp_path / "run", state, load_path=source, load_options=options, background=False
        ) as ckpt:
            ckpt.resume()
        assert (model.up.weight.grad is None) == ("grow" in options)


def test_a_new_group_with_its_own_rate_is_no_edit(parent, tmp_path):
    model = Tagger(3, classes=2)
    body = [each for name, each in model.named_parameters() if not name.startswith("head")]
    optimizer = torch.optim.AdamW([{"params": model.head.parameters(), "lr": 1.0}, {"params": body}], 0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    options = {"load_path": parent, "load_options": {"skip": "model/head.*"}, "background": False}
    with ckptio.Checkpointer(tmp_path / "run", state, **options) as ckpt:
        assert ckpt.resume() == scheduler.last_epoch == 6
    assert scheduler.base_lrs == [1.0, 0.1]
    assert optimizer.param_groups[0]["lr"] == 1.0 and optimizer.param_groups[1]["lr"] < 0.09
