from functools import cache

import pytest

from harness.cluster import Cluster
from harness.tools import Unavailable
from tests.cluster.training import Storage, Training


@pytest.fixture
def cluster(tmp_path):
    """A cluster with no nodes yet. pytest shows what they have printed if the test fails."""
    try:
        cluster = Cluster(tmp_path / "cluster")
    except Unavailable as reason:
        pytest.skip(f"No cluster: {reason}")
    with cluster:
        yield cluster
    for log in cluster.logs:
        print(f"----- {log.name}\n{log.read_text(errors='replace')}")


@pytest.fixture
def nodes(cluster):
    return [cluster.add_node() for _ in range(3)]


@pytest.fixture
def storage(tmp_path):
    return Storage(tmp_path)


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory):
    """Gives the run that nothing has happened to, and that has never saved."""

    @cache
    def run(world_size, *, fsdp):
        return Training.undisturbed(tmp_path_factory.mktemp("whole"), world_size, fsdp=fsdp)

    return run
