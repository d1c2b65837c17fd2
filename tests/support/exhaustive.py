"""The mark `exhaustive`, for the tests and cases that take too long to run at every push.

    @pytest.mark.exhaustive                          # The test runs only with EXHAUSTIVE=1.
    @pytest.mark.exhaustive(but=["ddp", "fsdp2"])    # The cases whose ids begin so run always.

conftest.py takes its hooks from here.
"""

import os

import pytest


def _case_of(item):
    return item.name.partition("[")[2]


def _usual_cases(item):
    """How the ids of the cases that always run begin. The empty text stands for all."""
    mark = item.get_closest_marker("exhaustive")
    return tuple(mark.kwargs.get("but", ())) if mark else ("",)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(name):
    """A case that was renamed must not drop out of the usual run in silence."""
    items = yield
    if isinstance(items, list) and items:
        for start in _usual_cases(items[0]):
            if not any(_case_of(item).startswith(start) for item in items):
                raise pytest.Collector.CollectError(f"{name} has no case whose id begins with {start!r}.")
    return items


def pytest_collection_modifyitems(config, items):
    if os.environ.get("EXHAUSTIVE") == "1":
        return
    usual, others = [], []
    for item in items:
        (usual if _case_of(item).startswith(_usual_cases(item)) else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = usual
