"""All ranks decide alike, and none waits in silence."""

import logging
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import ckptio
from ckptio.saving import triggers
from harness.ranks import Died, outcomes, run
from tests.support.training import data_files, die, flip, own_agent, rank, steps


def _listen():
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("ckptio").addHandler(handler)
    return messages


def _impatient(checkpointer):
    """A short deadline from here on. Starting up on a busy machine may take longer."""
    checkpointer._world.main.timeout = 1
    return checkpointer


def _only_one_saves(url, who):
    messages, error = _listen(), None
    checkpointer = _impatient(ckptio.Checkpointer(url, {"w": torch.ones(1)}))
    if rank() == who:
        with pytest.raises(ckptio.CoordinationError) as caught:
            checkpointer.save(1)
        error = str(caught.value)
    total = torch.tensor([rank() + 1])
    dist.all_reduce(total)
    checkpointer._world.main.timeout = 60
    checkpointer.save(2)
    checkpointer.close()
    return total.item(), error, messages


@pytest.mark.parametrize(("who", "absent"), [(0, "anks 1, 2"), (1, "anks 0, 2")])
def test_a_save_on_one_rank_warns_and_names_the_absent_and_the_next_save_works(url, who, absent):
    results = run(3, _only_one_saves, url, who)
    assert [total for total, _, _ in results] == [6, 6, 6]
    _, error, messages = results[who]
    assert absent in error and "save(1)" in error and "if rank == 0" in error
    assert absent in messages[0]
    assert not list(url.glob("step-00000001*")) and steps(url) == [2]


def _different_steps(url):
    with ckptio.Checkpointer(url, {"w": torch.ones(1)}) as checkpointer:
        checkpointer.save(1 + rank())


def test_different_steps_are_refused_at_once(url):
    for error in outcomes(2, _different_steps, url):
        assert isinstance(error, ckptio.CoordinationError)
        assert "rank 0 reached save(1); rank 1 reached save(2)" in str(error)
    assert steps(url) == []


def _one_leaves(url, how):
    with ckptio.Checkpointer(url, {"w": torch.ones(1)}) as checkpointer:
        dist.barrier()
        if rank() == 1:
            die() if how == "killed" else 1 / 0
        (_impatient(checkpointer) if how == "killed" else checkpointer).save(1)


def test_a_rank_that_raises_releases_the_others(url):
    first, second = outcomes(2, _one_leaves, url, "raises", nodes=2)
    assert isinstance(second, ZeroDivisionError)
    assert isinstance(first, ckptio.CoordinationError) and "Rank 1 has stopped with ZeroDivisionError" in str(
        first
    )


def test_a_dead_node_is_named_at_the_deadline(url):
    first, second = outcomes(2, _one_leaves, url, "killed", nodes=2)
    assert second == Died(-9) and "Rank 1 did not reach save(1)" in str(first)


def _only_one_starts(url, who):
    if rank() == who:
        ckptio.Checkpointer(url, {}, timeout=0.5)


@pytest.mark.parametrize("who", [0, 1])
def test_a_checkpointer_on_one_rank_names_the_other(url, who):
    assert f"Rank {1 - who} did not reach Checkpointer()" in str(outcomes(2, _only_one_starts, url, who)[who])


def _own_url(url):
    ckptio.Checkpointer(url / str(rank()), {})


def test_different_urls_are_refused(url):
    assert all("different URLs" in str(error) for error in outcomes(2, _own_url, url))


def _loop(url, last, number=None, **options):
    seen = []
    if number:
        signal.signal(signal.SIGUSR1, lambda *_: seen.append("own handler"))
    if rank() == 1:  # This rank's clock runs fast.
        clock = time.monotonic
        triggers.time = type("Fast", (), {"monotonic": staticmethod(lambda: 100 * clock())})
    state, saved = {"step": 0}, []
    try:
        with ckptio.Checkpointer(url, state, **options) as checkpointer:
            for step in range(checkpointer.resume() + 1, last + 1):
                dist.all_reduce(torch.ones(1))
                state["step"] = step
                time.sleep(0.002)
                if number and step == 5 and rank() == 1:
                    os.kill(os.getpid(), number)
                if number and step == 5 and rank() == 0:
                    own_agent().send_signal(number)
                if future := checkpointer.maybe_save(step):
                    saved.append((step, future.result().source))
                if len(saved) == 3 and isinstance(options["save_interval"], str):
                    break
    except SystemExit as stop:
        return stop.code, state["step"], seen, steps(url)
    return saved


def test_step_intervals_hold_across_a_resume(url):
    options = {"save_interval": 4, "memory_interval": 3}
    assert run(2, _loop, url, 7, **options) == [[(3, "memory"), (4, "storage"), (6, "memory")]] * 2
    assert run(2, _loop, url, 8, **options) == [[(6, "memory"), (8, "storage")]] * 2


def test_ranks_whose_clocks_differ_save_the_same_steps(url):
    first, second = run(2, _loop, url, 10_000, save_interval="0.1s")
    assert first == second and steps(url) == [step for step, _ in first]
    times = [info.time for info in ckptio.list_checkpoints(url)]
    assert len(times) == 3 and (times[2] - times[0]).total_seconds() > 0.1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_one_rank_saves_one_step_on_all_and_stops_them(url, number):
    first, second = run(2, _loop, url, 100, number, save_interval=1000)
    assert first[0] == second[0] == 128 + number
    assert first[1] == second[1] in (5, 6) and first[3] == second[3] == [first[1]]
    assert ckptio.load(url)["step"] == first[1]
    assert second[2] == (["own handler"] if number == signal.SIGUSR1 else [])


def _handlers(url, **options):
    before = signal.getsignal(signal.SIGTERM)
    with ckptio.Checkpointer(url, {}, background=False, **options):
        installed = signal.getsignal(signal.SIGTERM) != before
        if not (child := os.fork()):
            os.kill(os.getpid(), signal.SIGTERM)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    assert signal.getsignal(signal.SIGTERM) == before
    return installed


def test_handlers_are_there_only_with_an_interval_and_only_while_open(url):
    assert run(1, _handlers, url) == [False]
    assert run(1, _handlers, url, save_interval=5) == [True]


def test_steps_that_jump_or_repeat_save_once_for_each_interval(url):
    with ckptio.Checkpointer(url, {}, save_interval=10, background=False) as checkpointer:
        checkpointer.resume()
        for step in (0, 7, 14, 14, 19, 20, 20, 45):
            checkpointer.maybe_save(step)
    assert steps(url) == [14, 20, 45]


def _two_steps(url, saving):
    messages, state = _listen(), {"w": torch.zeros(50)}
    with ckptio.Checkpointer(url, state, background=False) as checkpointer:
        for step in (1, 2) if saving else ():
            state["w"].fill_(step + rank() / 2)
            checkpointer.save(step)
        return checkpointer.resume(), state["w"][0].item(), messages


def test_damage_that_one_rank_meets_makes_all_fall_back(url):
    run(2, _two_steps, url, True)
    flip(data_files(url)[3])
    first, second = run(2, _two_steps, url, False)
    assert first[:2] == (1, 1.0) and second[:2] == (1, 1.5)
    assert (
        "rank-00001-0000.data fails its checksum" in first[2][0] and "Falling back to step 1" in first[2][1]
    )
    flip(data_files(url)[0])
    assert all(isinstance(error, ckptio.CorruptError) for error in outcomes(2, _two_steps, url, False))


def _large_messages(url):
    state = {"blob": os.urandom(7 << 20)}
    with ckptio.Checkpointer(url, state, background=False) as checkpointer:
        checkpointer.save(1)
        keys = dist.distributed_c10d._get_default_store().num_keys()
        for step in range(2, 12):
            checkpointer.state = {"blob": b""}
            checkpointer.save(step)
        assert dist.distributed_c10d._get_default_store().num_keys() <= keys + 6
    return state["blob"]


def test_messages_beyond_the_stores_limit_pass_and_keys_do_not_pile_up(url):
    assert dict(enumerate(run(2, _large_messages, url))) == ckptio.load(url, step=1)["blob"]
