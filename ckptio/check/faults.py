"""The faults that a rank's traces can show, with one rule for each.

The first moment after the restart comes before any new arithmetic has reached the weights, so a difference there is
a fault for certain. A later one is a fault only if the two restarts agree with each other.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ckptio.check.comparison import AlignedMoment, TraceComparison
from ckptio.check.trace import Moment
from ckptio.errors import listed


class ResumeFault(NamedTuple):
    kind: str
    """A word for programs; docs/check-resume.md lists them."""
    step: int | None
    """The first step that differs. `None` if the fault shows only after the compared steps."""
    entry: str | None
    what: str
    cause: str


Rule = Callable[[TraceComparison], Iterator[ResumeFault]]


def quoted(names: list[str]) -> str:
    return listed(map(repr, names))


def _first_repeatable(
    traces: TraceComparison, moments: list[AlignedMoment], part: Callable[[Moment], object]
) -> AlignedMoment | None:
    """The first of `moments` at which a part differs, if that is not by chance."""
    for aligned in moments:
        if aligned.differs(part):
            is_certain = aligned is traces.moments[0] or (aligned.repeat and not aligned.varies(part))
            return aligned if is_certain else None
    return None


# Faults after which nothing else can be compared


def no_resume(traces: TraceComparison) -> Iterator[ResumeFault]:
    last = traces.restart or traces.straight
    if not any(run.has_resumed for run in last.runs.values()):
        yield ResumeFault(
            "resume",
            traces.saved_step + 1,
            None,
            "The script never calls resume(), so a restart would begin again.",
            "The call is missing, or is made only on some condition. Always call it: on a new run it returns 0.",
        )


def other_url(traces: TraceComparison) -> Iterator[ResumeFault]:
    if traces.restart and (lost := [url for url in traces.saved if url not in traces.restart.runs]):
        yield ResumeFault(
            "url",
            traces.saved_step + 1,
            None,
            f"The first launch saves to {lost[0]}, and the restart looks in {listed(traces.restart.runs)}.",
            "The URL holds a time or a random name. Give the run one that is the same at every launch.",
        )


# The others


def wrong_step(traces: TraceComparison) -> Iterator[ResumeFault]:
    cause = (
        "The loop ignores what resume() returns, or is off by one. That is the number of steps already done."
    )
    if call := next((call for call in traces.calls if call.differs(lambda moment: moment.step)), None):
        what = f"After the restart, the script calls this step {call.restart.step}."
        yield ResumeFault("step", call.step, None, what, cause)
    elif traces.restart and not traces.calls and not traces.restart.step_variables:
        # The script saves rarely, so only its variables show which step it takes itself to be at.
        unrestored = traces.unrestored_variables("integer")
        if names := [name for name in traces.straight.step_variables if name in unrestored]:
            what = f"After the restart, no variable holds the step. Without it, {quoted(names)} does."
            yield ResumeFault("step", traces.saved_step + 1, names[0], what, cause)


def unrestored_training(traces: TraceComparison) -> Iterator[ResumeFault]:
    if update := _first_repeatable(
        traces, traces.updates, lambda moment: (moment.weights, moment.optimizer_state)
    ):
        name = update.straight.source
        is_its_first = update is next(each for each in traces.updates if each.straight.source == name)
        # An engine's optimizer owns the masters, so if it is missing, the weights differ too.
        if is_its_first and not update.differs(lambda moment: moment.optimizer_state):
            yield ResumeFault(
                "weights",
                update.step,
                "weights",
                f"The weights that {name} trains differ before its first update.",
                "A module is missing from `state`, or an engine's optimizer with its master weights. Or the script "
                "sets the weights after resume().",
            )
        elif is_its_first:
            cause = "The optimizer is missing from `state`, or the script builds another after resume()."
            if update.differs(lambda moment: moment.weights):
                cause += " Its weights differ too. Unless they are its own master copies, add their module as well."
            what = f"The state of {name} differs before its first update."
            yield ResumeFault("optimizer", update.step, name, what, cause)


def cycle(traces: TraceComparison) -> Iterator[ResumeFault]:
    for name in traces.straight.cycled:
        yield ResumeFault(
            "cycle",
            None,
            name,
            f"The batches of {name!r} will differ after the end of this epoch.",
            "itertools.cycle reads the loader, and repeats the batches that it got first. Use a generator: "
            "`while True: yield from loader`.",
        )


def other_batches(traces: TraceComparison) -> Iterator[ResumeFault]:
    if traces.first_changed_result() is None:  # Whatever the model was given, it has not been trained on.
        return
    with_inputs = [
        aligned for aligned in traces.moments if aligned.straight.inputs and aligned.restart.inputs
    ]
    for aligned in with_inputs:
        # On its way to the loop, the restarted script may have tried the model on a sample.
        count = min(len(aligned.straight.inputs), len(aligned.restart.inputs))
        if aligned.straight.inputs[-count:] == aligned.restart.inputs[-count:]:
            continue
        varies = aligned.varies(lambda moment: moment.inputs)
        if aligned is with_inputs[0] or (aligned.repeat and not varies):
            cause = _why_other_batches(traces, aligned.restart.inputs[-count], varies)
            entry = next(iter(traces.straight.loaders), "batch")
            if cause:
                yield ResumeFault("batches", aligned.step, entry, "The model is given another batch.", cause)
        return


def _why_other_batches(traces: TraceComparison, batch: str, varies: bool) -> str | None:
    """`batch` is what the restart has got. `None` if the random state is to blame."""
    straight = traces.straight
    if straight.loaders and not straight.reads_loader:
        return (
            f"{quoted(straight.loaders)} is in `state`, but the loop does not read from it. Iterate what "
            "ckptio.resumable(), loaders.adopt() or a framework's prepare() returns, not what was given to it."
        )
    if not straight.loaders and not varies:
        return (
            "No loader is in `state`. Wrap it with ckptio.resumable, iterate the wrapper, and put that in `state`. "
            "If the script draws its batches itself, it must not do so ahead of a save."
        )
    if batch in straight.earlier_inputs:
        return "The data begins again. A loader is missing from `state`."
    if any(batch in moment.inputs for moment in straight.moments):
        return (
            "The restart skips batches: a prefetcher around the loader reads ahead of the loop, and what it holds at "
            "a save is lost. Let the DataLoader prefetch, with num_workers and pin_memory."
        )
    if varies:
        return (
            "The data differs at every launch. Seed what builds, splits or samples the dataset, and do not let its "
            "order depend on a set or on the listing of a folder."
        )
    if traces.moments[0].differs(lambda moment: moment.random.get("torch")):
        return None
    return (
        "A prefetcher reads far ahead of the loop, another loader is missing from `state`, or the batch is changed "
        "by something that is not restored."
    )


def missing_scheduler(traces: TraceComparison) -> Iterator[ResumeFault]:
    update = next((each for each in traces.updates if each.differs(lambda moment: moment.rates)), None)
    # One that is not saved, but moves and stands where it should, has been put there by the script.
    idle = [name for name in traces.straight.unsaved_schedulers if not traces.moves(name)]
    names = traces.unrestored_variables("scheduler") or idle
    if names:
        cause = (
            f"The scheduler ({listed(names)}) is missing from `state`, and begins again at a restart. Add it."
        )
        if update:
            yield ResumeFault("scheduler", update.step, names[0], _describe_rates(update), cause)
        else:
            what = "The learning rates are equal so far, but will differ when the schedule next changes them."
            yield ResumeFault("scheduler", None, names[0], what, cause)
    elif any(unrestored_training(traces)):  # An optimizer's state includes its learning rates.
        return
    elif update := _first_repeatable(traces, traces.updates, lambda moment: moment.rates):
        cause = "It comes from a scheduler or a counter that is missing from `state`." + _suspects(traces)
        yield ResumeFault(
            "learning-rate", update.step, update.straight.source, _describe_rates(update), cause
        )


def _describe_rates(update: AlignedMoment) -> str:
    pairs = zip(update.straight.rates, update.restart.rates, strict=False)
    straight, restart = next(((one, other) for one, other in pairs if one != other), (None, None))
    if straight is None:
        return f"{update.straight.source} has another number of parameter groups after the restart."
    return f"The learning rate is {straight!r} without the restart, and {restart!r} with it."


def other_random_state(traces: TraceComparison) -> Iterator[ResumeFault]:
    # Progress bars and loggers draw from Python's generator, so that one counts only if the results differ too.
    spared = ("python",) if traces.is_nondeterministic or not traces.first_changed_result() else ()

    def states(moment: Moment) -> dict[str, str]:
        return {name: state for name, state in moment.random.items() if name not in spared}

    if aligned := _first_repeatable(traces, traces.moments, states):
        restored = states(aligned.restart)
        names = [name for name, state in states(aligned.straight).items() if restored.get(name) != state]
        cause = (
            "The script seeds or draws between resume() and its loop, or after its call to save, as an evaluation "
            "does. Seed before resume(), and make maybe_save the last thing in a step."
        )
        if any(run.skips_random for run in traces.straight.runs.values()):
            cause = "resume() is told to skip 'ckptio.random', which applies at every restart."
        what = f"The global random state differs ({listed(names or restored)})."
        yield ResumeFault("random", aligned.step, "ckptio.random", what, cause)


def private_generator(traces: TraceComparison) -> Iterator[ResumeFault]:
    if changed := traces.first_changed_result():
        for name in filter(traces.moves, traces.unrestored_variables("generator")):
            what = f"The generator {name!r} gives other numbers after the restart."
            yield ResumeFault("generator", changed[0], name, what, "It is missing from `state`. Add it.")


def missing_average(traces: TraceComparison) -> Iterator[ResumeFault]:
    for name in filter(traces.moves, traces.unrestored_variables("weights")):
        if traces.is_nondeterministic and traces.variable_varies(name):  # It may hold gradients.
            continue
        what = f"{name!r}, which follows the weights, differs after the restart."
        cause = "It is a moving average or another copy of the weights, and is missing from `state`. Add it."
        yield ResumeFault("average", traces.saved_step + 1, name, what, cause)
        return  # The others may be its parts.


# What is left when no cause is known


def other_results(traces: TraceComparison) -> Iterator[ResumeFault]:
    if traces.repeat is None:
        return
    is_nondeterministic = traces.is_nondeterministic
    if not is_nondeterministic and (changed := traces.first_changed_result()):
        step, name = changed
        what = f"{name!r} differs, though two restarts agree with each other."
        cause = "Training depends on something that is missing from `state`." + _suspects(traces)
        yield ResumeFault("result", step, name, what, cause)
        return
    for call in traces.calls:
        for name in call.differing_entries():
            value = call.straight.entries.get(name) or call.restart.entries[name]
            if not call.entry_varies(name) and (value.kind == "integer" or not is_nondeterministic):
                cause = "The script overwrites it after resume(), or fills it from a variable that is not restored."
                yield ResumeFault("entry", call.step, name, f"{name!r} differs.", cause + _suspects(traces))
                return


def _suspects(traces: TraceComparison) -> str:
    kinds = ("generator", "integer", "weights")
    names = [name for kind in kinds for name in traces.unrestored_variables(kind)]
    return f" These variables differ after the restart: {quoted(names)}." if names else ""


RULES: list[list[Rule]] = [
    [no_resume],
    [other_url],
    [
        wrong_step,
        unrestored_training,
        cycle,
        other_batches,
        missing_scheduler,
        private_generator,
        missing_average,
    ],
    [other_random_state],
    [other_results],
]
"""In groups. A group is asked only if those before it have found no fault in the compared steps, since it would
report their effects."""
