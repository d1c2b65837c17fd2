"""A storage that is slow shows progress, one that is away shows none, and one that is back is used at once."""

import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import ckptio
from ckptio import deadlines
from ckptio.backends import open_backend, pace, posix_io
from ckptio.backends.s3 import client, connections, flow
from ckptio.backends.testing import DATA, put
from ckptio.store.run import Run
from ckptio.threads import giving_up_after, in_parallel, on_progress
from harness import proxy as faults
from harness.proxy import OUTAGES
from tests.backends.vault import VaultBackend

PATIENCE = 60
SETTLING = flow._SETTLING


@contextmanager
def hearing():
    """Gives a list of the times of each progress."""
    times = []
    with on_progress(lambda: times.append(time.monotonic())):
        yield times


def until(condition):
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.005)


@pytest.fixture
def hurried(monkeypatch):
    """Shrinks the S3 backend's times."""
    for module in (flow, connections):
        monkeypatch.setattr(module, "LOOK_EVERY", 0.02)
    monkeypatch.setattr(flow, "_SETTLING", 0.02)
    monkeypatch.setattr(flow, "_PING_AFTER", 0.05)
    monkeypatch.setattr(client, "_PING_TIMEOUT", 0.3)
    monkeypatch.setattr(client, "_LONGEST_PAUSE", lambda _: 0.02)
    monkeypatch.setattr(client, "_SILENCE", (600, 600))


def contacted(url, timeout=600, **options):
    backend = open_backend(url, options, timeout)
    backend.list()
    return backend


@pytest.mark.parametrize("tls", [False, True], ids=["http", "https"])
def test_a_slow_link_shows_progress_within_one_request(s3_url, request, tmp_path, monkeypatch, hurried, tls):
    """The upload fits into the kernel's buffer, so nearly all of it leaves while we wait for the reply."""
    link = request.getfixturevalue("https" if tls else "proxy")
    if tls:
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    link.throttle(writes=1e6, reads=1e6)
    backend, data = contacted(s3_url), DATA[:500_000]
    for call in (lambda: put(backend, "file", data), lambda: backend.get("file", 1 << 30)):
        with hearing() as times:
            result = call()
        assert len(times) > 5
    assert result == data


@pytest.mark.parametrize("outage", OUTAGES)
def test_an_outage_shows_no_progress_and_its_end_is_noticed(s3_url, proxy, hurried, monkeypatch, outage):
    backend = contacted(s3_url)
    put(backend, "old", b"old")
    monkeypatch.setattr(flow, "_SETTLING", SETTLING)
    calls = [
        partial(put, backend, "new", DATA),
        partial(backend.create, "commit", DATA),
        partial(backend.get, "old", 9),
        backend.list,
    ]
    heard = []

    def call_all():
        with on_progress(lambda: heard.append(1)):
            return in_parallel(lambda call: call(), calls, len(calls), PATIENCE, "Calling")

    with ThreadPoolExecutor() as pool:
        with proxy.outage(outage):
            pending = pool.submit(call_all)
            time.sleep(SETTLING + 0.2)
            if outage == "black hole":
                until(lambda: [method for method, _, _ in proxy.requests].count("HEAD") > 1)
            assert not heard and not pending.done()
        assert pending.result()[1:3] == [True, b"old"]
    assert backend.get("new", 1 << 30) == DATA


def test_a_store_that_takes_no_writes_shows_no_more_progress(s3_url, proxy, hurried, tmp_path):
    """Neither the reads that each retry repeats count, nor those of the file that is being copied."""
    backend, source = contacted(s3_url), open_backend(tmp_path)
    put(source, "file", b"x" * 1000)
    rule = proxy.inject(faults.error(503, "SlowDown"), times=8, method="PUT")
    with hearing() as times:
        backend.write("copy", 1000, lambda: (memoryview(source.get("file", 1000)) for _ in range(1)))
        rule.times = 16
        assert backend.create("commit", b"x")
    assert rule.hits == 16 and len(times) <= 5


def test_a_slow_server_is_not_taken_for_one_that_has_come_back(s3_url, proxy, hurried):
    backend = contacted(s3_url)
    proxy.latency = 0.8  # Longer than a ping waits.
    put(backend, "file", b"x")
    methods = [method for method, _, _ in proxy.requests]
    assert methods.count("PUT") == 1 and "HEAD" in methods


@pytest.mark.parametrize("is_crowded", [True, False])
def test_a_missed_ping_is_no_outage_while_other_connections_move(monkeypatch, is_crowded):
    def ping():
        if is_crowded:
            pinger.note_life()
        return next(answers)

    monkeypatch.setattr(flow, "start_thread", lambda name, work: work())
    monkeypatch.setattr(flow, "_PING_AFTER", 0)
    pinger, answers, silent_since = flow.Pinger(ping), iter([False, True, True]), time.monotonic()
    assert [pinger.is_lost(silent_since) for _ in range(3)] == [False, False, not is_crowded]


def test_retries_go_on_past_the_timeout_while_they_get_further(s3_url, proxy, hurried):
    def reset_after(count, exchange):
        for _ in exchange.body(count):
            pass

    proxy.throttle(writes=1e6)
    backend = contacted(s3_url, timeout=1, config_kwargs={"read_timeout": PATIENCE})
    rules = [proxy.inject(partial(reset_after, count), 1, "PUT") for count in (0, 1_300_000)]
    proxy.inject(lambda exchange: (proxy.throttle(), faults.forward(exchange)))
    put(backend, "file", DATA)
    assert [rule.hits for rule in rules] == [1, 1]


@pytest.mark.exhaustive(but=["200000"])
@pytest.mark.slow
@pytest.mark.parametrize("rate", [200e3, 1e6])
def test_eight_connections_on_a_slow_link_never_seem_stalled(s3_url, proxy, rate):
    backend, data = contacted(s3_url), DATA[: int(2 * rate)]
    paths = [str(number) for number in range(8)]
    in_parallel(lambda path: put(backend, path, data), paths, 8, 600, "Opening connections")
    proxy.throttle(writes=rate, reads=rate)
    with giving_up_after(5) as watch:
        in_parallel(lambda path: put(backend, path, data), paths, 8, 600, "Writing")
        assert set(in_parallel(lambda path: backend.get(path, 1 << 30), paths, 8, 600, "Reading")) == {data}
    assert watch.longest_gap < 4


@pytest.mark.exhaustive(but=["black hole"])
@pytest.mark.slow
@pytest.mark.parametrize("outage", OUTAGES)
def test_a_call_goes_through_soon_after_a_long_outage(s3_url, proxy, outage):
    backend = contacted(s3_url)

    def write():
        with hearing() as times:
            in_parallel(lambda path: put(backend, path, DATA), list("abcdefgh"), 8, 600, "Writing")
        return times

    with ThreadPoolExecutor() as pool:
        with proxy.outage(outage):
            pending = pool.submit(write)
            time.sleep(35)
            back = time.monotonic()
        times = pending.result()
    assert back < times[0] and times[-1] < back + 8


@pytest.fixture
def clock(monkeypatch):
    """The time of deadlines and of steps, which only the test moves."""
    clock = SimpleNamespace(now=0.0)
    for module in (deadlines, pace, posix_io):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def slow_disk(monkeypatch, clock, *, direct, rate, latency=0.0):
    """Let each call cost time on the clock. Without direct I/O, writes cost theirs at the next `fsync`."""
    write, fsync, preadv, dirty = os.write, os.fsync, os.preadv, []

    def spend(count):
        clock.now += latency + count / rate
        return count

    def slow_write(fd, data):
        (spend if direct else dirty.append)(len(data))
        return write(fd, data)

    def slow_fsync(fd):
        spend(sum(dirty))
        dirty.clear()
        fsync(fd)

    monkeypatch.setattr(posix_io, "_set_direct", lambda fd, on: direct)
    monkeypatch.setattr(os, "write", slow_write)
    monkeypatch.setattr(os, "fsync", slow_fsync)
    monkeypatch.setattr(os, "preadv", lambda *args: spend(preadv(*args)))


@pytest.mark.parametrize("direct", [True, False], ids=["direct", "cached"])
def test_a_slow_disk_shows_progress_within_one_file(tmp_path, monkeypatch, clock, direct):
    run, data = Run(tmp_path), DATA[: 1 << 20]
    slow_disk(monkeypatch, clock, direct=direct, rate=200e3 / 8)
    with giving_up_after(5) as watch:
        in_parallel(lambda path: run.write(path, len(data), lambda: [memoryview(data)]), ["a"], 1, 600, "A")
        assert run.get("a", 1 << 30) == data
    assert clock.now > 80 and watch.longest_gap < 3


@pytest.mark.parametrize("latency", [0.001, 3])
@pytest.mark.parametrize("direct", [True, False], ids=["direct", "cached"])
def test_steps_grow_where_small_ones_gain_nothing(tmp_path, monkeypatch, clock, direct, latency):
    slow_disk(monkeypatch, clock, direct=direct, rate=1e9, latency=latency)
    with hearing() as times:
        open_backend(tmp_path).write("file", 4 * len(DATA), lambda: [memoryview(DATA * 4)])
    assert len(times) < (7 if latency < 1 else 14)


def test_a_flush_that_fails_in_the_middle_of_a_file_is_an_error(tmp_path, monkeypatch):
    errors = [OSError(errno.EIO, "Input/output error")]

    def fail_once(fd):
        if errors:
            raise errors.pop()

    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(ckptio.StorageError, match="Input/output"):
        put(open_backend(tmp_path), "file", DATA[:500_000])


def test_a_slow_fsspec_driver_shows_progress_within_one_file(tmp_path, monkeypatch, clock):
    run, cat_file = Run(f"memory://{tmp_path.name}"), MemoryFileSystem.cat_file
    put(run.backend, "file", DATA[:500_000])

    def slowly(fs, path, start, end):
        clock.now += (end - start) / 25e3
        return cat_file(fs, path, start, end)

    monkeypatch.setattr("ckptio.backends.generic.time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(MemoryFileSystem, "cat_file", slowly)
    with giving_up_after(5) as watch:
        assert run.get("file", 1 << 30) == DATA[:500_000]
    assert clock.now > 19 and watch.longest_gap < 3


def test_each_new_chunk_is_progress_for_a_backend_that_notes_none(tmp_path, install_backend, monkeypatch):
    def write_twice(backend, path, size, chunks):
        next(iter(chunks()))
        for _ in range(2):
            write(backend, path, size, chunks)

    write = VaultBackend.write
    monkeypatch.setattr(VaultBackend, "write", write_twice)
    install_backend("vault", "tests.backends.vault:VaultBackend")
    with hearing() as times:
        Run(f"vault://{tmp_path}/run").write("file", 3, lambda: [memoryview(b"x")] * 3)
    assert len(times) == 3


@pytest.mark.slow
def test_a_save_whose_one_file_takes_longer_than_the_timeout_finishes(s3_url, proxy, hurried):
    weights = torch.randn(1 << 20)
    proxy.throttle(writes=weights.nbytes / 3.2)
    with ckptio.Checkpointer(s3_url, {"w": weights}, background=False, timeout=2) as checkpointer:
        checkpointer.save(1).result()
    assert torch.equal(ckptio.load(s3_url)["w"], weights)
