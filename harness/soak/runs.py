"""A run whose jobs meet one fault after another, until a last one ends well."""

import random
import shutil
from collections import Counter

from harness import nodes
from harness.soak import BrokenPromise, faults
from harness.soak.cluster import Cluster, JobEnded
from harness.soak.inspection import check_commit, commits_in, left_behind
from harness.soak.storage import Outage
from harness.soak.training import Script

LAYOUTS = [[1], [2], [1, 1], [1, 1], [1, 1], [1, 2], [1, 2], [1, 1, 1], [1, 1, 1], [1, 1, 1]]
"""The number of ranks on each node."""
FORMATS = [
    {},
    {"incremental": True},
    {"compression": "zstd"},
    {"incremental": True, "compression": "zstd"},
    {"format": "zarr"},
]
WITH_SNAPSHOTS = [
    {"save_interval": 3, "memory_interval": 1},
    {"save_interval": 8, "memory_interval": 1},
    {"save_interval": 8, "memory_interval": 3},
]
SHORT_TIMEOUT = 3
EARLY_MOMENTS = {"starting": "in the start", "resuming": "in the resume", "resumed": "right after the resume"}


def soak_run(folder, seed, count):
    """Have a new run in `folder` meet at least `count` faults. Returns the tallies of faults and of what followed.

    The seed fixes the choices, but not the instants that they fall on. After a failure the folder stays, and its
    file `journal` tells what happened.
    """
    folder.mkdir()
    rng = random.Random(seed)
    run = _SoakedRun(folder.resolve(), rng)
    cluster = run.cluster
    try:
        while cluster.faults.total() < count:
            run.start_and_crash()
            if rng.random() < 0.1:
                run.end_well(steps=0)
        run.finish()
    except Exception as failure:
        cluster.journal.add("failure", error=repr(failure))
        failure.add_note(f"The seed was {seed}. See {cluster.journal.path}.")
        raise
    finally:
        cluster.reap()
        nodes.kill_everything(cluster.storage.url)
    shutil.rmtree(folder)
    return cluster.faults, cluster.promises.tally + run.tally


class _SoakedRun:
    def __init__(self, folder, rng):
        self._rng = rng
        self.cluster = Cluster(folder, rng.choice(LAYOUTS))
        self.tally = Counter()
        self._has_disks = rng.random() < 0.6
        self._frozen_floats = rng.choice([1, 300_000])  # The latter makes a part longer than a block.
        # Commits are checked between jobs, so only a run that keeps all has every one of them checked.
        self._options = {**rng.choice(FORMATS), "keep_last": rng.choice([None, 2])}
        self._options["storage_options"] = {"latency": rng.choice([0, 0.03])}
        if rng.random() < 0.2:
            self._options["replicas"] = rng.randrange(len(self.cluster.hosts))
        self._checked = set()
        """The attempts of the commits that were found right."""

    def start_and_crash(self):
        """Start a job, have it train through some faults, end it by another, and check what it did."""
        cluster, rng = self.cluster, self._rng
        self._launch(self._choose_options())
        try:
            if rng.random() < 0.35:
                self._run_to_an_early_moment()
            else:
                self._train_through_faults()
        except JobEnded as error:
            # On a busy machine, an impatient job may miss its timeout before it has resumed.
            if not cluster.script.is_impatient or self._all_have_resumed():
                raise
            cluster.journal.add("too slow", error=str(error))
        had_outage = cluster.storage.outage
        faults.crash(cluster, rng)
        if not had_outage and rng.random() < 0.15:
            faults.await_rescue(cluster)
        for fault in faults.BETWEEN_JOBS:
            if rng.random() < 0.2:
                fault(cluster, rng)
        self._check()

    def _choose_options(self):
        rng = self._rng
        options = {**rng.choice(WITH_SNAPSHOTS)}
        if rng.random() < 0.15:
            needs_agents = self._has_disks or self._options.get("replicas")
            options = {"save_interval": 1, "background": bool(needs_agents) or rng.random() < 0.5}
        if rng.random() < 0.07:
            options["timeout"] = SHORT_TIMEOUT
        return options

    def _launch(self, options, steps=None):
        cluster, rng = self.cluster, self._rng
        script = Script(
            folder=cluster.folder,
            number=self.tally["jobs"],
            options={**self._options, **options},
            frozen_floats=self._frozen_floats,
            has_disks=self._has_disks,
            copies_late=rng.random() < 0.5,
            steps=steps,
        )
        self.tally["jobs"] += 1
        outage = cluster.storage.outage
        if outage and outage.is_total:
            # So the rescue still cannot commit, and the job has to read the tiers.
            cluster.storage.outage = Outage.FULL
        # A job that blocks commits the resumed step before it trains, so it would wait.
        must_end = script.blocks and outage is Outage.CLOGGED
        if outage and (must_end or rng.random() < 0.3):
            faults.end_outage(cluster)
        cluster.launch(script)

    def _run_to_an_early_moment(self):
        cluster, rng = self.cluster, self._rng
        (event,) = rng.choices(list(EARLY_MOMENTS), weights=[1, 1, 3])
        moment = EARLY_MOMENTS[event]
        cluster.await_entry(f"a rank that is {event}", cluster.launched, event)
        self.tally[f"jobs that crashed {moment}"] += 1
        faults.wait_a_moment(rng)
        cluster.raise_if_ended()
        if event == "resumed" and rng.random() < 0.5:
            faults.begin_outage(cluster, rng, moment)
            faults.wait_a_moment(rng)

    def _train_through_faults(self):
        cluster, rng = self.cluster, self._rng
        self._await_first_save()
        if cluster.script.is_impatient:
            faults.pause_a_rank(cluster, rng)
        for fault in rng.sample(faults.IN_TRAINING, rng.choice([0, 1, 2])):
            faults.wait_a_moment(rng)
            fault(cluster, rng)
        if not cluster.storage.outage and rng.random() < 0.5:
            faults.begin_outage(cluster, rng, "through the crash")
        faults.wait_a_moment(rng)
        cluster.raise_if_ended()

    def _await_first_save(self):
        """Then mostly end an outage that has lasted through the restart."""
        cluster, rng = self.cluster, self._rng
        endings = ["acknowledged", "committed", "failed", "put off"]
        first = cluster.await_entry("a first save", cluster.launched, *endings)
        if first.event == "failed" and not (cluster.storage.outage or cluster.script.is_impatient):
            raise BrokenPromise(f"a save failed with no fault: {first}")
        if cluster.storage.outage and rng.random() < 0.8:
            faults.maybe_await_recovery(cluster, rng, faults.end_outage(cluster))

    def _all_have_resumed(self):
        cluster = self.cluster
        return len(cluster.journal.since(cluster.launched, "resumed")) == len(cluster.job.processes)

    def finish(self):
        """A last job must clear away all that the others have left."""
        cluster = self.cluster
        for host in cluster.spare_hosts:
            cluster.lose_node(host)
        self.end_well(steps=4)
        if leaks := left_behind(cluster.storage, map(cluster.disk, cluster.hosts)):
            raise BrokenPromise(f"left behind: {leaks}")

    def end_well(self, steps):
        """Run a job that meets no fault. Even with no step, it must commit what it has resumed."""
        cluster = self.cluster
        faults.end_outage(cluster)
        self._launch({"save_interval": 2, "memory_interval": 1}, steps)
        outcomes = cluster.job.outcomes()
        cluster.job = None
        if any(outcomes):
            raise BrokenPromise(f"a job with no fault ended with {outcomes}")
        newest = self._check()
        resumed = cluster.journal.since(cluster.launched, "resumed")[0].step
        if newest < resumed:
            raise BrokenPromise(
                f"a job resumed step {resumed} and ended well, but the newest commit is {newest}"
            )

    def _check(self):
        """Check the journal and the new commits. Returns the step of the newest."""
        cluster, promises = self.cluster, self.cluster.promises
        promises.catch_up()
        commits = commits_in(cluster.storage.path)
        for commit in commits:
            if commit.attempt not in self._checked:
                check_commit(cluster.storage.path, commit, promises.tensors)
                self._checked.add(commit.attempt)
                self.tally["commits checked"] += 1
        steps = [0, *(commit.step for commit in commits)]
        lost = promises.committed.difference(steps)
        if self._options["keep_last"]:
            lost = {step for step in lost if step > max(steps)}
        if lost:
            raise BrokenPromise(f"the commits of steps {lost} were reported, and are gone")
        promises.committed.add(steps[-1])
        return steps[-1]
