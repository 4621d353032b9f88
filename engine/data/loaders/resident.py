"""Batches from a set that lives on the training device."""

import numpy as np
import torch
from torch import Tensor

from ganforge.data.loaders.order import Order

STEPS_AHEAD = 256


class ResidentBatches:
    """`images` is the whole set, uint8 [n, H, W, C]; only `order` changes, once in `STEPS_AHEAD` steps."""

    def __init__(
        self,
        images: Tensor,
        batch: int,
        seed: int,
        labels: Tensor | None = None,
        rank: int = 0,
        ranks: int = 1,
        rows: np.ndarray | None = None,
    ) -> None:
        self.images = images
        self.labels = (torch.full((len(images),), -1) if labels is None else labels).to(images.device)
        self.order = torch.zeros(STEPS_AHEAD, batch, dtype=torch.int64, device=images.device)
        self._order = Order(len(images), batch, seed, rank, ranks, rows)
        self._block = -1

    def prepare(self, step: int) -> None:
        block = step // STEPS_AHEAD
        if block != self._block:
            self.order.copy_(torch.from_numpy(self._order.indices(block * STEPS_AHEAD, STEPS_AHEAD)))
            self._block = block
