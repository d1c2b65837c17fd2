"""A ckptio checkpoint, as the metadata and the items that `dcp.load` asks for."""

import io
from collections import deque
from collections.abc import Callable, Mapping
from copy import copy as shallow_copy
from datetime import timedelta
from typing import Any, NamedTuple, TypedDict, Unpack

import torch
from torch import Tensor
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
)
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from ckptio.distributed.world import World, global_rank_and_size
from ckptio.errors import CorruptError
from ckptio.format.records import Commit
from ckptio.integrations.dcp.storage import ONE_VALUE, Location, RunStorage, done, known_heads
from ckptio.listeners import Listeners, log_load
from ckptio.loading.restorer import Restorer
from ckptio.state.load_context import LoadContext
from ckptio.store.catalog import candidates, nothing_at
from ckptio.store.newest import retrying_if_pruned
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.tensors.decoding import TorchDecoder
from ckptio.tensors.flatten import python_gc_paused
from ckptio.tensors.shards import Sharded, plain


class _StoredItem(NamedTuple):
    name: str
    tag: str


def _flatten(nested: dict[Any, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values under DCP's flat keys, and the path of each."""
    planner = DefaultSavePlanner(flatten_sharded_tensors=False)
    planner.set_up_planner(nested)
    return planner.state_dict, planner.mappings


def _map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if type(value) is tuple:
        return tuple(_map_tensors(change, item) for item in value)
    if not isinstance(value, dict | list | deque):
        return value
    changed = shallow_copy(value)
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        changed[key] = _map_tensors(change, item)
    return changed


class _FlatValues:
    """A checkpoint's values under DCP's flat keys. Tensors on the meta device stand for the stored ones."""

    def __init__(self, context: LoadContext) -> None:
        self._context = context
        self.stored: dict[int, _StoredItem] = {}
        self.values: dict[str, Any] = {}
        self.paths: dict[str, Any] = {}
        self._alive: list[Tensor] = []
        checkpoint = context.checkpoint
        for name, path in checkpoint.paths.items():
            entry = checkpoint.entries.get(name)
            trees = [tree for _, tree in context.variants(name)] if entry else [["tensor"]]
            for tree in reversed(trees):  # This rank's own values last, over those of the lowest rank.
                value = TorchDecoder(self._leaf).decode(tree, name)
                if entry and entry.kind == ONE_VALUE:
                    values, paths = {str(path[0]): value}, {str(path[0]): tuple(path)}
                else:
                    for key in reversed(path):
                        value = {key: value}
                    values, paths = _flatten(value)
                self.values |= values
                self.paths |= paths

    def _leaf(self, name: str, tag: str) -> Tensor:
        copy = self._context.copy(name, "buffer")
        tensor = torch.empty(copy.shape, dtype=self._context.dtype(copy), device="meta")
        self._alive.append(tensor)  # Or another could get its id.
        self.stored[id(tensor)] = _StoredItem(name, tag)
        return tensor

    def tensor(self, key: str) -> str | None:
        """The stored name of what DCP reads as a tensor."""
        stored = self.stored.get(id(self.values.get(key)))
        return stored.name if stored and stored.tag != "ndarray" else None

    def metadata(self) -> Metadata:
        described: dict[str, Any] = {}
        for key, value in self.values.items():
            described[key] = BytesStorageMetadata()
            if self.tensor(key):
                # One chunk, however it was saved: requests then fit any checkpoint that a load falls back to.
                chunk = ChunkStorageMetadata(torch.Size([0] * value.ndim), value.shape)
                described[key] = TensorStorageMetadata(TensorProperties(value.dtype), value.shape, [chunk])
        return Metadata(described, planner_data=self.paths)

    def plan_value(self, key: str) -> Any:
        def fresh(tensor: Tensor) -> Any:
            if id(tensor) not in self.stored:
                return tensor
            name, tag = self.stored[id(tensor)]
            return self._context.fresh(name, self._context.copy(name, "buffer"), tag)

        return _map_tensors(fresh, self.values[key])


class ReaderOptions(TypedDict, total=False):
    """The keys of `ckptio.Options` that a `Reader` takes."""

    timeout: float | str | timedelta
    storage_options: Mapping[str, Any] | None


class Reader(RunStorage, StorageReader):
    """A `storage_reader` with which each `dcp.load` reads a checkpoint of a ckptio run.

    Args:
        url: The run. `checkpoint_id` may give it instead.
        step: The checkpoint to take. By default it is the newest that is neither damaged nor diverged.
        **options: Those of `Checkpointer` that apply here, which `ReaderOptions` lists.

    Attributes:
        info: The checkpoint that it last read.

    Raises:
        ConfigError: An argument is wrong, or an option does not apply.
    """

    def __init__(
        self, url: Location | None = None, *, step: int | None = None, **options: Unpack[ReaderOptions]
    ) -> None:
        super().__init__(url, step, options, known=tuple(ReaderOptions.__annotations__))

    def read_metadata(self) -> Metadata:
        return retrying_if_pruned(self._read_metadata, is_newest=self.step is None)

    def _read_metadata(self) -> Metadata:
        _, run = self._open()
        first_damage = None
        for candidate in candidates(run, run.sequences(), self.step):
            try:
                if not isinstance(candidate, Commit):
                    raise candidate
                with python_gc_paused():
                    context = LoadContext(Checkpoint(run, candidate), *global_rank_and_size())
                    return _FlatValues(context).metadata()
            except CorruptError as error:
                first_damage = first_damage or error
        raise first_damage or nothing_at(run)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self._metadata = metadata

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        config, run = self._open()
        what = "dcp.load()"
        world = World.meet(plan.storage_data, config.timeout, what, what + run.url)
        this_rank = global_rank_and_size()
        restorer = Restorer(
            world,
            what,
            lambda context: self._plan(context, plan, planner),
            Listeners.for_rank(run.url, world.rank),
            cast=True,
            alone_as=this_rank if world.size == 1 < this_rank.world_size else None,
        )
        result = restorer.restore(run, self.step)
        if not result:
            raise nothing_at(run)
        self.info = result.info
        known_heads[run.url] = result.lineage.head
        if world.rank == 0:
            log_load("Loaded", result.info)
        return done(None)

    def _plan(self, context: LoadContext, plan: LoadPlan, planner: LoadPlanner) -> Callable[[], None]:
        contents = _FlatValues(context)
        context.borrowed.clear()
        described: Mapping[str, Any] = self._metadata.state_dict_metadata
        values, tensors = [], []
        for item in plan.items:
            key = item.storage_index.fqn
            name = contents.tensor(key)
            if key not in contents.values or (item.type is LoadItemType.TENSOR) != bool(name):
                context.problems.append(
                    f"the checkpoint lacks {key!r}, or holds another kind of value for it"
                )
            elif name is None:
                values.append((item, contents.plan_value(key)))
            else:
                tensor = planner.resolve_tensor(item).detach()
                tensors.append((item, tensor))
                region = (tuple(item.storage_offsets), tuple(item.lengths))
                view = plain(tensor).view(item.lengths)  # Its size must be right before memory is written to.
                context.fill(
                    name, Sharded(view.dtype, tuple(described[key].size), 0, (region,), (view,)), "buffer"
                )

        def apply() -> None:
            for item, tensor in tensors:
                planner.commit_tensor(item, tensor)
            for item, value in values:
                data = io.BytesIO()
                torch.save(value, data)
                data.seek(0)
                planner.load_bytes(item, data)

        return apply
