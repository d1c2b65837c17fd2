"""A rank's buffers as a whole: make them ahead of the first save, and keep as many as there is memory for."""

import threading
from collections.abc import Collection, Sequence

import torch

from ckptio.agent.buffers import spare_memory
from ckptio.device.pinning import can_pin
from ckptio.device.room import room_on
from ckptio.distributed.world import World
from ckptio.saving.in_flight import SaveStatus
from ckptio.saving.late_proofs import LARGEST_STANDBY
from ckptio.saving.securer import Securer
from ckptio.saving.slots import Budget, Slots
from ckptio.saving.staging import Staging
from ckptio.tensors.stream import TensorStream


class BufferPool:
    """It is the training thread's, but for `prepare`. All ranks want the same at the same save."""

    def __init__(
        self, world: World, securer: Securer, *, snapshots: bool, replicas: int | None, late_copy: bool
    ) -> None:
        """`replicas` is the user's option."""
        self.staging = Staging(len(world.node_ranks), world.timeout, late=late_copy)
        self.slots = Slots(Budget(buffers=1), lambda: securer.acknowledged)
        self.must_count = False
        """Whether the next save has to check the memory, even if its plan is the old one."""
        self._world = world
        self._securer = securer
        self._replicas = min(1 if replicas is None else replicas, len(world.nodes) - 1)
        if snapshots:
            self.want_snapshots()
            self.slots.count = self.slots.wanted.buffers

    def want_snapshots(self) -> None:
        self._want(Budget(buffers=2, replicas=self._replicas))

    def want_second_buffer(self) -> None:
        """For a save that is put off. It needs no replicas in a job that has none."""
        self._want(self.slots.wanted._replace(buffers=2))

    def _want(self, budget: Budget) -> None:
        if budget != self.slots.wanted:
            self.slots.wanted = budget
            self.must_count = True

    @property
    def is_short(self) -> bool:
        """Whether it had less memory than it wanted, when it last looked."""
        slots = self.slots
        return (
            slots.count < slots.wanted.buffers + bool(slots.wanted.replicas)
            or slots.replicas < slots.wanted.replicas
        )

    def agree_on_budget(self, what: str, stream: TensorStream) -> Budget:
        budget = self.slots.agree_on_budget(
            self._world,
            what,
            needed=stream.size,
            held=self._held(),
            has_gpus=self._clones_on(stream.devices()),
        )
        self.must_count = False
        if budget.replicas < self.slots.replicas:
            self._securer.keep_buffers_for(budget.replicas)
        return budget

    def withdraw_one(self) -> None:
        """Free the buffer of a save that only waits its turn to be secured, if there is one.

        A snapshot that the script itself has asked for keeps its buffer.
        """
        for save in self.slots.busy():
            is_only_queued = save.status in (SaveStatus.IN_MEMORY, SaveStatus.COMMITTED, SaveStatus.FAILED)
            if is_only_queued and (save.is_scheduled or save.durable) and self._securer.withdraw(save):
                return

    def has_room_for_standby(self, size: int, standby_size: int, devices: Sequence[torch.device]) -> bool:
        if not self._clones_on(devices) or self.must_count:
            return False
        size += standby_size
        count = self.slots.count
        return (
            standby_size <= LARGEST_STANDBY
            and (self.staging.size >= count * size or self._likely_count(size, devices) >= count)
            and all(room_on(device).measure().for_clones >= size for device in devices)
        )

    def prepare(self, size: int, devices: Sequence[torch.device], stop: threading.Event) -> None:
        """On the staging thread: touch and pin the pages for saves of about `size` bytes."""
        count = self._likely_count(size, devices)
        if not self._clones_on(devices):
            count = min(count, 2)  # The third is a reserve.
        self.staging.prepare(count, size, devices, stop)

    def _held(self) -> int:
        return self.staging.size + self._securer.partners.size

    def _clones_on(self, devices: Collection[torch.device]) -> bool:
        """Whether there are devices, and saves copy from them late."""
        return self.staging.can_clone and bool(devices) and all(map(can_pin, devices))

    def _likely_count(self, size: int, devices: Collection[torch.device]) -> int:
        """How many buffers of `size` bytes this node has the memory for, if all ranks and nodes are alike."""
        ranks = len(self._world.node_ranks)
        room = self._held() * ranks + max(spare_memory(), 0)
        replicas = [size * ranks] * self.slots.wanted.replicas
        return self.slots.budget_for(size * ranks, replicas, room, has_gpus=self._clones_on(devices)).buffers
