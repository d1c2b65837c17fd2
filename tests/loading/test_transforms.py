"""`load` with `skip`, `rename` and `grow`, in one process."""

from argparse import Namespace
from dataclasses import dataclass, make_dataclass

import numpy as np
import pytest
import torch
from torch import nn

import ckptio
from tests.convert.models import Net, assert_same
from tests.format.released import VERSION1, network, with_adam
from tests.loading.models import (
    INTO_STUDENT,
    SOURCES,
    Student,
    Tagger,
    save,
    save_as,
    suggested,
    train,
    trained,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def saved():
    return trained()


@pytest.fixture(scope="module")
def sources(saved, tmp_path_factory):
    return {kind: save_as(kind, saved, tmp_path_factory.mktemp(kind)) for kind in [*SOURCES, "safetensors"]}


@pytest.mark.parametrize("kind", SOURCES)
def test_all_three_apply_to_a_model_and_its_optimizer(saved, sources, kind, tmp_path):
    student = Student(2, words=8, classes=4)
    optimizer = torch.optim.AdamW(student.parameters())
    state = {"student": student, "optimizer": optimizer}
    before = weights(student.backbone)
    ckptio.load(
        sources[kind], state, rename=INTO_STUDENT, skip=["student/backbone.head.*"], grow=["*.embed.weight"]
    )

    expected = weights(saved["model"]) | {key: before[key] for key in ("head.weight", "head.bias")}
    expected["embed.weight"] = torch.cat([expected["embed.weight"], before["embed.weight"][5:]])
    assert_same(student.backbone.state_dict(), expected)
    old, new = saved["optimizer"].state, optimizer.state
    assert student.backbone.head.weight not in new
    assert_same(new[student.backbone.up.weight], old[saved["model"].up.weight])
    for key in ("exp_avg", "exp_avg_sq"):
        grown = torch.cat([old[saved["model"].embed.weight][key], torch.zeros(3, 6)])
        assert_same(new[student.backbone.embed.weight][key], grown)

    train(student, optimizer)
    assert (new[student.backbone.head.weight]["step"], new[student.backbone.up.weight]["step"]) == (1, 3)
    again = Student(3, words=8, classes=4)
    restored = {"student": again, "optimizer": torch.optim.AdamW(again.parameters())}
    ckptio.load(save(tmp_path, state), restored)
    assert_same(restored["optimizer"].state_dict(), optimizer.state_dict())


def test_a_checkpoint_of_format_1_is_renamed_and_grown():
    model = nn.ModuleDict({"body": network(0)})
    model.body[1] = nn.BatchNorm1d(3)
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"net": model, "optimizer": optimizer}
    ckptio.load(VERSION1 / "tensors", state, rename={"model/": "net/body."}, grow=["net/body.1.*"])
    old = with_adam(1)["model"]
    assert_same(model.body[0].weight, old[0].weight)
    assert model.body[1].running_var.tolist() == [*old[1].running_var.tolist(), 1]
    assert optimizer.state[model.body[1].bias]["exp_avg"].tolist() == [1, 1, 0]


CHANGES = {
    "a larger vocabulary": (lambda: {"model": Tagger(2, words=8)}, {"grow": ["model/embed.weight"]}),
    "a new head": (lambda: {"model": Tagger(2, classes=2)}, {"skip": ["model/head.*"]}),
    "a wrapper": (lambda: {"model": Student(2)}, {"rename": {"model/": "model/backbone."}}),
    "another dtype": (lambda: {"model": Tagger(2).double()}, {"cast": True}),
    "all at once": (
        lambda: {"model": Student(2, words=8, classes=2)},
        {
            "rename": {"model/": "model/backbone."},
            "skip": ["model/backbone.head.*"],
            "grow": ["model/backbone.embed.weight"],
        },
    ),
}


@pytest.mark.parametrize("kind", ["run", "dcp", "torch"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_mismatch_suggests_what_resolves_it(saved, sources, kind, change):
    build, expected = CHANGES[change]
    state = build()
    state["optimizer"] = torch.optim.AdamW(state["model"].parameters())
    before = weights(state["model"])
    with pytest.raises(ckptio.StateMismatchError) as caught:
        ckptio.load(sources[kind], state)
    assert_same(state["model"].state_dict(), before)
    assert suggested(caught.value) == expected
    ckptio.load(sources[kind], state, **expected)
    model = getattr(state["model"], "backbone", state["model"])
    assert_same(model.up.weight.float(), saved["model"].up.weight)


def with_parts(**parts):
    model = Tagger(2)
    for name, part in parts.items():
        setattr(model, name, part)
    return model


@pytest.mark.parametrize("kind", ["run", "safetensors"])
@pytest.mark.parametrize(
    "build",
    [
        lambda: {"student": Student(2, classes=2)},
        lambda: {"model": with_parts(head=None, probe=nn.Linear(6, 9))},
        lambda: {"model": with_parts(down=None, **{"down[0]": nn.Linear(10, 6), "new*": nn.Linear(1, 1)})},
        lambda: {"model": Tagger(2), "probe": nn.Linear(6, 9)},
        lambda: {"model": Tagger(2, words=8), "probe": nn.Linear(6, 9), "epoch": 0},
        lambda: {"student": Student(2), "probe": nn.Linear(6, 9)},
    ],
)
def test_following_the_suggestions_ends_in_a_load(saved, sources, kind, build):
    state = build()
    with pytest.raises(ckptio.StateMismatchError) as caught:
        ckptio.load(sources[kind], state)
    ckptio.load(sources[kind], state, **suggested(caught.value))
    model = state["model"] if "model" in state else state["student"].backbone
    assert_same(model.up.weight, saved["model"].up.weight)
    assert_same((model.down or getattr(model, "down[0]")).weight, saved["model"].down.weight)


@pytest.mark.parametrize("kind", ["run", "torch"])
@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"skip": ["model/haed.*"]}, r"'model/haed.\*' in `skip` matches no name.*model/head\."),
        ({"skip": ["model/head"]}, r"matches no name.*model/head.bias.*write 'model/head\.\*'"),
        ({"rename": {"model/*": "net/*"}}, "takes plain prefixes"),
        ({"grow": ["embed.weight"]}, "in `grow` matches no name.*model/embed.weight"),
        ({"rename": {"modle/": "net/"}}, "'modle/' in `rename` begins no name.*'model'"),
        ({"rename": {"model/up.": "model/down."}}, "both 'model/up.weight' and 'model/down.weight'"),
        ({"rename": {"model/up.weight": "model/"}}, "cannot be a name"),
        ({"rename": {"model": "ckptio.random"}}, "cannot be a name"),
        ({"rename": ["model/"]}, "'rename' is wrong. Expected a mapping"),
        ({"rename": {"model/": None}}, "has no new one"),
        ({"skip": 5}, "'skip' is wrong. Expected a list"),
        ({"cast": "half"}, "'cast' is wrong"),
        ({"skip": [""]}, "empty name"),
        ({"grow": [b"model"]}, "of type bytes"),
        ({"grow": ["*" * 5000]}, "over 4096"),
        ({"skip": ["*a" * 1000]}, "matches no name"),
        ({"skip": ["*/exp_avg"]}, "cannot be skipped on its own"),
    ],
)
def test_bad_arguments_change_nothing(sources, kind, arguments, complaint):
    model = Tagger(2)
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(ckptio.ConfigError, match=complaint):
        ckptio.load(sources[kind], {"model": model, "optimizer": optimizer}, **arguments)
    assert_same(model.state_dict(), Tagger(2).state_dict())
    assert not optimizer.state


def test_nothing_shrinks(sources):
    model = Tagger(2, words=4)
    with pytest.raises(ckptio.StateMismatchError, match="neither shrink"):
        ckptio.load(sources["run"], {"model": model}, grow="model/*")
    assert_same(model.state_dict(), Tagger(2, words=4).state_dict())


@pytest.mark.parametrize("kind", ["run", "torch", "imported"])
def test_without_a_state_the_dicts_have_the_new_names(saved, sources, kind):
    loaded = ckptio.load(sources[kind], rename=INTO_STUDENT, skip=["optimizer", "*.head.*"])
    kept = {key: value for key, value in weights(saved["model"]).items() if "head" not in key}
    assert_same(loaded, {"student": {f"backbone.{key}": value for key, value in kept.items()}})
    with pytest.raises(ckptio.ConfigError, match="needs a `state`"):
        ckptio.load(sources[kind], grow=["model/*"])


def test_entries_swap_merge_split_and_nest(tmp_path):
    first, second, scale = Tagger(1), Tagger(2), torch.tensor([3.0])
    url = save(tmp_path, {"nets": [first], "ema": second, "scale": scale, "log": {"loss": [1, 2], 7: "x"}})

    swapped = {"nets": [Tagger(3)], "ema": Tagger(3)}
    ckptio.load(url, swapped, rename={"nets/#0/": "ema/", "ema/": "nets/#0/"})
    assert_same(swapped["ema"].state_dict(), first.state_dict())
    assert_same(swapped["nets"][0].state_dict(), second.state_dict())

    merged = nn.ModuleDict({"a": Tagger(3), "b": Tagger(3)})
    merged.scale = nn.Parameter(torch.zeros(1))
    renames = {"nets/#0/": "both/a.", "ema/": "both/b.", "scale": "both/scale", "log": "history"}
    state = ckptio.load(url, {"both": merged, "history": {}}, rename=renames)
    assert_same([merged.a.state_dict(), merged.b.state_dict()], [first.state_dict(), second.state_dict()])
    assert merged.scale.item() == 3 and state["history"] == {"loss": [1, 2], 7: "x"}

    parts = {"parts": {"head": nn.Linear(6, 3)}, "table": torch.zeros(7, 6)}
    ckptio.load(url, parts, rename={"ema/head.": "parts/head/", "ema/embed.weight": "table"}, grow="table")
    assert_same(parts["parts"]["head"].state_dict(), second.head.state_dict())
    assert_same(parts["table"], torch.cat([second.embed.weight, torch.zeros(2, 6)]))


def test_plain_data_is_skipped_in_part(tmp_path):
    old = {
        "lr": 1,
        "gone": 2,
        "array": np.ones(2),
        "list": [1, torch.ones(1), 3],
        "w[0]": 4,
        "w0": 5,
        "a/b": 6,
    }
    array = np.zeros(3)
    live = {"lr": 0, "new": 0, "array": array, "list": [0, torch.zeros(2)], "w[0]": 0, "w0": 0, "a/b": 0}
    skip = ["data/gone", "data/new", "data/array", "data/list/[12]", "data/w[[]0]", "data/a/b"]
    ckptio.load(save(tmp_path, {"data": old}), {"data": live}, skip=skip)
    assert live.pop("array") is array and not array.any()
    assert_same(live, {"lr": 1, "new": 0, "list": [1, torch.zeros(2)], "w[0]": 0, "w0": 5, "a/b": 0})


@dataclass
class Progress:
    epoch: int
    counts: torch.Tensor
    best: float


def test_fields_are_skipped_and_grown(tmp_path):
    url = save(
        tmp_path, {"progress": Progress(3, torch.ones(2), 0.5), "args": Namespace(lr=1, gone=2, size=3)}
    )
    progress, args = Progress(0, torch.zeros(3), 9.0), Namespace(lr=0, size=0)
    skip = ["progress/best", "args/lr", "args/gone"]
    ckptio.load(url, {"progress": progress, "args": args}, skip=skip, grow=["progress/counts"])
    assert (progress.epoch, progress.counts.tolist(), progress.best) == (3, [1, 1, 0], 9.0)
    assert args == Namespace(lr=0, size=3)


def test_a_name_with_glob_characters_stands_for_itself(tmp_path):
    url = save(tmp_path, {"w[0]": torch.ones(1), "w0": torch.ones(1)})
    state = ckptio.load(url, {"w[0]": torch.zeros(1), "w0": torch.zeros(1)}, skip=["w[0]"])
    assert (state["w[0]"].item(), state["w0"].item()) == (0, 1)


@pytest.mark.parametrize("kind", ["run", "torch"])
def test_tied_weights_grow_under_either_name(tmp_path, kind):
    source = save_as(kind, {"model": Net(1)}, tmp_path)
    model = Net(2)
    model.embed.weight = model.head.weight = nn.Parameter(torch.zeros(13, 8))
    ckptio.load(source, {"model": model}, grow=["model/head.weight"])
    assert model.embed.weight is model.head.weight
    assert_same(model.embed.weight, nn.functional.pad(Net(1).embed.weight, (0, 2, 0, 2)))


class Versioned(nn.Linear):
    _version = 3

    def _load_from_state_dict(self, state_dict, prefix, metadata, *rest):
        self.told = metadata.get("version")
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)


@pytest.mark.parametrize("kind", ["run", "torch"])
def test_a_modules_own_loading_code_gets_its_version_and_whole_tensors(tmp_path, kind, monkeypatch):
    old = nn.Sequential(Versioned(2, 2), Versioned(2, 2))
    source = save_as(kind, {"model": old}, tmp_path)
    monkeypatch.setattr(Versioned, "_version", 4)
    model = nn.ModuleDict({"body": nn.Sequential(Versioned(2, 3), Versioned(3, 5))})
    hooked = []
    model.register_load_state_dict_post_hook(lambda module, keys: hooked.append(keys.missing_keys))
    before = weights(model.body)
    ckptio.load(
        source, {"net": model}, rename={"model/": "net/body."}, grow="net/body.0.*", skip="net/body.1.*"
    )
    assert (model.body[0].told, model.body[1].told, hooked) == (3, 4, [[]])
    grown = {
        f"0.{key}": torch.cat([value, before[f"0.{key}"][2:]]) for key, value in old[0].state_dict().items()
    }
    assert_same(model.body.state_dict(), before | grown)


class Average:
    """It keeps its tensors to itself, so that only its `state_dict` shows them."""

    def __init__(self, model, updates):
        shadow = weights(model)
        counts = {"updates": updates}
        self.state_dict = lambda: {"shadow": shadow, **counts}

        def load_state_dict(state):
            counts["updates"] = state["updates"]
            for key, value in shadow.items():
                value.copy_(state["shadow"][key])

        self.load_state_dict = load_state_dict


def test_an_object_with_its_own_state_dict_gets_a_whole_one(tmp_path):
    url = save(tmp_path, {"ema": Average(Tagger(1), updates=7)})
    average = Average(Tagger(2, words=8, classes=2), updates=0)
    before = weights(Tagger(2, words=8, classes=2))
    ckptio.load(url, {"mean": average}, rename={"ema/": "mean/"}, skip=["*head.*"], grow=["*embed.*"])
    expected = weights(Tagger(1)) | {key: before[key] for key in ("head.weight", "head.bias")}
    expected["embed.weight"] = torch.cat([expected["embed.weight"], before["embed.weight"][5:]])
    assert_same(average.state_dict(), {"shadow": expected, "updates": 7})


def test_a_model_is_suggested_before_its_average_and_to_skip_all_is_not(tmp_path):
    url = save(tmp_path, {"model": Tagger(1), "ema": Tagger(2)})
    with pytest.raises(ckptio.StateMismatchError) as caught:
        ckptio.load(url, {"student": Student(3)})
    assert suggested(caught.value) == {"rename": INTO_STUDENT}
    with pytest.raises(ckptio.StateMismatchError, match="no entry 'probe'") as caught:
        ckptio.load(url, {"probe": nn.Linear(1, 1)})
    assert "skip" not in str(caught.value)


def test_a_weight_that_is_untied_and_grown_is_suggested_a_fresh_state(tmp_path):
    def build(words, tied):
        model = Tagger(words, words=words, classes=words)
        if tied:
            model.head.weight = model.embed.weight
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    old, state = build(5, tied=True), build(8, tied=False)
    with pytest.raises(ckptio.StateMismatchError) as caught:
        ckptio.load(save(tmp_path, old), state)
    ckptio.load(tmp_path, state, **suggested(caught.value))
    assert_same(state["model"].head.weight[:5], old["model"].embed.weight)


def test_a_removed_field_is_suggested_for_all_items_of_a_list(tmp_path):
    Old, New = make_dataclass("Result", ["step", "loss"]), make_dataclass("Result", ["step"])
    url = save(tmp_path, {"history": [Old(step, 0.5) for step in range(40)]})
    state = {"history": [New(0)]}
    with pytest.raises(ckptio.StateMismatchError) as caught:
        ckptio.load(url, state)
    ckptio.load(url, state, **suggested(caught.value))
    assert state["history"] == [New(step) for step in range(40)]


def test_a_rename_need_not_mention_the_prefix_of_ddp(tmp_path):
    torch.save({f"module.{key}": each for key, each in Tagger(1).state_dict().items()}, tmp_path / "ddp.pt")
    student = Student(2)
    ckptio.load(tmp_path / "ddp.pt", {"student": student}, rename=INTO_STUDENT)
    assert_same(student.backbone.state_dict(), Tagger(1).state_dict())
