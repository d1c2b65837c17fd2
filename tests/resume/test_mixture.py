"""The recipes for a loss spike and for a mixture of sources, stopped after every step and run again unchanged."""

import random

import pytest

import ckptio
from tests.resume import loaders
from tests.resume.host import run
from tests.resume.training import Trainer, seed_all

KINDS = {"web": "shuffled", "code": "buffered", "books": "distributed", "math": "stateful"}
SIZE = 12


def forever(loader):
    while True:
        yield from loader


class Reopening:
    """As `forever`, but it opens its first epoch at once, and calls `iter` itself."""

    def __init__(self, loader):
        self.loader, self.batches = loader, iter(loader)

    def __next__(self):
        while True:
            try:
                return next(self.batches)
            except StopIteration:
                self.batches = iter(self.loader)


def by_step(step):
    return {"web": 3, "code": 1} if step <= 8 else {"web": 1, "code": 1, "books": 2, "math": 2}


def mix(
    url,
    weights,
    last,
    *,
    names=tuple(KINDS),
    seed=0,
    skip=(),
    skips=(),
    nested=True,
    repeat=forever,
    **options,
):
    """Trains up to step `last`. Each event is a source's name, or the ids of the batch that it gave."""
    seed_all(seed)
    sources = {name: ckptio.resumable(loaders.make(KINDS[name], SIZE, **options)) for name in names}
    trainer = Trainer()
    with trainer.checkpointer(url, **{"sources": sources} if nested else sources) as ckpt:
        done = ckpt.resume(skip=skip)
        batches = {name: repeat(source) for name, source in sources.items()}
        for step in range(done + 1, last + 1):
            if step in skips:
                sources["web"].skip(4)
            shares = weights(step)
            # Both ways to choose: by the step alone, and by a global generator, before any source is opened.
            choose = random if step % 2 else random.Random(step)
            [name] = choose.choices(list(shares), list(shares.values()))
            trainer.events.append(name)
            trainer.step(next(batches[name]))
            ckpt.save(step)
    return trainer.result()


def check_no_repeats(result, names):
    for name in names:
        steps = zip(result.events[::2], result.events[1::2], strict=True)
        ids = [number for source, batch in steps if source == name for number in batch]
        assert ids
        for start in range(0, len(ids), SIZE):
            assert len(set(ids[start : start + SIZE])) == len(ids[start : start + SIZE])


def stopped_at(folder, stops, **options):
    whole = mix(folder / "whole", by_step, stops[-1], **options)
    parts = [mix(folder / "run", by_step, stop, seed=seed, **options) for seed, stop in enumerate(stops)]
    assert sum(parts[1:], parts[0]) == whole
    return whole


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"nested": False, "skips": [1, 6, 7], "repeat": Reopening}, marks=pytest.mark.slow)],
    ids=["in a dict", "skips"],
)
def test_weights_that_change_at_a_step(tmp_path, options):
    [whole] = run(1, stopped_at, tmp_path, range(1, 27), **options)
    assert whole.events.count("web") > SIZE / 4
    check_no_repeats(whole, KINDS.keys() - {"web"} if options else KINDS)


@pytest.mark.slow
def test_a_mixture_with_workers(tmp_path):
    [whole] = run(1, stopped_at, tmp_path, [2, 5, 8, 9, 14, 26], workers=1, persistent_workers=True)
    check_no_repeats(whole, KINDS)


def edited(url, stops, nested):
    """At step 6 the script gains a source, and at step 12 it loses one. Each edit stays in the script."""
    books, code = (f"sources/{name}" if nested else name for name in ("books", "code"))
    total = None
    for seed, stop in enumerate(stops):
        if stop <= 6:
            shares, skip = {"web": 1, "code": 1}, []
        elif stop <= 12:
            shares, skip = {"web": 1, "code": 2, "books": 2}, [books]
        else:
            shares, skip = {"web": 2, "books": 1}, [books, code]
        part = mix(url, lambda _, s=shares: s, stop, names=shares, seed=seed, skip=skip, nested=nested)
        total = total + part if total else part
    return total


@pytest.mark.parametrize(
    "nested", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["in a dict", "flat"]
)
def test_sources_that_are_added_and_removed(tmp_path, nested):
    [whole] = run(1, edited, tmp_path / "whole", [6, 12, 18], nested)
    assert run(1, edited, tmp_path / "run", range(1, 19), nested) == [whole]
    check_no_repeats(whole, ["web", "code", "books"])


def spike(url, last, seed=0, start=None, fixed=True):
    seed_all(seed)
    train, trainer = ckptio.resumable(loaders.make("distributed")), Trainer()
    batches = forever(train)
    with trainer.checkpointer(url, train=train) as ckpt:
        for step in range(ckpt.resume(start) + 1, last + 1):
            if fixed and step == 4:
                train.skip(5)
            trainer.step(next(batches))
            ckpt.save(step)
    return trainer.result()


def check_spike(folder):
    spiked = spike(folder / "run", 15, fixed=False)
    parts = [spike(folder / "run", last, seed=last, start=3 if last == 4 else None) for last in range(4, 11)]
    rest, whole = sum(parts[1:], parts[0]), spike(folder / "whole", 10)
    assert rest.events == spiked.events[8:]
    assert rest.weights == whole.weights


def test_a_loss_spike_is_skipped_once(tmp_path):
    run(1, check_spike, tmp_path)
