"""`skip`, `rename` and `grow` with sharded models and pipeline stages, and the bytes that they read."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptio
from ckptio.loading import broadcast
from harness.ranks import run
from tests.convert.models import assert_same, whole_weights, wrap
from tests.loading.models import (
    INTO_STUDENT,
    Student,
    Tagger,
    save,
    save_as,
    suggested,
    train,
    trained,
    weights,
)
from tests.support.reads import pretend_mount, watch_reads

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

MIB = 1 << 20
SURGERY = {"rename": INTO_STUDENT, "skip": ["student/backbone.head.*"], "grow": ["*.embed.weight"]}


def larger():
    """With 16 words, all the old ones lie in the first of two ranks."""
    return Student(2, words=16, classes=4)


def wrapped(student, how):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    if how == "fsdp1 with original parameters":
        return FullyShardedDataParallel(student, device_id=torch.device("cpu"), use_orig_params=True)
    if how == "fsdp2":
        return fully_shard(student, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    if how == "tp":
        wrap(student.backbone, how)
        return student
    student.backbone.norm.requires_grad_(how != "ddp")
    return wrap(student, how)


def save_sharded(url):
    model = wrap(Tagger(1), "fsdp2")
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, 2)
    save(url, {"model": model, "optimizer": optimizer})


def load_and_save(sources, folder):
    for how in ["ddp", "fsdp1", "fsdp1 with original parameters", "fsdp2", "tp"]:
        for kind, source in sources.items():
            model = wrapped(larger(), how)
            state = {"student": model, "optimizer": torch.optim.AdamW(model.parameters())}
            url = folder / f"{how}, {kind}"
            with ckptio.Checkpointer(
                url, state, load_path=source, load_options=SURGERY, background=False
            ) as ckpt:
                ckpt.save(ckpt.resume())
                train(*state.values())
                ckpt.save(3)
            ckptio.load(url, state)


@pytest.mark.slow
def test_every_wrapping_takes_a_changed_model_and_trains_on(tmp_path):
    run(3, save_sharded, tmp_path / "run")
    sources = {"run": tmp_path / "run", "dcp": save_as("dcp", trained(), tmp_path / "dcp")}
    run(2, load_and_save, sources, tmp_path / "new")

    new_runs = list((tmp_path / "new").iterdir())
    assert len(new_runs) == 10
    for url in new_runs:
        old = ckptio.load(sources[url.name.partition(", ")[2]])
        first = ckptio.load(url, step=ckptio.list_checkpoints(url)[0].step)
        expected = weights(larger().backbone) | {
            key: value for key, value in old["model"].items() if key[:4] not in ("head", "embe")
        }
        expected["embed.weight"][:5] = old["model"]["embed.weight"]
        assert_same(first["student"], {f"backbone.{key}": value for key, value in expected.items()})
        moments, old_moments = first["optimizer"]["state"], old["optimizer"]["state"]
        grown = nn.functional.pad(old_moments["embed.weight"]["exp_avg"], (0, 0, 0, 11))
        assert_same(moments["backbone.embed.weight"]["exp_avg"], grown)
        assert_same(moments["backbone.up.weight"], old_moments["up.weight"])
        assert not moments.get("backbone.head.weight", {}).get("exp_avg", torch.zeros(1)).any()
        assert ckptio.load(url)["optimizer"]["state"]["backbone.up.weight"]["step"] == 3


def stage(model, prefix):
    parts = [["embed", "up"], ["norm", "down", "head"]][dist.get_rank()]
    layers = nn.ModuleDict({key: getattr(model, key) for key in parts})
    root = nn.ModuleDict({prefix: layers}) if prefix else layers
    optimizer = torch.optim.Adam(root.parameters())
    return {"student" if prefix else "model": root, "optimizer": optimizer}


def through_stages(whole, staged):
    old = stage(Tagger(1), "")
    sum(parameter.square().sum() for parameter in old["model"].parameters()).backward()
    old["optimizer"].step()
    old["optimizer"].zero_grad()
    save(staged, old)
    everyone = {"process_group": dist.group.WORLD}

    for source in (whole, staged):
        model = Tagger(2, words=8, classes=2)
        model.head.extra = nn.Parameter(torch.ones(1))  # Only one rank has this name.
        state = stage(model, "backbone")
        with pytest.raises(ckptio.ConfigError, match="matches no name"):
            ckptio.load(source, state, rename=INTO_STUDENT, skip=["*.absent"], **everyone)
        with pytest.raises(ckptio.StateMismatchError) as caught:
            ckptio.load(source, state, **everyone)
        assert suggested(caught.value)["rename"] == INTO_STUDENT
        ckptio.load(source, state, **suggested(caught.value), **everyone)
        skip = ["*.extra", "*.head.weight", "*.head.bias"]
        ckptio.load(source, state, rename=INTO_STUDENT, skip=skip, grow=["*.embed.*"], **everyone)
    key = ["up", "down"][dist.get_rank()]
    new_weight, old_weight = getattr(model, key).weight, old["model"][key].weight
    assert_same(new_weight, old_weight)
    assert_same(state["optimizer"].state[new_weight], old["optimizer"].state[old_weight])


def test_pipeline_stages_share_the_patterns(tmp_path):
    run(2, through_stages, save(tmp_path / "whole", trained(torch.optim.Adam)), tmp_path / "staged")
    student = Student(2)
    state = {"student": student, "optimizer": torch.optim.Adam(student.parameters())}
    ckptio.load(tmp_path / "staged", state, rename=INTO_STUDENT)
    assert_same(student.backbone.state_dict(), ckptio.load(tmp_path / "staged")["model"])
    assert len(state["optimizer"].state) == len(list(student.parameters()))


def tables(rows, columns=1024):
    model = nn.ModuleDict({"embed": nn.Embedding(rows, columns), "head": nn.Linear(1024, 4096, bias=False)})
    nn.init.zeros_(model.embed.weight)
    return model


def count_reads(sources):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    sizes, counts = watch_reads(), []
    for source in sources:
        model = nn.ModuleDict({"backbone": tables(2048)})
        fully_shard(list(model.backbone.values()), mesh=init_device_mesh("cpu", (2,)))
        ckptio.load(source, {"student": model}, **SURGERY)
        assert model.backbone.embed.weight.to_local().eq([7, 0][dist.get_rank()]).all()
        counts.append(sum(sizes))
        sizes.clear()
    return counts


def test_nothing_is_read_of_what_is_skipped_or_by_a_rank_outside_the_corner(tmp_path):
    model = tables(1024)
    nn.init.constant_(model.embed.weight, 7)
    kinds = ("run", "zarr", "torch", "safetensors", "dcp", "imported")
    inside, outside = run(
        2, count_reads, [save_as(kind, {"model": model}, tmp_path / kind) for kind in kinds]
    )
    assert all(4 * MIB <= count < 4.2 * MIB for count in inside), inside
    assert max(outside) < 0.2 * MIB, outside


def load_as_replicas(url):
    pretend_mount(url, "nfs4")
    broadcast.WORTH_FROM = 0
    sizes = watch_reads()
    model = wrap(nn.ModuleDict({"backbone": tables(1030, columns=1030)}), "ddp")
    ckptio.load(url, {"student": model}, **SURGERY)
    return sum(sizes), whole_weights(model)["backbone.embed.weight"]


def test_replicas_pass_a_grown_corner_on(tmp_path):
    model = tables(1024)
    nn.init.normal_(model.embed.weight)
    results = run(2, load_as_replicas, save(tmp_path, {"model": model}))
    assert sum(count for count, _ in results) < 4.2 * MIB
    for _, weight in results:
        assert_same(weight, nn.functional.pad(model.embed.weight, (0, 6, 0, 6)))


def ddp_job(url, until, is_student, **options):
    model = wrapped(larger() if is_student else Student(1), "ddp")
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    with ckptio.Checkpointer(url, state, background=False, **options) as ckpt:
        train(*state.values(), until - ckpt.resume())
        ckpt.save(until)


def branch_under_ddp(folder):
    ddp_job(folder / "parent", 3, False)
    changes = {"skip": "*.head.*", "grow": "*.embed.*"}
    for url, until in [("straight", 7), ("stopped", 5), ("stopped", 7)]:
        ddp_job(folder / url, until, True, load_path=folder / "parent", load_options=changes)


def test_a_ddp_run_branches_into_a_changed_model(tmp_path):
    run(2, branch_under_ddp, tmp_path)
    assert_same(ckptio.load(tmp_path / "stopped"), ckptio.load(tmp_path / "straight"))
