"""The names behind a load's problems, from which its error works out the options that would resolve them."""

from collections.abc import Sequence

from msgspec import Struct

from ckptio.format.regions import Shape


class Misfits(Struct):
    """By full names. A shape is `None` for what is no tensor."""

    missing: dict[str, Shape | None] = {}
    """What `state` has and the checkpoint lacks."""
    larger: set[str] = set()
    """Live tensors into which the saved one could grow."""
    unfit: set[str] = set()
    """What both sides have, and only `skip` can get past."""
    needs_cast: bool = False

    def note_shapes(self, name: str, live: Sequence[int], saved: Sequence[int]) -> None:
        """For a tensor that has two shapes."""
        (self.larger if can_grow(saved, live) else self.unfit).add(name)

    def update(self, other: "Misfits") -> None:
        self.missing |= other.missing
        self.larger |= other.larger
        self.unfit |= other.unfit
        self.needs_cast |= other.needs_cast


def can_grow(saved: Sequence[int], live: Sequence[int]) -> bool:
    """Whether a tensor of the saved shape is a leading corner of the live one, and not all of it."""
    if len(saved) != len(live) or tuple(saved) == tuple(live):
        return False
    return all(old <= new for old, new in zip(saved, live, strict=True))
