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
from omegaconf.errors import OmegaConfBaseException

from ckptio.errors import ConfigError

_LIMIT = 1 << 20
_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # OmegaConf's choice. The two differ about tabs.
_REFERENCE = re.compile(r"\$\{[^${}]+\}")
_KEY_PATH = re.compile(r"\$\{\s*((?:[\w-]+\.)*)([\w-]+)\s*\}")


@contextmanager
def opened(path: str | os.PathLike[str], needed: Collection[str]) -> Iterator[tuple[DictConfig, Any]]:
    """Gives the document and its syntax tree. Any failure to read or resolve it becomes a `ConfigError`."""
    data = b""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_LIMIT + 1)
        if len(data) > _LIMIT:
            raise ConfigError(f"{path} is larger than the limit of 1 MiB for a YAML file.")
        syntax = yaml.compose(data, _PARSER)
        yield _document(data, syntax, needed), syntax
    except yaml.MarkedYAMLError as error:
        # Its own text may quote the line, and the line may hold a credential.
        mark = error.problem_mark
        line, hint = (f", line {mark.line + 1}", _hint(data, mark.line)) if mark else ("", "")
        raise ConfigError(f"{path}{line} is not valid YAML: {error.problem}.{hint}") from None
    except OmegaConfBaseException as error:
        key, reason = f" at {error.full_key!r}" if error.full_key else "", str(error).splitlines()[0]
        if variable := re.fullmatch(r"Interpolation key '([A-Z_0-9]+)' not found", reason):
            reason += f". For an environment variable, write ${{oc.env:{variable[1]}}}."
        raise ConfigError(f"Cannot read {path}{key}: {reason}") from None
    except (OSError, yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def children(node: Any) -> dict[str, Any]:
    """The nodes of a mapping in the syntax tree, by key."""
    pairs = node.value if isinstance(node, yaml.MappingNode) else ()
    return {key.value: value for key, value in pairs if isinstance(key, yaml.ScalarNode)}


def _document(data: bytes, syntax: Any, needed: Collection[str]) -> DictConfig:
    if not isinstance(syntax, yaml.MappingNode):
        return DictConfig({})
    try:
        return _load(data)
    except (yaml.YAMLError, OmegaConfBaseException, ValueError):
        # The fault may lie in what is meant for other programs: a tag, a shell's ${name%.*}, a very long list.
        with suppress(yaml.YAMLError, OmegaConfBaseException, ValueError):
            if any(key in children(syntax) for key in needed):
                return _load(_only(syntax, {*needed, "<<"}).encode())
        raise


def _load(data: bytes) -> DictConfig:
    document = OmegaConf.load(io.BytesIO(data))
    assert isinstance(document, DictConfig)
    return document


def _only(syntax: Any, keys: set[str]) -> str:
    """The text of these top-level keys, and of all that they may refer to."""
    while True:
        pairs = [(key, value) for key, value in syntax.value if str(key.value) in keys]
        text: str = yaml.serialize(yaml.MappingNode(syntax.tag, pairs), width=_LIMIT, allow_unicode=True)
        words = set(re.findall(r"[\w-]+", " ".join(re.findall(r"\$\{.*\}", text))))
        if words <= keys:
            return text
        keys |= words


def _hint(data: bytes, number: int) -> str:
    line = b"".join(data.splitlines()[number : number + 1])
    if b"\t" in line or b"\xc2\xa0" in b"".join(data.splitlines()[max(number - 1, 0) : number + 1]):
        return " Use plain spaces, not tabs or non-breaking ones."
    return " Put quotes around a value that has ${...} in it." if b"${" in line else ""


def blank_part(document: DictConfig, parent: DictConfig, key: str) -> str | None:
    """A `${...}` that leaves a gap in the path at `key`, or in a value that the path is made of.

    OmegaConf writes a null into a string as "None". An empty string counts where it is a folder's whole name.
    """
    written = dict(parent.items_ex(resolve=False)).get(key)
    if not isinstance(written, str) or parent[key] is None:  # Resolving it also refuses a cycle.
        return None
    for match in _REFERENCE.finditer(written):
        part, before, after = match[0], written[: match.start()], written[match.end() :]
        if part != written and before.count("${") <= before.count("}"):
            parent[key] = part
            value, parent[key] = parent[key], written
            if value is None or (value == "" and before[-1:] in "/" and after[:1] in "/"):
                return part
        if named := _KEY_PATH.fullmatch(part):
            holder = OmegaConf.select(document, named[1].rstrip("."), throw_on_resolution_failure=False)
            if isinstance(holder, DictConfig) and (inner := blank_part(document, holder, named[2])):
                return inner
    return None
