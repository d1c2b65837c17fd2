"""The one part in which background and blocking saves differ."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch

from ckptio.saving.in_flight import InFlightSave
from ckptio.saving.late_proofs import LateProofs
from ckptio.saving.request import Obstacles, SaveCall, SaveDecision
from ckptio.store.write.divergence import FloatSpan
from ckptio.tensors.flatten import FlatState
from ckptio.tensors.stream import TensorStream


class WritePath(ABC):
    """How a rank's bytes get to the storage. The training thread makes every call.

    The defaults suit a path with no buffers and no threads.
    """

    @property
    def is_short_of_memory(self) -> bool:
        """Whether it would keep more buffers or replicas if it could."""
        return False

    @property
    def can_stage(self) -> bool:
        """Whether it has a buffer and an agent. If not, saves block, and snapshots go to the storage too."""
        return False

    # A save calls these, in this order.

    @abstractmethod
    def before_capture(self, call: SaveCall) -> Obstacles:
        """Wait for whatever of an earlier save is in this one's way. A scheduled save does not wait for a stall."""

    def agent_problem(self) -> str | None:
        """Why this rank's agent cannot serve, if it has one."""
        return None

    def would_overwrite_snapshot(self) -> bool:
        """Whether the next save would take the buffer of the newest snapshot that is known to be finite."""
        return False

    def has_room_for_standby(self, size: int, standby_size: int, devices: Sequence[torch.device]) -> bool:
        """Whether it can stage a standby behind a stream of `size` bytes, and clone both on these devices."""
        return False

    def make_room(
        self, call: SaveCall, stream: TensorStream, trained: list[FloatSpan], decision: SaveDecision
    ) -> bool:
        """Get ready for `stream`, whose trained parameters are at `trained`. All ranks are here, and may talk.

        Returns whether the save can be made, which is the same on all ranks.
        """
        return decision.is_durable(call) or not call.is_scheduled

    def stage(
        self, save: InFlightSave, stream: TensorStream, flat: FlatState, late_proofs: LateProofs | None
    ) -> None:
        """Copy the bytes as they are now, if it can, and have threads see the save through to its end."""
        return

    @abstractmethod
    def write_and_commit(self, save: InFlightSave, stream: TensorStream) -> None:
        """If the save was not staged, see it through on this thread."""

    # The job calls these.

    def prepare_buffers(self, size: int, delay: float) -> None:
        """After `delay` seconds, get ready for saves of about `size` bytes on this rank."""
        return

    def run_in_turn(self, work: Callable[[], None]) -> None:
        """Do `work`, behind training if that is possible, and before any later save's commit."""
        work()

    def agent_with_saves(self) -> str | None:
        """The address of the agent, if it holds saves of this job."""
        return None

    def commit_newest_snapshot(self, is_wanted: Callable[[InFlightSave], bool]) -> None:
        """If the newest save is a snapshot, and is wanted. All ranks call this, when no save is in flight."""
        return

    def forget_snapshots(self) -> None:
        """The job goes back to a checkpoint, so that no rescue must commit them."""
        return

    def pause(self) -> None:
        """Return once no thread of this process is using the state or a buffer."""
        return

    def drain(self) -> None:
        """Wait until every save so far has ended."""
        return

    def before_end(self) -> None:
        """The job is about to end, well or not."""
        return

    def drain_while_moving(self) -> bool:
        """`drain` for a job that has failed. It gives up on a stall, and then returns False."""
        return True

    def close(self, *, finished: bool, wait: bool) -> None:
        """`finished` says that the job has ended well. Without `wait`, threads are left to end by themselves."""
        return
