"""Training goes on while a real S3 server is away, in each of the ways that it can be."""

import time

import pytest
import torch

import ckptio
from ckptio import events
from ckptio.saving import stalls
from harness.proxy import OUTAGES, Proxy
from harness.ranks import Job, run
from tests.support.outages import Loop, assert_holds_its_step, on_all_ranks, slow
from tests.support.training import eventually, rank, steps


@pytest.fixture
def proxy(minio, s3_url, monkeypatch):
    """Stands between `s3_url` and its server."""
    with Proxy(minio.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


def _trains_through(url, signs, patience, options):
    """Gives the seconds that it has spent in `maybe_save` during the outage."""
    with Loop(url, save_interval=10, **options) as loop:
        loop.checkpointer.save(loop.train()).result()
        loop.checkpointer.wait()
        (signs / f"ready-{rank()}").touch()
        eventually((signs / "away").exists)
        usual = stalls.PATIENCE
        stalls.PATIENCE = patience
        lost = 0
        while not on_all_ranks((signs / "back").exists()):
            started = time.monotonic()
            loop.go()
            lost += time.monotonic() - started
            if loop.steps_of(events.SavePutOff):
                (signs / "put-off").touch()
            time.sleep(0.1)
        stalls.PATIENCE = usual
        loop.go_until_committed()
        loop.checkpointer.save(loop.train())
    assert rank() or loop.was_warned("training goes on")
    return lost


def _lost_in_an_outage(proxy, url, signs, kind, *, world, patience, until, **options):
    job = Job(world, _trains_through, url, signs, patience, options, nodes=world)
    try:
        eventually(lambda: len(list(signs.glob("ready-*"))) == world)
        with proxy.outage(kind):
            (signs / "away").touch()
            until()
            (signs / "back").touch()
    finally:
        lost = job.outcomes()
    assert all(isinstance(seconds, float) for seconds in lost), lost
    assert all(assert_holds_its_step(url, step) for step in steps(url))
    return max(lost)


@pytest.mark.exhaustive(but=["refused-background", "503-blocking", "reset-background"])
@pytest.mark.parametrize("background", [True, slow(False)], ids=["background", "blocking"])
@pytest.mark.parametrize("kind", [OUTAGES[0], *map(slow, OUTAGES[1:])])
def test_saves_are_put_off_and_go_on_afterwards(proxy, s3_url, tmp_path, kind, background):
    def put_off():
        eventually((tmp_path / "put-off").exists)

    _lost_in_an_outage(
        proxy, s3_url, tmp_path, kind, world=1, patience=0.3, until=put_off, background=background
    )


@pytest.mark.exhaustive(but=["black hole"])
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "world", "background", "timeout"),
    [("black hole", 2, True, 600), ("refused", 1, True, 12), ("503", 2, False, 600), ("reset", 1, False, 12)],
)
def test_35_seconds_without_s3_cost_at_most_10(proxy, s3_url, tmp_path, kind, world, background, timeout):
    lost = _lost_in_an_outage(
        proxy,
        s3_url,
        tmp_path,
        kind,
        world=world,
        patience=5.0,
        until=lambda: time.sleep(35),
        background=background,
        timeout=timeout,
    )
    print(f"Lost {lost:.1f} s.")
    assert lost < 10


def _one_long_file(url, background):
    state = {"w": torch.full([1 << 19], float(rank()))}
    with ckptio.Checkpointer(url, state, save_interval=1, timeout=4, background=background) as checkpointer:
        return checkpointer.maybe_save(1).result().elapsed


@pytest.mark.exhaustive(but=["background"])
@pytest.mark.slow
@pytest.mark.parametrize("background", [True, False], ids=["background", "blocking"])
def test_a_file_may_take_longer_than_timeout_while_bytes_flow(proxy, s3_url, background):
    proxy.throttle(writes=400e3)
    assert min(run(2, _one_long_file, s3_url, background, nodes=2)) > 8
    assert steps(s3_url) == [1]
