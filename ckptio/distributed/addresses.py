"""Finds the address of this host that the job's other nodes can reach. Nothing is sent to find it."""

import os
import socket
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

_ANY_PORT = 9


def address_towards_store(store: Any) -> str | None:
    """The local address from which this host reaches the store's host, or `MASTER_ADDR`."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    host = getattr(store, "host", None) or os.environ.get("MASTER_ADDR")
    return address_towards(host) if host else None


def address_towards(host: str) -> str | None:
    """The local address from which this host reaches `host`. None if there is no route, or only loopback."""
    try:
        candidates = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return None
    # gloo needs one family on all ranks, so the order must not depend on each host's preference.
    for family, kind, _, _, destination in sorted(candidates, key=lambda candidate: candidate[0]):
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(destination)  # For a datagram socket, this only looks up the route.
            address = ip_address(probe.getsockname()[0])
            needs_scope = address.version == 6 and address.is_link_local
            if not address.is_loopback and not needs_scope:
                return str(address)
    return None
