"""Agents on threads of this process, driven by scripted ranks over their real sockets."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import msgpack

from ckptio.agent import admin, orphan, protocol, rescue, saves
from ckptio.agent.server import Agent
from ckptio.errors import StorageError
from ckptio.store.run import Run
from ckptio.threads import ThreadPool
from ckptio.tiers import disk_file
from ckptio.tiers.disk import list_folders
from tests.agent.jobs import JOB, SIZE, Job, attempt, buffer_with, data, seeded, worth_committing
from tests.support.training import eventually

PATIENCE = 60
FAILURE = ("StorageError", "The disk is full.")
RESTART = "f" * 12


class LiveJob(Job):
    """Each node has an agent, and each rank a connection to it."""

    def __init__(self, folder, nodes, ranks_per_node=1, local_dir=None, grace=60):
        super().__init__(folder, nodes, ranks_per_node, local_dir)
        self._grace = grace
        self.addresses = [protocol.address_of(str(folder), JOB, node) for node in range(nodes)]
        self.ranks, self.agents = {}, []
        self._buffers = {}
        self._stack = ExitStack()

    def __enter__(self):
        pool = ThreadPool("test-agent", size=len(self.nodes))
        self._stack.callback(pool.stop, wait=True)
        for node, address in enumerate(self.addresses):
            listener = self._stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(address)
            listener.listen()
            self._stack.callback(listener.shutdown, socket.SHUT_RDWR)
            setup = self.setup(node, grace=self._grace)
            setup.listener = os.dup(listener.fileno())
            self.agents.append(pool.submit(Agent(setup).serve))
            self._stack.callback(admin.dismiss, address)
            for rank in self.nodes[node]:
                self.ranks[rank] = self._stack.enter_context(
                    closing(protocol.Connection.to(address, PATIENCE))
                )
                self.ranks[rank].send(protocol.Hello(rank))
                self.ready = self.receive(rank)
        return self

    def __exit__(self, *_):
        self._stack.close()

    def receive(self, rank):
        while isinstance(message := self.ranks[rank].receive()[0], protocol.Progress):
            pass
        return message

    def save(self, rank, number, durable, ready=None):
        slot = number % 2
        if (rank, slot) not in self._buffers:
            self._buffers[rank, slot] = buffer_with(b"")
            self._stack.callback(os.close, self._buffers[rank, slot])
        self.ranks[rank].send(protocol.Reuse(rank, slot))
        os.pwrite(self._buffers[rank, slot], data(number, rank), 0)
        self.ranks[rank].send(self.handover(rank, number, durable, ready), [self._buffers[rank, slot]])

    def seal(self, rank, number, acknowledged=0):
        self.ranks[rank].send(protocol.Seal(number, acknowledged))
        sealed = self.receive(rank)
        assert self.receive(rank) == protocol.Kept(number, rank)
        return sealed

    def send_replica(self, holder, sealed, content=None):
        fd = buffer_with(content or data(sealed.number, sealed.rank))
        self.ranks[holder].send(
            protocol.Replica(sealed.summary, sealed.record, 0, SIZE, acknowledged=0), [fd]
        )
        os.close(fd)

    def catch_up(self, rank):
        """Return once the agent has applied all that a rank has sent."""
        self.ranks[rank].send(protocol.Seal(number=99, acknowledged=0))
        while (message := self.receive(rank)).number != 99:
            assert isinstance(message, protocol.Written)

    def on_disk(self, node):
        folders = list_folders(self.disk_of(node), self.run.url, PATIENCE, living=True)
        return sorted(part.summary.attempt.number for folder in folders for part in folder.parts)

    def hang_up(self):
        for connection in self.ranks.values():
            connection.close()

    def crash(self):
        """Hang up on the agents, and return the status of each once its rescue is over."""
        self.hang_up()
        return [admin.inquire(address, PATIENCE, settle=True) for address in self.addresses]


@pytest.fixture(autouse=True)
def quick_and_patient(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda fd: None)
    monkeypatch.setattr(rescue, "_SILENCE", PATIENCE)
    monkeypatch.setattr(rescue, "_STANDSTILL", PATIENCE)


class Gate:
    """Holds up the calls of a function until it is opened."""

    def __init__(self, monkeypatch, owner, name):
        self.reached, self.opened = threading.Event(), threading.Event()
        function = getattr(owner, name)

        def gated(*args):
            self.reached.set()
            assert self.opened.wait(PATIENCE)
            return function(*args)

        monkeypatch.setattr(owner, name, gated)


@settings(seeded, max_examples=40)
@given(choice=st.data(), nodes=st.integers(1, 3), ranks_per_node=st.integers(1, 2))
def test_only_saves_that_every_rank_handed_over_whole_are_committed(
    tmp_path_factory, choice, nodes, ranks_per_node
):
    with LiveJob(tmp_path_factory.mktemp("run"), nodes, ranks_per_node) as job:
        whole, durable = set(), {}
        for number in (1, 2):
            durable[number] = choice.draw(st.booleans())
            fate = choice.draw(st.sampled_from(["whole", "copied late", "partial", "missing", "dropped"]))
            odd_rank = choice.draw(st.sampled_from(list(job.ranks)))
            for rank, connection in job.ranks.items():
                if rank != odd_rank or fate in ("whole", "dropped"):
                    job.save(rank, number, durable[number])
                elif fate != "missing":
                    job.save(rank, number, durable[number], ready=0)
                if rank == odd_rank and fate == "copied late":
                    connection.send(protocol.Advance(number, ready=None))
                if fate == "dropped":
                    connection.send(protocol.Drop(number, FAILURE))
            if fate in ("whole", "copied late"):
                whole.add(number)
        assert not [status.problem for status in job.crash() if status.problem]
        assert job.committed() == worth_committing(whole, durable)


def test_a_save_is_written_once_every_rank_has_it_and_left_to_the_ranks_to_commit(url):
    with LiveJob(url, 1, 2) as job:
        job.save(0, 1, durable=True)
        job.save(1, 1, durable=True, ready=0)
        job.ranks[1].send(protocol.Advance(1, ready=None))
        written = job.receive(0)
        assert written == job.receive(1) and (written.number, written.error) == (1, None)
        assert (url / str(attempt(1)) / f"node-00000.{written.manifest.digest}.json").exists()
        assert not job.commits()


def test_a_snapshot_is_written_only_on_request(url):
    with LiveJob(url, 1) as job:
        job.save(0, 1, durable=False)
        job.save(0, 2, durable=True)
        assert job.receive(0).number == 2 and not (url / str(attempt(1))).exists()
        job.ranks[0].send(protocol.Persist(1))
        assert job.receive(0).number == 1 and (url / str(attempt(1))).exists()


def test_a_rank_that_dies_in_its_copy_fails_the_save_for_the_others(url):
    with LiveJob(url, 1, 2) as job:
        job.save(0, 1, durable=True)
        job.save(1, 1, durable=True, ready=0)
        job.ranks[1].close()
        messages = {type(message): message for message in (job.receive(0), job.receive(0))}
        assert messages[protocol.Lost].rank == 1
        assert messages[protocol.Written].error[0] == "CoordinationError"


@pytest.mark.parametrize(
    "last_message, expected, steps_in_memory",
    [
        (protocol.Bye(finished=False), [2], [10, 20]),
        (protocol.Done(1), [2], [10, 20]),
        (protocol.Done(2), [], [10, 20]),
        (protocol.Reuse(rank=0, slot=0), [1], [10]),
        (protocol.Reuse(rank=0, slot=0, gone=True), [1], [10]),
        (protocol.Drop(2, FAILURE), [1], [10]),
        (protocol.Drop(2, FAILURE, stays=True), [2], [10, 20]),
    ],
)
def test_what_a_ranks_last_message_leaves_to_rescue(url, last_message, expected, steps_in_memory):
    with LiveJob(url, 1) as job:
        job.save(0, 1, durable=False)
        job.save(0, 2, durable=False)
        job.ranks[0].send(last_message)
        (status,) = job.crash()
        assert job.committed() == expected and status.steps == steps_in_memory


@pytest.mark.parametrize("finished, expected", [((True, True), []), ((True, False), [1])])
def test_snapshots_are_dropped_only_if_every_rank_has_finished(url, finished, expected):
    with LiveJob(url, 1, 2) as job:
        for rank, connection in job.ranks.items():
            job.save(rank, 1, durable=False)
            connection.send(protocol.Bye(finished[rank]))
    assert job.agents[0].result() is None and job.committed() == expected


def test_a_dead_jobs_agent_serves_its_memory_until_it_is_dismissed(url):
    with LiveJob(url, 1, 2) as job:
        for rank in job.ranks:
            job.save(rank, 1, durable=False)
        (address,) = job.addresses
        admin.dismiss(address)
        assert not admin.inquire(address, PATIENCE).orphaned
        assert job.crash()[0].orphaned and not job.agents[0].done()
        with closing(admin.AgentLease(address, RESTART, PATIENCE)) as lease:
            assert contents(lease) == {(1, rank): data(1, rank) for rank in job.ranks}
        admin.dismiss(address)
        assert job.agents[0].result(PATIENCE / 2) is None


def contents(lease):
    lent = {}
    for copy in lease.copies:
        with copy.open(0, SIZE) as stream:
            lent[copy.summary.attempt.number, copy.summary.rank] = bytes(stream.take(SIZE))
    return lent


def test_a_living_jobs_agent_lends_only_to_that_job(url):
    with LiveJob(url, 1) as job:
        job.save(0, 1, durable=False)
        job.catch_up(0)
        with pytest.raises(ConnectionError):
            admin.AgentLease(job.addresses[0], RESTART, PATIENCE)
        with closing(admin.AgentLease(job.addresses[0], JOB, PATIENCE)) as lease:
            assert contents(lease) == {(1, 0): data(1, 0)}


@pytest.mark.parametrize("durable", [False, True])
def test_a_lease_pauses_the_rescue_and_the_grace_period_until_the_restart_dies(url, monkeypatch, durable):
    gate = Gate(monkeypatch, Run, "write")
    with LiveJob(url, 1, grace=0) as job:
        job.save(0, 1, durable)
        if durable:
            assert gate.reached.wait(PATIENCE)
        job.hang_up()
        assert gate.reached.wait(PATIENCE)
        with closing(admin.AgentLease(job.addresses[0], RESTART, PATIENCE)):
            gate.opened.set()
            assert admin.await_rescue(job.addresses[0], patience=0.3, timeout=0.3) is None
            assert not job.commits() and not job.agents[0].done()
        assert job.agents[0].result(PATIENCE) is None
        assert job.committed() == [1] and not job.commits()[0].origin


def test_an_agent_that_its_borrower_dismisses_rescues_nothing(url, monkeypatch):
    gate = Gate(monkeypatch, Run, "write")
    with LiveJob(url, 1) as job:
        job.save(0, 1, durable=False)
        job.hang_up()
        with closing(admin.AgentLease(job.addresses[0], RESTART, PATIENCE)):
            admin.dismiss(job.addresses[0])
            gate.opened.set()
            assert job.agents[0].result(PATIENCE / 2) is None
        assert not job.commits()


def test_narrowing_a_lease_frees_the_other_saves_memory(url):
    def mappings():
        return Path("/proc/self/maps").read_text().count("test-buffer")

    with LiveJob(url, 1, 2) as job:
        for number in (1, 2):
            for rank in job.ranks:
                job.save(rank, number, durable=False)
        assert job.crash()[0].memory == 4 * SIZE
        with closing(admin.AgentLease(job.addresses[0], RESTART, PATIENCE)) as lease:
            before = mappings()
            lease.narrow({attempt(2)})
            eventually(lambda: mappings() <= before - 4)  # Two parts, in the agent and here.
            status = admin.inquire(job.addresses[0], PATIENCE)
            assert (status.steps, status.memory) == ([20], 2 * SIZE)
            assert contents(lease) == {(2, rank): data(2, rank) for rank in job.ranks}


@pytest.mark.parametrize("hangs", [False, True])
def test_an_orphan_exits_after_its_grace_period_while_the_storage_is_down(url, monkeypatch, hangs):
    def down(*_):
        is_over.wait(PATIENCE if hangs else 0)
        raise StorageError("The storage is away.")

    is_over = threading.Event()
    monkeypatch.setattr(orphan, "_LEAST_PATIENCE", 0.1)
    with LiveJob(url, 1, grace=0.2) as job:
        job.save(0, 1, durable=False)
        monkeypatch.setattr(Run, "items", down)
        job.hang_up()
        try:
            assert job.agents[0].result(PATIENCE / 2) is None
        finally:
            is_over.set()


def test_a_rescue_that_a_silent_node_joins_is_waited_for_again(url, monkeypatch):
    monkeypatch.setattr(rescue, "_SILENCE", 0)
    with LiveJob(url, 2) as job:
        for rank in job.ranks:
            job.save(rank, 1, durable=False)
        job.ranks[0].close()
        assert "nothing was heard" in admin.await_rescue(job.addresses[0], PATIENCE, PATIENCE).problem
        monkeypatch.setattr(rescue, "_SILENCE", PATIENCE)
        gate = Gate(monkeypatch, Run, "write")
        job.ranks[1].close()
        assert gate.reached.wait(PATIENCE)
        assert admin.inquire(job.addresses[0], timeout=0.2, settle=True) is None
        gate.opened.set()
        assert admin.await_rescue(job.addresses[0], PATIENCE, PATIENCE).problem is None
        assert job.committed() == [1]


def test_a_save_that_the_storage_has_refused_is_rescued_under_a_new_name(url, monkeypatch):
    def refuse(*_):
        raise StorageError(FAILURE[1])

    with LiveJob(url, 1) as job:
        with monkeypatch.context() as patch:
            patch.setattr(Run, "write", refuse)
            job.save(0, 1, durable=True)
            assert job.receive(0).error == FAILURE
        job.crash()
        assert job.committed() == [1] and job.commits()[0].origin == str(attempt(1))


def test_no_manifest_is_published_for_a_buffer_that_was_reused_during_its_write(url, monkeypatch):
    gate = Gate(monkeypatch, os, "fsync")
    gate.opened.set()
    with LiveJob(url, 1) as job:
        gate.opened.clear()
        gate.reached.clear()
        job.save(0, 1, durable=True)
        assert gate.reached.wait(PATIENCE)
        job.ranks[0].send(protocol.Reuse(rank=0, slot=1))
        job.catch_up(0)
        gate.opened.set()
        assert job.receive(0).error and not list(url.glob("*/node-*"))


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_replica_is_kept_only_if_it_has_arrived_intact(url, tmp_path, is_damaged):
    with LiveJob(url, 2, local_dir=tmp_path / "local") as job:
        job.save(0, 1, durable=False)
        job.send_replica(1, job.seal(0, 1), content=b"flip" if is_damaged else None)
        error = job.receive(1).error
        assert "damaged on its way" in error[1] if is_damaged else error is None
        with closing(admin.AgentLease(job.addresses[1], JOB, PATIENCE)) as lease:
            assert contents(lease) == ({} if is_damaged else {(1, 0): data(1, 0)})
        assert job.on_disk(1) == ([] if is_damaged else [1])


def test_a_replica_whose_buffer_is_reused_during_its_check_is_not_kept(url, tmp_path, monkeypatch):
    with LiveJob(url, 2, local_dir=tmp_path / "local") as job:
        job.save(0, 1, durable=False)
        sealed = job.seal(0, 1)
        gate = Gate(monkeypatch, saves, "_scan")
        job.send_replica(1, sealed)
        job.ranks[1].send(protocol.Reuse(rank=0, slot=0))
        job.catch_up(1)
        gate.opened.set()
        assert job.receive(1).error and not job.on_disk(1)
        with closing(admin.AgentLease(job.addresses[1], JOB, PATIENCE)) as lease:
            assert not lease.copies


@pytest.mark.parametrize("message", [protocol.Reuse(rank=0, slot=0), protocol.Forget(up_to=2)])
def test_a_part_that_is_given_up_on_its_way_to_the_disk_does_not_stay(url, tmp_path, monkeypatch, message):
    with LiveJob(url, 1, local_dir=tmp_path / "local") as job:
        job.save(0, 1, durable=False)
        job.seal(0, 1)
        gate = Gate(monkeypatch, disk_file, "fill")
        job.save(0, 2, durable=False)
        job.ranks[0].send(protocol.Seal(2, acknowledged=1))
        assert isinstance(job.receive(0), protocol.Sealed) and gate.reached.wait(PATIENCE)
        job.ranks[0].send(message)
        job.catch_up(0)
        gate.opened.set()
        assert job.receive(0).error
        assert job.on_disk(0) == ([1] if isinstance(message, protocol.Reuse) else [])


def test_an_agent_that_does_not_see_its_job_says_so(url):
    job = LiveJob(url, 1)
    job.run.unmark(JOB)
    with job:
        assert "does not see the file that this job has just written" in job.ready.problem


@pytest.mark.parametrize(
    "message, fields",
    [
        (protocol.Inquire(True), {"settle": True}),
        (protocol.Dismiss(), {}),
        (
            protocol.Status(1, "u", "j", True, 2, [3], None),
            {"pid": 1, "url": "u", "job": "j", "orphaned": True, "memory": 2, "steps": [3], "problem": None},
        ),
    ],
)
def test_the_messages_that_cross_releases_keep_their_form(message, fields):
    tag = type(message).__name__
    assert tag in ("Inquire", "Dismiss", "Status")
    assert msgpack.decode(msgpack.encode(message)) == {"type": tag, **fields}


def test_an_agent_starts_without_numpy():
    script = "import sys, ckptio.agent.server; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
