"""One suite, every backend."""

import sys
import uuid

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from ckptio.backends.testing import BackendSuite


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


class TestEntryPoint(BackendSuite):
    @pytest.fixture
    def url(self, tmp_path, install_backend):
        install_backend("vault", "tests.backends.vault:VaultBackend")
        yield f"vault://{tmp_path}/run"
        assert "tests.backends.vault" in sys.modules
