"""One suite, every backend."""

import sys
import tomllib
import uuid

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from ckptio.backends.registry import ENTRY_POINTS
from ckptio.backends.testing import BackendSuite
from tests.backends import vault
from tests.support.manual import blocks

PAGE = "docs/backends.md"


class TestPosix(BackendSuite):
    @pytest.fixture
    def url(self, tmp_path):
        return str(tmp_path / "run")


class TestS3(BackendSuite):
    @pytest.fixture
    def url(self, s3_url):
        return s3_url


class TestMemory(BackendSuite):
    @pytest.fixture
    def url(self):
        root = f"memory://{uuid.uuid4().hex}"
        yield f"{root}/run"
        if fsspec.filesystem("memory").exists(root):
            fsspec.filesystem("memory").rm(root, recursive=True)


class Disk(LocalFileSystem):
    """A driver with real folders and a rename, as SFTP and SMB have."""

    protocol = "disk"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("disk://"))


class TestGenericWithFolders(BackendSuite):
    exclusive_create = False

    @pytest.fixture
    def url(self, tmp_path):
        fsspec.register_implementation("disk", Disk, clobber=True)
        return f"disk://{tmp_path}/run"


class TestGenericObjectStore(BackendSuite):
    """s3fs under another name, standing in for gcsfs and adlfs."""

    @pytest.fixture
    def url(self, bucket_url):
        return bucket_url


def _suite_of_the_manual():
    names = {"__name__": __name__}
    (source,) = blocks(PAGE, "python")
    exec(source, names)
    return names["TestVault"]


class TestEntryPoint(_suite_of_the_manual()):
    """The manual's example, on a package with the manual's entry point."""

    @pytest.fixture(autouse=True)
    def package(self, install_backend, monkeypatch):
        groups = tomllib.loads(blocks(PAGE, "toml")[0])["project"]["entry-points"]
        ((scheme, target),) = groups[ENTRY_POINTS].items()
        monkeypatch.setitem(sys.modules, target.partition(":")[0], vault)
        install_backend(scheme, target)
