"""What the code that opens a loop over a loader shows of its purpose."""

import dis
import gc
import inspect
import itertools
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType

Stack = tuple[tuple[CodeType, int], ...]
"""The calls that lead to a place in the program, the outermost first."""

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def stack_of(frame: FrameType) -> Stack:
    return tuple((outer.f_code, outer.f_lasti) for outer in _frames(frame))[::-1]


@lru_cache(maxsize=256)
def _is_next_of_iter(code: CodeType, offset: int) -> bool:
    """Whether the code is making one of the two calls in a `next(iter(...))`."""
    if "next" not in code.co_names:
        return False
    before = [step for step in dis.get_instructions(code) if step.offset <= offset]
    call = _start_of(before[-1])
    if call is None or "CALL" not in before[-1].opname:
        return False
    return any(
        (outer.argval, inner.argval) == ("next", "iter") and call in (_start_of(outer), _start_of(inner))
        for outer, inner in itertools.pairwise(step for step in before if step.opname in _LOADS)
    )


def _start_of(step: dis.Instruction) -> tuple[int | None, int] | None:
    where = step.positions
    return None if where is None or where.col_offset is None else (where.lineno, where.col_offset)


def is_within_peek(stack: Stack) -> bool:
    return any(_is_next_of_iter(code, offset) for code, offset in stack)


def breaks_at_once(stack: Stack) -> bool:
    """Whether the innermost place begins a `for` loop that never comes round."""
    code, offset = stack[-1]
    following = (step for step in dis.get_instructions(code) if step.offset >= offset)
    step = next(
        step for step in following if step.opname not in ("PRECALL", "CALL", "GET_ITER", "EXTENDED_ARG")
    )
    return step.opname == "FOR_ITER" and not any(offset < loop.start <= step.offset for loop in _loops(code))


@lru_cache(maxsize=256)
def _loops(code: CodeType) -> list[range]:
    jumps = (step for step in dis.get_instructions(code) if "JUMP_BACKWARD" in step.opname)
    # Newer Pythons put exception handlers last, and these jump back too, without an interrupt check.
    return [range(jump.argval, jump.offset) for jump in jumps if "NO_INTERRUPT" not in jump.opname]


def repeats(stack: Stack, since: Stack) -> bool:
    """Whether a place lies in a loop that the program has entered since it was at another."""
    for (code, offset), earlier in itertools.zip_longest(stack, since[: len(stack)]):
        if earlier == (code, offset):
            continue
        earlier_offset = earlier[1] if earlier and earlier[0] is code else -1
        if any(offset in loop and earlier_offset not in loop for loop in _loops(code)):
            return True
    return False


class Caller:
    """The code that has called `iter` on a loader."""

    def __init__(self, frame: FrameType) -> None:
        self.stack = stack_of(frame)
        self.peeks = _is_next_of_iter(frame.f_code, frame.f_lasti)
        """Whether it is `next(iter(loader))`."""
        bars = ("tqdm.", "rich.")
        user = next(
            (f for f in _frames(frame) if not f.f_globals.get("__name__", "").startswith(bars)), frame
        )
        self.on_demand = bool(user.f_code.co_flags & inspect.CO_GENERATOR)
        """Whether it is a generator, which may be asked for its first batch in the middle of a step."""
        names = (*user.f_code.co_names, *user.f_code.co_varnames)
        self.knows_cycle = any(n == "cycle" or user.f_globals.get(n) is itertools.cycle for n in names)


def is_cycled(iterator: object) -> bool:
    """Whether `itertools.cycle` reads an iterator. This is slow, so ask only if the caller `knows_cycle`."""
    return any(type(holder) is itertools.cycle for holder in gc.get_referrers(iterator))
