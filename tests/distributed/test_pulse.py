"""What prolongs and ends a wait, with threads for ranks and torch's in-memory store."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import HashStore

from ckptio.distributed.world import World
from ckptio.errors import CoordinationError, MissedDeadlineError


def worlds(size, timeout, store=None):
    store = HashStore() if store is None else store
    return [World(store, "job", rank, [list(range(size))], timeout) for rank in range(size)]


def wait_for_count(pulse, count):
    deadline = time.monotonic() + 30
    while pulse.count() < count:
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_a_world_of_one_counts_in_memory():
    world = World.alone(60)
    world.storage_pulse.beat()
    assert (world.storage_pulse.count(), world.replica_pulse.count()) == (1, 0)
    assert world.main.abort_reason() is None


def test_many_beats_make_few_requests_and_the_last_is_not_lost():
    first, second = worlds(2, timeout=0.4)
    started = time.monotonic()
    first.storage_pulse.beat()
    wait_for_count(second.storage_pulse, 1)
    for _ in range(10_000):
        first.storage_pulse.beat()
    wait_for_count(second.storage_pulse, 2)
    assert second.storage_pulse.count() <= 1 + (time.monotonic() - started) / 0.1
    assert second.replica_pulse.count() == 0


def test_a_lost_store_fails_a_count_but_no_beat():
    class Dead:
        def add(self, key, amount):
            raise RuntimeError("Connection reset")

    pulse = worlds(2, 60, Dead())[0].storage_pulse
    pulse.beat()
    with pytest.raises(CoordinationError, match="Lost the store"):
        pulse.count()


@pytest.mark.parametrize(("slow", "pulse"), [(0, "storage_pulse"), (1, "replica_pulse")])
def test_a_rank_whose_work_moves_on_is_waited_for(slow, pulse):
    def work(world):
        with world.main.exchange("save(1)") as exchange:
            until = time.monotonic() + 1.5
            while world.rank == slow and time.monotonic() < until:
                getattr(world, pulse).beat()
                time.sleep(0.001)
            return exchange.broadcast(sum(exchange.gather(1)))

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(work, worlds(2, timeout=1))) == [2, 2]


def test_the_deadline_holds_once_the_beats_have_stopped():
    first, second = worlds(2, timeout=0.1)
    second.storage_pulse.beat()
    with pytest.raises(MissedDeadlineError, match="Rank 1 did not reach"):
        first.main.barrier("save(1)")


def test_a_flush_sends_the_last_beat_and_leaves_no_thread():
    first, second = worlds(2, timeout=60)
    before = set(threading.enumerate())
    first.storage_pulse.beat()
    first.storage_pulse.beat()
    first.main.flush()
    assert set(threading.enumerate()) <= before
    assert second.storage_pulse.count() == 2


def test_ending_the_waits_is_local_and_holds_for_every_channel():
    first, second = worlds(2, timeout=60)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(first.channel("commit").barrier, "the commit")
        first.end_waits("This rank is leaving.")
        assert str(waiting.exception()) == "This rank is leaving."
    with pytest.raises(CoordinationError, match="This rank is leaving"):
        first.main.barrier("close()")
    assert second.main.abort_reason() is None
    first.main.abort("Rank 0 has stopped.")
    assert second.main.abort_reason() == "Rank 0 has stopped."
