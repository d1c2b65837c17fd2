"""Three nodes under torchrun resume exactly, from the newest acknowledged snapshot, whatever was lost.

Each fault comes while the ranks pause at step 8. The storage then has step 5, and step 7 is only a snapshot.
"""

import time

import pytest

from harness.cluster import TORCHRUN
from tests.cluster.trainer import BALLAST_BYTES
from tests.cluster.training import Training
from tests.support.training import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

COMMIT, SNAPSHOT, PAUSE = 5, 7, 8
IN_MEMORY = {"save_interval": COMMIT, "memory_interval": 1, "keep_last": 10}
LONGER_THAN_A_LINK_WAITS = 12


@pytest.fixture
def on_disk(cluster):
    return {**IN_MEMORY, "local_dir": str(cluster.local_dir)}


def wait_for_snapshot(training, storage):
    training.wait_for_pause(PAUSE)
    training.wait_until(lambda: training.all_have("saved", COMMIT))
    assert storage.commits() == [COMMIT]


def train_to_snapshot(nodes, storage, **plan):
    training = Training.on_nodes(nodes, storage, pauses=[PAUSE], **plan)
    wait_for_snapshot(training, storage)
    return training


def restart_with_writes_held(nodes, storage, **plan):
    """Restart, and see it train while the storage takes nothing. Then see it commit the snapshot behind."""
    restart = Training.on_nodes(nodes, storage, pauses=[PAUSE], **plan)
    restart.wait_until(lambda: restart.all_have("paused", PAUSE))
    assert storage.commits() == [COMMIT]
    storage.release_writes()
    restart.wait_until(lambda: storage.commits() == [COMMIT, SNAPSHOT])
    restart.proceed(PAUSE)
    return restart


def assert_ends_well(training, cluster, storage):
    """It has committed the snapshot and its own save, and has left neither a process nor a file on any node."""
    assert set(training.exit_codes()) == {0}
    assert storage.commits() == [COMMIT, SNAPSHOT, 2 * COMMIT]
    eventually(lambda: not any(node.processes() for node in cluster.nodes))
    assert [file for node in cluster.nodes for file in node.files()] == []


def assert_exact(training, reference):
    training.assert_restored(SNAPSHOT, reference)
    training.assert_continues(SNAPSHOT, reference)


def test_a_node_is_killed_with_its_agent_and_its_disk(cluster, nodes, storage, on_disk, uninterrupted):
    """The lost node had two ranks. The survivors' rescue races the restart, and either may commit the snapshot."""
    plan = {"options": on_disk, "ranks": [1, 2, 1], "fsdp": True}
    first = train_to_snapshot(nodes, storage, **plan)
    nodes[1].destroy()
    first.proceed(PAUSE)
    assert 0 not in first.exit_codes()  # The survivors were in `maybe_save`, and have noticed.

    restart = Training.on_nodes([nodes[0], cluster.add_node(), nodes[2]], storage, **plan)
    assert_ends_well(restart, cluster, storage)
    assert restart.sources(SNAPSHOT) <= {"memory", "another node", "storage"}
    assert_exact(restart, uninterrupted(4, fsdp=True))


def test_the_node_with_the_store_vanishes_while_the_storage_takes_no_writes(
    cluster, nodes, storage, uninterrupted
):
    """With no `local_dir` and no rescue, only its partner's memory has the lost node's part."""
    first = train_to_snapshot(nodes, storage, options=IN_MEMORY)
    storage.hold_writes()
    nodes[0].destroy(silently=True)
    first.kill_launchers_and_ranks()

    restart = restart_with_writes_held([cluster.add_node(), *nodes[1:]], storage, options=IN_MEMORY)
    assert_ends_well(restart, cluster, storage)
    assert restart.sources(SNAPSHOT) == {"memory", "another node"}
    assert_exact(restart, uninterrupted(3, fsdp=False))


def test_every_process_is_killed_and_the_nodes_come_back_in_another_order_with_one_replaced(
    cluster, nodes, storage, on_disk, uninterrupted
):
    train_to_snapshot(nodes, storage, options=on_disk, fsdp=True)
    storage.hold_writes()
    cluster.kill_processes()
    nodes[1].destroy()

    new_order = [nodes[2], nodes[0], cluster.add_node()]
    restart = restart_with_writes_held(new_order, storage, options=on_disk, fsdp=True)
    assert_ends_well(restart, cluster, storage)
    assert restart.sources(SNAPSHOT) == {"local disk", "another node"}
    assert_exact(restart, uninterrupted(3, fsdp=True))


def cut_in_mid_transfer(node, training, step):
    """Let the ranks take the snapshot of `step`, and cut the link when a part of the node's replica has left."""
    replica = BALLAST_BYTES // training.world_size
    node.throttle(replica // 16)
    before = node.bytes_sent()
    training.proceed(step)
    training.wait_until(lambda: node.bytes_sent() - before > replica // 16)
    node.cut_link()
    assert node.bytes_sent() - before < replica
    assert not any(step in training.notes(rank, "saved") for rank in range(training.world_size))
    node.throttle(None)


def test_a_link_is_cut_while_a_replica_travels(cluster, nodes, storage, on_disk, uninterrupted):
    """The first time the link comes back, and the job goes on. The second time the node behind it is lost."""
    first = Training.on_nodes(nodes, storage, options=on_disk, pauses=[3, 4, 5, PAUSE])
    first.wait_for_pause(3)
    cut_in_mid_transfer(nodes[1], first, 3)
    time.sleep(LONGER_THAN_A_LINK_WAITS)
    nodes[1].restore_link()

    # A snapshot that is due while the links are still down would be put off.
    first.wait_until(lambda: first.all_have("not saved", 3))
    first.proceed(4)
    first.wait_for_pause(5)
    first.proceed(5)
    wait_for_snapshot(first, storage)
    storage.hold_writes()
    cut_in_mid_transfer(nodes[1], first, PAUSE)
    nodes[1].destroy(silently=True)
    first.kill_launchers_and_ranks()

    restart = restart_with_writes_held([nodes[0], cluster.add_node(), nodes[2]], storage, options=on_disk)
    assert_ends_well(restart, cluster, storage)
    assert "another node" in restart.sources(SNAPSHOT)
    assert_exact(restart, uninterrupted(3, fsdp=False))


def test_a_restart_on_two_nodes(cluster, nodes, storage, on_disk, tmp_path):
    """It goes on as two ranks do from an ordinary checkpoint of that step."""
    three_ranks = Training.undisturbed(tmp_path, 3, fsdp=True, options={"save_interval": SNAPSHOT})
    two_ranks = Training.undisturbed(tmp_path, 2, fsdp=True, resumed_step=SNAPSHOT)

    train_to_snapshot(nodes, storage, options=on_disk, fsdp=True)
    storage.hold_writes()
    cluster.kill_processes()
    nodes[2].destroy()

    restart = restart_with_writes_held(nodes[:2], storage, options=on_disk, fsdp=True)
    assert_ends_well(restart, cluster, storage)
    assert restart.sources(SNAPSHOT) <= {"local disk", "another node"}
    restart.assert_restored(SNAPSHOT, three_ranks)
    restart.assert_continues(SNAPSHOT, two_ranks)


@pytest.mark.exhaustive
def test_elastic_torchrun_restarts_its_ranks_when_a_lost_node_is_replaced(
    cluster, nodes, storage, uninterrupted
):
    """The surviving launchers are never started again. Their rendezvous gives the nodes new numbers."""
    training = Training(storage.path.parent, storage.url, 3, options=IN_MEMORY, pauses=[PAUSE, PAUSE + 1])
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", nodes[0].name, "--rdzv-id", "test"]
    command = [*TORCHRUN, "--nnodes", 3, "--max-restarts", 3, *rendezvous, *training.arguments]
    # Else torchrun keeps one store across its restarts, and gloo finds the dead ranks' addresses in it.
    env = {**storage.env, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
    training.launchers = [node.start(*command, env=env) for node in nodes]
    wait_for_snapshot(training, storage)
    storage.hold_writes()
    nodes[1].destroy()
    training.launchers[1] = cluster.add_node().start(*command, env=env)
    training.proceed(PAUSE)

    training.wait_until(lambda: training.all_have("paused", PAUSE + 1))
    assert storage.commits() == [COMMIT]
    storage.release_writes()
    training.wait_until(lambda: SNAPSHOT in storage.commits())
    training.proceed(PAUSE + 1)
    assert_ends_well(training, cluster, storage)
    assert training.sources(SNAPSHOT) == {"memory", "another node"}
    assert_exact(training, uninterrupted(3, fsdp=False))
