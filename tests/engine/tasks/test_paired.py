"""The paired recipes, from data to a resumed run, an ONNX file and `eval`."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import ganforge
from ganforge import UserError
from ganforge.metrics import ranking
from ganforge.metrics.pair_monitor import PairScore
from ganforge.nets.pretrained import pretrained
from ganforge.runs.folder import Run


@pytest.fixture(scope="module")
def negatives(scenes, tmp_path_factory):
    """Each target is its grey input's negative."""
    root = tmp_path_factory.mktemp("negatives")
    for path in scenes.rglob("*.png"):
        image = Image.open(path).convert("L")
        for role, half in (("input", image), ("target", ImageOps.invert(image))):
            (folder := root / path.parent.name / role).mkdir(parents=True, exist_ok=True)
            half.save(folder / path.name)
    return root


@pytest.mark.parametrize(
    ("recipe", "more"), [("colorize", {}), ("colorize-lsgan", {}), ("translate", {"fit": "patch"})]
)
def test_it_resumes_exactly_and_exports_for_any_size(recipe, more, scenes, negatives, resnet, tiny, tmp_path):
    settings = tiny | {"recipe": recipe, "size": (19, 14), "batch": 5, "accumulate": 2} | more
    settings |= {"encoder": resnet[0]} if recipe == "colorize" else {}
    data, channels = (negatives, 1) if recipe == "translate" else (scenes, 3)
    whole = ganforge.train(data, tmp_path / "whole", steps=4, **settings)
    broken = ganforge.resume(ganforge.train(data, tmp_path / "broken", steps=2, **settings), steps=4)
    torch.testing.assert_close(Run(broken).load()[1], Run(whole).load()[1], rtol=0, atol=0)
    image = np.asarray(Image.open(scenes / "test/5.png"))
    run, file = (ganforge.load(model).translate(image) for model in (whole, ganforge.export(whole)))
    assert run.shape == (24, 29, channels)
    np.testing.assert_allclose(file.astype(int), run, atol=1)
    if recipe == "colorize":
        kept = Run(whole).load("last", "model.encoder.")[1]
        torch.testing.assert_close(kept, pretrained("encoder", str(resnet[0])), rtol=0, atol=0)


def test_translate_learns_a_negative(negatives, tiny, tmp_path):
    settings = tiny | {"size": 16, "width": 8, "lr_g": 0.01}
    run = ganforge.train(negatives, tmp_path / "run", recipe="translate", steps=120, **settings)
    found = ganforge.eval(run, negatives, include="1.png,2.png")
    assert (found.images, found.frechet, found.colour_spread) == (2, None, None)
    assert found.psnr > 6 + max(row["psnr"] for row in found.baselines.values())
    assert Run(run).rows()[-1]["distance"] < 0.3
    child = ganforge.train(
        negatives, tmp_path / "child", recipe="translate", from_run=run, steps=0, **settings
    )
    assert ganforge.eval(child, negatives, include="1.png,2.png").psnr == pytest.approx(found.psnr, abs=1)
    with pytest.raises(UserError, match="give --recipe translate"):
        ganforge.train(negatives, tmp_path / "other", from_run=run)


def test_the_test_split_steers_nothing(colouriser, scenes, tmp_path):
    shutil.copytree(scenes / "train", tmp_path / "data/train")
    again = ganforge.train(
        tmp_path / "data", tmp_path / "run", recipe=colouriser / "config.toml", device="cpu"
    )
    torch.testing.assert_close(Run(again).load()[1], Run(colouriser).load()[1], rtol=0, atol=0)
    assert Run(again).rows()[-1]["distance"] == Run(colouriser).rows()[-1]["distance"]
    assert ganforge.eval(again, tmp_path / "data").images == 2  # with no test split, those held out
    with pytest.raises(UserError, match="were trained on"):
        ganforge.eval(again, tmp_path / "data", exclude=Run(again).load()[0].held)


def test_the_grid_shows_input_target_and_output(colouriser):
    grid = np.asarray(Image.open(Run(colouriser).grids()[4]))
    given, target, output = (grid[:16, 18 * place :][:, :16] for place in range(3))
    assert not np.ptp(given, axis=2).any() and np.ptp(target, axis=2).any()
    np.testing.assert_allclose(given[..., 0], np.asarray(Image.fromarray(target).convert("L")), atol=1)
    np.testing.assert_allclose(output.astype(int), ganforge.load(colouriser).translate(given), atol=1)
    assert "PSNR" in Run(colouriser).report_file.read_text()


def test_eval_gives_each_measure_beside_the_baselines(colouriser, colouriser_file, scenes, small_dino):
    found = ganforge.eval(colouriser, scenes, features=small_dino)
    model, photos = ganforge.load(colouriser), [Image.open(path) for path in (scenes / "test").iterdir()]
    tint = np.array(model.mean) - np.dot(model.mean, [0.299, 0.587, 0.114])
    greys = [np.asarray(photo.convert("L").convert("RGB")) for photo in photos]
    versions = {
        "model": [model.translate(each) for each in greys],
        "grey": greys,
        "tint": [(each + tint).round().clip(0, 255).astype(np.uint8) for each in greys],
    }

    def spread(images):
        chroma = [np.asarray(Image.fromarray(np.asarray(i)).convert("YCbCr"))[..., 1:] for i in images]
        return np.concatenate([each.reshape(-1, 2) for each in chroma]).var(0).sum() ** 0.5

    for name, row in ({"model": vars(found)} | found.baselines).items():
        errors = [np.square(a.astype(float) - b).mean() for a, b in zip(versions[name], photos, strict=True)]
        assert row["psnr"] == pytest.approx(np.mean(10 * np.log10(255**2 / np.array(errors))), abs=0.01)
        assert row["colour_spread"] == pytest.approx(spread(versions[name]) / spread(photos), abs=0.02)
        assert row["frechet"] > 0
    assert (found.images, found.split) == (10, "the test split") and "Grey + mean tint" in str(found.lines())
    of_file = ganforge.eval(colouriser_file, scenes / "test", features=small_dino)
    assert of_file.psnr == pytest.approx(found.psnr, abs=0.01)
    assert of_file.baselines["tint"] == pytest.approx(found.baselines["tint"], rel=0.02)


def test_a_small_rise_in_the_held_out_error_ends_the_best_but_is_no_collapse():
    slightly, clearly = (PairScore(distance, 0.6, 20.0) for distance in (0.61, 0.7))
    assert ranking.is_best(slightly, 0.6) and not ranking.is_best(clearly, 0.6)
    assert ranking.collapse(clearly, 0.6, 100, True) is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "translate"}, "start from --recipe translate"),
        ({"l1_weight": 1}, "l1_weight is not used by task=generate"),
        ({"encoder": "resnet18"}, "encoder is not used"),
        ({"recipe": "colorize", "conditional": True}, "conditional is not used"),
        ({"recipe": "colorize", "channels": 1}, "channels must be 3 to colourise"),
        ({"recipe": "translate", "g_first": True}, "simultaneous contradicts g_first"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message, scenes, tmp_path):
    with pytest.raises(UserError, match=message):
        ganforge.train(scenes, tmp_path, **settings)
