"""The check starts where the real run would, and changes nothing of it."""

import os
import shutil
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckptio
from ckptio.agent import protocol
from ckptio.check import CHECK_VARIABLE
from ckptio.cli import main
from ckptio.integrations.dcp import Writer
from harness import ranks
from tests.check.forked import check_forked
from tests.check.script import train


def contents(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in (folder, *folder.rglob("*"))
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run with the checkpoints of steps 10 and 20."""
    path = tmp_path_factory.mktemp("trained") / "run"
    ranks.run(1, train, str(path), ["25-steps", "keeps-all"])
    return path


def test_it_starts_from_the_newest_checkpoint_and_writes_nothing(trained, url, tmp_path):
    shutil.copytree(trained, url)
    before = contents(tmp_path)
    verdict = check_forked(train, str(url), [f"local_dir={tmp_path / 'local'}", "skip"])
    assert not verdict.faults
    assert (verdict.start_url, verdict.start_step, verdict.saved_step) == (str(url), 20, 23)
    assert contents(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize(("habit", "start"), [("newest", 20), ("step-10", 10)])
def test_a_new_run_starts_from_its_load_path(trained, url, habit, start):
    before = contents(trained)
    verdict = check_forked(train, str(url), [f"load_path={trained}", habit])
    assert (verdict.start_url, verdict.start_step) == (str(trained), start)
    assert not verdict.faults and not verdict.notes
    assert contents(trained) == before and not url.exists()


@pytest.mark.slow
def test_a_fine_tune_starts_at_step_0(trained, url):
    verdict = check_forked(train, str(url), [f"load_path={trained}", "only-model"])
    assert not verdict.faults and (verdict.start_step, verdict.saved_step) == (0, 3)


@pytest.mark.slow
def test_it_follows_a_rollback(trained, url):
    shutil.copytree(trained, url)
    assert main(["rollback", str(url), "--step", "10"]) == 0
    verdict = check_forked(train, str(url), [])
    assert not verdict.faults and verdict.start_step == 10


@pytest.mark.slow
def test_a_fixed_step_is_noted(trained):
    verdict = check_forked(train, str(trained), ["step-10"])
    assert not verdict.faults and verdict.start_step == 10
    assert "resume(10)" in verdict.notes[0]


@pytest.mark.slow
def test_a_run_that_the_real_job_would_refuse_is_refused(trained):
    with pytest.raises(ckptio.AlreadyExistsError, match="autoresume is off"):
        check_forked(train, str(trained), ["no-autoresume"])


def _train_on_read_only_storage(url):
    from ckptio.backends import open_backend

    backend = type(open_backend(url))

    def refusing(method):
        def call(self, *args, **kwargs):
            assert self.url != url, f"{method.__name__} was called on the real run"
            return method(self, *args, **kwargs)

        return call

    for name in ("create", "write", "publish", "delete", "delete_folder"):
        setattr(backend, name, refusing(getattr(backend, name)))
    train(url, [])


@pytest.mark.slow
def test_a_run_in_s3_needs_no_right_to_write(trained, s3_url):
    assert main(["cp", str(trained), s3_url]) == 0
    verdict = check_forked(_train_on_read_only_storage, s3_url)
    assert not verdict.faults and verdict.start_step == 20


def _die_with_a_snapshot(url, local_dir):
    ckpt = ckptio.Checkpointer(url, {"weights": torch.ones(4)}, local_dir=local_dir)
    ckpt.resume()
    ckpt.save(7, durable=False).result()
    (agent,) = _agents_of(os.getpid())
    agent.kill()
    os.kill(os.getpid(), signal.SIGKILL)


def _agents_of(pid):
    import psutil

    return [
        child for child in psutil.Process(pid).children(recursive=True) if "ckptio.agent" in child.cmdline()
    ]


@pytest.mark.slow
def test_a_dead_jobs_snapshot_is_left_alone(url, tmp_path):
    (outcome,) = ranks.outcomes(1, _die_with_a_snapshot, str(url), str(tmp_path / "local"))
    assert outcome == ranks.Died(-signal.SIGKILL)
    before = contents(tmp_path)
    verdict = check_forked(train, str(url), [f"local_dir={tmp_path / 'local'}"])
    assert not verdict.faults and verdict.start_step is None
    assert contents(tmp_path) == before and not protocol.addresses(str(url))


def test_a_rank_that_cannot_see_the_check_does_not_train(url, tmp_path, monkeypatch):
    monkeypatch.setenv(CHECK_VARIABLE, str(tmp_path / "elsewhere"))
    with pytest.raises(ckptio.ConfigError, match="--scratch"):
        ckptio.Checkpointer(url, {})
    assert not url.exists()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_dcp_adapter_refuses_to_write(url, tmp_path, monkeypatch):
    monkeypatch.setenv(CHECK_VARIABLE, str(tmp_path))
    with pytest.raises(dcp.CheckpointException, match="cannot check a script that saves with dcp"):
        dcp.save({"weights": torch.ones(2)}, storage_writer=Writer(url), no_dist=True)
    assert not url.exists()
