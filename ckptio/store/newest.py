"""Reading a run's newest checkpoint while a job goes on saving, and its retention deletes the older ones."""

from collections.abc import Callable
from typing import TypeVar

from ckptio.errors import PrunedError
from ckptio.log import log

T = TypeVar("T")

_MOST_READS = 5
"""A reader that is overtaken this often is slower than the job, and would never finish."""


def retrying_if_pruned(read: Callable[[], T], *, is_newest: bool = True) -> T:
    """Call `read`, and again if its checkpoint is deleted under it. Each call must choose its checkpoint anew.

    Without `is_newest` the user has named a step, for which no other checkpoint can stand in.
    """
    for _ in range(_MOST_READS - 1 if is_newest else 0):
        try:
            return read()
        except PrunedError:
            log.info(
                "The checkpoint was deleted while it was being read. Starting again with the newest one."
            )
    return read()
