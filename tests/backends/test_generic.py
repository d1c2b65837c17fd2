import socket
import threading

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import ckptio
from ckptio import ConfigError, StorageError
from ckptio.backends import open_backend
from ckptio.backends.testing import names, put
from tests.backends.sftp import sftp_server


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
    url = driver(__init__=lambda self: None)
    with pytest.raises(ConfigError, match="colour"):
        open_backend(url, {"colour": "red"}).list()


def test_a_chained_url(tmp_path):
    backend = open_backend(f"dir://run::file://{tmp_path}")
    put(backend, "a/file", b"data")
    assert backend.create("a/commit", b"x")
    assert names(backend, "a") == ["commit", "file"]
    assert (tmp_path / "run/a/file").read_bytes() == b"data"


def test_the_inner_link_of_a_chain_has_no_cache(bucket_url, s3_url):
    other, backend = open_backend(f"{s3_url}/inner"), open_backend(f"dir://inner::{bucket_url}")
    for count in (1, 2):
        other.create(f"commits/{count}", b"x")
        assert len(backend.list("commits")) == count


def test_a_run_on_sftp_saves_prunes_and_resumes(tmp_path):
    with sftp_server() as (server, options):
        url, settings = f"{server}{tmp_path}/run", {"storage_options": options, "keep_last": 1}
        for step in range(2):
            state = {"weights": torch.zeros(1000)}
            with ckptio.Checkpointer(url, state, background=False, **settings) as checkpointer:
                assert checkpointer.resume() == step
                assert state["weights"].tolist() == [step] * 1000
                state["weights"] += 1
                checkpointer.save(step + 1)
    assert [info.step for info in ckptio.list_checkpoints(tmp_path / "run")] == [2]
