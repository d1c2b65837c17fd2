import os
import signal

import datasets
import pytest
import torch
import transformers
from torch import nn
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import ckptio
from ckptio.integrations.huggingface import CkptioCallback
from ckptio.operating.rollback import roll_back
from ckptio.store.run import Run
from harness.ranks import CONTEXT, outcomes, run
from tests.integrations import manual, resume_checks, skipping
from tests.integrations import trainer_jobs as jobs
from tests.integrations.trainer_jobs import check_single_steps, endings, killed, steps

CONTEXT.set_forkserver_preload([__name__, "torch._dynamo", "torch.distributed.fsdp"])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = jobs.network()

    def forward(self, id, x, return_loss=True):
        return {"loss": (self.net(x) - 1).square().mean()}


class Watched(Trainer):
    fate = None

    def training_step(self, model, inputs, *args):
        self.fate.before_batch(self.state.global_step, inputs["id" if "id" in inputs else "input_ids"])
        return super().training_step(model, inputs, *args)


class Draws(TrainerCallback):
    def on_epoch_begin(self, *args, **kwargs):
        torch.rand(1)

    on_epoch_end = on_epoch_begin


def rows(shards):
    for shard in shards:
        for number in range(10 * shard, 10 * shard + 10):
            yield {"id": number, "x": torch.arange(4.0).mul(number).sin().tolist()}


def material(data):
    if data == "gpt2":
        config = GPT2Config(
            vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
        )
        tokens = [{"input_ids": row, "labels": row} for row in torch.randint(32, (22, 8))]
        return GPT2LMHeadModel(config), tokens, tokens[:8]
    if data == "stream":
        train = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": [0, 1]})
    else:
        train = jobs.Flow(21) if data == "flow" else jobs.Samples(22 if data == "map" else data)
    return Model(), train, jobs.Samples(8)


def build(url, output, data="map", saving=None, life=None, at=None, signal=None, callbacks=(), **options):
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    jobs.seed_all(0)
    model, train, evals = material(data)
    defaults = {
        "per_device_train_batch_size": 8 // jobs.world(),
        "num_train_epochs": 2,
        "learning_rate": 0.05,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_strategy": "steps" if url else "no",
        "save_steps": 2,
        "ddp_backend": "gloo" if jobs.world() > 1 else None,
        "dataloader_pin_memory": False,
    }
    args = TrainingArguments(output, use_cpu=True, report_to=[], disable_tqdm=True, **defaults | options)
    trainer = Watched(model, args, train_dataset=train, eval_dataset=evals, callbacks=[Draws(), *callbacks])
    callback = url and CkptioCallback(url, **saving or {}).attach(trainer)
    trainer.fate = jobs.Fate(life, at, signal, callback)
    return trainer


def job(url, output, resume_from_checkpoint=None, skip=(None, 0), **options):
    trainer = build(url, output, **options)
    skipping.skip_during(trainer.fate, *skip, lambda: trainer.callback_handler.train_dataloader)
    trainer.train(resume_from_checkpoint)
    state = trainer.state
    evaluations = [
        (log["step"], log["epoch"], log["eval_loss"]) for log in state.log_history if "eval_loss" in log
    ]
    end = [jobs.weights(trainer.model), trainer.lr_scheduler.get_last_lr(), state.global_step, evaluations]
    return {"end": end, "start": trainer.fate.first, "ids": trainer.fate.ids}


@pytest.fixture
def output(tmp_path):
    return str(tmp_path / "output")


@pytest.fixture
def url(tmp_path):
    return tmp_path / "run"


def test_two_ranks_killed_in_mid_epoch_resume_from_s3(s3_url, output):
    whole = run(2, job, None, output, data="gpt2")
    killed(2, job, s3_url, output, at=5, data="gpt2")
    resumed = run(2, job, s3_url, output, data="gpt2", resume_from_checkpoint=True)
    assert endings(resumed) == endings(whole)
    assert [(found["start"], found["ids"]) for found in resumed] == [(4, found["ids"][4:]) for found in whole]
    assert steps(s3_url) == [2, 4, 6]
    assert os.listdir(output) == []


WORKERS = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
SPLIT = {"accelerator_config": {"dispatch_batches": False}}


@pytest.mark.exhaustive(but=["accumulation", "sharded", "datasets"])
@pytest.mark.parametrize(
    ("world", "updates", "options"),
    [
        (2, 6, {"data": 40, "gradient_accumulation_steps": 2, "eval_strategy": "epoch"}),
        (1, 6, WORKERS),
        (2, 7, {"data": "flow", "max_steps": 7}),
        (2, 4, {"data": "flow", "max_steps": 4, **SPLIT}),
        (1, 5, {"data": "stream", "max_steps": 5}),
    ],
    ids=["accumulation", "persistent workers", "dispatched", "sharded", "datasets"],
)
def test_killed_after_every_update(tmp_path, output, world, updates, options):
    check_single_steps(world, job, tmp_path, updates, output=output, **options)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_epoch_that_a_skip_shortens_ends_as_any_other(tmp_path, output, accumulate):
    options = {"data": 32, "eval_strategy": "epoch", "gradient_accumulation_steps": accumulate}
    whole = skipping.check(1, job, tmp_path, at=0, count=1, first=accumulate + 1, output=output, **options)
    evaluations = [(step, epoch) for step, epoch, _ in whole["end"][3]]
    if accumulate == 1:
        assert evaluations == [(3, 1.0), (7, 2.0)]
    elif transformers.__version__.startswith(
        "4."
    ):  # It carries the odd batch's gradients into the next epoch.
        assert evaluations == [(1, 0.5), (3, 2.0)]
    else:
        assert evaluations == [(2, 1.0), (4, 2.0)]
    [again] = run(1, job, tmp_path / "killed", output, **options)
    assert again["ids"] == []  # It has finished, though with fewer steps than the Trainer had planned.


def test_gradients_that_are_carried_into_the_next_epoch(url, output):
    options = {"data": "flow", "max_steps": 5, "gradient_accumulation_steps": 2, "save_strategy": "epoch"}
    killed(1, job, url, output, at=3, **options)
    resumed = run(1, job, url, output, **options)
    assert resumed[0]["start"] > 0
    assert endings(resumed) == endings(run(1, job, url.parent / "whole", output, **options))


def test_sigterm_to_one_rank_saves_and_stops_both(url, output):
    options = {"save_steps": 100, "num_train_epochs": 4}
    stopped = outcomes(2, job, url, output, at=1, signal=signal.SIGTERM, **options)
    assert [stop.code for stop in stopped] == [143, 143]
    [step] = steps(url)
    resumed = run(2, job, url, output, **options)
    assert resumed[0]["start"] == step < 12
    assert endings(resumed) == endings(run(2, job, None, output, **options))


def test_a_finished_run_trains_no_more_and_a_longer_one_goes_on_inside_the_epoch(url, output):
    options = {"lr_scheduler_type": "constant", "saving": {"save_interval": 100}}
    [first], [again] = (run(1, job, url, output, max_steps=4, **options) for _ in range(2))
    assert (again["ids"], again["end"], steps(url)) == ([], first["end"], [4])
    assert endings(run(1, job, url, output, **options)) == endings(run(1, job, None, output, **options))


def test_the_best_model_is_kept_and_loaded_and_patience_is_remembered(url, output, tmp_path):
    options = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    options |= {"callbacks": [EarlyStoppingCallback(2)], "save_total_limit": 1, "num_train_epochs": 4}
    [whole] = run(1, job, None, str(tmp_path / "own"), save_strategy="steps", **options)
    killed(1, job, url, output, at=5, **options)
    assert run(1, job, url, output, **options)[0]["end"] == whole["end"]
    assert steps(url) == [2, 6]


def test_the_best_model_is_not_one_that_a_rollback_abandoned(url, output, tmp_path):
    options = {"load_best_model_at_end": True, "lr_scheduler_type": "constant"}
    run(1, job, url, output, **options)
    assert steps(url) == [2, 4, 6], "with no save_total_limit, the Trainer keeps all"
    ckptio.annotate(url, 6, metrics={"eval_loss": -1})
    roll_back(Run(url), 2)
    [shorter] = run(1, job, url, output, max_steps=4, **options)
    [whole] = run(1, job, tmp_path / "other", output, max_steps=4, **options)
    assert shorter["end"] == whole["end"]


def test_another_world_size_is_refused_in_mid_epoch_unless_the_data_is_skipped(url, output):
    killed(2, job, url, output, at=3)
    with pytest.raises(ckptio.StateMismatchError, match=r"saved by 2 ranks.*skip=\['data/train'\]"):
        run(1, job, url, output)
    [alone] = run(1, job, url, output, saving={"skip": ["data/train"]})
    assert (alone["start"], alone["end"][2]) == (2, 6)


def test_the_trainers_own_checkpoints_are_not_passed_over(url, output):
    run(1, job, None, output, save_strategy="steps")
    for given in (True, f"{output}/checkpoint-2"):
        with pytest.raises(ckptio.ConfigError, match="Trainer's own checkpoints"):
            run(1, job, url, output, resume_from_checkpoint=given)


def test_a_callback_that_is_not_attached_says_so(url, output):
    with pytest.raises(ckptio.ConfigError, match=r"attach\(trainer\)"):
        run(1, job, None, output, callbacks=[CkptioCallback(url)])


def test_a_run_that_has_stopped_early_trains_no_more(url, output):
    options = {"metric_for_best_model": "loss", "greater_is_better": True, "num_train_epochs": 4}
    options["callbacks"] = [EarlyStoppingCallback(1)]
    [first], [again] = (run(1, job, url, output, **options) for _ in range(2))
    assert (again["ids"], again["end"], steps(url)) == ([], first["end"], [2, 4])


def test_a_resumed_run_does_not_evaluate_on_start_again(url, output):
    killed(1, job, url, output, at=3, eval_on_start=True)
    [whole], [resumed] = (run(1, job, where, output, eval_on_start=True) for where in (None, url))
    assert (resumed["start"], resumed["end"]) == (2, whole["end"])


def example(folder, seed, epochs, **options):
    source, _ = manual.examples("huggingface", folder)  # test_accelerate.py runs the other.
    options |= {"save_strategy": "steps", "num_train_epochs": epochs, "lr_scheduler_type": "constant"}
    trainer = build(None, str(folder / "output"), eval_strategy="no", **options)
    if seed:
        nn.init.zeros_(trainer.model.net[0].weight)
    manual.execute(source, trainer=trainer)
    return jobs.weights(trainer.model)


def test_the_manuals_example(tmp_path):
    manual.check_example(1, example, tmp_path, [2, 3, 4, 6])


def keeping_one(folder, seed, epochs):
    example(folder, seed, epochs, save_total_limit=1, save_steps=1)


def test_check_resume_passes_and_spares_the_trainers_own_checkpoints(tmp_path):
    own = [tmp_path / "job" / "output" / f"checkpoint-{step}" / "model.safetensors" for step in (1, 2)]
    for file in own:
        file.parent.mkdir(parents=True)
        file.touch()
    resume_checks.check_passes(keeping_one, tmp_path, start=3)
    assert all(file.exists() for file in own)


def test_a_fine_tune_that_is_requeued_keeps_its_optimizer_and_its_data(tmp_path, output):
    killed(1, job, tmp_path / "base", output, at=3)
    saving = {"load_path": tmp_path / "base", "skip": ["optimizer", "scheduler", "data/train"]}
    whole = run(1, job, tmp_path / "whole", output, saving=saving)
    killed(1, job, tmp_path / "run", output, saving=saving, at=5)
    assert endings(run(1, job, tmp_path / "run", output, saving=saving)) == endings(whole)


@pytest.mark.parametrize(("options", "start"), [({"only": ["model"]}, 0), ({"skip": ["model/net.3.*"]}, 2)])
def test_load_options_hold_under_requeue(tmp_path, output, options, start):
    killed(1, job, tmp_path / "base", output, at=5)
    saving = {"load_path": tmp_path / "base", "load_options": {"step": 2, **options}}
    whole = run(1, job, tmp_path / "whole", output, saving=saving)
    assert whole[0]["start"] == start
    for at in (start + 1, 5):
        killed(1, job, tmp_path / "run", output, saving=saving, at=at)
    assert endings(run(1, job, tmp_path / "run", output, saving=saving)) == endings(whole)


def test_more_epochs_are_an_edit_of_the_schedule(url, output):
    killed(1, job, url, output, at=3)
    with pytest.raises(
        ckptio.StateMismatchError, match="num_training_steps of 'scheduler' was 6 and is now 12"
    ):
        run(1, job, url, output, num_train_epochs=4)
    killed(1, job, url, output, at=5, num_train_epochs=4, saving={"hyperparameters": "script"})
    assert ckptio.load(url)["optimizer"]["param_groups"][0]["lr"] == 0.05 * (8 / 12)
