"""Modules, optimizers and schedulers continue exactly, in a new process that starts from another seed."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel as DDP

import ckptio
from harness.ranks import run
from tests.support.restarts import resume, save
from tests.support.training import Net, assert_same, data_files, rank


class Model(nn.Module):
    """It has a frozen embedding, a tied head, running statistics, dropout, and a branch that starts late."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Embedding(11, 6).requires_grad_(False)
        self.embed, self.head = nn.Embedding(11, 6), nn.Linear(6, 11, bias=False)
        self.head.weight = self.embed.weight
        self.first, self.second, self.late = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.norm, self.drop = nn.BatchNorm1d(6), nn.Dropout(0.3)
        self.calls = 0

    def forward(self, tokens, step):
        self.calls += 1
        x = self.second(self.drop(self.norm(self.first(self.embed(tokens) + self.frozen(tokens)))))
        return self.head(self.late(x) if step >= 10 else x)

    def get_extra_state(self):
        return {"calls": self.calls, "seen": torch.ones(self.calls)}

    def set_extra_state(self, state):
        self.calls = len(state["seen"])


OPTIMIZERS = {
    "adamw": lambda groups: optim.AdamW(groups, amsgrad=True),
    "fused": lambda groups: optim.Adam(groups, fused=True),
    "sgd": lambda groups: optim.SGD(groups, momentum=0.9),
    "nadam": optim.NAdam,
    "adafactor": optim.Adafactor,
    "adagrad": optim.Adagrad,
    "asgd": optim.ASGD,
}


def _schedule(optimizer):
    parts = [
        optim.lr_scheduler.LinearLR(optimizer, total_iters=3),
        optim.lr_scheduler.MultiStepLR(optimizer, [2, 4]),
        optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 4),
    ]
    return optim.lr_scheduler.SequentialLR(optimizer, parts, [3, 8])


def _train(url, stop, save_at=(), kind="adamw", swapped=False, leftovers=False):
    resuming = url is not None and bool(ckptio.list_checkpoints(url))
    if not resuming:
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(rank())
    model = Model()
    rest = [
        p
        for name, p in model.named_parameters()
        if p.requires_grad and not name.startswith(("first", "second"))
    ]
    groups = [
        {"params": model.first.parameters(), "lr": 0.01},
        {"params": model.second.parameters(), "lr": 0.03},
        {"params": rest, "lr": 0.02},
    ]
    optimizer = OPTIMIZERS[kind](groups[::-1] if swapped else groups)
    scheduler, scaler = _schedule(optimizer), torch.amp.GradScaler("cpu", growth_interval=2)
    average = optim.swa_utils.AveragedModel(model.first)
    wrapped = DDP(model, find_unused_parameters=True) if dist.is_initialized() else model
    state = {
        "model": wrapped,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "scaler": scaler,
        "average": average,
    }
    if leftovers:
        model(torch.arange(4), 10).sum().backward()
        optimizer.step()
    checkpointer = ckptio.Checkpointer(url, state, background=False) if url else None
    for step in range(checkpointer.resume() if checkpointer else 0, stop + 1):
        if step in save_at:
            checkpointer.save(step)
        if step < stop:
            tokens = torch.randint(11, (4,))
            optimizer.zero_grad()
            scaler.scale(
                wrapped(tokens, step).square().mean() * (random.random() + np.random.rand())
            ).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            average.update_parameters(model.first)
    if checkpointer:
        checkpointer.close()
    assert model.head.weight is model.embed.weight
    return {
        "weights": model.state_dict(),
        "moments": {name: dict(optimizer.state.get(p, {})) for name, p in model.named_parameters()},
        "rates": sorted(group["lr"] for group in optimizer.param_groups),
        "others": [scaler.state_dict(), average.state_dict()],
    }


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_run_saved_before_a_branch_is_first_used_continues_exactly(url, kind):
    run(1, _train, url, 5, [5], kind)
    assert_same(run(1, _train, url, 15, kind=kind), run(1, _train, None, 15, kind=kind))


@pytest.mark.parametrize("how", [{"swapped": True}, {"leftovers": True}], ids=str)
def test_swapped_groups_and_leftover_state_make_no_difference(url, how):
    run(1, _train, url, 5, [5])
    assert_same(run(1, _train, url, 15, **how), run(1, _train, None, 15))


def test_saving_changes_nothing_even_at_step_zero(url):
    expected = run(1, _train, None, 4)
    assert_same(run(1, _train, url, 4, [0]), expected)
    assert_same(run(1, _train, url, 4), expected)


def test_ranks_with_their_own_seeds_and_dropout_each_continue(url):
    run(2, _train, url, 5, [5])
    assert_same(run(2, _train, url, 12), run(2, _train, None, 12))


def test_each_save_holds_the_rate_of_its_own_step(url):
    run(1, _train, url, 2, [1, 2])
    for step in (1, 2):
        groups = ckptio.load(url, step=step)["optimizer"]["param_groups"]
        assert sorted(group["lr"] for group in groups) == run(1, _train, None, step)[0]["rates"]


def test_tied_weights_are_stored_once_and_come_back_tied(url):
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50, bias=False))
    model[1].weight = model[0].weight
    save(url, {"model": model})
    assert [file.stat().st_size for file in data_files(url)] == [50 * 8 * 4]
    whole = ckptio.load(url)["model"]
    assert whole["0.weight"] is whole["1.weight"]
    untied = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50, bias=False))
    ckptio.load(url, {"model": untied})
    assert_same(untied.state_dict(), model.state_dict())

    save(url, {"model": untied})
    ckptio.load(url, {"model": model})  # Equal values may be tied.
    untied[1].weight.data += 1
    save(url, {"model": untied})
    with pytest.raises(ckptio.StateMismatchError, match="one tensor here"):
        ckptio.load(url, {"model": model})


def _wrap(how):
    model = Net(range(2))
    if how in ("blocks", "recomputed"):
        for key, block in model.blocks.items():
            model.blocks[key] = torch.compile(block) if how == "blocks" else checkpoint_wrapper(block)
    wrapped = DDP(model) if "ddp" in how else model
    return (torch.compile(wrapped) if "compiled" in how else wrapped), list(model.parameters())


def _every_pair(url):
    kinds = ["plain", "ddp", "compiled", "blocks", "compiled ddp", "recomputed"]
    for number, (saver, loader) in enumerate(itertools.product(kinds, repeat=2)):
        torch.manual_seed(number)
        (source, expected), (target, actual) = _wrap(saver), _wrap(loader)
        if loader == kinds[0]:
            save(url / saver, {"model": source})
            kept = expected
        ckptio.load(url / saver, {"model": target})
        assert_same(actual, kept, f"{saver} to {loader}")
    return sorted(ckptio.load(url / "compiled ddp")["model"])


def test_every_pair_of_wrappers_loads_fully(url):
    assert run(2, _every_pair, url)[0] == sorted(Net(range(2)).state_dict())


def test_a_submodule_that_is_called_module_keeps_its_name(url):
    save(
        url, {"model": nn.ModuleDict({"module": nn.Linear(1, 1), "my_orig_mod": nn.Linear(1, 1, bias=False)})}
    )
    assert list(ckptio.load(url)["model"]) == ["module.weight", "module.bias", "my_orig_mod.weight"]


def test_a_mismatch_lists_keys_and_shapes_and_changes_nothing(url):
    save(url, {"model": nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 3), "gone": nn.Linear(1, 1)})})
    model = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 4), "new": nn.Linear(1, 1)})
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ckptio.StateMismatchError) as caught:
        resume(url, {"model": model})
    for words in (
        "'model/b.weight' has the shape (4, 2) here and (3, 2) there",
        "model/new.weight",
        "model/gone.bias",
    ):
        assert words in str(caught.value)
    assert_same(model.state_dict(), before)


def test_a_dropped_entry_is_named_and_can_be_dropped_on_purpose(url):
    save(url, {"w": torch.ones(1), "scaler": torch.amp.GradScaler("cpu")})
    with pytest.raises(ckptio.StateMismatchError, match=r"resume\(skip=\['scaler'\]\)"):
        resume(url, {"w": torch.zeros(1)})
    state = {"w": torch.zeros(1), "new": 3}
    with pytest.raises(ckptio.StateMismatchError, match=r"resume\(skip=\['new', 'other', 'scaler'\]\)"):
        resume(url, state | {"other": 4})
    with pytest.raises(ckptio.StateMismatchError, match=r"(?s)no entry 'new'.*skip=\['new'\]"):
        resume(url, state, skip=["scaler"])
    assert resume(url, state, skip=["scaler", "new"]) == 1
    assert_same(state, {"w": torch.ones(1), "new": 3})


def test_another_dtype_is_refused_unless_a_cast_is_asked_for(url):
    model = nn.Linear(3, 3)
    save(url, {"model": model})
    half = nn.Linear(3, 3).bfloat16()
    with pytest.raises(ckptio.StateMismatchError, match="bfloat16 here and float32 there"):
        ckptio.load(url, {"model": half})
    ckptio.load(url, {"model": half}, cast=True)
    assert_same(half.weight, model.weight.bfloat16())


class Master(optim.Optimizer):
    """Keeps float32 copies of bfloat16 weights, and state of its own."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": torch.tensor(0.1)})
        self.count = 0

    def step(self):
        self.count += 1
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].update(
                master=torch.randn(parameter.shape), history=[torch.randn(2), "text"]
            )

    def state_dict(self):
        return {**super().state_dict(), "count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        super().load_state_dict(state)


def test_optimizer_state_keeps_its_dtype_and_a_subclass_keeps_its_own(url):
    def make():
        model = nn.Linear(3, 3).bfloat16()
        return {"model": model, "optimizer": Master(model.parameters())}

    saved, live = make(), make()
    saved["optimizer"].step()
    saved["optimizer"].param_groups[0]["lr"].fill_(0.5)
    rate = live["optimizer"].param_groups[0]["lr"]
    save(url, saved)
    resume(url, live)
    assert_same(live["optimizer"].state_dict(), saved["optimizer"].state_dict())
    assert rate == 0.5


def test_another_kind_of_optimizer_is_refused(url):
    model = nn.Linear(1, 1)
    save(url, {"model": model, "optimizer": optim.Adam(model.parameters())})
    with pytest.raises(ckptio.StateMismatchError, match="SGD here and Adam there"):
        resume(url, {"model": model, "optimizer": optim.SGD(model.parameters())})


def test_lists_of_modules_and_an_optimizer_over_several(url):
    def make():
        stages, extra = [nn.Linear(2, 2), nn.Linear(2, 2)], nn.Parameter(torch.randn(2))
        optimizer = optim.Adam([*stages[0].parameters(), *stages[1].parameters(), extra])
        return {"stages": stages, "extra": extra, "more": {"optimizer": optimizer, "epoch": 0}}

    saved, live = make(), make()
    saved["stages"][1](saved["stages"][0](saved["extra"])).sum().backward()
    saved["more"]["optimizer"].step()
    saved["more"]["epoch"] = 3
    save(url, saved)
    resume(url, live)
    assert live["more"]["epoch"] == 3
    assert_same(live["more"]["optimizer"].state_dict(), saved["more"]["optimizer"].state_dict())
    assert_same(live["stages"][1].state_dict(), saved["stages"][1].state_dict())


def test_a_modules_own_loading_hooks_run(url):
    save(url, {"model": nn.Linear(1, 1)})
    model, calls = nn.Linear(1, 1), []
    model.register_load_state_dict_post_hook(lambda module, keys: calls.append(module.weight.item()))
    resume(url, {"model": model})
    assert calls == [ckptio.load(url)["model"]["weight"].item()]


@pytest.mark.filterwarnings("ignore")
def test_buffers_that_a_module_resizes_when_it_loads(url):
    saved, live = (torch.ao.quantization.default_per_channel_weight_fake_quant() for _ in range(2))
    saved(torch.randn(3, 4))
    save(url, {"model": saved})
    resume(url, {"model": live})
    assert_same(live.state_dict(), saved.state_dict())


def _own_moments(url, saving):
    model = DDP(nn.Linear(3, 3))
    optimizer = Master(model.parameters())
    if saving:
        optimizer.step()  # Each rank draws its own.
    (save if saving else resume)(url, {"model": model, "optimizer": optimizer})
    return optimizer.state_dict()


def test_an_unknown_optimizers_state_is_not_taken_for_a_replica(url):
    saved = run(2, _own_moments, url, True)
    assert_same(run(2, _own_moments, url, False), saved)
