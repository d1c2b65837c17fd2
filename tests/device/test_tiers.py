"""State on a GPU goes through the replicas and the disks as it was at the call."""

import pytest

import ckptio
from harness import nodes
from harness.ranks import host_of, run
from tests.support.gates import gated
from tests.support.gpus import Trainee, checkpointer_for, set_room, use_small_chunks
from tests.support.training import assert_same, steps
from tests.tiers.support import TWO, disk_of, lose, set_gate

pytestmark = pytest.mark.gpu


def _train_and_crash(url, room):
    use_small_chunks()
    set_room(room)
    trainee = Trainee()
    ckpt = ckptio.Checkpointer(
        gated(url), trainee.state, memory_interval=1, local_dir=disk_of(url, host_of())
    )
    set_gate(url, "hold")
    trainee.step()
    for step in (1, 2, 3, 4):
        values = trainee.values()
        future = ckpt.maybe_save(step)
        trainee.step()
        future.result()
    return [value.cpu() for value in values]


def _restart(url):
    trainee = Trainee()
    with checkpointer_for(gated(url), trainee.state, local_dir=disk_of(url, host_of())) as ckpt:
        assert ckpt.resumed.step == 4 and "another node" in ckpt.resumed.source
        set_gate(url, "hold", is_closed=False)
    return [value.cpu() for value in trainee.values()]


@pytest.mark.parametrize(("room", "are_all_killed"), [(1 << 30, False), (0, True)])
def test_a_lost_node_costs_no_bit_of_the_state_on_a_gpu(url, room, are_all_killed):
    saved = run(2, _train_and_crash, url, room, nodes=2, hosts=TWO)
    if are_all_killed:
        nodes.kill_everything(url)
    lose(url, "a")
    assert_same(run(2, _restart, url, nodes=2, hosts=TWO), saved)
    assert steps(url) == [4]
