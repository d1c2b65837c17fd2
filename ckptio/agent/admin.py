"""The admin client: requests to the agents of other jobs on this host, which may have outlived their trainers."""

import os
import time
from collections.abc import Collection
from contextlib import closing, suppress

from ckptio.agent import protocol
from ckptio.agent.buffers import mapped
from ckptio.format.names import Attempt
from ckptio.tiers.parts import MemoryCopy, PartCopy

_TIMEOUT = 5


def _ask(address: str, message: protocol.Message, timeout: float) -> protocol.Message | None:
    """Send one request, and return the answer. An agent may exit at any moment: then `None`."""
    with suppress(OSError), closing(protocol.Connection.to(address, timeout)) as connection:
        connection.send(message)
        return connection.receive()[0]
    return None


def inquire(address: str, timeout: float = _TIMEOUT, settle: bool = False) -> protocol.Status | None:
    """An agent's status, or `None` if it does not answer.

    With `settle`, this waits until the agent has committed what it can of a dead job's saves.
    """
    answer = _ask(address, protocol.Inquire(settle), timeout)
    return answer if isinstance(answer, protocol.Status) else None


def await_rescue(address: str, patience: float, timeout: float) -> protocol.Status | None:
    """An agent's status, once its ranks have gone and its rescue has done what it can.

    Gives `None` after `patience` seconds in which the rescue has not moved on, or after `timeout` in all.
    """
    deadline = time.monotonic() + timeout
    with suppress(OSError), closing(protocol.Connection.to(address, min(patience, timeout))) as connection:
        connection.send(protocol.AwaitRescue())
        while time.monotonic() < deadline:
            answer, _ = connection.receive()
            if isinstance(answer, protocol.Status):
                return answer
    return None


class AgentLease:
    """The parts in an agent's memory, mapped into this process.

    While the lease lasts, a dead job's agent neither rescues nor exits. If this process dies, it takes both up again.
    """

    def __init__(self, address: str, job: str, timeout: float) -> None:
        """`job` is the asker's. Raises `OSError` if the agent has gone, or serves another job that lives."""
        self.address = address
        self.copies: list[PartCopy] = []
        self._connection = protocol.Connection.to(address, timeout)
        try:
            self._connection.send(protocol.Borrow(job))
            while copy := self._receive_copy():
                self.copies.append(copy)
        except BaseException:
            self.close()
            raise

    def _receive_copy(self) -> PartCopy | None:
        while True:
            message, fds = self._connection.receive()
            if isinstance(message, protocol.Status):
                return None
            if isinstance(message, protocol.Lent):
                try:
                    return MemoryCopy(message.summary, message.record, mapped(fds[0], message.summary.size))
                finally:
                    os.close(fds[0])

    def narrow(self, attempts: Collection[Attempt]) -> None:
        """Free the memory of all other saves, here and in the agent."""
        self.copies = [copy for copy in self.copies if copy.summary.attempt in attempts]
        with suppress(OSError):
            self._connection.send(protocol.Narrow([copy.summary.attempt.number for copy in self.copies]))

    def close(self) -> None:
        self.copies = []
        self._connection.close()


def dismiss(address: str) -> None:
    """Have a dead job's agent exit: at once if it is leased, or else after its rescue. A living job's ignores it."""
    _ask(address, protocol.Dismiss(), _TIMEOUT)
