"""The S3 backend behind a proxy that breaks things."""

import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.httpsession import URLLib3Session

from ckptio import NotFoundError, StorageError
from ckptio.backends import Item, open_backend
from ckptio.backends.s3 import client
from ckptio.backends.testing import DATA, names, put
from harness import proxy as faults
from harness import ranks
from harness.proxy import TRANSIENT_ERRORS, error, reply

LARGE = DATA * 4
PART = 5 << 20


@pytest.fixture
def backend(s3_url, proxy):
    backend = open_backend(s3_url, timeout=60)
    assert backend.list() == []
    return backend


@pytest.fixture
def hasty(s3_url, proxy):
    """Gives up soon."""
    return open_backend(s3_url, {"config_kwargs": {"read_timeout": 30}}, timeout=0.5)


def in_parts(backend):
    backend.multipart_above = backend.part_size = PART
    return backend


def uploads(minio, url, path):
    """The unfinished uploads of a file, as the server sees them."""
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    return minio.client.list_multipart_uploads(Bucket=bucket, Prefix=f"{prefix}/{path}").get("Uploads", [])


@pytest.mark.parametrize("fault", TRANSIENT_ERRORS)
def test_every_operation_rides_out_a_fault(backend, proxy, fault):
    def despite(method, call):
        rule = proxy.inject(TRANSIENT_ERRORS[fault], times=2, method=method)
        result = call()
        assert rule.hits
        proxy.heal()
        return result

    despite("PUT", lambda: put(backend, "data", DATA))
    assert despite("PUT", lambda: backend.create("commit", b"mine"))
    assert not despite("GET", lambda: backend.create("commit", b"theirs"))
    assert despite("GET", lambda: backend.get("data", 1 << 30)) == DATA
    assert despite("GET", lambda: names(backend)) == ["commit", "data"]
    despite("DELETE", lambda: backend.delete(["commit"]))
    despite("POST", lambda: backend.delete(["data", "absent"]))
    assert backend.list() == []


@pytest.mark.parametrize(
    ("status", "code"),
    [(400, "ThrottlingException"), (400, "KMS.ThrottlingException"), (200, "ServiceUnavailable"), (522, "")],
)
def test_throttling_is_ridden_out_whatever_its_status(backend, proxy, status, code):
    rule = proxy.inject(error(status, code), times=1)
    assert backend.list() == []
    assert rule.hits == 1


@pytest.mark.parametrize("fault", ["short body", "reset body"])
def test_a_refusal_that_is_cut_short_is_asked_for_again(backend, proxy, fault):
    proxy.inject(TRANSIENT_ERRORS[fault], times=1)
    with pytest.raises(NotFoundError):
        backend.get("absent", 9)


def test_stalls_are_ridden_out(s3_url, proxy):
    backend = open_backend(s3_url, {"config_kwargs": {"read_timeout": 0.5, "connect_timeout": 0.5}}, 60)
    backend.list()
    rules = [proxy.inject(faults.stall, 1, "PUT")]
    put(backend, "data", LARGE)
    rules += [proxy.inject(faults.stall, 1, "GET"), proxy.inject(faults.stall_body, 1, "GET")]
    assert backend.get("data", 1 << 30) == LARGE
    assert [rule.hits for rule in rules] == [1, 1, 1]


def test_a_broken_stream_asks_for_the_rest_only(backend, proxy):
    put(backend, "data", DATA)
    proxy.requests.clear()
    proxy.inject(faults.short_body, times=2)
    into = memoryview(bytearray(2_000_000))
    with backend.open("data", 100, 2_000_100) as stream:
        assert stream.take(len(into), into) is into
    assert into == DATA[100:2_000_100]
    ranges = [headers["Range"] for _, _, headers in proxy.requests]
    assert ranges == ["bytes=100-2000099", "bytes=1000100-2000099", "bytes=1500100-2000099"]


def test_a_stream_never_joins_two_versions_of_a_file(backend, proxy):
    put(backend, "data", b"a" * 1000)
    proxy.inject(faults.short_body, times=1)
    with backend.open("data", 0, 1000) as stream:
        put(backend, "data", b"b" * 1000)
        with pytest.raises(StorageError, match="replaced during the read"):
            stream.take(1000)


def test_a_server_that_ignores_ranges_gives_no_wrong_bytes(backend, proxy):
    proxy.inject(reply(200, b"0123456789"))
    assert backend.get("data", 4) == b"0123"
    with pytest.raises(StorageError, match="other bytes than the range"):
        backend.open("data", 2, 4)


OUTAGES = {
    "HTTP 403 AccessDenied": error(403, "AccessDenied"),
    "HTTP 503 SlowDown.*Gave up": error(503, "SlowDown"),
    "HTTP 404.*Check the endpoint": reply(404, b"<html>Not Found</html>"),
    "ExpiredToken.*Renew": error(400, "ExpiredToken"),
    "Connection": faults.reset,
}


@pytest.mark.parametrize("message", OUTAGES)
def test_an_outage_is_neither_empty_nor_not_found(hasty, proxy, message):
    proxy.inject(OUTAGES[message])
    for call in (hasty.list, lambda: hasty.get("file", 9), lambda: hasty.delete(["a", "b"])):
        with pytest.raises(StorageError, match=message):
            call()


@pytest.mark.parametrize("body", [b"", b"<html><body>Log in</body></html>", b"<ListBucketResult><Name>"])
def test_a_web_server_is_not_an_empty_bucket(hasty, proxy, body):
    proxy.inject(reply(200, body))
    for call in (hasty.list, lambda: put(hasty, "file", b"x")):
        with pytest.raises(StorageError, match="not S3's"):
            call()


def test_a_missing_bucket_is_neither_empty_nor_created(s3_url):
    backend = open_backend("s3://absent-bucket/run")
    calls = [lambda: put(backend, "file", LARGE), lambda: backend.create("file", b"x"), backend.list]
    for call in [*calls, lambda: backend.get("file", 9), lambda: backend.delete(["a", "b"])]:
        with pytest.raises(StorageError, match=r"absent-bucket/run.*NoSuchBucket.*Create the bucket"):
            call()


def test_a_refusal_in_mid_upload_keeps_its_reason(backend, proxy):
    proxy.inject(error(403, "AccessDenied", early=True), method="PUT")
    with pytest.raises(StorageError, match="AccessDenied"):
        backend.write("data", 16 * len(LARGE), lambda: [memoryview(LARGE)] * 16)


def test_retries_back_off(hasty, proxy):
    rule = proxy.inject(error(503, "SlowDown"))
    with pytest.raises(StorageError):
        hasty.list()
    assert 2 <= rule.hits < 15


@pytest.mark.parametrize("listens", [False, True], ids=["refused", "silent"])
def test_an_endpoint_that_never_answered_does_not_get_the_whole_timeout(s3_url, monkeypatch, listens):
    monkeypatch.setattr(client, "FIRST_CONTACT", 0.2)
    monkeypatch.setattr(client, "_SILENCE_AT_FIRST_CONTACT", (0.2, 0.2))
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listens:
            dead.listen()
        endpoint = f"http://127.0.0.1:{dead.getsockname()[1]}"
        with pytest.raises(StorageError, match=f"{endpoint}.*Check the endpoint"):
            open_backend(s3_url, {"endpoint_url": endpoint}, timeout=86400).list()


def test_an_upload_waits_out_an_outage_even_at_first_contact(s3_url, proxy, monkeypatch):
    monkeypatch.setattr(client, "FIRST_CONTACT", 0)
    proxy.inject(faults.reset, times=4)
    put(open_backend(s3_url), "data", DATA)
    assert open_backend(s3_url).get("data", 1 << 30) == DATA


def test_a_restart_of_the_server_is_ridden_out(s3_url, minio, monkeypatch):
    if minio.kind == "moto":
        pytest.skip("moto forgets its data")
    monkeypatch.setattr(client, "FIRST_CONTACT", 0)
    backend = open_backend(s3_url, timeout=120)
    put(backend, "old", LARGE * 3)
    uploading, killed = threading.Event(), threading.Event()

    def chunks():
        yield memoryview(DATA)
        uploading.set()
        killed.wait()
        yield memoryview(DATA)

    with ThreadPoolExecutor() as pool, backend.open("old", 0, 1 << 30) as stream:
        writing = pool.submit(backend.write, "new", 2 * len(DATA), chunks)
        assert uploading.wait(60)
        minio.stop()
        killed.set()
        reading = pool.submit(stream.take, 1 << 30)
        minio.start()
        writing.result()
        assert reading.result() == LARGE * 3
    assert backend.get("new", 1 << 30) == DATA * 2


def test_a_key_that_fails_in_a_bulk_deletion_is_an_error(backend, proxy):
    failure = b"<DeleteResult><Error><Key>run/b</Key><Code>AccessDenied</Code></Error></DeleteResult>"
    proxy.inject(reply(200, failure), method="POST")
    proxy.inject(error(403, "AccessDenied"), method="DELETE")
    with pytest.raises(StorageError, match="AccessDenied"):
        backend.delete(["a", "b"])


def test_a_store_without_bulk_deletion(backend, proxy):
    put(backend, "a", b"x")
    proxy.inject(error(501, "NotImplemented"), method="POST")
    backend.delete(["a", "b"])
    assert backend.list() == []


def test_a_concurrent_writer_that_commits_between_the_look_and_the_write_wins(backend, proxy, minio, s3_url):
    def rival_first(exchange):
        open_backend(s3_url, minio.options).create("commit", b"theirs")
        faults.forward(exchange)

    proxy.inject(rival_first, times=1, method="PUT")
    assert not backend.create("commit", b"mine")
    assert backend.get("commit", 9) == b"theirs"
    assert backend.caveats() == []


def test_a_store_that_honours_the_condition_gets_one_request_for_a_file(backend, proxy):
    assert backend.create("first", b"x")
    proxy.requests.clear()
    assert backend.create("commit", b"mine")
    assert [(method, headers["If-None-Match"]) for method, _, headers in proxy.requests] == [("PUT", "*")]
    assert not backend.create("commit", b"theirs")
    proxy.inject(faults.reset, times=2, method="PUT")
    proxy.inject(faults.lose_reply, method="PUT")
    assert backend.create("next", b"mine")
    proxy.heal()
    proxy.inject(error(501, "NotImplemented"), where=lambda exchange: "If-None-Match" in exchange.headers)
    with pytest.raises(StorageError, match="NotImplemented"):
        backend.create("commit", b"theirs")
    assert backend.get("commit", 9) == b"mine"


def test_a_200_without_a_stored_file_is_no_commit(backend, proxy):
    assert backend.create("first", b"x")
    proxy.inject(error(200, "InternalError", headers={"ETag": '"e"'}), times=1)
    assert backend.create("commit", b"mine")
    assert backend.get("commit", 9) == b"mine"
    proxy.inject(reply(200, b"<html>Log in</html>"))
    with pytest.raises(StorageError, match="not S3's"):
        backend.create("next", b"mine")


@pytest.mark.parametrize("habit", ["ignores", "refuses"])
def test_a_store_without_conditional_writes_still_keeps_its_files(backend, proxy, minio, habit):
    def ignore(exchange):
        body = b"".join(exchange.body())
        request = AWSRequest("PUT", minio.endpoint + exchange.path, data=body)
        S3SigV4Auth(Credentials(minio.key, minio.secret), "s3", "us-east-1").add_auth(request)
        stored = URLLib3Session().send(request.prepare())
        exchange.answer(stored.status_code, headers={"ETag": stored.headers["ETag"]})

    fault = ignore if habit == "ignores" else error(501, "NotImplemented")
    proxy.inject(fault, where=lambda exchange: "If-None-Match" in exchange.headers)
    assert backend.create("commit", b"first")
    assert not backend.create("commit", b"second")
    assert backend.get("commit", 9) == b"first"
    assert f"{habit} conditional writes" in backend.caveats()[0]
    assert names(backend) == ["commit"]


@pytest.mark.parametrize("fault", ["500", "lost reply", "reset"])
def test_each_step_of_a_multipart_upload_rides_out_a_fault(backend, proxy, minio, s3_url, fault):
    steps = [("POST", "?uploads"), ("PUT", "partNumber=2"), ("POST", "?uploadId")]
    rules = [
        proxy.inject(TRANSIENT_ERRORS[fault], 1, method, lambda exchange, step=step: step in exchange.path)
        for method, step in steps
    ]
    put(in_parts(backend), "a/big", LARGE, step=(1 << 20) + 3)
    assert [rule.hits for rule in rules] == [1, 1, 1]
    assert backend.get("a/big", 1 << 30) == LARGE
    assert uploads(minio, s3_url, "a/big") == []
    assert minio.keys(s3_url.split("/")[2]) == ["run/a/big"]


def test_an_error_inside_a_200_is_no_finished_upload(backend, proxy):
    rule = proxy.inject(error(200, "InternalError"), 1, "POST", lambda exchange: "uploadId" in exchange.path)
    put(in_parts(backend), "big", LARGE)
    assert rule.hits == 1
    assert backend.get("big", 1 << 30) == LARGE


def test_a_failed_upload_is_aborted(backend, proxy, minio, s3_url):
    proxy.inject(error(403, "AccessDenied"), where=lambda exchange: "partNumber=2" in exchange.path)
    with pytest.raises(StorageError, match="AccessDenied"):
        put(in_parts(backend), "a/big", LARGE)
    assert uploads(minio, s3_url, "a/big") == []
    assert backend.list() == []


def die_in_an_upload(url):
    def chunks():
        yield memoryview(LARGE)[: PART + 100]
        os.kill(os.getpid(), signal.SIGKILL)

    in_parts(open_backend(url)).write("attempts/dead/big", len(LARGE), chunks)


def test_a_killed_upload_shows_as_a_folder_and_goes_with_it(s3_url, minio):
    assert ranks.outcomes(1, die_in_an_upload, s3_url) == [ranks.Died(-signal.SIGKILL)]
    backend = open_backend(s3_url)
    assert (backend.list("attempts"), backend.list("attempts/dead")) == ([Item("dead", True)], [])
    backend.delete_folder("attempts")
    assert len(uploads(minio, s3_url, "attempts/dead/big")) == 1
    backend.delete_folder("attempts/dead")
    assert uploads(minio, s3_url, "attempts/dead/big") == []
    assert backend.list() == []


@pytest.mark.parametrize("size", [len(DATA) - 1, len(DATA) + 1])
def test_chunks_of_the_wrong_size_are_an_error_and_no_hang(backend, size):
    with pytest.raises(ValueError, match="bytes for a file"):
        backend.write("data", size, lambda: [memoryview(DATA)])


def test_an_os_error_of_the_source_is_not_taken_for_the_network(backend):
    def chunks():
        yield memoryview(DATA)
        raise BrokenPipeError("the source")

    with pytest.raises(BrokenPipeError, match="the source"):
        backend.write("data", 2 * len(DATA), chunks)


def use_on_both_sides_of_a_fork(url):
    backend = open_backend(url, timeout=30)
    put(backend, "data", DATA)

    def work(name):
        for _ in range(5):
            put(backend, name, name.encode())
            assert backend.get("data", 1 << 30) == DATA

    with ThreadPoolExecutor() as pool:
        busy = pool.submit(work, "parent")
        children = [multiprocessing.Process(target=work, args=(name,)) for name in ("one", "two")]
        for child in children:
            child.start()
        for child in children:
            child.join()
        busy.result()
    return [child.exitcode for child in children], names(backend)


def test_a_backend_survives_a_fork(s3_url):
    assert ranks.run(1, use_on_both_sides_of_a_fork, s3_url) == [([0, 0], ["data", "one", "parent", "two"])]


def test_a_retry_draws_nothing_from_the_scripts_generator(backend, proxy):
    rule, before = proxy.inject(error(503, "SlowDown"), times=2), random.getstate()
    assert backend.list() == []
    assert rule.hits == 2
    assert random.getstate() == before


def test_the_first_use_of_s3_draws_nothing_from_the_scripts_generator(s3_url):
    script = (
        "import random, sys; from ckptio.backends import open_backend; before = random.getstate()\n"
        "open_backend(sys.argv[1]).list(); assert random.getstate() == before"
    )
    subprocess.run([sys.executable, "-c", script, s3_url], check=True)
