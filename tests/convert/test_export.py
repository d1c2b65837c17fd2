"""`ckptio export`, checked with each format's own library."""

import errno
import json
import os
import struct
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
import torch.distributed as dist
import zarr
from safetensors.torch import load_file, load_model

import ckptio
from ckptio.backends.locations import same_server
from ckptio.backends.posix import PosixBackend
from ckptio.cli import main
from ckptio.convert.exports import files
from ckptio.convert.exports.torch_save import SaveRecorder
from ckptio.format.records import digest
from ckptio.tensors.flatten import DTYPES
from harness.ranks import Died, outcomes, run
from tests.convert.models import Net, assert_same, every_dtype, save_run, train, wrap

NAMES = {"safetensors": "out.safetensors", "torch": "out.pt", "zarr": "out.zarr"}


def export(*words):
    return main(["export", *map(str, words)])


def read(path):
    if path.suffix == ".pt":
        assert zipfile.ZipFile(path).testzip() is None
        return torch.load(path, weights_only=True, mmap=True)
    if path.suffix == ".safetensors":
        return load_file(path)
    group = zarr.open_group(path, mode="r")
    arrays = [node for _, node in group.members(max_depth=None) if isinstance(node, zarr.Array)]
    return {
        array.attrs["name"]: torch.from_numpy(np.array(array[...])).view(getattr(torch, array.attrs["dtype"]))
        for array in arrays
    }


def contents(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


@pytest.fixture
def small_windows(monkeypatch):
    """Windows and chunks then end within rows, and every tensor is larger than the memory bound."""
    from ckptio.format import zarr as layout

    monkeypatch.setattr(files, "WINDOW", 112)
    monkeypatch.setattr(layout.row_chunk, "__defaults__", (100,))


@pytest.fixture
def saved(tmp_path):
    return save_run(tmp_path / "run", {"model": Net(1)})


def save_wrapped(folder):
    for how in ["ddp", "fsdp1", "fsdp2", "tp"]:
        save_run(folder / how, {"model": wrap(Net(1), how)})


def test_tensors_come_out_whole_from_any_sharding(tmp_path, small_windows, capsys):
    run(2, save_wrapped, tmp_path)
    expected = Net(1).state_dict()
    for how in ["ddp", "fsdp1", "fsdp2", "tp"]:
        for format, name in NAMES.items():
            assert export(tmp_path / how, tmp_path / f"{how}-{name}", "--key", "model", "--json") == 0
            report, exported = json.loads(capsys.readouterr().out), read(tmp_path / f"{how}-{name}")
            if format == "safetensors":
                assert report["tied"] == {"head.weight": "embed.weight"} and "head.weight" not in exported
                exported["head.weight"] = exported["embed.weight"]
            if format == "torch":
                assert exported["head.weight"] is exported["embed.weight"]
            assert_same(exported, expected)


@pytest.mark.parametrize("name", NAMES.values())
def test_every_dtype_keeps_its_bits(tmp_path, name):
    tensors = every_dtype() | {"a/b%": torch.ones(1)}
    assert export(save_run(tmp_path / "run", {"all": tensors}), tmp_path / name, "--key", "all") == 0
    if name.endswith("zarr"):
        tensors["a%2Fb%25"] = tensors.pop("a/b%")
    assert_same(read(tmp_path / name), tensors)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_torch_file_holds_every_dtype_of_a_checkpoint(tmp_path):
    """Also int1 to uint7, which `torch.save` by itself refuses."""
    raw = torch.arange(32, dtype=torch.uint8) % 2
    tensors = {name: raw.clone().view(dtype) for name, dtype in DTYPES.items()}
    assert export(save_run(tmp_path / "run", {"all": tensors}), tmp_path / "out.pt", "--key", "all") == 0
    exported = torch.load(
        tmp_path / "out.pt", weights_only=False
    )  # An older torch does not allow these names.
    assert {name: tensor.dtype for name, tensor in exported.items()} == DTYPES
    assert all(torch.equal(tensor.view(torch.uint8), raw) for tensor in exported.values())


def test_ties_survive_for_safetensors_and_for_import(tmp_path, saved):
    assert export(saved, tmp_path / "tied.safetensors") == 0
    load_model(model := Net(2), tmp_path / "tied.safetensors")
    assert_same(model.state_dict(), Net(1).state_dict())
    assert main(["import", str(tmp_path / "tied.safetensors"), str(tmp_path / "again")]) == 0
    weights = ckptio.load(tmp_path / "again")["model"]
    assert weights["head.weight"] is weights["embed.weight"]
    assert export(saved, tmp_path / "untied.safetensors", "--untie") == 0
    assert_same(load_file(tmp_path / "untied.safetensors"), Net(1).state_dict())


def test_transformers_loads_the_shards_and_ckptio_its_files(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, n_head=2, n_embd=16, vocab_size=50, n_positions=8)
    model, folder = GPT2LMHeadModel(config), tmp_path / "exported"
    config.save_pretrained(folder)
    assert export(save_run(tmp_path / "run", {"model": model}), folder, "--shard-size", "10kB") == 0
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(parameter.nbytes for parameter in model.parameters())
    assert len(set(index["weight_map"].values())) > 2
    loaded, report = GPT2LMHeadModel.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_same(loaded.state_dict(), model.state_dict())

    # As on the hub: no prefix, no head, and the masks that an old version saved.
    masks = {f"h.{layer}.attn.bias": torch.ones(1, 1, 8, 8) for layer in range(2)}
    model.transformer.save_pretrained(tmp_path / "hub", state_dict=model.transformer.state_dict() | masks)
    fresh = ckptio.load(tmp_path / "hub", {"model": GPT2LMHeadModel(config)})["model"]
    assert_same(fresh.state_dict(), model.state_dict())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_torch_file_resumes_without_ckptio(tmp_path):
    def build(seed):
        model = Net(seed)
        return model, torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1 * seed), foreach=False)

    model, optimizer = build(1)
    train(model, optimizer, 2)
    extra = {
        "best": np.float64(0.5),
        "counts": np.arange(3),
        "sparse": torch.eye(3).to_sparse(),
        7: (b"x", None),
    }
    assert (
        export(
            save_run(tmp_path / "run", {"model": model, "optimizer": optimizer, "extra": extra}),
            tmp_path / "all.pt",
        )
        == 0
    )
    exported, (other, other_optimizer) = torch.load(tmp_path / "all.pt", weights_only=True), build(2)
    assert list(exported) == ["model", "optimizer", "extra"]
    assert_same(exported["extra"], extra | {"counts": torch.arange(3)})
    other.load_state_dict(exported["model"])
    other_optimizer.load_state_dict(exported["optimizer"])
    train(model, optimizer, 2)
    train(other, other_optimizer, 2)
    assert_same(other.state_dict(), model.state_dict())
    assert_same(ckptio.load(tmp_path / "all.pt")["model"], exported["model"])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_record_of_a_torch_file_has_its_checksum(tmp_path, small_windows, capsys):
    """Also the records that torch is given whole, and data that looks like a piece of a ZIP file."""
    values = {
        "empty": torch.ones(0, 3),
        "dense": torch.arange(100.0),
        "quantized": torch.quantize_per_tensor(torch.arange(4.0), 0.5, 1, torch.qint8),
        "descriptor": torch.tensor([0x08074B50, 1, 2, 3], dtype=torch.int32).to_sparse(),
        "directory": torch.tensor([0x02014B50] * 20, dtype=torch.int32).to_sparse(),
    }
    assert (
        export(save_run(tmp_path / "run", {"all": values}), tmp_path / "out.pt", "-k", "all", "--json") == 0
    )
    assert json.loads(capsys.readouterr().out)["tensors"] == 7
    exported, data = read(tmp_path / "out.pt"), (tmp_path / "out.pt").read_bytes()
    assert all(torch.equal(exported[key].to_dense(), value.to_dense()) for key, value in values.items())
    for record in zipfile.ZipFile(tmp_path / "out.pt").infolist():  # A reader that streams takes this one.
        descriptor = struct.pack("<4sIII", b"PK\7\x08", record.CRC, record.file_size, record.file_size)
        assert descriptor in data or not record.file_size
    assert torch.serialization.get_crc32_options()


@pytest.mark.parametrize("change", ["copies", "splits tensors", "splits descriptors", "splits the directory"])
def test_a_torch_that_writes_in_another_way_is_refused(tmp_path, saved, monkeypatch, capsys, change):
    write = SaveRecorder.write
    split = {
        "splits tensors": lambda data: not any(data),
        "splits descriptors": lambda data: data.startswith(b"PK\7\x08"),
        "splits the directory": lambda data: data.startswith(b"PK\1\2"),
    }

    def write_otherwise(recorder, data):
        if change == "copies":
            return write(recorder, memoryview(bytearray(data)))
        if split[change](bytes(data)):
            return write(recorder, data[:2]) + write(recorder, data[2:])
        return write(recorder, data)

    monkeypatch.setattr(SaveRecorder, "write", write_otherwise)
    assert export(saved, tmp_path / "out.pt") != 0
    assert "Cannot write the files of torch" in capsys.readouterr().err
    assert not (tmp_path / "out.pt").exists()


def save_differing(url):
    rank = dist.get_rank()
    save_run(url, {"own": {"tensor": torch.full((2,), rank), "number": rank, "same": torch.ones(1)}})


def test_values_that_differ_by_rank_are_never_merged(tmp_path, capsys):
    run(2, save_differing, tmp_path / "run")
    assert export(tmp_path / "run", tmp_path / "out.safetensors") != 0
    assert "--rank" in capsys.readouterr().err
    assert export(tmp_path / "run", tmp_path / "out.safetensors", "--rank", 1) == 0
    assert_same(
        read(tmp_path / "out.safetensors"), {"own.tensor": torch.full((2,), 1), "own.same": torch.ones(1)}
    )
    assert export(tmp_path / "run", tmp_path / "out.pt") == 0
    assert read(tmp_path / "out.pt")["own"]["number"] == {0: 0, 1: 1}
    assert export(tmp_path / "run", tmp_path / "one.pt", "--rank", 1, "--key", "own/tensor") == 0
    assert_same(read(tmp_path / "one.pt"), torch.full((2,), 1))


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["out"], "'ema', 'model'. Choose one with --key"),
        (["out", "--key", "modle"], "no entry or tensor under 'modle'"),
        (["out", "--key", "model", "--step", "9"], "no checkpoint of step 9"),
        (["out", "--key", "model", "--shard-size", "big"], "such as 500MB"),
        (["out", "--key", "model", "--rank", "1"], "no rank 1"),
        (["out", "--key", "epoch"], "none to export"),
        (["out", "--key", "wide"], "complex128"),
        (["out", "--key", "sparse"], "sparse or quantized"),
        (["out", "--key", "twice"], "both be named 'a.b'"),
        (["out.pt", "--format", "zarr"], "a name for the format torch"),
        (["run/step-00000001-0123456789ab-1/arrays", "--format", "zarr"], "inside a checkpoint"),
        (["out/", "--format", "torch"], "is a folder"),
        (["run", "--format", "zarr", "--key", "model", "--overwrite"], "a folder of its own"),
    ],
)
def test_a_wrong_request_is_named_and_writes_nothing(tmp_path, monkeypatch, capsys, words, complaint):
    monkeypatch.chdir(tmp_path)
    state = {
        "ema": Net(2),
        "model": Net(1),
        "epoch": 3,
        "wide": torch.ones(1, dtype=torch.complex128),
        "sparse": torch.eye(2).to_sparse(),
        "twice": {"a": {"b": torch.ones(1)}, "a.b": torch.zeros(1)},
    }
    save_run("run", state)
    before = contents(tmp_path)
    assert export("run", *words) != 0
    assert complaint in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", [*NAMES.values(), "folder"])
def test_nothing_is_overwritten_unless_asked(tmp_path, saved, name, capsys):
    newer, out = save_run(tmp_path / "newer", {"model": torch.nn.Linear(2, 2)}), tmp_path / "exports"
    assert export(saved, out / name, "--shard-size", "300") == 0
    before = {path: (out / path).read_bytes() for path in contents(out)}
    assert export(newer, out / name) != 0
    assert "--overwrite" in capsys.readouterr().err
    assert export(newer, out / name, "--overwrite", "--key", "absent") != 0
    assert {path: (out / path).read_bytes() for path in contents(out)} == before
    assert export(newer, out / name, "--overwrite") == export(newer, tmp_path / "fresh" / name) == 0
    assert contents(out) == contents(tmp_path / "fresh")


@pytest.mark.parametrize("name", [*NAMES.values(), "folder"])
def test_a_damaged_checkpoint_leaves_no_export(tmp_path, name, capsys):
    url = save_run(tmp_path / "run", {"first": torch.ones(1 << 19), "second": torch.zeros(1 << 19)})
    with next(Path(url).glob("*/*.data")).open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\7")
    assert export(url, tmp_path / "out" / name, "--shard-size", "2MiB") != 0
    assert "checksum" in capsys.readouterr().err
    assert contents(tmp_path / "out") == []


def export_until(words, count, kill):
    """Fails after that many files have had their bytes written."""
    original = PosixBackend._write

    def write(*arguments, **keywords):
        nonlocal count
        original(*arguments, **keywords)
        count -= ".ckptio-export" not in arguments[1]
        if count <= 0 and kill:
            os._exit(9)
        if count <= 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    PosixBackend._write = write
    return export(*words)


@pytest.mark.parametrize(
    ("name", "count"), [("out.safetensors", 1), ("out.pt", 1), ("folder", 3), ("out.zarr", 9)]
)
def test_an_interrupted_export_never_looks_whole(tmp_path, saved, name, count):
    words = [saved, tmp_path / "out" / name, "--shard-size", "300"]
    assert run(1, export_until, words, count, False) != [0]
    assert contents(tmp_path / "out") == []
    assert outcomes(1, export_until, words, count, True) == [Died(9)]
    left = [Path(path).name for path in contents(tmp_path / "out")]
    assert left and not {name, "zarr.json", "model.safetensors", "model.safetensors.index.json"} & set(left)
    with pytest.raises(ckptio.CheckpointError):
        ckptio.load(tmp_path / "out" / name)
    assert export(*words, "--overwrite") == 0
    assert not [path for path in contents(tmp_path / "out") if ".ckptio-export" in path]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "names", [*((name, name) for name in (*NAMES.values(), "folder")), ("folder", "folder/model.safetensors")]
)
@pytest.mark.parametrize("storage", ["disk", "memory", "s3"])
def test_of_two_exports_at_once_one_is_whole_and_one_is_refused(
    tmp_path, monkeypatch, request, storage, names, overwrite
):
    root = {"disk": f"{tmp_path}/out", "memory": f"memory://{tmp_path}"}.get(storage)
    root = root or request.getfixturevalue("s3_url")
    states = [
        {f"w{index}": torch.full((64,), 10.0 * which + index) for index in range(4)} for which in range(2)
    ]
    runs = [save_run(tmp_path / f"run{which}", state) for which, state in enumerate(states)]
    start, write = threading.Barrier(2), files.ExportWriter.write
    arrivals, both_there = [], threading.Event()

    def arrive():
        arrivals.append(1)
        if len(arrivals) > 1:
            both_there.set()

    def write_once_the_other_writes_or_is_refused(*arguments):
        arrive()
        assert both_there.wait(100)
        write(*arguments)

    def race(run, name):
        start.wait()
        try:
            return ckptio.export(run, f"{root}/{name}", shard_size=256, overwrite=overwrite)
        except ckptio.AlreadyExistsError as refusal:
            assert "Another export is writing" in str(refusal)
            return None
        finally:
            arrive()

    monkeypatch.setattr(files.ExportWriter, "write", write_once_the_other_writes_or_is_refused)
    with ThreadPoolExecutor(2) as threads:
        exported = list(threads.map(race, runs, names))
    (winner,) = [which for which in range(2) if exported[which]]
    filesystem, path = fsspec.url_to_fs(root, skip_instance_cache=True)
    assert len(filesystem.find(path)) == len(exported[winner].files)
    filesystem.get(path, str(tmp_path / "got"), recursive=True)
    got = tmp_path / "got" / names[winner]
    assert_same(read(got) if got.suffix else ckptio.load(got), states[winner])


def test_exports_of_different_files_share_a_folder(tmp_path, saved, monkeypatch):
    write, others = files.ExportWriter.write, ["b.pt", "folder/c.pt", "folder"]

    def write_after_another(*arguments):
        if others:
            assert export(saved, tmp_path / "out" / others.pop()) == 0
        write(*arguments)

    monkeypatch.setattr(files.ExportWriter, "write", write_after_another)
    assert export(saved, tmp_path / "out/a.pt") == 0
    assert contents(tmp_path / "out") == ["a.pt", "b.pt", "folder/c.pt", "folder/model.safetensors"]


def test_the_mark_of_an_export_on_another_machine_is_named_and_stays(tmp_path, saved, capsys):
    mark = tmp_path / "out" / f".ckptio-export-{digest(b'')[:8]}-{'0' * 12}-999999999-{'0' * 8}-writing"
    mark.parent.mkdir()
    mark.touch()
    assert export(saved, tmp_path / "out", "--overwrite") == 6
    assert f"If it was killed, delete {mark}" in capsys.readouterr().err
    assert contents(tmp_path / "out") == [mark.name]


def test_credentials_go_only_to_their_own_server():
    assert same_server("s3://one/run", "s3a://other/model") and same_server("sftp://host/a", "sftp://host/b")
    for other in ("sftp://elsewhere/b", "s3://host/b", "https://host/b", "local/b"):
        assert not same_server("sftp://host/a", other)


@pytest.mark.parametrize("storage", ["memory", "s3"])
def test_both_ends_may_be_urls(tmp_path, storage, request):
    root = request.getfixturevalue("s3_url") if storage == "s3" else f"memory://{tmp_path.name}"
    tensors = {"large": torch.arange(5_000_000, dtype=torch.int32), "small": torch.ones(2)}
    save_run(f"{root}/saved", tensors)
    storage, folder = fsspec.url_to_fs(root, skip_instance_cache=True)
    for name in NAMES.values():
        assert export(f"{root}/saved", f"{root}/{name}") == 0
        assert export(f"{root}/saved", f"{root}/{name}") != 0
        storage.get(f"{folder}/{name}", str(tmp_path / name), recursive=True)
        assert_same(read(tmp_path / name), tensors)
    assert main(["import", f"{root}/out.pt", f"{root}/again"]) == 0
    assert_same(ckptio.load(f"{root}/again"), {"model": tensors})


def peak_growth(words):
    import ckptio.convert.exports.torch_file
    import ckptio.convert.importing  # noqa: F401

    def status(field):
        return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0]) << 10

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS:")
    assert main(list(map(str, words))) == 0
    return status("VmHWM:") - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_tensor_need_not_fit_in_memory(tmp_path):
    url = save_run(tmp_path / "run", {"large": torch.zeros(1).expand(80 << 20)})
    commands = [["export", url, tmp_path / name] for name in NAMES.values()]
    for words in [*commands, ["import", tmp_path / "out.pt", tmp_path / "again"]]:
        assert run(1, peak_growth, words)[0] < 200 << 20, words


def test_safetensors_and_zarr_need_no_torch(tmp_path, saved):
    code = (
        "import sys; from ckptio.cli import main;"
        "sys.exit(any(main(['export', sys.argv[1], out]) for out in sys.argv[2:]) or 'torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, saved, tmp_path / "a", tmp_path / "a.zarr"], check=True)
