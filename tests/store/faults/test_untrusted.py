"""Stored metadata is input: whatever it says, only a `CheckpointError` comes out, and nothing outside is touched."""

import copy
import json
import os
import random
import shutil
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from datetime import date, timedelta

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptio
from ckptio.format import names, records, values
from ckptio.retention.planner import apply_cleanup, plan_cleanup
from ckptio.retention.policy import Policy
from ckptio.state.rng import generators
from ckptio.store.run import Run
from tests.store.faults.forgery import Forgery, encoded, sealed
from tests.store.faults.runs import assert_state, attempt_of, contents, train

quick = settings(derandomize=True, database=None, deadline=None, max_examples=200)
TAGS = [
    *("list", "tuple", "set", "frozenset", "deque", "dict", "ordered", "counter", "defaultdict", "int", "float"),
    *("complex", "range", "bytes", "bytearray", "str", "path", "datetime", "date", "timedelta", "scalar", "array"),
    *("tensor", "buffer", "cuda", "ndarray", "torch"),
]  # fmt: skip
ODD = [
    *(None, True, -1, 0, 1, 2, 7, 1 << 31, 1 << 40, (1 << 63) - 1, 1 << 64, 0.5, 1e308, "", "x", "..", "/", "\0"),
    *("nan", "O", "bfloat16", "bool", "module", "optimizer", "loader", "object", "value", [], {}, [[]], [0], [-1]),
    *([1 << 40, 1 << 15], {"x": 1}, *([tag] for tag in TAGS), *TAGS),
]  # fmt: skip


@pytest.fixture
def forgery(folder):
    train(folder, 1, 2)
    return Forgery(folder, 2)


def assert_refused(folder, complaint):
    with pytest.raises(ckptio.CorruptError, match=complaint):
        ckptio.load(folder, step=2)
    assert_state(ckptio.load(folder), 1)


@pytest.mark.parametrize(
    "path",
    [
        "../secret",
        "{outside}",
        "{own}/../../secret",
        "{own}//x",
        "{own}/..\\x",
        "{own}/\0",
        "{own}",
        "{other}/x",
    ],
)
def test_no_path_leaves_its_attempt(folder, forgery, path):
    (secret := folder.parent / "secret").write_text("secret")
    forgery.files[0]["path"] = path.format(
        outside=secret, own=forgery.attempt.name, other=attempt_of(folder, 1).name
    )
    forgery.seal()
    assert_refused(folder, "foreign path")
    train(folder, 3, keep_last=1)
    assert secret.read_text() == "secret"


@pytest.mark.parametrize(
    "change", [{"attempt": ".."}, {"attempt": "/etc"}, {"needs": ["../other"]}, {"attempt": "commits"}]
)
def test_a_commit_names_only_attempts(folder, forgery, change):
    forgery.seal(lambda commit: commit | change)
    assert_refused(folder, "no attempt")


def test_a_commit_under_another_number_is_refused(folder, forgery):
    shutil.copy(folder / names.commit_path(1), folder / names.commit_path(2))
    assert_refused(folder, "belongs under the number 1")


@pytest.mark.parametrize("file", ["commit", "index", "manifest"])
def test_a_file_beyond_its_limit_is_refused(folder, forgery, file):
    paths = {"commit": folder / names.commit_path(2), "index": forgery.attempt / "index.json"}
    os.truncate(paths.get(file) or next(forgery.attempt.glob("node-*")), 1 << 40)
    assert_refused(folder, "larger than the limit")


@pytest.mark.parametrize("depth", [values.MAX_DEPTH + 5, 100_000])
def test_deep_nesting_is_refused(folder, forgery, depth):
    forgery.manifest["sections"][0]["values"]["plain"] = "HERE"
    forgery.manifest = encoded(forgery.manifest).replace(b'"HERE"', b'["list",' * depth + b"0" + b"]" * depth)
    forgery.seal()
    assert_refused(folder, "malformed")


@pytest.mark.parametrize("shape", [[1 << 40], [1 << 62, 1 << 62], [-1], [1] * 65])
def test_a_shape_that_the_files_cannot_fill_allocates_nothing(folder, forgery, shape):
    for (layout,) in forgery.index["tensors"]["layouts"]:
        layout.update(shape=shape, shards=[[0, [[0] * len(shape), shape]]])
    regions = forgery.manifest["sections"][0]["pieces"]["regions"]
    regions[:] = [[[0] * len(shape), shape]] * len(regions)
    forgery.seal()
    assert_refused(folder, "impossible shape|malformed piece")


@pytest.mark.parametrize("file", ["commit", "index", "data"])
@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: os.symlink("/dev/zero", path)])
def test_something_else_in_a_files_place_is_an_error_at_once(folder, forgery, file, make):
    paths = {"commit": folder / names.commit_path(2), "index": forgery.attempt / "index.json"}
    path = paths.get(file) or forgery.attempt / "rank-00000-0000.data"
    path.unlink()
    make(path)
    with pytest.raises(ckptio.CheckpointError) as caught:
        ckptio.load(folder, step=2, timeout=20)
    assert "no progress" not in str(caught.value)


def test_a_newer_format_stops_loads_and_retention(folder, forgery):
    forgery.seal(lambda commit: {"format": records.VERSION + 1})
    before = contents(folder)
    for call in (ckptio.load, train, lambda url: plan_cleanup(Run(url), Policy(last=1))):
        with pytest.raises(ckptio.CheckpointError, match="Upgrade ckptio"):
            call(folder)
    assert contents(folder) == before


def test_every_flipped_bit_and_every_cut_of_a_commit_is_found(folder, forgery):
    data = (folder / names.commit_path(2)).read_bytes()
    assert records.parse_commit(data, 2).step == 2
    flipped = [
        data[:offset] + bytes([data[offset] ^ 1 << bit]) + data[offset + 1 :]
        for offset in range(len(data))
        for bit in range(8)
    ]
    for damaged in (*flipped, *(data[:offset] for offset in range(len(data))), data + b"\n"):
        with pytest.raises(ckptio.CorruptError):
            records.parse_commit(damaged, 2)


trees = st.recursive(
    st.sampled_from(ODD) | st.integers() | st.text(max_size=5),
    lambda inner: (
        st.dictionaries(st.text(max_size=3), inner, max_size=3)
        | st.builds(lambda tag, rest: [tag, *rest], st.sampled_from(TAGS), st.lists(inner, max_size=4))
        | st.lists(inner, max_size=3)
    ),
    max_leaves=8,
)


@quick
@given(trees)
def test_any_tree_decodes_or_is_corrupt(tree):
    with suppress(ckptio.CorruptError):
        values.Decoder(lambda name, tag: None).decode(tree, "entry")


@quick
@given(st.binary(max_size=50) | trees.map(encoded))
def test_no_sealed_junk_is_a_commit(record):
    with pytest.raises(ckptio.CorruptError):
        records.parse_commit(sealed(record), 1)


@quick
@given(st.lists(st.sampled_from(["..", ".", "/", "\\", "a", "\0", " "]), max_size=8).map("".join))
def test_a_path_that_is_let_through_stays_inside(path):
    if names.stays_inside(path):
        assert os.path.normpath(os.path.join("/run/attempt", path)) == f"/run/attempt/{path}"


def rich_state(trained):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    loader = ckptio.resumable(torch.utils.data.DataLoader(torch.ones(8, 3), batch_size=2, shuffle=True))
    if trained:
        model(next(iter(loader))).sum().backward()
        optimizer.step()
    plain = {
        "numbers": [1 << 70, float("inf"), 1j, range(3), np.float32(1), b"x", date(2020, 1, 1), timedelta(1)],
        "boxes": [
            {1: (2,)},
            {3},
            deque([4], 5),
            OrderedDict(a=1),
            defaultdict(list),
            np.arange(3),
            np.array(["a"]),
        ],
        "torch": [
            torch.Size([1]),
            torch.int8,
            torch.device("cpu"),
            torch.eye(2).to_sparse(),
            torch.ones(2, 0),
        ],
    }
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "loader": loader,
        "plain": plain,
        "t": torch.ones(2),
    }


def places(tree):
    """Every container in a tree, with each of its keys."""
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def mutate(tree, rng):
    everywhere = list(places(tree))
    (parent, key), (donor, offset) = rng.choice(everywhere), rng.choice(everywhere)
    old, choice = parent[key], rng.random()
    if choice < 0.2:
        del parent[key]
    elif choice < 0.3 and isinstance(parent, list):
        parent.insert(key, copy.deepcopy(old))
    elif choice < 0.5 and type(old) is int:
        parent[key] += rng.choice([-1, 1])
    else:
        parent[key] = copy.deepcopy(donor[offset] if choice < 0.65 else rng.choice(ODD))
    return f"{key!r}: {json.dumps(old)[:60]} in {json.dumps(parent)[:200]}"


def resume(folder):
    with ckptio.Checkpointer(folder, rich_state(False), background=False) as checkpointer:
        checkpointer.resume()


def collect(folder):
    apply_cleanup(Run(folder), plan_cleanup(Run(folder), Policy(last=1)))


@pytest.fixture
def seeded():
    """The global generators' states are among what is fuzzed, and a resume leaves the fuzzed ones behind."""
    before = generators.get_globals()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    yield
    generators.set_globals(before)


@pytest.mark.exhaustive(but=["seeds0"])
@pytest.mark.parametrize("seeds", [range(120), pytest.param(range(120, 2000), marks=pytest.mark.slow)])
def test_fuzzed_records_load_or_raise_a_checkpoint_error(folder, tmp_path, seeded, seeds):
    with ckptio.Checkpointer(
        original := tmp_path / "original", rich_state(True), background=False
    ) as checkpointer:
        checkpointer.save(1)
    calls = [ckptio.list_checkpoints, ckptio.load, resume, collect]
    escaped, refused = [], 0
    for seed in seeds:
        rng = random.Random(seed)
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(original, folder)
        forgery, changes = Forgery(folder, 1), []
        section = forgery.manifest["sections"][0]
        entry = rng.choice([tree for tree in section["values"].values() if tree])
        target = rng.choice([None, forgery.index, section["pieces"], section["files"], entry, entry, entry])
        if target:
            changes.append(mutate(target, rng))
        forgery.seal(lambda commit: (target or changes.append(mutate(commit, rng)), commit)[1])  # noqa: B023
        for call in calls:
            try:
                call(folder)
            except ckptio.CheckpointError:
                refused += 1
            except Exception as error:
                escaped.append(f"seed {seed}, {call.__name__}: {error!r:.150} after {changes}")
    assert not escaped, "\n".join(escaped)
    assert refused > len(seeds) / 2


@pytest.mark.parametrize("position", [-1, 625, 1 << 30])
def test_a_position_outside_numpys_random_state_is_refused(seeded, position):
    state = generators.get_globals()["numpy"]
    with pytest.raises(ValueError, match="not the state of a NumPy"):
        generators.set_globals({"numpy": state | {"state": state["state"] | {"pos": position}}})
    assert generators.get_globals()["numpy"] == state


def test_a_position_before_a_numpy_generators_buffer_is_refused():
    generator = np.random.Generator(np.random.Philox(0))
    with pytest.raises(ValueError, match="not the state of a NumPy"):
        generators.set_state(generator, generators.get_state(generator) | {"buffer_pos": -1})
