"""A link carries any bytes beside training, and ends cleanly whatever happens to its peer."""

import itertools
import math
import mmap
import operator
import os
import random
import signal
import socket
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist

from ckptio.distributed import link as link_module
from ckptio.distributed.link import Link, LinkError
from harness.ranks import Died, outcomes, run
from tests.distributed.links import (
    PATIENCE,
    join,
    link_pair,
    process_ids,
    resources,
    resources_at_start,
    some_bytes,
    stop_self,
)
from tests.support.training import die, eventually

SIZES = [0, 1, 499, 500, 501, 65_536, 65_537, 3_000_001]
LARGE = 150 << 20


def _exchange(link, sends, data):
    if sends:
        link.send_message(data)
        link.send(data)
    else:
        into = bytearray(len(data))
        assert link.receive_message() == data
        link.receive(memoryview(into))
        assert into == data


def _all_sizes():
    warnings.simplefilter("error")
    world = join()
    before = resources_at_start(world)
    link = link_pair(world)
    for size in SIZES:
        for sender in (0, 1):
            _exchange(link, world.rank == sender, some_bytes(size, seed=size + sender))
    link.close()
    eventually(lambda: resources(world) == before)
    with pytest.raises(LinkError, match="it was closed"):
        link.send(b"late")


@pytest.mark.parametrize("env", [{}, {"GLOO_SOCKET_IFNAME": None}, {"TORCH_GLOO_LAZY_INIT": 1}], ids=str)
def test_all_sizes_arrive_and_closing_frees_everything(env):
    run(2, _all_sizes, env=env)


def _over_four_gigabytes():
    link = link_pair(world := join())
    size, places = (4 << 30) + 5, [0, 2 << 30, (4 << 30) + 4]
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if world.rank == 0:
        for place in places:
            memory[place] = 7
        link.send(memoryview(memory))
    else:
        link.receive(
            memoryview(memory), progress=lambda: memory.madvise(mmap.MADV_DONTNEED, 4096, 2_000_000_000)
        )
    assert [memory[place] for place in places] == [7, 7, 7]


@pytest.mark.slow
def test_over_four_gigabytes_arrive():
    run(2, _over_four_gigabytes)


def _beside_training():
    world = join()

    def use(name, peer):
        link = Link.connect(world, name, peer, PATIENCE)
        for turn in range(4):
            _exchange(
                link, (world.rank < peer) == turn % 2, some_bytes(1 << 20, f"{name}{world.rank + peer}{turn}")
            )
        link.close()

    with ThreadPoolExecutor(4) as threads:
        peers = [peer for peer in range(3) if peer != world.rank]
        futures = [threads.submit(use, name, peer) for name in "ab" for peer in peers]
        for step in range(30):
            total = torch.full((1000,), step)
            dist.all_reduce(total)
            assert total.eq(3 * step).all()
    for future in futures:
        future.result()


def test_several_links_run_beside_the_collectives_of_training():
    run(3, _beside_training)


def _absent_peer():
    world = join()
    before = resources_at_start(world)
    if world.rank == 0:
        with pytest.raises(LinkError, match=r"Rank 0 could not connect to rank 1.*within 0\.1 s"):
            Link.connect(world, "never", 1, 0.1)
        with pytest.raises(ValueError, match="no link to rank 0"):
            Link.connect(world, "self", 0, 0.1)
    cancel = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(Link.connect, world, f"only {world.rank}", 1 - world.rank, PATIENCE, cancel)
        for _ in range(20):
            world.main.barrier("a call that shares the store's client")
        cancel.set()
    assert "cancelled" in str(waiting.exception())
    eventually(lambda: resources(world) == before)


def test_waiting_for_an_absent_peer_blocks_no_channel_and_leaves_nothing():
    run(2, _absent_peer)


def _transfer(link, sends, memory, progress=lambda: None):
    with memoryview(memory) as view:
        (link.send if sends else link.receive)(view, progress)


def _after_some_packets(action):
    """A `progress` that acts when the packets have grown large, so that one is under way."""
    calls = iter(range(10**6))
    return lambda: next(calls) == 6 and action()


def _peer_dies(survivor_sends):
    world = join()
    threads, descriptors, _ = resources(world)
    link = link_pair(world)
    memory = mmap.mmap(-1, LARGE)
    if world.rank == 1:
        _transfer(link, not survivor_sends, memory, _after_some_packets(die))
    with pytest.raises(LinkError, match="Rank 0 lost its link to rank 1") as caught:
        _transfer(link, survivor_sends, memory)
    assert "in time" not in str(caught.value)
    memory.close()  # The error holds no view of it.
    eventually(lambda: resources(world)[0] <= threads and resources(world)[1] <= descriptors)
    return "noticed"


@pytest.mark.parametrize("survivor_sends", [False, True])
def test_a_death_in_the_middle_of_a_packet_is_noticed_at_once(survivor_sends):
    assert outcomes(2, _peer_dies, survivor_sends) == ["noticed", Died(-signal.SIGKILL)]


def _is_stopped(process_id):
    return psutil.Process(process_id).status() == psutil.STATUS_STOPPED


def _closes_during_a_transfer(survivor_sends):
    world, peer_id = join(), process_ids()[1]
    link = link_pair(world)
    memory = mmap.mmap(-1, LARGE)
    if world.rank == 1:
        torch.frombuffer(memory, dtype=torch.int64).fill_(1)
        with pytest.raises(LinkError):
            _transfer(link, not survivor_sends, memory, _after_some_packets(stop_self))
        dist.barrier()
        return
    with ThreadPoolExecutor(1) as thread:
        transfer = thread.submit(_transfer, link, survivor_sends, memory)
        eventually(lambda: _is_stopped(peer_id))
        link.close()
        assert "it was closed" in str(transfer.exception(PATIENCE / 2))
    memory.madvise(mmap.MADV_REMOVE)
    os.kill(peer_id, signal.SIGCONT)
    dist.barrier()
    assert not torch.frombuffer(memory, dtype=torch.int64).any(), "gloo wrote after the link was closed"


@pytest.mark.parametrize("survivor_sends", [False, True])
def test_close_ends_a_transfer_with_a_stopped_peer(survivor_sends):
    run(2, _closes_during_a_transfer, survivor_sends)


def _peer_stops():
    world, peer_id = join(), process_ids()[1]
    links = [link_pair(world, name, patience=0.1) for name in "abc"]
    if world.rank == 1:
        return stop_self()
    eventually(lambda: _is_stopped(peer_id))
    calls = [
        lambda link: link.send(b"x"),
        lambda link: link.receive(memoryview(bytearray(1))),
        Link.receive_message,
    ]
    for link, call in zip(links, calls, strict=True):
        with pytest.raises(LinkError, match="nothing came in time"):
            call(link)
    os.kill(peer_id, signal.SIGCONT)


def test_a_wait_for_a_stopped_peer_ends_after_the_patience():
    run(2, _peer_stops)


def _misuse():
    world = join()
    link = link_pair(world, "lengths")
    with pytest.raises(ValueError, match="read-only"):
        link.receive(memoryview(b"fixed"))
    with pytest.raises(LinkError, match="expects 10 bytes, and 11" if world.rank else "lost its link"):
        _transfer(link, world.rank == 1, bytearray(10 + world.rank))

    link = link_pair(world, "progress")
    with pytest.raises(ZeroDivisionError if world.rank else LinkError):
        _transfer(link, world.rank == 0, bytearray(1 << 20), lambda: 1 / (1 - world.rank))

    link = link_pair(world, "damage")
    if world.rank == 0:
        link_module.LARGEST_MESSAGE = 10
        with pytest.raises(ValueError, match="over the limit"):
            link.send_message(bytes(11))
        post = link._post_frame
        link._post_frame = lambda content, tag: post(content.replace(b"right", b"wrong"), tag)
        link.send_message(b"right")
    else:
        with pytest.raises(LinkError, match="damaged"):
            link.receive_message()


def test_other_lengths_a_failing_callback_and_damage_are_errors():
    run(2, _misuse)


def _late_and_last_message():
    world = join()
    link = link_pair(world, patience=PATIENCE if world.rank else 0.01)
    if world.rank == 0:
        assert link.receive_message(patience=math.inf) == b"late"
    else:
        threading.Event().wait(0.2)
        link.send_message(b"late")
    dist.barrier()
    if world.rank == 1:
        link.send_message(b"last")
        link.close()
    dist.barrier()
    if world.rank == 0:
        assert link.receive_message() == b"last"


def test_a_message_may_come_late_and_outlives_its_senders_close():
    run(2, _late_and_last_message)


def _forks(folder):
    world = join()
    link = link_pair(world)
    if world.rank == 0:
        assert link.receive_message() == b"forked"
        with pytest.raises(LinkError) as caught:
            link.receive_message()
        (folder / "noticed").touch()
        return "in time" not in str(caught.value)
    unbound, listener = socket.socket(), socket.create_server(("127.0.0.1", 0))
    if os.fork() == 0:
        try:
            with pytest.raises(LinkError, match="parent"):
                link.send_message(b"from the child")
            link.close()
            (folder / "others kept").write_text(f"{unbound.getsockname()} {listener.getsockname()}")
            eventually((folder / "noticed").exists, PATIENCE * 2)
        finally:
            os._exit(0)
    eventually((folder / "others kept").exists)
    link.send_message(b"forked")
    die()


def test_a_forked_child_neither_disturbs_a_link_nor_keeps_it_open(tmp_path):
    assert outcomes(2, _forks, tmp_path) == [True, Died(-signal.SIGKILL)]


def _closed_at_random_moments(rounds):
    world = join()
    before = resources_at_start(world)
    data, choose = some_bytes(3 << 20), random.Random(0)
    unnoticed = 0
    for number in range(rounds):
        link = link_pair(world, str(number), patience=10)
        closer = threading.Timer(choose.uniform(0, 0.02), link.close)
        if world.rank in choose.choice([[0], [1], [0, 1]]):
            closer.start()
        with pytest.raises(LinkError) as caught:
            for turn in itertools.count():
                _exchange(link, turn % 2 == world.rank, data[: 3 << (turn * 7 + number) % 21])
        unnoticed += "in time" in str(caught.value)
    # A close that meets a frame on its way costs the peer its patience.
    assert unnoticed <= 1 + rounds // 100
    # A thread that was just ending may have been counted at the start.
    eventually(lambda: all(map(operator.le, resources(world), before)))


@pytest.mark.exhaustive(but=["20"])
@pytest.mark.parametrize("rounds", [20, pytest.param(600, marks=pytest.mark.slow)])
def test_a_close_at_any_moment_ends_both_sides(rounds):
    run(2, _closed_at_random_moments, rounds)


def _without_gloos_options():
    del dist.ProcessGroupGloo._Options
    _all_sizes()


def test_a_link_works_with_a_torch_that_hides_gloos_options():
    run(2, _without_gloos_options)
