"""Start an agent's process. Any thread may do so, also while another one forks a loader's workers."""

import os
import subprocess
import sys
import threading

from msgspec import msgpack

from ckptio.agent import signals
from ckptio.agent.buffers import memory_file
from ckptio.agent.protocol import Setup

_no_fork = threading.RLock()
"""`Popen` waits for the end of a pipe. A child that was forked meanwhile would hold that pipe open for its life."""

os.register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_no_fork.release
)


def spawn_agent(setup: Setup) -> "subprocess.Popen[bytes]":
    """The agent reads `setup` from its standard input. That is a file, since a fork could hold a pipe open too."""
    environment = {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    with open(memory_file("ckptio-setup"), "wb") as setup_file:
        setup_file.write(msgpack.encode(setup))
        setup_file.seek(0)
        # With its own session and none of our pipes, it neither dies with the trainer nor holds up whoever reads
        # the trainer's output.
        with _no_fork, signals.blocked(signals.IGNORED_BY_THE_AGENT):
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "ckptio.agent"],
                stdin=setup_file,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[setup.listener],
                start_new_session=True,
                env=environment,
            )
