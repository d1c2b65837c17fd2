"""Glob patterns over the names of entries and of what they hold, as `skip`, `grow` and `only` take them."""

import re
from collections.abc import Container, Iterable
from fnmatch import translate
from glob import escape as escape_wildcards
from urllib.parse import unquote

_WILDCARD = re.compile(r"[*?\[]")


class _Pattern:
    def __init__(self, text: str, is_literal: bool) -> None:
        self.text = text
        whole = text.rstrip("/")
        self.start = whole if is_literal else _WILDCARD.split(whole)[0]
        """What every name that it matches begins with."""
        # It is tried on a name with a slash at its end, so that it takes in all that lies under that name.
        globs = [f"{escape_wildcards(whole)}/*"]
        if not is_literal:
            globs += [whole, f"{whole}/*"]
        self._match = re.compile("|".join(map(translate, globs))).match

    def matches(self, name: str) -> bool:
        """A key may be spelt as it is, or escaped as in messages."""
        return bool(self._match(f"{name}/") or ("%" in name and self._match(f"{unquote(name)}/")))


class NamePatterns:
    """Patterns that remember whether they have matched. `name in patterns` asks them.

    `*` stands for any text, `?` for one character, and `[ab]` for one of several. A pattern that matches a name
    also matches all under it. One that is among the `known` names stands for that name alone.
    """

    def __init__(self, texts: Iterable[str] = (), known: Container[str] = ()) -> None:
        self._patterns = [_Pattern(text, is_literal=text in known) for text in texts]
        self.matched: set[str] = set()
        """The names that have matched so far. One that is added here matches from then on."""
        self._used: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def __contains__(self, name: object) -> bool:
        if not self._patterns or not isinstance(name, str):
            return False
        if name not in self.matched and (
            texts := [each.text for each in self._patterns if each.matches(name)]
        ):
            self._used.update(texts)
            self.matched.add(name)
        return name in self.matched

    def among(self, names: Iterable[str]) -> set[str]:
        """Those of the names that match."""
        return {name for name in names if name in self} if self else set()

    def may_match_within(self, entry: str) -> bool:
        """False if no pattern can match a name under an entry."""
        prefixes = (f"{entry}/", f"{unquote(entry)}/")
        return any(
            each.start.startswith(prefix) or prefix.startswith(each.start)
            for each in self._patterns
            for prefix in prefixes
        )

    def unused(self) -> list[str]:
        """The patterns that have matched no name so far."""
        return [each.text for each in self._patterns if each.text not in self._used]
