import json
import os

import numpy as np
import pytest
from PIL import Image

from ganforge.base.errors import UserError
from ganforge.data.sources import SHEET


def test_the_report_and_the_images_are_what_training_sees(user):
    for seed, name in [(1, "a/b.jpg"), (2, "a/c.png"), (2, "z/copy.bmp")]:
        user.put(name, user.scene(seed, (48, 32) if seed == 1 else (90, 60)))
    user.put("a/bad.jpg", b"junk")
    out = user.folder / "seen"
    assert user.inspect(out=out, size=(20, 12)).lines() == [
        "Images: 3 in 2 classes, trained at 20x12x3",
        "Sizes: 48x32 to 90x60, median 90x60",
        "Classes: a (2), z (1)",
        "Left out: 0 masks, 0 of the test split, 1 damaged or unusable",
        "Skipped files: 1",
        "  a/bad.jpg: not an image, or one in a format that must first be converted to JPEG",
        "Exact duplicates: 1",
        "  a/c.png, z/copy.bmp",
        f"Contact sheet: {out / SHEET}",
    ]
    written = sorted(out.rglob("*.png"))
    assert written == [out / name for name in ("a/b.jpg.png", "a/c.png.png", "z/copy.bmp.png")]
    pixels = user.pixels(size=(20, 12))
    assert np.array_equal([np.asarray(Image.open(path)) for path in written], pixels)
    assert np.abs(np.asarray(Image.open(out / SHEET))[:12, 22:42] - pixels[1]).mean() < 6
    with pytest.raises(UserError, match="not empty"):
        user.inspect(out=out)


def test_names_stay_with_their_pictures_across_chunks(user):
    array = np.arange(600, dtype=np.uint16).repeat(25).reshape(600, 5, 5)
    array[599] = array[300]
    report = user.inspect(np.dstack([array % 256, array // 256 * 50]).astype(np.uint8), workers=2)
    assert (report.count, report.duplicates) == (600, [["300", "599"]])


def test_names_reach_the_terminal_as_text(user):
    user.put("[red]\x1b[2J/a.png")
    user.put(os.fsdecode(b"caf\xe9/a.png"))
    text = "\n".join(user.inspect().lines())
    assert "[red]\\x1b[2J (1)" in text and "caf\\xe9 (1)" in text and text.isascii()
    assert user.open().count == user.open().count == 2


def test_the_report_fits_on_a_screen_unless_all_is_asked_for(user):
    for number in range(40):
        user.put(f"{number}/bad.png", b"junk")
        user.numbered(2, f"{number}/{{}}.bmp")
    report = user.inspect()
    assert len(report.lines()) <= 24 and max(map(len, report.lines())) < 200
    assert sum("bad.png" in line for line in report.lines(all=True)) == 40
    few, every = (json.loads(json.dumps(report.as_json(all))) for all in (False, True))
    assert (few["count"], len(few["classes"]), few["left_out"]["unusable"]) == (80, 40, 40)
    assert (len(few["skipped"]), len(every["skipped"])) == (4, 40)


@pytest.mark.parametrize("task", ["generate", "colorize", "classify"])
def test_training_uses_the_cache_that_inspect_filled_and_prints_its_reading(task, user):
    for number, name in enumerate(("train/a/0", "train/a/1", "train/b/2", "train/b/3", "test/a/4")):
        user.put(f"{name}.png", user.scene(number))
    user.put("train/a/0_mask.png", np.eye(32, 48, dtype=bool))
    user.put("train/b/bad.png", b"junk")
    assert user.inspect(task=task).count == 4
    user.open(task=task)
    assert "Decoding" not in user.told
    assert "Left out: 1 masks, 1 of the test split, 1 damaged or unusable" in user.said
    assert ("Classes: none" if task == "colorize" else "Classes: a (2), b (2)") in user.said


def test_a_set_too_large_for_the_cache_is_still_inspected(user):
    user.numbered(3)
    assert user.inspect(cache_gb=1e-9).count == 3
