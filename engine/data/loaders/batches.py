"""What the training step asks of a loader."""

from typing import Protocol

import torch
from torch import Tensor


class Batches(Protocol):
    """Step `s` trains on `images[order[s % len(order)]]`.

    A CUDA graph holds these tensors by address, so a loader changes them only in place.
    """

    images: Tensor  # uint8 [n, H, W, C], on the training device
    labels: Tensor  # int64 [n]: the class of each row of `images`, or -1 for none
    order: Tensor  # int64 [T, batch], on the training device

    def prepare(self, step: int) -> None:
        """Make the tensors right for `step`. Called on the host before every step, in any order."""


def take(batches: Batches, first: int, count: int) -> tuple[Tensor, Tensor]:
    """Return a copy of `count` images and their labels, from the `first` in training order.

    Those of one epoch are all different.
    """
    (steps, batch), parts = batches.order.shape, []
    for step in range(first // batch, (first + count - 1) // batch + 1):
        batches.prepare(step)
        rows = batches.order[step % steps, max(first - step * batch, 0) : first + count - step * batch]
        parts.append((batches.images[rows], batches.labels[rows]))
    images, labels = map(torch.cat, zip(*parts, strict=True))
    return images, labels
