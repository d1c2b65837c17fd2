"""Keep the last snapshot from before training diverged. The saves that follow it would overwrite it."""

from collections.abc import Callable, Sequence
from enum import IntEnum

from ckptio.distributed.world import World
from ckptio.errors import CoordinationError, TornSnapshotError
from ckptio.listeners import log_divergence
from ckptio.log import log
from ckptio.saving.in_flight import InFlightSave
from ckptio.store.write.divergence import FloatSpan, has_diverged
from ckptio.tensors.finite import all_finite
from ckptio.tensors.gathering import items_in
from ckptio.tensors.stream import TensorStream
from ckptio.threads import ThreadPool


class ScanResult(IntEnum):
    """What a rank's part of a save holds. The highest of all ranks counts."""

    FINITE = 0
    DIVERGED = 1
    TORN = 2
    NOTHING = 3
    """The copy failed."""


class SnapshotGuard:
    """Once a save has diverged on any rank, all call `commit` for the finite snapshot before it.

    `finite` is the check thread's while a check is queued, and the training thread's after `drain`. All ranks make
    the same calls, so they then hold the same one.
    """

    def __init__(self, world: World, commit: Callable[[InFlightSave], None]) -> None:
        self.finite: InFlightSave | None = None
        """The newest save, if it is a snapshot that is finite on every rank."""
        self._world = world
        self._commit = commit
        self._channel = world.channel("divergence")
        self._check_thread = ThreadPool("ckptio-check")
        self._has_warned = False

    def commit_finite(self) -> None:
        snapshot, self.finite = self.finite, None
        if snapshot:
            self._commit(snapshot)

    def check_before_overwriting(self, what: str, stream: TensorStream, trained: Sequence[FloatSpan]) -> None:
        """Check the live tensors, for a save that has no other buffer than that of `finite`."""
        with self._world.main.exchange(what) as exchange:
            finite_by_rank = exchange.gather(_spans_are_finite(stream, trained), bool)
            is_finite = exchange.broadcast(all(finite_by_rank), bool)
        if is_finite:
            self.finite = None
        else:
            self.commit_finite()

    def check_behind(
        self, save: InFlightSave, buffer: Callable[[], memoryview], then: Callable[[], None]
    ) -> None:
        """Check a save in its buffer, behind training. `then` comes after any call of `commit`, to keep the order."""

        def check() -> None:
            try:
                with self._channel.exchange(f"the check of step {save.step}") as exchange:
                    results = exchange.gather(_scan(save, buffer), ScanResult)
                    result = exchange.broadcast(max(results, default=None), ScanResult)
                self._act_on(save, result)
            except CoordinationError as error:  # The next call that needs the missing rank raises.
                log.error("Step %d could not be checked for NaN: %s", save.step, error)
            finally:
                then()

        self._check_thread.submit(check)

    def _act_on(self, save: InFlightSave, result: ScanResult) -> None:
        if result is ScanResult.FINITE:
            self.finite = None if save.durable else save
            self._has_warned = False
        elif result is ScanResult.DIVERGED:
            if self._world.rank == 0 and not save.durable and not self._has_warned:
                log_divergence(save.step)  # That of a durable save comes with its commit.
            self._has_warned = True
            self.commit_finite()
        elif result is ScanResult.TORN:
            save.is_torn = True

    def drain(self, timeout: float | None = None) -> bool:
        return self._check_thread.drain(timeout)

    def close(self, wait: bool) -> None:
        self._check_thread.stop(wait)


def _scan(save: InFlightSave, buffer: Callable[[], memoryview]) -> ScanResult:
    save.wait_until_staged()
    if save.error:
        return ScanResult.TORN if isinstance(save.error, TornSnapshotError) else ScanResult.NOTHING
    if save.bypasses_agent:  # Its plan does not describe the buffer, and the write has looked already.
        assert save.manifest is not None
        diverged = save.manifest.diverged
    else:
        diverged = has_diverged(save.write_plan.trained, buffer())
    return ScanResult.DIVERGED if diverged else ScanResult.FINITE


def _spans_are_finite(stream: TensorStream, spans: Sequence[FloatSpan]) -> bool:
    return all_finite(
        [stream.tensors[item] for span in spans for item in items_in(stream, span.start, span.stop)]
    )
