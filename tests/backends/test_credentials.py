"""Credentials that are refused, renewed, or late."""

import errno
import json
import logging
import os
import traceback

import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import ckptio
from ckptio.backends import open_backend
from ckptio.backends.s3 import client
from ckptio.backends.testing import names, put
from ckptio.errors import AccessDeniedError, StorageError
from harness.proxy import Proxy, error, reply
from harness.ranks import free_port
from tests.backends.minio_users import User, add_user, remove_user

SECRET = "Hunter2xZq7Wombat"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(client, "FIRST_CONTACT", 0.1)


@pytest.fixture(params=["environment", "file"])
def use(request, real, no_keys, tmp_path, monkeypatch):
    """Puts a user's keys where the script's are."""
    file = tmp_path / "credentials"
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))

    def use(user):
        if request.param == "environment":
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", user.key)
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", user.secret)
        else:
            new = file.with_suffix(".new")
            new.write_text(f"[default]\naws_access_key_id={user.key}\naws_secret_access_key={user.secret}\n")
            new.replace(file)

    return use


def set_process(script, folder, monkeypatch):
    (folder / "source").write_text(f"cd {folder}; {script}")
    (folder / "config").write_text(f"[default]\ncredential_process = sh {folder}/source\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(folder / "config"))


def as_json(key, secret):
    keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret, "Token": ""}
    return json.dumps({**keys, "Expiration": "2999-01-01T00:00:00Z"})


@pytest.mark.parametrize("background", [False, True], ids=["blocking", "agent"])
def test_a_job_goes_on_with_renewed_keys(s3_url, minio, use, caplog, background):
    caplog.set_level(logging.DEBUG, "ckptio")
    old, new = add_user(minio), add_user(minio)
    use(old)
    with ckptio.Checkpointer(
        s3_url, {"w": torch.ones(9)}, background=background, keep_last=1
    ) as checkpointer:
        checkpointer.save(1).result()
        use(new)
        remove_user(minio, old)
        checkpointer.save(2).result()
    assert [info.step for info in ckptio.list_checkpoints(s3_url)] == [2]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert old.secret not in caplog.text and new.secret not in caplog.text


def test_new_keys_are_used_while_the_old_ones_work_but_only_if_they_work_too(s3_url, minio, proxy, use):
    def key_of_a_write():
        put(backend, "file", b"x")
        return proxy.requests[-1][2]["Authorization"].partition("Credential=")[2].partition("/")[0]

    backend = open_backend(s3_url)
    for user in (add_user(minio), add_user(minio)):
        use(user)
        assert key_of_a_write() == user.key
    for useless in (User("for-another-store", SECRET), User("half-written", ""), User("", "")):
        use(useless)
        assert [key_of_a_write(), key_of_a_write()] == [user.key] * 2


def test_new_keys_do_not_bring_a_new_endpoint(s3_url, minio, use, monkeypatch):
    backend = open_backend(s3_url)
    use(add_user(minio))
    put(backend, "first", b"x")
    with Proxy(minio.port) as elsewhere:
        monkeypatch.setenv("AWS_ENDPOINT_URL", elsewhere.endpoint)
        use(add_user(minio))
        assert names(backend) == ["first"] and not elsewhere.requests


def test_refused_keys_are_asked_for_again(s3_url, minio, real, no_keys, tmp_path, monkeypatch):
    """Nothing shows that a process would hand out other keys by now. At first it fails, too."""
    old, new = add_user(minio), add_user(minio)
    set_process("rmdir fail 2>/dev/null && exit 1; cat keys", tmp_path, monkeypatch)
    (tmp_path / "keys").write_text(as_json(*old))
    backend = open_backend(s3_url)
    put(backend, "first", b"x")
    (tmp_path / "keys").write_text(as_json(*new))
    (tmp_path / "fail").mkdir()
    remove_user(minio, old)
    assert names(backend) == ["first"]
    remove_user(minio, new)
    with pytest.raises(AccessDeniedError, match="InvalidAccessKeyId"):
        backend.list()


@pytest.mark.parametrize("failure", ["exit 1", "echo nonsense && exit", "echo {} && exit"])
def test_a_process_that_fails_once_at_the_start(s3_url, minio, no_keys, tmp_path, monkeypatch, failure):
    (tmp_path / "keys").write_text(as_json(minio.key, minio.secret))
    set_process(f"mkdir failed && {failure}; cat keys", tmp_path, monkeypatch)
    with ckptio.Checkpointer(s3_url, {"w": torch.ones(9)}, background=False) as checkpointer:
        assert checkpointer.save(1).result().step == 1
    assert (tmp_path / "failed").exists()


@pytest.fixture
def container(no_keys, monkeypatch):
    """Stands for the endpoint from which a container gets its credentials."""
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    with Proxy(free_port()) as endpoint:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{endpoint.endpoint}/keys")
        yield endpoint


def test_a_container_endpoint_that_fails_at_the_start(s3_url, minio, container):
    rule = container.inject(reply(500), times=4)  # botocore itself tries three times.
    container.inject(reply(200, as_json(minio.key, minio.secret).encode()))
    assert open_backend(s3_url).list() == [] and rule.hits == 4


@pytest.mark.parametrize("source", ["process", "container"])
def test_a_source_that_keeps_failing_is_not_quoted(
    s3_url, no_keys, request, tmp_path, monkeypatch, caplog, source
):
    monkeypatch.setattr(client, "FIRST_LOOKUP", 0.1)
    caplog.set_level(logging.DEBUG)
    if source == "process":
        set_process(f"echo {SECRET} >&2; exit 1", tmp_path, monkeypatch)
    else:
        request.getfixturevalue("container").inject(reply(200, as_json("key", SECRET).encode()[:-1]))
    with pytest.raises(StorageError, match=r"source of the credentials .* has failed") as caught:
        open_backend(s3_url).list()
    assert type(caught.value) is StorageError
    assert SECRET not in caplog.text + "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("scheme", ["s3", "bucket"])
@pytest.mark.parametrize("problem", ["wrong key", "read only", "no keys", "no bucket"])
def test_a_store_that_refuses_is_no_outage(s3_url, bucket_url, minio, real, request, scheme, problem):
    url, options = s3_url.replace("s3", scheme, 1), {}
    if problem == "no keys":
        request.getfixturevalue("no_keys")
    elif problem == "no bucket":
        url = f"{scheme}://absent-bucket/run"
    else:
        options = (add_user(minio, "readonly") if problem == "read only" else User("wrong", SECRET))._asdict()
    with pytest.raises(AccessDeniedError):
        put(open_backend(url, options), "file", b"x")


@pytest.mark.parametrize(
    ("fault", "expected"),
    [(error(400, "ExpiredToken"), AccessDeniedError), (error(503, "SlowDown"), StorageError)],
)
def test_what_is_raised_once_the_retries_are_over(s3_url, proxy, fault, expected):
    proxy.inject(fault)
    with pytest.raises(StorageError) as caught:
        open_backend(s3_url, {"config_kwargs": {"read_timeout": 60}}, timeout=0.1).list()
    assert type(caught.value) is expected


@pytest.mark.parametrize("scheme", ["file", "memory"])
@pytest.mark.parametrize("name", ["EACCES", "EPERM", "EROFS", "ENOSPC", "EDQUOT"])
def test_a_file_system_that_refuses_is_told_from_one_that_is_full(tmp_path, monkeypatch, scheme, name):
    def refuse(*_, **__):
        raise OSError(getattr(errno, name), name)

    backend = open_backend(f"{scheme}://{tmp_path}")
    with monkeypatch.context() as patch, pytest.raises(StorageError, match=name) as caught:
        patch.setattr(os if scheme == "file" else MemoryFileSystem, "open", refuse)
        put(backend, "file", b"x")
    assert type(caught.value) is (StorageError if name in ("ENOSPC", "EDQUOT") else AccessDeniedError)
