import hashlib
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from ganforge.base.errors import UserError
from ganforge.data.sources import public

pytest.importorskip("pooch")


@pytest.fixture
def served(user, monkeypatch):
    """`flowers` is an archive of two classes on a local server."""
    user.put("daisy/a.jpg")
    user.put("roses/b.jpg")
    archive = user.folder / "flowers.tgz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(user.root, "flower_photos")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=user.folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        files = {archive.name: "sha256:" + hashlib.sha256(archive.read_bytes()).hexdigest()}
        monkeypatch.setitem(public.PUBLIC, "flowers", (f"http://127.0.0.1:{server.server_port}/", files))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(user.folder)
        yield archive
        server.shutdown()


def test_a_named_set_is_downloaded_once(user, served):
    assert user.open("flowers").classes == ("daisy", "roses")
    served.unlink()
    assert user.open("flowers").count == 2
    assert user.told.count("Downloading") == 1 and "Skipped" not in user.told


def test_a_failed_download_is_one_error_and_leaves_nothing_to_trust(user, served):
    whole = served.read_bytes()
    served.unlink()
    with pytest.raises(UserError, match=r"Cannot download .*flowers.tgz: HTTPError"):
        user.open("flowers")
    served.write_bytes(whole[:-1])
    with pytest.raises(UserError, match="checksum is wrong"):
        user.open("flowers")
    served.write_bytes(whole)
    assert user.open("flowers").count == 2


def test_a_folder_of_that_name_wins(user, served):
    user.put("../flowers/mine.png")
    assert user.open("flowers").count == 1 and "Downloading" not in user.told
