"""The agent outlives the trainer: it commits what it can, serves the restart, and then goes."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import ckptio
from ckptio.agent import admin, protocol
from ckptio.store.read.checkpoint import Checkpoint
from ckptio.store.read.verify import Verifier
from ckptio.store.run import Run
from harness import nodes
from harness.ranks import Died, Job, outcomes, run
from tests.support.gates import gated
from tests.support.training import assert_same, build, die, eventually, gather, own_agent, rank, steps, train

KILLED = Died(-9)


def _value(step):
    return torch.full((1000,), step + rank() / 10)


def _crash(url, saves, hold=False, behind=False, error=None):
    """`saves` maps steps to whether they are durable. A rank that is `behind` loses the last one."""
    state = {"w": _value(0)}
    with ckptio.Checkpointer(gated(url) if hold else url, state) as checkpointer:
        checkpointer.resume()
        if hold:
            (url.parent / "hold").touch()
        for step, durable in saves.items():
            if behind and rank() == 1 and step == max(saves):
                checkpointer._job.write_path._writes.hand_over = lambda *_, **__: None
            state["w"].copy_(_value(step))
            checkpointer.save(step, durable=durable)
        if dist.is_initialized():
            dist.barrier()
        if error:
            raise error
        die()


def _restart(url, **options):
    state = {"w": _value(0)}
    with ckptio.Checkpointer(url, state, **options) as checkpointer:
        step = checkpointer.resume()
    assert_same(state["w"], _value(step))
    return step, checkpointer.resumed and checkpointer.resumed.source


def _all_gone(url):
    eventually(lambda: not protocol.addresses(str(url)))


@pytest.mark.parametrize(("world", "nodes"), [(1, 1), (2, 1), (2, 2)])
def test_the_newest_snapshot_is_committed_and_served_from_memory(url, world, nodes):
    assert outcomes(world, _crash, url, {1: True, 2: False, 3: False}, nodes=nodes) == [KILLED] * world
    assert run(world, _restart, url, nodes=nodes) == [(3, "memory")] * world
    assert steps(url) == [1, 3]
    _all_gone(url)
    assert run(world, _restart, url, nodes=nodes) == [(3, "storage")] * world


def test_a_path_that_is_not_unicode_reaches_ranks_and_agents(url):
    url = url.with_name(os.fsdecode(b"caf\xe9"))
    assert outcomes(2, _crash, url, {1: False}) == [KILLED] * 2
    assert run(2, _restart, url) == [(1, "memory")] * 2


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_snapshot_that_one_rank_lacks_is_passed_over(url, nodes):
    outcomes(2, _crash, url, {1: False, 2: False}, behind=True, nodes=nodes)
    assert run(2, _restart, url, nodes=nodes) == [(1, "memory")] * 2


def _first_node_lags(url):
    """It never gets the durable save, and its agent stands still until the test lets it go on."""
    state = {"w": _value(1)}
    with ckptio.Checkpointer(url, state, replicas=0) as checkpointer:
        checkpointer.save(1, durable=False)
        if rank() == 0:
            checkpointer._job.write_path._writes.hand_over = lambda *_, **__: None
        state["w"].copy_(_value(2))
        checkpointer.save(2)
        if rank() == 0:
            own_agent().suspend()
            (url.parent / "agent").write_text(str(own_agent().pid))
        dist.barrier()
        die()


def test_nodes_settle_on_the_same_snapshot_whichever_makes_its_offer_first(url):
    assert outcomes(2, _first_node_lags, url, nodes=2) == [KILLED] * 2
    try:
        eventually(lambda: any(url.glob("jobs/*/offer-0-1")) and any(url.glob("step-00000002-*/node-*")))
        time.sleep(0.2)  # For the other node to go as far as it will alone.
    finally:
        psutil.Process(int((url.parent / "agent").read_text())).resume()
    eventually(lambda: steps(url) == [1])
    assert run(2, _restart, url, nodes=2) == [(1, "memory")] * 2


def test_a_restart_commits_the_snapshot_that_an_agent_could_not_write(url):
    (url.parent / "fail").write_text("-2/rank-00001")
    assert outcomes(2, _crash, url, {1: True, 2: False}, hold=True, nodes=2) == [KILLED] * 2
    (url.parent / "hold").unlink()
    assert run(2, _restart, url, nodes=2, timeout=60) == [(2, "memory")] * 2
    assert steps(url) == [1, 2]


def test_a_save_in_flight_is_finished_with_no_restart_at_all(url):
    outcomes(2, _crash, url, {1: True, 2: False}, hold=True, nodes=2, env={"CKPTIO_GRACE_SECONDS": 60})
    assert steps(url) == []
    (url.parent / "hold").unlink()
    eventually(lambda: steps(url) == [1, 2])
    assert ckptio.load(url, step=1)["w"][1].eq(1.1).all()


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_restart_does_not_wait_for_a_write_that_hangs(url, nodes):
    outcomes(nodes, _crash, url, {1: True}, hold=True, nodes=nodes)
    assert run(nodes, _restart, url, nodes=nodes) == [(1, "memory")] * nodes
    (commit,) = _commits(url)
    assert commit.step == 1 and commit.origin
    _all_gone(url)


def _commits(url):
    stored = Run(url)
    commits = list(stored.commits(stored.sequences()).values())
    assert not any(Verifier().check(Checkpoint(stored, commit)) for commit in commits)
    return commits


def _restart_and_die(url):
    with ckptio.Checkpointer(gated(url), {"w": _value(0)}) as checkpointer:
        assert checkpointer.resume() == 1
        die()


def test_the_rescue_goes_on_if_the_restart_dies_before_it_has_committed(url):
    outcomes(1, _crash, url, {1: False}, hold=True)
    assert outcomes(1, _restart_and_die, url) == [KILLED]
    assert steps(url) == []
    (url.parent / "hold").unlink()
    eventually(lambda: steps(url) == [1])
    assert run(1, _restart, url) == [(1, "memory")]


def test_an_exception_counts_as_a_crash_but_a_clean_end_does_not(url):
    assert isinstance(outcomes(1, _crash, url, {1: False}, error=ZeroDivisionError())[0], ZeroDivisionError)
    assert run(1, _restart, url) == [(1, "memory")]
    _all_gone(url)
    outcomes(1, _crash, url, {2: False}, error=SystemExit(0))
    assert run(1, _restart, url) == [(1, "storage")]


def test_the_agent_exits_after_its_grace_period_and_frees_its_memory(url):
    outcomes(1, _crash, url, {1: False}, env={"CKPTIO_GRACE_SECONDS": 0.2})
    _all_gone(url)
    assert run(1, _restart, url) == [(1, "storage")]
    assert not list((url / "jobs").iterdir())


def test_damaged_memory_is_noticed_and_storage_is_read_instead(url):
    outcomes(1, _crash, url, {1: False})
    (address,) = protocol.addresses(str(url))
    status = admin.inquire(address, 60, settle=True)
    for link in Path(f"/proc/{status.pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # The agent is closing the inquiry's socket.
            if "ckptio-staging" in os.readlink(link):
                with open(link, "r+b") as memory:
                    memory.write(b"\x01")
    assert run(1, _restart, url) == [(1, "storage")]


def _damaged_before_the_crash(url):
    state = {"w": _value(1)}
    with ckptio.Checkpointer(url, state) as checkpointer:
        checkpointer.save(1).result()
        state["w"].copy_(_value(2))
        checkpointer.save(2, durable=False).result()

        def is_sealed():
            with closing(
                admin.AgentLease(*protocol.addresses(str(url)), checkpointer._world.job, 60)
            ) as lease:
                return any(copy.summary.record_digest for copy in lease.copies)

        eventually(is_sealed)
        nodes.flip_in_buffers(psutil.Process(), nodes.STAGING)
        die()


def test_a_snapshot_with_no_other_copy_has_its_checksums_before_the_crash(url):
    assert outcomes(1, _damaged_before_the_crash, url) == [KILLED]
    assert run(1, _restart, url) == [(1, "storage")]


def _folder_deleted(url, committed):
    """The retention thread is held up, so that it does its work after the deletion."""
    with ckptio.Checkpointer(url, {"w": _value(5)}) as checkpointer:
        pruner, deleted = checkpointer._job.pruner, threading.Event()
        if committed:
            checkpointer.save(3).result()
        pruner.drain()
        pruner._thread.submit(deleted.wait)
        if committed:
            checkpointer.save(4).result()
        checkpointer.save(5, durable=False)
        shutil.rmtree(url)
        deleted.set()
        pruner.drain()
        die()


@pytest.mark.parametrize("committed", [False, True])
def test_a_snapshot_is_not_rescued_into_a_deleted_folder(url, committed):
    assert outcomes(1, _folder_deleted, url, committed) == [KILLED]
    assert run(1, _restart, url) == [(0, None)]


def test_a_new_run_in_a_deleted_folder_gets_nothing_from_the_old_ones_memory(url):
    assert outcomes(1, _crash, url, {7: False}) == [KILLED]
    (address,) = protocol.addresses(str(url))
    assert admin.inquire(address, 60, settle=True).steps == steps(url) == [7]
    shutil.rmtree(url)
    assert run(1, _restart, url) == [(0, None)]
    _all_gone(url)


def _goes_on_in_a_deleted_folder(url, resumes):
    with ckptio.Checkpointer(url, {"w": _value(5)}) as checkpointer:
        assert not checkpointer._job.write_path.agent_problem()  # The agent has seen the folder.
        shutil.rmtree(url)
        if resumes:
            checkpointer.resume()
        else:
            checkpointer.save(4).result()
        checkpointer.save(5, durable=False)
        die()


@pytest.mark.parametrize("resumes", [False, True])
def test_a_resume_or_a_commit_after_the_deletion_brings_the_rescue_back(url, resumes):
    assert outcomes(1, _goes_on_in_a_deleted_folder, url, resumes) == [KILLED]
    assert run(1, _restart, url) == [(5, "memory")]


def _signalled_at_once(url):
    with ckptio.Checkpointer(url, {"w": _value(1)}) as checkpointer:
        for number in (signal.SIGTERM, signal.SIGUSR1):
            own_agent().send_signal(number)
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
        return checkpointer.save(1, durable=False).result().source


def test_an_agent_that_is_still_starting_outlives_a_schedulers_signal(url):
    assert run(1, _signalled_at_once, url) == ["memory"]


def _node_lost(url):
    state = {"w": _value(1)}
    with ckptio.Checkpointer(url, state, replicas=0) as checkpointer:
        checkpointer.save(1).result()
        state["w"].copy_(_value(2))
        checkpointer.save(2, durable=False).result()
        dist.barrier()
        if rank() == 1:
            own_agent().kill()
        dist.barrier()
        die()


def test_without_one_nodes_agent_and_replicas_all_ranks_agree_on_the_stored_step(url):
    outcomes(2, _node_lost, url, nodes=2)
    assert run(2, _restart, url, nodes=2) == [(1, "memory and storage")] * 2


def _crash_once_acknowledged(url):
    with ckptio.Checkpointer(gated(url), {"w": _value(1)}) as checkpointer:
        (url.parent / "hold").touch()
        checkpointer.save(1, durable=False).result()
        (url.parent / f"agent-{rank()}").write_text(str(own_agent().pid))
        dist.barrier()
        die()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_snapshot_is_resumed_from_its_replica_if_an_agent_is_killed_in_mid_rescue(url, victim):
    """The other agent's write hangs for good, so a restart that waited for it would never end."""
    hosts = ["first", "second"]
    assert outcomes(2, _crash_once_acknowledged, url, nodes=2, hosts=hosts) == [KILLED] * 2
    eventually((url.parent / "writing").exists)
    psutil.Process(int((url.parent / f"agent-{victim}").read_text())).kill()
    for step, source in run(2, _restart, url, nodes=2, hosts=hosts):
        assert step == 1 and "storage" not in source
    assert [commit.step for commit in _commits(url)] == [1]


def _trains_and_loses_a_node(url, lost, options):
    state = build("fsdp2")
    with ckptio.Checkpointer(url, state, **options) as checkpointer:
        for step in (1, 2):
            train(state, [step])
            checkpointer.save(step, durable=step == 1).result()
        torch.save(gather(state), url.parent / f"expected-{rank()}")
        dist.barrier()
        if rank() == 2 * lost:
            own_agent().kill()
        dist.barrier()
        die()


def _resumes_from_storage(url):
    state = build("plain")
    with ckptio.Checkpointer(url, state, background=False) as checkpointer:
        assert (checkpointer.resume(), checkpointer.resumed.source) == (2, "storage")
    assert_same(gather(state), torch.load(url.parent / "expected-0"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lost", "options"),
    [(0, {}), (1, {"compression": "zstd"}), (1, {"incremental": True}), (0, {"format": "zarr"})],
    ids=str,
)
def test_a_partner_commits_a_lost_nodes_snapshot_with_no_restart_at_all(url, lost, options):
    assert outcomes(4, _trains_and_loses_a_node, url, lost, options, nodes=2) == [KILLED] * 4
    (address,) = protocol.addresses(str(url))
    assert admin.await_rescue(address, 60, 120).problem is None
    first, second = _commits(url)
    assert second.rescued and second.origin and not first.origin
    admin.dismiss(address)
    _all_gone(url)
    run(1, _resumes_from_storage, url)


def _bound_to_one_core(url, cores):
    os.sched_setaffinity(0, [cores[rank()]])
    with ckptio.Checkpointer(url, {"w": _value(1)}) as checkpointer:
        checkpointer.save(1).result()
        if rank() == 0:
            for thread in own_agent().threads():
                with suppress(ProcessLookupError):
                    assert os.sched_getaffinity(thread.id) == set(cores)
        dist.barrier()


def test_the_agent_runs_on_the_cores_of_all_its_ranks(url):
    cores = sorted(os.sched_getaffinity(0))
    run(2, _bound_to_one_core, url, [cores[0], cores[-1]])


def _keep_living(url, until):
    state = {"w": _value(1)}
    with ckptio.Checkpointer(url, state) as checkpointer:
        checkpointer.save(1).result()
        eventually(until.exists)
        state["w"].copy_(_value(2))
        checkpointer.save(2).result()


def test_a_restart_leaves_a_living_job_alone(url, tmp_path):
    other = tmp_path / "other"
    living = Job(1, _keep_living, other, tmp_path / "go")
    try:
        eventually(lambda: steps(other))
        outcomes(1, _crash, url, {4: False})
        assert run(1, _restart, url) == [(4, "memory")]
        assert run(1, _restart, other) == [(1, "storage")]  # Only looking at its run does no harm either.
    finally:
        (tmp_path / "go").touch()
        assert living.outcomes() == [None]
    assert steps(other) == [1, 2]


def _dies_with_a_child(url):
    with ckptio.Checkpointer(url, {"w": _value(3)}) as checkpointer:
        checkpointer.save(3, durable=False)
        if not os.fork():
            eventually((url.parent / "done").exists)
            os._exit(0)
        die()


def test_a_forked_worker_does_not_hide_the_trainers_death(url):
    job = Job(1, _dies_with_a_child, url)
    try:
        eventually(lambda: steps(url) == [3])
    finally:
        (url.parent / "done").touch()
        job.outcomes()


def _forks_while_the_agent_starts(url):
    with ckptio.Checkpointer(url, {"w": _value(1)}, background=False) as checkpointer:
        checkpointer.save(1)  # Only a job that will resume starts its agent on a thread.
    is_starting, has_forked = threading.Event(), threading.Event()
    execute = subprocess._fork_exec

    def slow_start(*args):
        is_starting.set()
        has_forked.wait(1)
        return execute(*args)

    subprocess._fork_exec = slow_start
    with ckptio.Checkpointer(url, {"w": _value(3)}, timeout=20) as checkpointer:
        assert is_starting.wait(20)
        if not (worker := os.fork()):
            time.sleep(30)
            os._exit(0)
        has_forked.set()
        checkpointer.resume()
        checkpointer.save(3).result()
        held = admin.inquire(*protocol.addresses(str(url))).steps
    outlived_the_job = psutil.Process(worker).status() != psutil.STATUS_ZOMBIE
    os.kill(worker, signal.SIGKILL)
    return held, outlived_the_job


def test_a_worker_that_is_forked_while_the_agent_starts_does_not_hold_it_up(url):
    assert run(1, _forks_while_the_agent_starts, url) == [([3], True)]


def _peer_dies(url):
    with ckptio.Checkpointer(url, {"w": _value(1)}) as checkpointer:
        checkpointer.save(1).result()
        if rank() == 1:
            checkpointer._job.write_path._writes.hand_over = lambda *_, **__: die()
        checkpointer.save(2)


def test_a_peer_that_dies_in_a_save_is_named_on_every_node_long_before_the_deadline(url):
    results = outcomes(4, _peer_dies, url, nodes=2)
    assert results.pop(1) == KILLED
    assert all(isinstance(error, ckptio.CoordinationError) for error in results), results
    assert all("Rank 1 on" in str(error) for error in results)
    assert run(4, _restart_anywhere, url, nodes=2) == [1] * 4


def _restart_anywhere(url):
    return _restart(url)[0]


def _turn_back(url):
    state = {"w": _value(0)}
    with ckptio.Checkpointer(url, state) as checkpointer:
        for step in (1, 2):
            state["w"].copy_(_value(step))
            checkpointer.save(step, durable=step == 1)
        state["w"].zero_()
        assert (checkpointer.resume(), checkpointer.resumed.source) == (2, "memory")
        assert_same(state["w"], _value(2))
        checkpointer.save(3, durable=False)
        assert checkpointer.resume(step=1) == 1
        dist.barrier()
        die()


def test_a_running_job_can_go_back_to_its_snapshot_and_one_that_it_left_is_not_rescued(url):
    assert outcomes(2, _turn_back, url) == [KILLED] * 2
    assert run(2, _restart_anywhere, url) == [2, 2]


SCRIPT = """
import sys, torch, ckptio
checkpointer = ckptio.Checkpointer(sys.argv[1], {"w": torch.ones(3)})
checkpointer.save(checkpointer.resume() + 1)
"""


def test_a_bare_script_needs_no_guard_and_no_close(url, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "train.py", url], cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0 and "ckptio: Saved step 1" in done.stderr, done.stderr
    assert steps(url) == [1] and not protocol.addresses(str(url))
