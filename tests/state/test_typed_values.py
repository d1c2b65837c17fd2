"""Dataclasses, enums, named tuples and namespaces come back in the script's own classes."""

import enum
import json
from argparse import Namespace
from collections import Counter, namedtuple
from dataclasses import asdict, dataclass, field, make_dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import ckptio
from ckptio.cli import main
from harness import ranks
from tests.support.training import assert_same, rank

Phase = enum.Enum("Phase", "WARM TRAIN")
Level = enum.IntEnum("Level", "LOW HIGH")
Split = enum.StrEnum("Split", "FIT TEST")
Access = enum.IntFlag("Access", "READ WRITE")
Mask = enum.Flag("Mask", "A B")


class Best(NamedTuple):
    loss: float
    step: int = 0


@dataclass(frozen=True, slots=True)
class Result:
    step: int
    phase: Phase = Phase.WARM


@dataclass
class Progress:
    step: int = 0
    phase: Phase = Phase.WARM
    best: "Best | None" = None
    history: list[Result] = field(default_factory=list)
    counts: dict[Split, int] = field(default_factory=dict)
    average: torch.Tensor = field(default_factory=lambda: torch.zeros(2))
    started: float = field(init=False)

    def __post_init__(self):
        self.tokens = 0

    @cached_property
    def label(self):
        return f"step {self.step}"


def trained():
    history = [Result(1), Result(2, Phase.TRAIN)]
    progress = Progress(7, Phase.TRAIN, Best(0.5, 6), history, {Split.TEST: 3}, torch.ones(2))
    progress.started = 1.5
    progress.tokens = 99
    return progress


def assert_trained(progress):
    assert type(progress) is Progress and type(progress.best) is Best
    assert (progress.step, progress.best, progress.started, progress.tokens) == (7, (0.5, 6), 1.5, 99)
    assert progress.phase is Phase.TRAIN and progress.history == trained().history
    assert [type(key) for key in progress.counts] == [Split]
    assert_same(progress.average, torch.ones(2))


def save(url, state):
    with ckptio.Checkpointer(url, state, background=False) as checkpointer:
        checkpointer.save(1)


def restored(folder, saved, live):
    save(folder, {"value": saved})
    return ckptio.load(folder, {"value": live})["value"]


def test_a_dataclass_and_all_in_it_are_restored_in_place(tmp_path):
    live = Progress()
    history, average = live.history, live.average
    assert live.label == "step 0"
    assert restored(tmp_path, trained(), live) is live
    assert_trained(live)
    assert live.history is history and live.average is average
    assert live.label == "step 7"


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        (Level.HIGH, Level.LOW),
        (Split.TEST, Split.FIT),
        (Access.READ | Access.WRITE | 8, Access.READ),
        (Access(8), Access.READ),
        (Mask(0), Mask.A),
        (Mask.A | Mask.B, Mask.A),
        (Best(1.0, 2), Best(0.0)),
        (Result(3, Phase.TRAIN), Result(0)),
        ({Phase.TRAIN}, {Phase.WARM}),
        (Counter({(Phase.TRAIN, 1): 2}), Counter({Phase.WARM: 0})),
        ({Result(1): Best(1.0)}, {Result(0): Best(0.0)}),
        ([Best(1.0), Best(2.0), Best(3.0)], [Best(0.0)]),
        ([1, Result(2), None], [Result(0), 0, Result(0)]),
        (Namespace(a=Level.HIGH, b=SimpleNamespace(c=[1])), Namespace(a=Level.LOW, b=None)),
    ],
    ids=str,
)
def test_values_come_back_in_their_classes(tmp_path, saved, live):
    assert repr(restored(tmp_path, saved, live)) == repr(saved)
    assert "value" in ckptio.load(tmp_path)


def test_a_frozen_value_is_rebuilt_around_its_live_containers(tmp_path):
    Frozen = make_dataclass("Frozen", ["count", "losses", "weight"], frozen=True)
    live = Frozen(0, [], torch.zeros(1))
    value = restored(tmp_path, Frozen(1, [0.5], torch.ones(1)), live)
    assert (live.count, value.count, live.losses, live.weight.item()) == (0, 1, [0.5], 1)
    assert value.losses is live.losses and value.weight is live.weight


def test_one_value_in_two_places_keeps_only_equal_ones(tmp_path):
    value = restored(tmp_path, [Namespace(a=1), Namespace(a=2)], [Namespace(a=0)] * 2)
    assert value == [Namespace(a=1), Namespace(a=2)]


def test_a_class_that_nothing_shows_is_an_error_and_changes_nothing(tmp_path):
    save(tmp_path, {"step": 1, "history": [Result(1), Result(2)]})
    state = {"step": 0, "history": []}
    with pytest.raises(ckptio.StateMismatchError, match=r"'history/0' is the dataclass 'Result'.*annotation"):
        ckptio.load(tmp_path, state)
    assert state == {"step": 0, "history": []}
    save(tmp_path / "sibling", {"history": [Result(1)], "last": Result(1)})
    assert ckptio.load(tmp_path / "sibling", {"history": [], "last": Result(0)})["history"] == [Result(1)]


def test_edited_classes(tmp_path, caplog):
    def version(*fields, name="Run"):
        return make_dataclass(name, fields)

    old = version("a", "b")
    save(tmp_path, {"runs": [old(1, 2), old(3, 4)], "phase": Phase.TRAIN})

    def load(*runs):
        return [vars(run) for run in ckptio.load(tmp_path, {"runs": list(runs)})["runs"]]

    added = version("b", "a", ("c", int, 5))
    assert load(added(0, 0, 9)) == [{"a": 1, "b": 2, "c": 9}, {"a": 3, "b": 4, "c": 5}]
    assert "lacks 'c'" in caplog.text
    with pytest.raises(ckptio.StateMismatchError, match=r"'runs/1' lacks the field 'c'.*default"):
        load(version("a", "b", "c")(0, 0, 0))
    with pytest.raises(ckptio.StateMismatchError, match="'runs/0' has the field 'b' there"):
        load(version("a", "renamed")(0, 0))
    renamed = version("a", "b", name="Job")
    assert load(renamed(0, 0), renamed(0, 0)) == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
    assert "restored as a Job" in caplog.text

    with pytest.raises(ckptio.StateMismatchError, match=r"'phase' is 'TRAIN' there.*WARM.*alias"):
        ckptio.load(tmp_path, {"phase": enum.Enum("Phase", "WARM FIT").WARM})
    aliased = enum.Enum("Phase", {"NEW": 1, "FIT": 7, "TRAIN": 7})
    assert ckptio.load(tmp_path, {"phase": aliased.NEW})["phase"] is aliased.FIT


def test_a_namespace_keeps_new_arguments_and_gets_those_that_training_set(tmp_path):
    live = Namespace(lr=0.0, new_flag=True)
    assert restored(tmp_path, Namespace(lr=0.1, start=3), live) is live
    assert live == Namespace(lr=0.1, start=3, new_flag=True)


@dataclass
class Job:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    step: int = 0
    best: Best | None = None


def _job(seed):
    torch.manual_seed(seed)
    model = nn.Linear(2, 2)
    return Job(model, torch.optim.Adam(model.parameters()))


def test_fields_that_are_modules_and_optimizers_get_their_own_handlers(tmp_path):
    saved, live = _job(0), _job(1)
    saved.model(torch.ones(2)).sum().backward()
    saved.optimizer.step()
    saved.optimizer.zero_grad()
    saved.step, saved.best = 1, Best(0.5)
    restored(tmp_path, [Namespace(job=saved, epoch=2)], [holder := Namespace(job=live, epoch=0)])
    assert (holder.epoch, live.step, type(live.best)) == (2, 1, Best)
    assert_same(live.model.state_dict(), saved.model.state_dict())
    assert_same(live.optimizer.state_dict(), saved.optimizer.state_dict())
    assert set(ckptio.load(tmp_path)["value"][0]["job"]["optimizer"]["state"]) == {"weight", "bias"}


def test_a_named_tuple_of_modules_is_stored_by_position(tmp_path):
    Pair = namedtuple("Pair", "first second")
    saved, live = (Pair(nn.Linear(1, 1), nn.Linear(1, 1)) for _ in range(2))
    assert restored(tmp_path, saved, live) is live
    assert_same(live.second.weight, saved.second.weight)
    assert set(ckptio.load(tmp_path)["value"]) == {0, 1}


@dataclass
class Tracker:
    progress: Progress | None = None
    unsaved: int = 0

    def state_dict(self):
        return {"inner": self.progress}

    def load_state_dict(self, state):
        self.progress = state["inner"]


class Gated(nn.Linear):
    progress: Progress | None = None

    def get_extra_state(self):
        return self.progress

    def set_extra_state(self, state):
        self.progress = state


def test_state_dicts_groups_and_extra_state_hold_them_and_each_save_sees_changes(tmp_path):
    def build():
        model = nn.Sequential(Gated(2, 2))
        optimizer = torch.optim.SGD([{"params": model.parameters(), "phase": Phase.WARM, "best": Best(0.0)}])
        return {"model": model, "optimizer": optimizer, "tracker": Tracker(), "progress": Progress()}

    state = build()
    with ckptio.Checkpointer(tmp_path, state) as checkpointer:
        checkpointer.save(1)
        state["model"][0].progress = trained()
        state["optimizer"].param_groups[0].update(phase=Phase.TRAIN, best=Best(1.0))
        state["optimizer"].state[state["model"][0].weight]["last"] = Best(torch.ones(1))
        state["tracker"].progress, state["tracker"].unsaved = trained(), 1
        vars(state["progress"]).update(vars(trained()))
        checkpointer.save(2)
    state = build()
    with ckptio.Checkpointer(tmp_path, state) as checkpointer:
        assert checkpointer.resume() == 2
    for progress in (state["model"][0].progress, state["tracker"].progress, state["progress"]):
        assert_trained(progress)
    group = state["optimizer"].param_groups[0]
    assert (group["phase"], group["best"].loss, state["tracker"].unsaved) == (Phase.TRAIN, 1.0, 0)
    assert state["optimizer"].state[state["model"][0].weight]["last"].loss.item() == 1


def test_groups_that_hold_them_may_be_joined(tmp_path):
    model = nn.Linear(1, 1)
    groups = [{"params": [each], "phase": Phase.TRAIN} for each in model.parameters()]
    save(tmp_path, {"model": model, "optimizer": torch.optim.SGD(groups)})
    optimizer = torch.optim.SGD([{"params": model.parameters(), "phase": Phase.WARM}])
    ckptio.load(tmp_path, {"model": model, "optimizer": optimizer})
    assert optimizer.param_groups[0]["phase"] is Phase.TRAIN


def test_what_is_no_data_is_refused_by_name(tmp_path):
    with pytest.raises(ckptio.CheckpointError, match=r"'args/func'.*no code"):
        save(tmp_path, {"args": Namespace(func=print)})
    root = Namespace()
    root.children = [Namespace(parent=root), Namespace(parent=root)]
    with pytest.raises(ckptio.CheckpointError, match="contains itself"):
        save(tmp_path, {"tree": root})
    root.model = nn.Linear(1, 1)
    with pytest.raises(ckptio.ConfigError, match="contains itself"):
        save(tmp_path, {"tree": root})


def test_without_a_state_they_are_plain_data_and_so_for_the_commands(tmp_path, capsys):
    run, progress = tmp_path / "run", Progress()
    with ckptio.Checkpointer(run, {"progress": progress}, background=False) as checkpointer:
        checkpointer.save(1)
        vars(progress).update(vars(trained()))
        checkpointer.save(2)
    plain = ckptio.load(run)["progress"]
    assert (plain["phase"], plain["best"], plain["counts"]) == (
        "TRAIN",
        {"loss": 0.5, "step": 6},
        {"TEST": 3},
    )

    assert main(["show", str(run), "progress", "--json"]) == 0
    assert "progress/history/1/phase" in json.dumps(json.loads(capsys.readouterr().out))
    main(["diff", str(run)])
    assert "'WARM' -> 'TRAIN'" in capsys.readouterr().out
    assert main(["export", str(run), str(tmp_path / "all.pt")]) == 0
    assert_same(torch.load(tmp_path / "all.pt")["progress"], plain)


def test_they_take_the_plain_data_of_a_torch_file(tmp_path):
    saved = {"step": 7, "phase": "TRAIN", "history": [{"step": 1, "phase": "WARM"}]}
    file = {"progress": saved, "args": {"lr": 0.1}, "best": (0.5, 6), "level": 2}
    torch.save(file, tmp_path / "old.pt")
    Old = make_dataclass("Old", ["step", "phase", ("history", list[Result])])
    state = {"progress": Old(0, Phase.WARM, []), "args": Namespace(), "best": Best(0.0), "level": Level.LOW}
    progress = state["progress"]
    ckptio.load(tmp_path / "old.pt", state)
    assert asdict(progress) == asdict(Old(7, Phase.TRAIN, [Result(1)])) and progress.history == [Result(1)]
    assert (state["args"].lr, state["best"].step) == (0.1, 6) and state["level"] is Level.HIGH


@pytest.mark.parametrize("way", ["direct", "renamed", "imported"])
def test_a_torch_file_may_hold_them_if_torch_is_told_their_classes(tmp_path, way):
    def build(number, phase):
        tensor = torch.full((2,), number)
        return Namespace(best=Best(tensor + 1), last=Result(tensor + 2, phase), seen={phase: number})

    source = tmp_path / "old.pt"
    torch.save({"old" if way == "renamed" else "args": build(1, Phase.TRAIN), "epoch": 1}, source)
    args = build(0, Phase.WARM)
    with torch.serialization.safe_globals([Namespace, Best, Result, Phase]):
        if way == "imported":
            assert main(["import", str(source), str(tmp_path / "run")]) == 0
            source = tmp_path / "run"
        ckptio.load(source, {"args": args}, rename={"old/": "args/"} if way == "renamed" else None)
    assert (args.best.loss.tolist(), args.last.step.tolist()) == ([2, 2], [3, 3])
    assert args.last.phase is Phase.TRAIN and args.seen == {Phase.TRAIN: 1}


def _by_rank(url):
    save(url, {"progress": Progress(step=rank(), phase=list(Phase)[rank()], best=Best(1.0))})
    state = {"progress": Progress()}
    with ckptio.Checkpointer(url, state) as checkpointer:
        checkpointer.resume()
    return state["progress"].step, state["progress"].phase.name


def test_values_may_differ_by_rank(tmp_path):
    assert ranks.run(2, _by_rank, tmp_path) == [(0, "WARM"), (1, "TRAIN")]
    plain = ckptio.load(tmp_path)["progress"]
    assert (plain["phase"], plain["best"]["loss"]) == ({0: "WARM", 1: "TRAIN"}, 1.0)
    with pytest.raises(ckptio.StateMismatchError, match="'progress/step' differed between the ranks"):
        ckptio.load(tmp_path, {"progress": Progress()})


def _sharded_field(url):
    mesh = init_device_mesh("cpu", (2,))
    saved, live = (Progress(average=distribute_tensor(rows, mesh, [Shard(0)])) for rows in torch.eye(2))
    assert restored(url, saved, live) is live
    return live.average.full_tensor().tolist()


def test_a_sharded_field_is_filled_in_place(tmp_path):
    assert ranks.run(2, _sharded_field, tmp_path) == [[1, 0]] * 2
