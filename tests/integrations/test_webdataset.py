"""webdataset's shuffles seed themselves from the clock. A wrapped loader gives each sample once all the same."""

import numpy as np
import pytest
import torch
import webdataset as wds
from torch.utils.data import DataLoader

import ckptio
from harness.ranks import CONTEXT, run

CONTEXT.set_forkserver_preload([__name__, "ckptio.checkpointer"])


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    with wds.ShardWriter(str(folder / "%d.tar"), maxcount=12, verbose=0) as writer:
        for number in range(48):
            writer.write({"__key__": str(number), "x.npy": np.float32([number])})
    return str(folder / "{0..3}.tar")


PIPELINES = {
    "shuffle": lambda shards: wds.WebDataset(shards, shardshuffle=False).shuffle(20),
    "shards too": lambda shards: wds.WebDataset(shards, shardshuffle=4, seed=1).shuffle(20, initial=5),
    "detshuffle": lambda shards: wds.WebDataset(shards, shardshuffle=False).compose(wds.detshuffle(20)),
    "resampled": lambda shards: (
        wds.WebDataset(shards, shardshuffle=False, resampled=True).shuffle(20).with_epoch(24)
    ),
}


def job(url, shards, pipeline, workers, stop=None, seed=0, skip_at=None):
    """Two epochs of batches that hold only floats."""
    torch.manual_seed(seed)
    samples = PIPELINES[pipeline](shards).decode().map(lambda sample: sample["x.npy"])
    train = ckptio.resumable(DataLoader(samples, 4, num_workers=workers, persistent_workers=workers > 0))
    seen = []
    with ckptio.Checkpointer(str(url), {"train": train}, background=False) as ckpt:
        step = ckpt.resume()
        for _ in range(train.epoch, 2):
            for batch in train:
                seen += batch.ravel().tolist()
                step += 1
                if step == skip_at:
                    train.skip(13)
                if step == stop:
                    ckpt.save(step)
                    return seen
    return seen


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_restarts_in_both_epochs_change_nothing(tmp_path, shards, pipeline, workers):
    [whole] = run(1, job, tmp_path / "whole", shards, pipeline, workers)
    half = len(whole) // 2
    stops = [3, half // 4 + 2, None]
    parts = [
        run(1, job, tmp_path / "run", shards, pipeline, workers, stop, n)[0] for n, stop in enumerate(stops)
    ]
    assert [number for part in parts for number in part] == whole
    assert whole[:half] != whole[half:]
    assert pipeline == "resampled" or sorted(whole[:half]) == sorted(whole[half:]) == list(range(48))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_skip_into_the_next_epoch(tmp_path, shards, workers):
    def seen(name, **options):
        return run(1, job, tmp_path / name, shards, "shuffle", workers, **options)[0]

    plain = seen("plain")
    parts = [seen("run", stop=stop, seed=seed, skip_at=2) for seed, stop in enumerate([2, 4, None])]
    assert [number for part in parts for number in part] == plain[: 2 * 4] + plain[15 * 4 :]


def position(shards):
    train = ckptio.resumable(DataLoader(PIPELINES["shuffle"](shards).decode().to_tuple("x.npy"), 4))
    batches = iter(train)
    next(batches)
    return train, train.state_dict()


def test_an_order_that_an_earlier_release_left_to_the_clock_is_refused(shards):
    train, saved = position(shards)
    with pytest.raises(ckptio.StateMismatchError, match=r"from the clock.*resume\(skip="):
        position(shards)[0].load_state_dict(saved | {"version": 1})
    train.load_state_dict(saved)


def test_a_shuffle_that_is_not_recognised_is_caught_by_the_replay(shards, monkeypatch):
    monkeypatch.setattr(wds.filters._shuffle, "__name__", "_mix")
    train, saved = position(shards)
    train.load_state_dict(saved)
    with pytest.raises(ckptio.StateMismatchError, match="gave other samples"):
        iter(train)
