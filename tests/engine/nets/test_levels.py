import pytest
import torch

from ganforge.nets.levels import Levels


def fitted(images):
    levels = Levels()
    levels.fit(images)
    return levels


def test_a_photo_is_only_centred():
    photos = torch.rand(8, 16, 16, 3, generator=torch.Generator().manual_seed(0)) * 2 - 1
    levels = fitted(photos)
    torch.testing.assert_close(levels.standardised(photos), photos - photos.mean())
    assert levels.dither == 0


@pytest.mark.parametrize("ground", [-1, 1])
def test_faint_strokes_on_a_plain_ground_are_amplified_and_dithered(ground):
    images = torch.full((8, 32, 32, 1), float(ground))
    images[:, 8:24, 16] = 0
    levels = fitted(images)
    assert levels.standardised(images).std().item() == pytest.approx(0.5) and levels.dither > 0.09
    darkest, lightest = levels(torch.tensor([-1.0, 1.0]))
    assert darkest < -0.999 and lightest > 0.999
    assert abs(levels(torch.tensor(0.0)) - ground) < 0.05  # where tanh is steepest


def test_a_blank_set_stays_finite():
    assert fitted(blank := torch.ones(1, 4, 4, 1)).standardised(blank).isfinite().all()
