"""The S3 backend sends its own requests, and must honour everything that s3fs would."""

import base64
import json
import logging
import socket
import ssl
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import botocore.session
import psutil
import pytest
from s3fs import S3FileSystem

from ckptio import ConfigError, StorageError
from ckptio.backends import open_backend
from ckptio.backends.testing import DATA, names, put
from harness.proxy import Proxy, error, reply


def round_trip(backend):
    put(backend, "data", DATA)
    assert backend.create("commit", b"x")
    assert backend.get("data", 1 << 30) == DATA
    assert names(backend) == ["commit", "data"]
    backend.delete(["commit", "data"])


@pytest.fixture
def temporary_keys(minio, real):
    """Two sets of real temporary credentials."""
    keys = {"aws_access_key_id": minio.key, "aws_secret_access_key": minio.secret}
    sts = botocore.session.Session().create_client("sts", "us-east-1", endpoint_url=minio.endpoint, **keys)
    role = {"RoleArn": "arn:aws:iam::0:role/unused", "RoleSessionName": "test"}
    return [sts.assume_role(**role)["Credentials"] for _ in range(2)]


@pytest.mark.parametrize("way", ["AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "verify"])
def test_tls_with_a_private_ca(s3_url, https, tmp_path, monkeypatch, way):
    with pytest.raises(StorageError, match=r"certificate verify failed.*AWS_CA_BUNDLE"):
        open_backend(s3_url).list()
    monkeypatch.setenv(way, str(tmp_path / "ca.pem"))
    round_trip(
        open_backend(
            s3_url, {"client_kwargs": {"verify": str(tmp_path / "ca.pem")} if way == "verify" else {}}
        )
    )


def test_requests_announce_no_checksum_that_they_lack(s3_url, https, tmp_path, monkeypatch):
    """Over TLS, botocore means to send a body in chunks with a checksum after them. MinIO lets it pass."""
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    backend = open_backend(s3_url)
    round_trip(backend)
    backend.multipart_above = 1
    round_trip(backend)
    for _, path, headers in https.requests:
        assert not headers["X-Amz-Content-SHA256"].startswith("STREAMING")
        assert not {"x-amz-trailer", "x-amz-sdk-checksum-algorithm", "content-encoding"} & {
            *map(str.lower, headers)
        }
        assert "Content-MD5" in headers or not path.endswith("?delete")


def test_tls_with_a_client_certificate(s3_url, https, tmp_path, monkeypatch):
    https.context.verify_mode = ssl.CERT_REQUIRED
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    with pytest.raises(StorageError):
        open_backend(s3_url, timeout=0.3).list()
    for files in (str(tmp_path / "client.pem"), [str(tmp_path / "client.crt"), str(tmp_path / "client.key")]):
        round_trip(open_backend(s3_url, {"config_kwargs": {"client_cert": files}}))


@pytest.mark.parametrize("keepalive", [False, True])
def test_a_small_body_is_not_held_back(s3_url, monkeypatch, keepalive):
    """Nagle's algorithm and the server's delayed acknowledgement would add 40 ms to each small PUT."""
    seen, connect = [], socket.socket.connect

    def note(sock, address):
        options = [(socket.IPPROTO_TCP, socket.TCP_NODELAY), (socket.SOL_SOCKET, socket.SO_KEEPALIVE)]
        seen.append([bool(sock.getsockopt(*option)) for option in options])
        connect(sock, address)

    monkeypatch.setattr(socket.socket, "connect", note)
    put(open_backend(s3_url, {"config_kwargs": {"tcp_keepalive": keepalive}}), "data", b"x")
    assert seen == [[True, keepalive]]


@pytest.mark.parametrize("way", ["environment", "options"])
def test_an_http_proxy(s3_url, minio, monkeypatch, way):
    with Proxy(minio.port) as proxy:
        address = proxy.endpoint.replace("://", "://me:pw@")
        options = {"config_kwargs": {"proxies": {"http": address}}} if way == "options" else {}
        if way == "environment":
            monkeypatch.setenv("http_proxy", address)
            assert open_backend(s3_url).list() == proxy.requests == [], "no_proxy names the server"
            monkeypatch.setenv("no_proxy", "")
        round_trip(open_backend(s3_url, options))
    assert {method for method, _, _ in proxy.requests} == {"GET", "PUT", "POST"}
    assert all(headers["Proxy-Authorization"] == "Basic bWU6cHc=" for _, _, headers in proxy.requests)


@pytest.mark.parametrize(
    "extra",
    [
        {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "key-1", "ACL": "bucket-owner-full-control"},
        {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32, "ExpectedBucketOwner": "123"},
    ],
)
def test_it_sends_the_headers_that_s3fs_sends(s3_url, proxy, extra):
    options = {"s3_additional_kwargs": extra, "requester_pays": True}
    proxy.inject(reply(200, b"", {"ETag": '"e"'}))
    backend = open_backend(s3_url, options)
    put(backend, "a b", b"x")
    backend.get("a b", 1)
    fs = S3FileSystem(skip_instance_cache=True, **options)
    target = {"Bucket": s3_url.split("/")[2], "Key": "run/a b", **fs.req_kw}
    fs.call_s3("put_object", Body=b"x", **target)
    fs.call_s3("get_object", **target)["Body"].close()

    def essence(method, path, headers):
        wanted = ("x-amz-server-side", "x-amz-acl", "x-amz-request-payer", "x-amz-expected")
        return (
            method,
            path,
            {name.lower(): headers[name] for name in headers if name.lower().startswith(wanted)},
        )

    sent = [essence(*request) for request in proxy.requests]
    assert sent[:2] == sent[2:]
    assert len(sent[0][2]) > len(extra)


def test_extra_headers_are_signed_and_stored(s3_url, minio):
    extra = {"Metadata": {"team": "vision"}, "StorageClass": "REDUCED_REDUNDANCY"}
    put(open_backend(s3_url, {"s3_additional_kwargs": extra}), "data", DATA)
    stored = minio.client.head_object(Bucket=s3_url.split("/")[2], Key="run/data")
    assert {name: stored[name] for name in extra} == extra


@pytest.mark.parametrize("way", ["ChecksumAlgorithm", "payload_signing_enabled", "Object Lock"])
def test_uploads_carry_a_digest_on_demand(s3_url, proxy, way):
    def lacks_digest(exchange):
        if way == "payload_signing_enabled":
            return exchange.headers["X-Amz-Content-SHA256"] == "UNSIGNED-PAYLOAD"
        return exchange.headers["Content-Length"] != "0" and "Content-MD5" not in exchange.headers

    options = {
        "ChecksumAlgorithm": {"s3_additional_kwargs": {"ChecksumAlgorithm": "CRC32"}},
        "payload_signing_enabled": {"config_kwargs": {"s3": {"payload_signing_enabled": True}}},
    }
    demand = error(400, "InvalidRequest", "Content-MD5 OR x-amz-checksum- HTTP header is required")
    rule = proxy.inject(demand, method="PUT", where=lacks_digest)
    backend = open_backend(s3_url, options.get(way))
    round_trip(backend)
    backend.multipart_above = backend.part_size = 5 << 20
    put(backend, "big", DATA * 2)
    assert backend.get("big", 1 << 30) == DATA * 2
    assert rule.hits == (way == "Object Lock")


@pytest.mark.parametrize("first", ["list", "write"])
def test_it_follows_a_bucket_to_its_region(s3_url, proxy, first):
    moved = error(301, "PermanentRedirect", headers={"x-amz-bucket-region": "eu-west-1"})
    rule = proxy.inject(
        moved, where=lambda exchange: "/eu-west-1/s3/" not in exchange.headers["Authorization"]
    )
    backend = open_backend(s3_url)
    if first == "list":
        backend.list()
    round_trip(backend)
    assert rule.hits == 1


@pytest.mark.parametrize(
    "moved",
    [error(301, "PermanentRedirect"), error(400, "IllegalLocationConstraintException")],
    ids=["301", "opt-in region"],
)
def test_it_asks_for_the_region_that_a_redirect_does_not_name(s3_url, proxy, moved):
    proxy.inject(reply(403, headers={"x-amz-bucket-region": "af-south-1"}), method="HEAD")
    rule = proxy.inject(moved, where=lambda exchange: "/af-south-1/" not in exchange.headers["Authorization"])
    round_trip(open_backend(s3_url))
    assert rule.hits == 1


def test_a_redirect_to_nowhere_is_an_error(s3_url, proxy):
    proxy.inject(reply(302))
    with pytest.raises(StorageError, match=r"HTTP 302.*Check the endpoint"):
        open_backend(s3_url).list()
    assert [method for method, _, _ in proxy.requests] == ["GET", "HEAD"]


@pytest.fixture
def express(proxy):
    """The URL of a directory bucket. Only its session is served."""
    session = (
        b"<CreateSessionResult><Credentials><AccessKeyId>express</AccessKeyId><SecretAccessKey>s</SecretAccessKey>"
        b"<SessionToken>t</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration></Credentials>"
        b"</CreateSessionResult>"
    )
    proxy.inject(reply(200, session), where=lambda exchange: exchange.path.endswith("?session"))
    return "s3://fast--use1-az4--x-s3/run"


def test_an_express_bucket_gets_a_crc_and_no_md5(express, proxy):
    proxy.inject(error(501, "NotImplemented"), where=lambda exchange: "Content-MD5" in exchange.headers)
    proxy.inject(error(404, "NoSuchKey"), times=1, method="GET")
    proxy.inject(reply(200, headers={"ETag": '"e"'}), times=2, method="PUT")
    proxy.inject(error(412, "PreconditionFailed"))
    backend = open_backend(express, {"s3_additional_kwargs": {"ChecksumAlgorithm": "CRC32"}})
    put(backend, "data", DATA)
    assert backend.create("commit", b"x")
    crcs = [base64.b64encode(zlib.crc32(data).to_bytes(4)).decode() for data in (DATA, b"x", b"x")]
    assert [sent["x-amz-checksum-crc32"] for method, _, sent in proxy.requests if method == "PUT"] == crcs


def test_an_express_bucket_is_asked_for_the_uploads_of_a_folder(express, proxy):
    listing = (
        b"<ListBucketResult><Contents><Key>run/a/.ckptio-uploading.big</Key></Contents></ListBucketResult>"
    )
    entries = "".join(
        f"<Upload><Key>run/a/{name}</Key><UploadId>1</UploadId></Upload>" for name in ("big", "b/c")
    )
    uploads = f"<ListMultipartUploadsResult>{entries}</ListMultipartUploadsResult>".encode()
    proxy.inject(reply(200, listing), where=lambda exchange: "list-type" in exchange.path)
    proxy.inject(reply(200, uploads), where=lambda exchange: exchange.path.endswith("prefix=run%2Fa%2F"))
    proxy.inject(reply(204), method="DELETE")
    open_backend(express).delete_folder("a")
    deleted = [path.partition("/run/")[2] for method, path, _ in proxy.requests if method == "DELETE"]
    assert deleted == ["a/big?uploadId=1", "a/.ckptio-uploading.big"]


def test_an_express_bucket_is_signed_with_its_session(express, proxy):
    proxy.inject(reply(200, b"x"))
    assert open_backend(express).get("data", 9) == b"x"
    headers = proxy.requests[-1][2]
    assert "Credential=express/" in headers["Authorization"]
    assert headers["x-amz-s3session-token"] == "t"


def test_anonymous_access(s3_url, minio, proxy, real):
    put(open_backend(s3_url), "data", b"public")
    backend = open_backend(s3_url, {"anon": True})
    with pytest.raises(StorageError, match="AccessDenied"):
        backend.list()
    bucket = s3_url.split("/")[2]
    places = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
    allow = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": ["s3:GetObject", "s3:ListBucket"],
        "Resource": places,
    }
    minio.client.put_bucket_policy(
        Bucket=bucket, Policy=json.dumps({"Version": "2012-10-17", "Statement": [allow]})
    )
    assert (names(backend), backend.get("data", 9)) == (["data"], b"public")
    assert "Authorization" not in proxy.requests[-1][2]


def test_expired_credentials_are_read_again(s3_url, proxy, no_keys, temporary_keys, tmp_path, monkeypatch):
    def store(keys):
        (tmp_path / "credentials").write_text(
            "[default]\naws_access_key_id={AccessKeyId}\naws_secret_access_key={SecretAccessKey}\n"
            "aws_session_token={SessionToken}\n".format(**keys)
        )

    old, new = temporary_keys
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    store(old)
    backend = open_backend(s3_url, timeout=30)
    round_trip(backend)

    def expired(exchange):
        store(new)
        error(400, "ExpiredToken")(exchange)

    rule = proxy.inject(
        expired, where=lambda exchange: old["AccessKeyId"] in exchange.headers["Authorization"]
    )
    round_trip(backend)
    assert rule.hits == 1


def test_credentials_are_refreshed_before_they_expire(
    s3_url, proxy, no_keys, temporary_keys, tmp_path, monkeypatch
):
    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path}/keys\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    backend = open_backend(s3_url)
    soon = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
    for keys in temporary_keys:
        (tmp_path / "keys").write_text(json.dumps({**keys, "Version": 1, "Expiration": soon}))
        put(backend, "data", b"x")
        assert proxy.requests[-1][2]["X-Amz-Security-Token"] == keys["SessionToken"]


def test_an_upload_waits_for_the_source_of_its_credentials(s3_url, minio, no_keys, tmp_path, monkeypatch):
    """An agent looks its credentials up at its first upload, when every rank of the job does."""
    keys = {"Version": 1, "AccessKeyId": minio.key, "SecretAccessKey": minio.secret}
    (tmp_path / "keys").write_text(json.dumps(keys))
    (tmp_path / "source").write_text(f"cd {tmp_path}; mkdir failed && exit 1; cat keys")
    (tmp_path / "config").write_text(f"[default]\ncredential_process = sh {tmp_path}/source\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    put(open_backend(s3_url), "data", b"x")
    assert (tmp_path / "failed").exists()
    assert minio.keys(s3_url.split("/")[2]) == ["run/data"]


def test_no_secret_reaches_a_url_a_message_or_a_log(s3_url, proxy, temporary_keys, caplog):
    keys = temporary_keys[0]
    options = {"key": keys["AccessKeyId"], "secret": keys["SecretAccessKey"], "token": keys["SessionToken"]}
    caplog.set_level(logging.INFO)
    for name in ("ckptio", "s3fs", "urllib3"):
        caplog.set_level(logging.DEBUG, name)
    # The timeout is only to end the retries. Left to itself, it would also allow each reply just a second.
    patient = {"config_kwargs": {"connect_timeout": 60, "read_timeout": 60}}
    backend = open_backend(s3_url, options | patient, timeout=0.3)
    round_trip(backend)
    proxy.inject(error(500, "InternalError", f"Cannot check {keys['SessionToken']}"))
    with pytest.raises(StorageError, match="Cannot check") as caught:
        put(backend, "data", DATA)
    seen = caplog.text + str(caught.getrepr(style="native")) + str([path for _, path, _ in proxy.requests])
    assert "Trying again" in seen
    for secret in [*options.values(), "Signature="]:
        assert secret not in seen


def test_wrong_keys_fail_at_once(s3_url, proxy, real):
    with pytest.raises(StorageError, match=r"SignatureDoesNotMatch.*Check the credentials"):
        open_backend(s3_url, {"key": "ckptio", "secret": "wrong"}).list()
    assert len(proxy.requests) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"endpoint": "x"}, "no option 'endpoint'. Did you mean endpoint_url"),
        ({"region_name": "x"}, "client_kwargs: {region_name"),
        ({"client_kwargs": "x"}, "must be a mapping"),
        ({"client_kwargs": {"colour": "red"}}, "colour"),
        ({"config_kwargs": {"colour": "red"}}, "colour"),
        ({"endpoint_url": "127.0.0.1:9000"}, "Invalid endpoint"),
        ({"profile": "absent"}, "absent"),
        ({"key": "only-a-key"}, "Partial credentials"),
        ({"client_kwargs": {"verify": "/absent.pem"}}, "CA bundle"),
        ({"s3_additional_kwargs": {"ExpectedBucketOwner": 5}}, "ExpectedBucketOwner"),
        ({"s3_additional_kwargs": {"ServerSideEncription": "AES256"}}, "Did you mean ServerSideEncryption"),
    ],
)
def test_wrong_options(s3_url, options, message):
    with pytest.raises(ConfigError, match=message):
        open_backend(s3_url, options).list()


def test_a_console_folder_is_no_file(s3_url, minio):
    minio.client.put_object(Bucket=s3_url.split("/")[2], Key="run/", Body=b"")
    assert open_backend(s3_url).list() == []


def test_over_a_thousand_keys_on_a_few_connections(s3_url):
    backend = open_backend(s3_url)
    paths = sorted(f"{number}+" for number in range(1010))
    put(backend, paths[0], b"x")
    before = psutil.Process().num_fds()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda path: put(backend, path, b"x"), paths))
        assert set(pool.map(lambda path: backend.get(path, 9), paths[:100])) == {b"x"}
    assert psutil.Process().num_fds() <= before + 8
    assert names(backend) == paths
    backend.delete(paths)
    assert backend.list() == []


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_file_over_5_gib(s3_url, minio):
    block, count = 4 << 20, 1290
    buffer = bytearray((DATA * 2)[:block])

    def chunks():
        for number in range(count):
            buffer[:8] = number.to_bytes(8, sys.byteorder)
            yield memoryview(buffer)

    backend = open_backend(s3_url)
    memory = psutil.Process().memory_info().rss
    backend.write("big", block * count, chunks)
    with backend.open("big", 0, 1 << 40) as stream:
        assert all(bytes(stream.take(block)) == bytes(chunk) for chunk in chunks())
        assert not stream.take(1)
    assert psutil.Process().memory_info().rss - memory < 200 << 20
    assert minio.keys(s3_url.split("/")[2]) == ["run/big"]
    backend.delete(["big"])
