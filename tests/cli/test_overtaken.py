"""A reader of the newest checkpoint goes on to a newer one when retention deletes the one that it has begun."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import ckptio
from ckptio.backends.posix import PosixBackend
from ckptio.errors import PrunedError
from ckptio.integrations.dcp import Reader
from ckptio.store.newest import retrying_if_pruned
from tests.cli.runs import save, steps

MOMENTS = {
    "commit": ("get", "commits/"),
    "index": ("get", "index.json"),
    "manifest": ("get", "node-"),
    "data": ("open", ".data"),
}


@pytest.fixture
def overtake(tmp_path, monkeypatch):
    """Gives a run with step 1, which step 2 replaces at a moment of the next read."""
    url, state = tmp_path / "run", {"w": torch.ones(1 << 16)}

    def overtake(moment):
        method, file = MOMENTS[moment]
        read, pending = getattr(PosixBackend, method), [2]

        def late(backend, path, *args):
            if backend.url == str(url) and file in path and pending:
                state["w"].fill_(2)
                job.save(pending.pop())
                job.wait()  # For retention.
            return read(backend, path, *args)

        monkeypatch.setattr(PosixBackend, method, late)
        return url

    with ckptio.Checkpointer(url, state, background=False, keep_last=1) as job:
        job.save(1)
        yield overtake


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("name", ["out", "out.pt", "out.zarr"])
def test_export(cli, overtake, tmp_path, moment, name):
    assert cli("export", overtake(moment), tmp_path / name, "--key", "w", "--json").json["step"] == 2
    if name == "out":
        (weights,) = load_file(tmp_path / "out/model.safetensors").values()
        assert weights.eq(2).all()


@pytest.mark.parametrize("moment", MOMENTS)
def test_show(cli, overtake, moment):
    assert cli("show", overtake(moment), "--stats", "--json").json["step"] == 2


def test_state(cli, overtake):
    assert cli("state", overtake("index"), "--json").json["step"] == 2


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("options", [[], ["--newest"]], ids=["all", "newest"])
def test_verify(cli, overtake, moment, options):
    (checked,) = cli("verify", overtake(moment), *options, "--json").json["checkpoints"]
    assert (checked["step"], checked["ok"]) == (2, True)


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("options", [[], ["--newest"]], ids=["all", "newest"])
def test_cp(cli, overtake, tmp_path, moment, options):
    cli("cp", overtake(moment), tmp_path / "copy", *options)
    assert steps(tmp_path / "copy") == [2] and ckptio.load(tmp_path / "copy")["w"].eq(2).all()


def test_diff(cli, overtake, tmp_path):
    other = save(tmp_path / "other", [7], {"w": torch.full([1 << 16], 2.0)})
    cli("diff", overtake("index"), other, "--key", "w", "--exit-code")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("moment", ["commit", "index"])
def test_the_dcp_reader(overtake, moment):
    state = {"w": torch.zeros(1 << 16)}
    dcp.load(state, storage_reader=Reader(overtake(moment)))
    assert state["w"].eq(2).all()


@pytest.mark.parametrize("command", ["show", "state", "verify"])
def test_no_other_step_stands_in_for_a_named_one(cli, overtake, command):
    assert "deleted while it was being read" in cli(command, overtake("index"), "--step", 1, code=3).err


def test_a_reader_that_is_always_overtaken_gives_up():
    reads = []

    def read():
        reads.append(1)
        raise PrunedError("Deleted.")

    with pytest.raises(PrunedError):
        retrying_if_pruned(read)
    assert len(reads) == 5


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("reader", ["load", "resume", "load_path"])
def test_the_librarys_own_readers(overtake, tmp_path, moment, reader):
    url, state = overtake(moment), {"w": torch.zeros(1 << 16)}
    if reader == "load":
        ckptio.load(url, state)
    elif reader == "resume":
        with ckptio.Checkpointer(url, state, background=False) as checkpointer:
            assert checkpointer.resume() == 2
    else:
        with ckptio.Checkpointer(tmp_path / "new", state, load_path=url, background=False) as checkpointer:
            checkpointer.resume()
    assert state["w"].eq(2).all()


def test_a_load_of_one_step_does_not_take_another(overtake):
    with pytest.raises(ckptio.NotFoundError, match="deleted while it was being read"):
        ckptio.load(overtake("data"), step=1)
