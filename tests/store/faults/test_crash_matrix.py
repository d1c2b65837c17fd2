"""Fail or kill each storage operation of a save and of its prune in turn, on each of two nodes."""

from itertools import count

import pytest
import torch.distributed as dist

import ckptio
from harness.ranks import Died, outcomes, run
from tests.store.faults import runs
from tests.store.faults.faulty import FAIL, KILL, KILL_NODE, LOSE_REPLY

slow = pytest.mark.slow


def faulty_job(url, saboteur, background):
    return runs.job(f"faulty://{url}", background, keep_last=1, storage_options=saboteur.options, timeout=60)


def sabotaged_save(checkpointer, saboteur, step, plan, report):
    """Gives the save's error, if any."""
    if runs.rank() == 0:
        saboteur.arm(*plan)
    dist.barrier()
    error = None
    try:
        checkpointer.state.update(runs.state_at(step))
        checkpointer.save(step).result()
        report(step)
    except ckptio.CheckpointError:
        error = True
    try:
        checkpointer.wait()
    except ckptio.CheckpointError:
        assert error
    dist.barrier()
    saboteur.disarm()
    return error


def assert_covers(struck):
    """The matrix went through the writes of both nodes, the commit, and the prune."""
    for node, operation in [
        (0, "write step-"),
        (1, "write step-"),
        (1, "create step-"),
        (0, "create commits/"),
        (0, "delete ['commits/"),
        (0, "delete ['step-"),
        (0, "delete_folder step-"),
    ]:
        assert any(hit.startswith(operation) for hit in struck[node]), (node, operation, struck)


def fail_each(url, saboteur, background, mode):
    struck = {0: [], 1: []}
    failures = []
    locks = 0  # One that could not be deleted runs out, and goes when the job ends.
    with faulty_job(url, saboteur, background) as checkpointer:
        runs.save(checkpointer, step := 1)
        for node in (0, 1):
            for number in count(1):
                step += 1
                failed = sabotaged_save(checkpointer, saboteur, step, (mode, node, number), lambda _: None)
                failures.append(failed)
                operation = saboteur.struck
                if mode == FAIL and operation and operation.startswith("delete ['jobs/"):
                    locks += 1
                if runs.rank() == 0:
                    listed = runs.steps(url)
                    assert listed[-1] == step or (failed and listed[-1] == step - 1), (operation, listed)
                    assert not failed or step - 1 in listed, f"pruned after a failed {operation}"
                state = ckptio.load(url, runs.state_at(-1))
                runs.assert_state(state, state["plain"]["step"])
                dist.barrier()
                runs.save(checkpointer, step)
                if runs.rank() == 0:
                    assert runs.steps(url) == [step], operation
                    runs.assert_tidy(url, running=1, locks=locks)
                if not operation:
                    break
                struck[node].append(operation)
    assert_covers(struck)
    return failures


@pytest.mark.exhaustive(but=["fail-disk", "lose the reply-disk-True", "fail-s3-True"])
@pytest.mark.parametrize(
    ("url", "background"),
    [
        ("disk", True),
        ("disk", False),
        pytest.param("s3", True, marks=slow),
        pytest.param("s3", False, marks=slow),
    ],
    indirect=["url"],
)
@pytest.mark.parametrize("mode", [FAIL, LOSE_REPLY])
def test_each_operation_fails(url, background, mode, saboteur):
    first, second = run(2, fail_each, url, saboteur, background, mode, nodes=2)
    assert first == second, "one rank raised and the other did not"
    assert any(first)
    runs.assert_tidy(url)


def recover_and_crash(url, saboteur, background, step, plan, reported):
    """The last job was saving `step`. This one resumes, saves it again, and dies in saving the next."""
    with faulty_job(url, saboteur, background) as checkpointer:
        resumed = checkpointer.resume()
        assert int(reported.read_text()) <= resumed <= step
        if resumed:
            runs.assert_state(checkpointer.state, resumed)
        runs.save(checkpointer, step)
        if runs.rank() == 0:
            assert runs.steps(url) == [step]
            runs.assert_tidy(url, running=1)
            reported.write_text(str(step))

        def report(step):
            (new := reported.with_suffix(f".{runs.rank()}")).write_text(str(step))
            new.replace(reported)

        if plan:
            sabotaged_save(checkpointer, saboteur, step + 1, plan, report)


@pytest.mark.exhaustive(but=["disk"])
@pytest.mark.parametrize(
    ("url", "background", "mode"),
    [
        ("disk", False, KILL),
        pytest.param("disk", True, KILL, marks=slow),
        pytest.param("disk", True, KILL_NODE, marks=slow),
        pytest.param("s3", False, KILL, marks=slow),
        pytest.param("s3", True, KILL, marks=slow),
    ],
    indirect=["url"],
)
@pytest.mark.timeout(900)
def test_each_operation_is_killed(url, background, mode, saboteur, tmp_path):
    reported = tmp_path / "reported"
    reported.write_text("0")
    struck = {0: [], 1: []}
    steps = count(1)

    def one_job(plan):
        saboteur.new_job()
        args = (url, saboteur, background, next(steps), plan, reported)
        for outcome in outcomes(2, recover_and_crash, *args, nodes=2):
            if not (outcome is None or (saboteur.struck and isinstance(outcome, Died))):
                raise AssertionError(f"after {struck}") from outcome
        return saboteur.struck

    for node in (0, 1):
        for number in count(1):
            if not (operation := one_job((mode, node, number))):
                break
            struck[node].append(operation)
            assert runs.steps(url)
    one_job(None)
    assert_covers(struck)
    runs.assert_tidy(url)
