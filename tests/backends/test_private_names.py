"""A library that drops a name which it never promised costs speed or one storage, and says so."""

import importlib

import fsspec
import pytest
import s3fs
import torch
import urllib3

import ckptio
from ckptio.backends import open_backend


def assert_falls_back(url, caplog, name):
    weights = torch.randn(1000)
    with ckptio.Checkpointer(url, {"w": weights}, background=False) as checkpointer:
        checkpointer.save(1)
    assert torch.equal(ckptio.load(url)["w"], weights)
    assert f"{name}, so S3 is reached through s3fs alone" in caplog.text


@pytest.mark.parametrize(
    "name",
    [
        "botocore.awsrequest.AWSHTTPSConnection",
        "botocore.loaders.create_loader",
        "botocore.utils.get_environ_proxies",
    ],
)
def test_s3_without_a_name_of_botocore(s3_url, monkeypatch, caplog, name):
    module, _, attribute = name.rpartition(".")
    monkeypatch.delattr(importlib.import_module(module), attribute)
    assert_falls_back(s3_url, caplog, name)


def test_s3_without_the_response_under_urllib3s(s3_url, monkeypatch, caplog):
    monkeypatch.setattr(urllib3, "HTTPResponse", object)
    assert_falls_back(s3_url, caplog, "urllib3.HTTPResponse._fp")


@pytest.mark.parametrize("attribute", ["req_kw", "client_kwargs", "s3_additional_kwargs"])
def test_s3_without_an_attribute_of_s3fs(s3_url, monkeypatch, caplog, attribute):
    make = s3fs.S3FileSystem.__init__

    def without(self, **options):
        make(self, **options)
        delattr(self, attribute)

    monkeypatch.setattr(s3fs.S3FileSystem, "__init__", without)
    assert type(open_backend(s3_url)).__name__ == "GenericBackend"
    assert f"no s3fs.S3FileSystem.{attribute}, so S3" in caplog.text


def test_fsspec_without_its_url_parser(monkeypatch, tmp_path):
    monkeypatch.delattr(fsspec.AbstractFileSystem, "_get_kwargs_from_urls")
    with pytest.raises(ckptio.ConfigError, match="has no _get_kwargs_from_urls"):
        open_backend("memory://run")
    assert open_backend(tmp_path).list() == []
