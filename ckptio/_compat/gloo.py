"""A gloo process group that listens on a chosen address."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist


def new_gloo_backend(store: Any, rank: int, size: int, timeout: timedelta, address: str | None) -> Any:
    """Connect to the other members. It listens on `GLOO_SOCKET_IFNAME` if that is set, or else on `address`.

    With no address, or a torch that hides gloo's options, it listens where the host's name resolves to.
    """
    make_options = getattr(dist.ProcessGroupGloo, "_Options", None)
    options = make_options() if make_options else None
    if options is None or not all(hasattr(options, name) for name in ("_devices", "_timeout", "_threads")):
        return dist.ProcessGroupGloo(store, rank, size, timeout)
    options._devices = _devices(address)
    options._timeout = timeout
    options._threads = 1
    backend_class: Any = dist.ProcessGroupGloo
    return backend_class(store, rank, size, options)


def _devices(address: str | None) -> list[Any]:
    backend_class: Any = dist.ProcessGroupGloo
    # With TORCH_GLOO_LAZY_INIT, gloo would connect at the first send, when the store's keys are gone.
    eager = {"lazy_init": False} if "lazy_init" in (backend_class.create_device.__doc__ or "") else {}
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        return [
            backend_class.create_device(interface=name, **eager) for name in interfaces.split(",") if name
        ]
    if address:
        return [backend_class.create_device(hostname=address, **eager)]
    return [backend_class.create_default_device(**eager)]
