"""One job on two nodes that share only an NFS folder."""

import pytest

from backends.nfs.rig import together
from ckptio import CheckpointError
from tests.backends.nfs import training
from tests.operating import race

pytestmark = pytest.mark.nfs

# A client keeps a stale entry for 29 s or more, so a job that waited for one would run out of time.
SOONER_THAN_A_CACHE = 20


@pytest.fixture(scope="module")
def nodes(clients):
    together(clients, training.join, [client.address for client in clients])
    return clients


def test_two_nodes_autoresume_from_one_folder_50_times(nodes, folder):
    options = {"timeout": SOONER_THAN_A_CACHE, "background": False}
    assert together(nodes, training.restarts, folder, 50, options) == [list(range(50))] * 2
    for paths in together(nodes, training.files, folder):
        assert {path.partition("/")[0].partition("-")[0] for path in paths} == {"commits", "step"}
        assert not [path for path in paths if "/." in path]


def test_background_saves_and_retention_wait_for_no_cache(nodes, folder):
    options = {"timeout": SOONER_THAN_A_CACHE, "keep_last": 2}
    assert together(nodes, training.restarts, folder, 5, options) == [list(range(5))] * 2
    paths = nodes[1].call(training.files, folder)
    assert {path[:13] for path in paths if path.startswith("step")} == {"step-00000004", "step-00000005"}


def test_a_folder_on_each_node_s_own_disk_is_found_out_at_the_start(nodes):
    with pytest.raises(CheckpointError, match="shared"):
        together(nodes, training.restarts, "/run/tmp/own", 1, {"timeout": SOONER_THAN_A_CACHE})
    for paths in together(nodes, training.files, "/run/tmp/own"):
        assert not [path for path in paths if path.startswith("step")]


def test_an_evaluator_and_gc_on_another_client_race_a_trainer(clients, folder):
    saves, keep_best = 20, race.BEST
    clients[0].begin(training.train_alone, folder, saves, keep_best)
    loaded, pinned = clients[1].call(race.evaluate_and_collect, folder, saves, keep_best)
    clients[0].finish()
    clients[0].call(race.assert_nothing_was_lost, folder, saves, keep_best, loaded, pinned)
