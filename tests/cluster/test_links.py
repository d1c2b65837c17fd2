"""Links between nodes whose names resolve to loopback, over a network that is slow, cut or misconfigured."""

import sys

import pytest

from tests.distributed.links import PATIENCE
from tests.support.training import eventually

pytestmark = pytest.mark.slow


def _start(cluster, scenario, env=None):
    first, second = cluster.add_node(), cluster.add_node()
    (cluster.folder / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {first.name} {second.name}\n")
    first.throttle(1 << 20)
    program = [sys.executable, "-m", "tests.distributed.linked_nodes", scenario]
    return [first.start(*program, 0, first.name, env=env), second.start(*program, 1, first.address, env=env)]


def _outputs(ranks):
    assert [rank.wait(PATIENCE) for rank in ranks] == [7, 7]
    return [rank.output() for rank in ranks]


def test_a_slow_link_goes_on_and_a_cut_one_fails(cluster):
    ranks = _start(cluster, "slow_then_cut")
    eventually(lambda: all("outlasted the patience: True" in rank.output() for rank in ranks))
    cluster.nodes[1].cut_link()
    assert all("nothing came in time" in output for output in _outputs(ranks))


def test_the_chosen_interface_wins_and_a_wrong_one_is_named(cluster):
    for output in _outputs(_start(cluster, "unreachable", env={"GLOO_SOCKET_IFNAME": "lo"})):
        assert "could not connect" in output and "GLOO_SOCKET_IFNAME" in output
        assert "gave up before gloo: True" in output
