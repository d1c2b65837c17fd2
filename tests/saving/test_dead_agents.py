"""An agent that dies or hangs is replaced, and a node that is late once costs one save."""

import os
import signal
import threading
import time

import pytest
import torch.distributed as dist

import ckptio
from ckptio import events
from ckptio.saving import node_agent
from harness.ranks import outcomes, run
from tests.support.gates import gated
from tests.support.outages import (
    EVERY,
    Loop,
    assert_holds_its_step,
    barrier,
    little_patience,
    open_gate,
    retry_quickly,
    shut_gate,
    slow,
)
from tests.support.training import eventually, own_agent, rank, steps


def _killed_during_a_save(url, victim, options):
    retry_quickly()
    with Loop(gated(url), save_interval=EVERY, **options) as loop:
        shut_gate(url, "hold")
        future = loop.go(to=EVERY)
        barrier()
        if rank() == victim:
            own_agent().kill()
        open_gate(url, "hold")
        assert isinstance(future.exception(), ckptio.CoordinationError)
        loop.go_until_committed()
    assert rank() or loop.was_warned("A new agent has taken its place")
    assert set(loop.steps_of(events.SaveCommitted)) <= set(loop.steps_of(events.SaveStaged))


@pytest.mark.parametrize(
    ("world", "nodes", "victim", "options"),
    [(2, 1, 0, {}), slow(1, 1, 0, {}), slow(4, 2, 2, {}), slow(2, 2, 1, {"memory_interval": 1})],
)
def test_a_killed_agent_costs_one_save_and_the_next_is_in_the_background(url, world, nodes, victim, options):
    run(world, _killed_during_a_save, url, victim, options, nodes=nodes)
    assert steps(url) == [assert_holds_its_step(url)] != [EVERY]


def _agent_hangs(url):
    retry_quickly()
    node_agent._SECONDS_FOR_AN_ANSWER = 1
    with Loop(gated(url), save_interval=EVERY) as loop:
        loop.go(to=EVERY).result()
        if rank() == 0:
            own_agent().suspend()
        barrier()
        loop.state["note"] = "more than a socket holds" * 100_000
        with little_patience():
            future = loop.go(to=2 * EVERY)
        assert isinstance(future.exception(), ckptio.CoordinationError)
        loop.go_until_committed()
    assert rank() or loop.was_warned("did not answer, and has been killed")
    assert loop.steps_of(events.SaveCommitted)[-1] in loop.steps_of(events.SaveStaged)


@pytest.mark.slow
@pytest.mark.parametrize(("world", "nodes"), [(2, 1), (2, 2)])
def test_a_hung_agent_is_replaced_long_before_timeout(url, world, nodes):
    run(world, _agent_hangs, url, nodes=nodes)
    assert assert_holds_its_step(url) > 2 * EVERY


def _agents_keep_dying(url, options):
    with Loop(gated(url), save_interval=EVERY, **options) as loop:
        shut_gate(url, "kill")
        loop.go(to=EVERY)
        loop.go_until_committed()
        blocking = loop.steps_of(events.SaveCommitted)[-1]
        open_gate(url, "kill")
        for _ in range(2):
            loop.checkpointer.save(loop.train()).result()
    staged = loop.steps_of(events.SaveStaged)
    assert blocking not in staged and loop.step in staged


@pytest.mark.slow
@pytest.mark.parametrize(("world", "options"), [(2, {}), (1, {"memory_interval": 1})], ids=str)
def test_if_each_write_kills_the_agent_a_blocking_save_gets_through(url, world, options):
    run(world, _agents_keep_dying, url, options, nodes=world)
    assert all(assert_holds_its_step(url, step) for step in steps(url))


# Missed deadlines

TIMEOUT = 4


def _pause_while(processes, condition):
    """On rank 0: stop them now, and let them go on from a thread."""

    def go_on():
        try:
            eventually(lambda: not condition())
        finally:
            for pid in processes:
                os.kill(pid, signal.SIGCONT)

    for pid in processes:
        os.kill(pid, signal.SIGSTOP)
    threading.Thread(target=go_on).start()


def _late_once(url, paused, background):
    retry_quickly()
    interval = "0.5s" if paused == "in a vote" else EVERY
    with Loop(url, save_interval=interval, background=background, timeout=TIMEOUT) as loop:
        loop.checkpointer.save(loop.train()).result()
        pids = [own_agent().pid if paused == "agent" else os.getpid()]
        dist.broadcast_object_list(pids, src=1)
        if rank() == 1 and paused != "agent":
            eventually((url.parent / "paused").exists)
        if rank() == 0:
            if paused == "in a vote":  # For several votes, while training would sit in a collective.
                until = time.monotonic() + 3 * TIMEOUT
                _pause_while(pids, lambda: time.monotonic() < until)
            else:
                _pause_while(pids, lambda: not loop.steps_of(events.SaveFailed))
            (url.parent / "paused").touch()
        if paused != "in a vote":
            assert isinstance(loop.go(to=EVERY).exception(), ckptio.CheckpointError)
        loop.go_until_committed()
    return loop.steps_of(events.SaveCommitted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("paused", "background"), [("rank", True), ("rank", False), ("agent", True), ("in a vote", True)]
)
def test_after_a_node_has_once_exceeded_timeout_the_next_save_works(url, paused, background):
    first, second = run(2, _late_once, url, paused, background, nodes=2)
    assert first == second == steps(url) and assert_holds_its_step(url) > 1


def _only_rank_0_saves(url):
    with Loop(url, save_interval=1, background=False, timeout=TIMEOUT) as loop:
        loop.go()
        if rank() == 0:
            assert isinstance(loop.go().exception(), ckptio.CoordinationError)
            try:
                loop.go()
            finally:
                (url.parent / "raised").touch()
        eventually((url.parent / "raised").exists)


@pytest.mark.slow
def test_a_rank_that_stays_away_is_not_waited_for_until_outage_limit(url):
    error, _ = outcomes(2, _only_rank_0_saves, url)
    assert isinstance(error, ckptio.CoordinationError) and "Rank 1 did not reach save(3)" in str(error)
