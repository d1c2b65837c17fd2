"""Optimizers that do more than torch's base class continue exactly."""

from collections import deque

import pytest
import torch
from torch import nn, optim
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

import ckptio
from ckptio.cli import main
from harness.ranks import outcomes
from tests.support.restarts import assert_resumes_exactly, resume, save, train
from tests.support.training import assert_same, data_files


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))


class Plain(optim.Optimizer):
    """A subclass gives the update of each parameter."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * self.update(parameter.grad, self.state[parameter])


class Rotating(Plain):
    """Keeps eigenvectors, which come by columns. As with a kernel's rounding, the result depends on that."""

    def update(self, gradient, state):
        if gradient.ndim == 1:
            return gradient
        if not state:
            state["basis"] = torch.linalg.eigh(gradient @ gradient.T)[1]
            state["bases"] = [torch.linalg.eigh(gradient.T @ gradient)[1][:3]]
            state["exp_avg"] = gradient.T.contiguous().T
        return gradient / sum(t.stride(1) for t in (state["basis"], state["bases"][0], state["exp_avg"]))


class ByLayer(Plain):
    def update(self, gradient, state):
        state["exp_avg_sq"] = 0.9 * state.get("exp_avg_sq", 1) + 0.1 * gradient.square().sum()
        return gradient / state["exp_avg_sq"].sqrt()


class SharedCount(Plain):
    """One tensor is in the state of every parameter."""

    def update(self, gradient, state):
        first = next(iter(self.state.values()))
        state.setdefault("count", first.get("count", torch.zeros(1)))
        return gradient / state["count"].add_(1)


class Packing(Plain):
    """Stores its state in another form than it works with, and mends that form when it loads."""

    def update(self, gradient, state):
        state["recent"] = [*state.get("recent", []), gradient.clone()][-2:]
        state["signs"] = gradient.sign() + state.get("signs", 0) * 2
        return sum(state["recent"]) + state["signs"].mul_(1.0) / 300

    def state_dict(self):
        packed = super().state_dict()
        packed["state"] = {
            key: {"recent": [-t for t in state["recent"]], "signs": state["signs"].to(torch.int16)}
            for key, state in packed["state"].items()
        }
        packed["param_groups"][0]["lr"] = repr(packed["param_groups"][0]["lr"])
        return packed

    def load_state_dict(self, packed):
        super().load_state_dict(packed)
        for state in self.state.values():
            state["recent"] = [-t for t in state["recent"]]
        self.param_groups[0]["lr"] = float(self.param_groups[0]["lr"])


class Unpickling(Plain):
    """Derives a value from the state when that is set, and keeps what torch's casts would break."""

    def __setstate__(self, state):
        super().__setstate__(state)
        self.count = sum(values["count"] for values in self.state.values())

    def update(self, gradient, state):
        self.count = getattr(self, "count", 0) + 1
        state["count"] = state.get("count", 0) + 1
        state.setdefault("recent", deque(maxlen=2)).append(gradient.double() / 3)
        state.setdefault("mode", "sum")
        return {"sum": sum}[state["mode"]](state["recent"]).float() / self.count


class BareState(Plain):
    """The state of a parameter is a tensor, and no dict."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter] = self.state.get(parameter, 0) * 0.9 + parameter.grad
            parameter -= 0.1 * self.state[parameter]


class Setup:
    def __init__(self, kind):
        self.kind = kind

    def __call__(self):
        model = network()
        optimizer = self.kind(model.parameters())
        return train({"model": model, "optimizer": optimizer}, model, optimizer)


@pytest.mark.parametrize("kind", [Rotating, ByLayer, SharedCount, Packing, Unpickling, BareState])
def test_state_of_any_form(url, kind):
    assert_resumes_exactly(url, Setup(kind))


class ByRow(Plain):
    def update(self, gradient, state):
        squares = gradient.square().sum(1, keepdim=True) if gradient.ndim == 2 else gradient.square()
        state["squares"] = state.get("squares", 1) + squares
        return gradient / state["squares"].sqrt()


class Listing(optim.Optimizer):
    """Its state dict is a list, and has no tensors before the first step."""

    def __init__(self, parameters):
        parameters = list(parameters)
        self.inner = [optim.Adam(parameters[:2]), ByRow(parameters[2:])]
        super().__init__(parameters, {})

    def step(self):
        for optimizer in self.inner:
            optimizer.step()

    def state_dict(self):
        return [optimizer.state_dict() for optimizer in self.inner]

    def load_state_dict(self, states):
        for optimizer, state in zip(self.inner, states, strict=True):
            optimizer.load_state_dict(state)


class Sharded(Setup):
    def __call__(self):
        model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
        optimizer = self.kind(model.parameters())
        return train({"model": model, "optimizer": optimizer}, model, optimizer)


@pytest.mark.exhaustive(but=["BareState", "ByRow"])
@pytest.mark.parametrize("kind", [Listing, ByRow, Unpickling, BareState])
def test_sharded_state_that_a_fresh_optimizer_does_not_have(url, kind):
    assert_resumes_exactly(url, Sharded(kind), 2)


def _hooked():
    state, step = Setup(optim.Adam)()
    state["optimizer"].register_state_dict_post_hook(lambda _, packed: {"version": 2, "inner": packed})
    state["optimizer"].register_load_state_dict_pre_hook(lambda _, packed: packed["inner"])
    return state, step


def test_hooks_that_change_the_layout(url):
    assert_resumes_exactly(url, _hooked)


class Container(optim.Optimizer):
    """An optimizer for each part of a model, under one flat state dict that DCP's helpers make."""

    OPTIONS = dcp.StateDictOptions(flatten_optimizer_state_dict=True)

    def __init__(self, model):
        self.model = model
        self.inner = [optim.AdamW(part.parameters(), foreach=False) for part in (model[0], model[2])]
        super().__init__(model.parameters(), {})

    def __iter__(self):
        return iter(self.inner)

    def step(self):
        for optimizer in self:
            optimizer.step()

    def state_dict(self):
        return dcp.get_optimizer_state_dict(self.model, self.inner, options=self.OPTIONS)

    def load_state_dict(self, state):
        dcp.set_optimizer_state_dict(self.model, self.inner, state, options=self.OPTIONS)


class Lenient:
    """Loads whichever of the model's weights it is given."""

    def __init__(self, model):
        self.parts = [model]

    def state_dict(self):
        return dcp.get_model_state_dict(self.parts[0])

    def load_state_dict(self, state):
        dcp.set_model_state_dict(self.parts[0], state, options=dcp.StateDictOptions(strict=False))


def _container():
    model = network()
    if torch.distributed.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = Container(model)
    return train({"model": Lenient(model), "optimizer": optimizer}, model, optimizer)


@pytest.mark.parametrize("world", [1, 2])
def test_a_container_with_a_layout_of_its_own(url, world):
    assert_resumes_exactly(url, _container, world)
    assert list(ckptio.load(url)["optimizer"]) == ["ckptio.state_dict"]  # The wrapper has the parameters.


def test_the_first_check_does_not_make_a_container_step(url):
    state, _ = _container()
    with ckptio.Checkpointer(url, state, background=False, save_interval=100) as checkpointer:
        assert checkpointer.maybe_save(checkpointer.resume()) is None
    assert not any(optimizer.state for optimizer in state["optimizer"])


def test_a_container_loads_its_own_state_dict_from_a_torch_file(tmp_path):
    (saved, step), (live, _) = _container(), _container()
    step()
    torch.save({key: value.state_dict() for key, value in saved.items()}, tmp_path / "file.pt")
    ckptio.load(tmp_path / "file.pt", live)
    assert_same(live["optimizer"].state_dict(), saved["optimizer"].state_dict())


def test_a_containers_own_state_dict_can_be_exported(url, tmp_path):
    (saved, step), (live, _) = _container(), _container()
    step()
    save(url, saved)
    assert main(["export", str(url), str(tmp_path / "own.pt"), "--key", "optimizer/ckptio.state_dict"]) == 0
    live["optimizer"].load_state_dict(torch.load(tmp_path / "own.pt"))
    assert_same(live["optimizer"].state_dict(), saved["optimizer"].state_dict())


def _masters():
    model = network().bfloat16()
    masters = [parameter.detach().float() for parameter in model.parameters()]
    optimizer = optim.AdamW(masters, lr=0.01)

    def step():
        model.zero_grad()
        model(torch.randn(5, 6).bfloat16()).square().mean().backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.float()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)
        return [master.clone() for master in masters]

    return {"model": model, "optimizer": optimizer}, step


@pytest.mark.parametrize(("world", "background"), [(1, True), (2, False)])
def test_masters_that_only_the_optimizer_holds(url, world, background):
    assert_resumes_exactly(url, _masters, world, background)
    assert list(ckptio.load(url)["optimizer"]["ckptio.parameters"]) == ["#0", "#1", "#2", "#3"]


def test_parameters_in_another_entry_are_stored_once_and_can_be_skipped(url):
    def build():
        weight = nn.Parameter(torch.randn(100))
        return {"weights": {"w": weight}, "optimizer": optim.SGD([weight])}

    save(url, build())
    assert sum(file.stat().st_size for file in data_files(url)) == 400
    live = build()
    before = live["weights"]["w"].clone()
    ckptio.load(url, live, skip=["weights"])
    assert_same(live["weights"]["w"], before)


def _sequence_parallel():
    model = nn.Sequential(nn.LayerNorm(6))
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    parallelize_module(model, mesh, {"0": SequenceParallel(sequence_dim=0, use_local_output=True)})
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return train({"model": model, "optimizer": optimizer}, model, optimizer)


def _resume_sequence_parallel(url):
    resume(url, _sequence_parallel()[0])


def test_momentum_of_which_each_rank_holds_a_term(url):
    assert_resumes_exactly(url, _sequence_parallel, 2)
    for error in outcomes(3, _resume_sequence_parallel, url):
        assert isinstance(error, ckptio.StateMismatchError) and "skip=['optimizer']" in str(error)


def test_groups_that_begin_with_one_tensor_as_their_rate(url):
    def build():
        model = network()
        groups = [{"params": model[at].parameters()} for at in (0, 2)]
        return {"model": model, "optimizer": optim.SGD(groups, lr=torch.tensor(0.5))}

    saved, live = build(), build()
    saved["optimizer"].param_groups[1]["lr"] = torch.tensor(0.25)
    save(url, saved)
    ckptio.load(url, live)
    assert [group["lr"].item() for group in live["optimizer"].param_groups] == [0.5, 0.25]
