"""ckptio imports, saves and resumes without any one of the private names of torch that its source spells out."""

import ast
import builtins
import importlib
import pkgutil
import sys
from contextlib import contextmanager
from types import ModuleType
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from harness.ranks import run
from tests._compat.names import PACKAGE, dotted_names, is_private


def private_names():
    """Each dotted name of torch in ckptio's source, up to its last private part."""
    names = set()
    for path in PACKAGE.rglob("*.py"):
        for name in dotted_names(ast.parse(path.read_text())):
            parts = name.split(".")
            private = [position for position, part in enumerate(parts) if is_private(part)]
            if parts[0] == "torch" and private:
                names.add(".".join(parts[: private[-1] + 1]))
    return sorted(names)


def _asked_by_ckptio():
    return sys._getframe(2).f_globals.get("__name__", "").startswith("ckptio")


@contextmanager
def _removed(name):
    """As if torch had renamed it: its own code still finds it, and ckptio's does not."""
    path, _, last = name.rpartition(".")
    owner, real_import = pkgutil.resolve_name(path), builtins.__import__

    def hiding_import(module, *args, **kwargs):
        if f"{module}.".startswith(f"{name}.") and _asked_by_ckptio():
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return real_import(module, *args, **kwargs)

    class Hiding(type(owner)):
        def __getattribute__(self, asked):
            if asked == last and _asked_by_ckptio():
                raise AttributeError(f"{path} has no attribute {last!r}")
            return super().__getattribute__(asked)

    with mock.patch.object(builtins, "__import__", hiding_import):
        if isinstance(owner, ModuleType):
            cls = type(owner)
            owner.__class__ = Hiding
            yield
            owner.__class__ = cls
        else:
            with mock.patch.object(owner, last):
                delattr(owner, last)
                yield
                setattr(owner, last, None)  # For the patch to undo.


def _import_anew():
    for name in [name for name in sys.modules if name.partition(".")[0] == "ckptio"]:
        del sys.modules[name]
    for path in sorted(PACKAGE.rglob("*.py")):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        try:
            if path.stem != "__main__":
                importlib.import_module(module)
        except ModuleNotFoundError as error:
            if error.name.partition(".")[0] in ("torch", "ckptio"):  # Frameworks need not be installed.
                raise
    return sys.modules["ckptio"]


def _train(ckptio, url, stop):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Dropout()))
    optimizer = torch.optim.AdamW(model.parameters())
    loader = ckptio.resumable(DataLoader(torch.randn(12, 4), 2, shuffle=True))
    state = {"model": model, "optimizer": optimizer, "train": loader}
    with ckptio.Checkpointer(url, state, background=stop == 2) as checkpointer:
        for _, batch in zip(range(checkpointer.resume(), stop), loader, strict=False):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        checkpointer.save(stop)
    return model.module.state_dict()


def _without_each(folder, names):
    expected = _train(_import_anew(), folder / "whole", 4)
    torch.save(expected, file := folder / f"{torch.distributed.get_rank()}.pt")
    for name in names:
        try:
            with _removed(name):
                ckptio = _import_anew()
                _train(ckptio, folder / name, 2)
                torch.testing.assert_close(_train(ckptio, folder / name, 4), expected, rtol=0, atol=0)
                imported = ckptio.load(
                    file, {key: torch.zeros_like(value) for key, value in expected.items()}
                )
                torch.testing.assert_close(imported, dict(expected), rtol=0, atol=0)
        except Exception as error:
            error.add_note(f"Without {name}")
            raise


@pytest.mark.exhaustive
def test_a_run_continues_exactly_without_any_one_private_name(tmp_path):
    names = private_names()
    assert {"torch._weights_only_unpickler", "torch.distributed.distributed_c10d._get_default_store"} <= {
        *names
    }
    run(2, _without_each, tmp_path, names)
