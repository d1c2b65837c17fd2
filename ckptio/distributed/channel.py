"""Messages between ranks, through the c10d store and never through a process group.

All traffic is a series of exchanges. In each, the leader gathers a value from every member, and broadcasts one reply:

    with channel.exchange("save(10)") as exchange:
        size = measure()
        sizes = exchange.gather(size, int)
        total = exchange.broadcast(sum(sizes), int)

If the block raises on any member before the broadcast, it raises on all. A block that sends nothing is a barrier.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import TracebackType
from typing import Any, NamedTuple, Self, TypeVar

from msgspec import Raw, Struct, msgpack

from ckptio import errors
from ckptio.distributed import mailbox
from ckptio.distributed.mailbox import using_store
from ckptio.distributed.pulse import Pulse
from ckptio.errors import CheckpointError, CoordinationError, CorruptError, listed
from ckptio.format.records import digest
from ckptio.log import log

T = TypeVar("T")

_WARN_AFTER = 20.0
_ABORT_KEY = "abort"
_REPLY = "reply"
_ADVICE = (
    "Every rank must make the same calls to ckptio with the same steps: look for a call under "
    "`if rank == 0`, or for a rank that has died or hangs."
)


class _Envelope(Struct, array_like=True):
    """A member's value or the leader's reply, or the error that came in its place."""

    what: str
    """The call that the sender is in. Empty in the reply that says that the members are in different calls."""
    error: tuple[str, str] | None = None
    body: Raw = Raw(msgpack.encode(None))

    @classmethod
    def of(cls, what: str, value: object) -> "_Envelope":
        return cls(what, body=Raw(msgpack.encode(value)))


@dataclass
class WaitRules:
    """What prolongs or ends the waits of all the channels that share it."""

    pulses: Sequence[Pulse] = ()
    """A deadline starts anew when any of these has changed."""
    reason_to_end: str | None = None
    """Once it is set, every wait raises it."""


class Channel:
    """A group of ranks that make the same exchanges in the same order. One thread at a time may use it.

    The first member leads. Waiting polls the store: a blocking call would hold the client that training
    shares, and could not notice that a rank has left.
    """

    def __init__(
        self,
        store: Any,
        name: str,
        rank: int,
        members: Sequence[int],
        timeout: float,
        rules: WaitRules | None = None,
    ) -> None:
        self.rank = rank
        self.members = members
        self.timeout = timeout
        self.leads = rank == members[0]
        self.watch: Callable[[], None] = self.raise_if_aborted
        """Called now and then during a wait, to end it by raising."""
        self._store = store
        self._name = name
        self._rules = rules or WaitRules()
        self._broken: CoordinationError | None = None
        """Once the members are out of step, every exchange raises this."""
        self._round = 0
        """The number of the exchange in progress, or of the last one."""
        self._answered_round = 0
        self._own_keys: list[str] = []
        self._reply_keys: list[str] = []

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
        """Give the others a moment to fetch the last reply: the leader's exit may take the store along."""
        if not self.leads or self._answered_round != self._round:
            return
        deadline = time.monotonic() + 5
        with suppress(RuntimeError):
            for rank in self.members[1:]:
                while self._store.check([self._key(rank)]) and time.monotonic() < deadline:
                    time.sleep(0.001)

    def abort(self, reason: str) -> None:
        """End every wait of every channel of this job, on all ranks. Any thread may call it."""
        if self._store is not None:
            with suppress(RuntimeError):
                self._store.compare_set(_ABORT_KEY, "", reason)

    def abort_reason(self) -> str | None:
        """What a rank has given to `abort`, if any has. Any thread may call it."""
        if self._store is None:
            return None
        with using_store("a look at the other ranks"):
            return str(self._store.get(_ABORT_KEY).decode()) if self._store.check([_ABORT_KEY]) else None

    def raise_if_aborted(self) -> None:
        if reason := self.abort_reason():
            raise CoordinationError(reason)

    def request_exchange(self) -> None:
        """Ask for the next exchange, on a channel whose members poll `is_exchange_requested`."""
        if len(self.members) > 1:
            with using_store("a request to save"):
                self._store.set(f"{self._name}/request", str(self._round + 1))

    def is_exchange_requested(self) -> bool:
        if len(self.members) == 1:
            return False
        with using_store("maybe_save"):
            return int(self._store.add(f"{self._name}/request", 0)) > self._round

    # The steps of an exchange, in their order. They are for `Exchange` alone.

    def raise_if_broken(self) -> None:
        if self._broken:
            raise CoordinationError(str(self._broken))

    def send(self, envelope: _Envelope) -> None:
        self._round += 1
        with self._breaking_on_error(envelope.what):
            self._own_keys = mailbox.put(self._store, self._key(self.rank), msgpack.encode(envelope))

    def receive_all(self, what: str) -> list[_Envelope]:
        """On the leader: what each member has sent."""
        with self._breaking_on_error(what):
            return self._receive(what, [self._key(rank) for rank in self.members])

    def conclude(self, what: str, reply: _Envelope | None) -> _Envelope:
        """The leader sends `reply`. The others give none, and wait for it."""
        with self._breaking_on_error(what):
            if reply is None:
                (reply,) = self._receive(what, [self._key(_REPLY)])
            else:
                # Everyone has come to this exchange, so everyone has read the last one's reply.
                self._delete(self._reply_keys)
                self._reply_keys = mailbox.put(self._store, self._key(_REPLY), msgpack.encode(reply))
                self._answered_round = self._round
            self._delete(self._own_keys)  # This tells `flush` that the reply has arrived.
        if reply.error:
            self.flush()
            if not reply.what:
                self._broken = CoordinationError(reply.error[1])
        return reply

    def _receive(self, what: str, keys: list[str]) -> list[_Envelope]:
        self._wait(what, keys)
        return [msgpack.decode(message, type=_Envelope) for message in mailbox.get(self._store, keys)]

    def _wait(self, what: str, keys: list[str]) -> None:
        """Poll until all `keys` are there. Meanwhile watch for an abort, warn, and in the end give up."""
        started = last_watched = time.monotonic()
        warn_after = min(_WARN_AFTER, self.timeout / 2)
        give_up_after = self.timeout
        longest_nap = max(0.01, len(self.members) / 20_000)
        last_progress = started
        counts: list[int] | None = None
        while not self._store.check(keys):
            if self._rules.reason_to_end is not None:
                raise CoordinationError(self._rules.reason_to_end)
            now = time.monotonic()
            if now - last_watched > 10 * longest_nap:
                last_watched = now
                try:
                    self.watch()
                except CoordinationError:
                    if not self._store.check(keys):  # Whoever left may have answered first.
                        raise
                earlier, counts = counts, [pulse.count() for pulse in self._rules.pulses]
                if earlier is not None and counts != earlier:
                    last_progress = now
            waited = now - last_progress
            if waited > warn_after:
                warn_after = waited + 60
                if absent := self._absent():
                    log.warning(
                        "Rank %d has waited %.0f s in %s for %s.", self.rank, waited, what, _ranks(absent)
                    )
            if waited > give_up_after:
                absent = self._absent()
                if absent or give_up_after > self.timeout:
                    raise self._give_up(what, absent)
                give_up_after = waited + self.timeout + 5  # All are here, and the leader is at work.
            time.sleep(min(max((now - started) / 10, 0.0001), longest_nap))

    def _absent(self) -> list[int]:
        # In a large job only the leader looks at everyone; its abort then tells the others.
        members = self.members if self.leads or len(self.members) <= 64 else self.members[:1]
        return [rank for rank in members if not self._store.check([self._key(rank)])]

    def _give_up(self, what: str, absent: list[int]) -> CoordinationError:
        problem = f"{_ranks(absent)} did not reach" if absent else f"rank {self.members[0]} did not finish"
        error = CoordinationError(f"{problem.capitalize()} {what} within {self.timeout:g} s. {_ADVICE}")
        self._store.delete_key(self._key(self.rank))
        self.abort(str(error))
        return error

    def _key(self, sender: int | str) -> str:
        return f"{self._name}/{self._round}/{sender}"

    def _delete(self, keys: list[str]) -> None:
        for key in keys:
            self._store.delete_key(key)

    @contextmanager
    def _breaking_on_error(self, what: str) -> Iterator[None]:
        try:
            with using_store(what):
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
        self._has_sent = False
        self._is_over = self._is_alone

    def __enter__(self) -> Self:
        self._channel.raise_if_broken()
        return self

    def gather(self, value: T, as_type: Any = Any) -> list[T]:
        """Send `value`. The leader gets all members' values in their order, and the others an empty list."""
        if self._is_alone:
            return [value]
        envelopes = self._send(_Envelope.of(self._what, value))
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

        self._has_sent = self._is_over = False  # The values take a second round.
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
        envelope = self._conclude(_Envelope.of(self._what, reply) if self.leads else None)
        decoded: T = msgpack.decode(envelope.body, type=as_type)
        return decoded

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._is_over or not isinstance(error, Exception | None):  # An interrupt waits for nobody.
            return
        envelope = _Envelope(self._what, errors.describe(error) if error else None)
        if not self._has_sent:
            self._send(envelope, own_error=error)
        self._conclude(envelope if self.leads else None, own_error=error)

    def _send(self, envelope: _Envelope, own_error: Exception | None = None) -> list[_Envelope]:
        """On the leader, returns what all have sent, unless that ends the exchange with an error."""
        self._is_over = True  # If the channel fails now, leaving the block has nothing more to do.
        self._channel.send(envelope)
        envelopes = self._channel.receive_all(self._what) if self.leads else []
        self._has_sent, self._is_over = True, False
        if refusal := _refusal(dict(zip(self._channel.members, envelopes, strict=False))):
            self._conclude(refusal, own_error)
        return envelopes

    def _conclude(self, reply: _Envelope | None, own_error: Exception | None = None) -> _Envelope:
        """End the exchange, and raise if the reply is an error."""
        self._is_over = True
        reply = self._channel.conclude(self._what, reply)
        if own_error is not None and not (reply.error and isinstance(own_error, CheckpointError)):
            raise own_error  # The user's own exception keeps its class on the rank that raised it.
        if reply.error:
            raise errors.rebuild(*reply.error) from own_error
        return reply


def _refusal(envelopes: dict[int, _Envelope]) -> _Envelope | None:
    """The leader's reply if the members are in different calls, or if any has failed."""
    ranks_in: dict[str, list[int]] = {}
    for rank, envelope in envelopes.items():
        ranks_in.setdefault(envelope.what, []).append(rank)
    if len(ranks_in) > 1:
        calls = "; ".join(f"{_ranks(ranks)} reached {call}" for call, ranks in ranks_in.items())
        return _Envelope(
            "", errors.describe(CoordinationError(f"The ranks are out of step: {calls}. {_ADVICE}"))
        )

    failures = {rank: envelope.error for rank, envelope in envelopes.items() if envelope.error}
    if not failures:
        return None
    # Damage leads to a fallback, which must not hide a worse failure on another rank.
    class_name, message = min(failures.values(), key=lambda failure: failure[0] == CorruptError.__name__)
    ranks = [rank for rank, failure in failures.items() if failure == (class_name, message)]
    if len(ranks) < len(envelopes) and not message.startswith("On rank"):
        message = f"On {_ranks(ranks)}: {message}"
    (what,) = ranks_in
    return _Envelope(what, (class_name, message))


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {listed(ranks, 16)}"
