import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw

from ganforge.metrics import copies


def scribbles(seed, count):
    drawn = []
    for points in np.random.default_rng(seed).integers(14, 50, (count, 12)).tolist():
        drawn.append(image := Image.new("L", (64, 64)))
        ImageDraw.Draw(image).line(points, 255)
    return torch.from_numpy(np.array(drawn)).float()


def matched(images, real):
    """With features that say nothing, as a network's do of thin strokes."""
    rng = torch.Generator().manual_seed(0)
    sets = [(torch.randn(len(each), 8, generator=rng), copies.thumbnails(each)) for each in (images, real)]
    return copies.match(*sets[0], *sets[1])


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.roll((7, -5), (1, 2)),
        lambda x: x.flip(2).roll(3, 1),
        lambda x: F.avg_pool2d(x, 3, 1, 1) * 0.9 + 10,
    ],
    ids=["shifted", "mirrored", "blurred"],
)
def test_copied_line_drawings_are_found_without_the_features(change):
    real = scribbles(0, 300)
    found = matched(change(real[:20]), real)
    assert found.source.tolist() == list(range(20))
    assert found.copied.all()


def test_a_shared_gradient_is_no_copy():
    ramp, real = torch.linspace(0, 200, 64)[:, None], scribbles(0, 300)
    real[0] = ramp + real[0] / 8
    found = matched(torch.stack([real[0], ramp + scribbles(1, 1)[0] / 8]), real)
    assert found.source.tolist() == [0, 0] and found.correlation.min() > 0.99
    assert found.copied.tolist() == [True, False]


def test_new_drawings_and_blank_pictures_are_no_copies():
    images = torch.cat([scribbles(1, 40), torch.zeros(1, 64, 64)])
    assert not matched(images, scribbles(0, 300)).copied.any()


@pytest.mark.parametrize("dimensions", [2, 8, 768])
def test_loose_redrawings_count_and_new_images_do_not(dimensions):
    rng = torch.Generator().manual_seed(dimensions)
    real, new = (torch.randint(20, 236, (count, dimensions), generator=rng) for count in (200, 500))
    assert copies.redrawn(new, torch.cat([real, real])) == 0
    loose = real[:50] + torch.randint(-20, 20, (50, dimensions), generator=rng)
    if dimensions == 768:
        assert copies.redrawn(torch.cat([loose, new[:450]]), real) == pytest.approx(0.1)
