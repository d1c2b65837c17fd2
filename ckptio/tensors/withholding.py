"""Keep the credentials in a typed value, such as a script's arguments, out of a checkpoint."""

from typing import Any

from ckptio.backends.redact import is_credential, is_job_credential_in

WITHHELD_VALUE: Any = object()
"""Stands in the place of a credential, in what is saved and in what has been read."""

_SEQUENCES = (list, tuple)
_SEARCHED = frozenset({str, dict, *_SEQUENCES})
_DEEPEST = 100


def withhold(value: Any, keys: tuple[Any, ...] = (), depth: int = 0) -> Any:
    """A copy of dicts, lists and tuples without their credentials. `keys` lead to `value`."""
    if type(value) is str:
        return WITHHELD_VALUE if is_credential(keys, value) or is_job_credential_in(value) else value
    if depth > _DEEPEST:
        raise RecursionError
    if type(value) is dict:
        return {
            key: withhold(item, (*keys, key), depth + 1) if type(item) in _SEARCHED else item
            for key, item in value.items()
        }
    if type(value) in _SEQUENCES and not _SEARCHED.isdisjoint(map(type, value)):
        return type(value)(withhold(item, keys, depth + 1) for item in value)
    return value


def put_back(stored: Any, live: Any) -> Any:
    """The reverse of `withhold`, with what `live` has in each place. Where it has nothing, that is `None`."""
    if stored is WITHHELD_VALUE:
        return live
    if type(stored) is dict:
        own = live if isinstance(live, dict) else {}
        return {key: put_back(item, own.get(key)) for key, item in stored.items()}
    if type(stored) in _SEQUENCES:
        by_position = dict(enumerate(live)) if isinstance(live, _SEQUENCES) else {}
        return type(stored)(put_back(item, by_position.get(index)) for index, item in enumerate(stored))
    return stored
