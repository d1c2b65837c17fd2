"""Work out the options with which a load that does not fit would go through."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum, auto
from glob import escape as escape_wildcards
from itertools import islice
from typing import Any

from ckptio.format.names import entry_key
from ckptio.format.regions import Shape
from ckptio.state.entries import OWN_ENTRIES
from ckptio.state.load_context import LoadContext
from ckptio.state.misfits import Misfits, can_grow

_MOST_SWAPS = 4
_MOST_PATTERNS = 32
_MOST_SAMPLED = 40
_OPTIMIZER_STATE = "/state/"


class LoadCaller(Enum):
    """Who asked for a load, and so where its options go."""

    LOAD = auto()
    LOAD_PATH = auto()
    RESUME = auto()
    """Of the run's own checkpoints, to which no such options apply."""
    OTHER = auto()


def advice(caller: LoadCaller, context: LoadContext, misfits: Misfits, unclaimed: Collection[str]) -> str:
    """The lines with the options that would resolve a mismatch, or "" if none would."""
    if caller is LoadCaller.OTHER:
        return ""
    options = _options(context, misfits, unclaimed)
    if not options:
        return ""
    if caller is not LoadCaller.RESUME and _would_load_nothing(context, options):
        return ""
    if caller is LoadCaller.LOAD:
        arguments = ", ".join(f"{name}={value!r}" for name, value in options.items())
        return f"If that is meant, add to the call: {arguments}"
    if caller is LoadCaller.LOAD_PATH:
        return f"If that is meant, add to `load_options`: {options!r}"
    sentences = []
    entries = _entries_to_skip(context, misfits, unclaimed)
    if entries:
        sentences.append(f"To leave out what does not fit, call resume(skip={entries!r}).")
    if not entries or options.keys() != {"skip"}:
        sentences.append(
            f"To go on from it, start a new `url` with this run as `load_path`, and `load_options`: {options!r}"
        )
    return "\n".join(sentences)


def _would_load_nothing(context: LoadContext, options: Mapping[str, Any]) -> bool:
    """Such options would only silence the error."""
    wanted = (context.live_entries - OWN_ENTRIES) & {*context.claimed, *context.misfits.missing}
    return options.keys() == {"skip"} and all(is_within(name, options["skip"]) for name in wanted)


def _entries_to_skip(context: LoadContext, misfits: Misfits, unclaimed: Collection[str]) -> list[str]:
    """The `skip` for `resume`, which takes whole entries only. It is empty if that would not do."""
    names = {*misfits.missing, *misfits.unfit, *misfits.larger, *unclaimed}
    entries = names & (context.checkpoint.paths.keys() | context.live_entries)
    if misfits.needs_cast or not all(is_within(name, entries) for name in names):
        return []
    return sorted(entries)


def _options(context: LoadContext, misfits: Misfits, unclaimed: Collection[str]) -> dict[str, Any]:
    checkpoint = context.checkpoint
    missing = {name: shape for name, shape in misfits.missing.items() if shape is not None}
    offered = _tensors_on_offer(context, unclaimed)
    found = Misfits(larger=set(misfits.larger), unfit=set(misfits.unfit))

    renames, moves = _find_renames(offered, missing, context.saved_names)
    for old, new in moves.items():
        if offered[old] != missing[new]:
            found.note_shapes(new, missing[new], offered[old])

    # An entry that gains or loses tensors by the renames is no longer missing or unclaimed as a whole.
    resolved = {outer for name in (*moves, *moves.values()) for outer in _containers(name)}
    left_over = [name for name in offered if name not in moves and not resolved.isdisjoint(_containers(name))]
    left_over = [
        name for name in left_over if is_within(name, unclaimed) or _is_swapped(name, renames, context)
    ]
    unresolved = {*misfits.missing, *unclaimed} - resolved
    to_skip = {*unresolved, *found.unfit, *(_swapped(name, renames, context) for name in left_over)}
    to_skip = _without_followers(to_skip, parameters={*to_skip, *moves, *moves.values()})
    # State that has the wrong shape grows with its parameter. State that was never saved does not.
    to_skip = _without_followers(to_skip, parameters=found.larger) | (to_skip & unresolved)

    known = {*checkpoint.tensors, *context.claimed, *missing} - moves.keys()
    options = {
        "rename": renames,
        "skip": _as_patterns(to_skip, known),
        "grow": _as_patterns(found.larger - to_skip, known),
        "cast": misfits.needs_cast,
    }
    return {name: value for name, value in options.items() if value}


def _tensors_on_offer(context: LoadContext, unclaimed: Collection[str]) -> dict[str, Shape]:
    """The saved tensors that nothing has taken: those that are left over, and those of entries that `state` lacks."""
    checkpoint = context.checkpoint
    not_wanted = [name for name in checkpoint.paths if name not in context.live_entries]
    kinds = {name: entry.kind for name, entry in checkpoint.entries.items()}
    places = {*unclaimed, *(name for name in not_wanted if kinds.get(name) != "optimizer")}
    return {
        name: checkpoint.copies(name)[0].shape
        for name in checkpoint.tensors
        if is_within(name, places) and _OPTIMIZER_STATE not in name and not name.startswith("ckptio.")
    }


def _find_renames(
    offered: Mapping[str, Shape], missing: Mapping[str, Shape], saved_names: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """The swaps of a prefix that make most keys fit, and the missing name that they give to each offered one."""
    renames: dict[str, str] = {}
    moves: dict[str, str] = {}
    for _ in range(_MOST_SWAPS):
        left = {saved_names.get(name, name): name for name in offered if name not in moves}
        wanted = missing.keys() - moves.values()
        best: dict[str, str] = {}
        best_score = (0, 0)
        for old, new in _likely_swaps(left, wanted):
            moved = {left[name]: new + name[len(old) :] for name in left if name.startswith(old)}
            moved = {name: target for name, target in moved.items() if target in wanted}
            equal = sum(offered[name] == missing[target] for name, target in moved.items())
            growing = sum(can_grow(offered[name], missing[target]) for name, target in moved.items())
            takes_others = _count_with_prefix(old, saved_names.values()) > _count_with_prefix(old, left)
            # A few tensors of other shapes are rather a new head than a renamed one.
            if equal > growing and (equal + growing, equal) > best_score and not takes_others:
                best, best_score, swap = moved, (equal + growing, equal), (old, new)
        if not best:
            break
        renames[swap[0]] = swap[1]
        moves |= best
    return renames, moves


def _count_with_prefix(prefix: str, names: Iterable[str]) -> int:
    return sum(name.startswith(prefix) for name in names)


def _likely_swaps(saved: Collection[str], wanted: Collection[str]) -> list[tuple[str, str]]:
    """Pairs of prefixes after which a saved name and a wanted one end alike, the most frequent and shallow first.

    Where those are equal, as for a model and its average, the one that was saved first leads.
    """
    by_ending: dict[str, list[str]] = {}
    for name in sorted(wanted):
        for prefix in _prefixes(name):
            by_ending.setdefault(name[len(prefix) :], []).append(prefix)
    votes: Counter[tuple[str, str]] = Counter()
    for name in islice(saved, 0, None, len(saved) // _MOST_SAMPLED + 1):
        for old in _prefixes(name):
            votes.update((old, new) for new in by_ending.get(name[len(old) :], ())[:_MOST_SAMPLED])
    return sorted(votes, key=lambda swap: (-votes[swap], len(list(_prefixes(swap[0])))))[:_MOST_SAMPLED]


def _prefixes(name: str) -> Iterator[str]:
    """Those that end with an entry or a module, the shortest first."""
    return (name[: end + 1] for end, letter in enumerate(name) if letter in "./")


def _containers(name: str) -> list[str]:
    return [name, *(prefix[:-1] for prefix in _prefixes(name) if prefix.endswith("/"))]


def is_within(name: str, places: Collection[str]) -> bool:
    return any(outer in places for outer in _containers(name))


def _is_swapped(name: str, renames: Mapping[str, str], context: LoadContext) -> bool:
    swapped = _swapped(name, renames, context)
    return swapped != name and is_within(swapped, context.live_entries)


def _swapped(name: str, renames: Mapping[str, str], context: LoadContext) -> str:
    saved = context.saved_names.get(name, name)
    old = max((old for old in renames if saved.startswith(old)), key=len, default=None)
    return name if old is None else renames[old] + saved[len(old) :]


def _without_followers(names: set[str], parameters: Collection[str]) -> set[str]:
    """Leave out an optimizer's state for `parameters`, since it follows what is done with those."""
    keys = set()
    for name in parameters:
        entry, _, key = name.rpartition("/")
        if _OPTIMIZER_STATE not in name:
            keys |= {entry_key(key), f"{entry}.{entry_key(key)}"}
    return {name for name in names if entry_key(name.partition(_OPTIMIZER_STATE)[2]) not in keys}


def _as_patterns(names: Collection[str], known: Iterable[str]) -> list[str]:
    """Patterns for just these of the `known` names. A submodule all of whose keys are among them gets one."""
    names = {name for name in names if not any(outer in names for outer in _containers(name)[1:])}
    others = {prefix for name in known if not is_within(name, names) for prefix in _prefixes(name)}
    by_prefix: dict[str, list[str]] = {}
    for name in sorted(names):
        modules = (prefix for prefix in _prefixes(name) if prefix.endswith(".") and prefix not in others)
        by_prefix.setdefault(next(modules, name), []).append(name)
    patterns = [
        f"{escape_wildcards(prefix)}*" if len(under) > 1 else under[0] for prefix, under in by_prefix.items()
    ]
    return patterns[:_MOST_PATTERNS]
