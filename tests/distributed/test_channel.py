"""The ranks' messages, with threads for ranks and torch's in-memory store."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed import FileStore, HashStore

from ckptio.distributed import mailbox
from ckptio.distributed.channel import Channel
from ckptio.distributed.store_client import StoreClient
from ckptio.errors import CheckpointError, CoordinationError, CorruptError, MissedDeadlineError, StorageError

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def on_members(members, work, *, store=None, timeout=60, absent=()):
    """What `work(channel)` returns or raises on each member."""
    store = HashStore() if store is None else store

    def member(rank):
        client = StoreClient(store)
        try:
            return work(Channel(client, "test", rank, members, timeout))
        except BaseException as error:
            return error
        finally:
            client.drain()

    with ThreadPoolExecutor(len(members)) as threads:
        return list(threads.map(member, [rank for rank in members if rank not in absent]))


def total(channel, value, what="sum"):
    with channel.exchange(what) as exchange:
        return exchange.broadcast(sum(exchange.gather(value, int)), int)


members = st.lists(st.integers(0, 50), min_size=1, max_size=5, unique=True)


@quick
@given(members, st.integers(1, 4))
def test_the_leader_gets_every_value_in_order_and_all_get_its_reply(members, rounds):
    def work(channel):
        seen = []
        for number in range(rounds):
            with channel.exchange("step") as exchange:
                gathered = exchange.gather((channel.rank, number), tuple[int, int])
                seen.append((gathered, exchange.broadcast(f"{channel.rank} says {number}", str)))
        return seen

    for rank, seen in zip(members, on_members(members, work), strict=True):
        for number, (gathered, reply) in enumerate(seen):
            assert gathered == ([(member, number) for member in members] if rank == members[0] else [])
            assert reply == f"{members[0]} says {number}"
        assert len(seen) == rounds


class CountingStore:
    def __init__(self):
        self._store, self.values = HashStore(), []

    def set(self, key, value):
        self.values.append(value)
        self._store.set(key, value)

    def __getattr__(self, name):
        return getattr(self._store, name)


@quick
@given(st.lists(st.sampled_from(["first" * 99, "second" * 99, "third" * 99]), min_size=2, max_size=6))
def test_a_value_that_members_share_travels_once(values):
    def work(channel):
        with channel.exchange("share") as exchange:
            distinct, positions = exchange.gather_distinct(values[channel.rank], str)
            return distinct, [distinct[position] for position in positions], exchange.broadcast(len(distinct))

    store = CountingStore()
    leader, *others = on_members(range(len(values)), work, store=store)
    assert leader == (list(dict.fromkeys(values)), values, len(set(values)))
    assert others == [([], [], len(set(values)))] * len(others)
    assert all(sum(value.encode() in stored for stored in store.values) == 1 for value in values)


@quick
@given(st.binary(min_size=1, max_size=50), st.integers(1, 9))
def test_a_message_of_any_size_arrives_whole_in_parts_under_the_limit(message, limit):
    store = CountingStore()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mailbox, "_VALUE_LIMIT", limit)
        keys = mailbox.put(store, "key", message)
    assert mailbox.get(store, ["key"]) == [message]
    assert len(keys) == store.num_keys() and max(map(len, store.values)) <= limit + 4


@quick
@given(st.integers(2, 5), st.data(), st.sampled_from(["barrier", "gather", "gather_distinct"]))
def test_a_failure_on_any_members_is_raised_on_all_and_the_channel_goes_on(size, data, call):
    failing = data.draw(st.sets(st.integers(0, size - 1), min_size=1))

    def work(channel):
        with pytest.raises(StorageError) as raised, channel.exchange("write") as exchange:
            if channel.rank in failing:
                raise StorageError("The disk is full.")
            if call != "barrier":
                getattr(exchange, call)(1, int)
                exchange.broadcast(1)
        return str(raised.value), total(channel, 1)

    names = ", ".join(map(str, sorted(failing)))
    where = "" if len(failing) == size else f"On rank{'s' * (len(failing) > 1)} {names}: "
    assert on_members(range(size), work) == [(f"{where}The disk is full.", size)] * size


def test_a_failure_of_the_leaders_decision_is_raised_on_all():
    def work(channel):
        with pytest.raises(CorruptError, match=r"^No good\.$"), channel.exchange("choose") as exchange:
            if exchange.gather(1):
                raise CorruptError("No good.")
        return total(channel, 2)

    assert on_members(range(3), work) == [6] * 3


@pytest.mark.parametrize("culprit", [0, 2])
def test_a_foreign_exception_keeps_its_class_where_it_was_raised(culprit):
    def work(channel):
        with channel.exchange("capture"):
            if channel.rank == culprit:
                raise KeyError("weight")

    outcomes = on_members(range(3), work)
    assert type(outcomes.pop(culprit)) is KeyError
    assert [(type(error), str(error)) for error in outcomes] == [
        (CheckpointError, f"On rank {culprit}: KeyError: 'weight'")
    ] * 2


def test_a_value_that_cannot_be_sent_fails_on_all():
    outcomes = on_members(range(2), lambda channel: total(channel, object() if channel.rank else 1))
    assert [type(error) for error in outcomes] == [CheckpointError, TypeError]


@pytest.mark.parametrize("damaged", [0, 1])
def test_damage_does_not_hide_a_worse_failure(damaged):
    def work(channel):
        with channel.exchange("read"):
            raise CorruptError("A bad block.") if channel.rank == damaged else StorageError("An outage.")

    assert [type(error) for error in on_members(range(2), work)] == [StorageError] * 2


def test_members_in_different_calls_are_told_so_and_never_talk_again():
    def work(channel):
        with pytest.raises(CoordinationError) as first:
            total(channel, 1, "save(2)" if channel.rank == 1 else "save(1)")
        with pytest.raises(CoordinationError) as second:
            channel.barrier("close()")
        return str(first.value), str(second.value)

    for first, second in on_members(range(3), work):
        assert "ranks 0, 2 reached save(1); rank 1 reached save(2)" in first and second == first


@pytest.mark.parametrize("absent", [0, 2])
def test_a_deadline_names_who_is_absent(absent):
    (error,) = on_members([0, 2], lambda channel: channel.barrier("save(1)"), timeout=0.05, absent=[absent])
    assert type(error) is MissedDeadlineError and f"Rank {absent} did not reach save(1)" in str(error)


def test_an_abort_ends_the_waits_of_other_channels():
    store = HashStore()
    Channel(StoreClient(store), "other", 2, range(3), 60).abort("Rank 2 has stopped.")
    outcomes = on_members(range(3), lambda channel: channel.barrier("save(1)"), store=store, absent=[2])
    assert [(type(error), str(error)) for error in outcomes] == [
        (CoordinationError, "Rank 2 has stopped.")
    ] * 2


def test_an_interrupt_waits_for_nobody():
    def work(channel):
        with channel.exchange("save(1)"):
            raise KeyboardInterrupt

    assert [type(error) for error in on_members(range(2), work, absent=[1])] == [KeyboardInterrupt]


def test_a_lost_store_is_named():
    class Dead:
        def set(self, key, value):
            raise RuntimeError("Connection reset\nby peer")

        def check(self, keys):
            raise RuntimeError("Connection reset\nby peer")

    (error,) = on_members(range(2), lambda channel: channel.barrier("save(1)"), store=Dead(), absent=[0])
    assert (
        type(error) is CoordinationError
        and "during save(1)" in str(error)
        and "Connection reset" in str(error)
    )


def test_a_store_in_a_file_serves_too(tmp_path):
    def work(channel):
        channel.request_exchange()
        return total(channel, 1), total(channel, 2)

    assert on_members(range(2), work, store=FileStore(str(tmp_path / "store"))) == [(2, 4)] * 2


def test_the_store_does_not_grow_with_the_exchanges():
    store = HashStore()
    on_members(range(3), lambda channel: [total(channel, 1) for _ in range(20)], store=store)
    assert store.num_keys() == 1  # The last reply.


def test_only_the_leader_answers_and_only_when_all_have_come():
    arrived = []

    def work(channel):
        arrived.append(channel.rank)
        return channel.ask_leader("list", lambda: (channel.rank, sorted(arrived)), tuple[int, list[int]])

    assert on_members([4, 1, 2], work) == [(4, [1, 2, 4])] * 3


def test_a_request_for_an_exchange_is_seen_by_all_until_it_is_made():
    requested = threading.Barrier(3)

    def work(channel):
        before = channel.is_exchange_requested()
        requested.wait()
        if channel.rank == 2:
            channel.request_exchange()
        requested.wait()
        during = channel.is_exchange_requested()
        channel.barrier("vote")
        return before, during, channel.is_exchange_requested()

    assert on_members(range(3), work) == [(False, True, False)] * 3
