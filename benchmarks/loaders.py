"""What `ckptio.resumable` costs, and how long a resume and a skip take: python -m benchmarks.loaders --help"""

import argparse
import importlib.util
import json
import random
import statistics
import time
import timeit
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch.utils import data

import ckptio
from benchmarks.measure import scratch

BATCH = 32
EPOCH_BATCHES = 60
MOST_OVERHEAD = 0.02
MOST_DELAY_SECONDS = 1.0


class Tokens(data.Dataset):
    """The cheapest useful sample: a slice of a tensor in memory."""

    def __init__(self, size):
        self.size, self.tokens = size, torch.zeros(1024, 128, dtype=torch.int64)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.tokens[index % 1024]


class Images(Tokens):
    """A small image with a random crop, flip and brightness, drawn from all three global generators."""

    image = torch.zeros(3, 40, 40, dtype=torch.uint8)

    def __getitem__(self, index):
        top, left = torch.randint(8, (2,)).tolist()
        crop = self.image[:, top : top + 32, left : left + 32]
        return (crop.flip(2) if random.random() < 0.5 else crop).float() * np.random.uniform(0.9, 1.1), index


class Iterated(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return map(self.samples.__getitem__, range(len(self.samples)))


class OwnSampler(data.RandomSampler):
    def __iter__(self):
        return super().__iter__()


def write_shards(folder, size):
    """One real shard, listed again and again, so that ten million samples take no time to write."""
    from streaming import MDSWriter

    per_shard = min(size, 50_000)
    with MDSWriter(out=str(folder), columns={"tokens": "ndarray:int16:16"}) as writer:
        for _ in range(per_shard):
            writer.write({"tokens": np.zeros(16, np.int16)})
    index = json.loads((folder / "index.json").read_text())
    index["shards"] *= size // per_shard
    (folder / "index.json").write_text(json.dumps(index))


def streaming_loader(folder, **options):
    from streaming import StreamingDataLoader, StreamingDataset

    dataset = StreamingDataset(local=str(folder), batch_size=BATCH, shuffle=True, predownload=4096)
    return StreamingDataLoader(dataset, BATCH, **options)


class TrainingStep:
    """Computes for a fixed time, and draws from torch's global generator as dropout does."""

    def __init__(self, seconds):
        self.seconds = seconds
        self.weights = torch.ones(256, 256)

    def __call__(self):
        deadline = time.perf_counter() + self.seconds
        inputs = torch.rand(BATCH, 256)
        while time.perf_counter() < deadline:
            inputs @ self.weights


def wait_per_batch(loader, step):
    """The seconds that one epoch of training spends outside its steps, for each batch."""
    steps = []
    started = time.perf_counter()
    for _ in loader:
        step_started = time.perf_counter()
        step()
        steps.append(time.perf_counter() - step_started)
    return (time.perf_counter() - started - sum(steps)) / len(steps)


def overhead(build, step, rounds):
    """The wait for a bare batch, and what wrapping adds to it: medians over pairs of epochs, in seconds."""
    loaders = {"bare": build(), "wrapped": ckptio.resumable(build())}
    for loader in loaders.values():
        wait_per_batch(loader, TrainingStep(0))  # Starts the workers and fills the caches.
    pairs = []
    for number in range(rounds):  # They take turns going first, so that a drifting machine treats them alike.
        order = ["bare", "wrapped"] if number % 2 else ["wrapped", "bare"]
        pairs.append({name: wait_per_batch(loaders[name], step) for name in order})
    bare = statistics.median(pair["bare"] for pair in pairs)
    return bare, statistics.median(pair["wrapped"] - pair["bare"] for pair in pairs)


def throughput(folder, step, rounds, streaming):
    tokens, images = Tokens(EPOCH_BATCHES * BATCH), Images(EPOCH_BATCHES * BATCH)
    worker = {"num_workers": 1, "persistent_workers": True}
    loader = partial(data.DataLoader, batch_size=BATCH)
    cases = {}
    for name, samples in {"tokens": tokens, "images": images}.items():
        cases[f"{name}, shuffled"] = partial(loader, samples, shuffle=True)
        cases[f"{name}, shuffled, 1 worker"] = partial(loader, samples, shuffle=True, **worker)
        cases[f"{name}, own sampler"] = partial(loader, samples, sampler=OwnSampler(samples))
        cases[f"{name}, iterable without state"] = partial(loader, Iterated(samples))
    if streaming:
        write_shards(folder / "small", EPOCH_BATCHES * BATCH)
        cases["streaming"] = partial(streaming_loader, folder / "small")
    print(
        f"Training with batches of {BATCH} and a step of {1e3 * step.seconds:g} ms; "
        f"the target is to add under {MOST_OVERHEAD:.0%}"
    )
    for name, build in cases.items():
        bare, added = overhead(build, step, rounds)
        share = added / (bare + step.seconds)
        verdict = "met" if share < MOST_OVERHEAD else "MISSED"
        print(
            f"  {name:34}{1e6 * bare:6.0f} us a bare batch{1e6 * added:+7.0f} us{share:+8.1%}  {verdict}",
            flush=True,
        )


def far_into(loader, size):
    """The state after nine tenths of an epoch. Streaming's is computed: reading that far takes minutes."""
    batches, wanted = iter(loader), size * 9 // 10 // BATCH
    next(batches)
    state = loader.state_dict()
    if state["kind"] == "streaming":
        state["workers"][0]["batches"] = wanted
        return state | {"batches": wanted, "samples": wanted * BATCH}
    for _ in islice(batches, wanted - 1):
        pass
    return loader.state_dict()


class Indices(Tokens):
    def __getitems__(self, indices):
        return indices


class FirstBatch(NamedTuple):
    seconds: float
    capture_seconds: float


def first_batch(build, state):
    """Time a new loader up to its first batch, from `state` if there is one, and then time its `state_dict`."""
    loader = ckptio.resumable(build())
    started = time.perf_counter()
    if state:
        loader.load_state_dict(state)
    batches = iter(loader)
    next(batches)
    seconds = time.perf_counter() - started
    return FirstBatch(seconds, timeit.timeit(loader.state_dict, number=20) / 20)


def resuming(folder, size, streaming):
    indices = Indices(size)
    loader = partial(data.DataLoader, indices, BATCH, collate_fn=len)
    cases = {
        "shuffled": partial(loader, shuffle=True),
        "DistributedSampler": lambda: loader(sampler=data.DistributedSampler(indices, 1, 0)),
    }
    if importlib.util.find_spec("torchdata"):
        from torchdata.stateful_dataloader import StatefulDataLoader

        cases["StatefulDataLoader"] = partial(StatefulDataLoader, indices, BATCH, True, collate_fn=len)
    if streaming:
        write_shards(folder / "large", size)
        cases["streaming"] = partial(streaming_loader, folder / "large")
    print(
        f"Time to the first batch of {size:,} samples; the target is under {MOST_DELAY_SECONDS:g} s more at 90%"
    )
    for name, build in cases.items():
        state = far_into(ckptio.resumable(build()), size)
        runs = [(first_batch(build, None).seconds, *first_batch(build, state)) for _ in range(3)]
        fresh, resumed, capture = map(statistics.median, zip(*runs, strict=True))
        verdict = "met" if resumed - fresh < MOST_DELAY_SECONDS else "MISSED"
        print(
            f"  {name:22}{fresh:6.2f} s at 0%{resumed:7.2f} s at 90%  {verdict}; "
            f"a capture takes {1e6 * capture:.0f} us",
            flush=True,
        )


def after_skip(loader, count):
    wrapped = ckptio.resumable(loader)
    wrapped.skip(count)
    return wrapped


def skipping(folder, count, streaming):
    """The peers get a dataset that costs nothing to read, which favours `islice`."""
    size = (count + 2000) * BATCH
    indices = Indices(size)
    loader = partial(data.DataLoader, indices, BATCH, collate_fn=len)
    cases = {
        "in order": loader,
        "shuffled": partial(loader, shuffle=True),
        "DistributedSampler": lambda: loader(sampler=data.DistributedSampler(indices, 1, 0)),
    }
    ways = {
        "no skip": lambda loader, _: after_skip(loader, 0),
        "skip": after_skip,
        "islice": lambda loader, count: islice(loader, count, None),
    }
    if importlib.util.find_spec("torchdata"):
        from torchdata.stateful_dataloader import StatefulDataLoader

        cases["StatefulDataLoader"] = partial(StatefulDataLoader, indices, BATCH, True, collate_fn=len)
    if importlib.util.find_spec("accelerate"):
        ways["skip_first_batches"] = importlib.import_module("accelerate").skip_first_batches
    if streaming:
        write_shards(folder / "skipped", size + 50_000)
        cases["streaming"] = partial(streaming_loader, folder / "skipped")
    print(f"Time to the first batch after {count:,} batches of {BATCH}")
    for name, build in cases.items():
        figures = []
        # The peers would read every sample of a streaming dataset, which takes minutes.
        for way in ["no skip", "skip"] if name == "streaming" else ways:
            bare = build()
            started = time.perf_counter()
            batches = iter(ways[way](bare, count))
            next(batches)
            figures.append(f"{way} {time.perf_counter() - started:.2f} s")
            del bare, batches
        print(f"  {name:22}{', '.join(figures)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["throughput", "resume", "skip"])
    parser.add_argument("--rounds", type=int, default=5, help="pairs of epochs for each throughput figure")
    parser.add_argument("--step-ms", type=float, default=20, help="the length of a training step")
    parser.add_argument("--samples", type=int, default=10_000_000, help="the size of the resumed epoch")
    parser.add_argument("--skip", type=int, default=200_000, help="the batches to skip")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    streaming = importlib.util.find_spec("streaming") is not None
    with scratch() as folder:
        if arguments.only in (None, "throughput"):
            throughput(folder, TrainingStep(arguments.step_ms / 1e3), arguments.rounds, streaming)
        if arguments.only in (None, "resume"):
            resuming(folder, arguments.samples, streaming)
        if arguments.only in (None, "skip"):
            skipping(folder, arguments.skip, streaming)


if __name__ == "__main__":
    main()
