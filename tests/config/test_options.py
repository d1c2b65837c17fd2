"""Options, from keywords and from YAML files as people write them."""

import inspect
import json
import re
import subprocess
import sys
from dataclasses import fields
from datetime import timedelta
from typing import Literal, get_args, get_origin

import pytest
import torch
from omegaconf import OmegaConf

import ckptio
from ckptio.config import Config, KeepBest, Options, read_yaml
from ckptio.config.options import PARSERS
from tests.support.manual import ROOT

YAML = """\
run_name: gpt-1b
unrelated: ${nothing.defines.this}
checkpoint:
  url: ${oc.env:RUNS}/${run_name}
  autoresume: true
  save_interval: 500
  memory_interval: 1h30m
  keep_last: 3
  keep_best: {metric: loss, mode: min}
  storage_options: {endpoint_url: "${oc.env:RUNS}"}
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNS", str(tmp_path))
    return tmp_path / "run.yaml"


def read(file, data):
    file.write_bytes(data if isinstance(data, bytes) else data.encode())
    return Config.of(read_yaml(file))


def test_the_section_is_resolved_and_the_rest_is_ignored(file):
    config = read(file, YAML)
    assert config.url == f"{file.parent}/gpt-1b" and config.storage_options == {
        "endpoint_url": str(file.parent)
    }
    assert (config.save_interval, config.memory_interval, config.keep_last) == (500, timedelta(minutes=90), 3)
    assert config.keep_best == ("loss", "min", 1)


@pytest.mark.parametrize(
    "data",
    [
        YAML.replace("\n", "\r\n"),
        b"\xef\xbb\xbf" + YAML.encode(),
        YAML.encode("utf-16"),
        YAML.replace("true", "True"),
        YAML.replace("true", "'yes'"),
        YAML.replace("500", '"500"'),
        YAML.replace("500", "5e2"),
        YAML.replace("500", "0500"),
        YAML.replace("1h30m", "90 min"),
        YAML + "  load_path:\n",
        YAML.replace(": 3\n", ":\t3\t# three\n"),
        YAML + "betas: !!python/tuple [0.9, 0.95]\nmodel: !new:speech.Model {}\n",
        YAML + "command: echo ${file%.*} ${{ github.sha }}\n",
        YAML + f"classes: {list(range(11_000))}\n",
        "lr: 1\nlr: 2\n" + YAML.replace("gpt-1b", "${size.name}") + "size: {name: gpt-1b}\n",
        "other: [!tag x, &n gpt-1b]\n" + YAML.replace("gpt-1b", "*n"),
        YAML.replace("${run_name}", "${run_name}${suffix}") + "suffix: ''\n",
    ],
    ids=range(17),
)
def test_a_file_as_people_save_it_means_the_same(file, data):
    assert read(file, data) == read(file, YAML)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("autoresume", "auto_resume", "'auto_resume'. Did you mean 'autoresume'?"),
        ("keep_last", "keeplast", "Did you mean 'keep_last'?"),
        ("true", "ture", "'autoresume': got 'ture'. Did you mean 'true'?"),
        ("500", "30ba", "'save_interval'"),
        ("500", "0", "'save_interval'"),
        ("500", "2.5", "'save_interval'"),
        ("500", "1:30", "'save_interval'"),
        ("500", "1.000", "'save_interval'"),
        ("keep_last: 3", "keep_last: true", "'keep_last'"),
        ("keep_last: 3", "format: zar", "Did you mean 'zarr'?"),
        ("keep_last: 3", "hyperparameters: scripts", "Did you mean 'script'?"),
        ("keep_last: 3", "hyperparameters: true", "match, script, checkpoint"),
        ("run_name: gpt-1b", "```yaml\nrun_name: gpt-1b", "belong to Markdown"),
        ("run_name: gpt-1b", "run_name: ???", "'run_name' has no value"),
        ("keep_last: 3", "background: false", "'memory_interval' needs"),
        ("memory_interval: 1h30m", "replicas: 1\n  background: no", "'replicas' needs"),
        ("memory_interval: 1h30m", "local_dir: /disk\n  background: no", "'local_dir' needs"),
        ("keep_last: 3", "replica: 1", "Did you mean 'replicas'?"),
        ("keep_last: 3", "replicas: 010", "from 0 to 8"),
        ("keep_last: 3", "outage_limit: 1:30", "'outage_limit'"),
        ("keep_last: 3", "local_dir: $TMPDIR/ckptio", "Write ${oc.env:TMPDIR}"),
        ("keep_last: 3", "local_dir: ${TMPDIR}/ckptio", "write ${oc.env:TMPDIR}"),
        ("keep_last: 3", "local_dir: /disk/{run_name}", "Write ${run_name}"),
        ("keep_last: 3", "local_dir: ${oc.env:NOT_SET_ANYWHERE,''}/ckptio", "in 'local_dir' has no value"),
        ("keep_last: 3", "listeners: [print]", "Pass listeners= to from_yaml"),
        ("keep_last: 3", "url: again", "duplicate key"),
        (", mode: min", "", "a mode"),
        ("checkpoint:", "checkpoints:", "Should 'checkpoints' be 'checkpoint'?"),
        ("${oc.env:RUNS}/", "${oc.env:NOT_SET_ANYWHERE}/", "NOT_SET_ANYWHERE"),
        ("gpt-1b", "", "has no value"),
        ("gpt-1b", "''", "${run_name} in 'url' has no value"),
        ("gpt-1b", "gpt-${job.size}\njob: {size: null}", "${job.size} in 'url' has no value"),
        ("gpt-1b", "${run_name}-2", "Cannot read"),
        ("gpt-1b", "!ref <name>", "line 1"),
        ("${oc.env:RUNS}/", "$RUNS/", "Write ${oc.env:RUNS}"),
        ("${oc.env:RUNS}/", "${RUNS}/", "write ${oc.env:RUNS}"),
        ("${run_name}", "{run_name}", "Write ${run_name}"),
        ('"${oc.env:RUNS}"', "${oc.env:RUNS}", "Put quotes"),
        ("checkpoint:", "trainer:\n checkpoint:", "under 'trainer'"),
        ("  url", "\turl", "line 4"),
        ("  url: ${oc.env:RUNS}/${run_name}\n", "", "'url' is missing"),
    ],
)
def test_a_mistake_is_named(file, old, new, words):
    file.write_text(YAML.replace(old, new))
    with pytest.raises(ckptio.ConfigError) as caught:
        ckptio.Checkpointer.from_yaml(file, {})
    assert words in str(caught.value) and str(file) in str(caught.value)


@pytest.mark.parametrize(
    ("typed", "meant"), [("", "match"), ("Script", "script"), ("' checkpoint '", "checkpoint")]
)
def test_hyperparameters_as_people_type_it(file, typed, meant):
    assert read(file, f"{YAML}  hyperparameters: {typed}\n").hyperparameters == meant


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("outage_limit", "", 3600),
        ("outage_limit", "0", 0),
        ("outage_limit", "0s", 0),
        ("outage_limit", "90", 90),
        ("outage_limit", "1h 30m", 5400),
        ("replicas", "", None),
        ("replicas", "0", 0),
        ("replicas", "'2'", 2),
        ("replicas", "8", 8),
        ("local_dir", "", None),
        ("local_dir", "/disk/a b/", "/disk/a b"),
        ("local_dir", "/disk/${run_name}", "/disk/gpt-1b"),
        ("local_dir", "~/snapshots", "/home/someone/snapshots"),
        ("local_dir", "snapshots", "/snapshots"),
    ],
)
def test_the_options_for_outages_and_lost_nodes_as_people_type_them(file, monkeypatch, name, typed, meant):
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.chdir("/")
    assert getattr(read(file, f"{YAML}  {name}: {typed}\n"), name) == meant


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("outage_limit", [-1, "", " ", False, "never", "nan", "400d", timedelta(-1)], "0, or a time"),
        ("replicas", [-1, 9, 1.5, True, "", "all", "inf"], "from 0 to 8"),
        ("local_dir", ["", " ", True, 3, ["/a", "/b"]], "path of a folder"),
        ("local_dir", ["s3://a:hunter2@b/c", "file:///disk"], "not a URL"),
        ("local_dir", ["$TMPDIR", "${TMPDIR}/a", "/disk/$job", "/disk/$(id -u)"], "only a shell fills in"),
        ("local_dir", ["~nobody-by-this-name/a"], "does not know"),
        ("local_dir", ["/a\0"], "NUL"),
    ],
)
def test_bad_values_for_outages_and_lost_nodes_are_refused(name, values, words):
    for value in values:
        with pytest.raises(ckptio.ConfigError, match=f"Bad value for '{name}'.*{words}") as caught:
            Config.of({"url": "a", name: value})
        assert "hunter2" not in str(caught.value)


def test_a_job_keeps_snapshots_if_an_option_asks_for_them(tmp_path):
    for options in ({"memory_interval": 5}, {"replicas": 1}, {"local_dir": tmp_path}):
        assert Config.of({"url": "a", **options}).keeps_snapshots
    for options in ({}, {"replicas": 0, "background": False}, {"outage_limit": timedelta(0)}):
        assert not Config.of({"url": "a", **options}).keeps_snapshots


def test_missing_huge_and_endless_files_are_refused(file):
    with pytest.raises(ckptio.ConfigError, match="No such file"):
        read_yaml(file)
    laughs = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}*a{n}]\n" for n in range(12))
    for data in (
        "#" * (2 << 20),
        "a: " + "[" * 100_000,
        laughs + YAML.replace("gpt-1b", "*a12"),
        "- a list",
        b"\xff\x00\x80",
    ):
        with pytest.raises(ckptio.ConfigError):
            read(file, data)


def test_overrides_win_and_spare_their_keys_interpolation(file, monkeypatch):
    monkeypatch.delenv("RUNS")
    file.write_text(YAML)
    with ckptio.Checkpointer.from_yaml(
        file, {}, url=file.parent / "other", storage_options={}, keep_last=None
    ) as c:
        assert (c.config.url, c.config.keep_last, c.config.save_interval) == (
            str(file.parent / "other"),
            None,
            500,
        )


def test_credentials_are_not_shown():
    assert "hunter2" not in repr(
        Config.of({"url": "s3://a:hunter2@b/c", "storage_options": {"secret": "hunter2"}})
    )
    for wrong in ({"storage_options": "secret=hunter2"}, {"load_path": ["s3://a:hunter2@b/c"]}):
        with pytest.raises(ckptio.ConfigError) as caught:
            Config.of({"url": "a", **wrong})
        assert "hunter2" not in str(caught.value)


def test_a_section_that_hydra_composed_gives_plain_options():
    section = OmegaConf.create({"url": "a", "storage_options": {"client_kwargs": {"region_name": "${url}"}}})
    options = Config.of({**section}).storage_options
    assert json.dumps(options) == '{"client_kwargs": {"region_name": "a"}}'


def test_without_autoresume_a_used_url_is_refused(url):
    with ckptio.Checkpointer(url, {"w": torch.ones(1)}, autoresume=False, background=False) as checkpointer:
        assert checkpointer.resume() == 0
        checkpointer.save(1)
    with pytest.raises(ckptio.AlreadyExistsError, match="autoresume is off"):
        ckptio.Checkpointer(url, {}, autoresume=False)


def test_the_keywords_the_fields_the_parsers_and_the_manual_name_the_same_options():
    names = [field.name for field in fields(Config)]
    assert names == list(PARSERS) and set(names) == {"url", *Options.__annotations__}
    assert re.findall(r"^    (\w+): ", inspect.getdoc(Options), re.M) == names[1:]
    table = (ROOT / "docs/configuration.md").read_text().partition("\n## ")[0]
    first_column = " ".join(re.findall(r"^\| (`.*?) \|", table, re.M))
    assert re.findall(r"`(\w+)`", first_column) == names
    assert tuple(KeepBest.__annotations__) == PARSERS["keep_best"]({"metric": "loss", "mode": "min"})._fields


@pytest.mark.parametrize(
    "name", [name for name, hint in Options.__annotations__.items() if get_origin(hint) is Literal]
)
def test_an_editor_offers_the_choices_that_the_parser_takes(name):
    choices = ", ".join(get_args(Options.__annotations__[name]))
    with pytest.raises(ckptio.ConfigError, match=rf"The choices are: {choices}\.$"):
        Config.of({"url": "a", name: "?"})


def test_listeners_come_from_any_iterable():
    assert Config.of({"url": "a"}).listeners == ()
    for given in ([print, repr], (print, repr), iter([print, repr])):
        assert Config.of({"url": "a", "listeners": given}).listeners == (print, repr)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (print, "Put a single one in brackets"),
        ("print", "got 'print'. Expected a list of callables"),
        (3, "got 3. Expected a list of callables"),
        ([print, "repr"], "item 1, of type str, is not callable"),
    ],
)
def test_what_is_not_a_list_of_listeners_is_refused(given, words):
    with pytest.raises(ckptio.ConfigError, match=f"Bad value for 'listeners'.*{words}"):
        Config.of({"url": "a", "listeners": given})


def test_options_are_checked_without_torch_or_a_yaml_parser():
    program = (
        "import sys; from ckptio.config import Config; Config.of({'url': 'a', 'storage_options': {'anon': 1}}); "
        "print(sys.modules.keys() & {'torch', 'omegaconf', 'yaml'})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True, cwd=ROOT).strip() == "set()"
