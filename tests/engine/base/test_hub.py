"""Downloads, from a server on this machine that answers rightly, wrongly or never."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from ganforge import UserError
from ganforge.base import hub

CONTENT, REVISION = b"made-up weights", "1" * 40
SHA256 = hashlib.sha256(CONTENT).hexdigest()
# The hub's client reads its address and its cache from the environment when it is imported.
FETCH = f"""
from ganforge import UserError
from ganforge.base import hub
try:
    print(hub.weights("net", hub.HubModel("net", "owner/net", "{REVISION}", "{SHA256}"), "aid", "none"))
except UserError as error:
    print(error)
"""


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        if self.server.content is None:
            self.server.closing.wait()
            return
        self.send_response(200)
        for key, value in ("X-Repo-Commit", REVISION), ("ETag", SHA256), ("Content-Length", len(CONTENT)):
            self.send_header(key, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.content or b"")


@pytest.fixture
def server(monkeypatch):
    """It serves its `content` at any path. With None, it accepts and never answers."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content, server.asked, server.closing = CONTENT, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def fetch(server, tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    env |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_HUB_ETAG_TIMEOUT": "1"}
    command = [sys.executable, "-c", FETCH]
    return lambda: subprocess.check_output(command, env=env, text=True, timeout=50).strip()


def test_a_silent_hub_is_asked_once(server, fetch):
    server.content = None
    assert fetch().startswith("cannot download owner/net (ReadTimeout)")
    assert server.asked == [f"/owner/net/resolve/{REVISION}/model.safetensors"]


def test_weights_are_checked_and_then_need_no_hub(server, fetch):
    server.content = CONTENT.upper()
    assert "its checksum is wrong" in fetch()
    server.content = CONTENT
    file = Path(fetch())
    assert file.read_bytes() == CONTENT
    file.write_bytes(CONTENT[:5])
    assert Path(fetch()).read_bytes() == CONTENT
    server.asked.clear()
    assert Path(fetch()) == file and not server.asked


def test_a_download_is_mended_if_cut_and_does_not_wait_for_ever(server, tmp_path, monkeypatch):
    arguments = f"{server.url}/file.bin", f"sha256:{SHA256}", tmp_path, "Try again."
    (tmp_path / "file.bin").write_bytes(CONTENT[:5])
    assert hub.download(*arguments).read_bytes() == CONTENT
    server.content = None
    monkeypatch.setattr(hub, "WAIT_SECONDS", 0.1)
    hub.download(*arguments).unlink()
    with pytest.raises(UserError, match=r"file\.bin: ReadTimeout\. Try again\."):
        hub.download(*arguments)


def test_cut_inception_weights_are_never_unpickled(server, tmp_path, monkeypatch):
    module = pytest.importorskip("torch_fidelity.feature_extractor_inceptionv3")
    from ganforge.metrics.features import network

    monkeypatch.setattr(module, "URL_INCEPTION_V3", f"{server.url}/inception.pth")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (folder := tmp_path / "hub/checkpoints").mkdir(parents=True)
    (folder / "inception.pth").write_bytes(b"\x80\x02")
    with pytest.raises(UserError, match=r"its checksum is wrong.*hub.checkpoints"):
        network("inception", (8, 8), "cpu")
    assert server.asked == ["/inception.pth"]
