"""The programs in docs/examples."""

import base64
import io
import runpy
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ganforge
from ganforge.base.pixels import as_image
from ganforge.export.latents import latents

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
SEED, CLASSES = 4_000_000_007, ("<b>x", "永")
needs_npm = pytest.mark.skipif(
    not (EXAMPLES / "node_modules").is_dir(), reason="needs Node, and `npm install` in docs/examples"
)


@pytest.fixture(scope="module")
def classed(pictures, tiny, tmp_path_factory):
    """A conditional run whose classes differ clearly, and its file."""
    root = tmp_path_factory.mktemp("classed")
    for name in CLASSES:
        shutil.copytree(pictures, root / "data" / name)
    settings = tiny | {"size": (20, 16), "width": 16, "channels": 1, "lr_g": 0.02, "conditional": True}
    run = ganforge.train(root / "data", root / "run", steps=20, codes=False, deep=False, **settings)
    return run, ganforge.export(run)


def expected(run, index, label):
    model = ganforge.load(run)
    images = [model.sample(index + 1, seed=SEED, class_name=name)[index] for name in model.classes or [None]]
    assert len(images) == 1 or np.abs(images[0].astype(int) - images[1]).max() > 2
    return images[label * (len(images) > 1)]


def assert_shows(file, image):
    np.testing.assert_allclose(np.array(Image.open(file), int), as_image(image).convert("RGBA"), atol=1)


def test_python_with_only_onnxruntime_and_numpy(python, classed, trained, exported, tmp_path):
    alone = "import runpy, sys; sys.modules.update(ganforge=None, torch=None, PIL=None); del sys.argv[0]"
    for run, file in (classed, (trained, exported)):
        arguments = map(str, (EXAMPLES / "draw.py", file, tmp_path / "out.npy", SEED, 2, 1))
        python("-c", f"{alone}; runpy.run_path(sys.argv[0], run_name='__main__')", *arguments)
        np.testing.assert_allclose(np.load(tmp_path / "out.npy").astype(int), expected(run, 2, 1), atol=1)


@needs_npm
def test_node(classed, trained, exported, tmp_path):
    for number, (run, file) in enumerate((classed, (trained, exported))):
        out = tmp_path / f"{number}.png"
        subprocess.run(["node", EXAMPLES / "draw.js", file, out, str(SEED), "2", "1"], check=True)
        assert_shows(out, expected(run, 2, 1))


@pytest.fixture
def site():
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=EXAMPLES)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@needs_npm
def test_the_web_page(browser, site, classed, trained, exported, colouriser_file):
    (page, events), (run, file) = browser, classed

    def canvas(note):
        page.get_by_text(note, exact=True).wait_for()
        return io.BytesIO(base64.b64decode(page.evaluate("picture.toDataURL()").partition(",")[2]))

    page.goto(site)
    page.set_input_files("#file", file)
    page.fill("#seed", str(SEED))
    assert_shows(canvas(f"Seed {SEED}, image 0, <b>x"), expected(run, 0, 0))
    page.select_option("#label", "永")
    page.fill("#position", "2.5")
    between = latents(SEED, range(2, 4), 6).sum(0, keepdims=True) / 2**0.5
    assert_shows(canvas(f"Seed {SEED}, image 2.5, 永"), ganforge.load(run).draw(between, [1])[0])
    page.fill("#position", "3")
    page.set_input_files("#file", exported)
    assert_shows(canvas(f"Seed {SEED}, image 3"), expected(trained, 3, 0))
    assert page.is_hidden("#label")

    page.set_input_files("#file", small := ganforge.export(run, precision="int8"))
    drawn = np.array(Image.open(canvas(f"Seed {SEED}, image 3, <b>x")), int)[..., :1]
    assert small.name == "generator-int8.onnx" and np.abs(drawn - expected(run, 3, 0)).mean() < 4
    page.set_input_files("#file", colouriser_file)
    page.get_by_text("Choose a picture.").wait_for()

    page.set_input_files("#file", exported)
    canvas(f"Seed {SEED}, image 3")
    page.fill("#seed", "-1")
    page.get_by_text("A seed is a whole number").wait_for()
    assert all(event.removeprefix("blob:").startswith(site) for event in events), events
    page.set_input_files("#file", {"name": "cut.onnx", "mimeType": "", "buffer": exported.read_bytes()[:999]})
    page.get_by_text("it is damaged").wait_for()
    assert page.is_hidden("#picture") and page.is_hidden("#seed") and "onnx" not in page.inner_text("h1")


def test_own_networks(pictures, tmp_path, capsys):
    runpy.run_path(EXAMPLES / "own_networks.py")["main"](pictures, tmp_path, "2")
    assert Image.open(tmp_path / "sheet.png").size == (270, 270)
    assert not any(word in capsys.readouterr().err for word in ("eagerly", "neither"))
