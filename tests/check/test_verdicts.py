"""What the check says of right and faulty scripts."""

import pytest

from tests.check.forked import check_forked
from tests.check.script import train


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def check(url, habits, **options):
    return check_forked(train, str(url), habits.split(), **options)


@pytest.mark.exhaustive(but=["accumulates"])
@pytest.mark.parametrize(
    ("habits", "launches", "note"),
    [
        ("accumulates evaluates peeks two", 2, None),
        ("clock unseeded-model", 3, "'progress/seconds'"),
        slow("unseeded-model", 2, "not seeded"),
        slow("worker", 2, None),
        slow("rarely", 2, None),
        slow("rarely accumulates two", 2, None),
        slow("no-scheduler replays-schedule late-schedule", 2, None),
        slow("no-autoresume", 2, "`autoresume` is off"),
    ],
)
def test_a_right_script_passes(url, habits, launches, note):
    verdict = check(url, habits)
    assert not verdict.faults and not verdict.is_nondeterministic and verdict.first_difference is None
    assert verdict.launches == launches
    assert (verdict.saved_step, verdict.last_step) == ((20, 25) if "rarely" in habits else (3, 8))
    assert note in " ".join(verdict.notes) if note else not verdict.notes
    assert list(url.parent.iterdir()) == []


FAULTS = [
    ("no-scheduler", "scheduler", 5, "LambdaLR", "missing from `state`"),
    ("prefetch", "batches", 4, "train", "a prefetcher around the loader"),
    ("cycle", "cycle", None, "train", "itertools.cycle"),
    ("no-scheduler late-schedule", "scheduler", None, "StepLR", "missing from `state`"),
    ("no-scheduler epoch-schedule", "scheduler", None, "StepLR", "missing from `state`"),
    ("no-train", "batches", 4, "batch", "ckptio.resumable"),
    ("bare", "batches", 4, "train", "does not read from it"),
    ("unseeded-data", "batches", 4, "train", "differs at every launch"),
    ("no-noise", "generator", 4, "noise", "missing from `state`"),
    ("no-average", "average", 4, "average", "moving average"),
    ("no-optimizer", "optimizer", 4, "AdamW", "missing from `state`"),
    ("initialises-late", "weights", 4, "weights", "after resume()"),
    ("no-resume", "resume", 4, None, "Always call it"),
    ("ignores-step", "step", 4, None, "ignores what resume() returns"),
    ("ignores-step rarely", "step", 21, "step", "ignores what resume() returns"),
    ("seeds-late", "random", 4, "ckptio.random", "Seed before resume()"),
    ("timestamp", "url", 4, None, "a time or a random name"),
    ("resets", "entry", 4, "progress/tokens", "overwrites it"),
    ("rarely prefetch", "batches", 21, "train", "a prefetcher around the loader"),
]


@pytest.mark.exhaustive(
    but=[
        "prefetch",
        "no-scheduler-",
        "cycle",
        "no-resume",
        "no-optimizer",
        "ignores-step-",
        "no-average",
        "seeds-late",
    ]
)
@pytest.mark.parametrize(
    ("habits", "kind", "step", "entry", "cause"), [*FAULTS[:3], *(slow(*case) for case in FAULTS[3:])]
)
def test_a_fault_is_found_and_named(url, habits, kind, step, entry, cause):
    (fault,) = check(url, habits).faults
    assert (fault.kind, fault.step, fault.entry) == (kind, step, entry)
    assert cause in fault.cause


@pytest.mark.slow
def test_a_counter_that_training_depends_on_is_named(url):
    verdict = check(url, "no-progress")
    (fault,) = verdict.faults
    assert (fault.kind, fault.step, fault.entry) == ("result", 4, "model/0.weight")
    assert "progress['samples']" in fault.cause
    assert verdict.first_difference == (4, "model/0.weight") and verdict.launches == 3


@pytest.mark.slow
def test_nondeterministic_arithmetic_is_no_fault(url):
    verdict = check(url, "nondeterministic clock peeks")
    assert verdict.is_nondeterministic and not verdict.faults and verdict.launches == 3


@pytest.mark.exhaustive(but=["prefetch", "no-scheduler"])
@pytest.mark.slow
@pytest.mark.parametrize(
    ("habit", "kind"),
    [
        ("no-scheduler", "scheduler"),
        ("prefetch", "batches"),
        ("cycle", "cycle"),
        ("unseeded-data", "batches"),
        ("no-optimizer", "optimizer"),
        ("no-average", "average"),
    ],
)
def test_data_and_settings_are_judged_in_spite_of_nondeterministic_arithmetic(url, habit, kind):
    verdict = check(url, f"nondeterministic {habit}")
    assert [fault.kind for fault in verdict.faults] == [kind]
    assert verdict.is_nondeterministic


@pytest.mark.slow
def test_a_fault_on_one_rank_names_that_rank(url):
    assert not check(url, "accumulates", ranks=2).faults
    ((fault, ranks),) = check(url, "prefetch", ranks=2).faults.items()
    assert (fault.kind, ranks) == ("batches", [1])
