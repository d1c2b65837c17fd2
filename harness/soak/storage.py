"""A storage with outages: `flaky://FOLDER/run` is that folder, as far as the file `FOLDER/outage` allows.

A real folder can neither stall nor refuse root, so this is a backend around the real one. It imports no torch,
since the agent loads it.
"""

import random
import sys
import time
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path

from ckptio.backends import Backend, open_backend
from ckptio.errors import StorageError
from ckptio.format import names

SCHEME = "flaky://"


class Outage(Enum):
    AWAY = "fails"
    HUNG = "hangs"
    FULL = "fails to store checkpoints"
    CLOGGED = "hangs on storing checkpoints"

    @property
    def hangs(self):
        return self in (Outage.HUNG, Outage.CLOGGED)

    @property
    def is_total(self):
        """If not, reads, deletions and marks still work, so a job can start."""
        return self in (Outage.AWAY, Outage.HUNG)


class FlakyStorage:
    """The switch of the storage in a folder."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self._switch = self._folder / "outage"
        self.path = self._folder / "run"
        """Where the run can be read whatever the outage."""
        self.url = f"{SCHEME}{self.path}"

    def create(self):
        package = self._folder / "site" / "flaky-1.0.dist-info"
        package.mkdir(parents=True)
        (package / "METADATA").write_text("Metadata-Version: 2.1\nName: flaky\nVersion: 1.0\n")
        (package / "entry_points.txt").write_text(f"[ckptio.backends]\nflaky = {__name__}:FlakyBackend\n")

    def install(self):
        """Let this process and its agent find the backend."""
        sys.path.append(str(self._folder / "site"))

    @property
    def outage(self):
        with suppress(FileNotFoundError):
            return Outage(self._switch.read_text())
        return None

    @outage.setter
    def outage(self, outage):
        if outage is None:
            self._switch.unlink(missing_ok=True)
            return
        draft = self._switch.with_suffix(".new")
        draft.write_text(outage.value)
        draft.replace(self._switch)


class FlakyBackend(Backend):
    """With the option `latency`, each request takes up to that many seconds longer, which widens the races."""

    def __init__(self, url, options, timeout):
        self.url = url
        self._storage = FlakyStorage(Path(url.removeprefix(SCHEME)).parent)
        self._inner = open_backend(self._storage.path, {}, timeout)
        self._latency = options.get("latency", 0)
        self._rng = random.Random()
        self._timeout = timeout

    def _meet_outage(self, stores_checkpoint):
        deadline = time.monotonic() + self._timeout
        while (outage := self._storage.outage) and (outage.is_total or stores_checkpoint):
            if not outage.hangs or time.monotonic() > deadline:
                raise StorageError(f"The storage {outage.value}.")
            time.sleep(0.02)

    @contextmanager
    def _request(self, stores_checkpoint=False):
        """An outage that begins during a request takes its reply, so the request may fail and yet take effect."""
        time.sleep(self._rng.uniform(0, self._latency))
        self._meet_outage(stores_checkpoint)
        yield
        self._meet_outage(stores_checkpoint)

    def list(self, folder=""):
        with self._request():
            return self._inner.list(folder)

    def get(self, path, limit):
        with self._request():
            return self._inner.get(path, limit)

    def open(self, path, start, stop):
        with self._request():
            return self._inner.open(path, start, stop)

    def write(self, path, size, chunks):
        with self._request(stores_checkpoint=True):
            self._inner.write(path, size, chunks)

    def create(self, path, data):
        with self._request(stores_checkpoint=not path.startswith(names.JOBS)):
            return self._inner.create(path, data)

    def delete(self, paths):
        with self._request():
            self._inner.delete(paths)

    def sync(self, folders):
        with self._request():
            self._inner.sync(folders)

    def delete_folder(self, folder):
        with self._request():
            self._inner.delete_folder(folder)
