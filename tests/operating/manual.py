"""The page "Operating a run", as a reader follows it: write its files, make its edits, and type its commands."""

import re
import shlex
from pathlib import Path

from tests.support.manual import ROOT

PAGE = ROOT / "docs/operating.md"


def _blocks(heading, *languages):
    section = PAGE.read_text().split(f"\n## {heading}\n")[1].partition("\n## ")[0]
    return re.findall(rf"^```(?:{'|'.join(languages)})\n(.*?)^```", section, re.S | re.M)


def write_files(heading, folder):
    """A block begins with its file's name in a comment, and each part of a diff with `@@ name @@`."""
    for text in _blocks(heading, "python", "yaml"):
        name = text.splitlines()[0].removeprefix("# ")
        Path(folder, name).write_text(text)
    for diff in _blocks(heading, "diff"):
        for name, hunk in re.findall(r"^@@ (\S+) @@\n((?:[-+ ].*\n)+)", diff, re.M):
            lines = hunk.splitlines(keepends=True)
            old = "".join(line[1:] for line in lines if line[0] != "+")
            new = "".join(line[1:] for line in lines if line[0] != "-")
            edit(Path(folder, name), old, new)


def edit(path, old, new):
    text = path.read_text()
    assert text.count(old) == 1, f"{path.name} must have this once: {old}"
    path.write_text(text.replace(old, new))


def commands(heading):
    """The words of each command."""
    return [shlex.split(line) for text in _blocks(heading, "sh") for line in text.splitlines()]
