"""Takes over a `Checkpointer`'s resumes and saves, while `ckptio check-resume` runs the script."""

import os
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import replace
from datetime import UTC, datetime

from ckptio.check.digests import digest_tensors
from ckptio.check.recorder import recorder_of
from ckptio.check.trace import TracedRun
from ckptio.config import Config
from ckptio.distributed.world import World
from ckptio.errors import AlreadyExistsError, sendable
from ckptio.format.records import digest
from ckptio.loading.restorer import LoadResult
from ckptio.loading.resumer import Resumer
from ckptio.saving.arguments import Metrics, check_metrics
from ckptio.saving.job import Job
from ckptio.saving.nearby import NearbySaves
from ckptio.state.entries import RANDOM
from ckptio.state.gradients.window import AccumulationWindow
from ckptio.state.parameters import all_parameters, find_trainables
from ckptio.state.training import SaveOffer, TrainingState
from ckptio.store.catalog import CheckpointInfo
from ckptio.store.commit import Lineage
from ckptio.store.run import Run


class ResumeProbe:
    """The checkpointer builds its job on `config` and `run`, which lie in the scratch folder.

    The real run is only ever listed, and given to a `Resumer`. All ranks make the same calls.
    """

    def __init__(self, config: Config, real_run: Run, world: World, what: str) -> None:
        self._recorder = recorder = recorder_of(os.getpid())
        self._real_run = real_run
        self._world = world
        self._url = world.main.ask_leader(what, lambda: sendable(real_run.url), str)
        self._traced = recorder.trace.runs.setdefault(self._url, TracedRun(autoresume=config.autoresume))
        self._has_resumed = False
        """This checkpointer itself. A script may build another for each save."""
        self._has_offered = False
        self._updates_at_start = recorder.updates

        # With blocking saves there is no agent. Listeners would tell the world of a checkpoint that it cannot have.
        self.config = replace(
            config,
            url=str(recorder.folder.parent / "runs" / digest(self._url.encode())),
            autoresume=True,
            background=False,
            save_interval=None,
            memory_interval=None,
            replicas=None,
            local_dir=None,
            listeners=(),
            keep_last=1,
            keep_every=None,
            keep_best=None,
        )
        self.run = Run(self.config.url, timeout=config.timeout)
        if not (config.autoresume or self._has_scratch_checkpoint(what)):
            world.main.ask_leader(what, self._refuse_used_run)
        recorder.status.ranks = max(recorder.status.ranks, world.size)
        recorder.report()

    def _refuse_used_run(self) -> None:
        if self._real_run.sequences():
            raise AlreadyExistsError(
                f"{self._url} already holds checkpoints, and autoresume is off, so the real job would not start."
            )

    def _has_scratch_checkpoint(self, what: str) -> bool:
        return self._world.main.ask_leader(what, lambda: bool(self.run.sequences()), bool)

    def resume(
        self,
        resumer: Resumer,
        what: str,
        step: int | None,
        skip: set[str],
        postponed: Collection[str],
        nearby: NearbySaves,
    ) -> LoadResult | None:
        """Resume the check's own checkpoint if there is one by now, and else what the real run would."""
        traced = self._traced
        self._has_resumed = True
        if not traced.has_resumed:
            state = resumer.training.now()
            traced.initial_weights = digest_tensors(all_parameters(state))
            has_engine = any(handler.is_engine for handler in state.handlers)
            traced.has_optimizer = has_engine or bool(find_trainables(state).optimizers)
        if self._has_scratch_checkpoint(what):
            result = resumer.resume(what, None, skip, postponed, nearby)
        else:
            result = replace(resumer, run=self._real_run).resume(what, step, skip, postponed, nearby)
            result = result and result._replace(lineage=Lineage())

        if not traced.has_resumed:
            traced.has_resumed = True
            traced.skips_random = RANDOM in skip
            if result:
                traced.start = result.info.step
                traced.start_url = sendable(result.info.url)
                traced.fixed_step = None if result.parent else step
            self._recorder.note_resume(self._url, traced.start or 0)
        return result

    def save(
        self, job: Job, training: TrainingState, step: int, metrics: Metrics | None
    ) -> Future[CheckpointInfo]:
        """In place of `save`. The future is done, though most such calls store nothing."""
        info = CheckpointInfo(
            step=step,
            url=self._url,
            sequence=None,
            time=datetime.now(UTC),
            size=0,
            world_size=self._world.size,
            blocked=0.0,
            elapsed=0.0,
            metrics=check_metrics(metrics),
        )
        self.maybe_save(job, training, step)
        future: Future[CheckpointInfo] = Future()
        future.set_result(info)
        return future

    def maybe_save(self, job: Job, training: TrainingState, step: int) -> None:
        """In place of `maybe_save`: save once, record the steps after that, and then stop the rank."""
        recorder = self._recorder
        orders, status = recorder.orders, recorder.status
        what = f"maybe_save({step})"
        self._has_offered = True
        is_closed = SaveOffer(training).window() is AccumulationWindow.CLOSED
        if not self._matters() or not self._on_all_ranks(what, is_closed):
            return
        is_new = recorder.note_call(self._url, step)

        if self._on_all_ranks(what, self._is_time_to_save(step)):
            job.before_save()
            job.saver.save(step, training.capture, None).result()
            self._traced.saved = step
            recorder.note_save(self._url, training.now())
            if self._leads() and not status.is_comparing:
                recorder.begin_comparing(step)
        elif status.is_comparing:
            if is_new:
                recorder.record_call(self._url, step, training.now())
            if self._on_all_ranks(what, status.steps >= orders.steps):
                recorder.stop()

    def _is_time_to_save(self, step: int) -> bool:
        """Of several checkpointers, one that does not lead saves at each call, until one that does has saved."""
        recorder = self._recorder
        saved = self._traced.saved
        if recorder.orders.name != "straight" or recorder.trace.moments or saved == step:
            return False
        if recorder.status.is_comparing:  # Another has just saved, and the next step has not begun.
            return saved is None or step == recorder.trace.saved_step
        return recorder.status.steps >= recorder.orders.restart_after

    def _leads(self) -> bool:
        """Whether the restart may come after this checkpointer's save."""
        runs = self._recorder.trace.runs.values()
        return self._traced.has_optimizer or not any(run.has_optimizer for run in runs)

    def _matters(self) -> bool:
        """A checkpointer that only keeps the best weights, say, has no part in a restart."""
        runs = self._recorder.trace.runs.values()
        return self._traced.has_resumed or not any(run.has_resumed for run in runs)

    def _on_all_ranks(self, what: str, condition: bool) -> bool:
        with self._world.main.exchange(what) as exchange:
            return exchange.broadcast(all(exchange.gather(condition, bool)), bool)

    def close(self) -> None:
        """The script's training has ended early. Stop the rank before it goes on to export or upload anything.

        A checkpointer that has served only for the resume, or for one save, says nothing about that.
        """
        recorder = self._recorder
        if recorder.updates > self._updates_at_start or (self._has_resumed and self._has_offered):
            recorder.stop(is_complete=False)
