"""The emulated nodes, on which the tests of lost nodes rely."""

import os
import signal

import torch
import torch.distributed as dist

import ckptio
from ckptio.agent import protocol
from harness import nodes
from harness.ranks import Died, host_of, outcomes, run


def _snapshot_and_die(url):
    checkpointer = ckptio.Checkpointer(url, {"weights": torch.full((1024,), float(dist.get_rank()))})
    checkpointer.save(1, durable=False).result()
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def _look_around(url):
    return host_of(), os.environ["LOCAL_RANK"], len(protocol.addresses(str(url)))


def test_each_host_has_its_own_agents(url):
    assert outcomes(2, _snapshot_and_die, url, nodes=2, hosts=["a", "b"]) == [Died(-9)] * 2
    (first,), (second,) = nodes.agents(url, "a"), nodes.agents(url, "b")
    assert {first, second} == set(nodes.agents(url))
    seen = run(3, _look_around, url, nodes=[1, 2], hosts=["new", "a"])
    assert seen == [("new", "0", 0), ("a", "0", 1), ("a", "1", 1)]

    buffer, *_ = nodes.buffers(first, nodes.STAGING)
    before = buffer.read_bytes()
    nodes.flip_in_buffers(first, nodes.STAGING, offset=0, bit=3)
    assert buffer.read_bytes() == bytes([before[0] ^ 8]) + before[1:]

    nodes.lose_node(url, "a")
    assert nodes.agents(url) == [second]
    nodes.kill_everything(url)
    assert not protocol.addresses(str(url))
