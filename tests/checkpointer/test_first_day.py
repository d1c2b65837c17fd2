"""A newcomer's mistakes fail early, and say what to do."""

import pytest
import torch

import ckptio
from tests.support.training import steps


def _stepped(model, optimizer):
    model(torch.ones(2)).sum().backward()
    optimizer.step()


def test_an_optimizers_state_dict_is_refused_unless_it_is_kept_fresh(url):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    state = {"model": model, "optimizer": optimizer.state_dict()}
    with ckptio.Checkpointer(url, state, background=False) as checkpointer:
        checkpointer.save(0)
        _stepped(model, optimizer)
        with pytest.raises(ckptio.ConfigError, match="Put the optimizer itself"):
            checkpointer.save(1)
        state["optimizer"] = optimizer.state_dict()
        checkpointer.save(2)
    assert steps(url) == [0, 2]


def test_what_cannot_be_saved_is_refused_long_before_the_first_save(url):
    state = {"args": object()}
    with (
        pytest.raises(ckptio.CheckpointError, match="args"),
        ckptio.Checkpointer(url, state, save_interval="12h", background=False) as checkpointer,
    ):
        checkpointer.maybe_save(1)


class Accumulating:
    """Like a trainer, it has a state only between two updates."""

    midway = True

    def state_dict(self):
        assert not self.midway
        return {}

    def load_state_dict(self, state):
        pass


def test_that_check_asks_no_object_for_its_state(url):
    state = {"trainer": Accumulating()}
    with ckptio.Checkpointer(url, state, save_interval=2, background=False) as checkpointer:
        for step in (1, 2):
            state["trainer"].midway = step == 1
            checkpointer.maybe_save(step)
    assert steps(url) == [2]


def test_a_yaml_file_in_place_of_the_url_points_to_from_yaml(tmp_path):
    (tmp_path / "run.yaml").write_text("checkpoint: {url: run}")
    with pytest.raises(ckptio.ConfigError, match="from_yaml"):
        ckptio.Checkpointer(tmp_path / "run.yaml", {})
