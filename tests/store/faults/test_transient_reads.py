"""A read that goes wrong once is no damage: the newest step is still the one that is resumed."""

import errno
import os
from contextlib import contextmanager

import pytest
import torch

import ckptio
from ckptio.backends import open_backend, posix, posix_io
from ckptio.backends.posix import PosixBackend
from tests.store.faults.runs import train


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(posix, "_PAUSES", (0, 0), raising=False)


def fail(monkeypatch, call, part, code, times=1, after=0, then=lambda: None):
    """Make a system call fail on the files with `part` in their paths. Gives the failures so far."""
    real, calls, failures = getattr(os, call), [], []

    def failing(file, *args):
        path = os.readlink(f"/proc/self/fd/{file}") if isinstance(file, int) else str(file)
        is_a_look_at_the_cache = call == "preadv" and len(args) > 2
        if part in path and not is_a_look_at_the_cache:
            calls.append(path)
            if after < len(calls) <= after + times:
                failures.append(path)
                then()
                raise OSError(code, os.strerror(code))
        return real(file, *args)

    monkeypatch.setattr(os, call, failing)
    return failures


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO])
@pytest.mark.parametrize(
    ("call", "part"),
    [("preadv", ".data"), ("fstat", "index.json"), ("fstat", "/node-"), ("fstat", "000000000002.json")],
)
def test_one_error_is_read_again(folder, monkeypatch, caplog, call, part, code):
    train(folder, 1, 2)
    failures = fail(monkeypatch, call, part, code)
    assert train(folder) == 2
    assert failures and "damaged" not in caplog.text


@pytest.mark.parametrize("cold", [False, True])
def test_a_read_goes_on_where_it_was(folder, monkeypatch, cold):
    weights = torch.randn(3_000_000)
    with ckptio.Checkpointer(folder, {"w": weights}, background=False) as checkpointer:
        checkpointer.save(1)
    path = max(folder.glob("step-*/*.data"), key=os.path.getsize)
    monkeypatch.setattr(posix_io, "_is_cold", lambda *_: cold)
    failures = fail(monkeypatch, "preadv", ".data", errno.ESTALE, after=1)
    with open_backend(path.parent).open(path.name, 0, path.stat().st_size) as stream:
        chunks = iter(lambda: bytes(stream.take(700_001)), b"")
        assert b"".join(chunks) == path.read_bytes()
    assert failures


@pytest.mark.parametrize(("call", "part"), [("preadv", ".data"), ("open", "000000000002.json")])
def test_an_error_that_lasts_is_an_outage(folder, monkeypatch, call, part):
    train(folder, 1, 2)
    fail(monkeypatch, call, part, errno.ESTALE, times=1000)
    with pytest.raises(ckptio.StorageError, match="Stale"):
        train(folder)


@pytest.mark.parametrize(
    ("change", "error"),
    [(os.unlink, ckptio.NotFoundError), (lambda path: path.write_text("other"), ckptio.StorageError)],
)
def test_a_handle_that_is_stale_for_a_reason(tmp_path, monkeypatch, change, error):
    (path := tmp_path / "file").write_text("the first")
    fail(monkeypatch, "preadv", "file", errno.ESTALE, then=lambda: change(path))
    with pytest.raises(error), open_backend(tmp_path).open("file", 0, 9) as stream:
        stream.take(9)


@pytest.mark.parametrize("part", [".data", "index.json", "/node-", "000000000002.json"])
def test_a_reply_that_is_cut_short_once_is_read_again(folder, monkeypatch, caplog, part):
    train(folder, 1, 2)
    get, opened, pending = PosixBackend.get, PosixBackend.open, [9]

    def short_get(backend, path, limit):
        return get(backend, path, pending.pop() if part in path and pending else limit)

    @contextmanager
    def short_open(backend, path, start, stop):
        with opened(backend, path, start, pending.pop() if part in path and pending else stop) as stream:
            yield stream

    monkeypatch.setattr(PosixBackend, "get", short_get)
    monkeypatch.setattr(PosixBackend, "open", short_open)
    assert train(folder) == 2
    assert not pending and "damaged" not in caplog.text
