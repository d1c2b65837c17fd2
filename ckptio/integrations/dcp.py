"""A `StorageWriter` and a `StorageReader` that put `torch.distributed.checkpoint` on a ckptio run."""

import io
import operator
import os
import pickle
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint._nested_dict import flatten_state_dict, unflatten_state_dict
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    LoadPlanner,
    SavePlan,
    SavePlanner,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future
from torch.utils._pytree import tree_map_only

from ckptio.checkpointer import Metrics, check_metrics, check_step
from ckptio.config import Config
from ckptio.errors import CheckpointError, ConfigError, CorruptError
from ckptio.format.names import entry_name
from ckptio.format.records import Commit
from ckptio.resume.restore import Restorer, announce
from ckptio.resume.saved import Saved
from ckptio.store.catalog import CheckpointInfo, candidates, nothing_at, survey
from ckptio.store.checkpoint import Checkpoint
from ckptio.store.commit import Lineage
from ckptio.store.policy import Policy
from ckptio.store.run import Run
from ckptio.tensors.commits import Commits
from ckptio.tensors.flatten import Flat, TorchDecoder, collector_paused
from ckptio.tensors.ranks import World, is_distributed
from ckptio.tensors.saver import Saver
from ckptio.tensors.shards import Sharded, plain
from ckptio.tensors.start import start

Location = str | os.PathLike[str]

_ONE_VALUE = "value"
"""The kind of an entry that DCP sees as one item, though it may be a dict."""


class _Storage:
    """What the writer and the reader share: where the run is, and how the ranks find each other."""

    _OPTIONS: tuple[str, ...]

    def __init__(self, url: Location | None, step: int | None, options: dict[str, Any]) -> None:
        Config.of({"url": url or ".", **options})
        if unused := [key for key in options if key not in self._OPTIONS]:
            raise ConfigError(
                f"{type(self).__name__} has no use for {unused[0]!r}. It takes {self._OPTIONS}."
            )
        self._url, self._options = url, options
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
        return replace(plan, storage_data=dist.get_rank() if is_distributed() else 0)

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        # With plan caching, a blank stands for each unchanged plan, and the planner's cache has them all.
        cached = getattr(SavePlanner, "_cached_global_plan", {}).values()
        complete = next((found for found in cached if any(map(operator.is_, found, plans))), plans)
        members = [plan.storage_data for plan in complete]
        return [replace(plan, storage_data=members) for plan in plans]


class Writer(_Storage, StorageWriter):
    """Each `dcp.save` commits a checkpoint to the run at `url`, or at its `checkpoint_id`.

    Without `step`, checkpoints are numbered 0, 1, 2 and so on.
    """

    _OPTIONS = ("keep_last", "keep_every", "keep_best", "format", "compression", "timeout", "storage_options")

    def __init__(
        self,
        url: Location | None = None,
        *,
        step: int | None = None,
        metrics: Metrics | None = None,
        **options: Any,
    ) -> None:
        super().__init__(url, step, options)
        self._metrics = check_metrics(metrics)
        self._own: Any = None

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True) and is_distributed() and dist.get_world_size() > 1:
            raise ConfigError("use_collectives=False is not supported: the ranks must agree on one commit.")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        self._own = plan
        local: SavePlan = super().prepare_local_plan(plan)
        return local

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        config, run = self._open()
        what = "dcp.save()"
        world = World.meet(plan.storage_data, config.timeout, what, what + run.url)
        inherited = start(run, world, lambda: None, True, None).inherited
        step, lineage = world.main.round(
            what, lambda: self.step, lambda steps: _follow(run, steps), reply=tuple[int, Lineage]
        )
        # A job that did not continue from later steps must not prune them, nor the steps before them.
        policy = Policy(
            config.keep_last, config.keep_every, config.keep_best, max(lineage.abandoned, default=0)
        )
        commits = Commits(run, world, policy, inherited, config.incremental)
        commits.follow(lineage)
        try:
            saver = Saver(run, world, config.writer(), commits, None)
            self.info = saver.save(
                step, lambda: self._capture(plan, planner), lambda: self._metrics, True
            ).result()
        finally:
            commits.close(True, True)
            if world.rank == 0:
                run.unmark(world.job)
        return _done([])

    def _capture(self, plan: SavePlan, planner: Any) -> Flat:
        items, paths = plan.items, None
        if type(planner).create_global_plan is DefaultSavePlanner.create_global_plan:
            # DCP keeps any one rank's copy of what is not sharded. Offer all, and let digests decide.
            own = (
                self._own
                if self._own and self._own.usable
                else planner._cached_save_plan[planner._cached_plans_key]
            )
            shards = [item for item in items if item.type is WriteItemType.SHARD]
            items = [item for item in own.items if item.type is not WriteItemType.SHARD] + shards
            offered, paths = own.items, own.planner_data if planner.flatten_state_dict else None
        else:
            offered = items
        values: dict[str, Any] = {item.index.fqn: _nothing_of(item) for item in offered}
        for item in items:
            values[item.index.fqn] = _resolve(item, planner, values[item.index.fqn])
        flat = Flat()
        flat.buffers = _Everything()
        nested = unflatten_state_dict(values, paths) if paths and values.keys() <= paths.keys() else values
        for key, value in nested.items():
            if isinstance(value, Tensor | Sharded):
                flat.add_tensors({entry_name([key]): value})
            else:
                flat.add([key], _ONE_VALUE if key in values else "data", value)
        return flat

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Nothing is left to do: the ranks have committed together in `write_data`."""


class _Everything:
    """As buffers, tensors that differ by rank are each rank's own again, or else the first rank's."""

    def __contains__(self, name: object) -> bool:
        return True


def _follow(run: Run, steps: list[int | None]) -> tuple[int, Lineage]:
    """The step to save, and the commits that it does not descend from."""
    if len(set(steps)) > 1:
        raise ConfigError(f"The ranks gave their writers different steps: {sorted(set(steps), key=str)}.")
    commits = survey(run)[0]
    step = steps[0] if steps[0] is not None else max((commit.step + 1 for commit in commits), default=0)
    abandoned = {commit.sequence for commit in commits if commit.step > step}
    abandoned.update(commits[-1].abandoned if commits else ())
    return step, Lineage(max(run.sequences(), default=0), tuple(sorted(abandoned)))


def _nothing_of(item: WriteItem) -> Sharded | None:
    data = item.tensor_data
    return Sharded(data.properties.dtype, tuple(data.size), 0, (), ()) if data else None


def _resolve(item: WriteItem, planner: Any, so_far: Any) -> Any:
    if item.tensor_data is None:
        return _plain_value(item, planner)
    tensor = planner.resolve_data(item)
    if item.type is WriteItemType.TENSOR:
        return tensor
    region = tuple(item.tensor_data.chunk.offsets), tuple(item.tensor_data.chunk.sizes)
    view = plain(tensor).detach().reshape(region[1])
    return Sharded(view.dtype, so_far.shape, 0, (*so_far.regions, region), (*so_far.tensors, view))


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


class _Stored(NamedTuple):
    name: str
    tag: str


class _Contents:
    """A checkpoint's values under DCP's flat keys. Tensors on the meta device stand for the stored ones."""

    def __init__(self, saved: Saved) -> None:
        self._saved = saved
        self.stored: dict[int, _Stored] = {}
        self.values: dict[str, Any] = {}
        self.paths: dict[str, Any] = {}
        self._alive: list[Tensor] = []
        checkpoint = saved.checkpoint
        for name, path in checkpoint.paths.items():
            entry = checkpoint.entries.get(name)
            # This rank's own values last, over those of the lowest rank.
            for _, tree in saved.variants(name)[::-1] if entry else [([], ["tensor"])]:
                value = TorchDecoder(self._leaf).decode(tree, name)
                if entry and entry.kind == _ONE_VALUE:
                    values, paths = {str(path[0]): value}, {str(path[0]): tuple(path)}
                else:
                    for key in reversed(path):
                        value = {key: value}
                    values, paths = flatten_state_dict(value)
                self.values |= values
                self.paths |= paths

    def _leaf(self, name: str, tag: str) -> Tensor:
        copy = self._saved.copy(name, "buffer")
        self._alive.append(tensor := torch.empty(copy.shape, dtype=self._saved.dtype(copy), device="meta"))
        self.stored[id(tensor)] = _Stored(name, tag)
        return tensor

    def tensor(self, key: str) -> str | None:
        """The stored name of what DCP reads as a tensor."""
        stored = self.stored.get(id(self.values.get(key)))
        return stored.name if stored and stored.tag != "ndarray" else None

    def metadata(self) -> Metadata:
        found: dict[str, Any] = {}
        for key, value in self.values.items():
            found[key] = BytesStorageMetadata()
            if self.tensor(key):
                # One chunk, however it was saved: requests then fit any checkpoint that a load falls back to.
                chunk = ChunkStorageMetadata(torch.Size([0] * value.ndim), value.shape)
                found[key] = TensorStorageMetadata(TensorProperties(value.dtype), value.shape, [chunk])
        return Metadata(found, planner_data=self.paths)

    def plan_value(self, key: str) -> Any:
        def fresh(tensor: Tensor) -> Any:
            if id(tensor) not in self.stored:
                return tensor
            name, tag = self.stored[id(tensor)]
            return self._saved.fresh(name, self._saved.copy(name, "buffer"), tag)

        return tree_map_only(Tensor, fresh, self.values[key])


class Reader(_Storage, StorageReader):
    """Each `dcp.load` reads the newest sound checkpoint of the run, or that of `step`."""

    _OPTIONS = ("timeout", "storage_options")

    def __init__(self, url: Location | None = None, *, step: int | None = None, **options: Any) -> None:
        super().__init__(url, step, options)

    def read_metadata(self) -> Metadata:
        run, damage = self._open()[1], None
        rank, size = _place()
        for found in candidates(run, run.sequences(), self.step):
            try:
                if not isinstance(found, Commit):
                    raise found
                with collector_paused():
                    return _Contents(Saved(Checkpoint(run, found), rank, size)).metadata()
            except CorruptError as error:
                damage = damage or error
        raise damage or nothing_at(run)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self._metadata = metadata

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        config, run = self._open()
        what = "dcp.load()"
        world = World.meet(plan.storage_data, config.timeout, what, what + run.url)
        alone = _place() if world.size == 1 < _place()[1] else None
        restorer = Restorer(
            run, world, what, lambda saved: self._plan(saved, plan, planner), cast=True, alone=alone
        )
        restored = restorer.restore(self.step)
        if not restored:
            raise nothing_at(run)
        self.info = restored.info
        if world.rank == 0:
            announce("Loaded", restored.info)
        return _done(None)

    def _plan(self, saved: Saved, plan: LoadPlan, planner: LoadPlanner) -> Callable[[], None]:
        contents = _Contents(saved)
        saved.borrowed.clear()
        described: Mapping[str, Any] = self._metadata.state_dict_metadata
        values, tensors = [], []
        for item in plan.items:
            key = item.storage_index.fqn
            name = contents.tensor(key)
            if key not in contents.values or (item.type is LoadItemType.TENSOR) != bool(name):
                saved.problems.append(f"the checkpoint lacks {key!r}, or holds another kind of value for it")
            elif name is None:
                values.append((item, contents.plan_value(key)))
            else:
                tensors.append((item, tensor := planner.resolve_tensor(item).detach()))
                region = tuple(item.storage_offsets), tuple(item.lengths)
                view = plain(tensor).view(region[1])  # Its size must be right before memory is written to.
                saved.fill(
                    name, Sharded(view.dtype, tuple(described[key].size), 0, (region,), (view,)), "buffer"
                )

        def apply() -> None:
            for item, tensor in tensors:
                planner.commit_tensor(item, tensor)
            for item, value in values:
                torch.save(value, data := io.BytesIO())
                data.seek(0)
                planner.load_bytes(item, data)

        return apply


def _place() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if is_distributed() else (0, 1)


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future
