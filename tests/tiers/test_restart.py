"""A restart takes the newest whole save from the nodes, trains at once, and commits it behind."""

import itertools
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import ckptio
from ckptio import events
from ckptio.cli import main
from ckptio.errors import AlreadyExistsError, StateMismatchError, StorageError
from ckptio.integrations.dcp import Writer
from ckptio.loading import broadcast
from harness import nodes
from harness.ranks import host_of, run
from tests.support.gates import gated
from tests.support.training import assert_same, build, eventually, gather, join, rank, steps, train
from tests.tiers.support import (
    THREE,
    TWO,
    Script,
    assert_nothing_is_left,
    barrier,
    crash,
    disk_of,
    lose,
    on_hosts,
    restart,
    set_gate,
    values_at,
)

ONE = ("a",)
slow = pytest.mark.slow


def assert_verifies(url):
    assert main(["verify", str(url)]) == 0


# Other nodes and other ranks


def _train_and_crash(url, layout, options):
    state = build(layout)
    ckpt = ckptio.Checkpointer(gated(url), state, memory_interval=1, **options)
    set_gate(url, "hold")
    for step in (1, 2):
        train(state, [step])
        ckpt.maybe_save(step).result()
    return gather(state)


def _resume_training(url, layout):
    broadcast.WORTH_FROM = 1
    state = build(layout)
    with ckptio.Checkpointer(gated(url), state) as ckpt:
        assert ckpt.resume() == 2 and "storage" not in ckpt.resumed.source
        set_gate(url, "hold", is_closed=False)
    return gather(state)


def _load(url):
    state = build("plain")
    ckptio.load(url, state)
    return gather(state)


@pytest.mark.parametrize(
    ("layout", "sizes", "lost", "new_sizes", "new_hosts", "options"),
    [
        ("fsdp2", [1, 1, 1], "a", [1, 1], "cb", {}),
        ("ddp", [2, 1], "b", [1, 2], "xa", {}),
        pytest.param("fsdp2", [1, 1, 1], "b", [1, 1, 1, 1], "xcay", {"format": "zarr"}, marks=slow),
        pytest.param("fsdp2", [1, 1, 1], "c", [1, 1, 1], "abc", {"compression": "zstd"}, marks=slow),
        pytest.param("ddp", [1, 2], "a", [2], "b", {"incremental": True}, marks=slow),
    ],
)
def test_a_lost_node_costs_no_bit(url, layout, sizes, lost, new_sizes, new_hosts, options):
    saved = join(run(sum(sizes), _train_and_crash, url, layout, options, nodes=sizes, hosts="abc"))
    lose(url, lost)
    assert_same(
        join(run(sum(new_sizes), _resume_training, url, layout, nodes=new_sizes, hosts=new_hosts)), saved
    )
    assert steps(url) == [2]
    assert_same(run(1, _load, url), [saved])
    assert_verifies(url)
    assert_nothing_is_left(url)


# The commit behind


def _crash_during_a_milestone(url):
    script = Script(url, memory_interval=1)
    set_gate(url, "hold")
    script.save(2)
    script.snapshots(3)


def _train_before_the_commit(url, *, dies=False):
    script = Script(url, memory_interval=1)
    step = script.resume()
    assert script.resume() == step
    script.snapshots(step + 1, step + 2)
    assert steps(url) == []
    if not dies:
        script.close()
        committed = [event.step for event in script.events if isinstance(event, events.SaveCommitted)]
        assert rank() or committed == steps(url)
    return step


def test_the_restart_trains_at_once_and_commits_behind(url):
    on_hosts(TWO, _crash_during_a_milestone, url)
    lose(url, "a")
    assert on_hosts(TWO, _train_before_the_commit, url) == 3
    assert steps(url) == [2, 3]
    assert ckptio.load(url, step=2)["step"] == 2
    assert_verifies(url)
    assert_nothing_is_left(url)


def test_of_two_dead_jobs_the_later_is_resumed_and_the_earlier_ones_milestone_is_kept(url):
    on_hosts(ONE, _crash_during_a_milestone, url)
    assert on_hosts(ONE, _train_before_the_commit, url, dies=True) == 3
    assert on_hosts(ONE, restart, url) == (5, "memory")
    assert steps(url) == [2, 5]
    assert_nothing_is_left(url)


def _resume_and_die(url):
    return Script(url, disk=True).resume()


@slow
def test_a_restart_that_dies_before_its_commit_loses_nothing(url):
    on_hosts(TWO, crash, url, disk=True)
    lose(url, "b")
    assert on_hosts(TWO, _resume_and_die, url) == 3
    nodes.kill_everything(url)
    assert on_hosts(TWO, restart, url, disk=True) == (3, "local disk and another node")
    assert steps(url) == [3]


def _meet_an_outage(url, then):
    script = Script(url, disk=True, save_interval=1_000_000)
    set_gate(url, "fail")
    script.open_gate()
    assert script.resume() == 3
    with pytest.raises(StorageError, match="Step 3"):
        script.ckpt.wait()
    assert script.resume() == 3
    set_gate(url, "fail", is_closed=False)
    if then == "train":
        later_steps = itertools.count(4)
        committed = eventually(lambda: script.maybe_save(next(later_steps))).result().step
    else:
        committed = script.resume(3)
    script.close()
    return committed


@pytest.mark.parametrize("then", ["train", pytest.param("go back", marks=slow)])
def test_an_outage_during_the_commit_is_made_up_for(url, then):
    on_hosts(ONE, crash, url, disk=True)
    nodes.kill_everything(url)
    committed = on_hosts(ONE, _meet_an_outage, url, then)
    assert steps(url) == [committed]
    assert not list(disk_of(url, "a").iterdir())


def _end_after_an_outage(url):
    script = Script(url, disk=True)
    assert script.resume() == 3
    script.snapshots(4)
    (url.parent / "fail").write_text("00000003")
    script.close()


def test_a_snapshot_of_the_restart_stands_in_for_a_commit_that_fails(url):
    on_hosts(ONE, crash, url, disk=True)
    on_hosts(ONE, _end_after_an_outage, url)
    assert steps(url) == [4]
    assert_nothing_is_left(url)


def _only_read(url, wanted):
    set_gate(url, "deny")
    script = Script(url, disk=True)
    script.open_gate()
    first = script.resume(wanted)
    script.ckpt.wait()
    assert script.resume(wanted) == first
    script.close()
    assert any("is left to the last job's agents" in warning for warning in script.warnings)
    set_gate(url, "deny", is_closed=False)
    return first


def test_a_script_that_may_not_write_resumes_and_leaves_the_snapshot(url):
    on_hosts(ONE, crash, url, disk=True, committed=[1])
    nodes.kill_everything(url)
    assert [on_hosts(ONE, _only_read, url, wanted) for wanted in (None, 1, 2)] == [3, 1, 2]
    assert on_hosts(ONE, restart, url, disk=True) == (3, "local disk")
    assert steps(url) == [1, 3]


# Other scripts on the same hosts


def _evaluate_one_entry(url):
    state = {"step": 0}
    with ckptio.Checkpointer(gated(url), state, local_dir=disk_of(url, host_of())) as ckpt:
        return ckpt.resume(skip=["values"])


def test_a_script_on_one_of_the_hosts_spares_the_parts_that_it_cannot_use(url):
    on_hosts(THREE, crash, url, disk=True, committed=[1])
    lose(url, "a")
    assert on_hosts(("b",), _evaluate_one_entry, url) == 1
    assert on_hosts(THREE, restart, url, disk=True) == (3, "memory and another node")


def _outlive_a_job(url):
    job = Script(url, disk=True)
    job.save(1).result()
    job.snapshots(2)
    reader = Script(url, disk=True)
    assert reader.resume() == 1
    nodes.kill_everything(url)
    reader.close()


def test_a_script_beside_a_living_job_neither_takes_nor_deletes_its_snapshots(url):
    on_hosts(ONE, _outlive_a_job, url)
    assert on_hosts(ONE, restart, url, disk=True) == (2, "local disk")


def _be_overtaken(url):
    late = Script(url, disk=True)
    first = Script(url, disk=True)
    assert first.resume() == 3
    first.open_gate()
    first.save(4).result()
    first.close()
    assert late.resume() == 4
    late.close()


def test_a_resume_takes_what_was_committed_since_its_checkpointer_was_built(url):
    on_hosts(ONE, crash, url, disk=True)
    on_hosts(ONE, _be_overtaken, url)
    assert steps(url) == [3, 4]


def _commit_side_by_side(url):
    scripts = [Script(url, disk=True) for _ in range(2)]
    assert [script.resume() for script in scripts] == [3, 3]
    for script in scripts:
        script.close()


@slow
def test_two_scripts_that_resume_one_snapshot_commit_it_once(url):
    on_hosts(ONE, crash, url, disk=True)
    nodes.kill_everything(url)
    on_hosts(ONE, _commit_side_by_side, url)
    assert steps(url) == [3]
    assert_verifies(url)


def test_a_snapshot_is_served_to_no_other_run(url):
    on_hosts(ONE, crash, url, disk=True)
    eventually((url.parent / "writing").exists)  # The rescue then stands still.
    copy = shutil.copytree(url, url.parent / "elsewhere" / "run")
    assert on_hosts(ONE, restart, copy, local_dir=disk_of(url, "a")) == (0, None)
    shutil.rmtree(url)
    assert on_hosts(ONE, restart, url, disk=True) == (0, None)
    assert steps(url) == []
    assert_nothing_is_left(url)


# Other ways to start


def _go_back(url, wanted):
    script = Script(url, disk=True, memory_interval=1)
    script.open_gate()
    assert script.resume(wanted) == wanted
    set_gate(url, "hold")
    script.snapshots(10)


@pytest.mark.parametrize(("wanted", "committed"), [pytest.param(1, [1, 3], marks=slow), (2, [1, 2, 3])])
def test_a_restart_can_go_back_to_a_step(url, wanted, committed):
    on_hosts(ONE, crash, url, disk=True, committed=[1])
    nodes.kill_everything(url)
    on_hosts(ONE, _go_back, url, wanted)
    assert steps(url) == committed
    assert on_hosts(ONE, restart, url, disk=True).step == 10


def _resume_in_mid_run(url):
    script = Script(url, disk=True, memory_interval=1)
    script.save(1).result()
    script.snapshots(2, 3)
    assert script.resume() == 3 and script.ckpt.resumed.source == "memory"
    script.snapshots(4, 5)
    assert script.resume(1) == 1
    set_gate(url, "hold")
    script.snapshots(2)


@slow
def test_a_resume_in_mid_run_takes_later_snapshots_out_of_every_tier(url):
    on_hosts(TWO, _resume_in_mid_run, url)
    nodes.kill_everything(url)
    lose(url, "a")
    assert on_hosts(TWO, restart, url, disk=True).step == 2
    assert sorted(steps(url)) == [1, 2, 3]


def _start_otherwise(url, how):
    if how == "autoresume off":
        with pytest.raises(AlreadyExistsError):
            Script(url, disk=True, autoresume=False)
        return
    if how == "dcp":
        dcp.save({"values": values_at(4)}, storage_writer=Writer(url, step=4))
        return
    script = Script(url, background=how != "blocking")
    script.open_gate()
    if how == "blocking":
        assert script.resume() == 3
    script.save(4).result()
    script.close()


@slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("how", ["no resume", "blocking", "dcp"])
def test_any_job_that_saves_commits_the_snapshot_first(url, how):
    on_hosts(ONE, crash, url)
    on_hosts(ONE, _start_otherwise, url, how)
    assert steps(url) == [3, 4]
    assert_nothing_is_left(url)


@slow
def test_a_snapshot_counts_as_a_checkpoint_for_autoresume_and_load_path(url):
    base = url.parent / "base"
    with ckptio.Checkpointer(base, {"values": values_at(7), "step": 7}, background=False) as ckpt:
        ckpt.save(7)
    on_hosts(ONE, crash, url, disk=True, snapshots=[8], load_path=str(base))
    nodes.kill_everything(url)
    on_hosts(ONE, _start_otherwise, url, "autoresume off")
    assert on_hosts(ONE, restart, url, disk=True, load_path=str(base)) == (8, "local disk")


def _edited_script(url, lr, **options):
    model = nn.Linear(2, 2)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=lr), "count": 0}
    return state, ckptio.Checkpointer(gated(url), state, memory_interval=1, **options)


def _crash_before_the_edit(url):
    state, ckpt = _edited_script(url, 0.1)
    set_gate(url, "hold")
    state["count"] = 5
    ckpt.maybe_save(1).result()


def _restart_after_the_edit(url):
    _, ckpt = _edited_script(url, 0.2)
    with ckpt, pytest.raises(StateMismatchError, match="hyperparameters"):
        ckpt.resume()
    state, ckpt = _edited_script(url, 0.2, hyperparameters="script")
    with ckpt:
        assert ckpt.resume(skip=["count"]) == 1
        set_gate(url, "hold", is_closed=False)
    return state["count"], state["optimizer"].param_groups[0]["lr"]


@slow
def test_an_edited_script_meets_the_same_rules_as_with_a_checkpoint(url):
    on_hosts(ONE, _crash_before_the_edit, url)
    assert on_hosts(ONE, _restart_after_the_edit, url) == (0, 0.2)
    assert ckptio.load(url)["count"] == 5


def _diverge(url, is_restart):
    model = nn.Linear(2, 2)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}
    ckpt = ckptio.Checkpointer(gated(url), state, local_dir=disk_of(url, host_of()))
    set_gate(url, "hold", is_closed=not is_restart)
    if is_restart:
        with ckpt:
            return ckpt.resume(), bool(model.weight.isfinite().all())
    ckpt.save(1, durable=False).result()
    if rank() == 1:
        model.weight.data.fill_(float("nan"))
    ckpt.save(2, durable=False).result()
    barrier()


@slow
def test_the_snapshot_from_before_a_divergence_is_resumed(url):
    on_hosts(TWO, _diverge, url, is_restart=False)
    nodes.kill_everything(url)
    lose(url, "b")
    assert on_hosts(TWO, _diverge, url, is_restart=True) == (1, True)
    assert steps(url) == [1, 2]


def _resumes_with_no_write_at_all(url):
    script = Script(url)
    step = script.resume()
    set_gate(url, "hold-small", is_closed=False)
    script.snapshots(step + 1)
    assert not script.warnings
    script.close()
    return step


def test_a_restart_writes_not_even_its_mark_before_it_trains(url):
    on_hosts(TWO, crash, url)
    (url.parent / "hold-small").touch()
    assert on_hosts(TWO, _resumes_with_no_write_at_all, url) == 3
    assert steps(url) == [3]
