"""The cluster itself: its faults are what they claim to be, and it leaves nothing behind."""

import subprocess
import sys

import psutil
import pytest

from harness.cluster import ROOT
from tests.support.training import eventually

pytestmark = pytest.mark.slow

LISTEN = """
import socket
connection, _ = socket.create_server(("", 7000)).accept()
connection.send(b"1")
connection.recv(1)
"""
CONNECT = """
import os, socket, sys, time
connection = socket.socket()
while connection.connect_ex(("node0", 7000)):
    time.sleep(0.01)
connection.recv(1)
print("connected", flush=True)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
connection.settimeout(0.5)
print(connection.recv(1))
"""
OWN_A_CLUSTER = """
import sys, time
from harness.cluster import Cluster
for node in Cluster(sys.argv[1], nodes=2).nodes:
    node.start("sleep", 1000, container=True)
print(flush=True)
time.sleep(1000)
"""


@pytest.mark.parametrize(("silently", "seen"), [(False, "b''"), (True, "TimeoutError: timed out")])
def test_what_a_peer_sees_of_a_lost_node(nodes, tmp_path, silently, seen):
    nodes[0].start(sys.executable, "-c", LISTEN)
    peer = nodes[1].start(sys.executable, "-c", CONNECT, tmp_path / "lost")
    eventually(lambda: "connected" in peer.output())
    nodes[0].destroy(silently=silently)
    (tmp_path / "lost").touch()
    peer.wait(60)
    assert peer.output().splitlines()[-1] == seen


def test_a_node_keeps_its_own_disk_when_its_processes_are_killed(cluster, nodes):
    script = f"hostname > {cluster.local_dir}/name; setsid sleep 1000 &"
    for node in nodes:
        assert node.start("sh", "-c", script).wait(60) == 0
    (daemon,) = nodes[0].processes()
    nodes[0].kill_processes()
    assert not daemon.is_running() and len(nodes[1].processes()) == 1
    for node in nodes:
        reader = node.start("cat", cluster.local_dir / "name")
        assert (reader.wait(60), reader.output()) == (0, f"{node.name}\n")


@pytest.mark.usefixtures("cluster")  # It skips the test where there can be none.
def test_a_cluster_goes_away_when_its_owner_is_killed(tmp_path):
    command = [sys.executable, "-c", OWN_A_CLUSTER, tmp_path / "other"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        descendants = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    assert len(descendants) > 5
    eventually(lambda: not any(map(_is_alive, descendants)))


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
