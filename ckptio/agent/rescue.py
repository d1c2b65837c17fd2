"""Commit a dead job's last saves. With the ranks gone, the agents agree through marks in the storage."""

import threading
import time
from collections.abc import Callable, Sequence

from ckptio.agent.protocol import Setup
from ckptio.agent.saves import Save
from ckptio.errors import CoordinationError, listed
from ckptio.store.commit import commit, published_manifests
from ckptio.store.run import Run

_OFFER = "offer"
_PATIENCE_WHEN_HURRIED = 5.0


class _CalledOff(Exception):
    """The job's first mark is gone: node 0 has finished, or the folder was deleted and may hold a new run."""


class Rescue:
    """Every node offers the saves that it holds whole. Node 0 commits those that all have written."""

    def __init__(self, run: Run, setup: Setup, hurry: threading.Event) -> None:
        self._run, self._setup, self._hurry = run, setup, hurry
        self._deadline = time.monotonic() + setup.grace

    def run(self, saves: Sequence[Save]) -> None:
        """`saves` are whole on this node and not known to be committed, oldest first."""
        setup = self._setup
        try:
            self._offers()
            if setup.nodes > 1:
                numbers = [setup.node, *(save.attempt.number for save in saves)]
                self._run.mark(setup.job, "-".join([_OFFER, *map(str, numbers)]))
            newest = 0
            for save in saves:
                if save.durable and self._finish(save):
                    newest = save.attempt.number
            snapshots = [save for save in saves if not save.durable and save.attempt.number > newest]
            if snapshots:
                self._await(lambda offers: len(offers) == setup.nodes - 1)
            for save in reversed(snapshots):
                if self._finish(save):
                    break
        except _CalledOff:
            pass
        finally:
            if setup.node == 0:
                self._run.unmark(setup.job)

    def _finish(self, save: Save) -> bool:
        """Write this node's part and, on node 0, commit. False if some node lacks the save."""

        def lacking(offers: dict[int, list[int]]) -> bool:
            return any(save.attempt.number not in numbers for numbers in offers.values())

        def whole() -> bool:
            manifests.update(published_manifests(self._run, str(save.attempt)))
            return len(manifests) == self._setup.nodes

        manifests: dict[int, str] = {}
        if lacking(self._offers()):
            return False
        save.write(self._run, self._setup.node)
        if save.draft is None:
            return True
        if lacking(self._await(lambda offers: lacking(offers) or whole())):
            return False
        commit(
            self._run, save.draft, [manifests[node] for node in sorted(manifests)], save.lineage, rescued=True
        )
        return True

    def _offers(self) -> dict[int, list[int]]:
        """The other nodes' offers so far."""
        marks = self._run.marks(self._setup.job)
        if "started" not in marks:
            raise _CalledOff
        words = [mark.split("-") for mark in marks if mark.startswith(_OFFER)]
        offers = {int(found[1]): [int(number) for number in found[2:]] for found in words}
        offers.pop(self._setup.node, None)
        return offers

    def _await(self, ready: Callable[[dict[int, list[int]]], bool]) -> dict[int, list[int]]:
        """A node that has made an offer is alive and gets the full timeout; a silent one is given up sooner."""
        setup, started = self._setup, time.monotonic()
        while not ready(offers := self._offers()):
            now = time.monotonic()
            if self._hurry.is_set():
                self._deadline = min(self._deadline, now + _PATIENCE_WHEN_HURRIED)
            silent = [node for node in range(setup.nodes) if node != setup.node and node not in offers]
            if silent and now > self._deadline:
                raise CoordinationError(f"nothing was heard from the agent of node {listed(silent)}")
            if now - started > setup.timeout:
                raise CoordinationError(f"the other nodes did not finish writing within {setup.timeout:g} s")
            time.sleep(min(0.01 + (now - started) / 10, 2))
        return offers
