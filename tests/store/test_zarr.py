"""`format: zarr`, as zarr-python and tensorstore see it."""

import random
from itertools import pairwise
from math import prod

import numpy as np
import pytest
import tensorstore
import torch
import zarr
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import ckptio
from ckptio.backends.posix import PosixBackend
from ckptio.format import records
from ckptio.format.dtypes import ITEM_SIZE
from ckptio.format.names import Attempt
from ckptio.format.records import Copy, Index, Table
from ckptio.format.regions import flat_regions, slices, split, whole
from ckptio.format.zarr import data_type, node_paths
from ckptio.store.commit import Lineage, PendingCommit, commit
from ckptio.store.run import Run
from ckptio.store.write.manifests import publish_manifest
from ckptio.store.write.placement import Share, pieces_of
from ckptio.store.write.sections import WritePlan, write_sections
from ckptio.store.writers import zarr_grid
from ckptio.store.writers.zarr import zarr_arrays
from ckptio.tensors.flatten import DTYPES
from ckptio.tensors.shards import Sharded
from harness.ranks import Died, outcomes, run
from tests.store.runs import files, job, opened, problems, save, size_on_disk, weights
from tests.support.training import assert_same, bits, build, die, gather, join, rank, train


def root(url):
    return url / opened(url).commit.attempt / "arrays"


def read(folder, index=...):
    """What both libraries make of an array."""
    ours = np.asarray(zarr.open_array(folder, mode="r")[index])
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(folder)}}
    theirs = tensorstore.open(spec, read=True).result()[index].read().result()
    assert (ours.shape, ours.dtype, ours.tobytes()) == (theirs.shape, theirs.dtype, theirs.tobytes())
    return ours


def test_every_dtype_opens_and_slices(url):
    noise = torch.randint(256, (5, 3 * 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    state = {name: noise.clone().view(dtype) for name, dtype in DTYPES.items()} | {"bool": noise > 99}
    with job(url, state, format="zarr") as checkpointer:
        save(checkpointer, 1)
    for name, tensor in state.items():
        expected = np.frombuffer(bits(tensor), data_type(name)).reshape(tensor.shape)
        assert read(root(url) / name).dtype == expected.dtype
        assert read(root(url) / name, np.s_[1:4, 1:]).tobytes() == expected[1:4, 1:].tobytes(), name
        assert zarr.open_array(root(url) / name).attrs["dtype"] == name
    assert_same(ckptio.load(url), state)


def test_scalars_empty_strided_and_tied_tensors(url):
    tied = weights(0, 6, 4)
    state = {
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
        "t": weights(1, 5, 9).t(),
        "a": tied,
        "b": tied,
    }
    with job(url, state, format="zarr") as checkpointer:
        save(checkpointer, 1)
    for name, tensor in state.items():
        assert_same(read(root(url) / name), tensor.numpy())
    loaded = ckptio.load(url)
    assert_same(loaded, state)
    assert loaded["a"] is loaded["b"]


NAMES = [
    *("", ".", "..", "a/b", "a%2Fb", "a\\b", "\0", "a\n", " ", "zarr.json", "ZARR.json", "c.0", ".zattrs"),
    *(
        "__x",
        "x.__lock",
        "é",
        "e\u0301",
        "权重",
        "[*?]",
        "Case",
        "case",
        "x" * 300,
        "x" * 301,
        0,
        "0.",
        (1, "/"),
    ),
]


def test_any_name_is_an_array_of_its_own(url):
    inner = {name: torch.tensor([number]) for number, name in enumerate(NAMES)}
    deep = {"leaf": torch.tensor([-1])}
    for _ in range(12):
        deep = {"y" * 110: deep}
    state = {"model": inner, "deep": deep}
    with job(url, state, format="zarr") as checkpointer:
        save(checkpointer, 1)
    members = zarr.open_group(root(url), mode="r").members(max_depth=None)
    arrays = {path: node for path, node in members if isinstance(node, zarr.Array)}
    assert {node.attrs["name"] for node in arrays.values()} == set(opened(url).tensors)
    assert sorted(read(root(url) / path).item() for path in arrays) == list(range(-1, len(NAMES)))
    assert len({path.lower() for path in arrays}) == len(arrays)
    assert_same(ckptio.load(url), state)


def _empty_shards(url):
    mesh = init_device_mesh("cpu", (2,))
    state = {f"{rows}x{columns}": torch.ones(rows, columns) for rows, columns in [(0, 4), (4, 0), (1, 4)]}
    with job(url, {k: distribute_tensor(v, mesh, [Shard(0)]) for k, v in state.items()}, format="zarr") as c:
        c.save(1)


def test_sharded_tensors_with_empty_shards_have_chunks_larger_than_zero(url):
    run(2, _empty_shards, url)
    collected = dict(zarr.open_group(next(url.glob("step-*/arrays")), mode="r").arrays())
    assert {name: (array.chunks, array[:].sum()) for name, array in collected.items()} == {
        "0x4": ((1, 4), 0),
        "4x0": ((4, 1), 0),
        "1x4": ((1, 4), 4),
    }


def test_no_array_lies_inside_another():
    paths = node_paths(["a", "a/b", "c/d", "c", "model/h.0.attn.weight"])
    assert not any(other.startswith(f"{path}/") for path in paths for other in paths)
    assert paths[-1] == "model/h.0.attn.weight"


def test_each_folder_is_synced_after_its_last_file_and_before_the_manifest(url, monkeypatch):
    unsynced, real = set(), {name: getattr(PosixBackend, name) for name in ("write", "sync", "create")}

    def write(self, path, *rest):
        real["write"](self, path, *rest)
        unsynced.add(path.rpartition("/")[0])

    def create(self, path, data):
        assert not unsynced
        return real["create"](self, path, data)

    monkeypatch.setattr(PosixBackend, "write", write)
    monkeypatch.setattr(PosixBackend, "sync", lambda self, folders: unsynced.difference_update(folders))
    monkeypatch.setattr(PosixBackend, "create", create)
    monkeypatch.setattr("os.fsync", lambda fd: None)
    with job(url, {"model": [torch.ones(1) for _ in range(150)]}, format="zarr") as checkpointer:
        assert save(checkpointer, 1).step == 1


def _train_and_save(layout, url):
    state = build(layout)
    train(state, range(2))
    with job(url, state, format="zarr") as checkpointer:
        checkpointer.save(2)
    fresh = build(layout)
    ckptio.load(url, fresh)
    assert_same(gather(fresh), saved := gather(state))
    return saved


@pytest.mark.exhaustive(but=["fsdp1-flat"])
@pytest.mark.parametrize(("layout", "world"), [("fsdp1-flat", 3), ("fsdp2+tp", 4)])
def test_real_parallel_layouts_give_whole_arrays(url, layout, world):
    saved = join(run(world, _train_and_save, layout, url, nodes=2 if world == 4 else 1))
    del saved["lr"]
    for name, tensor in saved.items():
        path = f"optimizer/state/{name.replace(':', '/')}" if ":" in name else f"model/{name}"
        assert_same(read(root(url) / path), tensor.numpy(), name)
    assert problems(url) == []


def _tiling(draw, region, depth):
    """Cuts at random, in any dimension."""
    dims = [dim for dim, size in enumerate(region[1]) if size > 1]
    if not depth or not dims:
        return [region]
    dim, (offset, shape) = draw.choice(dims), region
    number = draw.randrange(1, shape[dim])
    halves = [
        ((*offset[:dim], offset[dim] + start, *offset[dim + 1 :]), (*shape[:dim], size, *shape[dim + 1 :]))
        for start, size in ((0, number), (number, shape[dim] - number))
    ]
    return [part for half in halves for part in _tiling(draw, half, depth - draw.randint(1, depth))]


class _Bytes(bytearray):
    def view(self, start, stop, room):
        room[:] = self[start:stop]
        return room


@pytest.mark.parametrize("chunk_size", [16, 96, 1 << 20])
def test_any_tiling_by_any_ranks_gives_the_right_array(url, monkeypatch, chunk_size):
    monkeypatch.setattr(zarr_grid, "BLOCK", chunk_size)
    monkeypatch.setattr(zarr_grid, "CHUNK_SIZE", 2 * chunk_size)
    monkeypatch.setattr("os.fsync", lambda fd: None)
    draw, table, arrays = random.Random(chunk_size), Table([], [], []), []
    streams, collected = [_Bytes() for _ in range(3)], [[], [], []]
    for tensor in range(40):
        shape = tuple(draw.randint(1, 7) for _ in range(draw.randint(1, 3)))
        array = (
            np.arange(1, prod(shape) + 1).astype(draw.choice(["uint8", "int16", "float64"])).reshape(shape)
        )
        cuts = sorted(draw.choices(range(array.size), k=2))
        flat = [region for _, region in _flat(shape, cuts)]
        regions = draw.choice([flat, split(whole(shape), 3), *[_tiling(draw, whole(shape), 3)] * 2])
        shards = [(draw.randrange(3), region) for region in regions]
        for owner, region in shards:
            collected[owner].append((tensor, region, len(streams[owner])))
            streams[owner] += array[slices(region, whole(shape))].tobytes()
        table.names.append(f"t{tensor}")
        table.layout.append(tensor)
        table.layouts.append([Copy(array.dtype.name, shape, shards)])
        arrays.append(array)

    store, attempt = Run(url), Attempt(1, "0" * 12, 1)
    placements = [
        zarr_arrays(Share(number, len(streams[number]), pieces_of(collected[number]), table))
        for number in range(3)
    ]
    sections = write_sections(
        store,
        str(attempt),
        [(WritePlan(number, placements[number], {}), streams[number]) for number in range(3)],
    )
    manifest = publish_manifest(store, str(attempt), 0, sections)
    pending_commit = PendingCommit(attempt, records.encode(Index([[0, 1, 2]], [], table)), 3, 0, {}, 0.0, 0.0)
    pending_commit.take_placement(placements[0])
    assert pending_commit.seams
    record = commit(store, pending_commit, [manifest], Lineage())
    # An agent may repeat it, from the manifest with the seams or from the one without.
    assert (
        commit(store, pending_commit, [manifest], Lineage())
        == commit(store, pending_commit, record.manifests, Lineage())
        == record
    )

    loaded = ckptio.load(url)
    for name, array in zip(table.names, arrays, strict=True):
        assert_same(read(root(url) / name), array, name)
        assert_same(loaded[name].numpy(), array, name)
    assert problems(url) == []
    stored = {str(path.relative_to(url)) for path in root(url).rglob("*") if path.is_file()}
    assert stored <= {file.path for file in files(opened(url))}, "every file has its checksums"


def _shards(shape, dim, cuts):
    return [
        (
            number,
            (
                (*[0] * dim, start, *[0] * (len(shape) - dim - 1)),
                (*shape[:dim], stop - start, *shape[dim + 1 :]),
            ),
        )
        for number, (start, stop) in enumerate(pairwise([0, *cuts, shape[dim]]))
    ]


def _flat(shape, cuts):
    runs = enumerate(pairwise([0, *cuts, prod(shape)]))
    return [(number, region) for number, (start, stop) in runs for region in flat_regions(shape, start, stop)]


@pytest.mark.parametrize(
    ("shape", "shards", "seam_share"),
    [
        ((50257, 768), _shards((50257, 768), 0, [25129]), 0),
        ((8192, 8192), _shards((8192, 8192), 1, [2048, 4096, 6144]), 0),
        ((50257, 768), _shards((50257, 768), 0, [12565, 25129, 37693]), 0.07),
        ((4096, 11009), _shards((4096, 11009), 1, [3670, 7339]), 0.07),
        ((50257, 768), _flat((50257, 768), [19298689]), 0.07),
    ],
)
def test_large_tensors_get_few_chunks_and_fewer_seams(shape, shards, seam_share):
    copy = Copy("float32", shape, shards)
    chunk = zarr_grid.choose_chunk(copy)
    assert 1 << 19 <= prod(chunk) * ITEM_SIZE[copy.dtype] <= 16 << 20
    seams = zarr_arrays(Share(0, 0, pieces_of([]), Table(["t"], [0], [[copy]]))).seams
    assert len(seams) * prod(chunk) <= seam_share * prod(shape)


def _uneven():
    """Shards that no grid fits, by rows and by columns, and a tensor that differs by rank."""
    state = {"own": torch.full((3,), rank())}
    for name, tensor, dim in (("rows", weights(0, 1501, 1001), 0), ("columns", weights(1, 2501, 1001), 1)):
        region = _shards(tuple(tensor.shape), dim, [10 + 333 * dim, 997])[rank()][1]
        part = tensor[slices(region, whole(tensor.shape))]
        state[name] = Sharded(tensor.dtype, tuple(tensor.shape), 0, (region,), (part,))
    return state


def _assert_uneven(url):
    assert_same(read(root(url) / "rows"), weights(0, 1501, 1001).numpy())
    assert_same(read(root(url) / "columns", np.s_[5:, 300:]), weights(1, 2501, 1001).numpy()[5:, 300:])
    for owner in range(3):
        assert read(root(url) / f"own/rank-{owner}").tolist() == [owner] * 3
    assert problems(url) == []


def _save_uneven(url, **options):
    with job(url, _uneven(), format="zarr", **options) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step)


def test_seams_are_checked_copied_and_pruned_like_other_files(url, tmp_path, cli):
    run(3, _save_uneven, url, keep_last=1)
    _assert_uneven(url)
    assert sorted(path.name for path in url.glob("step-*")) == [opened(url).commit.attempt]
    assert cli("ls", url, "--json").json[0]["written"] == sum(file.size for file in files(opened(url)))
    assert size_on_disk(url) < 1.5 * opened(url).commit.size
    cli("cp", url, tmp_path / "copy")
    _assert_uneven(tmp_path / "copy")
    seam = opened(url).rank(0).section.files[-1].path
    (url / seam).unlink()
    assert [p["file"] for p in cli("verify", url, "--json", code=4).json["checkpoints"][0]["problems"]] == [
        seam
    ]


def _die_between_seams(url):
    create, seams = PosixBackend.create, []

    def creating(self, path, data):
        if "/arrays/" in path and seams:
            die()
        created = create(self, path, data)
        seams.extend([path] * ("/arrays/" in path))
        return created

    PosixBackend.create, PosixBackend.threads = creating, 1
    with job(url, _uneven(), format="zarr", background=True) as checkpointer:
        checkpointer.save(1)


def test_the_agent_finishes_the_seams_of_a_rank_that_died(url):
    assert isinstance(outcomes(3, _die_between_seams, url)[0], Died)
    job(url, {}).close()  # Waits for the rescue.
    assert opened(url).commit.rescued
    _assert_uneven(url)


@pytest.mark.slow
def test_zarr_python_reads_a_checkpoint_in_a_bucket(s3_url):
    run(3, _save_uneven, s3_url)
    group = zarr.open_group(f"{s3_url}/{opened(s3_url).commit.attempt}/arrays", mode="r")
    assert_same(group["rows"][990:1010], weights(0, 1501, 1001).numpy()[990:1010])
    assert group["own/rank-2"].attrs["ranks"] == [2]
