"""What each entry of the state plans its restore with.

A load has three stages, so that a checkpoint that does not fit changes nothing:

1. Plan. Each entry tells the `LoadContext` which stored tensors go where, and returns a function.
2. Read. If no rank has noted `problems`, the context's `filler` fills all those tensors at once.
3. Apply. Each entry's function hands the restored value to its owner.

To plan, most entries call `restore` with their live value. The rest pick a tree or a copy with the methods of
`RankView`, and call `fill` for a tensor that exists, or `fresh` for a new one.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckptio.errors import StateMismatchError
from ckptio.format.records import Copy
from ckptio.format.regions import Region, intersect, slices, whole
from ckptio.format.values import Tag, was_on_gpu
from ckptio.state.homes import HOST, Homes, able_to_hold
from ckptio.state.misfits import Misfits, can_grow
from ckptio.state.partial_values import PartialValuePlanner
from ckptio.state.patterns import NamePatterns
from ckptio.state.rank_view import RankView
from ckptio.state.value_planner import PlannedValue
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.read.reader import CheckpointReader
from ckptio.tensors.decoding import TorchDecoder
from ckptio.tensors.fill import Filler, ReadItem
from ckptio.tensors.flatten import DTYPE_NAMES, DTYPES, Targets
from ckptio.tensors.shards import Leaf, Sharded, parts
from ckptio.tensors.strides import allocate

RANDOM = "ckptio.random"

OpenReader = Callable[[Callable[[int], None]], CheckpointReader]
"""Opens the stored bytes, given a callback for the progress."""


class UnusedPattern(NamedTuple):
    """A pattern or a prefix that matches nothing on this rank."""

    option: str
    text: str
    names: list[str]
    """Those that it could have matched."""


class LoadContext(RankView):
    """The plan of one rank's load. No method changes a live value, or reads a tensor's bytes."""

    def __init__(self, checkpoint: Checkpoint, rank: int, world_size: int, cast: bool = False) -> None:
        super().__init__(checkpoint, rank, world_size)
        self.filler = Filler(checkpoint)
        self.open_reader: OpenReader = partial(CheckpointReader, checkpoint)
        self.problems: list[str] = []
        """What does not fit, in clauses in which "here" is the live state and "there" the checkpoint."""
        self.misfits = Misfits()
        """The names in those problems that an option would resolve."""
        self.live_entries: set[str] = set()
        self.claimed: set[str] = set()
        """Names in the checkpoint that this rank restores. See `spare`."""
        self.homes = Homes(partial(_stored_random, checkpoint, rank), same_world=self.same_world)

        # What the load is asked to change. `ckptio.loading.transforms` sets these.
        self.is_transformed = False
        self.skip = NamePatterns()
        self.grow = NamePatterns()
        self.saved_names: Mapping[str, str] = {}
        """Under `rename`: the name that each tensor was saved under, by the one that it has now."""
        self.unused_patterns: list[UnusedPattern] = []
        self.state_getters: dict[str, Callable[[], Any]] = {}
        """By entry: what gives an object's live state, for `restore` to call if it is given none."""

        # What one entry tells those that are planned after it.
        self.group_order: dict[int, list[int]] = {}
        """By an optimizer's id: for each of its parameter groups, that group's position when it was saved."""
        self.new_groups: dict[int, list[int]] = {}
        """By the id of an optimizer whose parameters may have changed: the positions of groups that were not saved."""
        self.leave_random = False
        """Set by an entry that finds the ranks in other roles, which the saved random state would not suit."""

        self._cast = cast
        self._made: dict[object, Any] = {}
        """What `fresh` and `reuse` have returned, by the stored bytes that fill it."""
        self._reused_addresses: set[int] = set()

    @property
    def records_layout(self) -> bool:
        """Whether the trees hold all unusual strides and versions of modules. Those of other sources do not."""
        return self.checkpoint.commit.format > 1 and not self.checkpoint.commit.imported

    def look_at(self, view: Checkpoint, open_reader: OpenReader, cast: bool = False) -> None:
        """From now on, see the same data under other names. Only before anything has been planned."""
        self.checkpoint = view
        self.filler = Filler(view)
        self.open_reader = open_reader
        self._cast |= cast

    # Whole values

    def restore(
        self,
        name: str,
        value: Any,
        resizable: Callable[[str], bool],
        keep_own: bool = True,
        buffers: Container[str] = (),
        dtensors: Callable[[], Sequence[Tensor]] = tuple,
    ) -> PlannedValue:
        """Plan to restore an entry into a live value, filling its tensors in place where that is right.

        Args:
            name: The entry's name.
            value: The live value: any tree of containers, tensors and plain data.
            resizable: Says by name what goes to its owner's loading code, which judges whether it fits. That
                code may read or reset its tensors before it takes the saved ones, so it gets new ones, as from
                `torch.load`. Only sharded tensors, which nothing else could lay out, and those that an
                optimizer may hold are filled in place for it.
            keep_own: Restore all keys that this rank saved. Without it, only those of the live dict.
            buffers: The names of a module's buffers. They may come from another rank, or be widened.
            dtensors: Gives the owner's DTensors. One that the live value lacks is spread as one of these is.
        """
        if value is None and name in self.state_getters:
            with suppress(Exception):  # It may have no state until it has been loaded or used.
                value = self.state_getters[name]()
        return PartialValuePlanner(self, name, value, resizable, keep_own, buffers, dtensors).plan()

    def decode(self, tree: Any, name: str, leaf: Callable[[str, str], Any]) -> Callable[[], Any]:
        """Call `leaf(name, tag)` for each tensor of a tree. Returns what gives the value, once they are filled."""
        tensors: dict[str, Any] = {}

        def remember(name: str, tag: str) -> Any:
            tensors[name] = leaf(name, tag)
            return tensors[name]

        to_gpu = self.homes.to_own_gpu
        decoder = TorchDecoder(remember, build=False, to_gpu=to_gpu)
        value = decoder.decode(tree, name)
        if decoder.incomplete:  # It has sparse or quantized tensors, which are built from their filled parts.
            return lambda: TorchDecoder(lambda name, _: tensors[name], to_gpu=to_gpu).decode(tree, name)
        return lambda: value

    def decode_inline(self, tree: Any, name: str) -> Any:
        """The value of a tree that needs no read, since any tensors that it has are inside it."""
        return self.decode(tree, name, lambda name, tag: None)()

    # Tensors that exist

    def fill(self, name: str, target: Leaf, tag: str = "tensor", *, may_grow: bool = False) -> None:
        """Plan to fill a live tensor in place. Another shape or dtype is noted as a problem.

        With `may_grow`, or if `grow` has its name, a larger tensor gets the saved one in its leading corner.
        """
        copy = self.copy(name, tag)
        if copy.shape != target.shape:
            if not (can_grow(copy.shape, target.shape) and (may_grow or name in self.grow)):
                self._note_other_shape(name, copy, target)
                return
            target = _leading_corner(target, copy.shape)
        if isinstance(target, Sharded) and self._would_mix(copy, target):
            raise self.no_value(name)
        if self.check_dtype(name, copy, target.dtype, may_widen=tag == "buffer"):
            self.filler.add(name, copy, target)

    def _note_other_shape(self, name: str, copy: Copy, target: Leaf) -> None:
        problem = f"{name!r} has the shape {tuple(target.shape)} here and {copy.shape} there"
        if name in self.grow:
            problem += " (`grow` can neither shrink a tensor nor change its number of dimensions)"
        self.problems.append(problem)
        self.misfits.note_shapes(name, target.shape, copy.shape)

    def fill_all(self, live: Targets, buffers: Container[str] = ()) -> None:
        """`fill` for each, by a shorter way for those that simply fit. There may be 100,000."""
        table = self.checkpoint.index.tensors
        positions = self.checkpoint.tensors
        items = self.filler.items
        # Tensors that are stored alike share a layout. Those layouts that have one copy, by number:
        simple: dict[int, tuple[Copy, Region, torch.dtype]] = {}
        for name, target in zip(live.names, live.leaves, strict=True):
            layout = table.layout[positions[name]] if name in positions else -1
            if layout in simple and not isinstance(target, Sharded):
                copy, region, dtype = simple[layout]
                if target.dtype is dtype and target.shape == copy.shape:
                    items.append(ReadItem(name, copy, region, target))
                    continue
            self.fill(name, target, "buffer" if name in buffers else "tensor")
            if len(table.layouts[layout]) == 1:
                (copy,) = table.layouts[layout]
                simple[layout] = (copy, whole(copy.shape), self.dtype(copy))

    def check_dtype(self, name: str, copy: Copy, dtype: torch.dtype, may_widen: bool) -> bool:
        """Whether a stored tensor may go into one of `dtype`. If not, that is noted as a problem.

        `may_widen` is for tensors that the first step may narrow, as FSDP1's mixed precision does to buffers.
        """
        if copy.dtype == DTYPE_NAMES[dtype]:
            return True
        stored = self.dtype(copy)
        floating = stored.is_floating_point and dtype.is_floating_point
        if floating and (self._cast or (may_widen and dtype.itemsize > stored.itemsize)):
            return True
        self.problems.append(f"{name!r} is {DTYPE_NAMES[dtype]} here and {copy.dtype} there")
        if floating:
            self.misfits.needs_cast = True
        else:
            self.misfits.unfit.add(name)
        return False

    def dtype(self, copy: Copy) -> torch.dtype:
        if copy.dtype not in DTYPES:
            raise StateMismatchError(f"{self.checkpoint} has {copy.dtype} tensors, which this torch lacks.")
        return DTYPES[copy.dtype]

    def fits(self, tensor: Tensor, copy: Copy) -> bool:
        """Whether a tensor has the stored shape and dtype."""
        return (tensor.shape, tensor.dtype) == (copy.shape, self.dtype(copy))

    def _would_mix(self, copy: Copy, target: Sharded) -> bool:
        """Whether ranks that had different values would now each give shards to one tensor.

        They do not if the team shares one value, or if each rank holds again all that it wrote of its own.
        """
        if not self.same_world or self.rank not in copy.ranks or target.team in copy.ranks:
            return False
        written = [region for rank, region in copy.shards if rank == self.rank]
        kept = [part for region in written for own in target.regions if (part := intersect(region, own))]
        return sum(prod(shape) for _, shape in kept) < sum(prod(shape) for _, shape in written)

    # New tensors

    def fresh(self, name: str, copy: Copy, tag: str = "tensor", device: torch.device | None = None) -> Any:
        """A new tensor or array, to be filled. It has the saved strides, and tied tensors come back tied.

        Without a `device`, one that was on a GPU goes to the GPU that stands for that one now.
        """
        if device is None:
            device = self.homes.gpu_for(name) if was_on_gpu(tag) else HOST
        return self._make_once(name, copy, tag, able_to_hold(device, self.dtype(copy)), tensor=None)

    def reuse(self, name: str, copy: Copy, tag: str, live: Tensor) -> Any:
        """As `fresh`, but `live` will do if it is all that a new tensor would be, and stands for no other."""
        strides = _saved_strides(copy, tag)
        has_strides = live.is_contiguous() if strides is None else list(live.stride()) == strides
        will_do = self.fits(live, copy) and has_strides and live.data_ptr() not in self._reused_addresses
        self._reused_addresses.add(live.data_ptr())
        return self._make_once(name, copy, tag, live.device, tensor=live if will_do else None)

    def _make_once(self, name: str, copy: Copy, tag: str, device: torch.device, tensor: Tensor | None) -> Any:
        """Plan to fill `tensor`, or a new one, unless an earlier call has one for the same stored bytes."""
        # This comes first, so that nothing is allocated that the files cannot fill.
        located = self.checkpoint.locate(name, copy, whole(copy.shape))
        is_array = tag == "ndarray"
        # Tensors with no elements have no bytes by which they could be tied.
        source = (is_array, device, copy.dtype, copy.shape, *located) if located else object()
        if source not in self._made:
            if tensor is None:
                tensor = allocate(copy.shape, self.dtype(copy), device, _saved_strides(copy, tag))
            self.filler.add(name, copy, tensor)
            self._made[source] = tensor.numpy() if is_array else tensor
        return self._made[source]


def _leading_corner(target: Leaf, shape: tuple[int, ...]) -> Leaf:
    """Views of what this rank holds of that corner of a tensor. It may hold none of it."""
    corner = whole(shape)
    if not isinstance(target, Sharded):
        return target.detach()[slices(corner, corner)]
    regions, tensors = [], []
    for region, tensor in parts(target):
        if part := intersect(region, corner):
            regions.append(part)
            tensors.append(tensor.detach()[slices(part, region)])
    return target._replace(shape=shape, regions=tuple(regions), tensors=tuple(tensors))


def _saved_strides(copy: Copy, tag: str) -> list[int] | None:
    """The strides that the tag notes, unless they are of another rank's tensor with other dimensions."""
    strides = tag.strides if isinstance(tag, Tag) else None
    return strides if strides and len(strides) == len(copy.shape) else None


def _stored_random(checkpoint: Checkpoint, rank: int) -> Mapping[str, Any]:
    """A rank's random state, or the first rank's if it saved none. Other tools' files have no such entry."""
    by_rank: Mapping[int, Any] = ByRankTrees(checkpoint, RANDOM) if RANDOM in checkpoint.entries else {}
    stored = by_rank.get(rank if rank in by_rank else 0)
    return stored if isinstance(stored, dict) else {}


class ByRankTrees(Mapping[int, Any]):
    """What each rank saved of an entry that has no tensors of its own, read on demand.

    Inline tensors that were on a GPU go through `to_gpu`. Without it, they are on the host.
    """

    def __init__(
        self, checkpoint: Checkpoint, name: str, to_gpu: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        self._to_gpu = to_gpu
        self._checkpoint = checkpoint
        self._name = name
        self._keepers = {rank: ranks[0] for ranks in checkpoint.entries[name].groups for rank in ranks}

    def __getitem__(self, rank: int) -> Any:
        tree = self._checkpoint.tree(self._name, self._keepers[rank])
        return TorchDecoder(lambda name, tag: None, to_gpu=self._to_gpu).decode(tree, self._name)

    def __contains__(self, rank: object) -> bool:
        return rank in self._keepers

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self._keepers))

    def __len__(self) -> int:
        return len(self._keepers)
