"""The agent's side of securing a save: seal its node's parts, check the replicas, and write both to the disk."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ckptio import errors
from ckptio.agent import protocol
from ckptio.agent.saves import HeldPart
from ckptio.agent.shelf import Shelf
from ckptio.errors import CheckpointError, CoordinationError, CorruptError
from ckptio.threads import ThreadPool, on_progress, start_thread
from ckptio.tiers.disk import NodeFolder

Reply = Callable[[protocol.Message], None]


class Keeper:
    """A rank's thread calls it, and it does each part's work on a new thread."""

    def __init__(
        self, setup: protocol.Setup, url: str, shelf: Shelf, note_progress: Callable[[], None]
    ) -> None:
        self._setup = setup
        self._url = url
        self._shelf = shelf
        self._note_progress = note_progress
        self._is_closed = False
        self._sealer = ThreadPool("ckptio-sealer")
        self._lock = threading.Lock()
        """Guards the next three attributes."""
        self._folder: NodeFolder | None = None
        self._newest_on_disk = 0
        self._numbers_on_disk: set[int] = set()

    def seal_when_complete(self, number: int, rank: int) -> None:
        """Give a snapshot its checksums, though no rank has asked. It may lie in its buffer for long."""
        save = self._shelf.save(number)
        part = save.parts.get(rank) if save else None

        def seal_unless_given_up() -> None:
            if part and self._shelf.holds(part):
                part.seal(self._setup.timeout)

        if part and part.stream.complete and not part.summary.durable:
            self._sealer.submit(seal_unless_given_up)

    def seal(self, request: protocol.Seal, rank: int, reply: Reply) -> None:
        """Answer with `Sealed`, and then with `Kept`."""
        save = self._shelf.save(request.number)
        part = save.parts.get(rank) if save else None

        def seal_and_write() -> None:
            if part is None or not part.stream.complete:
                raise _no_longer_held(rank)
            part.seal(self._setup.timeout)
            self._raise_unless_held(part)
            reply(protocol.Sealed(request.number, rank, part.summary, part.encoded_record))
            self._write(part, request.acknowledged)

        start_thread("ckptio-keeper", partial(self._report, seal_and_write, request.number, rank, reply))

    def keep_replica(self, replica: protocol.Replica, fd: int, reply: Reply) -> None:
        """Answer with `Kept`."""
        summary = replica.summary
        number = summary.attempt.number
        buffer = self._shelf.map_buffer(summary.rank, replica.slot, fd, replica.size)
        try:
            part = HeldPart.replica(summary, replica.record, buffer)
        except CorruptError as error:
            reply(protocol.Kept(number, summary.rank, errors.describe(error)))
            return
        # On the rank's thread, and so before its next `Reuse`. Whoever reads the part meanwhile checks it too.
        self._shelf.add_replica(replica.slot, part)

        def check_and_write() -> None:
            try:
                part.check(self._setup.timeout)
            except CorruptError:
                self._shelf.discard(part)
                raise
            self._write(part, replica.acknowledged)

        start_thread("ckptio-keeper", partial(self._report, check_and_write, number, summary.rank, reply))

    def _report(self, work: Callable[[], None], number: int, rank: int, reply: Reply) -> None:
        try:
            with on_progress(self._note_progress):
                work()
        except Exception as error:
            reply(protocol.Kept(number, rank, errors.describe(error)))
        else:
            reply(protocol.Kept(number, rank))

    def _write(self, part: HeldPart, acknowledged: int) -> None:
        """The disk has two saves at most: the last one that was acknowledged, and this one."""
        if self._setup.local_dir is None:
            return
        number = part.summary.attempt.number
        with self._lock:
            self._raise_unless_held(part)
            folder = self._open_folder()
            if number > self._newest_on_disk:
                self._keep_only({acknowledged, number})
                self._newest_on_disk = number
        folder.write(part.summary, part.encoded_record, part.data)
        with self._lock:
            if not self._shelf.holds(part):  # The file may be torn, or the job has gone back behind it.
                self._keep_only(self._numbers_on_disk - {number})
                raise _no_longer_held(part.summary.rank)

    def _raise_unless_held(self, part: HeldPart) -> None:
        """When securing fails elsewhere, the ranks do not wait for this work, and use the buffer again."""
        if not self._shelf.holds(part):
            raise _no_longer_held(part.summary.rank)

    def _keep_only(self, numbers: set[int]) -> None:
        """Under the lock."""
        self._numbers_on_disk = numbers
        self._open_folder().keep_only(numbers)

    def _open_folder(self) -> NodeFolder:
        """Under the lock."""
        setup = self._setup
        if self._folder is None:
            assert setup.local_dir is not None
            self._folder = NodeFolder(
                os.fsdecode(setup.local_dir), self._url, setup.job, setup.node, setup.timeout
            )
        if self._is_closed:  # Perhaps only since the folder was being made.
            self._folder.unlock()
        return self._folder

    def clear_disk(self, *, up_to: int, but: int) -> None:
        """Delete all saves from the disk but one, unless a save after `up_to` has done so already."""
        with self._lock, suppress(CheckpointError):
            if self._setup.local_dir and self._newest_on_disk <= up_to:
                self._keep_only({but})

    def close(self, *, finished: bool) -> None:
        """The ranks have gone. The files stay for a restart, unless the run has `finished`."""
        self._is_closed = True
        self._sealer.stop(wait=False)
        if finished and self._setup.local_dir:
            with self._lock, suppress(CheckpointError):
                self._open_folder().remove()
        elif self._folder:
            self._folder.unlock()  # Without the lock, which a stalled disk may hold for long.


def _no_longer_held(rank: int) -> CoordinationError:
    return CoordinationError(f"The agent no longer has rank {rank}'s part of that save.")
