"""Codes: a few numbers that say what an image shows and how it is laid out.

In training, G draws from the code of a real image and pays for missing that image (Casanova et al. 2021), so
it has to cover the whole set. New images come from new codes, which the `Prior` makes of a latent.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ganforge.config.settings import Config
from ganforge.nets.convnext import STAGES, ConvNeXt
from ganforge.nets.critic import Resize, as_rgb, view

THUMBNAIL, VIEW = 8, 64  # the sides of the layout, and of what the backbone sees for a code
CLUSTERS, CLUSTER_IMAGES = 64, 60  # the most Gaussians in the prior, and the fewest images for each
GATES = 16  # the most values of a latent that choose among them
SHARPNESS = 8.0  # of that choice: most latents then take one Gaussian, and a morph still passes smoothly
SHRINKAGE = 6  # images' worth of the pooled covariance in each Gaussian's, so that none holds a single image
MOST_TURN, LEAST_TURN = 0.6, 0.1  # of a blend; the most leaves each image under half of its code's variance
UNUSED = -1e4  # the logit of a spare Gaussian


class Coder(nn.Module):
    """Takes images [N, H, W, C] to the leading principal components of their features and thumbnail."""

    centre: Tensor
    basis: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.channels = config.channels
        self.thumbnail = Resize(config.size, (THUMBNAIL, THUMBNAIL))
        self.resize = Resize(config.size, view(config.size, VIEW))
        self.parts = [THUMBNAIL**2 * config.channels]
        if config.critic != "none":
            self.parts.append(sum(STAGES[1:]))
        self.register_buffer("centre", torch.zeros(1, sum(self.parts)))
        self.register_buffer(
            "basis", torch.randn(sum(self.parts), config.code_length) / sum(self.parts) ** 0.5
        )

    @torch.no_grad()
    def describe(self, images: Tensor, backbone: ConvNeXt | None) -> Tensor:
        parts = [self.thumbnail(images).flatten(1)]
        if backbone:
            maps = backbone(self.resize(as_rgb(images, self.channels)))
            parts += [each.mean((1, 2)) for each in maps[1:]]
        return torch.cat(parts, 1)

    def forward(self, descriptions: Tensor) -> Tensor:
        return (descriptions - self.centre) @ self.basis

    def fit(self, descriptions: Tensor) -> None:
        """Sets the basis. Each part has an equal share of the code, half whitened and of unit variance."""
        values, length = descriptions.double().cpu(), self.basis.shape[1]
        lengths = [len(each) for each in torch.arange(length).tensor_split(len(self.parts))]
        blocks = []
        for number, (part, count) in enumerate(
            zip((values - values.mean(0)).split(self.parts, 1), lengths, strict=True)
        ):
            spread = part.square().mean(0).sqrt()
            unit = spread + 0.05 * spread.mean() + 1e-3 if number else torch.ones_like(spread)
            variances, axes = torch.linalg.eigh((part / unit).T @ (part / unit) / len(part))
            variances, axes = variances.flip(0)[:count], axes.flip(1)[:, :count]
            block = axes / unit[:, None] / variances.clamp(min=1e-3 * variances.max() + 1e-6) ** 0.25
            block = F.pad(block, (0, count - block.shape[1]))
            blocks.append(block / (part @ block).square().mean().sqrt().clamp(min=1e-2))
        self.centre.copy_(values.mean(0))
        self.basis.copy_(torch.block_diag(*blocks))


def turn(config: Config, images: int | None) -> float:
    """Returns how far codes are blended in a set of so many images."""
    wanted = MOST_TURN * min(config.blend_images / images, 1) ** 0.5 if images and config.code_length else 0
    return wanted if wanted >= LEAST_TURN else 0.0


def blending(count: int, turn: float) -> Tensor:
    """Returns a rotation [count, count] that blends each row of a batch with its neighbours.

    It keeps a batch's mean and covariance, so blended codes are as typical as real ones. Told only of those,
    and aimed at the same blend of the images, G cannot learn a few photos by heart.
    """
    shift = torch.eye(count).roll(1, 0)
    return torch.matrix_exp(turn * (shift - shift.T))


def _k_means(points: Tensor, count: int, rng: torch.Generator) -> Tensor:
    """Returns each point's cluster. The clusters are numbered from 0, and none is empty."""
    centres = points[torch.randperm(len(points), generator=rng)[:count]]
    for _ in range(20):
        members = torch.cdist(points, centres).argmin(1).unique(return_inverse=True)[1]
        chosen = F.one_hot(members).to(points.dtype)
        centres = chosen.T @ points / chosen.sum(0)[:, None]
    return members


class Prior(nn.Module):
    """A smooth map from a standard normal latent to a code, which follows a mixture of Gaussians.

    The latent's first values are the draw within a Gaussian, and the next ones weigh the Gaussians by a sharp
    softmax. Similar Gaussians lie side by side there, so a blend of their means and roots is plausible too.
    """

    means: Tensor
    roots: Tensor
    directions: Tensor
    logits: Tensor
    offsets: Tensor

    def __init__(self, length: int, latent: int, classes: int) -> None:
        super().__init__()
        self.length, self.gates = length, min(GATES, latent - length)
        self.register_buffer("means", torch.zeros(CLUSTERS, length))
        self.register_buffer("roots", torch.eye(length).flatten().repeat(CLUSTERS, 1))  # of the covariances
        self.register_buffer("directions", torch.zeros(self.gates, CLUSTERS))
        self.register_buffer("logits", torch.zeros(CLUSTERS))
        self.register_buffer("offsets", torch.zeros(max(classes, 1), length))  # each class's mean code

    def gaussian(self, latents: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the mean [N, L] and the root [N, L, L] that each latent chooses."""
        weights = (
            latents[:, self.length : self.length + self.gates] @ self.directions + self.logits
        ).softmax(1)
        weights = weights.to(latents.dtype)
        offsets = self.offsets if labels is None else F.embedding(labels, self.offsets)
        return weights @ self.means + offsets, (weights @ self.roots).view(-1, self.length, self.length)

    def forward(self, latents: Tensor, labels: Tensor | None) -> Tensor:
        mean, root = self.gaussian(latents, labels)
        return mean + (root * latents[:, None, : self.length]).sum(2)

    def fit(self, codes: Tensor, labels: Tensor | None, rng: torch.Generator, images: int) -> None:
        """Fits the mixture to these codes of so many `images`, less the mean of each one's class."""
        codes = codes.double().cpu()
        labels = torch.zeros(len(codes), dtype=torch.int64) if labels is None else labels.cpu()
        counts = labels.bincount(minlength=len(self.offsets))[:, None]
        offsets = codes.new_zeros(self.offsets.shape).index_add_(0, labels, codes) / (counts + 1)
        codes = codes - offsets[labels]
        members = _k_means(codes, min(max(min(images, len(codes)) // CLUSTER_IMAGES, 1), CLUSTERS), rng)
        sizes = members.bincount()
        means = codes.new_zeros(len(sizes), self.length).index_add_(0, members, codes) / (sizes[:, None] + 1)
        deviations = codes - means[members]
        pooled = deviations.T @ deviations / len(codes)
        scatter = torch.stack([(own := deviations[members == k]).T @ own for k in range(len(sizes))])
        variances, axes = torch.linalg.eigh(
            (scatter + SHRINKAGE * pooled) / (sizes[:, None, None] + SHRINKAGE)
        )
        roots = axes * variances.clamp(min=0).sqrt()[:, None] @ axes.mT
        directions, logits = self._gates(means, sizes / len(codes), rng)
        spare = CLUSTERS - len(sizes)
        self.offsets.copy_(offsets)
        self.means.copy_(F.pad(means, (0, 0, 0, spare)))
        self.roots.copy_(F.pad(roots.flatten(1), (0, 0, 0, spare)))
        self.directions.copy_(F.pad(directions, (0, spare)))
        self.logits.copy_(F.pad(logits, (0, spare), value=UNUSED))

    def _gates(self, means: Tensor, shares: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Returns the directions and logits under which each Gaussian gets its share of the latents."""
        axes = torch.linalg.eigh(means.T @ means).eigenvectors.flip(1)[:, : self.gates]
        directions = SHARPNESS * F.normalize(F.pad(means @ axes, (0, self.gates - axes.shape[1])), dim=1).T
        scores = torch.randn(8192, self.gates, generator=rng) @ directions.float()
        logits = torch.zeros(len(means))
        for _ in range(40):
            logits += (shares / (scores + logits).softmax(1).mean(0).clamp(min=1e-6)).log().float()
        return directions, logits
