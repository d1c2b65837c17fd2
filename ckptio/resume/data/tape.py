"""Makes what a sampler or an iterable draws from the global generators repeatable."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ckptio.resume import generators
from ckptio.resume.data.attributes import Attributes

T = TypeVar("T")


class Tape:
    """Records the generators that a pass starts from, or sets them again to replay it.

    `iter` and the first batch draw from the global generators, as they do without ckptio. Later draws would
    fall between those of the training step, where no replay could find them. So a source that might draw
    later continues from private copies.
    """

    def __init__(self, draws: dict[str, Any], own: Attributes, *, private: bool) -> None:
        self._draws, self._own, self._private = draws, own, private
        self._copies: dict[str, Any] | None = None
        self._parted: set[str] = set()

    @contextmanager
    def step(self, name: str, *, whole: bool = False) -> Iterator[None]:
        """Record the step called `name`, or replay it if it is on the tape."""
        if name in self._draws:
            generators.set_globals(self._draws[name]["global"])
            self._own.set_generators(self._draws[name]["own"])
            yield
            return
        before, own = generators.get_globals(), self._own.generators()
        yield
        self._draws[name] = {
            "global": before if whole else generators.changed(before, generators.get_globals()),
            "own": generators.changed(own, self._own.generators()),
        }

    def pull(self, source: Callable[..., T], *arguments: Any) -> T:
        """Call what reads the next batch, or skips several."""
        if self._copies is None:
            with self.step("first", whole=self._private):
                result = source(*arguments)
            self._copies = generators.get_globals()
            return result
        if not self._private:
            return source(*arguments)
        outer, inner = generators.get_globals(), self._copies
        if outer != inner:
            generators.set_globals(generators.changed(inner, outer))
        try:
            return source(*arguments)
        finally:
            self._copies = generators.get_globals()
            if self._copies != inner:
                # Otherwise training, and the next epoch, would use the numbers that this source is using.
                for kind in generators.changed(self._copies, inner).keys() - self._parted:
                    self._parted.add(kind)
                    outer[kind] = generators.derive_state(kind, outer[kind])
            if outer != self._copies:
                generators.set_globals(generators.changed(outer, self._copies))
