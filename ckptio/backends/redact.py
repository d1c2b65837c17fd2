"""Keep credentials out of URLs and of other libraries' error messages."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_SECRET_NAME = re.compile(r"key|secret|token|pass|credential|auth|signature|connection_string", re.IGNORECASE)
# A password may hold "@" or "/". A name with no password stays, as in abfs://container@account, except in
# a web address, where it is likely a token.
_USER_INFO = re.compile(
    r"(?<=://)[^/@:\s]*:(?:[^/\s]*|(?!\d+/)[^@\s]*)@|(?:(?<=http://)|(?<=https://))[^/\s]*@"
)
_QUERY = re.compile(r"(://[^?\s]*)\?[^\s'\"]*=[^\s'\"]*")
_SHORTEST = 4  # Hiding a shorter value would shred the message.


def redact_url(text: str) -> str:
    """Drop the login and the query from every URL in the text."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))


def redact(text: str, options: Mapping[str, Any]) -> str:
    """Make foreign text fit for a message: one printable line, without the secrets among `options`."""
    for secret in sorted(_secrets(options, False), key=len, reverse=True):
        text = text.replace(secret, "***")
    return "".join(char if char.isprintable() else " " for char in redact_url(text)).strip()


def _secrets(value: object, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner, secret)
    elif secret and not isinstance(value, bool | None) and len(str(value)) >= _SHORTEST:
        yield str(value)
