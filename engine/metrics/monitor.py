"""The score that is taken during training. It ranks only one run's own checkpoints."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ganforge.base.pixels import sheet
from ganforge.data.loaders.batches import Batches, take
from ganforge.data.loaders.order import in_proportion
from ganforge.export.latents import latents
from ganforge.metrics import copies
from ganforge.metrics.distances import Gaussian, frechet
from ganforge.models.generator import Model, batch_length

PIXELS, FEWEST, MOST = 2**21, 64, 512  # generated for one score, in all and as a count of images
SIDE = 128  # larger pictures are scaled down to it
WIDTHS = (24, 48, 64, 64)
SEED = 2**32 - 1


class Score(NamedTuple):
    distance: float  # Frechet, between features; lower is better
    variety: float  # their variance within a class, over the real images'; near 0 is mode collapse
    redrawn: float = 0.0  # the share of samples that redraw a training image, where that is watched


def variance(features: Tensor, labels: Tensor) -> float:
    """Returns the variance within classes, so that one picture for each class has none."""
    classes, rows, counts = labels.unique(return_inverse=True, return_counts=True)
    means = (
        features.new_zeros(len(classes), features.shape[1]).index_add_(0, rows, features) / counts[:, None]
    )
    return (features - means[rows]).square().sum().item() / (len(labels) - len(classes))


class RandomFeatures:
    """uint8 [N, H, W, C] -> the mean of every channel of every layer of a fixed, random network."""

    def __init__(self, channels: int, device: torch.device) -> None:
        self.filters = [
            torch.from_numpy(latents(SEED, range(b), a * 9)).view(b, a, 3, 3).to(device) / (4.5 * a) ** 0.5
            for a, b in itertools.pairwise((channels, *WIDTHS))
        ]

    def __call__(self, images: Tensor) -> Tensor:
        x, means = images.to(self.filters[0].device).permute(0, 3, 1, 2) / 127.5 - 1, []
        x = F.avg_pool2d(x, [-(-side // SIDE) for side in x.shape[2:]])
        for weight in self.filters:
            x = F.conv2d(x, weight, stride=2, padding=1).relu_()
            means.append(x.mean((2, 3)))
        return torch.cat(means, 1).cpu()


def unit_of(real: Tensor) -> Tensor:
    """Returns the unit that each feature is measured in."""
    return real.std(0) + 0.01 * real.abs().mean() + 1e-6


class Monitor:
    def __init__(
        self, batches: Batches, count: int | None, counts: list[int], flip: bool = False,
        pretrained: Callable[[Tensor], Tensor] | None = None,
    ) -> None:  # fmt: skip
        """`count` is of the training images, or None for endless patches; `counts` of the model's classes.

        Random features see colour and contrast, and `pretrained` ones also what a picture shows.
        """
        self.device, (height, width, channels) = batches.images.device, batches.images.shape[1:]
        self.labels = in_proportion(counts, min(max(PIXELS // (height * width), FEWEST), MOST) // 2).repeat(2)
        self.count = len(self.labels)
        self.networks: list[Callable[[Tensor], Tensor]] = [RandomFeatures(channels, self.device)]
        self.networks += [pretrained] if pretrained else []
        self.thumbnails: Tensor | None = None
        count, length = max(2, min(count or 2 * MOST, 2 * self.count)), batch_length(width, height)
        features, labels = list[Tensor](), list[Tensor]()
        for first in range(0, count, length):
            part, classes = take(batches, first, min(length, count - first))
            features += map(self.features, (part, part.flip(2))[: 1 + flip])
            labels += [classes.cpu() * bool(counts)] * (1 + flip)
        real = torch.cat(features)
        self.unit = unit_of(real)
        self.real = Gaussian.of(real / self.unit)
        classes = torch.cat(labels)
        self.by_class = len(classes.unique()) < len(classes)  # one image of each shows no variance within it
        self.variance = max(variance(real / self.unit, classes * self.by_class), 1e-6)

    def features(self, images: Tensor) -> Tensor:
        return torch.cat([network(images) for network in self.networks], 1)

    def watch_for_copies(self, batches: Batches, count: int) -> None:
        """From now on, each score also says how many samples redraw one of the first `count` images."""
        length = batch_length(*batches.images.shape[1:3])
        parts = (take(batches, first, min(length, count - first))[0] for first in range(0, count, length))
        self.thumbnails = torch.cat([copies.colour_thumbnails(part.permute(0, 3, 1, 2)) for part in parts])

    def __call__(self, model: Model) -> Score:
        batches = [
            *map(torch.from_numpy, model.render(latents(SEED, range(self.count), model.latent), self.labels))
        ]
        fake = torch.cat([self.features(batch) for batch in batches]) / self.unit
        variety = variance(fake, torch.from_numpy(self.labels) * self.by_class) / self.variance
        score = Score(frechet(Gaussian.of(fake), self.real) / len(self.unit), variety)
        if self.thumbnails is None:
            return score
        drawn = torch.cat([copies.colour_thumbnails(batch.permute(0, 3, 1, 2)) for batch in batches])
        return score._replace(redrawn=copies.redrawn(drawn, self.thumbnails))

    def grid(self, model: Model, cells: int) -> np.ndarray:
        """Returns a sheet of the first images of seed 0."""
        return sheet(model.sample(cells))
