"""What `ckptio.resumable` costs, and how long a resume takes: python -m benchmarks.loaders --help"""

import argparse
import importlib.util
import json
import random
import statistics
import time
import timeit
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch.utils import data

import ckptio
from benchmarks.measure import scratch, timed

BATCH = 32
MOST_OVERHEAD, MOST_DELAY = 0.02, 1.0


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


def overhead(build, rounds):
    """Microseconds per bare batch, and the median over pairs of epochs of what wrapping adds."""
    bare, wrapped = build(), ckptio.resumable(build())

    def per_batch(loader):
        started = time.perf_counter()
        batches = sum(1 for _ in loader)
        return (time.perf_counter() - started) / batches

    per_batch(bare), per_batch(wrapped)
    pairs = []
    for number in range(rounds):  # They take turns going first, so that a drifting machine treats them alike.
        if number % 2:
            pairs.append((per_batch(bare), per_batch(wrapped)))
        else:
            pairs.append((per_batch(wrapped), per_batch(bare))[::-1])
    return 1e6 * statistics.median(a for a, _ in pairs), statistics.median(b / a for a, b in pairs) - 1


def throughput(folder, rounds, streaming):
    tokens, images = Tokens(300 * BATCH), Images(60 * BATCH)
    worker = {"num_workers": 1, "persistent_workers": True}
    loader = partial(data.DataLoader, batch_size=BATCH)
    cases = {}
    for name, samples in {"tokens": tokens, "images": images}.items():
        cases[f"{name}, shuffled"] = partial(loader, samples, shuffle=True)
        cases[f"{name}, shuffled, 1 worker"] = partial(loader, samples, shuffle=True, **worker)
        cases[f"{name}, own sampler"] = partial(loader, samples, sampler=OwnSampler(samples))
        cases[f"{name}, iterable without state"] = partial(loader, Iterated(samples))
    if streaming:
        write_shards(folder / "small", 100 * BATCH)
        cases["streaming"] = partial(streaming_loader, folder / "small")
    print(f"Throughput, batches of {BATCH}; the target is to add under {MOST_OVERHEAD:.0%}")
    for name, build in cases.items():
        bare, added = overhead(build, rounds)
        verdict = "met" if added < MOST_OVERHEAD else "MISSED"
        print(f"  {name:34}{bare:8.0f} us a batch {added:+8.1%}  {verdict}", flush=True)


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
    print(f"Time to the first batch of {size:,} samples; the target is under {MOST_DELAY:g} s more at 90%")
    for name, build in cases.items():
        state = far_into(ckptio.resumable(build()), size)

        def first_batch(saved, build=build):
            wrapped, held = ckptio.resumable(build()), []

            def start():
                if saved:
                    wrapped.load_state_dict(saved)
                held.append(iter(wrapped))
                next(held[0])

            return timed(start), timeit.timeit(wrapped.state_dict, number=20) / 20

        runs = [(first_batch(None)[0], *first_batch(state)) for _ in range(3)]
        fresh, resumed, capture = map(statistics.median, zip(*runs, strict=True))
        verdict = "met" if resumed - fresh < MOST_DELAY else "MISSED"
        print(
            f"  {name:22}{fresh:6.2f} s at 0%{resumed:7.2f} s at 90%  {verdict}; "
            f"a capture takes {1e6 * capture:.0f} us",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["throughput", "resume"])
    parser.add_argument("--rounds", type=int, default=21, help="pairs of epochs for each throughput figure")
    parser.add_argument("--samples", type=int, default=10_000_000, help="the size of the resumed epoch")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    streaming = importlib.util.find_spec("streaming") is not None
    with scratch() as folder:
        if arguments.only != "resume":
            throughput(folder, arguments.rounds, streaming)
        if arguments.only != "throughput":
            resuming(folder, arguments.samples, streaming)


if __name__ == "__main__":
    main()
