"""Painting: on arrays, and from files into a labelled set."""

import json
import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from scipy import ndimage

import ganforge
from ganforge import UserError
from ganforge.config.data import DataSettings
from ganforge.data.images.defects import Defect
from ganforge.data.images.shapes import Shape
from ganforge.data.sources import open_source
from ganforge.models import paint_files
from ganforge.nets.painter import REACH


@pytest.fixture(scope="module")
def model(painter_file):
    return ganforge.load(painter_file, ganforge.Painter)


def surface(band=50, size=(96, 128)):
    photo = np.random.default_rng(1).integers(80, 96, (*size, 3), np.uint8) + np.uint8([20, 10, 0])
    photo[band : band + 24] += 60
    return photo


@pytest.mark.parametrize("seed", range(12))
def test_only_the_mask_and_its_rim_change_on_any_photo(model, seed):
    rng = np.random.default_rng(seed)
    photo = rng.integers(0, 256, (*rng.integers(12, 150, 2), (1, 3, 4)[seed % 3]), np.uint8)
    before, painting = photo.copy(), model.paint(photo, seed, seed)
    changed = (painting.image != photo).any(2)
    assert (photo == before).all() and painting.image.shape == photo.shape
    assert not (changed & ~ndimage.maximum_filter(painting.mask > 0, 2 * REACH + 1)).any()
    assert changed[painting.mask > 0].mean() > 0.9
    assert (painting.image[..., 3:] == photo[..., 3:]).all()


def test_defects_lie_in_the_band_wherever_that_is_and_vary(model):
    areas = set()
    for index in range(24):
        band = 8 + 2 * index
        mask = model.paint(surface(band), 0, index).mask > 0
        assert mask[band : band + 24].sum() > 0.9 * mask.sum()
        areas.add(int(mask.sum()))
    assert len(areas) > 16 and max(areas) > 2 * min(areas)


def test_each_class_has_its_look_which_follows_the_light(model):
    mask = np.pad(np.ones((8, 10), bool), ((58, 30), (60, 58)))

    def level(photo, name):
        return np.mean([model.paint(photo, 0, i, class_name=name, mask=mask).image[mask] for i in range(6)])

    assert level(surface(), "pit") < 90 and level(surface(), "scratch") > 190
    assert level(surface() // 2, "scratch") < 0.7 * level(surface(), "scratch")


def test_a_seed_and_an_index_give_one_painting_from_the_run_and_its_file(model, painter):
    first, again, other = (model.paint(surface(), seed, 3) for seed in (5, 5, 6))
    assert (first.image == again.image).all() and (first.mask != other.mask).any()
    from_run = ganforge.load(painter).paint(surface(), 5, 3)
    assert (from_run.mask == first.mask).all()
    np.testing.assert_allclose(from_run.image.astype(int), first.image, atol=1)


def test_new_defects_keep_off_those_that_are_there(model):
    there = Defect("old", 0, 50, np.ones((24, 64), bool))
    for index in range(8):
        first, new = (painting := model.paint(surface(), 0, index, defects=[there])).defects
        assert first is there and (painting.mask > 0).sum() == there.mask.sum() + new.mask.sum()


def test_a_shape_survives_as_text_and_an_end_that_was_cut_off_is_pointed():
    shape = Shape.of(Defect('a "b"', 20, 0, np.ones((60, 9), bool)), surface(), 2, 7)
    assert shape.mask[0].sum() < 5 and shape.mask[40:].all()
    again = Shape.from_text(shape.to_text())
    assert (again.label, again.siblings, again.photo) == ('a "b"', 2, 7)
    assert (again.mask == shape.mask).all() and (again.colours == shape.colours).all()
    np.testing.assert_allclose(again.ring, shape.ring, atol=0.5)


def test_coco_yolo_and_masks_agree_and_read_back(painter_file, marked, tmp_path):
    out = ganforge.paint(painter_file, marked, tmp_path / "out", count=16)
    coco, names = COCO(out / "annotations.json"), (out / "classes.txt").read_text().split()
    assert len(coco.imgs) == 16 and names == [each["name"] for each in coco.dataset["categories"]]
    assert len(coco.anns) == 16 + 12  # six of the eight training photos already have a defect
    for image in coco.imgs.values():
        mask, objects = np.array(Image.open(out / "masks" / image["file_name"])), coco.imgToAnns[image["id"]]
        assert Image.open(out / "images" / image["file_name"]).size == (128, 96) == mask.shape[::-1]
        assert (255 * sum(map(coco.annToMask, objects)) == mask).all()
        lines = np.loadtxt(out / "labels" / image["file_name"].replace("png", "txt"), ndmin=2)
        for each, (category, *box) in zip(objects, lines, strict=True):
            left, top, right, bottom = Image.fromarray(coco.annToMask(each)).getbbox()
            assert each["bbox"] == [left, top, right - left, bottom - top]
            assert (each["area"], each["category_id"]) == (coco.annToMask(each).sum(), category + 1)
            wanted = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
            np.testing.assert_allclose(np.multiply(box, [128, 96] * 2), wanted, atol=1e-3)
    found = open_source(out, DataSettings(task="paint"), (), print).defects
    assert sorted(each.label for own in found.values() for each in own) == ["pit"] * 14 + ["scratch"] * 14


def test_a_given_mask_and_class_are_kept_and_grey_stays_grey(painter_file, tmp_path):
    Image.fromarray(surface()[..., 0]).save(photo := tmp_path / "photo.png")
    Image.fromarray(mask := np.pad(np.ones((5, 30), bool), ((3, 88), (90, 8)))).save(tmp_path / "there.png")
    out = ganforge.paint(
        painter_file, photo, tmp_path / "out", count=2, mask=tmp_path / "there.png", class_name="pit"
    )
    assert [Image.open(file).mode for file in (out / "images").iterdir()] == ["L", "L"]
    assert all((np.array(Image.open(file)) == 255 * mask).all() for file in (out / "masks").iterdir())
    assert {file.read_text()[0] for file in (out / "labels").iterdir()} == {"0"}


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [(None, "cannot be read"), (np.zeros((96, 128), bool), "empty"), (np.eye(9) > 0, "9x9")],
)
def test_a_bad_mask_is_named_and_leaves_nothing(painter_file, marked, tmp_path, pixels, cause):
    if pixels is not None:
        Image.fromarray(pixels).save(tmp_path / "mine.png")
    with pytest.raises(UserError, match=rf"mine\.png.*{cause}"):
        ganforge.paint(painter_file, marked / "train/good", tmp_path / "out", mask=tmp_path / "mine.png")
    assert not (tmp_path / "out").exists()


def test_earlier_output_and_an_unknown_class_are_refused(painter_file, marked, tmp_path):
    ganforge.paint(painter_file, marked / "train/good", tmp_path, count=1)
    with pytest.raises(UserError, match="will not be replaced"):
        ganforge.paint(painter_file, marked / "train/good", tmp_path, count=1, seed=1)
    with pytest.raises(UserError, match="no class 'dent'; the model has pit, scratch"):
        ganforge.paint(painter_file, marked, tmp_path / "other", class_name="dent")


def test_a_photo_that_is_cut_short_is_named_and_the_others_are_painted(
    painter_file, marked, tmp_path, capsys
):
    photos = shutil.copytree(marked / "train/good", tmp_path / "photos")
    (photos / "00.png").write_bytes((photos / "0.png").read_bytes()[:9000])
    out = ganforge.paint(painter_file, photos, tmp_path / "out", count=6)
    assert "00.png: damaged" in capsys.readouterr().err
    assert len(COCO(out / "annotations.json").imgs) == len([*(out / "images").iterdir()]) == 6


def test_an_interrupted_command_leaves_whole_annotations(model, marked, tmp_path):
    calls = iter(range(99))

    def forward(*inputs):
        if next(calls) == 9:
            raise KeyboardInterrupt
        return model.forward(*inputs)

    with pytest.raises(KeyboardInterrupt):
        paint_files.paint_files(replace(model, forward=forward), [marked], 20, tmp_path, 0, None, None)
    listed = {each["file_name"] for each in json.loads((tmp_path / "annotations.json").read_text())["images"]}
    assert listed and listed <= {file.name for file in (tmp_path / "images").iterdir()}


def test_memory_does_not_grow_with_the_count(model, marked, tmp_path):
    peaks = []
    for count in (4, 30, 150):
        tracemalloc.start()
        paint_files.paint_files(model, [marked / "train/good"], count, tmp_path / str(count), 0, None, None)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 20 * 96 * 128 * 3  # a sixth of what the further images would take


def test_the_command_needs_no_torch(painter_file, marked, tmp_path, python):
    arguments = ["paint", str(painter_file), str(marked), "--count", "2", "--out", str(tmp_path)]
    script = f"import sys, ganforge.cli; ganforge.cli.app({arguments}, standalone_mode=False)"
    script += "; print('torch' in sys.modules)"
    assert python("-c", script).splitlines() == [f"Wrote 2 images to {tmp_path}", "False"]


@pytest.mark.parametrize("size", [(40, 512), (513, 600), (897, 1400)])
def test_a_long_crack_is_painted_whole_in_tiles_of_bounded_size(model, size):
    seen = []

    def darken(image, mask, *_):
        seen.append(image.shape[1:3])
        return image - (mask > 0) * np.uint8(100)

    rows, columns = np.indices(size)
    mask = np.abs(rows - columns * size[0] / size[1]) < 3
    painting = replace(model, forward=darken).paint(np.full((*size, 3), 200, np.uint8), mask=mask)
    assert np.abs(painting.image[mask] - 100.0).max() <= 2 and (painting.image[~mask] == 200).all()
    assert np.max(seen) <= 512 and len(seen) < 10


def test_each_part_of_a_given_mask_is_a_defect(model):
    mask = np.zeros((96, 128), np.uint8)
    mask[10:20, 10:20] = mask[50:55, 100:120] = 1
    assert [(each.left, each.top) for each in model.paint(surface(), mask=mask).defects] == [
        (10, 10),
        (100, 50),
    ]


@pytest.mark.parametrize("given", ["", "images", "images/1.png"])
def test_a_photos_own_defect_stays_in_its_labels_however_it_is_named(painter_file, tmp_path, given):
    mask = np.pad(np.ones((6, 6), bool), ((2, 88), (2, 120)))
    for folder, pixels in (("images", surface()), ("masks", mask)):
        (tmp_path / "set" / folder).mkdir(parents=True)
        for number in range(3):
            Image.fromarray(pixels).save(tmp_path / f"set/{folder}/{number}.png")
    out = ganforge.paint(painter_file, tmp_path / "set" / given, tmp_path / "out", count=3)
    written = sorted((out / "masks").iterdir())
    assert "".join(file.name[0] for file in written) == ("111" if "1" in given else "012")
    assert all(np.array(Image.open(file))[mask].all() for file in written)
