"""The examples of docs/storage-formats.md run, and docs/format.md describes what is stored."""

import json
import re

import pytest
import xxhash

import ckptio
from ckptio.format import records
from tests.store.runs import job, save, weights
from tests.support.manual import ROOT, blocks
from tests.support.training import bits


def test_the_zarr_example_reads_a_checkpoint(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weight = weights(0, 300, 4)
    with job("run", {"model": {"wte.weight": weight}}, format="zarr") as checkpointer:
        save(checkpointer, 500)
    (row,) = cli("ls", "run", "--json").json
    names = {}
    exec(re.sub(r"step-[\w-]+", row["attempt"], blocks("docs/storage-formats.md", "python")[0]), names)
    assert names["rows"].tobytes() == names["same"].tobytes() == bits(weight[100:200])


def test_a_run_has_the_layout_and_the_envelope_shown(url):
    def outline(name):
        return re.sub(r"[0-9a-f]{32}", "<digest>", name).translate(str.maketrans("123456789abcdef", "0" * 15))

    with job(url, {"w": weights(0, 4)}) as checkpointer:
        save(checkpointer, 500)
        ckptio.annotate(url, 500, metrics={"loss": 1.0})
        paths = [
            (len(path.relative_to(url).parts), path.name + "/" * path.is_dir()) for path in url.rglob("*")
        ]
    shown = re.findall(r"^( +)(\S+)", blocks("docs/format.md", "text")[0], re.M)
    assert sorted((depth, outline(name)) for depth, name in paths) == sorted(
        (len(indent) // 2, outline(name)) for indent, name in shown
    )
    (envelope,), stored = blocks("docs/format.md", "json"), (url / "commits/000000000001.json").read_text()
    digest = xxhash.xxh3_128_hexdigest(stored[54:-2].encode())
    start = re.sub("<.*>", digest, envelope).replace('"sequence":7', '"sequence":1').removesuffix("}}\n")
    assert stored.startswith(start) and stored.endswith("}}\n")
    assert json.loads(stored).keys() == json.loads(envelope).keys()


@pytest.mark.parametrize("record", ["Commit", "Index", "Table", "Entry", "Copy", "Section", "File", "Pieces"])
def test_every_stored_field_is_described(record):
    page = (ROOT / "docs/format.md").read_text()
    fields = getattr(records, record).__struct_fields__
    assert [name for name in fields if not re.search(rf"[`.]{name}[`.]", page)] == []
