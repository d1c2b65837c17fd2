"""Nothing that happens to streaming's shared memory moves a wrapped dataset."""

import itertools
import multiprocessing
import os
import shutil
import signal

import pytest
from torch.utils.data import DataLoader, IterableDataset

import ckptio
from ckptio.agent import segments
from harness.ranks import Died
from tests.resume import loaders
from tests.resume.host import outcomes, run
from tests.resume.training import Trainer, seed_all

pytestmark = pytest.mark.usefixtures("alone_with_streaming")


def wrap(dataset, **options):
    return ckptio.resumable(DataLoader(dataset, batch_size=4, collate_fn=loaders.collate_rows, **options))


def ids(batches):
    return [number for numbers, _ in batches for number in numbers]


def train_and_eval(url, shards, seed, wrap_late, **options):
    from streaming.base.util import clean_stale_shared_memory

    seed_all(seed + loaders.place()[0])
    train_set = loaders.streaming_dataset(shards, "a b c", epoch_size=160)
    train = None if wrap_late else wrap(train_set, **options)
    clean_stale_shared_memory()
    evals = wrap(loaders.streaming_dataset(shards, "eval", shuffle=False), **options)
    train = wrap(train_set, **options) if wrap_late else train
    clean_stale_shared_memory()
    trainer, world = Trainer(), loaders.place()[1]
    with trainer.checkpointer(url, train=train, eval=evals) as ckpt:
        step = ckpt.resume()
        resumed_at = train.state_dict()["samples"], evals.state_dict()["samples"]
        for batch in train:
            trainer.step(batch)
            step += 1
            if step % 5 == 0:
                trainer.events.append(tuple(ids(evals)))
            if step * 4 * world == 120:
                ckpt.save(step)
                trainer.events.clear()
    return resumed_at, trainer.result()


@pytest.mark.parametrize(
    ("world", "wrap_late", "options"),
    [
        (1, False, {}),
        (1, True, {"num_workers": 2}),
        (2, True, {"num_workers": 1, "persistent_workers": True}),
    ],
)
def test_train_continues_at_120_and_eval_at_0(tmp_path, shards, world, wrap_late, options):
    whole = run(world, train_and_eval, tmp_path, shards, 0, wrap_late, **options)
    rest = run(world, train_and_eval, tmp_path, shards, 50, wrap_late, **options)
    assert [position for position, _ in rest] == [(120, 0)] * world
    assert [result for _, result in rest] == [result for _, result in whole]
    assert sum(len(result.ids) for _, result in rest) == 40


def resumed_in_a_spawned_worker(shards):
    from streaming.base.util import clean_stale_shared_memory

    first = wrap(loaders.streaming_dataset(shards))
    second = wrap(loaders.streaming_dataset(shards), num_workers=1, multiprocessing_context="spawn")
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    clean_stale_shared_memory()
    assert ids(second) == ids(batches)


@pytest.mark.exhaustive
def test_spawned_workers_find_the_moved_dataset(shards):
    run(1, resumed_in_a_spawned_worker, shards)


def other_job(shards, connection):
    from streaming.base.util import clean_stale_shared_memory

    clean_stale_shared_memory()
    dataset = loaders.streaming_dataset(shards, "b")
    place = {"epoch": 5, "sample_in_epoch": 8, "num_canonical_nodes": 1, "shuffle_seed": 1}
    dataset.load_state_dict(place)
    connection.send(dataset._shm_prefix_int)
    connection.recv()


def beside_another_job(shards):
    expected = ids(wrap(loaders.streaming_dataset(shards)))
    dataset = loaders.streaming_dataset(shards)
    ours, theirs = multiprocessing.Pipe()
    other = multiprocessing.Process(target=other_job, args=(shards, theirs))
    other.start()
    prefix = f"{ours.recv():06}"
    loader = wrap(dataset)
    assert ids(loader) == expected

    live = {prefix, str(dataset._shm_prefix_int)}
    assert not live & {group.prefix for group in segments.reap()}
    assert live <= {group.prefix for group in segments.scan() if not group.stale}
    other.kill()
    other.join()
    assert ids(wrap(dataset)) == expected
    assert prefix in {group.prefix for group in segments.scan() if group.stale and not group.ours}
    assert prefix in {group.prefix for group in segments.reap()}
    assert not list(segments.ROOT.glob(f"{prefix}_*"))


def test_another_job_live_or_killed_changes_nothing(shards):
    run(1, beside_another_job, shards)


def cached(shards, cache, **options):
    from streaming import StreamingDataset

    return StreamingDataset(
        remote=str(shards / "a"), local=str(cache), batch_size=4, predownload=100, **options
    )


def killed_after(folder, shards, last):
    dataset = cached(shards, folder / "cache")
    old = dataset._shm_prefix_int
    loader, trainer = wrap(dataset), Trainer()
    with (folder / "prefixes").open("a") as file:
        print(f"{old:06}", dataset._shm_prefix_int, file=file)
    with trainer.checkpointer(folder / "run", train=loader) as ckpt:
        for step, batch in enumerate(loader if ckpt.resume() >= 0 else (), 1):
            trainer.step(batch)
            if step == last:
                ckpt.save(step)
                ckpt.wait()
                os.kill(os.getpid(), signal.SIGKILL)
    return trainer.result().ids


def test_a_restart_after_sigkill_needs_no_clean_up_and_leaves_nothing(tmp_path, shards):
    assert outcomes(1, killed_after, tmp_path, shards, 5) == [Died(-signal.SIGKILL)]
    killed = (tmp_path / "prefixes").read_text().split()[1]
    assert list(segments.ROOT.glob(f"{killed}_*"))
    assert run(1, killed_after, tmp_path, shards, None) == [list(range(20, 48))]
    for prefix in (tmp_path / "prefixes").read_text().split():
        assert not list(segments.ROOT.glob(f"{prefix}_*"))
    assert not any(path.exists() for path in segments.lock_files(killed))


def one_cache_for_two(shards, cache):
    first = wrap(cached(shards, cache))
    with pytest.raises(ckptio.ConfigError, match="`local` directory of its own"):
        wrap(cached(shards, cache))
    del first
    return len(ids(wrap(cached(shards, cache))))


def test_two_live_datasets_cannot_share_a_cache(tmp_path, shards):
    assert run(1, one_cache_for_two, shards, tmp_path) == [48]


def unknown_streaming(shards):
    import streaming

    dataset = loaders.streaming_dataset(shards)
    del dataset._shard_states
    with pytest.raises(ckptio.ConfigError, match="lacks _shard_states"):
        wrap(dataset)
    streaming.__version__ = "0.99.0"
    with pytest.raises(ckptio.ConfigError, match=r"version 0\.99\.0 is installed"):
        wrap(loaders.streaming_dataset(shards))


def test_an_unknown_streaming_is_refused(shards):
    run(1, unknown_streaming, shards)


class EveryOther(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return itertools.islice(self.inner, 0, None, 2)


def filtered(shards):
    first, second = (wrap(EveryOther(loaders.streaming_dataset(shards)), num_workers=2) for _ in range(2))
    epoch = ids(first)
    batches = iter(first)
    seen = ids(itertools.islice(batches, 3))
    second.load_state_dict(first.state_dict())
    assert seen != epoch[:12]
    assert ids(second) == ids(batches) != []


def test_a_streaming_dataset_inside_another_is_replayed_in_its_epoch(shards):
    run(1, filtered, shards)


def iterated_twice(shards):
    loader = wrap(loaders.streaming_dataset(shards))
    other = wrap(loaders.streaming_dataset(shards))
    _, expected = ids(other), ids(other)  # Streaming counts each loop as an epoch.
    batches = older = iter(loader)
    next(batches)
    batches = iter(loader)
    with pytest.raises(ckptio.CheckpointError, match="was iterated again"):
        next(older)
    del older
    assert ids(batches) == expected


def test_a_new_loop_replaces_the_one_before(shards):
    run(1, iterated_twice, shards)


def shard_lost(shards, folder, workers):
    shutil.copytree(shards / "a", folder / "a")
    last = max((folder / "a").glob("*.mds"))
    last.rename(folder / "aside")
    first, seen = wrap(cached(folder, folder / "first", download_retry=1), num_workers=workers), []
    with pytest.raises(
        (ckptio.CheckpointError, RuntimeError), match=r"could not fetch a shard|Background thread"
    ):
        for numbers, _ in first:
            seen += numbers
    (folder / "aside").rename(last)
    second = wrap(cached(folder, folder / "second"), num_workers=workers)
    second.load_state_dict(first.state_dict())
    assert (second.epoch, seen + ids(second)) == (0, list(range(48)))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_failed_download_does_not_pass_for_the_end_of_the_epoch(tmp_path, shards, workers):
    run(1, shard_lost, shards, tmp_path, workers)
