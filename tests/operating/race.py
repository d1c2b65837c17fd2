"""A trainer with `keep_last: 1`, an evaluator and `gc`, each meant for a process of its own."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import ckptio
from ckptio.retention.planner import apply_cleanup, plan_cleanup
from ckptio.retention.policy import Best, Policy
from ckptio.store.run import Run
from tests.store.faults.runs import assert_state, state_at, steps
from tests.support.training import eventually

BEST = Best("score", "max")


def score_of(step):
    return step * 37 % 211


def trainer(url, saves, keep_best, **options):
    eventually(lambda: any(item.name.startswith("reader.") for item in Run(url).items("jobs")))
    state = state_at(0)
    with ckptio.Checkpointer(url, state, keep_last=1, keep_best=keep_best, **options) as checkpointer:
        for step in range(checkpointer.resume() + 1, saves + 1):
            state.update(state_at(step))
            checkpointer.save(step)


def evaluator(url, saves):
    """Gives the steps that it has loaded, and those that it has pinned."""
    loaded, pinned = [], []
    for info in ckptio.follow(url):
        assert_state(ckptio.load(url, state_at(0), step=info.step), info.step)
        loaded.append(info.step)
        pin = len(loaded) % 7 == 0
        ckptio.annotate(url, info.step, metrics={"score": score_of(info.step)}, pin=pin or None)
        pinned += [info.step] * pin
        if info.step == saves:
            return loaded, pinned


def collect(url, keep_best):
    run = Run(url)
    apply_cleanup(run, plan_cleanup(run, Policy(last=1, best=keep_best)))


def collector(url, saves, keep_best):
    """It also pins the oldest checkpoint now and then, which may be on its way out. Gives the pins that held."""
    pinned, rounds = [], 0
    while True:
        collect(url, keep_best)
        listed = ckptio.list_checkpoints(url)
        if listed and listed[-1].step == saves and listed[-1].metrics:
            return pinned
        unpinned = [info.step for info in listed if not info.pinned]
        rounds += 1
        if unpinned and rounds % 5 == 0:
            with suppress(ckptio.NotFoundError):
                ckptio.annotate(url, unpinned[0], pin=True)
                pinned.append(unpinned[0])


def evaluate_and_collect(url, saves, keep_best):
    """Both in one process. Gives what `evaluator` does, with the pins of both."""
    with ThreadPoolExecutor() as pool:
        collecting = pool.submit(collector, url, saves, keep_best)
        loaded, pinned = evaluator(url, saves)
        return loaded, pinned + collecting.result()


def assert_nothing_was_lost(url, saves, keep_best, loaded, pinned):
    wanted = {*pinned, saves}
    assert loaded == sorted(set(loaded))
    if keep_best:
        assert loaded == list(range(1, saves + 1))
        wanted.add(max(loaded, key=score_of))
    assert wanted <= set(steps(url))
    collect(url, keep_best)
    assert steps(url) == sorted(wanted)
    assert not Run(url).items("jobs")
