"""Each rank gets its own random streams back; at another world size, those that agreed still agree."""

import logging.handlers
import random

import numpy as np
import pytest
import torch

import ckptio
from ckptio.resume import generators
from tests.data.host import run
from tests.data.loaders import place


def draw():
    return random.gauss(), np.random.normal(), torch.randn(()).item()


def save(url, seeds, bit_generator=None):
    if bit_generator:
        np.random.set_bit_generator(bit_generator())
    else:
        np.random.seed(seeds["numpy"][place()[0]])
    random.seed(seeds["python"][place()[0]])
    torch.manual_seed(seeds["torch"][place()[0]])
    draw()  # Leaves a spare normal variate in each generator.
    with ckptio.Checkpointer(str(url), {"x": torch.zeros(1)}, background=False) as ckpt:
        ckpt.save(1)
    return draw(), draw()


def resume(url):
    log = logging.handlers.BufferingHandler(100)
    logging.getLogger("ckptio").addHandler(log)
    with ckptio.Checkpointer(str(url), {"x": torch.zeros(1)}, background=False) as ckpt:
        ckpt.resume()
    return (draw(), draw()), " ".join(record.getMessage() for record in log.buffer)


@pytest.mark.parametrize("bit_generator", [None, np.random.PCG64])
def test_each_rank_gets_its_own_streams(tmp_path, bit_generator):
    expected = run(2, save, tmp_path, dict.fromkeys(["python", "numpy", "torch"], (1, 2)), bit_generator)
    assert [draws for draws, _ in run(2, resume, tmp_path)] == expected
    assert expected[0] != expected[1]


def test_another_world_size(tmp_path):
    saved = run(4, save, tmp_path, {"python": (1, 1, 1, 1), "numpy": (1, 1, 2, 2), "torch": (1, 2, 3, 4)})
    (((a, _), log), ((b, _), _)) = results = run(2, resume, tmp_path)
    assert a[0] == b[0] == saved[0][0][0]
    assert a[1] == b[1]
    assert a[2] != b[2]
    assert "random streams (numpy, torch) are derived per rank" in log
    assert [draws for draws, _ in run(2, resume, tmp_path)] == [draws for draws, _ in results]


def on_gpu(url, seed, start_first):
    torch.manual_seed(seed)
    if start_first:
        torch.rand(5, device="cuda")
    with ckptio.Checkpointer(str(url), {"x": torch.zeros(1)}, background=False) as ckpt:
        if not ckpt.resume():
            ckpt.save(1)
        assert torch.cuda.is_initialized() == start_first
    return torch.rand(5, device="cuda").tolist()


@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
@pytest.mark.parametrize("started_at_save", [True, False])
@pytest.mark.parametrize("started_at_resume", [True, False])
def test_cuda(tmp_path, started_at_save, started_at_resume):
    assert run(1, on_gpu, tmp_path, 0, started_at_save) == run(1, on_gpu, tmp_path, 1, started_at_resume)


def test_the_quick_path_to_the_global_generators_agrees_with_their_own_methods():
    draws = [
        random.random,
        random.gauss,
        np.random.random,
        np.random.normal,
        lambda: np.random.binomial(99, 0.4),
    ]
    owners = {
        "python": random.random.__self__,
        "numpy": np.random.random.__self__,
        "torch": torch.default_generator,
    }
    choose, states = random.Random(0), [generators.get_globals()]
    for _ in range(300):
        if choose.random() < 0.3:
            generators.set_globals(wanted := choose.choice(states))
            assert generators.get_globals() == wanted
        choose.choice(draws)()
        states.append(generators.get_globals())
        assert states[-1] == {kind: generators.get_state(owner) for kind, owner in owners.items()}
