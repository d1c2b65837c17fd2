"""`skip` gives what the bare loader gives to a loop that drops as many batches, with or without restarts."""

import multiprocessing
import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data

import ckptio
from ckptio.resume.trainer_loaders import TrainerLoaders
from tests.resume import loaders
from tests.resume.host import run
from tests.resume.training import Trainer, seed_all

SEEKING = [
    "sequential",
    "shuffled",
    "generator",
    "weighted",
    "own noise",
    "in place",
    "counting",
    "distributed",
]
SEEKING += ["late draws", "torchdata shuffled", "torchdata distributed", "streaming", "streaming loader"]
READING = ["buffered", "stateful", "cursor", "torchdata stateful", "hugging face", "hugging face shuffled"]


def set_epochs(loader, epoch):
    for part in (loader.sampler, loader.dataset):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def job(url, kind, skips, *, wrap=True, seed=0, start=None, save=(), epochs=4, **options):
    """Ticks count steps and the ends of epochs. `skips` has the skips before and after each tick's save."""
    seed_all(seed + loaders.place()[0])
    loader = loaders.make(kind, **options)
    loader = ckptio.resumable(loader) if wrap else loader
    trainer, to_drop = Trainer(), []
    skip = loader.skip if wrap else lambda count: to_drop.extend(range(count))
    with trainer.checkpointer(url, **{"train": loader} if wrap else {}) as ckpt:
        tick = ckpt.resume(start)
        skip(skips.get((tick, "after"), 0))

        def next_tick():
            nonlocal tick
            tick += 1
            skip(skips.get((tick, "before"), 0))
            if tick in save:
                ckpt.save(tick)
            skip(skips.get((tick, "after"), 0))

        for epoch in range(loader.epoch if wrap else 0, epochs):
            assert not wrap or loader.epoch == epoch
            set_epochs(loader, epoch)
            for batch in loader:
                if to_drop:
                    to_drop.pop()
                    continue
                trainer.step(batch)
                next_tick()
            trainer.events.append(f"end of epoch {epoch}")
            next_tick()
    return trainer.result()


def without_noise(number):
    return int(number), np.full(4, number % 50 / 50, np.float32)


def check_against_bare_and_restarts(folder, kind, skips, ticks, **options):
    whole = job(folder / "whole", kind, skips, save=ticks, **options)
    for tick in [tick for tick in ticks if tick <= len(whole.events)]:
        rest = job(folder / "whole", kind, skips, start=tick, seed=100 + tick, **options)
        assert (rest.events, rest.weights) == (whole.events[tick:], whole.weights), (tick, skips, options)
    with pytest.MonkeyPatch.context() as patch:
        if (
            kind in SEEKING
        ):  # Samples that are not read draw nothing, so only these can equal the bare loader's.
            patch.setattr(loaders, "sample", without_noise)
            whole = job(folder / "quiet", kind, skips, **options)
        bare = job(folder / "bare", kind, skips, wrap=False, **options)
    assert whole.events == bare.events, (skips, options)
    assert kind == "own noise" or whole.weights == bare.weights, (skips, options)


def random_case(choose, kind, workers):
    options = {"size": choose.randrange(13, 30), "batch_size": choose.randrange(3, 6), "workers": workers}
    if "streaming" in kind:
        options["batch_size"] = choose.choice([5, 7, 8])
        methods = ["random", "random", "stratified", "per_stream"]
        options["data_options"] = {"names": "b c", "batching_method": choose.choice(methods)}
    if kind != "late draws":
        options["drop_last"] = choose.random() < 0.3
    if workers:
        options |= {"persistent_workers": choose.random() < 0.5, "prefetch_factor": choose.randrange(1, 4)}
    ticks = sorted(choose.sample(range(8), 3))
    skips = {
        (tick, when): choose.choice([1, 1, 2, 3, 4, 5, 11])
        for tick in ticks
        for when in choose.choice([["before"], ["after"], ["before", "after"]])
    }
    return skips, [tick for tick in {*ticks, ticks[0] + 1} if tick], options


def check_random_cases(folder, kinds, workers, seed, shards):
    for kind in kinds:
        skips, ticks, options = random_case(random.Random(f"{kind} {workers} {seed}"), kind, workers)
        check_against_bare_and_restarts(folder / kind, kind, skips, sorted(ticks), shards=shards, **options)


def test_random_skips_saves_and_restarts(tmp_path, shards, alone_with_streaming):
    run(1, check_random_cases, tmp_path, SEEKING + READING, 0, 0, shards)


@pytest.mark.parametrize("kind", ["generator", "late draws", "stateful"])
def test_random_skips_with_workers(tmp_path, kind):
    run(1, check_random_cases, tmp_path, [kind], 2, 0, None)


@pytest.mark.exhaustive(but=["shuffled", "streaming]", "buffered", "hugging face]"])
@pytest.mark.slow
@pytest.mark.parametrize("kind", SEEKING + READING)
def test_random_skips_of_every_kind_with_workers(tmp_path, shards, alone_with_streaming, kind):
    run(1, check_random_cases, tmp_path, [kind], 2, 1, shards)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_random_skips_on_two_ranks(tmp_path, shards, alone_with_streaming, workers):
    run(2, check_random_cases, tmp_path, ["distributed", "streaming"], workers, 2, shards)


class Counted(data.Dataset):
    """Counts the reads of each sample, in all processes. Its own `skip` must not be the one that is called."""

    def __init__(self, size, broken=()):
        self.reads, self.broken = multiprocessing.RawArray("i", size), broken

    def __len__(self):
        return len(self.reads)

    def __getitem__(self, index):
        self.reads[index] += 1
        if index in self.broken:
            raise OSError("unreadable")
        return index

    def skip(self, count):
        raise AssertionError


def counted(size=40, broken=(), after_break="auto", **options):
    loader = data.DataLoader(Counted(size, broken), 2, collate_fn=min, **options)
    return ckptio.resumable(loader, after_break=after_break)


def step():
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()


@pytest.mark.parametrize("workers", [0, 2])
def test_skipped_samples_are_not_read(workers):
    train = counted(2000, num_workers=workers)
    train.skip(1000 + 10)
    assert list(train) == []
    batches = iter(train)
    assert next(batches) == 20
    train.skip(600)
    train.skip(np.int64(380))
    saved = train.state_dict()
    assert list(batches) == list(range(1982, 2000, 2))
    prefetched = 2 * 2 * workers
    assert np.flatnonzero(train.dataset.reads).tolist() == [*range(20, 22 + prefetched), *range(1982, 2000)]

    resumed = counted(2000, num_workers=workers)
    resumed.load_state_dict(saved)
    resumed.skip(8)
    assert (resumed.epoch, list(resumed), sum(resumed.dataset.reads)) == (1, [1998], 2)


def streaming_reads(shards):
    train = ckptio.resumable(loaders.make("streaming", shards=shards))
    reads, get_item = [], train.dataset.get_item
    train.dataset.get_item = lambda number, *rest: reads.append(number) or get_item(number, *rest)
    train.skip(12 + 3)
    delivered = list(train)
    for ids, _ in train:
        delivered += ids
        train.skip(3)
    return reads, delivered


def test_skipped_streaming_samples_are_not_read(shards, alone_with_streaming):
    [(reads, delivered)] = run(1, streaming_reads, shards)
    assert reads == delivered
    assert len(reads) == 3 * 4


@pytest.mark.parametrize("batched_by_user", [False, True])
def test_a_million_batches(batched_by_user):
    indices = range(2_000_010)
    pairs = [indices[start : start + 2] for start in range(0, 2000, 2)] * 1001
    options = {"batch_sampler": pairs} if batched_by_user else {"batch_size": 2}
    train = ckptio.resumable(data.DataLoader(indices, collate_fn=min, **options))
    train.skip(1_000_001)
    batches = iter(train)
    assert next(batches) == (2 if batched_by_user else 2_000_002)
    saved = train.state_dict()
    assert (saved["batches"], saved["samples"], saved["skip"]) == (1_000_002, 2_000_004, 0)


def long_skips(kind):
    def ids(wrap):
        seed_all(0)
        loader = loaders.make(kind, size=3000, batch_size=2)
        loader = ckptio.resumable(loader) if wrap else loader
        batches = (batch for _ in range(2) for batch, _ in loader)
        first = next(batches)
        if wrap:
            loader.skip(2200)
        return [first, *islice(batches, 0 if wrap else 2200, None)]

    loaders.sample = without_noise
    assert ids(wrap=True) == ids(wrap=False)


@pytest.mark.parametrize("kind", ["generator", "counting", "torchdata shuffled"])
def test_a_skip_that_takes_many_reads_of_the_sampler(kind):
    run(1, long_skips, kind)


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_that_cannot_be_read_are_skipped(workers):
    train = counted(12, broken={2, 4, 6}, num_workers=workers)
    batches = iter(train)
    next(batches)
    with pytest.raises(OSError, match="unreadable"):
        next(batches)
    train.skip(2)
    assert list(batches) == [8, 10]


def test_a_skip_to_the_end_leaves_the_next_epoch_whole():
    train = counted(8)
    batches = iter(train)
    next(batches)
    train.skip(3)
    assert (train.epoch, list(batches), train.epoch, list(train)) == (0, [], 1, [0, 2, 4, 6])


@pytest.mark.parametrize("n", [-1, True, 2.0, "2", None, np.True_, 10**16])
def test_a_bad_count_changes_nothing(n):
    train = counted()
    before = train.state_dict()
    with pytest.raises(ckptio.ConfigError, match=r"skip\(\)"):
        train.skip(n)
    train.skip(0)
    assert train.state_dict() == before
    assert next(iter(train)) == 0


@pytest.mark.parametrize("restored", [False, True])
@pytest.mark.parametrize("count", [2, 6])
def test_peeks_and_evaluations_leave_a_skip_to_the_training(restored, count):
    train = counted(8)
    for _ in train:
        step()
    if restored:
        train.load_state_dict(train.state_dict())
    train.skip(count)
    peeked = next(iter(train))
    assert peeked == (4 if count == 2 else 0)
    assert train.state_dict()["skip"] == count
    with torch.no_grad():
        assert list(train) == [0, 2, 4, 6]
    seen = []
    while not seen:
        for batch in train:
            step()
            seen.append(batch)
    assert (seen, train.epoch) == ([4, 6], 2 + count // 4)


def test_a_peek_within_the_loop_leaves_a_skip_to_it():
    train, seen = counted(12), []
    for batch in train:
        step()
        seen.append(batch)
        train.skip(1)
        list(islice(train, 2))
    assert seen == [0, 4, 8]


def test_a_skip_before_a_break_goes_to_the_next_loop():
    for after_break, expected in {"continue": [6], "restart": [4, 6]}.items():
        train = counted(8, after_break=after_break)
        for _ in train:
            step()
            train.skip(2)
            break
        assert list(train) == expected


def test_a_restore_replaces_a_skip():
    train = counted()
    saved = train.state_dict()
    train.skip(3)
    train.load_state_dict(saved)
    assert next(iter(train)) == 0


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_wrapper_that_was_given_to_a_trainer(ahead):
    train = counted(12)
    train.skip(1)
    adopted = TrainerLoaders().adopt("train", train, ahead)
    batches = iter(adopted)
    assert next(batches) == 2
    with pytest.raises(ckptio.ConfigError, match="a whole epoch"):
        train.skip(6)
    train.skip(2)
    resumed = TrainerLoaders().adopt("train", counted(12), ahead)
    resumed.restore({0: adopted.capture()}, 1)
    assert list(batches) == [8, 10]
    assert list(resumed) == [2] * ahead + [8, 10]


def skip_and_save(url, kind, before, count, after, **options):
    """The ids of the batches that follow the skip: `after` of them and then a save, or with None two epochs."""
    train = ckptio.resumable(loaders.make(kind, size=48, batch_size=2, **options))
    with ckptio.Checkpointer(str(url), {"train": train}, background=False) as ckpt:
        step = ckpt.resume()
        batches = (ids for _ in range(train.epoch, 2) for ids, _ in train)
        list(islice(batches, before))
        train.skip(count)
        ids = [number for batch in islice(batches, after) for number in batch]
        ckpt.save(step + 1)
    return ids


@pytest.mark.parametrize("kind", ["distributed", pytest.param("streaming", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("before", "count", "after"), [(2, 5, 0), (0, 5, 0), (2, 4, 1), (2, 13, 0)])
def test_another_world_size_skips_the_same_samples(
    tmp_path, shards, alone_with_streaming, kind, before, count, after
):
    expected = run(2, skip_and_save, tmp_path / "whole", kind, before, count, None, shards=shards)
    first = run(2, skip_and_save, tmp_path / "run", kind, before, count, after, shards=shards)
    rest = run(3, skip_and_save, tmp_path / "run", kind, 0, 0, None, shards=shards)
    assert sorted(np.concatenate(first + rest)) == sorted(np.concatenate(expected))


@pytest.mark.parametrize("kind", ["distributed", pytest.param("streaming", marks=pytest.mark.slow)])
def test_a_skip_in_a_repartitioned_epoch(tmp_path, shards, alone_with_streaming, kind):
    options = {"shards": shards, "workers": 2}
    results = []
    for count in (0, 5):
        run(2, skip_and_save, tmp_path / str(count), kind, 3, 0, 0, **options)
        results += run(1, skip_and_save, tmp_path / str(count), kind, 2, count, None, **options)
    assert results[1] == results[0][10:]
