"""An evaluator, `gc` and a trainer race, and no pinned or followed checkpoint is lost."""

import pytest

from harness.ranks import Job
from tests.operating import race

SAVES = 200
slow = pytest.mark.slow


@pytest.mark.exhaustive(but=["disk", "s3]"])
@pytest.mark.parametrize(
    ("url", "keep_best"),
    [
        ("disk", None),
        pytest.param("disk", race.BEST, marks=slow),
        pytest.param("s3", None, marks=slow),
        pytest.param("s3", race.BEST, marks=slow),
    ],
    indirect=["url"],
    ids=["disk", "disk-best", "s3", "s3-best"],
)
@pytest.mark.timeout(900)
def test_200_saves(url, keep_best):
    jobs = [
        Job(1, race.trainer, url, SAVES, keep_best),
        Job(1, race.evaluator, url, SAVES),
        Job(1, race.collector, url, SAVES, keep_best),
    ]
    outcomes = []
    for job in jobs:
        (outcome,) = job.outcomes(timeout=800)
        assert not isinstance(outcome, BaseException), outcome.__notes__
        outcomes.append(outcome)
    _, (loaded, pinned), pinned_by_collector = outcomes
    race.assert_nothing_was_lost(url, SAVES, keep_best, loaded, pinned + pinned_by_collector)
