"""What each rank tells rank 0 at the start of a save, and what rank 0 decides."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from ckptio.format import records
from ckptio.format.names import entry_name
from ckptio.format.records import Entry
from ckptio.saving.arguments import Metrics
from ckptio.saving.failures import Failure, oldest
from ckptio.saving.outage import OutageReport
from ckptio.saving.proofs import proofs_differ
from ckptio.tensors.flatten import FlatState


class SaveCall(NamedTuple):
    """What the user has asked for."""

    step: int
    capture: Callable[[int], FlatState]
    metrics: Metrics | None
    durable: bool
    is_scheduled: bool
    """Whether it comes from `maybe_save`."""

    @property
    def what(self) -> str:
        return f"save({self.step})" if self.durable else f"save({self.step}, durable=False)"


class EntrySummary(NamedTuple):
    path: list[str | int]
    kind: str
    digest: str
    """Of its plain values."""


class Obstacles(NamedTuple):
    """What a save by `maybe_save` has not waited for."""

    is_stalled: bool = False
    """The last save to storage makes no progress, so this one is put off. It is kept as a snapshot if it can be."""
    lacks_buffer: bool = False


class SaveRequest(Struct, array_like=True):
    """What a rank brings to a save. Its size does not grow with the number of tensors."""

    entries: list[EntrySummary]
    needs_plan: bool
    """Whether its tensors differ from those that the last plan was made for."""
    proofs: dict[str, bytes]
    """Digests of what it is believed to share with replicas, as far as that is in host memory."""
    earlier_failure: Failure | None = None
    agent_problem: str | None = None
    has_trained: bool = False
    """Whether it has parameters to check for NaN."""
    overwrites_snapshot: bool = False
    """Whether its only free buffer holds the newest snapshot, and that is finite."""
    has_device_proofs: bool = False
    """Whether it shares tensors on a device too. Their proofs take another exchange."""
    can_prove_late: bool = False
    """Whether that exchange may wait until `save` has returned."""
    obstacles: Obstacles = Obstacles()
    must_count_buffers: bool = False
    """Whether it is short of memory, and some has been freed."""
    outage: OutageReport = OutageReport()
    """The ranks' clocks differ, so all go by rank 0's."""


class SaveDecision(Struct, array_like=True):
    """Rank 0's reply. A flag is true of the job if it is true of any rank, unless it says otherwise."""

    keepers: dict[str, list[int]]
    """For each entry, the ranks that store its plain values: one for each different value."""
    needs_plan: bool
    earlier_failure: Failure | None
    agent_problem: str | None
    has_trained: bool
    overwrites_snapshot: bool
    has_device_proofs: bool
    can_prove_late: bool
    """Of all ranks."""
    obstacles: Obstacles
    must_count_buffers: bool
    outage: OutageReport

    def is_durable(self, call: SaveCall) -> bool:
        """Whether the call's save goes to the storage now."""
        return call.durable and not self.obstacles.is_stalled


def summarize_entries(flat: FlatState) -> list[EntrySummary]:
    return [
        EntrySummary(path, kind, records.digest(flat.values[entry_name(path)])) for path, kind in flat.entries
    ]


def index_entries(requests: list[SaveRequest]) -> list[Entry]:
    """The entries for the checkpoint's index, each with its ranks in groups that hold equal plain values."""
    kinds: dict[tuple[str | int, ...], str] = {}
    ranks_by_digest: dict[tuple[str | int, ...], dict[str, list[int]]] = {}
    for rank, request in enumerate(requests):
        for summary in request.entries:
            path = tuple(summary.path)
            kinds.setdefault(path, summary.kind)
            ranks_by_digest.setdefault(path, {}).setdefault(summary.digest, []).append(rank)
    return [Entry(list(path), kind, list(ranks_by_digest[path].values())) for path, kind in kinds.items()]


def decide(requests: list[SaveRequest], entries: list[Entry]) -> SaveDecision:
    agent_problems = [request.agent_problem for request in requests if request.agent_problem]
    overwrites_snapshot = any(request.overwrites_snapshot for request in requests)
    # Late proofs need an agent. And the check before an overwrite needs a plan that is known to be right.
    may_prove_late = not (agent_problems or overwrites_snapshot)
    return SaveDecision(
        keepers={entry_name(entry.path): [group[0] for group in entry.groups] for entry in entries},
        needs_plan=any(request.needs_plan for request in requests)
        or proofs_differ(request.proofs for request in requests),
        earlier_failure=oldest(request.earlier_failure for request in requests),
        agent_problem=agent_problems[0] if agent_problems else None,
        has_trained=any(request.has_trained for request in requests),
        overwrites_snapshot=overwrites_snapshot,
        has_device_proofs=any(request.has_device_proofs for request in requests),
        can_prove_late=may_prove_late and all(request.can_prove_late for request in requests),
        obstacles=Obstacles(
            is_stalled=any(request.obstacles.is_stalled for request in requests),
            lacks_buffer=any(request.obstacles.lacks_buffer for request in requests),
        ),
        must_count_buffers=any(request.must_count_buffers for request in requests),
        outage=requests[0].outage if requests else OutageReport(),
    )
