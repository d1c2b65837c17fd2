"""The first phase of a load: choose a commit, and another if that one is damaged."""

from collections.abc import Sequence
from typing import NamedTuple

from ckptio import events
from ckptio.distributed.world import World
from ckptio.errors import CorruptError, PrunedError, sendable
from ckptio.format.records import Commit
from ckptio.listeners import Listeners
from ckptio.log import log
from ckptio.store.catalog import candidates
from ckptio.store.run import Run


class _Choice(NamedTuple):
    commit: Commit
    damage: tuple[str, ...]
    """What was wrong with each checkpoint that came before it."""


class Chooser:
    """Rank 0 goes through the candidates, best first, and tells the others."""

    def __init__(
        self,
        run: Run,
        sequences: list[int],
        step: int | None,
        world: World,
        listeners: Listeners,
        *,
        may_fall_back: bool,
        damage: Sequence[str] = (),
    ) -> None:
        """`damage` is what was wrong with the snapshots that were tried first."""
        self._url = run.url
        self._newest = sequences[-1]
        self._step = step
        self._world = world
        self._listeners = listeners
        self._may_fall_back = may_fall_back
        self._candidates = candidates(run, sequences, step)
        self._damage = list(damage)

    def choose(self, what: str) -> Commit:
        """The next commit to try. All ranks call this."""
        commit, damage = self._world.main.ask_leader(what, self._next_candidate, _Choice)
        if damage or (self._step is None and commit.sequence != self._newest):
            self._listeners.emit(events.FellBack(commit.step, damage))
        return commit

    def note_damage(self, error: CorruptError) -> None:
        if not self._may_fall_back:
            raise error
        self._damage.append(sendable(str(error)))
        if self._world.rank == 0:
            log.warning("A checkpoint is damaged: %s", error)

    def _next_candidate(self) -> _Choice:
        for candidate in self._candidates:
            if isinstance(candidate, Commit):
                return _Choice(candidate, tuple(self._damage))
            self.note_damage(candidate)
        if not self._damage:
            raise PrunedError(f"The checkpoints at {self._url} were deleted while they were being read.")
        which = "Every checkpoint" if self._step is None else f"Step {self._step}"
        raise CorruptError(f"{which} at {self._url} is damaged. {' '.join(self._damage[:3])}")
