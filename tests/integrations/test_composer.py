import itertools
import json
import os
import signal
import subprocess
import sys

import fsspec
import pytest
from composer import ComposerModel, Evaluator, Trainer
from composer.algorithms import EMA
from composer.callbacks import CheckpointSaver, EarlyStopper, SpeedMonitor, ThresholdStopper
from composer.optim import CosineAnnealingWithWarmupScheduler, DecoupledAdamW
from composer.utils import FSDP2Config, ParallelismConfig
from composer.utils.dist import get_sampler
from streaming import MDSWriter, Stream, StreamingDataLoader, StreamingDataset
from streaming.base.shared import prefix
from torch.utils.data import DataLoader, default_collate
from torchmetrics import MeanMetric

import ckptio
from ckptio.integrations.composer import CkptioCallback
from harness.ranks import CONTEXT, outcomes, run
from tests.integrations import manual, resume_checks, skipping
from tests.integrations import trainer_jobs as jobs
from tests.integrations.trainer_jobs import check_single_steps, endings, killed, steps

CONTEXT.set_forkserver_preload([__name__, "torch._dynamo", "torch.distributed.fsdp"])


class Model(ComposerModel):
    def __init__(self, fate):
        super().__init__()
        self.net, self.fate, self.evaluated = jobs.network(), fate, []

    def forward(self, batch):
        self.fate.before_batch(int(self.logger._state.timestamp.batch), batch["id"])
        return self.net(batch["x"])

    def loss(self, outputs, batch):
        return (outputs - 1).square().mean()

    def eval_forward(self, batch, outputs=None):
        self.evaluated += batch["id"].tolist()
        return self.net(batch["x"])

    def get_metrics(self, is_train=False):
        return {} if is_train else {"Error": MeanMetric()}

    def update_metric(self, batch, outputs, metric):
        metric.update((outputs - 1).square())


def collate_rows(rows):
    return default_collate([jobs.sample(row["id"]) for row in rows])


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for name, ids in {
        "a": range(40),
        "b": range(100, 124),
        "c": range(200, 216),
        "eval": range(900, 916),
    }.items():
        with MDSWriter(out=str(folder / name), columns={"id": "int"}, size_limit=200) as writer:
            for number in ids:
                writer.write({"id": number})
    return folder


def streamed(shards, workers):
    # Streaming names a node's shared memory by the first free number, so nodes and jobs on one host would race.
    first = 1000 * (os.getppid() % 490 * 2 + int(os.environ["NODE_RANK"]) + 10)
    prefix._each_prefix_int = lambda: itertools.count(first)
    size = 8 // jobs.world()
    options = {"batch_size": size, "num_canonical_nodes": 2, "shuffle_block_size": 64, "predownload": 100}
    mix = [
        Stream(local=str(shards / name), proportion=share)
        for name, share in zip("abc", (0.5, 0.3, 0.2), strict=True)
    ]
    train = StreamingDataset(streams=mix, shuffle=True, epoch_size=80, **options)
    evals = StreamingDataset(local=str(shards / "eval"), **options)
    return [
        StreamingDataLoader(d, batch_size=size, num_workers=workers, collate_fn=collate_rows)
        for d in (train, evals)
    ]


def loaders(data, workers):
    if isinstance(data, os.PathLike):
        return streamed(data, workers)
    options = {"batch_size": 8 // jobs.world(), "num_workers": workers, "persistent_workers": workers > 0}
    train, evals = jobs.Samples(22), jobs.Samples(8)
    evals = DataLoader(evals, sampler=get_sampler(evals), **options)
    if data == "flow":
        return DataLoader(jobs.Flow(24, by_rank=True), **options), evals
    return DataLoader(train, sampler=get_sampler(train, shuffle=True), **options), evals


def stoppers(patience=None, threshold=None):
    """No later evaluation counts as better than the first."""
    if patience:
        yield EarlyStopper("Error", "eval", min_delta=100, patience=patience)
    if threshold:
        yield ThresholdStopper("Error", "eval", threshold)


def build(
    url, data="map", workers=0, saving=None, life=None, at=None, signal=None, ema=False, fsdp=False, **options
):
    stopping = stoppers(**options.pop("stop", {}))
    os.environ["NODE_RANK"] = os.environ.get("GROUP_RANK", "0")
    jobs.seed_all(0)
    if url is None:
        callback = None
    elif str(url).endswith(".yaml"):
        callback = CkptioCallback.from_yaml(url)
    else:
        callback = CkptioCallback(url, **saving or {"save_interval": "2ba"})
    model, (train, evals) = Model(jobs.Fate(life, at, signal, callback)), loaders(data, workers)
    if fsdp:
        options["parallelism_config"] = ParallelismConfig(fsdp2=FSDP2Config())
    defaults = {"max_duration": "2ep", "eval_interval": "2ba", "progress_bar": False, "run_name": "test"}
    return Trainer(
        model=model,
        train_dataloader=train,
        eval_dataloader=Evaluator(label="eval", dataloader=evals, metric_names=["Error"]),
        optimizers=DecoupledAdamW(model.parameters(), lr=0.05),
        schedulers=options.pop("schedulers", CosineAnnealingWithWarmupScheduler("1ba", t_max="12ba")),
        algorithms=[EMA(half_life="2ba", update_interval="1ba")] if ema else [],
        callbacks=[*filter(None, [callback]), SpeedMonitor(), *stopping],
        seed=17,
        device="cpu",
        device_train_microbatch_size=8 // jobs.world(),
        **defaults | options,
    )


def job(url, more=None, **options):
    trainer = build(url, **options)
    model, start = trainer._original_model, int(trainer.state.timestamp.batch)
    trainer.fit()
    if more:
        trainer.fit(duration=more)
    now = trainer.state.timestamp
    end = [
        jobs.weights(model),
        trainer.state.optimizers[0].param_groups[0]["lr"],
        int(now.epoch),
        int(now.sample),
    ]
    for algorithm in trainer.state.algorithms:
        end.append([p.tolist() for p in algorithm.ema_model.named_parameters_dict.values()])
    trainer.close()
    return {"end": end, "start": start, "ids": model.fate.ids, "evaluated": model.evaluated}


FOUNDRY = """
variables:
  run_name:  # From the environment.
  tokenizer: ${oc.env:NOT_SET_ANYWHERE}
run_name: ${variables.run_name}
tokenizer: {name: "${variables.tokenizer}"}
model: {max_seq_len: "${no.such.key}"}
save_folder: FOLDER/{run_name}/checkpoints
save_interval: 2ba
save_num_checkpoints_to_keep: 2
autoresume: true
"""


def test_two_nodes_with_three_streams_and_an_eval_loader(tmp_path, shards):
    file, folder = tmp_path / "run.yaml", tmp_path / "mixed" / "checkpoints"
    file.write_text(FOUNDRY.replace("FOLDER", str(tmp_path)))
    options = {"data": shards, "workers": 1, "max_duration": "1ep", "eval_interval": "3ba", "nodes": 2}
    options |= {"env": {"RUN_NAME": "mixed"}, "run_name": None}
    whole = run(2, job, None, **options)
    killed(2, job, file, at=5, **options)
    assert steps(folder) == [2, 4]
    shown = subprocess.check_output(
        [sys.executable, "-m", "ckptio", "state", "--json", file], env=os.environ | options["env"]
    )
    assert {row["key"]: row["samples"] for row in json.loads(shown)["loaders"]} == {
        "data/train": 32,
        "data/eval/eval": 0,
    }

    resumed = run(2, job, file, **options)
    assert endings(resumed) == endings(whole)
    for before, after in zip(whole, resumed, strict=True):
        assert (after["start"], after["ids"]) == (4, before["ids"][4:])
        assert after["evaluated"] == before["evaluated"][8:]
    assert {number // 100 for batch in resumed[0]["ids"] for number in batch} == {0, 1, 2}
    assert steps(folder) == [8, 10]


@pytest.mark.exhaustive(but=["DDP and EMA", "part of"])
@pytest.mark.parametrize(
    ("world", "updates", "options"),
    [
        (2, 6, {"ema": True}),
        (1, 6, {"workers": 2}),
        (1, 7, {"data": "flow", "max_duration": "7ba"}),
        (1, 4, {"train_subset_num_batches": 2, "eval_interval": "1ep", "step_schedulers_every_batch": False}),
    ],
    ids=["DDP and EMA", "persistent workers", "no length", "part of each epoch"],
)
def test_killed_after_every_update(tmp_path, world, updates, options):
    check_single_steps(world, job, tmp_path, updates, **options)


def skips(url, skip, **options):
    trainer = build(url, eval_interval="1ep", **options)
    state = trainer.state
    skipping.skip_during(state.model.fate, *skip, lambda: state.dataloader)
    trainer.fit()
    [saved] = ckptio.list_checkpoints(url)
    end = [jobs.weights(state.model), int(state.timestamp.epoch), saved.step, saved.metrics]
    return {"end": end, "ids": state.model.fate.ids, "evaluations": len(state.model.evaluated) // 8}


def test_epochs_that_a_skip_shortens_end_as_any_other(tmp_path):
    """It takes the last batch of one, and the first of the next."""
    whole = skipping.check(1, skips, tmp_path, at=1, count=2, first=2)
    _, epochs, saved_step, metrics = whole["end"]
    assert (epochs, whole["evaluations"], saved_step, list(metrics)) == (2, 2, 4, ["eval/Error"])


def test_fsdp(tmp_path):
    killed(2, job, tmp_path, at=5, fsdp=True)
    resumed = run(2, job, tmp_path, fsdp=True)
    assert resumed[0]["start"] == 4
    assert endings(resumed) == endings(run(2, job, None, fsdp=True))


def test_another_world_size_gets_the_remaining_samples(tmp_path, shards):
    options = {"data": shards, "max_duration": "1ep", "progress_bar": True}
    first, second = run(2, job, None, **options)
    killed(2, job, tmp_path, at=5, **options)
    [alone] = run(1, job, tmp_path, **options)
    assert (
        list(map(sorted, alone["ids"]))
        == [sorted(a + b) for a, b in zip(first["ids"], second["ids"], strict=True)][4:]
    )


def test_sigterm_to_one_rank_saves_to_s3_and_stops_both(s3_url):
    options = {"saving": {"save_interval": "5ep"}, "max_duration": "4ep"}
    stopped = outcomes(2, job, s3_url, at=1, signal=signal.SIGTERM, **options)
    assert [stop.code for stop in stopped] == [143, 143]
    [step] = steps(s3_url)
    resumed = run(2, job, s3_url, **options)
    assert resumed[0]["start"] == step < 12
    assert endings(resumed) == endings(run(2, job, None, **options))


@pytest.mark.parametrize(
    ("saving", "expected"),
    [
        ({"keep_last": None}, [3, 6]),
        ({"save_interval": "32sp"}, [5, 6]),
        ({"save_interval": "0.34dur"}, [3, 6]),
        ({"save_interval": 4, "memory_interval": 1}, [4, 6]),
        (
            {"save_interval": "1h", "keep_last": 1, "keep_best": {"metric": "eval/Error", "mode": "max"}},
            [2, 6],
        ),
    ],
)
def test_intervals_and_retention(tmp_path, saving, expected):
    run(1, job, tmp_path, saving=saving)
    assert steps(tmp_path) == expected


def test_a_run_goes_on_inside_its_epoch_in_a_second_fit_or_a_longer_job(tmp_path):
    whole = endings(run(1, job, None, max_duration="6ba"))
    assert endings(run(1, job, tmp_path / "a", max_duration="4ba", more="2ba")) == whole
    run(1, job, tmp_path / "b", max_duration="4ba")
    assert endings(run(1, job, tmp_path / "b", max_duration="6ba")) == whole


def test_takes_over_from_composers_own_checkpoint_in_the_same_folder(tmp_path, shards):
    options = {"data": shards, "max_duration": "1ep"}
    [whole] = run(1, job, None, **options)
    options |= {"save_folder": str(tmp_path), "save_interval": "2ba", "autoresume": True}
    killed(1, job, None, at=3, **options)
    killed(1, job, tmp_path, at=7, **options)
    [resumed] = run(1, job, tmp_path, **options)
    assert (resumed["start"], resumed["ids"]) == (6, whole["ids"][6:])
    assert {path.name for path in tmp_path.glob("*.pt")} == {"ep0-ba2-rank0.pt", "latest-rank0.pt"}


def loaded(url, **saving):
    trainer = build(url, saving=saving)
    trainer.close()
    return int(trainer.state.timestamp.batch), jobs.weights(trainer.state.model)


def test_load_path(tmp_path):
    [first] = run(1, job, tmp_path / "test")
    source, trained = tmp_path / "{run_name}", first["end"][0]
    assert run(1, loaded, tmp_path / "b", load_path=source) == [(6, trained)]
    assert run(1, loaded, tmp_path / "c", load_path=source, load_weights_only=True) == [(0, trained)]


def test_a_made_up_run_name_is_refused(tmp_path):
    with pytest.raises(ckptio.ConfigError, match="Set `run_name`"):
        run(1, job, tmp_path / "{run_name}", run_name=None)


@pytest.mark.parametrize("interval", ["0ba", "1.5ep", "soon"])
def test_a_bad_interval_is_refused_at_once(tmp_path, interval):
    with pytest.raises(ckptio.ConfigError, match="save_interval"):
        CkptioCallback(tmp_path, save_interval=interval)


class Regression(manual.Regression, ComposerModel):
    def loss(self, outputs, batch):
        return outputs


def example(folder, seed, epochs):
    [source] = manual.examples("composer", folder)
    return jobs.weights(
        manual.execute(source, model=Regression(seed), loader=manual.loader(), epochs=epochs)["model"]
    )


def test_the_manuals_example(tmp_path):
    manual.check_example(1, example, tmp_path, [4, 6, 8])


def with_composers_saver(folder, seed, epochs):
    savers = [CheckpointSaver(str(folder / "own"), overwrite=True, num_checkpoints_to_keep=1)]
    if epochs == resume_checks.EPOCHS:  # Only in the check, since an upload takes Composer a new process.
        savers.append(CheckpointSaver(os.environ["REMOTE_FOLDER"], save_interval="1ba"))
    Trainer(
        model=Regression(seed),
        train_dataloader=manual.loader(),
        max_duration=epochs,
        run_name="run",
        callbacks=[CkptioCallback(folder / "run"), *savers],
    ).fit()


def test_check_resume_passes_and_spares_the_files_of_composers_saver(tmp_path, s3_url, monkeypatch):
    monkeypatch.setenv("S3_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL"])
    monkeypatch.setenv("REMOTE_FOLDER", s3_url)
    resume_checks.check_passes(with_composers_saver, tmp_path, start=4)
    assert sorted(os.listdir(tmp_path / "job" / "own")) == ["ep1-ba4-rank0.pt", "latest-rank0.pt"]
    assert fsspec.filesystem("s3", skip_instance_cache=True).find(s3_url.removesuffix("/run")) == []


def test_an_early_stopper_keeps_its_count_and_its_run_stays_ended(tmp_path):
    options = {"max_duration": "4ep", "stop": {"patience": "3ba"}}
    (whole,) = run(1, job, None, **options)
    killed(1, job, tmp_path, at=5, **options)
    for start in (4, 6):
        (found,) = run(1, job, tmp_path, **options)
        assert (found["start"], found["end"]) == (start, whole["end"])
    assert steps(tmp_path) == [2, 4, 6]
    run(1, job, tmp_path, **options | {"stop": {"patience": "5ba"}})
    assert steps(tmp_path) == [2, 4, 6, 8]


def test_a_run_that_reached_its_threshold_stays_ended_until_that_changes(tmp_path):
    for threshold, expected in [(100, [2]), (100, [2]), (-1, [2, 4, 6])]:
        run(1, job, tmp_path, stop={"threshold": threshold})
        assert steps(tmp_path) == expected


def test_an_edited_schedule_is_refused_or_taken(tmp_path):
    longer = {"schedulers": CosineAnnealingWithWarmupScheduler("1ba", t_max="24ba"), "max_duration": "2ba"}
    run(1, job, tmp_path, max_duration="2ba")
    with pytest.raises(
        ckptio.StateMismatchError, match="t_max of 'trainer/schedulers/0' was '12ba' and is now '24ba'"
    ):
        run(1, job, tmp_path, **longer)
    longer["max_duration"] = "3ba"
    (edited,) = run(1, job, tmp_path, saving={"hyperparameters": "script"}, **longer)
    assert edited["end"][1] == run(1, job, None, **longer)[0]["end"][1]
