"""The names of files in a run, and of tensors in a checkpoint."""

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote

COMMITS = "commits"
JOBS = "jobs"
NOTES = "notes"
INDEX = "index.json"
UNCOMMITTED = "uncommitted"

_COMMIT = re.compile(r"([0-9]{12})\.json")
_ATTEMPT = re.compile(r"step-([0-9]{8,19})-([0-9a-f]{12})-([0-9]{1,19})")
_NOTE = re.compile(r"(step-[0-9a-f-]+)\.([1-9][0-9]{0,18})\.json")
_MANIFEST = re.compile(r"node-([0-9]{5,7})\.([0-9a-f]{32})\.json")


class Attempt(NamedTuple):
    """One try at a save. `str` gives its folder."""

    step: int
    job: str
    number: int

    def __str__(self) -> str:
        return f"step-{self.step:08}-{self.job}-{self.number}"


def parse_attempt(folder: str) -> Attempt | None:
    """The attempt that a folder's name stands for, if it is one's."""
    match = _ATTEMPT.fullmatch(folder)
    return Attempt(int(match[1]), match[2], int(match[3])) if match else None


def attempt_of(path: str) -> str:
    """The attempt's folder, for the path of a file from the run's folder."""
    return path.partition("/")[0]


def commit_path(sequence: int) -> str:
    return f"{COMMITS}/{sequence:012}.json"


def parse_commit(name: str) -> int | None:
    """The number in a commit's file name, if it is one's."""
    match = _COMMIT.fullmatch(name)
    return int(match[1]) if match else None


def note_path(attempt: str, number: int) -> str:
    return f"{NOTES}/{attempt}.{number}.json"


def parse_note(name: str) -> tuple[str, int] | None:
    """The attempt and the number in a note's name, if it is one's."""
    match = _NOTE.fullmatch(name)
    return (match[1], int(match[2])) if match and parse_attempt(match[1]) else None


def manifest_path(attempt: str, node: int, digest: str) -> str:
    return f"{attempt}/node-{node:05}.{digest}.json"


def parse_manifest(name: str) -> tuple[int, str] | None:
    """The node and the digest in a manifest's name."""
    match = _MANIFEST.fullmatch(name)
    return (int(match[1]), match[2]) if match else None


def stays_inside(path: str) -> bool:
    """Whether a stored path names something below the folder that it starts from."""
    return "\0" not in path and "\\" not in path and not {"", ".", ".."} & set(path.split("/"))


def escape(key: str) -> str:
    """A string key as one part of a name. Different keys never give the same part."""
    if "/" in key or "%" in key or "#" in key:
        return key.replace("%", "%25").replace("/", "%2F").replace("#", "%23")
    return key


def entry_name(path: Iterable[str | int]) -> str:
    """The name of the entry at a path of keys in `state`."""
    return "/".join(escape(key) if isinstance(key, str) else f"#{key}" for key in path)


def entry_key(name: str) -> str | int:
    """The reverse of `entry_name`, for a path of one key."""
    if "%" in name or "#" in name:
        return int(name[1:]) if re.fullmatch(r"#-?[0-9]{1,19}", name) else unquote(name)
    return name
