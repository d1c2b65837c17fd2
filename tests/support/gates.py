"""A storage whose data writes can be held up or failed from outside, in whichever process does them."""

import logging
import os
import sys
import time
from pathlib import Path

from ckptio.backends.posix import PosixBackend
from ckptio.errors import AccessDeniedError, StorageError
from ckptio.threads import note_progress


class GatedBackend(PosixBackend):
    """gated:///path is that folder.

    A file `hold` beside it stalls writes: all, or those that `only` names. `fail` fails those that it names.
    `deny` refuses them, `slow` makes each take that many seconds, and `kill` ends an agent that tries one.
    `away` stalls listings too, and `hold-small` stalls marks and commits.
    """

    def __init__(self, url, options, timeout):
        super().__init__(url.removeprefix("gated://"), options, timeout)
        self.gates = Path(self.url).parent

    def list(self, folder):
        self._wait_while_away()
        return super().list(folder)

    def _wait_while_away(self):
        while (self.gates / "away").exists():
            time.sleep(0.005)

    def create(self, path, data):
        while (self.gates / "hold-small").exists():
            time.sleep(0.005)
        return super().create(path, data)

    def write(self, path, size, chunks):
        (self.gates / "writing").touch()
        only = (self.gates / "only").read_text() if (self.gates / "only").exists() else ""
        while only in path and (self.gates / "hold").exists():
            time.sleep(0.005)
        if (self.gates / "fail").exists() and (self.gates / "fail").read_text() in path:
            raise StorageError(f"Cannot write {path}: No space left on device.")
        self._wait_while_away()
        if (self.gates / "deny").exists():
            raise AccessDeniedError(f"Cannot write {path}: Permission denied.")
        if (self.gates / "kill").exists() and "ckptio.agent" in sys.orig_argv:
            os._exit(1)
        if (self.gates / "slow").exists():
            until = time.monotonic() + float((self.gates / "slow").read_text())
            while time.monotonic() < until:
                time.sleep(0.02)
                note_progress()
        super().write(path, size, chunks)


def install(folder):
    """Gives the entry for `sys.path` that makes the backend known."""
    site = folder / f"site-{os.getpid()}"
    info = site / "gates-1.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Name: gates\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[ckptio.backends]\ngated = tests.support.gates:GatedBackend\n")
    return str(site)


def gated(url):
    """The folder's gated URL, with the backend installed for this process and its agent."""
    sys.path.append(install(url.parent))
    return f"gated://{url}"


def warnings_logged():
    """The list that ckptio's warnings in this process go to from now on."""
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("ckptio").addHandler(handler)
    return messages
