"""The Debian packages that the guests run."""

import platform

from harness.tools import Unavailable, from_debian

PACKAGES = ["user-mode-linux", "nfs-kernel-server", "nfs-common", "rpcbind", "busybox-static", "e2fsprogs"]


def unpacked():
    """The root of the unpacked files. The first call downloads about 45 MB."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise Unavailable("user-mode Linux runs on x86-64 Linux only")
    return from_debian("nfs", PACKAGES)
