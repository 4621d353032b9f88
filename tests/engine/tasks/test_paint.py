"""Training a painter, and judging it."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import ganforge
from ganforge import UserError
from ganforge.config.data import DataSettings
from ganforge.data.images.defects import Defect, union
from ganforge.data.sources import views
from ganforge.metrics import detection, segmenter
from ganforge.nets.painter import erased, filled
from ganforge.runs.folder import Run


def test_a_hole_is_filled_from_its_own_surroundings_alone():
    x = torch.linspace(0, 1, 70).expand(1, 1, 50, 70)
    hole = torch.zeros_like(x)
    hole[..., 20:30, 40:52] = 1
    fill = filled(x + 9 * hole, hole)
    torch.testing.assert_close(fill, filled(x, hole))
    assert (fill - x)[hole == 0].abs().max() < 1e-6
    assert (fill - x).abs().max() < 0.06
    assert filled(x, torch.ones_like(x)).isfinite().all()


def test_an_erased_surface_tells_nothing_of_the_defect_but_its_code_does():
    images = torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0)).repeat(2, 1, 1, 1) / 4
    masks = torch.zeros(2, 1, 32, 32, dtype=torch.bool)
    masks[..., 10:20, 8:14] = True
    surfaces, codes, _ = erased(torch.where(masks, torch.tensor([-0.8, 0.9]).view(2, 1, 1, 1), images), masks)
    torch.testing.assert_close(surfaces[0], surfaces[1])
    assert codes[0, :3].max() < -1 and codes[1, :3].min() > 0.3


@pytest.mark.parametrize("seed", range(20))
def test_a_crop_holds_its_defect_under_its_mask_and_nothing_from_off_the_photo(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(20, 200, 2)
    defect = Defect("", rng.integers(width - 9), rng.integers(height - 9), np.ones((10, 10), bool))
    mask = union([defect], height, width)
    centre = views.near(defect, np.array([8, 8]), rng)
    photo, marked = views.crop(Image.fromarray(mask // 2 + 100), Image.fromarray(mask), centre, (32, 32), rng)
    assert marked.any() and photo.min() > 60
    assert ((photo > 160) != (marked > 0)).sum() < 0.15 * (marked > 0).sum()


def test_a_thick_defect_gets_a_larger_crop():
    settings = DataSettings(task="paint", auto_side=256)
    sizes = [views.crop_size([Defect("", 0, 0, np.ones((900, n), bool))], settings) for n in (5, 80, 400)]
    assert sizes == [(64, 64), (160, 160), (256, 256)]


def test_streaming_trains_the_same_weights_and_the_report_says_what_it_shows(painter, marked, tiny, tmp_path):
    settings = tiny | {"size": 32, "latent": 64, "critic": "none", "loader": "cache"}
    streamed = ganforge.train(marked, tmp_path, recipe="paint", steps=4, **settings)
    torch.testing.assert_close(Run(streamed).load()[1], Run(painter).load()[1], rtol=0, atol=0)
    assert "each with three that were painted" in Run(painter).report_file.read_text()


def test_grey_photos_with_boxes_alone_train_a_grey_painter_that_another_run_continues(tiny, tmp_path):
    (data := tmp_path / "data").mkdir()
    for number in range(5):
        photo = np.random.default_rng(number).integers(150, 170, (40, 50), np.uint8)
        photo[16:24, 20:30] = 20
        Image.fromarray(photo).save(data / f"{number}.png")
        (data / f"{number}.txt").write_text("0 0.5 0.5 0.28 0.3\n")
    settings = {"recipe": "paint", "steps": 1} | tiny | {"size": 16, "critic": "none"}
    first = ganforge.train(data, tmp_path / "first", **settings)
    model = ganforge.load(ganforge.train(data, tmp_path / "second", from_run=first, **settings))
    painting = model.paint(np.full((40, 50), 160, np.uint8))
    assert model.channels == 1 and np.median(painting.image[painting.mask > 0]) < 100


def test_photos_without_marks_are_refused_with_the_formats(pictures, tmp_path):
    with pytest.raises(UserError, match=r"no marked defect\. Give masks"):
        ganforge.train(pictures, tmp_path, recipe="paint", critic="none")


@pytest.mark.parametrize("seed", range(4))
def test_average_precision_is_the_mean_precision_at_each_defective_pixel(seed):
    rng = torch.Generator().manual_seed(seed)
    truth = torch.rand(3, 40, 40, generator=rng) < 0.1
    logits = 3 * torch.randn(truth.shape, generator=rng) + 2 * seed * truth
    total, hits = segmenter.Precision(), truth.flatten()[logits.flatten().argsort(descending=True)]
    for each in zip(logits, truth, strict=True):
        total.add(*each)
    exact = (hits.cumsum(0) / torch.arange(1, len(hits) + 1))[hits].mean()
    assert total.average() == pytest.approx(float(exact), abs=2e-3)


def test_eval_trains_segmenters_that_find_held_out_defects(painter_file, marked, tmp_path, monkeypatch):
    monkeypatch.setattr(detection, "SEEDS", 2)
    monkeypatch.setattr(detection, "CROPS", 128)
    monkeypatch.setattr(segmenter, "STEPS", 40)
    found = ganforge.eval(painter_file, marked, tmp_path / "shown.png", count=16)
    assert (found.real_defects, found.painted_photos, found.test_photos, found.boxes) == (6, 16, 2, False)
    assert min(found.real + found.painted) > 0.4 and found.real != found.painted
    assert found.gain == pytest.approx(np.mean(found.painted) - np.mean(found.real))
    assert "Gain" in found.lines()[3] and (tmp_path / "shown.png").exists()


def test_eval_refuses_photos_that_are_not_held_out(painter, marked, tmp_path):
    with pytest.raises(UserError, match="photos that training never saw"):
        ganforge.eval(painter, marked / "train")
    shutil.copytree(marked / "train", tmp_path / "train")
    shutil.copytree(marked / "train", tmp_path / "test")
    with pytest.raises(UserError, match=r"was trained on test/bad/0\.png"):
        ganforge.eval(painter, tmp_path)
