"""Which images a step trains on: a pure function of the seed and the step."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

ROUND_IMAGES = 1 << 16  # a small set is shuffled many epochs at a time, to spread the generator's cost


def in_proportion(counts: Sequence[int], length: int) -> np.ndarray:
    """Return `length` sorted labels, each about as common as in a set with `counts` images of each class."""
    return np.searchsorted(np.cumsum(counts), (np.arange(length) + 0.5) * sum(counts) / length, "right")


class Order:
    """Shuffled epochs laid end to end. Each step takes the next `batch` images for each rank in turn.

    `rows` is the order that the images are in before they are shuffled.
    """

    def __init__(
        self, count: int, batch: int, seed: int, rank: int = 0, ranks: int = 1, rows: np.ndarray | None = None
    ) -> None:
        self._rows = np.arange(count, dtype=np.int64) if rows is None else rows
        self.count, self.batch, self.seed, self.rank, self.ranks = count, batch, seed % 2**64, rank, ranks
        self._epochs = -(-ROUND_IMAGES // count)
        self._round = lru_cache(2)(self._shuffle)

    def _shuffle(self, number: int) -> np.ndarray:
        epochs = np.tile(self._rows, (self._epochs, 1))
        return np.random.default_rng([self.seed, number]).permuted(epochs, axis=1).ravel()

    def indices(self, step: int, steps: int) -> np.ndarray:
        """Return this rank's images from `step` on, as int64 [steps, batch]."""
        length, stride = self._epochs * self.count, self.ranks * self.batch
        start, stop = step * stride, (step + steps) * stride
        rounds = range(start // length, -(-stop // length))
        taken = [self._round(r)[max(start - r * length, 0) : stop - r * length] for r in rounds]
        return np.concatenate(taken).reshape(steps, self.ranks, self.batch)[:, self.rank]

    def positions(self, step: int, steps: int) -> np.ndarray:
        """Return how far across and down its image each patch lies, as [steps * batch, 2] in [0, 1)."""
        seeds = (np.random.SeedSequence([self.seed, s], spawn_key=[1]) for s in range(step, step + steps))
        shape = (self.ranks, self.batch, 2)
        return np.concatenate([np.random.default_rng(seed).random(shape)[self.rank] for seed in seeds])
