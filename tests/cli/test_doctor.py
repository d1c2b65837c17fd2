import os
import signal

import pytest
import torch

import ckptio
from ckptio.agent import admin, protocol
from ckptio.backends.posix import PosixBackend
from harness import ranks
from harness.proxy import Proxy, error
from tests.cli.runs import files, steps
from tests.support.gates import gated
from tests.support.parts_on_disk import NEW, OLD, dead_job, open_folder, part
from tests.support.training import eventually


def doctor(cli, url, *words, code=0):
    return cli("doctor", url, "--size", 2, "--json", *words, code=code).json


def checks(report):
    return {finding["check"]: finding["status"] for finding in report["storage"]}


ALL_OK = dict.fromkeys(["list", "create", "atomic create", "write", "read", "delete"], "ok")


def test_a_disk_passes_and_is_left_as_it_was(cli, run, tmp_path):
    (tmp_path / "empty").mkdir()
    before = files(tmp_path), sorted(tmp_path.rglob("*"))
    for url in (run, tmp_path / "empty", tmp_path / "new/run"):
        report = doctor(cli, url)
        assert checks(report) == ALL_OK
        assert all(finding["rate"] > 0 for finding in report["storage"][3:5])
    assert (
        cli("doctor", run, "--size", 0).line("atomic") == "ok atomic create 1 of 8 simultaneous writers won"
    )
    assert (files(tmp_path), sorted(tmp_path.rglob("*"))) == before


def test_s3_passes_and_is_left_empty(cli, minio, s3_url):
    assert checks(doctor(cli, s3_url)) == ALL_OK
    assert minio.keys(s3_url.split("/")[2]) == []


@pytest.mark.parametrize(("method", "failed"), [("GET", "list"), ("PUT", "create"), ("DELETE", "delete")])
def test_a_denied_permission_is_named(cli, minio, s3_url, monkeypatch, method, failed):
    with Proxy(minio.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        for denied in ["POST", method] if method == "DELETE" else [method]:
            proxy.inject(error(403, "AccessDenied"), method=denied)
        report = doctor(cli, s3_url, code=5)
    assert [check for check, status in checks(report).items() if status == "failed"] == [failed]
    assert "AccessDenied" in report["storage"][-1]["detail"]


def test_a_storage_that_replaces_files_fails(cli, tmp_path, monkeypatch):
    def replace(self, path, data):
        self.write(path, len(data), lambda: [memoryview(data)])
        return True

    monkeypatch.setattr(PosixBackend, "create", replace)
    assert checks(doctor(cli, tmp_path, code=5))["create"] == "failed"
    assert not list(tmp_path.iterdir())


def test_caveats_are_warnings(cli, tmp_path):
    assert cli("doctor", f"memory://{tmp_path.name}", "--size", 1).line("end with it").startswith("warning")


def test_options_are_shown_without_credentials(cli, minio, s3_url, tmp_path):
    (file := tmp_path / "run.yaml").write_text(
        f"checkpoint:\n  url: {s3_url}\n  save_interval: 90s\n  load_path: sftp://me:hunter22@127.0.0.1/base\n"
        f"  storage_options: {minio.options}\n"
    )
    text = cli("doctor", file, "--size", 0)
    assert text.line("save_interval") == "save_interval 0:01:30"
    for output in (text.out, str(doctor(cli, file))):
        assert "endpoint_url" in output and minio.secret not in output and "hunter22" not in output


def test_local_dir_is_shown_and_left_as_it_is(cli, tmp_path):
    url, local = str(tmp_path / "run"), str(tmp_path / "local")
    (file := tmp_path / "run.yaml").write_text(f"checkpoint:\n  url: {url}\n  local_dir: {local}\n")
    assert doctor(cli, url)["local_dir"] is None
    assert doctor(cli, file)["local_dir"] == {"path": local, "problem": None, "folders": []}

    dead = dead_job(local, part(1), part(2), part(2, rank=3), url=url)
    living = open_folder(local, job=NEW, node=1, url=url)
    living.write(*part(3))
    before = files(tmp_path)
    text = cli("doctor", file, "--size", 0)
    assert text.line(OLD) == f"dead job {OLD} node 0 227 kB step 10 of rank 0; step 20 of rank 0, 3"
    assert text.line(NEW) == f"running job {NEW} node 1 75.5 kB step 30 of rank 0"
    first, _ = doctor(cli, url, "--local-dir", local)["local_dir"]["folders"]
    assert (first["path"], first["steps"][1]) == (str(dead), {"step": 20, "ranks": [0, 3]})
    assert files(tmp_path) == before

    dead.parent.chmod(0o755)
    assert "open to other users" in cli("doctor", file, "--size", 0, code=5).line("failed")
    assert "needs the RUN" in cli("doctor", "--local-dir", local, code=2).err


def test_a_local_dir_that_only_a_job_can_resolve_stops_no_other_command(cli, run, tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text(f"checkpoint:\n  url: {run}\n  local_dir: ${{oc.env:SET_ONLY_IN_A_JOB}}\n")
    assert cli("ls", file, "--json").json == cli("ls", run, "--json").json
    assert "SET_ONLY_IN_A_JOB" in cli("doctor", file, code=2).err
    assert doctor(cli, file, "--local-dir", tmp_path)["options"]["local_dir"] == str(tmp_path)


def test_only_stale_streaming_memory_is_freed(cli, tmp_path, shared_memory):
    for name in ("990001_locals", "990001_barrier", "990002_locals", "unrelated"):
        (shared_memory / name).write_bytes(b"12345")

    def statuses(*words):
        return {memory["prefix"]: memory["status"] for memory in doctor(cli, tmp_path, *words)["streaming"]}

    with open(shared_memory / "990002_locals"):
        assert statuses("--dry-run") == {"990001": "dead", "990002": "in use"}
        assert statuses() == {"990001": "freed", "990002": "in use"}
    assert sorted(path.name for path in shared_memory.iterdir()) == ["990002_locals", "unrelated"]


def snapshot_and_die(url):
    checkpointer = ckptio.Checkpointer(url, {"w": torch.ones(1000)})
    checkpointer.save(7, durable=False).result()
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_dead_jobs_agent_commits_and_is_freed_and_a_living_one_stays(cli, tmp_path, monkeypatch):
    dead, living = str(tmp_path / "dead"), str(tmp_path / "living")
    addresses = protocol.addresses
    # With no run given, it would otherwise reach the agents of other tests.
    monkeypatch.setattr(
        protocol, "addresses", lambda url=None: addresses(url) if url else addresses(dead) + addresses(living)
    )

    def statuses(*words):
        return {agent["url"]: agent["status"] for agent in cli("doctor", "--json", *words).json["agents"]}

    try:
        assert ranks.outcomes(1, snapshot_and_die, dead) == [ranks.Died(-signal.SIGKILL)]
        (orphan,) = addresses(dead)
        eventually(lambda: admin.inquire(orphan, 60).steps)  # It may not have read the snapshot yet.
        with ckptio.Checkpointer(living, {"w": torch.ones(4)}) as checkpointer:
            checkpointer.save(0).result()  # An agent that is still starting answers no one.
            assert statuses("--dry-run") == {dead: "dead", living: "running"}
            assert "holds step 7" in cli("doctor", "--dry-run").line(dead)
            assert statuses(living, "--size", 0) == {living: "running"}
            assert statuses() == {dead: "freed", living: "running"}
            assert steps(dead) == [7] and not addresses(dead)
            assert checkpointer.save(1).result().step == 1
    finally:
        for address in addresses(dead):
            admin.dismiss(address)


def snapshot_and_die_on_a_full_disk(url):
    (url.parent / "fail").write_text("rank")
    snapshot_and_die(gated(url))


def test_an_agent_whose_rescue_has_failed_is_left_to_try_again(cli, url, monkeypatch):
    monkeypatch.setattr("ckptio.cli.doctor._EXIT_WAIT", 0)
    assert ranks.outcomes(1, snapshot_and_die_on_a_full_disk, url) == [ranks.Died(-signal.SIGKILL)]
    (agent,) = cli("doctor", url, "--size", 0, "--json").json["agents"]
    assert agent["status"] == "rescuing" and "No space left" in agent["problem"]
    (url.parent / "fail").unlink()
    eventually(lambda: steps(url) == [7])
