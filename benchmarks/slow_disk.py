"""A backend for a folder whose writes are throttled. The agents import it too, so it imports no torch."""

import os
import sys

from ckptio.backends.posix import PosixBackend
from harness.proxy import Throttle

SCHEME = "slow-disk"
RATE = "BENCHMARK_SLOW_DISK_RATE"
"""The variable with the bytes per second that each process may write."""


class SlowDiskBackend(PosixBackend):
    """slow-disk:///path is that folder."""

    def __init__(self, url, options, timeout):
        super().__init__(url.removeprefix(f"{SCHEME}://"), options, timeout)
        self._throttle = Throttle(float(os.environ[RATE]))

    def write(self, path, size, chunks):
        def throttled():
            for chunk in chunks():
                self._throttle.wait_for(chunk.nbytes)
                yield chunk

        super().write(path, size, throttled)


def install(folder):
    """Make the scheme known to the processes that start from now on, through an entry point in `folder`."""
    package = folder / "slow_disk-1.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: slow-disk\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[ckptio.backends]\n{SCHEME} = {__name__}:SlowDiskBackend\n")
    sys.path.append(str(folder))
