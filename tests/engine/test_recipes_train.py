"""Every recipe, from data to a resumed run and an ONNX file."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import ganforge
from ganforge import UserError
from ganforge.run import Run

NAMES = ["dcgan-5x5", "dcgan-3x3", "glyphs", "resnet-wgan", "defects"]


@pytest.fixture(scope="module")
def classes(pictures, tmp_path_factory):
    root = tmp_path_factory.mktemp("classes")
    for name in "ab":
        shutil.copytree(pictures, root / name)
    return root


@pytest.mark.parametrize("name", NAMES)
def test_it_resumes_exactly_and_exports_at_an_odd_size(name, classes, tiny, tmp_path):
    settings = tiny | {"recipe": name, "size": (27, 18), "batch": 5, "accumulate": 2}
    whole = ganforge.train(classes, tmp_path / "whole", steps=6, **settings)
    broken = ganforge.resume(ganforge.train(classes, tmp_path / "broken", steps=3, **settings), steps=6)
    torch.testing.assert_close(Run(broken).load()[1], Run(whole).load()[1], rtol=0, atol=0)
    run, file = ganforge.load(whole), ganforge.load(ganforge.export(whole))
    assert run.sample(3).shape == (3, 18, 27, 1 if name == "glyphs" else 3)
    assert file.classes == (("a", "b") if name in ("glyphs", "defects") else ())
    np.testing.assert_allclose(file.sample(3).astype(int), run.sample(3), atol=1)


def test_defects_takes_patches_and_a_folder_with_no_classes(pictures, tiny, tmp_path):
    run = ganforge.train(pictures, tmp_path, recipe="defects", fit="patch", steps=2, **tiny | {"size": 4})
    assert ganforge.load(ganforge.resume(run, steps=3)).classes == ()


def test_grids_come_by_steps_and_in_the_count_asked_for(pictures, tiny, tmp_path):
    run = ganforge.train(pictures, tmp_path, recipe="dcgan-5x5", steps=8, grid_every_steps=3, **tiny)
    assert {0, 3, 6, 8} <= Run(run).grids().keys()
    assert Image.open(Run(run).grids()[6]).size == (5 * 10 - 2,) * 2


def test_a_network_without_a_smooth_form_says_so(pictures, tmp_path):
    with pytest.raises(UserError, match="set smooth=false"):
        ganforge.train(pictures, tmp_path, network="resnet")
