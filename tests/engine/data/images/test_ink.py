import random

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

import ganforge
from ganforge import UserError
from ganforge.data.images.decode import ImageSpec, decode

LOOK = ImageSpec((50, 50), 1, "ink", "smooth", 255, "auto")


def letter(size=(120, 100), at=(30, 20), scale=1, paper=255, ink=0, mode="L"):
    """An L, twice as high as wide."""
    image, (x, y) = Image.new(mode, size, paper), at
    for right, top in ((4, 0), (20, 36)):
        ImageDraw.Draw(image).rectangle((x, y + top * scale, x + right * scale - 1, y + 40 * scale - 1), ink)
    return image


def seen(image, spec=LOOK):
    return decode(np.asarray(image), spec)[0][..., 0].astype(int)


def box(picture):
    return Image.fromarray(picture < 128).getbbox()


def test_ink_is_cropped_centred_and_not_stretched():
    assert box(seen(letter())) == pytest.approx((14.5, 4, 35.5, 46), abs=1)
    assert box(seen(letter(), LOOK._replace(size=(100, 50)))) == pytest.approx((39.5, 4, 60.5, 46), abs=1)


@pytest.mark.parametrize("seed", range(20))
def test_place_scale_polarity_contrast_grain_and_a_speck_change_nothing(seed):
    rng = random.Random(seed)
    scale, tones = rng.randint(1, 5), rng.sample([rng.randint(10, 70), rng.randint(150, 245)], 2)
    image = letter((300, 280), (rng.randint(0, 190), rng.randint(0, 70)), scale, *tones)
    image.putpixel((298, 278), tones[1])
    grain = np.random.default_rng(seed).integers(-4, 5, (280, 300))
    picture = seen((np.asarray(image) + grain).astype(np.uint8))
    assert np.abs(picture - seen(letter())).mean() < 4 and (picture[:, :10] == 255).all()


@pytest.mark.parametrize("paper", [0, 255])
@pytest.mark.parametrize(("shape", "hole"), [((6, 60), 0), ((40, 40), 22), ((1, 9), 0)])
def test_a_tight_crop_of_a_bar_or_a_box_keeps_its_polarity(shape, hole, paper):
    levels = np.full(shape, 255 - paper, np.uint8)
    levels[9 : 9 + hole, 9 : 9 + hole] = levels[1:2, 0] = paper
    picture = seen(levels, LOOK._replace(background=paper))
    assert picture[0, 0] == paper and abs(picture[25, 8] - paper) > 200
    assert (picture[25, 25] == paper) == bool(hole)


@pytest.mark.parametrize("ink", [(0, 0, 0, 255), (255, 255, 255, 255)])
def test_ink_of_either_colour_on_transparency(ink):
    assert np.abs(seen(letter(paper=(0, 0, 0, 0), ink=ink, mode="RGBA")) - seen(letter())).max() <= 1


@pytest.mark.parametrize("paper", [0, 255])
def test_a_set_takes_the_paper_of_most_of_its_images_and_names_a_blank(paper, tmp_path):
    (data := tmp_path / "data").mkdir()
    usual = letter(paper=paper, ink=255 - paper)
    for name, image in enumerate((ImageOps.invert(usual), usual, usual, Image.new("L", (30, 30), paper))):
        image.convert("RGB").save(data / f"{name}.jpg", quality=95)
    report = ganforge.inspect(data, tmp_path / "out", fit="ink", size=50)
    assert report.channels == 1 and report.skipped == {"3.jpg": "blank: it has no ink"}
    for name in "012":
        picture = np.asarray(Image.open(tmp_path / "out" / f"{name}.jpg.png")).astype(int)
        assert np.abs(picture - np.abs(255 - paper - seen(letter()))).mean() < 3


def test_pencil_survives_a_darker_speck_and_uneven_light():
    levels = np.asarray(letter(paper=235, ink=165)).astype(float)
    levels[90:92, 100:102] = 0
    for shade in (0, np.linspace(0, 70, 120)):
        assert np.abs(seen((levels - shade).clip(0).astype(np.uint8)) - seen(letter())).mean() < 6


@pytest.mark.parametrize(("level", "grain", "shade"), [(240, 3, 0), (0, 0, 0), (240, 1, 60)])
def test_an_empty_cell_is_blank(level, grain, shade):
    levels = np.random.default_rng(0).normal(level - np.linspace(0, shade, 100), grain, (100, 100))
    with pytest.raises(UserError, match="blank"):
        seen(levels.astype(np.uint8))


def test_soft_resampling_blurs_and_keeps_the_ink():
    sharp, soft = seen(letter()), seen(letter(), LOOK._replace(resample="soft"))
    assert np.abs(np.diff(soft)).max() < 0.7 * np.abs(np.diff(sharp)).max()
    assert soft.mean() == pytest.approx(sharp.mean(), abs=0.5)
