"""What the traces of all ranks prove."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ckptio.check.comparison import TraceComparison
from ckptio.check.faults import RULES, ResumeFault, quoted
from ckptio.check.trace import Trace


class FirstDifference(NamedTuple):
    step: int
    entry: str


@dataclass(frozen=True, kw_only=True)
class ResumeVerdict:
    faults: dict[ResumeFault, list[int]]
    """Each with the ranks that show it. The likeliest cause of the others comes first."""
    first_difference: FirstDifference | None
    """Among the results: the weights, and the other tensors of `state`."""
    is_nondeterministic: bool
    has_compared: bool
    """Whether the launches have any moment in common."""
    notes: list[str]
    launches: int
    ranks: int
    start_step: int | None
    start_url: str | None
    """What the straight launch has resumed, if anything."""
    saved_step: int
    last_step: int


def needs_repeat(straight: list[Trace], restart: list[Trace]) -> bool:
    """Whether something differs that may differ between any two launches."""
    by_rank = _compare(straight, restart, None)
    if any(fault.kind in ("resume", "url") for fault in _find_faults(by_rank)):
        return False
    return any(
        aligned.differing_entries()
        or aligned.differs(lambda moment: (moment.weights, moment.rates, moment.random))
        for traces in by_rank
        for aligned in traces.moments
    )


def judge(
    straight: list[Trace], restart: list[Trace] | None = None, repeat: list[Trace] | None = None
) -> ResumeVerdict:
    """Each argument has a trace for each rank."""
    by_rank = _compare(straight, restart, repeat)
    first = by_rank[0]
    faults = _find_faults(by_rank)
    changes = [changed for traces in by_rank if (changed := traces.first_changed_result())]
    started = next((run for run in first.straight.runs.values() if run.start is not None), None)
    compared = first.calls or first.updates[:-1]  # The last update is not made.
    return ResumeVerdict(
        faults=faults,
        first_difference=FirstDifference(*min(changes, key=lambda changed: changed[0])) if changes else None,
        is_nondeterministic=any(traces.is_nondeterministic for traces in by_rank),
        has_compared=any(traces.moments for traces in by_rank),
        notes=[] if faults else list(_notes(first)),
        launches=sum(launch is not None for launch in (straight, restart, repeat)),
        ranks=len(straight),
        start_step=started.start if started else None,
        start_url=started.start_url if started else None,
        saved_step=first.saved_step,
        last_step=max((aligned.step for aligned in compared), default=first.saved_step),
    )


def _compare(
    straight: list[Trace], restart: list[Trace] | None, repeat: list[Trace] | None
) -> list[TraceComparison]:
    of_restart, of_repeat = (
        {trace.status.rank: trace for trace in traces or ()} for traces in (restart, repeat)
    )
    return [
        TraceComparison(trace, of_restart.get(trace.status.rank), of_repeat.get(trace.status.rank))
        for trace in straight
    ]


def _find_faults(by_rank: list[TraceComparison]) -> dict[ResumeFault, list[int]]:
    faults: dict[ResumeFault, list[int]] = {}
    for rules in RULES:
        for rule in rules:
            for traces in by_rank:
                for fault in rule(traces):
                    faults.setdefault(fault, []).append(traces.rank)
        if any(fault.step is not None for fault in faults):
            break
    return faults


def _notes(traces: TraceComparison) -> Iterator[str]:
    """What is no fault in the compared steps, but may be one in the real run."""
    if traces.restart is None:
        return
    for url, run in traces.straight.runs.items():
        if run.has_resumed and not run.autoresume:
            yield f"A real restart will be refused, since `autoresume` is off for {url}. It was checked as if on."
        if run.fixed_step is not None:
            yield (
                f"The script calls resume({run.fixed_step}), so a real restart goes back to that step. It was "
                "checked as if it called resume()."
            )
        restarted = traces.restart.runs.get(url, run)
        if run.start is None and restarted.initial_weights != run.initial_weights:
            yield (
                "The first weights are not seeded. A resume is exact all the same, but a job that is restarted "
                "before its first save begins with others."
            )
    counters = list(filter(traces.moves, traces.unrestored_variables("integer")))
    if names := [
        *traces.unrestored_variables("generator"),
        *traces.unrestored_variables("weights"),
        *counters,
    ]:
        yield (
            f"These variables are not restored: {quoted(names)}. If training depends on one, put it in `state`."
        )
    clocks = {
        name: None for call in traces.calls for name in call.differing_entries() if call.entry_varies(name)
    }
    if clocks and not traces.is_nondeterministic:
        yield f"These values differ at every launch, as a clock does, and were not judged: {quoted(list(clocks))}."
