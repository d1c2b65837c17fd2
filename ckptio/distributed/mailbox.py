"""Messages of any size, under keys of a c10d store."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ckptio.errors import CoordinationError

_VALUE_LIMIT = 4 << 20  # TCPStore drops a connection that sends a value over 8 MB.
_COUNT_BYTES = 4


def put(store: Any, key: str, message: bytes) -> list[str]:
    """Store a message, and return all the keys that it took.

    `key` holds the number of further parts, and the first part. It is set last, so that a reader who sees it
    finds the message whole.
    """
    first, *rest = (message[start : start + _VALUE_LIMIT] for start in range(0, len(message), _VALUE_LIMIT))
    keys = _keys_of_parts(key, len(rest))
    for part_key, part in zip(keys, rest, strict=True):
        store.set(part_key, part)
    store.set(key, len(rest).to_bytes(_COUNT_BYTES) + first)
    return [*keys, key]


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


@contextmanager
def using_store(what: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise store_lost(what, error) from error


def store_lost(what: str, error: Exception) -> CoordinationError:
    reason = str(error).splitlines()[0] if str(error) else type(error).__name__
    return CoordinationError(
        f"Lost the store of torch.distributed during {what}. Rank 0 or its launcher, which hosts it, has "
        f"probably died ({reason})."
    )
