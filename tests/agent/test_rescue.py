"""What the agents of a dead job commit, however their steps interleave.

The nodes take turns on a simulated clock, so a seed fixes the order of their requests, and no deadline is real.
"""

import itertools
import random
import shutil
import threading
from contextlib import suppress
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from ckptio.agent import orphan, rescue, rescue_marks
from ckptio.agent.orphan import Orphan
from ckptio.agent.saves import HeldPart
from ckptio.agent.shelf import Shelf
from ckptio.errors import AlreadyExistsError, StorageError
from ckptio.format import names
from ckptio.retention.planner import apply_cleanup, plan_cleanup
from ckptio.retention.policy import Policy
from ckptio.store import attempts
from ckptio.store.commit import Lineage, commit_nodes
from ckptio.store.run import Run
from ckptio.threads import in_parallel, note_progress
from ckptio.tiers.disk import NodeFolder
from tests.agent.jobs import JOB, SIZE, Job, attempt, buffer_with, data, seeded, worth_committing

GRACE, TIMEOUT = 40, 30
SOON = 3
"""Seconds for a rescue in which nobody is waited for in vain."""


class SimulatedTime:
    """Runs one actor at a time. When it sleeps, on whichever of its threads, the one that is due first goes on."""

    def __init__(self):
        self.now = 0
        self._due = {}
        self._turns = {}
        self._running = None

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        actor = self._running
        self._due[actor] += seconds
        self._pass_turn()
        assert self._turns[actor].acquire(timeout=60)

    def _pass_turn(self):
        if self._due:
            self._running = min(self._due, key=self._due.get)
            self.now = self._due[self._running]
            self._turns[self._running].release()

    def play(self, actors):
        """Call each function at its time."""
        self._due = {name: start for name, (start, _) in actors.items()}
        self._turns = {name: threading.Semaphore(0) for name in actors}

        def act(name):
            assert self._turns[name].acquire(timeout=60)
            try:
                with suppress(Killed):
                    actors[name][1]()
            finally:
                del self._due[name]
                self._pass_turn()

        self._pass_turn()
        in_parallel(act, list(actors), len(actors), 60, "Playing")


class Killed(BaseException):
    """Ends an agent."""


class SlowRun(Run):
    """`before` is called with each request's verb and path, so other nodes may act first."""

    def __init__(self, url, before):
        super().__init__(url)
        self.backend.threads = 1
        self._before = before

    def items(self, folder=""):
        self._before("list", folder)
        return self.backend.list(folder)  # With no deadline, whose thread would take most of the tests' time.

    def create(self, path, data):
        self._before("create", path)
        return super().create(path, data)

    def write(self, path, size, chunks):
        self._before("write", path)
        super().write(path, size, chunks)


class SimulatedOrphan(Orphan):
    """Its rescuer runs on its main thread, and so must see for itself that the grace period is over."""

    def raise_if_interrupted(self):
        self._is_over = self._seconds_left() <= 0
        super().raise_if_interrupted()

    def _rescue_until_done(self):
        super()._rescue_until_done()
        self._is_over = True


class Crash(Job):
    """A job whose ranks have died."""

    def __init__(self, folder, nodes, ranks_per_node, clock, seed):
        super().__init__(folder / "run", nodes, ranks_per_node, local_dir=folder / "local")
        self.clock, self._random = clock, random.Random(seed)
        self.shelves = [Shelf(ranks) for ranks in self.nodes]
        self.faults = {}
        """By node: called like `SlowRun`'s `before`."""
        self.writes = []
        """The node and the path of each data file."""

    def hold(self, node, number, durable, diverged=False, written=False, replica=False):
        """Put a node's parts into its agent, and with `replica` into the next node's too."""
        for rank in self.nodes[node]:
            content = data(number, rank, diverged and rank == self.nodes[node][0])
            handover = replace(self.handover(rank, number, durable), slot=number)
            save = self.shelves[node].add_own(handover, buffer_with(content))
            if replica:
                part, partner = save.parts[rank], self.shelves[(node + 1) % len(self.nodes)]
                part.seal(TIMEOUT)
                buffer = partner.map_buffer(rank, number, buffer_with(content), SIZE)
                partner.add_replica(number, HeldPart.replica(part.summary, part.encoded_record, buffer))
        if written:
            save.write(self.run, node)
        return save

    def hold_everywhere(self, number, durable, **options):
        return [self.hold(node, number, durable, **options) for node in range(len(self.nodes))]

    def move_to_disk(self, node):
        """As if its agent had been replaced."""
        folder = NodeFolder(self.disk_of(node), self.run.url, JOB, node, TIMEOUT)
        for part in self.shelves[node].complete_parts():
            part.seal(TIMEOUT)
            folder.write(part.summary, part.encoded_record, part.data)
        folder.unlock()
        self.shelves[node] = Shelf(self.nodes[node])

    def damage(self, holder, rank, number):
        for part in self.shelves[holder].complete_parts():
            if (part.summary.rank, part.summary.attempt.number) == (rank, number):
                part.seal(TIMEOUT)
                with open(f"/proc/self/fd/{part.stream.buffer.fd}", "r+b") as memory:
                    memory.write(b"\x01")

    def all_but(self, lost):
        return {node: 0 for node in range(len(self.nodes)) if node != lost}

    def rescue(self, starts=None, **other_actors):
        """`starts` says when each node's agent begins. A node that it lacks is lost. Gives the problems that remain."""
        starts = starts or self.all_but(None)
        agents = {
            node: SimulatedOrphan(
                SlowRun(self.folder, partial(self._before_request, node)),
                self.setup(node, TIMEOUT, GRACE),
                self.shelves[node],
            )
            for node in starts
        }
        self.clock.play({node: (start, agents[node].live) for node, start in starts.items()} | other_actors)
        folders = {(path, node) for node, path in self.writes}
        assert len(folders) == len(dict(folders)), "two nodes have written one file"
        return {node: agent.problem for node, agent in agents.items() if agent.problem}

    def _before_request(self, node, verb, path):
        self.clock.sleep(self._random.uniform(0, 0.05))
        if node in self.faults:
            self.faults[node](verb, path)
        if verb == "write":
            self.writes.append((node, path))
        if path.startswith(names.COMMITS) and verb == "create":
            self.committed_at = self.clock.now

    def marked_jobs(self):
        return [item.name for item in self.run.items(names.JOBS)]


@pytest.fixture
def crash(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda fd: None)

    def make(nodes, seed=0, ranks_per_node=1):
        clock = SimulatedTime()
        for module in (orphan, rescue, rescue_marks):
            monkeypatch.setattr(module, "time", clock)
        for module in (orphan, rescue_marks):
            monkeypatch.setattr(module, "start_thread", lambda name, function: function())
        return Crash(tmp_path_factory.mktemp("crash"), nodes, ranks_per_node, clock, seed)

    return make


def on(wanted_verb, text, action):
    """A fault for the requests whose path holds `text`."""
    return lambda verb, path: verb == wanted_verb and text in path and action()


def kill():
    raise Killed


def refuse():
    raise StorageError("The disk is full.")


seeds = st.integers(0, 1 << 16)
node_counts = st.integers(1, 4)
durability = st.fixed_dictionaries({number: st.booleans() for number in (1, 2, 3)})
# A node has two buffers. Nodes differ if one died in a copy, or before it.
holdings = st.sampled_from([(1, 2), (1, 2), (2, 3), (1,), (2,), (1, 3), ()])


@seeded
@given(st.data(), st.lists(holdings, min_size=1, max_size=4), durability, seeds)
def test_exactly_what_every_node_holds_is_committed_in_order(crash, choice, held, durable, seed):
    job = crash(len(held), seed)
    for node, numbers in enumerate(held):
        for number in numbers:
            job.hold(node, number, durable[number], written=durable[number] and choice.draw(st.booleans()))
    starts = {node: choice.draw(st.sampled_from([0, 0.1, 3, GRACE / 2])) for node in range(len(held))}
    assert not job.rescue(starts)
    expected = worth_committing(set.intersection(*map(set, held)), durable)
    assert job.committed() == expected
    written = {names.parse_attempt(names.attempt_of(path)).number for _, path in job.writes}
    assert written <= set(expected), "written in vain"
    assert all(commit.rescued for commit in job.commits())
    assert not job.marked_jobs()


@seeded
@given(st.data(), node_counts, durability, seeds)
def test_the_last_finite_snapshot_is_committed_before_a_diverged_save(crash, choice, nodes, durable, seed):
    job = crash(nodes, seed)
    diverged_on = {number: choice.draw(st.none() | st.integers(0, nodes - 1)) for number in (1, 2)}
    for node in range(nodes):
        for number in (1, 2):
            job.hold(node, number, durable[number], diverged=diverged_on[number] == node)
    assert not job.rescue({node: choice.draw(st.sampled_from([0, 1])) for node in range(nodes)})
    is_last_finite = diverged_on[1] is None and diverged_on[2] is not None
    expected = [1, 2] if durable[1] or is_last_finite else [2]
    assert job.committed() == expected
    assert [commit.diverged for commit in job.commits()] == [diverged_on[n] is not None for n in expected]


def test_a_node_that_is_slow_to_report_nan_is_waited_for(crash):
    job = crash(2)
    job.faults[1] = on("create", "offer", lambda: job.clock.sleep(1))
    for node in range(2):
        job.hold(node, 1, durable=False)
        job.hold(node, 2, durable=False, diverged=node == 1)
    assert not job.rescue()
    assert job.committed() == [1, 2]


@settings(seeded, max_examples=15)
@given(st.data(), st.integers(2, 4), durability, seeds)
def test_with_no_replicas_only_what_a_lost_node_had_written_is_committed(crash, choice, nodes, durable, seed):
    job, lost = crash(nodes, seed), choice.draw(st.integers(0, nodes - 1))
    written_up_to = choice.draw(st.integers(0, 2))
    written = [number for number in (1, 2) if durable[number] and number <= written_up_to]
    for node in range(nodes):
        for number in (1, 2):
            job.hold(node, number, durable[number], written=node == lost and number in written)
    problems = job.rescue(job.all_but(lost))
    assert job.committed() == (written if lost else []), "only rank 0's part has the index"
    silence = f"nothing was heard from the agent of node {lost}"
    assert problems == ({} if 2 in job.committed() else dict.fromkeys(job.all_but(lost), silence))
    assert job.marked_jobs() == [JOB], "a restart may yet find the rest on that node's disk"
    assert job.clock.now < GRACE + SOON + 6


@pytest.mark.parametrize("ranks_per_node", [1, 2])
@pytest.mark.parametrize(("nodes", "lost"), [(2, 0), (2, 1), (3, 0), (3, 1), (3, 2)])
def test_a_partner_stands_in_for_a_lost_node(crash, nodes, lost, ranks_per_node):
    job = crash(nodes, ranks_per_node=ranks_per_node)
    job.hold_everywhere(1, durable=True, replica=True)
    job.hold_everywhere(2, durable=False, replica=True)
    assert not job.rescue(job.all_but(lost))
    assert job.committed() == [1, 2] and job.committed_at < 5 + SOON
    assert [commit.origin for commit in job.commits()] == [str(attempt(1)), str(attempt(2))]
    assert job.marked_jobs() == [JOB]


def test_a_snapshot_that_had_not_reached_the_partner_gives_way_to_the_one_before(crash):
    job = crash(3)
    job.hold_everywhere(1, durable=False, replica=True)
    for node in range(3):
        job.hold(node, 2, durable=False, replica=node != 1)
    assert list(job.rescue(job.all_but(1))) == [0, 2]
    assert job.committed() == [1]


@settings(seeded, max_examples=40)
@given(st.data(), st.integers(2, 4), durability, st.integers(0, 40), seeds)
def test_no_agents_death_at_any_request_costs_a_replicated_save(
    crash, choice, nodes, durable, requests, seed
):
    job, count = crash(nodes, seed), itertools.count()
    job.faults[choice.draw(st.integers(0, nodes - 1))] = lambda *_: next(count) >= requests and kill()
    for number in (1, 2):
        job.hold_everywhere(number, durable[number], replica=True)
    assert not job.rescue()
    assert job.committed() == worth_committing({1, 2}, durable)


@settings(seeded, max_examples=40)
@given(st.data(), st.integers(2, 4), durability, seeds)
def test_agents_that_stall_or_fail_for_a_while_commit_each_save_once(crash, choice, nodes, durable, seed):
    def fault_at(request, seconds):
        count = itertools.count()
        return lambda *_: next(count) == request and (job.clock.sleep(seconds) if seconds else refuse())

    job = crash(nodes, seed)
    for node in range(nodes):
        job.faults[node] = fault_at(choice.draw(st.integers(0, 30)), choice.draw(st.sampled_from([0, 7, 15])))
    replica = choice.draw(st.booleans())
    for number in (1, 2):
        job.hold_everywhere(number, durable[number], replica=replica)
    assert not job.rescue()
    assert job.committed() == worth_committing({1, 2}, durable) and not job.marked_jobs()


def test_the_marks_go_when_a_slow_committer_finishes_a_plan_that_node_0_has_given_up(crash):
    job = crash(2)
    job.hold_everywhere(1, durable=False, replica=True)
    job.shelves[0] = Shelf(job.nodes[0])  # Its agent was replaced, so node 1 commits.
    job.faults[1] = on("create", names.COMMITS, lambda: job.clock.sleep(10))
    assert not job.rescue()
    assert job.committed() == [1] and not job.marked_jobs()


@pytest.mark.parametrize("request_", ["plan-0", "index.json", "commits/"])
def test_the_others_step_in_for_a_planner_or_a_committer_that_dies(crash, request_):
    job = crash(3)
    job.faults[0] = on("create", request_, kill)
    job.hold_everywhere(1, durable=False, replica=True)
    assert not job.rescue()
    assert job.committed() == [1] and job.committed_at < 20 + SOON


@pytest.mark.parametrize("replica", [False, True])
@pytest.mark.parametrize("late", [0, 1])
def test_a_silent_node_that_turns_up_completes_the_rescue(crash, late, replica):
    job = crash(2)
    job.hold_everywhere(1, durable=True, replica=replica)
    job.hold_everywhere(2, durable=False)
    assert not job.rescue({late: GRACE / 2, 1 - late: 0})
    assert job.committed() == [1, 2] and not job.marked_jobs()


@pytest.mark.parametrize("durable", [True, False])
def test_a_node_that_comes_too_late_writes_nothing(crash, durable):
    job = crash(2)
    job.hold_everywhere(1, durable)
    assert job.rescue({0: 0, 1: 2 * GRACE}) == {
        node: f"nothing was heard from the agent of node {1 - node}" for node in range(2)
    }
    assert not job.committed() and not job.writes


@pytest.mark.parametrize("slow", [0, 1])
def test_a_write_may_take_longer_than_the_timeout_and_the_grace_period_while_bytes_flow(crash, slow):
    def trickle():
        for _ in range(2 * max(GRACE, TIMEOUT)):
            job.clock.sleep(1)
            note_progress()

    job = crash(2)
    job.faults[slow] = on("write", "", trickle)
    job.hold_everywhere(1, durable=False, replica=True)
    assert not job.rescue()
    assert job.committed() == [1] and len(job.writes) == 2 and not job.marked_jobs()


@pytest.mark.parametrize(("seconds", "expected"), [(GRACE / 2, [1]), (2 * GRACE, [])])
def test_a_node_whose_write_stalls_is_waited_for_within_the_grace_period(crash, seconds, expected):
    job = crash(2)
    job.faults[1] = on("write", "", lambda: job.clock.sleep(seconds))
    job.hold_everywhere(1, durable=True)
    problems = job.rescue()
    assert job.committed() == expected
    assert problems.get(0) == (None if expected else "nothing was heard from the agent of node 1")


@pytest.mark.parametrize(("replica", "expected"), [(False, [1]), (True, [1, 2])])
def test_a_node_that_cannot_write_a_save_costs_at_most_that_one(crash, replica, expected):
    job = crash(2)
    job.faults[1] = on("write", "step-00000020", refuse)
    for number in (1, 2):
        job.hold_everywhere(number, durable=True, replica=replica)
    problems = job.rescue()
    assert job.committed() == expected and job.committed_at < 15 + SOON
    assert problems.get(1) == (None if replica else "The disk is full.")


@pytest.mark.parametrize("verbs", [("write",), ("write", "create", "list")])
@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize(("outage", "expected"), [(GRACE / 2, [1]), (10 * GRACE, [])])
def test_a_rescue_is_tried_again_until_the_grace_period_is_over(crash, verbs, nodes, outage, expected):
    job = crash(nodes)
    for node in range(nodes):
        job.faults[node] = lambda verb, _: verb in verbs and job.clock.now < outage and refuse()
    job.hold_everywhere(1, durable=False, replica=nodes > 1)
    problems = job.rescue()
    assert job.committed() == expected and job.clock.now < GRACE + 10 + SOON
    assert problems == ({} if expected else dict.fromkeys(range(nodes), "The disk is full."))


def test_a_failure_counts_from_the_last_thing_that_was_achieved(crash):
    def slow_and_flaky(verb, path):
        if verb == "write" and path not in tried:
            tried.add(path)
            refuse()
        for _ in range(2 * GRACE if verb == "write" else 0):
            job.clock.sleep(1)
            note_progress()

    job, tried = crash(1), set()
    job.faults[0] = slow_and_flaky
    for number in (1, 2):
        job.hold(0, number, durable=True)
    assert not job.rescue()
    assert job.committed() == [1, 2]


def test_a_bug_in_the_rescue_shows_with_its_traceback(crash):
    job = crash(1)
    job.faults[0] = on("write", "", lambda: 1 / 0)
    job.hold(0, 1, durable=False)
    problem = job.rescue()[0]
    assert "rescue.py" in problem and problem.endswith("ZeroDivisionError: division by zero")


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("is_only_on_disk", [False, True])
def test_a_save_whose_folder_may_be_half_swept_is_committed_under_a_new_name(crash, nodes, is_only_on_disk):
    job = crash(nodes)
    job.hold_everywhere(1, durable=True, written=True)
    for path in job.folder.glob("*/*.data"):
        path.unlink()
    job.shelves[-1].note_failure(1)
    if is_only_on_disk:
        job.move_to_disk(nodes - 1)
    assert not job.rescue()
    (commit,) = job.commits()
    assert job.committed() == [1] and commit.origin == str(attempt(1)) != commit.attempt
    assert not job.marked_jobs()


def test_a_partner_stands_in_from_its_disk(crash):
    job = crash(2, ranks_per_node=2)
    job.hold_everywhere(1, durable=False, replica=True)
    job.move_to_disk(1)
    assert not job.rescue(job.all_but(0))
    assert job.committed() == [1]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(("damaged_copies", "expected"), [(1, [2]), (2, [1])])
def test_a_damaged_copy_gives_way_to_the_replica_and_then_to_the_save_before(
    crash, rank, damaged_copies, expected
):
    job = crash(3)
    for number in (1, 2):
        job.hold_everywhere(number, durable=False, replica=True)
    for holder in range(rank, rank + damaged_copies):
        job.damage(holder, rank, number=2)
    problems = job.rescue()
    assert job.committed() == expected and job.committed_at < 2 * SOON
    assert all("no intact copy" in problem for problem in problems.values())
    assert not job.marked_jobs()


def test_a_single_node_passes_over_its_damaged_snapshot_and_says_so(crash):
    job = crash(1)
    for number in (1, 2):
        job.hold(0, number, durable=False)
    job.damage(0, 0, number=2)
    assert "The snapshot of step 20 has no intact copy" in job.rescue()[0]
    assert job.committed() == [1]


def test_a_save_that_gc_has_closed_does_not_hold_up_the_next(crash):
    job = crash(1)
    job.hold(0, 1, durable=True, written=True)
    job.hold(0, 2, durable=False)
    attempts.close(job.run, str(attempt(1)))
    assert not job.rescue()
    assert job.committed() == [2]


@settings(seeded, max_examples=10)
@given(st.integers(0, 2), seeds)
def test_gc_at_any_moment_leaves_a_rescue_alone(crash, lost, seed):
    def collect_all_the_time():
        job.clock.sleep(5)
        for _ in range(40):
            job.clock.sleep(0.06)
            apply_cleanup(job.run, plan_cleanup(job.run, Policy()))

    job = crash(3, seed)
    for number in (1, 2):
        job.hold_everywhere(number, durable=True, replica=True)
    assert not job.rescue(job.all_but(lost), user=(0, collect_all_the_time))
    assert job.committed() == [1, 2] and len(job.writes) == 6


def test_gc_frees_what_was_written_under_the_old_name_once_a_partner_has_stood_in(crash):
    job = crash(2)
    job.hold(0, 1, durable=True, written=True, replica=True)
    job.hold(1, 1, durable=True, replica=True)
    assert not plan_cleanup(job.run, Policy()).sweeps
    assert not job.rescue(job.all_but(1))
    apply_cleanup(job.run, plan_cleanup(job.run, Policy()))
    assert job.committed() == [1] and not (job.folder / str(attempt(1))).exists()


@pytest.mark.parametrize("nodes", [1, 3])
def test_a_save_that_the_ranks_had_committed_is_not_committed_twice(crash, nodes):
    job = crash(nodes)
    published = [save.manifest for save in job.hold_everywhere(1, durable=True, written=True)]
    commit_nodes(job.run, job.pending_commit(1), published, Lineage())
    job.hold_everywhere(2, durable=False)
    assert not job.rescue()
    assert job.committed() == [1, 2]
    assert [commit.rescued for commit in job.commits()] == [False, True]


@pytest.mark.parametrize("rescued", [False, True])
def test_a_commit_that_stalled_does_not_land_behind_a_later_save(crash, rescued):
    job = crash(1)
    manifest = job.hold(0, 1, durable=False, written=True).manifest
    job.hold(0, 2, durable=False)
    assert not job.rescue()
    with pytest.raises(AlreadyExistsError):
        commit_nodes(job.run, job.pending_commit(1), [manifest], Lineage(), rescued)
    assert job.committed() == [2]


def test_nothing_is_committed_after_another_jobs_commit(crash):
    job = crash(1)
    published = job.hold(0, 1, durable=True, written=True).manifest
    other = job.pending_commit(5)
    other.attempt = names.Attempt(step=50, job="f" * 12, number=1)
    theirs = commit_nodes(job.run, other, [published], Lineage())
    assert not job.rescue()
    assert job.commits() == [theirs]


@settings(seeded, max_examples=15)
@given(node_counts, durability, seeds)
def test_nothing_is_written_into_a_deleted_run(crash, nodes, durable, seed):
    job = crash(nodes, seed)
    for node in range(nodes):
        for number in (1, 2):
            job.hold(node, number, durable[number], diverged=number == 2)
    shutil.rmtree(job.folder)
    assert not job.rescue()
    assert not job.folder.exists()


@pytest.mark.parametrize("durable", [True, False])
def test_deleting_the_run_calls_off_a_rescue_that_is_waiting(crash, durable):
    job = crash(2)
    for node in range(2):
        job.hold(node, 1, durable)
    assert not job.rescue({0: 0, 1: 3}, user=(2, lambda: shutil.rmtree(job.folder)))
    assert not job.folder.exists()
