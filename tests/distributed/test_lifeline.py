"""A node whose processes die is noticed at once, and one that is only stopped, or whose link is reset, is not."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import ckptio
from ckptio.distributed import lifeline
from harness import nodes
from harness.ranks import Died, Job, outcomes, run
from tests.support.training import die, eventually, rank, steps


def _connected(checkpointer):
    eventually(lambda: len(checkpointer._lifeline._links) == 2)
    dist.barrier()
    return checkpointer._lifeline._links


def _loses_a_node(url, lost, options):
    lifeline._SECONDS_OF_DOUBT = 0.1
    with ckptio.Checkpointer(
        url, {"w": torch.ones(3)}, save_interval=1, timeout=3000, **options
    ) as checkpointer:
        checkpointer.maybe_save(1).result()
        _connected(checkpointer)
        if rank() == lost:
            nodes.kill_everything(url, host=lost)
            die()
        checkpointer.maybe_save(2)


@pytest.mark.parametrize(("lost", "options"), [(0, {}), (2, {"background": False})])
def test_no_rank_waits_in_a_save_for_a_node_that_has_died(url, lost, options):
    results = outcomes(3, _loses_a_node, url, lost, options, nodes=3, env={"CKPTIO_GRACE_SECONDS": 0})
    assert results.pop(lost) == Died(-9)
    assert all(isinstance(error, ckptio.CoordinationError) for error in results), results
    assert all(f"Rank {lost} has died, or its node is lost" in str(error) for error in results)


def _stops_itself(url):
    lifeline._SECONDS_OF_DOUBT = 0.1
    with ckptio.Checkpointer(url, {"w": torch.ones(3)}) as checkpointer:
        _connected(checkpointer)
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        checkpointer.save(1)


def test_a_node_that_is_only_stopped_is_waited_for(url):
    job = Job(2, _stops_itself, url, nodes=2)
    (stopped,) = nodes.ranks(job, host=1)
    eventually(lambda: stopped.status() == "stopped")
    time.sleep(1)
    stopped.resume()
    assert job.outcomes() == [None, None] and steps(url) == [1]


def _has_its_links_reset(url):
    lifeline._SECONDS_OF_DOUBT = 3
    with ckptio.Checkpointer(url, {"w": torch.ones(3)}) as checkpointer:
        for link in _connected(checkpointer):
            link.close()
        checkpointer._lifeline._threads[1].join()
        checkpointer.save(1).result()
        assert checkpointer._world.main.abort_reason() is None
    assert not [thread for thread in threading.enumerate() if thread.name == "ckptio-lifeline"]


def test_a_link_that_is_reset_between_living_nodes_ends_nothing(url):
    run(2, _has_its_links_reset, url, nodes=2)
