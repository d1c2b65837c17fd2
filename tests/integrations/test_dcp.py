import os
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import ckptio
from ckptio.integrations.dcp import Reader, Writer
from ckptio.integrations.dcp.storage import known_heads
from ckptio.operating.rollback import roll_back
from ckptio.store.run import Run
from harness.ranks import CONTEXT, Died, outcomes, run
from tests.integrations import manual, resume_checks

CONTEXT.set_forkserver_preload([__name__, "torch._dynamo"])
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

FULL = torch.arange(35.0).view(5, 7)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def mesh(*shape):
    return init_device_mesh("cpu", shape or (dist.get_world_size(),))


def net():
    return nn.Sequential(nn.Linear(5, 7), nn.Dropout(0.2), nn.Linear(7, 3))


class App:
    """The `Stateful` wrapper of torch's tutorials."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model = fully_shard(net(), mesh=mesh()) if dist.is_initialized() else net()
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.step = 0
        torch.manual_seed(seed + 1 + (dist.get_rank() if dist.is_initialized() else 0))

    def train(self):
        self.model(torch.rand(4, 5)).square().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step, "random": torch.get_rng_state()}

    def load_state_dict(self, state):
        set_state_dict(
            self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        self.step = state["step"]
        torch.set_rng_state(state["random"])

    def whole(self):
        state = self.state_dict()
        found = [dict(state["model"]), state["optimizer"]["state"], self.step]
        return torch.utils._pytree.tree_map_only(DTensor, DTensor.full_tensor, found)


def recipe(url, seed, die_at=None, save=dcp.save):
    app = App(seed)
    if ckptio.list_checkpoints(url):
        dcp.load({"app": app}, storage_reader=Reader(url))
    start, pending, side = app.step, None, dist.new_group()
    while app.step < 8:
        app.train()
        if app.step % 3 == 0:
            if save is dcp.async_save and pending:
                pending.result()
            pending = save({"app": app}, storage_writer=Writer(url, step=app.step), process_group=side)
        if app.step in (die_at, 8) and save is dcp.async_save:
            pending.result()
        if app.step == die_at:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
    return start, app.whole()


@pytest.mark.parametrize("save", [dcp.save, dcp.async_save], ids=["save", "async_save"])
def test_a_killed_run_ends_like_an_uninterrupted_one(tmp_path, save):
    expected = run(2, recipe, tmp_path / "whole", 0, save=save)[0][1]
    assert Died(-signal.SIGKILL) in outcomes(2, recipe, tmp_path / "run", 0, die_at=5, save=save)
    for start, found in run(2, recipe, tmp_path / "run", 1, save=save):
        assert start == 3
        assert_equal(found, expected)
    assert [info.step for info in ckptio.list_checkpoints(tmp_path / "run")] == [3, 6]


def save_app(url):
    app = App(0)
    app.train()
    dcp.save({"app": app}, checkpoint_id=url, storage_writer=Writer())
    return app.whole()


def load_app(url):
    app = App(1)
    dcp.load({"app": app}, checkpoint_id=url, storage_reader=Reader())
    return app.whole()


@pytest.mark.parametrize("world", [1, 3])
def test_a_save_on_two_ranks_loads_bit_equal_on_another_layout(tmp_path, world):
    expected = run(2, save_app, tmp_path)[0]
    for found in run(world, load_app, tmp_path):
        assert_equal(found, expected)
    assert_equal(ckptio.load(tmp_path)["app"]["model"], expected[0])


def test_straight_to_s3(s3_url):
    expected = run(2, save_app, s3_url)[0]
    assert_equal(run(3, load_app, s3_url)[2], expected)


def across_placements(url):
    grid = mesh(2, 2)
    saved = {
        "w": distribute_tensor(FULL, grid, [Replicate(), Shard(0)]),
        "few": distribute_tensor(FULL[:1], mesh(), [Shard(0)]),
    }
    writer = Writer(url)
    dcp.save(saved, storage_writer=writer)
    assert writer.info.size == (35 + 7) * 4
    loaded = {
        "w": distribute_tensor(torch.zeros(5, 7).double(), grid, [Shard(1), Shard(0)]),
        "few": torch.zeros(1, 7),
    }
    dcp.load(loaded, storage_reader=Reader(url))
    assert_equal([loaded["w"].full_tensor(), loaded["few"]], [FULL.double(), FULL[:1]])


def with_untrue_replicas(url):
    own = FULL + dist.get_rank()
    dcp.save({"w": DTensor.from_local(own, mesh(), [Replicate()])}, storage_writer=Writer(url))
    loaded = {"w": DTensor.from_local(torch.zeros_like(own), mesh(), [Replicate()])}
    dcp.load(loaded, storage_reader=Reader(url))
    assert_equal(loaded["w"].to_local(), own)


def test_each_rank_gets_its_own_replica_of_a_dtensor_back(tmp_path):
    run(2, with_untrue_replicas, tmp_path)


def test_replicas_are_stored_once_and_any_placement_loads(tmp_path):
    run(4, across_placements, tmp_path)


VALUES = {
    "list": [FULL, {"lr": 0.1}, [FULL + 1]],
    "odd/key.#": {"none": None, "bytes": b"\0", "tuple": (1, 2.5), "empty": [], "nan": float("inf")},
    "scalar": torch.tensor(3),
    "nothing": torch.zeros(0, 2),
    "strided": FULL.T.bfloat16(),
    "text": "é",
}


def test_values_come_back_as_from_torchs_own_storage(tmp_path):
    dcp.save(VALUES, storage_writer=Writer(tmp_path / "ours"))
    dcp.save(VALUES, checkpoint_id=tmp_path / "theirs")
    found = []
    for reader in (Reader(tmp_path / "ours"), dcp.FileSystemReader(tmp_path / "theirs")):
        found.append({})
        dcp.state_dict_loader._load_state_dict(
            found[-1], reader, no_dist=True, planner=_EmptyStateDictLoadPlanner()
        )
    ours, theirs = (dict(sorted(dcp._nested_dict.flatten_state_dict(state)[0].items())) for state in found)
    assert repr(ours) == repr(theirs)
    assert type(found[0]["list"]) is list


def test_arrays_come_back_as_arrays(tmp_path):
    random_state = np.random.RandomState(3).get_state()
    dcp.save({"array": np.arange(3), "random": random_state}, storage_writer=Writer(tmp_path))
    loaded = {"array": np.zeros(3), "random": None}
    dcp.load(loaded, storage_reader=Reader(tmp_path))
    assert type(loaded["array"]) is type(loaded["random"][1]) is np.ndarray
    np.testing.assert_equal(loaded, {"array": np.arange(3), "random": random_state})


def test_a_dict_is_one_value_for_a_planner_that_does_not_flatten(tmp_path):
    state = {"settings": {"a": 1, "t": FULL}, "w": FULL}
    dcp.save(state, storage_writer=Writer(tmp_path), planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
    loaded = {"settings": None, "w": torch.zeros(5, 7)}
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    dcp.load(loaded, storage_reader=Reader(tmp_path), planner=planner)
    assert_equal(loaded, state)


def test_dcp_and_the_checkpointer_read_each_other(tmp_path):
    first, second, third = net(), net(), net()
    with ckptio.Checkpointer(tmp_path, {"model": first, "epoch": 4}, background=False) as ckpt:
        ckpt.save(10)
    state = {"model": second, "epoch": 0}
    dcp.load(state, storage_reader=Reader(tmp_path))
    assert state["epoch"] == 4
    dcp.save(state, storage_writer=Writer(tmp_path))
    ckptio.load(tmp_path, {"model": third}, step=11)
    assert_equal(third.state_dict(), first.state_dict())


def by_rank(url, load):
    rank = dist.get_rank()
    state = {
        "position": 10 + rank,
        "noise": FULL + rank,
        "same": FULL,
        f"stage{rank % 2}": {"w": FULL * (rank % 2)},
    }
    if not load:
        return dcp.save(state, storage_writer=Writer(url)) and None
    state = {"position": 0, "noise": torch.zeros(5, 7), "stage1": {"w": torch.zeros(5, 7)}}
    dcp.load(state, storage_reader=Reader(url))
    return state


def test_values_that_differ_by_rank_are_not_merged(tmp_path):
    run(2, by_rank, tmp_path, False)
    expected = [{"position": 10 + rank, "noise": FULL + rank, "stage1": {"w": FULL}} for rank in (0, 1)]
    assert_equal(run(2, by_rank, tmp_path, True), expected)
    assert_equal(run(3, by_rank, tmp_path, True), expected[:1] * 3)


class Halving(dcp.DefaultSavePlanner):
    """Has its own say in each step: it converts tensors, and drops a key from the global plan."""

    def transform_object(self, item, value):
        return value / 2 if isinstance(value, torch.Tensor) else super().transform_object(item, value)

    def create_global_plan(self, plans):
        for plan in plans:
            plan.items[:] = [item for item in plan.items if item.index.fqn != "dropped"]
        return super().create_global_plan(plans)


class Doubling(dcp.DefaultLoadPlanner):
    def commit_tensor(self, item, tensor):
        tensor *= 2


def with_planners(url):
    state = {"a": {"w": distribute_tensor(FULL, mesh(), [Shard(0)]), "n": 3}, "dropped": FULL}
    dcp.save(state, storage_writer=Writer(url), planner=Halving())
    assert_equal(ckptio.load(url), {"a.w": FULL / 2, "a.n": 3})
    loaded = {"a": {"w": torch.zeros(5, 7), "n": 0}}
    dcp.load(loaded, storage_reader=Reader(url), planner=Doubling())
    assert_equal(loaded, {"a": {"w": FULL, "n": 3}})


def test_custom_planners_are_followed(tmp_path):
    run(2, with_planners, tmp_path)


def with_cached_plans(url):
    for step in range(4):
        state = {"w": distribute_tensor(FULL + step, mesh(), [Shard(0)]), "step": step}
        if step == 3 and dist.get_rank() == 1:
            state["late"] = FULL
        dcp.save(state, storage_writer=Writer(url), planner=dcp.DefaultSavePlanner(enable_plan_caching=True))


def test_cached_plans_save_new_values(tmp_path):
    run(2, with_cached_plans, tmp_path)
    assert_equal(ckptio.load(tmp_path, step=2), {"w": FULL + 2, "step": 2})
    assert_equal(ckptio.load(tmp_path), {"w": FULL + 3, "step": 3, "late": FULL})


def test_cached_plans_that_torch_does_not_show_are_refused(tmp_path):
    changed, blank = SavePlan([], storage_data=0), SavePlan([], usable=False)
    with pytest.raises(ckptio.ConfigError, match="enable_plan_caching=False"):
        Writer(tmp_path).prepare_global_plan([changed, blank])


def in_a_subgroup(url):
    group = dist.new_group([1, 2])
    if dist.get_rank():
        dcp.save({f"w{dist.get_rank()}": FULL}, storage_writer=Writer(url / "pair"), process_group=group)
    else:
        dcp.save({"w0": FULL}, storage_writer=Writer(url / "alone"), no_dist=True)


def test_only_the_ranks_of_the_process_group_take_part(tmp_path):
    run(3, in_a_subgroup, tmp_path)
    assert_equal(ckptio.load(tmp_path / "pair"), {"w1": FULL, "w2": FULL})
    assert_equal(ckptio.load(tmp_path / "alone"), {"w0": FULL})


def failure(call):
    with pytest.raises(CheckpointException) as raised:
        call()
    return [error for error, _ in raised.value.failures.values()]


def damaged(url):
    for step in (1, 2):
        state = {"w": distribute_tensor(FULL * step, mesh(), [Shard(0)]), "step": step}
        dcp.save(state, storage_writer=Writer(url, step=step))
    if dist.get_rank() == 0:
        (file,) = Path(url).glob("step-00000002-*/rank-00001-*")
        file.write_bytes(b"\1" + file.read_bytes()[1:])
    dist.barrier()
    errors = failure(lambda: dcp.load(state, storage_reader=Reader(url, step=2)))
    assert [type(error) for error in errors] == [ckptio.CorruptError] * 2
    dcp.load(state, storage_reader=(reader := Reader(url)))
    assert_equal([state["w"].full_tensor(), state["step"], reader.info.step], [FULL, 1, 1])


def test_a_flipped_bit_makes_all_ranks_fall_back_together(tmp_path):
    run(2, damaged, tmp_path)


def unstorable(url, planner):
    state = {"w": FULL} | ({"thing": {"inner": nn.ReLU()}} if dist.get_rank() else {})
    errors = failure(lambda: dcp.save(state, storage_writer=Writer(url), planner=planner()))
    return [str(error) for error in errors]


@pytest.mark.parametrize("planner", [dcp.DefaultSavePlanner, Halving])
def test_code_is_refused_on_every_rank_and_nothing_is_committed(tmp_path, planner):
    messages = run(2, unstorable, tmp_path, planner)[0]
    assert len(messages) == 2
    assert all("inner" in message and "checkpoints hold no code" in message for message in messages)
    assert ckptio.list_checkpoints(tmp_path) == []


def test_retention_spares_the_run_of_a_job_that_forgot_to_load(tmp_path):
    def save(*steps):
        for step in steps:
            dcp.save({"step": step}, storage_writer=Writer(tmp_path, step=step, keep_last=2))
        return [info.step for info in ckptio.list_checkpoints(tmp_path)]

    assert save(70, 80, 90) == [80, 90]
    assert save(1, 2, 3) == [80, 90, 2, 3]


def test_a_rollback_abandons_the_later_commits_even_if_they_were_pruned(tmp_path):
    for step in (10, 11, 12, 13):
        dcp.save({"step": step}, storage_writer=Writer(tmp_path, step=step, keep_last=1, keep_every=10))
    assert [info.step for info in ckptio.list_checkpoints(tmp_path)] == [10, 13]
    dcp.save({"step": 11}, storage_writer=Writer(tmp_path, step=11))
    assert Run(tmp_path).commit(5).abandoned == [2, 3, 4]


@pytest.mark.parametrize("has_saved", [True, False])
def test_a_running_job_does_not_undo_a_rollback(tmp_path, has_saved):
    def save(step):
        dcp.save({"step": step}, storage_writer=Writer(tmp_path, step=step))

    def load():
        state = {"step": None}
        dcp.load(state, storage_reader=Reader(tmp_path))
        return state["step"]

    for step in (1, 2, 3):
        save(step)
    if not has_saved:
        known_heads.clear()  # As in a job that has just been restarted.
        assert load() == 3
    roll_back(Run(tmp_path), 1)
    with pytest.raises(CheckpointException, match="was rolled back to step 1 after this job had started"):
        save(4)
    assert load() == 1
    save(2)
    assert [info.step for info in ckptio.list_checkpoints(tmp_path) if not info.abandoned] == [1, 2]


def test_a_dataclass_is_refused_since_dcp_has_no_live_object_to_restore_it_into(tmp_path):
    with pytest.raises(CheckpointException, match="Progress"):
        dcp.save({"progress": Progress(3)}, storage_writer=Writer(tmp_path))
    assert not ckptio.list_checkpoints(tmp_path)


@dataclass
class Progress:
    step: int


def uncoordinated(url):
    with pytest.raises(ckptio.ConfigError, match="use_collectives=False"):
        dcp.save({"w": FULL}, storage_writer=Writer(url), use_collectives=False)
    errors = failure(lambda: dcp.save({"w": FULL}, storage_writer=Writer(url, step=dist.get_rank())))
    assert "different steps" in str(errors[0])


def test_bad_use_is_named(tmp_path):
    run(2, uncoordinated, tmp_path)
    assert "holds no checkpoint" in str(
        failure(lambda: dcp.load({"w": FULL}, storage_reader=Reader(tmp_path)))[0]
    )
    with pytest.raises(ckptio.ConfigError, match="Did you mean 'keep_last'"):
        Writer(tmp_path, keep_lats=1)
    with pytest.raises(ckptio.ConfigError, match="no use for 'save_interval'"):
        Writer(tmp_path, save_interval=1)


def example(folder, seed, epochs):
    [source], app = manual.examples("dcp", folder), App(seed)
    manual.execute(source, state={"app": app}, train_step=app.train, steps=4 * epochs)
    return [parameter.full_tensor().detach() for parameter in app.model.parameters()]


def test_the_manuals_example(tmp_path):
    manual.check_example(2, example, tmp_path, [4, 6, 8])


def test_check_resume_refuses_the_writer_and_leaves_the_run_alone(tmp_path):
    run(2, example, tmp_path / "job", 0, 1)
    ended = resume_checks.launch_check(example, tmp_path)
    assert ended.returncode == 1, ended.stdout + ended.stderr
    assert "cannot check a script that saves with dcp.save" in ended.stderr


def cached_plans_out_of_reach(url):
    class Renamed(dcp.DefaultSavePlanner):
        def finish_plan(self, plan):
            finished = super().finish_plan(plan)
            del self._cached_plans_key
            return finished

    dcp.save({"w": FULL}, storage_writer=Writer(url), planner=Renamed(enable_plan_caching=True))
    with pytest.raises(CheckpointException, match="enable_plan_caching is not supported"):
        dcp.save({"w": FULL}, storage_writer=Writer(url), planner=Renamed(enable_plan_caching=True))


def test_without_a_private_name_only_plan_caching_is_refused(tmp_path):
    run(1, cached_plans_out_of_reach, tmp_path)


def test_lists_and_dicts_are_nested_as_they_were(tmp_path):
    state = {"a": [FULL, {"b": [[FULL + 1], FULL + 2], "c": 3}], "d": {"e": FULL}}
    dcp.save(state, storage_writer=Writer(tmp_path))
    assert_equal(ckptio.load(tmp_path), state)
