"""A load's source is a run, or what another tool wrote. The code for the latter is imported on use."""

from collections.abc import Mapping
from typing import Any

from ckptio.errors import NotFoundError
from ckptio.loading.restorer import LoadResult, Restorer
from ckptio.store.catalog import nothing_at
from ckptio.store.run import Run


def restore_any(
    restorer: Restorer, run: Run, url: str, storage_options: Mapping[str, Any], step: int | None
) -> LoadResult:
    """Restore from whatever `url` holds. `run` has it open as a folder."""
    from ckptio.convert.foreign.detect import open_foreign

    with restorer.world.main.exchange(restorer.what) as exchange:
        foreign = open_foreign(run, url, storage_options)
        is_foreign = exchange.gather(foreign is not None, bool)
        if any(is_foreign) and not all(is_foreign):
            raise NotFoundError(
                f"{run.url} is there for rank {is_foreign.index(True)}, but not for rank {is_foreign.index(False)}."
            )
        if any(is_foreign) and step:
            raise NotFoundError(f"{run.url} has no checkpoint of step {step}: only a ckptio run has steps.")
    result = restorer.restore(run, step) if foreign is None else restorer.restore_foreign(foreign)
    if result is None:
        raise nothing_at(run)
    return result
