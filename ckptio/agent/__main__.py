"""Start the agent. A rank does this; see `client.start_agent`."""

import os
import signal
import sys

from msgspec import msgpack

from ckptio.agent.protocol import Setup
from ckptio.agent.server import Agent


def main() -> None:
    # A scheduler signals every process of a job. The agent must stay for the save that the signal asks for.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    Agent(msgpack.decode(sys.stdin.buffer.read(), type=Setup)).serve()
    os._exit(0)


if __name__ == "__main__":
    main()
