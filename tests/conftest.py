"""What every test gets: no way to a cloud, a run's URL on disk or S3, and no quiet skip under CI or the simulator."""

import os
import re
import socket

import pytest

from ckptio.agent import admin, protocol
from harness.minio import minio_server
from tests import gpusim
from tests.support.exhaustive import pytest_collection_modifyitems, pytest_pycollect_makeitem  # noqa: F401

# No test may reach a cloud, its metadata service or the developer's own credentials. Without the `s3_url`
# fixture, S3 requests go to this port, which is held and refuses every connection.
_CLOSED_PORT = socket.socket()
_CLOSED_PORT.bind(("127.0.0.1", 0))
for _name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
    del os.environ[_name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="unused",
    AWS_SECRET_ACCESS_KEY="unused-secret",
    AWS_ENDPOINT_URL=f"http://127.0.0.1:{_CLOSED_PORT.getsockname()[1]}",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    no_proxy=",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy", os.environ.get("NO_PROXY"))])),
)

_NEEDS_NCCL = "needs a real GPU, for NCCL"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpusim") and not gpusim.is_active():
        pytest.skip("needs simulated GPUs: run `make test-gpusim`")
    if item.get_closest_marker("nccl") and gpusim.is_active():
        pytest.skip(_NEEDS_NCCL)
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.device_count():
            pytest.skip("needs a GPU")


def _fail_a_needless_skip(report):
    """A suite that cannot run must not pass for one that did. CI must have all but a real GPU."""
    if not report.skipped or hasattr(report, "wasxfail"):
        return report
    _, _, reason = report.longrepr
    if gpusim.is_active() and _NEEDS_NCCL not in reason:
        rule = "On the simulator, only a test that is marked `nccl` may skip."
    elif os.environ.get("CI") and not re.search(r"\b(GPUs?|CUDA)\b", reason):
        rule = "With CI set, only a test that needs a GPU may skip."
    else:
        return report
    report.outcome = "failed"
    report.longrepr = f"{reason}\n{rule}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_a_needless_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_a_needless_skip((yield))


@pytest.fixture(scope="session")
def minio():
    """An S3 server for this test process."""
    with minio_server() as server:
        yield server


@pytest.fixture
def s3_url(minio, monkeypatch):
    """A run's URL in a fresh bucket, with the environment set for this process and its children."""
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    return f"s3://{minio.new_bucket()}/run"


@pytest.fixture
def url(tmp_path):
    """A run's folder. Agents that a test's crashes leave behind are dismissed afterwards."""
    path = tmp_path / "run"
    yield path
    for address in protocol.addresses(str(path)):
        admin.dismiss(address)
