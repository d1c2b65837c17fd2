"""What a stranger gets: the wheel or a git URL, in a clean environment outside the checkout.

Two of the environments are the ends of what pyproject.toml allows, and run a part of the suite.
"""

import importlib.metadata
import shutil
import subprocess
import sys
import zipfile

import pytest
from packaging.requirements import Requirement

import ckptio
from harness.tools import find_python
from tests.support.manual import ROOT, blocks
from tests.support.project import PROJECT, PYTHONS, floors, pins

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]


def call(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout + done.stderr


class Environment:
    """A new virtual environment, with one version of Python."""

    def __init__(self, folder, interpreter):
        self._folder = folder
        self.python = folder / "env/bin/python"
        call(interpreter, "-m", "venv", "env", cwd=folder)

    def install(self, *arguments, constraints=()):
        (self._folder / "constraints.txt").write_text("\n".join(constraints))
        install = ["install", "--no-compile", "--constraint", "constraints.txt"]
        call(self.python, "-m", "pip", *install, *arguments, cwd=self._folder)

    def run_the_readme(self):
        folder = self._folder
        (folder / "run.yaml").write_text(blocks("README.md", "yaml")[0])
        (folder / "train.py").write_text(blocks("README.md", "python")[0])
        first, second = (call(self.python, "train.py", cwd=folder) for _ in range(2))
        assert "Saved step 300" in first and "will block" not in first and "Resumed step 300" in second
        assert "300" in call(self.python.with_name("ckptio"), "verify", "run.yaml", cwd=folder)

    def run_tests(self, *arguments):
        options = ["-q", "-p", "no:cacheprovider", "-n", "auto", "--maxprocesses", "8", "--dist", "loadfile"]
        call(self.python, "-m", "pytest", *options, *arguments, cwd=ROOT)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture
def new_environment(tmp_path):
    def create(version=None):
        interpreter = find_python(version) if version else sys.executable
        if not interpreter:
            pytest.skip(f"needs python{version} on PATH, or micromamba, mamba or conda to install it")
        return Environment(tmp_path, interpreter)

    yield create
    shutil.rmtree(tmp_path / "env", ignore_errors=True)  # Several gigabytes.


def test_the_wheel_holds_only_the_package(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names} == {"ckptio", f"ckptio-{ckptio.__version__}.dist-info"}
    assert "ckptio/py.typed" in names
    assert not [name for name in names if "gpusim" in name or name.endswith((".so", ".cpp", ".h"))]


def test_a_git_url_installs(new_environment):
    environment = new_environment()
    environment.install(f"git+{ROOT.as_uri()}")
    environment.run_the_readme()


def paths(*names):
    return [f"tests/{name}" for name in names]


WITH_THE_LOWEST_VERSIONS = paths(
    "agent",
    "backends",
    "cli",
    "config",
    "convert",
    "format",
    "tensors",
    "loading/test_layouts.py::test_a_rank_reads_only_its_own_range",
    "loading/test_layouts.py::test_ddp_on_three_ranks_continues_exactly",
    "saving/test_background.py",
    "state/test_model_and_optimizer.py",
    "store/test_compression.py",
    "test_secrets.py",
)
"""Between them, these use every dependency."""

NOT_WITH_THE_LOWEST_VERSIONS = [
    # That torch cannot run FSDP2 on a CPU, which also rules out the matrix of layouts.
    "stay_flat",
    "dcp_from_three_ranks",
    # It has no second client of a store, no safetensors in DCP, and one dtype and one setting of Adam fewer.
    "blocks_in_the_store",
    "says_how_it_was_saved",
    "statistics_of_each_dtype",
    "buffers_and_ties_and_its_optimizer",
    "(prints_what_is_shown and diff)",
    # These need transformers or the data libraries, which are not installed.
    "transformers_loads",
    "loaders_and_random_numbers",
    "lost_its_shuffle_buffer",
    "test_state.py",
]
"""Parts of the names of tests that cannot run there, through no fault of ckptio's."""


def test_the_wheel_works_with_the_oldest_python_and_the_lowest_version_of_every_dependency(
    wheel, new_environment
):
    lowest = floors(PROJECT["dependencies"])
    constraints = [f"{name}=={version}" for name, version in lowest.items()]
    tools = ["pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "psutil", "safetensors"]
    constraints += [str(pin) for pin in pins() if pin.name in tools]
    # These stay unpinned, so that pip can choose releases which fit the old NumPy.
    tools += ["ml-dtypes", "paramiko", "trustme", "zarr"]
    environment = new_environment(PYTHONS[0])
    environment.install(wheel, *tools, constraints=constraints)
    environment.run_the_readme()
    environment.run_tests(
        *WITH_THE_LOWEST_VERSIONS, "-k", f"not ({' or '.join(NOT_WITH_THE_LOWEST_VERSIONS)})"
    )


WITH_THE_NEWEST_PYTHON = paths(
    "agent",
    "cli",
    "config",
    "convert",
    "distributed",
    "format",
    "resume",
    "state",
    "tensors",
    "backends/test_contract.py",
    "saving/test_background.py",
    "saving/test_late_copy.py",
)
"""These lean on the interpreter: on its threads, processes, buffers, generators and introspection."""


@pytest.mark.exhaustive
def test_the_wheel_works_with_the_newest_python(wheel, new_environment):
    # Streaming asks for a NumPy that has no build for this Python, so it gets its dependencies without their limits.
    streaming = "mosaicml-streaming"
    of_streaming = [
        need.name for need in map(Requirement, importlib.metadata.requires(streaming)) if not need.marker
    ]
    tools = [tool for tool in PROJECT["optional-dependencies"]["dev"] if not tool.startswith("ckptio[")]
    constraints = [str(pin) for pin in pins()]
    environment = new_environment(PYTHONS[-1])
    environment.install(f"{wheel}[torchdata]", *tools, *of_streaming, constraints=constraints)
    environment.install("--no-deps", *PROJECT["optional-dependencies"]["streaming"], constraints=constraints)
    environment.run_the_readme()
    environment.run_tests(*WITH_THE_NEWEST_PYTHON)
