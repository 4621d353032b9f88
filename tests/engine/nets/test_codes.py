import pytest
import torch

from bench import workload
from ganforge.nets.codes import Coder, Prior, blending, turn

CONFIG = workload.config(size=(16, 16), latent=20, codes=True)


def fitted(codes, labels=None, classes=0):
    prior = Prior(CONFIG.code_length, CONFIG.latent, classes)
    prior.fit(codes, labels, torch.Generator().manual_seed(0), len(codes))
    return prior


def normal(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("seed", range(4))
def test_new_codes_fall_in_the_real_clusters_in_their_shares(seed):
    centres, members = 4 * normal(3, 12, seed=seed), torch.tensor([0] * 6 + [1] * 3 + [2]).repeat(120)
    prior = fitted(centres[members] + 0.3 * normal(1200, 12, seed=9))
    distances, nearest = torch.cdist(prior(normal(4000, 20, seed=10), None), centres).min(1)
    assert (distances < 3).float().mean() > 0.75  # a single Gaussian would put under a fifth there
    torch.testing.assert_close(nearest.bincount() / 4000, torch.tensor([0.6, 0.3, 0.1]), atol=0.05, rtol=0)


def test_a_morph_makes_no_jump():
    prior = fitted(4 * normal(8, 12, seed=0).repeat(100, 1) + 0.3 * normal(800, 12, seed=1))
    angles = torch.linspace(0, torch.pi / 2, 200)[:, None]
    for start, end in normal(10, 2, 20, seed=2):
        path = prior(angles.cos() * start + angles.sin() * end, None)
        assert path.diff(dim=0).norm(dim=1).max() < 2  # of about 20 between two clusters


def test_each_class_keeps_its_own_codes():
    labels = torch.arange(400) % 2
    prior = fitted(normal(400, 12, seed=0) + 6 * labels[:, None] - 3, labels, classes=3)
    for label, mean in ((0, -3), (1, 3), (2, 0)):  # the last has no image
        drawn = prior(normal(500, 20, seed=1), torch.full((500,), label))
        assert drawn.mean().item() == pytest.approx(mean, abs=0.3)


def test_the_prior_of_a_few_images_holds_and_redraws_none_of_their_codes():
    prior = fitted(codes := normal(30, 12, seed=0))
    assert torch.cdist(prior.means + prior.offsets, codes).min() > 1
    assert torch.cdist(prior(normal(1000, 20, seed=1), None), codes).min() > 1


@pytest.mark.parametrize(
    "images", [torch.zeros(1, 16, 16, 3), torch.ones(70, 16, 16, 3), normal(3, 16, 16, 3, seed=0)]
)
def test_a_set_with_hardly_any_variety_gives_finite_codes(images):
    coder = Coder(CONFIG)
    coder.fit(descriptions := coder.describe(images, None))
    drawn = fitted(coder(descriptions))(normal(5, 20, seed=1), None)
    assert drawn.isfinite().all() and drawn.abs().max() < 20


def test_codes_are_centred_and_of_unit_variance():
    coder = Coder(CONFIG)
    coder.fit(descriptions := coder.describe(0.5 + 0.2 * normal(200, 16, 16, 3, seed=0), None))
    codes = coder(descriptions)
    assert codes.mean(0).abs().max() < 1e-3 and codes.std().item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("count", [1, 2, 5, 16, 33])
def test_blending_keeps_a_batchs_mean_and_covariance(count):
    codes = normal(count, 4, seed=count)
    blended = blending(count, 0.6) @ codes
    torch.testing.assert_close(blended.mean(0), codes.mean(0), atol=1e-5, rtol=0)
    torch.testing.assert_close(blended.T @ blended, codes.T @ codes, atol=1e-4, rtol=0)


def test_only_small_sets_are_blended_and_then_no_image_has_half_of_a_code():
    config = workload.config(codes=True, blend_images=30)
    assert [round(turn(config, n), 2) for n in (3, 30, 120, 5000, None)] == [0.6, 0.6, 0.3, 0, 0]
    assert blending(16, turn(config, 30)).square().max() < 0.5


def test_many_views_of_a_few_images_get_one_gaussian():
    prior = Prior(CONFIG.code_length, CONFIG.latent, 0)
    prior.fit(5 * normal(30, 12, seed=0).repeat(20, 1), None, torch.Generator().manual_seed(0), 30)
    assert (prior.logits > -100).sum() == 1
