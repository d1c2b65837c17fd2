"""What the package imports, it declares."""

import ast
import re
import sys
import tomllib

from tests.support.manual import ROOT

DISTRIBUTIONS = {"yaml": "pyyaml"}
# Imported only once the user's program has handed over one of their objects, or has asked for their integration.
THE_USERS_OWN = {"datasets", "streaming", "torchdata"}


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_every_import_is_a_dependency():
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    declared = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
    package = ROOT / "ckptio"
    files = set(package.rglob("*.py")) - {*package.glob("integrations/*.py"), package / "backends/testing.py"}
    imported = {DISTRIBUTIONS.get(name, name) for path in files for name in imported_packages(path)}
    assert imported - sys.stdlib_module_names - THE_USERS_OWN - {"ckptio"} <= declared
