"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import fields

import pytest

import ckptio
from ckptio.config import Config, read_yaml
from tests.support.manual import ROOT, blocks
from tests.support.ranks import run

PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/**/*.md")),
    *ROOT.glob("resume/*.md"),
    *ROOT.glob("backends/**/*.md"),
]


def _execute(folder, sources):
    os.chdir(folder)
    names = {}
    for source in sources:
        exec(source, names)
    return names["step"]


def test_the_readme_trains_and_resumes(tmp_path):
    (tmp_path / "run.yaml").write_text(blocks("README.md", "yaml")[0])
    for _ in range(2):
        assert run(1, _execute, tmp_path, blocks("README.md", "python")) == [320]
    assert [info.step for info in ckptio.list_checkpoints(tmp_path / "runs/first")] == [100, 200, 300]


def test_getting_started_runs_from_top_to_bottom(tmp_path):
    page = "docs/getting-started.md"
    (tmp_path / "run.yaml").write_text(blocks(page, "yaml")[0])
    assert run(1, _execute, tmp_path, blocks(page, "python")) == [96]
    for line in blocks(page, "sh")[1].splitlines():
        done = subprocess.run(
            [sys.executable, "-m", *shlex.split(line)], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0 and "96" in done.stdout, done


def test_the_loop_of_the_data_page_runs(tmp_path):
    (tmp_path / "run.yaml").write_text(blocks("README.md", "yaml")[0])
    given = (
        "import torch, ckptio; model = torch.nn.Linear(1, 1); optimizer = torch.optim.SGD(model.parameters())\n"
        "train_loader, eval_loader = (torch.utils.data.DataLoader(range(60)) for _ in 'ab'); epochs = 2"
    )
    loop, skipping, _ = blocks("docs/data-resume.md", "python")
    resumed = f"with ckptio.Checkpointer.from_yaml('run.yaml', state) as ckpt:\n    {skipping}"
    assert run(1, _execute, tmp_path, [given, loop, resumed]) == [100]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_code_compiles_options_are_valid_and_links_lead_somewhere(page, tmp_path):
    for source in blocks(page, "python"):
        compile(source, str(page), "exec")
        for line in re.findall(r"^from ckptio\.(?!integrations).* import .*", source, re.M):
            exec(line)
    for text in blocks(page, "yaml"):
        if "checkpoint:" in text:
            (tmp_path / "run.yaml").write_text(text)
            Config.of(read_yaml(tmp_path / "run.yaml"))
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())
    ):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_every_option_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    assert [field.name for field in fields(Config) if f"`{field.name}`" not in page] == []
