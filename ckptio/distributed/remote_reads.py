"""Lets any rank read bytes that another rank holds, on demand and with no collective call.

A reader that needs a link appends its name to the holder's key in the store. The holder polls that key, and answers
each link on a thread of its own.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count

from msgspec import Struct, msgpack

from ckptio import errors
from ckptio.distributed.exit_guard import guarded_from_exit, raise_if_exiting
from ckptio.distributed.link import Link, LinkError
from ckptio.distributed.world import World
from ckptio.threads import start_thread

Serve = Callable[[int, int, int], memoryview | bytes]
"""Gives the bytes of a key from a start to a stop, or fewer. They must stay valid until the thread's next call."""

_LINKS_PER_HOLDER = 4
_MOST_IDLE_LINKS = 16
_LONGEST_NAP = 0.05
_POLLS_PER_SECOND = 5000
"""Of all ranks together, at most."""
_CLOSE_SECONDS = 2.0


class _RangeRequest(Struct, array_like=True):
    key: int
    start: int
    stop: int


class _RangeReply(Struct, array_like=True):
    """Comes before the bytes, or in their place."""

    length: int = 0
    error: tuple[str, str] | None = None


class RemoteReads:
    """One rank's end. Every rank makes one with the same name, and closes it when all have finished reading."""

    def __init__(self, world: World, name: str, serve: Serve | None, patience: float) -> None:
        """With `serve`, this rank answers the others. A `CheckpointError` from it is raised by their `read`."""
        self._world = world
        self._name = f"reads/{name}"
        self._patience = patience
        self._closed = threading.Event()
        self._changed = threading.Condition()
        """Guards the attributes below."""
        self._links: set[Link] = set()
        """All that are open, for reading or for serving."""
        self._idle_links: list[Link] = []
        """Those for reading that no thread uses, the most recently used last."""
        self._link_counts: Counter[int] = Counter()
        """For each holder, the links to it that are open or being opened."""
        self._link_numbers = count()
        self._failures: dict[int, str] = {}
        """Why each unreachable holder is so."""
        self._threads: list[threading.Thread] = []
        if serve is not None and world.size > 1:
            self._start(partial(self._accept_links, serve))

    def read(self, holder: int, key: int, start: int, into: memoryview) -> int:
        """Read up to `into.nbytes` bytes, and return how many came. Any thread may call it.

        Raises `LinkError` if the holder cannot be reached, and from then on at once.
        """
        link = self._take_link(holder)
        try:
            link = link or self._connect(holder)
            link.send_message(msgpack.encode(_RangeRequest(key, start, start + into.nbytes)))
            reply = msgpack.decode(link.receive_message(), type=_RangeReply)
            if reply.length:
                with into.cast("B")[: reply.length] as filled:
                    link.receive(filled)
        except BaseException as error:
            self._drop_link(holder, link, error)
            raise
        self._give_back(link)
        if reply.error:
            raise errors.rebuild(*reply.error)
        return reply.length

    @property
    def has_failures(self) -> bool:
        """Whether any holder has turned out to be unreachable."""
        return bool(self._failures)

    def close(self) -> None:
        """End all reads and answers. gloo then no longer touches any memory that `serve` gave."""
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
            links, threads = list(self._links), list(self._threads)
        for link in links:
            link.close()
        deadline = time.monotonic() + _CLOSE_SECONDS  # `serve` may hang on a disk.
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    # Reading.

    def _take_link(self, holder: int) -> Link | None:
        """An idle link to `holder`, or None if the caller may open another."""
        with self._changed:
            while True:
                if self._closed.is_set():
                    raise LinkError(f"Rank {self._world.rank} has closed its link to rank {holder}.")
                if holder in self._failures:
                    raise LinkError(self._failures[holder])
                for link in reversed(self._idle_links):
                    if link.peer == holder:
                        self._idle_links.remove(link)
                        return link
                if self._link_counts[holder] < _LINKS_PER_HOLDER:
                    self._link_counts[holder] += 1
                    return None
                self._changed.wait()

    def _connect(self, holder: int) -> Link:
        if holder == self._world.rank or not 0 <= holder < self._world.size:
            raise ValueError(f"Rank {self._world.rank} of {self._world.size} cannot read from rank {holder}.")
        link_name = f"{self._world.rank}-{next(self._link_numbers)}"
        self._world.post_to_store(lambda: self._world.keys(self._name).append(str(holder), f"{link_name} "))
        return self._open_link(link_name, holder)

    def _give_back(self, link: Link) -> None:
        with self._changed:
            self._idle_links.append(link)
            surplus = self._idle_links.pop(0) if len(self._idle_links) > _MOST_IDLE_LINKS else None
            self._changed.notify_all()
        if surplus:
            self._drop_link(surplus.peer, surplus)

    def _drop_link(self, holder: int, link: Link | None, error: BaseException | None = None) -> None:
        if link:
            self._close_link(link)
        with self._changed:
            self._link_counts[holder] -= 1
            if isinstance(error, LinkError):
                self._failures.setdefault(holder, str(error))
            self._changed.notify_all()

    # Serving.

    def _accept_links(self, serve: Serve) -> None:
        own_key = str(self._world.rank)
        longest_nap = max(_LONGEST_NAP, self._world.size / _POLLS_PER_SECOND)
        accepted = 0
        last_news = time.monotonic()
        # If the store is lost or the process exits, no reader can ask any more.
        with suppress(RuntimeError), guarded_from_exit():
            store = self._world.keys(self._name)
            while not self._closed.is_set():
                raise_if_exiting()
                link_names = (
                    store.compare_set(own_key, "", "").decode().split()
                )  # A read that does not block.
                for link_name in link_names[accepted:]:
                    self._start(partial(self._answer, link_name, serve))
                    last_news = time.monotonic()
                accepted = len(link_names)
                quiet = time.monotonic() - last_news
                self._closed.wait(min(max(quiet / 20, longest_nap / 25), longest_nap))
            store.delete_key(own_key)

    def _answer(self, link_name: str, serve: Serve) -> None:
        """Answer the requests on one link, until either side closes it."""
        with suppress(LinkError):
            link = self._open_link(link_name, peer=int(link_name.partition("-")[0]))
            try:
                while True:
                    request = msgpack.decode(link.receive_message(patience=math.inf), type=_RangeRequest)
                    _send_range(link, request, serve)
            finally:
                self._close_link(link)

    def _start(self, work: Callable[[], None]) -> None:
        with self._changed:
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            self._threads.append(start_thread("ckptio-serve", work))

    # Both.

    def _open_link(self, link_name: str, peer: int) -> Link:
        link = Link.connect(self._world, f"{self._name}/{link_name}", peer, self._patience, self._closed)
        with self._changed:
            self._links.add(link)
        if self._closed.is_set():  # `close` may have missed it.
            link.close()
        return link

    def _close_link(self, link: Link) -> None:
        link.close()
        with self._changed:
            self._links.discard(link)


def _send_range(link: Link, request: _RangeRequest, serve: Serve) -> None:
    try:
        data = memoryview(serve(request.key, request.start, request.stop)).cast("B")
    except Exception as error:
        link.send_message(msgpack.encode(_RangeReply(error=errors.describe(error))))
        return
    data = data[: request.stop - request.start]
    link.send_message(msgpack.encode(_RangeReply(data.nbytes)))
    if data:
        link.send(data)
