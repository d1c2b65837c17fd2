"""Makes what a sampler or an iterable draws from the global generators repeatable."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ckptio.resume.data.attributes import Attributes
from ckptio.resume.generators import changed, derive_state, get_globals, set_globals

T = TypeVar("T")


class Tape:
    """Records the generators that a pass starts from, or sets them again to replay it.

    `iter` and the first batch draw from the global generators, as they do without ckptio. Later draws would
    fall between those of the training step, where no replay could find them. So once a source draws from a
    generator later, it keeps that stream as a private one, and training gets a new one.
    """

    def __init__(self, draws: dict[str, Any], own: Attributes, *, private: bool) -> None:
        self._draws, self._own, self._private = draws, own, private
        self._begun = False
        self._streams: dict[str, Any] = dict(draws.get("later", {}))

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Record the step called `name`, or replay it if it is on the tape."""
        if name in self._draws:
            set_globals(self._draws[name]["global"])
            self._own.set_generators(self._draws[name]["own"])
            yield
            return
        before, own = get_globals(), self._own.generators()
        yield
        self._draws[name] = {
            "global": changed(before, get_globals()),
            "own": changed(own, self._own.generators()),
        }

    def pull(self, source: Callable[..., T], *arguments: Any) -> T:
        """Call what reads the next batch, or skips several."""
        if not self._begun:
            self._begun = True
            with self.step("first"):
                return source(*arguments)
        if not self._private:
            return source(*arguments)
        outer, streams = get_globals(), self._streams
        if streams:
            set_globals(streams)
        try:
            return source(*arguments)
        finally:
            if (after := get_globals()) != outer or streams:
                self._part(outer, after)

    def _part(self, outer: dict[str, Any], after: dict[str, Any]) -> None:
        """Keep the streams that the source has drawn from, and give training its own."""
        streams = self._streams
        if len(streams) == len(after):  # It has all of them already.
            self._streams = after
            set_globals(outer)
            return
        for kind, state in after.items():
            if kind in streams:
                streams[kind] = state
            elif state != outer[kind]:
                self._draws["later"] = self._draws.get("later", {}) | {kind: outer[kind]}
                streams[kind], outer[kind] = state, derive_state(kind, outer[kind])
        set_globals({kind: outer[kind] for kind in streams})
