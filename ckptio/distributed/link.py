"""A connection between two ranks, for bytes that are too many for the store.

    link = Link.connect(world, "replicas", peer, patience=30)
    link.send_message(header)    # The peer: header = link.receive_message()
    link.send(data)              # The peer: link.receive(into)

A link is a gloo group of two. The receiver leads a transfer: it asks for one packet after another, and at last for
none. So gloo is never sent more than a buffer holds, which would abort the process.

When a connection breaks, gloo wakes only the waits for operations that have not begun. So nobody waits for a packet:
the receiver waits for the empty marker that follows it, and the sender for the next request. If it breaks in the
instant in which one of those is on its way, the wait ends only with the link's patience.
"""

import ctypes
import os
import re
import struct
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import numpy
import torch
from fastcrc import crc32

from ckptio.distributed.exit_guard import guarded_from_exit, wake_at_exit
from ckptio.distributed.gloo_group import GlooGroup
from ckptio.distributed.world import World
from ckptio.errors import CoordinationError

LARGEST_MESSAGE = 256 << 20

_SMALLEST_PACKET = 64 << 10
_LARGEST_PACKET = 32 << 20
_PACKETS_PER_PATIENCE = 20
"""A packet should take this small a part of the patience, so that the link outlasts a sudden drop in speed."""
_PACKETS_AHEAD = 2
_LONGEST_WAIT = 1e9

_FRAME_SIZE = 512
"""Requests, and the starts of messages, travel in frames of this size."""
_REQUEST = struct.Struct("<QQQ")
"""The length of the whole transfer, and the start and stop of a packet."""
_MESSAGE_HEAD = struct.Struct("<QI")
"""A message's length and checksum."""
_BYTES_IN_FRAME = _FRAME_SIZE - _MESSAGE_HEAD.size

# With several interfaces, torch picks one by the remainder of the tag. These all get the first.
_PACKET_TAG, _REQUEST_TAG, _MESSAGE_TAG, _UNUSED_TAG = (840 * number for number in range(4))

_Work = Any
"""An operation of gloo. It must be kept until it is done, or the connection is closed."""


class LinkError(CoordinationError):
    """The other rank did not come, has died or has stopped answering, or the link was closed."""


class _AwaitedFrame(NamedTuple):
    frame: bytearray
    work: _Work


class _AwaitedPacket(NamedTuple):
    size: int
    marker: _Work
    others: tuple[_Work, ...]


def _ignore() -> None:
    pass


class Link:
    """One end of a connection. One thread at a time uses it, and any thread may close it.

    Each call raises `LinkError` after `patience` seconds without progress, and the link is then closed. Once a call
    has ended, in whatever way, gloo no longer touches the memory that it was given.
    """

    def __init__(self, group: GlooGroup, rank: int, peer: int, patience: float) -> None:
        self.peer = peer
        self._rank = rank
        self._patience = patience
        self._group: GlooGroup | None = group
        self._place_of_peer = int(peer > rank)
        self._failure: str | None = None
        """Why the link is closed."""
        self._in_use = threading.Lock()
        self._packet_size = _SMALLEST_PACKET
        self._clock = time.monotonic()
        self._awaited_frames: dict[int, _AwaitedFrame] = {}
        self._awaited_packets: deque[_AwaitedPacket] = deque()
        self._sent_packets: deque[tuple[_Work, _Work]] = deque(maxlen=_PACKETS_AHEAD)
        self._marker = torch.empty(0, dtype=torch.uint8, device="cpu")
        _open_links.add(self)
        for tag in (_REQUEST_TAG, _MESSAGE_TAG):
            self._await_frame_early(tag)

    @classmethod
    def connect(
        cls, world: World, name: str, peer: int, patience: float, cancel: threading.Event | None = None
    ) -> "Link":
        """Both ranks call this with the same name, which they use once. Setting `cancel` ends the wait."""
        if peer == world.rank or not 0 <= peer < world.size:
            raise ValueError(f"Rank {world.rank} of {world.size} can have no link to rank {peer}.")
        try:
            with guarded_from_exit():
                group = world.gloo(f"link/{name}", sorted([world.rank, peer]), _timeout(patience), cancel)
                return cls(group, world.rank, peer, patience)
        except RuntimeError as error:
            reason = _reason(error)
        raise LinkError(
            f"Rank {world.rank} could not connect to rank {peer}: {reason}. If that rank is running, set "
            "GLOO_SOCKET_IFNAME to a network interface over which the nodes reach each other."
        )

    def send(self, data: memoryview | bytes, progress: Callable[[], None] = _ignore) -> None:
        """Send `data` to the peer's `receive`, and wait until it has arrived. Each packet calls `progress`."""
        with self._using():
            self._send(_address_of(data), memoryview(data).nbytes, progress)

    def receive(self, into: memoryview, progress: Callable[[], None] = _ignore) -> None:
        """Fill `into` from the peer's `send` of as many bytes. `progress` is called after each packet."""
        if into.readonly:
            raise ValueError("A link cannot receive into read-only memory.")
        with self._using():
            self._receive(_address_of(into), into.nbytes, progress)

    def send_message(self, data: bytes) -> None:
        """Send up to `LARGEST_MESSAGE` bytes. This may wait until the peer calls `receive_message`."""
        if len(data) > LARGEST_MESSAGE:
            raise ValueError(f"A message of {len(data)} bytes is over the limit of {LARGEST_MESSAGE}.")
        with self._using():
            head = _MESSAGE_HEAD.pack(len(data), crc32.iscsi(data))
            self._wait(self._post_frame(head + data[:_BYTES_IN_FRAME], _MESSAGE_TAG))
            if rest := data[_BYTES_IN_FRAME:]:
                self._send(_address_of(rest), len(rest), _ignore)

    def receive_message(self, patience: float | None = None) -> bytes:
        """The peer's next message. `patience`, which may be infinite, replaces the link's until it begins."""
        with self._using():
            frame = self._take_frame(_MESSAGE_TAG, patience)
            length, checksum = _MESSAGE_HEAD.unpack_from(frame)
            if length > LARGEST_MESSAGE:
                raise RuntimeError("a message came damaged")
            message = bytes(frame[_MESSAGE_HEAD.size :][:length])
            if rest := bytearray(length - len(message)):
                self._receive(_address_of(rest), len(rest), _ignore)
                message += rest
            if crc32.iscsi(message) != checksum:
                raise RuntimeError("a message came damaged")
            return message

    def close(self) -> None:
        """End a call in progress here and at the peer, and free the threads and sockets."""
        self._close("it was closed")

    def _send(self, address: int, length: int, progress: Callable[[], None]) -> None:
        while True:
            expected, start, stop = _REQUEST.unpack_from(self._take_frame(_REQUEST_TAG))
            if expected != length or not start <= stop <= min(length, start + _LARGEST_PACKET):
                raise RuntimeError(f"the peer expects {expected} bytes, and {length} were to be sent")
            if start == stop:
                break
            # The peer asks only so far ahead, so the packet that this pushes out of the queue has arrived.
            packet = self._post_send(_tensor_at(address + start, stop - start), _PACKET_TAG)
            self._sent_packets.append((packet, self._post_send(self._marker, _PACKET_TAG)))
            progress()
        self._sent_packets.clear()

    def _receive(self, address: int, length: int, progress: Callable[[], None]) -> None:
        if self._restart_clock() > self._patience:
            self._packet_size = _SMALLEST_PACKET  # The network may have changed since.
        asked = 0
        while asked < length or self._awaited_packets:
            while asked < length and len(self._awaited_packets) < _PACKETS_AHEAD:
                size = min(self._packet_size, length - asked)
                packet = self._post_receive(_tensor_at(address + asked, size), _PACKET_TAG)
                marker = self._post_receive(self._marker, _PACKET_TAG)
                request = self._post_frame(_REQUEST.pack(length, asked, asked + size), _REQUEST_TAG)
                self._awaited_packets.append(_AwaitedPacket(size, marker, (packet, request)))
                asked += size
            self._wait(self._awaited_packets[0].marker)
            self._adapt_packet_size(self._awaited_packets.popleft().size, seconds=self._restart_clock())
            progress()
        self._wait(self._post_frame(_REQUEST.pack(length, length, length), _REQUEST_TAG))

    def _restart_clock(self) -> float:
        """The seconds since the last call."""
        previous, self._clock = self._clock, time.monotonic()
        return self._clock - previous

    def _adapt_packet_size(self, size: int, seconds: float) -> None:
        """Large packets take the GIL from training less often. Small ones show that a slow link still moves."""
        allowed = self._patience / _PACKETS_PER_PATIENCE
        if seconds > allowed:
            self._packet_size = max(int(size * allowed / seconds), _SMALLEST_PACKET)
        else:  # In steps, since buffers on the way let the first bytes pass faster than the rest.
            reachable = int(size * min(allowed / max(seconds, 1e-6), 8))
            self._packet_size = min(max(reachable, self._packet_size), _LARGEST_PACKET)

    def _post_frame(self, content: bytes, tag: int) -> _Work:
        return self._post_send(torch.frombuffer(bytearray(content), dtype=torch.uint8), tag)

    def _take_frame(self, tag: int, patience: float | None = None) -> bytearray:
        awaited = self._awaited_frames.pop(tag, None)
        frame, work = awaited or self._await_frame(tag)
        self._wait(work, patience)
        self._await_frame_early(tag)
        return frame

    def _await_frame(self, tag: int) -> _AwaitedFrame:
        frame = bytearray(_FRAME_SIZE)
        return _AwaitedFrame(frame, self._post_receive(torch.frombuffer(frame, dtype=torch.uint8), tag))

    def _await_frame_early(self, tag: int) -> None:
        """Let the peer's next frame come at once. If the peer has left, only a call that needs the frame fails."""
        with suppress(RuntimeError):
            self._awaited_frames[tag] = self._await_frame(tag)

    def _post_send(self, tensor: torch.Tensor, tag: int) -> _Work:
        assert self._group is not None
        return self._group.backend.send([tensor], self._place_of_peer, tag)

    def _post_receive(self, tensor: torch.Tensor, tag: int) -> _Work:
        assert self._group is not None
        return self._group.backend.recv([tensor], self._place_of_peer, tag)

    def _wait(self, work: _Work, patience: float | None = None) -> None:
        work.wait(_timeout(self._patience if patience is None else patience))

    @contextmanager
    def _using(self) -> Iterator[None]:
        """Surrounds each call. Any error closes the link, since the two ends are then out of step."""
        if self._failure is None:
            try:
                with guarded_from_exit():
                    try:
                        with self._in_use:
                            if self._failure is not None:
                                raise RuntimeError(self._failure)
                            yield
                    except BaseException as error:
                        self._close(_reason(error))
                        traceback.clear_frames(error.__traceback__)  # They hold operations, and so sockets.
                        raise
                    if self._failure is not None:
                        self._free()
                return
            except RuntimeError as error:
                self._failure = self._failure or _reason(error)
        raise LinkError(f"Rank {self._rank} lost its link to rank {self.peer}: {self._failure}.")

    def _close(self, reason: str) -> None:
        self._failure = self._failure or reason
        with suppress(RuntimeError), guarded_from_exit():
            self._disconnect()
            self._free()

    def _disconnect(self) -> None:
        """gloo has no call for this, but closes the connection when any wait times out."""
        if (group := self._group) is not None:
            with suppress(RuntimeError):
                group.backend.recv([self._marker], self._place_of_peer, _UNUSED_TAG).wait(_timeout(0))

    def _free(self) -> None:
        """Drop all of gloo's objects. If a call is in progress, it does so when it ends."""
        if self._group is not None and self._in_use.acquire(blocking=False):
            self._awaited_frames.clear()
            self._awaited_packets.clear()
            self._sent_packets.clear()
            self._group = None
            _open_links.discard(self)
            self._in_use.release()

    def _abandon(self) -> None:
        """In a forked child. gloo's destructors would wait for absent threads, and disturb the parent's sockets."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(vars(self))))
        self._failure = "it belongs to the parent process"
        self._group = None


def _address_of(memory: memoryview | bytes | bytearray) -> int:
    return int(numpy.frombuffer(memory, numpy.uint8).ctypes.data)


def _tensor_at(address: int, size: int) -> torch.Tensor:
    """A tensor that does not hold its memory: it may be read-only, and its owner may unmap it right after a call."""
    # One length for all, since ctypes makes a class for each.
    return torch.frombuffer(
        (ctypes.c_char * _LARGEST_PACKET).from_address(address), dtype=torch.uint8, count=size
    )


def _timeout(seconds: float) -> timedelta:
    return timedelta(seconds=min(max(seconds, 0.001), _LONGEST_WAIT))  # To torch, 0 means the default.


def _reason(error: BaseException) -> str:
    """gloo's message in a few words. Left out are places in gloo's source, and its general advice."""
    text = str(error).partition("\n")[0] or type(error).__name__
    if "Timed out waiting" in text:
        return "nothing came in time"
    return re.sub(r"\[\S*/\S*\] ", "", text).partition(". ")[0].rstrip(".")


_open_links: set[Link] = set()


def _close_all() -> None:
    for link in list(_open_links):
        link._close("the process is exiting")


def _abandon_all() -> None:
    while _open_links:
        _open_links.pop()._abandon()


wake_at_exit(_close_all)
os.register_at_fork(after_in_child=_abandon_all)
