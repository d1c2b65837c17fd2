import os

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

import ckptio
from ckptio.integrations.accelerate import state_of
from harness.ranks import CONTEXT, run
from tests.integrations import manual, resume_checks, skipping
from tests.integrations import trainer_jobs as jobs
from tests.integrations.trainer_jobs import check_single_steps, endings, killed, steps

# One server serves both files, whichever of them sets this last.
CONTEXT.set_forkserver_preload([__name__, "tests.integrations.test_huggingface", "torch._dynamo"])


class Tally:
    def __init__(self):
        self.evaluations = []

    def state_dict(self):
        return {"evaluations": self.evaluations}

    def load_state_dict(self, state):
        self.evaluations = state["evaluations"]


def job(
    url,
    data="map",
    accumulate=1,
    saving=None,
    life=None,
    at=None,
    eager=False,
    skip_loaders=(),
    peek=False,
    skip=(None, 0),
    **loading,
):
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    jobs.seed_all(0)
    config = DataLoaderConfiguration(**loading)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulate, dataloader_config=config)
    model, tally, size = jobs.network(), Tally(), 8 // jobs.world()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    train = (
        DataLoader(jobs.Flow(21), size)
        if data == "flow"
        else DataLoader(jobs.Samples(22), size, shuffle=True)
    )
    model, optimizer, scheduler, train, evals = accelerator.prepare(
        model,
        optimizer,
        torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9),
        train,
        DataLoader(jobs.Samples(16), size),
    )
    accelerator.register_for_checkpointing(tally)
    jobs.seed_all(jobs.rank())

    ckpt = url and ckptio.Checkpointer(
        url, state_of(accelerator, skip_loaders=skip_loaders), **saving or {"save_interval": 2}
    )
    step, fate = ckpt.resume() if ckpt else 0, jobs.Fate(life, at)
    skipping.skip_during(fate, *skip, lambda: train)
    if peek:
        next(iter(train))
        accelerator.gradient_state._remove_dataloader(train)
    for _ in range(train.iteration, 2):
        for batch in train:
            if ckpt:
                ckpt.wait()
            fate.before_batch(step, batch["id"])
            with accelerator.accumulate(model):
                accelerator.backward((model(batch["x"]) - 1).square().mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients or eager:
                step += 1
                if ckpt:
                    ckpt.maybe_save(step)
        with torch.no_grad():
            for batch in evals:
                tally.evaluations.append(accelerator.unwrap_model(model)(batch["x"]).sum().item())
                break
        # Accelerate overlooks a loop that is left early.
        accelerator.gradient_state._remove_dataloader(evals)
    if ckpt:
        ckpt.close()
    return {"end": [jobs.weights(model), scheduler.get_last_lr(), step, tally.evaluations], "ids": fate.ids}


def test_two_ranks_killed_in_mid_epoch_resume_from_s3(s3_url):
    whole = run(2, job, None)
    killed(2, job, s3_url, at=5)
    resumed = run(2, job, s3_url)
    assert endings(resumed) == endings(whole)
    assert [found["ids"] for found in resumed] == [found["ids"][4:] for found in whole]
    assert steps(s3_url) == [2, 4, 6]


@pytest.mark.parametrize(
    ("world", "updates", "options"),
    [(2, 4, {"accumulate": 2}), (2, 6, {"data": "flow"}), (1, 6, {"use_stateful_dataloader": True})],
    ids=["accumulation", "dispatched", "torchdata"],
)
def test_killed_after_every_update(tmp_path, world, updates, options):
    check_single_steps(world, job, tmp_path, updates, **options)


@pytest.mark.parametrize("data", ["map", "flow"])
def test_a_run_that_skips_resumes_exactly(tmp_path, data):
    skipping.check(2, job, tmp_path, at=0, count=1, first=2, data=data)


@pytest.mark.parametrize("at", [1, 2, 4])
def test_a_peek_after_resume_is_taken_back(tmp_path, at):
    options = {"peek": True, "saving": {"save_interval": 1}}
    killed(1, job, tmp_path, at=at, **options)
    assert endings(run(1, job, tmp_path, **options)) == endings(run(1, job, None, **options))


@pytest.mark.parametrize("world", [1, 2])
def test_a_save_between_micro_batches_resumes_exactly(tmp_path, world):
    options = {"accumulate": 2, "eager": True, "saving": {"save_interval": 1}}
    killed(world, job, tmp_path, at=4, **options)
    assert steps(tmp_path)[-1] == 4
    assert endings(run(world, job, tmp_path, **options)) == endings(run(world, job, None, **options))


def test_a_loader_is_skipped_once(tmp_path):
    killed(1, job, tmp_path, at=3)
    killed(1, job, tmp_path, at=5, skip_loaders=[0])
    # Step 4 is two batches into the epoch that began again. Had it been skipped once more, six would be left.
    assert len(run(1, job, tmp_path, skip_loaders=[0])[0]["ids"]) == 4


def test_a_private_name_that_is_gone_is_named():
    accelerator = Accelerator(cpu=True)
    del accelerator._custom_objects
    with pytest.raises(ckptio.CheckpointError, match="no `_custom_objects`"):
        state_of(accelerator)


def example(folder, seed, epochs):
    _, source = manual.examples("huggingface", folder)
    model = manual.Regression(seed)
    given = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "loader": manual.loader()}
    manual.execute(
        source, accelerator=Accelerator(cpu=True, gradient_accumulation_steps=2), epochs=epochs, **given
    )
    return jobs.weights(model)


def test_the_manuals_example(tmp_path):
    manual.check_example(1, example, tmp_path, [2, 4])


def test_the_manuals_example_passes_check_resume(tmp_path):
    resume_checks.check_passes(example, tmp_path)
