"""Every kind of parallelism saves, and loads under every other."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.parallel import DistributedDataParallel as DDP

import ckptio
from ckptio.backends.posix import PosixBackend
from harness.ranks import outcomes, run
from tests.support.training import assert_same, build, data_files, gather, join, rank, train

LAYOUTS = [
    ("plain", 1),
    ("ddp", 2),
    ("fsdp2", 3),
    ("fsdp1", 2),
    ("tp", 2),
    ("pipeline", 2),
    ("hsdp", 4),
    ("fsdp1-flat", 3),
    ("fsdp2+tp", 4),
    ("zero", 2),
    ("fsdp1-hybrid", 4),
    ("pipeline", 4),
]


def _save(layout, url):
    state = build(layout)
    train(state, range(2))
    with ckptio.Checkpointer(url, state, background=False) as checkpointer:
        checkpointer.save(2)
    saved = gather(state)
    train(state, range(2, 4))
    return saved, gather(state)


def _load_each(layout, urls, own):
    found = []
    for url in urls:
        state = build(layout)
        with ckptio.Checkpointer(url, state, background=False) as checkpointer:
            assert checkpointer.resume() == 2
        loaded = gather(state)
        train(state, range(2, 4 if url == own else 3))
        found.append((loaded, gather(state) if url == own else None))
    return found


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For each layout: its run, what it held when it saved, and what it held two steps later."""
    found = {}
    for layout, world in LAYOUTS:
        url = tmp_path_factory.mktemp("layout")
        results = run(world, _save, layout, url, nodes=2 if world == 4 else 1)
        found[layout, world] = (url, *map(join, zip(*results, strict=True)))
    return found


@pytest.mark.exhaustive(but=["plain", "ddp", "fsdp2-3", "fsdp1-2", "zero", "tp", "pipeline-2"])
@pytest.mark.parametrize(("layout", "world"), LAYOUTS)
def test_a_layout_loads_every_other_and_continues_its_own_exactly(saved, layout, world):
    results = run(world, _load_each, layout, [url for url, _, _ in saved.values()], saved[layout, world][0])
    for at, (source, (_, at_save, later)) in enumerate(saved.items()):
        assert_same(join(result[at][0] for result in results), at_save, str(source))
        if source == (layout, world):
            assert_same(join(result[at][1] for result in results), later)


def test_replicas_are_written_once_and_the_whole_loads_without_ranks(saved):
    for source, (url, at_save, _) in saved.items():
        expected = sum(value.nbytes for value in at_save.values() if isinstance(value, torch.Tensor))
        assert sum(file.stat().st_size for file in data_files(url)) == expected, source
        whole = ckptio.load(url)
        moments = whole["optimizer"]["state"]
        found = whole["model"] | {f"{n}:{k}": v for n, values in moments.items() for k, v in values.items()}
        assert_same(found, {name: value for name, value in at_save.items() if name != "lr"}, str(source))


def _manifests_read(layout, url):
    state, read, get = build(layout), set(), PosixBackend.get
    PosixBackend.get = lambda self, path, limit: (read.add(path), get(self, path, limit))[1]
    with ckptio.Checkpointer(url, state, background=False) as checkpointer:
        if not checkpointer.resume():
            train(state, range(2))
            checkpointer.save(2)
    return sum("/node-" in path for path in read)


@pytest.mark.parametrize("layout", ["fsdp1", "zero"])
def test_a_rank_with_optimizer_state_of_its_own_does_not_read_every_manifest(url, layout):
    """It needs its own, the first, and a neighbour's for a step count that they share."""
    run(4, _manifests_read, layout, url, nodes=4)
    assert max(run(4, _manifests_read, layout, url, nodes=4)) < 4


def test_each_node_writes_one_manifest(saved):
    assert len(list(saved["hsdp", 4][0].glob("step-*/node-*"))) == 2


PLACEMENTS = [
    (Shard(0), Shard(0)),
    (Shard(1), Shard(0)),
    (Replicate(), Shard(2)),
    (Replicate(), Replicate()),
    (_StridedShard(0, split_factor=2), Shard(0)),
    (_StridedShard(1, split_factor=3), Replicate()),
]


def _reshard(url):
    mesh = init_device_mesh("cpu", (2, 2))
    wholes = [torch.arange(n * 12 * 3.0).view(n, 12, 3) for n in (8, 4, 0)]

    def spread(placements, tensors):
        return [distribute_tensor(tensor, mesh, placements, src_data_rank=None) for tensor in tensors]

    state = {str(at): spread(placements, wholes) for at, placements in enumerate(PLACEMENTS)}
    with ckptio.Checkpointer(url, state, background=False) as checkpointer:
        checkpointer.save(1)
    for placements in PLACEMENTS:
        into = {key: spread(placements, map(torch.zeros_like, wholes)) for key in state}
        ckptio.load(url, into)
        for tensors in into.values():
            for actual, expected in zip(tensors, spread(placements, wholes), strict=True):
                assert torch.equal(actual.to_local(), expected.to_local()), placements
    assert_same(ckptio.load(url), dict.fromkeys(state, wholes))


def test_dtensors_move_between_any_placements(url):
    run(4, _reshard, url)


def _save_rows(url):
    whole = torch.arange(16 << 20, dtype=torch.int32).view(4096, 4096)
    with ckptio.Checkpointer(url, {"w": whole}, background=False) as checkpointer:
        checkpointer.save(1)


def _load_rows(url):
    read, original = [], PosixBackend.open
    PosixBackend.open = lambda self, path, start, stop: (
        read.append(stop - start) or original(self, path, start, stop)
    )
    mesh = init_device_mesh("cpu", (4,))
    part = DTensor.from_local(torch.zeros(1024, 4096, dtype=torch.int32), mesh, [Shard(0)])
    ckptio.load(url, {"w": part})
    assert torch.equal(
        part.to_local().view(-1), torch.arange(4 << 20, dtype=torch.int32) + rank() * (4 << 20)
    )
    return sum(read)


def test_a_rank_reads_only_its_own_range(url):
    run(1, _save_rows, url)
    assert run(4, _load_rows, url) == [16 << 20] * 4


def _differing(url, saving, skip=()):
    torch.manual_seed(rank())
    model = DDP(torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)))
    state = {"model": model, "same": torch.zeros(5), "own": torch.zeros(5), "note": {"all": 0, "mine": 0}}
    with ckptio.Checkpointer(url, state, background=False) as checkpointer:
        if saving:
            checkpointer.save(1)  # All equal so far, so this plan must not be reused.
            model(torch.randn(4, 3))
            state["same"] += 1
            state["own"] += rank() + 1
            state["note"] = {"all": 7, "mine": rank()}
            checkpointer.save(2)
        else:
            checkpointer.resume(skip=skip)
    return {**state, "model": model.module.state_dict()}


def test_values_that_differ_by_rank_are_kept_by_rank(url):
    saved = run(2, _differing, url, True)
    assert not torch.equal(saved[0]["model"]["1.running_mean"], saved[1]["model"]["1.running_mean"])
    assert_same(run(2, _differing, url, False), saved)

    whole = ckptio.load(url)
    assert_same(whole["own"], ckptio.ByRank({0: torch.ones(5), 1: torch.full((5,), 2.0)}))
    assert_same(whole["note"], {"all": 7, "mine": ckptio.ByRank({0: 0, 1: 1})})
    assert_same(whole["same"], torch.ones(5))

    for error in outcomes(3, _differing, url, False):
        assert isinstance(error, ckptio.StateMismatchError) and "skip=['own']" in str(error)
    for found in run(3, _differing, url, False, ["own", "note"]):
        assert_same(found["model"], saved[0]["model"])  # Running statistics follow rank 0, as in DDP.


def _stages_with_one_name(url, saving):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    weight = DTensor.from_local(torch.full((2,), float(rank() * saving)), mesh["dp"], [Shard(0)])
    with ckptio.Checkpointer(url, {"weight": weight}, background=False) as checkpointer:
        checkpointer.save(1) if saving else checkpointer.resume()
    return weight.to_local().tolist()


def test_stages_that_use_one_name_for_different_tensors_are_not_merged(url):
    assert run(4, _stages_with_one_name, url, True) == run(4, _stages_with_one_name, url, False)


def _unsound(url, fault):
    mesh = init_device_mesh("cpu", (2,))
    state = {"w": DTensor.from_local(torch.ones(2), mesh, [Partial() if fault == "partial" else Shard(0)])}
    with ckptio.Checkpointer(
        url, {} if fault == "absent" and rank() else state, background=False
    ) as checkpointer:
        checkpointer.save(1)


@pytest.mark.parametrize(("fault", "words"), [("partial", "Redistribute"), ("absent", "do not add up")])
def test_shards_that_make_no_whole_tensor_are_refused(url, fault, words):
    for error in outcomes(2, _unsound, url, fault):
        assert isinstance(error, ckptio.CheckpointError) and words in str(error) and "'w'" in str(error)
    assert ckptio.list_checkpoints(url) == []


def _subgroups(url):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    state = {"team": torch.tensor(rank() % 2), "rank": rank()}
    with ckptio.Checkpointer(
        url / str(rank() % 2), state, process_group=groups[rank() % 2], background=False
    ) as c:
        c.save(1)
        state.update(rank=None)
        c.resume()
    return state["rank"]


def test_process_groups_keep_separate_runs(url):
    assert run(4, _subgroups, url) == [0, 1, 2, 3]
    assert ckptio.load(url / "1")["rank"] == {0: 1, 1: 3}


def _rank_zero_loads_alone(url):
    found = ckptio.load(url, {"model": build("plain")["model"]}) if rank() == 0 else None
    dist.barrier()
    return found and dict(found["model"].state_dict())


def _build_plain_then(function, url):
    build("plain") if rank() else None
    return function(url)


def test_one_rank_may_load_an_unsharded_model_by_itself(saved):
    url, at_save, _ = saved["fsdp2", 3]
    weights = run(2, _build_plain_then, _rank_zero_loads_alone, url)[0]
    assert_same(weights, {name: at_save[name] for name in weights})


def _ddp_on_three(url, stop, options):
    torch.manual_seed(0)
    model = DDP(torch.nn.Sequential(*(torch.nn.Linear(150, 150) for _ in range(4))), **options)
    optimizer = torch.optim.Adam(model.parameters())
    with ckptio.Checkpointer(url, {"model": model, "optimizer": optimizer}, background=False) as checkpointer:
        for step in range(checkpointer.resume(), stop):
            optimizer.zero_grad()
            batch = torch.randn(4, 150, generator=torch.Generator().manual_seed(10 * step + rank()))
            model(batch).square().mean().backward()
            optimizer.step()
        checkpointer.save(stop)
    return model.state_dict()


@pytest.mark.exhaustive(but=["{}"])
@pytest.mark.parametrize(
    "options",
    [{}, {"bucket_cap_mb": 0.1, "gradient_as_bucket_view": True}, {"find_unused_parameters": True}],
    ids=str,
)
def test_ddp_on_three_ranks_continues_exactly(url, options):
    """With three terms, a sum depends on their order, and so on where DDP has put a gradient in its buckets."""
    expected = run(3, _ddp_on_three, url / "whole", 5, options)
    for stop in (0, 1, 1, 2, 4):
        run(3, _ddp_on_three, url / "cut", stop, options)
    assert_same(run(3, _ddp_on_three, url / "cut", 5, options), expected)
    assert_same(run(2, _ddp_on_three, url / "cut", 5, options), expected[:2])
