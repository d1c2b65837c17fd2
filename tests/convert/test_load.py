"""Foreign sources as `load_path`, and for `ckptio.load`."""

import argparse
import logging
import zipfile
from collections import OrderedDict

import fsspec
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

import ckptio
from ckptio.backends.posix import PosixBackend
from ckptio.cli import main
from harness.ranks import outcomes, run
from tests.convert.models import (
    Net,
    assert_same,
    every_dtype,
    resume,
    save_as,
    save_run,
    train,
    whole_weights,
    wrap,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

KINDS = ["torch", "legacy", "safetensors", "shards", "dcp", "imported"]


def trainer(seed):
    model = Net(seed)
    optimizer = torch.optim.AdamW(
        [{"params": model.up.parameters()}, {"params": model.down.parameters()}], lr=0.1
    )
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def advance(state, steps):
    train(state["model"], state["optimizer"], steps, state["scheduler"])


@pytest.mark.parametrize("kind", KINDS)
def test_weights_start_a_run_at_step_0_and_a_restart_takes_the_runs_own(tmp_path, kind, caplog):
    source, state = save_as(kind, Net(1), tmp_path / "old"), trainer(2)
    random_state = torch.get_rng_state()
    with (
        caplog.at_level(logging.INFO),
        ckptio.Checkpointer(tmp_path / "run", state, load_path=source, background=False) as ckpt,
    ):
        assert ckpt.resume() == 0
        assert torch.equal(torch.get_rng_state(), random_state)
        assert_same(state["model"].state_dict(), Net(1).state_dict())
        assert state["model"].head.weight is state["model"].embed.weight
        advance(state, 2)
        ckpt.save(2)
    assert "Left as they were: 'optimizer', 'scheduler', the random state" in caplog.text
    again = trainer(3)
    assert resume(tmp_path / "run", source, again) == 2
    assert_same(again["optimizer"].state_dict(), state["optimizer"].state_dict())


def load_wrapped(sources, url):
    loaded = {}
    for how in ["ddp", "compiled", "fsdp1", "fsdp2", "tp"]:
        for kind, source in sources.items():
            model = wrap(Net(2), how)
            assert resume(url, source, {"net": model}) == 0
            loaded[how, kind] = whole_weights(model)
    return loaded


@pytest.mark.slow
def test_every_source_fills_every_wrapping(tmp_path):
    sources = {kind: save_as(kind, Net(1), tmp_path / kind) for kind in KINDS}
    for loaded in run(2, load_wrapped, sources, tmp_path / "run"):
        assert len(loaded) == 30
        for weights in loaded.values():
            assert_same(weights, Net(1).state_dict())


def count_reads(sources):
    original, counts = PosixBackend.open, []

    def counting(self, path, start, stop):
        counts[-1] += stop - start
        return original(self, path, start, stop)

    PosixBackend.open = counting
    for source in sources:
        model = nn.Sequential(OrderedDict(up=nn.Linear(1024, 1024)))
        counts.append(0)
        ckptio.load(source, {"model": wrap(model, "fsdp2")})
        assert model.up.weight.full_tensor().eq(7).all()
    return counts


def test_a_rank_reads_only_its_share(tmp_path):
    model = nn.Sequential(OrderedDict(up=nn.Linear(1024, 1024)))
    nn.init.constant_(model.up.weight, 7)
    sources = [save_as(kind, model, tmp_path / kind) for kind in ("torch", "safetensors", "dcp")]
    for counts in run(2, count_reads, sources):
        assert all(2 << 20 <= count < 2.2 * (1 << 20) for count in counts), counts


@pytest.mark.parametrize("kind", ["torch", "dcp", "imported"])
def test_a_users_own_dict_continues_exactly(tmp_path, kind):
    first = trainer(1)
    advance(first, 3)
    saved = {f"{key}_state_dict": value.state_dict() for key, value in first.items()} | {"epoch": 3}
    source = tmp_path / "old"
    dcp.save(saved, checkpoint_id=source) if kind == "dcp" else torch.save(saved, source)
    if kind == "imported":
        assert main(["import", str(source), str(tmp_path / "run"), "--step", "3"]) == 0
    second = trainer(2) | {"epoch": 0}
    assert resume(tmp_path / "run", source, second) == (3 if kind == "imported" else 0)
    assert second["epoch"] == 3
    advance(first, 3)
    advance(second, 3)
    for key in first:
        assert_same(second[key].state_dict(), first[key].state_dict())


@pytest.mark.parametrize("change", ["narrower", "wider", "integer steps", "saved by Adam"])
def test_an_optimizer_goes_on_as_after_torchs_own_loading(tmp_path, change):
    def build(kind=torch.optim.AdamW, dtype=torch.float32):
        model = Net(1).to(dtype)
        return {"model": model, "optimizer": kind(model.parameters(), weight_decay=0.5)}

    first = build(
        torch.optim.Adam if change == "saved by Adam" else torch.optim.AdamW,
        torch.bfloat16 if change == "wider" else torch.float32,
    )
    train(*first.values(), 2)
    saved = {key: value.state_dict() for key, value in first.items()}
    if change == "integer steps":  # As before torch 1.12.
        for values in saved["optimizer"]["state"].values():
            values["step"] = 2
    torch.save(saved, tmp_path / "old.pt")
    ours, theirs = (build(dtype=torch.bfloat16 if change == "narrower" else torch.float32) for _ in range(2))
    resume(tmp_path / "run", tmp_path / "old.pt", ours)
    for key, value in theirs.items():
        value.load_state_dict(saved[key])
    for state in (ours, theirs):
        train(*state.values(), 2)
    for key in ours:
        assert_same(ours[key].state_dict(), theirs[key].state_dict())


def test_one_key_around_everything_is_looked_into(tmp_path):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    first, second = trainer(1), trainer(2)
    advance(first, 1)
    weights, moments = get_state_dict(first["model"], first["optimizer"])
    dcp.save({"app": {"model": weights, "optim": moments}}, checkpoint_id=tmp_path / "old")
    resume(tmp_path / "run", tmp_path / "old", second)
    assert_same(second["model"].state_dict(), first["model"].state_dict())
    assert_same(second["optimizer"].state_dict()["state"], first["optimizer"].state_dict()["state"])


def save_sharded(folder):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model = wrap(Net(1), "fsdp2")
    optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.25), foreach=False)
    train(model, optimizer, 2)
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optim": moments}, checkpoint_id=folder)
    return whole_weights(model), optimizer.state[model.up.weight]["exp_avg"].full_tensor().numpy()


def load_sharded(folder, url):
    model = wrap(Net(2), "fsdp2")
    optimizer = torch.optim.Adam(model.parameters())
    resume(url, folder, {"model": model, "optimizer": optimizer})
    assert optimizer.param_groups[0]["lr"] == 0.25
    return whole_weights(model), optimizer.state[model.up.weight]["exp_avg"].full_tensor().numpy()


def test_dcp_from_three_ranks_loads_on_two(tmp_path):
    weights, moment = run(3, save_sharded, tmp_path / "old")[0]
    for loaded in run(2, load_sharded, tmp_path / "old", tmp_path / "run"):
        assert_same(
            loaded, ({key: torch.tensor(value) for key, value in weights.items()}, torch.tensor(moment))
        )


def load_stage(source, url, keys):
    whole = Net(2)
    stage = nn.ModuleDict({key: getattr(whole, key) for key in keys[dist.get_rank()]})
    resume(url, source, {"model": stage})
    assert_same(stage.state_dict(), {key: Net(1).state_dict()[key] for key in stage.state_dict()})


def test_pipeline_stages_must_take_every_key_between_them(tmp_path):
    source = save_as("torch", Net(1), tmp_path)
    run(2, load_stage, source, tmp_path / "run", [["embed", "up"], ["down", "norm", "head"]])
    for error in outcomes(2, load_stage, source, tmp_path / "run", [["embed", "up"], ["norm", "head"]]):
        assert isinstance(error, ckptio.StateMismatchError) and "model/down.bias" in str(error)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "model._orig_mod.module."])
def test_the_prefixes_of_wrappers_are_dropped(tmp_path, prefix):
    weights = {prefix + key: value for key, value in Net(1).state_dict().items()}
    torch.save({"state_dict": weights, "epoch": 1}, tmp_path / "last.ckpt")
    assert_same(ckptio.load(tmp_path / "last.ckpt", {"net": Net(2)})["net"].state_dict(), Net(1).state_dict())


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda saved: saved["model"].pop("up.bias"), "lacks 'model/up.bias'"),
        (
            lambda saved: saved["model"].update(extra=torch.ones(1)),
            "has 'model/extra', which nothing here has",
        ),
        (lambda saved: saved["model"].update({"up.bias": torch.ones(3)}), r"\(10,\) here and \(3,\) there"),
        (lambda saved: saved["model"].update({"up.bias": torch.ones(10).long()}), "float32 here and int64"),
        (lambda saved: saved["model"].update({"up.bias": 5}), "up.bias"),
        (lambda saved: saved.update(scaler={"scale": 2.0}), r"'skip': \['scaler'\]"),
        (lambda saved: saved.update(model=3), "a module here"),
        (lambda saved: saved.pop("model"), "no entry 'model'"),
        (lambda saved: saved["optimizer"]["param_groups"].pop(), r"\[2, 2\] parameters here and \[2\] there"),
        (
            lambda saved: saved["optimizer"]["param_groups"][0].update(momentum=0.9),
            "another kind of optimizer",
        ),
        (lambda saved: saved["optimizer"]["param_groups"].reverse(), "has the shape"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(tmp_path, change, complaint):
    first, second = trainer(1), trainer(2)
    advance(first, 1)
    saved = {key: value.state_dict() for key, value in first.items()}
    change(saved)
    torch.save(saved, tmp_path / "old.pt")
    with pytest.raises(ckptio.StateMismatchError, match=complaint):
        resume(tmp_path / "run", tmp_path / "old.pt", second)
    assert_same(second["model"].state_dict(), Net(2).state_dict())
    assert not second["optimizer"].state


def test_patterns_skip_parts_of_a_foreign_source_but_not_of_the_run(tmp_path):
    def build(seed):
        state = {"model": Net(seed), "ema": Net(seed + 10)}
        state["model"].up = nn.Linear(6, 3)
        return state

    source, first, second = save_as("safetensors", Net(1), tmp_path), build(2), build(3)
    with pytest.raises(ckptio.StateMismatchError, match=r"'skip': \['ema'\]"):
        resume(tmp_path / "run", source, first, skip=["model/up.*"])
    resume(tmp_path / "run", source, first, skip=["model/up.*", "ema/*"])
    assert_same(first["model"].down.weight, Net(1).down.weight)
    assert_same(first["model"].up.weight, build(2)["model"].up.weight)
    save_run(tmp_path / "run", first)
    resume(tmp_path / "run", source, second, skip=["model/up.*", "ema/*"])
    for key in first:
        assert_same(second[key].state_dict(), first[key].state_dict())


def test_a_resume_converts_floats_and_load_only_when_asked(tmp_path):
    source, model = save_as("safetensors", Net(1), tmp_path), Net(2).bfloat16()
    with pytest.raises(ckptio.StateMismatchError, match="bfloat16 here and float32 there"):
        ckptio.load(source, {"model": model})
    resume(tmp_path / "run", source, {"model": model})
    assert_same(model.state_dict(), Net(1).bfloat16().state_dict())


def test_a_foreign_source_has_no_steps(tmp_path):
    with pytest.raises(ckptio.NotFoundError, match="step 5"):
        resume(tmp_path / "run", save_as("torch", Net(1), tmp_path), {"model": Net(2)}, step=5)


def unusual_tensors():
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    return every_dtype() | {
        "base": base,
        "slice": base[1, 1:],
        "columns": base[..., 1:3],
        "transposed": base.transpose(0, 3),
        "channels_last": base.contiguous(memory_format=torch.channels_last),
        "expanded": torch.arange(3).expand(4, 3),
        "parameter": nn.Parameter(torch.ones(2)),
        "plain": {1: (2, [3.5, None]), "text": "é"},
    }


def recompress(path):
    with zipfile.ZipFile(path) as old:
        records = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name, data in records.items():
            new.writestr(name, data)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("variant", ["plain", "recompressed", "unsummed", "conjugate", "sparse", "quantized"])
def test_a_torch_file_gives_what_was_saved_directly_and_through_import(tmp_path, variant):
    saved, path = unusual_tensors(), tmp_path / "all.pt"
    saved["special"] = {
        "conjugate": lambda: torch.tensor([1 + 2j]).conj(),
        "sparse": lambda: torch.eye(3).to_sparse(),
        "quantized": lambda: torch.quantize_per_tensor(torch.ones(3), 0.5, 1, torch.qint8),
    }.get(variant, int)()
    torch.serialization.set_crc32_options(variant != "unsummed")
    try:
        torch.save(saved, path)
    finally:
        torch.serialization.set_crc32_options(True)
    if variant == "recompressed":
        recompress(path)
    assert_same(ckptio.load(path), saved)
    assert main(["import", str(path), str(tmp_path / "run")]) == 0
    assert main(["verify", str(tmp_path / "run")]) == 0
    assert_same(ckptio.load(tmp_path / "run"), saved)
    assert_same(ckptio.load(tmp_path / "run", {"special": None}), {"special": saved["special"]})


def test_tensors_may_be_named_one_by_one(tmp_path):
    save_file(every_dtype(), tmp_path / "all.safetensors")
    assert_same(ckptio.load(tmp_path / "all.safetensors"), every_dtype())
    assert main(["import", str(tmp_path / "all.safetensors"), str(tmp_path / "run")]) == 0
    for source in ("all.safetensors", "run"):
        assert ckptio.load(tmp_path / source, {"scalar": torch.tensor(0.0)})["scalar"] == 2.5


def test_an_object_in_dcp_matters_only_to_who_wants_it(tmp_path):
    dcp.save({"model": Net(1).state_dict(), "args": argparse.Namespace(lr=1)}, checkpoint_id=tmp_path / "old")
    assert_same(ckptio.load(tmp_path / "old", {"model": Net(2)})["model"].state_dict(), Net(1).state_dict())
    with pytest.raises(ckptio.CheckpointError, match=r"'args'.*argparse\.Namespace"):
        ckptio.load(tmp_path / "old")
    assert main(["import", str(tmp_path / "old"), str(tmp_path / "run"), "--skip", "args"]) == 0


@pytest.mark.parametrize("storage", ["memory", "s3"])
def test_sources_may_be_urls(tmp_path, storage, request):
    root = request.getfixturevalue("s3_url") if storage == "s3" else f"memory://{tmp_path.name}"
    for kind in ["torch", "legacy", "safetensors", "shards", "dcp"]:
        source = save_as(kind, Net(1), tmp_path / kind)
        files, folder = fsspec.url_to_fs(root, skip_instance_cache=True)
        for path in (tmp_path / kind).iterdir():
            files.pipe_file(f"{folder}/{kind}/{path.name}", path.read_bytes())
        model = ckptio.load(f"{root}/{source.relative_to(tmp_path)}", {"model": Net(2)})["model"]
        assert_same(model.state_dict(), Net(1).state_dict())
    with pytest.raises(ckptio.NotFoundError):
        ckptio.load(f"{root}/absent.pt")
