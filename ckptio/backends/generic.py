"""Any fsspec file system, through the few calls that take their paths literally and hide no errors."""

import difflib
import os
import posixpath
import re
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.memory import MemoryFileSystem

from ckptio.backends.contract import Backend, Chunks, Item, Stream, storage_error_class
from ckptio.backends.pace import Pace
from ckptio.backends.redact import redact, redact_name, redact_url, refuse_secret_query
from ckptio.errors import AccessDeniedError, CheckpointError, ConfigError, NotFoundError, StorageError
from ckptio.threads import note_progress, start_thread

T = TypeVar("T")

_CHAIN = re.compile(r"::[\w+.-]+://")
_UNSHARED = {"skip_instance_cache": True}
_STAGED = ".ckptio-staged."
# By name, since each belongs to a library that need not be installed.
_LOGIN_ERRORS = {
    "AuthenticationException",
    "ClientAuthenticationError",
    "DefaultCredentialsError",
    "NoCredentialsError",
}
_MEMORY_LOCKS: dict[int, Any] = {}  # By process id. All memory:// instances share one store.


def _driver(scheme: str) -> Any:
    """The file system class of a scheme, checked for the private methods that take its URLs apart."""
    known = fsspec.available_protocols() + list(fsspec.registry)
    if scheme not in known:
        close = difflib.get_close_matches(scheme, known, 1)
        hint = (
            f"Did you mean {close[0]}://?" if close else "Use a path, s3://, or a scheme that fsspec knows."
        )
        raise ConfigError(f"No storage goes by {scheme}://. {hint}")
    try:
        driver = fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise ConfigError(f"{scheme}:// needs a package that is not installed: {error}") from error
    for name in ("_strip_protocol", "_get_kwargs_from_urls"):
        if not callable(getattr(driver, name, None)):
            raise ConfigError(
                f"ckptio cannot take a {scheme}:// URL apart, since this fsspec's driver has no {name}. Upgrade "
                "ckptio, or install an earlier fsspec."
            )
    return driver


class GenericBackend(Backend):
    """A folder of any fsspec file system.

    `options` go to the file system's class on first use, since many connect as they are made.
    """

    notes_progress = True

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        head, _, path = url.partition("://")
        chained = [link.removeprefix("::").removesuffix("://") for link in _CHAIN.findall(path)]
        schemes = head.split("::") + chained
        drivers = [_driver(scheme) for scheme in schemes]
        if len(drivers) == 1 and not path:
            raise ConfigError(f"The URL {url} names no folder.")
        self._url = url
        self._timeout = timeout
        self._drivers = drivers
        try:
            self._options = {**drivers[0]._get_kwargs_from_urls(url), **options, **_UNSHARED}
            # In a chain, a link's options go under its scheme.
            self._options |= {scheme: {**options.get(scheme, {}), **_UNSHARED} for scheme in schemes[1:]}
            cut_short = drivers[0]._strip_protocol(url) == drivers[0]._strip_protocol(f"{url}/more")
        except ValueError:
            raise ConfigError(f"The {head}:// URL has a malformed host or port.") from None
        if cut_short:
            raise ConfigError(
                f"The {head}:// driver ignores the end of this URL, so other runs would share its folder. "
                "Use a name without '#' or '?', and put settings in storage_options."
            )
        self.in_process = issubclass(drivers[-1], MemoryFileSystem)
        if self.in_process:
            refuse_secret_query(url)
        self.url = url.rstrip("/") if self.in_process else redact_url(url).rstrip("/")
        # A driver that is not asynchronous has one connection, which threads would garble.
        self._concurrent = all(driver.async_impl for driver in drivers)
        self.threads = 8 if self._concurrent else 1
        # By process id, since neither a lock nor a connection survives a fork.
        self._locks = _MEMORY_LOCKS if self.in_process else {}
        self._connections: dict[int, tuple[Any, str]] = {}
        self._reading = Pace(self.read_size)
        self._writing = Pace(self.read_size)

    def list(self, folder: str = "") -> Sequence[Item]:
        return [item for item in self._call("list", folder, _list) if not item.name.startswith(_STAGED)]

    def get(self, path: str, limit: int) -> bytes:
        with self.open(path, 0, limit) as stream:
            return bytes(stream.take(limit))

    def size(self, path: str) -> int:
        return self._call("read", path, _size, missing=NotFoundError)

    def open(self, path: str, start: int, stop: int) -> AbstractContextManager[Stream]:
        def fetch(first: int, last: int) -> bytes:
            read = partial(_read, start=first, stop=last)
            return self._call("read", path, read, missing=NotFoundError)

        return nullcontext(_FsspecRange(fetch, start, min(stop, self.size(path)), self._reading))

    def write(self, path: str, size: int, chunks: Chunks) -> None:
        # An open file ties up the connection, so no other thread's call may come between its chunks.
        # memory:// has no connection, and one lock for all its URLs, which `chunks` may need to read another.
        with nullcontext() if self.in_process else self._exclusive():
            file = self._call("write", path, _open_new)
            try:
                for chunk in chunks():
                    self._write_chunk(path, file, chunk.cast("B") if chunk.nbytes else memoryview(b""))
            except BaseException:
                with suppress(StorageError):
                    self._call("write", path, lambda *_: file.close())
                raise
            self._call("write", path, lambda *_: file.close())

    def _write_chunk(self, path: str, file: Any, chunk: memoryview) -> None:
        while chunk:
            # A copy, since a driver may keep what it is given, and the chunk's memory is reused.
            step = bytes(chunk[: self._writing.step()])
            started = time.monotonic()
            self._call("write", path, partial(lambda *_, data: file.write(data), data=step))
            self._writing.note_step(len(step), time.monotonic() - started)
            chunk = chunk[len(step) :]

    def create(self, path: str, data: bytes) -> bool:
        return self._call("create", path, partial(_create, data=data))

    def delete(self, paths: Sequence[str]) -> None:
        for path in paths:
            self._call("delete", path, _delete)

    def delete_folder(self, folder: str) -> None:
        self._call("delete", folder, _delete_folder)

    def caveats(self) -> Sequence[str]:
        if self.in_process:
            return ["The files are in this process's memory, and end with it."]
        return [
            "fsspec cannot flush a file: whether a commit survives a power loss is up to the storage.",
            "fsspec cannot promise an exclusive create: of two jobs that commit to one URL at the same "
            "instant, both may report success.",
        ]

    def _exclusive(self) -> AbstractContextManager[object]:
        """Take the lock on a driver's one connection. It needs no deadline: its holder has one for each step."""
        return nullcontext() if self._concurrent else self._locks.setdefault(os.getpid(), threading.RLock())

    def _call(
        self,
        verb: str,
        path: str,
        work: Callable[[Any, str], T],
        missing: type[CheckpointError] = StorageError,
    ) -> T:
        """Call `work(fs, full path)` on a thread that can be left behind: drivers have no deadline.

        A failure becomes a `StorageError` that starts "Cannot `verb`". A missing file becomes `missing`.
        """
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                fs, root = self._connect()
                outcome.set_result(work(fs, posixpath.join(root, path) if path else root))
            except BaseException as error:
                outcome.set_exception(error)

        with self._exclusive():
            start_thread("ckptio-fsspec", run)
            ended = wait([outcome], self._timeout).done
        place = f"{self.url}/{redact_name(path)}".rstrip("/")
        if not ended:
            self._connections.pop(os.getpid(), None)
            raise StorageError(f"Cannot {verb} {place}: no answer within {self._timeout:g} s.")
        error = outcome.exception()
        if error is None:
            note_progress()
        if error is None or isinstance(error, CheckpointError):
            return outcome.result()
        if isinstance(error, FileNotFoundError) and missing is NotFoundError:
            raise NotFoundError(f"{place} does not exist.")
        self._connections.pop(os.getpid(), None)  # It may be broken; the next call makes a new one.
        raise self._error_class(error)(f"Cannot {verb} {place}: {self._explain(error, path)}")

    def _error_class(self, error: BaseException) -> type[StorageError]:
        """Whether a driver's error means that access is denied, or a failure that may pass."""
        lacks_bucket = self._concurrent and isinstance(error, FileNotFoundError)  # It has no folders to lack.
        is_login_error = any(base.__name__ in _LOGIN_ERRORS for base in type(error).__mro__)
        is_refusal = any(
            getattr(error, name, None) in (401, 403) for name in ("status", "status_code", "code")
        )
        return (
            AccessDeniedError if lacks_bucket or is_login_error or is_refusal else storage_error_class(error)
        )

    def _connect(self) -> tuple[Any, str]:
        """This process's file system, and the folder's path in it. The first call connects."""
        if connection := self._connections.get(os.getpid()):
            return connection
        driver = self._drivers[0]
        try:
            if len(self._drivers) > 1:
                fs, root = fsspec.url_to_fs(self._url, **self._options)
            else:
                # Not `url_to_fs`, which would cut a name at "::".
                fs, root = driver(**self._options), driver._strip_protocol(self._url)
                root = "/" + root.lstrip("/") if self.in_process else root
            for link in _links(fs):
                # Not as an option: the SFTP driver hands all of those to its SSH client, which refuses.
                link.dircache.use_listings_cache = False
        except TypeError as error:
            raise ConfigError(f"Wrong storage_options for {self.url}: {self._explain(error)}") from None
        except Exception as error:
            raise self._error_class(error)(f"Cannot connect to {self.url}: {self._explain(error)}") from None
        return self._connections.setdefault(os.getpid(), (fs, root.rstrip("/") or root))

    def _explain(self, error: BaseException, path: str = "") -> str:
        return redact(f"{type(error).__name__}: {error}", self._options, self._url, f"{self.url}/{path}")


class _FsspecRange:
    """A `Stream` that fetches a step at a time, however little is asked for."""

    def __init__(self, fetch: Callable[[int, int], bytes], start: int, stop: int, pace: Pace) -> None:
        self._fetch = fetch
        self._position = start
        self._stop = stop
        self._pace = pace
        self._fetched = memoryview(b"")

    def _fetch_up_to(self, wanted: int) -> None:
        steps: list[bytes | memoryview] = [self._fetched] if self._fetched else []
        end = self._position + len(self._fetched)
        while end < wanted:
            started = time.monotonic()
            step = self._fetch(end, min(end + self._pace.step(), self._stop))
            if not step:
                break
            self._pace.note_step(len(step), time.monotonic() - started)
            steps.append(step)
            end += len(step)
        self._fetched = memoryview(b"".join(steps))

    def take(self, count: int, into: memoryview | None = None) -> memoryview:
        wanted = min(self._position + count, self._stop)
        if self._position + len(self._fetched) < wanted:
            self._fetch_up_to(wanted)
        taken, self._fetched = self._fetched[:count], self._fetched[count:]
        self._position += len(taken)
        return taken


def _links(fs: Any) -> list[Any]:
    """A file system, and those that it wraps."""
    return [fs, *_links(fs.fs)] if isinstance(getattr(fs, "fs", None), fsspec.AbstractFileSystem) else [fs]


def _drop_caches(fs: Any) -> None:
    """Empty the listing caches. Some drivers keep one whatever they are told, and a wrapper may not pass this on."""
    for link in _links(fs):
        link.invalidate_cache()


def _ls(fs: Any, folder: str) -> list[Item]:
    """The driver's own listing, without the folder itself."""
    _drop_caches(fs)
    names = ((entry["name"].rstrip("/"), entry["type"]) for entry in fs.ls(folder, detail=True))
    return [
        Item(posixpath.basename(name), entry_type == "directory")
        for name, entry_type in names
        if name.lstrip("/") != folder.strip("/")
    ]


def _list(fs: Any, folder: str) -> list[Item]:
    """What a folder holds, or nothing if it is absent.

    Drivers say "not found" for a missing bucket too, so a folder is absent only if its parent says so.
    """
    try:
        return _ls(fs, folder)
    except FileNotFoundError:
        parent, name = posixpath.split(folder)
        if not name or not parent:
            raise
    return _ls(fs, folder) if Item(name, True) in _list(fs, parent) else []


def _size(fs: Any, path: str) -> int:
    _drop_caches(fs)
    info = fs.info(path)
    if info["type"] == "directory":
        raise IsADirectoryError(path)
    return int(info["size"])


def _read(fs: Any, path: str, start: int, stop: int) -> bytes:
    # Some drivers answer an empty range with the whole file.
    return bytes(fs.cat_file(path, start=start, end=stop)) if start < stop else b""


def _get(fs: Any, path: str, limit: int) -> bytes:
    return _read(fs, path, 0, min(limit, _size(fs, path)))


def _make_parent(fs: Any, path: str) -> None:
    # Object stores have no folders to make; asked to, their drivers create the bucket. fsspec has no flag
    # for an object store, but their drivers are the asynchronous ones.
    if not _links(fs)[-1].async_impl:
        fs.makedirs(posixpath.dirname(path), exist_ok=True)


def _open_new(fs: Any, path: str) -> Any:
    _make_parent(fs, path)
    return fs.open(path, "wb")


def _create(fs: Any, path: str, data: bytes) -> bool:
    """`Backend.create`, as nearly as fsspec allows: it looks before it writes, and reads the file back."""

    def has_data() -> bool:
        return _get(fs, path, len(data) + 1) == data

    with suppress(FileNotFoundError):
        return has_data()
    _make_parent(fs, path)
    if fs.async_impl or type(fs).mv is fsspec.AbstractFileSystem.mv:
        # An object store publishes a file whole. And a driver with no rename of its own has nothing better.
        try:
            fs.pipe_file(path, data, mode="create")
        except Exception:
            # Each driver reports a lost race in its own way, so the file decides.
            with suppress(FileNotFoundError):
                return has_data()
            raise
    else:
        staged = posixpath.join(posixpath.dirname(path), _STAGED + uuid.uuid4().hex)
        try:
            fs.pipe_file(staged, data)
            with suppress(FileNotFoundError):
                return has_data()
            fs.mv(staged, path)
        finally:
            _delete(fs, staged)
    return has_data()


def _delete(fs: Any, path: str) -> None:
    try:
        fs.rm_file(path)
    except Exception:
        # Not every driver says FileNotFoundError for a file that is gone.
        parent, name = posixpath.split(path)
        if any(item.name == name for item in _list(fs, parent)):
            raise


def _delete_folder(fs: Any, folder: str) -> None:
    """Remove a folder that is empty, but for the staged files that a killed `_create` has left."""
    items = _list(fs, folder)
    if all(item.name.startswith(_STAGED) for item in items):
        for item in items:
            _delete(fs, posixpath.join(folder, item.name))
        parent, name = posixpath.split(folder)
        if parent and Item(name, True) in _list(fs, parent):
            fs.rmdir(folder)
