"""Programs that the tests need and pip does not give them. Each is installed once, under .tools/."""

import fcntl
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[1] / ".tools"


class Unavailable(Exception):
    """This machine cannot run something that a test or a benchmark needs."""


def succeeds(*command):
    """Whether a program is on PATH and runs without an error."""
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


def installed(name, program, commands):
    """The program under .tools/NAME/bin, after running the commands that install it; None if they fail."""
    TOOLS.mkdir(exist_ok=True)
    done = TOOLS / f"{name}.installed"
    with (TOOLS / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Test workers start together.
        if not done.exists():
            if not commands:
                return None
            shutil.rmtree(TOOLS / name, ignore_errors=True)
            for command in commands:
                result = subprocess.run(command, capture_output=True, text=True)
                if result.returncode:
                    warnings.warn(f"Installing {name} failed:\n{result.stderr[-2000:]}", stacklevel=2)
                    return None
            done.touch()
    return TOOLS / name / "bin" / program


def from_conda_forge(package, program):
    """A program of a conda-forge package. None if it is not installed yet, and nothing here can install it."""
    conda = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)
    create = [conda, "create", "--yes", "--prefix", TOOLS / program, "--override-channels"]
    commands = [[*create, "--channel", "conda-forge", package]] if conda else []
    return installed(program, program, commands)


def from_debian(name, packages):
    """The folder .tools/NAME, with Debian's packages unpacked in it. That needs no root, and installs nothing."""
    TOOLS.mkdir(exist_ok=True)
    folder = TOOLS / name
    with (TOOLS / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=TOOLS) as scratch:
                _download(packages, Path(scratch)).rename(folder)
    return folder


def _download(packages, scratch):
    """Fetch and unpack the packages with an apt state of our own, and return their root."""
    if not shutil.which("apt-get"):
        raise Unavailable(f"{packages[0]} comes from a Debian package, and there is no apt-get")
    for folder in ("lists/partial", "archives/partial"):
        (scratch / folder).mkdir(parents=True)
    apt = ["apt-get", "--yes", "--no-install-recommends", "-o", "Debug::NoLocking=1"]
    for setting, folder in [("State::lists", "lists"), ("Cache", ""), ("Cache::archives", "archives")]:
        apt += ["-o", f"Dir::{setting}={scratch / folder}"]
    # One source that is down fails the update, though the others may have everything.
    subprocess.run([*apt, "update"], capture_output=True)
    # This also fetches the libraries that the host lacks. The programs use the host's copy of the rest.
    fetch = subprocess.run(
        [*apt, "install", "--download-only", "--reinstall", *packages], capture_output=True
    )
    if fetch.returncode:
        raise Unavailable(
            f"apt-get cannot fetch the packages: {fetch.stderr.decode(errors='replace')[-500:]}"
        )
    for package in (scratch / "archives").glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, scratch / "root"], check=True)
    return scratch / "root"


def find_python(version):
    """An interpreter of a version such as "3.11": this one, one on PATH, or conda-forge's. None if there is none."""
    if sys.version.startswith(f"{version}."):
        return sys.executable
    program = f"python{version}"
    # To be on PATH is not enough: a version manager's shim may refuse to run, and Debian ships `venv` apart.
    if succeeds(program, "-c", "import ensurepip"):
        return shutil.which(program)
    return from_conda_forge(f"python={version}", program)
