"""`--dtype`, `--average-last` and `ckptio.export`, checked against torch's own arithmetic."""

import inspect
import json
import random
import re
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
import torch.distributed as dist

import ckptio
from ckptio._compat import unchecked_save
from ckptio.backends.posix import PosixBackend
from ckptio.convert.exports import conversion, files
from ckptio.convert.exports.torch_save import SaveRecorder
from harness.ranks import run
from tests.convert.models import Net, assert_same, every_dtype, save_run, wrap
from tests.convert.test_export import NAMES, contents, export, peak_growth, read

DESTINATIONS = [*NAMES.values(), "folder"]


@pytest.fixture
def small_batches(monkeypatch):
    """Windows and batches then end within rows, and a batch has parts of several tensors."""
    monkeypatch.setattr(files, "WINDOW", 112)
    monkeypatch.setattr(conversion, "BATCH", 22)
    monkeypatch.setattr(conversion, "_ROUNDED_AT_ONCE", 8)


def save_history(url, states, **options):
    """Save each of `states`, which are by step, as the entry "all"."""
    state = {"all": {}}
    with ckptio.Checkpointer(url, state, **{"background": False, "keep_last": 100, **options}) as ckpt:
        for step, values in states.items():
            state["all"].clear()
            state["all"].update(values)
            ckpt.save(step)
    return url


def exported(url, path, key="all", **options):
    """Export, and read the result with the format's own library. Every name of a tied tensor is there."""
    result = ckptio.export(url, path, key=key, shard_size=100, **options)
    if path.suffix:
        tensors = read(path)
    else:
        tensors = {name: each for file in path.glob("*.safetensors") for name, each in read(file).items()}
    return tensors | {alias: tensors[kept] for alias, kept in result.tied.items()}


def expected(states, dtype=None):
    """The average of `states`, oldest first, in `dtype`."""
    result = dict(states[-1])
    for name, newest in states[-1].items():
        if newest.is_floating_point():
            mean = sum(state[name].double() for state in states) / len(states)
            result[name] = mean.to(dtype or newest.dtype)
        elif newest.is_complex():
            total = sum(torch.view_as_real(state[name]).double() for state in states)
            result[name] = torch.view_as_complex(total / len(states)).to(newest.dtype)
    return result


def mixed(seed):
    """Tensors of every kind, with values whose sums float64 holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(7, 9, generator=generator)
    floats = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn"]
    return {
        **{name: (values * (index + 1)).to(getattr(torch, name)) for index, name in enumerate(floats)},
        "transposed": values.T,
        "complex": torch.complex(values, -values),
        "scalar": torch.tensor(seed / 3),
        "empty": torch.ones(0, 2),
        "count": torch.tensor([seed, 2**40 + 1]),
        "mask": values > 0,
    }


@pytest.mark.parametrize("name", DESTINATIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.float8_e5m2])
def test_a_cast_is_torchs(tmp_path, small_batches, name, dtype):
    halfway = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11]
    tensors = mixed(1) | {"edges": torch.tensor([*halfway, -0.0, 1e-7, 1e-42, torch.inf, -torch.inf])}
    url = save_history(tmp_path / "run", {1: tensors})
    cast = {key: value.to(dtype) if value.is_floating_point() else value for key, value in tensors.items()}
    assert_same(exported(url, tmp_path / name, dtype=dtype), cast)


def test_any_bits_are_cast_as_torch_casts_them(tmp_path):
    tensors = every_dtype() | {"nan": torch.tensor([torch.nan, 1])}
    tensors["float64"] = tensors["float64"].clamp(-1e38, 1e38)
    got = exported(save_history(tmp_path / "run", {1: tensors}), tmp_path / "out.pt", dtype="fp32")
    cast = {key: value.float() if value.is_floating_point() else value for key, value in tensors.items()}
    torch.testing.assert_close(got, cast, rtol=0, atol=0, equal_nan=True)


def test_the_usual_spellings_name_a_dtype(tmp_path):
    url = save_history(tmp_path / "run", {1: {"w": torch.ones(2)}})
    spellings = {
        "bfloat16": ["bf16", "BF16", "torch.bfloat16", torch.bfloat16],
        "float16": ["fp16", "half", torch.half],
        "float32": ["fp32", "float"],
    }
    for name, words in spellings.items():
        for word in words:
            assert ckptio.export(url, tmp_path / "out.safetensors", dtype=word, overwrite=True).dtype == name
            assert read(tmp_path / "out.safetensors")["all.w"].dtype == getattr(torch, name)


def test_shards_are_sized_by_the_new_dtype(tmp_path):
    url = save_history(
        tmp_path / "run", {1: {f"w{index}": torch.full((50,), index / 3) for index in range(4)}}
    )
    assert len(ckptio.export(url, tmp_path / "out", dtype="bf16", shard_size=200).files) == 2 + 1
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 400


@pytest.mark.parametrize("name", DESTINATIONS)
def test_a_value_that_does_not_fit_is_refused_and_changes_nothing(tmp_path, small_batches, name):
    large = torch.cat([torch.tensor([torch.nan, torch.inf]), torch.ones(200), torch.tensor([-65520.0])])
    url = save_history(tmp_path / "run", {1: {"first": torch.ones(99), "large": large}})
    out = tmp_path / "out"
    out.mkdir()
    with pytest.raises(ckptio.ConfigError, match=r"'all/large' holds -65520, .* too large for torch.float16"):
        ckptio.export(url, out / name, dtype="fp16", shard_size=100)
    assert list(out.iterdir()) == []

    ckptio.export(url, out / name, dtype="bf16", shard_size=100)
    before = {path: (out / path).read_bytes() for path in contents(out)}
    with pytest.raises(ckptio.ConfigError, match="too large"):
        ckptio.export(url, out / name, dtype="fp16", overwrite=True)
    assert {path: (out / path).read_bytes() for path in contents(out)} == before


@pytest.mark.parametrize(
    ("stored", "dtype", "fits", "too_large"),
    [
        (torch.float32, torch.float16, 65519.0, 65520.0),
        (torch.bfloat16, torch.float16, 65280.0, 65536.0),
        (torch.float32, torch.bfloat16, 3.39e38, torch.finfo(torch.float32).max),
        (torch.float64, torch.float32, 3.4e38, 1e39),
        (torch.float32, torch.float8_e4m3fn, 460.0, 480.0),
        (torch.float8_e5m2, torch.float8_e4m3fn, 448.0, 512.0),
    ],
)
def test_the_limit_of_a_dtype_is_where_rounding_overflows(tmp_path, stored, dtype, fits, too_large):
    states = {step: {"w": torch.tensor([value], dtype=stored)} for step, value in [(1, too_large), (2, fits)]}
    url = save_history(tmp_path / "run", states)
    assert_same(exported(url, tmp_path / "fits.pt", dtype=dtype), {"w": states[2]["w"].to(dtype)})
    with pytest.raises(ckptio.ConfigError, match="too large"):
        ckptio.export(url, tmp_path / "large.pt", dtype=dtype, step=1)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_tensors_are_cast_and_quantized_ones_stay(tmp_path):
    scales, zeros = torch.tensor([0.1, 0.3]), torch.zeros(2, dtype=torch.long)
    values = {
        "sparse": (torch.eye(3) * 1e5).to_sparse(),
        "quantized": torch.quantize_per_channel(torch.ones(2, 2), scales, zeros, 0, torch.qint8),
        "rate": 0.1,
    }
    url = save_history(tmp_path / "run", {1: values, 2: values})
    result = ckptio.export(url, tmp_path / "out.pt", key="all", dtype="bf16", average_last=2)
    assert_same(read(tmp_path / "out.pt"), values | {"sparse": values["sparse"].bfloat16()})
    assert "Sparse and quantized tensors are not averaged" in result.warnings[0]
    with pytest.raises(ckptio.ConfigError, match="'all/sparse' holds 100000"):
        ckptio.export(url, tmp_path / "half.pt", dtype="fp16")


@pytest.mark.parametrize("name", DESTINATIONS)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_an_average_is_rounded_once(tmp_path, small_batches, name, dtype):
    states = {step: mixed(step) for step in range(1, 6)}
    url = save_history(tmp_path / "run", states)
    got = exported(url, tmp_path / name, average_last=3, step=4, dtype=dtype)
    assert_same(got, expected([states[2], states[3], states[4]], dtype))


def test_what_never_changed_keeps_its_bits_in_an_average(tmp_path):
    frozen = {
        "weights": torch.randn(300_000, generator=torch.Generator().manual_seed(0)),
        "mask": torch.tensor([torch.finfo(torch.float32).min, -torch.inf, -0.0, 1e-45]),
        "wide": torch.tensor([2.0**1023], dtype=torch.float64),
    }
    url = save_history(tmp_path / "run", dict.fromkeys(range(1, 8), frozen))
    assert_same(exported(url, tmp_path / "out.safetensors", average_last=7), frozen)


def test_an_optimizers_count_of_steps_is_neither_cast_nor_averaged(tmp_path):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1)).backward()
    optimizer.step()
    with ckptio.Checkpointer(tmp_path / "run", {"model": model, "adam": optimizer}, background=False) as ckpt:
        for step in (900, 1001):
            optimizer.state[model.bias]["step"].fill_(step)
            ckpt.save(step)
    ckptio.export(tmp_path / "run", tmp_path / "all.pt", dtype="bf16", average_last=2)
    state = torch.load(tmp_path / "all.pt")["adam"]["state"]["bias"]
    assert (state["step"].item(), state["exp_avg"].dtype) == (1001, torch.bfloat16)


def test_the_command_says_which_steps_it_averaged(tmp_path, capsys):
    states = {step: {"w": torch.full((2,), float(step)), "epoch": step} for step in (10, 20, 30)}
    url = save_history(tmp_path / "run", states)
    assert export(url, tmp_path / "out", "--average-last", 2, "--dtype", "bf16") == 0
    printed = capsys.readouterr()
    assert "the average of steps 20, 30 as bfloat16" in printed.out and "lacks 'all/epoch'" in printed.err
    assert export(url, tmp_path / "out.pt", "--average-last", 3, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["step"], report["averaged_steps"], report["dtype"]) == (30, [10, 20, 30], None)
    assert_same(read(tmp_path / "out.pt"), {"all": {"w": torch.full((2,), 20.0), "epoch": 30}})


def test_abandoned_and_diverged_checkpoints_are_never_averaged(tmp_path):
    url, model = tmp_path / "run", torch.nn.Linear(1, 1, bias=False)
    for resumed, values in [(None, {1: 1, 2: 2, 3: 1000, 4: 1000}), (2, {5: 6, 6: torch.nan})]:
        with ckptio.Checkpointer(url, {"model": model}, background=False, keep_last=100) as ckpt:
            ckpt.resume(step=resumed)
            for step, value in values.items():
                torch.nn.init.constant_(model.weight, value)
                ckpt.save(step)
    assert ckptio.export(url, tmp_path / "out.safetensors", average_last=3).averaged_steps == [1, 2, 5]
    assert read(tmp_path / "out.safetensors")["weight"].item() == 3
    for options, complaint in [
        ({"average_last": 4}, "asks for 4 checkpoints, .* has 3: step 1, 2, 5"),
        ({"average_last": 2, "step": 6}, "Step 6 .* has diverged"),
        ({"average_last": 2, "step": 4}, "Step 4 .* abandoned|no checkpoint of step 4"),
        ({"average_last": 2, "step": 9}, "no checkpoint of step 9"),
    ]:
        with pytest.raises(ckptio.NotFoundError, match=complaint):
            ckptio.export(url, tmp_path / "refused", **options)
    assert not (tmp_path / "refused").exists()


def grow(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.3)
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def save_next(url, step, how, options):
    model = wrap(Net(1), how) if how else Net(1)
    with ckptio.Checkpointer(url, {"model": model}, background=False, keep_last=100, **options) as ckpt:
        ckpt.resume()
        grow(model)
        ckpt.save(step)


def save_sharded(url):
    save_next(url, 2, "fsdp2", {"compression": "zstd"})
    save_next(url, 3, "tp", {"format": "zarr"})


def test_checkpoints_of_any_world_size_and_writer_are_averaged(tmp_path):
    url = tmp_path / "run"
    save_next(url, 1, None, {"incremental": True})
    run(2, save_sharded, url)
    save_next(url, 4, None, {})
    model = Net(1)
    mean = expected([grow(model) for _ in range(4)], torch.float16)
    for name in DESTINATIONS:
        assert_same(exported(url, tmp_path / name, "model", average_last=4, dtype="fp16"), mean)
    weights = read(tmp_path / "out.pt")
    assert weights["head.weight"] is weights["embed.weight"]
    assert "head.weight" not in read(tmp_path / "out.safetensors")


def test_a_tie_that_an_older_checkpoint_lacks_is_kept_and_named(tmp_path):
    tied = torch.full((2,), 3.0)
    url = save_history(
        tmp_path / "run", {1: {"a": torch.ones(2), "b": torch.zeros(2)}, 2: {"a": tied, "b": tied}}
    )
    result = ckptio.export(url, tmp_path / "out.pt", key="all", average_last=2)
    assert result.warnings == [
        "'all/b' is tied to 'all/a', but not in step 1. Both get the average of 'all/a'."
    ]
    assert_same(read(tmp_path / "out.pt"), dict.fromkeys("ab", torch.full((2,), 2.0)))


def save_and_export_on_one_rank(url, destination):
    rank = dist.get_rank()
    save_history(url, {step: {"own": torch.full((2,), step + 10.0 * rank)} for step in (1, 3)})
    norm = torch.nn.BatchNorm1d(1)
    with ckptio.Checkpointer(f"{url}-buffers", {"model": norm}, background=False) as ckpt:
        for step in (1, 3):
            norm.running_mean.fill_(step + 10 * rank)
            ckpt.save(step)
    if rank == 1:  # Rank 0 waits in the barrier meanwhile.
        ckptio.export(url, destination, key="all", average_last=2)
    dist.barrier()


def test_one_rank_exports_alone_and_each_ranks_values_are_averaged_apart(tmp_path):
    url = tmp_path / "run"
    run(2, save_and_export_on_one_rank, url, tmp_path / "out.pt")
    assert_same(read(tmp_path / "out.pt"), {"own": {0: torch.full((2,), 2.0), 1: torch.full((2,), 12.0)}})
    assert_same(exported(url, tmp_path / "one", average_last=2, rank=1), {"own": torch.full((2,), 12.0)})
    for name in ("out.pt", "out.safetensors"):
        for rank, mean in [(None, 2), (1, 12)]:
            weights = exported(
                f"{url}-buffers", tmp_path / f"{rank}-{name}", "model", average_last=2, rank=rank
            )
            assert weights["running_mean"].item() == mean


@pytest.mark.parametrize("name", DESTINATIONS)
def test_checkpoints_that_differ_are_not_averaged(tmp_path, name):
    newest = {"w": torch.ones(2, 3), "other": torch.ones(1)}
    for index, (older, complaint) in enumerate(
        [
            (newest | {"w": torch.ones(3, 2)}, r"'all/w': .* \(2, 3\) in step 2 .* \(3, 2\) in step 1"),
            (newest | {"w": torch.ones(2, 3, dtype=torch.int32)}, "only one of them has .* 'all/w'"),
            (newest | {"gone": torch.ones(1)}, "only one of them has .* 'all/gone'"),
            ({"other": torch.ones(1)}, "only one of them has .* 'all/w'"),
        ]
    ):
        url = save_history(tmp_path / f"run{index}", {1: older, 2: newest})
        with pytest.raises(ckptio.StateMismatchError, match=complaint):
            ckptio.export(url, tmp_path / name, average_last=2)
        assert not (tmp_path / name).exists()
        ckptio.export(url, tmp_path / f"part{index}" / name, average_last=2, key="all/other")


def test_an_average_has_the_dtype_of_the_newest(tmp_path):
    states = {1: {"w": mixed(1)["float32"]}, 2: {"w": mixed(2)["bfloat16"]}}
    url = save_history(tmp_path / "run", states)
    assert_same(exported(url, tmp_path / "out", average_last=2), expected(list(states.values())))


@pytest.mark.parametrize(("method", "file"), [("get", "index.json"), ("open", ".data")])
@pytest.mark.parametrize("name", DESTINATIONS)
def test_a_checkpoint_that_is_pruned_meanwhile_ends_an_average(tmp_path, monkeypatch, name, method, file):
    url, original, pending = tmp_path / "run", getattr(PosixBackend, method), [3]
    with ckptio.Checkpointer(url, {"w": torch.ones(1 << 16)}, background=False, keep_last=2) as job:
        job.save(1)
        job.save(2)
        job.wait()

        def late(backend, path, *arguments):
            if path.startswith("step-00000001") and file in path and pending:
                job.save(pending.pop())
                job.wait()  # For retention.
            return original(backend, path, *arguments)

        monkeypatch.setattr(PosixBackend, method, late)
        with pytest.raises(ckptio.NotFoundError, match=r"step 1 .* was deleted while it was being read"):
            ckptio.export(url, tmp_path / name, average_last=2)
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        *(({"average_last": count}, "whole number, 1 or more") for count in (0, -1, 1.5, True, "all")),
        *(({"dtype": dtype}, "floating-point type") for dtype in ("int8", torch.int32, "", "fp8")),
        ({"format": "onnx"}, "one of safetensors, torch, zarr"),
        ({"rank": -1}, "0 or more"),
        ({"step": -1}, "0 or more"),
        ({"key": 3}, "a name"),
        ({"shard_size": 0}, "above zero"),
        ({"overwrite": "no"}, "True or False"),
        ({"destination": None}, "The destination is wrong"),
        ({"destination_storage_options": "key"}, "The destination is wrong"),
    ],
)
def test_a_wrong_argument_is_named_before_anything_is_read(tmp_path, options, complaint):
    with pytest.raises(ckptio.ConfigError, match=complaint):
        ckptio.export(tmp_path / "run", **{"destination": tmp_path / "out", **options})
    assert list(tmp_path.iterdir()) == []


def test_the_docstring_gives_each_argument():
    described = re.findall(r"^    (\w+):", inspect.getdoc(ckptio.export), re.MULTILINE)
    assert set(inspect.signature(ckptio.export).parameters) <= set(described)


def test_both_ends_may_be_s3(tmp_path, s3_url):
    states = {step: mixed(step) | {"large": torch.arange(9_000_000.0) * step} for step in (1, 2)}
    url = save_history(f"{s3_url}/run", states)
    mean = expected(list(states.values()), torch.bfloat16)
    storage, folder = fsspec.url_to_fs(s3_url, skip_instance_cache=True)
    for name in NAMES.values():
        with pytest.raises(ckptio.ConfigError, match="too large"):
            ckptio.export(url, f"{s3_url}/refused/{name}", dtype="fp16")
        assert storage.find(f"{folder}/refused") == []
        ckptio.export(url, f"{s3_url}/{name}", key="all", average_last=2, dtype="bf16")
        storage.get(f"{folder}/{name}", str(tmp_path / name), recursive=True)
        assert_same(read(tmp_path / name), mean)


def test_each_end_gets_its_own_storage_options(tmp_path, monkeypatch):
    from ckptio.store import run as module

    url, given, open_backend = f"memory://{tmp_path}/run", {}, module.open_backend
    save_run(url, {"w": torch.ones(1)})

    def noting(url, storage_options, timeout):
        given[Path(url).name] = storage_options
        return open_backend(url, None, timeout)

    monkeypatch.setattr(module, "open_backend", noting)
    mine, other = {"token": "mine"}, {"token": "other"}
    ckptio.export(url, f"memory://{tmp_path}/same", storage_options=mine)
    ckptio.export(url, tmp_path / "elsewhere", storage_options=mine)
    ckptio.export(url, f"memory://{tmp_path}/own", storage_options=mine, destination_storage_options=other)
    assert given == {"run": mine, "same": mine, "elsewhere": {}, "own": other}


@pytest.mark.parametrize("name", DESTINATIONS)
def test_the_call_is_harmless_to_its_process(tmp_path, monkeypatch, capfd, caplog, name):
    def settings():
        random_states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return random_states, torch.serialization.get_crc32_options(), list(warnings.filters)

    def noting(*arguments):
        during.append(settings())
        return write(*arguments)

    states = {step: mixed(step) for step in (1, 2)}
    url = save_history(tmp_path / "run", {step: state | {"epoch": step} for step, state in states.items()})
    during, write = [], SaveRecorder.write
    monkeypatch.setattr(SaveRecorder, "write", noting)
    capfd.readouterr()
    caplog.clear()
    before, threads = settings(), set(threading.enumerate())
    with torch.inference_mode(), torch.device("meta"), torch.autocast("cpu"):
        ckptio.export(url, tmp_path / name, key="all", average_last=2, dtype="fp16")
    assert bool(during) == name.endswith(".pt")
    assert all(each == before for each in [*during, settings()])
    assert set(threading.enumerate()) <= threads
    assert capfd.readouterr() == ("", "") and caplog.text == ""
    if name != "folder":
        assert_same(read(tmp_path / name)["float32"], expected(list(states.values()), torch.half)["float32"])


def threads_that_torch_adds(url, destination):
    """The most threads at once that are not Python's, beyond those from before the export."""

    def foreign_threads():
        return len(list(Path("/proc/self/task").iterdir())) - threading.active_count()

    def counting(*arguments):
        round_into_place(*arguments)
        counts.append(foreign_threads())

    torch.set_num_threads(32)
    counts, round_into_place = [], conversion._round_into_place
    conversion._round_into_place = counting
    before = foreign_threads()
    ckptio.export(url, destination, dtype="bf16", average_last=2)
    return max(counts) - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_export_starts_no_team_of_torchs_threads(tmp_path):
    url = save_history(tmp_path / "run", {key: {"w": torch.ones(1 << 20)} for key in [1, 2]})
    assert run(1, threads_that_torch_adds, url, tmp_path / "out")[0] < 16


def test_a_block_at_the_edge_of_two_windows_is_read_once(tmp_path, monkeypatch):
    def counting(backend, path, start, stop):
        sizes.append(stop - start)
        return original(backend, path, start, stop)

    tensors = {"small": torch.ones(100), "large": torch.arange(3e6)}
    url, sizes, original = save_history(tmp_path / "run", {1: tensors}), [], PosixBackend.open
    monkeypatch.setattr(files, "WINDOW", 3 << 20)
    monkeypatch.setattr(PosixBackend, "open", counting)
    assert_same(exported(url, tmp_path / "out.safetensors"), tensors)
    assert 12_000_400 <= sum(sizes) < 12_001_000


def test_a_torch_with_another_writer_gives_the_same_tensors(tmp_path, monkeypatch):
    assert unchecked_save._works()
    monkeypatch.setattr(unchecked_save, "_works", lambda: False)
    assert_same(exported(save_history(tmp_path / "run", {1: mixed(1)}), tmp_path / "out.pt"), mixed(1))


def test_the_call_needs_no_torch_without_these_options(tmp_path):
    url = save_run(tmp_path / "run", {"w": torch.ones(1)})
    code = "import sys, ckptio; ckptio.export(*sys.argv[1:]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, url, tmp_path / "out"], check=True)


@pytest.mark.exhaustive(but=["out.safetensors"])
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("out.safetensors", 2),
        *(pytest.param(name, 12, marks=pytest.mark.slow) for name in NAMES.values()),
    ],
)
def test_memory_grows_neither_with_a_tensor_nor_with_the_checkpoints(tmp_path, name, count):
    state = {"large": torch.ones(1).expand(80 << 20)}
    url = save_history(tmp_path / "run", dict.fromkeys(range(1, count + 1), state), incremental=True)
    words = ["export", url, tmp_path / name, "--average-last", count, "--dtype", "float64"]
    assert run(1, peak_growth, words)[0] < state["large"].nbytes


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_model(tmp_path):
    state = {f"w{index}": torch.full((1,), index / 3).expand(3 << 20) for index in range(80)}
    url = save_history(tmp_path / "run", {1: state, 2: state}, incremental=True)
    words = ["export", url, tmp_path / "out", "--average-last", 2, "--dtype", "bf16", "--shard-size", "60MB"]
    assert run(1, peak_growth, words)[0] < 450 << 20  # Under half of one checkpoint.
