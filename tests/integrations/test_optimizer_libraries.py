"""Every optimizer of pytorch_optimizer, timm and bitsandbytes: where plain torch resumes exactly, ckptio does."""

from collections import Counter
from functools import partial

import bitsandbytes
import pytest
import pytorch_optimizer
import timm.optim
import torch
import torch.distributed as dist
from torch import nn

from tests.integrations.differential import compare

# Their state dicts hold instances of the library's classes, which only pickle can store.
HOLD_OBJECTS = {f"pytorch_optimizer/{name}" for name in ("conda", "scalableshampoo")}

ARGUMENTS = {
    "bsam": {"num_data": 100},
    "ranger21": {"num_iterations": 100},
    "lbfgs": {"max_iter": 2},
}
SECOND_ORDER = ("adahessian", "sophiah")
WITH_CLOSURE = ("alig", "bsam", "lbfgs", "ssam")
IN_THE_BACKWARD_PASS = ("lomo", "adalomo")
DISTRIBUTED = ("demo", "distributedmuon")


def _setup(name, make):
    if name in DISTRIBUTED and not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    bias = name != "spectralsphere"  # It takes only matrices.
    model = nn.Sequential(nn.Linear(24, 40, bias), nn.Tanh(), nn.Linear(40, 40, bias), nn.Linear(40, 8, bias))
    optimizer = make(model)

    def step():
        batch = torch.randn(16, 24)

        def loss():
            return (model(batch) - batch[:, :8]).square().mean()

        def closure():
            optimizer.zero_grad()
            (value := loss()).backward(create_graph=name in SECOND_ORDER)
            return value

        if name in IN_THE_BACKWARD_PASS:
            optimizer.fused_backward(value := loss(), 0.01)
            return value
        value = closure()
        optimizer.step(torch.enable_grad()(closure)) if name in WITH_CLOSURE else optimizer.step()
        return value

    return {"model": model, "optimizer": optimizer}, step


def _pytorch_optimizer(name, model):
    if name == "distributedmuon":
        groups = [
            {"params": [p for p in model.parameters() if (p.ndim == 2) == muon], "use_muon": muon}
            for muon in (True, False)
        ]
        return pytorch_optimizer.load_optimizer(name)(groups)
    return pytorch_optimizer.create_optimizer(model, name, lr=0.01, **ARGUMENTS.get(name, {}))


def _adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def _schedule_free(model):
    optimizer = pytorch_optimizer.ScheduleFreeWrapper(_adam(model))
    optimizer.train()
    return optimizer


OTHERS = {
    "wrappers/lookahead": lambda model: pytorch_optimizer.Lookahead(_adam(model)),
    "wrappers/orthograd": lambda model: pytorch_optimizer.OrthoGrad(_adam(model)),
    "wrappers/trac": lambda model: pytorch_optimizer.TRAC(_adam(model)),
    "wrappers/schedulefree": _schedule_free,
    "wrappers/timm-lookahead": lambda model: timm.optim.Lookahead(_adam(model)),
    "bitsandbytes/adamw32bit": lambda model: bitsandbytes.optim.AdamW32bit(model.parameters()),
    "bitsandbytes/adamw8bit": lambda model: bitsandbytes.optim.AdamW8bit(
        model.parameters(), min_8bit_size=256
    ),
    "bitsandbytes/lion8bit": lambda model: bitsandbytes.optim.Lion8bit(model.parameters(), min_8bit_size=256),
}


def setups():
    makers = {
        f"pytorch_optimizer/{name}": partial(_pytorch_optimizer, name)
        for name in pytorch_optimizer.get_supported_optimizers()
    }
    for name in timm.optim.list_optimizers(exclude_filters=["bnb*", "fused*"]):  # timm wants a GPU for these.
        makers[f"timm/{name}"] = partial(timm.optim.create_optimizer_v2, opt=name, lr=0.01)
    return {name: partial(_setup, name.partition("/")[2], make) for name, make in (makers | OTHERS).items()}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return compare(setups, tmp_path_factory.mktemp("optimizers"))


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("name", sorted(setups().keys() - HOLD_OBJECTS))
def test_ckptio_is_exact_where_torch_is(outcomes, name):
    outcome = outcomes[name]
    assert outcome.torch == "exact" or name not in OTHERS
    assert outcome.saving == "exact"
    assert outcome.ckptio == "exact" or (
        outcome.torch != "exact" and outcome.ckptio in ("differs", outcome.torch)
    )


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("name", sorted(HOLD_OBJECTS))
def test_an_optimizer_that_holds_objects_is_refused_at_once(outcomes, name):
    assert outcomes[name].saving.startswith("refused at step 1: Cannot save 'optimizer/")


@pytest.mark.timeout(1500)
def test_how_many_are_exact(outcomes):
    """By torch, and by ckptio. timm's Adahessian has a random generator that is not in its state dict."""
    listed = [outcome for name, outcome in outcomes.items() if name not in OTHERS]
    counts = Counter((outcome.torch == "exact", outcome.ckptio == "exact") for outcome in listed)
    assert counts == {(True, True): 214, (True, False): len(HOLD_OBJECTS), (False, False): 1}
