"""A running job's replicas: who holds them, when a snapshot is acknowledged, and what memory and faults do to them."""

import random
import threading
from collections import Counter
from concurrent import futures
from unittest import mock

import psutil
import pytest
import torch

from ckptio.agent.client import AgentClient
from ckptio.distributed.link import Link, LinkError
from ckptio.errors import CoordinationError
from ckptio.saving import partners, slots
from ckptio.saving.buffer_pool import BufferPool
from ckptio.saving.partners import partners_of, senders_to
from ckptio.saving.slots import Budget, Slots
from harness import nodes
from tests.support.training import eventually, own_agent, rank, steps
from tests.tiers.support import (
    LENGTH,
    THREE,
    TWO,
    Script,
    assert_nothing_is_left,
    barrier,
    crash,
    lose,
    on_hosts,
    part_files,
    restart,
    set_gate,
)

PART = 4 * LENGTH


def replica_buffers():
    """How many this rank has, and how many its agent has."""
    return [len(nodes.buffers(process, nodes.REPLICA)) for process in (psutil.Process(), own_agent())]


@pytest.mark.parametrize("seed", range(30))
def test_partners_are_on_other_nodes_and_share_the_load(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 5) for _ in range(rng.randint(2, 6))]
    ranks = rng.sample(range(sum(sizes)), sum(sizes))
    layout = [[ranks.pop() for _ in range(size)] for size in sizes]
    node_of = {each: node for node, members in enumerate(layout) for each in members}
    replicas = rng.randrange(len(layout))

    pairs = []
    for node, members in enumerate(layout):
        load = Counter()
        for place, sender in enumerate(members):
            holders = partners_of(layout, node, place, replicas)
            assert len({node_of[holder] for holder in holders} - {node}) == len(holders) == replicas
            pairs += [(sender, holder) for holder in holders]
            load.update(holders)
        for holder in load:
            counts = [load[each] for each in layout[node_of[holder]]]
            assert max(counts) - min(counts) <= 1
    expected = [
        (sender, holder)
        for holder, node in node_of.items()
        for sender in senders_to(layout, node, holder, replicas)
    ]
    assert sorted(pairs) == sorted(expected)


@pytest.mark.parametrize(
    ("room", "budget"),
    [(7, (3, 2)), (6, (2, 2)), (5, (3, 1)), (4, (2, 1)), (3, (2, 0)), (2, (2, 0)), (1, (1, 0)), (0, (0, 0))],
)
def test_the_ladder_of_budgets(room, budget):
    ladder = Slots(Budget(buffers=2, replicas=2), lambda: None)
    assert ladder.budget_for(10, [10, 10], 10 * room + 9, has_gpus=False) == budget


def hold_calls(owner, name):
    """Make a method of this rank wait while the returned event is clear. The other one is set by each call."""
    partners._LINK_PATIENCE = 120
    may_go, was_called = threading.Event(), threading.Event()
    may_go.set()
    method = getattr(owner, name)

    def held(*args, **kwargs):
        was_called.set()
        may_go.wait()
        return method(*args, **kwargs)

    setattr(owner, name, held)
    return may_go, was_called


def _acknowledge(url):
    may_send, is_sending = hold_calls(Link, "send")
    script = Script(url, disk=True, memory_interval=1)
    if rank() == 1:
        may_send.clear()
    future = script.maybe_save(1)
    is_sending.wait()
    assert not futures.wait([future], 0.2).done
    barrier()
    may_send.set()
    assert future.result().source == "memory"
    assert [len(part_files(url, host)) for host in TWO] == [2, 2]
    assert replica_buffers() == [1, 1]

    script.snapshots(2, 3, 4, 5)
    assert replica_buffers() == [2, 2]
    assert len(nodes.buffers(psutil.Process(), nodes.STAGING)) == 2
    assert not script.warnings
    script.close()
    assert not nodes.buffers(psutil.Process(), nodes.REPLICA)


def test_a_future_completes_only_when_replicas_and_files_exist(url):
    on_hosts(TWO, _acknowledge, url)
    assert steps(url) == []
    assert_nothing_is_left(url)


def _without_replicas(url, durable, **options):
    script = Script(url, **options)
    script.save(1, durable=durable).result()
    script.ckpt.wait()
    held = replica_buffers()
    script.close()
    return held


@pytest.mark.slow
@pytest.mark.parametrize(
    ("durable", "options", "held"),
    [(False, {}, 1), (False, {"replicas": 0}, 0), (True, {}, 0), (True, {"replicas": 3}, 1)],
)
def test_replicas_are_on_in_a_job_that_keeps_snapshots(url, durable, options, held):
    assert on_hosts(TWO, _without_replicas, url, durable, **options) == [held, held]


def test_two_replicas_survive_two_lost_nodes(url):
    on_hosts(THREE, crash, url, replicas=2)
    lose(url, "a")
    lose(url, "c")
    assert on_hosts(("x", "b", "y"), restart, url) == (3, "memory and another node")
    assert steps(url) == [3]


def _run_out_of_memory(url):
    spare = [100 * PART]
    slots.spare_memory = lambda: spare[0]
    script = Script(url, memory_interval=1)
    script.snapshots(1, 2)
    assert replica_buffers() == [2, 2]

    if rank() == 1:
        spare[0] = 0
    script.state["more"] = torch.full([LENGTH // 2], float(rank()))
    script.snapshots(3)
    eventually(lambda: replica_buffers() == [0, 0])
    if rank() == 0:
        (warning,) = script.warnings
        assert "The node of rank 1" in warning and "0 replicas, not 1" in warning
    script.close()


def test_replicas_go_on_all_nodes_when_one_is_short_of_memory(url):
    on_hosts(TWO, _run_out_of_memory, url)


def _restart_beside_the_dead(url, dead_agents, spare):
    BufferPool.prepare = lambda *args: None  # What it takes would count as room.
    slots.spare_memory = lambda: spare if living(dead_agents) else 100 * PART
    script = Script(url, memory_interval=1)
    assert script.resume() == 3
    future = script.maybe_save(4)
    assert (future is None) == (spare < PART)
    if future:
        future.result()
    assert replica_buffers() == [0, 0]

    script.open_gate()
    script.ckpt.wait()
    script.ckpt._job._recovery._freeing.join()
    script.maybe_save(5).result()
    assert replica_buffers() == [1, 1]
    script.close()


def living(pids):
    return [
        pid for pid in pids if psutil.pid_exists(pid) and nodes.buffers(psutil.Process(pid), nodes.STAGING)
    ]


@pytest.mark.parametrize("spare", [3 * PART, pytest.param(0, marks=pytest.mark.slow)])
def test_memory_is_counted_again_when_the_dead_jobs_is_free(url, spare):
    on_hosts(TWO, crash, url)
    on_hosts(TWO, _restart_beside_the_dead, url, [agent.pid for agent in nodes.agents(url)], spare)


def _overwrite_beside_a_write(url):
    script = Script(url, memory_interval=1)
    set_gate(url, "hold")
    script.save(1)
    script.snapshots(2)

    send = Link.send
    Link.send = lambda link, *args: (link.close(), send(link, *args))
    for step in (3, 4, 5):
        with pytest.raises(CoordinationError, match=f"Step {step} is only in each node's own memory"):
            script.snapshots(step)


def test_the_acknowledged_snapshot_outlasts_later_ones_that_fail(url):
    on_hosts(TWO, _overwrite_beside_a_write, url)
    lose(url, "b")
    assert on_hosts(TWO, restart, url).step == 2
    assert steps(url) == [2]


def _crash_with_an_unsent_snapshot(url):
    script = Script(url, memory_interval=1)
    set_gate(url, "hold")
    script.snapshots(1)
    with mock.patch.object(partners.Partners, "swap", side_effect=CoordinationError("No link.")):
        assert script.save(2, durable=False).exception()


def _resume_and_die(url):
    return Script(url, memory_interval=1).resume()


def test_the_acknowledged_snapshot_outlasts_a_restart_from_one_with_no_replicas(url):
    on_hosts(TWO, _crash_with_an_unsent_snapshot, url)
    assert on_hosts(TWO, _resume_and_die, url) == 2
    lose(url, "a")
    assert on_hosts(TWO, restart, url).step == 1
    assert steps(url) == [1]
    eventually(lambda: not nodes.agents(url))  # The second job's mark may stay until a later job saves.


def _cut_link_once(url):
    script = Script(url, memory_interval=1)
    script.snapshots(1)
    receive = Link.receive
    if rank() == 1:
        Link.receive = lambda link, *args: (link.close(), receive(link, *args))
    assert isinstance(script.maybe_save(2).exception(), CoordinationError)
    Link.receive = receive
    set_gate(url, "hold")
    script.maybe_save(3).result()
    assert rank() or any("Step 2 is only" in warning for warning in script.warnings)


@pytest.mark.slow
def test_a_link_that_was_cut_is_made_anew(url):
    on_hosts(THREE, _cut_link_once, url)
    lose(url, "a")
    assert on_hosts(THREE, restart, url).step == 3


def _train_through_a_stall(url, stalled, **options):
    may_go, _ = hold_calls(*stalled)
    script = Script(url, memory_interval=1, save_interval=10, **options)
    script.maybe_save(1).result()
    if rank() == 1:
        may_go.clear()
    stuck = script.maybe_save(2)
    taken = {step: future for step in range(3, 31) if (future := script.maybe_save(step))}
    assert [taken[step].result().step for step in (10, 20, 30)] == [10, 20, 30]
    assert len(taken) < 15 and not stuck.done()

    barrier()
    may_go.set()
    stuck.result()
    script.ckpt.wait()
    assert all(future.done() for future in taken.values())
    script.maybe_save(31).result()
    script.close()


@pytest.mark.parametrize(
    ("stalled", "options"),
    [
        ((Link, "send"), {}),
        pytest.param((AgentClient, "kept"), {"disk": True, "replicas": 0}, marks=pytest.mark.slow),
    ],
    ids=["link", "disk"],
)
def test_a_stalled_tier_holds_up_neither_training_nor_the_saves_to_storage(url, stalled, options):
    on_hosts(TWO, _train_through_a_stall, url, stalled, **options)
    assert steps(url) == [10, 20, 30]


def refuse_links():
    def refuse(world, name, peer, *args):
        raise LinkError(f"Rank {world.rank} could not connect to rank {peer}.")

    Link.connect = refuse


def _crash_unconnected(url):
    refuse_links()
    script = Script(url, memory_interval=1)
    set_gate(url, "hold")
    script.snapshots(1, 2, 3)
    assert sum("no replicas" in warning for warning in script.warnings) == (rank() == 0)


def _restart_unconnected(url):
    refuse_links()
    script = Script(url, replicas=1)
    script.open_gate()
    assert script.resume() == 3
    with pytest.raises(CoordinationError, match="could not connect"):
        script.snapshots(4)
    script.close()


def test_nodes_that_cannot_connect_have_no_replicas_and_restart_through_the_storage(url):
    on_hosts(TWO, _crash_unconnected, url)
    on_hosts(TWO[::-1], _restart_unconnected, url)
    assert steps(url) == [3]
