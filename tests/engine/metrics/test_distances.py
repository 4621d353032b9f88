import numpy as np
import pytest
import scipy
import torch

from ganforge.metrics import distances
from ganforge.metrics.distances import Gaussian, covered, frechet, kernel


def sets(seed, n, m, d):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(count, d)) @ rng.normal(size=(d, d)) + rng.normal(size=d) for count in (n, m)]


def distance(a, b):
    return frechet(Gaussian.of(torch.tensor(a)), Gaussian.of(torch.tensor(b)))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(distances, "BLOCK", 1000)


@pytest.mark.parametrize(("n", "m", "d"), [(500, 300, 32), (40, 900, 16), (20, 30, 64), (50, 50, 1)])
def test_frechet_is_the_textbook_formula_and_torch_fidelitys(n, m, d):
    fid = pytest.importorskip("torch_fidelity.metric_fid")
    a, b = sets(n, n, m, d)
    first, second = ({"mu": x.mean(0), "sigma": np.atleast_2d(np.cov(x.T))} for x in (a, b))
    root = scipy.linalg.sqrtm(first["sigma"] @ second["sigma"]).real
    textbook = np.sum((a.mean(0) - b.mean(0)) ** 2) + np.trace(first["sigma"] + second["sigma"] - 2 * root)
    (theirs,) = fid.fid_statistics_to_metric(first, second, verbose=False).values()
    assert distance(a, b) == pytest.approx(textbook, rel=1e-6)
    assert distance(b, a) == pytest.approx(theirs, rel=1e-6)
    assert distance(a, a) == pytest.approx(0, abs=1e-8)


@pytest.mark.parametrize("seed", range(3))
def test_kernel_distance_is_torch_fidelitys(seed):
    kid = pytest.importorskip("torch_fidelity.metric_kid")
    a, b = sets(seed, 70, 70, 8)
    assert kernel(torch.tensor(a), torch.tensor(b)) == pytest.approx(kid.kernel_mmd(a, b), rel=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_precision_is_the_share_inside_a_neighbourhood(seed):
    a, b = np.random.default_rng(seed).normal(size=(2, 90, 4)) * np.array([1.5, 1])[:, None, None]
    radii = np.sort(scipy.spatial.distance.cdist(b, b))[:, 3]
    expected = (scipy.spatial.distance.cdist(a, b) <= radii).any(1).mean()
    assert 0.2 < expected < 0.9
    assert covered(torch.tensor(a), torch.tensor(b)) == pytest.approx(expected)


@pytest.mark.parametrize("count", [600, 10, 2])
def test_with_few_images_frechet_is_real_and_about_0_for_a_set_itself(count):
    a, b = sets(0, count, count, 384)
    apart = distance(a, b)
    assert isinstance(apart, float) and 0 < apart < np.inf and abs(distance(a, a)) < 1e-6 * apart
