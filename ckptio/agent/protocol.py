"""What ranks and the agent say to each other, over a Unix socket that only their user can use.

A connection is either a rank's, which starts with `Hello` and lasts, or an admin client's, with one request.

| A rank sends | The agent sends |
|---|---|
| `Hello` | `Ready` |
| For each save: `Reuse`, `Handover`, and `Advance` while it is still copying | `Written`, unless it is a snapshot |
| `Persist`, for a snapshot | `Written` |
| `Seal`, to secure a save | `Sealed`, and then `Kept` |
| `Reuse` and `Replica`, for another node's part | `Kept` |
| `Done` or `Drop`, when a save has ended; `Forget`, to go back | |
| `Environment`, if that has changed | `Progress`, while its work moves on |
| `Bye` | `Lost` to the others, if a rank goes without it |

| An admin client sends | The agent answers |
|---|---|
| `Inquire` | `Status` |
| `AwaitRescue` | `Progress` now and then, and at last `Status` |
| `Borrow`, and later perhaps `Narrow` | A `Lent` for each part, and then `Status` |
| `Dismiss` | |

A restarted job may meet the agent of an older release. So `Inquire`, `Status` and `Dismiss` keep their names and
fields. An agent hangs up on a request that it does not understand.
"""

import os
import socket
import struct
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct, msgpack

from ckptio.backends.fsspec_settings import FsspecSettings
from ckptio.format.records import digest
from ckptio.store.write.manifests import Published
from ckptio.tiers.parts import PartRecord, PartSummary


class Setup(Struct):
    """What an agent needs to serve a job. It is sent to its standard input, since it may hold credentials."""

    url: bytes
    storage_options: dict[str, Any]
    fsspec_settings: FsspecSettings | None
    timeout: float
    grace: float
    """Seconds to keep a dead job's buffers for a restart, and to wait for another node's agent."""
    job: str
    node: int
    nodes: int
    ranks: list[int]
    """Those of this node."""
    local_dir: bytes | None = None
    marked_job: str | None = None
    """The job whose mark the ranks have seen. If that is a dead one, this job leaves its own before that one goes."""
    listener: int = -1
    """The descriptor of the listening socket, which the agent inherits."""


class _AgentMessage(Struct, tag=True):
    """On the wire, a message is tagged with the name of its class."""


class Hello(_AgentMessage):
    """A rank's first message. The answer is `Ready`."""

    rank: int
    cores: list[int] = []
    """Those that it may run on. The agent takes those of all its ranks."""


class Ready(_AgentMessage):
    """The agent has started. `problem` says why it cannot serve. If it finds one later, it sends this again."""

    problem: str | None


class Environment(_AgentMessage):
    """Variables that the rank has changed, such as renewed keys. `None` stands for one that it has deleted."""

    variables: dict[bytes, bytes | None]


class Reuse(_AgentMessage):
    """A buffer for the parts of `rank` is about to be overwritten, or has been given up."""

    rank: int
    slot: int
    gone: bool = False


class Handover(_AgentMessage):
    """A buffer, whose descriptor comes along, holds the rank's part of a save."""

    summary: PartSummary
    record: PartRecord
    slot: int
    size: int
    """Of the buffer."""
    ready: int | None = None
    """If the rank is still copying, how far the buffer is complete."""


class Advance(_AgentMessage):
    """The buffer of a save is complete up to `ready`, or wholly."""

    number: int
    ready: int | None


class Persist(_AgentMessage):
    """Write a snapshot out after all."""

    number: int


class Written(_AgentMessage):
    """The node's manifest is published, or the save has failed."""

    number: int
    manifest: Published | None
    error: tuple[str, str] | None = None
    """As `errors.describe` gives it."""


class Progress(_AgentMessage):
    """The agent's work has moved on: a write to the storage, or else the securing of a save."""

    is_storage: bool


class Seal(_AgentMessage):
    """Seal the rank's part of a save, and write it under `local_dir`."""

    number: int
    acknowledged: int
    """The save that must stay on the disk meanwhile."""


class Sealed(_AgentMessage):
    """What the rank sends to its partner, beside the stream."""

    number: int
    rank: int
    summary: PartSummary
    record: bytes


class Replica(_AgentMessage):
    """A buffer, whose descriptor comes along, holds another node's part. Check it, and keep it like a sealed one."""

    summary: PartSummary
    record: bytes
    slot: int
    size: int
    acknowledged: int


class Kept(_AgentMessage):
    """The part of `rank` is in every tier of this node, unless there is an `error`."""

    number: int
    rank: int
    error: tuple[str, str] | None = None


class Done(_AgentMessage):
    """This save is committed, so none up to it is to be rescued."""

    number: int


class Drop(_AgentMessage):
    """This save has failed. It must never be committed, unless it is to stay as a snapshot."""

    number: int
    error: tuple[str, str]
    stays: bool = False


class Forget(_AgentMessage):
    """The job goes back to a checkpoint, so its saves that are not committed are of no more use."""

    up_to: int
    """The number of the last one. Another rank may have handed over the next by the time that this is read."""


class Lost(_AgentMessage):
    """Another rank of the node has died."""

    rank: int


class Bye(_AgentMessage):
    """A rank leaves. If the run has not `finished`, the agent keeps its buffers for a restart."""

    finished: bool


class Inquire(_AgentMessage):
    """Ask for the `Status`. With `settle`, the answer waits until a dead job's saves have been rescued."""

    settle: bool


class Status(_AgentMessage):
    """What an agent holds, and how it fares."""

    pid: int
    url: str
    job: str
    orphaned: bool
    """Whether its ranks have gone."""
    memory: int
    """The bytes in its buffers."""
    steps: list[int]
    """Those that it holds whole."""
    problem: str | None


class AwaitRescue(_AgentMessage):
    """Ask for the `Status`, once the ranks have gone and the rescue has done what it can."""


class Borrow(_AgentMessage):
    """Ask for the parts of a dead job, or of the asker's own. No rescue runs until the asker hangs up."""

    job: str
    """The asker's."""


class Lent(_AgentMessage):
    """A part, in the buffer whose descriptor comes along."""

    summary: PartSummary
    record: bytes


class Narrow(_AgentMessage):
    """After `Borrow`: free the buffers of all saves but these."""

    numbers: list[int]


class Dismiss(_AgentMessage):
    """A dead job's buffers are no longer wanted."""


Message = (
    Hello | Ready | Environment | Reuse | Handover | Advance | Persist | Written | Progress
    | Seal | Sealed | Replica | Kept | Done | Drop | Forget | Lost | Bye
    | Inquire | Status | AwaitRescue | Borrow | Lent | Narrow | Dismiss
)  # fmt: skip

_LENGTH_BYTES = 8
_SEND_BUFFER = 4 << 20
_DECODER: "msgpack.Decoder[Message]" = msgpack.Decoder(Message)
_ranks_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_in_child() -> None:
    """A forked loader worker must not keep a socket open: the agent takes its closing as the rank's death."""
    for sock in _ranks_sockets:
        sock.close()


os.register_at_fork(after_in_child=_close_in_child)


def listen_at(address: str) -> socket.socket:
    """The socket that a rank makes for its agent."""
    listener = socket.socket(socket.AF_UNIX)
    _ranks_sockets.add(listener)
    try:
        listener.bind(address)
        listener.listen(1024)
    except OSError:
        listener.close()
        raise
    return listener


class Connection:
    """One end of a socket that carries messages, each after its length. Any thread may send; one receives."""

    def __init__(self, sock: socket.socket) -> None:
        _, user, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user != os.geteuid():
            sock.close()
            raise PermissionError("the other end of the socket belongs to another user")
        # Room for a whole `Handover`, so that `save` need not wait for the agent to read it. Linux may give less.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        self.socket = sock
        self._sending = threading.Lock()

    @classmethod
    def to(cls, address: str, timeout: float) -> "Connection":
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.settimeout(timeout)
            sock.connect(address)
        except OSError:
            sock.close()
            raise
        _ranks_sockets.add(sock)
        return cls(sock)

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        data = msgpack.encode(message)
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []
        with self._sending:
            self.socket.sendmsg([len(data).to_bytes(_LENGTH_BYTES)], rights, socket.MSG_NOSIGNAL)
            self.socket.sendall(data, socket.MSG_NOSIGNAL)

    def receive(self) -> tuple[Message, list[int]]:
        """The next message, and its descriptors, which the caller must close.

        Raises `ConnectionError` when the other end has gone.
        """
        head, fds, _, _ = socket.recv_fds(self.socket, _LENGTH_BYTES, maxfds=1)
        try:
            for fd in fds:
                os.set_inheritable(fd, False)
            length = int.from_bytes(head + self._read(_LENGTH_BYTES - len(head)))
            return _DECODER.decode(self._read(length)), fds
        except BaseException:
            for fd in fds:
                os.close(fd)
            raise

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        done = 0
        while done < size:
            if not (count := self.socket.recv_into(memoryview(data)[done:])):
                raise ConnectionResetError("the other end has gone")
            done += count
        return data

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()


def _prefix(url: str | None) -> str:
    return f"ckptio-{os.geteuid()}-" + (f"{digest(os.fsencode(url))}-" if url else "")


def address_of(url: str, job: str, node: int) -> str:
    """Where a job's agent listens on a node. The address is abstract: it has no file to leave behind."""
    return f"\0{_prefix(url)}{job}-{node}"


def addresses(url: str | None = None) -> list[str]:
    """Where this user's agents on this host listen; for one run, or for all."""
    try:
        table = Path("/proc/net/unix").read_bytes()
    except OSError:
        return []
    wanted = f"@{_prefix(url)}".encode()
    return sorted({"\0" + os.fsdecode(word[1:]) for word in table.split() if word.startswith(wanted)})
