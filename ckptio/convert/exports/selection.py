"""The part of a checkpoint that is exported, and the names that its tensors get."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from ckptio.convert.exports.layout import ExportTensor
from ckptio.errors import ConfigError, NotFoundError, StateMismatchError, listed
from ckptio.format.dtypes import ITEM_SIZE
from ckptio.format.records import Copy
from ckptio.format.values import Decoder, members
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.read.whole import WholeTensor

_OWN_KINDS = ("random", "gradients")
"""The kinds of the entries that ckptio adds to the user's."""
_FLOATS = {dtype for dtype in ITEM_SIZE if "float" in dtype and dtype != "float4_e2m1fn_x2"}
"""The dtypes that are cast. torch can convert no pair of 4-bit numbers."""
_COMPLEX = {dtype for dtype in ITEM_SIZE if "complex" in dtype}
_AVERAGED = _FLOATS | _COMPLEX
_FEWER = "Average fewer checkpoints, or a part of them with --key."


class Selection:
    """Everything under `key`, a name as `ckptio show` prints it. With no key: all but ckptio's own entries.

    `rank` chooses between values that differed by rank. Floating-point tensors are averaged over `checkpoints`
    and cast to `dtype`. All else is as in the first checkpoint, which is the newest.
    """

    def __init__(
        self, checkpoints: Sequence[Checkpoint], key: str | None, rank: int | None, dtype: str | None
    ) -> None:
        checkpoint, *self._older = checkpoints
        self.checkpoint = checkpoint
        self.key = key
        self.rank = rank
        self.dtype = dtype
        self.warnings: list[str] = []
        """What the user should know about the export."""
        self._averages: dict[object, ExportTensor] = {}
        """By their identity in the newest checkpoint, so that tensors that are tied there get one value."""
        if rank is not None and rank >= checkpoint.commit.world_size:
            raise ConfigError(
                f"There was no rank {rank} among the {checkpoint.commit.world_size} that saved {checkpoint}."
            )
        own_entries = _own_entries(checkpoint)
        users_entries = [name for name in checkpoint.paths if name not in own_entries]
        self._tensor_names = _tensors_under(checkpoint, key)
        if key is None:
            self.entries = users_entries
        else:
            self.entries = [name for name in checkpoint.paths if _is_under(name, key) or _is_under(key, name)]
            if not self._tensor_names and not any(_is_under(name, key) for name in self.entries):
                raise NotFoundError(
                    f"{checkpoint} has no entry or tensor under {key!r}. Its entries are "
                    f"{listed(map(repr, users_entries))}."
                )
        if self._older:
            self._plan_averages()

    @cached_property
    def tags(self) -> dict[str, str]:
        """What each tensor is in its tree. A part of a sparse or quantized tensor is a "part"."""
        scanner = _TagScanner()
        for name, tree in self._trees():
            scanner.decode(tree, name)
        return scanner.tags

    def tensors(self, format: str, flat: bool) -> dict[str, ExportTensor]:
        """The tensors, for a `format` that holds nothing else. Warns of the values that are left out.

        They are named from the key down, and with `flat`, by dots in the place of slashes.
        """
        tensors: dict[str, ExportTensor] = {}
        for name in self._tensor_names:
            exported_name = self._exported_name(name, flat)
            if self.tags.get(name) == "part":
                raise ConfigError(
                    f"{name!r} is a part of a sparse or quantized tensor, which {format} cannot hold. Use "
                    "--format torch."
                )
            if exported_name in tensors:
                raise ConfigError(
                    f"{tensors[exported_name].name!r} and {name!r} would both be named {exported_name!r}. Export "
                    "them apart with --key, or use --format torch."
                )
            tensors[exported_name] = self.exported(name, self._copy(self.checkpoint, name))
        if not tensors:
            raise ConfigError(
                f"{format} holds only tensors, and there are none to export. Use --format torch."
            )
        plain = dict.fromkeys(name for entry, tree in self._trees() for name in _plain_values(tree, entry))
        if lost := [name for name in plain if self.key is None or _is_under(name, self.key)]:
            self.warnings.append(f"{format} holds only tensors, so it lacks {listed(map(repr, lost), 4)}.")
        return tensors

    def exported(self, name: str, copy: Copy) -> ExportTensor:
        """What becomes of one value of a tensor of the newest checkpoint."""
        if self.rank is not None and self.tags.get(name) == "buffer":
            copy = self._copy(self.checkpoint, name)  # A torch file is planned with the first rank's buffers.
        newest = WholeTensor(name, copy)
        if self._is_step_count(name):
            return ExportTensor((newest,), copy.dtype)
        dtype = self.dtype if self.dtype and copy.dtype in _FLOATS else copy.dtype
        if not self._older or copy.dtype not in _AVERAGED:
            return ExportTensor((newest,), dtype)
        identity = newest.identity(self.checkpoint)
        if identity not in self._averages:
            self._averages[identity] = ExportTensor((newest, *self._counterparts(newest)), dtype)
        return self._averages[identity]

    def _is_step_count(self, name: str) -> bool:
        """torch's optimizers count their steps in a floating-point tensor. In bfloat16 that would stop at 256."""
        if not name.endswith("/step"):
            return False
        entry = self.checkpoint.entries.get(name.rpartition("/state/")[0])
        return entry is not None and entry.kind == "optimizer"

    def _plan_averages(self) -> None:
        """See that the checkpoints have the same tensors to average, and settle the value of those that are tied."""
        names = self._names_to_average(self.checkpoint)
        for older in self._older:
            if differing := sorted(set(names) ^ set(self._names_to_average(older))):
                raise StateMismatchError(
                    f"Cannot average {self.checkpoint} with step {older.commit.step}: only one of them has the "
                    f"floating-point tensors {listed(map(repr, differing), 4)}. {_FEWER}"
                )
        parts = []
        for name in names:
            copy, *others = self.checkpoint.copies(name)
            if self.tags.get(name) == "part":
                parts.append(name)
            elif not others and (average := self.exported(name, copy)).name != name:
                self._check_tie(average, WholeTensor(name, copy))
        if parts:
            self.warnings.append(
                f"Sparse and quantized tensors are not averaged: {listed(map(repr, parts), 4)} are as in step "
                f"{self.checkpoint.commit.step}."
            )

    def _names_to_average(self, checkpoint: Checkpoint) -> list[str]:
        return [
            name
            for name in _tensors_under(checkpoint, self.key)
            if any(copy.dtype in _AVERAGED for copy in checkpoint.copies(name))
        ]

    def _counterparts(self, newest: WholeTensor) -> Iterator[WholeTensor]:
        """The value in each older checkpoint that is averaged with `newest`."""
        name, wanted = newest
        for older in self._older:
            copy = self._copy(older, name, holders=wanted.ranks)
            is_same_kind = any({copy.dtype, wanted.dtype} <= kind for kind in (_FLOATS, _COMPLEX))
            if copy.shape != wanted.shape or not is_same_kind:
                raise StateMismatchError(
                    f"Cannot average {name!r}: it is {wanted.dtype} of the shape {wanted.shape} in "
                    f"{self.checkpoint}, and {copy.dtype} of the shape {copy.shape} in step {older.commit.step}. "
                    f"{_FEWER}"
                )
            yield WholeTensor(name, copy)

    def _check_tie(self, average: ExportTensor, alias: WholeTensor) -> None:
        """Warn if two tensors that are tied in the newest checkpoint were stored apart in an older one."""
        for older, kept, other in zip(
            self._older, average.sources[1:], self._counterparts(alias), strict=True
        ):
            if kept.identity(older) != other.identity(older):
                self.warnings.append(
                    f"{alias.name!r} is tied to {average.name!r}, but not in step {older.commit.step}. Both get "
                    f"the average of {average.name!r}."
                )
                return

    def _trees(self) -> Iterator[tuple[str, Any]]:
        """Each entry's name with each of its different trees."""
        for name in self.entries:
            if name in self.checkpoint.entries:
                # Ranks with equal values form a group, whose first rank stored them.
                ranks = [group[0] for group in self.checkpoint.entries[name].groups]
                self.checkpoint.prefetch(ranks)
                for rank in ranks:
                    yield name, self.checkpoint.tree(name, rank)

    def _exported_name(self, name: str, flat: bool) -> str:
        if self.key is not None:
            # If the key names the tensor itself, its last part remains.
            name = name[len(self.key) + 1 :] or name.rpartition("/")[2]
        if flat:
            return ".".join(unquote(part.removeprefix("#")) for part in name.split("/"))
        return name

    def _copy(self, checkpoint: Checkpoint, name: str, holders: Sequence[int] = ()) -> Copy:
        """The value of a tensor to export, of those that the ranks had: that of `rank`, or else of `holders`."""
        copies = checkpoint.copies(name)
        if len(copies) == 1:
            return copies[0]
        if self.rank is None and self.tags.get(name) == "buffer":
            return copies[0]  # As DDP does with running statistics at every step.
        wanted = set(holders if self.rank is None else [self.rank])
        if own := next((copy for copy in copies if wanted and wanted.issubset(copy.ranks)), None):
            return own
        ranks = listed(sorted(rank for copy in copies for rank in copy.ranks))
        other_way = ", or use --format torch, which keeps them all" if checkpoint is self.checkpoint else ""
        raise ConfigError(
            f"{name!r} differed between the ranks {ranks} in {checkpoint}. Choose one of them with --rank{other_way}."
        )


class _TagScanner(Decoder):
    """Notes the tag of each tensor in the trees that it decodes."""

    def __init__(self) -> None:
        self.tags: dict[str, str] = {}
        super().__init__(self.tags.setdefault)

    def node(self, tree: Any, name: str, depth: int) -> Any:
        if type(tree) is list and tree[:1] == ["torch"]:
            return Decoder(self._note_part).node(tree, name, depth)
        return super().node(tree, name, depth)

    def _note_part(self, name: str, tag: str) -> None:
        self.tags[name] = "part"


def only_module(checkpoint: Checkpoint) -> str | None:
    """The key for a format that holds a model's weights. `None` if the checkpoint has no module."""
    modules = [name for name, entry in checkpoint.entries.items() if entry.kind == "module"]
    if len(modules) > 1:
        raise ConfigError(
            f"{checkpoint} has the modules {listed(map(repr, modules))}. Choose one with --key."
        )
    return modules[0] if modules else None


def _own_entries(checkpoint: Checkpoint) -> list[str]:
    return [name for name, entry in checkpoint.entries.items() if entry.kind in _OWN_KINDS]


def _tensors_under(checkpoint: Checkpoint, key: str | None) -> list[str]:
    if key is not None:
        return [name for name in checkpoint.tensors if _is_under(name, key)]
    own_prefixes = tuple(f"{name}/" for name in _own_entries(checkpoint))
    return [name for name in checkpoint.tensors if not name.startswith(own_prefixes)]


def _is_under(name: str, prefix: str) -> bool:
    return name == prefix or name.startswith(f"{prefix}/")


def _plain_values(tree: Any, name: str) -> Iterator[str]:
    """The names of the outermost values that have no tensor in them."""
    leaves: list[str] = []
    Decoder(lambda leaf, _: leaves.append(leaf)).decode(tree, name)
    if not leaves:
        yield name
    elif leaves != [name]:
        for child, _, item in members(tree, name) or ():
            yield from _plain_values(item, child)
