import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    EarlyStopping,
    EMAWeightAveraging,
    LearningRateFinder,
    ModelCheckpoint,
)
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, DistributedSampler, default_collate
from torchmetrics import MeanMetric

import ckptio
from ckptio.integrations.lightning import CkptioCallback
from harness.ranks import CONTEXT, free_port, outcomes, run
from tests.integrations import manual, resume_checks, skipping
from tests.integrations import trainer_jobs as jobs
from tests.integrations.trainer_jobs import check_single_steps, endings, killed, steps

CONTEXT.set_forkserver_preload([__name__, "torch._dynamo"])


class Module(pl.LightningModule):
    def __init__(self, fate, data, workers):
        super().__init__()
        self.save_hyperparameters("fate", logger=False)  # An object that no checkpoint could hold.
        self.net, self.mean_loss, self.history = jobs.network(), MeanMetric(), []
        self.fate, self.data, self.workers, self.lr = fate, data, workers, 0.05

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=self.lr)
        if self.trainer.accumulate_grad_batches > 1:
            assert self.trainer.estimated_stepping_batches == 4  # This builds the loader before the resume.
        # No loss beats the first by this threshold, so each step of this scheduler shows in the rate.
        plateau = ReduceLROnPlateau(optimizer, factor=0.8, patience=0, threshold=1e3, threshold_mode="abs")
        schedulers = [{"scheduler": StepLR(optimizer, 1, 0.9), "interval": "step"}]
        return [optimizer], [*schedulers, {"scheduler": plateau, "monitor": "val_loss", "strict": False}]

    def loader(self, dataset, **options):
        options |= {"num_workers": self.workers, "persistent_workers": self.workers > 0}
        return DataLoader(dataset, batch_size=8 // jobs.world(), **options)

    def train_dataloader(self):
        match self.data:
            case "flow":
                return self.loader(jobs.Flow(24, by_rank=True))
            case "several":
                return [self.loader(jobs.Samples(size), shuffle=True) for size in (22, 13)]
            case "mixed":
                return [self.loader(jobs.Flow(24)), self.loader(jobs.Samples(13), shuffle=True)]
            case "list":
                return Batches()
            case "rewinding":
                return self.loader(jobs.Rewinding(24))
            case "rewinding batches":
                return jobs.RewindingWithState(12, batch_size=4)
            case "growing":
                return self.loader(jobs.Samples(16 + 4 * self.current_epoch), shuffle=True)
            case int(size):
                samples = jobs.Samples(size)
                return self.loader(samples, sampler=DistributedSampler(samples, jobs.world(), jobs.rank()))
        return self.loader(jobs.Samples(22), shuffle=True)

    def val_dataloader(self):
        return self.loader(jobs.Samples(8))

    def training_step(self, batch):
        batch = (
            {key: torch.cat([part[key] for part in batch]) for key in batch[0]}
            if type(batch) is list
            else batch
        )
        self.fate.before_batch(self.global_step, batch["id"])
        loss = (self.net(batch["x"]) - 1).square().mean()
        self.log("loss", loss, on_epoch=True, on_step=False, batch_size=len(batch["id"]))
        self.mean_loss.update(loss.detach())
        return loss

    def validation_step(self, batch):
        self.log("val_loss", (self.net(batch["x"]) - 1).square().mean(), sync_dist=True, batch_size=1)

    def on_train_epoch_start(self):
        self.history.append(torch.rand(()).item())

    def on_train_epoch_end(self):
        self.history += [self.trainer.callback_metrics["loss"].item(), self.mean_loss.compute().item()]
        self.mean_loss.reset()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint):
        self.history = checkpoint["history"]


class Batches:
    """Not a DataLoader."""

    def __len__(self):
        return 3

    def __iter__(self):
        return (default_collate([jobs.sample(4 * batch + n) for n in range(4)]) for batch in range(3))


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class FSDPOnCPU(FSDPStrategy):
    """Lightning allows its own class on GPUs only."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def build(
    url, strategy="ddp", data="map", workers=0, saving=None, life=None, at=None, signal=None, **options
):
    pl.seed_everything(0, verbose=False)
    callback = url and CkptioCallback(url, **{"save_interval": 2} if saving is None else saving)
    if jobs.world() > 1:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        strategies = {"ddp": DDPStrategy, "fsdp": FSDPOnCPU, "fsdp2": ModelParallelStrategy}
        sizes = {"data_parallel_size": jobs.world(), "tensor_parallel_size": 1} if strategy == "fsdp2" else {}
        options |= {"strategy": strategies[strategy](**sizes), "plugins": [TorchElasticEnvironment()]}
        options["plugins"] += [Precision()] if strategy == "fsdp2" else []
    options["callbacks"] = [*(make() for make in options.get("callbacks", ())), *filter(None, [callback])]
    defaults = {
        "max_epochs": 2,
        "logger": False,
        "enable_model_summary": False,
        "enable_checkpointing": bool(url),
    }
    trainer = pl.Trainer(accelerator="cpu", devices=jobs.world(), **defaults | options)
    return trainer, Module(jobs.Fate(life, at, signal, callback), data, workers)


def job(url, ckpt_path=None, **options):
    trainer, module = build(url, **options)
    trainer.fit(module, ckpt_path=ckpt_path)
    rates = [group["lr"] for group in trainer.optimizers[0].param_groups]
    counters = [trainer.global_step, trainer.current_epoch, trainer.fit_loop.epoch_loop._batches_that_stepped]
    end = [jobs.weights(module), rates, counters, module.history]
    return {"end": end, "start": module.fate.first, "ids": module.fate.ids}


@pytest.mark.parametrize(("options", "start"), [({"only": ["model"]}, 0), ({"skip": ["model/*.3.*"]}, 2)])
def test_load_options_hold_under_requeue(tmp_path, options, start):
    killed(1, job, tmp_path / "base", at=5)
    saving = {"load_path": tmp_path / "base", "load_options": {"step": 2, **options}}
    whole = run(1, job, tmp_path / "whole", saving=saving)
    assert whole[0]["start"] == start
    for at in (start + 1, 5):
        killed(1, job, tmp_path / "run", saving=saving, at=at)
    assert endings(run(1, job, tmp_path / "run", saving=saving)) == endings(whole)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "fsdp2"])
def test_two_ranks_killed_in_mid_epoch(tmp_path, strategy):
    whole = run(2, job, None, strategy=strategy)
    killed(2, job, tmp_path, at=5, strategy=strategy)
    resumed = run(2, job, tmp_path, strategy=strategy)
    assert endings(resumed) == endings(whole)
    assert [(found["start"], found["ids"]) for found in resumed] == [(4, found["ids"][4:]) for found in whole]
    assert steps(tmp_path) == [2, 4, 6]


@pytest.mark.exhaustive(but=["workers", "cycled", "own iterator]", "accumulation", "limit and"])
@pytest.mark.parametrize(
    ("updates", "options"),
    [
        (6, {"val_check_interval": 2}),
        (6, {"workers": 1, "num_sanity_val_steps": 0}),
        (6, {"data": "flow"}),
        (6, {"data": "several"}),
        (6, {"data": "list"}),
        (6, {"data": "rewinding"}),
        (6, {"data": "rewinding batches"}),
        (4, {"accumulate_grad_batches": 2}),
        (4, {"limit_train_batches": 2}),
        (4, {"data": "flow", "limit_train_batches": 2}),
        (6, {"data": "mixed"}),
        (7, {"data": "growing", "reload_dataloaders_every_n_epochs": 2, "max_epochs": 3}),
        (6, {"callbacks": [EMAWeightAveraging]}),
    ],
    ids=[
        "validation",
        "workers",
        "no length",
        "cycled",
        "iterable",
        "own iterator",
        "own iterator of batches",
        "accumulation",
        "limit",
        "limit and no length",
        "cycled and no length",
        "reloaded",
        "EMA",
    ],
)
def test_killed_after_every_update(tmp_path, updates, options):
    check_single_steps(1, job, tmp_path, updates, **options)


class Skipping(Module):
    """Halves its rate after each epoch, and notes its validations."""

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.lr)
        return [optimizer], [StepLR(optimizer, 1, 0.5)]

    def on_validation_start(self):
        self.history.append(f"validation at {self.global_step}")


def skips(url, skip, is_late=False, **options):
    trainer, module = build(url, num_sanity_val_steps=0, **options)
    module.__class__ = Skipping
    at, count = skip
    if module.data == 32:  # The loader that the user holds, and not the trainer's.
        train = ckptio.resumable(DataLoader(jobs.Samples(32), 8))
        module.train_dataloader = lambda: train

    def get_loader():
        loader = train if module.data == 32 else trainer.train_dataloader
        return loader[0] if type(loader) is list else loader

    if is_late:
        module.on_train_batch_end = lambda *_: trainer.global_step - 1 == at and get_loader().skip(count)
    else:
        skipping.skip_during(module.fate, at, count, get_loader)
    trainer.fit(module)
    rate = trainer.optimizers[0].param_groups[0]["lr"]
    return {"end": [jobs.weights(module), rate, module.history], "ids": module.fate.ids}


@pytest.mark.parametrize(
    ("options", "validations"),
    [
        ({"data": 32, "at": 0, "count": 1, "first": 1, "accumulate_grad_batches": 2}, [2, 4]),
        ({"data": 32, "at": 1, "count": 3, "first": 2, "is_late": True}, [2, 5]),
        ({"data": "flow", "at": 0, "count": 1, "first": 2}, [2, 5]),
    ],
    ids=["inside the epoch", "past its end", "no length"],
)
def test_an_epoch_that_a_skip_shortens_ends_as_any_other(tmp_path, options, validations):
    _, rate, history = skipping.check(1, skips, tmp_path, **options)["end"]
    assert [note for note in history if type(note) is str] == [
        f"validation at {step}" for step in validations
    ]
    assert rate == 0.05 / 4


def test_a_skip_in_the_longest_of_cycled_loaders_shortens_the_epoch(tmp_path):
    [whole] = run(1, skips, tmp_path, (0, 1), data="several")
    assert [note for note in whole["end"][2] if type(note) is str] == ["validation at 2", "validation at 5"]


def plain_finetuning(url, **options):
    Module.configure_optimizers = lambda self: torch.optim.AdamW(self.net[3].parameters())
    return job(url, callbacks=[Unfreeze], **options)


def test_parameter_groups_that_were_added_in_mid_run(tmp_path):
    killed(1, plain_finetuning, tmp_path, at=5)
    [resumed] = run(1, plain_finetuning, tmp_path)
    assert len(resumed["end"][1]) == 2
    assert (resumed["start"], resumed["end"]) == (4, run(1, plain_finetuning, None)[0]["end"])


def test_shards_of_two_ranks_resume_on_one(tmp_path):
    first, second = run(2, job, None, data=40)
    killed(2, job, tmp_path, at=3, data=40, strategy="fsdp2")
    [alone] = run(1, job, tmp_path, data=40)
    both = [sorted(a + b) for a, b in zip(first["ids"], second["ids"], strict=True)]
    assert alone["start"] == 2
    assert list(map(sorted, alone["ids"]))[:3] == both[2:5]
    assert alone["end"][1:3] == first["end"][1:3]


def test_gradients_that_lightning_will_drop_do_not_tie_a_run_to_its_world_size(tmp_path):
    """A validation makes FSDP1's used gradients look new."""
    options = {"data": 40, "val_check_interval": 2}
    killed(2, job, tmp_path, at=3, strategy="fsdp", **options)
    assert run(1, job, tmp_path, **options)[0]["start"] == 2


def never_zeroing(url, **options):
    Module.optimizer_zero_grad = lambda *_: None
    return job(url, limit_val_batches=0, **options)  # A validation would zero them too.


def test_gradients_that_the_module_keeps_are_restored(tmp_path):
    killed(1, never_zeroing, tmp_path, at=5)
    assert endings(run(1, never_zeroing, tmp_path)) == endings(run(1, never_zeroing, None))


def test_sigterm_to_one_rank_saves_to_s3_and_stops_both(s3_url):
    options = {"saving": {"save_interval": 100}, "max_epochs": 4}
    stopped = outcomes(2, job, s3_url, at=1, signal=signal.SIGTERM, **options)
    assert [stop.code for stop in stopped] == [143, 143]
    [step] = steps(s3_url)
    resumed = run(2, job, s3_url, **options)
    assert resumed[0]["start"] == step < 12
    assert endings(resumed) == endings(run(2, job, None, **options))


def under_slurm(url):
    return job(url, at=0, signal=signal.SIGUSR1, plugins=[SLURMEnvironment()], default_root_dir=url)


def test_slurms_warning_saves_and_requeues(tmp_path):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked\n')
    (tmp_path / "scontrol").chmod(0o755)
    slurm = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 1, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODEID": 0}
    [stop] = outcomes(
        1, under_slurm, tmp_path / "run", env=slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    )
    assert stop.code == 128 + signal.SIGUSR1
    assert (steps(tmp_path / "run"), (tmp_path / "asked").read_text()) == ([1], "requeue 7\n")


@pytest.mark.parametrize(
    ("saving", "expected"),
    [
        ({}, [3, 6]),
        ({"save_interval": 1, "keep_last": 1, "keep_best": {"metric": "val_loss", "mode": "max"}}, [3, 6]),
    ],
)
def test_intervals_and_retention(tmp_path, saving, expected):
    run(1, job, tmp_path / "run", saving=saving, default_root_dir=tmp_path)
    assert steps(tmp_path / "run") == expected
    assert os.listdir(tmp_path) == ["run"]


def test_a_finished_run_trains_no_more_and_a_longer_one_goes_on_inside_the_epoch(tmp_path):
    [first], [again] = run(1, job, tmp_path, max_steps=4), run(1, job, tmp_path, max_steps=4)
    assert (again["ids"], again["end"][0]) == ([], first["end"][0])
    assert endings(run(1, job, tmp_path)) == endings(run(1, job, None))


def lightnings_own(path):
    trainer, module = build(None, max_epochs=1)
    trainer.fit(module)
    trainer.save_checkpoint(path)


def test_ckpt_path_is_only_the_starting_point(tmp_path):
    path = tmp_path / "first.ckpt"
    run(1, lightnings_own, path)
    options = {"ckpt_path": path, "env": {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": 1}, "max_epochs": 3}
    [whole] = run(1, job, None, **options)
    killed(1, job, tmp_path / "run", at=5, **options)
    [resumed] = run(1, job, tmp_path / "run", **options)
    assert (whole["start"], resumed["start"], resumed["end"]) == (3, 4, whole["end"])


def tuned(url):
    trainer, module = build(url, default_root_dir=url.parent)
    Tuner(trainer).lr_find(module, num_training=5)
    assert not url.exists()
    trainer.fit(module)


def test_the_steps_of_a_search_are_not_saved(tmp_path):
    run(1, tuned, tmp_path / "run", env={"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": 1})
    assert steps(tmp_path / "run") == [2, 4, 6]
    with pytest.raises(ckptio.ConfigError, match="LearningRateFinder would search again"):
        run(1, job, tmp_path / "other", callbacks=[LearningRateFinder])


SCRIPT = """
from ckptio.integrations.lightning import CkptioCallback  # First, so that it cannot tell which package is meant.
import sys, torch, pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel

torch.manual_seed(0)
model, callback = BoringModel(), CkptioCallback.from_yaml(sys.argv[1])
trainer = pl.Trainer(
    accelerator="cpu", devices=2, strategy="ddp_fork", max_steps=5, logger=False, callbacks=[callback]
)
trainer.fit(model)
torch.save(model.state_dict(), sys.argv[2])
"""


def test_pytorch_lightning_with_its_own_launcher(tmp_path):
    (tmp_path / "run.yaml").write_text(f"checkpoint: {{url: {tmp_path}/run, save_interval: 2}}")
    env = os.environ | {"MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", SCRIPT, tmp_path / "run.yaml", tmp_path / "weights.pt"]
    subprocess.run(command, check=True, env=env, cwd=Path(tmp_path))
    assert steps(tmp_path / "run") == [2, 4, 5]
    saved = ckptio.load(tmp_path / "run")["model"]
    torch.testing.assert_close(saved, dict(torch.load(tmp_path / "weights.pt")), rtol=0, atol=0)


class Regression(manual.Regression, pl.LightningModule):
    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def example(folder, seed, epochs):
    os.chdir(folder.parent)  # Lightning's logs go here.
    [source], module = manual.examples("lightning", folder), Regression(seed)
    manual.execute(source, module=module, loader=manual.loader(), epochs=epochs)
    return jobs.weights(module)


def test_the_manuals_example(tmp_path):
    manual.check_example(1, example, tmp_path, [4, 6, 8])


class SavesByHand(pl.Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_batch_end(self, trainer, *_):
        trainer.save_checkpoint(self.folder / f"{trainer.global_step}.ckpt")
        trainer.strategy.remove_checkpoint(self.folder / f"{trainer.global_step - 1}.ckpt")


def with_lightnings_saver(folder, seed, epochs):
    savers = [ModelCheckpoint(folder / "own", save_last="link", every_n_train_steps=1), SavesByHand(folder)]
    trainer = pl.Trainer(max_epochs=epochs, callbacks=[CkptioCallback(folder / "run"), *savers], logger=False)
    trainer.fit(Regression(seed), manual.loader())


def test_check_resume_passes_and_spares_the_files_of_a_model_checkpoint(tmp_path):
    resume_checks.check_passes(with_lightnings_saver, tmp_path, start=4)
    assert sorted(os.listdir(tmp_path / "job" / "own")) == ["epoch=0-step=4.ckpt", "last.ckpt"]
    assert (tmp_path / "job" / "4.ckpt").exists()


def test_a_run_that_has_stopped_early_trains_no_more(tmp_path):
    options = {"callbacks": [partial(EarlyStopping, "val_loss", mode="max", patience=1)], "max_epochs": 4}
    first, again = (run(2, job, tmp_path, **options) for _ in range(2))
    assert (again[0]["ids"], endings(again), steps(tmp_path)[-1]) == ([], endings(first), 6)


def with_rate(url, lr, **options):
    trainer, module = build(url, **options)
    module.lr = lr
    trainer.fit(module)
    return trainer.optimizers[0].param_groups[0]["lr"]


def test_an_edited_rate_is_refused_or_taken(tmp_path):
    options = {"max_epochs": 1, "limit_val_batches": 0}
    killed(1, with_rate, tmp_path, 0.05, at=2, **options)
    with pytest.raises(
        ckptio.StateMismatchError, match=r"lr of group 0 of 'optimizers/#0' was 0\.05 and is now 0\.2"
    ):
        run(1, with_rate, tmp_path, 0.2, **options)
    edited = run(1, with_rate, tmp_path, 0.2, saving={"hyperparameters": "script"}, **options)
    assert edited == run(1, with_rate, None, 0.2, **options)


def without_a_private_name(url):
    trainer, module = build(url)
    del trainer.fit_loop._last_train_dl_reload_epoch
    trainer.fit(module)


def test_a_private_name_that_is_gone_is_named_before_training(tmp_path):
    with pytest.raises(ckptio.CheckpointError, match="no `_last_train_dl_reload_epoch`"):
        run(1, without_a_private_name, tmp_path)
