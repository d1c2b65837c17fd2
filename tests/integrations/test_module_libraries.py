"""Real modules with saving and loading code of their own: where plain torch resumes exactly, ckptio does."""

from functools import partial

import bitsandbytes
import pytest
import timm
import timm.scheduler
import timm.utils
import torch
import transformers
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune

import ckptio
from tests.integrations.differential import compare


def _setup(build, forward=lambda model: model(torch.randn(4, 64))):
    model = build()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.001)

    def step():
        optimizer.zero_grad()
        loss = forward(model).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return {"model": model, "optimizer": optimizer}, step


def _around(layer):
    return nn.Sequential(nn.Linear(64, 64), layer, nn.Tanh(), nn.Linear(64, 4))


def _layer(make):
    return partial(_setup, lambda: _around(make()))


def _changed(change):
    return _layer(lambda: change(nn.Linear(64, 64)))


def _images(model):
    return model(torch.randn(2, 3, 32, 32))


def _timm(name, change=lambda model: model, **options):
    return partial(_setup, lambda: change(timm.create_model(name, num_classes=4, **options)), _images)


def _frozen_norms(model):
    timm.utils.freeze(model, ["layer1"])
    return model


def _timm_with_average_and_schedule():
    state, step = _timm("test_resnet")()
    average = timm.utils.ModelEmaV3(state["model"], decay=0.5)
    scheduler = timm.scheduler.CosineLRScheduler(state["optimizer"], t_initial=20, warmup_t=3)

    def whole_step():
        loss = step()
        average.update(state["model"])
        scheduler.step(int(next(iter(state["optimizer"].state.values()))["step"]))
        return loss + _images(average).sum()

    return state | {"average": average, "scheduler": scheduler}, whole_step


def _transformer(kind, **options):
    def build():
        config = transformers.AutoConfig.for_model(kind, vocab_size=50, **options)
        encoder = {"bert": transformers.AutoModelForMaskedLM, "t5": transformers.AutoModelForSeq2SeqLM}
        return encoder.get(kind, transformers.AutoModelForCausalLM).from_config(config)

    def forward(model):
        tokens = torch.randint(50, (2, 8))
        return model(input_ids=tokens, labels=tokens).loss

    return partial(_setup, build, forward)


def _quantization_aware():
    model = nn.Sequential(quantization.QuantStub(), _around(nn.Linear(64, 64)), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


def _on_frozen(make):
    """A layer that takes no gradients, below one that is trained."""
    return partial(_setup, lambda: nn.Sequential(make(), nn.Linear(64, 4)))


def _statically_quantized():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(64, 64), quantization.DeQuantStub()).eval()
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    model = quantization.prepare(model)
    model(torch.randn(8, 64))
    return quantization.convert(model)


def _4bit(**options):
    return _layer(
        lambda: bitsandbytes.nn.Linear4bit(64, 64, compute_dtype=torch.float32, **options).to("cpu")
    )


class LazyWithSpare(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.norm, self.spare = nn.LazyLinear(64), nn.LazyBatchNorm1d(), nn.LazyLinear(3)

    def forward(self, x):
        return self.norm(self.used(x))


def _lazy():
    state, step = _setup(lambda: _around(LazyWithSpare()))
    # The layer that is never used has no values to compare.
    state["model"].parameters = lambda: (
        p for name, p in state["model"].named_parameters() if "spare" not in name
    )
    return state, step


SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 32}
HEADS = {**SIZES, "num_attention_heads": 2}
SETUPS = {
    "weight_norm": _changed(parametrizations.weight_norm),
    "spectral_norm": _changed(parametrizations.spectral_norm),
    "orthogonal": _changed(parametrizations.orthogonal),
    "old weight_norm": _changed(nn.utils.weight_norm),
    "old spectral_norm": _changed(nn.utils.spectral_norm),
    "pruned": _changed(lambda layer: prune.random_unstructured(layer, "weight", 0.5)),
    "lazy": _lazy,
    "scripted": _layer(lambda: torch.jit.script(nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)))),
    "traced": _changed(torch.fx.symbolic_trace),
    "lstm": partial(
        _setup, lambda: nn.LSTM(64, 8, 2, dropout=0.2), lambda model: model(torch.randn(3, 64))[0]
    ),
    "quantization-aware": partial(_setup, _quantization_aware),
    "dynamic quantization": _on_frozen(
        lambda: quantization.quantize_dynamic(nn.Sequential(nn.Linear(64, 64)))
    ),
    "static quantization": _on_frozen(_statically_quantized),
    "Linear4bit": _4bit(),
    "Linear4bit nf4": _4bit(quant_type="nf4", compress_statistics=False),
    "Linear8bitLt": _layer(lambda: bitsandbytes.nn.Linear8bitLt(64, 64, has_fp16_weights=False).to("cpu")),
    "resnet with frozen norms": _timm("test_resnet", _frozen_norms),
    "channels last": _timm("test_efficientnet", lambda model: model.to(memory_format=torch.channels_last)),
    "convnext": _timm("test_convnext"),
    "nfnet": _timm("test_nfnet"),
    "vit": _timm("test_vit", img_size=32),
    "average and schedule": _timm_with_average_and_schedule,
    "gpt2": _transformer("gpt2", n_embd=16, n_layer=1, n_head=2),
    "llama": _transformer("llama", **HEADS),
    "mixtral": _transformer("mixtral", **HEADS, num_key_value_heads=2, num_local_experts=4),
    "mamba": _transformer("mamba", hidden_size=16, num_hidden_layers=1),
    "bert": _transformer("bert", **HEADS),
    "t5": _transformer(
        "t5", d_model=16, d_ff=32, d_kv=8, num_layers=1, num_heads=2, decoder_start_token_id=0
    ),
}


def setups():
    return SETUPS


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return compare(setups, tmp_path_factory.mktemp("modules"))


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("name", SETUPS)
def test_a_module_resumes_exactly(outcomes, name):
    outcome = outcomes[name]
    assert (outcome.saving, outcome.ckptio) == ("exact", "exact")
    # It rejects the keys that it has written.
    assert "Unexpected key" in outcome.torch if "4bit" in name else outcome.torch == "exact"


def _save(path, model, by_torch):
    if by_torch:
        torch.save({"model": model.state_dict()}, path)
    else:
        with ckptio.Checkpointer(path, {"model": model}, background=False) as checkpointer:
            checkpointer.save(1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("by_torch", [False, True])
def test_the_old_keys_of_weight_norm_load_into_the_parametrization(tmp_path, by_torch):
    old, new = (
        _around(norm(nn.Linear(64, 64))) for norm in (nn.utils.weight_norm, parametrizations.weight_norm)
    )
    _save(tmp_path / "saved", old, by_torch)
    ckptio.load(tmp_path / "saved", {"model": new})
    assert torch.equal(new(batch := torch.randn(4, 64)), old(batch))


@pytest.mark.parametrize("by_torch", [False, True])
def test_a_frozen_norm_drops_the_counter_of_a_trained_one(tmp_path, by_torch):
    trained, frozen = nn.BatchNorm2d(3), timm.layers.norm_act.FrozenBatchNormAct2d(3, apply_act=False)
    _images(trained)
    _save(tmp_path / "saved", trained, by_torch)
    ckptio.load(tmp_path / "saved", {"model": frozen})
    assert torch.equal(frozen.running_var, trained.running_var)
