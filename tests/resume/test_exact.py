"""A resumed run equals the uninterrupted one, in its samples and its weights, for each kind of loader."""

import random

import pytest
import torch

import ckptio
from tests.resume import loaders
from tests.resume.host import run
from tests.resume.training import interrupted, resume_everywhere, train

PLAIN = [
    "sequential",
    "shuffled",
    "generator",
    "weighted",
    "own noise",
    "in place",
    "counting",
    "distributed",
]
ITERABLE = ["buffered", "stateful", "cursor"]
LIBRARIES = [
    "torchdata shuffled",
    "torchdata distributed",
    "torchdata stateful",
    "hugging face",
    "hugging face shuffled",
    "streaming",
    "streaming loader",
]
PERSISTENT = {"workers": 2, "persistent_workers": True}


@pytest.mark.parametrize("kind", [*PLAIN, "late draws", *ITERABLE])
def test_resume_at_every_batch_and_epoch_end(tmp_path, kind):
    run(1, resume_everywhere, tmp_path, kind, size=14, epochs=3)


@pytest.mark.parametrize("options", [{"workers": 2}, PERSISTENT], ids=["fresh", "persistent"])
@pytest.mark.parametrize("kind", ["generator", "own noise", "counting", "late draws", *ITERABLE])
def test_resume_with_workers(tmp_path, kind, options):
    run(1, resume_everywhere, tmp_path, kind, ticks=[1, 4, 5, 6, 7], size=15, **options)


@pytest.mark.parametrize("options", [{}, PERSISTENT], ids=["no workers", "persistent"])
@pytest.mark.parametrize("kind", LIBRARIES)
def test_resume_with_libraries(tmp_path, shards, alone_with_streaming, kind, options):
    ticks = [1, 3, 4, 5, 7]
    options = {"size": 32, "batch_size": 12 if "streaming" in kind else 8, "shards": shards, **options}
    [whole] = run(1, resume_everywhere, tmp_path, kind, ticks=ticks, **options)
    assert sorted(whole.ids) == sorted(2 * list(range(48 if "streaming" in kind else 32)))


def test_resume_with_spawned_workers(tmp_path):
    options = {"workers": 1, "persistent_workers": True}
    [whole] = run(1, train, tmp_path, "shuffled", save=[3], **options)
    [rest] = run(1, train, tmp_path, "shuffled", seed=5, multiprocessing_context="spawn", **options)
    assert (rest.events, rest.weights) == (whole.events[3:], whole.weights)


def test_rare_snapshots_replay_the_batches_since(tmp_path):
    options = {"workers": 2, "batch_size": 2, "snapshot_every_n_steps": 3, "epochs": 1}
    run(1, resume_everywhere, tmp_path, "torchdata stateful", ticks=[3, 4, 8, 10], **options)


@pytest.mark.parametrize("options", [{"drop_last": True}, {"size": 12}], ids=["drop_last", "whole batches"])
@pytest.mark.parametrize("kind", ["generator", "stateful"])
def test_other_epoch_ends(tmp_path, kind, options):
    run(1, resume_everywhere, tmp_path, kind, **{"size": 14} | options)


def pinned(url, workers):
    """torch's walk over each batch, which rebuilds containers, runs without a GPU too."""
    from torch.utils.data._utils.pin_memory import pin_memory

    iterator = torch.utils.data.dataloader._BaseDataLoaderIter
    plain = iterator.__next__
    iterator.__next__ = lambda self: pin_memory(plain(self))
    resume_everywhere(url / "iterable", "buffered", ticks=[3], epochs=1, workers=workers, pin_memory=True)
    resume_everywhere(url / "map", "shuffled", ticks=[3], epochs=1, workers=workers, pin_memory=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_pinned_memory(tmp_path, workers):
    run(1, pinned, tmp_path, workers)


def same_as_unwrapped(folder, kinds, **options):
    for kind in kinds:
        wrapped = train(folder / "a", kind, size=10, **options)
        assert wrapped == train(folder / "b", kind, size=10, wrap=False, **options), kind


@pytest.mark.exhaustive(but=["persistent", "none"])
@pytest.mark.parametrize("options", [{}, {"workers": 2}, PERSISTENT], ids=["none", "fresh", "persistent"])
def test_wrapping_changes_nothing(tmp_path, shards, alone_with_streaming, options):
    kinds = [
        "shuffled",
        "generator",
        "in place",
        "distributed",
        "stateful",
        "torchdata shuffled",
        "streaming",
    ]
    run(1, same_as_unwrapped, tmp_path, kinds, shards=shards, **options)


def epochs_after_a_peek(shards, wrap):
    loader = loaders.make("streaming", shards=shards)
    loader = ckptio.resumable(loader) if wrap else loader
    return next(iter(loader))[0], [[ids for ids, _ in loader] for _ in range(2)]


def test_a_peek_moves_a_streaming_dataset_on_as_it_does_the_bare_one(shards, alone_with_streaming):
    assert run(1, epochs_after_a_peek, shards, True) == run(1, epochs_after_a_peek, shards, False)


@pytest.mark.exhaustive(but=["7]"])
@pytest.mark.parametrize("seed", range(10))
def test_random_stops_always_give_the_uninterrupted_result(tmp_path, shards, alone_with_streaming, seed):
    choose = random.Random(seed)
    kinds = ["distributed", "streaming", "shuffled", "buffered", "stateful", "in place", "torchdata shuffled"]
    kind, world, workers = kinds[seed % len(kinds)], choose.choice([1, 2, 2, 3]), choose.randrange(3)
    options = {"size": choose.randrange(13, 24), "batch_size": choose.randrange(3, 7), "shards": shards}
    options |= {"drop_last": choose.random() < 0.3, "workers": workers}
    if workers:
        options |= {"persistent_workers": choose.random() < 0.5, "prefetch_factor": choose.randrange(1, 5)}
    whole = run(world, train, tmp_path / "whole", kind, **options)
    ticks = len(whole[0].events)
    stops = sorted(choose.sample(range(1, ticks), min(3, ticks - 1)))
    assert interrupted(run, world, tmp_path / "stopped", kind, stops, **options) == whole, (
        options,
        stops,
    )
