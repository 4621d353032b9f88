import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ganforge import UserError
from ganforge.base.files import create, refuse_taken, write_atomic


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture(params=["links", "no links"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "no links":
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    return tmp_path


def test_a_file_is_created_with_its_folders_and_the_usual_mode(folder):
    create(path := folder / "a" / "b" / ("x" * 250), b"new")
    (folder / "plain").touch()
    assert path.read_bytes() == b"new" and list(path.parent.iterdir()) == [path]
    assert path.stat().st_mode == (folder / "plain").stat().st_mode


def test_no_file_folder_or_dangling_link_is_replaced(folder):
    (folder / "file").write_bytes(b"mine")
    (folder / "folder").mkdir()
    (folder / "link").symlink_to("nowhere")
    for name in ("file", "folder", "link"):
        with pytest.raises(UserError, match=f"{name} exists"):
            create(folder / name, b"new")
    assert (folder / "file").read_bytes() == b"mine"
    assert sorted(os.listdir(folder)) == ["file", "folder", "link"]


def test_of_writers_that_race_exactly_one_wins(folder):
    start = threading.Barrier(4)

    def wins(path, number):
        start.wait()
        try:
            create(path, bytes([number]) * 10_000, sync=False)
        except UserError:
            return False
        return True

    with ThreadPoolExecutor(4) as pool:
        for trial in range(30):
            path = folder / str(trial) / "file"
            won = list(pool.map(wins, [path] * 4, range(4)))
            assert sum(won) == 1 and path.read_bytes() == bytes([won.index(True)]) * 10_000
            assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("write", [create, write_atomic])
def test_a_full_disk_names_the_path_and_leaves_nothing(folder, monkeypatch, write):
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(OSError, match="No space") as caught:
        write(folder / "model.onnx", b"new")
    assert caught.value.filename == str(folder / "model.onnx") and not os.listdir(folder)


def test_a_failed_rename_gives_the_name_back(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    monkeypatch.setattr(os, "replace", failing(errno.EIO))
    with pytest.raises(OSError, match="file"):
        create(tmp_path / "file", b"new")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("check", [refuse_taken, lambda path: create(path, b"new")])
@pytest.mark.parametrize("inside", ["loop/x", "loop/deeper/x", "file/x"])
def test_a_looping_link_or_a_file_is_no_folder(tmp_path, check, inside):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=f"{inside[:4]} is not a folder"):
        check(tmp_path / inside)
