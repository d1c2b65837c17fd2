"""A rank's staging buffers: how many there is memory for, and which save each holds."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ckptio.agent.buffers import spare_memory
from ckptio.distributed.world import World
from ckptio.log import format_size, log
from ckptio.saving.in_flight import InFlightSave, SaveStatus
from ckptio.saving.partners import REPLICA_BUFFERS

MOST_BUFFERS = 3
"""One that is being written, the newest snapshot, and the next. To overwrite that snapshot would leave a job with
replicas unprotected for a while. On a GPU it would cost a wait, and leave no snapshot at all during the late copy."""
_SECONDS_BETWEEN_LOOKS = 0.02


class Budget(NamedTuple):
    """What each rank may keep in memory."""

    buffers: int
    replicas: int = 0


class _MemoryReport(NamedTuple):
    """One rank's figures, in bytes."""

    needed: int
    """For one buffer."""
    held: int
    """By its buffers so far, those for replicas too."""
    spare: int
    """On its node."""
    has_gpus: bool


class Slots:
    """A slot is the number of a staging buffer. Only the training thread uses this."""

    def __init__(self, wanted: Budget, acknowledged: Callable[[], InFlightSave | None]) -> None:
        """`acknowledged` gives the newest save that is in all tiers."""
        self.wanted = wanted
        """One buffer, or two for a job that takes snapshots."""
        self.count = wanted.buffers
        """How many there is memory for, which with plenty may be a third. It is the same on all ranks."""
        self.replicas = 0
        """Likewise."""
        self.saves: dict[int, InFlightSave] = {}
        """The last save in each slot."""
        self._acknowledged = acknowledged

    # Which one to use

    def free(self) -> int | None:
        """A buffer that nothing is at work on. Of several, the one with the oldest save."""
        # Before the look at `acknowledged`, which is set before a save comes to rest.
        at_rest = [
            slot for slot in range(self.count) if slot not in self.saves or self.saves[slot].is_at_rest
        ]
        protected = self._protected()
        usable = [slot for slot in at_rest if protected is None or self.saves.get(slot) is not protected]
        if self.replicas:  # The pages of a new buffer cost far more than the copy, so the third is a reserve.
            newest = max(range(self.count), key=self._number_in)
            usable = [slot for slot in usable if slot in self.saves and slot != newest] or usable
        return min(usable, key=self._number_in, default=None)

    def _protected(self) -> InFlightSave | None:
        """The save that a lost node must not cost. For that, every other node must still have its own part."""
        acknowledged = self._acknowledged() if self.replicas else None
        committed = [save.number for save in self.saves.values() if save.status is SaveStatus.COMMITTED]
        return acknowledged if acknowledged and acknowledged.number > max(committed, default=0) else None

    def _number_in(self, slot: int) -> int:
        """That of the save which a slot holds, or 0 if it holds none that is of any use."""
        save = self.saves.get(slot)
        return save.number if save and not save.is_torn else 0

    def becomes_free(self, timeout: float) -> bool:
        """Wait until `free` has a buffer, or for `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while self.free() is None:
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            if busy := self.busy():
                busy[0].wait_until_at_rest(min(left, _SECONDS_BETWEEN_LOOKS))
        return True

    def wait_for_free(self) -> int:
        self.becomes_free(float("inf"))
        slot = self.free()
        assert slot is not None
        return slot

    def busy(self) -> list[InFlightSave]:
        """The saves that are not at rest, oldest first."""
        return sorted(
            (save for save in self.saves.values() if not save.is_at_rest), key=lambda save: save.number
        )

    # How many to have

    def budget_for(self, own: int, replicas: Sequence[int], room: int, *, has_gpus: bool) -> Budget:
        """What fits in `room` bytes on a node.

        One buffer on each of its ranks takes `own` in all. `replicas` has the same for each node whose parts it is
        to hold.
        """
        for count in range(len(replicas), 0, -1):
            left = room - REPLICA_BUFFERS * sum(replicas[:count])
            if 2 * own <= left:
                return Budget(MOST_BUFFERS if MOST_BUFFERS * own <= left else 2, count)
        wanted = self.wanted.buffers
        if has_gpus and wanted > 1 and own * MOST_BUFFERS <= room // 2:
            return Budget(MOST_BUFFERS)
        return Budget(wanted if own * wanted <= room else room // own)

    def agree_on_budget(self, world: World, what: str, *, needed: int, held: int, has_gpus: bool) -> Budget:
        """All ranks call this, and learn what every node has the memory for."""
        with world.main.exchange(what) as exchange:
            reports = exchange.gather(_MemoryReport(needed, held, spare_memory(), has_gpus), _MemoryReport)
            return exchange.broadcast(
                self._affordable(world.nodes, reports) if exchange.leads else None, Budget
            )

    def _affordable(self, nodes: list[list[int]], reports: list[_MemoryReport]) -> Budget:
        has_gpus = any(report.has_gpus for report in reports)
        needed = [sum(reports[rank].needed for rank in ranks) for ranks in nodes]
        least = Budget(MOST_BUFFERS, self.wanted.replicas)
        for node, ranks in enumerate(nodes):
            held = sum(reports[rank].held for rank in ranks)
            room = held + max(min(reports[rank].spare for rank in ranks), 0)
            replicas = [needed[node - distance] for distance in range(1, self.wanted.replicas + 1)]
            budget = self.budget_for(needed[node], replicas, room, has_gpus=has_gpus)
            if budget.buffers < min(least.buffers, self.wanted.buffers) or budget.replicas < least.replicas:
                wanted_size = self.wanted.buffers * needed[node] + REPLICA_BUFFERS * sum(replicas)
                self._warn(ranks[0], room, wanted_size, budget)
            least = Budget(min(least.buffers, budget.buffers), min(least.replicas, budget.replicas))
        return least

    def _warn(self, rank: int, room: int, wanted_size: int, budget: Budget) -> None:
        outcomes = []
        if not budget.buffers:
            outcomes.append("Saves will block, in bounded memory, and `memory_interval` is off.")
        elif budget.buffers < self.wanted.buffers:
            outcomes.append("Snapshots will wait for saves to storage.")
        if budget.buffers and budget.replicas < self.wanted.replicas:
            outcomes.append(f"Snapshots will have {budget.replicas} replicas, not {self.wanted.replicas}.")
        log.warning(
            "The node of rank %d has %s to spare, and its buffers would take %s. %s",
            rank,
            format_size(room),
            format_size(wanted_size),
            " ".join(outcomes),
        )
