"""Snapshots under `local_dir` in real jobs, and how a damaged copy falls to the next."""

import shutil

import pytest

from ckptio import events
from ckptio.cli import main
from ckptio.errors import ConfigError, CorruptError, StorageError
from ckptio.format.records import BLOCK
from harness import nodes
from harness.files import files, flip_bit
from harness.ranks import run
from tests.support.training import data_files, rank, steps
from tests.tiers.support import (
    THREE,
    TWO,
    Script,
    assert_nothing_is_left,
    barrier,
    crash,
    disk_of,
    lose,
    on_hosts,
    part_files,
    restart,
)

HEAD = 64 << 10
"""What comes before the stream in the files of these small parts."""


def damage_stream(path, block):
    flip_bit(path, HEAD + block * BLOCK + 100_000, bit=3)


def damage_record(path):
    flip_bit(path, len(path.read_bytes()[:HEAD].rstrip(b"\0")) - 1, bit=7)


def test_the_disks_survive_every_process_and_one_node(url):
    on_hosts(THREE, crash, url, disk=True)
    nodes.kill_everything(url)
    lose(url, "b")
    assert on_hosts(("c", "x", "a"), restart, url, disk=True) == (3, "local disk and another node")
    assert steps(url) == [3]
    assert_nothing_is_left(url)


def _save_many_times(url):
    script = Script(url, disk=True, memory_interval=1, save_interval=4)
    counts = []
    for step in range(1, 14):
        script.maybe_save(step).result()
        script.ckpt.wait()
        counts.append(len(files(disk_of(url, TWO[rank()]))))
        barrier()
    script.close()
    return max(counts)


def test_the_disk_holds_two_saves_and_is_empty_in_the_end(url):
    assert on_hosts(TWO, _save_many_times, url) == 4
    assert_nothing_is_left(url)


def _give_each_rank_a_folder(url):
    with pytest.raises(ConfigError, match="ranks of one node need the same `local_dir`"):
        Script(url, local_dir=disk_of(url, rank()))


def test_the_ranks_of_a_node_need_the_same_folder(url):
    run(2, _give_each_rank_a_folder, url)


def _lose_the_disk_for_a_while(url):
    script = Script(url, disk=True, memory_interval=1, save_interval=3)
    script.maybe_save(1).result()
    disk = disk_of(url, "b")
    if rank() == 1:
        shutil.rmtree(disk)
        disk.touch()
    assert isinstance(script.maybe_save(2).exception(), StorageError)
    script.maybe_save(3).result()
    script.ckpt.wait()
    if rank() == 1:
        disk.unlink()
    script.maybe_save(4).result()
    assert len(part_files(url, "b", number=4)) == 2
    barrier()
    script.close()


def test_training_goes_on_while_a_disk_fails(url):
    on_hosts(TWO, _lose_the_disk_for_a_while, url)
    assert steps(url) == [3]


def test_each_block_and_each_record_comes_from_a_copy_in_which_it_is_intact(url):
    on_hosts(TWO, crash, url, disk=True, snapshots=[1])
    for agent in nodes.agents(url, "b"):
        nodes.flip_in_buffers(agent, nodes.REPLICA, offset=100_000)
    nodes.kill_everything(url, host="a")
    (own,) = part_files(url, "a", of_rank=0)
    (replica,) = part_files(url, "b", of_rank=0)
    damage_record(own)
    damage_stream(own, block=1)
    damage_stream(replica, block=2)

    assert on_hosts(TWO, restart, url, disk=True) == (1, "memory and local disk and another node")
    assert main(["verify", str(url)]) == 0


def _fall_back(url):
    script = Script(url, disk=True)
    step = script.resume()
    script.close()
    assert rank() or [event.step for event in script.events if isinstance(event, events.FellBack)][-1] == step
    return step


@pytest.mark.parametrize(
    ("damaged", "resumed"), [pytest.param([3], 2, marks=pytest.mark.slow), ([2, 3], 1)], ids=["one", "both"]
)
def test_a_snapshot_with_no_intact_copy_gives_way_to_the_save_before(url, damaged, resumed):
    on_hosts(TWO, crash, url, disk=True, committed=[1])
    nodes.kill_everything(url)
    for host in TWO:
        damage_stream(*part_files(url, host, number=3, of_rank=1), block=1)
        if 2 in damaged:
            damage_record(*part_files(url, host, number=2, of_rank=1))
    assert on_hosts(TWO, _fall_back, url) == resumed
    assert steps(url)[-1] == resumed


def _refuse_to_start_anew(url):
    script = Script(url, disk=True)
    script.open_gate()
    for wanted in (None, 3, None):
        with pytest.raises(CorruptError, match="its snapshots are damaged"):
            script.resume(wanted)
    script.close()


def test_a_run_with_only_damaged_snapshots_is_not_taken_for_new(url):
    on_hosts(("a",), crash, url, disk=True)
    nodes.kill_everything(url)
    for path in part_files(url, "a"):
        damage_stream(path, block=0)
    on_hosts(("a",), _refuse_to_start_anew, url)
    assert len(part_files(url, "a")) == 2


def _commit_and_die(url, **options):
    script = Script(url, disk=True, **options)
    script.save(1).result()
    script.ckpt.wait()


@pytest.mark.parametrize("options", [{}, pytest.param({"compression": "zstd"}, marks=pytest.mark.slow)])
def test_a_committed_step_is_read_from_the_nodes(url, options):
    on_hosts(TWO, _commit_and_die, url, **options)
    nodes.kill_everything(url)
    lose(url, "a")
    assert on_hosts(TWO, restart, url, disk=True) == (1, "local disk and another node")
    assert steps(url) == [1]


@pytest.mark.slow
def test_the_storage_and_a_disk_make_up_for_each_other(url):
    on_hosts(("a",), _commit_and_die, url)
    nodes.kill_everything(url)
    damage_stream(*part_files(url, "a"), block=0)
    flip_bit(*data_files(url), BLOCK + 100_000, bit=0)
    assert on_hosts(("a",), restart, url, disk=True) == (1, "local disk and storage")
