"""Distances between two sets of feature vectors, a: [N, D] and b: [M, D]. Memory is linear in N and M."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 2**23  # pairs held at a time
NEIGHBOURS = 3  # of precision and recall


class Gaussian(NamedTuple):
    mean: Tensor  # [D]
    root: Tensor  # [at most D, D]: root.T @ root is the covariance

    @classmethod
    def of(cls, features: Tensor) -> "Gaussian":
        features = features.double()
        mean = features.mean(0)
        return cls(mean, torch.linalg.qr(features - mean, "r")[1] / (len(features) - 1) ** 0.5)

    @property
    def variance(self) -> float:
        return self.root.square().sum().item()


def frechet(a: Gaussian, b: Gaussian) -> float:
    """Return |mean a - mean b|^2 + tr(A + B - 2 sqrt(A B)), for covariances A and B.

    The trace of that root is a sum of singular values, so it is real even with fewer images than features.
    """
    root_trace = torch.linalg.svdvals(a.root @ b.root.T).sum().item()
    return max((a.mean - b.mean).square().sum().item() + a.variance + b.variance - 2 * root_trace, 0.0)


def _blocks(a: Tensor, b: Tensor) -> Iterator[Tensor]:
    yield from a.split(max(1, BLOCK // len(b)))


def kernel(a: Tensor, b: Tensor) -> float:
    """Return the unbiased squared MMD of all pairs, with kernel (x.y / D + 1)^3 (Binkowski et al. 2018)."""
    a, b = a.double(), b.double()

    def total(x: Tensor, y: Tensor) -> float:
        return sum((part @ y.T).div_(x.shape[1]).add_(1).pow_(3).sum().item() for part in _blocks(x, y))

    def within(x: Tensor) -> float:
        diagonal = (x.square().mean(1) + 1).pow(3).sum().item()
        return (total(x, x) - diagonal) / (len(x) * (len(x) - 1))

    return within(a) + within(b) - 2 * total(a, b) / (len(a) * len(b))


def nearest(a: Tensor, b: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return, for each of `a`, the distances and indices of its `count` nearest in `b`, nearest first."""
    found = [torch.cdist(part, b).topk(count, largest=False) for part in _blocks(a, b)]
    return torch.cat([each.values for each in found]), torch.cat([each.indices for each in found])


def covered(a: Tensor, b: Tensor) -> float:
    """Return the share of `a` that is nearer to one of `b` than that one's third neighbour.

    This is precision if `a` is generated and `b` real, and else recall (Kynkaanniemi et al. 2019).
    """
    radii = nearest(b, b, NEIGHBOURS + 1)[0][:, -1]
    return sum((torch.cdist(part, b) <= radii).any(1).sum().item() for part in _blocks(a, b)) / len(a)
