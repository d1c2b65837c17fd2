"""A DDP job continues bit for bit, however its wrapper is set up and wherever that is kept."""

import gc
import logging
import sys
from contextlib import nullcontext
from logging.handlers import BufferingHandler
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import ckptio
from ckptio._compat import ddp_reducer
from ckptio.state.ddp import hook_state
from harness.ranks import run
from tests.support.training import assert_same, rank

STEPS = 5


class Model(nn.Module):
    """Its gradients come in another order than its parameters, and it has two dtypes."""

    def __init__(self, setup):
        super().__init__()
        self.setup = setup
        self.last, self.first = nn.Linear(90, 7), nn.Linear(7, 90)
        self.left, self.right = nn.Linear(90, 90), nn.Linear(90, 90)
        self.gain = nn.Parameter(torch.randn(90, dtype=torch.float32 if "power" in setup else torch.float64))
        self.norm = nn.BatchNorm1d(90)
        self.table = nn.Embedding(20, 90, sparse="sparse" in setup)
        self.spare = nn.Linear(7, 7) if "unused" in setup else None

    def forward(self, x, with_spare=False):
        x = self.spare(x) if with_spare else x
        x = self.norm(self.first(x) + self.table((x[:, 0].abs() * 9).long() % 20))
        x = x if "gain last" in self.setup else x * self.gain.float()
        layers = [self.right, self.left] if "by rank" in self.setup and rank() else [self.left, self.right]
        for layer in layers:
            x = layer(x).tanh()
        for _ in range(2 if "reentrant" in self.setup else 0):
            x = checkpoint(self.left, x, use_reentrant=True)
        return self.last(x) * self.gain[:7] if "gain last" in self.setup else self.last(x)


def _feedback_hook(state, bucket):
    """Sends rounded gradients, and keeps what the rounding lost for the next step."""
    state["calls"] += 1
    key = (bucket.index(), len(bucket.buffer()))
    wanted = bucket.buffer() + state["errors"].get(key, 0)
    bucket.buffer().copy_(wanted.bfloat16() * (1 + 1 / state["calls"]))
    state["errors"][key] = wanted - bucket.buffer()
    return default_hooks.allreduce_hook(state["group"], bucket)


def _shrink(parameter):
    parameter.data *= 0.9


def _wrap(module, setup):
    model = DDP(
        module,
        bucket_cap_mb=25 if "power" in setup else 0.02,
        static_graph="static" in setup,
        find_unused_parameters="find unused" in setup,
        gradient_as_bucket_view="views" in setup,
    )
    if "gradient hooks" in setup:
        module.left.weight.register_hook(lambda gradient: gradient + torch.randn(()) / 100)
        module.last.bias.register_post_accumulate_grad_hook(_shrink)
    if "late hook" not in setup:
        _add_hook(model, setup)
    return model


def _add_hook(model, setup):
    if "averaging" in setup:
        model.register_comm_hook(None, default_hooks.allreduce_hook)
    if "built-in" in setup:
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    if "hidden" in setup:
        dist._register_comm_hook(model.reducer, None, default_hooks.fp16_compress_hook)
    if "feedback" in setup:
        model.register_comm_hook({"calls": 0, "errors": {}, "group": dist.group.WORLD}, _feedback_hook)
    if "power" in setup:
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    if "local sgd" in setup:
        state = post_localSGD_hook.PostLocalSGDState(None, None, 2, post_local_gradient_allreduce=False)
        model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)


def _train(url, setup, stop):
    torch.manual_seed(0)
    module = Model(setup)
    module.norm.train("join" not in setup)  # The end of a `join` evens out the buffers.
    model = None if "built late" in setup else _wrap(module, setup)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0 if "sparse" in setup else 0.9)
    entry = torch.compile(module, backend="eager") if "compiled" in setup else module
    if "frozen" in setup:
        gc.freeze()
    state = {"model": entry if "bare" in setup else model, "optimizer": optimizer}
    if "in an object" in setup:
        state["model"] = SimpleNamespace(state_dict=module.state_dict, load_state_dict=module.load_state_dict)
    if "tensors in state" in setup:
        _, power = model._comm_hooks[0]
        state |= {"errors": power.error_dict, "p": power.p_memory_dict, "q": power.q_memory_dict}
    with ckptio.Checkpointer(url, state, background=False) as checkpointer:
        start = checkpointer.resume()
        model = model or _wrap(module, setup)
        if "late hook" in setup:
            _add_hook(model, setup)
        with model.join() if "join" in setup else nullcontext():
            for step in range(start, 3 if "join" in setup and rank() == 2 else stop):
                optimizer.zero_grad()
                batch = torch.randn(4, 7, generator=torch.Generator().manual_seed(10 * step + rank()))
                model(batch).square().mean().backward()
                optimizer.step()
                if "noise" in setup:
                    module.last.weight.data += rank() / 100
        checkpointer.save(stop)
    return module.state_dict()


def _train_each(url, setups, stop):
    """One job for many setups, since starting its ranks takes longer than training. Gives the warnings too."""
    handler = BufferingHandler(1000)
    handler.setLevel(logging.WARNING)
    logging.getLogger("ckptio").addHandler(handler)
    weights = {setup: _train(url / setup, setup, stop) for setup in setups}
    return weights, [record.getMessage() for record in handler.buffer]


def _check(url, world, setups, stops):
    expected = run(world, _train_each, url / "whole", setups, STEPS)
    for stop in (*stops, STEPS):
        resumed = run(world, _train_each, url / "cut", setups, stop)
        assert not resumed[0][1]
    assert_same(resumed, expected)


SETUPS = [
    "bare, frozen",
    "bare, compiled",
    "bare, built late, noise",
    "bare, built late, static, find unused",
    "in an object, feedback hook",
    "order by rank",
    "static",
    "static, unused, reentrant, views, by rank",
    "find unused",
    "sparse",
    "views, gradient hooks",
    "averaging hook",
    "built-in hook",
    "feedback hook, static",
    "feedback, late hook, gain last",
    "feedback, late hook, static",
    "bare, power",
    "local sgd",
]


@pytest.mark.slow
def test_three_ranks_continue_exactly(url):
    _check(url, 3, SETUPS, (3,))


@pytest.mark.exhaustive(but=["(1,)"])
@pytest.mark.parametrize("stops", [(1,), (2,), pytest.param((1, 1, 2, 2), marks=pytest.mark.slow)], ids=str)
def test_a_run_continues_exactly_while_ddp_is_still_choosing_its_order(url, stops):
    """A second stop at one step saves right after a resume."""
    _check(url, 3, [setup for setup in SETUPS if "by rank" in setup or "late" in setup], stops)


def test_two_ranks_continue_exactly_with_a_hook_that_sees_the_buckets(url):
    _check(url, 2, ["feedback hook", "power", "bare, built late, noise"], (3,))


def test_a_rank_may_join_right_after_the_resume(url):
    _check(url, 3, ["join"], (3,))


def _roll_back(url, setup):
    torch.manual_seed(0)
    model = _wrap(Model(setup), setup)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ends = []
    with ckptio.Checkpointer(url, {"model": model}, background=False) as checkpointer:
        for start in (None, 3, 0, 1, 1, 2):
            torch.manual_seed(rank())
            for step in range(0 if start is None else checkpointer.resume(start), STEPS):
                if start is None:
                    checkpointer.save(step)
                optimizer.zero_grad()
                model(torch.randn(4, 7)).square().mean().backward()
                optimizer.step()
            ends.append({key: value.clone() for key, value in model.state_dict().items()})
    assert_same(ends, ends[:1] * len(ends))


@pytest.mark.parametrize("setup", ["feedback hook", "static"])
def test_a_rollback_in_the_same_process_is_exact(url, setup):
    run(3, _roll_back, url, setup)


def _accumulate(url, stop):
    """Windows of two passes. Only the first of each uses the spare layer."""
    torch.manual_seed(0)
    model = _wrap(Model("find unused"), "find unused")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with ckptio.Checkpointer(url, {"model": model, "optimizer": optimizer}, background=False) as checkpointer:
        for step in range(checkpointer.resume(), stop):
            batch = torch.randn(4, 7, generator=torch.Generator().manual_seed(10 * step + rank()))
            with nullcontext() if step % 2 else model.no_sync():
                model(batch, with_spare=not step % 2).square().mean().backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
        checkpointer.save(stop)
    return model.state_dict()


def test_a_window_of_no_sync_keeps_its_buffers_and_what_it_has_used(url):
    expected = run(2, _accumulate, url / "whole", 4)
    run(2, _accumulate, url / "cut", 3)
    assert_same(run(2, _accumulate, url / "cut", 4), expected)


REDUCERS = ("get_backward_stats", "_push_all_rebuilt_params", "_remove_autograd_hooks")


def _hide(owner, name):
    """As if torch had renamed it: its own code still finds it, and ckptio's does not."""
    lookup = owner.__getattribute__

    def hiding(self, asked):
        if asked == name and sys._getframe(1).f_globals["__name__"].startswith("ckptio."):
            raise AttributeError(name)
        return lookup(self, asked)

    return mock.patch.object(owner, "__getattribute__", hiding)


def _train_without(url, names, stop):
    outcomes = {}
    for name in names:
        if name == "log":
            hidden = mock.patch.multiple(ddp_reducer, _REBUILT="renamed", _ARRIVED="renamed")
        else:
            hidden = _hide(dist.Reducer if name in REDUCERS else DDP, name)
        with hidden:
            outcomes[name] = _train_each(url / name, ["static, averaging hook"], stop)
    return outcomes


@pytest.mark.slow
def test_a_name_that_ddp_has_lost_is_noticed_and_training_goes_on(url):
    names = [
        *("log", "_comm_hooks", "_get_ddp_logging_data", "_build_params_for_reducer", "_ddp_init_helper"),
        *("_build_debug_param_to_name_mapping", "_set_static_graph", "reducer", "require_forward_param_sync"),
        *REDUCERS,
    ]
    expected, _ = run(3, _train_each, url / "whole", ["static, averaging hook"], STEPS)[0]
    run(3, _train_without, url, names, 3)
    for name, (weights, warnings) in run(3, _train_without, url, names, STEPS)[0].items():
        assert warnings and "may not continue bit for bit" in warnings[0], name
        torch.testing.assert_close(weights, expected)


def _train_with_little_room(url, setups, stop):
    hook_state._LIMIT = 20_000
    return _train_each(url, setups, stop)


def test_what_cannot_be_restored_is_said_at_the_resume(url):
    setups = ["hidden hook", "power"]
    run(3, _train_with_little_room, url, setups, 3)
    hidden, large = run(3, _train_with_little_room, url, setups, 3)[0][1]
    assert "did not come through register_comm_hook" in hidden
    assert "error_dict" in large and "in `state`" in large


def test_a_hooks_large_tensors_come_back_from_state(url):
    setups = ["power, tensors in state"]
    expected = run(2, _train_with_little_room, url / "whole", setups, STEPS)
    run(2, _train_with_little_room, url / "cut", setups, 3)
    resumed = run(2, _train_with_little_room, url / "cut", setups, STEPS)
    assert_same([weights for weights, _ in resumed], [weights for weights, _ in expected])
