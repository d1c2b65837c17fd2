"""An exchange has one outcome on all ranks, whoever is late, and the next one works."""

import os
import random
import signal
import threading
import time
from collections import Counter

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed import HashStore

import ckptio
from ckptio.distributed import channel as channel_module
from ckptio.distributed import mailbox
from ckptio.distributed.channel import Channel
from ckptio.distributed.store_client import StoreClient
from ckptio.distributed.world import World, _Rendezvous
from ckptio.errors import CoordinationError, MissedDeadlineError
from harness.ranks import run
from tests.distributed.test_channel import on_members, total
from tests.support.training import rank, steps

PATIENT = 60
IMPATIENT = 0.02


@pytest.fixture(autouse=True)
def no_grace(monkeypatch):
    monkeypatch.setattr(channel_module, "_LEADERS_GRACE", 0)


def missed(channel, call):
    """The message of the missed deadline that `call` must raise."""
    channel.timeout = IMPATIENT
    with pytest.raises(MissedDeadlineError) as raised:
        call()
    channel.timeout = PATIENT
    return str(raised.value)


# Threads for ranks


@pytest.mark.parametrize("late", [{0}, {2}, {1, 2}, {0, 2}])
@pytest.mark.parametrize("rounds", [1, 3])
def test_late_members_raise_the_same_errors_at_once_and_catch_up(late, rounds, monkeypatch):
    monkeypatch.setattr(mailbox, "_VALUE_LIMIT", 400)
    store, gathered = HashStore(), []
    have_given_up = threading.Barrier(3)

    def save(channel, step):
        with channel.exchange(f"save({step})") as exchange:
            gathered.extend(exchange.gather("x" * 1000))

    def work(channel):
        errors = []
        if channel.rank in late:
            have_given_up.wait()
            for step in range(rounds):
                with pytest.raises(MissedDeadlineError) as raised:
                    save(channel, step)
                errors.append(str(raised.value))
        else:
            errors = [missed(channel, lambda step=step: save(channel, step)) for step in range(rounds)]
            have_given_up.wait()
        return errors, total(channel, 1), channel.abort_reason()

    first, *others = on_members(range(3), work, store=store)
    assert others == [first] * 2 and first[1:] == (3, None)
    assert all(f"did not reach save({step})" in first[0][step] for step in range(rounds))
    assert gathered == []  # A late leader does not act on a round that is over.
    assert store.num_keys() == 1  # The last reply.


@pytest.mark.parametrize("reply", ["small", "large" * 300, KeyError("weight")])
@pytest.mark.parametrize("gather", ["gather", "gather_distinct"])
def test_a_leader_that_answers_too_late_raises_too(reply, gather, monkeypatch):
    monkeypatch.setattr(mailbox, "_VALUE_LIMIT", 400)
    store = HashStore()
    has_gathered, has_given_up = threading.Event(), threading.Event()

    def work(channel):
        with (
            pytest.raises((MissedDeadlineError, KeyError)) as raised,
            channel.exchange("save(1)") as exchange,
        ):
            getattr(exchange, gather)(channel.rank, int)
            if channel.leads:
                has_gathered.set()
                has_given_up.wait()
                if isinstance(reply, Exception):
                    raise reply
            elif channel.rank == 1:
                has_gathered.wait()
                channel.timeout = IMPATIENT
            exchange.broadcast(reply if channel.leads else None)
        has_given_up.set()
        channel.timeout = PATIENT
        return str(raised.value), total(channel, 1)

    leader, *others = on_members(range(3), work, store=store)
    assert others[0] == others[1] and "Rank 0 did not finish save(1)" in others[0][0]
    assert leader == ((str(reply), 3) if isinstance(reply, Exception) else others[0])
    assert store.num_keys() == 1


@pytest.mark.parametrize("eager", [0, 1])
@pytest.mark.parametrize("next_calls_agree", [True, False])
def test_calls_that_one_member_makes_alone_are_passed_over(eager, next_calls_agree):
    store, has_given_up = HashStore(), threading.Barrier(3)

    def work(channel):
        if channel.rank == eager:
            missed(channel, lambda: channel.barrier("save(1)"))
            missed(channel, lambda: channel.barrier("save(2)"))
        has_given_up.wait()
        return total(channel, 1, "save(3)" if next_calls_agree or channel.rank == eager else "save(4)")

    outcomes = on_members(range(3), work, store=store)
    if next_calls_agree:
        assert outcomes == [3] * 3
    else:
        assert all(type(error) is CoordinationError and "out of step" in str(error) for error in outcomes)
    assert store.num_keys() == 1


def test_a_late_member_does_not_undo_a_later_request():
    store = HashStore()
    early, late, idle = (Channel(StoreClient(store), "test", rank, range(3), PATIENT) for rank in range(3))
    early.request_exchange()
    missed(early, lambda: early.barrier("vote"))
    missed(idle, lambda: idle.barrier("vote"))
    early.request_exchange()
    late.request_exchange()
    assert idle.is_exchange_requested()


def test_in_a_large_job_a_member_looks_only_at_the_leader():
    class WatchedStore:
        def __init__(self):
            self._store, self.checked = HashStore(), set()

        def check(self, keys):
            self.checked.update(keys)
            return self._store.check(keys)

        def __getattr__(self, name):
            return getattr(self._store, name)

    store = WatchedStore()
    channel = Channel(StoreClient(store), "test", 7, range(1000), PATIENT)
    assert "Rank 0 did not reach" in missed(channel, lambda: channel.barrier("save(1)"))
    assert store.checked <= {"test/1/reply", "test/1/0", "abort"}


def test_a_restart_does_not_take_the_last_jobs_missed_meeting_for_its_own():
    store, worlds = HashStore(), []
    with pytest.raises(MissedDeadlineError):
        _Rendezvous(store, 0, 2, IMPATIENT, "Checkpointer()").run()

    keys = store.num_keys()
    member = threading.Thread(
        target=lambda: worlds.append(_Rendezvous(store, 1, 2, PATIENT, "Checkpointer()").run())
    )
    member.start()
    while store.num_keys() == keys:  # Until it has answered the old id.
        time.sleep(0.001)
    leader = _Rendezvous(store, 0, 2, PATIENT, "Checkpointer()").run()
    member.join()
    assert [world.job for world in worlds] == [leader.job]


# Real processes


def _pids():
    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    return pids


def _with_random_delays(seed, rounds):
    channel_module._LEADERS_GRACE = 0
    mailbox._VALUE_LIMIT = 400
    world = World.join(None, PATIENT, "the test")
    channel, pids = world.main, _pids()
    rng = random.Random(seed * 10 + world.rank)

    def dawdle():
        """Each rank freezes the one after it, at any point of that one's work. Nobody freezes rank 0."""
        seconds = rng.uniform(0, 4 * IMPATIENT)
        if rng.random() < 0.1:
            time.sleep(seconds)
        elif rng.random() < 0.05 and world.rank + 1 < world.size:
            os.kill(pids[world.rank + 1], signal.SIGSTOP)
            time.sleep(seconds)
            os.kill(pids[world.rank + 1], signal.SIGCONT)

    def count_keys():
        assert total(channel, 1) == world.size
        channel.flush()
        dist.barrier()
        keys = dist.distributed_c10d._get_default_store().num_keys()
        dist.barrier()
        return keys

    outcomes, keys_before = [], count_keys()
    channel.timeout = IMPATIENT
    for number in range(rounds):
        value = str(number) * (500 if number % 3 else 1)
        dawdle()
        try:
            with channel.exchange("save") as exchange:  # With one name, only the values show a slip.
                values = exchange.gather_distinct(value, str).values if number % 2 else exchange.gather(value)
                dawdle()
                outcomes.append(exchange.broadcast(sorted(set(values))) == [value])
        except MissedDeadlineError as error:
            outcomes.append(str(error))
    dist.barrier()
    channel.timeout = PATIENT
    return outcomes, count_keys() - keys_before


@pytest.mark.parametrize(
    ("seed", "rounds"), [(0, 40), *(pytest.param(seed, 400, marks=pytest.mark.slow) for seed in (1, 2))]
)
def test_under_random_delays_and_stops_all_ranks_see_the_same_outcomes(seed, rounds):
    first, *others = run(3, _with_random_delays, seed, rounds)
    assert others == [first] * 2
    outcomes, new_keys = first
    kinds = Counter(outcome if isinstance(outcome, bool) else "missed" for outcome in outcomes)
    assert kinds["missed"] and not kinds[False]
    assert new_keys <= 2  # The two pulses.


def _stopped_once(url, victim, call):
    """The victim is stopped just before `call`, until the other rank has given that up."""
    state, pids = {"w": torch.zeros(4)}, _pids()
    with ckptio.Checkpointer(url, state, background=False) as checkpointer:
        state["w"].fill_(1)
        checkpointer.save(1)
        state["w"].fill_(2)
        main = checkpointer._world.main
        if rank() == victim:
            os.kill(os.getpid(), signal.SIGSTOP)
        else:
            main.timeout = 0.2
        with pytest.raises(MissedDeadlineError) as raised:
            checkpointer.save(2) if call == "save(2)" else checkpointer.resume()
        main.timeout = PATIENT
        if rank() != victim:
            while psutil.Process(pids[victim]).status() != psutil.STATUS_STOPPED:
                time.sleep(0.01)
            os.kill(pids[victim], signal.SIGCONT)

        resumed = checkpointer.resume(), state["w"][0].item()
        state["w"].fill_(3)
        checkpointer.save(3)
    return str(raised.value), resumed


@pytest.mark.parametrize(("victim", "call"), [(0, "save(2)"), (1, "save(2)"), (1, "resume()")])
def test_after_a_stopped_node_has_missed_a_call_the_next_ones_work(url, victim, call):
    first, second = run(2, _stopped_once, url, victim, call, nodes=2)
    assert first == second and first[1] == (1, 1.0)
    assert f"Rank {victim} did not reach {call}" in first[0] and "slow, hung or dead" in first[0]
    assert steps(url) == [1, 3] and ckptio.load(url)["w"].tolist() == [3] * 4


def _late_in_the_commit(url, late):
    """One rank is held up in step 1 until the other has given up: rank 1 in its write, or rank 0 in the commit."""
    channel_module._LEADERS_GRACE = 0
    state = {"w": torch.ones(4) * rank()}
    with ckptio.Checkpointer(url, state, background=False) as checkpointer:
        committer = checkpointer._job.committer
        owner, name = (checkpointer._job.blocking_path, "write") if late else (committer, "_write_commit")
        original = getattr(owner, name)
        store = dist.distributed_c10d._get_default_store()

        def held_up(*args):
            setattr(owner, name, original)
            store.set("held up", "")
            dist.barrier()
            return original(*args)

        def lose_patience():
            if store.check(["held up"]):
                committer.channel.timeout = IMPATIENT

        if rank() == late:
            setattr(owner, name, held_up)
        else:
            committer.channel.watch = lose_patience
        with pytest.raises(MissedDeadlineError) as raised:
            checkpointer.save(1)
        committer.channel.timeout = PATIENT
        store.delete_key("held up")
        if rank() != late:
            dist.barrier()
        checkpointer.save(2)
        return str(raised.value), checkpointer.resume()


@pytest.mark.parametrize("late", [0, 1])
def test_after_a_missed_commit_the_next_save_works(url, late):
    first, second = run(2, _late_in_the_commit, url, late, nodes=2)
    assert first == second and "the commit of step 1" in first[0] and first[1] == 2
