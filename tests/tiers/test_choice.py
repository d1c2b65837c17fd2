"""Which saves are whole, which are worth a commit, and what such a commit follows. No storage is involved."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from ckptio.errors import CorruptError, NotFoundError
from ckptio.format.names import Attempt
from ckptio.store.commit import Lineage, PendingCommit, saved_as
from ckptio.tiers.choice import Holding, find_saves, lineage_of, worth_committing
from ckptio.tiers.parts import PartSummary

EARLIER, OWN, LATER, STAND_IN = (letter * 12 for letter in "abcd")
seeded = settings(max_examples=100, derandomize=True, database=None, deadline=None)


def attempt(job, number):
    return Attempt(step=10 * number, job=job, number=number)


def part(number, rank=0, job=OWN, **changes):
    """Of a job with two nodes of two ranks."""
    summary = PartSummary(
        attempt=attempt(job, number),
        rank=rank,
        node=rank // 2,
        node_size=2,
        nodes=2,
        world_size=4,
        size=100 + rank,
        durable=False,
        lineage=Lineage(),
        earlier_jobs=(EARLIER,),
        record_digest=f"digest of {rank}",
        record_size=10 + rank,
    )
    return replace(summary, **changes)


def commit(job, number, rescued=False, written_by=None):
    origin = str(attempt(job, number)) if written_by else ""
    pending = PendingCommit(attempt(written_by or job, number), b"", 4, 0, {}, 0, 0, origin=origin)
    return pending.as_commit([], rescued or bool(written_by))


def in_memory(parts):
    return [Holding(summary, "memory") for summary in parts]


@seeded
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(1, 2), st.integers(0, 3), st.booleans()), max_size=20)
)
def test_copies_are_put_together_in_whatever_order_they_come(copies):
    holdings = {}
    for holder, number, rank, is_on_disk in copies:
        holdings.setdefault(holder, []).append(
            Holding(part(number, rank), "disk" if is_on_disk else "memory")
        )
    saves = find_saves(holdings)
    assert [save.attempt.number for save in saves] == sorted({number for _, number, _, _ in copies})
    for save in saves:
        held = {(holder, rank) for holder, number, rank, _ in copies if number == save.attempt.number}
        ranks = {rank for _, rank in held}
        assert save.is_whole == (len(ranks) == 4)
        assert save.ranks_by_node() == {
            node: its_ranks for node, its_ranks in enumerate([[0, 1], [2, 3]]) if ranks.issuperset(its_ranks)
        }
        for rank in ranks:
            assert save.summary_of(rank) == part(save.attempt.number, rank)
            assert save.holders_of([rank]) == {holder: 1 for holder, its_rank in held if its_rank == rank}


def test_a_part_that_is_not_sealed_does_not_make_a_save_whole():
    (save,) = find_saves(
        {0: in_memory([part(1, 0, record_digest=""), *(part(1, rank) for rank in (1, 2, 3))])}
    )
    assert not save.is_whole


def test_two_jobs_saves_of_one_step_are_not_mixed():
    saves = find_saves({0: in_memory(part(1, rank, OWN if rank < 2 else EARLIER) for rank in range(4))})
    assert [save.is_whole for save in saves] == [False, False]


@seeded
@given(st.permutations(range(4)), st.sets(st.integers(0, 3)))
def test_a_save_has_the_lineage_of_rank_0_and_has_diverged_if_any_part_has(order, diverged):
    """Only rank 0 knows what a job abandons that saves without a resume."""
    lineages = [Lineage(3, abandoned=(2, 3)), *[Lineage(3)] * 3]
    parts = [part(1, rank, lineage=lineages[rank], diverged=rank in diverged) for rank in order]
    (save,) = find_saves({0: in_memory(parts)})
    assert save.summary_of(0).lineage == lineages[0] and save.summary.diverged == bool(diverged)


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ([], []),
        (["snapshot", "snapshot"], [2]),
        (["durable", "snapshot", "snapshot"], [1, 3]),
        (["snapshot", "durable"], [2]),
        (["snapshot", "snapshot", "diverged durable"], [2, 3]),
        (["snapshot", "diverged snapshot", "diverged snapshot"], [1, 3]),
        (["diverged snapshot", "diverged snapshot"], [2]),
    ],
)
def test_what_is_worth_committing(kinds, expected):
    parts = [
        part(number, durable="durable" in kind, diverged="diverged" in kind)
        for number, kind in enumerate(kinds, 1)
    ]
    assert [save.attempt.number for save in worth_committing(find_saves({0: in_memory(parts)}))] == expected


BASE = commit(EARLIER, 1)
ROLLED_BACK = Lineage(head=3, abandoned=(2, 3))
CASES = {
    "a new run": (Lineage(), {}, Lineage()),
    "nothing has happened": (Lineage(3), {3: BASE}, Lineage(3)),
    "its own earlier saves": (Lineage(3), {4: commit(OWN, 3), 5: commit(OWN, 4, rescued=True)}, Lineage(5)),
    "those, with some pruned": (Lineage(3), {6: commit(OWN, 4)}, Lineage(6)),
    "an earlier save under a new name": (Lineage(3), {4: commit(OWN, 4, written_by=STAND_IN)}, Lineage(4)),
    "committed": (Lineage(3), {4: commit(OWN, 5)}, None),
    "committed by a partner": (Lineage(3), {4: commit(OWN, 5, written_by=STAND_IN)}, None),
    "committed by a restart": (Lineage(3), {4: commit(OWN, 5, written_by=LATER)}, None),
    "a later save is committed": (Lineage(3), {4: commit(OWN, 6)}, None),
    "after a rollback": (ROLLED_BACK, {3: commit(OWN, 3)}, ROLLED_BACK),
    "after a rollback and a commit": (ROLLED_BACK, {4: commit(OWN, 4)}, Lineage(4, (2, 3))),
    "a late rescue of an earlier job": (Lineage(3), {4: commit(EARLIER, 9, rescued=True)}, Lineage(4, (4,))),
    "the same by a partner": (Lineage(3), {4: commit(EARLIER, 9, written_by=STAND_IN)}, Lineage(4, (4,))),
    "the save that it has resumed": (Lineage(3), {4: commit(EARLIER, 9, written_by=OWN)}, Lineage(4)),
    "an earlier job that lives": (Lineage(3), {4: commit(EARLIER, 9)}, None),
    "a later job": (Lineage(3), {4: commit(LATER, 1)}, None),
    "a later job that has died too": (Lineage(3), {4: commit(LATER, 1, rescued=True)}, None),
    "the newest commit was deleted": (Lineage(3), {2: BASE}, None),
    "all commits were deleted": (Lineage(3), {}, None),
    "a damaged commit": (Lineage(3), {4: CorruptError("flipped")}, Lineage(4, (4,))),
    "one that is damaged, but not new": (Lineage(3), {3: CorruptError("flipped")}, Lineage(3)),
    "one that has just been pruned": (Lineage(3), {4: NotFoundError("gone"), 5: commit(LATER, 2)}, None),
}


@pytest.mark.parametrize(("known", "commits", "expected"), CASES.values(), ids=CASES)
def test_what_a_commit_of_save_5_would_follow(known, commits, expected):
    assert lineage_of(part(5, lineage=known), commits) == expected


@seeded
@given(
    st.lists(st.tuples(st.sampled_from([EARLIER, OWN]), st.integers(1, 3), st.booleans()), max_size=8),
    st.booleans(),
)
def test_two_dead_jobs_rescues_in_any_order_never_go_back_in_time(tries, prunes):
    """The later job began without the earlier one's saves, and so descends from none of them."""
    commits, history = {}, []
    for job, number, is_renamed in tries:
        summary = part(number, job=job, earlier_jobs=(EARLIER,) if job == OWN else ())
        lineage = lineage_of(summary, commits)
        is_newest = all((job, number) > (saved.job, saved.number) for saved in history)
        assert (lineage is not None) == is_newest
        if lineage:
            assert lineage.head == len(history)
            assert set(lineage.abandoned) == {seq for seq in commits if saved_as(commits[seq]).job != job}
            history.append(summary.attempt)
            newest = commit(job, number, rescued=True, written_by=STAND_IN if is_renamed else None)
            commits = ({} if prunes else commits) | {len(history): newest}
