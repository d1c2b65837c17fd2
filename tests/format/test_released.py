"""The runs under version1/ were written by the first release, and open in every later one.

`packed` has two nodes, FSDP2 shards, an optimizer, a scheduler, a loader in mid-epoch, random state, values
that differ by rank, and plain values of every type. `zarr` has seams. released.py has the jobs of the others.
"""

import json
import re
import shutil

import pytest
import torch
import zarr
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import ckptio
from ckptio.format.dtypes import ITEM_SIZE
from harness.ranks import run
from tests.cli.runs import files, flip
from tests.format import released
from tests.format.released import VERSION1
from tests.resume import host, test_hugging_face
from tests.support.manual import ROOT
from tests.support.training import assert_same, bits, rank
from tests.tensors.test_values import PLAIN

RUN = VERSION1 / "packed"


@pytest.fixture
def copy_of(tmp_path):
    """A job leaves marks in its run."""
    return lambda name: shutil.copytree(VERSION1 / name, tmp_path / name)


@pytest.mark.parametrize("name", sorted(path.name for path in VERSION1.iterdir()))
def test_the_commands_read_it(cli, tmp_path, name):
    cli("verify", VERSION1 / name)
    cli("show", VERSION1 / name, "--stats")
    cli("state", VERSION1 / name)
    cli("cp", VERSION1 / name, tmp_path)
    cli("diff", VERSION1 / name, tmp_path, "--exit-code")
    assert files(tmp_path).items() <= files(VERSION1 / name).items()


def test_every_documented_tag_is_in_some_run():
    values = (ROOT / "docs/format.md").read_text().partition("## Values")[2]
    tags = {"ordered", "counter", *re.findall(r'`\["(\w+)"', values)}
    types = re.findall(r"`(\w+)`", "".join(re.findall(r"^\| `\w.*?\|", values, re.M)[1:]))
    stored = "".join(path.read_text() for path in VERSION1.glob("*/step-*/node-*.json"))
    # The first takes a GPU to write, and the second is newer than these runs.
    assert {tag for tag in tags if f'["{tag}"' not in stored} == {"cuda", "typed"}
    assert len(types) == 11
    assert {name for name in types if f'["torch","{name}"' not in stored} == {"number"}  # It takes a GPU.


def job(url, writing):
    model = torch.nn.Linear(4, 3, bias=False)
    model.weight.data = torch.arange(12.0).view(3, 4) * writing
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    train = ckptio.resumable(DataLoader(range(12), 2, sampler=DistributedSampler(range(12), shuffle=False)))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "train": train}
    state |= {"plain": PLAIN, "own": torch.tensor(rank())} if writing else {"plain": None, "own": None}
    with ckptio.Checkpointer(url, state, background=False) as checkpointer:
        step = checkpointer.resume()
        for batch in train:
            if not writing:
                return (
                    step,
                    batch.tolist(),
                    torch.initial_seed(),
                    scheduler.get_last_lr(),
                    state["own"].item(),
                )
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            scheduler.step()
            torch.manual_seed(70 + rank())
            checkpointer.save(1, metrics={"loss": 0.25})
            return None


def test_it_loads_whole():
    loaded = ckptio.load(RUN)
    assert_same(loaded["model"], {"weight": torch.arange(12.0).view(3, 4) - 0.5})
    assert_same(loaded["optimizer"]["state"], {"weight": {"momentum_buffer": torch.ones(3, 4)}})
    assert_same(loaded["plain"], PLAIN)
    assert ckptio.list_checkpoints(RUN)[0].metrics == {"loss": 0.25}


def test_it_resumes(copy_of):
    assert run(2, job, copy_of("packed"), False) == [(1, [4, 6], 70, [0.25], 0), (1, [5, 7], 71, [0.25], 1)]


FROZEN = (torch.arange(1200) % 7).bfloat16().view(40, 30)


@pytest.mark.parametrize("name", ["zarr", "incremental+zstd"])
def test_the_storage_formats_load(name):
    assert_same(ckptio.load(VERSION1 / name), {"frozen": FROZEN, "tuned": torch.full((3,), 2)})


def test_zarr_python_opens_the_arrays():
    (arrays,) = VERSION1.glob("zarr/step-*/arrays")
    assert zarr.open_group(arrays, mode="r")["frozen"][:].tobytes() == bits(FROZEN)


def test_compressed_blocks_and_a_plain_one():
    assert_same(ckptio.load(VERSION1 / "zstd"), released.blocks())


@pytest.mark.filterwarnings("ignore")
def test_every_dtype_and_kind_of_tensor(cli):
    stored = cli("show", VERSION1 / "tensors", "dtypes", "--json").json["tensors"]
    assert {tensor["dtype"] for tensor in stored} == ITEM_SIZE.keys()
    if not all(hasattr(torch, name) for name in ITEM_SIZE):
        loaded = ckptio.load(VERSION1 / "tensors", skip=["dtypes"])
    else:
        loaded = ckptio.load(VERSION1 / "tensors")
        for name, tensor in loaded["dtypes"].items():
            assert (tensor.dtype, tensor.shape) == (getattr(torch, name), (2, 3))
            assert bits(tensor) == bits(released.bytes_of(tensor.dtype))
    for name, expected in released.special_tensors().items():
        tensor = loaded["special"][name]
        assert (tensor.layout, tensor.dtype) == (expected.layout, expected.dtype)
        assert torch.equal(tensor.dequantize() if tensor.is_quantized else tensor.to_dense(), released.DENSE)
    assert_same(loaded["shapes"], {"scalar": torch.tensor(1.5), "empty": torch.empty(0, 3)})
    assert loaded["model"]["0.weight"].data_ptr() == loaded["model"]["2.weight"].data_ptr()
    assert_same(dict(ckptio.list_checkpoints(VERSION1 / "tensors")[0].metrics), released.METRICS)


@pytest.mark.parametrize("name", ["tensors", "imported"])
def test_a_model_with_buffers_and_ties_and_its_optimizer(name):
    state = ckptio.load(VERSION1 / name, released.with_adam(0))
    for key, expected in released.with_adam(1).items():
        assert_same(state[key].state_dict(), expected.state_dict())


def test_an_imported_checkpoint_resumes(copy_of):
    state = {**released.with_adam(0), "epoch": 0}
    with ckptio.Checkpointer(copy_of("imported"), state, background=False) as checkpointer:
        assert (checkpointer.resume(), state["epoch"]) == (7, 3)


def test_a_rollback_and_a_rescue_keep_their_meaning(cli, copy_of):
    url = copy_of("history")
    rows = [(row["step"], row["abandoned"], row["rescued"]) for row in cli("ls", url, "--json").json]
    assert rows == [(10, False, False), (20, True, False), (15, False, False), (16, False, True)]
    assert_same(ckptio.load(url, step=20), released.stepped(20))
    for step in (16, 15):
        assert_same(ckptio.load(url), released.stepped(step))
        flip(next(url.glob(f"step-{step:08}-*/*.data")))
    assert_same(ckptio.load(url), released.stepped(10))


def test_an_incremental_save_builds_on_it(cli, copy_of):
    url, state = copy_of("history"), released.stepped(0)
    with ckptio.Checkpointer(url, state, background=False, incremental=True, keep_last=1) as checkpointer:
        state["tuned"].fill_(step := checkpointer.resume() + 10)
        checkpointer.save(step)
    assert [(row["step"], row["written"]) for row in cli("ls", url, "--json").json] == [(26, 24)]
    assert_same(ckptio.load(url), released.stepped(26))


def test_ddp_gets_the_order_of_its_buckets(copy_of):
    assert run(3, released.with_buckets, copy_of("buckets")) == [True] * 3


@pytest.mark.parametrize("name", ["loaders", "streaming"])
@pytest.mark.usefixtures("alone_with_streaming")
def test_loaders_and_random_numbers_go_on_as_in_the_job_that_saved(copy_of, name):
    sequel = json.loads((VERSION1 / name / "sequel.json").read_text())
    assert host.run(*released.WRITERS[name], copy_of(name)) == sequel


def held_shuffle(url, skip=()):
    """The run was saved after two batches, by a `state_dict` that leaves out a shuffle buffer."""
    loader = test_hugging_face.build("held shuffle", 0)
    with ckptio.Checkpointer(url, {"train": loader}, background=False) as checkpointer:
        return checkpointer.resume(skip=skip), sorted(row["id"] for batch in loader for row in batch)


def test_a_position_that_lost_its_shuffle_buffer_is_refused_with_the_way_on(copy_of):
    url = copy_of("held-shuffle")
    with pytest.raises(ckptio.StateMismatchError, match=r"shuffle buffer.*resume\(skip=\['train'\]\)"):
        host.run(1, held_shuffle, url)
    assert host.run(1, held_shuffle, url, ["train"]) == [(2, list(range(24)))]
