"""The commands in docs/command-line.md run, and print what the page shows."""

import re
import shlex
import shutil

import pytest

from tests.cli.runs import attempt, files, flip, steps
from tests.support.manual import blocks

PAGE = "docs/command-line.md"
VARYING = [
    (r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", "TIME"),
    (r"-[0-9a-f]{12}-", "-JOB-"),
    (r"[\d.]+ (ms|.?B/s)", "SPEED"),
    (r" +", " "),
]


@pytest.fixture
def first(trained, tmp_path, monkeypatch):
    """The page's run, with its YAML file in the current folder."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.yaml").write_text("checkpoint:\n  url: runs/first\n")
    return shutil.copytree(trained, tmp_path / "runs/first")


def steady(text):
    for pattern, word in VARYING:
        text = re.sub(pattern, word, text)
    return text


def words_of(line):
    program, *words = shlex.split(line, comments=True)
    assert program == "ckptio"
    return words


@pytest.mark.parametrize("block", blocks(PAGE, "console"), ids=lambda block: block.split()[2])
def test_a_command_prints_what_is_shown(cli, first, block):
    line, _, shown = block.replace("/runs/first", str(first)).partition("\n")
    words = words_of(line.removeprefix("$ "))
    if damaged := words[0] == "verify":
        (attempt(first, 4) / "rank-00001-0000.data").unlink()
    shown = re.sub(r"freed +pid.*", "none", shown)  # This run has no dead job.
    result = cli(*words, code=4 * damaged)
    pattern = re.escape(steady(shown)).replace(re.escape("...\n"), "(?s:.*)").replace(re.escape("..."), ".*")
    assert re.fullmatch(pattern, steady(result.out + result.err)), result.out + result.err


def test_the_copies(cli, first, trained, tmp_path, s3_url):
    (block,) = blocks(PAGE, "sh")
    block = block.replace("s3://bucket", s3_url).replace("/mnt", str(tmp_path))
    upload, archive, repair = map(words_of, block.splitlines())
    cli(*upload)
    cli(*archive)
    flip(attempt(first, 4) / "rank-00000-0000.data")
    cli(*repair)
    assert (steps(f"{s3_url}/first"), steps(tmp_path / "archive/first")) == ([2, 4, 6], [6])
    assert files(first) == files(trained)
