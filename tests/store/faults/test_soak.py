"""A short, seeded part of `python -m benchmarks.soak`."""

import random
from contextlib import nullcontext

import pytest

from harness.soak import BrokenPromise
from harness.soak.flips import soak_flips
from harness.soak.journal import Journal
from harness.soak.promises import Promises
from harness.soak.runs import soak_run


@pytest.mark.exhaustive(but=["two", "three"])
@pytest.mark.parametrize(
    ("seed", "count"),
    [
        pytest.param(13, 8, id="two nodes with disks"),
        pytest.param(12, 20, id="three nodes with disks", marks=pytest.mark.slow),
        pytest.param(7, 20, id="uneven nodes", marks=pytest.mark.slow),
    ],
)
def test_random_faults(tmp_path, seed, count):
    faults, outcomes = soak_run(tmp_path / "soak", seed, count)
    assert faults.total() >= count and outcomes["commits checked"]


def test_random_flips(tmp_path):
    tally = soak_flips(tmp_path, 100, random.Random(0))
    assert tally["flips in metadata, found, and the step before loaded"] == 50
    assert tally["flips in data, found, and the step before loaded"] > 40


HOSTS = ["a", "b", "c"]
MEMORY = [{"host": host, "tier": "memory"} for host in HOSTS]


@pytest.mark.parametrize(
    ("has_disks", "losses", "is_promised"),
    [
        (False, [], True),
        (False, [{"host": "b"}], True),
        (False, [{"host": "b"}, {"host": "c"}], False),
        (False, [{"host": "b"}, {"host": "c", "rank": 1}], False),
        (False, [{"host": "b"}, {"host": "a", "rank": 2}], True),
        (False, MEMORY, False),
        (True, MEMORY, True),
        (True, [*MEMORY, {"host": "a"}], True),
        (True, [*MEMORY, {"host": "a"}, {"host": "b", "tier": "disk", "rank": 0}], False),
    ],
)
def test_the_soak_knows_when_a_snapshot_is_promised(tmp_path, has_disks, losses, is_promised):
    journal = Journal(tmp_path / "journal")
    job = {"hosts": HOSTS, "replicas": 1, "has_disks": has_disks, "uses_tiers": True}
    values = {"rank": 0, "state": "", "tensors": ""}
    journal.add("launch", job=0, **job)
    journal.add("trained", step=1, **values)
    journal.add("acknowledged", step=1, rank=0)
    for where in losses:
        journal.add("copies lost", where=where)
    journal.add("launch", job=1, **job)
    journal.add("resumed", step=0, source="nothing", **values)
    with pytest.raises(BrokenPromise, match="was acknowledged") if is_promised else nullcontext():
        Promises(journal).catch_up()
