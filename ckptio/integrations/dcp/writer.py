"""The items that `dcp.save` plans, as a ckptio checkpoint."""

import io
import pickle
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any, Literal, TypedDict, Unpack

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    Metadata,
)
from torch.distributed.checkpoint.planner import (
    SavePlan,
    SavePlanner,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from ckptio._compat.dcp_plans import cached_local_plan
from ckptio.check import is_being_checked
from ckptio.checkpointer import options_for_job
from ckptio.config import KeepBest
from ckptio.distributed.world import World, is_distributed
from ckptio.errors import CheckpointError, ConfigError
from ckptio.format.names import entry_name
from ckptio.integrations.dcp.storage import ONE_VALUE, Location, RunStorage, done, known_heads
from ckptio.listeners import Listeners
from ckptio.retention.policy import abandoning_steps
from ckptio.saving.arguments import Metrics, check_metrics
from ckptio.saving.job import Job
from ckptio.store.commit import Lineage, rolled_back
from ckptio.store.inventory import Inventory
from ckptio.store.run import Run
from ckptio.tensors.flatten import FlatState
from ckptio.tensors.shards import Sharded, plain


class WriterOptions(TypedDict, total=False):
    """The keys of `ckptio.Options` that a `Writer` takes."""

    keep_last: int | None
    keep_every: int | None
    keep_best: KeepBest | None
    format: str
    compression: Literal["none", "zstd"]
    timeout: float | str | timedelta
    storage_options: Mapping[str, Any] | None


class Writer(RunStorage, StorageWriter):
    """A `storage_writer` with which each `dcp.save` commits a checkpoint to a ckptio run.

    Args:
        url: The run. `checkpoint_id` may give it instead.
        step: The checkpoint's step. Without one, checkpoints are numbered 0, 1, 2 and so on.
        metrics: Numbers by name, for `keep_best` and listings.
        **options: Those of `Checkpointer` that apply here, which `WriterOptions` lists.

    Attributes:
        info: The checkpoint that it last wrote.

    Raises:
        ConfigError: An argument is wrong, or an option does not apply.
    """

    def __init__(
        self,
        url: Location | None = None,
        *,
        step: int | None = None,
        metrics: Metrics | None = None,
        **options: Unpack[WriterOptions],
    ) -> None:
        super().__init__(url, step, options, known=tuple(WriterOptions.__annotations__))
        self._metrics = check_metrics(metrics)
        self._local_plan: Any = None
        """This rank's items, before DCP has dropped those of replicas."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if is_being_checked():
            raise ConfigError(
                "`ckptio check-resume` cannot check a script that saves with dcp.save, and does not let it write to "
                "the run. It needs a Checkpointer, or a trainer's callback."
            )
        if not kwargs.get("use_collectives", True) and is_distributed() and dist.get_world_size() > 1:
            raise ConfigError("use_collectives=False is not supported: the ranks must agree on one commit.")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        self._local_plan = plan
        local: SavePlan = super().prepare_local_plan(plan)
        return local

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        config, run = self._open()
        what = "dcp.save()"
        world = World.meet(plan.storage_data, config.timeout, what, what + run.url)
        options = replace(options_for_job(config), background=False)
        with Job(run, world, what, options, Listeners.for_rank(run.url, world.rank)) as job:
            with world.main.exchange(what) as exchange:
                steps = exchange.gather(self.step)
                reply = _step_and_lineage(run, steps) if exchange.leads else None
                step, lineage = exchange.broadcast(reply, tuple[int, Lineage])
            job.after_resume(lineage)
            # A job that did not continue from later steps must not prune them, nor those before.
            if job.pruner:
                job.pruner.spare_up_to(max(lineage.abandoned, default=0))
            self.info = job.saver.save(step, lambda _: self._capture(plan, planner), self._metrics).result()
        known_heads[run.url] = self.info.sequence or lineage.head
        return done([])

    def _capture(self, plan: SavePlan, planner: Any) -> FlatState:
        items = plan.items
        paths = None
        if type(planner).create_global_plan is DefaultSavePlanner.create_global_plan:
            # DCP keeps any one rank's copy of a replica. Offer all, and let digests decide.
            is_usable = self._local_plan and self._local_plan.usable
            local_plan = self._local_plan if is_usable else cached_local_plan(planner)
            items = local_plan.items
            if planner.flatten_state_dict:
                paths = local_plan.planner_data

        values: dict[str, Any] = {item.index.fqn: _without_shards(item) for item in items}
        for item in items:
            values[item.index.fqn] = _resolve(item, planner, values[item.index.fqn])
        entries = values
        if paths and values and values.keys() <= paths.keys():
            entries = _nested({paths[key]: value for key, value in values.items()})

        flat = FlatState(refuses_typed=True)
        flat.buffers = _Everything()
        for key, value in entries.items():
            if isinstance(value, Tensor | Sharded):
                flat.add_tensors({entry_name([key]): value})
            else:
                flat.add([key], ONE_VALUE if key in values else "data", value)
        return flat

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Nothing is left to do: the ranks have committed together in `write_data`."""


class _Everything:
    """As buffers, tensors that differ by rank are each rank's own again, or else the first rank's."""

    def __contains__(self, name: object) -> bool:
        return True


def _nested(values: dict[tuple[str | int, ...], Any]) -> Any:
    """The state that DCP has flattened, from each value's path. A number in a path is a place in a list."""
    if () in values:
        return values[()]
    below: dict[Any, dict[tuple[str | int, ...], Any]] = {}
    for path, value in values.items():
        below.setdefault(path[0], {})[path[1:]] = value
    children = {key: _nested(inner) for key, inner in below.items()}
    if any(isinstance(key, str) for key in children):
        return children
    return [children.get(place) for place in range(max(children) + 1)]


def _step_and_lineage(run: Run, steps: list[int | None]) -> tuple[int, Lineage]:
    """The step to save, and the commits that it does not descend from."""
    if len(set(steps)) > 1:
        raise ConfigError(f"The ranks gave their writers different steps: {sorted(set(steps), key=str)}.")
    inventory = Inventory.of(run)
    commits = inventory.present
    step = steps[0] if steps[0] is not None else max((commit.step + 1 for commit in commits), default=0)
    known_head = known_heads.get(run.url, inventory.listing.head)
    for commit in reversed(commits):
        if commit.rollback and commit.sequence > known_head:
            raise rolled_back(run, step, commit)
    return step, Lineage(inventory.listing.head, abandoning_steps(commits, step + 1))


def _without_shards(item: WriteItem) -> Sharded | None:
    """A tensor's dtype and shape, to which `_resolve` adds this rank's shards. `None` for a plain value."""
    data = item.tensor_data
    return Sharded(data.properties.dtype, tuple(data.size), team=0, regions=(), tensors=()) if data else None


def _resolve(item: WriteItem, planner: Any, so_far: Any) -> Any:
    """The value under the item's key, once the item is added to what that holds `so_far`."""
    if item.tensor_data is None:
        return _plain_value(item, planner)
    tensor = planner.resolve_data(item)
    if item.type is WriteItemType.TENSOR:
        return tensor
    chunk = item.tensor_data.chunk
    region = (tuple(chunk.offsets), tuple(chunk.sizes))
    view = plain(tensor).detach().reshape(chunk.sizes)
    return so_far._replace(
        dtype=view.dtype, regions=(*so_far.regions, region), tensors=(*so_far.tensors, view)
    )


def _plain_value(item: WriteItem, planner: Any) -> Any:
    """DCP hands over a pickle, and unpickles whatever it is handed. So the value is stored, never the bytes."""
    methods = ("resolve_data", "transform_object")
    if all(getattr(type(planner), name, None) is getattr(DefaultSavePlanner, name) for name in methods):
        return planner.lookup_object(item.index)
    try:
        return torch.load(io.BytesIO(planner.resolve_data(item).getvalue()), weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise CheckpointError(
            f"Cannot save {item.index.fqn!r}: {type(planner).__name__} does not give it as plain data from "
            "torch.save, and checkpoints hold no code. Store it as dicts, lists, numbers, strings or tensors."
        ) from error
