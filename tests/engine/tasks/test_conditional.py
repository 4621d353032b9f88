import shutil

import numpy as np
import pytest
from PIL import Image

import ganforge
from ganforge import UserError
from ganforge.runs.folder import Run

LEVELS = {"dark": 40, "花": 215}


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("classes"), np.random.default_rng(0)
    for count, (name, level) in zip((8, 16), LEVELS.items(), strict=True):
        (root / name).mkdir()
        for index in range(count):
            pixels = rng.integers(level - 30, level + 30, (8, 8, 3), np.uint8)
            Image.fromarray(pixels).save(root / name / f"{index}.png")
    return root


@pytest.fixture(scope="module")
def run(classes, tiny, tmp_path_factory):
    settings = tiny | {"size": 16, "width": 16, "batch": 16, "augment": (), "lr_g": 1e-3, "lr_d": 1e-3}
    return ganforge.train(classes, tmp_path_factory.mktemp("run"), conditional=True, steps=600, **settings)


def test_each_class_is_learned_and_exported(run):
    model, file = ganforge.load(run), ganforge.load(ganforge.export(run))
    assert model.classes == file.classes == tuple(LEVELS)
    for name, level in LEVELS.items():
        images = model.sample(20, class_name=name)
        assert images.mean() == pytest.approx(level, abs=40)
        np.testing.assert_allclose(file.sample(20, class_name=name).astype(int), images, atol=1)
    assert (file.sample(4).mean((1, 2, 3)) > 128).tolist() == [False, True, False, True]


def test_mistakes_are_named(run, classes, trained, pictures, tiny, tmp_path):
    with pytest.raises(UserError, match=r"no class 'drak'.*'dark'"):
        ganforge.load(run).sample(class_name="drak")
    model = ganforge.load(run)
    for labels in (None, [0], [0, 2], [0, -1]):
        with pytest.raises(UserError, match="a label from 0 to 1 for each latent"):
            model.draw(np.zeros((2, model.latent)), labels)
    with pytest.raises(UserError, match="has no classes"):
        ganforge.load(trained).sample(class_name="dark")
    with pytest.raises(UserError, match="every image in a class folder, and 10 of 10"):
        ganforge.train(pictures, tmp_path / "run", conditional=True, steps=1, **tiny)
    data = shutil.copytree(classes, tmp_path / "data")
    (data / "dark").rename(data / "dusk")
    with pytest.raises(UserError, match="the class 'dark' is in only one"):
        ganforge.resume(run, data=data, steps=601)


def test_the_class_does_not_drown_the_latent_at_the_start(classes, tiny, tmp_path):
    run = ganforge.train(classes, tmp_path, conditional=True, steps=50, deep=False, **tiny | {"latent": 100})
    weights = Run(run).load("last", "model.")[1]
    of_latent, of_class = weights["blocks.0.0.weight"].flatten(1).chunk(2)
    assert (weights["classes.weight"] @ of_class).var(0).sum() < 0.5 * of_latent.square().sum()
