"""A checkpoint seen under other names, for `rename`. Only its index and its trees are rewritten.

An entry's tree is cut into *branches*, each of which moves as a whole. The entries that lose or gain a branch are
then put together anew, for each rank that saved them.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from ckptio.errors import ConfigError
from ckptio.format import records
from ckptio.format.names import entry_key, entry_name, escape
from ckptio.format.records import Copy, Entry, Index, Table
from ckptio.format.regions import Region
from ckptio.format.values import leaf_tag, members, metadata_of, with_members
from ckptio.state.entries import OWN_ENTRIES
from ckptio.store.read.checkpoint import Checkpoint, Located, RankData

_INDIVISIBLE_KINDS = ("optimizer", "loader", "loaders")


class Renames:
    """The prefixes of `rename`. Each saved name is changed once, by the longest that it begins with."""

    def __init__(self, prefixes: Mapping[str, str]) -> None:
        self._given = {_as_stored(old): old for old in prefixes}
        longest_first = sorted(prefixes, key=len, reverse=True)
        self._new = {_as_stored(old): _as_stored(prefixes[old]) for old in longest_first}
        self._used: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._new)

    def apply(self, name: str) -> str:
        """The new name. A prefix such as "model/" also renames the entry "model" itself."""
        for old, new in self._new.items():
            if name.startswith(old):
                self._used.add(old)
                return new + name[len(old) :]
            if old == f"{name}/" and new.endswith("/"):
                self._used.add(old)
                return new[:-1]
        return name

    def divide(self, name: str) -> bool:
        """Whether what lies under a name may not all move together."""
        inside = f"{name}/"
        return any(
            old.startswith(inside) and (old != inside or not new.endswith("/"))
            for old, new in self._new.items()
        )

    def unused(self) -> list[str]:
        """The prefixes that no name has had so far, as they were given."""
        return [given for old, given in self._given.items() if old not in self._used]


def _as_stored(prefix: str) -> str:
    """A prefix may have its keys as they are, or escaped as in messages."""
    parts = prefix.split("/")
    return "/".join(part if entry_name([entry_key(part)]) == part else escape(part) for part in parts)


class _Branch(NamedTuple):
    """A part of a saved entry that moves as a whole."""

    old: str
    new: str
    depth: int
    """How many keys lead from the saved entry to it."""
    key: Any
    """The last of those, as it is stored."""
    tree: Any


class _SavedTree(NamedTuple):
    """What some ranks saved of one entry."""

    kind: str
    ranks: list[int]
    branches: list[_Branch]
    versions: dict[str, Any]
    """What torch noted of each module, by the new prefix of the names of its tensors."""


class RenamedCheckpoint(Checkpoint):
    """`origin` under new names. `live_entries` are those of `state`, which say where a name's entry ends.

    Raises:
        ConfigError: Two things would get one name, or one would get none.
    """

    def __init__(self, origin: Checkpoint, renames: Renames, live_entries: Collection[str]) -> None:
        super().__init__(origin.run, origin.commit, origin.nearer_copies)
        self._origin = origin
        self._renames = renames
        saved = [name for name in origin.paths if name not in OWN_ENTRIES]
        moving = [name for name in saved if renames.apply(name) != name or renames.divide(name)]
        self._staying = origin.paths.keys() - set(moving)
        self._holders = {*live_entries, *(name for name in saved if renames.apply(name) == name)}

        variants = [variant for name in moving for variant in self._variants_of(name)]
        self.saved_names = self._rename_tensors(variants)
        """The name that each tensor was saved under, by its new one."""
        self._new_entries: dict[str, Entry] = {}
        self._trees: dict[tuple[str, int], Any] = {}
        """By a new entry and the first rank of one of its groups."""
        for name, parts in self._by_new_entry(variants).items():
            if name in self._staying:
                self._staying.remove(name)
                parts = [*self._variants_of(name), *parts]
            self._add_entry(name, parts)

    def __str__(self) -> str:
        return str(self._origin)

    # Cutting the saved entries

    def _variants_of(self, name: str) -> Iterator[_SavedTree]:
        origin = self._origin
        if name not in origin.entries:  # A bare tensor.
            all_ranks = list(range(origin.commit.world_size))
            yield _SavedTree("data", all_ranks, list(self._cut(name, ["tensor"], {})), {})
            return
        entry = origin.entries[name]
        if entry.kind in _INDIVISIBLE_KINDS and self._renames.divide(name):
            raise ConfigError(
                f"`rename` can only move {name!r} as a whole. An optimizer's state follows the renames of its model."
            )
        origin.prefetch(ranks[0] for ranks in entry.groups)
        for ranks in entry.groups:
            versions: dict[str, Any] = {}
            branches = list(self._cut(name, origin.tree(name, ranks[0]), versions))
            yield _SavedTree(entry.kind, ranks, branches, versions)

    def _cut(
        self, name: str, tree: Any, versions: dict[str, Any], depth: int = 0, key: Any = None
    ) -> Iterator[_Branch]:
        """The branches of a tree. What torch noted on the dicts that are cut is added to `versions`."""
        renames = self._renames
        items = members(tree, name) if renames.divide(name) else None
        if items is None:
            new = renames.apply(name)
            if new != name and (new.startswith(tuple(OWN_ENTRIES)) or "" in new.split("/")):
                raise ConfigError(f"`rename` would turn {name!r} into {new!r}, which cannot be a name.")
            yield _Branch(name, new, depth, key, tree)
            return
        for module, version in (metadata_of(tree) or {}).items():
            versions[renames.apply(f"{name}/{escape(module)}." if module else f"{name}/")] = version
        for child, child_key, item in items:
            yield from self._cut(child, item, versions, depth + 1, child_key)

    def _rename_tensors(self, variants: list[_SavedTree]) -> dict[str, str]:
        moves = {branch.old: branch.new for variant in variants for branch in variant.branches}
        saved_names: dict[str, str] = {}
        for old in self._origin.tensors:
            branch = next((outer for outer in _outwards(old) if outer in moves), None)
            new = old if branch is None else moves[branch] + old[len(branch) :]
            if saved_names.setdefault(new, old) != old:
                raise _collision(saved_names[new], old, new)
        return saved_names

    # Putting the new ones together

    def _by_new_entry(self, variants: list[_SavedTree]) -> dict[str, list[_SavedTree]]:
        by_entry: dict[str, list[_SavedTree]] = {}
        for variant in variants:
            branches: dict[str, list[_Branch]] = {}
            for branch in variant.branches:
                branches.setdefault(self._entry_of(branch), []).append(branch)
            for name, own in branches.items():
                by_entry.setdefault(name, []).append(variant._replace(branches=own))
        return by_entry

    def _entry_of(self, branch: _Branch) -> str:
        """The known entry that the branch comes to lie in. Otherwise it lies as deep in a new one as it did."""
        outer = list(_outwards(branch.new))
        as_deep = outer[min(branch.depth, len(outer) - 1)]
        return next((name for name in outer if name in self._holders), as_deep)

    def _add_entry(self, name: str, parts: list[_SavedTree]) -> None:
        parts_by_rank: dict[int, list[int]] = {}
        for number, part in enumerate(parts):
            for rank in part.ranks:
                parts_by_rank.setdefault(rank, []).append(number)
        groups: dict[tuple[int, ...], list[int]] = {}
        for rank, numbers in sorted(parts_by_rank.items()):
            groups.setdefault(tuple(numbers), []).append(rank)
        for shared, ranks in groups.items():
            branches = [branch for number in shared for branch in parts[number].branches]
            versions = {key: item for number in shared for key, item in parts[number].versions.items()}
            tree = self._trees[name, ranks[0]] = _join(name, branches, versions)
        if "/" in name or not leaf_tag(tree):  # A bare tensor has no record.
            path = list(map(entry_key, name.split("/")))
            self._new_entries[name] = Entry(path, parts[0].kind, list(groups.values()))

    # What a `Checkpoint` answers

    @cached_property
    def index(self) -> Index:
        index = self._origin.index
        entries = [entry for entry in index.entries if entry_name(entry.path) in self._staying]
        table = Table(list(self.saved_names), index.tensors.layout, index.tensors.layouts)
        return Index(index.nodes, [*entries, *self._new_entries.values()], table)

    def stored_value(self, entry: str, rank: int) -> bytes:
        if entry in self._new_entries:
            return records.encode(self._trees[entry, rank])
        return self._origin.stored_value(entry, rank)

    def rank(self, rank: int) -> RankData:
        return self._origin.rank(rank)

    def prefetch(self, ranks: Iterable[int]) -> None:
        self._origin.prefetch(ranks)

    def locate(self, name: str, copy: Copy, region: Region) -> list[Located]:
        return self._origin.locate(self.saved_names[name], copy, region)

    def locate_whole(self, names: Iterable[str], copy: Copy, region: Region) -> tuple[int, list[int]] | None:
        return self._origin.locate_whole(map(self.saved_names.__getitem__, names), copy, region)


def _outwards(name: str) -> Iterator[str]:
    """A name, and then that of each container around it."""
    while name:
        yield name
        name, _, _ = name.rpartition("/")


def _join(name: str, branches: list[_Branch], versions: Mapping[str, Any]) -> Any:
    """The tree of `name`, from the branches that are to be it or lie under it. Dicts of one name are merged."""
    if len(branches) == 1 and branches[0].new == name:
        return branches[0].tree
    inside = f"{name}/"
    metadata = {
        str(entry_key(prefix[len(inside) :].removesuffix("."))): version
        for prefix, version in versions.items()
        if prefix.startswith(inside) and "/" not in prefix[len(inside) :]
    }
    like: list[Any] = [["ordered", [["metadata"], metadata]]] if metadata else []
    by_child: dict[str, list[_Branch]] = {}
    for branch in branches:
        parts = [branch]
        if branch.new == name:
            items = members(branch.tree, name)
            if items is None:
                raise _collision(branch.old, next(each.old for each in branches if each is not branch), name)
            like.append(branch.tree)
            parts = [
                _Branch(branch.old + child[len(name) :], child, 0, key, item) for child, key, item in items
            ]
        for part in parts:
            by_child.setdefault(part.new[len(inside) :].partition("/")[0], []).append(part)
    pairs = [
        (_key(child, parts[0]), _join(inside + child, parts, versions)) for child, parts in by_child.items()
    ]
    return with_members(like or [{}], pairs)


def _key(child: str, branch: _Branch) -> Any:
    """The stored key for the last part of a name. One that was no string stays as it was."""
    is_unchanged = branch.key is not None and branch.old.rpartition("/")[2] == child
    return branch.key if is_unchanged else entry_key(child)


def _collision(first: str, second: str, name: str) -> ConfigError:
    return ConfigError(
        f"`rename` would give both {first!r} and {second!r} the name {name!r}. Rename one of them to another "
        "name, and skip that if you do not want it."
    )
