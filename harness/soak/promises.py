"""What a restart must resume, given what the ranks were told and which faults have come since.

An acknowledged snapshot has, for the part of each rank, a copy in its node's memory and one in each partner's, and
with `local_dir` the same on their disks. A restart must resume it, or a later step, while each part has a copy
that no fault has touched.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from harness.soak import BrokenPromise

MEMORY = "memory"
DISK = "disk"


class Copy(NamedTuple):
    """Where a rank's part lies."""

    rank: int
    host: str
    tier: str
    is_replica: bool


@dataclass
class Snapshot:
    job: int
    step: int
    world_size: int
    copies: list[Copy]
    """Those that no fault has touched since the step was trained. Each rank's nearest comes first."""
    is_secured: bool
    """Whether it goes beyond its node's memory. If not, its future does not wait for its checksums, and each rank's
    future speaks for that rank alone."""
    told: set[int] = field(default_factory=set)
    """The ranks whose futures have completed."""

    @property
    def is_whole(self):
        return len({copy.rank for copy in self.copies}) == self.world_size

    def without(self, **where):
        """What is left if the copies with these fields are lost."""
        left = [copy for copy in self.copies if not where.items() <= copy._asdict().items()]
        return replace(self, copies=left)


def _copies_of(launch):
    """Where a job puts each snapshot."""
    hosts = list(dict.fromkeys(launch.hosts))
    copies = []
    for rank, own_host in enumerate(launch.hosts):
        for distance in range(launch.replicas + 1):
            host = hosts[(hosts.index(own_host) + distance) % len(hosts)]
            for tier in [MEMORY, DISK] if launch.has_disks else [MEMORY]:
                copies.append(Copy(rank, host, tier, is_replica=distance > 0))
    return copies


class Promises:
    """Follows a run's journal, and raises `BrokenPromise` at the first entry that breaks a promise."""

    def __init__(self, journal):
        self._journal = journal
        self._position = 0
        self.tally = Counter()
        self.tensors = {}
        """By rank and step, the fingerprint of the tensors."""
        self._states = {}
        """By rank and step, the fingerprint of the whole state."""
        self.committed = {0}
        """The steps that were reported committed, or found in the storage."""
        self.acknowledged = None
        """The newest acknowledged snapshot."""
        self._from_tiers = 0
        """The step that the last restart has resumed, until a fault touches any copy."""

        # Of the current job.
        self._launch = None
        self._has_lost_copies = False
        self._resumed = None
        self._begun = {}
        """By step, what a save of it would consist of."""
        self._unfinished = set()
        """The rank and step of each save whose future has yet to end."""
        self._last_begun = None
        """Of the last job that has trained. That save may have been acknowledged just before the ranks died."""

    def catch_up(self):
        """Check the entries that have come since the last call."""
        for entry in self._journal.since(self._position):
            self._position += 1
            match entry.event:
                case "launch":
                    self._launch, self._resumed, self._begun = entry, None, {}
                    self._unfinished = set()
                    self._has_lost_copies = False
                case "resumed":
                    self._check_resume(entry)
                case "trained":
                    self._check_state(entry)
                    self._begin(entry.step)
                case "saving":
                    self._unfinished.add((entry.rank, entry.step))
                case "acknowledged":
                    self._acknowledge(self._begun[entry.step], entry.rank)
                case "committed":
                    self.committed.add(entry.step)
                case "copies lost":
                    self._lose(entry.where)
            if entry.event in ("acknowledged", "committed", "failed"):
                self._unfinished.discard((entry.rank, entry.step))

    @property
    def snapshot_is_promised(self):
        """Whether a restart must resume the acknowledged snapshot, or a later one that has replaced it."""
        return bool(self.acknowledged and self.acknowledged.is_whole and self._last_begun.is_whole)

    def _begin(self, step):
        launch = self._launch
        if not launch.replicas:
            # Such a job has two buffers. While one is busy, the next save takes that of the newest snapshot.
            busy = {earlier for _, earlier in self._unfinished if earlier < step}
            for snapshot in self._begun.values():
                if snapshot.step < step and busy - {snapshot.step}:
                    snapshot.copies = snapshot.without(tier=MEMORY).copies
        if launch.uses_tiers and step not in self._begun:
            is_secured = launch.has_disks or launch.replicas > 0
            self._last_begun = Snapshot(launch.job, step, len(launch.hosts), _copies_of(launch), is_secured)
            self._begun[step] = self._last_begun

    def _acknowledge(self, snapshot, rank):
        snapshot.told.add(rank)
        if not snapshot.is_secured and len(snapshot.told) < snapshot.world_size:
            return
        if not self.acknowledged or snapshot.step > self.acknowledged.step:
            self.acknowledged = snapshot

    def _lose(self, where):
        """`where` holds the fields that the lost copies have."""
        self._has_lost_copies = True
        self._from_tiers = 0
        for snapshot in filter(None, [self.acknowledged, self._last_begun, *self._begun.values()]):
            snapshot.copies = snapshot.without(**where).copies

    def _check_state(self, entry):
        """Every state of a step, whether restored or trained again, must be the one first seen."""
        key = (entry.rank, entry.step)
        self.tensors.setdefault(key, entry.tensors)
        if self._states.setdefault(key, entry.state) != entry.state:
            raise BrokenPromise(f"rank {entry.rank} had a wrong state at step {entry.step}: {entry}")

    def _check_resume(self, entry):
        if entry.step and (entry.rank, entry.step) not in self._states:
            raise BrokenPromise(f"a step was resumed that was never trained: {entry}")
        self._check_state(entry)
        self.tally[f"ranks that resumed from {entry.source}"] += 1
        if self._resumed is None:
            self._resumed = entry.step
            self._check_resumed_step(entry.step)
        elif entry.step != self._resumed:
            raise BrokenPromise(f"the ranks resumed step {self._resumed} and step {entry.step}")

    def _check_resumed_step(self, step):
        committed = max(self.committed)
        if step < committed:
            raise BrokenPromise(f"step {committed} was committed, and step {step} was resumed")
        if step < self._from_tiers:
            raise BrokenPromise(
                f"step {self._from_tiers} was resumed, no copy was lost, and now step {step} is"
            )
        snapshot = self.acknowledged
        if snapshot and snapshot.step > committed:
            if self.snapshot_is_promised and step < snapshot.step:
                raise BrokenPromise(f"step {step} was resumed, though this was acknowledged: {snapshot}")
            fate = "promised" if self.snapshot_is_promised else "void, as all copies of a part were hit"
            self.tally[f"restarts with a snapshot beyond the commits: {fate}"] += 1
        if snapshot and step < snapshot.step:
            self.acknowledged = None
        if not self._has_lost_copies:
            self._from_tiers = step
