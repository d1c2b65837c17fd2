"""`skip` on the loaders of trainers. Each environment runs the tests of the frameworks that it has."""

import os
from importlib import import_module

import pytest
import torch
from torch.utils.data import DataLoader

import ckptio
from harness.ranks import CONTEXT, Died, outcomes, run
from tests.integrations import trainer_jobs as jobs

SAVING = {"save_interval": 1, "background": False, "keep_last": 1}
SKIP_AT = 1


def skipping(fate, get_loader, count):
    """Have a job skip `count` batches while it trains on one."""
    note_batch = fate.before_batch

    def before_batch(step, ids):
        note_batch(step, ids)
        if step == SKIP_AT:
            get_loader().skip(count)

    fate.before_batch = before_batch
    return fate


def lightning_job(url, count, data, life=None):
    trainer, module = import_module("tests.integrations.test_lightning").build(
        url, saving=SAVING, life=life, max_epochs=3
    )
    dataset = jobs.Samples(32) if data == "map" else jobs.Flow(32)
    train = ckptio.resumable(DataLoader(dataset, 8))
    module.train_dataloader = lambda: train
    module.on_train_epoch_end = lambda: (
        None
    )  # It needs a logged loss, which the last batch before a kill loses.
    fate = skipping(module.fate, lambda: train if data == "map" else trainer.train_dataloader, count)
    trainer.fit(module)
    return {"end": [jobs.weights(module), trainer.global_step, module.history], "ids": fate.ids}


def composer_job(url, count, data, life=None):
    trainer = import_module("tests.integrations.test_composer").build(
        url, data, saving=SAVING, life=life, max_duration="7ba"
    )
    state = trainer.state
    fate = skipping(state.model.fate, lambda: state.dataloader, count)
    trainer.fit()
    return {"end": [jobs.weights(state.model), int(state.timestamp.batch)], "ids": fate.ids}


def transformers_job(url, count, data, life=None):
    options = {"data": 32} if data == "map" else {"data": data, "max_steps": 7}
    trainer = import_module("tests.integrations.test_huggingface").build(
        url, f"{url}-output", saving=SAVING, life=life, num_train_epochs=3, **options
    )
    fate = skipping(trainer.fate, lambda: trainer.callback_handler.train_dataloader, count)
    trainer.train()
    return {"end": [jobs.weights(trainer.model), trainer.state.global_step], "ids": fate.ids}


def accelerate_job(url, count, data, life=None):
    from accelerate import Accelerator

    from ckptio.integrations.accelerate import state_of

    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    jobs.seed_all(0)
    accelerator, model = Accelerator(cpu=True), jobs.network()
    train = DataLoader(jobs.Samples(32) if data == "map" else jobs.Flow(32), 8 // jobs.world())
    model, optimizer, train = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.05), train)
    fate = skipping(jobs.Fate(life), lambda: train, count)
    with ckptio.Checkpointer(url, state_of(accelerator), **SAVING) as ckpt:
        step = ckpt.resume()
        for _ in range(train.iteration, 3):
            for batch in train:
                fate.before_batch(step, batch["id"])
                accelerator.backward((model(batch["x"]) - 1).square().mean())
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                ckpt.maybe_save(step)
    return {"end": [jobs.weights(model), step], "ids": fate.ids}


JOBS = {
    "lightning": lightning_job,
    "composer": composer_job,
    "transformers": transformers_job,
    "accelerate": accelerate_job,
}


def check(folder, world, job, count, data, ahead):
    plain, whole = (run(world, job, folder / str(skip), skip, data) for skip in (0, count))
    first = SKIP_AT + 1 + ahead
    for unskipped, skipped in zip(plain, whole, strict=True):
        expected = unskipped["ids"][:first] + unskipped["ids"][first + count :]
        assert skipped["ids"][: len(expected)] == expected

    results = outcomes(world, job, folder / "killed", count, data, life=1)
    for _ in whole[0]["ids"][1:]:
        assert all(isinstance(result, Died) for result in results), results
        results = outcomes(world, job, folder / "killed", count, data, life=1)
    assert jobs.endings(results) == jobs.endings(whole)


@pytest.mark.parametrize("data", ["map", "flow"])
@pytest.mark.parametrize("framework", JOBS)
def test_a_run_that_skips_and_is_killed_after_every_update(tmp_path, framework, data):
    pytest.importorskip(framework)
    tests = "huggingface" if framework in ("transformers", "accelerate") else framework
    CONTEXT.set_forkserver_preload([__name__, f"tests.integrations.test_{tests}", "torch._dynamo"])
    ahead = tests == "huggingface" or (framework, data) == ("lightning", "flow")
    check(tmp_path, 2 if framework == "accelerate" else 1, JOBS[framework], 2, data, ahead)
