"""Where pictures are saved."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from shohin import SettingsError
from shohin.api.cli.destination import Destination

pytestmark = pytest.mark.image


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("has_links", [True, False])
def test_pictures_that_race_for_a_name_are_all_kept(tmp_path, monkeypatch, has_links):
    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", failing(errno.EPERM))
    destination = Destination(str(tmp_path / "cat.PNG"))
    with ThreadPoolExecutor(4) as pool:
        saved = list(pool.map(lambda index: destination.save(b"%d" % index, "", 0), range(4)))
    assert [path.read_bytes() for path in saved] == [b"0", b"1", b"2", b"3"]
    assert {path.name for path in tmp_path.iterdir()} == {"cat.PNG", "cat-2.PNG", "cat-3.PNG", "cat-4.PNG"}


@pytest.mark.parametrize(
    ("prompt", "name"),
    [
        ("A red fox, in snow!", "a-red-fox-in-snow-7.png"),
        ("../../up\x1b[2J\n", "up-2j-7.png"),
        ("?!", "image-7.png"),
        ("盆栽" * 500, "盆栽" * 24 + "-7.png"),
    ],
)
def test_in_a_folder_the_prompt_gives_the_name(tmp_path, prompt, name):
    assert Destination(f"{tmp_path}/new/").save(b"png", prompt, 7) == tmp_path / "new" / name


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    path = tmp_path / "cat.png"
    path.write_bytes(b"old")
    destination = Destination(str(path), overwrite=True)
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(SettingsError, match=r"cannot write .*cat\.png: No space"):
        destination.save(b"new", "", 0)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("missing/cat.png", "its folder does not exist"),
        ("file/cat.png", "cannot write"),
        ("file/", "cannot write"),
        ("cat.jpg", r"\.png"),
        ("c?t.png" if os.name == "nt" else "c" * 300 + ".png", "cannot write"),
        ("c\0t.png", "cannot write"),
    ],
)
def test_a_path_that_cannot_be_written_is_refused_at_once(tmp_path, name, complaint):
    (tmp_path / "file").touch()
    with pytest.raises(SettingsError, match=complaint):
        Destination(f"{tmp_path}/{name}")
