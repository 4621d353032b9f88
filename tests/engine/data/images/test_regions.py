"""Masks as tools save them, and outlines estimated in boxes."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from ganforge.base.errors import UserError
from ganforge.data.images.boxes import outlined
from ganforge.data.images.defects import Defect
from ganforge.data.images.regions import regions

TWO = np.zeros((48, 64), np.uint8)
TWO[5:15, 8:20], TWO[30:40, 40:45] = 1, 2
PLACES = [(8, 5, 120), (40, 30, 50)]


def read(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return [(each.label, each.left, each.top, each.mask.sum()) for each in regions(Image.open(file))]


def palette():
    image = Image.fromarray(TWO)
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    return image


@pytest.mark.parametrize(
    ("image", "labels"),
    [
        (TWO > 0, "255 255"),
        (TWO.clip(0, 1), "1 1"),
        (TWO, "1 2"),
        (TWO * 100, "100 200"),
        (np.uint8([255, 0, 0])[TWO], "255 255"),
        (np.uint16([0, 65535, 65535])[TWO], "255 255"),
        (np.uint16([0, 1, 2])[TWO], "1 2"),
        (palette(), "1 2"),
        (np.uint8([[0, 0, 0], [0, 255, 0], [255, 0, 0]])[TWO], "#00ff00 #ff0000"),
        (np.uint8([[255, 255, 255], [0, 255, 0], [255, 0, 0]])[TWO], "#00ff00 #ff0000"),
        (np.uint8([[0, 0, 0, 0], [0, 0, 0, 255], [0, 0, 0, 255]])[TWO], "255 255"),
    ],
)
def test_every_encoding_gives_the_same_regions(image, labels):
    assert sorted(read(image)) == [(label, *at) for label, at in zip(labels.split(), PLACES, strict=True)]


def test_soft_edges_and_jpeg_specks_make_no_defects_or_classes():
    large = Image.new("L", (256, 256))
    ImageDraw.Draw(large).ellipse((40, 40, 160, 160), 255)
    for soft in (
        large.reduce(4),
        large.resize((64, 64), Image.Resampling.LANCZOS),
        large.reduce(4).filter(ImageFilter.GaussianBlur(1.5)),
    ):
        [(label, *_, area)] = read(soft)
        assert label == "255" and area == pytest.approx(np.pi * 15.1**2, rel=0.03)
    specked = np.uint8([0, 255, 255])[TWO]
    specked[44, 4] = 255
    assert read(specked, "JPEG", quality=60) == [("255", *at) for at in PLACES]


def test_thin_lines_keep_their_classes_and_small_gaps_are_bridged():
    mask = np.zeros((20, 40), np.uint8)
    mask[3, 0:5] = mask[3, 7:12] = mask[3, 15:20] = 128
    mask[10, 2:30] = 255
    assert read(mask) == [("128", 0, 3, 10), ("128", 15, 3, 5), ("255", 2, 10, 28)]


def test_a_black_mask_is_empty_and_a_white_one_is_refused():
    assert read(TWO * 0) == read(TWO * 0, "JPEG") == []
    with pytest.raises(UserError, match="whole photo"):
        read(TWO * 0 + 255)


def test_a_box_finds_a_dark_scratch_or_else_an_ellipse():
    scratch = np.abs(np.subtract.outer(np.arange(40), np.arange(40))) < 5
    photo = np.random.default_rng(0).integers(150, 170, (80, 80, 3), np.uint8)
    photo[20:60, 30:70][scratch] -= 100
    box = Defect("scratch", 30, 20, np.ones((40, 40), bool), True)
    mask = outlined(box, Image.fromarray(photo)).mask
    assert (mask & scratch).sum() / (mask | scratch).sum() > 0.55  # the filled box has 0.21
    for blank, at in (
        (Image.new("RGB", (80, 80)), box),
        (Image.new("RGB", (40, 40)), box._replace(left=0, top=0)),
    ):
        assert outlined(at, blank).mask.mean() == pytest.approx(np.pi / 4, abs=0.01)
