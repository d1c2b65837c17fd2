"""What the writer and the reader share: where the run is, and how the ranks find each other."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch.futures import Future

from ckptio._compat.dcp_plans import complete_global_plan
from ckptio.config.options import Config
from ckptio.distributed.world import global_rank_and_size
from ckptio.errors import ConfigError
from ckptio.saving.arguments import check_step
from ckptio.store.catalog import CheckpointInfo
from ckptio.store.run import Run

Location = str | os.PathLike[str]

ONE_VALUE = "value"
"""The kind of an entry that DCP sees as one item, though it may be a dict."""

known_heads: dict[str, int] = {}
"""By URL, the number of the run's newest commit when this process last loaded from it or saved to it.

A script makes a new `Writer` for each save, so only the process can tell that a rollback came after it began.
"""


class RunStorage:
    """The base of `Writer` and `Reader`."""

    def __init__(
        self, url: Location | None, step: int | None, options: Mapping[str, Any], known: tuple[str, ...]
    ) -> None:
        Config.of({"url": url or ".", **options})
        if unused := [key for key in options if key not in known]:
            raise ConfigError(f"{type(self).__name__} has no use for {unused[0]!r}. It takes {known}.")
        self._url = url
        self._options = options
        self.step = None if step is None else check_step(step)
        self.info: CheckpointInfo | None = None
        """The checkpoint that this was last used for."""

    def reset(self, checkpoint_id: Location | None = None) -> None:
        self._url = checkpoint_id or self._url

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Location) -> bool:
        return bool(os.fspath(checkpoint_id))

    def _open(self) -> tuple[Config, Run]:
        config = Config.of({"url": self._url, **self._options})
        return config, Run(config.url, config.storage_options, config.timeout)

    # DCP does not show its process group, so the ranks name themselves in their plans.

    def prepare_local_plan(self, plan: Any) -> Any:
        return replace(plan, storage_data=global_rank_and_size().rank)

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        members = [plan.storage_data for plan in complete_global_plan(plans)]
        if None in members and any(getattr(plan, "usable", True) for plan in plans):
            raise ConfigError(
                "This version of torch does not show the plans that it has cached, and ckptio needs them to find "
                "the ranks. Give DCP a planner with enable_plan_caching=False."
            )
        return [replace(plan, storage_data=members) for plan in plans]


def done(value: Any) -> Future[Any]:
    """A future that is complete already, where DCP expects one."""
    future: Future[Any] = Future()
    future.set_result(value)
    return future
