"""`Checkpointer`, the object that a training script talks to.

To follow a save, go on to `Saver._save` in saving/saver.py. To follow a resume, go on to `Resumer.resume` in
loading/resumer.py, and from there to `Restorer.restore`.
"""

import os
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

import torch.distributed as dist

from ckptio import events
from ckptio.check import is_being_checked
from ckptio.config import Config, Options, read_yaml
from ckptio.config.metadata import without_credentials
from ckptio.device import accelerator
from ckptio.device.waits import device_timeout
from ckptio.distributed.lifeline import Lifeline
from ckptio.distributed.world import World
from ckptio.errors import CheckpointError, ConfigError
from ckptio.listeners import Listeners
from ckptio.loading.resumer import Resumer
from ckptio.log import log
from ckptio.retention.policy import Policy
from ckptio.saving.arguments import Metrics, check_step
from ckptio.saving.job import Job, JobOptions
from ckptio.saving.late_proofs import LARGEST_STANDBY
from ckptio.saving.process_exit import CloseAtExit
from ckptio.saving.schedule import Schedule
from ckptio.saving.triggers import Due
from ckptio.state.entries import State
from ckptio.state.extent import estimate_share
from ckptio.state.script.skipping import skip_names
from ckptio.state.training import SaveOffer, TrainingState
from ckptio.store.catalog import CheckpointInfo
from ckptio.store.commit import Lineage
from ckptio.store.run import Run
from ckptio.tensors.flatten import python_gc_paused

if TYPE_CHECKING:
    from ckptio.check.probe import ResumeProbe


class Checkpointer:
    """Saves and restores a training run.

    Every rank builds one, and makes the same calls in the same order, from one thread. Use it as a context manager:
    leaving the block waits for the saves, and raises their failures.

        with ckptio.Checkpointer("runs/first", state, save_interval=1000) as ckpt:
            for step in range(ckpt.resume() + 1, steps + 1):
                train_one_step()
                ckpt.maybe_save(step)

    Args:
        url: The run's folder, as a path or an fsspec URL such as `s3://bucket/run`.
        state: What to save and restore, by name: modules, optimizers, schedulers, wrapped loaders, plain data.
        process_group: The ranks that save together, if they are not all ranks.
        **options: The keys of a YAML file's `checkpoint:` section, and `listeners`. `ckptio.Options` lists them.

    Attributes:
        config: The options, checked and with their defaults.
        resumed: What the last `resume` restored, from where and how fast. `None` if it found nothing.

    Raises:
        ConfigError: An option, the URL or `state` is wrong.
        AlreadyExistsError: The run has checkpoints, and `autoresume` is off.
        CorruptError: The run has step folders, but has lost their commits.
        StorageError: The storage cannot be listed.
        CoordinationError: A rank did not come within `timeout`.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        state: Mapping[Any, Any],
        *,
        process_group: "dist.ProcessGroup | None" = None,
        **options: Unpack[Options],
    ) -> None:
        config = Config.of({"url": url, **options})
        if config.url.lower().endswith((".yaml", ".yml")) and os.path.isfile(config.url):
            raise ConfigError(
                f"{config.url} is a file, not a run's folder. Use Checkpointer.from_yaml for it."
            )
        self.config = config
        self.resumed: CheckpointInfo | None = None
        run = Run(config.url, config.storage_options, config.timeout)

        what = "Checkpointer()"
        world = World.join(process_group, config.timeout, what)
        with python_gc_paused(), world.main.exchange(what):
            State(state, rank=world.rank, world_size=world.size, job=world.job, random=True).attach()
        self._world = world
        self._probe = _probe_if_checked(config, run, world, what)
        if self._probe:
            config, run = self._probe.config, self._probe.run
        self._listeners = Listeners.for_rank(run.url, world.rank, config.listeners)
        self._job = Job(run, world, what, options_for_job(config), self._listeners)
        self._schedule = Schedule(
            world,
            self._listeners,
            self._job.committer.wants_save,
            save=config.save_interval,
            snapshot=config.memory_interval,
        )
        with python_gc_paused(), device_timeout(config.timeout):
            self._training = TrainingState(
                state, run, world, config.hyperparameters, is_new=self._job.is_new_run
            )
        self._resumer = Resumer(
            run=run,
            world=world,
            training=self._training,
            listeners=self._listeners,
            load_path=config.load_path,
            load_options=config.load_options,
            storage_options=config.storage_options,
        )

        self._is_first_offer = True
        """Whether `maybe_save` has yet to be called."""
        self._has_seen_step = False
        """Whether a `maybe_save` has come after an optimizer's step."""
        self._staged_size = 0
        """About how many bytes this rank will stage."""
        self._pid = os.getpid()
        self._is_closed = False
        self._lifeline = Lifeline(world)
        self._close_at_exit = CloseAtExit(self._close)
        # A resume usually comes next, and should have the machine to itself.
        self._prepare_buffers(delay=0.5)

    @classmethod
    def from_yaml(
        cls,
        path: str | os.PathLike[str],
        state: Mapping[Any, Any],
        *,
        url: str | os.PathLike[str] | None = None,
        process_group: "dist.ProcessGroup | None" = None,
        **overrides: Unpack[Options],
    ) -> Self:
        """Build a checkpointer from a file's `checkpoint:` section. The rest of the file is ignored.

        Args:
            path: The YAML file. One for Composer or LLM Foundry needs no such section.
            state: As for `Checkpointer`.
            url: Replaces the file's.
            process_group: As for `Checkpointer`.
            **overrides: Options that replace the file's.

        Raises:
            ConfigError: The file cannot be read, or an option is wrong.
            CheckpointError: Whatever else `Checkpointer` raises.
        """
        given: dict[str, Any] = {**overrides} if url is None else {**overrides, "url": url}
        options = read_yaml(path, given) | given
        try:
            options["listeners"] = Config.of(options).listeners  # They may have come as an iterator.
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None
        return cls(options.pop("url"), state, process_group=process_group, **options)

    @property
    def state(self) -> MutableMapping[Any, Any]:
        """What is saved and restored. It is read anew at each call, so entries may be added or replaced."""
        return cast(MutableMapping[Any, Any], self._training.entries)  # It is the very dict that was given.

    @state.setter
    def state(self, state: Mapping[Any, Any]) -> None:
        self._training.entries = state

    def resume(self, step: int | None = None, *, skip: Iterable[str] = ()) -> int:
        """Restore `state` and the random state in place.

        Args:
            step: The step to go back to. By default it takes the newest checkpoint, or the newest snapshot of a job
                that has crashed, that is neither damaged nor diverged. With neither, it takes `load_path`.
            skip: Entries to leave as they are, which may be missing on either side. A name applies only to
                checkpoints from before it was put here, so a restart of the same script restores the entry.

        Returns:
            The step that was restored, or 0 on a new run.

        Raises:
            NotFoundError: There is no checkpoint of `step`, or nothing at `load_path`.
            StateMismatchError: The checkpoint does not fit `state`, or the script's settings were edited.
            CorruptError: No checkpoint is undamaged. The tensors may then hold a mix of old and new values.
            StorageError: The storage failed.
            CoordinationError: A rank is absent, or made another call.
        """
        return self._resume(step, skip, postponed=())

    def _resume(self, step: int | None, skip: Iterable[str], postponed: Collection[str]) -> int:
        """`postponed` is for a trainer's callback, and names entries that it will restore in a second call."""
        self._check_open()
        step = None if step is None else check_step(step)
        what = "resume()" if step is None else f"resume({step})"

        try:
            nearby = self._job.before_resume(what, step)
            resume = partial(self._probe.resume, self._resumer) if self._probe else self._resumer.resume
            result = resume(what, step, skip_names(skip), postponed, nearby)
            self._job.after_resume(
                result.lineage if result else Lineage(), result.snapshot if result else None
            )
        finally:
            self._job.end_resume()

        self.resumed = result.info if result else None
        self._job.committer.parent = result and (result.parent or result.info.parent)
        resumed_step = result.info.step if result else 0
        self._listeners.emit(
            events.Resumed(resumed_step, result.info) if result else events.NewRun(resumed_step)
        )
        self._schedule.triggers.resumed(resumed_step)
        self._prepare_buffers(delay=0)
        return resumed_step

    def save(
        self, step: int, *, metrics: Metrics | None = None, durable: bool = True
    ) -> Future[CheckpointInfo]:
        """Save the state as it is now. Training may go on as soon as this returns.

        Args:
            step: How many steps have been done. `resume` returns it.
            metrics: Numbers by name, for `keep_best` and listings. Rank 0's are stored.
            durable: With `False` this takes a snapshot, which stays in memory and is committed only if the job dies.

        Returns:
            A future that completes at the commit, or for a snapshot once its replicas and files exist.

        Raises:
            ConfigError: An argument or `state` is wrong.
            CoordinationError: A rank is absent, or gave another step.
            CheckpointError: A value cannot be stored. Or an earlier save has failed, and this is its error: this
                call has then stored its own step first.
        """
        self._check_open()
        if not durable and not self.config.background:
            raise ConfigError("durable=False needs `background: true`: the agent holds the snapshots.")
        step = check_step(step)
        if self._probe:
            return self._probe.save(self._job, self._training, step, metrics)
        self._job.before_save()
        with self._schedule.triggers.saving(durable=durable):
            future = self._job.saver.save(step, self._training.capture, metrics, durable=durable)
        self._job.after_save(future)
        return future

    def maybe_save(self, step: int, *, metrics: Metrics | None = None) -> Future[CheckpointInfo] | None:
        """Save if `save_interval` or `memory_interval` says so. Call it after every step.

        If the storage fails or stalls, training goes on, and a later call tries again (docs/outages.md).

        Args:
            step: As for `save`.
            metrics: As for `save`.

        Returns:
            The future of the save, or `None` if none was due or it was put off.

        Raises:
            SystemExit: SIGTERM or SIGUSR1 has reached a rank, and this step has been committed.
            StorageError: No save has succeeded within `outage_limit`, or the job's first save was denied.
            CheckpointError: A failure that cannot pass, such as another job on the URL, or that of an earlier `save`.
        """
        return self._maybe_save(step, metrics, is_requested=False)

    def _maybe_save(
        self, step: int, metrics: Metrics | None, *, is_requested: bool
    ) -> Future[CheckpointInfo] | None:
        """`is_requested` is for a trainer's callback, and asks for a save to storage whatever the schedule says."""
        self._check_open()
        step = check_step(step)
        if self._probe:
            self._probe.maybe_save(self._job, self._training, step)
            return None
        offer = SaveOffer(self._training)
        due = self._schedule.due(step, offer.window)
        if is_requested:
            due = max(due, Due.SAVE)
        self._check_early(due, offer.has_stepped)
        if not due:
            return None
        durable = due is not Due.SNAPSHOT
        self._job.before_save()
        with self._schedule.triggers.saving(durable=durable):
            future = self._job.saver.save_on_schedule(step, offer.capture, metrics, durable=durable)
        self._job.after_save(future)
        if due is Due.STOP:
            self._job.wait_together(
                f"maybe_save({step})", save_again=lambda: self.save(step, metrics=metrics)
            )
            self._schedule.exit_if_last(step)
        return future

    def _check_early(self, due: Due, has_stepped: bool) -> None:
        """What cannot be stored should fail now, not after hours. Optimizers make their state at their first step."""
        is_first_step = has_stepped and not self._has_seen_step
        if not self._schedule.has_interval:
            if self._is_first_offer and self._world.rank == 0:
                log.warning(
                    "maybe_save will never save, not even on a signal, since no interval is set. Set `save_interval`."
                )
        elif not due and (self._is_first_offer or is_first_step):
            with python_gc_paused(), device_timeout(self.config.timeout):
                self._training.check_storable()
        if (
            is_first_step and not due and accelerator.has_started()
        ):  # The state may have moved to a GPU since.
            self._prepare_buffers(delay=0)
        self._is_first_offer = False
        self._has_seen_step |= has_stepped

    def wait(self) -> None:
        """Wait until every save so far is committed, and old checkpoints are pruned. A rank may call it alone.

        Raises:
            CheckpointError: As from `close`.
        """
        self._job.wait()

    def close(self) -> None:
        """Wait as `wait` does, and for the other ranks. Then stop the agent and free the buffers.

        Raises:
            CoordinationError: A rank is absent.
            CheckpointError: A save has failed, and no call has raised its error yet. For `maybe_save`, only if no
                later save has made up for it.
        """
        self._close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._close(error)

    def _close(self, cause: BaseException | None) -> None:
        if self._is_closed or os.getpid() != self._pid:  # A forked child must not end its parent's job.
            return
        if self._probe and cause is None:
            self._probe.close()
        self._is_closed = True
        self._close_at_exit.cancel()
        try:
            self._job.finish(cause)
        finally:
            self._schedule.close()  # Before rank 0 can leave, and take the store that this polls along.
            self._lifeline.close()
            self._training.close()
            self._job.release()

    def _prepare_buffers(self, delay: float) -> None:
        """Have the staging buffers' pages touched and pinned ahead of the first save."""
        if not self._job.has_agent or self._job.write_path.agent_with_saves():
            return
        with python_gc_paused(), suppress(CheckpointError):  # The save will say what is wrong.
            self._staged_size = self._staged_size or self._estimate_staged_size()
            self._job.write_path.prepare_buffers(self._staged_size, delay)

    def _estimate_staged_size(self) -> int:
        state = self._training.now()
        share = estimate_share(state, self._world.size)
        if self._world.size == 1 or not accelerator.has_started():
            return share
        held = estimate_share(state, world_size=1)
        return held if held - share <= LARGEST_STANDBY else share

    def _check_open(self) -> None:
        if self._is_closed:
            raise CheckpointError("This Checkpointer is closed.")


def _probe_if_checked(config: Config, run: Run, world: World, what: str) -> "ResumeProbe | None":
    """Under `ckptio check-resume`, a probe moves the job to a scratch folder, and takes over its resumes and saves."""
    if not is_being_checked():
        return None
    from ckptio.check.probe import ResumeProbe

    return ResumeProbe(config, run, world, what)


def options_for_job(config: Config) -> JobOptions:
    return JobOptions(
        writer=config.writer(),
        policy=Policy(config.keep_last, config.keep_every, config.keep_best),
        incremental=config.incremental,
        autoresume=config.autoresume,
        background=config.background,
        snapshots=config.keeps_snapshots,
        replicas=config.replicas,
        local_dir=config.local_dir,
        outage_limit=config.outage_limit,
        late_copy=config.late_copy,
        storage_options=config.storage_options,
        metadata=without_credentials(
            config.metadata,
            config.url,
            config.load_path,
            config.storage_options,
            config.load_options.storage_options,
        ),
    )
