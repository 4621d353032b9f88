"""The adversarial losses and the gradient penalties, on D's raw scores."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ENERGY_SIDE = 16

Cost = Callable[[Tensor], Tensor]


class Loss(NamedTuple):
    as_real: Cost  # what D pays for a score, if the image is real
    as_fake: Cost
    fooled: Cost  # what G pays for the score of its image
    chance: Cost = torch.sigmoid  # a score as D's belief that the image is real, for display
    relative: bool = False  # an offset common to all scores changes nothing
    paired: bool = False  # each score counts relative to its partner's in the other half of the batch

    def of_d(self, real: Tensor, fake: Tensor, flipped: Tensor | None = None) -> Tensor:
        """Returns D's loss. `flipped` marks the real images that are called generated."""
        flipped = flipped[:, None] if flipped is not None and real.dim() == 2 else flipped
        if flipped is not None and self.relative:  # the partner flips too, or D would gain by an offset
            real, fake = torch.where(flipped, fake, real), torch.where(flipped, real, fake)
        if self.paired:
            return self.as_real(real - fake).mean()
        cost = self.as_real(real)
        if flipped is not None and not self.relative:
            cost = torch.where(flipped, self.as_fake(real), cost)
        return cost.mean() + self.as_fake(fake).mean()

    def of_g(self, fake: Tensor, real: Callable[[], Tensor]) -> Tensor:
        """Returns G's loss. Only a paired loss calls for the real images' scores."""
        return self.fooled(fake - real() if self.paired else fake).mean()


def _cross_entropy(score: Tensor) -> Tensor:
    return F.softplus(-score)


def _from_one(score: Tensor) -> Tensor:
    return (score - 1).square()


def _among(scores: Tensor) -> Tensor:
    return (scores - scores.mean(0)).sigmoid()


LOSSES = {
    "non-saturating": Loss(_cross_entropy, F.softplus, _cross_entropy),
    "hinge": Loss(lambda score: F.relu(1 - score), lambda score: F.relu(1 + score), torch.neg),
    "least-squares": Loss(_from_one, torch.square, _from_one, lambda scores: scores.clamp(0, 1)),
    "wasserstein": Loss(torch.neg, torch.positive, torch.neg, _among, relative=True),
    "relativistic": Loss(_cross_entropy, F.softplus, _cross_entropy, _among, relative=True, paired=True),
}


def energy(real: Tensor, fake: Tensor, labels: Tensor | None) -> Tensor:
    """Returns the energy distance between small copies of two batches, [N, H, W, C], within each class.

    A generated image is drawn to the real ones of its class, and pushed from the other generated ones. The
    two balance where the distributions agree. So it restores variety, whose lack D cannot see in any one
    image. The unit is the distance between two real images of a class.
    """
    wide = torch.promote_types(real.dtype, torch.float32)
    window = [max(side // ENERGY_SIDE, 1) for side in real.shape[1:3]]
    x, y = (F.avg_pool2d(each.permute(0, 3, 1, 2), window).flatten(1).to(wide) for each in (real, fake))
    pairs = 1 - torch.eye(len(x), dtype=wide, device=x.device)
    pairs = pairs if labels is None else pairs * (labels[:, None] == labels)

    def total(a: Tensor, b: Tensor) -> Tensor:
        squares = a.square().sum(1)[:, None] + b.square().sum(1) - 2 * a @ b.T
        return (pairs * squares.clamp(min=1e-2).sqrt()).sum()

    count, among_real = pairs.sum(), total(x, x)
    unit = (among_real / count.clamp(min=1)).clamp(min=1)
    # With many classes a batch has few pairs, and these must not carry the weight of all of it.
    return (2 * total(y, x) - total(y, y) - among_real) / (unit * count.clamp(min=len(x)))


def penalty(kind: str, d: Callable[[Tensor], Tensor], real: Tensor, fake: Tensor, mix: Tensor) -> Tensor:
    """Returns R1, |grad D|^2 / 2 on real images, or GP, (|grad D| - 1)^2 at `mix` from fake to real."""
    images = (real if kind == "r1" else fake.lerp(real, mix)).detach().requires_grad_()
    (slope,) = torch.autograd.grad(d(images).sum(), images, create_graph=True)
    slope = slope.to(torch.promote_types(slope.dtype, torch.float32))
    if kind == "r1":
        return slope.square().sum((1, 2, 3)).mean() / 2
    return (torch.linalg.vector_norm(slope, dim=(1, 2, 3)) - 1).square().mean()
