"""What can be told from a URL without opening it."""

import re

_FILE = re.compile(r"(.*?)([^/]*?)/*(::[\w+.-]+://.*)?", re.DOTALL)
_SERVER = re.compile(r"([\w+.-]+)://([^/]*)")
_BUCKETS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs"}


def split_file(url: str) -> tuple[str, str]:
    """The URL of a file's folder, and the file's name. In an fsspec chain, the first link has the file."""
    match = _FILE.fullmatch(url)
    assert match is not None
    folder, name, rest = match.groups("")
    if folder.endswith("://") and not rest:
        folder += "/"
    return (folder or ".") + rest, name


def same_server(url: str, other: str) -> bool:
    """Whether the same `storage_options` lead both URLs to one server. A bucket's name is no server's."""

    def servers(text: str) -> list[object]:
        return [
            _BUCKETS.get(scheme.lower(), (scheme.lower(), host)) for scheme, host in _SERVER.findall(text)
        ]

    return servers(url) == servers(other)
