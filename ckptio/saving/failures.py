"""A save fails on a thread. These failures wait until a call of the user's can raise them, once on each rank."""

from collections.abc import Iterable
from typing import NamedTuple

from ckptio import errors
from ckptio.errors import CheckpointError


class Failure(NamedTuple):
    """A failed save, in a form that can go to another rank."""

    number: int
    error_class: str
    message: str


def oldest(failures: Iterable[Failure | None]) -> Failure | None:
    return min(filter(None, failures), default=None)


class Failures:
    """Any thread may add one. The rest is for the training thread."""

    def __init__(self) -> None:
        self._errors: dict[int, CheckpointError] = {}
        self._raised: set[int] = set()
        self._urgent: set[int] = set()
        """All three by the save's number."""

    @property
    def has_urgent(self) -> bool:
        """Whether one must not wait until the next save is due. Any thread may ask."""
        return not self._urgent <= self._raised

    def add(self, number: int, error: CheckpointError, *, is_urgent: bool) -> None:
        self._errors[number] = error
        if is_urgent:
            self._urgent.add(number)

    def oldest_unraised(self) -> Failure | None:
        """The oldest failure that no call has raised on this rank yet."""
        for number, error in sorted(self._errors.items()):
            if number not in self._raised:
                return Failure(number, *errors.describe(error))
            del self._errors[number]
        return None

    def raise_once(self, failure: Failure | None) -> None:
        """Raise `failure`, if there is one. So far, only another rank may know of it."""
        if failure:
            self._raised.add(failure.number)
            own = self._errors.pop(failure.number, None)
            raise own or errors.rebuild(failure.error_class, failure.message)
