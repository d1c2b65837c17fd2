"""A config in `state` is restored in place, as it was written, and its credentials are not stored."""

from argparse import Namespace
from dataclasses import dataclass, field

import pytest
from omegaconf import OmegaConf, open_dict

import ckptio
from tests.state.test_typed_values import Phase, restored, save


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_config_keeps_its_nodes_flags_and_interpolations(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_VALUE", "from-the-environment")

    def build():
        config = OmegaConf.create(
            {
                "model": {"width": 1, "copy": "${.width}", "sizes": [1, {"a": 2}, 3]},
                "user": "${oc.env:SOME_VALUE}",
                "state_dict": "${oc.env:NOT_SET}",
                "later": "???",
                "never": "???",
                "tags": [],
            }
        )
        OmegaConf.set_struct(config, True)
        return config

    saved, live = build(), build()
    saved.model.width, saved.later, saved.tags, saved.model.sizes = (
        2,
        3,
        ["${oc.env:SOME_VALUE}"],
        [True, {"a": 4}],
    )
    with open_dict(saved):
        saved.added = {"by": "training"}
    with open_dict(live):
        live.new_option = 1
    OmegaConf.set_readonly(live, True)
    model, sizes = live.model, live.model.sizes

    assert restored(tmp_path, saved, live) is live
    assert OmegaConf.to_container(live) == OmegaConf.to_container(saved) | {"new_option": 1}
    assert (model["copy"], sizes[0] is True, sizes[1].a) == (2, True, 4)
    assert OmegaConf.is_readonly(model) and OmegaConf.is_struct(model) and OmegaConf.is_missing(live, "never")
    assert ckptio.load(tmp_path)["value"]["user"] == "${oc.env:SOME_VALUE}"
    assert b"from-the-environment" not in stored_bytes(tmp_path)


@dataclass
class Section:
    phase: Phase | None = None
    steps: int = 0


@dataclass
class Schema:
    section: Section = field(default_factory=Section)
    later: Section | None = None
    stages: list[Section] = field(default_factory=list)


def test_a_structured_config_keeps_its_types(tmp_path):
    saved = Schema(Section(Phase.TRAIN, 3), Section(steps=1), [Section(Phase.WARM, 2)])
    live = restored(tmp_path, OmegaConf.structured(saved), OmegaConf.structured(Schema))
    assert OmegaConf.to_object(live) == saved

    save(tmp_path / "bad", {"value": OmegaConf.create({"section": {"phase": None, "steps": "many"}})})
    with pytest.raises(ckptio.StateMismatchError, match=r"'value'.*section\.steps"):
        ckptio.load(tmp_path / "bad", {"value": live})
    assert live.section.phase is Phase.TRAIN


def test_lists_and_nodes_that_the_script_has_not_made_yet(tmp_path):
    sizes = OmegaConf.create([1])
    live = restored(tmp_path, [OmegaConf.create([2, 3]), OmegaConf.create({1: "${0}"})], [sizes, None])
    assert live[0] is sizes and sizes == [2, 3]
    assert OmegaConf.to_container(live[1]) == {1: "${0}"}


@pytest.mark.parametrize("make", [lambda items: Namespace(**items), OmegaConf.create])
def test_credentials_are_not_stored_and_stay_as_the_script_has_them(tmp_path, make):
    def build(mark):
        secret = f"hunter2-{mark}"
        return make(
            {
                "storage_options": {"key": secret, "region": mark},
                "wandb": {"api_key": secret},
                "database": f"postgres://me:{secret}@host/db",
                "argv": [f"--pw=the-jobs-own-{mark}", mark],
                "eos_token": mark,
                "sort_key": mark,
            }
        )

    options = {"password": "the-jobs-own-old"}
    with ckptio.Checkpointer(
        f"file://{tmp_path}", {"args": build("old")}, storage_options=options
    ) as checkpointer:
        checkpointer.save(1)
    assert b"eos_token" in stored_bytes(tmp_path)
    assert b"hunter2" not in stored_bytes(tmp_path) and b"jobs-own" not in stored_bytes(tmp_path)
    live = ckptio.load(tmp_path, {"args": build("new")})["args"]
    assert live.storage_options == {"key": "hunter2-new", "region": "old"}
    assert (live.database, live.argv) == (build("new").database, ["--pw=the-jobs-own-new", "old"])
    assert (live.eos_token, live.sort_key, live.wandb) == ("old", "old", {"api_key": "hunter2-new"})
    assert ckptio.load(tmp_path)["args"]["wandb"] == {"api_key": None}
