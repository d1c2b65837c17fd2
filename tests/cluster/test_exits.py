"""How a rank ends after an exception: soon if another node is lost, and not before its snapshot is safe."""

import time

import pytest

from tests.cluster.trainer import FAILURE
from tests.cluster.training import PATIENCE, Training

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.mark.exhaustive(but=["the store"])
@pytest.mark.parametrize(("lost", "replicas"), [(0, 1), (1, 0)], ids=["the store's node", "another node"])
def test_the_survivor_of_a_node_that_vanishes_while_it_writes_ends_with_its_own_exception(
    cluster, storage, lost, replicas
):
    nodes = [cluster.add_node() for _ in range(2)]
    survivor = 1 - lost
    storage.hold_writes(only=f"rank-{lost:05}")
    options = {"save_interval": 5, "replicas": replicas}
    training = Training.on_nodes(nodes, storage, options=options, pauses=[6], collective_timeout=1)
    training.wait_until(lambda: training.all_have("paused", 6))
    training.wait_until(lambda: list(storage.path.glob(f"step-*/node-{survivor:05}.*")))
    nodes[lost].destroy(silently=True)
    storage.release_writes()
    training.proceed(6)

    training.wait_until(lambda: training.notes(survivor, "raised"))
    raised_at = time.monotonic()
    launcher = training.launchers[survivor]
    assert launcher.wait(PATIENCE) == 1
    assert time.monotonic() - raised_at < 30
    printed = [line for line in launcher.output().splitlines() if line.startswith(f"[rank{survivor}]:")]
    assert "RuntimeError" in printed[-1] and "Timed out waiting 1000ms" in printed[-1]


SNAPSHOTS = {"save_interval": 5, "memory_interval": 1}


def test_a_script_that_is_the_first_process_of_a_container_commits_before_it_exits(cluster, storage):
    node = cluster.add_node()
    training = Training.as_a_container(node, storage, options=SNAPSHOTS, failing_rank=0, failing_step=8)
    assert training.exit_codes() == [1]
    assert not node.processes()
    assert storage.commits() == [5, 7]
    assert training.launchers[0].output().endswith(f"ArithmeticError: {FAILURE}\n")


@pytest.mark.exhaustive(but=["three"])
@pytest.mark.parametrize("ranks", [[2], [1, 1, 1]], ids=["one node", "three nodes"])
def test_torchrun_is_the_first_process_of_a_container_and_one_rank_raises(cluster, storage, ranks):
    """The other ranks wait in a collective until that one has exited. Each container then ends with its agent."""
    nodes = [cluster.add_node() for _ in ranks]
    training = Training.on_nodes(
        nodes, storage, ranks=ranks, container=True, options=SNAPSHOTS, failing_rank=1, failing_step=8
    )
    assert set(training.exit_codes()) == {1}
    assert not any(node.processes() for node in nodes)
    assert storage.commits() == [5, 7]
    assert any(f"ArithmeticError: {FAILURE}" in launcher.output() for launcher in training.launchers)
