"""Find the options in a YAML file: in its `checkpoint:` section, or else under Composer's keys.

`yaml_file` is imported on use, since OmegaConf is slow to import and most programs never read a file.
"""

import os
import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from ckptio.backends.redact import redact_url
from ckptio.config import composer_yaml
from ckptio.config.options import PARSERS
from ckptio.errors import ConfigError

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from ckptio.config.yaml_file import YamlFile

SECTION = "checkpoint"
_PYTHON_ONLY = {"listeners"}


def read_yaml(
    path: str | os.PathLike[str],
    overridden: Mapping[str, Any] | None = None,
    composer: composer_yaml.Reader = composer_yaml.for_checkpointer,
) -> dict[str, Any]:
    """Read the options of a YAML file. Nothing else in it is resolved, unless they refer to it.

    Args:
        path: A local file with a `checkpoint:` section, or a Composer or LLM Foundry file.
        overridden: The options that the caller will put in the place of the file's. These are not read.
        composer: What turns Composer's keys into options.

    Returns:
        The file's options, for `Config.of` to check.

    Raises:
        ConfigError: The file cannot be read or has no options, or a location in it has a gap.
    """
    from ckptio.config import yaml_file

    overridden = overridden or {}
    with yaml_file.opened(path, needed={SECTION, *composer_yaml.NEEDED}) as file:
        if SECTION in file.keys:
            return _read_section(file, overridden)
        if _is_for_composer(file):
            return _read_composer_keys(file, overridden, composer)
        raise ConfigError(
            f"{path} has no '{SECTION}:' section, and no {composer_yaml.FOLDER!r} as a Composer file would."
            + _misplaced_section_hint(file)
        )


def _read_section(file: "YamlFile", overridden: Mapping[str, Any]) -> dict[str, Any]:
    from omegaconf import DictConfig

    from ckptio.config.yaml_file import plain, with_labels_as_typed

    section = file.document[SECTION]
    if not isinstance(section, DictConfig):
        raise ConfigError(
            f"'{SECTION}:' in {file.path} should hold indented options, such as 'url: runs/first'."
        )
    for key in section:
        if key in _PYTHON_ONLY:
            raise ConfigError(
                f"{file.path}: {key!r} holds Python objects, so it cannot be in a file. Pass {key}= to from_yaml."
            )
    options = {str(key): plain(section[key]) for key in section if key not in overridden}
    # YAML reads 0500 as 320, 1:30 as 90 and 1.000 as 1. The options' own parsers get what was typed.
    options |= {key: text for key, text in file.numbers_as_typed(SECTION).items() if key in options}
    if isinstance(options.get("load_options"), dict):
        options["load_options"] |= file.numbers_as_typed(SECTION, "load_options")
    if "metadata" in options:
        options["metadata"] = with_labels_as_typed(
            options["metadata"], file.outline.get(SECTION, {}).get("metadata")
        )
    for key in ("url", "load_path", "local_dir"):
        if key in options:
            _check_location(file, section, key, options[key], unfilled=file.keys)
    return options


def _read_composer_keys(
    file: "YamlFile", overridden: Mapping[str, Any], composer: composer_yaml.Reader
) -> dict[str, Any]:
    options = composer(file.document, overridden)
    if "url" not in options and overridden.get("url") is None:
        raise ConfigError(
            f"{file.path} has no {composer_yaml.FOLDER!r}, so nothing says where the checkpoints are. Set that "
            "key, or pass url= to from_yaml."
        )
    # The callback fills in {run_name} later, and refuses the other placeholders itself.
    unfilled = () if composer is composer_yaml.for_callback else file.keys
    for option, key in (("url", composer_yaml.FOLDER), ("load_path", "load_path")):
        if option in options:
            _check_location(file, file.document, key, options[option], unfilled)
    return options


def _is_for_composer(file: "YamlFile") -> bool:
    """Whether a file with no `checkpoint:` section is one of Composer or LLM Foundry."""
    if composer_yaml.FOLDER in file.keys:
        return True
    # If it has options for ckptio in the wrong place, they must not be passed over in silence.
    written = file.outline.keys()
    only_ours = PARSERS.keys() - _PYTHON_ONLY - composer_yaml.TELLTALES
    if written & only_ours or _misplaced_section_hint(file):
        return False
    return bool(written & composer_yaml.TELLTALES)


def _misplaced_section_hint(file: "YamlFile") -> str:
    """A sentence if the section seems to be there under another name or key, or else an empty string."""
    sections = {key: inner_keys for key, inner_keys in file.outline.items() if inner_keys}
    for key, inner_keys in sections.items():
        if SECTION in inner_keys:
            return f" The one under {key!r} must move to the top level."
    alike = get_close_matches(SECTION, list(sections), n=1)
    return f" Should {alike[0]!r} be {SECTION!r}?" if alike else ""


def _check_location(
    file: "YamlFile", parent: "DictConfig", key: str, location: Any, unfilled: Iterable[str]
) -> None:
    """Refuse a location with a gap in it. Runs whose names are not filled in would resume each other.

    `location` is the resolved value of `parent[key]`. `unfilled` are the names that nothing puts into {braces}.
    """
    where = f"{file.path}: {key!r}"
    if reference := file.blank_reference(parent, key):
        raise ConfigError(f"{file.path}: {reference} in {key!r} has no value. Give it one.")
    folders = redact_url(str(location)).rpartition("@")[2]  # A password may have any character in it.
    if variable := re.search(r"\$([A-Z][A-Z_0-9]+)", folders):
        raise ConfigError(
            f"{where} has {variable[0]} in it, which only a shell fills in. Write ${{oc.env:{variable[1]}}}."
        )
    for name in unfilled:
        if f"{{{name}}}" in folders:
            raise ConfigError(f"{where} has {{{name}}} in it, which nothing fills in. Write ${{{name}}}.")
