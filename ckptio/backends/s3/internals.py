"""The names that the S3 backend uses, though s3fs, botocore, aiobotocore and urllib3 do not promise them."""

from importlib import import_module

_IMPORTED = (
    "aiobotocore.session.AioSession",
    "botocore.xform_name",
    "botocore.awsrequest.AWSHTTPConnection",
    "botocore.awsrequest.AWSHTTPConnectionPool",
    "botocore.awsrequest.AWSHTTPSConnection",
    "botocore.awsrequest.AWSHTTPSConnectionPool",
    "botocore.awsrequest.AWSPreparedRequest",
    "botocore.awsrequest.AWSRequest",
    "botocore.httpsession.URLLib3Session",
    "botocore.loaders.create_loader",
    "botocore.utils.get_environ_proxies",
    "s3fs.S3FileSystem",
)
_OF_A_FILE_SYSTEM = (
    *("cache_regions", "client_kwargs", "config_kwargs", "kwargs", "loop", "req_kw"),
    *("s3_additional_kwargs", "session", "set_session", "split_path"),
)


class MissingName(Exception):
    """A library has changed, and the S3 backend cannot work with it. The argument is the name."""


def check_imports() -> None:
    """Raise `MissingName` unless the libraries have every name that the backend imports."""
    for name in _IMPORTED:
        module, _, attribute = name.rpartition(".")
        try:
            getattr(import_module(module), attribute)
        except (ImportError, AttributeError):
            raise MissingName(name) from None
    # The standard library's response under urllib3's, which reads straight into the caller's memory.
    if not hasattr(import_module("urllib3").HTTPResponse(), "_fp"):
        raise MissingName("urllib3.HTTPResponse._fp")
    if not hasattr(import_module("botocore.httpsession").URLLib3Session(), "_pool_classes_by_scheme"):
        raise MissingName("botocore.httpsession.URLLib3Session._pool_classes_by_scheme")


def check_file_system(fs: object) -> None:
    """Raise `MissingName` unless an `S3FileSystem` has every attribute that the signer uses."""
    for attribute in _OF_A_FILE_SYSTEM:
        if not hasattr(fs, attribute):
            raise MissingName(f"s3fs.S3FileSystem.{attribute}")
