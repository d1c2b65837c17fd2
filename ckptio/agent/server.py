"""The agent: one process per node and job, which writes staged saves and outlives a crashed trainer.

| Thread | Does |
|---|---|
| Main | Waits until the ranks have gone, and then until no restart can need the buffers (orphan.py) |
| Acceptor | Starts a thread for each connection |
| One for each rank | Applies that rank's messages to the saves |
| One for each admin client | Answers its request |
| Writer | Writes the queued saves, one at a time, and tells the ranks |
| Keeper, one for each part | Secures it (securing.py) |
| Sealer | Computes the checksums of snapshots that no rank secures |
| Rescuer | After a crash, commits what it can (rescue.py) |
"""

import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from ckptio import errors
from ckptio.agent import protocol
from ckptio.agent.orphan import Orphan
from ckptio.agent.protocol import Connection, Message
from ckptio.agent.saves import NodeSave
from ckptio.agent.securing import Keeper
from ckptio.agent.shelf import Shelf
from ckptio.errors import AccessDeniedError, StorageError
from ckptio.store.run import Run
from ckptio.threads import giving_up_after, on_progress, start_thread

_PATIENCE_AT_THE_START = 3.0
"""Seconds for the first look at the storage. The first save waits for it, and an outage must not hold that up."""
_SECONDS_BETWEEN_REPORTS = 0.2


class Agent:
    """Serves the ranks of one node, from their first save until a restart no longer needs their buffers."""

    def __init__(self, setup: protocol.Setup) -> None:
        self._setup = setup
        self._shelf = Shelf(setup.ranks)

        # Every thread takes this lock to touch the attributes below. None waits for the storage while it has it.
        self._changed = threading.Condition()
        self._ranks: dict[int, Connection] = {}
        self._cores: set[int] = set()
        self._left: dict[int, bool] = {}
        """For each rank that has gone, whether it said that the run had finished."""
        self._write_queue: deque[NodeSave] = deque()

        self._reported_at = {True: 0.0, False: 0.0}
        """By `Progress.is_storage`."""
        self._run: Run | None = None
        self._has_seen_job = False
        self._problem: str | None = None
        """Why the agent cannot serve."""
        try:
            self._open_run()
        except Exception as error:
            self._problem = errors.describe(error)[1]
        self._url = self._run.url if self._run else ""
        self._keeper = Keeper(setup, self._url, self._shelf, partial(self._report_progress, is_storage=False))
        self._orphan = Orphan(self._run, setup, self._shelf)

    def _open_run(self) -> None:
        setup = self._setup
        if setup.fsspec_settings:
            setup.fsspec_settings.install()
        self._run = Run(os.fsdecode(setup.url), setup.storage_options, setup.timeout)
        try:
            with giving_up_after(_PATIENCE_AT_THE_START):
                self._look_for_job(self._run)  # This also connects, so that the first save does not have to.
        except StorageError as error:  # Unless it is denied, the first write looks again.
            if isinstance(error, AccessDeniedError):
                raise

    def _look_for_job(self, run: Run) -> None:
        """One URL can lead the agent elsewhere than the ranks, and its files would then be missing."""
        jobs = dict.fromkeys(filter(None, [self._setup.marked_job, self._setup.job]))
        self._has_seen_job = any(map(run.shows_job, jobs))
        if not self._has_seen_job:
            self._problem = (
                f"The agent on {socket.gethostname()} does not see the file that this job has just written to "
                f"{run.url}. Put whatever chooses the storage in `storage_options`."
            )

    # The main thread

    def serve(self) -> None:
        """Return when the process may exit."""
        start_thread("ckptio-acceptor", self._accept)
        start_thread("ckptio-writer", self._write_queued_saves)
        with self._changed:
            self._changed.wait_for(self._all_ranks_left)
            run_finished = all(self._left.values())
        self._keeper.close(finished=run_finished)
        if not run_finished:
            self._orphan.live()

    # The writer

    def _write_queued_saves(self) -> None:
        while save := self._next_to_write():
            number = save.attempt.number
            try:
                with on_progress(partial(self._report_progress, is_storage=True)):
                    self._write(save)
            except Exception as error:
                self._fail(number, errors.describe(error), stays=True)  # The ranks say whether it may stay.
            finally:
                save.end_write()

    def _next_to_write(self) -> NodeSave | None:
        """Wait for a queued save. `None` once the ranks have gone: the rescue writes the rest."""
        with self._changed:
            self._changed.wait_for(lambda: self._write_queue or self._all_ranks_left())
            if self._all_ranks_left():
                return None
            save = self._write_queue.popleft()
            save.begin_write()  # Under the lock, or a rescue could begin to write the same files.
            return save

    def _write(self, save: NodeSave) -> None:
        assert self._run is not None
        if not self._has_seen_job:
            self._look_for_job(self._run)
        if self._problem:
            self._tell_ranks(protocol.Ready(self._problem))
            raise StorageError(self._problem)
        self._tell_ranks(protocol.Written(save.attempt.number, save.write(self._run, self._setup.node)))
        self._seal_unless_stored_as_stream(save)

    def _seal_unless_stored_as_stream(self, save: NodeSave) -> None:
        """A resume could not check such a part against the checksums in the storage."""
        for part in list(save.parts.values()):
            if save.manifest and not part.summary.files_are_stream:
                part.seal(self._setup.timeout)

    # The acceptor

    def _accept(self) -> None:
        # When the listener fails it is closed, so that nobody waits for an answer.
        with socket.socket(fileno=self._setup.listener) as listener, suppress(OSError):
            while True:
                with suppress(PermissionError, ConnectionError):
                    connection = Connection(listener.accept()[0])
                    start_thread("ckptio-connection", partial(self._serve_connection, connection))

    def _serve_connection(self, connection: Connection) -> None:
        """The first message tells a rank from an admin client."""
        with connection.socket, suppress(OSError):
            message, _ = connection.receive()
            if isinstance(message, protocol.Hello):
                self._serve_rank(message, connection)
            else:
                self._serve_admin(message, connection)

    # A rank's thread

    def _serve_rank(self, hello: protocol.Hello, connection: Connection) -> None:
        rank = hello.rank
        with self._changed:
            self._ranks[rank] = connection
            self._cores.update(hello.cores)
            _run_on(self._cores)
        message: Message | None = None
        try:
            _send(connection, protocol.Ready(self._problem))  # A dead rank may have left saves in the socket.
            while not isinstance(message, protocol.Bye):
                message, fds = connection.receive()
                self._apply(rank, message, fds, connection)
        finally:
            if isinstance(message, protocol.Bye):
                self._remove_rank(rank, finished=message.finished)
            else:
                self._remove_rank(rank, finished=False)
                self._tell_ranks(protocol.Lost(rank))

    def _apply(self, rank: int, message: Message, fds: list[int], connection: Connection) -> None:
        """Do as a rank's message says. One about a save that was dropped is ignored."""
        shelf = self._shelf
        match message:
            case protocol.Environment(variables):
                _update_environment(variables)
            case protocol.Reuse(its_rank, slot, gone):
                shelf.vacate(its_rank, slot, gone=gone)
            case protocol.Handover():
                with self._changed:
                    self._queue_if_due(shelf.add_own(message, fds[0]))
                self._keeper.seal_when_complete(message.summary.attempt.number, rank)
            case protocol.Advance(number, ready) if (save := shelf.save(number)) and rank in save.parts:
                save.parts[rank].stream.advance(ready)
                self._keeper.seal_when_complete(number, rank)
            case protocol.Persist(number):
                self._persist(number, rank)
            case protocol.Seal():
                self._keeper.seal(message, rank, partial(_send, connection))
            case protocol.Replica():
                self._keeper.keep_replica(message, fds[0], partial(_send, connection))
            case protocol.Done(number):
                shelf.done_up_to = max(shelf.done_up_to, number)
            case protocol.Drop(number, error, stays):
                self._fail(number, error, stays=stays)
            case protocol.Forget(up_to):
                shelf.forget(range(shelf.done_up_to + 1, up_to + 1))
                self._keeper.clear_disk(up_to=up_to, but=shelf.done_up_to)

    def _persist(self, number: int, rank: int) -> None:
        with self._changed:
            save = self._shelf.save(number)
            if save and rank in save.parts:
                if not save.durable:
                    save.durable = True
                    self._queue_if_due(save)
                return
        lost = errors.CoordinationError(f"The agent of rank {rank} no longer has that snapshot.")
        self._fail(number, errors.describe(lost), stays=True)

    def _queue_if_due(self, save: NodeSave) -> None:
        """Under the lock. A save to storage is written once every rank has handed it over."""
        if save.durable and self._shelf.is_handed_over(save):
            self._write_queue.append(save)
            self._changed.notify_all()

    def _remove_rank(self, rank: int, finished: bool) -> None:
        for save in self._shelf.saves():
            part = save.parts.get(rank)
            if part and not part.stream.complete:
                part.stream.cut_off(f"Rank {rank} on {socket.gethostname()} has died.")
        with self._changed:
            del self._ranks[rank]
            self._left[rank] = finished
            self._changed.notify_all()

    # An admin client's thread

    def _serve_admin(self, message: Message, connection: Connection) -> None:
        orphaned = self._all_ranks_hung_up()
        match message:
            case protocol.Inquire(settle):
                if settle and orphaned:
                    self._orphan.await_rescue(report=lambda: None)
                connection.send(self._status(orphaned))
            case protocol.AwaitRescue():
                self._orphan.await_rescue(report=partial(connection.send, protocol.Progress(is_storage=True)))
                connection.send(self._status(orphaned=True))
            case protocol.Borrow() if orphaned:
                with self._orphan.lending(
                    report=partial(connection.send, protocol.Progress(is_storage=False))
                ):
                    self._lend(connection, orphaned)
                    while isinstance(request := connection.receive()[0], protocol.Narrow):
                        self._orphan.narrow(request.numbers)
            case protocol.Borrow(job) if job == self._setup.job:
                for save in self._shelf.saves():
                    self._seal_unless_stored_as_stream(save)
                self._lend(connection, orphaned)
            case protocol.Dismiss() if orphaned:
                self._orphan.dismiss()

    def _lend(self, connection: Connection, orphaned: bool) -> None:
        for part in self._shelf.complete_parts():
            copy = part.as_copy()
            connection.send(protocol.Lent(copy.summary, copy.encoded_record()), [part.stream.buffer.fd])
        connection.send(self._status(orphaned))

    def _status(self, orphaned: bool) -> protocol.Status:
        return protocol.Status(
            pid=os.getpid(),
            url=errors.sendable(self._url),
            job=self._setup.job,
            orphaned=orphaned,
            memory=self._shelf.memory,
            steps=self._shelf.whole_steps(),
            problem=self._orphan.problem or self._problem,
        )

    def _all_ranks_hung_up(self) -> bool:
        """Whether every rank has closed its connection, even if its last messages are still unread."""
        poller = select.poll()
        with self._changed:
            for connection in self._ranks.values():
                poller.register(connection.socket, select.POLLRDHUP)
            return bool(self._ranks or self._left) and len(poller.poll(0)) == len(self._ranks)

    # Any thread

    def _fail(self, number: int, error: tuple[str, str], *, stays: bool) -> None:
        """End a save's write, and tell the ranks why. Unless it `stays` as a snapshot, no rescue commits it."""
        with self._changed:
            self._write_queue = deque(save for save in self._write_queue if save.attempt.number != number)
            if self._ranks:
                self._shelf.note_failure(number)
        self._tell_ranks(protocol.Written(number, manifest=None, error=error))
        if save := self._shelf.save(number):
            save.stop_writing(error[1])
        if not stays:
            self._shelf.forget([number])

    def _report_progress(self, *, is_storage: bool) -> None:
        if is_storage:
            self._orphan.note_write_progress()
        now = time.monotonic()
        if now - self._reported_at[is_storage] > _SECONDS_BETWEEN_REPORTS:
            self._reported_at[is_storage] = now
            self._tell_ranks(protocol.Progress(is_storage))

    def _tell_ranks(self, message: Message) -> None:
        with self._changed:
            connections = list(self._ranks.values())
        for connection in connections:
            _send(connection, message)

    def _all_ranks_left(self) -> bool:
        """Whether every rank has gone, and all its messages have been applied. Call it under the lock."""
        return bool(self._left) and not self._ranks


def _send(connection: Connection, message: Message) -> None:
    """The thread that receives from a rank notices its death."""
    with suppress(OSError):
        connection.send(message)


def _run_on(cores: Iterable[int]) -> None:
    """Launchers bind each rank to a few cores, and the agent has inherited those of one. Each thread has its own."""
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            os.sched_setaffinity(int(thread.name), cores)


def _update_environment(variables: dict[bytes, bytes | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environb.pop(name, None)
        else:
            os.environb[name] = value
