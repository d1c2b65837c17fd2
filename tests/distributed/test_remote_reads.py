"""Any rank reads what another holds, and learns soon if it cannot."""

import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from ckptio.distributed import remote_reads
from ckptio.distributed.link import LinkError
from ckptio.distributed.remote_reads import RemoteReads
from ckptio.errors import CheckpointError, CorruptError
from harness.ranks import Died, outcomes, run
from tests.distributed.links import PATIENCE, join, resources, resources_at_start, some_bytes
from tests.support.training import die, eventually

SIZE = 1 << 20


def _read(remote, holder, key=0, start=0, size=10):
    into = bytearray(size)
    return bytes(into[: remote.read(holder, key, start, memoryview(into))])


def _all_read_from_all(most_idle_links):
    remote_reads._MOST_IDLE_LINKS = most_idle_links
    world = join()
    before = resources_at_start(world)
    held = {(rank, key): some_bytes(SIZE, f"{rank}/{key}") for rank in range(3) for key in range(2)}
    remote = RemoteReads(world, "test", lambda key, start, stop: held[world.rank, key][start:stop], PATIENCE)

    def read_a_range(seed):
        choose = random.Random(seed)
        holder, key = (world.rank + choose.choice([1, 2])) % 3, choose.randrange(2)
        start, size = (
            choose.choice([0, SIZE, choose.randrange(SIZE)]),
            choose.choice([0, 1, 70_000, SIZE + 1]),
        )
        assert _read(remote, holder, key, start, size) == held[holder, key][start : start + size]

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(read_a_range, range(60)))
    assert len(remote._idle_links) <= most_idle_links
    dist.barrier()
    remote.close()
    eventually(lambda: resources(world) == before)
    with pytest.raises(LinkError, match="closed"):
        _read(remote, (world.rank + 1) % 3)


@pytest.mark.parametrize("most_idle_links", [1, 16])
def test_all_ranks_read_from_all_on_many_threads(most_idle_links):
    run(3, _all_read_from_all, most_idle_links)


def _serve_badly(key, start, stop):
    if key == 1:
        raise CorruptError("A block is damaged. " * 100)
    return b"more than was asked" if key == 0 else {}[key]


def _errors():
    world = join()
    remote = RemoteReads(world, "test", _serve_badly if world.rank else None, PATIENCE)
    if world.rank == 0:
        with pytest.raises(CorruptError, match="A block is damaged"):
            _read(remote, 1, key=1)
        with pytest.raises(CheckpointError, match="KeyError: 2"):
            _read(remote, 1, key=2)
        with pytest.raises(ValueError, match="cannot read from rank 0"):
            _read(remote, 0)
        assert _read(remote, 1, size=4) == b"more"


def test_an_error_of_the_holder_reaches_the_reader_who_goes_on():
    run(2, _errors)


def _holder_dies():
    world = join()
    remote = RemoteReads(world, "test", lambda *_: die() if world.rank == 1 else b"alive", PATIENCE)
    if world.rank == 1:
        threading.Event().wait()
    if world.rank == 0:
        for _ in range(10):
            with pytest.raises(LinkError, match="lost its link to rank 1"):
                _read(remote, 1)
        return _read(remote, 2)


def test_a_dead_holder_fails_fast_and_the_others_still_answer():
    assert outcomes(3, _holder_dies) == [b"alive", Died(-signal.SIGKILL), None]


def _nobody_serves():
    world = join()
    if world.rank == 1:
        return
    remote = RemoteReads(world, "impatient", None, 0.1)
    with pytest.raises(LinkError, match="could not connect to rank 1"):
        _read(remote, 1)
    remote._patience = PATIENCE * 10
    with pytest.raises(LinkError, match=r"within 0\.1 s"):
        _read(remote, 1)

    remote = RemoteReads(world, "patient", None, PATIENCE * 10)
    with ThreadPoolExecutor(8) as threads:
        reads = [threads.submit(_read, remote, 1) for _ in range(8)]
        eventually(lambda: remote._link_counts[1] == remote_reads._LINKS_PER_HOLDER)
        remote.close()
    assert all(isinstance(read.exception(), LinkError) for read in reads)


def test_an_absent_holder_costs_one_wait_which_close_ends():
    run(2, _nobody_serves)
