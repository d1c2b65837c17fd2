"""One rank's traces side by side."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ckptio.check.trace import Moment, Trace


class AlignedMoment(NamedTuple):
    """The same moment in each launch."""

    step: int
    """The script's number of the step that it belongs to."""
    straight: Moment
    restart: Moment
    repeat: Moment | None

    def differs(self, part: Callable[[Moment], Any]) -> bool:
        return bool(part(self.straight) != part(self.restart))

    def varies(self, part: Callable[[Moment], Any]) -> bool:
        """Whether even the two restarts differ, as a clock or nondeterministic arithmetic makes them."""
        return self.repeat is not None and part(self.repeat) != part(self.restart)

    def differing_entries(self) -> list[str]:
        straight, restart = self.straight.entries, self.restart.entries
        return [name for name in straight | restart if straight.get(name) != restart.get(name)]

    def entry_varies(self, name: str) -> bool:
        return self.varies(lambda moment: moment.entries.get(name))


class TraceComparison:
    """`restart` is missing if that launch was of no use or has failed, and `repeat` if it was not needed."""

    def __init__(self, straight: Trace, restart: Trace | None, repeat: Trace | None) -> None:
        self.straight = straight
        self.restart = restart
        self.repeat = repeat
        self.rank = straight.status.rank
        self.saved = {url: run.saved for url, run in straight.runs.items() if run.saved is not None}
        self.saved_step = straight.saved_step
        self.moments = list(self._align())
        self.updates = [moment for moment in self.moments if moment.straight.step is None]
        self.calls = [moment for moment in self.moments if moment.straight.step is not None]

    def _align(self) -> Iterator[AlignedMoment]:
        of_restart, of_repeat = _numbered(self.restart), _numbered(self.repeat)
        for key, moment in _numbered(self.straight).items():
            if key in of_restart and (moment.step is None or moment.source in self.saved):
                yield AlignedMoment(self._step_of(moment), moment, of_restart[key], of_repeat.get(key))

    def _step_of(self, moment: Moment) -> int:
        """An update belongs to the step of the call that follows it. Where calls are rare, the steps are counted."""
        if moment.step is not None:
            return moment.step
        following = (call.step for call in self.straight.moments if call.steps_done == moment.steps_done + 1)
        return next((step for step in following if step is not None), self.saved_step + moment.steps_done + 1)

    @property
    def is_nondeterministic(self) -> bool:
        """Whether the two restarts have come to different weights."""
        if len(self.updates) > 1:
            return any(update.varies(lambda moment: moment.weights) for update in self.updates)
        return any(
            value.kind == "tensor" and call.entry_varies(name)
            for call in self.calls
            for name, value in call.restart.entries.items()
        )

    def first_changed_result(self) -> tuple[int, str] | None:
        """The step at which the weights or a tensor of `state` first differ, and its name.

        Unless the arithmetic is nondeterministic, a tensor that varies between any two launches holds a clock.
        """
        is_nondeterministic = self.is_nondeterministic
        for aligned in self.moments:
            if aligned.differs(lambda moment: moment.weights):
                return max(aligned.step - 1, self.saved_step), "weights"
            for name in aligned.differing_entries():
                value = aligned.straight.entries.get(name)
                if (
                    value
                    and value.kind == "tensor"
                    and (is_nondeterministic or not aligned.entry_varies(name))
                ):
                    return aligned.step, name
        return None

    def unrestored_variables(self, kind: str) -> list[str]:
        """The script's variables of one kind that differ from the first moment to the last."""
        straight, restart = self.straight, self.restart
        if restart is None:
            return []
        return [
            name
            for name, first in straight.first_variables.items()
            if first.kind == kind
            and restart.first_variables.get(name, first) != first
            and restart.last_variables.get(name) != straight.last_variables.get(name)
        ]

    def variable_varies(self, variable: str) -> bool:
        """Whether even the two restarts differ in it at their first moment."""
        if self.restart is None or self.repeat is None:
            return False
        return self.restart.first_variables.get(variable) != self.repeat.first_variables.get(variable)

    def moves(self, variable: str) -> bool:
        """Whether the compared steps change it."""
        return self.straight.first_variables.get(variable) != self.straight.last_variables.get(variable)


def _numbered(trace: Trace | None) -> dict[tuple[str, int], Moment]:
    """The moments, by their source and their place among those of that source."""
    counts: Counter[str] = Counter()
    numbered = {}
    for moment in trace.moments if trace else ():
        counts[moment.source] += 1
        numbered[moment.source, counts[moment.source]] = moment
    return numbered
