"""A process exits with its own status, whatever its links are doing."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.distributed.exiting_ranks import STATUS
from tests.distributed.links import PATIENCE

SLOW = [
    pytest.param(name, marks=pytest.mark.slow) for name in ("stopped_peer", "forked_child", "uninterruptible")
]


@pytest.mark.parametrize("scenario", ["busy", *SLOW])
def test_an_exit_is_clean(scenario, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-W", "ignore", "-m", "tests.distributed.exiting_ranks", scenario]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=PATIENCE
    )
    assert result.stdout.split() == [str(STATUS)] * 2, result.stderr
    assert "Traceback" not in result.stderr and "terminate" not in result.stderr
