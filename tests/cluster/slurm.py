"""Debian's Slurm on a `Cluster`. Its network reaches nothing else, so the daemons need no authentication."""

import os
import sysconfig

from harness.tools import from_debian
from tests.cluster.training import PATIENCE
from tests.support.training import eventually

CONFIGURATION = """
ClusterName=test
SlurmctldHost={controller}
SlurmUser=root
AuthType=auth/none
CredType=cred/none
PluginDir={plugins}
PlugStackConfig=/dev/null
MailProg=/bin/true
MpiDefault=none
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
# The cgroups are the host's, and stay untouched.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
# A requeued job may start again after this many seconds.
AuthInfo=cred_expire=5
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName={nodes} CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    """A controller on a node of its own, and `size` nodes for jobs. Raises `Unavailable`."""

    def __init__(self, cluster, size):
        root = from_debian("slurm", ["slurmctld", "slurmd", "slurm-client"])
        libraries = root / "usr/lib" / sysconfig.get_config_var("MULTIARCH")
        plugins = libraries / "slurm-wlm"
        folder = cluster.folder / "slurm"
        self._env = {
            "SLURM_CONF": folder / "slurm.conf",
            "PATH": f"{root}/usr/bin:{root}/usr/sbin:{sysconfig.get_path('scripts')}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{libraries}:{plugins}",
        }
        self._cluster = cluster
        self._slurmd = ["slurmd-wlm", "-D", "-d", root / "usr/sbin/slurmstepd-wlm"]
        self._controller = cluster.add_node("controller")
        self.nodes = [cluster.add_node() for _ in range(size)]

        names = ",".join(node.name for node in self.nodes)
        (folder / "state").mkdir(parents=True)
        (folder / "slurm.conf").write_text(
            CONFIGURATION.format(
                controller=self._controller.name, nodes=names, plugins=plugins, folder=folder
            )
        )
        self._controller.start("slurmctld-wlm", "-D", env=self._env)
        for node in self.nodes:
            node.start(*self._slurmd, env=self._env)
        eventually(lambda: self.run("sinfo", "--noheader", "--format=%D %T") == f"{size} idle")

    def run(self, *command, env=None):
        """Run one of Slurm's commands, and give what it has printed."""
        process = self._controller.start(*command, env={**self._env, **(env or {})})
        assert process.wait(PATIENCE) == 0, process.output()
        output = process.output().strip()
        self._cluster.logs.remove(process.log)  # Those of polling would bury the ones that matter.
        return output

    def replace(self, lost):
        """Bring an empty node into service in place of a lost one."""
        node = self._cluster.add_node(lost.name)
        node.start(*self._slurmd, env=self._env)
        self.run("scontrol", "update", f"nodename={node.name}", f"nodeaddr={node.address}", "state=resume")

    def state_of(self, job):
        return self.run("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}")
