"""What can be in `state` comes back as it was, and the rest is refused when it is saved."""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptio
from ckptio.format import records
from ckptio.format.values import Decoder, Encoder
from tests.support.training import assert_same, data_files

QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)} - QUANTIZED, key=str)


def save(url, state, **options):
    with ckptio.Checkpointer(url, state, **{"background": False, **options}) as checkpointer:
        checkpointer.save(1)


def random_bits(dtype, *shape):
    high = 2 if dtype == torch.bool else 256
    return torch.randint(high, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def raw(tensor):
    size = tensor.element_size()
    return (
        tensor
        if size == 16
        else tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[size])
    )


@pytest.mark.parametrize("background", [False, True])
def test_every_dtype_in_every_shape_of_tensor(url, background):
    def make():
        return {
            str(dtype): [
                random_bits(dtype, 3, 5),
                random_bits(dtype, 5, 3).t(),
                random_bits(dtype, 9)[1::2],
                random_bits(dtype, 1)[0],
                torch.empty(0, 4, dtype=dtype),
            ]
            for dtype in DTYPES
        }

    def plain(state):
        return {name: [raw(tensor) for tensor in tensors] for name, tensors in state.items()}

    saved, live = make(), make()
    before = [id(tensor) for tensors in live.values() for tensor in tensors]
    save(url, saved, background=background)
    ckptio.load(url, live)
    assert_same(plain(live), plain(saved))
    assert [id(tensor) for tensors in live.values() for tensor in tensors] == before
    whole = ckptio.load(url)
    assert_same(plain(whole), plain(saved))
    assert all(str(tensor.dtype) == name for name, tensors in whole.items() for tensor in tensors)


@pytest.mark.parametrize("background", [False, True])
def test_views_store_their_own_elements_only(url, background):
    base = torch.randn(1200, 1100)

    def views(base, number):
        return {
            "window": base[3:5, 7:9],
            "large": base.t(),
            "expanded": torch.tensor([number]).expand(4, 3),
            "conjugate": torch.complex(base[0, :3], base[1, :3]).conj(),
            "channels": (base[:2, :60].reshape(2, 3, 4, 5) + 0).to(memory_format=torch.channels_last),
        }

    saved = views(base, 1.5)
    save(url, saved, background=background)
    assert sum(file.stat().st_size for file in data_files(url)) == sum(view.nbytes for view in saved.values())
    assert_same(ckptio.load(url), saved)
    assert_same(ckptio.load(url, views(torch.zeros(1200, 1100), 0.0)), saved)


PLAIN = {
    "numbers": [0, -1, 2**63, -(2**200), 1.5, -0.0, 1e-320, float("inf"), float("nan"), 2 + 3j, True, None],
    "text": ["", "naïve ☃", "\0", "\udc80", b"\xff\x00", bytearray(b"a")],
    "containers": ((), [[]], {1, "a"}, frozenset([2]), deque([1], maxlen=3), range(1, 9, 2), ["tensor"]),
    "keys": {1: "int", "1": "str", "#1": "hash", (1, "a"): "tuple", None: 0, 1.5: 0, "a/b": {"": 1}},
    "mappings": [OrderedDict(b=1, a=2), Counter({3: 2}), defaultdict(list, a=[1])],
    "library": [Path("a/b"), date(2020, 1, 2), datetime(2020, 1, 2, tzinfo=UTC), timedelta(1, 2, 3)],
    "numpy": [
        np.float32(1.5),
        np.int64(3),
        np.bool_(True),
        np.float64(2),
        np.str_("a"),
        np.datetime64("2020"),
    ],
    "arrays": [
        np.arange(6).reshape(2, 3)[::-1].T,
        np.array(3.0),
        np.array(["a", "bc"]),
        np.arange(3, dtype=">i4"),
        np.zeros(2, [("a", "i2"), ("b", "f4", 2)]),
        np.empty((0, 2)),
    ],
    "torch": [torch.Size([1, 2]), torch.bfloat16, torch.device("cuda", 1)],
    "tensors by key": {
        1: torch.ones(1),
        "1": torch.zeros(1),
        "a/b": torch.ones(2),
        "a": {"b": torch.zeros(2)},
    },
    "odd/%#name": 1,
    7: torch.ones(3),
    "a/b": torch.ones(4),
}


def test_plain_data_keeps_its_types(url):
    save(url, PLAIN)
    assert_same(ckptio.load(url), PLAIN)
    assert_same(ckptio.load(url, dict.fromkeys(PLAIN)), PLAIN)


TREES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.binary(),
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=12,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(TREES)
def test_any_plain_value_survives_json(value):
    tree = records.decode(records.encode(Encoder().encode(value, "x")), object)
    assert_same(Decoder(None).decode(tree, "x"), value)


@pytest.mark.filterwarnings("ignore")
def test_sparse_and_quantized_tensors(url):
    dense = torch.tensor([[0.0, 2.0], [3.0, 0.0]])
    state = {
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "whole": torch.quantize_per_tensor(dense, 0.5, 1, torch.qint8),
        "rows": torch.quantize_per_channel(
            dense, torch.tensor([0.5, 1.0]), torch.tensor([0, 1]), 0, torch.quint8
        ),
    }
    save(url, state)
    for found in (ckptio.load(url), ckptio.load(url, dict.fromkeys(state))):
        for name, value in found.items():
            assert (value.layout, value.dtype) == (state[name].layout, state[name].dtype)
            assert torch.equal(value.dequantize() if value.is_quantized else value.to_dense(), dense)


def test_a_list_that_began_empty_comes_back_with_what_it_grew(url):
    grown = [{1: [torch.ones(2)], 2: (3, np.arange(2))}]
    save(url, {"history": grown})
    assert_same(ckptio.load(url, {"history": []}), {"history": grown})


def test_arrays_are_filled_in_place_if_they_fit(url):
    save(url, {"fits": np.arange(3.0), "grew": np.arange(5)})
    fits = np.zeros(3)
    state = ckptio.load(url, {"fits": fits, "grew": np.zeros(1)})
    assert state["fits"] is fits
    assert_same(state, {"fits": np.arange(3.0), "grew": np.arange(5)})


def test_generators_of_every_library_continue(url):
    def make(seed):
        return [
            random.Random(seed),
            np.random.RandomState(seed),
            np.random.default_rng(seed),
            torch.Generator().manual_seed(seed),
        ]

    def draw(found):
        return [
            found[0].random(),
            found[1].rand(),
            found[2].random(),
            torch.rand(1, generator=found[3]).item(),
        ]

    saved, live = make(1), make(2)
    save(url, {"generators": saved})
    ckptio.load(url, {"generators": live})
    assert draw(live) == draw(saved)


def _endless():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (object(), "state_dict"),
        (lambda: 0, "no code"),
        (np.array([{}]), "array of objects"),
        (np.void(b""), "dtype"),
        (defaultdict(lambda: 1), "factory"),
        (_endless(), "contains itself"),
        (torch.empty(2, device="meta"), "to_empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_stored_is_refused_by_name(url, value, words):
    with pytest.raises(ckptio.CheckpointError, match=f"'extra/key.*{words}"):
        save(url, {"extra": {"key": value}})
    assert not list(url.glob("step-*"))


def test_another_librarys_dtype_is_refused(url):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    for value in (np.ones(2, bfloat16), bfloat16(1)):
        with pytest.raises(ckptio.CheckpointError, match=r"'extra'.*dtype bfloat16"):
            save(url, {"extra": value})


def test_saving_and_loading_leave_the_random_state_and_defaults_alone(url):
    state = {"w": torch.ones(3, 4).t()}
    before = (torch.get_rng_state(), random.getstate(), np.random.get_state())
    with torch.device("meta"), torch.inference_mode():
        save(url, state, background=True)
        assert_same(ckptio.load(url), state)
        ckptio.load(url, state)
    assert_same((torch.get_rng_state(), random.getstate(), np.random.get_state()), before)


def test_a_wide_transposed_tensor_is_filled(url):
    saved = {"w": torch.randn(150, 700)}
    save(url, saved)
    assert_same(ckptio.load(url, {"w": torch.zeros(700, 150).t()}), saved)
