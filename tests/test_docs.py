"""The manual's examples run, its messages exist, and its links lead somewhere."""

import ast
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import ckptio
from ckptio.cli import main
from ckptio.config import Config, read_yaml
from harness.ranks import run
from tests.support.manual import ROOT, blocks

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


def commands(*texts):
    """The arguments of each `ckptio` command in some shell blocks."""
    lines = [shlex.split(line, comments=True) for text in texts for line in text.splitlines()]
    return [words[1:] for words in lines if words[:1] == ["ckptio"]]


def test_the_readme_trains_and_resumes(tmp_path, monkeypatch, capsys):
    (tmp_path / "run.yaml").write_text(blocks("README.md", "yaml")[0])
    for _ in range(2):
        assert run(1, _execute, tmp_path, blocks("README.md", "python")) == [320]
    assert [info.step for info in ckptio.list_checkpoints(tmp_path / "runs/first")] == [100, 200, 300]
    monkeypatch.chdir(tmp_path)
    in_prose = re.findall(r"`(ckptio \w+ run\.yaml)`", (ROOT / "README.md").read_text())
    assert in_prose
    for arguments in commands(*blocks("README.md", "sh"), *in_prose):
        assert main(arguments) == 0 and "300" in capsys.readouterr().out, arguments


def test_getting_started_runs_from_top_to_bottom(tmp_path):
    page = "docs/getting-started.md"
    (tmp_path / "run.yaml").write_text(blocks(page, "yaml")[0])
    assert run(1, _execute, tmp_path, blocks(page, "python")) == [96]
    found = commands(*blocks(page, "sh"))
    assert found
    for arguments in found:
        done = subprocess.run(
            [sys.executable, "-m", "ckptio", *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0 and "96" in done.stdout, done


def test_running_the_script_again_runs_from_top_to_bottom(tmp_path):
    sources = [*blocks("docs/restarts.md", "python"), "step = scheduler.last_epoch"]
    assert run(1, _execute, tmp_path, sources) == [30]


def test_the_loop_of_the_data_page_runs(tmp_path):
    (tmp_path / "run.yaml").write_text(blocks("README.md", "yaml")[0])
    given = (
        "import torch, ckptio; model = torch.nn.Linear(1, 1); optimizer = torch.optim.SGD(model.parameters())\n"
        "train_loader, eval_loader = (torch.utils.data.DataLoader(range(60)) for _ in 'ab'); epochs = 2"
    )
    loop, by_steps, skipping, _ = blocks("docs/data-resume.md", "python")
    resumed = f"with ckptio.Checkpointer.from_yaml('run.yaml', state) as ckpt:\n    {skipping}"
    assert run(1, _execute, tmp_path, [given, loop, resumed]) == [100]
    stepping = "last_step = 190\n" + resumed.replace(skipping, f"exec({by_steps!r})")
    assert run(1, _execute, tmp_path, [given, loop, stepping]) == [190]


def test_import_and_export_runs_from_top_to_bottom(tmp_path, monkeypatch, s3_url):
    from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

    page, bucket = "docs/import-export.md", s3_url.rpartition("/")[0]
    monkeypatch.chdir(tmp_path)
    config = GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    published, model, ema = GPT2LMHeadModel(config), GPT2LMHeadModel(config), nn.Linear(2, 2)
    published.save_pretrained("models/gpt2")
    model.classifier = nn.Linear(4, 2)
    starting, configuring, from_python = blocks(page, "python")
    importing, exporting, averaging = (
        commands(text.replace("s3://bucket", bucket)) for text in blocks(page, "sh")
    )

    Path("run.yaml").write_text(blocks(page, "yaml")[0])
    with ckptio.Checkpointer.from_yaml("run.yaml", {"model": model, "ema": ema}, background=False) as ckpt:
        exec(starting, {"ckpt": ckpt})
    assert torch.equal(model.lm_head.weight, published.lm_head.weight)
    with ckptio.Checkpointer("runs/first", {"model": model, "ema": ema}, background=False) as ckpt:
        ckpt.save(500)

    Path("old").mkdir()
    torch.save({"model": published.state_dict(), "args": {"lr": 0.1}}, "old/last.pt")
    for arguments in importing:
        assert main(arguments) == 0, arguments
    assert [info.step for info in ckptio.list_checkpoints("runs/tuned")] == [12000]
    assert "transformer.wte.weight" in ckptio.load(f"{bucket}/gpt2")["model"]

    exec(configuring, {"model": model})
    for arguments in exporting:
        assert main(arguments) == 0, arguments
    assert torch.equal(AutoModelForCausalLM.from_pretrained("my-model").lm_head.weight, model.lm_head.weight)
    assert torch.equal(ckptio.load(f"{bucket}/ema.safetensors")["weight"], ema.weight)
    assert torch.equal(torch.load("everything.pt")["ema"]["weight"], ema.weight)

    Path("runs/first").rename("runs/earlier")
    with ckptio.Checkpointer("runs/first", {"model": ema}, background=False) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step)
        exec(from_python, {"ckpt": ckpt, "ckptio": ckptio})
    for arguments in averaging:
        assert main(arguments) == 0, arguments
    for exported in ("small", "averaged.safetensors", "final"):
        assert torch.equal(ckptio.load(exported)["weight"], ema.weight.bfloat16())


@pytest.mark.parametrize("name", ["configuration", "api", "background", "troubleshooting"])
def test_the_pages_that_no_test_runs_have_nothing_to_run(name):
    assert not blocks(f"docs/{name}.md", "python") and not commands(*blocks(f"docs/{name}.md", "sh"))


def _texts(tree):
    """Each string in the source, with a gap where a value goes."""
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield re.sub(r"%[-.0-9]*[sdfgr]", "…", node.value)


def test_the_messages_of_the_troubleshooting_page_exist():
    trees = [ast.parse(path.read_text()) for path in ROOT.glob("ckptio/**/*.py")]
    for node in (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Expr)):
        if isinstance(node.value, ast.Constant):
            node.value.value = None  # A docstring is no message.
    source = "\n".join(text for tree in trees for text in _texts(tree))
    table = (ROOT / "docs/troubleshooting.md").read_text().partition("| Message |")[2].partition("\n\n")[0]
    quoted = [text for row in table.splitlines()[2:] for text in re.findall(r"`(.+?)`", row.split("|")[1])]
    assert len(quoted) >= 10
    assert [text for text in quoted if text not in source] == []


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
