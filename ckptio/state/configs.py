"""Put saved contents into a node of OmegaConf. Nothing here resolves an interpolation."""

from copy import deepcopy
from typing import Any

from ckptio.format.typed import contents_of


def config_with(contents: Any, live: Any) -> Any:
    """A new node, with the types and flags of `live` if that is one of its kind. Raises OmegaConf's errors."""
    from omegaconf import OmegaConf  # It is slow to import.

    if not isinstance(contents, dict | list | tuple):
        return contents  # The node stood for `None`, `???` or an interpolation.
    if live is None or not _can_update(contents_of(live), contents):
        return OmegaConf.create(contents)
    node = deepcopy(live)
    update_config(node, contents)
    return node


def update_config(node: Any, contents: Any) -> None:
    """Change a node and those under it in place, even if they are read-only. Keys that `contents` lacks stay."""
    _update(node, contents_of(node), contents)


def _update(node: Any, before: Any, contents: Any) -> None:
    from omegaconf import OmegaConf, flag_override

    with flag_override(node, ["readonly", "struct"], [False, False]):
        # Only a merge gives new sections the types that a structured config declares for them.
        if isinstance(contents, list) and len(contents) > len(before):
            node.merge_with(contents)
            return
        if isinstance(contents, list):
            del node[len(contents) :]
            before, contents = dict(enumerate(before)), dict(enumerate(contents))
        for key, item in contents.items():
            old = before.get(key)
            if _can_update(old, item):
                _update(node[key], old, item)
            elif isinstance(item, dict | list) and old in (None, "???") and OmegaConf.is_dict(node):
                node.merge_with({key: item})
            elif key not in before or type(old) is not type(item) or old != item:
                node[key] = item


def _can_update(before: Any, contents: Any) -> bool:
    return type(before) is type(contents) and type(contents) in (dict, list)
