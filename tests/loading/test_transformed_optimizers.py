"""An optimizer's state follows what a load does to its parameters."""

from functools import partial

import pytest
import torch
from torch import nn, optim

import ckptio
from tests.convert.models import assert_same
from tests.loading.models import Tagger, save, save_as, suggested, train, trained

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def grouped(model, *groups):
    """Each group is a rate and the names of submodules."""
    optimizer = optim.AdamW(
        [
            {"lr": rate, "params": [each for name in names for each in getattr(model, name).parameters()]}
            for rate, *names in groups
        ]
    )
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": optim.lr_scheduler.LambdaLR(optimizer, halving),
    }


def halving(step):
    return 0.5**step


def advance(state):
    train(state["model"], state["optimizer"])
    state["scheduler"].step()
    return [group["lr"] for group in state["optimizer"].param_groups]


@pytest.mark.parametrize(
    ("groups", "rates"),
    [
        ([(64, "head"), (0, "up"), (0, "down")], [16, 1, 2]),
        ([(0, "up"), (0, "down")], [1, 2]),
        ([(0, "down", "head"), (0, "up")], [2, 1]),
        ([(0, "up"), (0, "down"), (0,), (64,)], [1, 2, 4, 16]),
    ],
)
def test_groups_are_added_emptied_and_dropped(tmp_path, groups, rates):
    old = grouped(Tagger(1), (4, "up"), (8, "down"), (16, "head"))
    advance(old)
    new = grouped(Tagger(2, classes=2), *groups)
    ckptio.load(save(tmp_path / "old", old), new, skip=["model/head.*"])
    assert_same(new["optimizer"].state[new["model"].up.bias], old["optimizer"].state[old["model"].up.bias])
    assert advance(new) == rates
    again = ckptio.load(save(tmp_path / "new", new), grouped(Tagger(3, classes=2), *groups))
    assert_same(again["optimizer"].state_dict(), new["optimizer"].state_dict())


@pytest.mark.parametrize("kind", ["run", "dcp", "torch"])
def test_a_new_parameter_starts_with_no_state(tmp_path, kind):
    old = trained()
    model = Tagger(2)
    model.up.adapter = nn.Parameter(torch.ones(2))
    optimizer = optim.AdamW(model.parameters())
    ckptio.load(save_as(kind, old, tmp_path), {"model": model, "optimizer": optimizer}, skip=["*.adapter"])
    assert model.up.adapter not in optimizer.state
    assert_same(optimizer.state[model.down.bias], old["optimizer"].state[old["model"].down.bias])


@pytest.mark.parametrize("kind", ["run", "dcp"])
def test_removed_and_frozen_parameters_are_dropped(tmp_path, kind):
    old = trained()
    source = save_as(kind, old, tmp_path)
    model = Tagger(2)
    model.head = nn.Identity()
    optimizer = optim.AdamW([each for name, each in model.named_parameters() if not name.startswith("up")])
    state = {"model": model, "optimizer": optimizer}
    with pytest.raises(ckptio.StateMismatchError) as caught:
        ckptio.load(source, state)
    assert suggested(caught.value) == {"skip": ["model/head.*", "optimizer/state/up.*"]}
    ckptio.load(source, state, **suggested(caught.value))
    assert_same(model.up.weight, old["model"].up.weight)
    assert_same(optimizer.state[model.down.bias], old["optimizer"].state[old["model"].down.bias])


@pytest.mark.parametrize("kind", ["run", "dcp"])
def test_state_follows_a_swap_of_two_names(tmp_path, kind):
    def build():
        model = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 2), nn.Linear(2, 2))
        return {"model": model, "optimizer": optim.AdamW(model.parameters())}

    old, new = build(), build()
    train(*old.values())
    ckptio.load(save_as(kind, old, tmp_path), new, rename={"model/1.": "model/2.", "model/2.": "model/1."})
    assert_same(
        new["optimizer"].state[new["model"][1].weight], old["optimizer"].state[old["model"][2].weight]
    )


def test_an_optimizer_takes_on_a_second_module(tmp_path):
    old = trained()
    model, probe = Tagger(2), nn.ModuleDict({"up": nn.Linear(6, 10)})
    optimizer = optim.AdamW([*model.parameters(), *probe.parameters()])
    ckptio.load(save(tmp_path, old), {"model": model, "probe": probe, "optimizer": optimizer}, skip=["probe"])
    assert probe.up.weight not in optimizer.state
    assert_same(optimizer.state[model.up.weight], old["optimizer"].state[old["model"].up.weight])


@pytest.mark.parametrize(
    "make",
    [
        partial(optim.SGD, momentum=0.9),
        partial(optim.Adam, amsgrad=True),
        partial(optim.RMSprop, centered=True, momentum=0.5),
        optim.Adagrad,
        optim.Adamax,
        optim.Adadelta,
        optim.NAdam,
    ],
)
def test_the_old_rows_train_on_as_they_would_have(tmp_path, make):
    old = trained(make)
    model = Tagger(2, words=8)
    model.extra = nn.Parameter(torch.ones(1))
    optimizer = make(model.parameters())
    ckptio.load(
        save(tmp_path, old), {"model": model, "optimizer": optimizer}, grow="model/*", skip="model/extra"
    )
    model.extra.grad = torch.ones(1)
    train(*old.values(), 2)
    train(model, optimizer, 2)
    torch.testing.assert_close(model.embed.weight[:5], old["model"].embed.weight)
    assert model.extra.item() < 1


@pytest.mark.parametrize("make", [optim.Adafactor, optim.Rprop, optim.ASGD])
def test_state_that_zeros_would_spoil_does_not_grow(tmp_path, make):
    model = Tagger(2, words=8)
    state = {"model": model, "optimizer": make(model.parameters())}
    url = save(tmp_path, trained(make))
    with pytest.raises(ckptio.StateMismatchError, match="cannot grow with its parameter") as caught:
        ckptio.load(url, state, grow="model/embed.weight")
    assert suggested(caught.value) == {"skip": ["optimizer/state/embed.weight"]}
    ckptio.load(url, state, grow="model/embed.weight", **suggested(caught.value))
    train(*state.values())


def test_masters_do_not_undo_a_skip(tmp_path):
    def build():
        model = Tagger(1)
        return {
            "model": model,
            "optimizer": optim.SGD([each.detach().double() for each in model.parameters()]),
        }

    with pytest.raises(ckptio.StateMismatchError, match="its own copies of the weights"):
        ckptio.load(save(tmp_path, build()), build(), skip=["model/head.*"])


class Boxed(optim.AdamW):
    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


@pytest.mark.parametrize("make", [Boxed, optim.LBFGS])
def test_state_that_is_not_kept_by_parameter_cannot_follow(tmp_path, make):
    def build(model):
        return {"model": model, "optimizer": make(model.parameters())}

    url = save(tmp_path, build(Tagger(1)))
    for model, change in [(Tagger(2), {"skip": "model/head.*"}), (Tagger(2, words=8), {"grow": "model/*"})]:
        with pytest.raises(ckptio.StateMismatchError) as caught:
            ckptio.load(url, build(model), **change)
        assert suggested(caught.value) == {"skip": ["optimizer"]}
