"""The score that is taken while a paired task trains, on pictures that it never trains on."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from ganforge.base.pixels import alike, sheet
from ganforge.metrics.distances import Gaussian, frechet
from ganforge.metrics.fidelity import Fidelity
from ganforge.metrics.monitor import RandomFeatures, unit_of
from ganforge.models.generator import batch_length
from ganforge.models.translator import Translator


class PairScore(NamedTuple):
    # The squared error alone would favour dull, blurred outputs. So this is its mean with the Frechet
    # distance between features of a random network, each over that of the training set's mean colour.
    distance: float
    variety: float  # the spread of colour over the targets', or of those features if the targets are grey
    psnr: float
    input_psnr: float = 0.0  # of the inputs themselves, which a model should beat


def triplets(inputs: np.ndarray, targets: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """Returns one sheet of these batches: input, target and output, in threes."""
    return sheet(
        np.array([i for each in zip(inputs, targets, outputs, strict=True) for i in alike(*each)]), 3
    )


class PairMonitor:
    def __init__(
        self, inputs: np.ndarray, targets: np.ndarray, baselines: Iterable[np.ndarray], device: torch.device
    ) -> None:
        """All are uint8 [N, H, W, C]. The `baselines` need no network: the inputs, and the mean colour."""
        unchanged, mean_colour = baselines
        self.inputs, self.targets = inputs, targets
        self.features = RandomFeatures(targets.shape[3], device)
        self.length = batch_length(*targets.shape[1:3])
        self.unit = unit_of(self._features(targets))
        self.real, self.truth = self._summary(targets)
        self.input_psnr = self._summary(unchanged)[1].psnr
        self.floor = np.maximum(self._gaps(*self._summary(mean_colour)), 1)

    def _features(self, images: np.ndarray) -> torch.Tensor:
        """Returns their features and their mirror images', so that a single image has a variance."""
        parts = torch.from_numpy(images).split(self.length)
        return torch.cat([self.features(each) for part in parts for each in (part, part.flip(2))])

    def _summary(self, images: np.ndarray) -> tuple[Gaussian, Fidelity]:
        fidelity = Fidelity()
        for image, target in zip(images, self.targets, strict=True):
            fidelity.add(image, target)
        return Gaussian.of(self._features(images) / self.unit), fidelity

    def _gaps(self, features: Gaussian, fidelity: Fidelity) -> np.ndarray:
        return np.array([np.mean(fidelity.errors), frechet(features, self.real)])

    def _outputs(self, model: Translator, count: int) -> np.ndarray:
        starts = range(0, count, self.length)
        return np.concatenate([model.forward(self.inputs[:count][i : i + self.length]) for i in starts])

    def __call__(self, model: Translator) -> PairScore:
        features, fidelity = self._summary(self._outputs(model, len(self.inputs)))
        variety = (features.variance / max(self.real.variance, 1e-6)) ** 0.5
        variety = fidelity.spread / self.truth.spread if self.truth.spread > 1 else variety
        distance = float((self._gaps(features, fidelity) / self.floor).mean())
        return PairScore(distance, variety, fidelity.psnr, self.input_psnr)

    def grid(self, model: Translator, cells: int) -> np.ndarray:
        count = min(max(cells // 3, 1), len(self.inputs))
        return triplets(self.inputs[:count], self.targets[:count], self._outputs(model, count))
