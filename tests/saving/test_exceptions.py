"""A trainer that raises exits with its own exception: after its snapshot is committed, or soon if that cannot be."""

import os
import signal
import time
from contextlib import ExitStack

import pytest
import torch

import ckptio
from harness.ranks import Died, outcomes, run
from tests import gpusim
from tests.support.gates import gated
from tests.support.gpus import own_gpu
from tests.support.outages import EVERY, Loop, assert_holds_its_step, barrier, shut_gate, slow
from tests.support.training import eventually, own_agent, rank, steps

RESTARTS_LEFT = {"TORCHELASTIC_MAX_RESTARTS": 3, "TORCHELASTIC_RESTART_COUNT": 0}
NO_RESTARTS_LEFT = {"TORCHELASTIC_MAX_RESTARTS": 3, "TORCHELASTIC_RESTART_COUNT": 3}


def _raises(url, raising):
    with pytest.raises(ZeroDivisionError), Loop(url, save_interval=EVERY, memory_interval=1) as loop:
        for _ in range(3):
            loop.go().result()
        barrier()
        if rank() in raising:
            raise ZeroDivisionError
        barrier()  # It sits here until the others have exited.
    (url.parent / f"seen-by-{rank()}").write_text(str(steps(url)))
    os._exit(1)  # In a container, every process would be killed now.


@pytest.mark.parametrize(
    ("world", "nodes", "raising"),
    [(1, 1, [0]), (2, 1, [1]), slow(2, 2, [0, 1]), slow(2, 1, [0]), slow(3, 3, [1]), slow(4, 2, [0])],
)
def test_the_newest_snapshot_is_committed_before_the_exit(url, world, nodes, raising):
    outcomes(world, _raises, url, raising, nodes=nodes, env=NO_RESTARTS_LEFT)
    assert {(url.parent / f"seen-by-{its_rank}").read_text() for its_rank in raising} == {"[3]"}
    assert_holds_its_step(url, 3)


def _raises_in_an_outage(url):
    with pytest.raises(ZeroDivisionError), Loop(gated(url), save_interval=1) as loop:
        shut_gate(url, "hold")
        future = loop.go()
        started = time.monotonic()
        raise ZeroDivisionError
    seconds = time.monotonic() - started
    assert isinstance(future.exception(30), ckptio.CoordinationError)
    (url.parent / "hold").unlink()
    return seconds


@pytest.mark.parametrize(
    ("env", "most"), [(RESTARTS_LEFT, 15), slow(NO_RESTARTS_LEFT, 30)], ids=["restart", "end"]
)
def test_the_exit_does_not_wait_for_a_storage_that_is_away_and_the_future_ends(url, env, most):
    (seconds,) = run(1, _raises_in_an_outage, url, env=env)
    assert seconds < most
    eventually(lambda: steps(url) == [1])


def _loses_a_node(url, victim, on_gpu, options):
    with ExitStack() as stuck:
        try:
            with Loop(gated(url), save_interval=1, **options) as loop:
                if on_gpu:
                    loop.state["w"] = loop.state["w"].to(own_gpu())
                loop.go().result()
                (url.parent / "only").write_text(f"rank-{victim:05}")
                shut_gate(url, "hold")
                loop.train()
                if on_gpu and rank() != victim:
                    torch.cuda.synchronize()
                    stuck.enter_context(gpusim.stuck())
                loop.checkpointer.maybe_save(loop.step)
                barrier()
                if rank() == victim:
                    own_agent().kill()
                    os.kill(os.getpid(), signal.SIGKILL)
                started = time.monotonic()
                barrier()
        except RuntimeError as error:
            assert error.__context__ is None
            return time.monotonic() - started


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "on_gpu", "options"),
    [
        (1, False, {}),
        (0, False, {}),
        (1, False, {"memory_interval": 1}),
        pytest.param(1, True, {}, marks=pytest.mark.gpusim),
    ],
    ids=str,
)
def test_the_survivor_of_a_node_lost_while_it_writes_ends_soon_with_the_real_exception(
    url, victim, on_gpu, options
):
    by_rank = outcomes(2, _loses_a_node, url, victim, on_gpu, options, nodes=2)
    assert by_rank[victim] == Died(-signal.SIGKILL)
    assert by_rank[1 - victim] < 30
    assert all(assert_holds_its_step(url, step) for step in steps(url))
