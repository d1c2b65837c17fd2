"""Look credentials up anew when they have been renewed, or when the store refuses them."""

import os
import threading
from collections.abc import Callable

from ckptio.backends.s3.faults import Fault
from ckptio.backends.s3.signer import Signer
from ckptio.errors import ConfigError

_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE")
_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}


class SignerKeeper:
    """Keeps a process's signer up to date. A signer reads the environment and the files once, as it is made.

    A new one is on trial until the store accepts it, and the old one comes back if it does not: the script may have
    set keys for another purpose, or removed them from the environment.
    """

    def __init__(self, make: Callable[[], Signer]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self._signer: Signer | None = None
        self._previous: Signer | None = None
        """The one to go back to while `_signer` is on trial."""
        self._was_refused = False
        self._sources: list[object] = []

    def current(self) -> Signer:
        """The signer for the next request."""
        with self._lock:
            sources = _look_at_sources()
            was_refused, self._was_refused = self._was_refused, False
            has_changed = sources != self._sources
            self._sources = sources
            if self._signer is None:
                self._signer = self._make()
            elif was_refused or has_changed:
                try:
                    self._signer, self._previous = self._make(), self._previous or self._signer
                except ConfigError:  # As for a file that is half written.
                    pass
                except Fault as fault:
                    if was_refused and not fault.denied:  # The source is failing, and is worth waiting for.
                        raise
            return self._signer

    def accepted(self, signer: Signer) -> None:
        """Note that the store has accepted a signer's credentials."""
        if self._previous is not None:  # Nearly every request goes without the lock.
            with self._lock:
                if signer is self._signer:
                    self._previous = None

    def refused(self, signer: Signer) -> None:
        """Have the next request try other credentials, unless another thread has seen to that."""
        with self._lock:
            if signer is not self._signer:
                return
            if self._previous is None:
                self._was_refused = True
            else:
                self._signer, self._previous = self._previous, None

    def forget(self, signer: Signer) -> None:
        """Give up a signer for good, unless another thread has replaced it already."""
        with self._lock:
            if signer is self._signer:
                self._signer = self._previous = None


def _look_at_sources() -> list[object]:
    """A value that changes whenever the keys in the environment or in the files do."""
    sources: list[object] = [os.environ.get(name) for name in _VARIABLES]
    for variable, default in _FILES.items():
        try:
            status = os.stat(os.path.expanduser(os.environ.get(variable, default)))
            sources.append((status.st_ino, status.st_size, status.st_mtime_ns))
        except OSError:
            sources.append(None)
    return sources
