"""`incremental: true`."""

import shutil

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import ckptio
from ckptio.backends.posix import PosixBackend
from ckptio.store import commit as committing
from ckptio.store.write import incremental
from harness import nodes
from harness.ranks import Died, outcomes, run
from tests.store import runs
from tests.store.faults.forgery import Forgery
from tests.store.runs import files, opened, problems, save, size_on_disk, weights, written
from tests.support.training import assert_same, die, flip, gather

FROZEN, TUNED = 400_000, 4000


def job(url, state, **options):
    return runs.job(url, state, incremental=True, **options)


def state_at(step):
    return {"frozen": weights(0, FROZEN // 4), "tuned": weights(step + 1, TUNED // 4)}


def advance(checkpointer, step):
    checkpointer.state.update(state_at(step))
    return save(checkpointer, step)


def shared_file(url):
    return url / max(files(opened(url)), key=lambda file: file.size).path


class Lora(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.base = nn.Linear(width, width).requires_grad_(False)
        self.down, self.up = nn.Linear(width, 1, bias=False), nn.Linear(1, width, bias=False)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x))).tanh()


def _fine_tune(url, layout, die_after=None):
    torch.manual_seed(0)
    model = nn.Sequential(*(Lora(384) for _ in range(8)))
    model = DDP(model) if layout == "ddp" else fully_shard(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], foreach=False)
    state = {"model": model, "optimizer": optimizer}
    with job(url, state, background=bool(die_after)) as checkpointer:
        for step in range(checkpointer.resume() + 1, 5):
            optimizer.zero_grad()
            model(weights(step * 2 + dist.get_rank(), 4, 384)).square().mean().backward()
            optimizer.step()
            checkpointer.save(step).result()
            if step == die_after:
                die()
    return gather(state)


@pytest.mark.exhaustive(but=["fsdp2"])
@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_a_lora_fine_tune_writes_under_a_twentieth_also_after_a_kill(url, tmp_path, layout):
    assert all(isinstance(outcome, Died) for outcome in outcomes(2, _fine_tune, url, layout, die_after=2))
    assert_same(run(2, _fine_tune, url, layout), run(2, _fine_tune, tmp_path / "straight", layout))
    first, *later = map(size_on_disk, sorted(url.glob("step-*")))
    assert len(later) == 3 and max(later) < first / 20
    assert problems(url) == []


def test_the_content_decides(url):
    state = {"a": weights(0, 1000), "b": weights(1, 100), "c": weights(2, 10)}
    with job(url, state) as checkpointer:
        save(checkpointer, 1)
        state["b"].add_(0)
        state["a"] = state["a"].clone()
        assert written(save(checkpointer, 2)) == 0
        state["b"].numpy().view("uint32")[77] ^= 1  # No version counter sees this.
        assert written(save(checkpointer, 3)) == 400
        # The CRC-32C polynomial, which leaves any CRC-32C as it was.
        state["c"].view(torch.uint8)[3:8] ^= torch.tensor([0xF1, 0x76, 0xEC, 0x05, 0x01], dtype=torch.uint8)
        assert written(save(checkpointer, 4)) == 40
    assert_same(ckptio.load(url), state)


def test_equal_tensors_stay_apart_and_tied_ones_stay_tied(url):
    tied = weights(0, 500)
    state = {
        "a": tied,
        "b": tied,
        "zeros": torch.zeros(500),
        "more": weights(1, 500),
        "big": weights(2, 5000),
    }
    with job(url, state) as checkpointer:
        save(checkpointer, 1)
        state["more"].zero_()
        state["ema"] = tied.clone()
        assert written(save(checkpointer, 2)) == 4000
        assert written(save(checkpointer, 3)) == 0
    loaded = ckptio.load(url)
    assert_same(loaded, state)
    assert loaded["a"] is loaded["b"] and len({id(tensor) for tensor in loaded.values()}) == 5


@pytest.mark.parametrize("shape", [(300, 100), (1, 3, 10_000), (30_000,)])
def test_a_large_tensor_is_rewritten_only_where_it_changed(url, monkeypatch, shape):
    monkeypatch.setattr(incremental, "FILE_SIZE", 10_000)
    state = {"table": weights(0, *shape), "strided": weights(1, 100, 300).t()}
    with job(url, state) as checkpointer:
        save(checkpointer, 1)
        state["table"].view(-1)[12_345] = 1
        assert 0 < written(save(checkpointer, 2)) <= 10_000
    assert_same(ckptio.load(url), state)


def test_a_few_small_pieces_keep_no_large_file_alive(url):
    state = state_at(0)
    with job(url, state, keep_last=1) as checkpointer:
        for step in range(1, 5):
            state["frozen"] += 1
            commit = save(checkpointer, step)
        assert written(commit) == FROZEN, "the small tensor has moved to a file of its own"
    assert size_on_disk(url, "*.data") == FROZEN + TUNED
    assert_same(ckptio.load(url), state)


def test_a_state_that_keeps_growing_needs_few_attempts(url):
    state = {"log": []}
    with job(url, state, keep_last=1) as checkpointer:
        for step in range(25):
            state["log"].append(weights(step, 10))
            assert len(save(checkpointer, step).needs) <= 16
    assert_same(ckptio.load(url), state)


def test_pruning_gc_and_cp_keep_every_shared_byte(url, tmp_path, cli):
    with job(url, state_at(0), keep_last=2, compression="zstd") as checkpointer:
        commits = [advance(checkpointer, step) for step in range(1, 6)]
    assert commits[-1].needs == [commits[0].attempt]
    listed = cli("ls", url, "--json").json
    assert [(row["step"], row["written"] <= TUNED) for row in listed] == [(4, True), (5, True)]
    cli("gc", url, "--keep-last", 1, "--yes")
    cli("cp", url, tmp_path / "copy")
    shutil.rmtree(url)
    cli("verify", tmp_path / "copy")
    with job(tmp_path / "copy", state_at(0), compression="zstd") as checkpointer:
        assert checkpointer.resume() == 5
        assert_same(checkpointer.state, state_at(5))
        assert written(advance(checkpointer, 6)) <= TUNED


def test_saves_in_flight_keep_their_base_under_keep_last_1(url):
    state = {"a": weights(0, 50_000), "b": weights(1, 50_000)}
    with job(url, state, background=True, memory_interval=1, keep_last=1) as checkpointer:
        for step in range(1, 13):
            state["a"] = weights(10 + step % 2, 50_000)  # Equal to the last but one, which is being pruned.
            state["b"] = weights(20 + step // 3, 60_000)
            checkpointer.save(step)
    assert [info.step for info in ckptio.list_checkpoints(url)] == [12]
    assert_same(ckptio.load(url), state)


def test_after_a_rollback_it_builds_on_the_step_it_went_back_to(url):
    with job(url, state_at(0)) as checkpointer:
        first = advance(checkpointer, 1)
        checkpointer.state["frozen"] += 1
        save(checkpointer, 2)
        assert checkpointer.resume(1) == 1
        commit = advance(checkpointer, 2)
    assert (commit.needs, written(commit)) == ([first.attempt], TUNED)
    assert_same(ckptio.load(url), state_at(2))


def test_after_a_fallback_it_builds_on_the_valid_step(url):
    with job(url, state_at(0)) as checkpointer:
        first, second = advance(checkpointer, 1), advance(checkpointer, 2)
    flip(next((url / second.attempt).glob("*.data")))
    with job(url, state_at(9)) as checkpointer:
        assert checkpointer.resume() == 1
        commit = advance(checkpointer, 2)
    assert (commit.needs, written(commit)) == ([first.attempt], TUNED)
    assert_same(ckptio.load(url), state_at(2))


def test_the_options_may_change_between_jobs(url):
    sizes = []
    for step, options in enumerate([{}, {"incremental": True}, runs.OPTIONS["incremental+zstd"], {}], 1):
        with runs.job(url, state_at(0), **options) as checkpointer:
            checkpointer.resume()
            sizes.append(written(commit := advance(checkpointer, step)))
        assert_same(ckptio.load(url), state_at(step))
    assert [size > FROZEN for size in sizes] == [True, True, False, True]
    assert commit.needs == []


@pytest.mark.parametrize("background", [False, True])
def test_a_damaged_shared_file_is_written_anew_and_reported(url, caplog, background):
    with job(url, state_at(0), background=background) as checkpointer:
        advance(checkpointer, 1)
        advance(checkpointer, 2)
        flip(damaged := shared_file(url))
        assert advance(checkpointer, 3).needs == []
        assert written(advance(checkpointer, 4)) == TUNED
    assert str(damaged.relative_to(url)) in caplog.text
    assert problems(url, 2) and not problems(url, 3)
    assert_same(ckptio.load(url), state_at(4))


@pytest.fixture
def many_files(monkeypatch):
    """A state of 16 frozen files, of which a save reads back two."""
    monkeypatch.setattr(incremental, "FILE_SIZE", FROZEN // 16)
    monkeypatch.setattr(incremental, "REREAD_AT_LEAST", 1)


def test_each_save_reads_back_an_eighth_and_eight_read_all(url, many_files, monkeypatch):
    read, real = [], PosixBackend.open
    monkeypatch.setattr(PosixBackend, "open", lambda *args: read.append(args[1]) or real(*args))
    with job(url, state_at(0)) as checkpointer:
        advance(checkpointer, 0)
        for step in range(1, 18):
            advance(checkpointer, step)
            assert len(read) == 2 * step
            assert len(set(read[-16:])) == min(len(read), 16)


def test_a_deleted_file_is_noticed_by_the_very_next_save(url, many_files):
    with job(url, state_at(0)) as checkpointer:
        first = advance(checkpointer, 1)
        (url / files(opened(url))[9].path).unlink()
        assert written(advance(checkpointer, 2)) == FROZEN // 16 + TUNED
        shutil.rmtree(url / first.attempt)
        advance(checkpointer, 3)
        assert problems(url) == []
        flip(next((url / opened(url).commit.attempt).glob("node-*")))
        assert advance(checkpointer, 4).needs == []
    assert_same(ckptio.load(url), state_at(4))


def test_a_base_that_is_deleted_during_the_save_fails_it(url, monkeypatch):
    complete = committing.complete
    with job(url, state_at(0)) as checkpointer:
        advance(checkpointer, 1)
        with (
            monkeypatch.context() as patch,
            pytest.raises(ckptio.CorruptError, match="deleted during the save"),
        ):
            patch.setattr(committing, "complete", lambda *args: shared_file(url).unlink() or complete(*args))
            advance(checkpointer, 2)
        advance(checkpointer, 3)
    assert [info.step for info in ckptio.list_checkpoints(url)] == [1, 3]
    assert_same(ckptio.load(url), state_at(3))


def _save_twice_and_die(url):
    incremental.FILE_SIZE = FROZEN // 16
    with job(url, state_at(0), background=True) as checkpointer:
        advance(checkpointer, 1)
        advance(checkpointer, 2)
        die()


def test_a_restart_from_memory_survives_a_damaged_shared_file_and_heals_the_run(url, many_files):
    outcomes(1, _save_twice_and_die, url)
    flip(url / files(opened(url))[13].path)
    with job(url, {name: torch.zeros_like(tensor) for name, tensor in state_at(0).items()}) as checkpointer:
        assert (checkpointer.resume(), checkpointer.resumed.source) == (2, "memory")
        assert_same(checkpointer.state, state_at(2))
        assert written(advance(checkpointer, 3)) == FROZEN // 16 + TUNED
    assert problems(url) == []


def _goes_back_to_damaged_memory(url):
    state = {"w": torch.ones(100, dtype=torch.uint8)}
    with ckptio.Checkpointer(url, state, incremental=True) as checkpointer:
        checkpointer.save(1).result()
        assert (checkpointer.resume(), checkpointer.resumed.source) == (1, "memory")
        nodes.flip_in_buffers(psutil.Process(), nodes.STAGING)
        assert (checkpointer.resume(), checkpointer.resumed.source) == (1, "storage")
    assert state["w"].eq(1).all()


def test_an_incremental_save_in_memory_is_checked_too(url):
    run(1, _goes_back_to_damaged_memory, url)


@pytest.mark.parametrize(
    "change",
    [
        {"digest": ["0" * 32]},
        {"digest": ["../x", "0" * 32]},
        {"offset": [1 << 62] * 2},
        {"offset": [403_999] * 2},
    ],
)
def test_a_base_with_senseless_pieces_is_neither_loaded_nor_built_on(url, change):
    with job(url, state_at(0)) as checkpointer:
        advance(checkpointer, 1)
        forgery = Forgery(url, 1)
        forgery.manifest["sections"][0]["pieces"].update(change)
        forgery.seal()
        with pytest.raises(ckptio.CorruptError, match="malformed"):
            ckptio.load(url)
        assert advance(checkpointer, 2).needs == []
    assert_same(ckptio.load(url), state_at(2))


def _resume_and_save(url):
    with job(url, state_at(0)) as checkpointer:
        step = checkpointer.resume()
        assert_same(checkpointer.state, state_at(step))
        advance(checkpointer, step + 1)
        advance(checkpointer, step + 2)


def test_it_goes_on_when_the_number_of_ranks_changes(url):
    for world in (1, 2, 1):
        run(world, _resume_and_save, url)
        assert written(opened(url).commit) == TUNED
    assert_same(ckptio.load(url), state_at(6))
