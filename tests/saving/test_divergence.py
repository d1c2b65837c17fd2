"""When trained parameters turn NaN, the last state from before that stays, and is the one resumed."""

import io
import json
import threading
from contextlib import redirect_stdout, suppress
from itertools import count
from math import inf, nan

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import ckptio
from ckptio.cli import main
from ckptio.saving import agent_writes, background, committer, slots, snapshot_guard, stalls
from ckptio.store.write.divergence import FloatSpan, has_diverged
from ckptio.tensors.flatten import DTYPES
from harness.ranks import Died, outcomes, run
from tests.support.gates import gated, warnings_logged
from tests.support.training import build, die, flip, rank, steps

FLOATS = [
    name
    for name, dtype in DTYPES.items()
    if (dtype.is_floating_point or dtype.is_complex) and name not in ("float4_e2m1fn_x2", "bcomplex32")
]


def _job():
    return build("fsdp2" if dist.is_initialized() else "plain")


def _local(state):
    weight = state["model"].blocks["2"].up.weight.detach()
    return weight.to_local() if isinstance(weight, DTensor) else weight


def _become(state, step, bad=None):
    """The weight tells its step. `bad` goes into one element, on the last rank alone."""
    _local(state).fill_(step)
    if bad is not None and (not dist.is_initialized() or rank() == dist.get_world_size() - 1):
        _local(state)[-1, -1] = bad


def _save(url, script, end=None, **options):
    """One save for each letter of `script`: c is a checkpoint and s a snapshot, and a capital has a NaN."""
    state, messages = _job(), warnings_logged()
    with ckptio.Checkpointer(url, state, **options) as checkpointer:
        for step, letter in enumerate(script, checkpointer.resume() + 1):
            _become(state, step, nan if letter.isupper() else None)
            checkpointer.save(step, durable=letter in "cC")
        if end:
            end(checkpointer)
    return messages


def _crash(_):
    if dist.is_initialized():
        dist.barrier()
    die()


def _resume(url, step=None):
    state, messages = _job(), warnings_logged()
    with ckptio.Checkpointer(url, state) as checkpointer:
        step = checkpointer.resume(step)
    assert _local(state)[0].eq(step).all()
    return step, " ".join(messages)


def _listed(url):
    """The steps in commit order, negative if they are marked."""
    return [-info.step if info.diverged else info.step for info in ckptio.list_checkpoints(url)]


def _command(*arguments):
    with redirect_stdout(io.StringIO()) as output:
        assert main([*map(str, arguments)]) == 0
    return output.getvalue()


@pytest.mark.parametrize(
    ("world", "nodes", "options"),
    [
        (1, 1, {}),
        (1, 1, {"incremental": True, "compression": "zstd"}),
        (2, 2, {}),
        (2, 1, {"background": False}),
        (2, 2, {"background": False, "format": "zarr"}),
    ],
    ids=str,
)
def test_the_last_checkpoint_before_a_nan_stays_and_is_resumed(url, world, nodes, options):
    messages = run(world, _save, url, "ccCCCC", nodes=nodes, keep_last=3, **options)[0]
    assert steps(url) == [2, 4, 5, 6]
    assert _listed(url) == [2, -4, -5, -6]
    assert "at step 3, a trained parameter holds NaN" in messages[0]
    resumed = run(world, _resume, url, nodes=nodes)
    assert [step for step, _ in resumed] == [2] * world
    assert "Taking step 2" in resumed[0][1] and "step 4, 5, 6 hold NaN" in resumed[0][1]


def test_a_marked_step_is_shown_and_can_be_asked_for(url, caplog):
    run(1, _save, url, "cCC")
    assert ckptio.load(url)["model"]["blocks.2.up.weight"].eq(1).all() and "Taking step 1" in caplog.text
    assert ckptio.load(url, step=3)["model"]["blocks.2.up.weight"].isnan().sum() == 1
    ((step, said),) = run(1, _resume, url, 3)
    assert step == 3 and "though it holds NaN" in said
    listing = json.loads(_command("ls", url, "--json"))
    assert [(row["resume"], row["diverged"]) for row in listing] == [(True, False), *[(False, True)] * 2]
    assert _command("ls", url).count("NaN") == 2


def test_every_restart_takes_the_finite_step_until_one_gets_past_it(url):
    for _ in range(3):
        run(1, _save, url, "CC" if url.exists() else "cCC", keep_last=1)
        assert _listed(url) == [1, -3]
    run(1, _save, url, "ccc", keep_last=1)
    assert _listed(url) == [4]


def test_a_run_that_recovers_goes_on_as_usual(url):
    run(1, _save, url, "cCCcc", keep_last=2)
    assert _listed(url) == [4, 5]
    assert run(1, _resume, url) == [(5, "")]


def test_with_nothing_but_nan_the_newest_is_resumed_with_a_warning(url):
    run(1, _save, url, "CC")
    ((step, said),) = run(1, _resume, url)
    assert step == 2 and "No usable checkpoint is from before" in said


@pytest.mark.parametrize(("damaged", "kept"), [(False, [3, -5]), (True, [2, 3, -5])])
def test_gc_keeps_the_last_good_checkpoint_before_a_nan(url, damaged, kept):
    run(1, _save, url, "cccCC")
    if damaged:
        flip(next(url.glob("step-00000003-*/*.data")))
    _command("gc", url, "--keep-last", 1, "--yes")
    assert _listed(url) == kept
    assert run(1, _resume, url)[0][0] == kept[0]


def _nan_elsewhere(url):
    state = _job() | {"best": torch.tensor(0.0)}
    block = state["model"].blocks["0"]
    block.gain.detach().fill_(nan)
    block.up.bias.requires_grad_(False)
    block.register_buffer("seen", torch.zeros(3))
    with ckptio.Checkpointer(url, state, keep_last=1) as checkpointer:
        checkpointer.save(1)
        for tensor in (state["best"], block.up.bias, block.seen):
            tensor.fill_(nan)
        checkpointer.save(2, metrics={"loss": nan})


def test_nan_from_the_start_or_in_what_is_not_trained_changes_nothing(url):
    run(1, _nan_elsewhere, url)
    assert _listed(url) == [2]


def _one_bad_element(url, background):
    """The odd sizes put parameters of different types side by side, and the large one spans several files."""
    sizes = {torch.float32: 5_000_001, torch.bfloat16: 7, torch.float16: 5, torch.float64: 3, torch.cfloat: 9}
    model = torch.nn.ParameterList(torch.ones(size, dtype=dtype) for dtype, size in sizes.items())
    model.append(torch.ones(70, 90).t())
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    places = [(model[0], 4 << 20), *((parameter, at) for parameter in model for at in (0, -1))]
    with ckptio.Checkpointer(url, state, background=background, keep_last=1) as checkpointer:
        for step, (parameter, at) in enumerate(places):
            parameter.detach()[(at,) * parameter.ndim] = (nan, inf, -inf)[step % 3]
            assert checkpointer.save(step).result().diverged, (parameter.dtype, at)
            parameter.detach().fill_(-60000)
        assert not checkpointer.save(99).result().diverged


@pytest.mark.parametrize("background", [True, False])
def test_any_one_element_counts_and_so_does_infinity(url, background):
    run(1, _one_bad_element, url, background)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", FLOATS)
def test_the_scan_of_bytes_agrees_with_torch(name):
    """Every value of the narrow types, and of the wide ones every exponent with some mantissas."""
    dtype = DTYPES[name]
    part = dtype.to_real()
    rows = torch.zeros(1 << 12, dtype.itemsize, dtype=torch.uint8)
    rows[:, -1] = torch.arange(1 << 12) % 256
    if part.itemsize > 1:
        rows[:, -2] = torch.arange(1 << 12) // 256 * 17
    spans = [FloatSpan(0, dtype.itemsize, str(part).removeprefix("torch."))]
    expected = rows.view(part).double().isfinite().all(1).tolist()
    assert [not has_diverged(spans, row.numpy().data) for row in rows] == expected
    assert [snapshot_guard.all_finite([row.view(dtype)]) for row in rows[::7]] == expected[::7]
    assert not all(expected)


@pytest.mark.parametrize(
    ("world", "nodes", "script", "kept"),
    [
        (1, 1, "ssSSSS", [2, -6]),
        (2, 2, "csSSS", [1, 2, -5]),
        (2, 1, "ssCSS", [2, -3, -5]),
        (1, 1, "sSsSSS", [1, 3, -6]),
    ],
)
def test_the_last_finite_snapshot_is_committed_before_it_is_overwritten(url, world, nodes, script, kept):
    assert outcomes(world, _save, url, script, _crash, nodes=nodes) == [Died(-9)] * world
    assert [step for step, _ in run(world, _resume, url, nodes=nodes)] == [max(kept)] * world
    assert _listed(url) == kept


def test_finite_snapshots_stay_in_memory_and_diverged_ones_warn_once(url):
    assert run(1, _save, url, "ssscss") == [[]] and steps(url) == [4]
    ((message,),) = run(1, _save, url, "sSSS")
    assert "at step 6" in message and _listed(url) == [4, 5]


def _turn_back(checkpointer):
    assert checkpointer.resume() == 2 and _local(checkpointer.state).eq(2).all()


def test_a_running_job_goes_back_to_its_last_finite_snapshot(url):
    run(2, _save, url, "ssS", _turn_back)


def _killed_before_the_check(url, script):
    """The ranks never learn of the NaN, so it is up to the agents."""
    scan = snapshot_guard.has_diverged
    calls = count(1)

    def stalled(*arguments):
        if next(calls) == len(script):
            threading.Event().wait()
        return scan(*arguments)

    snapshot_guard.has_diverged = stalled
    _save(url, script, _crash)


@pytest.mark.parametrize(
    ("world", "script", "kept"),
    [(1, "sS", [1, -2]), (2, "ssS", [2, -3]), (2, "sC", [1, -2]), (2, "ss", [2]), (1, "SS", [-2])],
)
def test_a_rescue_marks_a_nan_and_keeps_the_snapshot_before_it(url, world, script, kept):
    assert outcomes(world, _killed_before_the_check, url, script, nodes=world) == [Died(-9)] * world
    assert [step for step, _ in run(world, _resume, url, nodes=world)] == [abs(kept[0])] * world
    assert _listed(url) == kept


def _peer_dies_before_its_check(url):
    def leave(_):
        raise InterruptedError

    def scan_or_die(*arguments):
        if rank() == 1 and next(calls) == 1:
            die()
        return scan(*arguments)

    scan, calls = snapshot_guard.has_diverged, count()
    snapshot_guard.has_diverged, stalls.PATIENCE = scan_or_die, 0.1
    _save(url, "sS", leave)


def test_a_failing_job_does_not_wait_for_the_check_of_a_dead_node(url):
    survivor, dead = outcomes(2, _peer_dies_before_its_check, url, nodes=2)
    assert isinstance(survivor, InterruptedError) and dead == Died(-9)
    assert [step for step, _ in run(2, _resume, url, nodes=2)] == [1, 1]
    assert _listed(url) == [1, -2]


def _with_one_buffer(url):
    state = _job()
    slots.spare_memory = lambda: 3000
    background.BackgroundPath.prepare_buffers = lambda *_, **__: None
    with suppress(InterruptedError), ckptio.Checkpointer(url, state, memory_interval=1) as checkpointer:
        for step in range(1, 6):
            _become(state, step, nan if step > 3 else None)
            checkpointer.maybe_save(step)
        assert checkpointer._job.write_path._slots.count == 1
        raise InterruptedError


def test_a_single_buffer_is_not_overwritten_with_nan(url):
    run(1, _with_one_buffer, url)
    assert run(1, _resume, url)[0][0] == 3
    assert _listed(url) == [3, -5]


def _beside_a_slow_save(url):
    state, check = _job(), snapshot_guard.SnapshotGuard.check_before_overwriting

    def check_and_release(guard, what, *arguments):
        check(guard, what, *arguments)
        if what.startswith("save(4"):
            (url.parent / "hold").unlink(missing_ok=True)

    snapshot_guard.SnapshotGuard.check_before_overwriting = check_and_release
    (url.parent / "hold").touch()
    with ckptio.Checkpointer(gated(url), state, memory_interval=1, keep_last=1) as checkpointer:
        for step in range(1, 6):
            _become(state, step, nan if step > 3 else None)
            checkpointer.save(step, durable=step == 1)


def test_a_snapshot_is_kept_while_the_other_buffer_is_being_written(url):
    run(2, _beside_a_slow_save, url)
    assert _listed(url) == [3]


def _diverging_behind_slow_commits(url):
    """Step 4 waits for a buffer, and meanwhile step 1 is pruned. It must not build on that one."""
    commit, may_commit = committer.commit_nodes, threading.Event()
    check = snapshot_guard.SnapshotGuard.check_before_overwriting
    committer.commit_nodes = lambda *args: may_commit.wait(60) and commit(*args)
    snapshot_guard.SnapshotGuard.check_before_overwriting = lambda *args: (check(*args), may_commit.set())
    model, table = torch.nn.Linear(4, 4), torch.zeros(1 << 20)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "table": table}
    bases, hand_over = {}, agent_writes.AgentWrites.hand_over

    def note_base(self, save, *args, **kwargs):
        bases[save.step] = save.write_plan.lineage.head
        hand_over(self, save, *args, **kwargs)

    agent_writes.AgentWrites.hand_over = note_base
    with ckptio.Checkpointer(url, state, incremental=True, keep_last=1, memory_interval=100) as checkpointer:
        may_commit.set()
        checkpointer.save(1).result()
        may_commit.clear()
        table.add_(1)
        checkpointer.save(2)
        checkpointer.save(3, durable=False)
        model.weight.data.fill_(float("nan"))
        table.zero_()
        checkpointer.save(4)
    return bases[4]


def test_an_incremental_save_builds_on_what_was_committed_while_it_waited(url):
    assert run(1, _diverging_behind_slow_commits, url)[0] >= 2
    assert not ckptio.load(url, step=4)["table"].any()
