"""Decide which rank writes which region. This is arithmetic on descriptions: it sees no tensor."""

import heapq
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from msgspec import Struct

from ckptio.errors import StateMismatchError, listed
from ckptio.format.dtypes import ITEM_SIZE
from ckptio.format.records import Copy, Table
from ckptio.format.regions import Region, Shape, split, tiles, whole

_SPLIT_ABOVE = 32 << 20
_BUNDLE = 1 << 20


class Schema(Struct):
    """A rank's tensors. Most ranks have the same schema, and tensors that look alike share a kind."""

    names: list[str]
    kind: list[int]
    kinds: list[tuple[str, Shape]]
    tied: dict[int, int]
    """Tensors that are an earlier one under another name."""


Stake = tuple[int, tuple[Region, ...]]
"""What a rank has of one kind of tensor: its team (-1 for none), and its regions."""


class Plan(Struct):
    table: Table
    size: int
    """Bytes over all ranks, counting replicas and tied tensors once."""
    proofs: dict[int, list[int]]
    """For layouts in which only digests showed that ranks agree: a number for each copy's set of ranks, or -1.

    These ranks must show it again at every save.
    """


class _Team(NamedTuple):
    dtype: str
    shape: Shape
    members: list[tuple[int, tuple[Region, ...]]]


class _Value(NamedTuple):
    """One value of a tensor, before writers are chosen."""

    dtype: str
    shape: Shape
    ranks: list[int]
    holders: list[tuple[Region, list[int]]]
    proof: int
    rota: "_Rota"


_Key = tuple[int, ...]
"""Which kind a tensor is in each schema that has it: schema, kind, schema, kind, ..."""


class Planner:
    """Its work grows with tensors plus ranks times kinds, never with ranks times tensors."""

    def __init__(
        self, schemas: Sequence[Schema], schema_of: Sequence[int], stakes: Sequence[Sequence[Stake]]
    ) -> None:
        self._schemas, self._stakes = schemas, stakes
        self._ranks: list[list[int]] = [[] for _ in schemas]
        for rank, schema in enumerate(schema_of):
            self._ranks[schema].append(rank)
        self._keys: dict[str, _Key] = {}
        self._tied: dict[str, str] = {}
        for number, found in enumerate(schemas):
            keys = [(number, kind) for kind in range(len(found.kinds))]
            for name, kind in zip(found.names, found.kind, strict=True):
                self._keys[name] = self._keys.get(name, ()) + keys[kind]
            self._tied.update({found.names[alias]: found.names[first] for alias, first in found.tied.items()})
        self._teams = {key: self._find_teams(key) for key in set(self._keys.values())}
        self._doubted = {
            key for key, teams in self._teams.items() if len({team[:2] for team in teams}) < len(teams)
        }
        self._rotas: dict[tuple[int, ...], _Rota] = {}
        self._proofs: dict[tuple[int, ...], int] = {}

    def doubted(self) -> list[str]:
        """The tensors that look alike on ranks which do not vouch for each other. Digests must decide."""
        return [name for name, key in self._keys.items() if key in self._doubted] if self._doubted else []

    def plan(self, digests: Sequence[Mapping[str, bytes]], digests_of: Sequence[int]) -> Plan:
        """`digests[digests_of[rank]]` has the digests of what that rank holds of the doubted tensors."""
        table, proofs = Table(list(self._keys), [], []), {}
        values: dict[object, list[_Value]] = {}
        layouts: dict[object, int] = {}
        chosen: dict[str, tuple[object, int]] = {}
        firsts = set(self._tied.values())
        sizes: list[int] = []
        size = 0
        for name, key in self._keys.items():
            likeness: tuple[int, ...] = ()
            if key in self._doubted:
                seen: dict[bytes | None, int] = {}
                likeness = tuple(seen.setdefault(found.get(name), len(seen)) for found in digests)
            case = (key, likeness)
            if case not in values:
                values[case] = self._find_values(name, key, likeness, digests_of)
            # Tied tensors get the same writer, who then stores them once.
            if name in self._tied and (first := chosen.get(self._tied[name])) and first[0] == case:
                table.layout.append(first[1])
                continue
            turns = tuple(map(_take_turns, values[case]))
            layout = layouts.get((case, turns))
            if layout is None:
                layout = layouts[case, turns] = len(table.layouts)
                alone = len(values[case]) == 1
                table.layouts.append([_copy(*pair, alone) for pair in zip(values[case], turns, strict=True)])
                sizes.append(sum(copy.size for copy in table.layouts[layout]))
                if any(value.proof >= 0 for value in values[case]):
                    proofs[layout] = [value.proof for value in values[case]]
            table.layout.append(layout)
            size += sizes[layout]
            if name in firsts:
                chosen[name] = (case, layout)
        return Plan(table, size, proofs)

    def _find_teams(self, key: _Key) -> list[_Team]:
        teams: dict[object, _Team] = {}
        for schema, kind in zip(key[::2], key[1::2], strict=True):
            dtype, shape = self._schemas[schema].kinds[kind]
            for rank in self._ranks[schema]:
                team, regions = self._stakes[rank][kind]
                identity = (team if team >= 0 else -1 - rank, dtype, shape)
                teams.setdefault(identity, _Team(dtype, shape, [])).members.append((rank, regions))
        return list(teams.values())

    def _find_values(
        self, name: str, key: _Key, likeness: Sequence[int], digests_of: Sequence[int]
    ) -> list[_Value]:
        alike: dict[object, list[_Team]] = {}
        for number, team in enumerate(self._teams[key]):
            content: object = number
            if likeness:
                content = frozenset((regions, likeness[digests_of[rank]]) for rank, regions in team.members)
            alike.setdefault((team.dtype, team.shape, content), []).append(team)
        values = []
        for teams in alike.values():
            dtype, shape, _ = teams[0]
            members = sorted(member for team in teams for member in team.members)
            ranks = [rank for rank, _ in members]
            holders: dict[Region, list[int]] = {}
            for rank, regions in members:
                for region in regions:
                    if 0 not in region[1]:
                        holders.setdefault(region, []).append(rank)
            if not tiles(list(holders), whole(shape)) and 0 not in shape:
                raise StateMismatchError(
                    f"Cannot save {name!r}: its shards on ranks {listed(ranks)} do not add up to its shape "
                    f"{shape}. Every rank that holds a part of it must have it in `state`, and be in the "
                    "checkpointer's process group."
                )
            replicas = tuple(sorted(holders.values(), key=len)[0] if holders else ranks[:1])
            rota = self._rotas.get(replicas) or self._rotas.setdefault(replicas, _Rota(len(replicas)))
            proof = self._proofs.setdefault(tuple(ranks), len(self._proofs)) if len(teams) > 1 else -1
            values.append(_Value(dtype, shape, ranks, list(holders.items()), proof, rota))
        return sorted(values, key=lambda value: value.ranks[0])


class _Rota:
    """Shares out work among one set of replicas, always to the one with the least."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._loads = [(0, replica) for replica in range(count)]
        self._bundler, self._room = 0, 0

    def take(self, size: int) -> int:
        """Small tensors go in bundles: a rank that loads them all then needs few files and few manifests."""
        if size <= self._room:
            self._room -= size
            return self._bundler
        load, replica = self._loads[0]
        heapq.heapreplace(self._loads, (load + max(size, _BUNDLE), replica))
        if size < _BUNDLE:
            self._bundler, self._room = replica, _BUNDLE - size
        return replica


def _take_turns(value: _Value) -> tuple[int, ...]:
    """Which replica writes each slice of a value's regions."""
    if value.rota.count == 1:
        return (0,)
    region = value.holders[0][0]
    size = prod(region[1]) * ITEM_SIZE[value.dtype]
    count = len(split(region, min(value.rota.count, -(-size // _SPLIT_ABOVE))))
    return tuple(value.rota.take(size // count) for _ in range(count))


def _copy(value: _Value, turns: tuple[int, ...], alone: bool) -> Copy:
    shards = [
        (ranks[replica], part)
        for region, ranks in value.holders
        for replica, part in zip(turns, split(region, len(turns)), strict=False)
    ]
    return Copy(value.dtype, value.shape, shards, [] if alone else value.ranks)
