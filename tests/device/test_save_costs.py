"""What a save of a GPU's state costs: waits, copies, pinning and the GPU's memory."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ckptio
from ckptio.backends.buffers import aligned
from ckptio.device import pinning
from ckptio.saving import background, buffer_pool, slots, staging_buffer
from harness.ranks import run
from tests import gpusim
from tests.support.gates import gated, warnings_logged
from tests.support.gpus import Trainee, checkpointer_for, own_gpu, set_room, use_small_chunks
from tests.support.training import assert_same, eventually, rank, steps

pytestmark = pytest.mark.gpusim

MIB = 1 << 20


def with_frozen_layer(model):
    model[0].requires_grad_(False)
    return DistributedDataParallel(model)


def sharded(model):
    return fully_shard(model, mesh=dist.DeviceMesh.from_group(dist.group.WORLD, "cuda"))


def _later_saves(url, trainees):
    """The names of the setups in which a later save waits, copies unpinned, or uploads anything."""
    use_small_chunks()
    costly = {}
    for name in trainees:
        trainee = TRAINEES[name]()
        with checkpointer_for(url / name, trainee.state, save_interval=2, memory_interval=1) as checkpointer:
            for step in range(1, 5):
                trainee.step()
                expected = trainee.values()
                with gpusim.counting() as counts:
                    future = checkpointer.maybe_save(step)
                    future.result()
                own = counts.thread
                wasted = own.host_waits + own.copies_waited_for + counts.d2h_pageable
                if step > 1 and wasted + counts.h2d_pageable + counts.h2d_pinned:
                    costly[name, step] = repr(own), repr(counts)
            trainee.step()
            assert checkpointer.resume() == 4 and trainee.holds(expected)
    return costly


TRAINEES = {
    "plain": lambda: Trainee(middle=[nn.BatchNorm1d(96)]),
    "fused": lambda: Trainee(fused=True),
    "DDP": lambda: Trainee(wrap=DistributedDataParallel),
    "DDP with a frozen layer": lambda: Trainee(wrap=with_frozen_layer, fused=True),
    "FSDP2": lambda: Trainee(wrap=sharded, fused=True),
}


@pytest.mark.parametrize(
    ("world", "trainees"), [(1, ["plain", "fused"]), (2, ["DDP", "DDP with a frozen layer", "FSDP2"])]
)
def test_with_room_training_waits_for_no_copy_and_none_is_unpinned(url, world, trainees):
    assert run(world, _later_saves, url, trainees) == [{}] * world


def _snapshots_beside_a_write(url, spare):
    slots.spare_memory = lambda: spare
    background.BackgroundPath.prepare_buffers = lambda *_, **__: None
    trainee, waits = Trainee(), []
    trainee.step()
    with checkpointer_for(gated(url), trainee.state, memory_interval=1) as checkpointer:
        (url.parent / "hold").touch()
        checkpointer.save(1)
        for step in (2, 3, 4):
            trainee.step()
            with gpusim.counting() as counts:
                checkpointer.save(step, durable=False)
            waits.append(counts.thread.host_waits)
        (url.parent / "hold").unlink()
    return waits


@pytest.mark.parametrize(("spare", "waits"), [(1 << 30, [0, 0, 0]), (MIB, [0, 1, 1])])
def test_snapshots_beside_a_write_wait_only_if_the_host_has_no_third_buffer(url, spare, waits):
    assert run(1, _snapshots_beside_a_write, url, spare) == [waits]


def _many_tensors(url, background):
    kinds = [torch.float32, torch.bfloat16]
    state = {
        f"t{n}": torch.full((8, 8), n % 200, dtype=kinds[n // 1000], device=own_gpu()) for n in range(2000)
    }
    with checkpointer_for(url, state, background=background) as checkpointer:
        checkpointer.save(1).result()
        with gpusim.counting() as counts:
            checkpointer.save(2).result()
    assert_same(ckptio.load(url)["t1999"].cpu(), state["t1999"].cpu())
    assert gpusim.registered_bytes() == 0
    return counts.d2h_pinned, counts.d2h_pageable, counts.kernels + counts.d2d


@pytest.mark.parametrize("background", [True, False])
def test_many_tensors_take_few_calls_and_no_unpinned_copy(url, background):
    assert run(1, _many_tensors, url, background) == [(1, 0, 3)]


def _first_save(url, moves_late):
    staging_buffer._SEGMENT = 2 * MIB
    model = nn.Linear(1000, 1000)
    optimizer = torch.optim.AdamW(model.parameters())
    if not moves_late:
        model.to(own_gpu())
    with checkpointer_for(url, {"model": model, "optimizer": optimizer}, save_interval=2) as checkpointer:
        model.to(own_gpu())
        model(torch.ones(1000, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        checkpointer.maybe_save(1)
        checkpointer._job.write_path._staging_thread.drain()
        registered = gpusim.registered_bytes()
        size = checkpointer.maybe_save(2).result().size
        assert size <= registered == gpusim.registered_bytes()

        checkpointer.state["more"] = torch.ones(MIB, device="cuda")
        with gpusim.counting() as counts:
            checkpointer.save(3).result()
        assert counts.d2h_pageable == 0 and 4 * MIB <= counts.bytes_pinned < 5 * MIB
    assert_same(ckptio.load(url)["model"]["weight"].cpu(), model.weight.detach().cpu())
    return gpusim.registered_bytes()


@pytest.mark.parametrize("moves_late", [False, True])
def test_the_buffer_is_pinned_before_the_first_save_and_only_its_growth_later(url, moves_late):
    assert run(1, _first_save, url, moves_late) == [0]


def _refused(url):
    messages, trainee = warnings_logged(), Trainee()
    for in_background in (True, False):
        with checkpointer_for(
            url / str(in_background), trainee.state, background=in_background
        ) as checkpointer:
            for step in (1, 2):
                trainee.step()
                expected = trainee.values()
                checkpointer.save(step)
            trainee.step()
            assert checkpointer.resume() == 2 and trainee.holds(expected)
    return [message for message in messages if "would not pin the staging" in message]


def test_saves_work_if_cuda_refuses_to_pin(url):
    (messages,) = run(1, _refused, url, env={"GPUSIM_REFUSE_PIN": 1})
    assert len(messages) == 1


def _transposed(url, background):
    use_small_chunks(MIB)
    set_room(0)
    matrix = torch.arange(6 * MIB, device=own_gpu(), dtype=torch.int32).view(2048, -1).t()
    torch.cuda.reset_peak_memory_stats()
    with checkpointer_for(url, {"matrix": matrix}, background=background) as checkpointer:
        checkpointer.save(1)
    extra = torch.cuda.max_memory_allocated() - matrix.nbytes
    assert torch.equal(ckptio.load(url)["matrix"].cpu(), matrix.cpu())
    return extra / matrix.nbytes


@pytest.mark.parametrize("background", [True, False])
def test_a_transposed_tensor_is_not_copied_whole_on_the_gpu(url, background):
    (share,) = run(1, _transposed, url, background)
    assert share <= 0.5


# The GPU's memory. It has 200 MiB here, of which ckptio leaves 10 alone.

SMALL_GPU = {"GPUSIM_MEMORY_MB": 200}


def use_memory(size):
    torch.empty(size, dtype=torch.uint8, device="cuda")


def cloned_mib(checkpointer, step):
    with gpusim.counting() as counts:
        checkpointer.save(step).result()
    return counts.d2d_bytes // MIB


def _beside_a_peak(url):
    use_small_chunks(10 * MIB)
    state = {"weight": torch.ones(60 * MIB, dtype=torch.uint8, device=own_gpu())}
    cloned = []
    with checkpointer_for(url, state, keep_last=1) as checkpointer:
        for step, peak in enumerate([60, 60, 100, 100, 130], 1):
            if step in (3, 5):  # The allocator would otherwise keep the smaller block too.
                torch.cuda.empty_cache()
            use_memory(peak * MIB)
            cloned.append(cloned_mib(checkpointer, step))
        assert torch.cuda.memory_stats()["num_alloc_retries"] == 0
    return cloned


def test_clones_take_only_the_room_above_the_peak(url):
    assert run(1, _beside_a_peak, url, env=SMALL_GPU) == [[60, 60, 30, 30, 0]]


def _after_a_forgotten_peak(url, limit):
    use_small_chunks(10 * MIB)
    state = {"weight": torch.ones(60 * MIB, dtype=torch.uint8, device=own_gpu())}
    limit()
    with checkpointer_for(url, state, keep_last=1) as checkpointer:
        first = cloned_mib(checkpointer, 1)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        return first, cloned_mib(checkpointer, 2)


def an_emptied_cache():
    use_memory(110 * MIB)
    torch.cuda.empty_cache()


def a_memory_fraction():
    torch.cuda.set_per_process_memory_fraction(0.45)


@pytest.mark.parametrize("limit", [an_emptied_cache, a_memory_fraction])
def test_the_room_minds_a_peak_that_is_over_and_a_limit(url, limit):
    assert run(1, _after_a_forgotten_peak, url, limit, env=SMALL_GPU) == [(20, 20)]


def _a_larger_step(url):
    """An evaluation needs more than training ever did, while the clones are still on their way."""
    use_small_chunks(10 * MIB)
    weight = torch.ones(60 * MIB, dtype=torch.uint8, device=own_gpu())
    with checkpointer_for(url, {"weight": weight}) as checkpointer, gpusim.copies_held():
        with gpusim.counting() as counts:
            checkpointer.save(1)
        weight.zero_()
        torch.full((140 * MIB,), 7, dtype=torch.uint8, device="cuda")
    return counts.d2d_bytes // MIB, bool(ckptio.load(url)["weight"].eq(1).all())


def test_training_can_take_the_memory_of_the_clones_back(url):
    assert run(1, _a_larger_step, url, env=SMALL_GPU) == [(60, True)]


def _with_little_memory(url, unused):
    """Gives how often the allocator had to empty training's cache, and whether moments were left in place."""
    use_small_chunks(MIB)
    trainee = Trainee(width=1000)
    trainee.step()
    use_memory(torch.cuda.mem_get_info()[0] - unused)
    with checkpointer_for(url, trainee.state, memory_interval=1) as checkpointer:
        for step in (1, 2, 3):
            trainee.step()
            checkpointer.save(step, durable=False).result()
        in_place = checkpointer._job.write_path._step_guard._late is not None
    return torch.cuda.memory_stats()["num_alloc_retries"], in_place


@pytest.mark.parametrize(("unused", "in_place"), [(4 * MIB, False), (40 * MIB, True)])
def test_snapshots_of_a_nearly_full_gpu_leave_trainings_cache_alone(url, unused, in_place):
    assert run(1, _with_little_memory, url, unused, env={"GPUSIM_MEMORY_MB": 800}) == [(0, in_place)]


def _with_no_memory_at_all(url):
    """ckptio thinks that there is room, as if another process had just taken it."""
    use_small_chunks()
    set_room(1 << 30)
    trainee = Trainee(width=600)
    with checkpointer_for(url, trainee.state, memory_interval=1) as checkpointer:
        for step, room in enumerate([1 << 30, 0, 0, 0], 1):
            set_room(room)
            trainee.step()
            expected = trainee.values()
            checkpointer.wait()
            torch.cuda.empty_cache()
            filler = fill_the_gpu() if step in (1, 4) else None
            checkpointer.save(step, durable=False).result()
            del filler
        return checkpointer.resume() == 4 and trainee.holds(expected)


def fill_the_gpu():
    filler, size = [], 64 * MIB
    while size >= 64 << 10:
        try:
            filler.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            size //= 4
    return filler


def test_a_save_needs_none_of_the_memory_of_a_full_gpu(url):
    assert run(1, _with_no_memory_at_all, url, env=SMALL_GPU) == [True]


# Replicas


def _replicas_that_part(url, durable, largest_standby):
    """They are equal at the first two saves. Gives the sizes of four, in copies of the state."""
    buffer_pool.LARGEST_STANDBY = largest_standby
    use_small_chunks()
    torch.manual_seed(0)
    wide = torch.randn(600, 1000).to(own_gpu())
    state = {"wide": wide, "tied": wide, "odd": torch.ones(3, dtype=torch.bool, device="cuda")}
    state |= {"host": torch.ones(5), "empty": torch.ones(0, 3, device="cuda"), "epoch": 3}
    sizes, waits = [], []
    with checkpointer_for(url, state, memory_interval=1) as checkpointer:
        for step in (1, 2, 3, 4):
            wide[-1, -1] = step + (rank() if step > 2 else 0)
            with gpusim.copies_held(), gpusim.counting() as counts:
                future = checkpointer.save(step, durable=durable)
                wide[-1, -1].zero_()
                state["host"].add_(1)
            waits.append(counts.thread.host_waits)
            sizes.append(future.result().size // wide.nbytes)
            if step == 3:
                assert checkpointer.resume() == 3
                assert (wide[-1, -1].item(), state["host"][0].item()) == (3 + rank(), 3)
    return sizes, waits[1:3]


@pytest.mark.parametrize("durable", [True, False])
def test_replicas_that_turn_out_to_differ_after_the_call_are_each_stored(url, durable):
    assert run(2, _replicas_that_part, url, durable, 1 << 30) == [([1, 1, 2, 2], [0, 0])] * 2
    assert steps(url) == ([1, 2, 3, 4] if durable else [3])


def test_large_replicas_cost_one_wait_for_their_proofs(url):
    for sizes, waits in run(2, _replicas_that_part, url, True, 0):
        assert sizes == [1, 1, 2, 2] and waits[0] == 1


def _nan_on_one_replica(url):
    trainee = Trainee(wrap=DistributedDataParallel)
    with checkpointer_for(url, trainee.state, memory_interval=1) as checkpointer:
        for step in (1, 2, 3):
            trainee.step()
            if step == 3 and rank() == 1:
                trainee.parameters[0].data.fill_(float("nan"))
            checkpointer.save(step, durable=False).result()
        return checkpointer.resume()


def test_the_snapshot_before_nan_on_one_replica_is_kept(url):
    assert run(2, _nan_on_one_replica, url) == [2, 2]


# Pinning


def _interrupted_while_pinning():
    memory, device = aligned(MIB), own_gpu()
    torch.ones(1, device=device)

    def interrupted(device, call):
        call()
        raise KeyboardInterrupt

    with mock.patch.object(pinning, "call_with_deadline", interrupted), pytest.raises(KeyboardInterrupt):
        pinning.PinnedRange(memory, device)
    eventually(lambda: not gpusim.registered_bytes())

    # One that nobody unpins keeps its memory mapped.
    mapping = weakref.ref(memory.obj)
    assert pinning.PinnedRange(memory, device).is_pinned
    del memory
    gc.collect()
    return mapping() is not None


def test_an_interrupt_leaves_nothing_pinned_and_pinned_memory_is_never_unmapped():
    assert run(1, _interrupted_while_pinning) == [True]
