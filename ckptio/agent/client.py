"""A rank's connection to its node's agent. The node's first rank also decides when the agent starts and ends."""

import os
import select
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple, TypeVar

from ckptio import errors
from ckptio.agent import protocol
from ckptio.agent.spawn import spawn_agent
from ckptio.errors import ConfigError, CoordinationError, StorageError
from ckptio.log import log
from ckptio.store.write.manifests import Published
from ckptio.threads import start_thread

_PATIENCE_AT_THE_END = 10.0

_Answer = TypeVar("_Answer", protocol.Written, protocol.Sealed, protocol.Kept)


def grace_period() -> float:
    """How long an agent keeps a dead job's snapshots for a restart."""
    text = os.environ.get("CKPTIO_GRACE_SECONDS", "300")
    with suppress(ValueError):
        if 0 <= float(text) <= 1e8:
            return float(text)
    raise ConfigError(f"CKPTIO_GRACE_SECONDS should be a number of seconds, not {text!r}.")


class AgentEvents(NamedTuple):
    """What the client's listener thread calls."""

    on_loss: Callable[[str], None]
    """Another rank of the node has died."""
    on_storage_progress: Callable[[], None]
    on_securing_progress: Callable[[], None]


class AgentClient:
    """A rank's connection to the agent. Any thread may call any method.

    Only the client's own listener thread receives: it files each answer under the lock, and wakes whoever waits.
    """

    def __init__(self, address: str, rank: int, timeout: float, events: AgentEvents) -> None:
        self.address = address
        self._rank = rank
        self._timeout = timeout
        self._events = events

        # The listener sets these under the lock.
        self._changed = threading.Condition()
        self._ready: protocol.Ready | None = None
        self._answers: dict[tuple[type, int, int], protocol.Message] = {}
        """Those about the last saves, by their class, the number of the save, and the rank."""
        self._progressed_at = {True: 0.0, False: 0.0}
        """By `Progress.is_storage`."""
        self._loss: str | None = None
        """Which process of the node died first, as a message."""

        self._environment: dict[bytes, bytes] = {}
        """As the agent has it."""
        self._launcher: threading.Thread | None = None
        self._is_hurried = threading.Event()
        self._leaving = threading.Lock()
        self._has_left = False
        self._process: subprocess.Popen[bytes] | None = None
        """The agent, if this rank started it."""

        self._connection = protocol.Connection.to(address, timeout)
        self._connection.send(protocol.Hello(rank, sorted(os.sched_getaffinity(0))))
        self._listener = start_thread("ckptio-agent", self._listen)

    @classmethod
    def start_agent(
        cls, address: str, setup: protocol.Setup, events: AgentEvents, *, delay: float = 0
    ) -> "AgentClient":
        """Start the node's agent after `delay` seconds, or at `hurry`. This does not wait for it.

        The socket listens before the agent runs, so ranks can connect at once. This rank does so first: the
        agent then always has someone whose death it will notice.
        """
        with ExitStack() as on_failure:
            listener = on_failure.enter_context(protocol.listen_at(address))
            client = cls(address, setup.ranks[0], setup.timeout, events)
            if delay:
                client._launcher = start_thread(
                    "ckptio-launcher", partial(client._launch, listener, setup, delay)
                )
            else:
                client._launch(listener, setup, delay)
            on_failure.pop_all()
        return client

    def _launch(self, listener: socket.socket, setup: protocol.Setup, delay: float) -> None:
        """If the agent cannot be started, closing the socket tells all its ranks."""
        self._is_hurried.wait(delay)
        with listener:
            if self._has_left:
                return
            setup.listener = listener.fileno()
            self._environment = dict(os.environb)
            try:
                self._process = spawn_agent(setup)
            except OSError as error:
                self._note_loss(
                    f"The agent on {socket.gethostname()} could not be started: {error.strerror}."
                )

    def hurry(self) -> None:
        """Start the agent now, if this rank has put that off."""
        self._is_hurried.set()

    def _await_launch(self) -> None:
        self.hurry()
        if self._launcher:
            self._launcher.join()

    def problem(self) -> str | None:
        """Wait for the agent to start. Says why it cannot serve, if it cannot."""
        self.hurry()
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._loss, self._timeout)
            if not self._ready:
                return self._loss or f"The agent on {socket.gethostname()} did not start."
            return self._ready.problem or self._loss

    def send(self, message: protocol.Message, fds: Sequence[int] = ()) -> None:
        """Send a message, with descriptors if it has any. Raises `CoordinationError` if the agent has died."""
        try:
            self._connection.send(message, fds)
        except OSError as error:  # After half a message, the connection is of no more use.
            self._note_loss(self._agent_hangs() if isinstance(error, TimeoutError) else self._agent_died())
            raise CoordinationError(self._loss) from error

    def share_environment(self) -> None:
        """If this rank has started the agent, pass on the variables that have changed since. They may be keys."""
        if not self._process or (now := dict(os.environb)) == self._environment:
            return
        names = {name for name, _ in now.items() ^ self._environment.items()}
        self._environment = now
        self.send(protocol.Environment({name: now.get(name) for name in names}))

    def written(self, number: int) -> Published:
        """Wait until the node's part of a save is durable, or raise the error that it failed with."""
        written = self._await(protocol.Written, number, self._rank)
        if written.error:
            raise errors.rebuild(*written.error)
        assert written.manifest is not None
        return written.manifest

    def sealed(self, number: int) -> protocol.Sealed:
        """Wait for the first answer to `Seal`."""
        return self._await(protocol.Sealed, number, self._rank)

    def kept(self, number: int, rank: int) -> None:
        """Wait until a rank's part is in every tier of this node, or raise the error that kept it out."""
        if error := self._await(protocol.Kept, number, rank).error:
            raise errors.rebuild(*error)

    def _await(self, kind: type[_Answer], number: int, rank: int) -> _Answer:
        """Wait for an answer, for as long as the agent's work on it moves on."""
        is_storage = kind is protocol.Written
        started = time.monotonic()
        with self._changed:
            self._forget_answers_before(number, is_storage=is_storage)
            while True:
                answer = self._answers.get((kind, number, rank))
                if isinstance(answer, kind):
                    return answer
                kept = self._answers.get((protocol.Kept, number, rank))
                if kind is protocol.Sealed and isinstance(kept, protocol.Kept) and kept.error:
                    raise errors.rebuild(*kept.error)
                if self._loss:
                    raise CoordinationError(self._loss)
                # The agent's own deadline gives the better message, so it gets a moment longer.
                deadline = max(started, self._progressed_at[is_storage]) + self._timeout + 3
                if time.monotonic() > deadline:
                    raise StorageError(self._note_loss(self._agent_hangs()))
                self._changed.wait(deadline - time.monotonic())

    def _forget_answers_before(self, number: int, *, is_storage: bool) -> None:
        """Saves are written in their order, and so are they secured. A failed one's answers are never collected."""
        for key in list(self._answers):
            kind, its_number, _ = key
            if its_number < number and (kind is protocol.Written) == is_storage:
                del self._answers[key]

    def kill_agent(self, reason: str) -> None:
        """End the agent that this rank has started, if any, without a rescue. Its saves fail with `reason`."""
        self._note_loss(reason)
        self._has_left = True
        self._await_launch()
        if self._process:
            self._process.kill()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_PATIENCE_AT_THE_END)

    def leave(self, finished: bool) -> None:
        """Disconnect, once. After a finished run the agent exits, and the rank that started it waits for that."""
        with self._leaving:
            if self._connection.socket.fileno() != -1:
                self._leave(finished)

    def _leave(self, finished: bool) -> None:
        self._has_left = True
        self._await_launch()
        patience = min(self._timeout, _PATIENCE_AT_THE_END)
        process = self._process
        if process and not self._ready:
            process.kill()  # It has been given nothing yet.
        with suppress(OSError):
            self._connection.send(protocol.Bye(finished))
        if self._ready:
            self._listener.join(patience)  # It ends when the agent has read everything and hangs up.
        self._connection.close()
        self._listener.join()
        if process and (finished or not self._ready):
            with suppress(subprocess.TimeoutExpired):
                process.wait(patience)
        if process and process.returncode is None:
            start_thread("ckptio-reaper", process.wait)  # The agent stays for a restart. Leave no zombie.

    def _listen(self) -> None:
        """The listener thread. It polls, since the socket's timeout is not meant for the quiet between saves."""
        poller = select.poll()
        poller.register(self._connection.socket, select.POLLIN)
        try:
            while poller.poll():
                message, _ = self._connection.receive()
                self._pass_on(message)
                with self._changed:
                    self._file(message)
                    self._changed.notify_all()
        except OSError:
            if self._has_left:
                self._note_loss("The job has ended, and left its saves to the agents.")
                return
            self._note_loss(self._agent_died())
            if self._ready:
                log.warning("%s", self._agent_died())

    def _pass_on(self, message: protocol.Message) -> None:
        match message:
            case protocol.Lost(rank):
                self._events.on_loss(self._note_loss(f"Rank {rank} on {socket.gethostname()} has died."))
            case protocol.Progress(is_storage=True):
                self._events.on_storage_progress()
            case protocol.Progress(is_storage=False):
                self._events.on_securing_progress()

    def _file(self, message: protocol.Message) -> None:
        match message:
            case protocol.Ready():
                self._ready = message
            case protocol.Progress(is_storage):
                self._progressed_at[is_storage] = time.monotonic()
            case protocol.Written(number):
                self._answers.setdefault((protocol.Written, number, self._rank), message)
            case protocol.Sealed(number, rank) | protocol.Kept(number, rank):
                self._answers[type(message), number, rank] = message

    def _agent_died(self) -> str:
        return (
            f"The agent of rank {self._rank} on {socket.gethostname()} has died. The kernel may have killed it "
            "for lack of memory."
        )

    def _agent_hangs(self) -> str:
        return (
            f"The agent of rank {self._rank} on {socket.gethostname()} made no progress for {self._timeout:g} s, "
            "and does not say why."
        )

    def _note_loss(self, reason: str) -> str:
        """Wake whoever waits for the agent, and return `reason`."""
        with self._changed:
            self._loss = self._loss or reason
            self._changed.notify_all()
        return reason
