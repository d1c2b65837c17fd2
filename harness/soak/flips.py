"""Flip random bits in a committed checkpoint. Nothing wrong may ever load."""

import threading
from collections import Counter

import psutil

import ckptio
from harness.files import files, flip_bit
from harness.ranks import run
from harness.soak import BrokenPromise
from harness.soak.storage import FlakyStorage
from harness.soak.training import Script, fingerprint, train


def soak_flips(folder, flips, rng):
    """Load after each of this many flips in the newer of two checkpoints: half in data, half in metadata."""
    storage = FlakyStorage(folder)
    storage.create()
    url = storage.path
    options = {"save_interval": 1, "background": False}
    run(2, train, Script(folder=folder, number=0, options=options, steps=2), nodes=2)
    step_of_state = {fingerprint(ckptio.load(url, step=step)): step for step in (1, 2)}
    newest = files(next(url.glob("step-00000002-*")))
    data = [path for path in newest if path.suffix == ".data"]
    metadata = [*(set(newest) - set(data)), max(files(url / "commits"))]
    process = psutil.Process()
    descriptors, threads = process.num_fds(), threading.active_count()
    tally = Counter()
    for number in range(flips):
        part, paths = ("metadata", metadata) if number % 2 else ("data", data)
        path = rng.choice(sorted(paths))
        offset = rng.randrange(path.stat().st_size)
        bit = rng.randrange(8)
        flip_bit(path, offset, bit)
        step = step_of_state.get(fingerprint(ckptio.load(url)))
        if step is None:
            raise BrokenPromise(
                f"a wrong state loaded, with bit {bit} of byte {offset} in {path.name} flipped"
            )
        flip_bit(path, offset, bit)
        outcome = "found, and the step before loaded" if step == 1 else "in bytes not used"
        tally[f"flips in {part}, {outcome}"] += 1
    if process.num_fds() > descriptors or threading.active_count() > threads:
        raise BrokenPromise(
            f"descriptors went from {descriptors} to {process.num_fds()}, "
            f"and threads from {threads} to {threading.active_count()}"
        )
    return tally
