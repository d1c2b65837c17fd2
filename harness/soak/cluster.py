"""The hosts and the storage of one run, and the job that is on them."""

import time
from collections import Counter

from harness import nodes
from harness.ranks import Job
from harness.soak import BrokenPromise
from harness.soak.journal import Journal
from harness.soak.promises import MEMORY, Promises
from harness.soak.storage import FlakyStorage
from harness.soak.training import disk_of, train

PATIENCE = 120
"""Seconds after which a job counts as stuck. That is far below the default `timeout` and the grace period."""
_ENV = {"CKPTIO_GRACE_SECONDS": "600"}


class JobEnded(Exception):
    """A rank has raised before the job was meant to end."""


class Cluster:
    """What faults act on. Whatever loses a copy of a snapshot notes that in the journal, once it has happened."""

    def __init__(self, folder, sizes):
        self.folder = folder
        self.storage = FlakyStorage(folder)
        self.storage.create()
        self.journal = Journal(folder / "journal")
        self.promises = Promises(self.journal)
        self.faults = Counter()
        self.sizes = {f"host{number}": size for number, size in enumerate(sizes)}
        """For the host of each node, in their order, how many ranks it has."""
        self.spare_hosts = ["spare0", "spare1"]
        """Those that the scheduler has not given to the job. Their agents live on."""
        self.script = None
        self.job = None
        self.launched = 0
        """The job's position in the journal."""

    @property
    def hosts(self):
        return list(self.sizes)

    def disk(self, host):
        return disk_of(self.folder, host)

    def launch(self, script):
        hosts = [host for host, size in self.sizes.items() for _ in range(size)]
        self.script = script
        self.launched = self.journal.add(
            "launch",
            job=script.number,
            hosts=hosts,
            replicas=min(script.options.get("replicas", 1), len(self.sizes) - 1),
            has_disks=script.has_disks,
            uses_tiers=script.uses_tiers,
            script=repr(script),
        )
        self.job = Job(len(hosts), train, script, nodes=list(self.sizes.values()), hosts=self.hosts, env=_ENV)

    def reap(self):
        """Kill what is left of the job's ranks."""
        if self.job:
            nodes.kill(self.ranks())
            self.job.outcomes()
            self.job = None

    def ranks(self, host=None):
        return nodes.ranks(self.job, host) if self.job else []

    def agents(self, host=None):
        return nodes.agents(self.storage.url, host)

    def note_fault(self, kind, **details):
        """Count a fault, and return its position in the journal."""
        self.faults[kind] += 1
        return self.journal.add("fault", kind=kind, **details)

    def note_lost_copies(self, **where):
        """`where` holds the fields of `promises.Copy` that all these copies have."""
        return self.journal.add("copies lost", where=where)

    def kill_agents(self, host):
        nodes.kill(self.agents(host))
        return self.note_lost_copies(host=host, tier=MEMORY)

    def lose_node(self, host):
        nodes.lose_node(self.storage.url, host, self.job, self.disk(host))
        self.note_lost_copies(host=host)

    def raise_if_ended(self):
        if raised := self.journal.since(self.launched, "raised"):
            raise JobEnded(raised[0].error)

    def await_entry(self, what, position, *events, after_step=-1):
        """Wait while the job trains, for an entry from `position` on. Returns the first that has come."""

        def entry():
            self.raise_if_ended()
            for entry in self.journal.since(position):
                if entry.event in events and getattr(entry, "step", 0) > after_step:
                    return entry
            return None

        return self.await_truth(what, entry)

    def await_truth(self, what, look):
        """Wait until `look` returns something true, and return that."""
        started = time.monotonic()
        while not (seen := look()):
            waited = time.monotonic() - started
            if waited > PATIENCE:
                raise BrokenPromise(f"waited {PATIENCE} s in vain for {what}")
            time.sleep(min(0.002 + waited / 100, 0.1))
        return seen
