import subprocess
import sys
from pathlib import Path

import pytest

from ckptio import ConfigError
from ckptio.backends import open_backend


@pytest.mark.parametrize("name", ["run", "a::b", "a#b", "50%20", "a*", "a?b=c", "run:1", "run [1]", "模型"])
def test_every_spelling_of_a_path_is_the_same_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    path = tmp_path / name
    spellings = [
        path,
        name,
        f"./{name}/",
        f"~/{name}",
        f"file://{path}",
        f"file:{path}",
        f"FILE://localhost{path}",
    ]
    for number, url in enumerate(spellings):
        backend = open_backend(url)
        assert type(backend).__name__ == "PosixBackend"
        assert backend.url == str(path)
        backend.create(str(number), b"x")
    assert len(list(path.iterdir())) == len(spellings)


@pytest.mark.parametrize(
    ("url", "chosen", "shown"),
    [
        ("s3://bucket", "S3Backend", "s3://bucket"),
        ("S3A://bucket/a#b/", "S3Backend", "s3://bucket/a#b"),
        ("s3://arn:aws:s3:us-east-1:123456789012:accesspoint/team/run", "S3Backend", None),
        ("memory://run/", "GenericBackend", "memory://run"),
        ("ftp://me:hunter2@127.0.0.1:21/runs/a@b", "GenericBackend", "ftp://127.0.0.1:21/runs/a@b"),
        ("ftp://me:hun@ter2@127.0.0.1/run", "GenericBackend", "ftp://127.0.0.1/run"),
        ("dir://run::ftp://me:hunter2@127.0.0.1/all", "GenericBackend", "dir://run::ftp://127.0.0.1/all"),
        ("ftp://me@127.0.0.1/run", "GenericBackend", None),
        ("ftp://127.0.0.1:21/runs/a@b", "GenericBackend", None),
    ],
)
def test_the_scheme_chooses_the_backend(url, chosen, shown):
    backend = open_backend(url)
    assert (type(backend).__name__, backend.url) == (chosen, shown or url)
    assert backend.in_process == url.startswith("memory")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("", "empty"),
        ("  ", "empty"),
        ("file://", "empty"),
        (None, "not NoneType"),
        (b"run", "not bytes"),
        ("a\0b", "NUL"),
        ("run-\ud800", "cannot be written in this locale"),
        ("s3:/bucket/run", "malformed"),
        (Path("gs://bucket/run"), "pathlib"),
        ("s3:bucket/run", "malformed"),
        ("s3//bucket/run", "malformed"),
        (" s3://bucket/run", "malformed"),
        ("://bucket/run", "malformed"),
        ("s3://", "no bucket"),
        ("s3:///run", "no bucket"),
        ("s3://my bucket/run", "bucket's name"),
        ("s3://127.0.0.1:9000/bucket", "endpoint"),
        ("s3://key:hunter2@bucket/run", "credentials"),
        ("s3://key:hunter2/more@bucket/run", "credentials"),
        ("s3://bucket/a//b", "empty"),
        ("s3://bucket/../b", r"'\.\.'"),
        ("memmory://run", "Did you mean memory://"),
        ("xyzzy://key:hunter2@host/run", "No storage goes by xyzzy://"),
        ("memory://", "no folder"),
        ("ftp://127.0.0.1/run?password=hunter2", "ignores the end"),
        ("ftp://me:hunter2@127.0.0.1:port/run", "host or port"),
    ],
)
def test_a_wrong_url_is_refused(url, message):
    with pytest.raises(ConfigError, match=message) as caught:
        open_backend(url)
    assert "hunter2" not in str(caught.value)


def test_a_missing_driver_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "dropboxdrivefs", None)
    with pytest.raises(ConfigError, match=r"not installed.*dropboxdrivefs"):
        open_backend("dropbox://run")


def test_an_entry_point_goes_before_a_built_in_backend(install_backend):
    install_backend("s3", "tests.backends.vault:VaultBackend")
    assert type(open_backend("s3://bucket/run")).__name__ == "VaultBackend"


@pytest.mark.parametrize(
    ("target", "message"), [("absent:B", "cannot be imported"), ("os:sep", "not a subclass")]
)
def test_a_broken_entry_point_is_named(install_backend, target, message):
    install_backend("vault", target)
    with pytest.raises(ConfigError, match=f"{target}.*{message}"):
        open_backend("vault://run")


def test_a_local_path_imports_nothing_slow(tmp_path):
    code = (
        "import sys; from ckptio.backends import open_backend; open_backend(sys.argv[1]).list();"
        "print(*{'fsspec', 'importlib.metadata', 'botocore', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, f"file://{tmp_path}"], text=True) == "\n"
