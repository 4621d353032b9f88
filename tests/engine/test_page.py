"""Exported pages, opened from the disk, against the commands."""

import base64
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ganforge
from ganforge import UserError
from ganforge.base.pixels import as_image
from ganforge.export import page as web

DIST = Path(__file__).parents[2] / "docs/examples/node_modules/onnxruntime-web/dist"
MARKUP = "<b>$x & 永"
needs_npm = pytest.mark.skipif(not DIST.is_dir(), reason="needs Node, and `npm install` in docs/examples")


@pytest.fixture
def opened(browser, tmp_path):
    """Opens an ONNX file's page. The test itself answers for the CDN, and no other address is asked."""
    page, events = browser

    def answer(route):
        file = DIST / route.request.url.removeprefix(web.CDN)
        route.fulfill(path=file, headers={"Access-Control-Allow-Origin": "*"})

    def open_page(file):
        (path := tmp_path / "model.html").write_bytes(web.page(file.read_bytes(), MARKUP))
        page.goto(path.as_uri())
        return page

    page.route(web.CDN + "*", answer)
    yield open_page
    assert not [each for each in events if each.startswith("http") and not each.startswith(web.CDN)]


@pytest.fixture
def photo(tmp_path):
    coarse = Image.fromarray(np.random.default_rng(3).integers(0, 256, (9, 12, 3), np.uint8))
    coarse.resize((61, 37)).save(path := tmp_path / "photo.png")
    return path


def canvas(page, note):
    page.locator("#note", has_text=note).wait_for()
    data = base64.b64decode(page.evaluate("picture.toDataURL()").partition(",")[2])
    return np.array(Image.open(io.BytesIO(data)), int)


def assert_same(found, image):
    np.testing.assert_allclose(
        found, (as_image(image) if isinstance(image, np.ndarray) else image).convert("RGBA"), atol=1
    )


@needs_npm
def test_a_generator_with_an_embedded_runtime_draws_and_saves_without_a_network(browser, trained, tmp_path):
    page, events = browser
    page.goto(ganforge.export(trained, tmp_path / "mine.html", runtime=DIST.parent).as_uri())
    assert_same(canvas(page, "Seed 0, image 0"), ganforge.load(trained).sample(1)[0])
    page.click("#another")
    page.fill("#position", "2")
    canvas(page, "Seed 1, image 2")
    with page.expect_download() as saved:
        page.click("#save")
    assert_same(np.array(Image.open(saved.value.path()), int), ganforge.load(trained).sample(3, seed=1)[2])
    assert saved.value.suggested_filename == "mine.png"
    assert not [each for each in events if each.startswith("http")]


@needs_npm
def test_handwriting(opened, tiny, tmp_path):
    for number, name in enumerate(("永", "。", "one")):
        (tmp_path / "data" / name).mkdir(parents=True)
        for index in range(3):
            strokes = np.random.default_rng([number, index]).random((4, 4)) < 0.4
            Image.fromarray(
                np.pad(np.uint8(255) * ~strokes.repeat(4, 0).repeat(4, 1), 8, constant_values=255)
            ).save(tmp_path / f"data/{name}/{index}.png")
    run = ganforge.train(
        tmp_path / "data", tmp_path / "run", recipe="glyphs", steps=6, **tiny | {"size": 16, "lr_g": 0.02}
    )
    page, text = opened(file := ganforge.export(run)), "永永。\none 永"
    page.fill("#text", text)
    assert_same(
        canvas(page, "The hand of seed 0"), Image.open(ganforge.write(file, text, tmp_path / "text.png"))
    )
    page.fill("#text", "永x")
    page.locator("#note", has_text="cannot write x").wait_for()


@needs_npm
def test_a_colouriser_takes_a_picture_and_names_one_that_is_not(opened, colouriser_file, photo, tmp_path):
    (page := opened(colouriser_file)).set_input_files("#photo", photo)
    wanted = ganforge.colorize(colouriser_file, photo, tmp_path / "out").outputs[photo]
    assert_same(canvas(page, "The output, 61 x 37"), Image.open(wanted))
    assert page.inner_text("h1") == MARKUP
    page.set_input_files("#photo", Path(__file__))
    page.locator("#note", has_text="test_page.py is not a picture").wait_for()
    assert page.is_hidden("#picture")


@needs_npm
def test_a_translator_takes_a_dropped_picture(opened, pictures, tiny, photo, tmp_path):
    for role in ("input", "target"):
        shutil.copytree(pictures, tmp_path / "pairs" / role)
    run = ganforge.train(
        tmp_path / "pairs", tmp_path / "run", recipe="translate", steps=3, **tiny | {"size": 16}
    )
    page = opened(file := ganforge.export(run))
    page.locator("#note", has_text="Choose a picture").wait_for()
    drop = """(bytes) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], "photo.png"));
        document.dispatchEvent(Object.assign(new Event("drop"), { dataTransfer }));
    }"""
    page.evaluate(drop, list(photo.read_bytes()))
    assert_same(canvas(page, "The output"), ganforge.load(file).translate(np.array(Image.open(photo))))


@needs_npm
@pytest.mark.parametrize("fit", ["crop", "pad"])
def test_a_classifier_gives_the_commands_verdict(opened, classes, tiny, photo, tmp_path, fit):
    run = ganforge.train(
        classes, tmp_path / "run", recipe="semi", fit=fit, steps=9, **tiny | {"size": 16, "lr_d": 0.05}
    )
    (page := opened(file := ganforge.export(run))).set_input_files("#photo", photo)
    ((_, label, confidence),) = ganforge.classify(file, photo)
    page.locator("#note", has_text=f"Most like {label}").wait_for()
    assert page.locator("progress").first.evaluate("bar => bar.value") == pytest.approx(confidence, abs=2e-4)
    stretched = np.array(Image.open(photo).resize((16, 16)))[None]
    assert abs(ganforge.load(file).classify(stretched).max() - confidence) > 4e-4  # the fit shows


@needs_npm
def test_a_painter_paints_under_the_brush(opened, painter_file, marked):
    (page := opened(painter_file)).set_input_files("#photo", photo := marked / "train/good/0.png")
    before = canvas(page, "Brush on the picture")
    page.select_option("#label", "scratch")
    box = page.locator("#picture").bounding_box()
    page.mouse.move(box["x"] + 0.3 * box["width"], box["y"] + 0.5 * box["height"])
    page.mouse.down()
    page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 0.6 * box["height"])
    page.mouse.up()
    after = canvas(page, "Seed 0, scratch")
    with page.expect_download() as saved:
        page.click("#saveMask")
    mask = np.array(Image.open(saved.value.path()))[..., 0]
    assert mask[53, 58] and np.abs(after - before).max() > 20
    assert_same(
        after,
        ganforge.load(painter_file).paint(np.array(Image.open(photo)), class_name="scratch", mask=mask).image,
    )


@needs_npm
def test_a_runtime_that_was_tampered_with_is_not_run(browser, exported, tmp_path):
    page, _ = browser
    anywhere = {"Access-Control-Allow-Origin": "*"}
    page.route(web.CDN + "*", lambda route: route.fulfill(body="window.ran = true", headers=anywhere))
    (path := tmp_path / "model.html").write_bytes(web.page(exported.read_bytes(), "model"))
    page.goto(path.as_uri())
    page.locator("#note", has_text="ONNX Runtime could not be loaded").wait_for()
    assert page.evaluate("window.ran") is None


def test_a_runtime_folder_is_checked_before_the_export(trained, tmp_path):
    with pytest.raises(UserError, match="npm install onnxruntime-web"):
        ganforge.export(trained, tmp_path / "model.html", runtime=tmp_path)
    with pytest.raises(UserError, match=r"give --out FILE\.html"):
        ganforge.export(trained, tmp_path / "model.onnx", runtime=tmp_path)
    assert f'"onnxruntime-web": "{web.VERSION}"' in (DIST.parents[2] / "package.json").read_text()
