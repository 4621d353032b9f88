"""The score that is taken while a painter trains: how far its defects are from real ones."""

import numpy as np
import torch

from ganforge.base.pixels import sheet
from ganforge.export.latents import latents
from ganforge.metrics.distances import Gaussian, frechet
from ganforge.metrics.monitor import SEED, RandomFeatures, Score, unit_of
from ganforge.models.generator import batch_length
from ganforge.models.painter import Painter


class PaintMonitor:
    def __init__(
        self, pictures: np.ndarray, surfaces: np.ndarray, labels: np.ndarray, *, device: torch.device
    ) -> None:
        """`pictures` are crops with their masks, and `surfaces` those crops with the defects erased."""
        self.photos, self.masks = pictures[..., :-1], pictures[..., -1:]
        self.surfaces, self.labels = surfaces, labels
        self.features = RandomFeatures(surfaces.shape[3], device)
        self.unit = unit_of(real := self._features(self.photos))
        self.real = Gaussian.of(real / self.unit)

    def _features(self, images: np.ndarray) -> torch.Tensor:
        """Returns the features of what these images add to the surfaces."""
        return self.features(torch.from_numpy((images.astype(np.float32) - self.surfaces) * 2 + 127.5))

    def _painted(self, model: Painter, count: int, seed: int) -> np.ndarray:
        inputs = self.surfaces, self.masks, latents(seed, range(count), model.latent), self.labels
        length = batch_length(*model.size)
        parts = ([each[:count][at : at + length] for each in inputs] for at in range(0, count, length))
        return np.concatenate([model.forward(*part) for part in parts])

    def __call__(self, model: Painter) -> Score:
        found = Gaussian.of(self._features(self._painted(model, len(self.labels), SEED)) / self.unit)
        spread = max(self.real.variance, 1e-6)
        return Score(frechet(found, self.real) / spread, found.variance / spread)

    def grid(self, model: Painter, cells: int) -> np.ndarray:
        """Returns real defects, each followed by three that were painted in its place."""
        count = min(max(cells // 4, 1), len(self.labels))
        columns = [self.photos[:count], *(self._painted(model, count, seed) for seed in range(3))]
        return sheet(np.stack(columns, 1).reshape(-1, *self.photos.shape[1:]), 4)
