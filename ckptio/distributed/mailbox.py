"""Messages of any size, under keys of a c10d store."""

from collections.abc import Sequence
from typing import Any

_VALUE_LIMIT = 4 << 20  # TCPStore drops a connection that sends a value over 8 MB.
_COUNT_BYTES = 4


def put(store: Any, key: str, message: bytes) -> list[str]:
    """Store a message, and return all the keys that it took."""
    head, part_keys = _put_further_parts(store, key, message)
    store.set(key, head)
    return [*part_keys, key]


def put_if_absent(store: Any, key: str, message: bytes) -> tuple[bool, list[str]]:
    """`put`, unless `key` holds a message already. Returns whether it now holds this one, and the keys."""
    head, part_keys = _put_further_parts(store, key, message)
    return store.compare_set(key, "", head) == head, [*part_keys, key]


def _put_further_parts(store: Any, key: str, message: bytes) -> tuple[bytes, list[str]]:
    """Store all parts but the first. Returns the value for `key`, and the keys of those parts.

    `key` holds the number of further parts, and the first part. It is set last, so that a reader who sees it
    finds the message whole.
    """
    first, *rest = (message[start : start + _VALUE_LIMIT] for start in range(0, len(message), _VALUE_LIMIT))
    keys = _keys_of_parts(key, len(rest))
    for part_key, part in zip(keys, rest, strict=True):
        store.set(part_key, part)
    return len(rest).to_bytes(_COUNT_BYTES) + first, keys


def get(store: Any, keys: Sequence[str]) -> list[bytes]:
    """The messages under these keys, which must all be there."""
    messages = []
    for key, head in zip(keys, store.multi_get(keys), strict=True):
        count = int.from_bytes(head[:_COUNT_BYTES])
        rest = map(store.get, _keys_of_parts(key, count))
        messages.append(b"".join([head[_COUNT_BYTES:], *rest]))
    return messages


def _keys_of_parts(key: str, count: int) -> list[str]:
    return [f"{key}/{number}" for number in range(count)]
