"""The recipes for Slurm and Kubernetes end with the weights of a run that nothing has happened to.

Slurm is real. Of Kubernetes there is only the manifest's command, which a stand-in for the kubelet runs.
"""

import re
import sysconfig

import pytest
import yaml

from harness.cluster import ROOT
from harness.ranks import run
from harness.tools import Unavailable
from resume import transformer
from tests.cluster.slurm import Slurm
from tests.cluster.training import PATIENCE
from tests.support.training import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CRAWL = 10**6
"""Bytes per second. With one node this slow, a step takes most of a second, and a fault comes long before the end."""


@pytest.fixture(scope="module")
def final_weights(tmp_path_factory):
    return run(3, transformer.main, env={"RUNS": tmp_path_factory.mktemp("whole")})[0]


@pytest.fixture
def run_variables(storage):
    """Those that make resume/transformer.yaml name the test's storage."""
    runs, _, name = storage.url.rpartition("/")
    return {**storage.env, "RUNS": runs, "RUN_NAME": name}


def resumes(output):
    """The step and the source of each resume."""
    return [
        (int(step), source) for step, source in re.findall(r"Resumed step (\d+) of \S+ from (.*?):", output)
    ]


def test_slurm_goes_on_with_its_spare_node_and_requeues_at_the_time_limit(
    cluster, storage, run_variables, final_weights
):
    try:
        slurm = Slurm(cluster, size=4)
    except Unavailable as reason:
        pytest.skip(f"No Slurm: {reason}")
    first, lost = slurm.nodes[:2]
    log = cluster.new_log("job")
    log.touch()
    storage.hold_writes()
    first.throttle(CRAWL)
    variables = {**run_variables, "LOCAL_DIR": cluster.local_dir}
    job = slurm.run("sbatch", "--parsable", f"--output={log}", "resume/requeue.sbatch", env=variables)

    eventually(lambda: "Kept step 6" in log.read_text(), PATIENCE)
    lost.destroy(silently=True)
    slurm.run(
        "scontrol", "update", f"nodename={lost.name}", "state=down", "reason=lost"
    )  # As SlurmdTimeout would.
    ((step, _),) = eventually(lambda: resumes(log.read_text()), PATIENCE)
    assert step >= 4 and storage.commits() == []

    storage.release_writes()
    slurm.replace(lost)
    slurm.run("scancel", "--batch", "--signal=USR1", job)  # What --signal does before the time limit.
    stopped = eventually(lambda: re.search(r"Stopping after step (\d+)", log.read_text()), PATIENCE)
    first.throttle(None)
    eventually(lambda: slurm.state_of(job) == "COMPLETED", PATIENCE)
    assert resumes(log.read_text())[-1][0] == int(stopped[1])
    assert final_weights in log.read_text()
    # One node may have trained before the requeue, and be the spare after it.
    assert sum(bool(node.files()) for node in cluster.nodes) <= 1


SERVICE, JOB = yaml.safe_load_all((ROOT / "resume/kubernetes.yaml").read_text())
POD = JOB["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]


class Pod:
    """One pod of the manifest's Job, on a node of its own, whose disk is the pod's emptyDir."""

    def __init__(self, cluster, index, run_variables):
        self.node = cluster.add_node(f"{JOB['metadata']['name']}-{index}.{POD['subdomain']}")
        self.containers = []
        self._env = {variable["name"]: variable["value"] for variable in CONTAINER["env"]}
        self._env.update(run_variables, LOCAL_DIR=cluster.local_dir, JOB_COMPLETION_INDEX=index)
        self._env["PATH"] = f"{sysconfig.get_path('scripts')}:/usr/bin:/bin"
        self._start_container()

    def _start_container(self):
        self.containers.append(self.node.start(*CONTAINER["command"], env=self._env, container=True))

    def restart_on_failure(self):
        if self.containers[-1].poll():
            self._start_container()


def test_the_parts_of_the_manifest_name_each_other():
    assert POD["subdomain"] == SERVICE["metadata"]["name"] and POD["restartPolicy"] == "OnFailure"
    assert SERVICE["spec"]["selector"] == JOB["spec"]["template"]["metadata"]["labels"]
    variables = {variable["name"]: variable["value"] for variable in CONTAINER["env"]}
    volumes = {volume["name"]: volume for volume in POD["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in CONTAINER["volumeMounts"]}
    assert "persistentVolumeClaim" in mounted[variables["RUNS"]]
    assert "emptyDir" in mounted[variables["LOCAL_DIR"]]
    assert int(variables["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) < POD["terminationGracePeriodSeconds"]


@pytest.mark.exhaustive
def test_kubernetes_replaces_the_pod_with_the_rendezvous(cluster, storage, run_variables, final_weights):
    """That ends the other containers too, and their agents. Their emptyDirs have all that is left."""
    storage.hold_writes()
    pods = [Pod(cluster, index, run_variables) for index in range(JOB["spec"]["completions"])]

    def output():
        return "".join(container.output() for pod in pods for container in pod.containers)

    def run_until(condition):
        def holds():
            for pod in pods:
                pod.restart_on_failure()
            return condition()

        return eventually(holds, PATIENCE)

    pods[0].node.throttle(CRAWL)
    run_until(lambda: "Kept step 6" in output())
    pods[0].node.destroy()
    pods[0] = Pod(cluster, 0, run_variables)
    ((step, source),) = run_until(lambda: resumes(output()))
    assert step >= 4 and storage.commits() == [] and "memory" not in source

    storage.release_writes()
    run_until(lambda: all(pod.containers[-1].poll() == 0 for pod in pods))
    assert final_weights in output()
    assert [file for pod in pods for file in pod.node.files()] == []
