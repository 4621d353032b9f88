import pytest
import torch
import torch.nn.functional as F

from ganforge.nets.augment import DRAWS, augment, warp

KINDS = ("colour", "shift", "cutout")


def case(seed, height, width, channels, count=6):
    rng = torch.Generator().manual_seed(seed)
    images = torch.rand(count, height, width, channels, generator=rng, dtype=torch.float64) * 2 - 1
    return images, torch.rand(count, DRAWS, generator=rng, dtype=torch.float64)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_colour_is_brightness_saturation_and_contrast_and_leaves_alpha(channels):
    images, u = case(channels, 5, 7, channels)
    saturation, contrast, brightness = (u[:, i, None, None, None] for i in range(3))
    x = images[..., :3] + brightness - 0.5
    x = x.mean(3, True).lerp(x, 2 * saturation)
    x = x.mean((1, 2, 3), True).lerp(x, contrast + 0.5)
    torch.testing.assert_close(augment(images, u, ["colour"]), torch.cat([x, images[..., 3:]], 3))


@pytest.mark.parametrize(("height", "width", "channels"), [(16, 16, 3), (8, 24, 1), (4, 4, 4)])
def test_shift_takes_every_offset_up_to_an_eighth_and_no_other(height, width, channels):
    images, u = case(0, height, width, channels, count=300)
    down, across = round(height / 8), round(width / 8)
    padded, shifted = F.pad(images, (0, 0, across, across, down, down)), augment(images, u, ["shift"])
    same = torch.stack([
        (padded[:, y : y + height, x : x + width] == shifted).flatten(1).all(1)
        for y in range(2 * down + 1) for x in range(2 * across + 1)
    ])  # fmt: skip
    assert same.any(0).all() and same.any(1).all()


def test_cutout_greys_one_rectangle_of_at_most_half_of_each_side():
    images, u = case(0, 12, 20, 3, count=50)
    cut = augment(images, u, ["cutout"])
    hole = (cut == 0).all(3)
    rows, columns = hole.any(2).sum(1), hole.any(1).sum(1)
    assert torch.equal(hole.sum((1, 2)), rows * columns) and torch.equal(cut[~hole], images[~hole])
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (3, 6, 5, 10)


def test_gradients_pass_through():
    images, u = case(0, 8, 8, 3, count=2)
    assert torch.autograd.gradcheck(lambda x: augment(x, u, KINDS), images.requires_grad_())


def test_a_warp_that_only_shifts_moves_whole_pixels():
    x = torch.rand(1, 10, 20, 2)
    moved = warp(x, torch.tensor([[0.52, -0.9, 0.3, 0.3, 1, 1]]), 0.2, 0, 0)
    assert torch.equal(moved[:, 2:, :-2], x[:, :-2, 2:]) and torch.equal(moved[:, :2], moved[:, 2:4].flip(1))


def test_a_warp_turns_without_stretching_and_zooms_about_the_middle():
    x = torch.rand(1, 6, 12, 3)
    turned = warp(x, torch.tensor([[0.0, 0, 0, 1, 1, 1]]), 0, 0, 90)
    torch.testing.assert_close(turned[:, :, 3:9], x[:, :, 3:9].rot90(1, (1, 2)), atol=1e-5, rtol=0)
    ramp = torch.linspace(-1, 1, 12).expand(1, 6, 12)[..., None]
    torch.testing.assert_close(warp(ramp, torch.tensor([[0.0, 0, -1, 0, 1, 1]]), 0, 1, 0), ramp / 2)
