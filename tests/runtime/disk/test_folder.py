"""The files: what counts as a hit, who can read them, and what the limit removes."""

import errno
import hashlib
import os
import shutil
import stat
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shohin.runtime.disk.folder import NOTE_BYTES, Folder
from tests.support.disk_rig import files_in, needs_kv_disk

pytestmark = needs_kv_disk

SIZE, FILE = 52, 100


def name(number):
    return hashlib.sha256(b"%d" % number).digest()


def content(number):
    return (name(number) * 2)[:SIZE]


def write(folder, number, used=None):
    return folder.write(name(number), memoryview(content(number)), used or time.time_ns())


def read(folder, number):
    into = bytearray(SIZE)
    return bytes(into) if folder.read(name(number), memoryview(into)) else None


def path_of(folder, number):
    return folder.path / f"{name(number).hex()}.shohin-kv"


def present(folder, count):
    return [number for number in range(count) if read(folder, number) == content(number)]


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "new" / "kv", 10 * FILE)


def test_only_its_owner_can_read_a_file_or_list_them(folder):
    before = os.umask(0)
    try:
        assert write(folder, 0)
    finally:
        os.umask(before)
    paths = folder.path.parent, folder.path, *folder.path.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o700, 0o600, 0o600]
    folder.path.chmod(0o755)
    folder.prepare()
    assert stat.S_IMODE(folder.path.stat().st_mode) == 0o700


def test_a_file_that_is_cut_short_lengthened_or_changed_anywhere_is_a_miss(folder):
    write(folder, 0)
    whole = path_of(folder, 0).read_bytes()
    changed = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(FILE)]
    for damaged in *changed, *(whole[:end] for end in range(FILE)), whole + b"\0", bytes(FILE):
        path_of(folder, 0).write_bytes(damaged)
        assert read(folder, 0) is None
    path_of(folder, 0).write_bytes(whole)
    assert read(folder, 0) == content(0)


@pytest.mark.parametrize("kind", ["another's bytes", "link", "pipe", "folder"])
def test_what_is_foreign_is_a_miss(folder, tmp_path, kind):
    write(folder, 0), write(folder, 1)
    path = path_of(folder, 0)
    elsewhere = path.rename(tmp_path / "elsewhere")
    {
        "another's bytes": lambda: shutil.copy(path_of(folder, 1), path),
        "link": lambda: path.symlink_to(elsewhere),
        "pipe": lambda: os.mkfifo(path),
        "folder": path.mkdir,
    }[kind]()
    assert read(folder, 0) is None
    assert write(folder, 0) == (kind != "folder")
    assert elsewhere.stat().st_size == FILE


def test_another_users_files_are_neither_trusted_nor_joined(folder, monkeypatch):
    write(folder, 0)
    monkeypatch.setattr("os.geteuid", lambda: os.getuid() + 1)
    assert (read(folder, 0), write(folder, 1)) == (None, False)
    assert files_in(folder.path.parent) == [path_of(folder, 0)]


def test_the_least_recently_used_go_first_and_nothing_else_ever(folder):
    folder.prepare()
    others = [folder.path / "notes.txt", folder.path / name(0).hex(), folder.path.with_name("a.shohin-kv")]
    for other in others:
        other.write_bytes(bytes(10 * FILE))
        os.utime(other, (1, 1))
    for number in range(10):
        write(folder, number, 10**18 + number)
    assert folder.touch(name(0), time.time_ns())
    assert not write(folder, 11, 10**17)
    assert write(folder, 10)
    assert present(folder, 12) == [0, *range(3, 11)]
    assert all(other.exists() for other in others)


def test_a_note_outlasts_newer_files_but_not_for_ever(folder):
    for days in 1, 40:
        folder.write(name(-days), memoryview(bytes(NOTE_BYTES)), time.time_ns() - days * 86400 * 10**9)
    assert all(write(folder, number) for number in range(20))
    assert [folder.has(name(-days), NOTE_BYTES) for days in (1, 40)] == [True, False]


def test_a_date_in_the_future_keeps_no_file(folder):
    for number in range(10):
        write(folder, number, time.time_ns() + 10**15)
    assert write(folder, 10)


def test_a_lower_limit_applies_at_once_and_a_killed_writer_leaves_nothing(folder):
    for number in range(10):
        write(folder, number)
    (folder.path / "partial.shohin-kv").write_bytes(b"torn")
    (folder.path / "ledger.shohin-kv").write_bytes(b"0" * 20)
    Folder(folder.path.parent, 4 * FILE).trim()
    assert present(folder, 10) == [7, 8, 9]
    assert len(list(folder.path.iterdir())) == 4


def test_a_disk_is_never_filled_but_old_files_still_make_way(folder, monkeypatch):
    def statvfs(_):
        return SimpleNamespace(f_frsize=FILE, f_blocks=100, f_bavail=7 - len(files_in(folder.path.parent)))

    monkeypatch.setattr("os.statvfs", statvfs)
    assert all(write(folder, number) for number in range(9))
    assert present(folder, 9) == [4, 5, 6, 7, 8]


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS, errno.EIO])
def test_a_failing_disk_is_reported_once_and_may_recover(folder, monkeypatch, caplog, number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    write(folder, 0)
    with monkeypatch.context() as patch:
        patch.setattr("os.utime", fail)
        assert not (write(folder, 1) or write(folder, 2))
        assert folder.touch(name(0), time.time_ns())
    assert [record.problem for record in caplog.records] == [os.strerror(number)]
    assert len(list(folder.path.iterdir())) == 2
    assert write(folder, 1) and present(folder, 3) == [0, 1]


def test_a_stopped_process_with_the_lock_holds_up_no_read_and_no_write_for_long(folder, monkeypatch):
    import fcntl  # which Windows lacks

    monkeypatch.setattr("shohin.runtime.disk.folder._LOCK_SECONDS", 0.01)
    write(folder, 0)
    with (folder.path / "ledger.shohin-kv").open() as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        assert (write(folder, 1), read(folder, 0)) == (False, content(0))


def test_writers_side_by_side_share_the_limit(tmp_path):
    def work(first):
        own = Folder(tmp_path, 10 * FILE)
        for number in range(first, first + 40):
            write(own, number)
            assert read(own, number) in (content(number), None)
            with own._locked():
                assert len(files_in(tmp_path)) <= 10

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, (0, 20, 40)))
    assert len(files_in(tmp_path)) >= 8


ACTS = st.sampled_from(["write", "write", "write", "delete", "spoil the ledger", "trim"])


@settings(max_examples=25)
@given(st.lists(st.tuples(ACTS, st.integers(0, 9), st.binary(max_size=30)), min_size=10, max_size=30))
def test_no_history_breaks_the_limit_or_loses_the_newest_file(acts):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Folder(Path(scratch), 4 * FILE)
        folder.prepare()
        for act, number, junk in acts:
            if act == "write":
                assert write(folder, number) and read(folder, number) == content(number)
            elif act == "delete":
                path_of(folder, number).unlink(missing_ok=True)
            elif act == "trim":
                folder.trim()
            else:
                (folder.path / "ledger.shohin-kv").write_bytes(junk)
            assert len(files_in(Path(scratch))) <= 4
