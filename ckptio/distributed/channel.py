"""Messages between ranks, through the c10d store and never through a process group.

All traffic is a series of exchanges. In each, the leader gathers a value from every member, and broadcasts one reply:

    with channel.exchange("save(10)") as exchange:
        size = measure()
        sizes = exchange.gather(size, int)
        total = exchange.broadcast(sum(sizes), int)

If the block raises on any member before the broadcast, it raises on all. A block that sends nothing is a barrier.

If a member misses the deadline, the exchange raises `MissedDeadlineError` on all, on the late member when it comes,
and the next exchange works. The leader may by then have acted on what it gathered.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import TracebackType
from typing import Any, NamedTuple, Self, TypeVar

from msgspec import msgpack

from ckptio import errors
from ckptio.distributed.pulse import Pulse, Standstill
from ckptio.distributed.rounds import Envelope, Rounds
from ckptio.distributed.store_client import StoreClient
from ckptio.errors import CheckpointError, CoordinationError, CorruptError, MissedDeadlineError, listed
from ckptio.format.records import digest
from ckptio.log import log

T = TypeVar("T")

_WARN_AFTER = 20.0
_WARN_AGAIN_AFTER = 60.0
_LEADERS_GRACE = 5.0
"""Added to the second `timeout` that the leader gets for its own work, so that its error can come first."""
_EAGER_SECONDS = 0.001
"""Most waits are shorter than this, and a small job polls through them without a nap."""
_FLUSH_SECONDS = 5.0
_ABORT_KEY = "abort"


class Channel:
    """A group of ranks that make the same exchanges in the same order. One thread at a time may use it.

    The first member leads. Waiting polls the store: a blocking call would hold the client that other threads
    share, and could not notice that a rank has left. A deadline starts anew when any of `pulses` changes.
    """

    def __init__(
        self,
        client: StoreClient,
        name: str,
        rank: int,
        members: Sequence[int],
        timeout: float,
        pulses: Sequence[Pulse] = (),
    ) -> None:
        self.rank = rank
        self.members = members
        self.timeout = timeout
        self.leads = rank == members[0]
        self.watch: Callable[[], None] = self.raise_if_aborted
        """Called now and then during a wait, to end it by raising."""
        self._client = client
        self._pulses = pulses
        self._rounds = Rounds(client.store, name, rank, members)
        self._broken: CoordinationError | None = None
        """Once the members are out of step, or one has left, every exchange raises this."""

    def exchange(self, what: str) -> "Exchange":
        """The next exchange, for a `with` block. `what` names the call that all members should be in."""
        return Exchange(self, what)

    def barrier(self, what: str) -> None:
        """Wait until all members are here."""
        with self.exchange(what):
            pass

    def ask_leader(self, what: str, answer: Callable[[], T], as_type: Any = Any) -> T:
        """The leader calls `answer`, once all members are here, and all get its result."""
        with self.exchange(what) as exchange:
            exchange.gather(None)
            return exchange.broadcast(answer() if self.leads else None, as_type)

    def flush(self) -> None:
        """Before an exit: give the others a moment to fetch the last reply, since the store may go with the leader."""
        if self.leads and len(self.members) > 1:
            deadline = time.monotonic() + _FLUSH_SECONDS
            while time.monotonic() < deadline and self._client.ask_briefly(self._rounds.is_answer_unread):
                time.sleep(0.001)
        self._client.drain()

    def abort(self, reason: str) -> None:
        """End every wait of every channel of this job, on all ranks, since one has left. Any thread may call it."""
        store = self._client.store
        if store is not None:
            self._client.ask_briefly(lambda: store.compare_set(_ABORT_KEY, "", reason))

    def abort_reason(self) -> str | None:
        """What a rank has given to `abort`, if any has. Any thread may call it."""
        store = self._client.store

        def read() -> str | None:
            return str(store.get(_ABORT_KEY).decode()) if store.check([_ABORT_KEY]) else None

        return None if store is None else self._ask("a look at the other ranks", read)

    def raise_if_aborted(self) -> None:
        if reason := self.abort_reason():
            raise CoordinationError(reason)

    def request_exchange(self) -> None:
        """Ask for the next exchange, on a channel whose members poll `is_exchange_requested`."""
        if len(self.members) > 1:
            self._ask("a request to save", self._rounds.request_next)

    def is_exchange_requested(self) -> bool:
        return len(self.members) > 1 and self._ask("maybe_save", self._rounds.is_next_requested)

    # The steps of an exchange, in their order. They are for `Exchange` alone.

    def raise_if_broken(self) -> None:
        if self._broken:
            raise CoordinationError(str(self._broken))

    def send(self, envelope: Envelope) -> None:
        """Enter the next round. If that fails, so does the wait that follows."""
        self._client.post(partial(self._rounds.begin, envelope))

    def receive_all(self, sent: Envelope) -> list[Envelope] | Envelope:
        """On the leader: what each member has sent, or the reply if the round has been given up."""
        return self._receive(sent, self._rounds.collect)

    def answer(self, what: str, reply: Envelope) -> Envelope:
        """On the leader: send the reply. If a member has given up meanwhile, returns that member's in its place."""
        with self._breaking_on_error():
            return self._end_round(self._ask(what, partial(self._rounds.settle, reply)))

    def receive_reply(self, sent: Envelope) -> Envelope:
        """On the other members."""
        return self._end_round(self._receive(sent, self._rounds.reply))

    def _end_round(self, reply: Envelope) -> Envelope:
        self._client.post(self._rounds.clean_up)
        if reply.error:
            self.flush()
            if not reply.what:
                self._broken = CoordinationError(reply.error[1])
        return reply

    def _receive(self, sent: Envelope, poll: Callable[[], T | None]) -> T | Envelope:
        with self._breaking_on_error():
            while True:
                received = self._wait(sent.what, poll)
                if not (isinstance(received, Envelope) and received.gives_up and received.what != sent.what):
                    return received
                # The others gave up on a call that this member never made. That had no effect on any of them, and
                # their next call may be this one.
                self.send(sent)

    def _wait(self, what: str, poll: Callable[[], T | None]) -> T | Envelope:
        """Poll until something comes. Meanwhile watch for an abort, warn, and in the end give the round up."""
        started = last_watched = last_looked = time.monotonic()
        standstill = Standstill(self._pulses)
        warn_at = started
        longest_nap = max(0.01, len(self.members) / 20_000)
        while (received := self._ask(what, poll)) is None:
            if self._client.reason_to_end is not None:
                raise CoordinationError(self._client.reason_to_end)
            now = time.monotonic()
            if now - last_watched > 10 * longest_nap:
                last_watched = now
                try:
                    self.watch()
                except CoordinationError:
                    if (received := self._ask(what, poll)) is None:  # Whoever left may have answered first.
                        raise
                    break
            if now - last_looked > min(200 * longest_nap, self.timeout / 20):
                last_looked = now
                seconds = standstill.seconds()
                if seconds > min(_WARN_AFTER, self.timeout / 2) and now > warn_at:
                    warn_at = now + _WARN_AGAIN_AFTER
                    self._warn(what, waited=now - started)
                if reply := self._give_up_if_due(what, seconds):
                    return reply
            if now - started > _EAGER_SECONDS or self._rounds.is_large:
                time.sleep(min(max((now - started) / 10, 0.0001), longest_nap))
        return received

    def _warn(self, what: str, waited: float) -> None:
        if absent := self._ask(what, self._rounds.absent):
            log.warning("Rank %d has waited %.0f s in %s for %s.", self.rank, waited, what, _ranks(absent))

    def _give_up_if_due(self, what: str, seconds_without_progress: float) -> Envelope | None:
        """Returns the round's reply, which is the leader's if that has come first."""
        if seconds_without_progress <= self.timeout:
            return None
        if absent := self._ask(what, self._rounds.absent):
            problem = (
                f"{_ranks(absent).capitalize()} did not reach {what} within {self.timeout:g} s. A rank that is late "
                "may be slow, hung or dead: look at its log. Or it does not make this call, which every rank must: "
                "look for `if rank == 0`."
            )
        elif not self.leads and seconds_without_progress > 2 * self.timeout + _LEADERS_GRACE:
            problem = (
                f"Rank {self.members[0]} did not finish {what} within {self.timeout:g} s. It or its storage may be "
                "slow, hung or dead: look at its log."
            )
        else:
            return None
        reply = Envelope(what, errors.describe(MissedDeadlineError(problem)), gives_up=True)
        return self._ask(what, partial(self._rounds.settle, reply))

    def _ask(self, what: str, calls: Callable[[], T]) -> T:
        return self._client.ask(what, calls, self.timeout)

    @contextmanager
    def _breaking_on_error(self) -> Iterator[None]:
        try:
            yield
        except CoordinationError as error:
            self._broken = error
            raise


class DistinctValues(NamedTuple):
    """What the leader gets from `Exchange.gather_distinct`."""

    values: list[Any]
    positions: list[int]
    """For each member, where in `values` its own is."""


class Exchange:
    """One gather and one broadcast. Leaving the block does whichever of the two has not been done.

    With one member nothing is encoded, and errors pass as they are.
    """

    def __init__(self, channel: Channel, what: str) -> None:
        self.leads = channel.leads
        self._channel = channel
        self._what = what
        self._is_alone = len(channel.members) == 1
        self._sent: Envelope | None = None
        self._is_over = self._is_alone

    def __enter__(self) -> Self:
        self._channel.raise_if_broken()
        return self

    def gather(self, value: T, as_type: Any = Any) -> list[T]:
        """Send `value`. The leader gets all members' values in their order, and the others an empty list."""
        if self._is_alone:
            return [value]
        envelopes = self._send(Envelope.of(self._what, value))
        decoder = msgpack.Decoder(as_type)
        return [decoder.decode(envelope.body) for envelope in envelopes]

    def gather_distinct(self, value: object, as_type: Any) -> DistinctValues:
        """`gather` for large values that many members share: each different value travels once."""
        if self._is_alone:
            return DistinctValues([value], [0])
        encoded = msgpack.encode(value)
        digests = self.gather(digest(encoded), str)
        sender_of: dict[str, int] = {}
        for rank, its_digest in zip(self._channel.members, digests, strict=False):
            sender_of.setdefault(its_digest, rank)
        senders = self.broadcast(list(sender_of.values()))

        self._sent, self._is_over = None, False  # The values take a second round.
        sent = self.gather(encoded if self._channel.rank in senders else b"", bytes)
        position_of = {its_digest: position for position, its_digest in enumerate(sender_of)}
        return DistinctValues(
            values=[msgpack.decode(message, type=as_type) for message in sent if message],
            positions=[position_of[its_digest] for its_digest in digests],
        )

    def broadcast(self, reply: T | None, as_type: Any = Any) -> T:
        """After `gather`: all members get the leader's `reply`. What the others pass is ignored."""
        if self._is_alone:
            return reply  # type: ignore[return-value]
        envelope = self._conclude(Envelope.of(self._what, reply) if self.leads else None)
        decoded: T = msgpack.decode(envelope.body, type=as_type)
        return decoded

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._is_over or not isinstance(error, Exception | None):  # An interrupt waits for nobody.
            return
        envelope = Envelope(self._what, errors.describe(error) if error else None)
        if self._sent is None:
            self._send(envelope, own_error=error)
        self._conclude(envelope if self.leads else None, own_error=error)

    def _send(self, envelope: Envelope, own_error: Exception | None = None) -> list[Envelope]:
        """On the leader, returns what all have sent, unless that ends the exchange with an error."""
        self._sent = envelope
        self._channel.send(envelope)
        if not self.leads:
            return []
        self._is_over = True  # If the wait fails, leaving the block has nothing more to do.
        received = self._channel.receive_all(envelope)
        self._is_over = False
        if isinstance(received, Envelope):
            self._conclude(received, own_error)  # Some member has given up, so this raises.
            return []
        if refusal := _refusal(dict(zip(self._channel.members, received, strict=True))):
            self._conclude(refusal, own_error)
        return received

    def _conclude(self, reply: Envelope | None, own_error: Exception | None = None) -> Envelope:
        """End the exchange, and raise if it ends with an error. Only the leader gives a `reply`."""
        assert self._sent is not None
        self._is_over = True
        reply = self._channel.answer(self._what, reply) if reply else self._channel.receive_reply(self._sent)
        if own_error is not None and not (reply.error and isinstance(own_error, CheckpointError)):
            raise own_error  # The user's own exception keeps its class on the rank that raised it.
        if reply.error:
            raise errors.rebuild(*reply.error) from own_error
        return reply


def _refusal(envelopes: dict[int, Envelope]) -> Envelope | None:
    """The leader's reply if the members are in different calls, or if any has failed."""
    ranks_in: dict[str, list[int]] = {}
    for rank, envelope in envelopes.items():
        ranks_in.setdefault(envelope.what, []).append(rank)
    if len(ranks_in) > 1:
        calls = "; ".join(f"{_ranks(ranks)} reached {call}" for call, ranks in ranks_in.items())
        problem = (
            f"The ranks are out of step: {calls}. Every rank must make the same calls to ckptio with the same "
            "steps: look for a call under `if rank == 0`."
        )
        return Envelope("", errors.describe(CoordinationError(problem)))

    failures = {rank: envelope.error for rank, envelope in envelopes.items() if envelope.error}
    if not failures:
        return None
    # Damage leads to a fallback, which must not hide a worse failure on another rank.
    class_name, message = min(failures.values(), key=lambda failure: failure[0] == CorruptError.__name__)
    ranks = [rank for rank, failure in failures.items() if failure == (class_name, message)]
    if len(ranks) < len(envelopes) and not message.startswith("On rank"):
        message = f"On {_ranks(ranks)}: {message}"
    (what,) = ranks_in
    return Envelope(what, (class_name, message))


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {listed(ranks, 16)}"
