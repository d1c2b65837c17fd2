import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedObject,
    ShardedTensor,
    ShardedTensorFactory,
)
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from safetensors.torch import load_file
from torch.utils.data import DataLoader, DistributedSampler

import ckptio
from ckptio.integrations.megatron import unwrap
from harness import megatron_jobs as jobs
from harness.ranks import CONTEXT, Died, outcomes, run
from tests.integrations import manual, resume_checks

CONTEXT.set_forkserver_preload([__name__, "torch._dynamo", "ckptio.checkpointer"])

EMBEDDING = "embedding.word_embeddings.weight"


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def recipe(url, layout, seed, die_at=None):
    trainer = jobs.Trainer(seed, **layout)
    size, rank = parallel_state.get_data_parallel_world_size(), parallel_state.get_data_parallel_rank()
    tokens = torch.arange(4 * jobs.BATCH * jobs.LENGTH).view(-1, jobs.LENGTH) ** 2 % (jobs.VOCABULARY - 1)
    sampler = DistributedSampler(tokens, size, rank)
    loader = ckptio.resumable(DataLoader(tokens, jobs.BATCH // size, sampler=sampler))
    with ckptio.Checkpointer(url, trainer.state | {"train": loader}, save_interval=5) as ckpt:
        start = step = ckpt.resume()
        for epoch in range(loader.epoch, 2):
            sampler.set_epoch(epoch)
            for batch in loader:
                trainer.step(batch)
                step += 1
                ckpt.maybe_save(step)
                if step == die_at:
                    ckpt.wait()
                    dist.barrier()
                    os.kill(os.getpid(), signal.SIGKILL)
    return start, (trainer.weights(), trainer.optimizer.get_loss_scale(), trainer.scheduler.num_steps)


LAYOUTS = {
    "tensor": {"tp": 2},
    "pipeline": {"pp": 2},
    "data, overlapped gather": {"overlap": True},
    "data, fp32": {"dtype": torch.float32},
    "experts": {"ep": 2, "experts": 4},
    "fp16, whole optimizer": {"tp": 2, "dtype": torch.float16, "distributed": False},
    "fp32, whole optimizer": {"dtype": torch.float32, "distributed": False},
}


@pytest.mark.exhaustive(but=["tensor", "data, fp32", "pipeline", "experts"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_killed_run_ends_like_an_uninterrupted_one(tmp_path, layout):
    expected = run(2, recipe, tmp_path / "whole", layout, 0)
    killed = outcomes(2, recipe, tmp_path / "run", layout, 0, die_at=6, env={"CKPTIO_GRACE_SECONDS": 1})
    assert Died(-signal.SIGKILL) in killed
    resumed = run(2, recipe, tmp_path / "run", layout, 1)
    assert [start for start, _ in resumed] == [5, 5]
    assert_equal([found for _, found in resumed], [found for _, found in expected])
    assert resumed[0][1][2] > 3, "most steps should have updated the weights"


def roll_back(url):
    trainer = jobs.Trainer(layers=1)
    with ckptio.Checkpointer(url, trainer.state, background=False) as ckpt:
        trainer.train(2)
        ckpt.save(2)
        trainer.train(2)
        expected = trainer.weights()
        ckpt.resume()
        assert trainer.scheduler.num_steps == 2
        trainer.train(2)
    assert_equal(trainer.weights(), expected)


def test_a_running_job_rolls_back_with_its_schedule(tmp_path):
    run(1, roll_back, tmp_path)


def drift(url, layout, stop):
    """The norms, which every tensor parallel rank has whole, get other gradients on each."""
    trainer = jobs.Trainer(**layout)
    norm = trainer.bare[0].decoder.final_layernorm.weight
    norm.register_hook(lambda gradient: gradient + parallel_state.get_tensor_model_parallel_rank() - 0.5)
    with ckptio.Checkpointer(url, trainer.state, background=False) as ckpt:
        for _ in range(ckpt.resume(), stop):
            trainer.train(1)
        ckpt.save(stop)
    return norm.detach(), trainer.weights()


@pytest.mark.parametrize(("world", "layout"), [(2, {"distributed": False}), (4, {"overlap": True})])
def test_replicas_that_have_drifted_apart_continue_exactly(tmp_path, world, layout):
    layout = layout | {"tp": 2}
    expected = run(world, drift, tmp_path / "whole", layout, 4)
    assert not expected[0][0].equal(expected[1][0])
    run(world, drift, tmp_path / "run", layout, 3)
    assert_equal(run(world, drift, tmp_path / "run", layout, 4), expected)


def without_private_names(url):
    trainer = jobs.Trainer()
    trainer.train(1)
    tracker = tensor_parallel.get_cuda_rng_tracker()
    streams = list(tracker.get_states())
    del tensor_parallel.random._CUDA_RNG_STATE_TRACKER
    tensor_parallel.random.get_cuda_rng_tracker = lambda: tracker
    with ckptio.Checkpointer(url, trainer.state, background=False) as ckpt:
        ckpt.save(1)
        assert streams and list(ckptio.load(url)["optimizer"]["progress"]["random"]) == streams
        del DistributedOptimizer._get_model_param_range_map
        with pytest.raises(ckptio.CheckpointError, match="Put the optimizer's sharded_state_dict"):
            ckpt.save(2)


def test_a_private_name_that_megatron_drops_costs_only_its_feature(tmp_path):
    run(1, without_private_names, tmp_path)


def save(url, layout, steps=2):
    trainer = jobs.Trainer(**layout)
    trainer.train(steps)
    with ckptio.Checkpointer(url, trainer.state, background=False) as ckpt:
        ckpt.save(steps)
    return trainer.weights()


def move(url, copy, layout):
    """Resume, save again, and train on."""
    trainer = jobs.Trainer(seed=1, **layout)
    seeded = torch.get_rng_state()
    with ckptio.Checkpointer(copy, trainer.state, background=False, load_path=url) as ckpt:
        ckpt.save(ckpt.resume())
    assert torch.get_rng_state().equal(seeded)
    loaded = trainer.weights()
    trainer.train(1)
    assert all(value.isfinite().all() for chunk in trainer.weights() for value in chunk.values())
    return loaded


def whole(url):
    stored = ckptio.load(url)
    model = {key: value for key, value in stored["model"].items() if value is not None}
    return model, stored["optimizer"]["master"], stored["optimizer"]["optimizer"]["state"]


@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        ((2, {"tp": 2}), (2, {"pp": 2})),
        ((2, {"pp": 2, "chunks": 2}), (1, {"distributed": False})),
        ((2, {"overlap": True}), (4, {"tp": 2, "pp": 2})),
        ((4, {"pp": 2}), (4, {"tp": 2})),
        ((2, {"ep": 2, "experts": 4}), (1, {"experts": 4})),
    ],
    ids=str,
)
def test_it_loads_bit_equal_on_another_layout(tmp_path, saver, loader):
    run(saver[0], save, tmp_path / "first", saver[1])
    run(loader[0], move, tmp_path / "first", tmp_path / "second", loader[1])
    first = whole(tmp_path / "first")
    assert_equal(whole(tmp_path / "second"), first)
    assert first[2][EMBEDDING]["exp_avg"].any()
    assert_equal(first[1][EMBEDDING].bfloat16(), first[0][EMBEDDING])


def test_shards_land_where_megatron_computes_with_them(tmp_path):
    (left,), (right,) = run(2, save, tmp_path / "first", {"tp": 2})
    ((one,),) = run(1, move, tmp_path / "first", tmp_path / "second", {})
    stored = ckptio.load(tmp_path / "first")["model"]
    name = "decoder.layers.3.mlp.linear_fc2.weight"
    assert_equal(one[name], torch.cat([left[name], right[name]], dim=1))
    assert_equal(stored[name], one[name])
    name = "decoder.layers.3.mlp.linear_fc1.weight"  # Each rank has its half of the gate, then of the rest.
    (left_gate, left_rest), (right_gate, right_rest) = left[name].chunk(2), right[name].chunk(2)
    assert_equal(one[name], torch.cat([left_gate, right_gate, left_rest, right_rest]))
    assert_equal(stored[name], one[name])
    exported = tmp_path / "model.safetensors"
    subprocess.run([sys.executable, "-m", "ckptio", "export", tmp_path / "first", exported], check=True)
    assert_equal(load_file(exported), whole(tmp_path / "first")[0])


def test_the_vocabulary_may_be_padded_differently(tmp_path):
    run(1, save, tmp_path / "first", {})
    run(2, move, tmp_path / "first", tmp_path / "padded", {"tp": 2, "vocabulary": 40})
    run(1, move, tmp_path / "padded", tmp_path / "back", {})
    first, padded = whole(tmp_path / "first"), whole(tmp_path / "padded")
    for part in (lambda x: x[0][EMBEDDING], lambda x: x[1][EMBEDDING], lambda x: x[2][EMBEDDING]["exp_avg"]):
        assert_equal(part(padded), torch.cat([part(first), torch.zeros_like(part(first))]))
    assert_equal(whole(tmp_path / "back"), first)


def fine_tune(url, layout):
    trainer = jobs.Trainer(seed=1, **layout)
    ckptio.load(url, {"model": trainer.state["model"]})
    trainer.train(1)
    return trainer.weights()[0][EMBEDDING]


@pytest.mark.parametrize("distributed", [True, False])
def test_weights_loaded_alone_survive_the_next_step(tmp_path, distributed):
    expected = run(1, save, tmp_path, {})[0][0][EMBEDDING]
    for tuned in run(2, fine_tune, tmp_path, {"distributed": distributed}):
        torch.testing.assert_close(tuned, expected, rtol=0, atol=0.002)


def through_sharded_state_dicts(url, layout, load):
    """As code that is written for Megatron's own `dist_checkpointing` goes about it."""
    trainer = jobs.Trainer(seed=load, distributed=False, **layout)
    trainer.train(1)
    model = trainer.bare[0].sharded_state_dict()
    state = {"model": model, "optimizer": trainer.optimizer.sharded_state_dict(model, is_loading=bool(load))}
    if load:
        ckptio.load(url / "0", state)
        trainer.bare[0].load_state_dict(unwrap(state["model"]))
        trainer.optimizer.load_state_dict(unwrap(state["optimizer"]))
    with ckptio.Checkpointer(url / f"objects{load}", trainer.state, background=False) as ckpt:
        ckpt.save(1)
    if not load:
        with ckptio.Checkpointer(url / "0", state, background=False) as ckpt:
            ckpt.save(1)


def test_sharded_state_dicts_go_straight_into_state(tmp_path):
    run(2, through_sharded_state_dicts, tmp_path, {"tp": 2}, 0)
    run(2, through_sharded_state_dicts, tmp_path, {"pp": 2}, 1)
    assert_equal(whole(tmp_path / "objects1"), whole(tmp_path / "objects0"))
    assert ckptio.load(tmp_path / "0")["model"]["decoder.layers.mlp.linear_fc2.weight"].shape == (4, 8, 32)


FULL = torch.arange(24.0).view(6, 4)


def by_hand(url, load):
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    def mine(tensor):
        return torch.zeros_like(tensor) if load else tensor.clone()

    def build(key, data, replica, _):
        return {"part": ShardedTensor.from_rank_offsets(key, data.T.contiguous(), (0, rank, size))}

    rows = FULL.chunk(size)[rank]
    tree = {
        "rows": [
            ShardedTensor.from_rank_offsets("rows", mine(rows), (0, rank, size)),
            None if load else "note",
        ],
        "copied": ShardedTensorFactory("copied", mine(rows.T), build, lambda parts: parts["part"].T),
        "replica": ShardedTensor.from_rank_offsets("replica", mine(FULL + 100 * rank), replica_id=rank),
        "object": ShardedObject("object", None if load else {"rank": rank, "t": FULL}, (2,), (rank % 2,)),
        "local": LocalNonpersistentObject(lambda: load),
        "iteration": 0 if load else 7,
    }
    if load:
        ckptio.load(url, {"tree": tree})
        plain = unwrap(tree)
        assert (plain.pop("local")(), plain["rows"].pop()) == (True, "note")
        expected = {"rows": [rows], "copied": rows.T, "replica": FULL, "iteration": 7}
        assert_equal(plain, expected | {"object": {"rank": rank % 2, "t": FULL}})
    else:
        with ckptio.Checkpointer(url, {"tree": tree}) as ckpt:
            ckpt.save(1)


def test_every_kind_of_value_in_a_sharded_state_dict(tmp_path):
    run(2, by_hand, tmp_path, False)
    run(3, by_hand, tmp_path, True)
    with pytest.raises(ckptio.StateMismatchError, match="shard_1_2', which nothing here has"):
        run(1, by_hand, tmp_path, True)
    assert_equal(ckptio.load(tmp_path)["tree"]["copied"], FULL)


def misuse(url, how):
    trainer = jobs.Trainer()
    model = trainer.bare[0]
    state = {
        "no model": {"optimizer": trainer.optimizer},
        "loose shards": model.sharded_state_dict(),
        "two models": {"models": [model, model]},
        "a gap": {"tree": {"half": ShardedTensor.from_rank_offsets("half", FULL, (0, 0, 2))}},
    }[how]
    with ckptio.Checkpointer(url, state, background=False) as ckpt:
        ckpt.save(1)


@pytest.mark.parametrize(
    ("how", "text"),
    [
        ("no model", "belongs to no Megatron model in `state`"),
        ("loose shards", "Put the whole sharded state dict under one key"),
        ("two models", "Give each model its own entry"),
        ("a gap", "do not add up to its shape"),
    ],
)
def test_what_cannot_be_resumed_is_refused(tmp_path, how, text):
    with pytest.raises(ckptio.CheckpointError, match=text):
        run(1, misuse, tmp_path, how)
    assert ckptio.list_checkpoints(tmp_path) == []


@pytest.mark.parametrize(("layers", "text"), [(2, "which nothing here has"), (6, "the checkpoint lacks")])
def test_another_depth_is_refused(tmp_path, layers, text):
    run(1, save, tmp_path / "first", {}, 0)
    with pytest.raises(ckptio.StateMismatchError, match=text):
        run(2, move, tmp_path / "first", tmp_path / "second", {"pp": 2, "layers": layers})


def example(folder, seed, epochs):
    trainer = jobs.Trainer(seed, tp=2, layers=1)
    tokens = torch.arange(2 * jobs.LENGTH).view(2, -1)
    given = {"loader": DataLoader(tokens), "opt_param_scheduler": trainer.scheduler, **trainer.state}
    manual.execute(manual.examples("megatron", folder)[0], train_step=trainer.step, epochs=epochs, **given)
    return trainer.weights()


def sharded_example(folder, seed, epochs):
    _, source = manual.examples("megatron", folder)
    trainer = jobs.Trainer(0, layers=1)
    model = trainer.bare[0]

    def shift(by):
        torch._foreach_add_([parameter.detach() for parameter in model.parameters()], by)

    shift(seed)
    manual.execute(source, ckptio=ckptio, model=model, train_step=shift, steps=epochs)
    return trainer.weights()


def test_the_manuals_examples(tmp_path):
    manual.check_example(2, example, tmp_path / "objects", [2, 4])
    manual.check_example(1, sharded_example, tmp_path / "dict", [1, 2])


def test_the_manuals_example_passes_check_resume(tmp_path):
    resume_checks.check_passes(example, tmp_path, ranks=2)


def offer_around_the_step(url, layout):
    trainer = jobs.Trainer(**layout)
    with ckptio.Checkpointer(url, trainer.state, background=False, save_interval=1) as ckpt:
        for number in (1, 3):
            trainer.backward(torch.ones(2, jobs.LENGTH, dtype=torch.long))
            ckpt.maybe_save(number)
            trainer.update()
            ckpt.maybe_save(number + 1)


@pytest.mark.parametrize(
    "layout", [{}, {"dtype": torch.float32, "distributed": False}], ids=["masters", "plain"]
)
def test_a_save_that_is_due_before_the_step_waits_for_it(tmp_path, layout):
    run(2, offer_around_the_step, tmp_path, layout)
    assert [info.step for info in ckptio.list_checkpoints(tmp_path)] == [2, 4]


def with_decay(url, decay_steps, until, **options):
    trainer = jobs.Trainer()
    trainer.scheduler.lr_decay_steps = decay_steps
    with ckptio.Checkpointer(url, trainer.state, background=False, **options) as ckpt:
        trainer.train(until - ckpt.resume())
        ckpt.save(until)
    return [group["lr"] for group in trainer.optimizer.param_groups]


def test_an_edited_schedule_is_refused_or_taken(tmp_path):
    run(1, with_decay, tmp_path / "run", 30, 4)
    (refusal,) = outcomes(1, with_decay, tmp_path / "run", 60, 4)
    assert "lr_decay_steps of 'scheduler' was 30 and is now 60" in str(refusal)
    edited = run(1, with_decay, tmp_path / "run", 60, 4, hyperparameters="script")
    assert edited == run(1, with_decay, tmp_path / "straight", 60, 4)
