import math

import numpy as np
import pytest

from ganforge.export.latents import latents


def mix(x):
    x %= 2**32
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x ^ x >> 16


@pytest.mark.parametrize(("seed", "index"), [(0, 0), (7, 3), (2**32 - 1, 2**32 - 1)])
def test_follows_the_documented_formula(seed, index):
    image = mix(mix(seed + 0x9E3779B9) + index)
    u = [(mix(image ^ mix(k + 0x9E3779B9)) + 0.5) / 2**32 for k in range(10)]
    expected = [math.sqrt(-2 * math.log(u[2 * j])) * math.cos(2 * math.pi * u[2 * j + 1]) for j in range(5)]
    np.testing.assert_allclose(latents(seed, range(index, index + 1), 5)[0], expected, rtol=1e-6)


def test_a_row_does_not_depend_on_its_neighbours():
    np.testing.assert_array_equal(latents(3, range(5, 6), 100)[0], latents(3, range(64), 100)[5])


def test_values_are_independent_standard_normals():
    z = latents(0, range(10_000), 50)
    assert z.dtype == np.float32
    assert abs(z.mean()) < 0.005
    assert (z**4).mean() == pytest.approx(3, abs=0.05)
    np.testing.assert_allclose(np.cov(z.T), np.eye(50), atol=0.05)
    for other in (np.roll(z, 1, axis=0), latents(1, range(10_000), 50)):
        assert abs((z * other).mean()) < 0.005
