import numpy as np
import torch
from PIL import Image
from scipy import ndimage

from ganforge.metrics.sharpness import sharpness
from ganforge.nets.colour import luma


def test_the_three_measures_are_scipys():
    grey = np.random.default_rng(0).uniform(0, 255, (9, 14))
    smd = np.abs(np.diff(grey, axis=0)).mean() + np.abs(np.diff(grey, axis=1)).mean()
    sobel, curve = np.hypot(ndimage.sobel(grey, 0), ndimage.sobel(grey, 1)), np.abs(ndimage.laplace(grey))
    expected = [smd, sobel[1:-1, 1:-1].mean(), curve[1:-1, 1:-1].mean()]
    np.testing.assert_allclose(sharpness(torch.tensor(grey).float()[None])[0], expected, rtol=1e-5)


def test_luma_is_pillows():
    colour = np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8)
    found = luma(torch.tensor(colour), 2)[..., 0]
    np.testing.assert_allclose(found, Image.fromarray(colour).convert("L"), atol=0.51)
