import socket
import threading

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from ckptio import ConfigError, StorageError
from ckptio.backends import open_backend
from ckptio.backends.testing import names, put


def driver(**methods):
    """The URL of a file system that misbehaves as told."""
    own = {"protocol": "odd", "_strip_protocol": classmethod(lambda cls, path: path.removeprefix("odd:/"))}
    fsspec.register_implementation("odd", type("Odd", (MemoryFileSystem,), own | methods), clobber=True)
    return "odd://run"


def test_a_missing_bucket_does_not_look_empty(bucket_url, minio):
    backend = open_backend("bucket://absent-bucket/run")
    for call in (backend.list, lambda: put(backend, "file", b"x"), lambda: backend.create("file", b"x")):
        with pytest.raises(StorageError, match="absent-bucket"):
            call()
    assert "absent-bucket" not in [bucket["Name"] for bucket in minio.client.list_buckets()["Buckets"]]


def test_a_refusal_does_not_look_empty_and_shows_no_secret():
    def ls(self, path, **_):
        raise PermissionError("token hunter2 was refused by https://me:pw@127.0.0.1/x?sig=abc\x1b[2J")

    with pytest.raises(StorageError) as caught:
        open_backend(driver(ls=ls), {"token": "hunter2"}).list()
    assert (
        str(caught.value)
        == "Cannot list odd://run: PermissionError: token *** was refused by https://127.0.0.1/x"
    )


def test_a_driver_that_hangs_is_left_behind():
    release = threading.Event()
    backend = open_backend(driver(ls=lambda *_, **__: release.wait() and []), timeout=0.2)
    with pytest.raises(StorageError, match=r"no answer within 0\.2 s"):
        backend.list()
    release.set()


def test_a_dead_server_shows_no_password():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(StorageError, match=r"Cannot connect to ftp://127\.0\.0\.1") as caught:
            open_backend(f"ftp://me:hunter2@127.0.0.1:{closed.getsockname()[1]}/run").list()
    assert "hunter2" not in str(caught.value)


def test_an_option_that_the_driver_lacks_is_a_config_error():
    url = driver(__init__=lambda self, use_listings_cache: None)
    with pytest.raises(ConfigError, match="colour"):
        open_backend(url, {"colour": "red"}).list()


def test_a_chained_url(tmp_path):
    backend = open_backend(f"dir://run::file://{tmp_path}")
    put(backend, "a/file", b"data")
    assert backend.create("a/commit", b"x")
    assert names(backend, "a") == ["commit", "file"]
    assert (tmp_path / "run/a/file").read_bytes() == b"data"
