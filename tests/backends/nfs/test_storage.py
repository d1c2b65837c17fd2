"""The posix backend on two NFS clients. A test of a stale cache first shows that the cache is stale."""

import os
import uuid

import pytest

from backends.nfs import guest
from backends.nfs.rig import MOUNTS, together
from ckptio import NotFoundError
from tests.backends.nfs import on_guest
from tests.backends.nfs.on_guest import backend, names, seems_absent, write

pytestmark = pytest.mark.nfs


def test_the_contract(clients, folder):
    status, output = clients[0].call(on_guest.run_contract, folder)
    assert status == 0, output


def hide(clients, folder, missed, path="a/b/file"):
    """Have the first client write a file, while the second remembers that `missed` was not there."""
    one, two = clients
    missed = f"{folder}/{missed}".rstrip("/")
    one.call(os.makedirs, os.path.dirname(missed), 0o777, True)
    # The export's root is old, and its attributes could otherwise expire just after the write.
    two.call(on_guest.renew_attributes, os.path.dirname(folder))
    for _ in range(20):  # Attributes expire sooner in a folder that has just changed.
        two.call(os.listdir, os.path.dirname(os.path.dirname(missed)))
        assert two.call(seems_absent, missed)
    one.call(write, folder, path, b"data")
    assert two.call(seems_absent, missed), "the client's cache is not stale"
    return two


MISSED = pytest.mark.parametrize("missed", ["", "a", "a/b", "a/b/file"], ids=["run", "top", "folder", "file"])


@MISSED
def test_a_listing_sees_through_a_stale_cache(clients, folder, missed):
    assert hide(clients, folder, missed).call(names, folder, "a/b") == ["file"]


@MISSED
def test_a_read_sees_through_a_stale_cache(clients, folder, missed):
    assert hide(clients, folder, missed).call(backend, folder, "get", "a/b/file", 9) == b"data"


@MISSED
def test_create_sees_through_a_stale_cache(clients, folder, missed):
    assert not hide(clients, folder, missed).call(backend, folder, "create", "a/b/file", b"other")
    assert clients[0].call(backend, folder, "get", "a/b/file", 9) == b"data"


@MISSED
def test_a_write_sees_through_a_stale_cache(clients, folder, missed):
    hide(clients, folder, missed).call(write, folder, "a/b/more", b"more")
    assert clients[0].call(names, folder, "a/b") == ["file", "more"]


@MISSED
def test_a_deletion_sees_through_a_stale_cache(clients, folder, missed):
    hide(clients, folder, missed).call(backend, folder, "delete", ["a/b/file"])
    assert clients[0].call(names, folder, "a/b") == []


@pytest.mark.parametrize("version", ["4.2", "3", "3,nordirplus"])
def test_a_file_added_in_the_clock_tick_of_a_listing_is_seen(clients, version):
    """Without READDIRPLUS, which clients give up in a large folder, a listing cures no missing name."""
    one, two = clients
    if version not in MOUNTS:
        two.call(guest.mount_export, "/run/nfs/plain", f"vers={version},nolock,nosharecache")
    name = uuid.uuid4().hex
    folder, theirs = f"{MOUNTS['4.2']}/{name}", f"{MOUNTS.get(version, '/run/nfs/plain')}/{name}"
    one.call(write, folder, "seed", b"x")
    one.begin(on_guest.add_during_listings, folder, one.address, 150)
    seen = two.call(on_guest.list_during_additions, theirs, one.address, 150)
    one.finish()
    assert all(seen)
    if version != "4.2" and not seen:
        pytest.skip("no two additions fell within one tick of the server's clock")


@pytest.mark.parametrize("repeat", range(10))
def test_a_folder_that_another_client_replaced(clients, folder, repeat):
    """Only now and then does a client of version 4 open the deleted file from its cache."""
    one, two = clients
    for name in ("old", "new", "newer"):
        one.call(write, folder, f"a/b/{name}", b"data")
        assert two.call(names, folder, "a/b") == [name]
        assert two.call(backend, folder, "get", f"a/b/{name}", 9) == b"data"
        one.call(backend, folder, "delete", [f"a/b/{name}"])
        for emptied in ("a/b", "a"):
            one.call(backend, folder, "delete_folder", emptied)
    with pytest.raises(NotFoundError):
        two.call(backend, folder, "get", "a/b/newer", 9)
    assert two.call(names, folder, "a/b") == []
    two.call(backend, folder, "delete", ["a/b/newer"])
    two.call(backend, folder, "delete_folder", "a/b")
    assert two.call(backend, folder, "create", "a/b/again", b"x")


def test_a_file_that_is_deleted_under_a_reader_is_whole_or_not_found(clients, folder):
    one, two = clients
    one.call(write, folder, "file", b"data")
    two.call(on_guest.hold_open, folder, "file")
    one.call(backend, folder, "delete", ["file"])
    try:
        outcome = two.call(on_guest.read_held)
    except NotFoundError:
        outcome = None
    assert outcome in (b"data", None)


def test_a_folder_that_is_deleted_under_a_listing_is_empty(clients, folder):
    one, two = clients
    one.call(os.makedirs, f"{folder}/a")
    two.call(on_guest.hold_listing, folder, "a")
    one.call(backend, folder, "delete_folder", "a")
    assert two.call(on_guest.read_held) == []


def test_deleting_an_open_file_shows_no_leftover(clients, folder):
    one, _ = clients
    one.call(write, folder, "a/file", b"data")
    one.call(on_guest.hold_open, folder, "a/file")
    one.call(backend, folder, "delete", ["a/file"])
    assert one.call(os.listdir, f"{folder}/a")[0].startswith(".nfs")
    seen = one.call(names, folder, "a")
    one.call(backend, folder, "delete_folder", "a")
    assert one.call(on_guest.read_held) == b"data"
    assert seen == []


def test_a_race_between_clients_has_one_winner(clients, folder):
    first, second = together(clients, on_guest.race, folder, clients[0].address, 50)
    assert [one + two for one, two in zip(first, second, strict=True)] == [1] * 50


def test_a_mount_is_told_from_the_clients_own_disk(clients, folder):
    assert clients[0].call(backend, folder, "is_remote")
    assert not clients[0].call(backend, "/run/tmp/own", "is_remote")
