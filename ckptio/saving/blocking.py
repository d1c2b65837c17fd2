"""Saves that the training thread writes and commits itself, from the live tensors and in bounded memory."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from ckptio.distributed.world import World
from ckptio.saving.committer import Committer
from ckptio.saving.device_source import readable_by_threads
from ckptio.saving.in_flight import InFlightSave, SaveStatus
from ckptio.saving.request import Obstacles, SaveCall
from ckptio.saving.stalls import BlockingPatience
from ckptio.saving.write_path import WritePath
from ckptio.store.run import Run
from ckptio.store.write.files import ByteSource
from ckptio.store.write.manifests import Published, publish_node
from ckptio.store.write.sections import write_sections
from ckptio.threads import on_progress

WithPatience = Callable[[], AbstractContextManager[None]]


class BlockingPath(WritePath):
    """It has no buffer, no agent and no thread."""

    def __init__(self, run: Run, world: World, committer: Committer) -> None:
        self._run = run
        self._world = world
        self._committer = committer
        self._node_channel = world.channel(f"node{world.node}", world.node_ranks)
        self._patience = BlockingPatience()

    @property
    def is_stalled(self) -> bool:
        return self._patience.is_stalled

    def before_capture(self, call: SaveCall) -> Obstacles:
        return Obstacles(is_stalled=call.is_scheduled and call.durable and self.is_stalled)

    def patience_for(self, save: InFlightSave) -> WithPatience:
        """What is to stand around the save's calls to the storage, and not around its waits for a device."""
        return self._patience.next_try().in_force if save.is_scheduled else nullcontext

    def write_and_commit(self, save: InFlightSave, stream: ByteSource) -> None:
        """Phases 5 and 6."""
        with_patience = self.patience_for(save)
        save.move_to(SaveStatus.WRITING)
        try:
            with save.recording_failure():
                save.manifest = self.write(save, stream, with_patience)
        except BaseException:
            self._committer.discard(save)
            raise
        save.blocked = max(time.time() - save.started, 0)
        with with_patience():
            self._committer.commit(save)
            self._committer.finalize(save)

    def write(self, save: InFlightSave, stream: ByteSource, with_patience: WithPatience) -> Published:
        """Each rank writes its own files, and the node's first rank publishes the manifest."""
        attempt = str(save.attempt)
        what = f"the write of step {save.step}"
        with on_progress(self._world.storage_pulse.beat), self._node_channel.exchange(what) as exchange:
            with readable_by_threads(stream, self._world.timeout) as source, with_patience():
                (section,) = write_sections(self._run, attempt, [(save.write_plan, source)])
            sections = exchange.gather(section, bytes)
            manifest = None
            if exchange.leads:
                with with_patience():
                    manifest = publish_node(self._run, attempt, self._world.node, sections)
            return exchange.broadcast(manifest, Published)
