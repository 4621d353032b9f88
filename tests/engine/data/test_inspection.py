import os

import numpy as np
import pytest
from PIL import Image

from ganforge.data.sources import SHEET
from ganforge.errors import UserError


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
    assert np.abs(np.asarray(Image.open(out / SHEET))[2:14, 24:44] - pixels[1]).mean() < 6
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
