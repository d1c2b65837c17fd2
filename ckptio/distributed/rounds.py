"""The keys that a channel keeps in the c10d store.

In a round, each member stores its envelope under its own key, and the round ends with one reply. The leader may
write that, and so may any member that gives up waiting. The first to write wins, so all members read the same
reply, however late they come.

A round that was given up leaves its keys for those who are late. They go when the leader has answered a later
round, which shows that every member is past them.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import Raw, Struct, msgpack

from ckptio.distributed import mailbox

_REPLY = "reply"
_MOST_MEMBERS_IF_SMALL = 64


class Envelope(Struct, array_like=True):
    """A member's value or the round's reply, or the error that came in its place."""

    what: str
    """The call that the sender is in. Empty in the reply that says that the members are in different calls."""
    error: tuple[str, str] | None = None
    body: Raw = Raw(msgpack.encode(None))
    gives_up: bool = False
    """Whether this is the reply of a member whose deadline has passed."""

    @classmethod
    def of(cls, what: str, value: object) -> "Envelope":
        return cls(what, body=Raw(msgpack.encode(value)))


class Rounds:
    """One member's requests to the store. None waits for another member.

    All run on the thread of the `StoreClient`, so they stay in order even if their caller was interrupted.
    """

    def __init__(self, store: Any, name: str, rank: int, members: Sequence[int]) -> None:
        self.is_large = len(members) > _MOST_MEMBERS_IF_SMALL
        """Whether there are so many members that each must spare the store."""
        self._store = store
        self._name = name
        self._rank = rank
        self._members = members
        self._leads = rank == members[0]
        self._number = 0
        """That of the round in progress, or of the last one."""
        self._is_answered = False
        """Whether that round has ended with the leader's reply."""
        self._spent_keys: list[str] = []
        """This member deletes them once a round is answered."""
        self._reply_keys: list[str] = []
        """On the leader: those of this round's reply, which the others may have yet to read."""

    def begin(self, envelope: Envelope) -> None:
        """Enter the next round."""
        self._number += 1
        self._is_answered = False
        self._spent_keys += mailbox.put(self._store, self._key(self._rank), msgpack.encode(envelope))
        if self._leads:
            self._spent_keys += self._reply_keys
            self._reply_keys = [self._key(_REPLY)]

    def collect(self) -> list[Envelope] | Envelope | None:
        """On the leader: all members' envelopes if they are there, or the reply of one that has given up."""
        keys = [self._key(rank) for rank in self._members]
        have_all_come = self._store.check(keys)
        if reply := self.reply():
            return reply
        return self._read(keys) if have_all_come else None

    def reply(self) -> Envelope | None:
        """The round's reply, if it has one."""
        keys = [self._key(_REPLY)]
        if not self._store.check(keys):
            return None
        (reply,) = self._read(keys)
        self._is_answered = not reply.gives_up
        return reply

    def settle(self, reply: Envelope) -> Envelope:
        """Make this the round's reply, unless it has one. Returns the one that counts.

        Only the leader's reply may be large, since its further parts have the same keys whoever writes them.
        """
        is_first, keys = mailbox.put_if_absent(self._store, self._key(_REPLY), msgpack.encode(reply))
        if self._leads:
            self._reply_keys = keys
        if not is_first:
            (reply,) = self._read([self._key(_REPLY)])
        self._is_answered = not reply.gives_up
        return reply

    def clean_up(self) -> None:
        """After a round: delete what nobody needs. This also tells the leader that its reply has arrived."""
        while self._is_answered and self._spent_keys:
            self._store.delete_key(self._spent_keys.pop())

    def absent(self) -> list[int]:
        """Who has not come to this round. In a large job only the leader looks at everyone."""
        members = self._members[:1] if self.is_large and not self._leads else self._members
        return [rank for rank in members if not self._store.check([self._key(rank)])]

    def is_answer_unread(self) -> bool:
        """On the leader: whether it has answered this round, and some member has not cleaned up after it."""
        return self._is_answered and any(self._store.check([self._key(rank)]) for rank in self._members[1:])

    def request_next(self) -> None:
        """Ask the other members to enter the next round. A late member must not undo the request for a later one."""
        while (requested := self._last_requested()) <= self._number:
            self._store.compare_set(f"{self._name}/request", str(requested), str(self._number + 1))

    def is_next_requested(self) -> bool:
        return self._last_requested() > self._number

    def _last_requested(self) -> int:
        return int(self._store.add(f"{self._name}/request", 0))

    def _read(self, keys: list[str]) -> list[Envelope]:
        return [msgpack.decode(message, type=Envelope) for message in mailbox.get(self._store, keys)]

    def _key(self, sender: int | str) -> str:
        return f"{self._name}/{self._number}/{sender}"
