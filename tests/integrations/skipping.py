"""`skip` on a trainer's loader. Each framework's own test file has the job."""

from harness.ranks import Died, outcomes, run
from tests.integrations.trainer_jobs import endings

SAVING = {"save_interval": 1, "background": False, "keep_last": 1}


def skip_during(fate, at, count, get_loader):
    """Have a job skip `count` batches while it trains on the first batch after `at` updates."""
    note_batch = fate.before_batch

    def before_batch(step, ids):
        nonlocal at
        note_batch(step, ids)
        if step == at:
            at = None
            get_loader().skip(count)

    fate.before_batch = before_batch


def check(world, job, folder, at, count, first, **options):
    """A run that skips after `at` updates leaves out `count` batches from number `first`, and resumes exactly.

    `job(url, skip=, saving=, life=, **options)` hands `skip` to `skip_during`. Gives rank 0's uninterrupted result.
    """
    options["saving"] = SAVING
    plain = run(world, job, folder / "plain", skip=(None, 0), **options)
    whole = run(world, job, folder / "whole", skip=(at, count), **options)
    for unskipped, skipped in zip(plain, whole, strict=True):
        expected = unskipped["ids"][:first] + unskipped["ids"][first + count :]
        assert skipped["ids"][: len(expected)] == expected

    for _ in whole[0]["ids"]:  # It is killed after every update.
        results = outcomes(world, job, folder / "killed", skip=(at, count), life=1, **options)
        if not all(isinstance(result, Died) for result in results):
            break
    assert all(isinstance(result, dict) for result in results), results
    assert endings(results) == endings(whole)
    return whole[0]
