import ssl

import fsspec
import pytest
import trustme

from harness.proxy import Proxy


@pytest.fixture
def install_backend(tmp_path, monkeypatch):
    """Install a package that has one entry point."""

    def install(scheme, target):
        package = tmp_path / "site" / "plugin-1.0.dist-info"
        package.mkdir(parents=True)
        (package / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
        (package / "entry_points.txt").write_text(f"[ckptio.backends]\n{scheme} = {target}\n")
        monkeypatch.syspath_prepend(package.parent)

    return install


@pytest.fixture
def bucket_url(s3_url):
    """A URL that reaches MinIO through the generic backend."""
    from s3fs import S3FileSystem

    driver = type("Bucket", (S3FileSystem,), {"protocol": "bucket"})
    fsspec.register_implementation("bucket", driver, clobber=True)
    return s3_url.replace("s3://", "bucket://")


@pytest.fixture
def proxy(minio, s3_url, monkeypatch):
    """Stands between `s3_url` and its server."""
    with Proxy(minio.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture
def real(minio):
    if minio.kind == "moto":
        pytest.skip("moto checks no credentials")


@pytest.fixture
def no_keys(s3_url, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


@pytest.fixture
def https(minio, s3_url, tmp_path, monkeypatch):
    """A TLS endpoint whose private CA is in ca.pem."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    client = authority.issue_cert("client")
    client.private_key_and_cert_chain_pem.write_to_path(tmp_path / "client.pem")
    client.cert_chain_pems[0].write_to_path(tmp_path / "client.crt")
    client.private_key_pem.write_to_path(tmp_path / "client.key")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    with Proxy(minio.port, tls=context) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        proxy.context = context
        yield proxy
