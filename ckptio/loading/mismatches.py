"""The third phase of a load: bring together what does not fit on any rank, and raise it on all."""

from difflib import get_close_matches
from typing import NamedTuple

from ckptio.distributed.channel import Channel, Exchange
from ckptio.errors import ConfigError, StateMismatchError, listed, sendable
from ckptio.loading import suggestions
from ckptio.loading.suggestions import LoadCaller
from ckptio.state.load_context import LoadContext, UnusedPattern
from ckptio.state.misfits import Misfits
from ckptio.store.read.checkpoint import Checkpoint

_MOST_PER_RANK = 100
_MOST_SHOWN = 20
_MOST_COMPARED = 5000


class MismatchReport(NamedTuple):
    problems: list[str]
    unused: list[str]
    """Names in the checkpoint that a rank has no use for. That is a problem only if no other rank has."""
    unused_patterns: list[str]
    """Those that a rank has found no name for. That is an error only if no other rank has."""


def pool(exchange: Exchange, context: LoadContext) -> MismatchReport:
    """All ranks' reports in one. Raises `ConfigError` for a pattern that matches nothing on any rank."""
    patterns = {sendable(f"{each.option} {each.text}"): each for each in context.unused_patterns}
    own = MismatchReport(
        context.problems[:_MOST_PER_RANK], sorted(context.spare - context.claimed), [*patterns]
    )
    reports = exchange.gather_distinct(own, MismatchReport).values
    if exchange.leads:
        for key, pattern in patterns.items():
            if all(key in report.unused_patterns for report in reports):
                raise _unused_pattern_error(context.checkpoint, pattern)
    problems = dict.fromkeys(problem for report in reports for problem in report.problems)
    unused = {name for report in reports for name in report.unused}
    return exchange.broadcast(MismatchReport(list(problems), sorted(unused), []), MismatchReport)


def raise_if_any(
    channel: Channel,
    what: str,
    context: LoadContext,
    report: MismatchReport,
    *,
    is_alone: bool,
    caller: LoadCaller,
) -> None:
    """All ranks call this, with the pooled report."""
    if not report.problems and not report.unused:
        return
    checkpoint = context.checkpoint
    with channel.exchange(what) as exchange:
        unclaimed_here = [name for name in report.unused if name not in context.claimed]
        by_rank = exchange.gather_distinct(
            (unclaimed_here, context.misfits), tuple[list[str], Misfits]
        ).values
        if not exchange.leads:
            return
        unclaimed = sorted(set(report.unused).intersection(*(names for names, _ in by_rank)))
        if is_alone:
            unclaimed = _without_other_stages(checkpoint, unclaimed)
        problems = report.problems + _describe_unclaimed(checkpoint, unclaimed, is_alone)
        if problems:
            misfits = Misfits()
            for _, of_rank in by_rank:
                misfits.update(of_rank)
            raise _mismatch_error(
                checkpoint, problems, suggestions.advice(caller, context, misfits, unclaimed)
            )


def _without_other_stages(checkpoint: Checkpoint, names: list[str]) -> list[str]:
    """Ranks that had different keys were pipeline stages, and the other stages will want the rest."""
    staged = tuple(f"{name}/" for name, entry in checkpoint.entries.items() if len(entry.groups) > 1)
    return [name for name in names if name in checkpoint.paths or not name.startswith(staged)]


def _describe_unclaimed(checkpoint: Checkpoint, names: list[str], is_alone: bool) -> list[str]:
    problems = []
    if entries := [name for name in names if name in checkpoint.paths]:
        problems.append(f"the checkpoint has {listed(map(repr, entries))}, which `state` lacks")
    if keys := [name for name in names if name not in checkpoint.paths]:
        problem = f"the checkpoint has {listed(map(repr, keys))}, which nothing here has"
        if is_alone:
            problem += " (if other ranks hold them, pass `process_group`)"
        problems.append(problem)
    return problems


def _mismatch_error(checkpoint: Checkpoint, problems: list[str], advice: str) -> StateMismatchError:
    shown = problems[:_MOST_SHOWN]
    if len(problems) > _MOST_SHOWN:
        shown.append("and more")
    lines = "".join(f"\n  - {problem}" for problem in shown)
    return StateMismatchError(f"The state does not fit {checkpoint}:{lines}\n{advice}".rstrip())


def _unused_pattern_error(checkpoint: Checkpoint, pattern: UnusedPattern) -> ConfigError:
    option, text, names = pattern
    compared = names[:: len(names) // _MOST_COMPARED + 1]
    nearest = get_close_matches(text[:200], compared, n=4, cutoff=0)
    what = {"rename": "begins no name in", "only": "matches no entry of `state` or of"}.get(
        option, "matches no name in `state` or in"
    )
    return ConfigError(
        f"{text!r} in `{option}` {what} {checkpoint}. The nearest are {listed(map(repr, nearest)) or 'none'}."
        + _spelling_hint(pattern)
    )


def _spelling_hint(pattern: UnusedPattern) -> str:
    """A sentence about a common slip, or else an empty string."""
    option, text, names = pattern
    if option == "rename":
        return " `rename` takes plain prefixes, with no `*`." if "*" in text else ""
    submodule = text.rstrip(".") + "."
    if option != "only" and any(name.startswith(submodule) for name in names):
        return f" For all of a submodule, write {submodule + '*'!r}."
    return ""
