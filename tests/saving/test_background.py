"""Saves through the agent hold the values of their own step, and their failures are never lost."""

import gc
import multiprocessing
import os
import socket
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import ckptio
from ckptio.agent import admin, protocol
from ckptio.saving import background, slots
from harness.ranks import outcomes, run
from tests.support.gates import gated, warnings_logged
from tests.support.terminal import shown_on_a_terminal
from tests.support.training import assert_same, build, eventually, own_agent, rank, steps, train


def _slow_storage(url):
    state = {"w": torch.zeros(1000), "note": 0}
    with ckptio.Checkpointer(gated(url), state, memory_interval=1) as checkpointer:
        (url.parent / "hold").touch()
        for step in (100, 101, 102, 103):
            state["w"].fill_(step + rank() / 2)
            state["note"] = step
            future = checkpointer.save(step, durable=step == 100)
            if step == 100:
                stored = future
            else:
                assert (future.result().step, future.result().source) == (step, "memory")
        assert not stored.done() and steps(url) == []
        dist.barrier()
        (url.parent / "hold").unlink(missing_ok=True)
        return stored.result()


def test_snapshots_pass_a_slow_save_which_keeps_its_own_values(url):
    first, second = run(2, _slow_storage, url)
    assert first == second == ckptio.list_checkpoints(url)[0]
    assert 0 < first.blocked < first.elapsed and first.size == 8000 and first.rate > 0
    assert_same(
        ckptio.load(url),
        {"w": ckptio.ByRank({0: torch.full((1000,), 100.0), 1: torch.full((1000,), 100.5)}), "note": 100},
    )


def _back_to_back(url):
    state = {"w": torch.zeros(100_000)}
    with ckptio.Checkpointer(url, state) as checkpointer:
        for step in range(1, 9):
            state["w"].fill_(step)
            checkpointer.save(step, durable=step % 4 != 3)
            for _ in range(5):
                total = torch.tensor([rank() + step])
                dist.all_reduce(total)
                assert total == 2 * step + 1


@pytest.mark.parametrize(
    "launcher", [{"LOCAL_RANK": None, "GROUP_RANK": None, "RANK": None}, {"LOCAL_RANK": 0}], ids=str
)
def test_no_save_is_dropped_and_collectives_are_undisturbed_whatever_the_launcher_says(url, launcher):
    run(2, _back_to_back, url, env=launcher)
    assert steps(url) == [1, 2, 4, 5, 6, 8]
    assert all(ckptio.load(url, step=step)["w"].eq(step).all() for step in steps(url))


def _failing(url, then):
    with ckptio.Checkpointer(gated(url), {"w": torch.full((9,), rank())}, keep_last=1) as checkpointer:
        checkpointer.save(1).result()
        (url.parent / "fail").write_text("rank-00001")
        dist.barrier()
        assert "No space left" in str(checkpointer.save(2).exception())
        dist.barrier()
        (url.parent / "fail").unlink(missing_ok=True)
        with pytest.raises(ckptio.StorageError, match="No space left"):
            checkpointer.save(3) if then == "save" else getattr(checkpointer, then)()
        assert steps(url)[-1] == (3 if then == "save" else 1)  # It has stored its own step first.
        if then != "close":
            checkpointer.save(4)


@pytest.mark.parametrize("then", ["save", "wait", "close"])
def test_a_failure_on_one_node_reaches_every_rank_once(url, then):
    run(2, _failing, url, then, nodes=2)
    assert steps(url) == ([1] if then == "close" else [4])


def _failed_earlier(url):
    with ckptio.Checkpointer(gated(url), {"w": torch.ones(9)}, save_interval=1) as checkpointer:
        (url.parent / "fail").write_text("step-00000001")
        checkpointer.save(1)
        checkpointer.maybe_save(2)


def test_an_explicit_saves_failure_is_raised_by_maybe_save_and_does_not_cancel_its_save(url):
    assert all(isinstance(error, ckptio.StorageError) for error in outcomes(2, _failed_earlier, url))
    assert steps(url) == [2]


def _waits_in_the_store(url):
    with ckptio.Checkpointer(gated(url), {"w": torch.ones(9) * rank()}, timeout=60) as checkpointer:
        (url.parent / "hold").touch()
        future, store = checkpointer.save(1), dist.distributed_c10d._get_default_store()
        if rank() == 0:
            time.sleep(0.3)
            (url.parent / "hold").unlink()
            future.result()
            store.set("go", "")
        store.wait(["go"])  # As new_group does.


@pytest.mark.skipif(not hasattr(dist.Store, "clone"), reason="this torch cannot make a second client")
def test_a_commit_goes_through_while_training_blocks_in_the_store(url):
    run(2, _waits_in_the_store, url)
    assert steps(url) == [1]


def _agent_dies(url):
    with ckptio.Checkpointer(gated(url), {"w": torch.ones(9) * rank()}) as checkpointer:
        (url.parent / "hold").touch()
        future = checkpointer.save(1)
        if rank() == 1:
            eventually((url.parent / "writing").exists)
            own_agent().kill()
            (url.parent / "hold").unlink()
        with pytest.raises(ckptio.CoordinationError, match=r"agent of rank 1 .* has died"):
            checkpointer.wait()
        assert future.exception() and steps(url) == []
        dist.barrier()
        (url.parent / "hold").touch()
        future = checkpointer.save(2)
        assert not future.done()
        dist.barrier()
        (url.parent / "hold").unlink(missing_ok=True)


def test_a_dead_agent_fails_its_save_at_once_and_a_new_one_writes_the_next(url):
    run(2, _agent_dies, url, nodes=2)
    assert steps(url) == [2]


def _usage(process):
    return process.num_threads(), process.num_fds(), len(process.children())


def _falls_back(process, usage):
    """The kernel still counts a thread that has been joined, until that thread gets its turn to exit."""
    eventually(lambda: all(now <= before + 1 for before, now in zip(usage, _usage(process), strict=True)))


def _many_saves(url, count):
    gc.disable()
    state = build("fsdp2")
    state["bulk"] = torch.ones(1 << 18) * rank()
    train(state, range(1))
    with ckptio.Checkpointer(url, state, keep_last=2, memory_interval=1) as checkpointer:
        processes = [psutil.Process(), *([own_agent()] if rank() == 0 else [])]
        for step in range(1, count + 1):
            checkpointer.save(step, durable=step % 4 == 0)
            if step in (count // 5, count):
                checkpointer.wait()
                dist.barrier()
                eventually(lambda: not any(t.name == "ckptio-io" for t in threading.enumerate()))
            if step == count // 5:
                early = [(process, _usage(process), process.memory_info().rss) for process in processes]
                dist.barrier()
        for process, usage, memory in early:
            _falls_back(process, usage)
            assert process.memory_info().rss < memory + (8 << 20)
        staged = checkpointer._job.write_path._staging.size
    assert staged <= 2 * (state["bulk"].nbytes + 8000)
    assert not psutil.Process().children()
    assert "ckptio" not in Path("/proc/self/maps").read_text().replace("ckptio/", "")
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ckptio")]


@pytest.mark.exhaustive(but=["200"])
@pytest.mark.parametrize("count", [200, pytest.param(1000, marks=pytest.mark.slow)])
def test_resources_stay_flat_with_the_collector_off_and_nothing_is_left(url, count):
    run(2, _many_saves, url, count)
    assert steps(url) == [count - 4, count]
    assert not protocol.addresses(str(url))


def _short_of_memory(url, spare):
    if rank() == 1:
        slots.spare_memory = lambda: spare
    # That figure does not shrink when buffers are made ahead of the first save, so they would count twice.
    background.BackgroundPath.prepare_buffers = lambda *_, **__: None
    messages = warnings_logged()
    with ckptio.Checkpointer(
        url, {"w": torch.ones(1000) * rank()}, memory_interval=1, save_interval=3
    ) as checkpointer:
        for step in (1, 2, 3):
            checkpointer.maybe_save(step)
        return checkpointer._job.write_path._staging.size, " ".join(messages)


@pytest.mark.parametrize(
    ("spare", "staged", "words"), [(0, 0, "Saves will block"), (5000, 4000, "Snapshots will wait")]
)
def test_with_too_little_memory_on_one_node_all_use_less_and_say_so(url, spare, staged, words):
    (first, said), (second, _) = run(2, _short_of_memory, url, spare, nodes=2)
    assert first == second == staged and words in said
    assert steps(url)[-1] == 3


def _in_cgroup(url, group):
    from ckptio.agent.buffers import spare_memory

    (group / "cgroup.procs").write_text(str(os.getpid()))
    state = {"w": torch.ones(64 << 20)}
    assert spare_memory() < state["w"].nbytes
    with ckptio.Checkpointer(url, state) as checkpointer:
        checkpointer.resume()
        assert checkpointer.save(1).done()


def test_a_cgroup_limit_counts(url):
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    top, limit = (
        (f"memory{own['memory']}", "limit_in_bytes") if "memory" in own else (own.get("", "/")[1:], "max")
    )
    group = Path("/sys/fs/cgroup", top, f"ckptio-test-{os.getpid()}")
    try:
        try:
            group.mkdir()
            (group / f"memory.{limit}").write_text(str(440 << 20))
        except OSError as error:
            pytest.skip(f"cannot make a memory cgroup here: {error}")
        run(1, _in_cgroup, url, group)
    finally:
        if group.exists():
            eventually(lambda: not (group / "cgroup.procs").read_text())
            group.rmdir()
    assert steps(url) == [1]


def _prepared(url):
    state = build("plain") | {"bulk": torch.ones(1 << 20)}
    with ckptio.Checkpointer(url, state) as checkpointer:
        checkpointer.resume()
        staging = checkpointer._job.write_path._staging
        checkpointer._job.write_path._staging_thread.drain()
        touched = os.fstat(staging.buffers[0].fd).st_blocks * 512
        train(state, range(1))
        size = checkpointer.save(1).result().size
        assert size - 4096 <= touched and staging.size == size
        assert "torch" not in Path(f"/proc/{own_agent().pid}/maps").read_text()


def test_the_buffer_is_ready_before_the_first_save_and_the_agent_has_no_torch(url):
    run(1, _prepared, url)


def _saves_at_once(url):
    with ckptio.Checkpointer(url, {"w": torch.ones(1 << 20)}, memory_interval=1) as checkpointer:
        checkpointer.maybe_save(1)
        write_path = checkpointer._job.write_path
        write_path._staging_thread.drain()
        assert os.fstat(write_path._staging.buffers[1].fd).st_blocks * 512 >= 4 << 20


def test_the_second_buffer_is_made_ready_behind_a_first_save_that_comes_at_once(url):
    run(1, _saves_at_once, url)


def _as_nobody(address, result):
    os.setuid(65534)
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.connect(address)
        result.send(stranger.recv(1))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_cannot_reach_the_agent(url):
    with ckptio.Checkpointer(url, {"w": torch.ones(1)}) as checkpointer:
        checkpointer.save(1).result()
        (address,) = protocol.addresses(str(url))
        ours, theirs = multiprocessing.Pipe()
        stranger = multiprocessing.get_context("fork").Process(target=_as_nobody, args=(address, theirs))
        stranger.start()
        assert ours.poll(30) and ours.recv() == b""
        stranger.join()
        assert admin.inquire(address).steps == [1]


def test_storage_that_only_this_process_sees_is_written_without_the_agent():
    state = {"w": torch.arange(3)}
    with ckptio.Checkpointer(f"memory://{os.urandom(4).hex()}", state) as checkpointer:
        assert checkpointer.save(1).done()
        assert_same(ckptio.load(checkpointer.config.url), state)


def _refused_on_one_rank(url):
    state = {"note": object() if rank() else 1}
    with ckptio.Checkpointer(url, state) as checkpointer:
        with pytest.raises(ckptio.CheckpointError, match="On rank 1: Cannot save 'note'"):
            checkpointer.save(1)
        state["note"] = 2
        checkpointer.save(2)


def test_a_value_refused_on_one_rank_fails_the_save_on_all_and_the_next_works(url):
    assert outcomes(2, _refused_on_one_rank, url) == [None, None]
    assert steps(url) == [2]


def test_each_save_and_resume_logs_one_line(url, caplog):
    for _ in range(2):
        with ckptio.Checkpointer(url, {"w": torch.ones(250)}) as checkpointer:
            checkpointer.save(checkpointer.resume() + 1)
    new, saved, resumed, _ = [record.getMessage() for record in caplog.records]
    assert "new run" in new and all(
        words in saved for words in ("step 1", "1 kB", "blocked", "committed after", "/s")
    )
    assert all(words in resumed for words in ("Resumed step 1", "from storage", "1 kB", "/s"))


def _slow_progress():
    from ckptio.progress import progress

    with progress("Loading [b]step 1", 2000) as advance:
        time.sleep(1.05)
        advance(1000)


def test_a_long_load_shows_a_bar_on_a_terminal():
    (shown,) = run(1, shown_on_a_terminal, _slow_progress)
    assert "Loading [b]step 1" in shown and "1.0/2.0 kB" in shown
