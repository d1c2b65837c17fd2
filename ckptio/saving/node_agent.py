"""A rank's hold on its node's agent: start it, replace it if it dies, and leave the saves to it after a crash."""

import os
import socket
import threading
from collections.abc import Callable, Mapping
from typing import Any

from ckptio.agent import admin, protocol
from ckptio.agent.client import AgentClient, AgentEvents, grace_period
from ckptio.backends.fsspec_settings import FsspecSettings
from ckptio.distributed.world import World
from ckptio.errors import CoordinationError
from ckptio.log import log
from ckptio.store.run import Run
from ckptio.threads import start_thread

_HEAD_START_OF_A_RESUME = 1.5
"""Seconds. An agent's imports take as much CPU as to restore a gigabyte from memory."""
_MOST_BLOCKING_SAVES = 64
"""Between two tries at an agent that keeps failing."""
_PATIENCE_FOR_A_RESCUE = 15.0
"""Seconds without progress. Of those, the agents may wait a third for a lost node."""
_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_BETWEEN_QUESTIONS = 2.0
_SECONDS_FOR_AN_ANSWER = 5.0
_MOST_QUESTIONS = 3
"""An agent hangs if it answers none of these. They are counted, since this process may have been stopped with it."""


def launcher_will_restart() -> bool:
    """Whether torchrun starts the ranks again if they fail now. It leaves the agents alive."""
    limit = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "")
    so_far = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    return limit.isdecimal() and so_far.isdecimal() and int(so_far) < int(limit)


class NodeAgent:
    """All ranks make the same calls, on the training thread."""

    client: AgentClient
    """The connection to the present agent. A save keeps the one that it began with."""

    def __init__(
        self,
        run: Run,
        world: World,
        what: str,
        storage_options: Mapping[str, Any],
        local_dir: str | None,
        marked_job: str | None,
        *,
        will_resume: bool,
    ) -> None:
        """Each node's first rank starts the agent, and then the others connect to it."""
        self._run = run
        self._world = world
        self._storage_options = storage_options
        self._local_dir = local_dir
        self._marked_job = marked_job
        self._address = protocol.address_of(run.url, world.job, world.node)
        self._events = AgentEvents(world.main.abort, world.storage_pulse.beat, world.replica_pulse.beat)
        self._replacements = 0
        """Since a save last found all agents well, and no outage."""
        self._blocking_saves_left = 0
        self._stop_looking = threading.Event()
        self._lookout: threading.Thread | None = None
        self._has_left = threading.Event()
        self._watchdog: threading.Thread | None = None
        try:
            with world.main.exchange(what):
                self._start_on_first_rank(delay=_HEAD_START_OF_A_RESUME if will_resume else 0)
            with world.main.exchange(what):
                self._connect_other_ranks()
        except BaseException:
            if hasattr(self, "client"):
                self.client.leave(finished=True)
            raise

    def _start_on_first_rank(self, delay: float = 0) -> None:
        run, world = self._run, self._world
        if world.rank != world.node_ranks[0]:
            return
        setup = protocol.Setup(
            url=os.fsencode(run.address),
            storage_options=dict(self._storage_options),
            fsspec_settings=FsspecSettings.for_url(run.address),
            timeout=run.timeout,
            grace=grace_period(),
            job=world.job,
            node=world.node,
            nodes=len(world.nodes),
            ranks=world.node_ranks,
            local_dir=os.fsencode(self._local_dir) if self._local_dir else None,
            marked_job=self._marked_job,
        )
        self.client = AgentClient.start_agent(self._address, setup, self._events, delay=delay)

    def _connect_other_ranks(self) -> None:
        world = self._world
        if world.rank != world.node_ranks[0]:
            self.client = AgentClient(self._address, world.rank, self._run.timeout, self._events)

    # Replacing it

    def mend(self, what: str, problem: str | None, *, durable: bool, in_outage: bool) -> bool:
        """Before a save. `problem` is that of any node's agent. Returns whether all agents can serve now.

        An agent that keeps failing is replaced less and less often. The saves in between block, and so get through.
        It may be the writes that kill it, so in an outage a snapshot neither clears it nor uses up such a turn.
        """
        if self._watchdog is None and self._world.rank == self._world.node_ranks[0]:
            self._watchdog = start_thread("ckptio-watchdog", self._kill_if_hung)
        if problem is None:
            if not in_outage:
                self._replacements = self._blocking_saves_left = 0
            return True
        if self._blocking_saves_left:
            if durable or not in_outage:
                self._blocking_saves_left -= 1
            return False
        self._blocking_saves_left = min(2**self._replacements // 2, _MOST_BLOCKING_SAVES)
        self._replacements += 1
        new_problem = self._replace(what)
        if self._world.rank == 0 and new_problem:
            log.warning("Saves block until an agent can serve again. %s", new_problem)
        elif self._world.rank == 0:
            log.warning("%s A new agent has taken its place.", problem)
        return new_problem is None

    def _replace(self, what: str) -> str | None:
        """Start a new agent on each node whose agent has a problem. Returns a problem that remains."""
        world = self._world
        with world.main.exchange(what) as exchange:
            nodes = exchange.gather(world.node if self.client.problem() else None, int | None)
            failed_nodes = exchange.broadcast(list(set(nodes) - {None}), list[int])
        old = self.client if world.node in failed_nodes else None
        problem = None
        with world.main.exchange(what):
            if old:
                # Before any rank hangs up on it, or it would begin a rescue.
                old.kill_agent(f"The agent on {socket.gethostname()} has been replaced.")
                problem = _problem_with(self._start_on_first_rank)
        with world.main.exchange(what) as exchange:
            if old:
                old.leave(finished=False)
                problem = problem or _problem_with(self._connect_other_ranks)
            problems = exchange.gather(problem or self.client.problem(), str | None)
            return exchange.broadcast(next(filter(None, problems), None), str | None)

    def _kill_if_hung(self) -> None:
        """The watchdog thread. A hung agent would hold up each save for `timeout`, and a dead one is replaced."""
        while not self._has_left.wait(_SECONDS_BETWEEN_QUESTIONS):
            client = self.client
            if client.problem():  # This also waits for a new agent's start.
                continue
            answers = (admin.inquire(self._address, _SECONDS_FOR_AN_ANSWER) for _ in range(_MOST_QUESTIONS))
            if not any(answers) and not self._has_left.is_set():
                client.kill_agent(f"The agent on {socket.gethostname()} did not answer, and has been killed.")

    # The end

    def look_out(self, finish_copy: Callable[[], object]) -> None:
        """Have a thread leave the agent as soon as the job has failed on another rank.

        An agent rescues only once all its ranks have gone, and training may hang in a collective for long.
        """

        def look() -> None:
            while not self._stop_looking.wait(max(_SECONDS_BETWEEN_LOOKS, self._world.size / 5000)):
                if self._has_job_failed() and not self._stop_looking.is_set():
                    finish_copy()
                    self.client.leave(finished=False)
                    return

        if self._world.size > 1:
            self._lookout = start_thread("ckptio-lookout", look)

    def _has_job_failed(self) -> bool:
        try:
            return self._world.main.abort_reason() is not None
        except CoordinationError:
            return True

    def stop_looking(self) -> None:
        self._stop_looking.set()

    def leave(self, *, finished: bool, awaits_rescue: bool) -> None:
        """With `awaits_rescue`, stay until the agents have committed what they can.

        In a container or a Slurm step, they are killed as soon as the ranks exit.
        """
        self.stop_looking()
        self._has_left.set()
        self.client.leave(finished)
        for thread in filter(None, [self._lookout, self._watchdog]):
            thread.join(1)  # It may hang in the store, or in the agent.
        if not awaits_rescue:
            return
        status = admin.await_rescue(self._address, _PATIENCE_FOR_A_RESCUE, self._run.timeout)
        if status and status.problem and self._world.rank == self._world.node_ranks[0]:
            log.warning("The job's last save is not committed yet: %s", status.problem)


def _problem_with(step: Callable[[], None]) -> str | None:
    try:
        step()
    except OSError as error:
        return f"No new agent could be started: {error.strerror or error}."
    return None
