"""A cluster on one machine, made of Linux namespaces. It needs root, util-linux and iproute2.

    with Cluster(folder, nodes=3) as cluster:
        launchers = torchrun(cluster.nodes, "train.py")
        cluster.nodes[1].destroy(silently=True)

Each node has its own network, host name, processes and disk. All other files are shared, as on a network file
system. The nodes are joined by a bridge in a namespace of its own, so they reach nothing but each other.

No namespace has a name. Each is held by a process that reads a pipe from this one, so all of them go away, with
everything that runs in them, even if this process is killed.
"""

import itertools
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from harness.tools import Unavailable

ROOT = Path(__file__).resolve().parents[1]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]

_SUBNET = "10.0.0"
_NEW_PID_NAMESPACE = ["unshare", "--pid", "--mount-proc", "--kill-child"]


def _check_available():
    for program in ("unshare", "nsenter", "ip", "tc"):
        if not shutil.which(program):
            raise Unavailable(f"`{program}` is not on PATH. It comes with util-linux or iproute2")
    probe = [*_NEW_PID_NAMESPACE, "--net", "ip", "link", "add", "type", "veth"]
    result = subprocess.run(probe, capture_output=True, text=True)
    if result.returncode:
        raise Unavailable(f"namespaces cannot be made here: {result.stderr.strip()}")


class _Namespaces:
    """The namespaces that the command `unshare` makes, and the process that holds them."""

    def __init__(self, *unshare):
        # As the first process of a PID namespace, `cat` inherits the orphans. Ignoring SIGCHLD reaps them.
        command = [*unshare, "env", "--ignore-signal=CHLD", "cat"]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0)
        self._process.stdin.write(b"\n")
        if not self._process.stdout.readline():  # The echo says that the namespaces are there.
            raise RuntimeError(f"{command} has failed: {self._process.communicate()[1].decode()}")
        self.holder = psutil.Process(self._process.pid)
        while children := self.holder.children():  # `nsenter` and `unshare` may fork.
            (self.holder,) = children
        self.enter = ["nsenter", "--all", "--target", str(self.holder.pid)]
        """Put this before a command, and it runs in the namespaces."""

    def run(self, *command):
        subprocess.run([*self.enter, *map(str, command)], check=True)

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            self.holder.kill()

    def close(self):
        """End the holder. In a PID namespace, every other process is gone too when this returns."""
        self.kill()
        self._process.communicate()


class NodeProcess(subprocess.Popen):
    """A command that runs on a node, with its output in a file."""

    def __init__(self, command, log, env):
        self.log = log
        with log.open("wb") as output:
            super().__init__(
                command, cwd=ROOT, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )

    def output(self):
        return self.log.read_text(errors="replace")

    def processes(self):
        """The command's own process and its descendants. `pid` is only that of the `nsenter` above them."""
        return psutil.Process(self.pid).children(recursive=True) if self.poll() is None else []


class Node:
    """One machine of a `Cluster`. `disk` is where this process sees what the node has at `cluster.local_dir`."""

    def __init__(self, cluster, switch, number, name):
        self.name = name
        self.address = f"{_SUBNET}.{number + 1}"
        self.disk = cluster.folder / f"disk{number}"
        self._cluster = cluster
        self._switch = switch
        self._port = f"port{number}"
        self._started = []
        self.disk.mkdir()
        self._machine = _Namespaces("unshare", "--net", "--uts", "--ipc", "--mount")
        self._set_up()
        self._boot()

    def _set_up(self):
        cluster, machine = self._cluster, self._machine
        cable = ["type", "veth", "peer", "name", "eth0", "netns", machine.holder.pid]
        self._switch.run("ip", "link", "add", "name", self._port, "up", "master", "bridge0", *cable)
        machine.run("ip", "address", "add", f"{self.address}/24", "dev", "eth0")
        for interface in ("lo", "eth0"):
            machine.run("ip", "link", "set", interface, "up")
        machine.run("hostname", self.name.partition(".")[0])
        machine.run("mount", "--bind", self.disk, cluster.local_dir)
        for file in ("hosts", "nsswitch.conf"):
            machine.run("mount", "--bind", cluster.folder / file, f"/etc/{file}")

    def _boot(self):
        self._system = _Namespaces(*self._machine.enter, *_NEW_PID_NAMESPACE)

    def start(self, *command, env=None, container=False):
        """Start a command in the repository's root. `env` sets variables, or with None unsets them.

        With `container` it is the first process of a PID namespace, so all that it has started dies with it.
        """
        # The host's interfaces mean nothing here. Gloo finds the node's by its host name.
        merged = {**os.environ, "GLOO_SOCKET_IFNAME": None, "OMP_NUM_THREADS": 1, **(env or {})}
        variables = {name: str(value) for name, value in merged.items() if value is not None}
        prefix = [*self._system.enter, f"--wdns={ROOT}", *(_NEW_PID_NAMESPACE if container else [])]
        process = NodeProcess([*prefix, *map(str, command)], self._cluster.new_log(self.name), variables)
        self._started.append(process)
        return process

    def processes(self):
        """All that run on the node, also those in its containers."""
        orphans = self._system.holder.children(recursive=True)
        return orphans + [process for started in self._started for process in started.processes()]

    def files(self):
        """The files on the node's disk."""
        return [path for path in self.disk.rglob("*") if not path.is_dir()]

    def kill_processes(self):
        """Kill every process of the node at once. Its disk stays, and it can start new ones."""
        self._halt()
        self._boot()

    def _halt(self):
        self._system.close()
        for process in self._started:
            process.wait()

    def destroy(self, *, silently=False):
        """Lose the node for good, with its processes and its disk.

        Its peers find their connections reset, or with `silently` never hear from it again, as after a power cut.
        """
        if silently:
            self.cut_link()
        self._halt()
        self.cut_link()
        self._machine.close()
        shutil.rmtree(self.disk)
        self._cluster.nodes.remove(self)

    def cut_link(self):
        """Drop all packets to and from the node. No connection is reset."""
        self._switch.run("ip", "link", "set", self._port, "down")

    def restore_link(self):
        self._switch.run("ip", "link", "set", self._port, "up")

    def throttle(self, bytes_per_second):
        """Limit what the node sends. None lifts the limit."""
        if bytes_per_second is None:
            self._machine.run("tc", "qdisc", "delete", "dev", "eth0", "root")
        else:
            bucket = ["tbf", "rate", f"{bytes_per_second}bps", "burst", "32kb", "latency", "200ms"]
            self._machine.run("tc", "qdisc", "replace", "dev", "eth0", "root", *bucket)

    def bytes_sent(self):
        """How much has left the node so far, with the packets' headers."""
        table = Path(f"/proc/{self._machine.holder.pid}/net/dev").read_text()
        counters = table.partition("eth0:")[2].split()
        return int(counters[8])  # Eight counters of what it has received come first.


class Cluster:
    """Nodes on one network. It keeps their disks and logs in `folder`, and raises `Unavailable`."""

    def __init__(self, folder, nodes=0):
        _check_available()
        self.folder = Path(folder)
        self.local_dir = self.folder / "local"
        """The path at which each node has its own disk."""
        self.nodes = []
        """Those that have not been destroyed, oldest first."""
        self.logs = []
        """The output of each command that a node has started."""
        self._addresses = {"localhost": "127.0.0.1"}
        self._node_numbers = itertools.count()
        self._log_numbers = itertools.count()

        self.local_dir.mkdir(parents=True)
        (self.folder / "hosts").touch()
        (self.folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        self._switch = _Namespaces("unshare", "--net")
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._switch.run("ip", "link", "add", "name", "bridge0", "up", "type", "bridge")
            for _ in range(nodes):
                self.add_node()
            on_failure.pop_all()

    def add_node(self, name=None):
        """A new node with an empty disk and a new address. It may take over the name of a lost one."""
        number = next(self._node_numbers)
        node = Node(self, self._switch, number, name or f"node{number}")
        self.nodes.append(node)
        self._addresses[node.name] = node.address
        lines = [f"{address} {name} {name.partition('.')[0]}\n" for name, address in self._addresses.items()]
        (self.folder / "hosts").write_text("".join(lines))
        return node

    def kill_processes(self):
        """Kill every process of every node, so nearly at once that none has time to act on the others' death."""
        for node in self.nodes:
            node._system.kill()
        for node in self.nodes:
            node.kill_processes()

    def new_log(self, name):
        self.logs.append(self.folder / f"{next(self._log_numbers):02}-{name}.log")
        return self.logs[-1]

    def close(self):
        for node in list(self.nodes):
            node.destroy()
        self._switch.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def torchrun(nodes, *arguments, ranks=None, **start_options):
    """Start torchrun on each node, with the static rendezvous. The first one is node 0, and hosts the store.

    `ranks` has the number of ranks of each node, 1 by default. The other options are those of `Node.start`.
    """
    launchers = []
    for number, node in enumerate(nodes):
        place = ["--nnodes", len(nodes), "--node-rank", number, "--master-addr", nodes[0].name]
        size = ["--nproc-per-node", ranks[number] if ranks else 1]
        launchers.append(node.start(*TORCHRUN, *place, *size, *arguments, **start_options))
    return launchers
