"""Make typed values of their stored contents, with the classes that the live state shows.

A checkpoint has the name of each class only as a check. Nothing is imported, and no `__init__` runs.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, fields
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

from ckptio.errors import listed
from ckptio.format.names import escape
from ckptio.format.typed import (
    CONFIG,
    DATACLASS,
    ENUM,
    NAMED_TUPLE,
    NAMESPACE,
    WITH_FIELDS,
    WITHHELD,
    contents_of,
    declared_fields,
    fields_of,
    kind_of,
    member_named,
    with_attributes,
)
from ckptio.format.values import TypedNotes
from ckptio.log import log
from ckptio.state.configs import config_with
from ckptio.state.live_classes import annotations_of, classes_named_by, classes_shown_by
from ckptio.tensors.decoding import REBUILDER, TypedRebuilder
from ckptio.tensors.withholding import WITHHELD_VALUE, put_back

if TYPE_CHECKING:
    from ckptio.state.load_context import LoadContext

T = TypeVar("T")


class _DoesNotFit(Exception):
    """Its text is the end of a sentence about a value."""


class Rebuilder(TypedRebuilder):
    """For one entry. What does not fit is noted in the context.

    Args:
        owners: Where to look for classes, the nearest first. Those of an enclosing `plan` follow.
        live: The entry's live typed values, by name.
        converts: Whether plain data in the place of a live typed value becomes one of its class.
    """

    def __init__(
        self,
        context: "LoadContext",
        owners: Sequence[object],
        live: Mapping[str, Any] | None = None,
        converts: bool = False,
    ) -> None:
        outer = REBUILDER.get()
        self._context = context
        self._owners: list[object] = [*owners, *(outer._owners if isinstance(outer, Rebuilder) else ())]
        self._live = live or {}
        self.converted = self._live.keys() if converts else ()
        self._shown: dict[int, set[type]] = {}
        """By the position of an owner."""
        self._reported: set[object] = set()
        self._withheld_so_far = False

    def plan(self, make_plan: Callable[[], Callable[[], T]]) -> Callable[[], T]:
        """Call `make_plan`, and later the function that it returns, so that all that they decode is rebuilt here."""
        finish = self._run(make_plan)
        return lambda: self._run(finish)

    def _run(self, function: Callable[[], T]) -> T:
        token = REBUILDER.set(self)
        try:
            return function()
        finally:
            REBUILDER.reset(token)

    def rebuild(self, notes: TypedNotes, contents: Any, name: str) -> Any:
        if notes.kind == WITHHELD:
            self._withheld_so_far = True
            return WITHHELD_VALUE
        live = self._live.get(name)
        if self._withheld_so_far:
            contents = put_back(contents, None if live is None else contents_of(live))
        try:
            if notes.kind == CONFIG:
                return _config(contents, live)
            return self._instance(self._class_for(notes, live, name), contents, notes.extra, live, name)
        except _DoesNotFit as reason:
            self._note(name, reason)
            return object()  # The load will not go on.

    def convert(self, plain: Any, name: str) -> Any:
        return self._convert(plain, type(self._live[name]), name)

    def _convert(self, plain: Any, cls: Any, name: str) -> Any:
        """For data that a script had made plain itself, with `asdict`, `vars` or `to_container`."""
        kind, live = kind_of(cls), self._live.get(name)
        try:
            if kind == CONFIG and type(plain) in (dict, list):
                return _config(plain, live)
            if kind == ENUM and self._context.checkpoint.commit.imported and type(plain) in (str, int):
                by_value = next((member for member in cls if member.value == plain), None)
                if by_value is None and (live is not None or plain in cls.__members__):
                    return self._instance(cls, str(plain), (), live, name)
                return plain if by_value is None else by_value
            if kind == NAMED_TUPLE and type(plain) is tuple and len(plain) == len(declared_fields(cls)):
                plain = dict(zip(declared_fields(cls), plain, strict=True))
            if kind in WITH_FIELDS and type(plain) is dict and all(type(key) is str for key in plain):
                annotations = annotations_of(cls)
                items = {
                    key: self._convert_inner(
                        item, set(classes_named_by(annotations.get(key))), f"{name}/{key}"
                    )
                    for key, item in plain.items()
                }
                return self._instance(cls, items, (), live, name)
        except _DoesNotFit as reason:
            self._note(name, reason)
        return plain

    def _convert_inner(self, plain: Any, classes: Collection[type], name: str) -> Any:
        """Convert what a field holds to the `classes` in its annotation, where only one of them fits."""
        if type(plain) in (list, tuple) and classes:
            items = (
                self._convert_inner(item, classes, f"{name}/{index}") for index, item in enumerate(plain)
            )
            return type(plain)(items)
        if type(plain) in (str, int) and [kind_of(cls) for cls in classes] == [ENUM]:
            return self._convert(plain, next(iter(classes)), name)
        if type(plain) is not dict or not classes:
            return plain
        fitting = [cls for cls in classes if plain and set(declared_fields(cls)) == plain.keys()]
        if len(fitting) == 1:
            return self._convert(plain, fitting[0], name)
        return {key: self._convert_inner(item, classes, f"{name}/{key}") for key, item in plain.items()}

    def _class_for(self, notes: TypedNotes, live: Any, name: str) -> type:
        """That of the live value, or the one that an owner shows, or else the live value's under a new name."""

        def agrees(cls: type) -> bool:
            return kind_of(cls) == notes.kind and cls.__name__ == notes.class_name

        if agrees(type(live)):
            return type(live)
        for position, owner in enumerate(self._owners):
            if position not in self._shown:
                self._shown[position] = classes_shown_by(owner)
            candidates = list(filter(agrees, self._shown[position]))
            if len(candidates) > 1:
                raise _DoesNotFit(f"is a {notes.class_name!r} there, and several classes here have that name")
            if candidates:
                return candidates[0]
        if live is not None and (kind_of(type(live)) == notes.kind or _both_have_fields(live, notes)):
            self._warn(
                name, f"was saved as a {notes.class_name!r}, and is restored as a {type(live).__name__}"
            )
            return type(live)
        if standard := next(filter(agrees, self._standard_classes), None):
            return standard
        raise _DoesNotFit(
            f"is the {notes.kind} {notes.class_name!r} there, and nothing here shows that class (start with a "
            "value of it in that place, or name it in an annotation of the class that holds it, as in "
            "`history: list[Result]`)"
        )

    @cached_property
    def _standard_classes(self) -> list[type]:
        from argparse import Namespace

        return [Namespace, SimpleNamespace]

    def _instance(self, cls: Any, contents: Any, extra: Collection[str], live: Any, name: str) -> Any:
        kind = kind_of(cls)
        if kind == ENUM:
            member = member_named(cls, contents)
            if member is None:
                raise _DoesNotFit(
                    f"is {contents!r} there, which {cls.__name__} lacks (it has {listed(cls.__members__)}; to "
                    "rename a member, keep the old name as an alias)"
                )
            return member
        own = fields_of(live) if type(live) is cls else {}
        if kind == NAMESPACE:
            return with_attributes(cls, own | contents)

        declared = declared_fields(cls)
        if lost := [key for key in contents if key not in declared and key not in extra]:
            in_any_item = re.sub(r"/[0-9]+(?=/|$)", "/*", name)  # A list may be long.
            self._context.misfits.unfit.update(f"{in_any_item}/{escape(key)}" for key in lost)
            raise _DoesNotFit(
                f"has the field {listed(map(repr, lost))} there, which {cls.__name__} lacks (keep the field, so "
                "that its value is not lost)"
            )
        if added := [key for key in declared if key not in contents]:
            contents = contents | self._values_of_added(cls, added, own, name)
        if kind == NAMED_TUPLE:
            return tuple.__new__(cls, [contents[key] for key in declared])
        # What a `cached_property` holds follows from the fields that the value had before the load.
        kept = {
            key: item for key, item in own.items() if not isinstance(getattr(cls, key, None), cached_property)
        }
        return with_attributes(cls, kept | contents)

    def _values_of_added(self, cls: Any, added: list[str], own: dict[str, Any], name: str) -> dict[str, Any]:
        """For fields that the checkpoint lacks: what the live value has, or else their defaults."""
        values = _defaults(cls, [key for key in added if key not in own])
        values |= {key: own[key] for key in added if key in own}
        may_be_unset = (
            {field.name for field in fields(cls) if not field.init} if kind_of(cls) == DATACLASS else ()
        )
        if unknown := [key for key in added if key not in values and key not in may_be_unset]:
            raise _DoesNotFit(
                f"lacks the field {listed(map(repr, unknown))} of {cls.__name__} there (give it a default)"
            )
        if values:
            self._warn(name, f"lacks {listed(map(repr, values))}, which {cls.__name__} gets from the script")
        return values

    def _note(self, name: str, reason: _DoesNotFit) -> None:
        if self._is_new(str(reason)):
            self._context.problems.append(f"{name!r} {reason}")

    def _warn(self, name: str, text: str) -> None:
        if self._is_new(text) and self._context.rank == 0:
            log.warning("%r in %s %s.", name, self._context.checkpoint, text)

    def _is_new(self, text: str) -> bool:
        """All items of a long list would say the same."""
        is_new = text not in self._reported
        self._reported.add(text)
        return is_new


def _both_have_fields(live: Any, notes: TypedNotes) -> bool:
    return kind_of(type(live)) in WITH_FIELDS and notes.kind in WITH_FIELDS


def _config(contents: Any, live: Any) -> Any:
    from omegaconf.errors import OmegaConfBaseException

    try:
        return config_with(contents, live if kind_of(type(live)) == CONFIG else None)
    except OmegaConfBaseException as error:
        complaint = str(error).partition("\n")[0]
        raise _DoesNotFit(f"cannot take what was saved under {error.full_key!r} ({complaint})") from None


def _defaults(cls: Any, keys: Collection[str]) -> dict[str, Any]:
    """Those of the fields `keys` that have one."""
    if kind_of(cls) == NAMED_TUPLE:
        return {key: item for key, item in cls._field_defaults.items() if key in keys}
    defaults = {}
    for field in fields(cls):
        if field.name in keys and field.default is not MISSING:
            defaults[field.name] = field.default
        elif field.name in keys and field.default_factory is not MISSING:
            defaults[field.name] = field.default_factory()
    return defaults
