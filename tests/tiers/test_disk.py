"""Parts under `local_dir`: written whole, found by a restart, private, and bounded."""

import errno
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from msgspec import structs

from ckptio import threads
from ckptio.backends.buffers import aligned
from ckptio.errors import CheckpointError, ConfigError, CorruptError, StorageError
from ckptio.tiers import disk_file, disk_folders
from ckptio.tiers.disk import check_local_dir, find_parts, remove_dead_jobs
from tests.support.manual import ROOT
from tests.support.parts_on_disk import MB, NEW, OLD, URL, dead_job, found, open_folder, part, read

NOBODY = 65534


def files(folder):
    return sorted(path.name for path in Path(folder).rglob("*") if path.is_file())


@pytest.fixture
def local(tmp_path):
    return str(tmp_path / "local")


@pytest.mark.parametrize("size", [0, 1, 4096, 3 * MB, 5 * MB + 17])
@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "unaligned"])
def test_a_part_comes_back_as_it_was_written(local, monkeypatch, size, offset):
    monkeypatch.setattr(disk_file, "_REQUEST_SIZE", MB)
    summary, record, data = part(size=size)
    moved = aligned(len(data) + 1)[offset : offset + len(data)]
    moved[:] = data
    dead_job(local, (summary, record, moved))
    assert found(local) == [(1, 0)]
    (copy,) = find_parts(local, URL, 60)
    assert read(copy, size // 3, size // 2) == data[size // 3 : size // 2]
    assert read(copy, size // 2, size + 100) == data[size // 2 : size]


def test_a_living_job_is_not_read_and_readers_do_not_take_each_other_for_one(local):
    folder = open_folder(local)
    folder.write(*part())
    assert found(local) == []
    folder.unlock()
    with disk_folders.visiting(folder.path):
        assert found(local) == [(1, 0)]


def test_nodes_and_threads_share_one_local_dir(local):
    nodes = [open_folder(local, node=node) for node in range(2)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda rank: nodes[rank % 2].write(*part(rank=rank, size=MB + rank)), range(8)))
    nodes[0].remove()
    nodes[1].unlock()
    assert found(local) == [(1, 1), (1, 3), (1, 5), (1, 7)]


def test_a_part_is_synced_before_it_has_its_name_and_its_folders_after(local, monkeypatch):
    folder = open_folder(local)
    synced = []
    fsync = os.fsync

    def record_fsync(fd):
        synced.append((Path(os.readlink(f"/proc/self/fd/{fd}")), files(local)))
        fsync(fd)

    monkeypatch.setattr(os, "fsync", record_fsync)
    folder.write(*part())
    (file, names_then), *later = synced
    assert file.suffix == ".tmp" and names_then == [file.name]
    durable_folders = {path for path, names in later if names == ["save-1-rank-0.part"]}
    assert durable_folders >= {folder.path, *folder.path.parents[:4]}


def test_dropped_parts_are_gone_and_their_files_serve_again(local):
    folder = open_folder(local)
    inodes = set()
    for number, size in enumerate([90_000, 90_000, 200_000, 10, 0, 70_000], 1):
        for rank in range(2):
            folder.write(*part(number, rank, size))
        inodes |= {path.stat().st_ino for path in folder.path.iterdir()}
        folder.keep_only({number})
    folder.unlock()
    assert found(local) == [(6, 0), (6, 1)]
    assert len(files(local)) == len(inodes) == 4


def test_keep_only_spares_a_write_in_progress(local, monkeypatch):
    folder = open_folder(local)
    monkeypatch.setattr(disk_file, "write_direct", calling_first(lambda: folder.keep_only([])))
    folder.write(*part())
    folder.unlock()
    assert found(local) == [(1, 0)]


def calling_first(action, write=disk_file.write_direct):
    def act_and_write(fd, data):
        action()
        write(fd, data)

    return act_and_write


KILLED_AGENT = """
import sys, time
from ckptio.tiers import disk_file
from tests.support.parts_on_disk import MB, open_folder, part

folder = open_folder(sys.argv[1])
for number in (1, 2):
    folder.write(*part(number, size=MB))
folder.keep_only([2])

def write_half(fd, data, write=disk_file.write_direct):
    write(fd, data[: len(data) // 2])
    print("writing", flush=True)
    time.sleep(600)

disk_file.write_direct = write_half
folder.write(*part(3, size=MB))
"""


def test_a_killed_agent_leaves_only_whole_parts_and_its_replacement_takes_them_over(local):
    with subprocess.Popen(
        [sys.executable, "-c", KILLED_AGENT, local], stdout=subprocess.PIPE, cwd=ROOT
    ) as agent:
        try:
            assert agent.stdout.readline() == b"writing\n"
            assert found(local) == []
        finally:
            agent.send_signal(signal.SIGKILL)
    assert found(local) == [(2, 0)] and len(files(local)) == 2

    replacement = open_folder(local)
    assert found(local) == []
    replacement.keep_only([2])
    assert files(local) == ["save-2-rank-0.part"]
    replacement.write(*part(3))
    replacement.unlock()
    assert found(local) == [(2, 0), (3, 0)]


def test_two_agents_never_write_to_one_folder(local, monkeypatch):
    monkeypatch.setattr(disk_folders, "_LOCK_WAIT", 0.02)
    first, second = open_folder(local), open_folder(local)
    first.write(*part())
    with pytest.raises(StorageError, match="Another process holds"):
        second.write(*part(2))
    second.keep_only([])
    first.unlock()
    second.write(*part(2))
    second.unlock()
    assert found(local) == [(1, 0), (2, 0)]


def test_a_deleted_folder_is_made_and_locked_again(local, monkeypatch):
    folder = open_folder(local)
    folder.write(*part(1))
    with monkeypatch.context() as patch:
        patch.setattr(disk_file, "write_direct", calling_first(lambda: shutil.rmtree(local)))
        with pytest.raises(StorageError, match="No such file"):
            folder.write(*part(2))
    folder.keep_only([1])
    folder.write(*part(3))
    assert found(local) == []
    folder.unlock()
    assert found(local) == [(3, 0)]


def test_a_copy_whose_file_has_gone_raises_our_errors(local):
    dead_job(local)
    (copy,) = find_parts(local, URL, 60)
    shutil.rmtree(local)
    for action in (copy.encoded_record, lambda: read(copy)):
        with pytest.raises(CheckpointError, match="does not exist"):
            action()


@pytest.mark.parametrize("call", ["posix_fallocate", "write", "fsync"])
def test_a_failing_disk_leaves_nothing_half_made(local, monkeypatch, call):
    def fail(*arguments):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    folder = open_folder(local)
    folder.write(*part(1))
    with (
        monkeypatch.context() as patch,
        pytest.raises(StorageError, match=r"save-2-rank-0\.part: Input/output"),
    ):
        patch.setattr(os, call, fail)
        folder.write(*part(2))
    assert files(local) == ["save-1-rank-0.part"]


def test_a_stalled_write_gives_up_and_never_appears(local, monkeypatch):
    folder = open_folder(local, timeout=0.5)
    recovered = threading.Event()
    monkeypatch.setattr(disk_file, "write_direct", calling_first(lambda: recovered.wait(60)))
    before = set(threading.enumerate())
    with pytest.raises(StorageError, match="no progress"):
        folder.write(*part())
    folder.unlock()
    recovered.set()
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
    assert files(local) == []


def test_a_keep_only_that_gave_up_does_not_drop_newer_parts_later(local, monkeypatch):
    monkeypatch.setattr(threads, "_GRACE_SECONDS", 0)
    folder = open_folder(local)
    folder.write(*part(2))
    folder._timeout = 0.1
    before = set(threading.enumerate())
    with folder._changing, pytest.raises(StorageError, match="no progress"):
        folder.keep_only([1])
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
    folder.unlock()
    assert found(local) == [(2, 0)]


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 10 MiB."""
    mount = ["mount", "-t", "tmpfs", "-o", "size=10m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    yield str(tmp_path)
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_refuses_a_part_early_and_keeps_the_others(small_disk):
    folder = open_folder(small_disk)
    folder.write(*part(1, size=5 * MB))
    with pytest.raises(StorageError, match="too full"):
        folder.write(*part(2, size=4 * MB + 3 * MB // 4))  # It would just fit.
    assert files(small_disk) == ["save-1-rank-0.part"]
    folder.write(*part(3, size=4 * MB))
    folder.unlock()
    assert found(small_disk) == [(1, 0), (3, 0)]


def test_spares_give_way_on_a_full_disk_and_a_dead_jobs_parts_do_not(small_disk):
    old, new = open_folder(small_disk), open_folder(small_disk, job=NEW)
    for number in (1, 2):
        old.write(*part(number, size=3 * MB))
    old.keep_only([2])
    old.unlock()
    new.write(*part(3, rank=1, size=3 * MB))
    new.keep_only([])
    new.write(*part(4, size=6 * MB))
    new.unlock()
    assert found(small_disk) == [(2, 0), (4, 0)]


def test_a_full_disk_does_not_keep_a_job_from_starting(small_disk, caplog):
    subprocess.run(["mount", "-o", "remount,nr_inodes=2", small_disk], check=True)
    check_local_dir(small_disk, URL)
    assert "No space left" in caplog.text
    with pytest.raises(StorageError, match="No space left"):
        open_folder(small_disk).write(*part())


def test_a_flipped_bit_is_noticed_or_left_to_the_checksums_of_the_stream(local, caplog):
    summary, record, data = part()
    (file,) = dead_job(local).iterdir()
    whole = file.read_bytes()
    record_start = whole.index(record)

    @contextmanager
    def flipped(position):
        with file.open("r+b", buffering=0) as opened:
            os.pwrite(opened.fileno(), bytes([whole[position] ^ 1 << position % 8]), position)
            yield find_parts(local, URL, 60)
            os.pwrite(opened.fileno(), whole[position : position + 1], position)

    for position in range(record_start):
        caplog.clear()
        with flipped(position) as copies:
            assert not copies and str(file) in caplog.text
    with flipped(record_start) as (copy,), pytest.raises(CorruptError, match="digest"):
        copy.record()
    with flipped(record_start + len(record)):  # The padding.
        assert found(local) == [(1, 0)]
    with flipped(len(whole) - 1) as (copy,):
        assert read(copy)[:-1] == data[: summary.size - 1] and read(copy) != data[: summary.size]


def with_summary(**changes):
    summary, record, data = part()
    return disk_file.encode_head(URL, structs.replace(summary, **changes), record) + data[: summary.size]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda whole: b"", "does not begin"),
        (lambda whole: b"something else" * 10, "does not begin"),
        (lambda whole: whole[:60], "damaged header"),
        (lambda whole: whole[:-1], "were written"),
        (lambda whole: whole + b"\0", "were written"),
        (lambda whole: whole[:8] + b"\2" + whole[9:], "of version 2"),
        (lambda whole: whole[:12] + b"\xff" * 4 + whole[16:], "damaged header"),
        (lambda whole: with_summary(size=1 << 60), "were written"),
        (lambda whole: with_summary(rank=8), "impossible"),
        (lambda whole: with_summary(rank="0"), "malformed"),
    ],
)
def test_a_bad_file_is_passed_over_with_a_warning(local, caplog, damage, words):
    file = dead_job(local, part(rank=0), part(rank=1)) / "save-1-rank-0.part"
    file.write_bytes(damage(file.read_bytes()))
    assert found(local) == [(1, 1)] and words in caplog.text


def test_another_runs_parts_are_never_served(local, caplog):
    folder = dead_job(local)
    other = "/runs/not-\udcffunicode"
    assert found(local, other) == [] and not caplog.text
    folder.parent.rename(disk_folders.run_folder(local, other))
    assert found(local, other) == [] and "another run" in caplog.text


@pytest.mark.parametrize("umask", [0, 0o277])
def test_all_is_private_whatever_the_umask(tmp_path, umask):
    before = os.umask(umask)
    try:
        check_local_dir(str(tmp_path), URL)
        dead_job(str(tmp_path))
    finally:
        os.umask(before)
    modes = [stat.filemode(path.stat().st_mode) for path in sorted(tmp_path.rglob("*"))]
    assert modes == ["drwx------"] * 3 + ["-rw-------"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("file", "is a file"),
        ("file/below", "Not a directory"),
        ("broken", "broken link"),
        ("run", "inside the run's folder"),
        ("link-to-run/below", "inside the run's folder"),
    ],
)
def test_a_local_dir_that_cannot_serve_is_refused(tmp_path, name, words):
    (tmp_path / "file").touch()
    (tmp_path / "broken").symlink_to("nowhere")
    (tmp_path / "link-to-run").symlink_to("run")
    with pytest.raises(ConfigError, match=words):
        check_local_dir(str(tmp_path / name), str(tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_local_dir_may_be_a_link_and_may_hold_the_run(tmp_path):
    (tmp_path / "link").symlink_to(".")
    check_local_dir(str(tmp_path / "link"), str(tmp_path / "run"))
    dead_job(str(tmp_path / "link"))
    assert found(str(tmp_path)) == [(1, 0)]


def move_behind_a_link(folder):
    folder.rename(folder.with_name("elsewhere"))
    folder.symlink_to("elsewhere")


def give_away(folder):
    if os.geteuid():
        pytest.skip("needs root")
    os.chown(folder, NOBODY, NOBODY)


@pytest.mark.parametrize("level", [0, 1], ids=["of the run", "of the user"])
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (move_behind_a_link, "symbolic link"),
        (lambda folder: folder.chmod(0o770), "open to other users"),
        (give_away, "belongs to another user"),
    ],
)
def test_a_folder_that_is_not_private_is_neither_used_nor_cleaned(local, caplog, level, spoil, words):
    spoil(dead_job(local).parents[level])
    with pytest.raises(ConfigError, match=words):
        check_local_dir(local, URL)
    with pytest.raises(StorageError, match=words):
        open_folder(local, job=NEW).write(*part(2))
    assert found(local) == [] and words in caplog.text
    remove_dead_jobs(local, URL, but=NEW)
    assert files(local) == ["save-1-rank-0.part"]


ANOTHER_USER = f"""
import os, sys
import pytest
from ckptio.errors import ConfigError
from ckptio.tiers.disk import check_local_dir, remove_dead_jobs
from tests.support.parts_on_disk import NEW, URL, dead_job, found, part

local, warm_up = sys.argv[1:]
dead_job(warm_up)  # Imports all, while that is allowed.
found(warm_up)
os.setuid({NOBODY})
check_local_dir(local, URL)
assert found(local) == []
dead_job(local, part(2))
assert found(local) == [(2, 0)]
remove_dead_jobs(local, URL, but=NEW)
with pytest.raises(PermissionError):
    os.listdir(f"{{local}}/ckptio-0")
with pytest.raises(ConfigError, match="Permission denied"):
    check_local_dir(f"{{local}}/read-only", URL)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_users_share_a_local_dir_and_nothing_in_it(tmp_path):
    with tempfile.TemporaryDirectory() as local:
        os.chmod(local, 0o1777)
        os.mkdir(f"{local}/read-only", 0o755)
        dead_job(local)
        subprocess.run(
            [sys.executable, "-c", ANOTHER_USER, local, tmp_path], check=True, cwd=ROOT, timeout=120
        )
        assert found(local) == [(1, 0)] and sorted(os.listdir(local)) == ["ckptio-0", "read-only"]


def test_a_clean_end_leaves_an_empty_local_dir(local):
    check_local_dir(local, URL)
    folder = open_folder(local)
    for number in (1, 2):
        folder.write(*part(number))
    folder.keep_only([2])
    folder.remove()
    with pytest.raises(StorageError, match="job has ended"):
        folder.write(*part(3))
    folder.keep_only([])
    folder.unlock()
    folder.remove()
    assert os.listdir(local) == []


def test_jobs_start_while_others_end_and_clean_up(local, caplog):
    def live_and_end(index):
        url, job = f"{URL}-{index % 2}", f"{index:012}"
        for _ in range(25):
            check_local_dir(local, url)
            folder = open_folder(local, job=job, url=url)
            folder.write(*part(size=1))
            remove_dead_jobs(local, url, but=job)
            assert os.listdir(folder.path) == ["save-1-rank-0.part"]
            folder.remove()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(live_and_end, range(4)))
    assert os.listdir(local) == [] and not caplog.text


def test_dead_jobs_of_this_run_go_and_those_of_others_after_a_week(local):
    gone = [dead_job(local), dead_job(local, node=1), dead_job(local, url="/old")]
    living = [open_folder(local, job="c" * 12), open_folder(local, url="/old-but-alive")]
    staying = [dead_job(local, job=NEW), dead_job(local, url="/recent"), *(folder.path for folder in living)]
    for folder, days in ((gone[2], 8), (living[1].path, 8), (staying[1], 6)):
        os.utime(folder, (time.time() - days * 86400,) * 2)
    remove_dead_jobs(local, URL, but=NEW)
    assert sorted(Path(local).glob("*/*/*")) == sorted(staying)
    assert not gone[2].parent.exists()


def test_only_our_own_files_are_deleted_and_no_link_is_followed(local, tmp_path):
    outside = dead_job(str(tmp_path / "outside"), part(2))
    folder = dead_job(local)
    (folder / "notes.txt").touch()
    (folder / "save-2-rank-0.part").symlink_to(outside / "save-2-rank-0.part")
    os.mkfifo(folder / "save-3-rank-0.part")
    (folder.parent / f"job-{OLD}-node-1").symlink_to(outside)
    assert found(local) == [(1, 0)]
    remove_dead_jobs(local, URL, but=NEW)
    assert sorted(os.listdir(folder)) == ["notes.txt", "save-2-rank-0.part", "save-3-rank-0.part"]
    assert found(str(tmp_path / "outside")) == [(2, 0)]


def test_a_missing_local_dir_has_no_parts_and_is_not_made(local, caplog):
    assert found(local) == []
    remove_dead_jobs(local, URL, but=NEW)
    assert not os.path.exists(local) and not caplog.text
