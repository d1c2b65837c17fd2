"""A user's YAML file, of which ckptio needs only a few keys. OmegaConf reads it and resolves `${...}`."""

import io
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from ckptio.backends.redact import is_secret_name, redact, redact_key, redact_url
from ckptio.errors import ConfigError

_MOST_BYTES = 1 << 20
_MOST_NODES = 100_000
_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # OmegaConf's choice. The two differ about tabs.
_REFERENCE = re.compile(r"\$\{[^${}]+\}")
_KEY_PATH = re.compile(r"\$\{\s*(?P<section>(?:[\w-]+\.)*)(?P<key>[\w-]+)\s*\}")
# PyYAML's words, up to where they quote more of the file than a punctuation mark.
_BEFORE_A_QUOTATION = re.compile(r"(?:[^'\":=]|'[^\w']'|'<[a-z ]+>')*")
_UNSET_VARIABLE = re.compile(r"Environment variable '\w+' not found")
# Hashes and times, which YAML would read as octal, in base 60 or with an exponent: 0123456, 12:30, 1234e56.
_LABEL = re.compile(r"0[0-9]+|[0-9]+(:[0-9]+)+|(?=.{7})[0-9]+e[0-9]+")
_LOAD_ERRORS = (yaml.YAMLError, OmegaConfBaseException, ValueError)


class YamlFile:
    """A file's values, and what only its syntax tree shows: how they were typed, and what OmegaConf never got."""

    def __init__(self, path: str | os.PathLike[str], document: DictConfig, syntax: Any) -> None:
        self.path = path
        self.document = document
        self.keys = [str(key) for key in document]
        """The top-level keys of `document`, which may be only the needed part of the file."""
        self.outline = {key: _children(node) for key, node in _children(syntax).items()}
        """The syntax tree's nodes, by top-level key and then by the key under it, for the whole file."""

    def numbers_as_typed(self, section: str, inner: str | None = None) -> dict[str, str]:
        """The text of each value that YAML takes for a number, in a top-level section or in one `inner` to that."""
        nodes = self.outline.get(section, {})
        if inner is not None:
            nodes = _children(nodes.get(inner))
        return {key: node.value for key, node in nodes.items() if node.tag.endswith((":int", ":float"))}

    def blank_reference(self, parent: DictConfig, key: str) -> str | None:
        """Find a `${...}` that leaves a gap in the path at `key`, or in a value that the path is made of."""
        unresolved = OmegaConf.to_container(parent, resolve=False)
        written = unresolved.get(key) if isinstance(unresolved, dict) else None
        if not isinstance(written, str) or parent[key] is None:  # Resolving it also refuses a cycle.
            return None
        for reference in _REFERENCE.finditer(written):
            if _leaves_gap(parent, key, reference):
                return reference[0]
            if target := _KEY_PATH.fullmatch(reference[0]):
                section = target["section"].rstrip(".")
                holder = OmegaConf.select(self.document, section, throw_on_resolution_failure=False)
                if isinstance(holder, DictConfig) and (inner := self.blank_reference(holder, target["key"])):
                    return inner
        return None


@contextmanager
def opened(path: str | os.PathLike[str], needed: Collection[str]) -> Iterator[YamlFile]:
    """Read a file. Any failure to do so, or to resolve a value inside the block, becomes a `ConfigError`.

    If the file as a whole does not load, the top-level keys in `needed` are loaded alone.
    """
    shown = redact_url(str(path))
    data = b""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ConfigError(f"{shown} is larger than the limit of 1 MiB for a YAML file.")
        syntax = yaml.compose(data, _PARSER)
        with resolving(shown):
            yield YamlFile(path, _load_needed(data, syntax, needed), syntax)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(shown + _explain_syntax(error, data)) from None
    except (OSError, yaml.YAMLError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or redact(str(error), str(path))
        raise ConfigError(f"Cannot read {shown}: {reason}") from None


@contextmanager
def resolving(source: str) -> Iterator[None]:
    """Turn OmegaConf's errors into a `ConfigError`. Their own text quotes the value, which may be a credential."""
    try:
        yield
    except OmegaConfBaseException as error:
        key = str(getattr(error, "full_key", None) or "")
        place = f" at {redact_key(key)!r}" if key else ""
        raise ConfigError(f"Cannot read {source}{place}: {_explain_value(error, key)}") from None


def plain(value: Any) -> Any:
    """A value without OmegaConf's containers, which neither fsspec's drivers nor the agent take."""
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    return value


def with_labels_as_typed(value: Any, node: Any) -> Any:
    """`value` with the text of each label that YAML has taken for a number. `node` is its syntax tree."""
    if isinstance(value, dict):
        nodes = _children(node)
        return {key: with_labels_as_typed(item, nodes.get(str(key))) for key, item in value.items()}
    if isinstance(value, list) and isinstance(node, yaml.SequenceNode):
        return list(map(with_labels_as_typed, value, node.value))
    return node.value if isinstance(node, yaml.ScalarNode) and _LABEL.fullmatch(node.value) else value


def _children(node: Any) -> dict[str, Any]:
    """The nodes of a mapping in the syntax tree, by key. Any other node has none."""
    if not isinstance(node, yaml.MappingNode):
        return {}
    return {key.value: value for key, value in node.value if isinstance(key, yaml.ScalarNode)}


def _load_needed(data: bytes, syntax: Any, needed: Collection[str]) -> DictConfig:
    """Load the whole file if that works, and else the `needed` keys."""
    if not isinstance(syntax, yaml.MappingNode):
        return DictConfig({})
    try:
        return _load(data)
    except _LOAD_ERRORS:
        # The fault may lie in what is meant for other programs: a tag, a shell's ${name%.*}, a very long list.
        with suppress(*_LOAD_ERRORS):
            if any(key in _children(syntax) for key in needed):
                return _load(_text_of_keys(syntax, {*needed, "<<"}).encode())
        raise


def _load(data: bytes) -> DictConfig:
    # Before 2.4, OmegaConf copies what each alias stands for without a limit.
    if _count_nodes(yaml.compose(data, _PARSER), counted={}) > _MOST_NODES:
        raise ValueError(f"with its aliases filled in, it has over {_MOST_NODES:,} values.")
    try:
        document = OmegaConf.load(io.BytesIO(data))
    except OmegaConfBaseException:
        raise
    except (ValueError, LookupError, AttributeError, TypeError):
        # PyYAML lets these out of a conversion, as for `!!int text`, and they quote the text.
        raise ValueError("a value does not fit its tag, or the number or date that it looks like.") from None
    assert isinstance(document, DictConfig)
    return document


def _count_nodes(node: Any, counted: dict[int, int]) -> int:
    """Count the nodes of a tree as if its aliases were filled in. `counted` has the results so far, by id."""
    if not isinstance(node, yaml.CollectionNode):
        return 1
    if id(node) not in counted:
        inner = [value for _, value in node.value] if isinstance(node, yaml.MappingNode) else node.value
        counted[id(node)] = 1 + sum(_count_nodes(value, counted) for value in inner)
    return counted[id(node)]


def _text_of_keys(syntax: Any, keys: set[str]) -> str:
    """The text of these top-level keys, and of all that they may refer to."""
    while True:
        pairs = [(key, value) for key, value in syntax.value if str(key.value) in keys]
        text: str = yaml.serialize(yaml.MappingNode(syntax.tag, pairs), width=_MOST_BYTES, allow_unicode=True)
        words = set(re.findall(r"[\w-]+", " ".join(re.findall(r"\$\{.*\}", text))))
        if words <= keys:
            return text
        keys |= words


def _leaves_gap(parent: DictConfig, key: str, reference: re.Match[str]) -> bool:
    """Whether one `${...}` in the text of `parent[key]` is null, or is empty and a folder's whole name.

    OmegaConf writes a null into a string as "None", so the resolved path does not show it.
    """
    written = reference.string
    before, after = written[: reference.start()], written[reference.end() :]
    is_nested = before.count("${") > before.count("}")
    if reference[0] == written or is_nested:
        return False
    # It is resolved in the key's own place, since it may be relative to that.
    parent[key] = reference[0]
    value = parent[key]
    parent[key] = written
    is_whole_name = before[-1:] in ("", "/") and after[:1] in ("", "/")
    return value is None or (value == "" and is_whole_name)


def _explain_value(error: OmegaConfBaseException, key: str) -> str:
    """Say why a value could not be resolved, without quoting it."""
    reason = str(error).partition("\n")[0]
    if unset := _UNSET_VARIABLE.search(reason):
        return f"{unset[0]}."
    if isinstance(error, GrammarParseError) or GrammarParseError.__name__ in reason:
        return "a ${...} in it is malformed. If the ${ is meant as it stands, write \\${."
    if is_secret_name(key.rpartition(".")[2]):
        return (
            "it has no value, or a ${...} in it names nothing. For an environment variable, write "
            "${oc.env:NAME}. If the ${ is meant as it stands, write \\${."
        )
    if variable := re.fullmatch(r"Interpolation key '([A-Z_0-9]+)' not found", reason):
        return f"{reason}. For an environment variable, write ${{oc.env:{variable[1]}}}."
    if missing := re.search(r"Missing mandatory value: (\S+)", reason):
        return f"{missing[1]!r} has no value. Give it one."
    return redact(reason.rpartition("while resolving interpolation: ")[2])


def _explain_syntax(error: yaml.MarkedYAMLError, data: bytes) -> str:
    """Say where and why the file is not YAML, in words that follow its name.

    This quotes neither the line nor a tag or an alias: a credential that starts with ! or * is read as one.
    """
    mark = error.problem_mark
    kept = _BEFORE_A_QUOTATION.match(error.problem or "")
    problem = kept[0].rstrip(" ,") if kept else ""
    if not mark:
        return f" is not valid YAML: {problem}."
    hint = _syntax_hint(data, mark.line)
    if not hint and re.search(r"\b(tag|alias|anchor)\b", f"{error.context} {problem}"):
        hint = " Put quotes around a value that starts with !, * or &."
    return f", line {mark.line + 1} is not valid YAML: {problem}.{hint}"


def _syntax_hint(data: bytes, line_index: int) -> str:
    """A sentence about a common slip on a line, or else an empty string."""
    lines = data.splitlines()
    line = b"".join(lines[line_index : line_index + 1])
    with_line_before = b"".join(lines[max(line_index - 1, 0) : line_index + 1])
    if line.startswith(b"```"):
        return " Remove the lines with ```, which belong to Markdown."
    if b"\t" in line or "\N{NO-BREAK SPACE}".encode() in with_line_before:
        return " Use plain spaces, not tabs or non-breaking ones."
    if b"${" in line:
        return " Put quotes around a value that has ${...} in it."
    if re.search(rb"[\w./*]\[", line):
        return " Put quotes around a pattern that has brackets in it."
    return ""
