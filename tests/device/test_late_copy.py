"""A save holds the values at the call, whatever writes to the GPU while the copy is under way."""

import os
import signal
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import ckptio
from ckptio import events
from ckptio.device import streams
from ckptio.errors import TornSnapshotError
from harness.ranks import Died, outcomes, run
from tests import gpusim
from tests.support.gpus import Trainee, checkpointer_for, local, own_gpu, set_room, use_small_chunks
from tests.support.training import rank, steps

pytestmark = pytest.mark.gpu

PLENTY = 1 << 30


def held():
    """On the simulator, keep the copies from running before the test's writes. A real GPU races them."""
    return gpusim.copies_held() if gpusim.is_active() else nullcontext()


def let_the_copies_run():
    torch.cuda.synchronize()


def swap_ema_in_and_back(trainee):
    kept = [local(parameter).clone() for parameter in trainee.parameters]
    for parameter, average in zip(trainee.parameters, trainee.ema, strict=True):
        local(parameter).copy_(average)
    let_the_copies_run()
    for parameter, value in zip(trainee.parameters, kept, strict=True):
        local(parameter).copy_(value)


def offload_the_moments_and_back(trainee):
    kept = [moment.clone() for moment in trainee.moments()]
    for moment in trainee.moments():
        moment.untyped_storage().resize_(0)
    filler = [torch.full_like(value, 7) for value in kept]  # It would get the freed memory.
    let_the_copies_run()
    del filler
    for moment, value in zip(trainee.moments(), kept, strict=True):
        moment.untyped_storage().resize_(value.nbytes)
        moment.copy_(value)


def weights(trainee):
    return [local(parameter) for parameter in trainee.parameters]


def sharded(model):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return fully_shard(model, mesh=dist.DeviceMesh.from_group(dist.group.WORLD, "cuda"))


def graphed():
    """Its step is replayed from a graph, and so runs no hook."""
    trainee = Trainee(capturable=True)
    trainee.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        trainee.step()
    trainee.step = graph.replay
    return trainee


TRAINEES = {
    "single-tensor step": lambda: Trainee(foreach=False),
    "foreach step": lambda: Trainee(foreach=True),
    "fused step": lambda: Trainee(fused=True),
    "BatchNorm": lambda: Trainee(middle=[nn.BatchNorm1d(96)]),
    "CUDA graph": graphed,
    "FSDP2": lambda: Trainee(wrap=sharded),
}
WRITERS = {
    "moments offloaded and back": offload_the_moments_and_back,
    "add_": lambda trainee: weights(trainee)[0].add_(1),
    "p.data.add_": lambda trainee: trainee.parameters[0].data.add_(1),
    "copy_": lambda trainee: trainee.ema[0].copy_(weights(trainee)[0]),
    "lerp_": lambda trainee: trainee.ema[0].lerp_(weights(trainee)[0], 0.5),
    "_foreach_add_": lambda trainee: torch._foreach_add_(weights(trainee), 1),
    "_foreach_mul_": lambda trainee: torch._foreach_mul_(weights(trainee), 0.9),
    "_foreach_copy_": lambda trainee: torch._foreach_copy_(trainee.ema, weights(trainee)),
    "_foreach_addcdiv_": lambda trainee: torch._foreach_addcdiv_(
        trainee.ema, weights(trainee), [torch.ones_like(value) for value in trainee.ema]
    ),
    "_foreach_lerp_": lambda trainee: torch._foreach_lerp_(trainee.ema, weights(trainee), 0.5),
    "_foreach_zero_ on moments": lambda trainee: torch._foreach_zero_(trainee.moments()),
    "an EMA swapped in and back": swap_ema_in_and_back,
}


def _is_exact(url, trainee, write, durable):
    """Whether the third save is. By then a snapshot has had its rehearsal, and may leave moments in place."""
    trainee.step()
    with checkpointer_for(url, trainee.state, memory_interval=1) as checkpointer:
        for step in (1, 2, 3):
            expected = trainee.values()
            with held():
                future = checkpointer.save(step, durable=durable)
                write(trainee)
                trainee.step()
            future.result()
        return checkpointer.resume() == 3 and trainee.holds(expected)


def _torn_by(url, room, durable):
    use_small_chunks()
    set_room(room)
    cases = {name: (Trainee, write) for name, write in WRITERS.items()}
    cases |= {name: (make, lambda trainee: None) for name, make in TRAINEES.items()}
    return [
        name for name, (make, write) in cases.items() if not _is_exact(url / name, make(), write, durable)
    ]


@pytest.mark.exhaustive(but=["mixed", "clones"])
@pytest.mark.parametrize(
    ("room", "durable"),
    [(PLENTY, True), (100_000, True), (0, True), (0, False)],
    ids=["clones", "mixed", "at once", "in place"],
)
def test_no_writer_tears_a_save(url, room, durable):
    assert run(1, _torn_by, url, room, durable) == [[]]


def _writer_on_a_side_stream(url):
    use_small_chunks()
    trainee, side = Trainee(), torch.cuda.Stream()
    with checkpointer_for(url, trainee.state) as checkpointer:
        for step in (1, 2):
            trainee.step()
            expected = trainee.values()
            with held():
                checkpointer.save(step)
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    torch._foreach_add_(trainee.ema, 1)
                side.synchronize()
            checkpointer.wait()
        return checkpointer.resume() == 2 and trainee.holds(expected)


def test_a_stream_that_follows_training_does_not_overtake_the_clones(url):
    assert run(1, _writer_on_a_side_stream, url) == [True]


# Moments that stay in place


def reset_moments(trainee):
    """On the last rank only."""
    if rank() or not dist.is_initialized():
        torch._foreach_zero_(trainee.moments())
    torch.cuda.current_stream().synchronize()


def swap_moments_and_back(trainee):
    kept = [moment.clone() for moment in trainee.moments()]
    reset_moments(trainee)
    let_the_copies_run()
    torch._foreach_copy_(trainee.moments(), kept)


def capture_and_replay(trainee):
    graph = torch.cuda.CUDAGraph()
    graph_stream = torch.cuda.Stream()
    with torch.cuda.stream(graph_stream):  # `torch.cuda.graph` would wait for the copy first.
        graph.capture_begin()
        trainee.step()
        graph.capture_end()
    graph.replay()
    torch.cuda.current_stream().synchronize()


def _until_torn(checkpointer, trainee, write):
    """Snapshots 1 and 2 are whole, and `write` comes for the first time after the third. Gives the second's values."""
    for step in (1, 2):
        trainee.step()
        kept = trainee.values()
        checkpointer.save(step, durable=False).result()
    trainee.step()
    with gpusim.copies_held():
        future = checkpointer.save(3, durable=False)
        write(trainee)
    checkpointer.wait()
    return kept, future.exception()


def _trainee_with_no_room():
    use_small_chunks()
    set_room(0)
    return Trainee(capturable=not dist.is_initialized())


def _after_a_torn_snapshot(url, write):
    trainee, seen = _trainee_with_no_room(), []
    with checkpointer_for(url, trainee.state, memory_interval=1, listeners=[seen.append]) as checkpointer:
        kept, error = _until_torn(checkpointer, trainee, write)
        assert checkpointer.resume() == 2 and trainee.holds(kept)

        for step in (3, 4):  # It has learnt.
            trainee.step()
            expected = trainee.values()
            with gpusim.copies_held():
                checkpointer.maybe_save(step)
                write(trainee)
            checkpointer.wait()
        assert checkpointer.resume() == 4 and trainee.holds(expected)
    return type(error), [event.step for event in seen if isinstance(event, events.SaveFailed)]


@pytest.mark.gpusim
@pytest.mark.parametrize("write", [reset_moments, swap_moments_and_back, capture_and_replay])
def test_a_torn_snapshot_is_dropped_and_training_goes_on(url, write):
    assert run(1, _after_a_torn_snapshot, url, write) == [(TornSnapshotError, [3])]
    assert steps(url) == [2, 4]


@pytest.mark.gpusim
def test_all_ranks_go_back_past_a_snapshot_that_is_torn_on_one(url):
    assert run(2, _after_a_torn_snapshot, url, reset_moments) == [(type(None), []), (TornSnapshotError, [3])]


def _killed_after_a_torn_snapshot(url):
    trainee = _trainee_with_no_room()
    with checkpointer_for(url, trainee.state, memory_interval=1) as checkpointer:
        kept, _ = _until_torn(checkpointer, trainee, reset_moments)
        torch.save(kept, url.parent / f"kept{rank()}")
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)


def _restarted(url):
    trainee = Trainee()
    with ckptio.Checkpointer(url, trainee.state) as checkpointer:
        return checkpointer.resume(), trainee.holds(torch.load(url.parent / f"kept{rank()}"))


@pytest.mark.gpusim
def test_the_agents_rescue_the_snapshot_before_a_torn_one(url):
    assert outcomes(2, _killed_after_a_torn_snapshot, url, nodes=2) == [Died(-9)] * 2
    assert run(2, _restarted, url, nodes=2) == [(2, True)] * 2


def _left_in_place(url, durable, **options):
    """For each of three saves with no room, whether chunks were still to be copied when it returned."""
    trainee = _trainee_with_no_room()
    left = []
    with checkpointer_for(url, trainee.state, memory_interval=1, **options) as checkpointer:
        for step in (1, 2, 3):
            trainee.step()
            with gpusim.copies_held():
                future = checkpointer.save(step, durable=durable)
                left.append(gpusim.pending(streams._side_stream(own_gpu())) > 0)
                with gpusim.counting() as in_the_step:
                    trainee.step()
            assert in_the_step.thread.host_waits == 0
            future.result()
    return left


@pytest.mark.gpusim
@pytest.mark.parametrize(
    ("durable", "options", "in_place"),
    [(False, {}, [False, True, True]), (True, {}, [False] * 3), (False, {"late_copy": False}, [False] * 3)],
)
def test_only_a_snapshot_leaves_moments_in_place_and_only_after_a_rehearsal(url, durable, options, in_place):
    assert run(1, _left_in_place, url, durable, **options) == [in_place]
