"""The stage that applies `rename`, `only`, `skip` and `grow` to a source of any kind, before its entries are planned.

`rename` puts a view of the source under the `LoadContext`. The patterns then go to that context, where whatever
plans a value asks them. Another tool's files are matched with `state` in between.
"""

from collections.abc import Callable, Collection, Iterable
from functools import cached_property, partial
from typing import Any

from ckptio.errors import ConfigError
from ckptio.format.names import entry_name
from ckptio.loading.load_options import LoadOptions
from ckptio.loading.renaming import RenamedCheckpoint, Renames
from ckptio.state.as_dicts import plan_whole
from ckptio.state.entries import OWN_ENTRIES, State, is_skipped
from ckptio.state.load_context import LoadContext, UnusedPattern
from ckptio.state.patterns import NamePatterns
from ckptio.state.script.settings import GroupSettings, ScriptSettings

Apply = Callable[[], None]


class TransformedLoad:
    """Plans one load of `state` under `options`. Making it renames the source, and sets the context's patterns.

    Without a `state`, all is read into new dicts. `also_skip` has what a resume skips in another tool's files.
    Those patterns need not match anything.
    """

    def __init__(
        self, context: LoadContext, state: State | None, options: LoadOptions, also_skip: Collection[str] = ()
    ) -> None:
        self._context = context
        self._state = State({}) if state is None else state
        self._options = options
        self.renames = Renames(options.rename)
        self._matcher = None
        if context.checkpoint.commit.imported and state is not None:
            from ckptio.loading.foreign.matching import EntryMatcher

            self._matcher = EntryMatcher(context, state, options.rename, [*options.skip, *also_skip])
            self.renames = self._matcher.renames
        elif context.checkpoint.commit.imported:
            _look_at_foreign_dict(context, options.skip)
        self._saved = context.checkpoint
        """The source under the names that `rename` is given."""
        if self.renames and not self._matcher:
            view = RenamedCheckpoint(context.checkpoint, self.renames, self._state.names())
            context.look_at(view, context.open_reader)
            context.saved_names = view.saved_names

        self._only = NamePatterns(options.only, known=self._state.names() if options.only else ())
        context.is_transformed = bool(
            options.rename or options.only or options.skip or options.grow or also_skip
        )
        if options.skip or options.grow or also_skip:
            context.skip = NamePatterns([*options.skip, *also_skip], known=self._names)
            context.grow = NamePatterns(options.grow, known=self._names)
            # This shows each pattern every name that is known beforehand.
            context.skip.among(self._names - OWN_ENTRIES)
            self._grow_tied_names(context.grow.among(self._names))
        self.left_out = self._entries_left_out()
        """The entries that stay as they are, and parts of those that can skip their own parts."""

    @cached_property
    def _live_tensors(self) -> dict[str, int]:
        """The identity of each tensor of the modules, by name."""
        modules = self._state.modules(loading=False).by_entry.values()
        return {name: identity for module in modules for name, identity in module.identities().items()}

    @cached_property
    def _saved_entries(self) -> set[str]:
        return self._matcher.entry_names() if self._matcher else set(self._context.checkpoint.paths)

    @cached_property
    def _names(self) -> set[str]:
        """The names of the entries and tensors on both sides, as far as no entry's code must run to tell them."""
        saved = self._matcher.names() if self._matcher else self._context.checkpoint.tensors
        return {*self._saved_entries, *saved, *self._state.names(), *self._live_tensors}

    def _grow_tied_names(self, grown: Collection[str]) -> None:
        """A tensor that may grow under one of its names may under all."""
        live = self._live_tensors
        identities = {live[name] for name in grown if name in live}
        self._context.grow.matched.update(name for name, identity in live.items() if identity in identities)

    def _entries_left_out(self) -> set[str]:
        skip, options = self._context.skip, self._options
        if not (skip or self._only):
            return set()
        entries = (self._saved_entries | self._state.names()) - OWN_ENTRIES
        left_out = skip.among(entries) | skip.among(OWN_ENTRIES.intersection(options.skip))
        if self._only:
            wanted = self._only.among(entries)
            around = {name.partition("/")[0] for name in wanted}  # In another tool's file, that is the entry.
            left_out |= entries - wanted - around
            left_out |= OWN_ENTRIES
        divisible = [handler.name for handler in self._state.handlers if handler.is_divisible]
        return left_out | skip.among(name for name in options.skip if is_skipped(name, divisible))

    def follow(self, recorded: ScriptSettings) -> ScriptSettings:
        """The record of the saved script's settings, under the new names and without the skipped parameters."""
        if not self._context.is_transformed:
            return recorded
        rename, skip = self.renames.apply, self._context.skip

        def kept(group: GroupSettings) -> GroupSettings:
            return GroupSettings(
                [name for name in map(rename, group.parameters) if name not in skip], group.settings
            )

        return ScriptSettings(
            optimizers={
                rename(name): list(map(kept, groups)) for name, groups in recorded.optimizers.items()
            },
            schedulers={rename(name): settings for name, settings in recorded.schedulers.items()},
            scheduler_states={rename(name): first for name, first in recorded.scheduler_states.items()},
        )

    def changes_weights(self) -> bool:
        """Whether the modules may end up other than they were saved, so that saved gradients are not theirs."""
        skip = self._context.skip
        return bool(self.renames or self._options.grow or (skip and skip.among(self._live_tensors)))

    def plan(self, left_out: Collection[str], everything: bool) -> Apply:
        """Plan the entries that are not `left_out`. With `everything`, as in a resume, all the source must be used."""
        context = self._context
        if self._matcher:
            apply = self._matcher.plan(left_out, everything, required=self._only)
        else:
            apply = self._state.plan_restore(context, left_out, everything)
        self._finish(left_out)
        return apply

    def plan_dicts(self, into: dict[Any, Any]) -> Apply:
        """Plan to read the whole source `into` an empty dict, where there is no `state`."""
        apply = plan_whole(self._context, into, self.left_out)
        self._finish(self.left_out)
        return apply

    def _finish(self, left_out: Collection[str]) -> None:
        context, options = self._context, self._options
        if not context.is_transformed:
            return
        context.spare -= context.skip.among(context.spare)
        self._refuse_parts_of_engines(left_out)
        if read := context.skip.among(item.name for item in context.filler.items):
            raise ConfigError(
                f"{min(read)!r} cannot be skipped on its own. Skip its whole entry, or for an optimizer the whole "
                "state of that parameter."
            )
        unused_skips = [text for text in context.skip.unused() if text in options.skip]
        entries = self._saved_entries | self._state.names()
        self._note_unused("rename", self.renames.unused(), self._names_before_renaming)
        self._note_unused("only", self._only.unused(), partial(iter, entries))
        self._note_unused("skip", unused_skips, lambda: self._names)
        self._note_unused("grow", context.grow.unused(), lambda: self._names)

    def _names_before_renaming(self) -> Iterable[str]:
        return (
            self._matcher.names(as_saved=True)
            if self._matcher
            else [*self._saved.paths, *self._saved.tensors]
        )

    def _note_unused(self, option: str, texts: list[str], names: Callable[[], Iterable[str]]) -> None:
        if texts:
            candidates = sorted(name for name in names() if not name.startswith("ckptio."))
            self._context.unused_patterns += [UnusedPattern(option, text, candidates) for text in texts]

    def _refuse_parts_of_engines(self, left_out: Collection[str]) -> None:
        """An engine keeps each weight in several entries, cut into flat partitions, which must all agree."""
        context = self._context
        engines = [each.name for each in self._state.handlers if each.is_engine]
        inside = tuple(f"{name}/" for name in engines if not is_skipped(name, left_out))
        if not inside:
            return
        rekeyed = [new for new, old in context.saved_names.items() if _last_key(new) != _last_key(old)]
        changed = [*context.skip.matched, *context.grow.matched, *rekeyed]
        if parts := [name for name in changed if name.startswith(inside)]:
            raise ConfigError(
                f"{min(parts)!r} is held by an engine, whose entries can be skipped or renamed only as a whole, and "
                "cannot grow. Load the plain model with ckptio.load before you build the engine around it."
            )


def _look_at_foreign_dict(context: LoadContext, skip: Collection[str]) -> None:
    """Show each key of another tool's dict as an entry. One that is skipped may hold what cannot be read."""
    from ckptio.convert.foreign.view import CheckpointView, ForeignCheckpoint, as_items, open_reader

    source = context.checkpoint
    if isinstance(source, ForeignCheckpoint):
        skipped = NamePatterns(skip)
        values = {
            key: None if entry_name([key]) in skipped else value for key, value in source.values.items()
        }
        view = CheckpointView(source, lambda: as_items(values, source))
        context.look_at(view, partial(open_reader, view))


def _last_key(name: str) -> str:
    return name.rpartition("/")[2]
